"""The implementation of `xspawn.report` and `xspawn.stopping`."""

import math
import os
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from xspawn import _core
from xspawn._base import roles
from xspawn._workers import comms

# Each row of metrics has these columns already.
_OF_ROWS = ("rank", "time")
OF_ITEMS_ROWS = ("item", "attempt", *_OF_ROWS)


class ReportedItem(NamedTuple):
    """The item of a map that this process is working on."""

    run_id: str
    index_in_map: int
    title: str
    attempt: int


# A map's workers and their ranks set this function.
current_item: Callable[[], ReportedItem] | None = None


def _plain(name: str, given: Any) -> float:
    """Return a reported value as an int or a float, or raise TypeError if it is neither."""
    value = given
    if hasattr(value, "item"):
        try:
            value = value.item()
        except (ValueError, RuntimeError):
            shape = tuple(getattr(given, "shape", ()))
            raise TypeError(
                f"xspawn.report takes single numbers, and {name} has the shape {shape}. "
                f"Reduce it first, as in {name}.mean()."
            ) from None
    if isinstance(value, int):
        return int(value) if abs(value) < 2**63 else float(value)
    if isinstance(value, complex) or not hasattr(type(value), "__float__"):
        raise TypeError(f"xspawn.report takes real numbers, and {name} is {given!r:.60}")
    return float(value)


def _encoded(numbers: Mapping[str, Any]) -> list[tuple[str, float | str]]:
    """Check the reported names and numbers. NaN and the infinities become strings."""
    values: list[tuple[str, float | str]] = []
    for name, value in numbers.items():
        if name in (OF_ITEMS_ROWS if current_item else _OF_ROWS):
            raise ValueError(f"each row of metrics has its own {name!r}; choose another name")
        if type(value) is not float:
            value = _plain(name, value)
        values.append((name, value if math.isfinite(value) else repr(value)))
    return values


def event_for(
    numbers: Mapping[str, object], when: float, item: ReportedItem, rank: int
) -> _core.Event:
    """Make the event for a report about one of a map's items."""
    about: _core.ItemLabel = {"index": item.index_in_map, "title": item.title, "rank": rank}
    return _core.Event.metrics(when, _encoded(numbers), item.run_id, item.attempt, about)


def report(numbers: Mapping[str, object]) -> None:
    comms.attend()
    if numbers and current_item:
        number = int(os.environ.get("RANK", "0")) if isinstance(roles.current, roles.Rank) else 0
        roles.current.emit(event_for(numbers, time.time(), current_item(), number))
    elif (values := _encoded(numbers)) and isinstance(worker := roles.current, roles.Worker):
        # A rank's own workers inherit these variables.
        run = os.environ.get("TORCHELASTIC_RUN_ID", "")
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
        number = int(attempt) if attempt.isdecimal() else 0
        worker.emit(_core.Event.metrics(time.time(), values, run, number, None))
    if isinstance(rank := roles.current, roles.Rank) and rank.on_step:
        rank.on_step()


def stopping() -> bool:
    comms.attend()
    if not isinstance(worker := roles.current, roles.Worker):
        return False
    if isinstance(worker, roles.Rank) and worker.on_step:
        worker.on_step()
    if isinstance(worker, roles.Rank) and worker.is_stopping:
        return worker.is_stopping()
    worker.status.count_question()
    # The answer is None while the ranks agree on a step.
    while (answer := worker.status.is_stopping()) is None:
        time.sleep(0.002)
    return answer
