"""The changes inside modules that were in force at each of the user's imports.

After `import config, data; config.SIZE = 64`, a `from config import SIZE` in data.py has the old
value. A worker imports `data` when it first needs it, so it has to turn `config` back for that time
(rewinding.py). An *epoch* is a run of imports with no change and no reload between them.
"""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypedDict

from xspawn import _core
from xspawn._base import imports
from xspawn._transfer.model import classes, paths
from xspawn._transfer.model.registry import ABSENT
from xspawn._transfer.modules import binding_names, reach, turning
from xspawn._transfer.modules.binding_names import Sort
from xspawn._transfer.modules.differences import Change
from xspawn._transfer.modules.former_values import LOST, Copier, Former, is_portable
from xspawn._transfer.modules.former_versions import FormerVersions
from xspawn._transfer.modules.places import (
    Place,
    is_global_among,
    is_shells_patch,
    place_for_global,
)

# A container with more changed entries than this is a cache or a data set, and is not turned back.
_MOST_ENTRIES = 1000
_MOST_COPIED = 3000  # The copies that one import makes have at most so many members in all.
_MUTABLE = dict, list, set

# This has how each container differs from its import now, by the tracker's number.
_Changes = Mapping[int, Change | None]


class Past(TypedDict, total=False):
    """How a container stood in an epoch. Kept modules store its pickle.

    A key that it does not name was as the container's own import had left it. If it has none of the
    optional fields, the container is not to be turned back.
    """

    steps: paths.Steps
    how: str
    kept: list[object]  # These keys still have the value that they had then.
    values: dict[object, object]
    contents: dict[object, object]  # These keys' values have been changed in place since.
    removed: list[object]
    # These keys had a value that is no longer known. Each has the local modules that spell it.
    lost: dict[object, list[str]]
    members: list[object]  # A list, deque or set has this in place of the other fields.


class ModulesPast(TypedDict):
    """The value of a binding "MODULE past PID.EPOCH": the containers that changed before it."""

    containers: list[Past]
    # A fork gets only the bindings that have changed. This makes it get all after any import.
    version: int


def is_ordered(module: str, how: str) -> bool:
    """Tell whether a kind of container is always compared before an import.

    Only then is it known whether a change of that container came before the import.
    """
    return how in ("attribute", "item") or (
        how not in ("cached", "weak") and imports.is_users_module(module)
    )


class _Snapshot(NamedTuple):
    """The entries of one container that differed from its import as an epoch began."""

    entries: dict[object, Former] | None  # This is None if there were too many.
    removed: list[object]
    # These are the tracker's serials of the entries that only their addresses would tell apart.
    serials: dict[object, int]

    @property
    def has_mutable_copies(self) -> bool:
        return any(type(each.copy) in (tuple, *_MUTABLE) for each in (self.entries or {}).values())

    def is_like(self, other: "_Snapshot") -> bool:
        if self.entries is None or other.entries is None:
            return self.entries is other.entries
        if list(self.entries) != list(other.entries) or self.removed != other.removed:
            return False
        if self.serials != other.serials:
            return False
        return all(map(Former.is_like, self.entries.values(), other.entries.values()))


@dataclass
class _Container:
    module: str
    steps: paths.Steps
    how: str
    snapshots: dict[int, _Snapshot] = field(default_factory=dict)  # The keys are epochs.
    # While the tracker has this serial for the container, the latest snapshot is still true. It is
    # None if that snapshot has copies, whose originals the tracker does not look into.
    settled_at: int | None = None

    @property
    def is_globals(self) -> bool:
        return not self.steps and self.how == "attribute"

    def as_of(self, epoch: int) -> _Snapshot | None:
        earlier = [each for each in self.snapshots if each <= epoch]
        return self.snapshots[max(earlier)] if earlier else None


class _Sent(NamedTuple):
    """A container that workers get."""

    container: _Container
    change: Change | None  # This is None if no module leads to the container any more.
    keys: set[object] | None  # Workers get these of its keys. None stands for all.


def _snapshot_of(change: Change, copier: Copier) -> _Snapshot:
    if change.how == "members":
        if classes.native(type(change.container), "__len__")(change.container) > _MOST_ENTRIES:
            return _Snapshot(None, [], {})
        formers = (Former.of(each, copier) for each in turning.content_of(change.container))
        return _Snapshot(dict(enumerate(formers)), [], {})
    if change.is_whole or len(change.entries) > _MOST_ENTRIES:
        return _Snapshot(None, [], {})
    entries = {
        each.key: Former.of(each.value, copier)
        for each in change.entries
        if not each.is_as_imported and is_portable(each.key)
    }
    vague = {key for key, each in entries.items() if each.copy is LOST and not each.reference}
    serials = {e.key: e.serial for e in change.entries if is_portable(e.key) and e.key in vague}
    return _Snapshot(entries, list(filter(is_portable, change.removed)), serials)


