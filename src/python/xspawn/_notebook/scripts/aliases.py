"""Names for the lambdas, and the earlier versions of definitions, that a saved value holds.

A pickle can refer to a function or class only by a global's name. The script therefore gets a
further statement for each, such as `earlier_Net = Net` right after the definition in question.
"""

import ast
import types
from collections.abc import Iterable
from typing import NamedTuple, cast

from xspawn._notebook.scripts import statements
from xspawn._notebook.scripts.effects import DEFINITIONS
from xspawn._notebook.scripts.past import Cell
from xspawn._notebook.scripts.statements import Statement
from xspawn._transfer import digests

Definition = type | types.FunctionType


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


def _files_of(definition: object) -> set[str]:
    """Return the files of a function's code, or of a class's methods."""
    members = vars(definition).values() if isinstance(definition, type) else [definition]
    return {each.__code__.co_filename for each in members if type(each) is types.FunctionType}


class _Origin(NamedTuple):
    """Where a script can get hold of a definition."""

    position: int  # The index of the statement after which the expression gives the definition.
    expression: str


def _origin_of(definition: Definition, ran: list[Statement], cells: list[Cell]) -> _Origin | None:
    name, files = definition.__qualname__, _files_of(definition)
    in_its_cell = [at for at, each in enumerate(ran) if cells[each.cell].file in files]
    if definition.__name__ == "<lambda>":
        function = cast(types.FunctionType, definition)
        if function.__closure__:
            return None
        for at in in_its_cell:
            if text := _lambda_in(ran[at], function):
                return _Origin(at, text)
        return None
    namesakes = [
        at
        for at, each in enumerate(ran)
        if isinstance(each.node, DEFINITIONS) and each.node.name == name
    ]
    # A class with no method does not tell its cell, so the guess is the last namesake but one.
    # The check decides whether that is right.
    candidates = [at for at in namesakes if at in in_its_cell] or namesakes[-2:-1]
    return _Origin(candidates[0], name) if candidates else None


def add(
    definitions: Iterable[Definition],
    ran: list[Statement],
    cells: list[Cell],
    scope: dict[str, object],
) -> list[Statement]:
    """Give each definition a name in `scope` where possible.

    Return `ran` together with the further statements that bind those names.
    """
    added: dict[int, list[Statement]] = {}
    for definition in definitions:
        if not (origin := _origin_of(definition, ran, cells)):
            continue
        at, expression = origin
        stem = f"earlier_{expression}" if expression.isidentifier() else "function"
        name = next(f"{stem}_{n}" for n in range(1, len(scope) + 2) if f"{stem}_{n}" not in scope)
        scope[name] = definition
        source = f"{name} = {expression}"
        statement = Statement(ran[at].cell, source, statements.parse(source)[0], False)
        added.setdefault(at, []).append(statement)
    extended = []
    for at, statement in enumerate(ran):
        extended += [statement, *added.get(at, ())]
    return extended
