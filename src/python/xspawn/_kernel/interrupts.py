"""The stop button: it raises KeyboardInterrupt in the user's code, and never in the kernel's.

Whose code runs is read off the stack, so there is no flag for an interrupt to leave wrong. A press
that finds the kernel's code waits for the user's. If that takes long, the next press does not wait.
"""

import asyncio
import signal
import sys
import time
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NoReturn, TypeVar

from xspawn._kernel.loop import Loop

_Function = TypeVar("_Function", bound=Callable[..., Any])
_PATIENCE = 1.0  # Seconds.
_marks: dict[CodeType, bool] = {}


def interruptible(function: _Function) -> _Function:
    _marks[function.__code__] = True
    return function


def shielded(function: _Function) -> _Function:
    _marks[function.__code__] = False
    return function


def _innermost_mark(frame: FrameType | None) -> bool | None:
    while frame is not None and frame.f_code not in _marks:
        frame = frame.f_back
    return _marks[frame.f_code] if frame else None


class Interrupts:
    def __init__(self, loop: Loop, is_requests_own: Callable[[], bool]) -> None:
        self._loop = loop
        self._is_requests_own = is_requests_own
        self._in_request = False
        self._waits_since: float | None = None
        self.stop_workers: Callable[[], None] = lambda: None
        self.pressed = False  # In this request.

    def reset(self, in_request: bool) -> None:
        self._in_request, self._waits_since, self.pressed = in_request, None, False
        self.take_signal_back()

    def take_signal_back(self) -> None:
        """What a cell or pdb leaves in its place could end an idle kernel."""
        signal.signal(signal.SIGINT, self._on_signal)

    def raise_waiting(self) -> None:
        if self._in_request and self._waits_since is not None and _innermost_mark(sys._getframe()):
            self._raise()

    def postponed_in(self, function: Callable[..., None]) -> Callable[..., None]:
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
        self._waits_since = None  # Presses meanwhile have been answered too.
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

    def _on_loops_turn(self, cell: asyncio.Task[Any] | None) -> None:
        """No task is stuck, then. A cell that awaits is cancelled; other tasks carry on."""
        if not self._in_request:
            self._waits_since = None
        elif cell and cell is self._loop.cell and self._waits_since is not None:
            self.stop_workers()
            self._waits_since = None
            cell.cancel()
