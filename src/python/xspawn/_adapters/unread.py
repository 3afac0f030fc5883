"""A task's failure is shown in its cell if the result is dropped and nobody has looked at it."""

import contextlib
import os
import weakref
from collections.abc import Callable
from typing import Any

from xspawn._adapters.patching import assign, wraps
from xspawn._context import here
from xspawn._workers import traces
from xspawn._workers.popen import Crew

_BATCH = "_xspawn_batch"


class _Batch:
    """One cell's tasks for one crew. Whoever has met one of their failures needs no second."""

    def __init__(self) -> None:
        self.cell, self.pid, self.is_known = here.cell, os.getpid(), False

    def show(self, error: BaseException) -> None:
        if self.is_known or self.pid != os.getpid() or here.is_cancelled(self.cell):
            return
        self.is_known = True
        report = getattr(error, traces.REPORT, "") or getattr(error.__cause__, traces.REPORT, "")
        report = report or f"{type(error).__name__}: {traces.message_of(error)}\n"
        text = f"xspawn: a task failed, and nothing asked for its result.\n{report}"
        with contextlib.suppress(OSError, RuntimeError):  # The relay may have gone.
            here.tell("event", event="print", cell=self.cell, text=text)


_latest = weakref.WeakKeyDictionary[Crew, _Batch]()


def watch(result: object, crew: Crew) -> None:
    batch = _latest.get(crew)
    if batch is None or batch.cell != here.cell:
        batch = _latest[crew] = _Batch()
    setattr(result, _BATCH, batch)


def adapt(
    result_type: Any, readers: tuple[str, ...], failure_of: Callable[[Any], BaseException | None]
) -> None:
    """`readers` name the methods by which a result tells of its failure."""

    def read(original: Any, result: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(result, *args, **kwargs)
        finally:
            if failure_of(result) is not None and (batch := getattr(result, _BATCH, None)):
                batch.is_known = True
            del result  # The exception's traceback would keep it alive, in a circle.

    def drop(result: Any) -> None:
        if (batch := getattr(result, _BATCH, None)) and (error := failure_of(result)) is not None:
            batch.show(error)

    for name in readers:
        wraps(result_type, name)(read)
    assign(result_type, "__del__", drop)
