"""Packet sockets between a Pool and its workers, in place of the pool's two queues.

A queue's lock would stay locked if the worker that held it were killed.
"""

import functools
import os
import sys
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from xspawn import _core
from xspawn._base import notices, roles
from xspawn._os.this import system
from xspawn._workers import choice, chunks, local_variables, outcomes, popen, sockets, tasks
from xspawn._workers.inside.task_loop import Task, TaskLoop
from xspawn._workers.pool_state import PoolState

_STOP = -2  # In place of a call's number, this tells the receiver to stop.
# In place of a result's cell, this fails the whole call now, without waiting for its other tasks.
_FATAL = -1
_MOST_KILLED_STARTS = 5
_TERMINATED = outcomes.Loss("the pool was terminated", "")


class MapWatch(Protocol):
    """The observer that is told each outcome of a map. _adapters/map_watch.py implements it."""

    @property
    def results(self) -> "_MapResults": ...

    def note(self, first: int, values: list[object], data: bytes) -> None: ...

    def note_failure(
        self, first: int, count: int, error: BaseException, data: bytes, partial: bytes
    ) -> None: ...


class _MapResults(Protocol):
    singles: dict[int, object]
    most_singles: int
    longest_single: int


class Bound:
    """A call's function, which carries the hand-over through the pool's own code."""

    def __init__(self, function: Callable[..., object], handover: tasks.Handover) -> None:
        self.function, self.handover = function, handover
        self.chunk_size = 1
        self.watch: MapWatch | None = None
        self.has_chunks = True  # If this is false, each task is the call for one item.
        self._repeat: Callable[[object], bytes] | None = None

    def payload(
        self, mapper: Callable[..., object] | None, items: object, kwargs: dict[str, object]
    ) -> bytes:
        """Make a task's payload.

        `mapper` is the library's function for a chunk of items, or None for one call.
        """
        if self.handover.is_one_call:
            return self.handover.payload((self.function, items, kwargs))
        if type(self.function) is not types.FunctionType:
            return self.handover.payload(
                (_call, (mapper, self.function, self.chunk_size, items), {})
            )
        if self._repeat is None:
            self._repeat = self.handover.repeat(
                functools.partial(_call, mapper, self.function, self.chunk_size)
            )
        return self._repeat(items)


def _call(
    mapper: Callable[..., object] | None,
    function: Callable[..., object],
    size: int,
    items: Sequence[object],
) -> object:
    """Run one task of a map in the worker, so that a failure can name its item."""
    if mapper and mapper.__module__ == "multiprocessing.pool":
        spreads = mapper.__name__ == "starmapstar"
        return chunks.run(lambda rest: chunks.map_over(function, rest, spreads, True), items, size)
    if mapper:
        return chunks.run(lambda rest: mapper((function, rest)), items, size)
    return chunks.run(lambda rest: function(*rest), items, size)


def _is_bound_chunk(args: Sequence[Any]) -> bool:
    """Tell whether these are the arguments of the library's function for a chunk: one pair."""
    if len(args) != 1 or type(pair := args[0]) is not tuple:
        return False
    return len(pair) > 0 and type(pair[0]) is Bound


