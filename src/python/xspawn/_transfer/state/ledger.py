"""All that is to follow from this process's modules, as the bindings of one record."""

import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from xspawn._base import imports, notices
from xspawn._transfer import origin, reducers
from xspawn._transfer.packing import Packer
from xspawn._transfer.registry import ABSENT
from xspawn._transfer.state import paths, places, policy
from xspawn._transfer.state.places import Cause, Place, Site
from xspawn._transfer.state.tracking import Change, Tracking

_CURE = "Make that call in a pool's initializer, or at the start of the function."


class Ledger:
    def __init__(self, tracking: Tracking) -> None:
        self._tracking = tracking
        self._places: dict[object, Place] = {}
        self._names: dict[Place, str] = {}
        self._numbers = itertools.count()
        self._payloads: dict[Place, tuple[Any, ...]] = {}
        # By module and site: what to say if a worker uses that module.
        self._stays: dict[tuple[str, Site], str] = {}
        self._vetted = True
        self._expected: set[tuple[int, paths.Step]] = set()
        # Calls that have been seen to change something.
        self.effective: set[tuple[str, str]] = set()

    def enter(self, place: Place) -> Place:
        """It, or the one that is known for the same place."""
        step = place.steps[-1] if isinstance(place, places.Slot) else place.how
        key = (id(place.obj), step) if place.obj is not None else place.title()
        if key not in self._places:
            self._names[place] = (
                f"{place.module} {os.getpid()}.{next(self._numbers)} {Place.title(place)}"
            )
        self._vetted = False
        # The latest change is made last.
        known = self._places[key] = self._places.pop(key, place)
        return known

    def has_made(self, name: str) -> bool:
        return name in self._names.values()

    def _slot(self, module: str, steps: paths.Steps, obj: Any, holder: Any) -> Place:
        is_item = steps[-1][0] == "item"
        place = self.enter(
            places.Items(module, steps[:-1], obj) if is_item else places.Slot(module, steps, obj)
        )
        place.holder = holder
        return place

    def has(self, change: Change, key: Any) -> bool:
        """Whether this is inside what follows already, which is read as it is at the time."""
        obj, step = change.obj, (change.how, key)
        if change.anchor:
            obj, step = change.anchor[1], change.steps[change.anchor[0]]
        sorts = {"item": "items", "members": "members"}
        place = self._places.get((id(obj), sorts.get(step[0], step)))
        if place is None or not (cause := place.causes.get(step[1] if step[0] == "item" else None)):
            return False
        return cause.site is not None and not cause.why_it_stays

    def note(self, change: Change, key: Any, old: Any, new: Any, cause: Cause | None) -> None:
        """Without a cause, it has the one that the place had."""
        steps, obj, holder = (*change.steps, (change.how, key)), change.obj, change.holder
        if change.anchor:
            count, obj, holder = change.anchor
            steps, old = steps[: count + 1], ABSENT
        how, key = steps[-1]
        if how == "members":
            place, key = self.enter(places.Members(change.module, steps[:-1], obj)), None
            place.holder = holder
        else:
            place = self._slot(change.module, steps, obj, holder)
        key = key if how == "item" else None
        place.note(key, old, new, cause or place.causes[key])
        if not change.anchor:
            place.forget_if_undone(key, new)
        if isinstance(place, places.Slot) and how == "attribute":
            reducers.note_replaced(obj, steps[-1][1], place.original, place.value())

    def note_named(self, named: Place, old: Any, cause: Cause) -> None:
        place = self.enter(named)
        place.note(None, old, None, cause)
        if isinstance(place, places.Slot) and place.steps[-1][0] == "attribute":
            reducers.note_replaced(place.obj, place.steps[-1][1], place.original, place.value())

    def note_opaque(self, packages: dict[str, Site]) -> bool:
        """Returns whether any has changed."""
        changed = list(self._tracking.opaque.changed(packages))
        for obj in changed:
            self._tracking.opaque.drop(obj)
            if path := self._tracking.tracker.path_of(obj):
                place = self.enter(places.Whole(path[0], path[1], obj))
                place.holder = obj
                place.note(None, obj, obj, Cause(packages[path[0].partition(".")[0]]))
        return bool(changed)

    def expect(self, slot: places.Slot) -> None:
        """Any change to it is to follow."""
        if self._tracking.tracker.knows(slot.obj):
            self._expected.add((id(slot.obj), slot.steps[-1]))
        else:
            self.enter(slot).causes.setdefault(None, Cause(None, is_vetted=True))

    def expects(self, change: Change, key: Any) -> bool:
        return change.how == "attribute" and (id(change.obj), (change.how, key)) in self._expected

    def note_staying(self, module: str, site: Site, why: str, cure: str = _CURE) -> None:
        outcome = f"Workers have `{module}` as it is after its import."
        self._stays[module, site] = f"{site} (`{site.text}`) {why}. {outcome} {cure}"

    def _vet(self) -> None:
        """Half of a set-up would be worse than none."""
        parts: dict[Cause, dict[Place, list[Any]]] = {}
        for place in self._places.values():
            for key, cause in place.causes.items():
                if not cause.is_vetted:
                    parts.setdefault(cause, {}).setdefault(place, []).append(key)
        for cause, keys in parts.items():
            cause.is_vetted = True
            contents = [(place.steps, place.content(keys[place]) or ()) for place in keys]
            trial = Packer(str, store=True, locate=self.locate).pack(contents)
            # A thread that listens to a multiprocessing queue is there for workers too.
            if not cause.why_it_stays or trial.shared:
                cause.why_it_stays = next((f"a {holds}" for holds, _ in trial.problems), "")
            # Else it was made at first use, as it will be in a worker.
            has_data = any(type(x) in (str, float) for _, each in contents for x in each)
            if (
                cause.why_it_stays
                and cause.site
                and cause.site.cell
                and (cause.is_set_up or has_data)
            ):
                why = f"made a change with {cause.why_it_stays}, which stays behind in this process"
                for package in {place.module.partition(".")[0] for place in keys}:
                    self.note_staying(package, cause.site, why)
        self._vetted = True

    def locate(self, obj: object) -> reducers.Reduced | None:
        """An object that a worker's own import makes too."""
        path = self._tracking.tracker.path_of(obj)
        is_whole = (id(obj), "whole") in self._places
        return (paths.follow, path[:2]) if path and not path[2] and not is_whole else None

    def _imports(self) -> Iterator[tuple[str, Any]]:
        named = origin.current.imports
        for module, packages in self._tracking.effects.items():
            file = imports.file_of(found := sys.modules.get(module))
            is_local = imports.is_local(found)
            # Every big library adds to the standard library's registers, for its own use.
            wanted = [
                p
                for p in packages
                if is_local
                or p not in sys.stdlib_module_names
                or (p in named and p not in policy.USED_BY_ALL)
            ]
            if found and wanted:
                files = {module: file} if is_local and "." not in module else {}
                yield f"{module} import {' '.join(sorted(wanted))}", files

    def bindings(self) -> dict[str, Any]:
        if not self._vetted:
            self._vet()
        found = dict(self._imports()) if self._tracking.effects else {}
        found.update((f"{module} reload", when) for module, when in self._tracking.reloads.items())
        for key, place in list(self._places.items()):
            if place.holder is not None and not self._tracking.tracker.knows(place.holder):
                del self._places[key], self._names[place]  # Its module no longer leads to it.
            elif (keys := place.following()) and (content := place.content(keys)) is not None:
                # The same object while nothing is rebound, so that a large value can be reused.
                last = self._payloads.get(place)
                place.unsent.clear()
                if not (last and last[3] == place.serial and places.is_identical(last[2], content)):
                    self._payloads[place] = place.steps, place.how, content, place.serial
                found[self._names[place]] = self._payloads[place]
        return found

    def release(self) -> None:
        self._payloads.clear()

    def listing(self) -> Iterator[tuple[str, Site]]:
        for place in self._places.values():
            for key in place.following():
                if site := place.causes[key].site:
                    yield place.title(key), site

    def staying(self, is_used: Callable[[str], bool]) -> Iterable[str]:
        return [text for (module, _), text in self._stays.items() if is_used(module)]

    def warn(self, is_used: Callable[[str], bool]) -> None:
        for text in self.staying(is_used) if self._stays else ():
            notices.warn_once(text, text)
