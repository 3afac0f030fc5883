"""What a hand-over asks of the notebook that its definitions come from."""

from collections.abc import Iterable

from xspawn import _core
from xspawn._transfer.registry import Record

Place = tuple[str, int]  # A file and a line.


class Origin:
    """These are the answers of a process without cells. _notebook/history.py has a notebook's."""

    def __init__(self) -> None:
        self.cells = _core.CellHistory()
        self.imports: dict[str, None] = {}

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

    def assignments(self) -> list[str]:
        """The attributes of modules, and of their classes, that cells assign to."""
        return []

    def warn_about(self, modules: Iterable[str]) -> None:
        """Tell what will not follow into a worker that uses these."""

    def prepare_fork(self) -> None:
        pass


current = Origin()
