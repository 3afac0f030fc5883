"""The system's calls on Windows. posix.py says what each name is for.

A handle is not a file descriptor here.
"""

import _winapi
import msvcrt
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from xspawn import _core

assert sys.platform == "win32"

KILLED = (-signal.SIGTERM,)
WARNING_SIGNALS = ()
ATOMIC_WRITE = 0


def after_fork(in_child: Callable[[], object]) -> None:
    pass


before_fork = after_fork


def interpreter(program: str) -> tuple[str, dict[str, str]]:
    """Bypass a virtual environment's python.exe, which starts the real one under another pid."""
    base = sys._base_executable  # type: ignore[attr-defined]
    given, own = os.path.normcase(program), os.path.normcase(sys.executable)
    if given == own != os.path.normcase(base):
        return base, {"__PYVENV_LAUNCHER__": sys.executable}
    return program, {}


handle_of, close_handle = msvcrt.get_osfhandle, _winapi.CloseHandle


def descriptor_of(handle: int) -> int:
    return msvcrt.open_osfhandle(handle, os.O_BINARY | os.O_NOINHERIT)


def identity_of(handle: int) -> int:
    copy = copy_handle(handle)
    try:
        fd = descriptor_of(copy)
    except OSError:
        close_handle(copy)
        return 0  # The handle is a semaphore, which is never closed while its object lives.
    try:
        return _core.identity_of(fd)
    finally:
        os.close(fd)


def copy_handle(handle: int, into: int | None = None) -> int:
    own = _winapi.GetCurrentProcess()
    return _winapi.DuplicateHandle(
        own, handle, into or own, 0, False, _winapi.DUPLICATE_SAME_ACCESS
    )


def share(handle: int) -> object:
    popen = sys.modules["multiprocessing.context"].get_spawning_popen()
    return popen.DupFd(popen.duplicate_for_child(handle))


def send_handles(socket: int, handles: Sequence[int], pid: int) -> None:
    process = _winapi.OpenProcess(_winapi.PROCESS_DUP_HANDLE, False, pid)
    try:
        _core.send(socket, b" ".join(b"%d" % copy_handle(each, process) for each in handles), [])
    finally:
        close_handle(process)


def received_handles(packet: tuple[bytes, list[int]]) -> list[int]:
    data, _ = packet
    return [int(word) for word in data.split()]


def memory_behind(owner: Any) -> object:
    return (owner.name,)


def map_shared(file: Any, size: int, access: int, offset: int) -> memoryview:
    import mmap

    [name] = file
    # Opening the memory first proves that it exists. mmap would make new memory of that name.
    held = _winapi.OpenFileMapping(_winapi.FILE_MAP_READ, False, name)
    try:
        return memoryview(mmap.mmap(-1, offset + size, name, access))[offset:]
    finally:
        close_handle(held)


def tracker() -> int | None:
    return None


def parent_sentinel(socket: int) -> int:
    return _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, os.getppid())


def set_up_worker(probes: int) -> None:
    pass


def read_time_zone() -> None:
    """Do nothing, since Python cannot change its time zone here."""


def room_check(pipe: int) -> Callable[[], bool]:
    return lambda: False


def keep_appending(fd: int) -> None:
    appending = os.open(_core.file_behind(fd), os.O_WRONLY | os.O_APPEND | os.O_BINARY)
    os.dup2(appending, fd, inheritable=False)
    os.close(appending)


def lock(fd: int) -> None:
    while not try_to_lock(fd):
        time.sleep(0.01)


def try_to_lock(fd: int) -> bool:
    try:
        msvcrt.locking(fd, msvcrt.LK_NBLCK, 1)
    except PermissionError:
        return False
    return True


def unlock(fd: int) -> None:
    msvcrt.locking(fd, msvcrt.LK_UNLCK, 1)


def is_shared_memory_full() -> bool:
    return False


def limits() -> dict[str, int | None]:
    return {"processors": os.cpu_count(), "open_files": None, "processes": None}
