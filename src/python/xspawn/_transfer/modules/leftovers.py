"""The functions and names that a reload leaves behind, which a new worker's import does not make.

After `import config, data` and a reload of `config`, a `from config import load` in data.py still
has the old function. A worker gets it once its own import of `data` has ended. It likewise gets
the old `config` itself, if that was deleted from sys.modules and imported anew. Classes and
instances that `data` has imported stay those of the latest source.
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
from xspawn._transfer.model import paths
from xspawn._transfer.modules.former_values import LOST, copy_of
from xspawn._transfer.modules.places import Place, is_global_among, place_for_global

_FUNCTIONS = types.FunctionType, type(functools.lru_cache(id))
_CODE = *_FUNCTIONS, type, types.ModuleType, types.BuiltinFunctionType


class _Copy(NamedTuple):
    """A global of a local module that has another such module, or one of its functions."""

    home: str
    value: weakref.ref[object]


class FormerDefinitions:
    """The functions and modules of earlier versions that other local modules hold as globals."""

    def __init__(self, tracker: _core.StateTracker) -> None:
        self._tracker = tracker
        self._copies: dict[tuple[str, str], _Copy] = {}  # The key is the holder and its global.
        self._defined: dict[str, list[weakref.ref[object]]] = {}  # The keys are modules.

    def note_import(self, module: str) -> None:
        """Note a module and its functions, and find the copies of those that are now replaced."""
        present, values = sys.modules.get(module), paths.globals_of(module).values()
        earlier = (each() for each in self._defined.get(module, ()))
        current = {id(present), *map(id, values)}
        replaced = {id(each) for each in earlier if each is not None} - current
        self._defined[module] = [
            weakref.ref(each)
            for each in values
            if type(each) in _FUNCTIONS and getattr(each, "__module__", None) == module
        ]
        if type(present) is types.ModuleType:
            self._defined[module].append(weakref.ref(present))
        if not replaced:
            return
        for holder in sources.running_names():
            for name, value in paths.globals_of(holder).items():
                if id(value) in replaced:
                    self._copies[holder, name] = _Copy(module, weakref.ref(value))
                    # A worker's own import would find the new one at the end of its path.
                    self._tracker.disown(value)

    def note_update_in_place(self, module: str) -> None:
        """Forget the plain functions to which `%autoreload` has given a module's new code."""
        self._copies = {
            key: each
            for key, each in self._copies.items()
            if each.home != module or type(each.value()) is not types.FunctionType
        }

    def places(self, following: list[Place]) -> Iterator[Place]:
        """List the globals that still have such a value, unless they are sent in any case."""
        for (holder, name), copy in self._copies.items():
            value, is_sent = copy.value(), is_global_among(following, holder, name)
            if value is paths.read(sys.modules.get(holder), "attribute", name) and not is_sent:
                yield place_for_global(holder, name, value)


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


class LibraryReload:
    """A reload of an installed module, as after setting a variable that its import reads.

    A live worker does not repeat it, so the plain values that it changes count as changes.
    """

    def __init__(self, module: str) -> None:
        self._module = module
        self._before = self._plain_values()

    def _plain_values(self) -> dict[str, str]:
        """Return the module's plain globals, each as text."""
        copies = ((name, copy_of(value)) for name, value in paths.globals_of(self._module).items())
        return {name: repr(copy) for name, copy in copies if copy is not LOST}

    def note_new_values(self, tracker: _core.StateTracker) -> None:
        values = paths.globals_of(self._module)
        for name, _ in self._plain_values().items() - self._before.items():
            tracker.take_as_added(sys.modules[self._module], name, values[name])
