"""The patches to the standard library and ipykernel that only Windows needs.

Read against CPython 3.13 and ipykernel 7.
"""

import math
import operator
import signal
import time
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from xspawn import _core
from xspawn._adapters.seams import needs
from xspawn._base.patching import assign, wraps
from xspawn._transfer.values import reducers, sharing

if TYPE_CHECKING:
    from multiprocessing.connection import Connection
    from threading import Lock, Thread

    from xspawn._adapters.library_types import SystemProcess

_SLICE = 0.05  # An uninterruptible wait lasts at most this many seconds.


@needs("SemLock.__getstate__")
def adapt_locks(synchronize: ModuleType) -> None:
    """Send a lock's handle with the hand-over.

    The library copies a handle into one existing process, but a hand-over may serve many.
    """

    @wraps(synchronize.SemLock, "__getstate__")
    def _(original: Callable[..., Any], lock: object) -> object:
        handle, *rest = original(lock)
        if sharing.collector():
            handle = reducers.Ready(
                (operator.methodcaller("detach"), (sharing.Descriptor(handle),))
            )
        return handle, *rest


@needs("PipeConnection reduce_pipe_connection rebuild_pipe_connection")
def adapt_pipes(connection: ModuleType) -> None:
    def reduce(end: "Connection") -> object:
        if not (collector := sharing.collector()):
            return connection.reduce_pipe_connection(end)
        handle = sharing.Descriptor(collector.duplicate_for_child(end.fileno()))
        return connection.rebuild_pipe_connection, (handle, end.readable, end.writable)

    connection.reduction.register(connection.PipeConnection, reduce)


def _in_slices(wait: Callable[[float], bool], seconds: float) -> bool:
    """Wait in short slices, between which signal handlers run, and tell whether that succeeded."""
    deadline = time.monotonic() + seconds
    while not wait(min(max(deadline - time.monotonic(), 0), _SLICE)):
        if time.monotonic() >= deadline:
            return False
    return True


class _SlicedLock:
    """A wrapper of a lock, whose `acquire` can be interrupted."""

    def __init__(self, lock: "Lock") -> None:
        self._lock = lock

    def __getattr__(self, name: str) -> object:
        return getattr(self._lock, name)

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        if not blocking:
            seconds = 0.0
        elif timeout >= 0:
            seconds = timeout
        else:
            seconds = math.inf
        return _in_slices(lambda part: self._lock.acquire(True, part), seconds)


@needs("_allocate_lock Thread.join")
def adapt_waits(threading: ModuleType) -> None:
    """Let the stop button end the main thread's waits for locks and threads.

    On Windows nothing interrupts the wait for a lock, behind which pools and futures wait.
    """

    def is_main() -> bool:
        return bool(threading.get_ident() == threading.main_thread().ident)

    @wraps(threading, "_allocate_lock")  # A Condition makes a lock for each wait.
    def _(original: Callable[[], "Lock"]) -> object:
        return _SlicedLock(original()) if is_main() else original()

    @wraps(threading.Thread, "join")
    def _(original: Callable[..., object], thread: "Thread", timeout: float | None = None) -> None:
        def wait(seconds: float) -> bool:
            original(thread, seconds)
            return not thread.is_alive()

        if is_main():
            _in_slices(wait, math.inf if timeout is None else timeout)
        else:
            original(thread, timeout)


@needs("interrupt_main")
def adapt_stop_button(poller: ModuleType) -> None:
    """Replace ipykernel's interrupt, which ends no sleep and no wait for a pipe or semaphore."""
    assign(poller, "interrupt_main", lambda: _core.signal_main_thread(signal.SIGINT))


@needs("Kernel._process_children psutil")
def adapt_shutdown(kernelbase: ModuleType) -> None:
    """Hide xspawn's processes from ipykernel's shutdown.

    Elsewhere ipykernel kills its process group, but on Windows it kills all its children, again and
    again. Pools would replace their workers, and the guardian must be the last to go.
    """

    def is_ours(process: "SystemProcess") -> bool:
        try:
            return (
                process.name().startswith("xspawn-") or _core.SESSION_VARIABLE in process.environ()
            )
        except kernelbase.psutil.Error:
            return True  # The process has gone.

    @wraps(kernelbase.Kernel, "_process_children")
    def _(original: "Callable[..., list[SystemProcess]]", kernel: object) -> "list[SystemProcess]":
        return [each for each in original(kernel) if not is_ours(each)]
