"""Running a chunk of a map's items, so that a failure can name its item."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

from xspawn._workers import local_variables

task_index = 0  # Of the task that has just run.
_failed: list[tuple[int, int, str]] = []  # The chunks' size, the place after that many, the item.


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


def for_executor(process: Any, function: Any, items: Any, first: int) -> Any:
    return run(lambda rest: process(function, rest), items, 0, first)


def failed_item() -> str:
    if not _failed:
        return ""
    size, at, text = _failed.pop()
    return f"The item at index {task_index * size + at} failed: {text}\n"
