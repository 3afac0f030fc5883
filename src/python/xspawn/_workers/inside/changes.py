"""Telling the notebook that this worker has changed a global or an argument.

_notebook/hints.py and _notebook/lost_arguments.py say which ones are to be watched.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from xspawn._base import roles
from xspawn._transfer.changes import fingerprints
from xspawn._transfer.model.origin import Watched, WatchedArgument


class _Given(NamedTuple):
    """An argument of the running call, with its fingerprint from before the call."""

    argument: WatchedArgument
    value: object
    before: int


# This limits the work of one fingerprint. A value that needs more is not watched.
EFFORT = 50_000
ARGUMENT_EFFORT = 5_000  # An argument's limit is lower, since each task may bring other arguments.
# These globals are never watched, since the pool's initializer may change them.
exempt: set[Watched] = set()
_before: dict[str, int] = {}
_tasks = 0
_arguments: set[WatchedArgument] = set()
_given: list[_Given] = []


def _fingerprint(name: str) -> int | None:
    return fingerprints.of_content(vars(sys.modules["__main__"]).get(name), EFFORT)


def watch(watched: Sequence[Watched]) -> None:
    """Start to watch these globals and arguments, in place of the earlier ones."""
    global _before, _tasks, _arguments
    names = [each for each in watched if isinstance(each, str) and each not in exempt]
    found = {name: _fingerprint(name) for name in names}
    _before, _tasks = {name: value for name, value in found.items() if value is not None}, 0
    _arguments = {each for each in watched if isinstance(each, WatchedArgument)}
    _given.clear()  # A fork has inherited its owner's entries.


def note_call(args: Sequence[object], kwargs: Mapping[str, object]) -> None:
    """Take the fingerprints of the watched arguments, just before the call that gets them."""
    for argument in _arguments:
        slot = argument.slot
        try:
            value = kwargs[slot] if isinstance(slot, str) else args[slot]
        except (LookupError, TypeError):
            # A subclass of Process may pickle itself without its arguments.
            continue
        if (before := fingerprints.of_content(value, ARGUMENT_EFFORT)) is not None:
            _given.append(_Given(argument, value, before))


def _tell_of_arguments() -> None:
    while _given:
        argument, value, before = _given.pop()
        if fingerprints.of_content(value, ARGUMENT_EFFORT) != before:
            _arguments.discard(argument)
            roles.current.relay.mark_changed(argument.mark)


def tell() -> None:
    """Tell the relay of each watched global or argument that has changed, once for each."""
    _tell_of_arguments()
    for name in [name for name, value in _before.items() if _fingerprint(name) != value]:
        del _before[name]
        roles.current.relay.mark_changed(name)


def tell_now_and_then() -> None:
    """Check the arguments after each task, and the globals after tasks 1, 2, 4, 8 and so on."""
    global _tasks
    if _given:
        _tell_of_arguments()
    if _before:
        _tasks += 1
        # The globals are compared after 1, 2, 4, 8, ... tasks, to keep the cost low.
        if _tasks.bit_count() == 1:
            tell()
