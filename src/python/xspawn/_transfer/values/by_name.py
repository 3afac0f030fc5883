"""Objects that belong to an importable module, and which a worker so finds in its own."""

import collections
import sys
import types
from collections.abc import Callable
from typing import Any

from xspawn import _core
from xspawn._base import imports
from xspawn._transfer.model import paths, policy
from xspawn._transfer.values import library_objects, reducers

# The tracker's path_of, in a process that has one.
path_of: Callable[[object], Any] = lambda _: None  # noqa: E731
_MOST_REMEMBERED = 256
# By address: a search takes milliseconds. It is checked, so it need not hold the object.
_found = collections.OrderedDict[tuple[int, int], tuple[str, str] | None]()


def _is_librarys(module: str, name: object) -> bool:
    return (
        type(name) is str
        and (module, name) not in library_objects.replaced
        and module != "builtins"
        and not policy.is_machinery(module)
        and imports.file_of(sys.modules[module]) is not None
        and vars(sys.modules[module]).get("__name__") == module
    )


def _search(obj: object) -> tuple[str, str] | None:
    package = str(type(obj).__module__).partition(".")[0]

    def distance(found: tuple[str, str]) -> tuple[Any, ...]:
        module = found[0]
        is_elsewhere = module.partition(".")[0] != package
        return not imports.is_installed(module), is_elsewhere, module.count("."), found

    return min(
        (e for e in _core.attribute_names(obj) if _is_librarys(*e)), key=distance, default=None
    )


def as_attribute(obj: object) -> reducers.Reduced | None:
    """By a search of all modules, for what is callable or cannot be pickled."""
    key = id(obj), len(sys.modules)
    if key not in _found:
        _found[key] = _search(obj)
        while len(_found) > _MOST_REMEMBERED:
            _found.popitem(last=False)
    found = _found[key]
    if not found or found in library_objects.replaced:
        return None
    is_bound = getattr(sys.modules.get(found[0]), "__dict__", {}).get(found[1]) is obj
    return (library_objects.library_object, (*found, "")) if is_bound else None


def is_librarys_callable(obj: Any) -> bool:
    """Whether a library has made it, and pickle would not find it by its own name."""
    if type(obj) is types.FunctionType:
        return imports.is_installed(str(obj.__globals__.get("__name__")))
    if type(obj) is types.MethodType:
        return path_of(obj.__self__) is not None and is_librarys_callable(obj.__func__)
    return type(obj).__name__ in ("ufunc", "cython_function_or_method", "fused_cython_function")


def in_library(obj: object) -> reducers.Reduced | None:
    """An instance that an installed library's import has made. Its changes follow as state."""
    path = path_of(obj)
    is_own = path and imports.is_installed(path[0])
    if not is_own or any(how not in ("attribute", "slot") for how, _ in path[1]):
        return None
    return (paths.follow, path) if len(path[1]) <= 2 else None
