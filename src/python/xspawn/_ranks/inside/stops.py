"""How a persistent rank stops at the step that the notebook has named. See ../stops.py."""

import contextlib
import sys
import threading
import zlib
from collections.abc import Iterator
from types import FrameType, FunctionType
from typing import TYPE_CHECKING, Any, Protocol

from xspawn._base import roles
from xspawn._ranks import stops
from xspawn._ranks.inside import asking
from xspawn._ranks.inside.rounds import Rounds

if TYPE_CHECKING:
    from _typeshed import TraceFunction

# The loops of these packages, such as the one over an optimizer's hooks, have nothing to do with
# training steps.
_NOT_TRAINING_LOOPS = "torch.", "xspawn.", "asyncio."


class _Optimizer(Protocol):
    """The part of torch's optimizers that is read here."""

    param_groups: list[dict[str, Any]]


class Stopper:
    """The counter of a rank's steps, which interrupts the rank at the agreed one.

    From that step on it traces the calling frames, and raises KeyboardInterrupt at the head of the
    training loop. By then all optimizers, the scheduler and `zero_grad` have had their turns.
    """

    def __init__(self, page: stops.Page) -> None:
        self.page = page
        self._cell_frame: FrameType | None = None
        self._callers: dict[FrameType, Rounds] = {}  # The frames that are being traced.
        self._sites: dict[int, stops.Counter] = {}

    @contextlib.contextmanager
    def running_cell(self, frame: FrameType, parts: list[FunctionType]) -> Iterator[None]:
        """Count steps within this block, in which `frame` calls the cell's functions `parts`."""
        self._sites.clear()
        self.page.may_ask = any(asking.may_ask(part.__code__, part.__globals__) for part in parts)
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

    def _calling_frames(self) -> list[FrameType]:
        frames = []
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self._cell_frame:
            if not str(frame.f_globals.get("__name__")).startswith(_NOT_TRAINING_LOOPS):
                frames.append(frame)
            frame = frame.f_back
        return frames

    def _counter_for(self, optimizer: _Optimizer, frames: list[FrameType]) -> stops.Counter | None:
        """Return the counter of this site, or None if the page has no room for another.

        A site is a stack of calls together with a kind of optimizer.
        """
        stack = [(frame.f_code.co_name, frame.f_lineno) for frame in frames]
        groups = [group["params"] for group in optimizer.param_groups if group["params"]]
        sizes = [(len(group), tuple(group[0].shape)) for group in groups]
        site = zlib.crc32(repr((stack, type(optimizer).__name__, sizes)).encode())
        if site not in self._sites and len(self._sites) < stops.MOST_SITES:
            if any(asking.may_ask(frame.f_code, frame.f_globals) for frame in frames):
                self.page.may_ask = True
            self.page.sites[len(self._sites)] = stops.Counter(site=site)
            self._sites[site] = self.page.sites[len(self._sites)]
            self.page.site_count = len(self._sites)
        return self._sites.get(site)

    def note_step(self, optimizer: _Optimizer) -> None:
        """Count a step of this optimizer, and start tracing if it is the agreed one."""
        if self._cell_frame is None or threading.current_thread() is not threading.main_thread():
            return
        frames = self._calling_frames()
        is_due = self.page.steps.pass_one()
        if counter := self._counter_for(optimizer, frames):
            is_due |= counter.pass_one()
        if not is_due or self.page.has_stopped:
            return
        if sys.gettrace() not in (None, _trace_no_new_frame):  # A debugger is tracing.
            self._interrupt()
        # An optimizer is known by its parameters, since a loop may make a new one in each round.
        parameters = [id(each) for group in optimizer.param_groups for each in group["params"]]
        for frame in frames:
            rounds = self._callers.setdefault(frame, Rounds(frame.f_lasti))
            rounds.note_step((type(optimizer), *parameters), frame.f_lasti)
            frame.f_trace = self._trace
        sys.settrace(_trace_no_new_frame)

    def _trace(self, frame: FrameType, event: str, argument: object) -> "TraceFunction":
        rounds = self._callers.get(frame)
        if event == "line" and rounds and rounds.ends_training_round(frame.f_lasti):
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
            frame, _ = self._callers.popitem()
            frame.f_trace = None


def _trace_no_new_frame(frame: FrameType, event: str, argument: object) -> None:
    """Trace nothing. Python calls frames' own trace functions only while the thread has one."""


_current: Stopper | None = None


def install(page: stops.Page) -> Stopper:
    global _current
    _current = Stopper(page)
    return _current


def current() -> Stopper | None:
    """Return this rank's stopper, or None in any other process, such as a fork of the rank."""
    return _current if isinstance(roles.current, roles.Rank) else None
