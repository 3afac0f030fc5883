"""The choice of when to move the memory of a notebook that forks workers into huge pages.

That happens only between cells, and only after a cell that has forked a worker, since such a
notebook is likely to fork again. src/workers/compaction.hpp does the work.
"""

import asyncio
import sys

from xspawn import _core
from xspawn._base import barrier, options

_IDLE_AFTER = 0.2  # Compaction begins this many seconds after a cell's end.


def count_forked_workers() -> int:
    """Return how many workers this process has forked, without importing the code that forks."""
    fork = sys.modules.get("xspawn._workers.fork")
    return fork.ForkPopen.count if fork else 0


class Compaction:
    def __init__(self) -> None:
        self._timer: asyncio.TimerHandle | None = None
        self._forks_dealt_with = 0

    def before_cell(self) -> None:
        if self._timer:
            self._timer.cancel()
            _core.stop_compaction()

    def after_cell(self) -> None:
        forks = count_forked_workers()
        loop = asyncio._get_running_loop()
        if loop and forks > self._forks_dealt_with and options.get("warm"):
            self._timer = loop.call_later(_IDLE_AFTER, self._begin, forks)

    @barrier.guarded("")
    def _begin(self, forks: int) -> None:
        self._forks_dealt_with = forks
        _core.start_compaction()
