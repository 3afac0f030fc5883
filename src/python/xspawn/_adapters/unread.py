"""A task's failure is shown in its cell if the result is dropped and nobody has looked at it."""

import contextlib
import os
import weakref
from collections.abc import Callable
from typing import Any

from xspawn import _core
from xspawn._base import roles
from xspawn._base.patching import assign, wraps
from xspawn._workers import traces
from xspawn._workers.popen import PoolState

_BATCH = "_xspawn_batch"


class _Batch:
    """One cell's tasks for one pool. Whoever has met one of their failures needs no second."""

    def __init__(self) -> None:
        self.cell, self.pid, self.is_known = roles.current.cell, os.getpid(), False

    def show(self, error: BaseException) -> None:
        if self.is_known or self.pid != os.getpid() or roles.current.is_cancelled(self.cell):
            return
        self.is_known = True
        report = getattr(error, traces.REPORT, "") or getattr(error.__cause__, traces.REPORT, "")
        report = report or f"{type(error).__name__}: {traces.message_of(error)}\n"
        text = f"xspawn: a task failed, and nothing asked for its result.\n{report}"
        with contextlib.suppress(OSError, RuntimeError):  # The relay may have gone.
            roles.current.relay.post(self.cell, _core.Event.say(text))


_latest = weakref.WeakKeyDictionary[PoolState, _Batch]()


def track(result: object, pool_state: PoolState) -> None:
    batch = _latest.get(pool_state)
    if batch is None or batch.cell != roles.current.cell:
        batch = _latest[pool_state] = _Batch()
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
