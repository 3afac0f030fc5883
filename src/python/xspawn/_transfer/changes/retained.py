"""Packed values, and a cache that keeps those that are slow to pack between hand-overs."""

import sys
from typing import Any

from xspawn import _core
from xspawn._os.this import system
from xspawn._transfer.changes import fingerprints
from xspawn._transfer.definitions import parts
from xspawn._transfer.definitions.packed import PackedValue
from xspawn._transfer.definitions.packing import Packer
from xspawn._transfer.model import registry
from xspawn._transfer.model.manifest import Key

ROOT = -1  # As an index into a packed value's pickle memo, this means the value itself.
_SMALLEST_STREAM, _MOST = 64 * 1024, 16
# The entry, the pickler's memo, the claims and the argument of `getrefcount` refer to a value.
_OWN_REFERENCES = 4


class Entry:
    """A packed value, and the packer that knows which objects are in it."""

    def __init__(self, value: object, packed: PackedValue, packer: Packer | None = None) -> None:
        self.value, self.packed, self.packer = value, packed, packer
        self.claims: _core.Claims | None = None
        # This is set for a value that forks have inherited, and that is therefore not packed.
        self.walk: _core.Walk | None = None
        self.part: parts.Part | None = None
        self.fingerprint: int | None = None
        self.size = _size_of(value)
        self.found_in = ""  # This is the global that last led to the part.

    def index_of(self, obj: object) -> int | None:
        if obj is self.value:
            return ROOT
        return self.packer.index_of(obj) if self.packer else None

    def holds(self, obj: object) -> bool:
        if self.walk:
            return self.walk.has_met(obj)
        if self.fingerprint is not None and self.claims:
            return obj is self.value or self.claims.has(obj)
        return self.index_of(obj) is not None

    def __del__(self) -> None:
        # The packer goes first, so that the claims can tell which objects only it kept alive.
        self.packer = None
        self.claims = None


def _size_of(value: Any) -> int:
    return len(value) if type(value) in (list, dict, set) else 0


entries: dict[Key, Entry] = {}  # The most recently used entry is last.
_inherited: list[object] = []


def _after_fork() -> None:
    # Freeing the entries would write to their pages, and so copy them.
    _inherited.append(entries.copy())
    entries.clear()


system.after_fork(_after_fork)


def offer(key: Key, entry: Entry) -> None:
    """Cache an entry if it was costly to pack and can be checked for changes later."""
    packed = entry.packed
    # A lone array's stored copy is kept anyway: see buffers.py.
    is_costly = packed.stream_size >= _SMALLEST_STREAM or (entry.part and packed.buffers)
    if not is_costly or not entry.claims:
        return
    if packed.shared or packed.descriptors or packed.problems or packed.addresses:
        return
    entry.fingerprint = fingerprints.of(entry.value)
    if entry.fingerprint is not None:
        entry.claims.seal()
        for other in [other for other, each in entries.items() if _is_only_ours(each)]:
            del entries[other]
        entries[key] = entry
        while len(entries) > _MOST:
            del entries[next(iter(entries))]


def _is_only_ours(entry: Entry) -> bool:
    """Tell whether nothing but this cache keeps an entry's value alive."""
    own_references = _OWN_REFERENCES
    if entry.part is not None:
        own_references += 1
    return sys.getrefcount(entry.value) <= own_references


def unchanged(key: Key, value: object) -> Entry | None:
    """Return the cached entry if the value is the same and unchanged, or else drop the entry."""
    entry = entries.pop(key, None)
    if entry and entry.value is value and entry.fingerprint == fingerprints.of(value):
        entries[key] = entry
        return entry
    return None


def _is_in_use(key: Key, entry: Entry, names: dict[str, object]) -> bool:
    if entry.size != _size_of(entry.value) or _is_only_ours(entry):
        return False
    if entry.part is None:
        uid, binding_name = key
        record = registry.by_uid.get(uid)
        if record is None or (holder := record.target()) is None:
            return False
        return record.kind.read(holder, binding_name) is entry.value
    for name in [entry.found_in, *reversed(names)]:
        if name in names and name[:1] != "_" and parts.is_near(entry.value, names[name]):
            entry.found_in = name
            return True
    return False


def release_unused(names: dict[str, object]) -> None:
    """Drop the entries whose values the notebook no longer uses.

    This is called between statements. `names` are the notebook's globals.
    """
    for key in [key for key, entry in entries.items() if not _is_in_use(key, entry, names)]:
        del entries[key]
