"""The stop button for persistent ranks: all of them stop at the same step.

Each rank counts its optimizer's steps and its calls of `xspawn.stopping`, in a file that it shares
with the notebook. The notebook holds the ranks, reads their counts, and names the next one as the
last. inside/stops.py is the other side.
"""

import contextlib
import ctypes
import mmap
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from xspawn._workers import prompts

HOLD = -1  # As a limit: it is being decided, and a rank waits for it.
_SETTLING = 0.005  # Seconds, after which each rank either sees a hold or has shown its count.
# Seconds that ranks get for reaching their limit: so many, and three of their intervals.
_LEAST_PATIENCE, _MOST_PATIENCE = 3.0, 60.0


class Counter(ctypes.Structure):
    """Of one kind of place at which a rank can stop."""

    count: int
    interval: float
    time: float
    limit: int
    _fields_ = (
        ("count", ctypes.c_int64),  # In this cell. The rank writes it, and the next two.
        ("interval", ctypes.c_double),  # The seconds between the last two, in whichever cell.
        ("time", ctypes.c_double),  # Of the last one in this cell.
        ("limit", ctypes.c_int64),  # The count at which to stop, or 0. The notebook writes it.
    )

    def pass_one(self) -> bool:
        """Count a place, and tell whether the rank is to stop there."""
        now = time.monotonic()
        self.interval = now - self.time if self.count else self.interval
        self.time = now
        self.count += 1
        while self.limit == HOLD:
            time.sleep(0.002)
        return bool(0 < self.limit <= self.count)


class Page(ctypes.Structure):
    """What one rank shares with the notebook."""

    _fields_ = (
        ("steps", Counter),
        ("questions", Counter),
        ("has_group", ctypes.c_bool),  # Whether it has joined a process group.
        ("has_stopped", ctypes.c_bool),  # Whether its code has been told, at the agreed place.
    )


def open_pages(path: str) -> list[Page]:
    with open(path, "r+b") as file:
        memory = mmap.mmap(file.fileno(), 0)
    return [Page.from_buffer(memory, at) for at in range(0, len(memory), ctypes.sizeof(Page))]


def make_pages(path: str, count: int) -> list[Page]:
    Path(path).write_bytes(bytes(count * ctypes.sizeof(Page)))
    return open_pages(path)


def begin_cell(page: Page) -> None:
    page.has_stopped = False
    for counter in (page.steps, page.questions):
        counter.count = counter.limit = 0


def _agree(counters: list[Counter]) -> float:
    """Give all the same limit, which none has passed. Returns the time by which it is due."""
    limit = 0
    try:
        for counter in counters:
            counter.limit = HOLD
        time.sleep(_SETTLING)
        limit = max(counter.count for counter in counters) + 1
    finally:
        for counter in counters:
            counter.limit = limit
    patience = _LEAST_PATIENCE + 3 * max(counter.interval for counter in counters)
    return time.monotonic() + min(patience, _MOST_PATIENCE)


class Agreement:
    """One press of the stop button, for the ranks that run a cell."""

    def __init__(self, pages: list[Page]) -> None:
        self._pages = pages
        self._due = 0.0
        # Code that asks is left to stop by itself, since it may want to save a checkpoint.
        self._kinds: list[list[Counter]] = []
        if any(page.questions.count for page in pages):
            self._kinds.append([page.questions for page in pages])
        if any(page.has_group or page.steps.count for page in pages):
            self._kinds.append([page.steps for page in pages])

    def is_worth_awaiting(self) -> bool:
        """Call it until it is false, or the ranks have stopped. It tries each kind of place."""
        if all(page.has_stopped for page in self._pages) or time.monotonic() < self._due:
            return True
        if any(0 < page.questions.limit <= page.questions.count for page in self._pages):
            return True
        if self._kinds:
            self._due = _agree(self._kinds.pop(0))
        return time.monotonic() < self._due


class StopButton:
    """While it is taken over, the first press is only noted. A second has its usual effect."""

    def __init__(self) -> None:
        self.is_pressed = False
        self._usual: Any = None

    def press_through(self) -> None:
        """Give the press its usual effect, which interrupts the cell's workers and then raises."""
        signal.signal(signal.SIGINT, self._usual)
        signal.raise_signal(signal.SIGINT)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.is_pressed or prompts.is_asking(frame):
            self._usual(number, frame)
        self.is_pressed = True

    @contextlib.contextmanager
    def taken_over(self) -> Iterator[None]:
        self._usual = signal.getsignal(signal.SIGINT)
        if not callable(self._usual) or threading.current_thread() is not threading.main_thread():
            yield
            return
        signal.signal(signal.SIGINT, self._note)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, self._usual)
