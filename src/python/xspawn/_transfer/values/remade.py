"""Objects that pickle refuses, but that can be made again from what they show.

Read against CPython 3.12, numpy 2 and sympy 1.14.
"""

import importlib
import math
import re
import sys
import types
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, AnyStr

from xspawn import _core
from xspawn._stored import stored
from xspawn._transfer.values import reducers
from xspawn._transfer.values.reducers import Reduced

if TYPE_CHECKING:
    import numpy
    from _typeshed import ReadableBuffer

# `memoryview.cast` takes only these formats.
_CASTABLE = frozenset(prefix + code for prefix in ("", "@") for code in "cbB?hHiIlLqQnNfdP")
_SCANNER_OPTIONS = (
    *("strict", "object_hook", "object_pairs_hook"),
    *("parse_float", "parse_int", "parse_constant"),
)


def _matches_of(
    pattern: re.Pattern[AnyStr], text: AnyStr, start: int, end: int
) -> Iterator[re.Match[AnyStr] | None]:
    yield pattern.match(text, start, end)
    yield pattern.fullmatch(text, start, end)
    yield from pattern.finditer(text, start, end)


@stored
def _match_again(
    pattern: re.Pattern[AnyStr], text: AnyStr, start: int, end: int, spans: object
) -> object:
    """Find a match again. A match does not tell which method found it, so each is tried."""
    found = _matches_of(pattern, text, start, end)
    return next(match for match in found if match is not None and match.regs == spans)


def _reduce_match(match: re.Match[AnyStr]) -> Reduced:
    return _match_again, (match.re, match.string, match.pos, match.endpos, match.regs)


@stored
def _new_scanner(cls: type, options: dict[str, object]) -> object:
    return cls(types.SimpleNamespace(**options))


def _reduce_scanner(scanner: object) -> Reduced:
    """Reduce json's native scanner, which every JSONDecoder holds."""
    options = {name: getattr(scanner, name) for name in _SCANNER_OPTIONS}
    return _new_scanner, (type(scanner), options)


@stored
def _new_memory_view(
    owner: "ReadableBuffer", start: int, size: int, layout: Any, is_read_only: bool
) -> object:
    """Cast a range of the owner's bytes. `layout` is the format and the shape."""
    view = memoryview(owner).cast("B")[start : start + size].cast(*layout)
    return view.toreadonly() if is_read_only else view


@stored
def _new_row_view(base: memoryview, rows: slice, is_read_only: bool) -> memoryview:
    """Slice the first dimension of an object's memory."""
    view = memoryview(base)[rows] if rows != slice(None) else memoryview(base)
    return view.toreadonly() if is_read_only else view


def _first_address(view: memoryview) -> int:
    """Return the address of a view's first item, whatever its strides are."""
    if view.c_contiguous:
        return _core.address_of_memory(view)
    if view[:1].c_contiguous:
        return _core.address_of_memory(view[:1])
    # Python cannot slice any further dimension, so such a view stems from an array library.
    return int(importlib.import_module("numpy").asarray(view).ctypes.data)


def _rows_within(whole: memoryview, view: memoryview) -> slice | None:
    """Return the slice of `whole` that gives `view`, or None if a cast lies between them."""
    shape, strides = view.shape or (), view.strides or ()
    whole_shape, whole_strides = whole.shape or (), whole.strides or ()
    if view.format != whole.format or view.ndim != whole.ndim or shape[1:] != whole_shape[1:]:
        return None
    if shape == whole_shape and strides == whole_strides:
        return slice(None)
    if not len(view):
        return slice(0, 0)
    if strides[1:] != whole_strides[1:] or not whole_strides[0]:
        return None
    first, offset = divmod(_first_address(view) - _first_address(whole), whole_strides[0])
    step, excess = divmod(strides[0], whole_strides[0])
    if offset or excess:
        return None
    stop = first + step * len(view)
    return slice(first, stop if stop >= 0 else None, step)


def _reduce_memory_view(view: memoryview) -> Reduced | None:
    """Make the view again over the copy of its owner, so that the two share their memory.

    Python derives one view from another only by a cast, which needs contiguous memory, and by a
    slice of the first dimension. Any view is therefore a slice of its owner or of one cast.
    """
    owner = view.obj
    if owner is None:
        return None
    whole = memoryview(owner)
    if view.nbytes and view.c_contiguous and whole.c_contiguous and view.format in _CASTABLE:
        start = _first_address(view) - _first_address(whole)
        layout = view.format, view.shape
        return _new_memory_view, (owner, start, view.nbytes, layout, view.readonly)
    if (rows := _rows_within(whole, view)) is not None:
        return _new_row_view, (owner, rows, view.readonly)
    if not (whole.c_contiguous and view.shape and view.strides):
        return None
    count, *row_shape = view.shape
    row_size = view.itemsize * math.prod(row_shape)
    step = view.strides[0] // row_size
    # A cast cannot be empty, so an empty view is cut from the owner's first row.
    span = (count - 1) * abs(step) + 1 if count else 1
    lowest_row = view[-1:] if step < 0 else view[:1]
    start = _first_address(lowest_row) - _first_address(whole) if count else 0
    layout = view.format, (span, *row_shape)
    base = reducers.Ready((_new_memory_view, (owner, start, span * row_size, layout, False)))
    return _new_row_view, (base, slice(None, None, step) if count else slice(0, 0), view.readonly)


@stored
def _new_broadcast(arrays: list[object], position: int) -> object:
    broadcast = sys.modules["numpy"].broadcast(*arrays)
    for _ in range(position):
        next(broadcast)
    return broadcast


def _reduce_broadcast(broadcast: "numpy.broadcast") -> Reduced:
    return _new_broadcast, ([each.base for each in broadcast.iters], broadcast.index)


def _reduce_ring(ring: Any) -> Reduced:
    """Reduce a polynomial ring to its constructor, since sympy 1.14's `__getstate__` fails."""
    return type(ring), ring.__getnewargs__()


reducers.register("sympy.polys.rings.PolyRing", _reduce_ring)
reducers.register("re.Match", _reduce_match)
reducers.register("_json.Scanner", _reduce_scanner)
reducers.register("builtins.memoryview", _reduce_memory_view)
reducers.register("numpy.broadcast", _reduce_broadcast)
