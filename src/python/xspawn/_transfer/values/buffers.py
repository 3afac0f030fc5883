"""Large buffers, which go to the value store and stay there for as long as their base does."""

import contextlib
import functools
import pickle
import time
import weakref
from collections.abc import Callable
from typing import Any

from xspawn import _core
from xspawn._base import options, roles
from xspawn._os.this import system

SMALLEST_STORED = 256 * 1024
_SMALLEST_WATCHED = 32 << 20  # Below this, hashing costs too little to matter.

# Given what exports a buffer, these return the object that holds the memory, or None.
# Given that base, those in `viewers` return its bytes.
base_finders: list[Callable[[Any], Any]] = []
viewers: dict[str, Callable[[Any], Any]] = {}  # By the name of its type.


class _Kept:
    """The stored copies of one base's memory, so that the next hand-over need not write them."""

    def __init__(self, base: object) -> None:
        key, kept = id(base), _kept
        self.base = weakref.ref(base, lambda _: kept.pop(key, None))
        self.sample = self.take_sample()
        self.values: dict[int, _core.StoredValue] = {}
        self.watched: tuple[_core.WriteWatch, _core.StoredValue] | None = None

    def take_sample(self) -> str:
        base = self.base()
        with contextlib.suppress(TypeError, ValueError, BufferError):
            return _core.sample_digest(viewers.get(type(base).__name__, memoryview)(base))
        return ""


_kept: dict[int, _Kept] = {}
_mended = 0, 0  # In which cell and second.
system.after_fork(_kept.clear)


@functools.cache
def _values() -> _core.ValueStore:
    return _core.ValueStore(roles.current.workspace["value_folders"])


system.after_fork(_values.cache_clear)


def put(data: Any) -> _core.StoredValue:
    return _values().put(data, options.get("shared_memory"))


def mend() -> None:
    """A cleaner of temporary files may have been at work."""
    global _mended
    if _mended != (now := (roles.current.cell, int(time.monotonic()))):
        _mended = now
        _values().mend()


def base_of(obj: object) -> Any:
    return next((base for find in base_finders if (base := find(obj)) is not None), None)


def _is_only_written_here(base: Any) -> bool:
    """Else another process, a file or a device may change it without touching our pages."""
    owns = (
        base.flags.owndata if hasattr(base, "flags") else base.resizable() and not base.is_shared()
    )
    return bool(owns) and not _core.cuda_initialised()


def store(buffer: pickle.PickleBuffer) -> _core.StoredValue:
    raw = buffer.raw()
    if (base := base_of(memoryview(buffer).obj)) is None:
        return put(raw)
    kept = _kept.get(id(base)) or _kept.setdefault(id(base), _Kept(base))
    if raw.nbytes >= _SMALLEST_WATCHED and _is_only_written_here(base):
        if kept.watched and kept.watched[0].vouches_for(raw):
            return kept.watched[1]
        kept.watched = None
        watch = _core.WriteWatch(raw)  # First, to see what another thread writes meanwhile.
        kept.watched = watch, (value := put(raw))
    else:
        value = put(raw)
    kept.values[raw.nbytes], kept.sample = value, kept.take_sample()
    return value


def release_changed() -> None:
    """Let go of copies whose originals have visibly changed. A hand-over finds any other change."""
    for key, kept in list(_kept.items()):
        if kept.take_sample() != kept.sample:
            _kept.pop(key, None)
