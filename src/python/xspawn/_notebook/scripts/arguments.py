"""The arguments of the notebook's latest call of a function, as far as they are certain."""

import ast
import builtins
import inspect
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from xspawn._notebook.scripts import launches, values
from xspawn._notebook.scripts.derivations import is_constant
from xspawn._notebook.scripts.effects import (
    COMPREHENSIONS,
    FUNCTIONS,
    Effects,
    arguments_of,
    last_word,
)
from xspawn._notebook.scripts.steps import Step, Steps
from xspawn._transfer.digests import Digester

# These take a function as an argument without calling it.
_NOT_CALLING = frozenset(
    ["export", "extract", "explain", "help", "print", "getsource", "signature"]
)
# A parameter of one of these names may be the number of ranks.
_SIZE_NAMES = frozenset(
    ["world_size", "world", "size", "nprocs", "num_procs", "n_gpus", "num_gpus", "ngpus"]
)
_Argument = TypeVar("_Argument")
_CONDITIONAL = (ast.For, ast.While, ast.If, ast.IfExp, ast.BoolOp, ast.Match, *COMPREHENSIONS)


@dataclass
class Given:
    """One argument. It has a `value`, unless `expression` or `lost` is set."""

    value: object = None
    name: str = ""  # This global holds the argument.
    is_copy: bool = False  # This is true if the global exists only in the script.
    # This is true if the global seems to have been changed in place since the call.
    has_changed: bool = False
    # This is the argument's text in the call, if the notebook no longer has its value.
    expression: str = ""
    lost: str = ""  # If the argument is not known, this says why.
    may_be_text: bool = True  # Whether an option's text could stand for the lost argument.


@dataclass
class LatestCall:
    """The latest call of the exported function, which its script is to repeat."""

    given: dict[str, Given] = field(default_factory=dict)  # The keys are the parameters' names.
    # The parameters that a launcher has filled, each with torchrun's variable for it.
    from_launcher: dict[str, str] = field(default_factory=dict)
    nprocs: int = 0
    variables: dict[str, str] = field(default_factory=dict)
    step: Step | None = None  # The call's step, if the arguments were read from its text.
    is_known: bool = False


def _bind(
    function: Callable[..., object], args: list[_Argument], kwargs: dict[str, _Argument]
) -> dict[str, _Argument] | None:
    """Return the arguments by parameter. Those of `*args` are under "*0", "*1" and so on."""
    signature = inspect.signature(function)
    try:
        bound = signature.bind_partial(*args, **kwargs).arguments
    except TypeError:  # The function has been changed since.
        return None
    found = {}
    for name, given in bound.items():
        kind = signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_POSITIONAL:
            found.update({f"*{index}": each for index, each in enumerate(given)})
        elif kind is inspect.Parameter.VAR_KEYWORD:
            found.update(given)
        else:
            found[name] = given
    return found


def _from_record(argument: launches.Argument, scope: dict[str, object]) -> Given:
    """Return a recorded argument: from its pickle, or from the global that still holds it."""
    now = scope.get(argument.name)
    is_still_there = id(now) == argument.address and type(now).__name__ == argument.type_name
    if argument.copy is not None:
        try:
            value = pickle.loads(argument.copy)
        except Exception:  # The argument's class is gone.
            value = argument
        if value is not argument:
            digester = Digester({}, frozenset())
            is_same = is_still_there and digester.of(value).content == digester.of(now).content
            if values.is_plain(value) or not is_same:
                return Given(value)
    if is_still_there:
        return Given(now, argument.name)
    why = f"the latest launch was given a {argument.type_name} that the notebook no longer has"
    return Given(lost=why, may_be_text=False)


