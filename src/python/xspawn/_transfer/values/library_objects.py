"""Objects that stand for a worker's own: a library's singletons, and what a patch has replaced."""

import contextvars
import functools
import importlib
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

from xspawn import _core
from xspawn._base import imports
from xspawn._stored import stored
from xspawn._transfer.model import paths
from xspawn._transfer.model.registry import ABSENT

# What `__reduce__` returns: a function, its arguments, and then optionally the state, an iterator
# of list items, an iterator of dict items, and a function that sets the state.
Reduced = tuple[Any, ...]

# The attributes of modules and classes that have been replaced, by module and dotted name. Each
# function tells whether an object is the one that the import had put there.
replaced: dict[tuple[str | None, str], Callable[[object], bool]] = {}


def is_never_original(obj: object) -> bool:
    """Return False. This is the test for a replaced attribute whose original is unknown.

    It never displaces a test that the tracker has given for the same attribute.
    """
    return False


def note_replaced(holder: Any, name: str, is_original: Callable[[object], bool] | None) -> None:
    """Record that an attribute of a module or class has been replaced.

    `is_original` recognises the value that the import made. None says that this value is back.
    """
    if issubclass(type(holder), type):
        key = holder.__module__, f"{holder.__qualname__}.{name}"
    elif issubclass(type(holder), types.ModuleType):
        key = holder.__name__, name
    else:
        return
    if is_original is None:
        replaced.pop(key, None)
    elif is_original is not is_never_original or key not in replaced:
        replaced[key] = is_original


def reduce_original(obj: Any) -> Reduced | None:
    """Reduce a library's function or class whose name the notebook has given to another."""
    if replaced and (type(obj) is types.FunctionType or issubclass(type(obj), type)):
        key = getattr(obj, "__module__", None), obj.__qualname__
        if key in replaced and replaced[key](obj):
            return _library_object, (*key, "")
        if key in replaced and (alias := _unreplaced_name_of(obj)):
            return _library_object, (obj.__module__, alias, "")
    return None


def _unreplaced_name_of(obj: Any) -> str | None:
    """Find the name that its module's import has given a definition, as asyncio does `_PyTask`."""
    scope = paths.globals_of(obj.__module__)
    if scope.get(obj.__qualname__) is not obj:
        return None
    names = (name for name, value in scope.items() if value is obj)
    return next((name for name in names if (obj.__module__, name) not in replaced), None)


def reduce_displaced(obj: object, name: str) -> Reduced | None:
    """Reduce an object that pickles as this name, if the notebook has given the name to another."""
    for key, is_original in replaced.items():
        if key[1] == name and is_original(obj):
            return _library_object, (*key, "")
    return None


@stored
def _library_object(module: str, name: str, sort: str) -> object:
    """Look up what a module's import has bound to a dotted name.

    If `sort` is not empty, it is the name of the type that the object must have.
    """
    found: object = importlib.import_module(module)
    for part in name.split("."):
        original = paths.original(found, "attribute", part)
        found = getattr(found, part) if original is ABSENT else original
    if sort and type(found).__name__ != sort:
        raise LookupError(f"{module}.{name} is not set up in a new process")
    return found


library_object = _library_object


@functools.lru_cache(maxsize=512)
def _names_by_address(module: str, size: int) -> dict[int, str]:
    """Map the addresses of a library module's globals to their names.

    `size` is the number of those globals, and serves only as a key of this function's cache.
    """
    if not imports.is_installed(module) or module == "builtins":
        return {}
    return {address: name for _, name, address in _core.globals_of(module)}


@functools.lru_cache(maxsize=1)
def _library_sentinels(size: int) -> dict[int, tuple[str, str]]:
    """Map the address of each module's sentinels and context variables to module and name.

    `size` is the number of modules, and serves only as the key of this function's cache.
    """
    return {
        address: (module, name)
        for module, name, address in _core.globals_of_types([object, contextvars.ContextVar])
        if module not in ("__main__", "__mp_main__", "builtins")
    }


def reduce_singleton(obj: object) -> Reduced | None:
    """Reduce a library's singleton, such as os.environ, to a look-up of the worker's own."""
    if type(obj) in (object, contextvars.ContextVar):
        module, name = _library_sentinels(len(sys.modules)).get(id(obj), ("", ""))
    else:
        module = type(obj).__module__
        size = len(getattr(sys.modules.get(module), "__dict__", ()))
        name = _names_by_address(module, size).get(id(obj), "")
    if name and vars(sys.modules[module]).get(name) is obj and (module, name) not in replaced:
        return _library_object, (module, name, type(obj).__name__)
    return None


def reduce_stream(stream: object) -> Reduced | None:
    """Reduce a standard stream to a look-up of the worker's own."""
    for name in ("stdout", "stderr", "stdin"):
        if stream is getattr(sys, name) or stream is getattr(sys, f"__{name}__"):
            return _library_object, ("sys", name, "")
    return None


def reduce_builtin(function: types.BuiltinFunctionType) -> Reduced | None:
    """Reduce a built-in function whose name in its module has been given to another."""
    module, name = function.__self__, function.__name__
    if isinstance(module, types.ModuleType) and getattr(module, name, function) is not function:
        return _library_object, (module.__name__, name, "")
    return None


@functools.cache
def _native_type_names() -> dict[type, str]:
    return {cls: name for name, cls in vars(types).items() if isinstance(cls, type)}


def reduce_native_type(cls: Any) -> Reduced | None:
    """Reduce a class that pickle cannot name: a ctypes array or pointer, or one of `types`."""
    if type(cls).__name__ == "PyCArrayType" and cls.__name__.endswith(f"_Array_{cls._length_}"):
        return operator.mul, (cls._type_, cls._length_)
    if type(cls).__name__ == "PyCPointerType" and cls.__name__.startswith("LP_"):
        return sys.modules["ctypes"].POINTER, (cls._type_,)
    if type(cls) is type and cls.__module__ == "builtins" and cls in _native_type_names():
        return _library_object, ("types", _native_type_names()[cls], "")
    return None
