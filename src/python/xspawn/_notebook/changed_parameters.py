"""A guess, from a function's text, at the parameters whose changes are lost in a worker.

Those are the parameters that it changes in place without passing the outcome on. The guess only
chooses which arguments a worker watches for _notebook/lost_arguments.py.
"""

import ast
import functools
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import NamedTuple

from xspawn._transfer.changes import statements
from xspawn._transfer.changes.statements import names_in, root_of

_MUTATORS = statements.MUTATORS | {"extendleft", "rotate", "subtract", "fill", "resize"}
# The arguments of these methods leave the process.
_OUTLETS = {"put", "put_nowait", "send", "write", "writerow", "writerows", "dump", "save", "to_csv"}
_DEEPEST_HELPER = 3


class ChangingLine(NamedTuple):
    """A line that changes a parameter."""

    code: CodeType
    line: int


class _Uses(NamedTuple):
    """What one function does with its variables."""

    changed: dict[str, int]  # This maps a variable to a line that changes it.
    sent: set[str]  # These variables flow into something that other processes may see.
    returned: set[str]
    calls: list[ast.Call]  # These are the calls of a plain name, which may be a helper function.


def _with_sources(names: set[str], sources: dict[str, set[str]]) -> set[str]:
    """Return these variables, and all that their values were computed from."""
    found, pending = set[str](), list(names)
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += sources.get(name, ())
    return found


def _flows(node: ast.AST) -> Iterator[tuple[ast.expr, set[str]]]:
    """Yield each target that this node binds or fills, with the variables that go into it."""
    match node:
        case ast.Assign(targets=targets, value=value):
            for target in targets:
                for part in getattr(target, "elts", [target]):
                    yield part, names_in(value)
        case ast.AugAssign() | ast.AnnAssign() | ast.NamedExpr() if node.value:
            yield node.target, names_in(node.value)
        case ast.For(target=target, iter=items):
            for part in getattr(target, "elts", [target]):
                yield part, names_in(items)
        case ast.Call(ast.Attribute(holder, method)) if method in _MUTATORS:
            yield holder, names_in(*node.args, *node.keywords)


@functools.lru_cache(maxsize=256)
def _uses_in(code: CodeType, file: str) -> _Uses:
    """Analyse a function's text. `file` is in the cache's key, as two cells' code can be equal."""
    body = statements.body_of(code)
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    own_variables = {*code.co_varnames, *code.co_cellvars} - {*parameters}
    changed: dict[str, int] = {}
    sources: dict[str, set[str]] = {}
    sent: set[str] = set()
    returned = names_in(*body) if code.co_name == "<lambda>" else set()
    calls: list[ast.Call] = []
    tested: set[str] = set()
    has_outlet = False
    for node in (inner for each in body for inner in ast.walk(each)):
        for target, values in _flows(node):
            sources.setdefault(root_of(target), set()).update(values)
            is_filled = type(target) is not ast.Name or type(node) is ast.Call
            if is_filled and root_of(target) not in own_variables:
                sent |= values - {root_of(target)}  # The target may be shared, or a manager's.
        match node:
            case ast.Attribute() | ast.Subscript() if type(node.ctx) is not ast.Load:
                changed.setdefault(root_of(node), node.lineno)
            case ast.AugAssign(target=target):
                changed.setdefault(root_of(target), node.lineno)
            case ast.Call(ast.Attribute(holder, method)) if method in _MUTATORS:
                changed.setdefault(root_of(holder), node.lineno)
            case ast.Call(ast.Attribute(_, method)) if method in _OUTLETS:
                sent |= names_in(node)
                has_outlet = True
            case ast.Call(ast.Name()):
                calls.append(node)
            case ast.Return() | ast.Yield() | ast.YieldFrom():
                returned |= names_in(node)
            case ast.If(test=test) | ast.While(test=test):
                tested |= names_in(test)
    # A variable that steers the function, such as a set of what it has seen, shapes its outcome.
    if has_outlet:
        sent |= tested
    if returned:
        returned |= tested
    return _Uses(changed, _with_sources(sent, sources), _with_sources(returned, sources), calls)


def _helper_parameters(
    function: FunctionType, call: ast.Call
) -> Iterator[tuple[str, FunctionType, str]]:
    """For a call of a user's function, yield each variable with the helper and its parameter."""
    helper = function.__globals__.get(root_of(call.func))
    if type(helper) is not FunctionType or helper.__globals__ is not function.__globals__:
        return
    positional = helper.__code__.co_varnames[: helper.__code__.co_argcount]
    given = [*zip(positional, call.args, strict=False), *((k.arg, k.value) for k in call.keywords)]
    for parameter, value in given:
        if parameter and type(value) is ast.Name:
            yield value.id, helper, parameter


def _changed_and_sent(
    function: FunctionType, depth: int
) -> tuple[dict[str, ChangingLine], set[str]]:
    """Return the variables that a function or its helpers change, and those that they send."""
    code = function.__code__
    uses = _uses_in(code, code.co_filename)
    changed = {name: ChangingLine(code, line) for name, line in uses.changed.items()}
    sent = set(uses.sent)
    if depth < _DEEPEST_HELPER:
        for call in uses.calls:
            for variable, helper, parameter in _helper_parameters(function, call):
                changed_there, sent_there = _changed_and_sent(helper, depth + 1)
                if parameter in changed_there:
                    changed.setdefault(variable, changed_there[parameter])
                if parameter in sent_there:
                    sent.add(variable)
    return changed, sent


def changed_in_vain(function: FunctionType, is_result_returned: bool) -> dict[str, ChangingLine]:
    """Return the variables that the function or its helpers change, and that go nowhere.

    A function that sorts its list and returns the middle item uses its copy as it should.

    Args:
        function: A function of the user's.
        is_result_returned: Whether its result comes back. That of a `Process` does not.
    """
    changed, passed_on = _changed_and_sent(function, depth=0)
    if is_result_returned:
        passed_on |= _uses_in(function.__code__, function.__code__.co_filename).returned
    return {name: change for name, change in changed.items() if name not in passed_on}
