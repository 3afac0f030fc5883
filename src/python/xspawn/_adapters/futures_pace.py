"""Savings in an executor's threads for each task, which make up for xspawn's own cost.

Read against CPython 3.11, 3.12 and 3.14.
"""

import pickle
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING

from xspawn._base.patching import wraps
from xspawn._os.this import system

if TYPE_CHECKING:
    from xspawn._adapters.library_types import CallQueue, ExecutorThread

_IS_PENDING = "_xspawn_is_pending"
_HAS_ROOM = "_xspawn_has_room"
_LARGEST_DIRECT = system.ATOMIC_WRITE - 4  # A message's header takes four bytes.


def put_directly(queue: "CallQueue", item: tuple[int, int, int, bytes]) -> bool:
    """Write a small item straight to a call queue's pipe, and tell whether that was done.

    This spares waking the feeder thread, and is done only if it cannot block. Once that thread has
    had an item it gets all the later ones, which keeps their order.
    """
    *_, payload = item
    if queue._thread is not None or queue._closed or len(payload) > _LARGEST_DIRECT:
        return False
    if (has_room := vars(queue).get(_HAS_ROOM)) is None:
        has_room = system.room_check(queue._writer.fileno())
        vars(queue)[_HAS_ROOM] = has_room
    data = pickle.dumps(item)
    if len(data) > _LARGEST_DIRECT or not has_room() or not queue._sem.acquire(False):
        return False
    queue._writer.send_bytes(data)
    return True


def adapt(library: ModuleType, has_result: Callable[[object], bool]) -> None:
    """Patch the manager thread's wake-ups.

    `has_result` tells whether a result is waiting in an executor's result queue.
    """

    @wraps(library._ThreadWakeup, "wakeup")
    def _(original: Callable[..., object], waker: object) -> None:
        # One message is enough until the manager thread has woken and will look at its queues.
        if not vars(waker).get(_IS_PENDING):
            try:
                setattr(waker, _IS_PENDING, True)
                original(waker)
            except BaseException:
                setattr(waker, _IS_PENDING, False)
                raise

    @wraps(library._ThreadWakeup, "clear")
    def _(original: Callable[..., object], waker: object) -> None:
        original(waker)
        setattr(waker, _IS_PENDING, False)

    @wraps(library._ExecutorManagerThread, "wait_result_broken_or_wakeup")
    def _(original: Callable[..., object], manager: "ExecutorThread") -> object:
        # The library too takes a result first, but only after it has set up a selector.
        if has_result(manager.result_queue):
            return manager.result_queue.recv(), False, None
        return original(manager)
