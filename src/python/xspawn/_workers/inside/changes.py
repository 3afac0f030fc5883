"""Telling the notebook that this worker has changed a global. _notebook/hints.py asks for that."""

import sys

from xspawn._base import roles
from xspawn._transfer.changes import fingerprints

EFFORT = 50_000
exempt: set[str] = set()
_before: dict[str, int] = {}
_tasks = 0


def _fingerprint(name: str) -> int | None:
    return fingerprints.of_content(vars(sys.modules["__main__"]).get(name), EFFORT)


def watch(names: list[str]) -> None:
    global _before, _tasks
    found = {name: _fingerprint(name) for name in names if name not in exempt}
    _before, _tasks = {name: value for name, value in found.items() if value is not None}, 0


def tell() -> None:
    for name in [name for name, value in _before.items() if _fingerprint(name) != value]:
        del _before[name]
        roles.current.relay.mark_changed(name)


def tell_now_and_then() -> None:
    """After a task."""
    global _tasks
    if _before and ((_tasks := _tasks + 1) & (_tasks - 1)) == 0:
        tell()
