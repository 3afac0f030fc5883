"""A worker as a child process on Linux and macOS. Read against CPython 3.12."""

import os
from multiprocessing import popen_fork, util

from xspawn import _core


def _close(*fds: int) -> None:
    for fd in fds:
        os.close(fd)


class Child(popen_fork.Popen):
    """The base of xspawn's Popen classes.

    A subclass must define `_launch` and `poll`, and may override `_send_signal`.
    """

    def _watch(self, socket: int) -> None:
        """Set up the sentinel once there is a pid, and take over the socket of the order."""
        exit_signal = _core.open_exit_signal(self.pid)
        # The worker never writes to its socket, so that can be the sentinel where the system has no
        # better one.
        self.sentinel = exit_signal if exit_signal >= 0 else socket
        self.finalizer = util.Finalize(self, _close, tuple({socket, self.sentinel}))

    def _reap(self) -> int | None:
        """Reap the child if it has ended, and return its exit code as the relay counts it.

        This sets `returncode` too.
        """
        return popen_fork.Popen.poll(self, os.WNOHANG)
