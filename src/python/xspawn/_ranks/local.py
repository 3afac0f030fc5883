"""The ranks of a launch on this host. They are workers, and start from a template like any."""

import math
import sys
from typing import TYPE_CHECKING

from xspawn import _core
from xspawn._base import notices, roles
from xspawn._ranks import group
from xspawn._ranks.call import Limits
from xspawn._ranks.inside import rank as inside
from xspawn._transfer.send.snapshot import Snapshot
from xspawn._workers import interrupts, popen, probes

if TYPE_CHECKING:
    from xspawn._core import Outcome


class HandedOver(BaseException):
    """The kernel is ending, and a keeper sees the ranks through: see src/jobs/keeper.hpp."""


class Run:
    """All attempts of a local launch. Making one starts the ranks.

    `uid` is that of the call in the snapshot.
    """

    def __init__(
        self, uid: str, taken: Snapshot, limits: Limits, job: _core.HostedJob | None
    ) -> None:
        self._job = job
        folder = job.folder if job else None
        self._how = popen.StartOptions("rank", taken, limits.variables)
        self._limits, self._cell = limits, roles.current.cell
        self._name = folder.label if folder else ""
        self._id: str = folder.plan["id"] if folder else ""
        self._arguments = uid, folder.path if folder else "", bool(self._name)
        self._deadline = _core.steady_time() + (limits.timeout or math.inf)
        self._restarts = 0
        self.was_interrupted = False
        self.monitor: _core.Monitor | None = None
        if sys.stdout:
            sys.stdout.flush()  # What a script has printed comes before its ranks' output.
        self._start()

    def _start(self) -> None:
        limits = self._limits
        self.members = group.Group(self._name, self._id, is_apart=bool(self._name or limits.grace))
        self._saved: set[int] = set()  # The ranks whose results are in the job's folder.
        try:
            self.members.start(
                limits.nprocs,
                self._how,
                inside.main,
                self._arguments,
                self._restarts,
                limits.max_restarts,
            )
        except BaseException:
            self.members.close(patience=2)
            raise
        if self._job:
            self._job.begin_attempt([(rank.id, rank.socket.fd) for rank in self.members.ranks])

    def save_results(self) -> None:
        """Put the results that have come into the job's folder."""
        for rank in self.members.ranks:
            if self._job and rank.outcome is not None and rank.number not in self._saved:
                with interrupts.postponed():
                    self._job.keep_result(rank.number, rank.outcome)
                    self._saved.add(rank.number)

    def _is_handed_over(self) -> bool:
        """Tell whether a keeper has taken the ranks over."""
        return self._job is not None and self._job.is_handed_over()

    def _attend_to_job(self, attempt: _core.LocalAttempt, monitor: _core.Monitor) -> None:
        """Bring the job's folder up to date, and pass on a request to stop that it has."""
        if self._is_handed_over():
            raise HandedOver
        if self._job:
            self.save_results()
            self._job.describe(monitor, False)
            if (grace := self._job.folder.asked_grace()) is not None:
                attempt.ask_to_stop(grace)

    def _on_stop_button(self, attempt: _core.LocalAttempt, monitor: _core.Monitor) -> None:
        """Ask the ranks to stop: with their grace at the first press, and at once at the next."""
        grace = 0 if self.was_interrupted else self._limits.grace
        self.was_interrupted = True
        # The session itself shows the stacks of the ranks that the stop button reaches directly.
        is_spared = self._cell in getattr(roles.current, "cell_of_branch", ())
        busy = [rank.id for rank in self.members.ranks if rank.is_at_work]
        if is_spared and busy and (not grace or monitor.has_still_rank()):
            whose = f"job {self._name}" if self._name else "this launch"
            stacks = probes.stacks(busy, brief=True)
            notices.say(f"xspawn: interrupted. The ranks of {whose} were here:\n{stacks}\n")
        attempt.ask_to_stop(grace)
        notices.say(grace_notice(grace))

    def _follow(self) -> "Outcome":
        """Drive one attempt until it has ended, and return its outcome."""
        ranks, limits = self.members.ranks, self._limits
        monitor = group.monitor(ranks, name=self._name)
        self.monitor = monitor
        attempt = _core.LocalAttempt(monitor, limits.timeout or 0, self._deadline, limits.grace)
        is_pressed = False
        while True:
            try:
                if is_pressed:
                    is_pressed = False
                    self._on_stop_button(attempt, monitor)
                ended = self.members.hear(attempt.patience())
                self._attend_to_job(attempt, monitor)
                news = [(rank.ending == "returned", ended[rank.number]) for rank in ranks]
                if outcome := attempt.advance(news):
                    return outcome
                if attempt.releases():
                    self.members.release()
            except KeyboardInterrupt:
                if self._is_handed_over():
                    raise
                if attempt.is_stopping() and self.was_interrupted:
                    monitor.look([rank.ending or "stopped" for rank in ranks], True)
                    raise
                is_pressed = True

    def see_through(self) -> "Outcome":
        """Drive the ranks, restart them as often as is allowed, and return the last outcome."""
        while True:
            try:
                outcome = self._follow()
            finally:
                if self._is_handed_over():  # The relay's refusals then end the attempt too.
                    raise HandedOver from None
                self.members.close(patience=2)
                roles.current.drain()
            most = self._limits.max_restarts
            if outcome["state"] != "failed" or outcome["was_asked"] or self._restarts == most:
                return outcome
            self._restarts += 1
            whose = f" of job {self._name}" if self._name else ""
            note = f"xspawn: restarting the ranks{whose} ({self._restarts} of {most}).\n"
            notices.say(outcome["report"] + note)
            self._start()


def grace_notice(grace: float) -> str:
    if not grace:
        return ""
    return f"xspawn: the ranks have {grace:g} s to return. Stop again to end them at once.\n"
