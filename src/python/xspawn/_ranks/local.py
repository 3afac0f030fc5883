"""xspawn.launch on this host: the ranks are workers, and start as warm as any."""

import math
import sys
import time
from typing import TYPE_CHECKING, Any

from xspawn import _core
from xspawn._base import notices, roles
from xspawn._ranks import group, results
from xspawn._ranks.call import Call, Limits
from xspawn._ranks.inside import rank as inside
from xspawn._workers import popen

if TYPE_CHECKING:
    from xspawn._core import Outcome


def _see_through(members: group.Group, timeout: float, deadline: float) -> "Outcome":
    ranks = members.ranks
    monitor = group.monitor(ranks)
    attempt, outcome = _core.LocalAttempt(monitor, timeout, deadline), None
    try:
        while outcome is None:
            ended = members.hear(attempt.patience())
            outcome = attempt.advance(
                [(rank.ending == "returned", ended[rank.number]) for rank in ranks]
            )
            if attempt.releases():
                members.release()
    finally:
        if outcome is None:
            monitor.look([rank.ending or "stopped" for rank in ranks], True)
    return outcome


def run(call: Call, limits: Limits) -> list[Any]:
    how = popen.StartOptions("rank", call.take_snapshot(), limits.variables)
    timeout = limits.timeout or math.inf
    deadline, number = time.monotonic() + timeout, 0
    if sys.stdout:
        sys.stdout.flush()  # What a script has printed comes before its ranks' output.
    while True:
        members = group.Group()
        try:
            members.start(limits.nprocs, how, inside.main, (call.uid,), number, limits.max_restarts)
            outcome = _see_through(members, timeout, deadline)
        finally:
            members.close(patience=2)
            roles.current.drain()
        if outcome["state"] != "failed" or number == limits.max_restarts:
            ranks = members.ranks
            pid = ranks[outcome["rank"]].process.pid
            return results.collect(outcome, len(ranks), [r.outcome for r in ranks].__getitem__, pid)
        number += 1
        note = f"xspawn: restarting the ranks ({number} of {limits.max_restarts}).\n"
        notices.say(outcome["report"] + note)
