"""Annotations, which from Python 3.14 are code that runs when they are first read.

A hand-over must not be the first to read them. It would fix their values in the notebook, or fail
on a name that is not yet defined. Until the notebook has read them, their code is sent instead.
"""

import dis
import gc
import sys
import types
from typing import Any

from xspawn import _core

ARE_LAZY = sys.version_info >= (3, 14)
_STORES = ("BUILD_MAP", "MAP_ADD", "STORE_SUBSCR")
_REFERENCE_STATE = (
    "__forward_is_argument__",
    "__forward_is_class__",
    "__forward_module__",
    "__owner__",
    "__extra_names__",
)


def evaluated(holder: Any) -> object:
    """Return the annotations of a function or class, or None if reading them would run code."""
    if isinstance(holder, type):
        return vars(holder).get("__annotations__", vars(holder).get("__annotations_cache__"))
    if not ARE_LAZY or holder.__annotate__ is None:
        return holder.__annotations__
    # No attribute shows a function's cached annotations, but the garbage collector sees them.
    others = holder.__globals__, holder.__builtins__, holder.__dict__, holder.__kwdefaults__
    held = (each for each in gc.get_referents(holder) if type(each) is dict)
    return next((each for each in held if all(each is not other for other in others)), None)


def words_in_values(holder: object) -> list[str]:
    """List the names that the evaluated annotations of a function or class mention in strings."""
    found = evaluated(holder)
    if not isinstance(found, dict):
        return []
    texts = (repr(hint) for hint in found.values() if not isinstance(hint, type))
    return [
        word for text in texts if "'" in text or '"' in text for word in _core.identifiers_in(text)
    ]


def is_their_code(code: types.CodeType) -> bool:
    """Tell whether a code object is one that computes lazy annotations."""
    return ARE_LAZY and code.co_name == "__annotate__"


def words_in_code(code: types.CodeType) -> list[str]:
    """List the names that the code of lazy annotations mentions in strings.

    The code's other strings are the names of parameters and fields. The compiler gives those the
    position of the whole statement, as it does the instruction that stores them.
    """
    program = list(dis.get_instructions(code))
    statements = {each.positions for each in program if each.opname in _STORES}
    words: list[str] = []
    for each in program:
        if each.opname != "LOAD_CONST":
            continue
        has_columns = getattr(each.positions, "col_offset", 0) is not None
        if each.positions in statements and has_columns:
            continue
        constants = each.argval if type(each.argval) is tuple else [each.argval]
        for constant in constants:
            if type(constant) is str:
                words += _core.identifiers_in(constant)
    return words


def reduce_reference(reference: Any) -> tuple[object, ...]:
    """Reduce annotationlib's ForwardRef without its namespaces, which its owner leads to."""
    state = {name: getattr(reference, name, None) for name in _REFERENCE_STATE}
    return type(reference), (reference.__forward_arg__,), (None, state)
