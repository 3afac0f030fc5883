"""multiprocessing.Pool: tasks that follow the notebook, and calls that outlive a dead worker.

The pool's threads and result objects stay. Its two queues are replaced by one packet socket: a
queue's lock would stay locked if the worker that held it were killed.

Read against CPython 3.11, 3.12 and 3.14.
"""

import contextlib
import functools
import os
import signal
import socket
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from multiprocessing import reduction
from typing import Any

from xspawn import _core
from xspawn._adapters.patching import wraps
from xspawn._context import here
from xspawn._errors import WorkerLost
from xspawn._workers import popen, tasks, traces

_STOP = -2  # As a ticket's job.
_FATAL = -1  # As a result's cell: the whole job fails now, without waiting for its other tasks.
_MOST_KILLED_STARTS = 5


class _Bound:
    """A job's function, which carries the hand-over through the pool's own code."""

    def __init__(self, function: Any, handover: tasks.Handover) -> None:
        self.function, self.handover = function, handover
        self._repeat: Callable[[object], bytes] | None = None

    def payload(self, mapper: Any, items: Any, kwargs: dict[str, Any]) -> bytes:
        """`mapper` is the library's function for a chunk of items, or None for one call."""
        if self.handover.is_one_call:
            return self.handover.payload((self.function, items, kwargs))
        if type(self.function) is not types.FunctionType:
            return self.handover.payload((_call, (mapper, self.function, items), {}))
        if self._repeat is None:
            self._repeat = self.handover.repeat(functools.partial(_call, mapper, self.function))
        return self._repeat(items)


def _call(mapper: Any, function: Any, items: Any) -> Any:
    return mapper((function, items)) if mapper else function(*items)


class _Channel:
    """Stands for both queues in the pool's owner."""

    def __init__(self, library: Any) -> None:
        self._library = library
        self._near, self._far = (socket.socket(fileno=fd) for fd in _core.packet_sockets())
        for end in (self._near, self._far):
            end.setblocking(True)  # Whatever socket.setdefaulttimeout says.
        self._name = os.urandom(8).hex()
        self._outstanding: dict[tuple[int, int], tasks.Handover] = {}
        self._killed_starts = 0
        self.crew = popen.Crew("pool")
        self.jobs: dict[int, Any] = {}
        self.broken: tuple[str, str] | None = None
        self.terminator: int | None = None

    def __del__(self) -> None:
        self._near.close()
        self._far.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _WorkerEnd, (reduction.DupFd(self._far.fileno()), self._name)

    def check(self) -> None:
        if self.broken:
            raise _lost(*self.broken)

    def send_task(self, task: tuple[Any, ...] | None) -> None:
        if task is None:
            _core.send_ticketed(self._near.fileno(), _STOP, 0, 0, b"")
            return
        job, index, function, args, kwargs = task
        if function is self._library._helper_reraises_exception:
            raise args[0]  # The iterable failed.
        mapper, (bound, items) = (
            (None, (function, args)) if type(function) is _Bound else (function, args[0])
        )
        handover, payload = bound.handover, bound.payload(mapper, items, kwargs)
        self._outstanding[job, index] = handover
        if not _core.send_ticketed(self._near.fileno(), job, index, handover.cell, payload):
            self._fail(job, index, *(self.broken or ("the pool was terminated", "")))

    def _fail(self, job: int, index: int, headline: str, report: str) -> None:
        """Goes the way of results, so that one which the worker did send wins."""
        data = tasks.dump_failure(_lost(headline, report), "")
        _core.send_ticketed(self._far.fileno(), job, index, _FATAL, data)

    def receive_result(self) -> tuple[int, int, tuple[bool, Any]] | None:
        while packet := _core.receive_ticketed(self._near.fileno(), None):
            job, index, cell, data = packet
            if job == _STOP:
                return None
            # Held until the result is loaded, which may hold definitions that only it keeps alive.
            if (handover := self._outstanding.pop((job, index), None)) is None:
                continue
            outcome = tasks.load_outcome(data, self._library.RemoteTraceback)
            del handover
            if cell == _FATAL and isinstance(result := self.jobs.get(job), self._library.MapResult):
                result._number_left = 1
            return job, index, outcome
        raise EOFError

    def put(self, stop: None) -> None:
        if self.terminator == threading.get_ident():
            _core.shut_down(self._near.fileno())
            self._outstanding.clear()
            self.crew.first_snapshot = None
        elif self.terminator is None:
            _core.send_ticketed(self._far.fileno(), _STOP, 0, 0, b"")

    def note_exit(self, worker: Any) -> None:
        board, ids = worker.board, [worker.id]
        if board.held[0] >= 0:
            job, index = board.held
            self._fail(job, index, *tasks.describe_loss(ids))
        elif not (board.was_ready or worker.was_signalled or here.is_cancelled(board.cell)):
            # A replacement would fail in the same way, for ever, unless this was somebody's kill.
            self._killed_starts += 1
            killed = worker.returncode in (-signal.SIGKILL, -signal.SIGTERM)
            if not killed or self._killed_starts >= _MOST_KILLED_STARTS:
                headline, report = tasks.describe_loss(ids)
                self.break_down(f"the pool cannot start its workers: {headline}", report)
        if board.was_ready:
            self._killed_starts = 0
        here.tell("claim", ids=ids, claimed=False)  # If no call was waiting, the relay prints it.

    def break_down(self, headline: str, report: str) -> None:
        if self.broken:
            return
        self.broken = headline, report
        with contextlib.suppress(OSError):
            self._near.shutdown(socket.SHUT_WR)
        if not self.jobs:
            here.warn_once(f"broken {self._name}", f"{headline}\n{report}")
        for job, index in list(self._outstanding):
            self._fail(job, index, headline, report)


