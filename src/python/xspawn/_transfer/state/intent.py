"""Whether code sets a library up or only uses it, as far as its calls and stores show.

A change that set-up code makes is a setting. One that other code makes is most often a cache.
"""

import builtins
import dis
import enum
import functools
import inspect
import itertools
import re
import sys
import types
from typing import Any, NamedTuple

from xspawn import _core
from xspawn._base import imports
from xspawn._transfer.state import paths, policy, statements
from xspawn._transfer.state.statements import Chain, Facts, Scoped

_ANYWHERE = "register unregister deregister install uninstall activate enable disable configure"
_VERBS = frozenset(
    f"{_ANYWHERE} deactivate set unset reset setup config configuration add remove use init "
    "initialize initialise patch monkeypatch override update seed start connect login append "
    "extend insert clear pop discard options option context backend default defaults theme style "
    "hook mode switch bind listen".split()
)
_READERS = frozenset(["get", "is", "has", "list", "show", "describe", "find", "from", "to"])
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_RUN_TOGETHER = re.compile(r"set(?!diff|xor|tle)|register|install|enable|disable")
_GETTER = re.compile(r"(?i)_?(get|current|default|instance|global)")
_ANY_CODE = ("run_line_magic", "exec")


class Force(enum.IntEnum):
    NONE = 0
    PROCEDURE = 1  # It returns nothing, so it is called for some effect.
    VERB = 2


class SetUp(NamedTuple):
    """A call or a store."""

    chain: Chain
    file: str
    objects: list[Any]
    module: str  # Where its callee is defined, or where what it stores to is found.
    force: Force
    is_store: bool


def words_in(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


@functools.lru_cache(maxsize=1 << 12)
def is_verb(name: str) -> bool:
    words = words_in(name) or [""]
    return words[0] not in _READERS and bool(_VERBS & {*words} or _RUN_TOGETHER.match(words[0]))


@functools.lru_cache(maxsize=1 << 10)
def _returns_nothing(code: types.CodeType) -> bool:
    steps = list(dis.get_instructions(code))
    given = (
        now if now.opname == "RETURN_CONST" else before
        for before, now in itertools.pairwise(steps)
        if now.opname in ("RETURN_CONST", "RETURN_VALUE")
    )
    is_lazy = code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE)
    return not is_lazy and all("CONST" in step.opname and step.argval is None for step in given)


def _is_procedure(callee: Any) -> bool:
    if type(callee) is types.MethodType:
        callee = callee.__func__
    while type(callee) is types.FunctionType and "__wrapped__" in vars(callee):
        callee = vars(callee)["__wrapped__"]
    if type(callee) is types.FunctionType:
        return _returns_nothing(callee.__code__)
    return issubclass(type(callee), type)


def home_of(obj: Any) -> str:
    """The module that defines it, or its class."""
    if issubclass(type(obj), types.ModuleType):
        return str(paths.attributes_of(obj).get("__name__"))
    if type(obj) is types.MethodType:
        return home_of(obj.__func__)
    if type(obj) is types.FunctionType:
        inner = vars(obj).get("__wrapped__")
        return home_of(inner) if callable(inner) else str(obj.__globals__.get("__name__"))
    is_named = issubclass(type(obj), type) or "function" in type(obj).__name__
    return str(getattr(obj, "__module__", "") if is_named else type(obj).__module__)


def package_of(module: str) -> str:
    return module.partition(".")[0]


def _is_direct(chain: Chain) -> bool:
    """Else it is a method of what a call has made."""
    return all(how != "unknown" for how, _ in chain.steps)


def _fills_cache(chain: Chain) -> bool:
    return any(map(policy.is_cache, [chain.root, *(key for _, key in chain.steps[:-1])]))