class Channel:
    """The owner's replacement for both of a pool's queues. It is unpickled as a WorkerEnd."""

    def __init__(
        self, library: types.ModuleType, replace_by_forks: Callable[[choice.LastResort], None]
    ) -> None:
        self._library, self._replace_by_forks = library, replace_by_forks
        self._tasks, self._workers_tasks = sockets.pair()
        self._results, self._workers_results = sockets.pair()
        self._name = os.urandom(8).hex()
        # This has the function and the items of each unfinished task, by its call and index. These
        # are plain tuples, since named ones would cost time per task.
        self._outstanding: dict[tuple[int, int], tuple[Bound, Sequence[object]]] = {}
        self._killed_starts = 0
        self.pool_state = PoolState("pool")
        self.upkeep = threading.Lock()  # This lock is held while workers are being replaced.
        self.replaces_workers = True
        # This is the pool's own dict of the result objects of its unfinished calls.
        self.calls: dict[int, object] = {}
        # Once the pool can run no more tasks, this says why.
        self.broken: outcomes.Loss | None = None
        # This is the ident of the thread that is terminating the pool.
        self.terminator: int | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return WorkerEnd, (
            self._workers_tasks.for_worker(),
            self._workers_results.for_worker(),
            self._name,
        )

    def end_in_fork(self) -> "WorkerEnd":
        """Return the worker's end in a fork, which inherits this object instead of a pickle."""
        return WorkerEnd(self._workers_tasks.fd, self._workers_results.fd, self._name)

    def check(self) -> None:
        """Raise WorkerLost if the pool is broken."""
        if self.broken:
            raise outcomes.lost(*self.broken)

    def hand_over(self, call: object, exact: bool, is_one_call: bool) -> tasks.Handover:
        """Make a call's hand-over, after replacing unused workers by forks if it needs that."""
        try:
            return tasks.Handover(self.pool_state, call, exact, is_one_call)
        except choice.LastResort as needed:
            self._replace_by_forks(needed)
            return tasks.Handover(self.pool_state, call, exact, is_one_call)

    def send_task(self, task: tuple[Any, ...] | None) -> None:
        """Send a task, or tell a worker to stop. The pool calls this as its `_quick_put`."""
        if task is None:
            self._stop_replacing()
            _core.send_task(self._tasks.fd, _STOP, 0, 0, b"")
            return
        call, index, function, args, kwargs = task
        if function is self._library._helper_reraises_exception:
            raise args[0]  # The iterable failed.
        if type(function) is Bound:
            mapper, bound, items = None, function, args
        elif _is_bound_chunk(args):
            mapper = function
            bound, items = args[0]
        else:  # Other code has put this task in the pool's queue, as a recipe for `istarmap` does.
            whole = function, args, kwargs
            mapper, items = None, args
            bound = Bound(function, self.hand_over(whole, exact=False, is_one_call=True))
        handover, payload = bound.handover, bound.payload(mapper, items, kwargs)
        self._outstanding[call, index] = bound, () if handover.is_one_call else items
        if not _core.send_task(self._tasks.fd, call, index, handover.cell, payload):
            self._fail(call, index, *(self.broken or _TERMINATED))

    def _fail(self, call: int, index: int, headline: str, report: str) -> None:
        """Fail a task with WorkerLost.

        The failure goes through the socket for results, so that a result which the worker did send
        comes first and wins.
        """
        data = outcomes.dump_failure(outcomes.lost(headline, report), "")
        _core.send_task(self._workers_results.fd, call, index, _FATAL, data)

    def receive_result(self) -> tuple[int, int, tuple[bool, object]] | None:
        """Wait for a task's outcome, or return None at the end. This is the pool's `_quick_get`."""
        while packet := _core.receive_task(self._results.fd, None):
            call, index, cell, data = packet
            if call == _STOP:
                return None
            # The hand-over is held until the result is loaded, since the result may refer to
            # definitions that only the hand-over keeps alive.
            if (task := self._outstanding.pop((call, index), None)) is None:
                continue
            finished, data = chunks.split_finished(data)
            succeeded, value = outcomes.load_outcome(data, self._library.RemoteTraceback)
            bound, items = task
            if watch := bound.watch:
                kept = watch.results
                if not succeeded:
                    watch.note_failure(index * bound.chunk_size, len(items), value, data, finished)
                elif bound.has_chunks:
                    watch.note(index * bound.chunk_size, value, data)
                elif len(data) <= kept.longest_single and len(kept.singles) < kept.most_singles:
                    kept.singles[index] = value
                else:
                    watch.note(index, [value], data)
            if cell == _FATAL and isinstance(
                result := self.calls.get(call), self._library.MapResult
            ):
                result._number_left = 1
            return call, index, (succeeded, value)
        raise EOFError

    def locate(self, call: int, index: int) -> tuple[MapWatch | None, int, Sequence[object]] | None:
        """Return the watch of a running task, the index of its first item, and its items."""
        bound, items = self._outstanding.get((call, index), (None, ()))
        return (bound.watch, index * bound.chunk_size, items) if bound else None

    def put(self, stop: None) -> None:
        """Take the None that the pool puts in its result queue to stop a handler thread."""
        if self.terminator == threading.get_ident():
            self._stop_replacing()
            self._shut_down()
            self._outstanding.clear()
        elif self.terminator is None:
            _core.send_task(self._workers_results.fd, _STOP, 0, 0, b"")

    def _stop_replacing(self) -> None:
        """Release what replacement workers start from, once no replacement is under way."""
        with self.upkeep:
            self.replaces_workers = False
            self.pool_state.release()
            self.pool_state.first_load = None

    def abandon(self) -> None:
        """End the pool's workers, and keep them from being replaced."""
        self.broken = self.broken or _TERMINATED
        self._shut_down()
        popen.end_workers_of(self.pool_state.id)

    def _shut_down(self) -> None:
        self.pool_state.release()
        for near, receiver in (self._tasks, self._workers_tasks), (self._results, self._results):
            _core.drop_tasks(receiver.fd)
            _core.shut_down(near.fd)

    def _items_of(self, call: int, index: int) -> str:
        """Return the report's line about the items of a task whose worker was lost."""
        bound, items = self._outstanding.get((call, index), (None, ()))
        if not (bound and items):
            return ""
        first = index * bound.chunk_size
        if len(items) == 1:
            return f"The item at index {first} failed: {local_variables.describe(items[0])}\n"
        return f"It was at one of the items from index {first} to {first + len(items) - 1}.\n"

    def note_exit(self, worker: popen.Enrolled) -> None:
        """Fail the task that an exited worker held, or break the pool if workers cannot start."""
        status, ids = worker.status, [worker.id]
        call, index = status.held
        if call >= 0:
            headline, report = outcomes.describe_loss(ids)
            if report:
                report += self._items_of(call, index)
            self._fail(call, index, headline, report)
        elif not (
            status.was_ready or worker.was_signalled or roles.current.is_cancelled(status.cell)
        ):
            # A replacement would fail in the same way for ever, unless somebody has killed this
            # worker.
            self._killed_starts += 1
            killed = worker.returncode in system.KILLED
            if not killed or self._killed_starts >= _MOST_KILLED_STARTS:
                headline, report = outcomes.describe_loss(ids)
                self.break_down(f"the pool cannot start its workers: {headline}", report)
        if status.was_ready:
            self._killed_starts = 0
        # If no call was waiting, the relay prints the report.
        roles.current.relay.set_awaited(ids, False)

    def break_down(self, headline: str, report: str) -> None:
        """Mark the pool as broken, and fail all of its outstanding tasks."""
        if self.broken:
            return
        self.broken = outcomes.Loss(headline, report)
        _core.shut_down(self._tasks.fd)
        if not self.calls:
            notices.warn_once(f"broken {self._name}", f"{headline}\n{report}")
        for call, index in list(self._outstanding):
            self._fail(call, index, headline, report)


