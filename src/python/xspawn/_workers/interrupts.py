"""Holding the stop button back from code that it would leave half done, or that would lose it."""

import _thread
import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

from xspawn import _core
from xspawn._base import roles
from xspawn._base.patching import wraps


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """Postpone a press of the stop button until the end of the `with` block.

    A second press is not postponed, in case the block is stuck.
    """
    handler, pid, is_waiting = signal.getsignal(signal.SIGINT), os.getpid(), False
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def hold(number: int, frame: FrameType | None) -> None:
        nonlocal is_waiting
        is_waiting = not is_waiting
        if not is_waiting:
            handler(number, frame)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if is_waiting and os.getpid() == pid:
            signal.raise_signal(signal.SIGINT)


def users_handler() -> "signal._HANDLER":
    """Return the handler of SIGINT that the user has set, or else Python's usual one."""
    handler = signal.getsignal(signal.SIGINT)
    if handler is None or str(getattr(handler, "__module__", "")).startswith("xspawn."):
        return signal.default_int_handler
    return handler


def _press_again(cell: int) -> None:
    time.sleep(0.005)
    if roles.current.cell == cell:
        _core.signal_main_thread(signal.SIGINT)


def outlast_finalizers() -> None:
    """Repeat a KeyboardInterrupt that lands in a finalizer.

    Python drops such an exception, and a loop of pools runs many finalizers.
    """

    @wraps(sys, "unraisablehook")
    def _(original: Callable[..., object], dropped: "sys.UnraisableHookArgs") -> None:
        is_main = threading.current_thread() is threading.main_thread()
        if dropped.exc_type is KeyboardInterrupt and is_main and roles.is_host():
            _thread.start_new_thread(_press_again, (roles.current.cell,))
        else:
            original(dropped)
