"""Paths from a module to an object inside it, which any process can follow in its own copy."""

import _thread
import importlib
import types
from typing import Any

from xspawn._stored import stored
from xspawn._transfer import classes
from xspawn._transfer.registry import ABSENT
from xspawn._transfer.state import policy

# How to go on, and by which key. Besides the tracker's ways (`access` in state_tracker.hpp) there
# are "property" for getattr, and "call".
Step = tuple[str, Any]
Steps = tuple[Step, ...]


def attributes_of(obj: Any) -> dict[str, Any]:
    if issubclass(type(obj), type):
        return classes.real_dict(obj)
    is_local = issubclass(type(obj), _thread._local)
    found: dict[str, Any] = vars(obj) if is_local else object.__getattribute__(obj, "__dict__")
    return found


def items_of(obj: Any) -> Any:
    return policy.inner_dict(obj) if type(obj) is types.MappingProxyType else obj


def read(obj: Any, how: str, key: Any) -> Any:
    """One step. It gives ABSENT where there is nothing."""
    try:
        match how:
            case "attribute" if key != "__closure__":
                return attributes_of(obj)[key]
            case "attribute" | "slot":
                return object.__getattribute__(obj, key)
            case "item":
                return dict.get(items_of(obj), key, ABSENT)
            case "members":
                return obj[key]
            case "variable":
                return obj.cell_contents
            case "context":
                return obj.get()
            case "property":
                return getattr(obj, key)
        return obj()
    except (LookupError, AttributeError, ValueError):
        return ABSENT


def write(obj: Any, how: str, key: Any, value: Any) -> None:
    """Without the object's own hooks, but for a property: their effects are changes too."""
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
        if value is not ABSENT:
            (setattr if how == "property" else object.__setattr__)(obj, name, value)
        elif read(obj, how, key) is not ABSENT:
            object.__delattr__(obj, name)


@stored
def _follow_path(module: str, steps: Steps) -> Any:
    obj = importlib.import_module(module)
    for count, (how, key) in enumerate(steps, 1):
        found = read(obj, how, key)
        # A lazy module has it only once somebody has asked.
        obj = read(obj, "property", key) if found is ABSENT and how == "attribute" else found
        if obj is ABSENT:
            raise LookupError(f"a new process has no {title(module, steps[:count])}")
    return obj


follow = _follow_path


def title(module: str, steps: Steps) -> str:
    def word(how: str, key: object) -> str:
        if how in ("item", "members"):
            return f"[{getattr(key, '__qualname__', None) or repr(key):.60}]"
        return "()" if how == "call" else "" if key is None else f".{key}"

    return module + "".join(word(*step) for step in steps)
