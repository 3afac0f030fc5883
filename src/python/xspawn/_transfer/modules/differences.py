"""The tracker's reports: how one container differs from its import, and since when."""

import linecache
from typing import Any, NamedTuple

from xspawn._transfer.model import paths


class Site(NamedTuple):
    """The code that was running when a change was found."""

    run: int = 0  # The number of this run among all runs of cells.
    cell: str = ""  # The cell's label. It is empty in a worker.
    line: int = 0  # It is zero if only the cell is known.
    file: str = ""
    line_in_file: int = 0

    @property
    def text(self) -> str:
        text = linecache.getline(self.file, self.line_in_file).strip()
        return text if len(text) <= 70 else f"{text[:69]}…"

    @property
    def place(self) -> str:
        return f"{self.cell}, line {self.line}" if self.line else self.cell

    def __str__(self) -> str:
        if not self.cell:
            return "this worker's code"
        return f"cell {self.place} (`{self.text}`)" if self.line else f"cell {self.place}"


class ChangedEntry(NamedTuple):
    """A key or a member that differs from the import, or has done so."""

    key: Any  # For a member of a list or set, this is its position.
    value: Any
    is_new: bool
    is_as_imported: bool
    moment: int  # The index of the Site at which it changed.
    serial: int  # It is higher for a later change.


class Change(NamedTuple):
    """A changed container. The fields are those of `describe` in src/python/state_report.cpp."""

    number: int
    module: str
    steps: paths.Steps
    how: str
    owner: Any  # What the steps lead to, or None if only its attributes are still alive.
    container: Any
    entries: list[ChangedEntry]
    removed: list[Any]  # The keys that the import made and that are gone.
    is_incomplete: bool  # Whether the entries and removed keys tell only part of the change.
    is_carrier: bool  # Whether an object inside it has changed, to which no path leads.
    is_reordered: bool
    moment: int
    serial: int
    removal_moment: int
    removal_serial: int

    @property
    def is_whole(self) -> bool:
        """Tell whether the whole container has to be sent."""
        return self.is_incomplete or self.is_carrier

    @property
    def holder(self) -> object:
        """Return the object that `paths.read` takes the entries from, or None if it has gone."""
        return self.container if self.how in ("item", "members") else self.owner

    @classmethod
    def of(cls, fields: tuple[Any, ...]) -> "Change":
        """Make a Change from the plain tuple that the tracker returns."""
        change = cls(*fields)
        return change._replace(entries=[ChangedEntry(*entry) for entry in change.entries])
