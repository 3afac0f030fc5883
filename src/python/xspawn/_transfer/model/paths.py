"""Paths from a module to an object inside it, which any process can follow in its own copy.

A path leads through a module as its import left it. A process that has changed a place on behalf
of its owner therefore remembers the original value, and follows a path through that value.
"""

import _thread
import gc
import importlib
import sys
import types
from typing import Any, cast

from xspawn import _core
from xspawn._stored import stored
from xspawn._transfer.model import classes
from xspawn._transfer.model.registry import ABSENT

# A step is a way of access and a key. The ways are the tracker's (`access` in state_holders.hpp),
# and also "property" for getattr, and "call". Steps are stored, so they are plain tuples.
Step = tuple[str, Any]
Steps = tuple[Step, ...]

# In a persistent id, this key says that the second item is a path.
HOLDER = "", "modules"
# A fork has this as the original of a place that its owner had changed, if it cannot tell what
# stood there.
UNKNOWN = object()
# The key is an object's address and a step from it. The value is that object, which keeps the
# address from being reused, and what the step led to at first.
_originals: dict[tuple[int, str, object], tuple[object, object]] = {}


def attributes_of(obj: Any) -> dict[str, Any]:
    """Return an object's own attributes, without asking its class for them."""
    if issubclass(type(obj), type):
        return classes.real_dict(obj)
    is_local = issubclass(type(obj), _thread._local)
    base: Any = _thread._local if is_local else object
    found: dict[str, Any] = base.__getattribute__(obj, "__dict__")
    return found


def globals_of(module: str) -> dict[str, Any]:
    """Return a copy of an imported module's globals. It is empty if there is no such module."""
    found = sys.modules.get(module)
    return dict(attributes_of(found)) if issubclass(type(found), types.ModuleType) else {}


def items_of(obj: object) -> Any:
    """Return the dict behind a mappingproxy, or else the object itself."""
    return gc.get_referents(obj)[0] if type(obj) is types.MappingProxyType else obj


def home_of(obj: Any) -> str:
    """Return the name of the module that defines an object, or the object's class."""
    cls = type(obj)
    if issubclass(cls, types.ModuleType):
        return str(attributes_of(obj).get("__name__"))
    if cls is types.MethodType:
        return home_of(obj.__func__)
    if cls is types.FunctionType:
        inner = vars(obj).get("__wrapped__")
        return home_of(inner) if callable(inner) else str(obj.__globals__.get("__name__"))
    if issubclass(cls, type) or "function" in cls.__name__:
        return str(getattr(obj, "__module__", ""))
    return str(cls.__module__)


def package_of(module: str) -> str:
    """Return the top-level package of a dotted module name."""
    return module.partition(".")[0]


def to_globals(scope: Any) -> tuple[str, Steps] | None:
    """Return the path to a dict, if it is the globals of the notebook or of an imported module."""
    name = scope.get("__name__")
    module = sys.modules.get(name) if type(name) is str else None
    is_its_own = issubclass(type(module), types.ModuleType) and attributes_of(module) is scope
    return (name, (("property", "__dict__"),)) if is_its_own else None


def read(obj: Any, how: str, key: Any) -> Any:
    """Take one step from an object, and return ABSENT if the step leads to nothing."""
    try:
        match how:
            # Format 2 stored the slot `__closure__` as an attribute.
            case "attribute" if key != "__closure__":
                return attributes_of(obj)[key]
            case "attribute" | "slot":
                return object.__getattribute__(obj, key)
            case "item":
                return dict.get(items_of(obj), key, ABSENT)
            case "members":
                return classes.native(type(obj), "__getitem__")(obj, key)
            case "variable":
                return obj.cell_contents
            case "context":
                return obj.get()
            case "cached":
                return dict(_core.cache_entries(obj))[key]
            case "property":
                return getattr(obj, key)
        return obj()
    except (LookupError, AttributeError, ValueError):
        return ABSENT


def remember(obj: object, how: str, key: object, value: object) -> object:
    """Note what a place holds before its first change, and return what was noted first."""
    return _originals.setdefault((id(obj), how, key), (obj, value))[1]


def forget(obj: object, how: str, key: object) -> None:
    """Forget what `remember` has noted for a place."""
    _originals.pop((id(obj), how, key), None)


def found_original(obj: object, how: str, key: object, value: object) -> object:
    """Replace an UNKNOWN original, and return the new one."""
    _originals[id(obj), how, key] = obj, value
    return value


def remember_results(cache: object) -> None:
    """Note the results that an lru_cache holds, before its entries are replaced."""
    for key, result in _core.cache_entries(cache):
        remember(cache, "cached", key, result)


def original(obj: object, how: str, key: object) -> object:
    """Return what a place held before this process changed it for its owner, or ABSENT."""
    found = _originals.get((id(obj), how, key), (obj, ABSENT))[1]
    if found is UNKNOWN:
        raise LookupError(f"this worker was forked without the import's own {_spell(how, key)}")
    return found


def forget_originals(module: str) -> None:
    """Forget the original values of a module's globals, after it has been reloaded."""
    address = id(sys.modules[module])
    for key in [key for key in _originals if key[0] == address]:
        del _originals[key]


def write(obj: Any, how: str, key: Any, value: object) -> None:
    """Change a place, or delete it if the value is ABSENT.

    Only a property's hooks run. What other hooks did in the notebook arrives as further changes.
    """
    if how == "attribute" and issubclass(type(obj), type):
        classes.set_attribute(obj, key, value)
    elif how in ("attribute", "item"):
        holder = attributes_of(obj) if how == "attribute" else items_of(obj)
        if value is not ABSENT:
            classes.native(type(holder), "__setitem__")(holder, key, value)
        elif dict.__contains__(holder, key):
            classes.native(type(holder), "__delitem__")(holder, key)
    elif how == "context":
        if value is not ABSENT:
            obj.set(value)
    else:
        name = "cell_contents" if how == "variable" else key
        if value is ABSENT:
            if read(obj, how, key) is not ABSENT:
                object.__delattr__(obj, name)
        elif how == "property":
            setattr(obj, name, value)
        elif issubclass(type(obj), type):
            type.__setattr__(obj, name, value)
        else:
            object.__setattr__(obj, name, value)


@stored
def _follow_path(module: str, steps: Steps) -> Any:
    """Import a module, and return the object at the end of a path. Raise LookupError if none is."""
    obj: object = importlib.import_module(module)
    for count, (how, key) in enumerate(steps, 1):
        found = original(obj, how, key)
        if found is ABSENT:
            found = read(obj, how, key)
        if found is ABSENT and how == "attribute":
            found = read(obj, "property", key)  # A lazy module makes the attribute on request.
        if found is ABSENT:
            raise LookupError(f"a new process has no {title(module, steps[:count])}")
        obj = found
    return obj


follow = _follow_path


def _spell_key(key: object) -> str:
    """Spell the key of an item without calling any code of the key's class."""
    if issubclass(type(key), (type, types.FunctionType)):
        return cast(type, key).__qualname__
    if type(key) in (str, bytes, int, float, bool, type(None)):
        return repr(key)
    return "…"


def _spell(how: str, key: object) -> str:
    if how in ("item", "members", "cached"):
        return f"[{_spell_key(key):.60}]"
    if how == "call":
        return "()"
    return "" if key is None else f".{key}"


def title(module: str, steps: Steps) -> str:
    """Spell a path as a user would write it."""
    return module + "".join(_spell(*step) for step in steps)
