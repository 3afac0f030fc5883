"""The state in this process's modules that workers must get, as the bindings of one record.

Each change that the tracker finds has one of three outcomes. It is *listed* (listed.py, policy.py),
or *reported* because it cannot be sent, or else it is *sent*. The ledger holds values only from a
hand-over until the end of that cell.
"""

import itertools
import operator
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from xspawn._base import imports, notices
from xspawn._transfer.changes import fingerprints
from xspawn._transfer.definitions.packing import Packer
from xspawn._transfer.model import origin, paths, policy
from xspawn._transfer.modules import applying, binding_names, listed, opaque, places, reach
from xspawn._transfer.modules.binding_names import Sort
from xspawn._transfer.modules.differences import Change, Site
from xspawn._transfer.modules.getters import Getters
from xspawn._transfer.modules.places import Place, Places
from xspawn._transfer.modules.resources import AddressFinder, Resources
from xspawn._transfer.modules.tracking import Tracking
from xspawn._transfer.values import library_objects, reducers

_CURE = "Make that call in a function that you mark with @xspawn.initializer."
# Every big library adds to the registries of these modules, for its own use.
_USED_BY_ALL = ("builtins", "collections", "dataclasses", "functools", "inspect", "logging")
_EFFORT = 2000  # The unit is an object, or a kilobyte of memory.

# A payload is a place's steps, how, content and serial; see places.py. It is a plain tuple
# because kept modules store its pickle.
Payload = tuple[paths.Steps, str, tuple[object, ...], int]


class _Offer(NamedTuple):
    """A place's payload, which stays the same object for as long as its content is unchanged."""

    payload: Payload
    fingerprint: int | None


def _is_same_content(payload: Payload, place: Place) -> bool:
    """Tell whether a payload holds the very objects that a place does, or equal plain values."""
    _, _, content, serial = payload
    if serial != place.serial or len(content) != len(place.content):
        return False
    if content is place.content:
        return True
    return all(
        old is new or (places.is_plain(new, depth=0) and type(old) is type(new) and old == new)
        for old, new in zip(content, place.content, strict=True)
    )


def _title_of(place: Place) -> str:
    return paths.title(place.module, place.steps) if place.steps else place.title


def _unit_of(place: Place) -> str:
    """Return the unit whose changes go or stay together: an installed package or a local module."""
    return paths.package_of(place.module) if imports.is_installed(place.module) else place.module


def _is_one_cause(one: Site, other: Site) -> bool:
    """Tell whether two changes may have been made by one statement."""
    return one.run == other.run and (one.line == other.line or not one.line or not other.line)


