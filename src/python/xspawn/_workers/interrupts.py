"""Holding the stop button back from code that a KeyboardInterrupt would leave half done."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """The first press waits for the block's end. A second does not, in case the block is stuck."""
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
