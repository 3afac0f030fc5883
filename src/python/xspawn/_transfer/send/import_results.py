"""The owner's answer to a worker whose import has made parts of a local module differently.

modules/outlines.py finds those parts. The worker gets the owner's values for them, as they are now.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

from xspawn import _core
from xspawn._base import imports
from xspawn._transfer.definitions import kinds
from xspawn._transfer.definitions.packed import is_atom
from xspawn._transfer.model import paths, registry
from xspawn._transfer.model.manifest import Key
from xspawn._transfer.model.registry import ABSENT
from xspawn._transfer.modules import mending, outlines, watch
from xspawn._transfer.modules.differences import Change
from xspawn._transfer.modules.locations import Location, PartSet
from xspawn._transfer.send import snapshot
from xspawn._transfer.send.capture import capture
from xspawn._transfer.send.sender import Sender

_Values = dict[tuple[str, paths.Steps], object]  # The keys are plain `Location`s.


class Answer(NamedTuple):
    """The path of a snapshot, and the binding in it that has the fields of `mending.Results`."""

    path: str
    key: Key


def _set_since_import(module: str) -> set[paths.Steps]:
    """Return the places that have been given another value. A hand-over sends that one."""
    found: set[paths.Steps] = set()
    reports = watch.current.tracking.tracker.changes_since(0).values() if watch.current else ()
    for change in (Change.of(fields) for fields in reports if fields):
        is_named = all(type(key) in (str, int, type(None)) for _, key in change.steps)
        if change.module == module and is_named and change.how in ("attribute", "slot"):
            changed = (each.key for each in change.entries if not each.is_as_imported)
            found.update((*change.steps, (change.how, key)) for key in changed)
    return found


def _is_librarys(value: object) -> bool:
    """Tell whether a module has only borrowed an object, of which a worker must keep its own."""
    if is_atom(value) or type(value) is tuple or callable(value):
        return False
    homes = [module for module, _, _ in _core.globals_at([id(value)], None)]
    if watch.current and (path := watch.current.tracking.tracker.path_of(value)):
        homes.append(path[0])
    return any(map(imports.is_installed, homes))


def _displaced() -> list[mending.Displaced]:
    found = watch.current.tracking.tracker.displaced() if watch.current else []
    return [mending.Displaced(*fields) for fields in found]


class _AsImported:
    """A view of a module in which the objects that its import made are still in their places."""

    def __init__(self, module: str) -> None:
        self._module, self._set = module, _set_since_import(module)
        self._displaced = _displaced()

    def _original(self, holder: object, step: paths.Step) -> object:
        for each in self._displaced:
            if each.holder is holder and (each.how, each.key) == step:
                return each.original
        return None

    def follow(self, steps: paths.Steps) -> object:
        """Return the object at the end of a path, or raise LookupError if it has gone."""
        found = paths.follow(self._module, ())
        for count, step in enumerate(steps, 1):
            if (original := self._original(found, step)) is not None:
                found = original
            elif steps[:count] in self._set or (found := paths.read(found, *step)) is ABSENT:
                raise LookupError
        return found


def _values_of(parts: list[Location]) -> _Values:
    values, as_imported = {}, functools.cache(_AsImported)
    for module, steps in parts:
        if not outlines.refused.covers(module, steps):
            with contextlib.suppress(LookupError):
                if not _is_librarys(value := as_imported(module).follow(steps)):
                    values[module, steps] = value
    return values


def _displaced_inside(parts: PartSet) -> list[tuple[object, ...]]:
    """List the import's objects that have left their places inside these parts."""
    tracker = watch.current.tracking.tracker if watch.current else None
    paths_to = ((each, tracker and tracker.path_of(each.holder)) for each in _displaced())
    return [tuple(each) for each, path in paths_to if path and parts.covers(*path)]


@contextlib.contextmanager
def _offering(values: _Values) -> Iterator[tuple[Sender, Key]]:
    """Make a binding of the values, and a sender that will not take them for a worker's own."""
    parts = PartSet()
    for location in values:
        parts.add(*location)
    scope = {"results": (values, _displaced_inside(parts))}
    record = registry.add(scope, kinds.NAMESPACE, "an import", target=lambda: scope)
    try:
        yield Sender(replaces_fork=True, is_lacking=parts.covers), (record.uid, "results")
    finally:
        scope.clear()


def _arrives_whole(values: _Values) -> bool:
    """Tell whether values can be sent without a stand-in, or a handle to be opened again."""
    if all(map(is_atom, values.values())):
        return True
    with registry.lock, _offering(values) as (sender, key):
        found = capture(sender, [key], with_settings=False)
    return all(packed.is_whole for packed in found.bindings.values())


@contextlib.contextmanager
def answering(parts: list[Location]) -> Iterator[Answer]:
    """Send those of the parts that can be. For the others, the worker's own import does better."""
    values = _values_of(parts)
    for location, value in list(values.items()):
        if _arrives_whole({location: value}):
            outlines.given.add(*location)
        else:
            outlines.refused.add(*location)
            del values[location]
    with _offering(values) as (sender, key):
        taken = snapshot.take(sender, [key], with_settings=False)
    yield Answer(taken.path, key)
