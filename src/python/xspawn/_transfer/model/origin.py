"""What a hand-over asks of the notebook that its definitions come from."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from xspawn import _core
from xspawn._transfer.model.registry import Record

if TYPE_CHECKING:
    from xspawn._transfer.send.capture import Capture

Place = tuple[str, int]  # A file and a line.


class WatchedArgument(NamedTuple):
    """An argument of which a worker is to tell the relay if the call changes it."""

    slot: int | str  # Its position or its keyword.
    mark: str  # The word by which the notebook will ask the relay.


Watched = str | WatchedArgument  # A string is the name of a global.


class Origin:
    """These are the answers of a process without cells. _notebook/history.py has a notebook's."""

    def __init__(self) -> None:
        self.cells = _core.CellHistory()
        self.namespace: Record | None = None  # The globals, if they are watched between statements.
        self.imports: dict[str, None] = {}
        self.loop_variables: set[str] = set()  # The globals that a `for` was the last to bind.
        self.lines_above: dict[str, int] = {}  # By file, as for the line of a cell magic.

    def label_of(self, cell: int) -> str:
        """From the relay's number for a run of a cell."""
        return ""

    def note_launch(
        self,
        function: object,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        nprocs: int,
        variables: Mapping[str, str],
    ) -> None:
        """Hear of a call that is handed to ranks, or to a single process if `nprocs` is 0."""

    def note_live_workers(self) -> None:
        """Hear that workers which stay, such as a pool's, are being started or handed work."""

    def review(self, found: "Capture", is_kept: bool) -> list[str]:
        """Point out what will surprise the user in a hand-over. Returns the globals of which
        workers are to tell if they change them."""
        return []

    def review_call(
        self, function: object, args: Sequence[object], kwargs: Mapping[str, object], is_task: bool
    ) -> list[WatchedArgument]:
        """Return the arguments to watch, of a pool's task or else of a process's target."""
        return []

    def cell_of(self, record: Record, name: str) -> str:
        """The cell that made a binding."""
        return ""

    def is_shells_own(self, scope: Record, name: str) -> bool:
        return False

    def place_of_class(self, cls: type) -> Place | None:
        return None

    def write_source(self, places: list[Place]) -> tuple[str, list[int | None]]:
        """Write the text at these places as a module. Returns its source file, and for each place
        how far its lines have moved, or None if it is not in a cell."""
        return "", [None] * len(places)

    def prepare_fork(self) -> None:
        pass


current = Origin()


def subject_of(record: Record, name: str) -> str:
    """A binding's title, with the cell that bound it if that is known."""
    title = record.kind.title(record, name)
    title = title if record.kind.is_argument(name) else f"`{title}`"
    cell = record.kind.cell_of(name) or current.cell_of(record, name)
    return f"{title} (from cell {cell})" if cell else title
