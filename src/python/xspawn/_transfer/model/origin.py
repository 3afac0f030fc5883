"""What a hand-over asks of the notebook that its definitions come from."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from xspawn import _core
from xspawn._transfer.model.registry import Record

if TYPE_CHECKING:
    from xspawn._transfer.send.capture import Capture

SourceLocation = tuple[str, int]  # A location is a file and a line.
# This matches the globals that IPython or Python binds, such as those of the cells' history.
AUTOMATIC_NAME = re.compile(
    r"_+|_i+|_i?\d+|_[iod]h|_exit_code|In|Out|exit|quit|get_ipython|__\w+__"
)


class WatchedArgument(NamedTuple):
    """An argument that a worker watches, to tell the relay if the call changes it."""

    slot: int | str  # The argument's position or keyword.
    mark: str  # The notebook asks the relay under this key whether the argument has changed.


Watched = str | WatchedArgument  # A string is the name of a global.


class Origin:
    """The source of a process's definitions.

    This base class answers for a process without cells. _notebook/history.py has the subclass for a
    notebook.
    """

    def __init__(self) -> None:
        self.cells = _core.CellHistory()
        # The record of the globals, if they are watched between statements.
        self.namespace: Record | None = None
        self.imports: dict[str, None] = {}
        # The globals whose latest binding was made by a `for` statement.
        self.loop_variables: set[str] = set()
        # For each cell's file, the number of lines above its code, such as a cell magic's line.
        self.lines_above: dict[str, int] = {}

    def label_of(self, cell: int) -> str:
        """Return the label of a cell, given the relay's number for one run of it."""
        return ""

    def note_launch(
        self,
        function: object,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        nprocs: int,
        variables: Mapping[str, str],
    ) -> None:
        """Record a call that is handed to ranks, or to a single process if `nprocs` is 0."""

    def note_live_workers(self) -> None:
        """Record that long-lived workers, such as a pool's, are being started or given work."""

    def review(self, found: "Capture", is_for_kept_module: bool) -> list[str]:
        """Warn of what will surprise the user in a hand-over.

        Return the globals that workers are to watch, and to report if they change them.
        """
        return []

    def review_call(
        self, function: object, args: Sequence[object], kwargs: Mapping[str, object], is_task: bool
    ) -> list[WatchedArgument]:
        """Return the arguments to watch in a pool's task, or else in a process's target."""
        return []

    def cell_of(self, record: Record, name: str) -> str:
        """Return the label of the cell that made a binding, or "" if that is unknown."""
        return ""

    def is_shells_own(self, scope: Record, name: str) -> bool:
        """Tell whether the shell, and not the user, has bound this global."""
        return False

    def location_of_class(self, cls: type) -> SourceLocation | None:
        """Return the file and line of a class's statement, if a cell has defined it."""
        return None

    def write_source(self, locations: list[SourceLocation]) -> tuple[str, list[int | None]]:
        """Write the statements at these locations as a module.

        Return the module's source file and, for each location, how far its lines have moved. That
        is None for a location that is not in a cell.
        """
        return "", [None] * len(locations)

    def prepare_fork(self) -> None:
        """Do what must be done before this process forks a worker."""


current = Origin()


def subject_of(record: Record, name: str) -> str:
    """Return a binding's title for a message, with the cell that bound it if that is known."""
    title = record.kind.title(record, name)
    if not record.kind.is_argument(name):
        title = f"`{title}`"
    cell = record.kind.cell_of(name) or current.cell_of(record, name)
    return f"{title} (from cell {cell})" if cell else title
