"""The statements that have run, read from the cells' text at the time of an export."""

import ast
import itertools
import sys
import tokenize
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from IPython import get_ipython

from xspawn._notebook.scripts.effects import last_word
from xspawn._notebook.scripts.past import Cell, PastCells

# These magics run their argument as ordinary statements.
_WRAPPING_MAGICS = ("time", "capture", "prun")


class Statement(NamedTuple):
    cell: int  # An index into `PastCells.cells`.
    source: str  # The text that the node's positions refer to.
    node: ast.stmt
    is_unfinished: bool  # This is true if the statement has failed, or is still running.


def parse(source: str) -> list[ast.stmt]:
    """Return the statements of this text, or none if it is not Python."""
    try:
        # The cell has shown the parser's warnings already.
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source).body
    except (SyntaxError, ValueError, RecursionError):
        return []


def _without_guard(node: ast.stmt) -> list[ast.stmt]:
    """Return the body of an `if __name__ == "__main__":`, or else the statement itself."""
    if not isinstance(node, ast.If) or ast.unparse(node.test) != "__name__ == '__main__'":
        return [node]
    texts = (each for each in ast.walk(node) if isinstance(each, ast.Constant | ast.JoinedStr))
    # Removing the indentation would change a string of several lines.
    return node.body if all(each.lineno == each.end_lineno for each in texts) else [node]


def _file_run_by(line: str) -> str:
    """Return the text of the file that the arguments of a `%run` name, or ""."""
    paths = [word.strip("'\"") for word in line.split() if not word.startswith("-")]
    try:
        with tokenize.open(paths[0] if paths[0].endswith(".py") else paths[0] + ".py") as file:
            return file.read()
    except (IndexError, OSError, SyntaxError, ValueError):
        return ""


def _code_inside(node: ast.stmt) -> str:
    """Return the code that a magic such as %%time or %run has run, if the statement is one."""
    if not (isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call)):
        return ""
    texts = [str(each.value) for each in call.args if isinstance(each, ast.Constant)]
    match last_word(call.func), texts:
        case "run_cell_magic", [name, _, body] if name in _WRAPPING_MAGICS:
            return body
        case "run_line_magic", ["time", line]:
            return line
        case "run_line_magic", ["run", line]:
            return _file_run_by(line)
    return ""


def _running_line(cell: Cell) -> int | None:
    """Return the line at which this cell is running, or None if it is not."""
    line, frame = None, sys._getframe()
    while frame.f_back:
        frame = frame.f_back
        if frame.f_code.co_filename == cell.file and frame.f_code.co_name == "<module>":
            line = frame.f_lineno
    return line


def _in_text(cell: int, source: str, last_line: int | None) -> Iterator[Statement]:
    """Yield the statements of a text that have run. `last_line` is where the run stopped."""
    nodes = [inner for each in parse(source) for inner in _without_guard(each)]
    for node, following in itertools.zip_longest(nodes, nodes[1:]):
        first = min(each.lineno for each in [node, *getattr(node, "decorator_list", ())])
        if last_line is not None and first > last_line:
            return
        is_unfinished = last_line is not None and last_line <= (node.end_lineno or 0)
        # Of several statements on that line, the last is taken to be the one.
        if following and following.lineno == last_line:
            is_unfinished = False
        if inside := _code_inside(node):
            yield from _in_text(cell, get_ipython().transform_cell(inside), None)
        elif not is_unfinished:
            yield Statement(cell, source, node, False)
        elif isinstance(node, ast.For | ast.While | ast.With | ast.If | ast.Try):
            yield Statement(cell, source, node, True)  # A part of the statement has had its effect.


def read(past: PastCells) -> Iterator[Statement]:
    """Yield the top-level statements of all cells, as far as they have run."""
    for index, cell in enumerate(past.cells):
        is_last = index == len(past.cells) - 1
        last_line = _running_line(cell) if is_last else cell.failed_at
        yield from _in_text(index, cell.source, last_line)
