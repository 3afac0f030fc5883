"""Read against CPython 3.12."""

import os
from multiprocessing import popen_fork, util

from xspawn import _core


def _close(*fds: int) -> None:
    for fd in fds:
        os.close(fd)


class Child(popen_fork.Popen):
    """A subclass has `_launch` and `poll`, and may stand before `_send_signal`."""

    def _watch(self, socket: int) -> None:
        """Once it has a pid. It takes over the socket on which the worker gets its order."""
        exit_signal = _core.open_exit_signal(self.pid)
        # The worker never writes to its socket, which so serves where there is no better way.
        self.sentinel = exit_signal if exit_signal >= 0 else socket
        self.finalizer = util.Finalize(self, _close, tuple({socket, self.sentinel}))

    def _reap(self) -> int | None:
        """If it has ended, this sets `returncode`, and gives the code as the relay counts them."""
        return popen_fork.Popen.poll(self, os.WNOHANG)
