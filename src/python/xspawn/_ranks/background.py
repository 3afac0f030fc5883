"""Launches with wait=False. A thread sees each through, and shows it in the cell that made it."""

import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing import util
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xspawn import _core
from xspawn._base import notices, roles
from xspawn._os.this import system
from xspawn._ranks import jobs, local
from xspawn._ranks.call import Call, Limits

if TYPE_CHECKING:
    from xspawn._core import Outcome

_running: dict[threading.Thread, _core.JobFolder] = {}
system.after_fork(_running.clear)


def _end_with_the_kernel() -> None:
    for folder in list(_running.values()):
        folder.request_stop(0)
    deadline = time.monotonic() + 1.5
    for thread in list(_running):
        thread.join(max(deadline - time.monotonic(), 0))


def _in_thread(
    folder: _core.JobFolder, cell: int, work: Callable[[], "Outcome"], reports_end: bool = True
) -> None:
    def run() -> None:
        with roles.working_for(cell):
            try:
                outcome = work()
                if reports_end and outcome["state"] != "succeeded":
                    title = folder.plan["name"] or folder.plan["id"]
                    notices.say(f"xspawn: job {title}: {outcome['state']}.\n{outcome['report']}")
            finally:
                del _running[thread]

    thread = threading.Thread(target=run, name="xspawn-job", daemon=True)
    if not _running:
        util.Finalize(None, _end_with_the_kernel, exitpriority=1)
    _running[thread] = folder
    thread.start()


def follow(folder: _core.JobFolder) -> _core.JobFolder:
    """For a job that has a supervisor."""
    _in_thread(folder, roles.current.branch(), lambda: jobs.follow(folder))
    return folder


def _see_through(run: local.Run, hosted: _core.HostedJob) -> "Outcome":
    folder = hosted.folder

    def attend(monitor: _core.Monitor) -> float | None:
        hosted.describe(monitor, False)
        return folder.asked_grace()

    run.attend = attend
    try:
        outcome = run.see_through()
        for rank in run.members.ranks:
            if rank.outcome is not None:
                Path(folder.result_of(rank.number)).write_bytes(rank.outcome)
        hosted.describe(run.monitor, True)
    except Exception as error:  # Such as a full disk.
        text = f"the job could not go on: {error}"
        failed: Any = {"state": "failed", "exit_code": 1, "headline": text}
        failed["report"] = f"{text}\n{traceback.format_exc()}"
        outcome = failed
    hosted.conclude(outcome)
    return outcome


def start(
    call: Call, plan: dict[str, Any], limits: Limits, reports_end: bool = True
) -> _core.JobFolder:
    host = roles.current
    assert isinstance(host, roles.Host)
    cell = host.branch()
    hosted = _core.HostedJob(plan, host.loop, cell)
    folder = hosted.folder
    try:
        with roles.working_for(cell):
            run = local.Run(call, limits, plan["name"] or folder.plan["id"])
    except BaseException:
        nothing: Any = {"state": "stopped"}
        hosted.conclude(nothing)
        folder.remove()
        raise
    _in_thread(folder, cell, lambda: _see_through(run, hosted), reports_end)
    return folder
