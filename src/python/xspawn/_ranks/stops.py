"""The stop button for persistent ranks: all of them stop at the same step.

Each rank counts its optimizers' steps and its calls of `xspawn.stopping`, in a file that it shares
with the notebook. The notebook holds the ranks, reads their counts, and names the next one. Steps
are counted for each site in the code, and only the sites that all ranks have passed are compared.
inside/stops.py is the other side.
"""

import contextlib
import ctypes
import mmap
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType

from xspawn._workers import prompts

HOLD = -1  # This limit means that the real one is being decided, and the rank must wait for it.
# After this many seconds, each rank has either seen a HOLD or published its count.
_SETTLING = 0.005
# To reach their limit, ranks get the least patience plus four of their intervals, in seconds.
_LEAST_PATIENCE, _MOST_PATIENCE = 3.0, 60.0
MOST_SITES = 256  # Steps are counted separately for at most this many call sites in one cell.


class Counter(ctypes.Structure):
    """A count of how often a rank has passed one kind of point at which it can stop."""

    site: int
    count: int
    interval: float
    time: float
    limit: int
    _fields_ = (
        # A call site's counter has the site's hash here, which is the same in all ranks.
        ("site", ctypes.c_int64),
        # This counts the passes in this cell. The rank writes `count`, `interval` and `time`.
        ("count", ctypes.c_int64),
        ("interval", ctypes.c_double),  # The seconds between the last two passes, in any cell.
        ("time", ctypes.c_double),  # The time of the last pass in this cell.
        # The rank stops at this count, unless it is 0. The notebook writes it.
        ("limit", ctypes.c_int64),
    )

    def pass_one(self) -> bool:
        """Count a pass, and tell whether the rank is to stop here."""
        now = time.monotonic()
        if self.count:
            self.interval = now - self.time
        self.time = now
        self.count += 1
        while self.limit == HOLD:
            time.sleep(0.002)
        return bool(0 < self.limit <= self.count)


class Page(ctypes.Structure):
    """The shared memory of one rank and the notebook."""

    _fields_ = (
        ("steps", Counter),
        ("questions", Counter),
        # These counters count the steps once more, for each call site separately.
        ("sites", Counter * MOST_SITES),
        ("site_count", ctypes.c_int64),
        # This cell has sent the latest task. The notebook writes the field.
        ("cell", ctypes.c_int64),
        ("may_ask", ctypes.c_bool),  # This is true if the cell's code mentions `xspawn.stopping`.
        ("is_in_collective", ctypes.c_bool),
        ("has_group", ctypes.c_bool),  # This is true if the rank has joined a process group.
        # This is true if the rank's code was told to stop at the agreed count.
        ("has_stopped", ctypes.c_bool),
    )


def open_pages(path: str) -> list[Page]:
    with open(path, "r+b") as file:
        memory = mmap.mmap(file.fileno(), 0)
    return [Page.from_buffer(memory, at) for at in range(0, len(memory), ctypes.sizeof(Page))]


def make_pages(path: str, count: int) -> list[Page]:
    Path(path).write_bytes(bytes(count * ctypes.sizeof(Page)))
    return open_pages(path)


def begin_cell(page: Page) -> None:
    page.has_stopped = page.may_ask = page.is_in_collective = False
    page.site_count = 0
    for counter in (page.steps, page.questions):
        counter.count = counter.limit = 0


def agree(kinds: list[list[Counter]]) -> None:
    """Give the ranks' counters of each kind the same limit, which none of them has passed."""
    limits = [0] * len(kinds)
    try:
        for counters in kinds:
            for counter in counters:
                counter.limit = HOLD
        time.sleep(_SETTLING)
        limits = [max(counter.count for counter in counters) + 1 for counters in kinds]
    finally:
        for counters, limit in zip(kinds, limits, strict=True):
            for counter in counters:
                counter.limit = limit


