"""The stop button, which raises KeyboardInterrupt in the user's code and never in the kernel's.

Whose code is running is read off the stack, so there is no flag that an interrupt could leave
wrong. A press that finds the kernel's code running waits for the user's. If that takes long, the
next press does not wait.
"""

import asyncio
import signal
import sys
import time
from collections.abc import Callable
from types import CodeType, FrameType
from typing import NoReturn, TypeVar

from xspawn._kernel.loop import Loop

_Function = TypeVar("_Function", bound=Callable[..., object])
# Once a press has waited for this many seconds, the next press raises KeyboardInterrupt anywhere.
_PATIENCE = 1.0
_marks: dict[CodeType, bool] = {}  # Whether each marked function's code is interruptible.


def interruptible(function: _Function) -> _Function:
    """Mark a function as running the user's code, so that a press raises inside it."""
    _marks[function.__code__] = True
    return function


def shielded(function: _Function) -> _Function:
    """Mark a function as the kernel's own, so that a press inside it is postponed."""
    _marks[function.__code__] = False
    return function


def _innermost_mark(frame: FrameType | None) -> bool | None:
    """Tell whether the innermost marked frame is interruptible. Return None if none is marked."""
    while frame is not None and frame.f_code not in _marks:
        frame = frame.f_back
    return _marks[frame.f_code] if frame else None


class Interrupts:
    """The kernel's SIGINT handler.

    `is_requests_own` tells whether the calling task was made by the running request.
    """

    def __init__(self, loop: Loop, is_requests_own: Callable[[], bool]) -> None:
        self._loop = loop
        self._is_requests_own = is_requests_own
        self._in_request = False
        self._waits_since: float | None = None
        self.stop_workers: Callable[[], None] = lambda: None
        self.pressed = False  # Whether the button has been pressed during this request.

    def reset(self, in_request: bool) -> None:
        self._in_request, self._waits_since, self.pressed = in_request, None, False
        self.take_signal_back()

    def take_signal_back(self) -> None:
        """Install the handler again. One that a cell or pdb has left could end an idle kernel."""
        signal.signal(signal.SIGINT, self._on_signal)

    def raise_waiting(self) -> None:
        """Raise KeyboardInterrupt if a press is waiting, and the caller is interruptible."""
        if self._in_request and self._waits_since is not None and _innermost_mark(sys._getframe()):
            self._raise()

    def postponed_in(self, function: Callable[..., None]) -> Callable[..., None]:
        """Wrap a function so that a press during it takes effect only when it has returned."""

        @shielded
        def whole(*args: object) -> None:
            function(*args)

        def call(*args: object) -> None:
            whole(*args)
            self.raise_waiting()

        return call

    @shielded
    def _raise(self) -> NoReturn:
        self._waits_since = None
        if self._in_request:
            self.stop_workers()
        self._waits_since = None  # Any presses that came meanwhile are answered too.
        raise KeyboardInterrupt

    @shielded
    def _on_signal(self, signum: int, frame: FrameType | None) -> None:
        self.pressed = True
        mark, cell = _innermost_mark(frame), self._loop.cell
        task = asyncio.current_task(cell.get_loop()) if cell else None
        in_cells_child = task not in (None, cell) and self._is_requests_own()
        if self._in_request and (mark or (mark is None and in_cells_child)):
            self._raise()
        elif self._waits_since is None:
            self._waits_since = time.monotonic()
            if not self._in_request or cell:
                self._loop.soon(lambda: self._on_loops_turn(cell))
        elif time.monotonic() - self._waits_since > _PATIENCE:
            self._raise()

    def _on_loops_turn(self, cell: asyncio.Task[object] | None) -> None:
        """Handle a waiting press on the event loop, whose turn shows that no task is stuck.

        A cell that awaits is cancelled, and other tasks carry on.
        """
        if not self._in_request:
            self._waits_since = None
        elif cell and cell is self._loop.cell and self._waits_since is not None:
            self.stop_workers()
            self._waits_since = None
            cell.cancel()
