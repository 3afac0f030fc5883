"""Names for the lambdas, and the earlier versions of definitions, that a saved value holds.

A pickle can refer to a function or class only by a global's name. The script therefore gets a
further statement for each, such as `earlier_Net = Net` right after the definition in question.
"""

import ast
import types
from collections.abc import Iterable
from typing import Any

from xspawn._notebook.scripts import statements
from xspawn._notebook.scripts.effects import DEFINITIONS
from xspawn._notebook.scripts.past import Cell
from xspawn._notebook.scripts.statements import Statement
from xspawn._transfer import digests


def _lambda_in(statement: Statement, function: types.FunctionType) -> str:
    """Return the text of the lambda in this statement that has the function's code, if any."""
    wanted = digests.code_digest(function.__code__)
    for node in ast.walk(statement.node):
        if isinstance(node, ast.Lambda) and node.lineno == function.__code__.co_firstlineno:
            constants = compile(ast.Expression(node), "", "eval", dont_inherit=True).co_consts
            codes = [each for each in constants if isinstance(each, types.CodeType)]
            if digests.code_digest(codes[-1]) == wanted:
                return ast.unparse(node)
    return ""


def _files_of(definition: Any) -> set[str]:
    members = vars(definition).values() if isinstance(definition, type) else [definition]
    return {each.__code__.co_filename for each in members if type(each) is types.FunctionType}


def _place_of(definition: Any, ran: list[Statement], cells: list[Cell]) -> tuple[int, str] | None:
    """Return the statement after which an expression gives the definition, and that expression."""
    name, files = definition.__qualname__, _files_of(definition)
    in_its_cell = [at for at, each in enumerate(ran) if cells[each.cell].file in files]
    if definition.__name__ == "<lambda>":
        texts = ((at, _lambda_in(ran[at], definition)) for at in in_its_cell)
        return None if definition.__closure__ else next((each for each in texts if each[1]), None)
    namesakes = [
        at
        for at, each in enumerate(ran)
        if isinstance(each.node, DEFINITIONS) and each.node.name == name
    ]
    # A class with no method does not tell its cell. The check decides whether the guess is right.
    candidates = [at for at in namesakes if at in in_its_cell] or namesakes[-2:-1]
    return (candidates[0], name) if candidates else None


def add(
    definitions: Iterable[Any], ran: list[Statement], cells: list[Cell], scope: dict[str, Any]
) -> list[Statement]:
    """Give these a name in `scope` where possible. Return `ran` with the statements that do so."""
    added: dict[int, list[Statement]] = {}
    for definition in definitions:
        if not (place := _place_of(definition, ran, cells)):
            continue
        at, expression = place
        stem = f"earlier_{expression}" if expression.isidentifier() else "function"
        name = next(f"{stem}_{n}" for n in range(1, len(scope) + 2) if f"{stem}_{n}" not in scope)
        scope[name] = definition
        source = f"{name} = {expression}"
        statement = Statement(ran[at].cell, source, statements.parse(source)[0], False)
        added.setdefault(at, []).append(statement)
    return [each for at, statement in enumerate(ran) for each in (statement, *added.get(at, ()))]
