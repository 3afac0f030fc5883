"""A map that runs on this host, with this process in the place of a job's supervisor."""

import contextlib
import os
import shutil
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from xspawn import _core
from xspawn._base import notices, options, roles
from xspawn._maps import crew, intake, items, scheduler, uses
from xspawn._maps.inside import worker as inside
from xspawn._maps.plan import MapPlan
from xspawn._ranks import fixed, held, hosted, jobs
from xspawn._ranks.call import SendableCall
from xspawn._ranks.item_results import ItemResults
from xspawn._ranks.result_classes import Finder
from xspawn._transfer.model import origin
from xspawn._transfer.model.classes import CLASS
from xspawn._transfer.send import snapshot
from xspawn._workers import interrupts, probes, starts, traces

if TYPE_CHECKING:
    from xspawn._core import Outcome

_SHOW_AFTER = 1.0  # The progress line appears after this many seconds.


def _save_when_there_is_room(writer: _core.ItemWriter, job: _core.HostedJob) -> None:
    while os.path.isdir(job.folder.path) and not (writer.catch_up() and job.catch_up()):
        time.sleep(0.5)


class HostedMap:
    """One run of a map on this host. The constructor starts the workers.

    A map that is called inside a worker has a folder, but no job.
    """

    def __init__(
        self,
        function: Callable[[object], object],
        given: Iterable[object],
        plan: MapPlan,
        job_plan: "_core.JobPlan",
        devices: list[str],
    ) -> None:
        self._plan, self._name = plan, job_plan["name"]
        self._is_listed = bool(self._name or job_plan["in_background"])
        # The stop button must reach these workers only by way of this object.
        self.branch = roles.current.branch() if self._is_listed or plan.grace else None
        self._cell = self.branch or roles.current.cell
        self.held: held.HeldRun | None = None
        self._job: _core.HostedJob | None = None
        self._scheduler: scheduler.Scheduler | None = None
        self._call: SendableCall | None = None
        self._trays: list[str] = []
        self._folder = ""
        self._was_interrupted = self._is_shown = False
        with roles.working_for(self.branch):
            self._intake = intake.Intake(function, given, plan, self._name)
            try:
                self._start(function, job_plan, devices)
            except BaseException:
                self._abandon()
                raise
        held.latest = self.held

    def _make_folder(self, job_plan: "_core.JobPlan") -> None:
        if not isinstance(host := roles.current, roles.Host):
            self._folder = tempfile.mkdtemp(prefix="map", dir=host.workspace["folder"])
        else:
            parent = "" if self._is_listed else held.unlisted_folder()
            self._job = _core.HostedJob(job_plan, host.loop, host.cell, parent)
            self._folder = self._job.folder.path
        self._writer = _core.ItemWriter(self._folder)
        self._run_id = os.path.basename(self._folder)

    def _start(
        self, function: Callable[[object], object], job_plan: "_core.JobPlan", devices: list[str]
    ) -> None:
        """Fill the map's folder, and start the workers unless no item needs computing."""
        feed, is_in_background = self._intake.feed, job_plan["in_background"]
        kind = crew.kind_for(self._plan)
        self._make_folder(job_plan)
        self._intake.enter(self._folder, self._writer, keeps_loaded=not is_in_background)
        count = self._intake.workers_needed()
        held_items: Iterable[object] = ()
        if is_in_background and isinstance(feed, items.SequenceFeed):
            held_items = feed.freeze()
        self._call = call = SendableCall(function, held_items, {})
        start = crew.choose_start(call, self._plan, kind) if count else None
        self._keep_code(function)
        self._intake.announce()
        intake.replay(self._intake.earlier_reports)
        self._began = time.monotonic()
        self._progress = _core.MapProgress(feed.reused, _core.steady_time())
        if start is None:
            return
        self._trays = [self._writer.make_tray(slot) for slot in range(count)]
        folder = self._folder if self._job else ""
        threads = self._plan.threads_of_each(count)
        order = inside.MapOrder(
            call.uid,
            self._plan,
            threads,
            self._trays,
            self._run_id,
            folder,
            uses.own_file(self._folder),
            keeps_classes=self._is_listed,
        )
        if sys.stdout:
            sys.stdout.flush()  # What a script has printed comes before its workers' output.
        workers = crew.Crew(start, order, devices)
        self._scheduler = scheduler.Scheduler(feed, workers, self._trays, self._plan, self)
        # This closes the writer's files, which would make each fork slower.
        self._writer.catch_up()
        workers.start(count)

    def _keep_code(self, function: Callable[[object], object]) -> None:
        """Put the code that the function reaches into the job's folder, and hold its classes."""
        if not self._job:
            return
        found = starts.survey([function])
        classes = [each.target() for each in found.records.values() if each.kind is CLASS]
        self.held = held.HeldRun(self._job.folder, self._job, classes, self._writer)
        if self._is_listed:
            fixed.write(Path(self._folder), found.possible_imports())
        locations = list(snapshot.locations_in(found).values())
        cells = origin.current.write_source(locations)[0] if locations else ""
        jobs.keep_source(Path(self._folder), function, cells)

    def _abandon(self) -> None:
        """Clean up after a start that has failed."""
        if self._scheduler:
            self._scheduler.close()
        if self._job:
            self._job.conclude(hosted.outcome_without_ranks("stopped", "it did not start"))
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def keep(self, ended: _core.RecordBatch) -> None:
        self._writer.add_results(ended)

    def show(self, progress: scheduler.Progress) -> None:
        if time.monotonic() - self._began < _SHOW_AFTER:
            return
        line = self._progress.line(*progress)
        if self._job:
            self._job.describe_map(line)
            if options.get("progress"):
                self._draw(f"{self._name}: {line}" if self._name else line)

    def _draw(self, line: str) -> None:
        self._is_shown = True
        roles.current.relay.post(self._cell, _core.Event.progress(self._run_id, line, False))

    def asked_grace(self) -> float | None:
        if roles.current.is_cancelled(self._cell):
            return 0
        return self._job.folder.asked_grace() if self._job else None

    def _on_stop_button(self, queue: scheduler.Scheduler) -> None:
        """Stop the map. Only the first press of the button gives running items their grace."""
        is_ending = roles.is_host() and roles.current.relay.is_ending()
        grace = 0 if self._was_interrupted or is_ending else self._plan.grace
        self._was_interrupted = True
        queue.ask_to_stop(grace)
        if grace:
            notices.say(
                f"xspawn: the running items have {grace:g} s to return. "
                "Stop again to end them at once.\n"
            )
        elif self.branch and (busy := queue.busy_workers()):
            # The session shows stacks only for the workers that the stop button reaches directly,
            # which those of a branch are not.
            stacks = probes.stacks(busy, brief=True)
            notices.say(f"xspawn: interrupted. The map's workers were here:\n{stacks}\n")

    def _run(self, queue: scheduler.Scheduler) -> "Outcome":
        """Run the scheduler to its end, and turn each KeyboardInterrupt into a request to stop."""
        is_pressed = False
        while True:
            try:
                if is_pressed:
                    is_pressed = False
                    self._on_stop_button(queue)
                queue.run()
                break
            except KeyboardInterrupt:
                is_pressed = True
        if queue.is_stopping:
            return hosted.outcome_without_ranks("stopped", "the map was stopped")
        if isinstance(feed := self._intake.feed, items.StreamFeed) and feed.error:
            raise feed.error
        return hosted.outcome_without_ranks("succeeded", "")

    def _conclude(self, of_workers: "Outcome") -> "Outcome":
        """Save the results, and return the map's outcome given that of its workers."""
        if self._is_shown:
            self._draw("")
        self._intake.end_stream()
        # The log now has all that the trays had, unless the disk is full.
        if is_saved := self._writer.catch_up():
            for path in self._trays:
                with contextlib.suppress(OSError):
                    os.remove(path)
        self._table = _core.ItemTable(self._writer)
        outcome = self._table.conclude(of_workers)
        if self._job:
            roles.current.drain()
            self._job.describe_map("")
            self._job.conclude(outcome)
            if self._is_listed and not (is_saved and self._job.catch_up()):
                notices.say(
                    "xspawn: the disk is full. This kernel holds the map's results, and saves "
                    f"them once there is room in {self._folder}.\n"
                )
                work = self._writer, self._job
                threading.Thread(target=_save_when_there_is_room, args=work, daemon=True).start()
        return outcome

    def see_through(self) -> "Outcome":
        """Run the map to its end, close its workers, and return its outcome."""
        of_workers = hosted.outcome_without_ranks("stopped", "the map was stopped")
        with roles.working_for(self.branch):
            try:
                try:
                    if self._scheduler:
                        of_workers = self._run(self._scheduler)
                    else:
                        of_workers = hosted.outcome_without_ranks("succeeded", "")
                finally:
                    if self._scheduler:
                        self._scheduler.close()
            except Exception as error:
                headline = f"the map could not go on: {type(error).__name__}: {error}"
                details = getattr(error, traces.REPORT, "") or traceback.format_exc()
                of_workers = hosted.outcome_without_ranks("failed", headline, details)
                raise
            finally:
                with interrupts.postponed():
                    self._scheduler = self._call = None
                    self.outcome = self._conclude(of_workers)
        return self.outcome

    def wait(self) -> list[object]:
        """Run the map to its end in this thread, and return its results."""
        try:
            outcome = self.see_through()
            if self._was_interrupted:
                raise KeyboardInterrupt
            found = ItemResults(self._table, Finder(self._job.folder) if self._job else None)
            found.loaded = self._intake.loaded
        except BaseException:
            self._point_to_results()
            raise
        finally:
            if not self._job:
                shutil.rmtree(self._folder, ignore_errors=True)
        return found.collect(outcome)

    def _point_to_results(self) -> None:
        """Tell the user where to find the results of a map that has failed or was stopped."""
        if self._job and (outcome := self._job.folder.outcome())["state"] != "running":
            notices.say(jobs.pointer_to_items(outcome))
