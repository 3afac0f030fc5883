"""The caches that numpy.vectorize and functools.singledispatch keep, in whichever module.

A worker fills them again by itself, so their changes are not sent.
"""

import functools
import sys

from xspawn._base import imports
from xspawn._transfer.model import paths
from xspawn._transfer.modules.differences import Change

_DISPATCHER_CODE = functools.singledispatch(id).dispatch.__code__
_TO_DISPATCH_CACHE = ("attribute", "_clear_cache"), ("slot", "__self__")


def _at(module: str, steps: paths.Steps) -> object:
    """Return what now stands at the end of a path, or None."""
    try:
        return paths.follow(module, steps)
    except (LookupError, TypeError):  # The notebook has removed or replaced a part of the path.
        return None


def _is_ufunc_cache(change: Change) -> bool:
    """Tell whether a change is in the ufuncs that a numpy.vectorize makes as it is called."""
    how, key = change.steps[-1] if change.steps else ("", None)
    if how != "attribute" or key != "_ufunc":
        return False
    return type(_at(change.module, change.steps[:-1])) is getattr(
        sys.modules.get("numpy"), "vectorize", None
    )


def _is_dispatch_cache(change: Change) -> bool:
    """Tell whether a change is in the closure of a functools.singledispatch function.

    That closure holds the overload that each class has got, and a cache token for this process's
    abstract base classes.
    """
    steps = change.steps
    if change.how == "weak" and steps[-2:] == _TO_DISPATCH_CACHE:
        steps = (*steps[:-2], ("attribute", "dispatch"))
        return getattr(_at(change.module, steps), "__code__", None) is _DISPATCHER_CODE
    if change.how == "weak" and steps[-1:] == (("variable", None),):
        steps = steps[:-1]
    elif change.how != "variable":
        return False
    if len(steps) < 2:
        return False
    function = _at(change.module, steps[:-2])
    _, index = steps[-1]
    code = getattr(function, "__code__", None)
    return (
        code is not None
        and code.co_filename == _DISPATCHER_CODE.co_filename
        and code.co_freevars[index] in _DISPATCHER_CODE.co_freevars
    )


def includes(change: Change) -> bool:
    """Tell whether a change is in one of these caches."""
    may_be_dispatch = change.how == "weak" or not imports.is_users_module(change.module)
    return _is_ufunc_cache(change) or (may_be_dispatch and _is_dispatch_cache(change))
