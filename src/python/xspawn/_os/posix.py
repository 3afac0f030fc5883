"""The system's calls on Linux and macOS.

A handle is what multiprocessing's objects hold. On these systems it is a file descriptor.
"""

import faulthandler
import fcntl
import os
import resource
import select
import signal
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from xspawn import _core

if TYPE_CHECKING:
    import mmap

# A process that somebody has killed has one of these exit codes.
KILLED = -signal.SIGKILL, -signal.SIGTERM
WARNING_SIGNALS = signal.SIGUSR1, signal.SIGUSR2  # Slurm announces a job's end with these.
ATOMIC_WRITE = select.PIPE_BUF  # A pipe with room takes this many bytes without blocking.
_setsid, _poll = os.setsid, select.poll


def after_fork(in_child: Callable[[], object]) -> None:
    os.register_at_fork(after_in_child=in_child)


def before_fork(in_parent: Callable[[], object]) -> None:
    os.register_at_fork(before=in_parent)


def interpreter(program: str) -> tuple[str, dict[str, str]]:
    """Return the executable and further variables that start exactly this Python."""
    return program, {}


def handle_of(fd: int) -> int:
    return fd


def descriptor_of(handle: int) -> int:
    """Return a descriptor that takes over the handle."""
    return handle


def identity_of(handle: int) -> int:
    """Return a number for the open file behind a handle, or raise OSError if it is closed."""
    return os.fstat(handle).st_ino


copy_handle, close_handle = os.dup, os.close


def share(handle: int) -> object:
    """Return an object to pickle for a worker, whose `detach()` gives the worker its own handle."""
    from multiprocessing import reduction

    return reduction.DupFd(handle)


def send_handles(socket: int, handles: Sequence[int], pid: int) -> None:
    """Send at most `_core.MOST_FDS` handles over a socket to the process `pid`."""
    _core.send(socket, b"", list(handles))


def received_handles(packet: tuple[bytes, list[int]]) -> list[int]:
    """Return the handles in a packet that `send_handles` has sent."""
    _, fds = packet
    return fds


def memory_behind(owner: Any) -> object:
    """Return what `map_shared` needs in a worker to map an Arena's or SharedMemory's memory."""
    return share(owner.fd if hasattr(owner, "fd") else owner._fd)


def map_shared(file: Any, size: int, access: int, offset: int) -> "mmap.mmap":
    """Map the memory that `share` or `memory_behind` has described."""
    import mmap

    fd = file.detach()
    try:
        return mmap.mmap(fd, size, access=access, offset=offset)
    finally:
        os.close(fd)


def tracker() -> int | None:
    """Return the descriptor of multiprocessing's resource tracker, on systems that have one."""
    from multiprocessing import resource_tracker

    return resource_tracker.getfd()


def parent_sentinel(socket: int) -> int:
    """Return a handle that becomes ready when the worker's parent has ended.

    `socket` is the one on which the worker got its order.
    """
    return socket


def _start_session() -> None:
    """Stand in for `os.setsid` in a worker.

    The leader of a process group may not start a session, and a worker leads one only because
    xspawn made it so. It therefore leaves its group first.
    """
    pid = os.getpid()
    if os.getpgrp() != pid or os.getsid(0) == pid:
        _setsid()
        return
    os.setpgid(0, os.getpgid(os.getppid()))
    try:
        _setsid()
    except PermissionError:
        # The worker's children keep its group alive, so that group must do for a session.
        os.setpgid(0, 0)


def set_up_worker(probes: int) -> None:
    """Make this worker dump its stack to the socket `probes` on a signal, and allow `setsid`."""
    faulthandler.register(_core.STACK_SIGNAL, probes, all_threads=False)
    os.setsid = _start_session


def read_time_zone() -> None:
    """Make the C library heed the variable TZ as it is now."""
    time.tzset()


def room_check(pipe: int) -> Callable[[], bool]:
    """Return a function that tells whether a pipe has room for `ATOMIC_WRITE` bytes."""
    poller = _poll()
    poller.register(pipe, select.POLLOUT)
    return lambda: bool(poller.poll(0))


def keep_appending(fd: int) -> None:
    """Make each further write go to the end of the file, where others may have written too."""
    fcntl.fcntl(fd, fcntl.F_SETFL, fcntl.fcntl(fd, fcntl.F_GETFL) | os.O_APPEND)


def lock(fd: int) -> None:
    fcntl.flock(fd, fcntl.LOCK_EX)


def try_to_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def unlock(fd: int) -> None:
    fcntl.flock(fd, fcntl.LOCK_UN)


def is_shared_memory_full() -> bool:
    return os.path.isdir("/dev/shm") and os.statvfs("/dev/shm").f_bavail < 16


def limits() -> dict[str, int | None]:
    """Return the limits on this process. One is negative if unlimited, and None if unknown."""
    allowed = getattr(os, "sched_getaffinity", None)
    counts = {
        "open_files": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
        "processes": resource.getrlimit(resource.RLIMIT_NPROC)[0],
    }
    return {
        "processors": len(allowed(0)) if allowed else os.cpu_count(),
        **{name: -1 if n == resource.RLIM_INFINITY else n for name, n in counts.items()},
    }
