"""Registrations that leave no trace which could be sent, and which a worker so makes for itself.

Only an installed library's own setter or decorator is called again, with the same arguments.
"""

import ast
import re
import sys
import types
from typing import Any

from xspawn._base import imports
from xspawn._transfer.state import intent, places, policy, statements

_NAMES = re.compile(r"set|register|enable|disable|use|listen|add")
# Evaluating these once more does nothing.
_INERT = (ast.Constant, ast.Name, ast.Attribute, ast.Tuple, ast.List, ast.Dict, ast.UnaryOp)


def _is_inert(node: ast.AST) -> bool:
    inner = (each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr))
    return type(node) is ast.Lambda or (type(node) in _INERT and all(map(_is_inert, inner)))


def _is_code(value: Any) -> bool:
    return issubclass(type(value), (type, types.FunctionType))


class Candidate:
    """Made before a statement that is one call, or a function with one decorator."""

    def __init__(
        self, call: ast.expr, defined: str, module: str, file: str, scope: dict[str, Any]
    ) -> None:
        self._call, self._defined, self._file, self._scope = call, defined, file, scope
        self.module = module
        self._references = self._count_references()

    def _count_references(self) -> int:
        names = [node.id for node in ast.walk(self._call) if type(node) is ast.Name]
        given = (self._scope.get(name) for name in names)
        return sum(
            sys.getrefcount(each)
            for each in given
            if _is_code(each) and intent.home_of(each) == "__main__"
        )

    def has_kept_code(self) -> bool:
        """Whether the library now holds a function or class of the notebook."""
        if not self._defined:
            return self._count_references() > self._references
        function = self._scope.get(self._defined)
        is_bare = type(function) is types.FunctionType and function.__globals__ is self._scope
        return is_bare and sys.getrefcount(function) > 3  # Its name, `function` and the argument.

    def _evaluate(self, node: ast.expr) -> Any:
        return eval(compile(ast.Expression(node), self._file, "eval"), self._scope)

    def place(self) -> places.Call | None:
        """None if it is given an object, which it is then likely to be about."""
        call, rounds = self._call, []
        if type(call) is ast.Call:
            args = tuple(map(self._evaluate, call.args))
            kwargs = {each.arg: self._evaluate(each.value) for each in call.keywords}
            if None in kwargs or not all(
                _is_code(each) or places.is_plain(each) for each in (*args, *kwargs.values())
            ):
                return None
            call, rounds = call.func, [(args, kwargs)]
        rounds += [((self._scope[self._defined],), {})] if self._defined else []
        return places.Call(self.module, ast.unparse(call), self._evaluate(call), rounds)


def candidate(
    nodes: list[ast.stmt], facts: statements.Facts, scope: dict[str, Any]
) -> Candidate | None:
    call: ast.expr
    match nodes:
        case [ast.Expr(ast.Call(func) as call)] if _NAMES.match(statements.chain_of(func).name):
            defined = ""
        case [ast.FunctionDef(name=defined, decorator_list=[call])]:
            pass
        case _:
            return None
    chain = statements.chain_of(getattr(call, "func", call))
    objects = statements.resolve(chain, facts, scope)
    module = intent.home_of(objects[-1]) if len(objects) > len(chain.steps) else ""
    given = [*getattr(call, "args", ()), *(each.value for each in getattr(call, "keywords", ()))]
    if (
        imports.is_installed(module)
        and not policy.is_left_alone(module)
        and intent.package_of(module) not in sys.stdlib_module_names
        and all(issubclass(type(each), (type, types.ModuleType)) for each in objects[:-1])
        and all(map(_is_inert, given))
    ):
        return Candidate(call, defined, module, facts.file, scope)
    return None