class WorkerEnd(TaskLoop):
    """The task loop of a Pool's worker."""

    survives = Exception, KeyboardInterrupt

    def __init__(self, tasks: object, results: object, pool_id: str) -> None:
        super().__init__(tasks, pool_id)
        self._results = sockets.from_owner(results)

    def take(self) -> Task | None:
        task = _core.receive_task(self.socket, self.status)
        if task is None:
            return None
        call, _, _, _ = task
        return None if call == _STOP else task

    def reply(self, task: Task, succeeded: bool, value: Any, is_last: bool) -> None:
        call, index, cell, _ = task
        if not succeeded and _is_users_stop(value):
            cell = _FATAL
        data = outcomes.dump_outcome(succeeded, value, _encoding_error)
        if not succeeded:
            data = chunks.with_finished(data)
        _core.send_task(self._results, call, index, cell, data)


def _is_users_stop(error: BaseException) -> bool:
    """Tell whether the user has pressed the stop button, or has quit at a breakpoint."""
    debugger = sys.modules.get("bdb")
    is_quit = debugger is not None and isinstance(error, debugger.BdbQuit)
    return is_quit or isinstance(error, KeyboardInterrupt)


def _encoding_error(error: Exception, value: object) -> Exception:
    wrapped: Exception = sys.modules["multiprocessing.pool"].MaybeEncodingError(error, value)
    return wrapped
