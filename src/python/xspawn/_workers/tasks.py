"""Tasks for live workers: handed over by a pool's or an executor's call, and run by the worker."""

import abc
import contextlib
import itertools
import pickle
import signal
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

from xspawn import _core
from xspawn._context import here
from xspawn._errors import WorkerLost
from xspawn._transfer import fetch, generators, shipper, snapshot, wire
from xspawn._workers import life, owner, streams, traces
from xspawn._workers.popen import Crew

_serials = itertools.count()


def _prefix(snapshot_path: str, function: bytes | None) -> bytes:
    """The start of a payload, which a worker reads only if it differs from the last."""
    data = pickle.dumps((snapshot_path, function))
    return (len(data) + 4).to_bytes(4) + data


def _turn_cold(crew: Crew, why: str) -> None:
    crew.why_cold = why
    if why and crew.has_warm_workers and crew.dismiss:
        crew.dismiss()
    elif why and crew.has_warm_workers:
        here.warn_once(
            why,
            f"a task's workers have their libraries imported already, but {why}. "
            "Set it in the notebook before you make the pool, or in the pool's initializer.",
        )


class Handover:
    """One call that hands work to a crew: what it reached, at that moment."""

    # Arguments are pickled at the call while those that wait for a worker fit in this many bytes.
    _room = 256 * 1024 * 1024

    def __init__(self, crew: Crew, call: object, exact: bool, freeze: bool) -> None:
        self._taken = 0
        records, modules, self.frozen = wire.survey(call, max(Handover._room, 0) if freeze else 0)
        self._taken = len(self.frozen or b"")
        Handover._room -= self._taken
        self.snapshot = snapshot.take(crew.shipper, records, modules, exact)
        self.cell, self.is_one_call = here.cell, freeze
        self._serial = next(_serials)
        self._prefix = _prefix(self.snapshot.path, None)
        owner.current().want(self.snapshot.modules)
        if self.snapshot.variables and not crew.why_cold:
            _turn_cold(crew, owner.why_cold(self.snapshot.variables))
        crew.dismiss = None

    def __del__(self) -> None:
        type(self)._room += self._taken

    def payload(self, call: object) -> bytes:
        """A call of the form (function, args, kwargs), for Runner.run."""
        return self._prefix + (
            self.frozen or wire.dump_task(call, self.snapshot.tokens, self._serial)
        )

    def repeat(self, function: Callable[[Any], Any]) -> Callable[[object], bytes]:
        """For many calls of one stateless function: makes the payload for an argument."""
        tokens, serial = self.snapshot.tokens, self._serial
        prefix = _prefix(self.snapshot.path, wire.dump_task(function, tokens, serial))
        return lambda argument: prefix + wire.dump_task(argument, tokens, serial)


class ForkHandover:
    """The same for explicit forks, which keep the notebook as it was when they started."""

    frozen = None

    def __init__(self, is_one_call: bool) -> None:
        self.cell, self.is_one_call = here.cell, is_one_call

    def payload(self, call: object) -> bytes:
        return bytes(ForkingPickler.dumps(call))

    def repeat(self, function: Callable[[Any], Any]) -> Callable[[object], bytes]:
        return lambda argument: self.payload((function, (argument,), {}))


AnyHandover = Handover | ForkHandover


def hand_over(crew: Crew, call: object, exact: bool, freeze: bool) -> AnyHandover:
    return ForkHandover(freeze) if crew.forks else Handover(crew, call, exact, freeze)


class Runner(abc.ABC):
    """The worker's side."""

    def __init__(self) -> None:
        assert here.board is not None and here.outlet is not None
        self.board, self._outlet = here.board, here.outlet
        self._cell = self.board.cell
        self._running = False
        signal.signal(signal.SIGINT, self._on_interrupt)
        life.accept_interrupts()

    def _on_interrupt(self, signum: int, frame: object) -> None:
        if self._running:
            raise KeyboardInterrupt

    def initialize(self, initializer: Callable[..., object] | None, args: tuple[Any, ...]) -> None:
        if initializer is not None:
            self._running = True
            try:
                initializer(*args)
            finally:
                self._running = False
        streams.flush()
        self.board.rest()

    def run(self, cell: int, payload: bytes) -> Any:
        board = self.board
        board.work(cell)
        if cell != self._cell:
            self._cell = cell
            self._outlet.switch_cell(cell)
        try:
            self._running = True
            if board.is_cancelled(cell):
                raise KeyboardInterrupt
            return self._perform(cell, payload)
        finally:
            self._running = False
            self._tidy()

    @abc.abstractmethod
    def _perform(self, cell: int, payload: bytes) -> Any: ...

    def _tidy(self) -> None:
        streams.flush()


