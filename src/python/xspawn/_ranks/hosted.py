"""A launch on this host, for which this process writes the folder as a supervisor would."""

import threading
import time
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, cast

from xspawn import _core
from xspawn._base import notices, roles
from xspawn._ranks import fixed, held, jobs, local, result_classes, results
from xspawn._ranks.call import Limits, SendableCall
from xspawn._transfer.model import registry
from xspawn._transfer.model.classes import CLASS
from xspawn._transfer.receive import restore
from xspawn._transfer.send.snapshot import Snapshot
from xspawn._workers import interrupts

if TYPE_CHECKING:
    from xspawn._core import Outcome


def _classes_in(taken: Snapshot) -> list[type]:
    records = (registry.by_uid.get(uid) for uid in taken.uids)
    return [record.target() for record in records if record and record.kind is CLASS]


def outcome_without_ranks(state: str, headline: str, details: str = "") -> "Outcome":
    """Return the outcome of a run that has ended for a reason that lies in none of its ranks."""
    outcome = {
        "state": state,
        "exit_code": 1,
        "headline": headline,
        "report": f"{headline}\n{details}",
        "rank": -1,
        "has_results": False,
        "unsaved": "",
    }
    return cast("Outcome", outcome)


def _save_when_there_is_room(run: held.HeldRun) -> None:
    while run.hosted and not run.hosted.catch_up():
        time.sleep(0.5)


class HostedRun:
    """A local launch together with its folder. Making one starts the ranks.

    A worker's own launch has no folder. Nor has a launch that is not listed, if the disk is full.
    """

    def __init__(self, call: SendableCall, plan: "_core.JobPlan", limits: Limits) -> None:
        is_listed = roles.is_host() and bool(plan["name"] or plan["in_background"])
        # The stop button must reach these ranks only by way of this object.
        self.branch = roles.current.branch() if is_listed or limits.grace else None
        self.held: held.HeldRun | None = None
        self._hosted: _core.HostedJob | None = None
        with roles.working_for(self.branch):
            taken = call.take_snapshot()
            try:
                self._make_folder(call, taken, plan, is_listed)
                self.run = local.Run(call.uid, taken, limits, self._hosted)
            except BaseException:
                if self._hosted:
                    self._hosted.conclude(outcome_without_ranks("stopped", "it did not start"))
                    self._hosted.folder.remove()
                raise
        held.latest = self.held

    def _make_folder(
        self, call: SendableCall, taken: Snapshot, plan: "_core.JobPlan", is_listed: bool
    ) -> None:
        if not isinstance(host := roles.current, roles.Host):
            return
        try:
            parent = "" if is_listed else held.unlisted_folder()
            hosted = _core.HostedJob(plan, host.loop, host.cell, parent)
            self._hosted = hosted
            self.held = held.HeldRun(hosted.folder, hosted, _classes_in(taken))
            if plan["grace"]:
                hosted.name_keeper(roles.program("xspawn-job"))
            if is_listed or plan["max_restarts"]:
                fixed.write(Path(hosted.folder.path), taken.possible_imports)
            cells = restore.load(taken.path).manifest.source
            jobs.keep_source(Path(hosted.folder.path), call.function, cells)
        except OSError:
            if is_listed:
                raise

    def _conclude(self, outcome: "Outcome") -> None:
        """Write the results and the outcome. On a full disk, a thread goes on trying."""
        if not (self._hosted and self.held):
            return
        with interrupts.postponed():
            self.run.save_results()
            if self.run.monitor:
                self._hosted.describe(self.run.monitor, True)
            self._hosted.conclude(outcome)
        if self.held.folder.label and not self._hosted.catch_up():
            notices.say(jobs.unsaved_notice(self.held.folder))
            saving = threading.Thread(
                target=_save_when_there_is_room, args=[self.held], daemon=True
            )
            saving.start()

    def see_through(self) -> "Outcome":
        """Drive the ranks until the run has ended, record its outcome, and return that."""
        outcome = outcome_without_ranks("stopped", "the ranks were stopped")
        try:
            with roles.working_for(self.branch):
                outcome = self.run.see_through()
        except local.HandedOver:
            raise KeyboardInterrupt from None
        except Exception as error:
            headline = f"the job could not go on: {error}"
            outcome = outcome_without_ranks("failed", headline, traceback.format_exc())
            raise
        finally:
            self._conclude(outcome)
        return outcome

    def wait(self) -> list[object]:
        """See the run through in this thread, and return its results."""
        outcome = self.see_through()
        folder = self.held.folder if self.held else None
        ranks = self.run.members.ranks
        sent = [rank.outcome for rank in ranks]

        def read(number: int) -> bytes | None:
            return sent[number]

        if self.run.was_interrupted:
            is_news = outcome["state"] == "failed" or (self.branch and not outcome["has_results"])
            if is_news:
                notices.say(outcome["report"])
            if folder:
                notices.say(jobs.pointer_to_results(outcome, len(ranks), read))
            raise KeyboardInterrupt
        pid = ranks[outcome["rank"]].process.pid
        if folder is None:
            return results.collect(outcome, len(ranks), read, pid)
        return jobs.hand_back(outcome, len(ranks), read, result_classes.Finder(folder), pid)
