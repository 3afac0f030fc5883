"""The settings and environment variables under which the notebook imported each installed module.

After `import lib; lib.SIZE = 64; import lib.tables`, the module `lib.tables` may have derived
anything from that size. A template imports modules before it has been sent any change, so it needs
to be told. A *stage* is the plain values that were in force at an import, and staging.py shows them
to the same import in a template or a worker.

The stages go in a file, whose path is in an environment variable. A template that was started for
other stages is therefore replaced, as after any change of the environment.
"""

import enum
import os
import pickle
import sys
import typing
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from xspawn import _core
from xspawn._base import imports
from xspawn._transfer.model import classes, paths, policy
from xspawn._transfer.modules import listed
from xspawn._transfer.modules.differences import Change, ChangedEntry
from xspawn._transfer.modules.former_values import LOST, copy_of, is_portable
from xspawn._transfer.modules.locations import Location
from xspawn._transfer.values import library_objects, reducers

# A change in a variable that starts with XSPAWN_ would not replace a template.
VARIABLE = "_XSPAWN_STAGES"
# A container with more changed entries than this is a cache or a data set.
_MOST_ENTRIES = 100

# Each value is pickled by itself, since loading it may import a library.
_Settings = dict[Location, bytes]


class Stage(NamedTuple):
    """What some imports saw, as far as it differs from what a new process has."""

    modules: list[str]
    settings: _Settings
    variables: dict[str, str | None]  # A variable that was not set has None.


class _Imports(NamedTuple):
    """A run of imports that all had these settings, and this whole environment."""

    modules: list[str]
    settings: _Settings
    environment: dict[str, str]


def _is_librarys(module: str) -> bool:
    """Tell whether a module is installed, and no part of Python.

    A new interpreter has imported much of the standard library before it could be shown a stage.
    """
    return paths.package_of(module) not in sys.stdlib_module_names and imports.is_installed(module)


def _sent_entries(change: Change) -> Iterator[ChangedEntry]:
    """List the changed entries of a library's container, without those that listed.py names."""
    for entry in change.entries:
        is_listed = listed.is_listed(change.module, (*change.steps, (change.how, entry.key)))
        is_derived = change.how == "attribute" and (
            entry.key in policy.BOOKKEEPING or listed.is_derived(change.owner, entry.key)
        )
        if not (entry.is_as_imported or is_listed or is_derived):
            yield entry


def _by_name(value: object) -> object:
    """Refer to a library's class or enum member, such as `np.float64`, or else return LOST."""
    is_member = issubclass(type(value), enum.Enum)
    cls = type(value) if is_member else value
    if not issubclass(type(cls), type):
        return LOST
    module, _, name = classes.full_name(typing.cast(type, cls)).rpartition(".")
    if not imports.is_installed(module) or paths.globals_of(module).get(name) is not cls:
        return LOST
    if is_member:
        member = classes.own_attributes(value).get("_name_")
        if type(member) is not str or not member.isidentifier():  # Flags may be combined.
            return LOST
        name = f"{name}.{member}"
    return reducers.Ready((library_objects.library_object, (module, name, "")))


def _plain_value(value: object, may_be_named: bool) -> object:
    """Return what stands for a value in a stage, or LOST if nothing can."""
    if type(value) is int and _core.is_address(value):
        return LOST
    copy = copy_of(value)
    return _by_name(value) if copy is LOST and may_be_named else copy


def _plain_settings(changes: Iterable[Change]) -> _Settings:
    """Pick the attributes and items inside installed modules that have got plain values.

    Half of a set-up is worse than none. A value is therefore left out if the same statement has
    put an object or an address into the same package.
    """
    by_cause: dict[tuple[str, int], dict[Location, object]] = {}
    for change in changes:
        is_librarys = _is_librarys(change.module) and not policy.is_machinery(change.module)
        has_keys = change.how in ("attribute", "item") and len(change.entries) <= _MOST_ENTRIES
        if not (is_librarys and has_keys and is_portable(change.steps)):
            continue
        if listed.is_environment(change.container):
            continue
        # A class inside a table's item is mostly a name that the library has looked up by itself.
        may_be_named = all(how != "item" for how, _ in change.steps)
        for entry in _sent_entries(change):
            if is_portable(entry.key):
                location = Location(change.module, (*change.steps, (change.how, entry.key)))
                cause = paths.package_of(change.module), entry.moment
                values = by_cause.setdefault(cause, {})
                values[location] = _plain_value(entry.value, may_be_named)
    return {
        location: pickle.dumps(value)
        for values in by_cause.values()
        if not any(each is LOST for each in values.values())
        for location, value in values.items()
    }


class Stages:
    """The record of this process's imports of installed modules."""

    def __init__(self) -> None:
        self._runs: list[_Imports] = []
        self._settings: _Settings = {}

    def begin_users_import(self, changes: Iterable[Change]) -> None:
        """Note the changes that are in force as one of the user's own imports begins."""
        self._settings = _plain_settings(changes)

    def end_import(self, modules: list[str], environment: dict[str, str]) -> None:
        """Record the modules of an outermost import, and the environment in which it began."""
        settings, self._settings = self._settings, {}
        if not (libraries := list(filter(_is_librarys, modules))):
            return
        for run in self._runs:
            if libraries[0] in run.modules:  # This is a reload.
                run.modules.remove(libraries[0])
        last = self._runs[-1] if self._runs else None
        if last and last.settings == settings and last.environment == environment:
            last.modules.extend(libraries)
        else:
            self._runs.append(_Imports(libraries, settings, environment))

    def _stages(self, present: dict[str, str] | None, ignored: set[str]) -> Iterator[Stage]:
        for modules, settings, environment in self._runs:
            differing = () if present is None else environment.items() ^ present.items()
            names = {name for name, _ in differing if not _core.is_read_late(name)} - ignored
            if settings or names:
                variables = {name: environment.get(name) for name in sorted(names)}
                yield Stage(modules, settings, variables)

    def variables(
        self, folder: str, present: dict[str, str] | None, ignored: set[str]
    ) -> dict[str, str]:
        """Write the stages into a folder if there are any, and return the variable with the path.

        `present` is the environment of a worker that takes the place of a fork, and None for any
        other. As in a script, that one's imports are to see the present variables, and so are any
        worker's for the `ignored` ones.
        """
        if not (stages := list(self._stages(present, ignored))):
            return {}
        content = pickle.dumps(stages)
        path = os.path.join(folder, f"stages-{_core.digest(content)}")
        if not os.path.exists(path):
            with open(draft := f"{path}.{os.getpid()}", "wb") as file:
                file.write(content)
            os.replace(draft, path)
        return {VARIABLE: path}