class Agreement:
    """The ranks' agreement on where to stop, after one press of the stop button."""

    def __init__(self, pages: list[Page]) -> None:
        self._pages = pages
        self._start = time.monotonic()
        self._respects_questions = True
        agree([[page.questions for page in pages]])

    def is_told(self) -> bool:
        """Tell whether any rank's code has been told to stop."""
        return any(page.has_stopped for page in self._pages)

    def awaits_question(self) -> bool:
        """Tell whether the ranks are left to stop at their next call of `xspawn.stopping`.

        Code that makes that call stops by itself, since it may want to save a checkpoint.
        """
        asks = any(page.may_ask or page.questions.count for page in self._pages)
        return self._respects_questions and asks and not self.is_told()

    def give_up_on_questions(self) -> None:
        self._respects_questions = False
        self._start = time.monotonic()

    def _common_sites(self) -> list[list[Counter]]:
        """Return the ranks' counters for each site that all of them have passed."""
        first, *others = (
            {counter.site: counter for counter in page.sites[: page.site_count]}
            for page in self._pages
        )
        common = [site for site in first if all(site in other for other in others)]
        return [[sites[site] for sites in (first, *others)] for site in common]

    def _agree_on_steps(self, sites: list[list[Counter]]) -> None:
        totals = [page.steps for page in self._pages]
        if totals[0].limit:
            return
        if new := [counters for counters in sites if not counters[0].limit]:
            agree(new)
        elif not sites and all(total.count for total in totals):
            agree([totals])  # Each rank has its own code, as the stages of a pipeline may.

    def _is_overdue(self, sites: list[list[Counter]]) -> bool:
        intervals = [page.steps.interval for page in self._pages]
        intervals += [counter.interval for counters in sites for counter in counters]
        patience: float = min(_LEAST_PATIENCE + 4 * max(intervals), _MOST_PATIENCE)
        return time.monotonic() > self._start + patience

    def is_worth_awaiting(self, working: list[Page], is_deadlocked: bool) -> bool:
        """Advance the agreement, and tell whether the ranks may still stop in step.

        Call it until it is false or the ranks have stopped. `working` has the pages of the ranks
        that are still in the cell.
        """
        sites = self._common_sites()
        if is_deadlocked and self._is_overdue(sites):
            return False
        if self.awaits_question() or all(page.has_stopped for page in working):
            return True
        self._agree_on_steps(sites)
        if not any(page.has_group or page.steps.count for page in self._pages):
            return False
        if not self._is_overdue(sites):
            return True
        # An interrupt would put ranks that train together out of step, and would strand a rank
        # that waits in a collective for a peer. So only a second press does that.
        if sites and sum(page.has_group for page in self._pages) > 1:
            return True
        waiting = [page for page in working if page.is_in_collective]
        return 0 < len(waiting) < len(working)


class StopButton:
    """A SIGINT handler that only notes the first press. A second press has its usual effect."""

    def __init__(self, on_press: Callable[[], None] | None = None) -> None:
        self.is_pressed = False
        self._on_press = on_press
        self._usual: Callable[[int, FrameType | None], object] | int | None = None

    def press_through(self) -> None:
        """Give the press its usual effect, which interrupts the cell's workers and then raises."""
        signal.signal(signal.SIGINT, self._usual)
        signal.raise_signal(signal.SIGINT)

    def _note(self, number: int, frame: FrameType | None) -> None:
        assert callable(self._usual)
        if self.is_pressed or prompts.is_asking(frame):
            self._usual(number, frame)
        self.is_pressed = True
        if self._on_press:
            self._on_press()

    @contextlib.contextmanager
    def taken_over(self) -> Iterator[None]:
        """Handle SIGINT within this block, if this is the main thread and Python handles it."""
        self._usual = signal.getsignal(signal.SIGINT)
        if not callable(self._usual) or threading.current_thread() is not threading.main_thread():
            yield
            return
        signal.signal(signal.SIGINT, self._note)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, self._usual)
