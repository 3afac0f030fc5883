"""The choice of when to move memory into huge pages. src/workers/compaction.hpp does the work.

That happens only between cells. The notebook's own memory is moved after a cell that has started a
worker, and a large stored value after a cell that has handed it over, since such a notebook is
likely to do the same again. Huge pages speed up a fork, and also a hand-over's look at all modules.
"""

import asyncio
import os
import sys

from xspawn import _core
from xspawn._base import barrier, options
from xspawn._transfer.values import buffers

_IDLE_AFTER = 0.2  # Compaction begins this many seconds after a cell's end.


def count_workers() -> int:
    """Return how many workers this process has started, without importing the code for that."""
    popen = sys.modules.get("xspawn._workers.popen")
    return popen.Enrolled.count if popen else 0


class Compaction:
    def __init__(self) -> None:
        self._timer: asyncio.TimerHandle | None = None
        self._starts_dealt_with = 0
        self._files: set[str] = set()

    def before_cell(self) -> None:
        if self._timer:
            self._timer.cancel()
            _core.stop_compaction()

    def after_cell(self) -> None:
        starts = count_workers()
        self._files.update(buffers.take_large_files())
        loop = asyncio._get_running_loop()
        if loop and (starts > self._starts_dealt_with or self._files) and options.get("warm"):
            self._timer = loop.call_later(_IDLE_AFTER, self._begin, starts)

    @barrier.guarded("")
    def _begin(self, starts: int) -> None:
        _core.start_compaction(
            list(map(os.fsencode, self._files)), starts > self._starts_dealt_with
        )
        self._starts_dealt_with, self._files = starts, set()