def _lost(headline: str, report: str) -> WorkerLost:
    error = WorkerLost(tasks.with_report(headline, report))
    if report:
        setattr(error, traces.REPORT, report)
    return error


class _WorkerEnd:
    def __init__(self, descriptor: Any, name: str) -> None:
        self._socket, self._name = descriptor.detach(), name

    def serve(
        self, library: Any, initializer: Any, initargs: tuple[Any, ...], most: int | None
    ) -> None:
        runner = tasks.Runner(self._name)
        runner.initialize(initializer, initargs)
        board, done = runner.board, 0
        while done != most and (packet := _core.receive_ticketed(self._socket, board)):
            job, index, cell, payload = packet
            if job == _STOP:
                break
            try:
                succeeded, value = True, runner.run(cell, payload)
            except (Exception, KeyboardInterrupt) as error:
                succeeded, value = False, error
                cell = _FATAL if isinstance(error, KeyboardInterrupt) else cell
            data = tasks.dump_outcome(succeeded, value, library.MaybeEncodingError)
            del packet, payload, value
            _core.send_ticketed(self._socket, job, index, cell, data)
            board.rest()
            done += 1


def _channel_of(pool: Any) -> _Channel | None:
    return pool._inqueue if type(pool._inqueue) is _Channel else None


def _until_cancelled(jobs: Iterable[Any], channel: _Channel, cell: int) -> Iterator[Any]:
    for task in jobs:
        is_last = channel.broken or here.is_cancelled(cell)
        yield task  # If it is the last, its failure ends the job.
        if is_last:
            return


def _bind(pool: Any, channel: _Channel, function: Any, call: object, **how: bool) -> _Bound:
    pool._check_running()
    channel.check()
    return _Bound(function, tasks.Handover(channel.crew, call, **how))


