"""Tables and pictures, which a notebook shows as HTML and a terminal as text."""

import html
from collections.abc import Sequence
from typing import Protocol

from xspawn import _core


class Printer(Protocol):
    """The part of IPython's pretty printer that a table needs."""

    def text(self, text: str) -> None: ...


class Table:
    def __init__(
        self, titles: list[str], rows: Sequence[Sequence[object]], notes: list[str]
    ) -> None:
        self._rows = [titles, *([str(item) for item in row] for row in rows)] if rows else []
        self._notes = notes

    def __repr__(self) -> str:
        return "\n".join(filter(None, [_core.text_table(self._rows), *self._notes]))

    def _repr_pretty_(self, printer: Printer, cycle: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self._notes)
        return _core.html_table(self._rows) + notes


class Picture:
    def __init__(self, title: str, text: str, markup: str) -> None:
        self._title, self._text, self._markup = title, text, markup

    def __repr__(self) -> str:
        return f"{self._title}\n{self._text}" if self._title else self._text

    def _repr_html_(self) -> str:
        if not self._title:
            return self._markup
        return f"<p>{html.escape(self._title)}</p>{self._markup}"
