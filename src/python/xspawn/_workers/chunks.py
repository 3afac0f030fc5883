"""Running a chunk of a map's items, so that a failure can name its item and lose no other."""

import contextlib
import io
import operator
import pickle
from collections.abc import Callable, Iterator
from typing import Any

from xspawn import _core
from xspawn._base import roles
from xspawn._transfer import call_pickles
from xspawn._workers import local_variables

task_index = 0  # Of the task that has just run.
_failed: list[tuple[int, int, str]] = []  # The chunks' size, the place after that many, the item.
_finished: list[list[Any]] = []  # Of a chunk that has just failed, the results before the failure.
# An outcome that has those begins with this, and then their size and their pickle.
_WITH_FINISHED = b"&"


def run(call: Callable[[Iterator[Any]], Any], items: Any, size: int, first: int = 0) -> Any:
    """An item's index is `first` and its place, after `task_index` chunks of `size`."""
    rest = iter(items)
    try:
        return call(rest)
    except Exception:
        at = len(items) - operator.length_hint(rest) - 1
        if at >= 0:
            is_single = not size and len(items[at]) == 1  # An executor's items are tuples.
            item = items[at][0] if is_single else items[at]
            _failed[:] = [(size, first + at, local_variables.describe(item))]
        raise


def map_over(function: Any, items: Iterator[Any], spreads: bool, may_end_early: bool) -> list[Any]:
    """Return each item's result. With `may_end_early`, StopIteration ends it as it does `map`."""
    worker = roles.current
    assert isinstance(worker, roles.Worker)
    results: list[Any] = []
    try:
        _core.map_into(results, function, items, spreads, worker.status)
    except BaseException as error:
        if not (may_end_early and isinstance(error, StopIteration)):
            _finished[:] = [results]
            raise
    return results


def for_executor(function: Any, items: Any, first: int) -> Any:
    return run(lambda rest: map_over(function, rest, True, False), items, 0, first)


def with_finished(outcome: bytes) -> bytes:
    """Add to a failed task's outcome the results that its chunk had by then."""
    if not _finished:
        return outcome
    stream = io.BytesIO()
    with contextlib.suppress(Exception):  # A result may refuse to be pickled in any way.
        call_pickles.ByValue(stream, 5).dump(_finished.pop())
        return b"".join([_WITH_FINISHED, stream.tell().to_bytes(8), stream.getvalue(), outcome])
    return outcome


def split_finished(data: bytes) -> tuple[bytes, bytes]:
    """Undo `with_finished`. Returns the pickle of the results, if there is one, and the outcome."""
    if not data.startswith(_WITH_FINISHED):
        return b"", data
    end = 9 + int.from_bytes(data[1:9])
    return data[9:end], data[end:]


def load_finished(data: bytes) -> list[Any]:
    results: list[Any] = pickle.loads(data)
    return results


def failed_item() -> str:
    if not _failed:
        return ""
    size, at, text = _failed.pop()
    return f"The item at index {task_index * size + at} failed: {text}\n"
