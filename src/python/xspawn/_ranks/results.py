"""What a rank returns or raises, as bytes. Jobs store these: see src/jobs/job.hpp.

"+" and the pickle of the value, or "-" and the pickle of (the failure, the exception's
pickle or None).
"""

import contextlib
import io
import os
from collections.abc import Callable
from multiprocessing.pool import RemoteTraceback  # type: ignore[attr-defined]
from typing import TYPE_CHECKING, Any

from xspawn import _stored
from xspawn._base import roles
from xspawn._errors import WorkerLost
from xspawn._ranks import gathering, shards
from xspawn._transfer.values import tensors
from xspawn._workers import outcomes, traces

if TYPE_CHECKING:
    from xspawn._core import Outcome

NOT_LOADED = "_xspawn_not_loaded"  # Set on the error for a result that is there, but will not load.
SCHEDULER_LOG = "scheduler.log"  # In the folder of a job with MindSpore's engine.
_NOT_FAILED = {
    "timed out": TimeoutError,
    "stopped": WorkerLost,
    "lost": WorkerLost,
    "removed": WorkerLost,
}
# Gives the key under which a definition is stored, if it has one, and finds it by that key.
Naming = Callable[[object], tuple[str, ...] | None]
Finding = Callable[[tuple[str, ...]], object]


@_stored.stored
def named_in_result(*key: str) -> object:
    """Stands in a pickle for the `finding` of whoever loads it."""
    raise LookupError(f"{key[1]} can be found only through its job")


class _Pickler(shards.Pickler):
    naming: Naming

    def reducer_override(self, obj: Any) -> Any:
        key = self.naming(obj)
        return (named_in_result, key) if key else super().reducer_override(obj)


def _dump(tag: bytes, value: object, naming: Naming | None) -> bytes:
    stream = io.BytesIO()
    stream.write(tag)
    pickler = (_Pickler if naming else shards.Pickler)(stream, 5)
    if naming:
        vars(pickler)["naming"] = naming
    pickler.dump(value)
    return stream.getvalue()


class _Unpickler(_stored.Unpickler):
    finding: Finding | None

    def persistent_load(self, key: tuple[str, str]) -> object:
        """The first releases stored their keys so."""
        return self.finding and self.finding(key)

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return tensors.load_old_result
        found, finding = super().find_class(module, name), self.finding
        return (lambda *key: finding(key)) if finding and found is named_in_result else found


def load(data: bytes, finding: Finding | None) -> Any:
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
    failure = {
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


def failure_of(data: bytes) -> dict[str, Any]:
    failure: dict[str, Any] = load(data, None)[0]
    return failure


def load_value(data: bytes, rank: int, finding: Finding | None = None) -> Any:
    try:
        return load(data, finding)
    except Exception as error:
        error.add_note(f"The result of rank {rank} could not be unpickled here.")
        vars(error)[NOT_LOADED] = True
        raise


def with_report(sort: type[Exception], message: str, report: str) -> Exception:
    error = sort(outcomes.with_report(message, report))
    setattr(error, traces.REPORT, report)
    return error


def error_without_rank(outcome: "Outcome") -> Exception:
    """Return the error for a job that did not end with one rank's own exception."""
    sort = _NOT_FAILED.get(outcome["state"], RuntimeError)
    return with_report(sort, outcome["headline"], outcome["report"])


def to_raise(
    data: bytes | None,
    cause: dict[str, Any],
    finding: Finding | None = None,
) -> Exception:
    """`cause` has the first one's "rank", "headline" and "report", and whether it "raised"."""
    error = None
    if data and cause["raised"] and not is_value(data):
        with contextlib.suppress(Exception):
            error = load(load(data, None)[1], finding)
    if isinstance(error, Exception):
        BaseException.__setattr__(
            error, "__cause__", traces.as_cause(RemoteTraceback, cause["report"])
        )
        vars(error)["__notes__"] = [
            *getattr(error, "__notes__", ()),
            f"Raised in rank {cause['rank']}.",
        ]
    else:
        sort = RuntimeError if cause["raised"] else WorkerLost
        error = with_report(sort, cause["headline"], cause["report"])
    vars(error)[traces.ORIGIN] = cause["rank"], cause.get("pid", 0), cause["report"]
    return error


def collect(
    outcome: "Outcome",
    world: int,
    read: Callable[[int], bytes | None],
    pid: int = 0,
    finding: Finding | None = None,
) -> list[Any]:
    """Return an attempt's results, or raise its failure. `read` gives what a rank sent back."""
    if outcome["state"] == "succeeded" or outcome["has_results"]:
        sent = list(map(read, range(world)))
        with gathering.together(sent):
            return [data and load_value(data, rank, finding) for rank, data in enumerate(sent)]
    if outcome["state"] in _NOT_FAILED or outcome["rank"] < 0:
        raise error_without_rank(outcome)
    raise to_raise(read(outcome["rank"]), {**outcome, "pid": pid}, finding)