def _from_launch(
    launch: launches.Launch, function: Callable[..., object], scope: dict[str, object]
) -> LatestCall:
    """Return the call that a launch made, and tell the launcher's arguments from the user's."""
    bound = _bind(function, launch.args, launch.kwargs)
    call = LatestCall(nprocs=launch.nprocs, variables=launch.variables, is_known=bound is not None)
    call.given = {name: _from_record(each, scope) for name, each in (bound or {}).items()}
    names = list(call.given)
    if launch.passes_rank and names:
        call.from_launcher[names[0]] = "LOCAL_RANK" if names[0] == "local_rank" else "RANK"
    elif not launch.nprocs and "rank" in names and type(rank := call.given["rank"].value) is int:
        # A loop has started a process for each rank, and this was the last.
        call.from_launcher["rank"] = "RANK"
        call.nprocs = rank + 1
    for name, given in call.given.items():
        is_count = type(given.value) is int and given.value == call.nprocs
        if is_count and name in _SIZE_NAMES and (call.from_launcher or name == "world_size"):
            call.from_launcher[name] = "WORLD_SIZE"
    for name in call.from_launcher:
        del call.given[name]
    return call


class _CallSite(NamedTuple):
    node: ast.Call
    # This is true if the call stands outside any loop, branch or function, and so ran once.
    is_once: bool


def _calls_in(node: ast.AST, name: str) -> list[_CallSite]:
    """Return the calls of the function with this name, in the order in which they end."""
    found, pending = [], [(node, True)]
    while pending:
        node, is_once = pending.pop()
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == name:
            found.append(_CallSite(node, is_once))
        is_once = is_once and not isinstance(node, (*_CONDITIONAL, *FUNCTIONS))
        pending += [(child, is_once) for child in ast.iter_child_nodes(node)]
    return sorted(found, key=lambda site: (site.node.end_lineno, site.node.end_col_offset))


def _may_be_skipped(call: ast.Call, statement: ast.stmt) -> bool:
    """Tell whether the call stands in a branch, so that it may never have run."""
    for node in ast.walk(statement):
        branches: list[ast.AST] = []
        match node:
            case ast.If(test, body, rest) if ast.unparse(test) != "__name__ == '__main__'":
                branches = [*body, *rest]
            case ast.IfExp(_, one, other):
                branches = [one, other]
            case ast.BoolOp(_, [_, *later]):
                branches = [*later]
            case ast.ExceptHandler() | ast.match_case():
                branches = [node]
        if any(call in ast.walk(each) for each in branches):
            return True
    return False


def _changed_by(name: str, steps: Steps) -> set[str]:
    """Return the names, parameters among them, that a function seems to change in place."""
    binder = steps.binder(name, steps.now)
    if not (binder and isinstance(binder.node, ast.FunctionDef | ast.AsyncFunctionDef)):
        return set()
    effects = Effects([*binder.node.body])
    return effects.stores | effects.touches


def _may_call(step: Step, name: str) -> bool:
    """Tell whether the step calls the function, or passes it to something that may."""
    if step.is_definition:
        return False
    for code in step.active:
        for call in code.calls:
            is_passed = any(getattr(each, "id", "") == name for each in arguments_of(call))
            is_called = getattr(call.func, "id", "") == name
            if is_called or (is_passed and last_word(call.func) not in _NOT_CALLING):
                return True
    return False


