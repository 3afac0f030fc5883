"""Showing a task's failure in its cell if its result object is dropped without being read."""

import contextlib
import os
import weakref
from collections.abc import Callable
from typing import Any

from xspawn import _core
from xspawn._base import roles
from xspawn._base.patching import assign, wraps
from xspawn._workers import traces
from xspawn._workers.pool_state import PoolState

_BATCH = "_xspawn_batch"


class _Batch:
    """One cell's tasks for one pool. Once the user has met one failure, no other is shown."""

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
    """Have a result object's failure shown if the object is dropped unread."""
    batch = _latest.get(pool_state)
    if batch is None or batch.cell != roles.current.cell:
        batch = _Batch()
        _latest[pool_state] = batch
    setattr(result, _BATCH, batch)


def adapt(
    result_type: type, readers: tuple[str, ...], failure_of: Callable[[Any], BaseException | None]
) -> None:
    """Patch a class of results. `readers` name the methods by which one tells of its failure."""

    def read(
        original: Callable[..., object], result: object, *args: object, **kwargs: object
    ) -> object:
        try:
            return original(result, *args, **kwargs)
        finally:
            if failure_of(result) is not None and (batch := getattr(result, _BATCH, None)):
                batch.is_known = True
            # The exception's traceback would keep the result alive, in a reference cycle.
            del result

    def drop(result: object) -> None:
        if (batch := getattr(result, _BATCH, None)) and (error := failure_of(result)) is not None:
            batch.show(error)

    for name in readers:
        wraps(result_type, name)(read)
    assign(result_type, "__del__", drop)
