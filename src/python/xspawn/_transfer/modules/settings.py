"""The records through which state inside modules travels.

None of them makes a worker import a library.
"""

import functools
import sys
from collections.abc import Callable, Collection, Iterable

from xspawn._base import imports, notices
from xspawn._transfer.model import registry
from xspawn._transfer.model.manifest import LazyValue
from xspawn._transfer.model.registry import ABSENT, Kind, Recipe, Record
from xspawn._transfer.modules import (
    applying,
    binding_names,
    fork_table,
    initializers,
    loggers,
    outlines,
    past_views,
    repeated_imports,
    rewinding,
    table,
    watch,
)
from xspawn._transfer.modules.places import is_equal
from xspawn._transfer.modules.setting import Setting
from xspawn._transfer.values import reducers


class _Deferred(Kind):
    """A kind whose bindings are applied only once their module is imported."""

    lazy = volatile = True

    def __init__(self) -> None:
        self.values: dict[str, object] = {}  # `names` takes these, for `read` in the same capture.

    def recipe(self, obj: object) -> Recipe:
        return dict, ()

    def read(self, obj: object, name: str) -> object:
        return self.values.get(name, ABSENT)

    def vouches_for(self, name: str) -> bool:
        return True

    def title(self, record: Record, name: str) -> str:
        return name

    def release(self) -> None:
        self.values = {}


def _write_setting(name: str, setting: Setting, value: LazyValue, module: object) -> None:
    try:
        setting.write(module, value.load())
    except Exception as error:
        notices.warn_once(f"setting {name}", f"{name} could not be set in a worker: {error}")


class _Settings(_Deferred):
    """The kind of the settings in table.py."""

    is_summary = True

    def __init__(self) -> None:
        super().__init__()
        self._waiting: dict[str, LazyValue] = {}
        self._sent: dict[str, None] = {}
        self.readings: dict[str, object] = {}  # Each setting as it was last read, in this cell.

    def due(self) -> list[str]:
        """Name the settings to read. A loop of `submit` leaves out those that cannot matter."""
        packages = watch.current.due if watch.current and self.readings else None
        has_library = packages is None or not sys.stdlib_module_names.issuperset(packages)
        if packages is None or "logging" in packages:
            loggers.note_changes()
            own = loggers.notebooks()
            self._sent.update((table.LOGGER + name, None) for name in (*own, *loggers.customised))
        names = {**table.TABLE, **self._sent}
        if packages is None:
            return list(names)
        # Any library may use any other, so one library makes all the quick settings due.
        return [
            name
            for name in names
            if name in table.ALWAYS
            or table.package_of(name) in packages
            or (has_library and name not in table.SLOW)
        ]

    def names(self, obj: object) -> Iterable[str]:
        self.readings.update((name, table.read(name)) for name in self.due())
        self.values = {name: value.to_hand_on() for name, value in self._waiting.items()}
        for name, value in self.readings.items():
            if value is not ABSENT and (name in self._sent or value != table.TABLE[name].default):
                self._sent[name], self.values[name] = None, value
        return list(self.values)

    def release(self) -> None:
        self.values, self.readings = {}, {}

    def write(self, obj: object, name: str, value: LazyValue) -> None:
        setting = table.find(name)

        def apply(imported: object) -> None:
            self._waiting.pop(name, None)
            _write_setting(name, setting, value, imported)

        self._waiting[name] = value
        repeated_imports.note_setting(name, value)
        imports.when_imported(setting.module, apply, key=(self, name))


class _Places(_Deferred):
    """The kind of the changes that the tracker has found, and of those that were sent here."""

    def names(self, obj: object) -> Iterable[str]:
        self.values = applying.to_hand_on(has_tracker=watch.current is not None)
        self.values.update((name, each.to_hand_on()) for name, each in past_views.received.items())
        if watch.current:
            self.values.update(watch.current.ledger.bindings())
        return list(self.values)

    def write(self, obj: object, name: str, value: LazyValue) -> None:
        # A notebook that imports a module which it has extracted keeps what it has.
        is_own = watch.current and watch.current.ledger.has_made(name)
        if not is_own and not rewinding.receive(name, value):
            repeated_imports.listen()
            applying.receive(name, value)

    def vouches_for(self, name: str) -> bool:
        return not (watch.current and name in watch.current.ledger.unchecked)

    def locate(self, name: str, obj: object) -> reducers.Reduced | None:
        return watch.current.ledger.locate(obj, name) if watch.current else None

    def title(self, record: Record, name: str) -> str:
        return binding_names.parse(name).detail or name


