"""The loop of a worker that takes tasks: of a pool or an executor, or as a persistent rank."""

import abc
import pickle
import signal
from collections.abc import Callable

from xspawn import _core
from xspawn._base import roles
from xspawn._transfer import fetch
from xspawn._transfer.model import unsendable
from xspawn._transfer.modules import initializers, set_ups
from xspawn._transfer.send import sender
from xspawn._transfer.values import generators
from xspawn._workers import chunks, comms, gpus, redirects, sockets, streams
from xspawn._workers.inside import changes, lifecycle

# A task is the call's number, the task's index in that call, the cell, and the payload. It stays
# the plain tuple that `_core.receive_task` returns, since a named one would cost time per task.
Task = tuple[int, int, int, bytes]
# This stands for the path of a snapshot while none is entered. It equals no path that `fetch` has.
_NO_SNAPSHOT = "?"


class TaskLoop(abc.ABC):
    """The base of all task loops. A subclass says where tasks come from and where outcomes go."""

    # These exceptions fail only their task. Any other ends the worker.
    survives: tuple[type[BaseException], ...] = (BaseException,)
    # This says whether the worker handles its widgets' messages between tasks.
    attends_to_widgets = False

    def __init__(self, socket: object, pool_id: str) -> None:
        self.socket: int = sockets.from_owner(socket)
        self._pool_id = pool_id
        self._running = False
        self._prefix, self._path = b"", _NO_SNAPSHOT
        self._function: Callable[[object], object] | None = None

    def take(self) -> Task | None:
        """Wait for the next task. Return None if the worker is to end."""
        return _core.receive_task(self.socket, self.status)

    @abc.abstractmethod
    def reply(self, task: Task, succeeded: bool, value: object, is_last: bool) -> None: ...

    def serve(
        self,
        initializer: Callable[..., object] | None = None,
        initargs: tuple[object, ...] = (),
        most: int | None = None,
    ) -> None:
        """Run the initializers, and then tasks until there are no more or `most` have been run."""
        worker = roles.current
        assert isinstance(worker, roles.Worker) and worker.pipe
        self.status, self._pipe, self._cell = worker.status, worker.pipe, worker.cell
        signal.signal(signal.SIGINT, self._on_interrupt)
        _core.accept_interrupts()
        self._running = True
        initializers.run_due()  # An initializer's failure is raised later, by each task.
        if initializer is not None:
            with set_ups.noting():
                initializer(*initargs)
        self._running = False
        gpus.tell_memory()
        streams.flush()
        self.status.rest()
        done = 0
        while done != most and (task := self.take()):
            done += 1
            _, index, cell, payload = task
            try:
                succeeded, value = True, self._run(cell, payload, done)
            except self.survives as error:
                succeeded, value = False, unsendable.as_not_sent(error)
            chunks.task_index = index
            gpus.tell_memory()
            self.reply(task, succeeded, value, done == most)
            del task, payload, value
            self.status.rest()

    def _on_interrupt(self, signum: int, frame: object) -> None:
        """Handle SIGINT, which interrupts a running task and leaves an idle worker alone."""
        if self._running:
            raise KeyboardInterrupt

    def _run(self, cell: int, payload: bytes, number: int) -> object:
        """Run one task and return its result. `number` counts this worker's tasks from 1."""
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
            function, args, kwargs = call
            changes.note_call(args, kwargs)
            return function(*args, **kwargs)
        finally:
            self._running = False
            comms.set_attentive(self.attends_to_widgets)
            streams.flush()
            sender.audit_all()
            changes.tell_now_and_then()
            # The reports follow tasks 1, 2, 4, 8 and so on, and then every 1024th.
            if number.bit_count() == 1 or number % 1024 == 0:
                lifecycle.tell_imports()
                for generator in (generators.NUMPY, generators.TORCH):
                    generator.warn_if_drawn(self._pool_id)

    def _enter(self, prefix: bytes, cell: int) -> None:
        """Apply the hand-over that a payload's prefix describes. `tasks._prefix` has the format."""
        self._path = _NO_SNAPSHOT  # If a step below fails, the next task enters again.
        self.status.mark("loading")
        path, function, watched, spool = pickle.loads(prefix[4:])
        redirects.follow(spool)
        fetch.state.apply(path, cell)
        initializers.check()
        changes.watch(watched)
        self._function = pickle.loads(function) if function else None
        self._prefix, self._path = prefix, path
        self.status.mark("working")
