"""Places that the text of a store or a call names, and that the tracker may not see: properties,
modules that it leaves alone, and native state that has a getter."""

import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from xspawn import _core
from xspawn._transfer import kinds
from xspawn._transfer.registry import ABSENT
from xspawn._transfer.state import intent, paths, places, policy
from xspawn._transfer.state.intent import SetUp
from xspawn._transfer.state.statements import Chain


def _path_to(obj: Any, tracker: _core.StateTracker) -> tuple[str, paths.Steps] | None:
    if issubclass(type(obj), types.ModuleType):
        name = intent.home_of(obj)
        return (name, ()) if sys.modules.get(name) is obj else None
    if (path := tracker.path_of(obj)) and not path[2]:
        return path[0], path[1]
    if issubclass(type(obj), type) and kinds.is_found_by_name(obj):
        return obj.__module__, tuple(("attribute", name) for name in obj.__qualname__.split("."))
    return None


def stored_to(chain: Chain, objects: list[Any], tracker: _core.StateTracker) -> places.Slot | None:
    """`objects` are the first that the chain leads through."""
    # A function in the chain is a getter, which is found in its module.
    found = (
        (at, _path_to(obj, tracker))
        for at, obj in reversed(list(enumerate(objects)))
        if chain.steps[at][0] != "call"
    )
    at, path = next((each for each in found if each[1]), (0, None))
    rest = list(chain.steps[at:])
    if not path and rest[0][0] == "call" and kinds.is_found_by_name(getter := objects[0]):
        path, rest = (getter.__module__, ()), [("property", getter.__name__), *rest]
    if not path or path[0] in ("__main__", "sys") or rest[-1][0] != "property":
        return None  # Each process has its own streams, hooks, arguments and path.
    for (_, before), (how, _) in zip([("", ""), *rest], rest, strict=False):
        if how != "property" and not (how == "call" and intent.is_getter(str(before))):
            return None
    holder, name = objects[at], rest[-1][1]
    if policy.is_bookkeeping(path[0], name):
        return None
    is_plain_holder = type(holder) is types.ModuleType or issubclass(type(holder), type)
    if len(rest) == 1 and is_plain_holder:
        rest = [("attribute", name)]
    return places.Slot(path[0], (*path[1], *rest), holder if len(rest) == 1 else None)


def _getters(name: str) -> Iterator[tuple[str, tuple[str, ...]]]:
    """By the usual ways of naming: each with the setter, or with the two that switch it."""
    if match := re.fullmatch(r"(_?)set(_?)(.+)", name):
        private, gap, what = match.groups()
        for getter in (f"{private}get{gap}{what}", f"is_{what}", f"is_{what}_enabled", what):
            yield getter, (name,)
    elif match := re.fullmatch(r"(?:en|dis)able(_?)(.*)", name):
        gap, what = match.groups()
        both = f"disable{gap}{what}", f"enable{gap}{what}"
        for getter in f"is_{what}_enabled {what}_enabled using_{what} is_enabled isenabled".split():
            if bool(what) == (getter not in ("is_enabled", "isenabled")):
                yield getter, both


def accessors(call: SetUp) -> places.Accessors | None:
    if len(call.objects) <= len(call.chain.steps) or not call.chain.name:
        return None
    holder = call.objects[-2] if call.chain.steps else sys.modules.get(call.module)
    if not issubclass(type(holder), types.ModuleType):
        return None
    module, names = intent.home_of(holder), paths.attributes_of(holder)
    if module != "sys" and (policy.is_left_alone(module) or policy.is_left_alone(call.module)):
        return None
    for getter, setters in _getters(getattr(call.objects[-1], "__name__", "")):
        if callable(names.get(getter)) and not isinstance(names[getter], type):
            place = places.Accessors(module, getter, tuple(s for s in setters if s in names))
            if place.setters and (not place.is_safe_to_read or place.value() is not ABSENT):
                return place
    return None


def is_native_setter(call: SetUp) -> bool:
    """Whether it looks like one that keeps its state where nothing here can see it."""
    if len(call.objects) <= len(call.chain.steps) or call.is_store:
        return False
    if not re.match(r"set|register|enable|disable|use", call.chain.name):
        return False
    if type(callee := call.objects[-1]) is not types.FunctionType:
        return "function" in type(callee).__name__
    used = (callee.__globals__.get(name) for name in callee.__code__.co_names)
    homes = (sys.modules.get(intent.home_of(each)) for each in used if each is not None)
    files = (str(vars(module).get("__file__")) for module in homes if module)
    others = (file for file in files if "lib-dynload" not in file and "DLLs" not in file)
    return any(file.endswith((".so", ".pyd")) for file in others)
