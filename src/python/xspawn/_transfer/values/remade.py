"""Objects that pickle refuses, but that can be made again from what they show.

Read against CPython 3.12, numpy 2 and sympy 1.14.
"""

import collections
import itertools
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from xspawn import _core
from xspawn._stored import stored
from xspawn._transfer.values import reducers
from xspawn._transfer.values.reducers import Reduced

_SCANNER_OPTIONS = (
    *("strict", "object_hook", "object_pairs_hook"),
    *("parse_float", "parse_int", "parse_constant"),
)


def _matches_of(pattern: re.Pattern[Any], text: Any, start: int, end: int) -> Iterator[Any]:
    yield pattern.match(text, start, end)
    yield pattern.fullmatch(text, start, end)
    yield from pattern.finditer(text, start, end)


@stored
def _match_again(pattern: re.Pattern[Any], text: Any, start: int, end: int, spans: object) -> Any:
    """A match does not tell which method has found it, so each is tried."""
    found = _matches_of(pattern, text, start, end)
    return next(match for match in found if match is not None and match.regs == spans)


def _reduce_match(match: re.Match[Any]) -> Reduced:
    return _match_again, (match.re, match.string, match.pos, match.endpos, match.regs)


@stored
def _new_scanner(cls: Any, options: dict[str, object]) -> object:
    return cls(types.SimpleNamespace(**options))


def _reduce_scanner(scanner: object) -> Reduced:
    """Every JSONDecoder holds one."""
    options = {name: getattr(scanner, name) for name in _SCANNER_OPTIONS}
    return _new_scanner, (type(scanner), options)


@stored
def _new_memory_view(owner: Any, start: int, size: int, layout: Any, is_read_only: bool) -> object:
    view = memoryview(owner).cast("B")[start : start + size].cast(*layout)
    return view.toreadonly() if is_read_only else view


def _reduce_memory_view(view: memoryview) -> Reduced | None:
    """The view is made again over the copy of its owner, with which it so shares its memory."""
    owner: Any = view.obj
    if owner is None or not view.nbytes:
        return None
    if not (view.c_contiguous and memoryview(owner).c_contiguous):
        return None
    start = _core.address_of_memory(view) - _core.address_of_memory(memoryview(owner))
    return _new_memory_view, (owner, start, view.nbytes, (view.format, view.shape), view.readonly)


@stored
def _new_broadcast(arrays: list[Any], position: int) -> object:
    broadcast = sys.modules["numpy"].broadcast(*arrays)
    collections.deque(itertools.islice(broadcast, position), maxlen=0)
    return broadcast


def _reduce_broadcast(broadcast: Any) -> Reduced:
    return _new_broadcast, ([each.base for each in broadcast.iters], broadcast.index)


def _reduce_ring(ring: Any) -> Reduced:
    """The `__getstate__` of sympy 1.14 fails, and the constructor makes all that there is."""
    return type(ring), ring.__getnewargs__()


reducers.register("sympy.polys.rings.PolyRing", _reduce_ring)
reducers.register("re.Match", _reduce_match)
reducers.register("_json.Scanner", _reduce_scanner)
reducers.register("builtins.memoryview", _reduce_memory_view)
reducers.register("numpy.broadcast", _reduce_broadcast)
