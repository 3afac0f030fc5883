"""One packet socket between a Pool and its workers, in place of its two queues: a queue's lock
would stay locked if the worker that held it were killed."""

import contextlib
import functools
import os
import signal
import socket
import threading
import types
from collections.abc import Callable
from multiprocessing import reduction
from typing import Any

from xspawn import _core
from xspawn._context import here
from xspawn._workers import popen, tasks

_STOP = -2  # As a ticket's job.
_FATAL = -1  # As a result's cell: the whole job fails now, without waiting for its other tasks.
_MOST_KILLED_STARTS = 5


class Bound:
    """A job's function, which carries the hand-over through the pool's own code."""

    def __init__(self, function: Any, handover: tasks.AnyHandover) -> None:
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


class Channel:
    """Stands for both queues in the pool's owner."""

    def __init__(self, library: Any, forks: bool) -> None:
        self._library = library
        self._near, self._far = (socket.socket(fileno=fd) for fd in _core.packet_sockets())
        for end in (self._near, self._far):
            end.setblocking(True)  # Whatever socket.setdefaulttimeout says.
        self._name = os.urandom(8).hex()
        self._outstanding: dict[tuple[int, int], tasks.AnyHandover] = {}
        self._killed_starts = 0
        self.crew = popen.Crew("pool", forks)
        self.jobs: dict[int, Any] = {}
        self.broken: tuple[str, str] | None = None
        self.terminator: int | None = None

    def __del__(self) -> None:
        self._near.close()
        self._far.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive_end, (reduction.DupFd(self._far.fileno()), self._name)

    def end_in_fork(self) -> "WorkerEnd":
        return WorkerEnd(self._far.fileno(), tasks.ForkRunner)

    def check(self) -> None:
        if self.broken:
            raise tasks.lost(*self.broken)

    def send_task(self, task: tuple[Any, ...] | None) -> None:
        if task is None:
            _core.send_ticketed(self._near.fileno(), _STOP, 0, 0, b"")
            return
        job, index, function, args, kwargs = task
        if function is self._library._helper_reraises_exception:
            raise args[0]  # The iterable failed.
        mapper, (bound, items) = (
            (None, (function, args)) if type(function) is Bound else (function, args[0])
        )
        handover, payload = bound.handover, bound.payload(mapper, items, kwargs)
        self._outstanding[job, index] = handover
        if not _core.send_ticketed(self._near.fileno(), job, index, handover.cell, payload):
            self._fail(job, index, *(self.broken or ("the pool was terminated", "")))

    def _fail(self, job: int, index: int, headline: str, report: str) -> None:
        """Goes the way of results, so that one which the worker did send wins."""
        data = tasks.dump_failure(tasks.lost(headline, report), "")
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

    def abandon(self) -> None:
        """Workers end when they next look for a task, and are not replaced."""
        self.broken = self.broken or ("the pool was terminated", "")
        _core.shut_down(self._near.fileno())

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


class WorkerEnd:
    def __init__(self, socket: int, make_runner: Callable[[], tasks.Runner]) -> None:
        self._socket, self._make_runner = socket, make_runner

    def serve(
        self, library: Any, initializer: Any, initargs: tuple[Any, ...], most: int | None
    ) -> None:
        runner = self._make_runner()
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


def _receive_end(descriptor: Any, name: str) -> WorkerEnd:
    return WorkerEnd(descriptor.detach(), functools.partial(tasks.SpawnRunner, name))
