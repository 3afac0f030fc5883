"""Objects that belong to an importable module, which a worker looks up in its own copy."""

import collections
import sys
import types
from collections.abc import Callable

from xspawn import _core
from xspawn._base import imports
from xspawn._transfer.model import paths, policy
from xspawn._transfer.values import library_objects, reducers

# A process that has a tracker puts the tracker's `path_of` here.
path_of: Callable[[object], tuple[str, paths.Steps] | None] = lambda _: None  # noqa: E731
_MOST_REMEMBERED = 256
# A search takes milliseconds, so results are cached by address and number of modules. Each hit is
# checked, so the cache need not keep the object alive.
_found = collections.OrderedDict[tuple[int, int], tuple[str, str] | None]()


def _is_librarys(module: str, name: object) -> bool:
    """Tell whether a worker's own import of this module binds this name too."""
    return (
        type(name) is str
        and (module, name) not in library_objects.replaced
        and module != "builtins"
        and not policy.is_machinery(module)
        and imports.file_of(sys.modules[module]) is not None
        and vars(sys.modules[module]).get("__name__") == module
    )


def _search(obj: object) -> tuple[str, str] | None:
    """Return the module and name of the global that is most likely to be the object's home."""
    package = str(type(obj).__module__).partition(".")[0]

    def distance(found: tuple[str, str]) -> tuple[bool, bool, int, tuple[str, str]]:
        module, _ = found
        is_elsewhere = module.partition(".")[0] != package
        return not imports.is_installed(module), is_elsewhere, module.count("."), found

    found = _core.globals_at([id(obj)], None)
    candidates = ((module, name) for module, name, _ in found if _is_librarys(module, name))
    return min(candidates, key=distance, default=None)


def as_attribute(obj: object) -> reducers.Reduced | None:
    """Reduce an object to the look-up of a module's global, if a search of all modules finds one.

    The search is slow, so it serves only callables and objects that cannot be pickled.
    """
    key = id(obj), len(sys.modules)
    if key not in _found:
        _found[key] = _search(obj)
        while len(_found) > _MOST_REMEMBERED:
            _found.popitem(last=False)
    found = _found[key]
    if not found or found in library_objects.replaced:
        return None
    module, name = found
    is_bound = getattr(sys.modules.get(module), "__dict__", {}).get(name) is obj
    return (library_objects.library_object, (module, name, "")) if is_bound else None


def is_librarys_callable(obj: object) -> bool:
    """Tell whether an object is a library's callable, which its own name may not lead to."""
    if type(obj) is types.FunctionType:
        return imports.is_installed(str(obj.__globals__.get("__name__")))
    if type(obj) is types.MethodType:
        module, _ = path_of(obj.__self__) or ("", ())
        return imports.is_installed(module) and is_librarys_callable(obj.__func__)
    return type(obj).__name__ in ("ufunc", "cython_function_or_method", "fused_cython_function")


def in_library(obj: object) -> reducers.Reduced | None:
    """Reduce an instance that an installed library's import has made to its path.

    Changes to the instance follow as state inside that module.
    """
    if not (path := path_of(obj)):
        return None
    module, steps = path
    if not imports.is_installed(module) or len(steps) > 2:
        return None
    if any(how not in ("attribute", "slot") for how, _ in steps):
        return None
    return paths.follow, path


def is_by_own_name(obj: object, reduced: reducers.Reduced) -> bool:
    """Tell whether an object's reduction only looks up the global that is bound to it."""
    if not 0 < len(reduced[1]) <= 3 or not type(obj).__dictoffset__:
        return False
    texts = [each for each in reduced[1] if type(each) is str and len(each) < 200]
    words = {word for text in texts for word in text.replace(":", ".").split(".")}
    scope = vars(sys.modules["__main__"])
    return "__main__" in words and any(scope.get(word) is obj for word in words)
