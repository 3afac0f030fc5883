"""From a line of code to the line of its cell, in the notebook and in workers."""

import functools
from typing import NamedTuple

from xspawn import _core
from xspawn._transfer import origin


class Span(NamedTuple):
    """Lines of an extracted module that come from one statement."""

    line: int
    length: int
    cell: str
    cell_line: int

    @property
    def shift(self) -> int:
        return self.cell_line - self.line


@functools.lru_cache(maxsize=64)
def spans_in(file: str) -> list[Span]:
    return [Span(*fields) for fields in _core.line_runs(file)]


def span_at(file: str, line: int) -> Span | None:
    return next((each for each in spans_in(file) if 0 <= line - each.line < each.length), None)


def place_of(file: str, line: int) -> tuple[str, int] | None:
    """The cell's label, and the line there."""
    if span := span_at(file, line):
        return span.cell, line + span.shift
    label = origin.current.cells.label(file, line)
    return (label, line + origin.current.lines_above.get(file, 0)) if label else None
