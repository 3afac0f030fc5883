"""xspawn.report and xspawn.stopping."""

import math
import os
import time
from typing import Any

from xspawn import _core
from xspawn._base import roles

_OF_ROWS = ("rank", "time")


def _plain(name: str, given: Any) -> float:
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


def report(numbers: dict[str, Any]) -> None:
    values: list[tuple[str, float | str]] = []
    for name, value in numbers.items():
        if name in _OF_ROWS:
            raise ValueError(f"each row of metrics has its own {name!r}; choose another name")
        if type(value) is not float:
            value = _plain(name, value)
        values.append((name, value if math.isfinite(value) else repr(value)))
    if values and isinstance(worker := roles.current, roles.Worker):
        # A rank's own workers inherit these variables.
        run = os.environ.get("TORCHELASTIC_RUN_ID", "")
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
        number = int(attempt) if attempt.isdecimal() else 0
        worker.emit(_core.Event.metrics(time.time(), values, run, number))
    if isinstance(rank := roles.current, roles.Rank) and rank.on_step:
        rank.on_step()


def stopping() -> bool:
    if not isinstance(rank := roles.current, roles.Rank):
        return False
    if rank.on_step:
        rank.on_step()
    if rank.is_stopping:
        return rank.is_stopping()
    rank.status.count_question()
    while (answer := rank.status.is_stopping()) is None:  # While the ranks agree on a step.
        time.sleep(0.002)
    return answer