class _Assignments(_Deferred):
    """The kind that format 1 has in place of `_Places`, with names like "pandas:DataFrame.tidy"."""

    def write(self, obj: object, name: str, value: LazyValue) -> None:
        module, _, path = name.partition(":")
        *parents, last = path.split(".")
        steps = (*(("property", each) for each in parents), ("attribute", last))
        as_place = LazyValue(lambda: (steps, "slot", (value.load(),), 0))
        applying.receive(binding_names.of_place(module, "0", f"{module}.{path}"), as_place)


class _Initializers(_Deferred):
    """The kind of the functions that are marked with @xspawn.initializer."""

    def names(self, obj: object) -> Iterable[str]:
        self.values = dict(initializers.registered)
        return list(self.values)

    def write(self, obj: object, name: str, value: LazyValue) -> None:
        initializers.receive(name, value.load)


class _Outlines(_Deferred):
    """The kind of the outlines of local modules, for a fork or a worker in its place."""

    def names(self, obj: object) -> Iterable[str]:
        self.values = {"outlines": outlines.to_hand_on()}
        return list(self.values)

    def write(self, obj: object, name: str, value: LazyValue) -> None:
        outlines.receive(value)
        repeated_imports.listen()


class _ForkSettings(_Deferred):
    """The kind of the settings in fork_table.py."""

    def names(self, obj: object) -> Iterable[str]:
        readings = {name: table.read_safely(name, each) for name, each in fork_table.TABLE.items()}
        self.values = {
            name: value
            for name, value in readings.items()
            if value is not None and value is not ABSENT
        }
        return list(self.values)

    def write(self, obj: object, name: str, value: LazyValue) -> None:
        setting = fork_table.TABLE[name]
        apply = functools.partial(_write_setting, name, setting, value)
        imports.when_imported(setting.module, apply, key=(self, name))


_SETTINGS = _Settings()
_KINDS = {
    "settings": _SETTINGS,
    "places": _Places(),
    "initializers": _Initializers(),
    "assignments": _Assignments(),
    "outlines": _Outlines(),
    "fork settings": _ForkSettings(),
}
_RECORDS = {uid: registry.add(kind, kind, uid, uid) for uid, kind in _KINDS.items()}


def records() -> list[Record]:
    """Return all the records through which state inside modules can arrive."""
    return list(_RECORDS.values())


class Readings:
    """The state inside modules as a hand-over has just read it."""

    def __init__(self) -> None:
        self._settings = dict(_SETTINGS.readings)
        self._places = watch.current.ledger.bindings() if watch.current else None
        self._initializers = dict(initializers.registered)
        # For each setting that is due: the function that reads it, and its earlier value.
        self._due: list[tuple[Callable[[], object], object]] | None = None

    def are_current(self, modules: frozenset[str]) -> bool:
        """Tell whether work that uses these modules would be sent the same again."""
        current = watch.current
        if current is None or not current.glance(modules):
            return False
        if current.ledger.bindings() is not self._places:
            return False
        if self._due is None or "logging" in (current.due or ()):  # There may be new loggers.
            self._due = [
                (table.reader_of(name), self._settings.get(name, ABSENT))
                for name in _SETTINGS.due()
            ]
        for read, before in self._due:
            if (now := read()) is not before and not is_equal(now, before):
                return False
        return initializers.registered == self._initializers


def is_record(uid: str) -> bool:
    """Tell whether a uid is that of one of this module's records."""
    return uid in _KINDS


def sent_records(
    modules: Collection[str], replaces_fork: bool, is_fork: bool, is_start: bool = False
) -> list[Record]:
    """Return the records for work that uses these modules, in a worker of this kind."""
    if watch.current:
        watch.current.reach(modules)
    # The outlines come first, since applying a setting may import a local module.
    uids = ["outlines"] if (replaces_fork or is_fork) and outlines.exist() else []
    uids += ["settings", "places"]
    if initializers.registered:
        uids.append("initializers")
    if replaces_fork and is_start:
        uids.append("fork settings")
    return [_RECORDS[uid] for uid in uids]


def holds_values() -> bool:
    return bool(_SETTINGS.values)


def release() -> None:
    """Let go of the values that the last capture has read."""
    for kind in _KINDS.values():
        kind.release()


def uses(modules: Collection[str], attributes: Iterable[str]) -> Callable[[str], bool]:
    """Return a test for whether code with these modules and attributes uses a given module."""

    def is_used(module: str) -> bool:
        reached = watch.modules_behind(modules)
        package, _, part = module.partition(".")
        inner = [f"{name}." for name in reached if name.partition(".")[0] == package]
        return any(name.startswith(f"{module}.") or part in attributes for name in inner)

    return is_used
