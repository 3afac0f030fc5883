"""Arrays and torch storages that show the same private memory, as after `torch.from_numpy`.

Neither of two such objects leads to the other, so they are matched by their addresses once a
hand-over has been packed. One that lies inside another is then packed again, as a view of that one.
"""

import weakref
from typing import Any, NamedTuple

from xspawn import _core
from xspawn._stored import stored
from xspawn._transfer.values import buffers, reducers


def _all_bytes(obj: Any) -> memoryview:
    """Return the memory of a contiguous array or of a storage."""
    return memoryview(buffers.viewers[type(obj).__name__](obj)).cast("B")


@stored
def _bytes_within(outer: object, offset: int, size: int) -> memoryview:
    return _all_bytes(outer)[offset : offset + size]


class _Extent(NamedTuple):
    """The addresses that an array or a storage covers."""

    start: int
    end: int

    @classmethod
    def of(cls, obj: object) -> "_Extent":
        memory = _all_bytes(obj)
        start = _core.address_of_memory(memory)
        return cls(start, start + memory.nbytes)

    def covers(self, other: "_Extent") -> bool:
        return self.start <= other.start and other.end <= self.end


class _Pair(NamedTuple):
    inner: weakref.ref[object]
    outer: weakref.ref[object]


class Overlaps:
    """The overlaps that one sender has found. It holds the objects only during a hand-over."""

    def __init__(self) -> None:
        self._is_packing = False
        # These have been packed in this hand-over. The keys are their ids.
        self._arrays: dict[int, object] = {}
        self._storages: dict[int, object] = {}
        self._pairs: dict[int, _Pair] = {}  # The key is the id of the inner object.

    def begin(self) -> None:
        self._is_packing = True

    def note_array(self, array: object) -> None:
        """Note a contiguous, writable array that is no view of another."""
        if self._is_packing:
            self._arrays[id(array)] = array

    def note_storage(self, storage: object) -> None:
        """Note a CPU storage whose memory an array may show too."""
        if self._is_packing:
            self._storages[id(storage)] = storage

    def _outer_of(self, obj: object) -> object:
        pair = self._pairs.get(id(obj))
        return pair.outer() if pair and pair.inner() is obj else None

    def memory_for(self, obj: object) -> reducers.Ready | None:
        """Return what arrives as an object's memory, if that is known to lie inside another's."""
        if not self._is_packing or (outer := self._outer_of(obj)) is None:
            return None
        own, around = _Extent.of(obj), _Extent.of(outer)
        if not around.covers(own):  # `share_memory_` has moved a storage since.
            return None
        offset, size = own.start - around.start, own.end - own.start
        return reducers.Ready((_bytes_within, (outer, offset, size)))

    def end(self) -> list[object]:
        """End a hand-over, and return the objects of each overlap that was not known before."""
        arrays, storages = self._arrays, self._storages
        self._is_packing, self._arrays, self._storages = False, {}, {}
        if not storages:
            return []
        objects = arrays | storages
        extents = {key: _Extent.of(obj) for key, obj in objects.items()}
        # The order is the same in each hand-over, so that no two objects lie inside each other.
        order = sorted(objects, key=lambda k: (extents[k].start, -extents[k].end, k in storages, k))
        found: list[object] = []
        around = order[0]
        for key in order[1:]:
            inner, outer = objects[key], objects[around]
            if not extents[around].covers(extents[key]):
                around = key
            elif self._outer_of(inner) is not outer:
                self._pairs[key] = _Pair(weakref.ref(inner), weakref.ref(outer))
                found += [inner, outer]
        if found:
            self._pairs = {k: pair for k, pair in self._pairs.items() if pair.inner() is not None}
        return found