class ForkRunner(Runner):
    def _perform(self, cell: int, payload: bytes) -> Any:
        try:
            function, args, kwargs = pickle.loads(payload)
        except AttributeError as error:
            if "__main__" in str(error):
                error.add_note(f"xspawn: {_core.advice_for('defined after the fork')[0]}")
            raise
        return function(*args, **kwargs)


class SpawnRunner(Runner):
    def __init__(self, crew_name: str) -> None:
        super().__init__()
        self._crew_name = crew_name
        self._prefix, self._path = b"", "?"
        self._function: Callable[[Any], Any] | None = None
        self._done = 0

    def _perform(self, cell: int, payload: bytes) -> Any:
        if not payload.startswith(self._prefix) or fetch.state.path != self._path:
            self._enter(payload[: int.from_bytes(payload[:4])], cell)
        call = pickle.loads(memoryview(payload)[len(self._prefix) :])
        return self._function(call) if self._function else call[0](*call[1], **call[2])

    def _enter(self, prefix: bytes, cell: int) -> None:
        self._path = "?"  # Until all has gone well.
        self.board.note_loading(True)
        path, function = pickle.loads(prefix[4:])
        fetch.state.apply(path, cell)
        self._function = function and pickle.loads(function)
        self._prefix, self._path = prefix, path
        self.board.note_loading(False)

    def _tidy(self) -> None:
        streams.flush()
        shipper.audit_all()
        self._done += 1
        if self._done & (self._done - 1) == 0 or self._done % 1024 == 0:
            life.tell_imports()
            for generator in (generators.NUMPY, generators.TORCH):
                generator.warn_if_drawn(self._crew_name)


# An outcome starts with one of these. A failure goes on with its report, up to a NUL.
_SUCCESS, _FAILURE = b"+", b"-"


def dump_failure(error: BaseException, report: str) -> bytes:
    text = report.replace("\0", "\\0").encode(errors="backslashreplace")
    return _FAILURE + text + b"\0" + ForkingPickler.dumps(error)


def dump_outcome(
    succeeded: bool, value: Any, wrap: Callable[[Exception, Any], BaseException]
) -> bytes:
    """A task's result or exception. `wrap` makes the library's error if that will not pickle."""
    if succeeded and _core.is_plain(value):
        return _SUCCESS + pickle.dumps(value)
    report = "" if succeeded else traces.render_task_failure(value)
    try:
        return _SUCCESS + ForkingPickler.dumps(value) if succeeded else dump_failure(value, report)
    except Exception as error:
        report = report or traces.render_task_failure(error)
        with contextlib.suppress(Exception):
            return dump_failure(wrap(error, value), report)
        return dump_failure(pickle.PicklingError(traces.message_of(error)), report)


def load_outcome(data: bytes, cause_type: type) -> tuple[bool, Any]:
    succeeded = data.startswith(_SUCCESS)
    report = b"" if succeeded else data[1 : data.index(b"\0")]
    try:
        value = pickle.loads(memoryview(data)[1 if succeeded else len(report) + 2 :])
    except Exception as error:
        what = "result" if succeeded else "exception"
        error.add_note(
            f"The task's {what} could not be unpickled in the process that asked for it."
        )
        succeeded, value = False, error
    if report:
        BaseException.__setattr__(value, "__cause__", traces.as_cause(cause_type, report.decode()))
    return succeeded, value


def describe_loss(ids: list[int]) -> tuple[str, str]:
    """The headline and the coloured report for workers that died at their work."""
    found = here.ask("report", ids=ids, any_exit=True)
    if found["text"]:
        return found["headline"], found["text"]
    return "a worker was stopped before it had finished", ""


def with_report(message: str, report: str) -> str:
    plain = _core.without_colour(report)
    headline, _, rest = plain.partition("\n")
    is_repeated = headline and message.endswith(headline)
    return (f"{message}\n{rest}" if is_repeated else f"{message}\n\n{plain}").rstrip()


def lost(headline: str, report: str) -> WorkerLost:
    error = WorkerLost(with_report(headline, report))
    if report:
        setattr(error, traces.REPORT, report)
    return error
