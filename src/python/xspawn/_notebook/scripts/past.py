"""What export has to know of the cells that have run, and cannot find out afterwards.

This is all that export does before it is called. It stores text, numbers and small pickles, and no
reference to any of the user's objects.
"""

import contextlib
import os
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xspawn import _core
from xspawn._notebook.scripts import launches

# This reads the slot itself, since the user's exception class may override the attribute.
_traceback_of = vars(BaseException)["__traceback__"].__get__


@dataclass(slots=True)
class Cell:
    """One run of a cell."""

    label: str
    file: str
    source: str  # This is the cell's text, with its magics translated to Python.
    seconds: float = 0  # The time stays 0 for a cell that ran before xspawn was loaded.
    failed_at: int | None = None  # This line raised, so nothing after its statement has run.


class PastCells:
    """The record of the cells that have run, and of the latest launches."""

    def __init__(self, scope: dict[str, object]) -> None:
        self.cells: list[Cell] = []
        self.first_variables = dict(os.environ)
        # This maps each function's name to its latest launch.
        self.launches: dict[str, launches.Launch] = {}
        self._scope = scope
        self._began: float | None = None

    def add_earlier(self, label: str, file: str, source: str) -> None:
        """Add a cell that ran before xspawn was loaded."""
        self.cells.append(Cell(label, file, source))

    def begin(self, label: str, file: str, source: str) -> None:
        self.cells.append(Cell(label, file, source))
        self._began = _core.steady_time()

    def end(self, error: BaseException | None) -> None:
        if self._began is None:
            return
        cell = self.cells[-1]
        cell.seconds = self.running_for()
        self._began = None
        if error is None:
            return
        cell.failed_at = 0
        entry: types.TracebackType | None = _traceback_of(error)
        while entry and entry.tb_frame.f_code.co_filename != cell.file:
            entry = entry.tb_next
        if entry:
            cell.failed_at = entry.tb_lineno

    def running_for(self) -> float:
        """Return the seconds since the running cell began, or 0 between cells."""
        return 0 if self._began is None else _core.steady_time() - self._began

    def note_launch(
        self,
        function: object,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        nprocs: int,
        variables: Mapping[str, str],
    ) -> None:
        # A launch must not fail for the sake of an export that may never come.
        with contextlib.suppress(Exception):
            call = launches.StartedCall(
                function, tuple(args), dict(kwargs), nprocs, dict(variables)
            )
            launches.record(self.launches, call, self._scope, len(self.cells) - 1)
