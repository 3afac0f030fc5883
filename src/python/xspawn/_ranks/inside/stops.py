"""How a persistent rank stops at the step that the notebook has named. See ../stops.py."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from xspawn._base import roles
from xspawn._ranks import stops

# Their loops, such as the one over an optimizer's hooks, have nothing to do with training steps.
_NOT_TRAINING_LOOPS = "torch.", "xspawn.", "asyncio."


class Stopper:
    """After the last step it lets the loop finish its round, and raises KeyboardInterrupt at the
    loop's head. So the scheduler, the gradient scaler and `zero_grad` have had their turns."""

    def __init__(self, page: stops.Page) -> None:
        self.page = page
        self._cell_frame: FrameType | None = None
        # The frames that have called the last step, each with the instruction that did.
        self._callers: dict[FrameType, int] = {}

    @contextlib.contextmanager
    def running_cell(self, frame: FrameType) -> Iterator[None]:
        """The cell's code is all that `frame` calls."""
        self._cell_frame = frame
        try:
            yield
        finally:
            self._cell_frame = None
            self._stop_tracing()

    def is_stopping(self) -> bool:
        """Answer `xspawn.stopping`."""
        if self.page.questions.pass_one() or self._callers:
            self._stop_tracing()
            self.page.has_stopped = True
        return bool(self.page.has_stopped)

    def note_step(self) -> None:
        """Call it from the optimizer's hook."""
        if self._cell_frame is None or threading.current_thread() is not threading.main_thread():
            return
        if not self.page.steps.pass_one() or self.page.has_stopped:
            return
        if sys.gettrace() not in (None, _trace_no_new_frame):  # A debugger has taken it.
            self._interrupt()
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self._cell_frame:
            if not str(frame.f_globals.get("__name__")).startswith(_NOT_TRAINING_LOOPS):
                self._callers[frame], frame.f_trace = frame.f_lasti, self._trace
            frame = frame.f_back
        sys.settrace(_trace_no_new_frame)

    def _trace(self, frame: FrameType, event: str, argument: object) -> Any:
        if event == "line" and frame.f_lasti <= self._callers.get(frame, -1):
            self._interrupt()
        return self._trace

    def _interrupt(self) -> None:
        self._stop_tracing()
        self.page.has_stopped = True
        raise KeyboardInterrupt

    def _stop_tracing(self) -> None:
        if sys.gettrace() is _trace_no_new_frame:
            sys.settrace(None)
        while self._callers:
            self._callers.popitem()[0].f_trace = None


def _trace_no_new_frame(frame: FrameType, event: str, argument: object) -> None:
    """Python calls the frames' own trace functions only while the thread has one."""


_current: list[Stopper] = []


def install(page: stops.Page) -> Stopper:
    _current.append(Stopper(page))
    return _current[0]


def current() -> Stopper | None:
    """Return this rank's, or None in any other process, also in one that it has forked."""
    return _current[0] if _current and isinstance(roles.current, roles.Rank) else None
