"""Watching a map of a pool, an executor or joblib: its line of progress, and its finished items.

A watch lives for as long as its map has tasks. One thread looks at all watches twice a second, so
a task costs no more than the noting of its result.
"""

import _thread
import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence

# These names are bound now, since a test in a cell may patch the module.
from time import sleep, time
from typing import Any, NamedTuple

from xspawn import _core
from xspawn._adapters import own_bars
from xspawn._base import imports, notices, options, roles
from xspawn._os.this import system
from xspawn._ranks import held
from xspawn._ranks.map_results import MapResults
from xspawn._workers import chunks, local_variables, outcomes, popen
from xspawn._workers.pool_state import PoolState

# A map's line appears after the first of these times, and is redrawn at the second, in seconds.
_SHOW_AFTER, _TICK = 3.0, 0.5
# After the stop button, the finished items of running chunks get so many seconds to arrive.
_WAIT_FOR_CHUNKS = 1.0


# A part is the share of a map that one task has: the watch, the index of its first item, and its
# items. It is a plain tuple, since a named one would cost time per task.
Part = tuple["MapWatch", int, Sequence[object]]
# Such a function finds a task's part from the call and the index on a worker's status page.
Locate = Callable[[int, int], tuple[object, int, Sequence[object]] | None]


class _RunningItem(NamedTuple):
    item: object
    index_in_map: int
    position: int  # This is the item's position in its task.


class MapWatch:
    """The observer of one map, which keeps its finished items and draws its progress line."""

    def __init__(
        self, results: MapResults, pool_state: PoolState, locate: weakref.WeakMethod[Locate]
    ) -> None:
        self.results, self.cell = results, roles.current.cell
        self.is_shown = bool(options.get("progress"))
        self.estimate_total: Callable[[], int | None] = lambda: None
        # This picks from an item the part that the user gave.
        self.pick_shown: Callable[[Any], object] | None = None
        self._pool_id, self._locate = pool_state.id, locate
        self._began, self._cell_began = _core.steady_time(), _state.cell_began
        self._key, self._has_line = f"map {next(_state.numbers)}", False
        self._progress = _core.MapProgress(0, self._began)
        self._done = 0
        # This says when each running item was first seen, by its index.
        self._first_seen: dict[int, float] = {}
        self._widgets: dict[str, object] | None = None
        self._displaced: held.HeldRun | MapResults | None = None  # See `note_timeout`.
        _state.add(self)

    def note(self, first: int, values: list[object], data: bytes) -> None:
        """Record the results of a task, and the pickle that they came in."""
        results = self.results
        results.add(first, values, data)
        if results.finished == results.total:
            self.note_total(results.finished)

    def note_borrowed(self, first: int, values: list[object], data: bytes) -> None:
        """Record the results of a task, in a list that its library is going to empty."""
        results = self.results
        is_single = len(values) == 1 and len(data) <= results.longest_single
        if is_single and len(results.singles) < results.most_singles:
            results.singles[first] = values[0]
        else:
            self.note(first, values[:], data)

    def note_total(self, total: int) -> None:
        """Record the number of items. If all have succeeded, drop their results and the line."""
        self.results.total = total
        if self.results.finished == total and self.results.state == "running":
            self.results.clear()
            self.hide()
            if held.latest is self.results:
                held.latest = self._displaced

    def note_timeout(self) -> None:
        """Make the map `xspawn.last()` after a wait has timed out, unless it later succeeds."""
        if _is_unfinished(self) and held.latest is not self.results:
            self._displaced = held.latest
            held.latest = self.results

    def note_error(self, error: BaseException) -> None:
        """Record that the call has raised for a reason of its own, and not for an item's."""
        self.results.error_types.add(type(error))
        self.end_as("failed")

    def noting_errors(self, values: Iterable[object]) -> Iterator[object]:
        """Yield the map's items or its results, and record the error if that raises."""
        try:
            yield from values
        except Exception as error:
            self.note_error(error)
            raise

    def note_failure(
        self, first: int, count: int, error: BaseException, data: bytes, partial: bytes
    ) -> None:
        """Record that a task of `count` items has failed.

        `partial` is the pickle of the results that the task had before, or is empty.
        """
        index = first if count == 1 else None
        if partial:
            with contextlib.suppress(Exception):  # Unpickling may raise anything.
                self.results.add(first, values := chunks.load_finished(partial), partial)
                index = first + len(values)
        if not roles.current.is_cancelled(self.cell):
            self.results.add_failure(index, type(error), outcomes.loader_of_failure(data))
            self.end_as("failed")

    def end_as(self, state: str) -> None:
        """Record that the map has failed or was stopped, and make it `xspawn.last()`."""
        if self.results.state == "running" or state == "stopped":
            self.results.end_as(state)
            held.latest = self.results
            _state.to_announce = self.cell, weakref.ref(self.results)

    def running_items(self) -> list[_RunningItem]:
        if (locate := self._locate()) is None:
            return []
        found = []
        for worker in popen.workers_of(self._pool_id):
            position = worker.status.position
            call, index = worker.status.held
            if call >= 0 and (part := locate(call, index)):
                watch, first, items = part
                if watch is self and position < len(items):
                    found.append(_RunningItem(items[position], first + position, position))
        return found

    def _oldest(self, running: list[_RunningItem], now: float) -> tuple[int, str, float] | None:
        """Return the index, description and seconds of the item that has run the longest."""
        indexes = [each.index_in_map for each in running]
        seen = {index: self._first_seen.get(index, now) for index in indexes}
        self._first_seen = seen
        if not running:
            return None
        oldest = min(running, key=lambda each: (seen[each.index_in_map], each.index_in_map))
        seconds = now - seen[oldest.index_in_map]
        shown = self.pick_shown(oldest.item) if self.pick_shown else oldest.item
        return oldest.index_in_map, local_variables.describe(shown) if seconds else "", seconds

    def look(self) -> None:
        """Draw the progress line, if the map has run long enough and the cell has no bar."""
        if not self.is_shown:
            return
        now, results = _core.steady_time(), self.results
        ended, running = results.finished + results.failed, self.running_items()
        # A chunk's results are in neither count while they are on their way.
        self._done = max(self._done, ended + sum(each.position for each in running))
        oldest = self._oldest(running, now)
        if self._widgets is None:
            self._widgets = own_bars.progress_widgets()
        if now - self._began < _SHOW_AFTER:
            return
        if own_bars.has_one(self._cell_began, self._widgets):
            self.hide()
            return
        total = self.estimate_total() if results.total is None else results.total
        line = self._progress.line(self._done, results.failed, total, oldest)
        with _state.drawing:
            if self.is_shown:
                self._has_line = True
                self._post(line)

    def _post(self, line: str) -> None:
        with contextlib.suppress(OSError, RuntimeError):  # The relay may have gone.
            roles.current.relay.post(self.cell, _core.Event.progress(self._key, line, True))

    def hide(self) -> None:
        with _state.drawing:
            self.is_shown = False
            if self._has_line and roles.is_host():
                self._has_line = False
                self._post("")

    __del__ = hide


