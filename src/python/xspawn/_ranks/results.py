"""The bytes in which a rank sends back its result. Jobs store them: see src/jobs/job.hpp.

A returned value is "+" and its pickle. A failure is "-" and the pickle of a pair: a dict that
describes the failure, and the exception's own pickle or None.
"""

import contextlib
import io
import os
from collections.abc import Callable
from multiprocessing.pool import RemoteTraceback  # type: ignore[attr-defined]
from typing import TYPE_CHECKING, Any, NamedTuple

from xspawn import _stored
from xspawn._base import roles
from xspawn._errors import WorkerLost
from xspawn._ranks import gathering, shards
from xspawn._transfer.values import tensors
from xspawn._workers import outcomes, traces

if TYPE_CHECKING:
    from xspawn._core import Failure, Outcome

# This attribute marks the error for a result that exists, but cannot be unpickled.
NOT_LOADED = "_xspawn_not_loaded"
SCHEDULER_LOG = "scheduler.log"  # A job with MindSpore's engine has this file.
_NOT_FAILED = {
    "timed out": TimeoutError,
    "stopped": WorkerLost,
    "lost": WorkerLost,
    "removed": WorkerLost,
}
# A naming returns the key under which a result stores a definition, or None for any other object.
Naming = Callable[[object], tuple[str, ...] | None]
# A finding returns the definition that such a key stands for.
Finding = Callable[[tuple[str, ...]], object]


class FirstCause(NamedTuple):
    """The failure of the rank that failed first."""

    rank: int
    pid: int | None
    raised: bool  # This is true if the rank raised an exception, and false if it died.
    headline: str
    report: str


@_stored.stored
def named_in_result(*key: str) -> object:
    """Stand in a pickle for a definition. `_Unpickler` calls its `finding` instead."""
    raise LookupError(f"{key[1]} can be found only through its job")


class _NamingPickler(shards.Pickler):
    naming: Naming

    def reducer_override(self, obj: object) -> object:
        key = self.naming(obj)
        return (named_in_result, key) if key else super().reducer_override(obj)


def _dump(tag: bytes, value: object, naming: Naming | None) -> bytes:
    stream = io.BytesIO()
    stream.write(tag)
    if naming:
        pickler = _NamingPickler(stream, 5)
        pickler.naming = naming
        pickler.dump(value)
    else:
        shards.Pickler(stream, 5).dump(value)
    return stream.getvalue()


class _Unpickler(_stored.Unpickler):
    finding: Finding | None

    def persistent_load(self, key: tuple[str, str]) -> object:
        """Find a definition in a result of the first releases, which used persistent ids."""
        return self.finding and self.finding(key)

    def find_class(self, module: str, name: str) -> object:
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return tensors.load_old_result
        found, finding = super().find_class(module, name), self.finding
        if finding and found is named_in_result:
            return lambda *key: finding(key)
        return found


def load(data: bytes, finding: Finding | None) -> Any:
    """Unpickle what follows the tag, whether that is a value or a failure."""
    stream = io.BytesIO(data)
    stream.seek(1)
    unpickler = _Unpickler(stream)
    unpickler.finding = finding
    with gathering.loading(data):
        return unpickler.load()


def dump_value(value: object, naming: Naming | None = None) -> bytes:
    try:
        return _dump(b"+", value, naming)
    except Exception as error:
        error.add_note(
            f"The {type(value).__name__} that {roles.current.label} was to send back "
            "cannot be pickled."
        )
        raise


def dump_error(error: BaseException, naming: Naming | None = None) -> bytes:
    failure: Failure = {
        "worker": roles.current.label,
        "pid": os.getpid(),
        "time": traces.time_of(error),
        "error": traces.trace_of(error),
    }
    pickled = None
    with contextlib.suppress(Exception):
        pickled = _dump(b"-", error, naming)
    return _dump(b"-", (failure, pickled), None)


def is_value(data: bytes | None) -> bool:
    return data is not None and data.startswith(b"+")


def is_none(data: bytes) -> bool:
    return data == _dump(b"+", None, None)


def load_error(data: bytes, finding: Finding | None) -> Exception:
    """Return the exception, or a RuntimeError with its text if it cannot be loaded."""
    failure, pickled = load(data, None)
    with contextlib.suppress(Exception):
        if isinstance(error := load(pickled, finding), Exception):
            return error
    return RuntimeError("{type}: {message}".format(**failure["error"]))


def failure_of(data: bytes) -> "Failure":
    """Return the description of a failure, as `_core.first_cause` takes it."""
    failure: Failure
    failure, _ = load(data, None)
    return failure


def load_value(data: bytes, rank: int, finding: Finding | None = None) -> Any:
    try:
        return load(data, finding)
    except Exception as error:
        error.add_note(f"The result of rank {rank} could not be unpickled here.")
        vars(error)[NOT_LOADED] = True
        raise


def with_report(error_type: type[Exception], message: str, report: str) -> Exception:
    """Return a new exception that carries a report for the cell to show."""
    error = error_type(outcomes.with_report(message, report))
    setattr(error, traces.REPORT, report)
    return error


def error_without_rank(outcome: "Outcome") -> Exception:
    """Return the error for a job that did not end with one rank's own exception."""
    error_type = _NOT_FAILED.get(outcome["state"], RuntimeError)
    return with_report(error_type, outcome["headline"], outcome["report"])


def to_raise(data: bytes | None, cause: FirstCause, finding: Finding | None = None) -> Exception:
    """Return the rank's own exception from `data`, or else one that reports the failure."""
    error = None
    if data and cause.raised and not is_value(data):
        with contextlib.suppress(Exception):
            _, pickled = load(data, None)
            error = load(pickled, finding)
    if isinstance(error, Exception):
        # The user's class may refuse attributes, as a frozen dataclass does.
        remote = traces.as_cause(RemoteTraceback, cause.report)
        BaseException.__setattr__(error, "__cause__", remote)
        notes = getattr(error, "__notes__", ())
        vars(error)["__notes__"] = [*notes, f"Raised in rank {cause.rank}."]
    else:
        error_type = RuntimeError if cause.raised else WorkerLost
        error = with_report(error_type, cause.headline, cause.report)
    vars(error)[traces.ORIGIN] = cause.rank, cause.pid, cause.report
    return error


def collect(
    outcome: "Outcome",
    world: int,
    read: Callable[[int], bytes | None],
    pid: int | None = 0,
    finding: Finding | None = None,
) -> list[object]:
    """Return an attempt's results, or raise its failure. `read` gives what a rank sent back."""
    if outcome["state"] == "succeeded" or outcome["has_results"]:
        sent = list(map(read, range(world)))
        with gathering.together(sent):
            return [data and load_value(data, rank, finding) for rank, data in enumerate(sent)]
    if outcome["state"] in _NOT_FAILED or outcome["rank"] < 0:
        raise error_without_rank(outcome)
    rank, raised = outcome["rank"], outcome["raised"]
    cause = FirstCause(rank, pid, raised, outcome["headline"], outcome["report"])
    raise to_raise(read(rank), cause, finding)
