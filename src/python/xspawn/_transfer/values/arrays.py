"""numpy: views that stay views, and memory maps that stay files.

Read against numpy 2.5.
"""

import pickle
import sys
from typing import TYPE_CHECKING, Any, Literal, cast

from xspawn._stored import stored
from xspawn._transfer.values import buffers, overlaps, reducers, views

if TYPE_CHECKING:
    import numpy


def _base(array: Any) -> Any:
    """Return the array that owns the memory of `array`, or None if that is not an array."""
    ndarray: Any = getattr(sys.modules.get("numpy"), "ndarray", ())
    if not issubclass(type(array), ndarray):
        return None
    while isinstance(array.base, ndarray):
        array = array.base
    return array


def _address(array: "numpy.ndarray") -> int:
    return int(array.__array_interface__["data"][0])


@stored
def _new_array_view(
    cls: "type[numpy.ndarray]",
    base: "numpy.ndarray",
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: "numpy.dtype",
    writeable: bool,
) -> object:
    import numpy

    view = numpy.ndarray.__new__(cls, shape, dtype, base.ravel("K").view("u1"), offset, strides)
    view.flags.writeable = writeable
    return view


def _shared_memory_of(array: Any) -> views.SharedBytes | None:
    """Describe the memory of an array if the user has made it shared, or return None."""
    if array.base is None or isinstance(array.base, (bytes, bytearray)):
        return None
    torch = sys.modules.get("torch")
    storage = array.base.untyped_storage() if torch and torch.is_tensor(array.base) else None
    if storage is not None and storage.is_shared() and not hasattr(storage, views.ON_PURPOSE):
        return None
    return views.current.shared_bytes(_address(array), overlaps.span_of(array))


@stored
def _new_array_over(
    memory: memoryview,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: "numpy.dtype",
    writeable: bool,
) -> object:
    import numpy

    array = numpy.ndarray(shape, dtype, memory, 0, strides)
    array.flags.writeable = writeable
    return array


@stored
def _new_array(
    memory: memoryview,
    shape: tuple[int, ...],
    dtype: "numpy.dtype",
    order: Literal["C", "F"],
    writeable: bool,
) -> object:
    """Rebuild an array that is no view. numpy's own way makes it a view of a flat array."""
    import numpy

    array = numpy.ndarray(shape, dtype, memory, order=order)
    if array.nbytes < buffers.SMALLEST_STORED:
        array = array.copy(order)  # Like the original, it then owns its memory.
    array.flags.writeable = writeable
    return array


def _reduce_whole(array: "numpy.ndarray") -> reducers.Reduced | None:
    """Reduce an array that is no view, if numpy would pickle its memory as one buffer."""
    if array.dtype.kind in "mM":  # numpy would copy these, as they have no buffer.
        return None
    _, (memory, *_), *state = cast(reducers.Reduced, array.__reduce_ex__(5))
    if state or type(memory) is not pickle.PickleBuffer:
        return None
    order = "C" if array.flags.c_contiguous else "F"
    return _new_array, (memory, array.shape, array.dtype, order, array.flags.writeable)


def _reduce_view(array: "numpy.ndarray", base: "numpy.ndarray") -> reducers.Reduced | None:
    """Reduce an array to a view of its base, if the base's copy will have the same layout."""
    numpy = sys.modules["numpy"]
    if base.dtype.hasobject:
        return None
    if type(base) not in (numpy.ndarray, numpy.memmap):
        return None
    if array.flags.writeable and not base.flags.writeable:
        return None
    layout = _address(array) - _address(base), array.shape, array.strides, array.dtype
    return _new_array_view, (type(array), base, *layout, array.flags.writeable)


def _reduce_borrowing(array: "numpy.ndarray") -> reducers.Reduced | None:
    """Reduce an array whose memory is shared, or lies inside another object's that is sent."""
    if memory := _shared_memory_of(array) or views.current.overlaps.memory_for(array):
        layout = array.shape, array.strides, array.dtype
        return _new_array_over, (memory, *layout, array.flags.writeable)
    return None


def _reduce_strided(array: "numpy.ndarray") -> reducers.Reduced | None:
    """Reduce an array whose base has gaps, such as a tensor's column, if it shares its memory."""
    if min(array.strides, default=0) < 0:
        return None
    views.current.overlaps.note_array(array)
    return _reduce_borrowing(array)


def _reduce(array: Any) -> reducers.Reduced | None:
    """Reduce an array, or return None for those kinds that numpy's own pickling serves."""
    numpy = sys.modules["numpy"]
    if type(array) not in (numpy.ndarray, numpy.memmap) or array.dtype.hasobject or not array.size:
        return None
    base = _base(array)
    if not base.flags.forc:
        return _reduce_strided(array) if type(array) is numpy.ndarray else None
    if type(base) is numpy.ndarray and base.flags.writeable:
        views.current.overlaps.note_array(base)
    sends_base = True
    if base.nbytes > 1 << 20 and not isinstance(base, numpy.memmap) and not _shared_memory_of(base):
        is_small = 8 * array.nbytes < base.nbytes
        sends_base = views.current.sees_whole(array, base, is_small)
    if base is not array:
        return _reduce_view(array, base) if sends_base else None
    if type(array) is numpy.memmap and array.filename and array.mode != "c":
        order = "C" if array.flags.c_contiguous else "F"
        mode = "r" if array.mode == "r" else "r+"
        return numpy.memmap, (array.filename, array.dtype, mode, array.offset, array.shape, order)
    if borrowing := _reduce_borrowing(array):
        return borrowing
    return _reduce_whole(array) if type(array) is numpy.ndarray else None


reducers.register("numpy.ndarray", _reduce)
buffers.base_finders.append(_base)
buffers.viewers["ndarray"] = lambda array: array.ravel("K").view("u1")
