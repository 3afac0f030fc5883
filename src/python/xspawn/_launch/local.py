"""xspawn.launch on this host: the ranks are workers, and start as warm as any."""

import math
import sys
import time
from typing import Any

from xspawn import _core
from xspawn._context import here
from xspawn._launch import rank as inside
from xspawn._launch import results
from xspawn._launch.call import Call
from xspawn._launch.group import Group, Rank, Watch
from xspawn._launch.request import Limits
from xspawn._workers import popen, probes, traces

# Seconds: for peers that fail alike, for a cause that is still unwinding, and for a failed rank to
# leave by itself.
_PEERS, _CAUSE, _LEAVING = 0.05, 1.5, 2.0


def _failed(group: Group) -> list[Rank]:
    return [rank for rank in group.ranks if rank.fate == "failed"]


def _working(group: Group) -> list[int]:
    return [rank.id for rank in group.ranks if rank.is_at_work]


def _has_cause(group: Group) -> bool:
    records = (rank.outcome and results.record_of(rank.outcome) for rank in _failed(group))
    return any(not record or not _core.first_cause([record])["is_knock_on"] for record in records)


def _await_cause(group: Group) -> None:
    since = time.monotonic()
    while _working(group) and time.monotonic() < (
        end := since + (_PEERS if _has_cause(group) else _CAUSE)
    ):
        group.hear(end)
    probes.probe(_working(group))


def _failure(group: Group) -> Exception:
    suspects = [rank for rank in group.ranks if rank.fate != "returned"]
    found = here.ask("report", ids=[rank.id for rank in suspects], any_exit=True)
    if not found["text"]:
        return results.with_report(
            RuntimeError, "the ranks were stopped before they had finished", ""
        )
    first = next(rank for rank in suspects if rank.process.pid == found["pid"])
    returned = [
        rank.label for rank in group.ranks if rank.fate == "returned" and found["is_knock_on"]
    ]
    report = found["text"] + _core.note_on_returned(returned)
    return results.to_raise(first.outcome, {**found, "rank": first.number, "report": report})


def _attempt(
    token: str, plan: popen.Plan, limits: Limits, number: int, deadline: float
) -> list[Any] | Exception:
    group, watch, patience = Group(), None, _LEAVING
    try:
        group.start(limits.nprocs, plan, inside.main, (token,), number, limits.max_restarts)
        watch = Watch(group.ranks)
        while _working(group) and not _failed(group):
            if time.monotonic() >= deadline:
                text = f"the ranks had not finished after {limits.timeout:g} s"
                raise results.with_report(
                    TimeoutError, text, f"{text}\n{probes.stacks(_working(group))}"
                )
            watch.look()
            group.hear(min(watch.due, deadline))
        if _failed(group):
            _await_cause(group)
        else:
            patience = math.inf  # Their exit handlers and threads may have work to finish.
    finally:
        if watch:
            watch.look(is_over=True)
        group.close(None if patience == math.inf else patience)
    if _failed(group):
        return _failure(group)
    return [results.load_value(rank.outcome or b"", rank.number) for rank in group.ranks]


def run(call: Call, limits: Limits) -> list[Any]:
    plan = popen.Plan("rank", call.take_snapshot(), limits.variables)
    deadline = time.monotonic() + (limits.timeout or math.inf)
    if sys.stdout:
        sys.stdout.flush()  # What a script has printed comes before its ranks' output.
    try:
        number = 0
        while True:
            outcome = _attempt(call.token, plan, limits, number, deadline)
            if isinstance(outcome, list):
                return outcome
            if number == limits.max_restarts or traces.ORIGIN not in vars(outcome):
                raise outcome
            number += 1
            note = f"xspawn: restarting the ranks ({number} of {limits.max_restarts}).\n"
            here.emit("print", text=vars(outcome)[traces.ORIGIN][2] + note)
    finally:
        if here.hub:
            here.hub.drain() if here.notebook else here.hub.end_cell()
