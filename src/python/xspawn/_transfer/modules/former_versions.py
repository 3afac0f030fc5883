"""What the earlier versions of a reloaded module have left in other local modules.

After `import config, data` and a reload of `config`, a `from config import SIZE, load` in data.py
still has the old number and the old function. A new worker runs only the latest source. Its import
of `data` is therefore shown the old plain values (epochs.py), and the old functions are put into
`data` once that import has ended. Classes and instances stay those of the latest source.
"""

import dis
import functools
import sys
import types
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from xspawn import _core
from xspawn._base import sources
from xspawn._transfer.model import paths, policy
from xspawn._transfer.modules.former_values import LOST, Copier, Former, copy_of
from xspawn._transfer.modules.places import Place

_MOST_COPIED = 3000  # The copies of one module's values have at most so many members in all.
_FUNCTIONS = types.FunctionType, type(functools.lru_cache(id))
_CODE = *_FUNCTIONS, type, types.ModuleType, types.BuiltinFunctionType


class _Version(NamedTuple):
    """The plain globals of a module as one import left them, and the epochs that saw them."""

    values: dict[object, Former]
    first_epoch: int
    end_epoch: int = sys.maxsize

    def was_seen_in(self, epoch: int) -> bool:
        return self.first_epoch <= epoch < self.end_epoch


def _plain_globals(module: str) -> dict[object, Former]:
    copier, values = Copier(_MOST_COPIED), dict[object, Former]()
    for name, value in paths.globals_of(module).items():
        if name not in policy.BOOKKEEPING and (copy := copier.copy(value)) is not LOST:
            values[name] = Former(id(value), copy, None)
    return values


class FormerVersions:
    """The plain values of local modules, for as long as another module's import has seen them."""

    def __init__(self) -> None:
        self._latest: dict[str, _Version] = {}
        self._former: dict[str, list[_Version]] = {}
        self._imported_in: dict[str, int] = {}  # This has the epoch of each module's last import.

    def begin(self, module: str, epoch: int, left_over: dict[str, object]) -> None:
        """Record a module whose import has just ended. It has not made the globals `left_over`."""
        for version in self._former.get(module, ()):
            for name, value in left_over.items():
                version.values.setdefault(name, Former.of(value, Copier(0)))
        self._latest[module] = _Version(_plain_globals(module), epoch)
        self._imported_in[module] = epoch

    def begin_patched(self, module: str, epoch: int) -> None:
        """Record a patched module. A value that it still has counts as its import left it."""
        values, present = _plain_globals(module), paths.globals_of(module)
        earlier = self._latest[module].values if module in self._latest else {}
        for name, former in earlier.items():
            if name in present and id(present[str(name)]) == former.address:
                values[name] = former
        self._latest[module] = _Version(values, epoch)

    def end(self, module: str, epoch: int) -> None:
        """Note that a module's version ends, and forget the versions that nobody has seen."""
        if latest := self._latest.get(module):
            self._former.setdefault(module, []).append(latest._replace(end_epoch=epoch))
        for name, versions in self._former.items():
            others = {at for other, at in self._imported_in.items() if other != name}
            versions[:] = [each for each in versions if any(map(each.was_seen_in, others))]

    def modules(self) -> list[str]:
        return [module for module, versions in self._former.items() if versions]

    def boundaries(self, module: str) -> set[int]:
        """Return the epochs at which a former version of a module began or ended."""
        return {at for each in self._former[module] for at in (each.first_epoch, each.end_epoch)}

    def values_in(self, module: str, epoch: int) -> dict[object, Former]:
        """Return those of a module's values in an epoch that a later version has replaced."""
        then = next((each.values for each in self._former[module] if each.was_seen_in(epoch)), {})
        now = self._latest[module].values
        return {name: each for name, each in then.items() if each is not now.get(name)}


class _Copy(NamedTuple):
    """A global of a local module that has a function of another."""

    home: str
    function: weakref.ref[object]


class FormerFunctions:
    """The functions of earlier versions that other local modules still hold as globals."""

    def __init__(self, tracker: _core.StateTracker) -> None:
        self._tracker = tracker
        self._copies: dict[tuple[str, str], _Copy] = {}  # The key is the holder and its global.
        self._defined: dict[str, list[weakref.ref[object]]] = {}  # The keys are modules.

    def note_import(self, module: str) -> None:
        """Note a module's functions, and find the copies of those that this import has replaced."""
        values = paths.globals_of(module).values()
        earlier = (each() for each in self._defined.get(module, ()))
        replaced = {id(each) for each in earlier if each is not None} - set(map(id, values))
        self._defined[module] = [
            weakref.ref(each)
            for each in values
            if type(each) in _FUNCTIONS and getattr(each, "__module__", None) == module
        ]
        if not replaced:
            return
        for holder in sources.running_names():
            for name, value in paths.globals_of(holder).items():
                if id(value) in replaced:
                    self._copies[holder, name] = _Copy(module, weakref.ref(value))
                    # A worker's own import would find the new function at the end of its path.
                    self._tracker.disown(value)

    def note_update_in_place(self, module: str) -> None:
        """Forget the plain functions to which `%autoreload` has given a module's new code."""
        self._copies = {
            key: each
            for key, each in self._copies.items()
            if each.home != module or type(each.function()) is not types.FunctionType
        }

    def places(self, following: list[Place]) -> Iterator[Place]:
        """List the globals that still have such a function, unless they are sent in any case."""
        for (holder, name), copy in self._copies.items():
            steps, function = (("attribute", name),), copy.function()
            is_sent = any(each.module == holder and each.steps == steps for each in following)
            if function is paths.read(sys.modules.get(holder), "attribute", name) and not is_sent:
                yield Place(holder, steps, "slot", (function,), key=(holder, name))


def _names_bound_by(version: sources.Version) -> set[str]:
    steps = dis.get_instructions(sources.code_of(version))
    return {step.argval for step in steps if step.opname in ("STORE_NAME", "STORE_GLOBAL")}


def _can_be_replaced(value: object, module: str) -> bool:
    """Tell whether a live worker may get a copy of a module's value in place of its own.

    Only code and plain values may, since any other could be large or unsendable. A container that
    another module holds too may not, since that module would go on with the worker's own.
    """
    if type(value) in (list, dict, set):
        others = [each for each in sources.running_names() if each != module]
        if _core.globals_at([id(value)], others):
            return False
    return issubclass(type(value), _CODE) or copy_of(value) is not LOST


class DroppedNames:
    """The finder of globals that a reload has left in a module, although its source has lost them.

    Old functions may still use them. A worker's import does not make them, so they count as
    changes.
    """

    def __init__(self, tracker: _core.StateTracker) -> None:
        self._tracker = tracker
        self._versions: dict[str, sources.Version] = {}

    def note_import(self, module: str) -> dict[str, object]:
        """Tell the tracker of the globals that an import has left over, and return them."""
        if module not in sources.running_names():
            return {}
        earlier, version = self._versions.get(module), sources.running_version(module)
        self._versions[module] = version
        if earlier is None or earlier.digest == version.digest:
            return {}
        dropped = _names_bound_by(earlier) - _names_bound_by(version)
        left_over = {
            name: value
            for name, value in paths.globals_of(module).items()
            if name in dropped and _can_be_replaced(value, module)
        }
        for name, value in left_over.items():
            self._tracker.take_as_added(sys.modules[module], name, value)
        return left_over
