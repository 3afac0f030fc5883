"""Noticing that a cell has changed state inside one of the user's own modules.

A worker imports such a module afresh, so it would silently see the old state.
"""

import itertools
import sys
import time
import types
from collections.abc import Iterable
from typing import Any

from xspawn._base import imports, notices

_WIDEST, _DEEPEST = 50, 3
_QUICK = 0.0005  # A module that takes longer to check is checked only where a statement names it.


def _fingerprint(value: Any, module: str, depth: int = 0) -> object:
    """Enough of a value to tell most changes, at a bounded cost."""
    cls = type(value)
    if cls in (int, float, bool, type(None)):
        return repr(value) if cls is float else value
    if cls in (str, bytes):
        return hash(value)
    if (issubclass(cls, type) and value.__module__ == module) or cls.__module__ in (
        module,
        "types",
        "argparse",
    ):
        value = getattr(value, "__dict__", None) if not issubclass(cls, types.ModuleType) else None
        value = {k: v for k, v in (value or {}).items() if not str(k).startswith("_")}
        cls = dict
    if depth == _DEEPEST or not issubclass(cls, (dict, list, set, tuple)):
        return id(value) if depth < _DEEPEST else None
    items = itertools.chain.from_iterable(value.items()) if issubclass(cls, dict) else value
    return len(value), [
        _fingerprint(item, module, depth + 1) for item in itertools.islice(items, _WIDEST)
    ]


def _state_of(module: types.ModuleType) -> dict[str, object]:
    return {
        name: _fingerprint(value, module.__name__)
        for name, value in list(vars(module).items())
        if not name.startswith("__") and not issubclass(type(value), types.ModuleType)
    }


class LocalModules:
    def __init__(self) -> None:
        self._states: dict[str, dict[str, object]] = {}
        self._slow: set[str] = set()
        self._imported: list[types.ModuleType] = []
        self._exempt: set[tuple[str, str]] = set()
        self._changes: dict[tuple[str, str], str] = {}  # Where each module's name first changed.
        imports.on_local_import.append(self._note_import)
        imports.install()
        for module in filter(imports.is_local, list(sys.modules.values())):
            if module.__name__ != "__main__" and not module.__name__.startswith("xspawn"):
                self._note_import(module)

    def _note_import(self, module: types.ModuleType) -> None:
        self._imported.append(module)
        self._states[module.__name__] = {}

    def exempt(self, module: str, path: str) -> None:
        """Assignments do follow."""
        self._exempt.add((module, path.partition(".")[0]))

    def check(self, names: Iterable[str], values: dict[str, Any], place: str) -> None:
        """After a statement that mentioned `names`."""
        # What modules do to each other while they are imported, they do in a worker too.
        imported = {module.__name__ for module in self._imported}
        self._imported.clear()
        self._changes = {key: at for key, at in self._changes.items() if key[0] not in imported}
        named = {_home_of(values[name]) for name in names if name in values} if self._slow else ()
        for name, before in list(self._states.items()):
            if name not in sys.modules or (
                name in self._slow and name not in named and not imported
            ):
                continue
            started = time.perf_counter()
            try:
                now = self._states[name] = _state_of(sys.modules[name])
            except RuntimeError:  # Another thread is changing it.
                continue
            if time.perf_counter() - started > _QUICK / len(self._states):
                self._slow.add(name)
            for changed in () if imported else {*now, *before}:
                if now.get(changed) != before.get(changed):
                    self._changes.setdefault((name, changed), place)

    def notes(self, reached: Iterable[str]) -> dict[str, str]:
        """By dotted name, what will not follow into a worker that uses these modules."""
        packages = {name.partition(".")[0] for name in reached if name}
        return {
            f"{module}.{name}": (
                f"{place} changed `{module}.{name}`. Workers import `{module}` afresh and will not "
                "see that. Make the change in an initializer, or at the start of the function."
            )
            for (module, name), place in self._changes.items()
            if module.partition(".")[0] in packages and (module, name) not in self._exempt
        }

    def warn(self, reached: Iterable[str]) -> None:
        if self._changes:
            for name, note in self.notes(reached).items():
                notices.warn_once(f"local {name}", note)


def _home_of(value: object) -> object:
    if issubclass(type(value), types.ModuleType):
        return vars(value).get("__name__")
    return (
        value.__module__
        if isinstance(value, (type, types.FunctionType))
        else type(value).__module__
    )
