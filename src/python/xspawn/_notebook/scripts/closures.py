"""Pickling a function that was defined inside another one, such as a hook or a layer's lambda.

The pickle holds its variables and its place in the outer function. Its code stays in the script.
"""

import gc
import operator
import pkgutil
import types

from xspawn._base import imports

FINDER = "code_inside"
FINDER_TEXT = f'''\
def {FINDER}(function, positions):
    """Finds the code of an inner function that a saved value holds."""
    code = function.__code__
    for position in positions:
        code = [each for each in code.co_consts if hasattr(each, "co_code")][position]
    return code'''


class CallOnLoad:
    """An object whose pickle, when it is loaded, calls a function and gives the result."""

    def __init__(self, function: object, *args: object) -> None:
        self._reduced = function, args

    def __reduce__(self) -> tuple[object, ...]:
        return self._reduced


class _Finder:
    """A stand-in that is pickled as a reference to the script's function `code_inside`."""

    __module__ = "__main__"

    def __call__(self) -> None:
        raise NotImplementedError("pickle only asks whether this can be called")

    def __reduce__(self) -> str:
        return FINDER


finder = _Finder()


def _positions_of(code: types.CodeType, outer: types.CodeType) -> list[int] | None:
    """Return the path from `outer` to `code`, as an index among the inner codes at each level."""
    inner_codes = [each for each in outer.co_consts if type(each) is types.CodeType]
    for position, inner in enumerate(inner_codes):
        rest = [] if inner is code else _positions_of(code, inner)
        if rest is not None:
            return [position, *rest]
    return None


def _outer_function(function: types.FunctionType) -> object:
    """Return whatever now has the name of the outermost function around this one."""
    first, *rest = function.__code__.co_qualname.partition(".<locals>")[0].split(".")
    outer = function.__globals__.get(first)
    for name in rest:
        outer = getattr(outer, name, None)
    return outer


def reduce(obj: object) -> object:
    """Reduce one of the user's inner functions, or a closure's cell, for `reducer_override`.

    Return NotImplemented for anything else.
    """
    if type(obj) is types.CellType:
        held = gc.get_referents(obj)
        contents = {"cell_contents": held[0]} if held else {}
        return (
            operator.call,
            (CallOnLoad(pkgutil.resolve_name, "types:CellType"),),
            (None, contents),
        )
    if type(obj) is not types.FunctionType or ".<locals>" not in obj.__code__.co_qualname:
        return NotImplemented
    if not imports.is_users(obj.__globals__):
        return NotImplemented
    outer = _outer_function(obj)
    if type(outer) is not types.FunctionType:
        return NotImplemented
    if not (positions := _positions_of(obj.__code__, outer.__code__)):
        return NotImplemented  # The outer function has been defined again since.
    arguments = (
        CallOnLoad(pkgutil.resolve_name, "types:FunctionType"),
        CallOnLoad(finder, outer, positions),
        CallOnLoad(getattr, outer, "__globals__"),
        obj.__name__,
        None,
        obj.__closure__,
    )
    names = "__defaults__", "__kwdefaults__", "__qualname__", "__doc__"
    attributes = {**vars(obj), **{name: getattr(obj, name) for name in names}}
    # pickle sets the second part of such a state with setattr.
    return operator.call, arguments, (None, attributes)
