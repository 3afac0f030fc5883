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
from xspawn._transfer.values.reducers import Reduced, remarks

# Set on a torch storage by share_memory_. torch also moves one to shared memory merely to send it.
ON_PURPOSE = "_xspawn_shared"


@stored
def _map_again(file: Any, offset: int, size: int, writable: bool) -> memoryview:
    skip = offset % mmap.ALLOCATIONGRANULARITY
    access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
    if not isinstance(file, str):
        return memoryview(system.map_shared(file, skip + size, access, offset - skip))[skip:]
    with open(file, "r+b" if writable else "rb", buffering=0) as opened:
        memory = mmap.mmap(opened.fileno(), skip + size, access=access, offset=offset - skip)
    return memoryview(memory)[skip:]


def _owner_of(address: int) -> tuple[object, int] | None:
    """For where the system does not tell: multiprocessing's object there, and the offset in it."""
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
    """Arrives as a memoryview of the same memory."""

    def __init__(self, *where: object) -> None:
        self._where = where

    def __reduce__(self) -> Reduced:
        return _map_again, self._where


remarks[_map_again] = lambda *_: "shared with the notebook"


class Views:
    def __init__(self) -> None:
        self._first: dict[int, int] = {}  # By the address of a base, that of its first viewer.
        self._copied: set[int] = set()
        self._joined: set[int] = set()
        self.found_too_late = False
        self.regions: list[dict[str, Any]] | None = None  # Read once in a hand-over.

    def sees_whole(self, view: object, base: object, is_small: bool) -> bool:
        """Note that `view`, which may be the base itself, is sent. Say if the base must go."""
        key = id(base)
        if self._first.setdefault(key, id(view)) != id(view):
            self._joined.add(key)
            self.found_too_late |= key in self._copied
            self._copied.discard(key)
        if is_small and key not in self._joined:
            self._copied.add(key)
            return False
        return True

    def shared_bytes(self, address: int, size: int) -> SharedBytes | None:
        """If the memory is that of a RawArray, a SharedMemory, an mmap or the like."""
        if self.regions is None:
            self.regions = _core.shared_regions()
        region = next((r for r in self.regions if r["start"] <= address < r["end"]), None)
        if region is None or _core.is_pinned(address):  # That is shared with the GPU alone.
            return None
        file: object = region["path"]
        offset = region["offset"] + address - region["start"]
        if not os.path.isfile(region["path"]):
            if not region["writable"]:
                return None
            if region["fd"] >= 0:
                file = system.share(region["fd"])
            elif found := _owner_of(address):
                file, offset = system.memory_behind(found[0]), found[1]
            else:
                raise TypeError("it shows shared memory that has no name; use RawArray")
        return SharedBytes(file, offset, size, region["writable"])


current = Views()  # That of the sender which is packing.