class Intent:
    def __init__(self, start: list[Scoped], tracker: _core.StateTracker) -> None:
        self._tracker = tracker
        self.set_ups: list[SetUp] = []
        self.is_pure = True  # It does nothing but set up.
        self.runs_unseen_code = False
        self.local_packages: set[str] = set()  # Those that it mentions.
        for count, (facts, scope) in enumerate(statements.with_helpers(start)):
            is_helper = count >= len(start)
            mentioned = (scope[name] for name in facts.names if name in scope)
            self.local_packages.update(filter(None, map(self._local_package, mentioned)))
            for chain in facts.stores:
                objects = statements.resolve(chain, facts, scope)[: len(chain.steps)]
                if not (is_helper and _fills_cache(chain)) and (module := self._owner(objects)):
                    self.set_ups.append(SetUp(chain, facts.file, objects, module, Force.VERB, True))
            for call in facts.calls:
                if not (is_helper and call.callee.steps and _fills_cache(call.callee)):
                    self._weigh(call, facts, scope)
        watched = [each for each in self.set_ups if not policy.is_left_alone(each.module)]
        self.force = max((each.force for each in watched), default=Force.NONE)
        self.modules = {each.module for each in watched}
        self.packages = {
            package_of(name)
            for each in watched
            if each.force is Force.VERB
            for name in (each.module, home_of(each.objects[0]))
        }
        self.stored_names = {
            key for each in watched if each.is_store for _, key in each.chain.steps[-2:]
        } | {each.chain.root for each in watched if each.is_store and len(each.chain.steps) < 2}

    def _local_package(self, obj: object) -> str:
        path = self._tracker.path_of(obj)
        module = path[0] if path else home_of(obj)
        is_local = module != "__main__" and imports.is_local(sys.modules.get(module))
        return package_of(module) if is_local else ""

    def _owner(self, objects: list[Any]) -> str:
        """The module of the last of these that belongs to one."""
        for obj in reversed(objects):
            if issubclass(type(obj), (types.ModuleType, type, types.FunctionType)):
                return "" if (home := home_of(obj)) in ("__main__", "None") else home
            if self._tracker.knows(obj):
                return path[0] if (path := self._tracker.path_of(obj)) else home_of(obj)
        return ""

    def _is_singleton(self, obj: object) -> bool:
        is_code = issubclass(type(obj), (types.ModuleType, type, types.FunctionType))
        return not is_code and self._tracker.knows(obj)

    def _weigh(self, call: statements.Call, facts: Facts, scope: dict[str, Any]) -> None:
        chain, name = call.callee, call.callee.name
        self.runs_unseen_code |= name in _ANY_CODE
        is_candidate = call.is_bare or is_verb(name)
        if not is_candidate and (call.is_argument or not self.is_pure):
            return
        objects = statements.resolve(chain, facts, scope)
        callee = objects[-1] if len(objects) > len(chain.steps) else None
        module, force = self._owner(objects[:-1] if callee and chain.steps else objects), Force.NONE
        if callee is not None and not module and not chain.steps:
            module = home_of(callee)
        elif not module and objects and chain.steps:
            # A method of the notebook's own object is nearly always about that object.
            home = home_of(objects[min(len(objects), len(chain.steps)) - 1])
            is_wide = {*words_in(name)[:1]} & {*_ANYWHERE.split()} or home == "logging"
            module = home if is_wide else ""
        if callee is not None and module and package_of(home_of(callee)) == package_of(module):
            module = home_of(callee)
        if module and module not in ("__main__", "builtins"):
            if is_verb(name):
                force = Force.VERB
            elif call.is_bare and (
                _is_procedure(callee) if callee is not None else _is_direct(chain)
            ):
                force = Force.PROCEDURE
            elif call.is_bare and len(objects) > 1 and self._is_singleton(objects[-2]):
                force = Force.PROCEDURE  # Whatever it returns has been dropped.
        if force:
            self.set_ups.append(SetUp(chain, facts.file, objects, module, force, False))
        elif not call.is_argument:
            is_builtin = not chain.steps and not objects and hasattr(builtins, name)
            is_helper = callee is not None and any(statements.users_functions(callee))
            self.is_pure &= (is_builtin and name not in _ANY_CODE) or is_helper


def is_getter(name: str) -> bool:
    return _GETTER.match(name) is not None
