"""Packet sockets as objects."""

import os
from typing import Any

from xspawn import _core
from xspawn._os.this import system


class Socket:
    """One end of a pair, which is closed when it is dropped. multiprocessing can wait for it."""

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def fileno(self) -> int:
        return system.handle_of(self.fd)

    def for_worker(self) -> object:
        """Return a picklable handle, of which `from_owner` makes a descriptor in the worker."""
        return system.share(self.fileno())

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    __del__ = close


def pair() -> tuple[Socket, Socket]:
    near, far = _core.packet_sockets()
    return Socket(near), Socket(far)


def from_owner(end: Any) -> int:
    """Return the descriptor for a handle from `for_worker`. A fork passes the descriptor itself."""
    return end if isinstance(end, int) else system.descriptor_of(end.detach())
