"""The rule for when `submit` and `apply` may skip the costly check of a large value."""

import time
from collections.abc import Callable

from xspawn._base import notices, roles
from xspawn._transfer.changes.writers import Writers
from xspawn._transfer.model.manifest import Key
from xspawn._transfer.model.origin import subject_of
from xspawn._transfer.model.registry import Record

# A statement checks in each of its `_FIRST_CALLS` calls, and until the checks have cost `_SECONDS`,
# or `_SECONDS_IF_EXPOSED` for a value that its code could change. From then on, checks are spaced
# out to take `_SHARE` of the time.
_FIRST_CALLS, _SECONDS, _SECONDS_IF_EXPOSED, _SHARE = 3, 0.1, 2.0, 0.05
_CURE = "Bind the name to a new object, pass the value as an argument, or use map."


class Trust:
    """One sender's budget for checks in one cell, and the values that it has left unchecked."""

    def __init__(self) -> None:
        self.unchecked: set[Key] = set()
        self.is_time_to_check = True
        self._writers = Writers()
        self._targets: list[object] | None = None
        self._statement = -1
        self._calls, self._spent, self._due = 0, 0.0, 0.0

    def begin(self, statement: int) -> None:
        """Begin a hand-over in the statement with this number."""
        if statement != self._statement:
            self._statement, self._calls, self._spent = statement, 0, 0.0
        self._calls += 1
        self._targets = None
        self.is_time_to_check = (
            self._calls <= _FIRST_CALLS or self._spent < _SECONDS or time.perf_counter() > self._due
        )

    def end(self) -> None:
        self._targets = None

    def note_check(self, seconds: float) -> None:
        """Charge a check's duration to the budget, and put off the next check in proportion."""
        self._spent += seconds
        self._due = max(self._due, time.perf_counter()) + seconds / _SHARE

    def note_outcome(self, key: Key, record: Record, has_changed: bool) -> None:
        """Note a check's result, and warn if the value changed while it was going unchecked."""
        if has_changed:
            self._calls, self._spent = 0, 0.0
        if has_changed and key in self.unchecked:
            _, name = key
            notices.warn_once(
                f"missed {roles.current.cell} {key}",
                f"{subject_of(record, name)} was changed in place while this cell was submitting "
                "tasks. It is too large to check in each call, so tasks submitted after the change "
                f"may have seen the old content. {_CURE}",
            )
        self.unchecked.discard(key)

    def may_skip_check(self, key: Key, record: Record, holds: Callable[[object], bool]) -> bool:
        """Tell whether a value may go unchecked in this call, and note it if so.

        `holds` tells whether an object is part of the value.
        """
        if self._targets is None:
            self._targets = [each for each in self._writers.targets() if each is not None]
        if any(map(holds, self._targets)):
            if self._spent < _SECONDS_IF_EXPOSED:
                return False
            _, name = key
            notices.warn_once(
                f"missed {roles.current.cell} {key}",
                f"{subject_of(record, name)} is too large to check in each call, and the code "
                "that submits these tasks has it at hand. If it is changed in place from now on, "
                f"tasks may see stale content. {_CURE}",
            )
        self.unchecked.add(key)
        return True
