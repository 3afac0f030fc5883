"""Finding, in a forked worker, the objects that its owner means.

A fork has its owner's objects at the same addresses. The owner therefore sends an address in place
of an object that the fork inherited. baseline.py decides which objects those are.
"""

import gc
import sys
import types
from collections.abc import Collection
from typing import Any

from xspawn import _core
from xspawn._transfer.definitions import kinds
from xspawn._transfer.model import classes, registry
from xspawn._transfer.model.manifest import Address, Landmark, Manifest
from xspawn._transfer.model.registry import Record

# In a persistent id, this key says that the second item is an Address.
HOLDER = "", "inherited"

# The globals as they were at the fork. Keeping them means that no update frees an inherited value,
# whose finalizer could remove a file that the notebook still uses.
_at_birth: dict[str, object] | None = None
_landmarks: dict[str, Landmark] = {}  # The keys are uids.
_records: dict[str, Record] = {}
_wanted: set[Address] = set()
_objects: dict[Address, object] = {}


def note_birth() -> None:
    """Keep the globals that this new fork has inherited."""
    global _at_birth
    # This keeps the earlier objects alive in a fork of a fork too.
    _objects[0, id(_at_birth)] = _at_birth
    _at_birth = dict(vars(sys.modules["__main__"]))


def is_fork() -> bool:
    """Tell whether this process is a forked worker."""
    return _at_birth is not None


def was_bound(scope: dict[str, object], name: str) -> bool:
    """Tell whether this global came with the fork, and so was not bound by the worker itself."""
    if _at_birth is None:
        return False
    return name in _at_birth or scope is not vars(sys.modules["__main__"])


def address_of(obj: object) -> Address:
    return id(obj), id(type(obj))


def _signature(obj: Any) -> int:
    """Return a number that tells a definition from a later one at the same address."""
    if type(obj) is types.FunctionType:
        code = obj.__code__
        return hash((id(code), code, code.co_filename, code.co_qualname))
    if issubclass(type(obj), type):
        return hash((obj.__qualname__, id(classes.real_dict(obj)), id(obj.__mro__)))
    return 0


def landmark_of(record: Record) -> Landmark:
    obj = record.target()
    return Landmark(address_of(obj), _signature(obj), kinds.NAMES[record.kind], record.name)


def is_marked_by(landmark: Landmark, obj: object) -> bool:
    """Tell whether an object is the definition that a landmark describes."""
    return address_of(obj) == landmark.address and _signature(obj) == landmark.signature


def find_class(landmark: Landmark) -> object:
    """Return the class of this process that has the landmark, or None."""
    if kinds.BY_NAME[landmark.kind] is not classes.CLASS:
        return None
    return next((cls for cls in classes.all_classes() if is_marked_by(landmark, cls)), None)


def find_objects(addresses: Collection[Address]) -> dict[Address, object]:
    """Search this process for the objects at these addresses.

    An address is never turned into an object without a search, since its object may have been
    freed.
    """
    roots = [_at_birth, vars(sys.modules["__main__"]), sys.modules]
    found = _core.find_objects(roots, [address for address, _ in addresses])
    return {address_of(obj): obj for obj in found.values() if address_of(obj) in addresses}


def find_anywhere(address: Address) -> object:
    """Find an object among all that the garbage collector tracks, even if only a frame holds it."""
    gc.unfreeze()
    try:
        for obj in gc.get_objects():
            if id(obj) == address[0] and address_of(obj) == address:
                return obj
    finally:
        gc.freeze()
    raise LookupError("this worker was forked without the import's own value")


def expect(manifest: Manifest) -> None:
    """Note the inherited objects that a snapshot refers to. Each is sought only when needed."""
    if manifest.inherited:
        definitions, addresses = manifest.inherited
        _landmarks.update((uid, landmark) for uid, landmark in definitions.items() if landmark)
        _wanted.update(addresses)


def object_at(address: Address) -> object:
    """Return the inherited object at an address, or raise LookupError if it has gone."""
    if address not in _objects:
        # One search finds all that a snapshot refers to.
        _objects.update(find_objects({address, *_wanted} - _objects.keys()))
        _wanted.clear()
    if address not in _objects:
        raise LookupError("it refers to an object that this worker has dropped since its fork")
    return _objects[address]


def adopt(uid: str, landmark: Landmark, obj: object) -> Record:
    """Record an inherited definition under the uid that the owner gave it after the fork."""
    record = _records[uid] = kinds.enter(obj, kinds.BY_NAME[landmark.kind], landmark.name, uid)
    return record


def record_for(uid: str) -> Record | None:
    """Return the record of a definition that this process has, whether received or inherited."""
    if (record := registry.by_uid.get(uid)) is not None or uid not in _landmarks:
        return record
    landmark = _landmarks[uid]
    return adopt(uid, landmark, object_at(landmark.address))
