"""A worker as a child process on Windows. Read against CPython 3.13.

posix_child.py says what each method is for.
"""

import _winapi
import os
import signal
import sys
from multiprocessing import popen_spawn_win32, util

from xspawn import _core

assert sys.platform == "win32"


def _close(process: int, socket: int) -> None:
    _winapi.CloseHandle(process)
    os.close(socket)


class Child(popen_spawn_win32.Popen):
    def __init__(self, process: object) -> None:
        util._flush_std_streams()
        self.returncode = None
        self._launch(process)

    def _watch(self, socket: int) -> None:
        self.sentinel = _winapi.OpenProcess(_winapi.PROCESS_ALL_ACCESS, False, self.pid)
        self._handle = self.sentinel
        self.finalizer = util.Finalize(self, _close, (self.sentinel, socket))

    def _reap(self) -> int | None:
        if (code := _core.peek_at_child(self.pid)) is not None:
            super().wait(0)
            _core.try_reap(self.pid)
        return code

    def wait(self, timeout: float | None = None) -> int | None:
        if timeout is not None and self.returncode is None:
            from multiprocessing import connection

            connection.wait([self.sentinel], timeout)
        return self.poll(timeout is not None)

    def _send_signal(self, sig: int) -> None:
        super().terminate()

    def terminate(self) -> None:
        self._send_signal(signal.SIGTERM)

    kill = terminate
