"""xspawn.launch on this host: the ranks are workers, and start as warm as any."""

import math
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from xspawn import _core
from xspawn._base import notices, roles
from xspawn._ranks import group, results
from xspawn._ranks.call import Call, Limits
from xspawn._ranks.inside import rank as inside
from xspawn._workers import popen

if TYPE_CHECKING:
    from xspawn._core import Outcome


class Run:
    """Its ranks have started once it is made. `name` goes before their labels."""

    def __init__(self, call: Call, limits: Limits, name: str = "") -> None:
        self._how = popen.StartOptions("rank", call.take_snapshot(), limits.variables)
        self._uid, self._limits, self._name = call.uid, limits, name
        self._deadline = _core.steady_time() + (limits.timeout or math.inf)
        self._restarts = 0
        self.was_interrupted = False
        # Called between looks at the ranks. It gives a grace if they are to stop.
        self.attend: Callable[[_core.Monitor], float | None] = lambda monitor: None
        if sys.stdout:
            sys.stdout.flush()  # What a script has printed comes before its ranks' output.
        self._start()

    def _start(self) -> None:
        self.members, limits = group.Group(self._name), self._limits
        try:
            self.members.start(
                limits.nprocs,
                self._how,
                inside.main,
                (self._uid,),
                self._restarts,
                limits.max_restarts,
            )
        except BaseException:
            self.members.close(patience=2)
            raise

    def _on_stop_button(self, attempt: _core.LocalAttempt) -> None:
        grace = 0 if self.was_interrupted else self._limits.grace
        self.was_interrupted = True
        attempt.ask_to_stop(grace)
        notices.say(grace_notice(grace))

    def _follow(self) -> "Outcome":
        ranks, limits = self.members.ranks, self._limits
        self.monitor = monitor = group.monitor(ranks, name=self._name)
        attempt = _core.LocalAttempt(monitor, limits.timeout or 0, self._deadline, limits.grace)
        while True:
            try:
                ended = self.members.hear(attempt.patience())
                if (grace := self.attend(monitor)) is not None:
                    attempt.ask_to_stop(grace)
                news = [(rank.ending == "returned", ended[rank.number]) for rank in ranks]
                if outcome := attempt.advance(news):
                    return outcome
                if attempt.releases():
                    self.members.release()
            except KeyboardInterrupt:
                if attempt.is_stopping() and self.was_interrupted:
                    monitor.look([rank.ending or "stopped" for rank in ranks], True)
                    raise
                self._on_stop_button(attempt)

    def see_through(self) -> "Outcome":
        while True:
            try:
                outcome = self._follow()
            finally:
                self.members.close(patience=2)
                roles.current.drain()
            most = self._limits.max_restarts
            if outcome["state"] != "failed" or outcome["was_asked"] or self._restarts == most:
                return outcome
            self._restarts += 1
            note = f"xspawn: restarting the ranks ({self._restarts} of {most}).\n"
            notices.say(outcome["report"] + note)
            self._start()


def grace_notice(grace: float) -> str:
    text = f"xspawn: the ranks have {grace:g} s to return. Stop again to end them at once.\n"
    return text if grace else ""


def run(call: Call, limits: Limits) -> list[Any]:
    # With a grace, the stop button must reach the ranks only by way of this call.
    with roles.working_for(roles.current.branch() if limits.grace else None):
        running = Run(call, limits)
        outcome = running.see_through()
    if running.was_interrupted:
        notices.say(outcome["report"] if outcome["state"] == "failed" else "")
        raise KeyboardInterrupt
    ranks = running.members.ranks
    pid = ranks[outcome["rank"]].process.pid
    return results.collect(outcome, len(ranks), [r.outcome for r in ranks].__getitem__, pid)
