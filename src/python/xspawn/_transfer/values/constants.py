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
from collections.abc import Collection
from typing import NamedTuple

from xspawn import _core
from xspawn._base import sources
from xspawn._stored import stored
from xspawn._transfer.model import origin, policy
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


def _constants_in(modules: list[str], addresses: list[int], words: bool) -> dict[int, Constant]:
    """Return these modules' constants at the addresses: the interned words, or all the others."""
    found = {}
    for module, name, address in _core.globals_at(addresses, modules):
        scope = _globals_of(module)
        value = scope.get(name)
        is_its_own = scope.get("__name__") == module and not name.startswith("__")
        is_wanted = id(value) == address and _is_constant(value) and _is_word(value) == words
        if is_its_own and is_wanted and not policy.is_machinery(module):
            found[address] = Constant(module, name)
    return found


def find(
    addresses: Collection[int], modules: Collection[str], may_import: bool
) -> dict[int, Constant]:
    """Return the constants among the objects at these addresses.

    `modules` are those that loading the value imports anyway. With `may_import`, the modules that
    the user has written or imported are searched too. To search all modules would take milliseconds
    for each value. An interned word counts only for `modules` and the user's own, since nearly
    every value has a key that some library has as a constant.
    """
    own, listed = sources.running_names(), list(addresses)
    with_others = [*own, *sorted(origin.current.imports)] if may_import else []
    return {
        **_constants_in([*with_others, *sorted(modules)], listed, words=False),
        **_constants_in([*own, *sorted(modules)], listed, words=True),
    }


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
