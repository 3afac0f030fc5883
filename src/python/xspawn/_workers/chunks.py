"""Running a chunk of a map's items, so that a failure can name its item and lose no other."""

import contextlib
import io
import operator
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from xspawn import _core
from xspawn._base import roles
from xspawn._transfer import call_pickles
from xspawn._workers import local_variables

# The task loop sets this to the index, within its map, of the task that has just run.
task_index = 0
# This holds at most one failure: the chunk size, the item's offset, and the item's description.
_failed: list[tuple[int, int, str]] = []
# This holds at most one list: the results that a failed chunk had before its failure.
_finished: list[list[object]] = []
# An outcome with such results begins with this byte, then their pickle's size in 8 bytes, and then
# the pickle.
_WITH_FINISHED = b"&"


def run(
    call: Callable[[Iterator[object]], object], items: Sequence[Any], size: int, first: int = 0
) -> object:
    """Call `call` with an iterator over `items`, and note which item it was at if it raises.

    The item's index in the whole map is `task_index * size + first` plus its position in the chunk.
    A pool passes its chunk size as `size`. An executor passes 0, and the index of the chunk's first
    item as `first`.
    """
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


def map_over(
    function: Callable[..., object], items: Iterator[object], spreads: bool, may_end_early: bool
) -> list[object]:
    """Return the function's result for each item, and keep the finished ones if an item fails.

    With `spreads`, each item is a tuple of arguments. With `may_end_early`, a StopIteration from
    the function ends the chunk without an error, as it ends the built-in `map`.
    """
    worker = roles.current
    assert isinstance(worker, roles.Worker)
    results: list[object] = []
    try:
        _core.map_into(results, function, items, spreads, worker.status)
    except BaseException as error:
        if not (may_end_early and isinstance(error, StopIteration)):
            _finished[:] = [results]
            raise
    return results


def for_executor(
    function: Callable[..., object], items: Sequence[tuple[object, ...]], first: int
) -> object:
    """Run one chunk of an executor's map. `first` is the index of the chunk's first item."""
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
    """Undo `with_finished`: return the results' pickle, which may be empty, and the outcome."""
    if not data.startswith(_WITH_FINISHED):
        return b"", data
    end = 9 + int.from_bytes(data[1:9])
    return data[9:end], data[end:]


def load_finished(data: bytes) -> list[object]:
    results: list[object] = pickle.loads(data)
    return results


def failed_item() -> str:
    """Return and forget the report's line about the item that has just failed, if there is one."""
    if not _failed:
        return ""
    size, at, text = _failed.pop()
    return f"The item at index {task_index * size + at} failed: {text}\n"
