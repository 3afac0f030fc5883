"""Reading what a map has left in its folder, and the format of an item's failure.

src/jobs/item_store.hpp describes the files.
"""

import contextlib
import functools
import json
from multiprocessing.pool import RemoteTraceback  # type: ignore[attr-defined]
from typing import TYPE_CHECKING, NamedTuple

from xspawn import _core
from xspawn._base import notices
from xspawn._ranks import held, parameters, results
from xspawn._ranks.result_classes import Finder
from xspawn._workers import traces

if TYPE_CHECKING:
    from xspawn._core import Outcome

# A payload begins with one of these; see payload_kind in src/jobs/item_log.hpp.
FAILURE, PARAMS, TOTAL = b"!", b"p", b"t"
_ABSENT = object()
_STATES = {" ": "unfinished", "!": "failed"}  # Any other ending is a result.
_LONGEST_MESSAGE = 200


class ItemFailure(NamedTuple):
    """An item's failure as JSON. See item_failure in src/jobs/map_report.hpp."""

    type: str
    message: str
    place: str
    item: str
    report: str


def dump_failure(
    error: BaseException, place: str, item: str, report: str, naming: results.Naming | None = None
) -> bytes:
    """Return the payload of a failure. `item` is a short description."""
    message = traces.message_of(error).partition("\n")[0][:_LONGEST_MESSAGE]
    failure = ItemFailure(type(error).__name__, message, place, item, report)
    pickled = b""
    with contextlib.suppress(Exception):
        pickled = results.dump_value(error, naming)
    text = json.dumps(failure._asdict(), ensure_ascii=False)
    return FAILURE + text.encode(errors="replace") + b"\0" + pickled


def _attach_report(error: BaseException, report: str) -> None:
    """Give an error its report: in place of the one that it has, or else as its cause."""
    if traces.REPORT in vars(error):
        vars(error)[traces.REPORT] = report
    else:
        BaseException.__setattr__(error, "__cause__", traces.as_cause(RemoteTraceback, report))


class ItemResults:
    """A map's results and failures, as they are at the moment at which this is made."""

    def __init__(self, table: _core.ItemTable, finding: results.Finding | None) -> None:
        self._table = table
        self._finding = finding and functools.cache(finding)
        self.loaded: dict[int, object] = {}  # These results, by index, need not be loaded again.
        self._not_loaded: dict[int, Exception] = {}

    @classmethod
    def of_job(cls, job: _core.JobFolder) -> "ItemResults":
        run = held.find(job.path)
        writer = run.item_writer if run else None
        return cls(_core.ItemTable(writer or job.path), Finder(job))

    def _load(self, index: int, payload: bytes) -> object:
        if index in self.loaded:
            return self.loaded[index]
        try:
            return results.load(payload, self._finding)
        except Exception as error:
            error.add_note(f"The result of the item at index {index} could not be unpickled here.")
            vars(error)[results.NOT_LOADED] = True
            self._not_loaded[index] = error
            return _ABSENT

    def by_index(self) -> dict[int, object]:
        """Return the results that there are. The cell is told of any that will not load."""
        values = self._table.results(self._load, _ABSENT)
        if self._not_loaded:
            index, error = next(iter(self._not_loaded.items()))
            notices.say(
                f"xspawn: {len(self._not_loaded)} of the results are left out, since they cannot "
                f"be unpickled here. For item {index}: {type(error).__name__}: {error}\n"
            )
        return {index: value for index, value in enumerate(values) if value is not _ABSENT}

    def _error(self, index: int) -> Exception:
        text, _, pickled = self._table.payload(index)[1:].partition(b"\0")
        failure = ItemFailure(**json.loads(text))
        error = None
        with contextlib.suppress(Exception):
            error = results.load(pickled, self._finding)
        if not isinstance(error, Exception):
            error = RuntimeError(f"{failure.type}: {failure.message}")
        _attach_report(error, failure.report)
        return error

    def states(self) -> list[str]:
        """Return, by index, "succeeded", "failed" or "unfinished"."""
        return [_STATES.get(ending, "succeeded") for ending in self._table.endings()]

    def errors(self) -> dict[int, Exception]:
        states = enumerate(self.states())
        return {index: self._error(index) for index, state in states if state == "failed"}

    def params(self) -> dict[int, dict[str, object]]:
        """Return the parameters of the first items, by index."""
        return {
            index: parameters.decode(stored)
            for first, payload in self._table.params().items()
            for index, stored in enumerate(json.loads(payload[1:]), first)
        }

    def collect(self, outcome: "Outcome") -> list[object]:
        """Return all the results in order, or raise the map's failure."""
        if outcome["raised"]:
            index = self._table.endings().index(FAILURE.decode())
            error = self._error(index)
            _attach_report(error, outcome["report"])
            vars(error)["__notes__"] = [
                *getattr(error, "__notes__", ()),
                f"Raised for the item at index {index}.",
            ]
            raise error
        if not outcome["has_results"]:
            raise results.error_without_rank(outcome)
        values = self._table.results(self._load, _ABSENT)
        if self._not_loaded:
            error = next(iter(self._not_loaded.values()))
            error.add_note("The job's `.results` has all that could be loaded.")
            raise error
        if " " in self._table.endings() or not self._table.has_total:
            raise OSError("some of this map's results are missing from its folder")
        return values


def final_metrics(rows: list[dict[str, float]]) -> dict[int, dict[str, float]]:
    """Return, for each item, the mean of the values that its ranks reported last."""
    last: dict[int, dict[str, dict[int, float]]] = {}
    for row in rows:
        if "item" not in row:
            continue
        index, rank = int(row["item"]), int(row["rank"])
        for name, value in row.items():
            if name not in ("item", "rank", "time", "attempt"):
                last.setdefault(index, {}).setdefault(name, {})[rank] = value
    return {
        index: {name: _mean(list(by_rank.values())) for name, by_rank in names.items()}
        for index, names in last.items()
    }


def _mean(values: list[float]) -> float:
    """Return the mean. Equal values give that very value, without rounding or a change of type."""
    return values[0] if len(set(values)) == 1 else sum(values) / len(values)
