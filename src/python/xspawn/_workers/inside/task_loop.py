"""The loop of a worker that takes tasks: of a pool or an executor, or as a persistent rank."""

import abc
import pickle
import signal
from collections.abc import Callable
from typing import Any

from xspawn import _core
from xspawn._base import roles
from xspawn._transfer import fetch
from xspawn._transfer.model import unsendable
from xspawn._transfer.modules import initializers
from xspawn._transfer.send import sender
from xspawn._transfer.values import generators
from xspawn._workers import chunks, comms, gpus, redirects, sockets, streams
from xspawn._workers.inside import changes, lifecycle

Task = tuple[int, int, int, bytes]  # The call's number, the index in it, the cell, the payload.


class TaskLoop(abc.ABC):
    """A subclass says where tasks come from, and how their outcomes go back."""

    survives: tuple[type[BaseException], ...] = (BaseException,)
    attends_to_widgets = False  # Whether it does so between tasks too.

    def __init__(self, socket: Any, pool_id: str) -> None:
        self.socket: int = sockets.from_owner(socket)
        self._pool_id = pool_id
        self._running = False
        self._prefix, self._path = b"", "?"
        self._function: Callable[[Any], Any] | None = None

    def take(self) -> Task | None:
        return _core.receive_task(self.socket, self.status)

    @abc.abstractmethod
    def reply(self, task: Task, succeeded: bool, value: Any, is_last: bool) -> None: ...

    def serve(
        self, initializer: Any = None, initargs: tuple[Any, ...] = (), most: int | None = None
    ) -> None:
        worker = roles.current
        assert isinstance(worker, roles.Worker) and worker.pipe
        self.status, self._pipe, self._cell = worker.status, worker.pipe, worker.cell
        signal.signal(signal.SIGINT, self._on_interrupt)
        _core.accept_interrupts()
        self._running = True
        initializers.run_due()  # Their failures are raised by the tasks.
        if initializer is not None:
            initializer(*initargs)
        self._running = False
        gpus.tell_memory()
        streams.flush()
        self.status.rest()
        done = 0
        while done != most and (task := self.take()):
            done += 1
            try:
                succeeded, value = True, self._run(task[2], task[3], done)
            except self.survives as error:
                succeeded, value = False, unsendable.as_not_sent(error)
            chunks.task_index = task[1]
            gpus.tell_memory()
            self.reply(task, succeeded, value, done == most)
            del task, value
            self.status.rest()

    def _on_interrupt(self, signum: int, frame: object) -> None:
        if self._running:
            raise KeyboardInterrupt

    def _run(self, cell: int, payload: bytes, number: int) -> Any:
        self.status.work(cell)
        if cell != self._cell:
            self._cell = cell
            self._pipe.switch_cell(cell)
            lifecycle.heed_breakpoints()
        try:
            self._running = True
            if self.status.is_cancelled(cell):
                raise KeyboardInterrupt
            if not payload.startswith(self._prefix) or fetch.state.path != self._path:
                self._enter(payload[: int.from_bytes(payload[:4])], cell)
            call = pickle.loads(memoryview(payload)[len(self._prefix) :])
            if self._function:
                return self._function(call)
            changes.note_call(call[1], call[2])
            return call[0](*call[1], **call[2])
        finally:
            self._running = False
            comms.set_attentive(self.attends_to_widgets)
            streams.flush()
            sender.audit_all()
            changes.tell_now_and_then()
            if number & (number - 1) == 0 or number % 1024 == 0:
                lifecycle.tell_imports()
                for generator in (generators.NUMPY, generators.TORCH):
                    generator.warn_if_drawn(self._pool_id)

    def _enter(self, prefix: bytes, cell: int) -> None:
        self._path = "?"  # Until all has gone well.
        self.status.mark("loading")
        path, function, watched, spool = pickle.loads(prefix[4:])
        redirects.follow(spool)
        fetch.state.apply(path, cell)
        initializers.check()
        changes.watch(watched)
        self._function = function and pickle.loads(function)
        self._prefix, self._path = prefix, path
        self.status.mark("working")
