"""Large buffers, which go to the value store and stay there for as long as their base does."""

import contextlib
import functools
import pickle
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from xspawn import _core
from xspawn._base import options, roles
from xspawn._os.this import system

SMALLEST_STORED = 256 * 1024
_SMALLEST_WATCHED = 32 << 20  # Below this size, hashing costs too little to matter.

# Each of these takes an object that exports a buffer, and returns its base or None. The base is the
# object that owns the memory.
base_finders: list[Callable[[object], object]] = []
# By the name of a base's type, a function that returns the base's bytes.
viewers: dict[str, Callable[[Any], Any]] = {}


class _Watched(NamedTuple):
    """A stored copy, with the watch that tells whether the original has been written since."""

    watch: _core.WriteWatch
    value: _core.StoredValue


class _Copies:
    """The stored copies of one base's memory, so that the next hand-over need not write them."""

    def __init__(self, base: object) -> None:
        key, by_base = id(base), _copies_by_base
        self.base = weakref.ref(base, lambda _: by_base.pop(key, None))
        self.sample = self.take_sample()
        # The keys are the sizes of the stored copies.
        self.values: dict[int, _core.StoredValue] = {}
        self.watched: _Watched | None = None

    def take_sample(self) -> str:
        """Return a digest of a few parts of the base, or "" if its memory cannot be read."""
        base = self.base()
        with contextlib.suppress(TypeError, ValueError, BufferError):
            view_of = viewers.get(type(base).__name__, memoryview)
            return _core.sample_digest(view_of(base))
        return ""


_copies_by_base: dict[int, _Copies] = {}
_large_files: set[str] = set()
_mended = 0, 0  # `mend` last ran in this cell, at this second.
system.after_fork(_copies_by_base.clear)


@functools.cache
def _values() -> _core.ValueStore:
    return _core.ValueStore(roles.current.workspace["value_folders"])


system.after_fork(_values.cache_clear)


def put(data: bytes | memoryview) -> _core.StoredValue:
    """Write data to the value store. It stays there for as long as the result lives."""
    return _values().put(data, options.get("shared_memory"))


def mend() -> None:
    """Restore stored files that a cleaner of temporary files has removed, at most once a second."""
    global _mended
    if _mended != (now := (roles.current.cell, int(time.monotonic()))):
        _mended = now
        _values().mend()


def base_of(obj: object) -> object:
    """Return the object that owns the memory of an array or tensor, or None."""
    return next((base for find in base_finders if (base := find(obj)) is not None), None)


def _is_only_written_here(base: Any) -> bool:
    """Tell whether every write to a base's memory goes through this process's page tables.

    Another process, a file or a device can change shared memory without that.
    """
    if hasattr(base, "flags"):  # A numpy array has `flags`, and a torch storage does not.
        owns_memory = base.flags.owndata
    else:
        owns_memory = base.resizable() and not base.is_shared()
    return bool(owns_memory) and not _core.cuda_initialised()


def store(buffer: pickle.PickleBuffer) -> _core.StoredValue:
    """Put a pickle's out-of-band buffer in the value store, unless it is there unchanged."""
    raw = buffer.raw()
    if (base := base_of(memoryview(buffer).obj)) is None:
        return put(raw)
    copies = _copies_by_base.get(id(base)) or _copies_by_base.setdefault(id(base), _Copies(base))
    if raw.nbytes >= _SMALLEST_WATCHED and _is_only_written_here(base):
        if copies.watched and copies.watched.watch.vouches_for(raw):
            _large_files.add(copies.watched.value.path)
            return copies.watched.value
        copies.watched = None
        # The watch starts before the copy, so that it sees what another thread writes meanwhile.
        watch = _core.WriteWatch(raw)
        value = put(raw)
        copies.watched = _Watched(watch, value)
    else:
        value = put(raw)
    if raw.nbytes >= _SMALLEST_WATCHED:
        _large_files.add(value.path)
    copies.values[raw.nbytes], copies.sample = value, copies.take_sample()
    return value


def take_large_files() -> list[str]:
    """Return the files of the large buffers that have been handed over since the last call."""
    files = list(_large_files)
    _large_files.clear()
    return files


def release_changed() -> None:
    """Let go of copies whose originals have visibly changed. A hand-over finds any other change."""
    for key, copies in list(_copies_by_base.items()):
        if copies.take_sample() != copies.sample:
            _copies_by_base.pop(key, None)
