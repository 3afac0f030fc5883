"""The choice of when to move memory into huge pages. src/workers/compaction.hpp does the work.

That happens only between cells. The notebook's own memory is moved after a cell that has forked a
worker, and a large stored value after a cell that has handed it over, since such a notebook is
likely to do the same again.
"""

import asyncio
import os
import sys

from xspawn import _core
from xspawn._base import barrier, options
from xspawn._transfer.values import buffers

_IDLE_AFTER = 0.2  # Compaction begins this many seconds after a cell's end.


def count_forked_workers() -> int:
    """Return how many workers this process has forked, without importing the code that forks."""
    fork = sys.modules.get("xspawn._workers.fork")
    return fork.ForkPopen.count if fork else 0


class Compaction:
    def __init__(self) -> None:
        self._timer: asyncio.TimerHandle | None = None
        self._forks_dealt_with = 0
        self._files: set[str] = set()

    def before_cell(self) -> None:
        if self._timer:
            self._timer.cancel()
            _core.stop_compaction()

    def after_cell(self) -> None:
        forks = count_forked_workers()
        self._files.update(buffers.take_large_files())
        loop = asyncio._get_running_loop()
        if loop and (forks > self._forks_dealt_with or self._files) and options.get("warm"):
            self._timer = loop.call_later(_IDLE_AFTER, self._begin, forks)

    @barrier.guarded("")
    def _begin(self, forks: int) -> None:
        _core.start_compaction(list(map(os.fsencode, self._files)), forks > self._forks_dealt_with)
        self._forks_dealt_with, self._files = forks, set()