class Ledger:
    """The places that follow to workers, and the reasons why others stay behind."""

    def __init__(self, tracking: Tracking, sites: list[Site], resources: Resources) -> None:
        self._tracking, self.tracker = tracking, tracking.tracker
        self._resources = resources
        self._makes_places = Places(self.tracker, sites)
        self.getters = Getters(self.tracker)
        # These are the binding names of the places that were handed over, by key.
        self._names: dict[object, str] = {}
        self._numbers = itertools.count()
        # This maps a place's key to the serial that was judged, and to why the place stays behind.
        self._verdicts: dict[object, tuple[int, str]] = {}
        # These are the warnings to give if a worker uses a package.
        self._stays: dict[tuple[str, Site], str] = {}
        self._stuck_iterators: dict[tuple[str, Site], str] = {}
        # The remaining attributes hold on to values, until `release`.
        self._serial = 0  # `_tracked` is complete up to this serial of the tracker's.
        self._displacements = 0
        self._tracked: dict[int, list[Place]] = {}  # The keys are the tracker's numbers.
        self._changes: dict[int, Change | None] = {}
        self._untracked: list[Place] = []
        self._following: list[Place] = []
        self._offers: dict[object, _Offer] = {}
        self._bindings: dict[str, object] | None = None
        # By the id of each opaque object that is sent, this has the name of its binding.
        self._opaque: dict[int, str] = {}
        # These bindings are too large to check here. A sender checks them as it does globals.
        self.unchecked: set[str] = set()

    def release(self) -> None:
        """Let go of all values."""
        self._serial, self._bindings, self._changes = 0, None, {}
        self._tracked, self._untracked, self._following = {}, [], []
        self._offers, self._opaque, self.unchecked = {}, {}, set()

    def note_changes(self) -> bool:
        """Make places of what the tracker found since the last call, and tell if any changed."""
        if self._serial == self.tracker.serial:
            return False
        if self._serial == 0:
            library_objects.replaced.clear()
        is_displaced = self._displacements != self.tracker.displacements
        found = self.tracker.changes_since(0 if is_displaced else self._serial)
        self._serial, self._displacements = self.tracker.serial, self.tracker.displacements
        has_any = False
        for number, fields in found.items():
            change = Change.of(fields) if fields else None
            made = self._makes_places.of(change) if change else []
            self._changes[number] = change
            has_any |= bool(made or self._tracked.get(number))
            self._tracked[number] = made
        if has_any:
            self._bindings = None
        return has_any

    def _opaque_places(self, packages: list[str] | None) -> Iterator[Place]:
        for obj, module, steps, is_certain in self.tracker.opaque_objects(packages):
            is_listed = imports.is_installed(module) and listed.is_listed(module, steps)
            if is_listed or not (found := opaque.content_of(obj, is_certain)):
                continue
            if not module:  # No path leads to the object, so it has to go inside its container.
                self.tracker.carry(obj)
            elif opaque.is_stuck_iterator(obj):
                self._stuck_iterators[paths.package_of(module), Site()] = (
                    f"`{paths.title(module, steps)}` has been advanced, and cannot be sent. In a "
                    f"clean worker it starts from its beginning. {_CURE}"
                )
            else:
                place = Place(module, steps, *found, key=(module, id(obj)))
                self._opaque[id(obj)] = self._name_of(place)
                yield place

    def update(self, packages: list[str] | None) -> None:
        """Read again what the tracker cannot see, in these packages or in all.

        That is the content of objects that came after the import, opaque objects, and getters.
        """
        self.note_changes()
        if packages and self._bindings is not None:
            self._refresh(packages, self._bindings)
            self.note_changes()  # Reading an opaque object may have marked its container.
        if packages is None or self._bindings is None:
            self._stuck_iterators = {}
            self._untracked = [*self._opaque_places(None), *self.getters.places()]
            self.note_changes()
            self._choose_following()
            epochs = self._tracking.epochs
            self._following += epochs.copied_patches(self._following)
            former = list(self._tracking.former_definitions.places(self._following))
            # These come first, since another place may lie inside one of them.
            self._following = [*former, *self._following]
            bindings = dict(self._imports())
            for module, reload in self._tracking.reloads.by_module.items():
                bindings[binding_names.of(module, Sort.RELOAD)] = tuple(reload)
            bindings.update(epochs.bindings(self._following, self._changes))
            for place in self._following:
                is_due = packages is None or paths.package_of(place.module) in packages
                bindings[self._name_of(place)] = self._payload_of(place, is_due)
            self._bindings = bindings

    def _refresh(self, packages: list[str], bindings: dict[str, object]) -> None:
        """Read again the places of these packages, and replace the payloads that differ."""
        read = *self._opaque_places(packages), *self.getters.places(packages)
        fresh = {each.key: each for each in read}
        changed = {}
        for at, place in enumerate(self._following):
            if paths.package_of(place.module) in packages:
                now = self._following[at] = fresh.get(place.key, place)
                name, payload = self._name_of(now), self._payload_of(now, is_due=True)
                if payload is not bindings.get(name):
                    changed[name] = payload
        if changed:
            self._bindings = {**bindings, **changed}

    def bindings(self) -> dict[str, object]:
        """Return each payload by its name. It is the same dict for as long as none changes."""
        return {} if self._bindings is None else self._bindings

    def _name_of(self, place: Place) -> str:
        name = self._names.get(place.key)
        # After a reload, the path to an old container may start in a module that has imported it.
        if name is None or binding_names.parse(name).module != place.module:
            number = binding_names.number_of(name) if name else self._next_number()
            name = binding_names.of_place(place.module, number, _title_of(place))
            self._names[place.key] = name
        return name

    def _next_number(self) -> str:
        return f"{os.getpid()}.{next(self._numbers)}"

    def has_made(self, name: str) -> bool:
        """Tell whether this very process has named a binding. A fork has its owner's names too."""
        return f" {os.getpid()}." in name and name in self._names.values()

    def named_places(self) -> list[tuple[str, Place]]:
        """List the places of the last `update`, each with the name of its binding."""
        return [(self._name_of(place), place) for place in self._following]

    def _payload_of(self, place: Place, is_due: bool) -> Payload:
        """Return a place's payload, which is the previous object if the content is unchanged.

        Unless the place `is_due`, a change inside the objects that it holds is not looked for.
        """
        last, name = self._offers.get(place.key), self._name_of(place)
        if last is not None and not _is_same_content(last.payload, place):
            last = None
        if last is not None and (not is_due or name in self.unchecked):
            return last.payload
        if last is None:
            content = place.content
        else:
            _, _, content, _ = last.payload
        fingerprint = fingerprints.of(content, _EFFORT)
        if fingerprint is None:
            self.unchecked.add(name)
        elif last is not None and fingerprint == last.fingerprint:
            return last.payload
        else:
            self.unchecked.discard(name)
        payload = place.steps, place.how, content, place.serial
        self._offers[place.key] = _Offer(payload, fingerprint)
        return payload

    def _why_it_stays(self, place: Place) -> str:
        """Return what keeps a place from being sent, or "" if nothing does.

        This tries to pack the place, once for each change of it.
        """
        serial, why = self._verdicts.get(place.key, (-1, ""))
        if serial == place.serial:
            return why
        why = self._resources.bond_of(place)
        # On Python 3.11 a worker cannot tell the changes that it has applied from its own.
        if why and applying.has_put(place.module, place.steps, place.content):
            why = ""
        if place.how == "frozen":
            why = "a member of a frozenset"
        if not why:
            packer, addresses = Packer(str, store=True, locate=self.locate), AddressFinder()
            if imports.is_installed(place.module):
                packer.persistent_id = addresses  # type: ignore[method-assign]
            problems = packer.pack((place.steps, place.content)).problems
            if problems:
                type_name, _ = problems[0]
                why = f"a {type_name}"
            elif addresses.has_found:
                why = "an address in memory"
        self._verdicts[place.key] = place.serial, why
        return why

    def _choose_following(self) -> None:
        """Choose the places to send, and write the warnings for those that stay behind.

        Half of a set-up is worse than none, so a change that cannot be sent holds back the others
        that the same statement made in the same package.
        """
        tracked = itertools.chain.from_iterable(self._tracked.values())
        candidates = [
            place
            for place in (*sorted(tracked, key=operator.attrgetter("serial")), *self._untracked)
            # To put the import's value back in the user's module resets it in live workers too.
            if not place.is_undone
            or place.key in self._names
            or imports.is_users_module(place.module)
        ]
        in_threads = self._resources.modules_in_threads() if candidates else set()
        obstacles: dict[str, dict[Site, str]] = {}
        dropped: set[Place] = set()
        alone: dict[tuple[str, Site], str] = {}
        for place in candidates:
            if place.site is None or not self._is_vetted(place):
                continue
            is_installed = imports.is_installed(place.module)
            why = self._why_it_stays(place)
            if why and place.how == "cached":
                dropped.add(place)  # A function that caches its results can compute them again.
                continue
            if not why and is_installed and (place.module, place.site.run) in in_threads:
                is_patch = policy.is_machinery(place.module) or place.how in ("cached", "weak")
                why = "" if is_patch else "a thread"
            if why and place.how in ("weak", "frozen"):
                # This is no part of a set-up, so the statement's other changes go.
                dropped.add(place)
                alone[paths.package_of(place.module), place.site] = (
                    f"{place.site} made a change with {why} in `{place.title}`, which stays "
                    f"behind in this process. {_CURE}"
                )
            elif why:
                obstacles.setdefault(_unit_of(place), {}).setdefault(place.site, why)
        self._following = []
        self._stays = {**self.getters.unseen(), **self._stuck_iterators, **alone}
        for unit, reasons in obstacles.items():
            for site, why in reasons.items():
                self._stays[paths.package_of(unit), site] = (
                    f"{site} made a change with {why}, which stays behind in this process. "
                    f"Workers have `{unit}` without what that code changed in it. {_CURE}"
                )
        for place in candidates:
            sites = obstacles.get(_unit_of(place), {})
            is_held = place.site is not None and any(_is_one_cause(place.site, s) for s in sites)
            if place not in dropped and not (is_held and self._is_vetted(place)):
                self._following.append(place)

    def _is_vetted(self, place: Place) -> bool:
        """Tell whether a place must pass a trial packing before it is sent.

        A plain assignment need not. What it cannot send arrives as a stand-in, as a global would.
        """
        return place.is_tracked and not place.is_undone and not self.getters.is_assigned(place)

    def locate(self, obj: object, binding: str = "") -> reducers.Reduced | None:
        """Reduce an object that a worker's own import makes too, unless the binding is its own."""
        path = None if self._opaque.get(id(obj)) == binding else self.tracker.path_of(obj)
        return (paths.follow, path) if path else None

    def shared_path(self, obj: object, binding: str | None) -> tuple[str, paths.Steps] | None:
        """Return the path to a worker's own copy of an object, if all its changes are sent.

        A value that holds the object then shares it with its module, as it does here. `binding` is
        the name of that value if it is a place.
        """
        path = self.tracker.path_of(obj)
        if path is None:
            return None
        if binding is not None and id(obj) in self._opaque:
            return None if self._opaque[id(obj)] == binding else path
        module, steps = path
        if module in self._tracking.imported_earlier:
            return None
        if any(package == paths.package_of(module) for package, _ in self._stays):
            return None
        if not imports.is_installed(module):
            return path
        is_named = len(steps) <= 2 and all(how in ("attribute", "slot") for how, _ in steps)
        is_sent = not policy.is_machinery(module) and not listed.is_listed(module, steps)
        is_shared = is_sent and (is_named or binding is not None)
        return path if is_shared and type(obj) in (dict, list, set) else None

    def _imports(self) -> Iterator[tuple[str, object]]:
        """List the imports that a worker has to repeat, each with the modules that call for it."""
        named = origin.current.imports
        changed = {p.module for p in self._following if p.is_tracked and p.how != "cached"}
        for name, effect in sorted(self._tracking.effects.items(), key=lambda each: each[1].began):
            module = sys.modules.get(name)
            is_local = imports.is_local(module)
            wanted = {
                package
                for package in effect.packages
                if is_local
                or package not in sys.stdlib_module_names
                or (package in named and package not in _USED_BY_ALL)
            }
            if effect.subclassed and self._may_ask_for_subclasses():
                wanted |= effect.subclassed
            # A library's note that it has made an import must not arrive without that import.
            wanted |= effect.importers & changed
            if module is not None and wanted:
                files = {name: imports.file_of(module)} if is_local and "." not in name else {}
                yield binding_names.of(name, Sort.IMPORT, *sorted(wanted)), files

    def _may_ask_for_subclasses(self) -> bool:
        return self.getters.spells_subclasses or bool(reach.spelling_outright("__subclasses__"))

    def listing(self) -> Iterator[tuple[str, Site]]:
        """List the title of each place that is sent, with what changed it if that is known."""
        for place in self._following:
            if place.site is not None and not place.is_undone:
                yield place.title, place.site

    def staying(self, is_used: Callable[[str], bool]) -> Iterable[str]:
        """Return the warnings about changes that stay behind, for the packages that are used."""
        return [text for (module, _), text in self._stays.items() if is_used(module)]

    def warn(self, is_used: Callable[[str], bool]) -> None:
        if self._stays:
            for text in self.staying(is_used):
                notices.warn_once(text, text)
