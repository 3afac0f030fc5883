"""Linux and macOS.

A handle is what multiprocessing's objects hold. Here it is a descriptor.
"""

import faulthandler
import fcntl
import os
import resource
import signal
from collections.abc import Callable, Sequence
from typing import Any

from xspawn import _core

KILLED = -signal.SIGKILL, -signal.SIGTERM  # The exit codes of a process that somebody has ended.
WARNING_SIGNALS = signal.SIGUSR1, signal.SIGUSR2  # With which Slurm announces a job's end.
_setsid = os.setsid


def after_fork(in_child: Callable[[], object]) -> None:
    os.register_at_fork(after_in_child=in_child)


def before_fork(in_parent: Callable[[], object]) -> None:
    os.register_at_fork(before=in_parent)


def interpreter(program: str) -> tuple[str, dict[str, str]]:
    """What to start, and with which further variables, so that the new process is that Python."""
    return program, {}


def handle_of(fd: int) -> int:
    return fd


def descriptor_of(handle: int) -> int:
    """It takes the handle over."""
    return handle


def identity_of(handle: int) -> int:
    """Raises OSError if it is closed."""
    return os.fstat(handle).st_ino


copy_handle, close_handle = os.dup, os.close


def share(handle: int) -> Any:
    """For a pickle that a worker loads. `detach()` there gives its own."""
    from multiprocessing import reduction

    return reduction.DupFd(handle)


def send_handles(socket: int, handles: Sequence[int], pid: int) -> None:
    """At most _core.MOST_FDS, to that process."""
    _core.send(socket, b"", list(handles))


def received_handles(packet: tuple[bytes, list[int]]) -> list[int]:
    return packet[1]


def memory_behind(owner: Any) -> object:
    """Of an Arena or a SharedMemory: what `map_shared` takes in a worker."""
    return share(owner.fd if hasattr(owner, "fd") else owner._fd)


def map_shared(file: Any, size: int, access: int, offset: int) -> Any:
    import mmap

    fd = file.detach()
    try:
        return mmap.mmap(fd, size, access=access, offset=offset)
    finally:
        os.close(fd)


def tracker() -> int | None:
    """The descriptor of multiprocessing's resource tracker, where there is one."""
    from multiprocessing import resource_tracker

    return resource_tracker.getfd()


def parent_sentinel(socket: int) -> int:
    """`socket` is the one on which a worker got its order."""
    return socket


def _start_session() -> None:
    """A group's leader may not, and a worker is one only because xspawn made it so."""
    pid = os.getpid()
    if os.getpgrp() != pid or os.getsid(0) == pid:
        _setsid()
        return
    os.setpgid(0, os.getpgid(os.getppid()))
    try:
        _setsid()
    except PermissionError:
        os.setpgid(0, 0)  # Its children keep the group alive. That must do for a session.


def set_up_worker(probes: int) -> None:
    faulthandler.register(_core.STACK_SIGNAL, probes, all_threads=False)
    os.setsid = _start_session


def lock(fd: int) -> None:
    fcntl.flock(fd, fcntl.LOCK_EX)


def unlock(fd: int) -> None:
    fcntl.flock(fd, fcntl.LOCK_UN)


def is_shared_memory_full() -> bool:
    return os.path.isdir("/dev/shm") and os.statvfs("/dev/shm").f_bavail < 16


def limits() -> dict[str, int | None]:
    """Negative for no limit, and None where there is no such thing."""
    allowed = getattr(os, "sched_getaffinity", None)
    counts = {
        "open_files": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
        "processes": resource.getrlimit(resource.RLIMIT_NPROC)[0],
    }
    return {
        "processors": len(allowed(0)) if allowed else os.cpu_count(),
        **{name: -1 if n == resource.RLIM_INFINITY else n for name, n in counts.items()},
    }