def _past_members(container: object, formers: list[Former]) -> list[object] | None:
    """Return the members that a container had, or None if it still has them or some are lost."""
    present = [] if container is None else turning.content_of(container)
    is_as_long = container is not None and len(present) == len(formers)
    if is_as_long and all(map(Former.is_content_of, formers, present)):
        return None
    by_address = {id(each): each for each in present}
    members = []
    for former in formers:
        member = by_address.get(former.address, LOST)
        members.append(member if former.is_content_of(member) else former.recall())
    return None if any(each is LOST for each in members) else members


def _past_of(sent: _Sent, snapshot: _Snapshot, alive: dict[int, object]) -> Past:
    """Describe a snapshot by how it differs from the present.

    `alive` has the former values that imports have kept, by address.
    """
    container, change, keys = sent
    holder = change.holder if change else None
    if container.is_globals:
        holder = sys.modules.get(container.module)
    past = Past(steps=container.steps, how=container.how)
    is_latest = snapshot is container.snapshots[max(container.snapshots)]
    is_as_then = is_latest and change is not None and change.serial == container.settled_at
    # A library's import asks which attributes are kept, so those are always spelled out.
    if snapshot.entries is None or (is_as_then and container.how != "attribute"):
        return past
    if container.how == "members":
        if (members := _past_members(holder, list(snapshot.entries.values()))) is not None:
            past["members"] = members
        return past
    removed = [key for key in snapshot.removed if keys is None or key in keys]
    past.update(Past(kept=[], values={}, contents={}, removed=removed, lost={}))
    entries = change.entries if change and snapshot.serials else []
    serials = {each.key: each.serial for each in entries if is_portable(each.key)}
    for key, former in snapshot.entries.items():
        if keys is not None and key not in keys:
            continue
        present = ABSENT if holder is None else paths.read(holder, container.how, key)
        recalled = former.recall()
        if recalled is LOST:
            recalled = alive.get(former.address, LOST)
        is_other = type(present) in _MUTABLE and id(present) != former.address
        if key in snapshot.serials and recalled is not present:  # An address may have been reused.
            is_other = is_other or snapshot.serials[key] != serials.get(key)
        if present is not ABSENT and not is_other and former.is_content_of(present):
            past["kept"].append(key)
        elif recalled is LOST:
            is_users = imports.is_users_module(container.module)
            past["lost"][key] = reach.spelling(key) if is_users else []
        elif not is_other and type(present) in _MUTABLE and type(present) is type(recalled):
            past["contents"][key] = recalled
        else:
            past["values"][key] = recalled
    return past


