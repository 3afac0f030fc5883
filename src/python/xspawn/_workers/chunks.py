"""Running a chunk of a map's items, so that a failure can name its item and lose no other."""

import contextlib
import io
import operator
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from xspawn import _core
from xspawn._base import roles
from xspawn._transfer import call_pickles
from xspawn._workers import local_variables


class _FailedItem(NamedTuple):
    """The item at which a chunk has raised. `run` says how its index follows from these fields."""

    chunk_size: int
    offset: int
    description: str


# The task loop sets this to the index, within its map, of the task that has just run.
task_index = 0
_failed: _FailedItem | None = None
# These are the results that a failed chunk had before its failure.
_finished: list[object] | None = None
# An outcome with such results begins with this byte, then their pickle's size, and then the pickle.
_WITH_FINISHED = b"&"
_SIZE_BYTES = 8
_HEADER_BYTES = len(_WITH_FINISHED) + _SIZE_BYTES


def run(
    call: Callable[[Iterator[object]], object], items: Sequence[Any], size: int, first: int = 0
) -> object:
    """Call `call` with an iterator over `items`, and note which item it was at if it raises.

    The item's index in the whole map is `task_index * size + first` plus its position in the chunk.
    A pool passes its chunk size as `size`. An executor passes 0, and the index of the chunk's first
    item as `first`.
    """
    global _failed
    rest = iter(items)
    try:
        return call(rest)
    except Exception:
        at = len(items) - operator.length_hint(rest) - 1
        if at >= 0:
            item, is_for_executor = items[at], not size
            if is_for_executor and len(item) == 1:  # An executor's items are tuples of arguments.
                (item,) = item
            _failed = _FailedItem(size, first + at, local_variables.describe(item))
        raise


def map_over(
    function: Callable[..., object], items: Iterator[object], spreads: bool, may_end_early: bool
) -> list[object]:
    """Return the function's result for each item, and keep the finished ones if an item fails.

    With `spreads`, each item is a tuple of arguments. With `may_end_early`, a StopIteration from
    the function ends the chunk without an error, as it ends the built-in `map`.
    """
    global _finished
    worker = roles.current
    assert isinstance(worker, roles.Worker)
    results: list[object] = []
    try:
        _core.map_into(results, function, items, spreads, worker.status)
    except BaseException as error:
        if not (may_end_early and isinstance(error, StopIteration)):
            _finished = results
            raise
    return results


def for_executor(
    function: Callable[..., object], items: Sequence[tuple[object, ...]], first: int
) -> object:
    """Run one chunk of an executor's map. `first` is the index of the chunk's first item."""
    return run(lambda rest: map_over(function, rest, True, False), items, 0, first)


def with_finished(outcome: bytes) -> bytes:
    """Add to a failed task's outcome the results that its chunk had by then."""
    global _finished
    if _finished is None:
        return outcome
    finished, _finished = _finished, None
    stream = io.BytesIO()
    with contextlib.suppress(Exception):  # A result may refuse to be pickled in any way.
        call_pickles.ByValue(stream, 5).dump(finished)
        size = stream.tell().to_bytes(_SIZE_BYTES)
        return b"".join([_WITH_FINISHED, size, stream.getvalue(), outcome])
    return outcome


def split_finished(data: bytes) -> tuple[bytes, bytes]:
    """Undo `with_finished`: return the results' pickle, which may be empty, and the outcome."""
    if not data.startswith(_WITH_FINISHED):
        return b"", data
    end = _HEADER_BYTES + int.from_bytes(data[len(_WITH_FINISHED) : _HEADER_BYTES])
    return data[_HEADER_BYTES:end], data[end:]


def load_finished(data: bytes) -> list[object]:
    results: list[object] = pickle.loads(data)
    return results


def failed_item() -> str:
    """Return and forget the report's line about the item that has just failed, if there is one."""
    global _failed
    if _failed is None:
        return ""
    item, _failed = _failed, None
    index = task_index * item.chunk_size + item.offset
    return f"The item at index {index} failed: {item.description}\n"
