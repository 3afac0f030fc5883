"""The strings, bytes and tuples that modules keep as constants, and may compare with `is`.

pickle copies such a constant, so a parser that holds `argparse.SUPPRESS` would no longer recognise
it. The pickler calls no reducer for these types. The constants are therefore looked for in its memo
afterwards, and a value that holds one is pickled again with a persistent id in its place.
"""

import contextlib
import importlib
import marshal
import re
import sys
import types
from collections.abc import Collection, Set
from typing import NamedTuple

from xspawn._base import imports
from xspawn._stored import stored
from xspawn._transfer.model import policy
from xspawn._transfer.values import reducers

# In a persistent id, this key says that the second item is a module's constant.
HOLDER = "", "constants"

# The compiler interns these strings, so code that has never seen the module has the same object.
_WORD = re.compile(r"\w+", re.ASCII)
_IMMUTABLE = frozenset([type(None), bool, int, float, str, bytes, type, object])


class Constant(NamedTuple):
    """A global of a module that is bound to a constant."""

    module: str
    name: str


class _ModuleWords(NamedTuple):
    """The interned constants of one module."""

    spec_address: int  # A reload gives the module another spec.
    by_address: dict[int, Constant]


def _is_immutable(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_immutable, value))
    return type(value) in _IMMUTABLE


def _is_constant(value: object) -> bool:
    """Tell whether a value is of a kind that pickle copies. Python has one of each shortest one."""
    if type(value) is str or type(value) is bytes:
        return len(value) > 1
    return type(value) is tuple and len(value) > 0 and _is_immutable(value)


def _is_word(value: object) -> bool:
    return type(value) is str and _WORD.fullmatch(value) is not None


def _globals_of(module: str) -> dict[str, object]:
    """Return a module's globals without waking a lazy module."""
    found = sys.modules.get(module)
    if not issubclass(type(found), types.ModuleType):
        return {}
    scope: dict[str, object] = object.__getattribute__(found, "__dict__")
    return scope


class _Index:
    """The addresses of all modules' constants. It holds no value, so each hit must be checked."""

    def __init__(self) -> None:
        self.words: dict[str, _ModuleWords] = {}
        self.others: dict[int, Constant] = {}
        self.local_modules: set[str] = set()
        self._module_count = 0

    def update(self) -> None:
        """Read the modules that have been imported or reloaded since the last call."""
        for module in list(self.local_modules):
            if id(_globals_of(module).get("__spec__")) != self.words[module].spec_address:
                self._read(module)
        if self._module_count != len(sys.modules):
            self._module_count = len(sys.modules)
            # A module moves to the end of sys.modules as its import ends, so the one that defines
            # a constant is read before those that import it.
            for module in list(sys.modules):
                if module not in self.words:
                    self._read(module)

    def _read(self, module: str) -> None:
        scope = _globals_of(module)
        words = self.words[module] = _ModuleWords(id(scope.get("__spec__")), {})
        if scope.get("__name__") != module or policy.is_machinery(module):
            return
        if imports.is_local(sys.modules.get(module)):
            self.local_modules.add(module)
        for name, value in list(scope.items()):
            if type(value) not in (str, bytes, tuple) or type(name) is not str:
                continue
            if name.startswith("__") or not _is_constant(value):
                continue
            if _is_word(value):
                words.by_address[id(value)] = Constant(module, name)
            elif id(value) not in self.others or not _is_at(self.others[id(value)], id(value)):
                self.others[id(value)] = Constant(module, name)


_index = _Index()


def _is_at(constant: Constant, address: int) -> bool:
    value = _globals_of(constant.module).get(constant.name)
    return id(value) == address and _is_constant(value)


def find(addresses: Set[int], modules: Collection[str], may_import: bool) -> dict[int, Constant]:
    """Return the constants among the objects at these addresses.

    `modules` are those that loading the value imports anyway. With `may_import`, a constant of any
    other module counts too. An interned word counts only if it is a constant of one of `modules` or
    of a local module, since nearly every value has a key that some library has as a constant.
    """
    _index.update()
    found = {
        address: _index.others[address]
        for address in _index.others.keys() & addresses
        if may_import or _index.others[address].module in modules
    }
    for module in (*modules, *_index.local_modules):
        if words := _index.words.get(module):
            for address in words.by_address.keys() & addresses:
                found[address] = words.by_address[address]
    return {address: each for address, each in found.items() if _is_at(each, address)}


def needs_import(value: object) -> bool:
    """Tell whether a receiver must import a constant's module. It only has to intern a word."""
    return not _is_word(value)


def persistent_id(constant: Constant, value: object) -> tuple[object, ...]:
    """Return the persistent id of a constant.

    The pickler asks for the persistent id of each object inside it too, so it holds a copy.
    """
    if type(value) is tuple:
        copy = reducers.Ready((tuple, (list(value),)))
    else:
        assert isinstance(value, str | bytes)
        copy = reducers.Ready((marshal.loads, (marshal.dumps(value, 2),)))
    return HOLDER, reducers.Ready((_own_constant, (f"{constant.module}:{constant.name}", copy)))


@stored
def _own_constant(path: str, copy: object) -> object:
    """Return this process's own constant, or the copy if its module has no equal one."""
    if type(copy) is str and _is_word(copy):
        return sys.intern(copy)
    module, _, name = path.partition(":")
    with contextlib.suppress(Exception):  # The value is of use without that module too.
        own = vars(importlib.import_module(module))[name]
        if _is_constant(own) and own == copy:
            return own
    return copy
