"""Packet sockets between a Pool and its workers, in place of its two queues: a queue's lock
would stay locked if the worker that held it were killed."""

import functools
import os
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

from xspawn import _core
from xspawn._base import notices, roles
from xspawn._os.this import system
from xspawn._workers import chunks, local_variables, outcomes, popen, sockets, tasks
from xspawn._workers.inside.task_loop import Task, TaskLoop

_STOP = -2  # As a task's call.
_FATAL = -1  # As a result's cell: the whole call fails now, without waiting for its other tasks.
_MOST_KILLED_STARTS = 5


class Bound:
    """A call's function, which carries the hand-over through the pool's own code."""

    def __init__(self, function: Any, handover: tasks.Handover) -> None:
        self.function, self.handover = function, handover
        self.chunk_size = 1
        # For a map, it hears of each task's outcome: see _adapters/map_watch.py.
        self.watch: Any = None
        self.has_chunks = True  # Otherwise each task is the call for one item.
        self._repeat: Callable[[object], bytes] | None = None

    def payload(self, mapper: Any, items: Any, kwargs: dict[str, Any]) -> bytes:
        """`mapper` is the library's function for a chunk of items, or None for one call."""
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


def _call(mapper: Any, function: Any, size: int, items: Any) -> Any:
    if mapper and mapper.__module__ == "multiprocessing.pool":
        spreads = mapper.__name__ == "starmapstar"
        return chunks.run(lambda rest: chunks.map_over(function, rest, spreads, True), items, size)
    if mapper:
        return chunks.run(lambda rest: mapper((function, rest)), items, size)
    return chunks.run(lambda rest: function(*rest), items, size)


