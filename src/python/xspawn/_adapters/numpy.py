"""numpy: views that stay views, and memory maps that stay files.

Read against numpy 2.5.
"""

import mmap
import sys
from typing import Any

from xspawn._transfer import buffers, reducers


def _owner(array: Any) -> Any:
    """The array that holds the memory which `array` shows."""
    ndarray = sys.modules["numpy"].ndarray
    if not isinstance(array, ndarray):
        return None
    while isinstance(array.base, ndarray):
        array = array.base
    return array


def _address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def _new_view(cls: Any, base: Any, offset: int, shape: Any, strides: Any, dtype: Any, writeable: bool) -> Any:
    view = sys.modules["numpy"].ndarray.__new__(cls, shape, dtype, base.ravel("K").view("u1"), offset, strides)
    view.flags.writeable = writeable
    return view


def _is_worth_sharing(view: Any, base: Any) -> bool:
    # A few rows of a huge array go alone, unless the worker could see both.
    if base.nbytes <= max(8 * view.nbytes, 1 << 20) or isinstance(base.base, mmap.mmap):
        return True
    return any(value is base for value in list(vars(sys.modules["__main__"]).values()))


def _reduce(array: Any) -> reducers.Reduced | None:
    numpy = sys.modules["numpy"]
    if type(array) not in (numpy.ndarray, numpy.memmap) or array.dtype.hasobject or not array.size:
        return None
    base = _owner(array)
    if base is not array:
        whole = base.flags.forc and not base.dtype.hasobject and type(base) in (numpy.ndarray, numpy.memmap)
        if whole and (base.flags.writeable or not array.flags.writeable) and _is_worth_sharing(array, base):
            layout = _address(array) - _address(base), array.shape, array.strides, array.dtype
            return _new_view, (type(array), base, *layout, array.flags.writeable)
    elif type(array) is numpy.memmap and array.filename and array.mode != "c":
        order = "C" if array.flags.c_contiguous else "F"
        mode = "r" if array.mode == "r" else "r+"
        return numpy.memmap, (array.filename, array.dtype, mode, array.offset, array.shape, order)
    return None


def adapt(numpy: Any) -> None:
    reducers.register("numpy.ndarray", _reduce)
    buffers.owner_finders.append(_owner)
    buffers.viewers[numpy.ndarray] = lambda array: array.ravel("K").view("u1")
