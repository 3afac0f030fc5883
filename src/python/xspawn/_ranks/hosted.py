"""A launch on this host, for whose folder this process does what a supervisor would."""

import contextlib
import threading
import time
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xspawn import _core
from xspawn._base import notices, roles
from xspawn._ranks import fixed, held, jobs, local, result_classes, results
from xspawn._ranks.call import Call, Limits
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
    outcome: Any = {"state": state, "exit_code": 1, "headline": headline}
    outcome.update(report=f"{headline}\n{details}", rank=-1, has_results=False, unsaved="")
    return outcome  # type: ignore[no-any-return]


def _save_when_there_is_room(run: held.HeldRun) -> None:
    while run.hosted and not run.hosted.catch_up():
        time.sleep(0.5)


class HostedRun:
    """Its ranks have started once it is made.

    A worker's own launch has no folder. Nor has a launch that is not listed, if the disk is full.
    """

    def __init__(self, call: Call, plan: dict[str, Any], limits: Limits) -> None:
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
        held.latest[:] = [self.held] if self.held else []

    def _make_folder(
        self, call: Call, taken: Snapshot, plan: dict[str, Any], is_listed: bool
    ) -> None:
        if not isinstance(host := roles.current, roles.Host):
            return
        with contextlib.suppress(*(() if is_listed else (OSError,))):
            parent = "" if is_listed else held.unlisted_folder()
            self._hosted = hosted = _core.HostedJob(plan, host.loop, host.cell, parent)
            self.held = held.HeldRun(hosted.folder, hosted, _classes_in(taken))
            if plan["grace"]:
                hosted.name_keeper(roles.program("xspawn-job"))
            if is_listed or plan["max_restarts"]:
                fixed.write(Path(hosted.folder.path), taken.possible_imports)
            cells = restore.load(taken.path).manifest.source
            jobs.keep_source(Path(hosted.folder.path), call.function, cells)

    def _conclude(self, outcome: "Outcome") -> None:
        if not (self._hosted and self.held):
            return
        with interrupts.postponed():
            self.run.keep_results()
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

    def wait(self) -> list[Any]:
        """See the run through in this thread, and return its results."""
        outcome, folder = self.see_through(), self.held.folder if self.held else None
        ranks = self.run.members.ranks
        read = [rank.outcome for rank in ranks].__getitem__
        if self.run.was_interrupted:
            is_news = outcome["state"] == "failed" or (self.branch and not outcome["has_results"])
            notices.say(outcome["report"] if is_news else "")
            notices.say(jobs.pointer(outcome, len(ranks), read) if folder else "")
            raise KeyboardInterrupt
        pid = ranks[outcome["rank"]].process.pid
        if folder is None:
            return results.collect(outcome, len(ranks), read, pid)
        return jobs.hand_back(outcome, len(ranks), read, result_classes.Finder(folder), pid)
