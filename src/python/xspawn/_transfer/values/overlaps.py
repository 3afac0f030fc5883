"""Arrays and torch storages that show the same private memory, as after `torch.from_numpy`.

Neither of two such objects leads to the other, so they are matched by their addresses once a
hand-over has been packed. One that lies inside another is then packed again, as a view of that one.
"""

import sys
import weakref
from typing import Any, NamedTuple

from xspawn import _core
from xspawn._stored import stored
from xspawn._transfer.values import buffers, reducers


def _all_bytes(obj: Any) -> memoryview:
    """Return the memory of a contiguous array or of a storage."""
    return memoryview(buffers.viewers[type(obj).__name__](obj)).cast("B")


@stored
def _bytes_within(outer: Any, offset: int, size: int) -> memoryview:
    if type(outer).__name__ == "UntypedStorage" and outer.resizable():
        # After `numpy`, torch no longer moves the storage's memory to resize it, as in the sender.
        torch = sys.modules["torch"]
        outer = torch.empty(0, dtype=torch.uint8, device="cpu").set_(outer).numpy()
    return _all_bytes(outer)[offset : offset + size]


def span_of(array: Any) -> int:
    """Return the number of bytes from an array's first item to the end of its last."""
    steps = zip(array.shape, array.strides, strict=True)
    return int(array.itemsize + sum((count - 1) * stride for count, stride in steps))


def _has_gaps(obj: Any) -> bool:
    return hasattr(obj, "flags") and not obj.flags.forc  # A storage has no flags.


class _Extent(NamedTuple):
    """The addresses that an array or a storage covers."""

    start: int
    end: int

    @classmethod
    def of(cls, obj: Any) -> "_Extent":
        if _has_gaps(obj):
            start, _ = obj.__array_interface__["data"]
            return cls(start, start + span_of(obj))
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
        """Note an array that does not travel as a view of another, and has no negative stride."""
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
        def rank(key: int) -> tuple[int, ...]:
            start, end = extents[key]
            return start, -end, _has_gaps(objects[key]), key in storages, key

        found: list[object] = []
        around: int | None = None
        for key in sorted(objects, key=rank):
            inner = objects[key]
            if around is None or not extents[around].covers(extents[key]):
                if not _has_gaps(inner):
                    around = key
            elif self._outer_of(inner) is not (outer := objects[around]):
                self._pairs[key] = _Pair(weakref.ref(inner), weakref.ref(outer))
                found += [inner, outer]
        if found:
            self._pairs = {k: pair for k, pair in self._pairs.items() if pair.inner() is not None}
        return found
