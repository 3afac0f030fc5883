"""Telling a setting from a cache, by the code that ran and by what changed."""

import builtins
import dis
import functools
import re
import sys
import types
from typing import Any

from xspawn._base import imports
from xspawn._transfer.registry import ABSENT
from xspawn._transfer.state import policy
from xspawn._transfer.state.intent import Force, Intent, home_of, package_of
from xspawn._transfer.state.places import is_plain
from xspawn._transfer.state.tracking import Change

_SETTINGS = re.compile(r"(?i)config|option|setting|default|preference")
_FIRST_USE = re.compile(r"(?i)init|loaded|warn|count|pid$|_done|once|seen|last|next")
_SETTER = re.compile(r"set[_A-Z]|(en|dis)able|use_|configure")


def _code_in(values: list[Any]) -> list[str]:
    """The modules of the functions and classes among these, or in those that are containers."""
    containers = [v for v in values if type(v) in (tuple, list, dict) and len(v) < 100]
    inner = [x for v in containers for x in (v.values() if type(v) is dict else v)]
    unbound = (v.__self__ if type(v) is types.MethodType else v for v in (*values, *inner))
    found = (v for v in unbound if issubclass(type(v), (type, types.FunctionType)))
    return [home_of(each) for each in found]


def _only_stores(function: types.FunctionType) -> bool:
    """One that calls on may leave more than can be seen, and half of that is worse than none."""
    steps = dis.get_instructions(function)
    stored = {step.argval for step in steps if step.opname.startswith("STORE_")}
    used = {*function.__code__.co_names} - stored - {*vars(builtins)}
    scope = function.__globals__
    return used <= scope.keys() and not any(callable(scope[name]) for name in used)


@functools.lru_cache(maxsize=1 << 10)
def _named_by_setters(module: str) -> list[set[Any]]:
    return [
        {*each.__code__.co_names, *each.__code__.co_consts}
        for name, each in list(getattr(sys.modules.get(module), "__dict__", {}).items())
        if type(each) is types.FunctionType and _SETTER.match(str(name)) and _only_stores(each)
    ]


def _has_setter(change: Change, key: Any) -> bool:
    """Then it may have been set by a call that no text shows, such as one in a thread."""
    keys = [*(each for _, each in change.steps), key]
    return all(type(each) is str for each in keys) and any(
        named.issuperset(keys) for named in _named_by_setters(change.module)
    )


def is_setting(change: Change, key: Any, old: Any, new: Any, intent: Intent) -> bool:
    names = [name for how, name in (*change.steps, (change.how, key)) if how != "item"]
    if any(name in intent.stored_names for name in names[-2:] if name is not None):
        return True
    is_all_set_up = intent.is_pure and intent.force > Force.NONE
    is_scalar = change.how in ("attribute", "slot") and is_plain(new, depth=0)
    if any(map(policy.is_cache, names[:-1] if is_scalar else names)):
        return change.is_local and is_all_set_up
    if change.is_local or is_all_set_up:
        return True
    if change.how == "members":
        before = set(map(id, old))
        new = [each for each in new if id(each) not in before]
    homes, package = _code_in([key, new]), package_of(change.module)
    if any(map(imports.is_users_module, homes)):
        return True
    if any(package_of(home) in intent.packages - {package} for home in homes):
        return True  # One library has patched another.
    if type(key) is str and change.how != "item" and _FIRST_USE.search(key):
        return False
    if change.module in intent.modules or (_has_setter(change, key) and is_plain(new)):
        return True
    if package in intent.packages or intent.runs_unseen_code:
        return is_plain(new) or change.how != "attribute"
    is_new_attribute = old is ABSENT and change.how != "item"
    path = " ".join(str(name) for name in (change.module.rpartition(".")[2], *names))
    return not is_new_attribute and bool(_SETTINGS.search(path)) and is_plain(new)
