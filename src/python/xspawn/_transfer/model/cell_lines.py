"""The mapping from a line of code to the line of its cell, in the notebook and in workers."""

import functools
import linecache
from typing import NamedTuple

from xspawn import _core
from xspawn._base import roles
from xspawn._transfer.model import origin


class Span(NamedTuple):
    """Lines of an extracted module that come from one statement."""

    line: int
    length: int
    cell: str
    cell_line: int

    @property
    def shift(self) -> int:
        """The number to add to a line of the module to get the line of the cell."""
        return self.cell_line - self.line


@functools.lru_cache(maxsize=64)
def _spans_in_module(file: str) -> list[Span]:
    return [Span(*fields) for fields in _core.line_runs(file)]


def spans_in(file: str) -> list[Span]:
    """List the spans of an extracted module, or of a cell of this notebook or a fork's owner."""
    if file not in origin.current.lines_above:
        return _spans_in_module(file)
    count = len(linecache.getlines(file))
    labels = (origin.current.cells.label(file, line) for line in range(1, count + 1))
    label = next(filter(None, labels), "")
    return [Span(1, count, label, 1 + origin.current.lines_above[file])] if label else []


def span_at(file: str, line: int) -> Span | None:
    """Return the span that contains a line, or None."""
    return next((each for each in spans_in(file) if 0 <= line - each.line < each.length), None)


def location_of(file: str, line: int) -> tuple[str, int] | None:
    """Return the label of the cell that a line comes from, and the line's number in that cell."""
    if file not in origin.current.lines_above and (span := span_at(file, line)):
        return span.cell, line + span.shift
    label = origin.current.cells.label(file, line)
    return (label, line + origin.current.lines_above.get(file, 0)) if label else None


def name_cells(text: str) -> str:
    """Replace the files of cells by their labels, in text such as a plain traceback."""
    text = _core.name_cells(text, roles.current.workspace["folder"])
    return _core.name_cell_files(text, origin.current.cells.label)
