"""A pool's frozen fork, which keeps the owner's memory as it was when the pool's workers started.

It runs none of the user's code. It tells what has changed since (_transfer/changes/original.py),
and it forks the pool's replacement workers, so that they see what the first ones saw.
"""

import contextlib
import functools
import gc
import os
import pickle
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from xspawn import _core
from xspawn._base import notices, roles, weak
from xspawn._os.this import system
from xspawn._transfer.changes.original import Original
from xspawn._transfer.definitions import inherited
from xspawn._transfer.model.manifest import Key
from xspawn._transfer.send.baseline import OriginalLost
from xspawn._workers.order import ForkOrder

_START = "start"


def serve(
    socket: int, state: dict[Key, object], start: Callable[[ForkOrder, list[int]], int]
) -> None:
    """Run the frozen fork: answer the owner's requests until the owner closes its socket.

    `state` is the state inside modules at the fork, and `start` forks a replacement worker.
    """
    gc.freeze()
    inherited.note_birth()
    roles.current = roles.Role()
    silence = os.open(os.devnull, os.O_WRONLY)
    for fd in (1, 2):
        os.dup2(silence, fd)
    os.close(silence)
    original = Original(state)
    while packet := _core.receive(socket):
        request, fds = packet
        number, question, arguments = pickle.loads(request)
        if question == _START:
            (order,) = arguments
            answer = start(pickle.loads(order), fds)
        else:
            answer = getattr(original, question)(*arguments)
        for fd in fds:
            os.close(fd)
        _core.send(socket, pickle.dumps((number, answer)), [])


def _end(pid: int, socket: int, owner: int) -> None:
    """Kill a frozen fork and reap it in the background, if this process is its owner."""
    if os.getpid() == owner:
        _core.shut_down(socket)
        with contextlib.suppress(RuntimeError):  # The interpreter is ending.
            reaper = functools.partial(_core.kill_and_reap, pid)
            threading.Thread(target=reaper, name="xspawn-reaper", daemon=True).start()


class FrozenFork:
    """The owner's handle of a frozen fork, which ends at `close` or when the handle is dropped."""

    def __init__(self, pid: int, socket: int) -> None:
        self.pid, self._socket = pid, socket
        self._lock = threading.RLock()
        self._count = 0
        self.close = weakref.finalize(self, _end, pid, socket, os.getpid())
        self.close.atexit = False  # type: ignore[misc]
        _all.add(self)

    def __del__(self) -> None:
        self.close()
        self.drop_socket()

    def drop_socket(self) -> None:
        socket, self._socket = self._socket, -1
        if socket >= 0:
            os.close(socket)

    def _call(self, question: str, arguments: Sequence[object], fds: list[int]) -> Any:
        """Send a request and return its answer. Raise OriginalLost if the frozen fork has ended."""
        with self._lock:
            self._count += 1
            request = pickle.dumps((self._count, question, arguments))
            if self.close.alive and self._socket >= 0 and _core.send(self._socket, request, fds):
                # An interrupt may have left the answer to an earlier question unread.
                while packet := _core.receive(self._socket):
                    reply, _ = packet
                    number, answer = pickle.loads(reply)
                    if number == self._count:
                        return answer
            if self.close.alive:
                self.close()
                notices.warn_once(
                    f"frozen {self.pid}",
                    f"a pool's frozen fork (pid {self.pid}) has ended. Its workers still get names "
                    "that are bound again, but no longer values that are changed in place.",
                )
        raise OriginalLost

    def ask(self, question: str, *arguments: object) -> object:
        """Call the method named `question` on the frozen fork's Original, and return its result."""
        return self._call(question, arguments, [])

    def start(self, order: bytes, fds: list[int]) -> int:
        """Start a worker as this process's child. Return its pid, or 0 without a frozen fork."""
        try:
            with self._lock:
                pid: int = _core.while_adopting(lambda: self._call(_START, [order], fds))
        except OriginalLost:
            return 0
        if pid < 0:
            raise BlockingIOError("the system refuses another process")
        return pid


_all = weakref.WeakSet[FrozenFork]()


def living() -> list[FrozenFork]:
    return [each for each in weak.members(_all) if each.close.alive]


def _forget_all() -> None:
    """Close a new fork's copies of the sockets to frozen forks.

    A frozen fork ends with its owner only if no other process has the owner's socket.
    """
    for each in weak.members(_all):
        each.drop_socket()
    _all.clear()


system.after_fork(_forget_all)
