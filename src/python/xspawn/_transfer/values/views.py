"""Arrays and tensors that only show memory which belongs to something else.

A small view of a large array goes as a copy of what it shows, unless the worker can also see the
same memory another way: then both go as views of the whole. A view of shared memory stays one.
"""

import mmap
import os
import sys
from typing import Any

from xspawn import _core
from xspawn._os.this import system
from xspawn._stored import stored
from xspawn._transfer.values.overlaps import Overlaps
from xspawn._transfer.values.reducers import Reduced, remarks

# `share_memory_` sets this attribute on a torch storage. `is_shared` cannot tell the user's intent,
# because torch also moves a storage to shared memory merely to send it.
ON_PURPOSE = "_xspawn_shared"


@stored
def _map_again(file: object, offset: int, size: int, writable: bool) -> memoryview:
    """Map a part of a file, which is given by its path or as a shared descriptor."""
    skip = offset % mmap.ALLOCATIONGRANULARITY
    access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
    if not isinstance(file, str):
        return memoryview(system.map_shared(file, skip + size, access, offset - skip))[skip:]
    with open(file, "r+b" if writable else "rb", buffering=0) as opened:
        memory = mmap.mmap(opened.fileno(), skip + size, access=access, offset=offset - skip)
    return memoryview(memory)[skip:]


def _owner_of(address: int) -> tuple[object, int] | None:
    """Return multiprocessing's object that owns the memory at an address, and the offset in it.

    This serves on systems that do not tell which descriptor lies behind a mapping.
    """
    import ctypes

    homes = {"multiprocessing.heap": "Arena", "multiprocessing.shared_memory": "SharedMemory"}
    sorts = tuple(getattr(sys.modules[m], name) for m, name in homes.items() if m in sys.modules)
    for owner in _core.all_instances(sorts):
        if memory := vars(owner).get("buffer") or vars(owner).get("_mmap"):
            offset = address - ctypes.addressof(ctypes.c_char.from_buffer(memory))
            if 0 <= offset < len(memory):
                return owner, offset
    return None


class SharedBytes:
    """A part of a shared mapping, which arrives as a memoryview of the same memory."""

    def __init__(self, *where: object) -> None:
        self._where = where

    def __reduce__(self) -> Reduced:
        return _map_again, self._where


remarks[_map_again] = lambda *_: "shared with the notebook"


class Views:
    """The views that one sender has packed, and which of them need their whole base."""

    def __init__(self) -> None:
        # For the address of each base, the address of its first view.
        self._first: dict[int, int] = {}
        self._copied: set[int] = set()  # Of each of these bases, only one view's items were sent.
        self._joined: set[int] = set()  # The bases that have several views.
        # This is true if a view was copied before a second view of its base turned up.
        self._found_too_late = False
        # The shared mappings, read once in each hand-over.
        self.regions: list[dict[str, Any]] | None = None
        self.overlaps = Overlaps()

    def begin(self) -> None:
        """Begin a hand-over."""
        self.regions = None
        self.overlaps.begin()

    def end(self) -> bool:
        """End a hand-over, and tell whether it has copied something that must go as a view."""
        overlapping = self.overlaps.end()
        self._joined.update(map(id, overlapping))
        has_copied, self._found_too_late = self._found_too_late, False
        return has_copied or bool(overlapping)

    def sees_whole(self, view: object, base: object, is_small: bool) -> bool:
        """Note that `view`, which may be the base itself, is sent. Tell if the base must go."""
        key = id(base)
        if self._first.setdefault(key, id(view)) != id(view):
            self._joined.add(key)
            self._found_too_late |= key in self._copied
            self._copied.discard(key)
        if is_small and key not in self._joined:
            self._copied.add(key)
            return False
        return True

    def shared_bytes(self, address: int, size: int) -> SharedBytes | None:
        """Describe memory that lies in a RawArray, a SharedMemory or an mmap, or return None."""
        if self.regions is None:
            self.regions = _core.shared_regions()
        region = next((r for r in self.regions if r["start"] <= address < r["end"]), None)
        # Pinned memory is shared with the GPU alone.
        if region is None or _core.is_pinned(address):
            return None
        file: object = region["path"]
        offset = region["offset"] + address - region["start"]
        if not os.path.isfile(region["path"]):
            if not region["writable"]:
                return None
            if region["fd"] >= 0:
                file = system.share(region["fd"])
            elif found := _owner_of(address):
                owner, offset = found
                file = system.memory_behind(owner)
            else:
                raise TypeError("it shows shared memory that has no name; use RawArray")
        return SharedBytes(file, offset, size, region["writable"])


current = Views()  # These are the views that the sender has met in the packing that is under way.