class Epochs:
    """The record of which modules were imported in each epoch, and of the changes at its start."""

    def __init__(self, tracker: _core.StateTracker) -> None:
        self._tracker = tracker
        # This has a line for each epoch, with the names of its modules.
        self._imported, self._latest = "", 0
        self._containers: dict[int, _Container] = {}  # The keys are the tracker's numbers.
        # These globals got another module's changed value at their import. Each has its address.
        self._copies: dict[tuple[str, str], int] = {}
        self._versions = FormerVersions()

    def begin_import(self, changes: list[Change], reloaded: str | None) -> None:
        """Begin a new epoch, if a module is being reloaded or anything has changed since the last.

        `changes` must be all that are in force, since the tracker does not look inside a list or a
        dict that the notebook has put in a module.
        """
        changed, for_users = {}, Copier(_MOST_COPIED)
        for change in changes:
            if is_ordered(change.module, change.how) and is_portable(change.steps):
                known = _Container(change.module, change.steps, change.how)
                known = self._containers.setdefault(change.number, known)
                if known.settled_at == change.serial:
                    continue
                copier = for_users if imports.is_users_module(change.module) else Copier(0)
                snapshot, earlier = _snapshot_of(change, copier), known.as_of(self._latest)
                if earlier is None or not snapshot.is_like(earlier):
                    changed[change.number] = snapshot
                known.settled_at = None if snapshot.has_mutable_copies else change.serial
        if changed or reloaded:
            self._imported, self._latest = f"{self._imported}\n", self._latest + 1
        if reloaded:
            self._versions.end(reloaded, self._latest)
            # A reload ends changes without a new serial.
            for container in self._containers.values():
                container.settled_at = None
        for number, snapshot in changed.items():
            self._containers[number].snapshots[self._latest] = snapshot
        entries = (
            entry for change in changes if change.how != "cached" for entry in change.entries
        )
        values = (each.value for each in entries if not each.is_as_imported)
        # The front end's own hooks lead to all of the shell, which would take long to search.
        self._tracker.set_foreign([each for each in values if not is_shells_patch(each)])

    def note_local_import(self, module: str, left_over: dict[str, object]) -> None:
        """Record the plain globals of a local module whose own import or reload has just ended."""
        self._versions.begin(module, self._latest, left_over)

    def note_patch(self, changes: list[Change], module: str) -> None:
        """Begin a new epoch, since a module has got a new version without an import."""
        self.begin_import(changes, reloaded=module)
        self._tracker.set_foreign([])
        self._versions.begin_patched(module, self._latest)

    def end_import(self, modules: list[str]) -> None:
        """Record the modules that an import has run, and the changed values that they copied."""
        self._imported += "".join(f" {name}" for name in modules)
        objects = [
            former.address
            for container in self._containers.values()
            if container.how == "attribute" and (snapshot := container.as_of(self._latest))
            for former in (snapshot.entries or {}).values()
            if former.copy is LOST
        ]
        for module, name, address in _core.globals_at(objects, modules) if objects else ():
            self._copies[module, name] = address

    def _living_copies(self) -> Iterator[tuple[str, str, object]]:
        for (module, name), address in self._copies.items():
            if id(value := paths.read(sys.modules.get(module), "attribute", name)) == address:
                yield module, name, value

    def copied_patches(self, following: Sequence[Place]) -> list[Place]:
        """List the globals that got a patch at their import, which a worker's import would miss.

        A template has imported an installed module without any patch. A local module misses only
        one that is no longer in the `following` places.
        """
        slots = [place for place in following if place.how == "slot"] if self._copies else []
        sent = {id(place.content[0]) for place in slots if len(place.content) == 1}
        found = []
        for module, name, value in self._living_copies():
            if is_global_among(slots, module, name) or not callable(value):
                continue
            home = paths.home_of(value)
            is_patch = home == "unittest.mock" or imports.is_users_module(home)
            is_missed = imports.is_installed(module) if id(value) in sent else is_patch
            if is_missed:
                found.append(place_for_global(module, name, value))
        return found

    def _sent(self, following: Sequence[Place], changes: _Changes) -> Iterator[_Sent]:
        """List what workers get. The rest of a library may describe this process, or be secret."""
        keys: dict[object, set[object] | None] = {}
        for place in following:
            if type(place.key) is int:
                keys[place.key] = None
            elif place.is_tracked and isinstance(place.key, tuple):
                number, key = place.key
                keys[number] = {*(keys.get(number) or ()), key}
        for number, container in self._containers.items():
            if imports.is_users_module(container.module):
                yield _Sent(container, changes.get(number), None)
            elif number in keys:
                yield _Sent(container, changes.get(number), keys[number])

    def _with_former_versions(self, module: str, all_sent: list[_Sent]) -> list[_Sent]:
        """Add to a reloaded module's globals, in each epoch, the values that its version gave."""
        unchanged = _Sent(_Container(module, (), "attribute"), None, None)
        found = (each for each in all_sent if each.container.is_globals)
        sent = next((each for each in found if each.change), unchanged)
        merged = _Container(module, (), "attribute")
        for epoch in {*sent.container.snapshots, *self._versions.boundaries(module)}:
            snapshot = sent.container.as_of(epoch) or _Snapshot({}, [], {})
            if snapshot.entries is not None:
                values = self._versions.values_in(module, epoch).items()
                given = {name: each for name, each in values if name not in snapshot.removed}
                snapshot = snapshot._replace(entries=given | snapshot.entries)
            merged.snapshots[epoch] = snapshot
        others = [each for each in all_sent if not each.container.is_globals]
        return [*others, sent._replace(container=merged)]

    def bindings(
        self, following: Sequence[Place], changes: _Changes
    ) -> Iterator[tuple[str, object]]:
        """List the bindings from which a worker can turn the places that it gets back in time."""
        yield binding_names.of("builtins", Sort.EPOCHS, os.getpid()), self._imported
        by_module: dict[str, list[_Sent]] = {}
        for sent in self._sent(following, changes):
            by_module.setdefault(sent.container.module, []).append(sent)
        for module in self._versions.modules():
            by_module[module] = self._with_former_versions(module, by_module.get(module, []))
        if reaches := reach.among({*by_module, *(place.module for place in following)}):
            yield binding_names.of("builtins", Sort.REACHES, os.getpid()), reaches
        alive = {id(value): value for _, _, value in self._living_copies()}
        for module, all_sent in by_module.items():
            for epoch in sorted({each for sent in all_sent for each in sent.container.snapshots}):
                pasts = [
                    _past_of(sent, sent.container.snapshots[epoch], alive)
                    for sent in all_sent
                    if epoch in sent.container.snapshots
                ]
                value = ModulesPast(containers=pasts, version=len(self._imported))
                yield binding_names.of(module, Sort.PAST, f"{os.getpid()}.{epoch}"), value
