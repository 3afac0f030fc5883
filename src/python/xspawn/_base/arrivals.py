"""Finding the new entries of sys.modules without touching the others.

To iterate over sys.modules writes to the reference count of every module and its name. After a fork
that copies about ten megabytes.
"""

import sys

from xspawn import _core


class Arrivals:
    """One reader's record of the entries of sys.modules that it has seen."""

    def __init__(self) -> None:
        self._seen: dict[str, int] = {}  # This has the id of each entry, by its name.
        self._count = 0

    @property
    def has_count_changed(self) -> bool:
        """Whether sys.modules has grown or shrunk since the last `take`. This costs nothing."""
        return len(sys.modules) != self._count

    def take(self) -> dict[str, object]:
        """Return the entries that are new, or bound to another object, since the last call."""
        self._count = len(sys.modules)
        new: dict[str, object] = {}
        for name in _core.rebound_modules(self._seen):
            new[name] = sys.modules.get(name)
            self._seen[name] = id(new[name])
        return new

    def skip(self, name: str) -> None:
        """Count an entry as seen."""
        self._seen[name] = id(sys.modules.get(name))

    def forget(self, name: str) -> None:
        self._seen.pop(name, None)
        # Another entry may have replaced the removed one, so an equal count proves nothing.
        self._count = -1