class Channel:
    """Stands for both queues in the pool's owner."""

    def __init__(self, library: Any) -> None:
        self._library = library
        self._tasks, self._workers_tasks = sockets.pair()
        self._results, self._workers_results = sockets.pair()
        self._name = os.urandom(8).hex()
        self._outstanding: dict[tuple[int, int], tuple[Bound, Any]] = {}
        self._killed_starts = 0
        self.pool_state = popen.PoolState("pool")
        self.upkeep = threading.Lock()  # It is held while workers are being replaced.
        self.calls: dict[int, Any] = {}
        self.broken: tuple[str, str] | None = None
        self.terminator: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerEnd, (
            self._workers_tasks.for_worker(),
            self._workers_results.for_worker(),
            self._name,
        )

    def end_in_fork(self) -> "WorkerEnd":
        return WorkerEnd(self._workers_tasks.fd, self._workers_results.fd, self._name)

    def check(self) -> None:
        if self.broken:
            raise outcomes.lost(*self.broken)

    def send_task(self, task: tuple[Any, ...] | None) -> None:
        if task is None:
            self.pool_state.release()
            _core.send_task(self._tasks.fd, _STOP, 0, 0, b"")
            return
        call, index, function, args, kwargs = task
        if function is self._library._helper_reraises_exception:
            raise args[0]  # The iterable failed.
        mapper, (bound, items) = (
            (None, (function, args)) if type(function) is Bound else (function, args[0])
        )
        handover, payload = bound.handover, bound.payload(mapper, items, kwargs)
        self._outstanding[call, index] = bound, () if handover.is_one_call else items
        if not _core.send_task(self._tasks.fd, call, index, handover.cell, payload):
            self._fail(call, index, *(self.broken or ("the pool was terminated", "")))

    def _fail(self, call: int, index: int, headline: str, report: str) -> None:
        """Goes the way of results, so that one which the worker did send wins."""
        data = outcomes.dump_failure(outcomes.lost(headline, report), "")
        _core.send_task(self._workers_results.fd, call, index, _FATAL, data)

    def receive_result(self) -> tuple[int, int, tuple[bool, Any]] | None:
        while packet := _core.receive_task(self._results.fd, None):
            call, index, cell, data = packet
            if call == _STOP:
                return None
            # Held until the result is loaded, which may hold definitions that only it keeps alive.
            if (handover := self._outstanding.pop((call, index), None)) is None:
                continue
            finished, data = chunks.split_finished(data)
            succeeded, value = outcomes.load_outcome(data, self._library.RemoteTraceback)
            bound, items = handover
            if watch := bound.watch:
                if not succeeded:
                    watch.note_failure(index * bound.chunk_size, len(items), value, data, finished)
                elif bound.has_chunks:
                    watch.note(index * bound.chunk_size, value, data)
                elif watch.kept.add_one(index, value, data):
                    watch.note_total(watch.kept.finished)
            del handover, bound, items, watch
            if cell == _FATAL and isinstance(
                result := self.calls.get(call), self._library.MapResult
            ):
                result._number_left = 1
            return call, index, (succeeded, value)
        raise EOFError

    def locate(self, call: int, index: int) -> tuple[Any, int, Any] | None:
        """Return the watch of a running task, the index of its first item, and its items."""
        bound, items = self._outstanding.get((call, index), (None, ()))
        return (bound.watch, index * bound.chunk_size, items) if bound else None

    def put(self, stop: None) -> None:
        if self.terminator == threading.get_ident():
            self._shut_down()
            self._outstanding.clear()
            self.pool_state.first_load = None
        elif self.terminator is None:
            _core.send_task(self._workers_results.fd, _STOP, 0, 0, b"")

    def abandon(self) -> None:
        """Its workers end, and are not replaced."""
        self.broken = self.broken or ("the pool was terminated", "")
        self._shut_down()
        self.pool_state.end_workers()

    def _shut_down(self) -> None:
        self.pool_state.release()
        for near, receiver in (self._tasks, self._workers_tasks), (self._results, self._results):
            _core.drop_tasks(receiver.fd)
            _core.shut_down(near.fd)

    def _items_of(self, call: int, index: int) -> str:
        bound, items = self._outstanding.get((call, index), (None, ()))
        if not (bound and items):
            return ""
        first = index * bound.chunk_size
        if len(items) == 1:
            return f"The item at index {first} failed: {local_variables.describe(items[0])}\n"
        return f"It was at one of the items from index {first} to {first + len(items) - 1}.\n"

    def note_exit(self, worker: Any) -> None:
        status, ids = worker.status, [worker.id]
        if status.held[0] >= 0:
            call, index = status.held
            headline, report = outcomes.describe_loss(ids)
            self._fail(call, index, headline, report and report + self._items_of(call, index))
        elif not (
            status.was_ready or worker.was_signalled or roles.current.is_cancelled(status.cell)
        ):
            # A replacement would fail in the same way, for ever, unless this was somebody's kill.
            self._killed_starts += 1
            killed = worker.returncode in system.KILLED
            if not killed or self._killed_starts >= _MOST_KILLED_STARTS:
                headline, report = outcomes.describe_loss(ids)
                self.break_down(f"the pool cannot start its workers: {headline}", report)
        if status.was_ready:
            self._killed_starts = 0
        roles.current.relay.set_awaited(ids, False)  # If no call was waiting, the relay prints it.

    def break_down(self, headline: str, report: str) -> None:
        if self.broken:
            return
        self.broken = headline, report
        _core.shut_down(self._tasks.fd)
        if not self.calls:
            notices.warn_once(f"broken {self._name}", f"{headline}\n{report}")
        for call, index in list(self._outstanding):
            self._fail(call, index, headline, report)


class WorkerEnd(TaskLoop):
    survives = Exception, KeyboardInterrupt

    def __init__(self, tasks: Any, results: Any, pool_id: str) -> None:
        super().__init__(tasks, pool_id)
        self._results = sockets.from_owner(results)

    def take(self) -> Task | None:
        task = _core.receive_task(self.socket, self.status)
        return task if task and task[0] != _STOP else None

    def reply(self, task: Task, succeeded: bool, value: Any, is_last: bool) -> None:
        cell = _FATAL if not succeeded and _is_users_stop(value) else task[2]
        data = outcomes.dump_outcome(succeeded, value, _encoding_error)
        data = data if succeeded else chunks.with_finished(data)
        _core.send_task(self._results, task[0], task[1], cell, data)


def _is_users_stop(error: BaseException) -> bool:
    """Tell whether the user has pressed the stop button, or has quit at a breakpoint."""
    debugger = sys.modules.get("bdb")
    is_quit = debugger is not None and isinstance(error, debugger.BdbQuit)
    return is_quit or isinstance(error, KeyboardInterrupt)


def _encoding_error(error: Exception, value: object) -> Any:
    return sys.modules["multiprocessing.pool"].MaybeEncodingError(error, value)
