"""The records through which state inside modules travels. None makes a worker import a library."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

from xspawn._base import imports, notices
from xspawn._transfer import reducers, registry
from xspawn._transfer.registry import ABSENT, Kind, Recipe, Record
from xspawn._transfer.state import applying, intent, loggers, places, table, watch


class _Deferred(Kind):
    """Bindings that wait for their module."""

    lazy = volatile = True

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}  # Taken by `names`, for `read` in the same capture.

    def recipe(self, obj: object) -> Recipe:
        return dict, ()

    def read(self, obj: object, name: str) -> Any:
        return self.values.get(name, ABSENT)

    def title(self, record: Record, name: str) -> str:
        return name


class _Settings(_Deferred):
    """Those of the table."""

    is_summary = True

    def __init__(self) -> None:
        super().__init__()
        self._waiting: dict[str, Callable[[], Any]] = {}
        self._sent: dict[str, None] = {}
        self._slow: dict[str, Any] = {}

    def names(self, obj: object) -> Iterable[str]:
        own = (name for name in loggers.configured() if not loggers.is_librarys(name))
        self._sent.update((table.LOGGER + name, None) for name in (*own, *loggers.customised))
        self.values = {name: load() for name, load in self._waiting.items()}
        if not (watch.current and watch.current.is_repeating):
            self._slow = {name: table.read(name) for name in table.SLOW}
        for name in {**table.TABLE, **self._sent}:
            value = self._slow[name] if name in self._slow else table.read(name)
            if value is not ABSENT and (name in self._sent or value != table.TABLE[name].default):
                self._sent[name], self.values[name] = None, value
        return list(self.values)

    def write(self, obj: object, name: str, value: Callable[[], Any]) -> None:
        setting = table.find(name)

        def apply(imported: object) -> None:
            self._waiting.pop(name, None)
            try:
                setting.write(imported, value())
            except Exception as error:
                text = f"{name} could not be set in a worker: {error}"
                notices.warn_once(f"setting {name}", text)

        self._waiting[name] = value
        imports.when_imported(setting.module, apply, key=(self, name))


class _Places(_Deferred):
    """What the tracker has found, after what this process has itself been sent."""

    def names(self, obj: object) -> Iterable[str]:
        self.values = {name: load() for name, load in applying.received.items()}
        self.values.update(watch.current.ledger.bindings() if watch.current else {})
        return list(self.values)

    def write(self, obj: object, name: str, value: Callable[[], Any]) -> None:
        # A notebook that imports a module which it has extracted keeps what it has.
        if not (watch.current and watch.current.ledger.has_made(name)):
            applying.receive(name, value)

    def locate(self, obj: object) -> reducers.Reduced | None:
        return watch.current.ledger.locate(obj) if watch.current else None

    def title(self, record: Record, name: str) -> str:
        return name.split(" ", 2)[-1]


class _Assignments(_Deferred):
    """Format 1 has these in place of places. They are named as "pandas:DataFrame.tidy" is."""

    def write(self, obj: object, name: str, value: Callable[[], Any]) -> None:
        module, _, path = name.partition(":")
        *parents, last = path.split(".")
        steps = (*(("property", each) for each in parents), ("attribute", last))
        applying.receive(
            f"{module} 0 {module}.{path}", lambda: (steps, places.Slot.how, (value(),), 0)
        )


_KINDS = {"settings": _Settings(), "places": _Places(), "assignments": _Assignments()}
_RECORDS = [registry.add(kind, kind, uid, uid) for uid, kind in _KINDS.items()]


def records() -> list[Record]:
    return _RECORDS


def sent_records() -> list[Record]:
    return _RECORDS[:2]


def holds_values() -> bool:
    return bool(_KINDS["settings"].values)


def release() -> None:
    for kind in _KINDS.values():
        kind.values = {}


def uses(modules: Iterable[str], attributes: Iterable[str]) -> Callable[[str], bool]:
    """Whether code that reaches these modules and mentions these attributes uses a module."""

    def is_used(module: str) -> bool:
        reached = [name for name in modules if name and name != "__main__"]
        for name in reached:
            if imports.is_local(found := sys.modules.get(name)):
                homes = map(intent.home_of, list(vars(found).values()))
                reached += {*homes} - {*reached, "__main__"}
        package, _, part = module.partition(".")
        inner = [f"{name}." for name in reached if name.partition(".")[0] == package]
        return any(name.startswith(f"{module}.") or part in attributes for name in inner)

    return is_used