class _State:
    """This process's watches, and the thread that looks at them."""

    def __init__(self) -> None:
        self.numbers = itertools.count()
        self.cell_began = 0.0
        # This is the latest map that has ended early, with its cell.
        self.to_announce: tuple[int, weakref.ref[MapResults]] | None = None
        self.drawing = _thread.RLock()
        self._watches: list[weakref.ref[MapWatch]] = []
        self._is_ticking = False

    def add(self, watch: MapWatch) -> None:
        with self.drawing:
            self._watches.append(weakref.ref(watch))
            if not self._is_ticking:
                # `threading` does not know this thread, so the user's code does not meet it.
                with contextlib.suppress(RuntimeError):
                    _thread.start_new_thread(self._tick, ())
                    self._is_ticking = True

    def watches(self) -> list[MapWatch]:
        return [watch for each in list(self._watches) if (watch := each())]

    def _look(self) -> bool:
        """Look at each watch, and tell whether there is anything left to watch."""
        for watch in self.watches():
            with contextlib.suppress(Exception):  # Other threads change what a watch looks at.
                watch.look()
        with self.drawing:
            self._watches = [each for each in self._watches if each()]
            self._is_ticking = bool(self._watches)
            return self._is_ticking

    def _tick(self) -> None:
        sleep(_TICK)
        while self._look():
            sleep(_TICK)


_state = _State()
system.after_fork(_state.__init__)  # type: ignore[misc]


def begin(
    title: str, total: int | None, is_lazy: bool, pool_state: PoolState, locate: Locate
) -> MapWatch | None:
    """Return a watch for a new map, unless this process is a worker. `locate` is a bound method."""
    if not roles.is_host():
        return None
    return MapWatch(MapResults(title, total, is_lazy), pool_state, weakref.WeakMethod(locate))


def note_unwatched_failure(title: str) -> None:
    """Keep xspawn.last() from passing an earlier map off as one that has failed without a watch."""
    if roles.is_host():
        results = MapResults(title, None, is_lazy=False)
        results.is_watched = False
        results.end_as("failed")
        held.latest = results


def length_of(items: object) -> int | None:
    """Return the number of items, if it can be had without running the user's code."""
    cls: Any = type(items)
    is_librarys = not imports.is_users_module(str(cls.__module__)) and hasattr(cls, "shape")
    if cls.__module__ in ("builtins", "collections") or is_librarys:
        with contextlib.suppress(TypeError, OverflowError):
            return len(items)  # type: ignore[arg-type]
    return None


def begin_cell() -> None:
    _state.cell_began, _state.to_announce = time(), None


def _is_unfinished(watch: MapWatch) -> bool:
    return watch.results.finished != watch.results.total


def before_interrupt(cell: int) -> Callable[[], None]:
    """Keep the results of the cell's unfinished maps, which are about to be stopped.

    Return a function that waits for the results that are on their way. Call it once the workers
    have been interrupted.
    """
    watches = [each for each in _state.watches() if each.cell == cell and _is_unfinished(each)]
    for watch in watches:
        watch.end_as("stopped")
        watch.hide()
    due = {
        watch.results: watch.results.finished + sum(each.position for each in watch.running_items())
        for watch in watches
    }

    def wait() -> None:
        deadline = _core.steady_time() + _WAIT_FOR_CHUNKS
        while any(results.finished < count for results, count in due.items()):
            if _core.steady_time() > deadline:
                return
            sleep(0.005)

    return wait


def end_cell(error: BaseException | None) -> None:
    """Say how far a map had got, if its failure or its stop has ended the cell."""
    for watch in _state.watches():
        if watch.results.state != "running":
            watch.hide()
    if error is None or _state.to_announce is None:
        return
    cell, reference = _state.to_announce
    if not (results := reference()):
        return
    is_its_cause = roles.current.is_cancelled(cell) or type(error) in results.error_types
    if is_its_cause and results.finished:
        count = results.count_kept()
        which = "them" if count >= results.finished else f"the {count} that were still in memory"
        notices.say(f"xspawn: {results.summary()}. xspawn.last().results has {which}, by index.\n")