class _ArgumentReader:
    """A reader of a call's arguments from a cell's text, where no launch recorded them."""

    def __init__(self, step: Step, steps: Steps, scope: dict[str, object]) -> None:
        self._step, self._steps, self._scope = step, steps, scope

    def _is_rebound(self, name: str) -> bool:
        steps = self._steps
        return steps.binder(name, steps.now) is not steps.binder(name, self._step.index)

    def _is_unchanged(self, name: str) -> bool:
        step, steps = self._step, self._steps
        if name not in self._scope:
            return hasattr(builtins, name) and not steps.binder(name, steps.now)
        return not self._is_rebound(name) and steps.last_change(name) <= step.index

    def _earlier_constant(self, name: str) -> Given | None:
        """Return the literal that a global had at the call, if a single assignment gave it."""
        makers = self._steps.makers(name, self._step.index)
        match [each.node for each in makers if is_constant(each)]:
            case [ast.Assign([ast.Name()], value)] if len(makers) == 1:
                if name not in self._step.binds:
                    return Given(ast.literal_eval(value))
        return None

    def _unpacked(self, node: ast.expr, container_types: tuple[type, ...]) -> Any:
        """Return the value after a `*` or `**`, if that is an unchanged global, and else None."""
        given = self.given(node, is_once=False)
        return (
            given.value if type(given.value) in container_types and not given.has_changed else None
        )

    def arguments(
        self, call: ast.Call, is_once: bool
    ) -> tuple[list[Given], dict[str, Given]] | None:
        """Return the positional and the named arguments, unless their number is unknown."""
        args, kwargs = list[Given](), dict[str, Given]()
        for node in call.args:
            if not isinstance(node, ast.Starred):
                args.append(self.given(node, is_once))
            elif (items := self._unpacked(node.value, (list, tuple))) is not None:
                args += map(Given, items)
            else:
                return None
        for keyword in call.keywords:
            if keyword.arg:
                kwargs[keyword.arg] = self.given(keyword.value, is_once)
            elif (mapping := self._unpacked(keyword.value, (dict,))) is not None:
                kwargs.update({key: Given(value) for key, value in mapping.items()})
            else:
                return None
        return args, kwargs

    def given(self, node: ast.expr, is_once: bool) -> Given:
        """Return what is known of one argument, given its expression."""
        try:
            return Given(ast.literal_eval(node))
        except (ValueError, TypeError):
            pass
        names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
        is_local = self._step.own.has_loop and not names <= self._step.needs
        is_unchanged = not is_local and all(map(self._is_unchanged, names))
        if isinstance(node, ast.Name) and node.id in self._scope and not is_local:
            value, is_same_object = self._scope[node.id], not self._is_rebound(node.id)
            if is_unchanged or (is_same_object and not values.is_plain(value)):
                return Given(value, node.id, has_changed=not is_unchanged)
        is_global = isinstance(node, ast.Name) and not is_local
        if is_global and (earlier := self._earlier_constant(ast.unparse(node))):
            return earlier
        if is_unchanged and is_once:
            return Given(expression=ast.unparse(node))
        held = [self._scope[name] for name in names & self._scope.keys()]
        why = f"the latest call, in {self._step.cell_name}, gave it `{ast.unparse(node)}`"
        may_be_text = all(map(values.is_plain, held))
        return Given(lost=f"{why}, whose value is gone", may_be_text=may_be_text)


def latest_call(
    name: str, steps: Steps, scope: dict[str, Any], launch: launches.Launch | None
) -> LatestCall:
    """Return the function's latest call: a recorded launch, or a later call in a cell's text."""
    step = next((each for each in reversed(steps.all) if _may_call(each, name)), None)
    calls = _calls_in(step.node, name) if step else []
    if launch and (
        step is None or step.cell < launch.cell or (step.cell == launch.cell and not calls)
    ):
        return _from_launch(launch, scope[name], scope)
    if step is None or not calls:
        return LatestCall()
    call, is_once = calls[-1]
    # Of several calls in a loop, the last in the text need not be the last that ran.
    if _may_be_skipped(call, step.node) or (len(calls) > 1 and not is_once):
        return LatestCall()
    found = _ArgumentReader(step, steps, scope).arguments(call, is_once)
    given = _bind(scope[name], *found) if found else None
    if given is None:
        return LatestCall()
    for key in given.keys() & _changed_by(name, steps):
        is_immutable = type(given[key].value) in (type(None), bool, int, float, str, bytes, tuple)
        given[key].has_changed |= bool(given[key].name) and not is_immutable
    return LatestCall(given, step=step, is_known=True)
