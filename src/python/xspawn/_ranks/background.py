"""Runs with `wait=False`. A thread follows each, and shows it in the cell that started it."""

import contextlib
import threading
import time
from collections.abc import Callable
from multiprocessing import util
from typing import Protocol

from xspawn import _core
from xspawn._base import notices, roles
from xspawn._os.this import system
from xspawn._ranks import held, jobs

_running: dict[threading.Thread, _core.JobFolder] = {}
system.after_fork(_running.clear)


class Hosted(Protocol):
    """A launch or a map that this process runs itself."""

    held: held.HeldRun | None
    branch: int | None

    def see_through(self) -> object: ...


def _end_with_the_kernel() -> None:
    """Ask the background runs to stop, and give their threads a moment to finish."""
    for folder in list(_running.values()):
        folder.request_stop(None)
    deadline = time.monotonic() + 1.5
    for thread in list(_running):
        thread.join(max(deadline - time.monotonic(), 0))


def _in_thread(folder: _core.JobFolder, cell: int | None, work: Callable[[], object]) -> None:
    """Call `work` in a new thread whose output goes to `cell`, and report a bad outcome there."""

    def run() -> None:
        with roles.working_for(cell):
            try:
                # The job's outcome reports these errors, unless a keeper has taken the job over.
                with contextlib.suppress(Exception, KeyboardInterrupt):
                    work()
                if (outcome := folder.outcome())["state"] not in ("succeeded", "running"):
                    notices.say(
                        f"xspawn: job {folder.label}: {outcome['state']}.\n{outcome['report']}"
                    )
            finally:
                del _running[thread]

    thread = threading.Thread(target=run, name="xspawn-job", daemon=True)
    if not _running:
        util.Finalize(None, _end_with_the_kernel, exitpriority=1)
    _running[thread] = folder
    thread.start()


def follow(folder: _core.JobFolder) -> _core.JobFolder:
    """Follow a job that has a supervisor in the background, and return its folder."""
    with roles.working_for(cell := roles.current.branch()):
        follower = jobs.follower_of(folder, in_background=True)
    _in_thread(folder, cell, lambda: jobs.follow(follower))
    return folder


def see_through(run: Hosted) -> _core.JobFolder:
    """Drive a run that this process hosts in the background, and return its folder."""
    assert run.held
    _in_thread(run.held.folder, run.branch, run.see_through)
    return run.held.folder
