"""Large buffers, which go to the value store and stay there for as long as their owner does."""

import contextlib
import os
import pickle
import weakref
from collections.abc import Callable
from typing import Any

from xspawn import _core
from xspawn._context import here

SMALLEST_STORED = 256 * 1024

# Given what exports a buffer, these return the object that owns the memory, or None.
# Given that owner, those in `viewers` return its bytes.
owner_finders: list[Callable[[Any], Any]] = []
viewers: dict[type, Callable[[Any], Any]] = {}


class _Kept:
    """The stored copies of one owner's memory, so that the next hand-over need not write them."""

    def __init__(self, owner: object) -> None:
        key, kept = id(owner), _kept
        self.owner = weakref.ref(owner, lambda _: kept.pop(key, None))
        self.sample = self.take_sample()
        self.values: dict[int, _core.StoredValue] = {}

    def take_sample(self) -> str:
        owner = self.owner()
        with contextlib.suppress(TypeError, ValueError, BufferError):
            return _core.sample_digest(viewers.get(type(owner), memoryview)(owner))
        return ""


_kept: dict[int, _Kept] = {}
os.register_at_fork(after_in_child=_kept.clear)


def store(buffer: pickle.PickleBuffer) -> _core.StoredValue:
    raw = buffer.raw()
    value = here.store.put(raw)
    exporter = memoryview(buffer).obj
    owner = next((o for find in owner_finders if (o := find(exporter)) is not None), None)
    if owner is not None:
        kept = _kept.get(id(owner)) or _kept.setdefault(id(owner), _Kept(owner))
        kept.values[raw.nbytes] = value
        kept.sample = kept.take_sample()
    return value


def release_changed() -> None:
    """Let go of copies whose originals have visibly changed. A hand-over finds any other change."""
    for key, kept in list(_kept.items()):
        if kept.take_sample() != kept.sample:
            _kept.pop(key, None)
