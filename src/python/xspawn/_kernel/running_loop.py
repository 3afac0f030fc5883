"""Making the kernel's event loop count as running under an ordinary cell.

ipykernel runs each cell inside its loop, so notebooks and libraries that are written for it ask for
the running loop, and make tasks and futures on it, from code that does not await. Here the loop
only *poses* as running. Unlike a real run, a pose can be put aside, so `asyncio.run` and
`run_until_complete` work as in a script too. Read against Python 3.11 to 3.14.
"""

import asyncio
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from xspawn._base import roles


class Pose:
    """The state of the event loop that poses as running."""

    def __init__(self) -> None:
        self._loop: Any = None  # This loop poses as running now. It is None if no loop does.
        # The pose stops holding the loop once a thread has taken that over to really run it.
        self._holds_loop = False
        self._main_thread = threading.get_ident()

    def begin(self, loop: asyncio.AbstractEventLoop) -> None:
        """Make a loop pose. Only the main thread may call this, and only while it runs no loop."""
        if not loop.is_running() and not loop.is_closed():
            self._loop, self._holds_loop = loop, True
            self._loop._thread_id = self._main_thread  # `is_running` reads this.
            asyncio._set_running_loop(loop)

    def end(self) -> None:
        self._release_loop()
        self._loop = None
        asyncio._set_running_loop(None)

    def _release_loop(self) -> None:
        if self._holds_loop:
            self._holds_loop = False
            self._loop._thread_id = None

    @contextlib.contextmanager
    def put_aside(self) -> Iterator[None]:
        """Let the main thread really run a loop, which may be the posing one."""
        loop = self._loop
        if loop is None or asyncio._get_running_loop() not in (loop, None):
            yield
            return
        self.end()
        try:
            yield
        finally:
            if roles.is_host():
                self.begin(loop)

    def _yielding(self, function: Callable[..., object]) -> Callable[..., object]:
        """Wrap one of asyncio's functions so that the pose gives way to it."""

        @functools.wraps(function)
        def call(*args: object, **kwargs: object) -> object:
            if threading.get_ident() == self._main_thread:
                with self.put_aside():
                    return function(*args, **kwargs)
            if args and args[0] is self._loop:  # The cell has given the loop to this thread.
                self._release_loop()
            return function(*args, **kwargs)

        return call

    def install(self) -> None:
        """Put the pose aside in each of asyncio's functions that refuses a running loop."""
        refusing = {
            asyncio.runners: ("run",),
            asyncio.Runner: ("run", "close"),
            asyncio.BaseEventLoop: ("run_forever", "run_until_complete"),
            asyncio.SelectorEventLoop: ("close",),
        }
        for owner, names in refusing.items():
            for name in names:
                setattr(owner, name, self._yielding(getattr(owner, name)))
        vars(asyncio)["run"] = asyncio.runners.run
