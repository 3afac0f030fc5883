"""A task's result or exception as bytes, and the error for a worker that gave neither."""

import contextlib
import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

from xspawn import _core
from xspawn._base import roles
from xspawn._errors import WorkerLost
from xspawn._workers import redirects, traces

# An outcome starts with one of these bytes, and ends with a pickle. A failure has its report and a
# NUL between the two.
_SUCCESS, _FAILURE = b"+", b"-"


def dump_failure(error: BaseException, report: str) -> bytes:
    text = report.replace("\0", "\\0").encode(errors="backslashreplace")
    return _FAILURE + text + b"\0" + ForkingPickler.dumps(error)


def dump_outcome(
    succeeded: bool, value: Any, wrap: Callable[[Exception, object], BaseException]
) -> bytes:
    """Encode a task's result or exception as an outcome.

    If the value cannot be pickled, `wrap(error, value)` makes the library's own exception for that.
    """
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
    """Return whether a task succeeded, and its result or exception.

    An exception gets the worker's report as its cause, of the library's class `cause_type`.
    """
    redirects.deliver()
    succeeded = data.startswith(_SUCCESS)
    if succeeded:
        report, pickle_start = b"", 1
    else:
        report_end = data.index(b"\0")
        report, pickle_start = data[1:report_end], report_end + 1
    try:
        value = pickle.loads(memoryview(data)[pickle_start:])
    except Exception as error:
        what = "result" if succeeded else "exception"
        error.add_note(
            f"The task's {what} could not be unpickled in the process that asked for it."
        )
        succeeded, value = False, error
    if report:
        BaseException.__setattr__(value, "__cause__", traces.as_cause(cause_type, report.decode()))
    return succeeded, value


def loader_of_failure(data: bytes) -> Callable[[], Exception]:
    """Return a function that makes a new copy of the exception in a failed task's outcome."""

    def load() -> Exception:
        from multiprocessing.pool import RemoteTraceback  # type: ignore[attr-defined]

        error: Exception
        _, error = load_outcome(data, RemoteTraceback)
        return error

    return load


class Loss(NamedTuple):
    """The description of why tasks will get no outcome from their workers."""

    headline: str
    report: str  # The report is coloured, and may be empty.


def describe_loss(ids: list[int]) -> Loss:
    """Return the headline and the report for workers that died at their work."""
    if found := roles.current.relay.report(ids, True):
        return Loss(found["headline"], found["report"])
    return Loss("a worker was stopped before it had finished", "")


def with_report(message: str, report: str) -> str:
    """Append a report to a message, without its colours and without repeating its headline."""
    plain = _core.without_colour(report)
    headline, _, rest = plain.partition("\n")
    is_repeated = headline and message.endswith(headline)
    return (f"{message}\n{rest}" if is_repeated else f"{message}\n\n{plain}").rstrip()


def lost(headline: str, report: str) -> WorkerLost:
    error = WorkerLost(with_report(headline, report))
    if report:
        setattr(error, traces.REPORT, report)
    return error
