"""concurrent.futures: sparing an executor's threads work for each task, which pays for xspawn's.

Read against CPython 3.11, 3.12 and 3.14.
"""

from collections.abc import Callable
from typing import Any

from xspawn._base.patching import wraps

_IS_PENDING = "_xspawn_is_pending"


def adapt(library: Any, has_result: Callable[[Any], bool]) -> None:
    """`has_result` tells whether a result is waiting in an executor's result queue."""

    @wraps(library._ThreadWakeup, "wakeup")
    def _(original: Any, waker: Any) -> None:
        # One message is enough until the manager thread has woken and will look at its queues.
        if not vars(waker).get(_IS_PENDING):
            try:
                setattr(waker, _IS_PENDING, True)
                original(waker)
            except BaseException:
                setattr(waker, _IS_PENDING, False)
                raise

    @wraps(library._ThreadWakeup, "clear")
    def _(original: Any, waker: Any) -> None:
        original(waker)
        setattr(waker, _IS_PENDING, False)

    @wraps(library._ExecutorManagerThread, "wait_result_broken_or_wakeup")
    def _(original: Any, manager: Any) -> Any:
        # The library too takes a result first, but only after it has set up a selector.
        if has_result(manager.result_queue):
            return manager.result_queue.recv(), False, None
        return original(manager)