def _adapt_calls(pool_type: Any) -> None:
    @wraps(pool_type, "apply_async")
    def _(
        original: Any,
        pool: Any,
        func: Any,
        args: Any = (),
        kwds: Any = None,
        *rest: Any,
        **named: Any,
    ) -> Any:
        kwds = {} if kwds is None else kwds
        if channel := _channel_of(pool):
            func = _bind(pool, channel, func, (func, args, kwds), exact=False, freeze=True)
        return original(pool, func, args, kwds, *rest, **named)

    @wraps(pool_type, "_map_async")
    def _(
        original: Any,
        pool: Any,
        func: Any,
        iterable: Any,
        mapper: Any,
        chunksize: Any = None,
        *rest: Any,
        **named: Any,
    ) -> Any:
        if channel := _channel_of(pool):
            iterable = iterable if hasattr(iterable, "__len__") else list(iterable)
            func = _bind(pool, channel, func, (func, _in_sight(iterable)), exact=True, freeze=False)
            # The library would count the live workers, of which there may be none just now.
            if chunksize is None:
                chunksize = -(-len(iterable) // (4 * pool._processes))
        return original(pool, func, iterable, mapper, chunksize, *rest, **named)

    def lazy_map(original: Any, pool: Any, func: Any, iterable: Any, chunksize: int = 1) -> Any:
        if channel := _channel_of(pool):
            func = _bind(pool, channel, func, (func, _in_sight(iterable)), exact=True, freeze=False)
        return original(pool, func, iterable, chunksize)

    wraps(pool_type, "imap")(lazy_map)
    wraps(pool_type, "imap_unordered")(lazy_map)

    @wraps(pool_type, "_guarded_task_generation")
    def _(original: Any, pool: Any, *args: Any) -> Any:
        jobs, channel = original(pool, *args), _channel_of(pool)
        return _until_cancelled(jobs, channel, here.cell) if channel else jobs


def _in_sight(iterable: object) -> object:
    """The items, if looking at them now has no effect."""
    return iterable if type(iterable) in (list, tuple, set, frozenset) else None


def _dismiss(workers: list[Any]) -> None:
    for worker in list(workers):
        worker.kill()
        worker.join()


def _adapt_upkeep(library: Any) -> None:
    pool_type = library.Pool

    @wraps(pool_type, "_repopulate_pool")
    def _(original: Any, pool: Any) -> Any:
        if channel := _channel_of(pool):
            channel.jobs = pool._cache
            if pool._initializer is None:
                channel.crew.dismiss = functools.partial(_dismiss, pool._pool)
        return original(pool)

    @wraps(pool_type, "_repopulate_pool_static")
    def _(
        original: Any, ctx: Any, make: Any, count: int, workers: Any, queue: Any, *rest: Any
    ) -> None:
        if type(queue) is not _Channel:
            original(ctx, make, count, workers, queue, *rest)
        elif not queue.broken:
            with popen.starting_for(queue.crew):
                original(ctx, make, count, workers, queue, *rest)

    @wraps(pool_type, "_maintain_pool")
    def _(
        original: Any, ctx: Any, make: Any, count: int, workers: Any, queue: Any, *rest: Any
    ) -> None:
        if type(queue) is not _Channel:
            original(ctx, make, count, workers, queue, *rest)
            return
        before = list(workers)
        if pool_type._join_exited_workers(workers):
            for worker in before:
                if worker not in workers:
                    queue.note_exit(worker._popen)
            try:
                pool_type._repopulate_pool_static(ctx, make, count, workers, queue, *rest)
            except Exception as error:
                queue.break_down(f"the pool cannot replace a worker: {error}", "")

    @wraps(pool_type, "_get_sentinels")
    def _(original: Any, pool: Any) -> Any:
        return [pool._change_notifier._reader] if _channel_of(pool) else original(pool)

    @wraps(pool_type, "_help_stuff_finish")
    def _(original: Any, queue: Any, *rest: Any) -> None:
        if type(queue) is _Channel:
            queue.terminator = threading.get_ident()
        else:
            original(queue, *rest)

    @wraps(library, "worker")
    def _(
        original: Any,
        queue: Any,
        results: Any,
        initializer: Any = None,
        initargs: Any = (),
        most: Any = None,
        *rest: Any,
    ) -> None:
        if type(queue) is _WorkerEnd:
            queue.serve(library, initializer, initargs, most)
        else:
            original(queue, results, initializer, initargs, most, *rest)


def adapt(library: Any) -> None:
    _adapt_calls(library.Pool)
    _adapt_upkeep(library)

    # Last, since nothing above acts on a pool that has no channel.
    @wraps(library.Pool, "_setup_queues")
    def _(original: Any, pool: Any) -> None:
        if pool._ctx.get_start_method() == "fork":
            original(pool)
            return
        channel = pool._inqueue = pool._outqueue = _Channel(library)
        pool._quick_put, pool._quick_get = channel.send_task, channel.receive_result
