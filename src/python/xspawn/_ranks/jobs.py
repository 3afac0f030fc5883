"""Jobs, for a notebook or script: starting one, and following it to its results."""

import functools
import math
import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xspawn import _core
from xspawn._base import notices, options, roles
from xspawn._ranks import local, results
from xspawn._ranks.call import Call, Limits
from xspawn._transfer import kept
from xspawn._transfer.model import registry
from xspawn._transfer.receive.restore import Restoration
from xspawn._workers import spawner

if TYPE_CHECKING:
    from xspawn._core import Outcome


def plan_for(title: str, limits: Limits) -> dict[str, Any]:
    return {
        "kind": "function",
        "title": title,
        "nprocs": limits.nprocs,
        "variables": {**spawner.HASH_SEED, **limits.variables},
        "timeout": limits.timeout or 0,
        "max_restarts": limits.max_restarts,
        "grace": limits.grace,
        "python": sys.executable,
        "search_path": [os.path.abspath(path) for path in sys.path if isinstance(path, str)],
        "hang_after": options.get("hang_after"),
        "lost_after": options.get("lost_after"),
    }


def start(call: Call, plan: dict[str, Any], detach: bool) -> _core.JobFolder:
    _core.require_jobs()
    draft = _core.JobDraft()
    try:
        module = kept.write(call.roots, Path(draft.path))
        plan = {**plan, "command": [module.name, call.uid]}
        return draft.start(plan, roles.program("xspawn-job"), detach)
    finally:
        del draft  # Now: a traceback would keep its folder.


def follow(folder: _core.JobFolder) -> "Outcome":
    view = {
        **options.current(),
        "folder": roles.current.workspace["folder"],
        "cell": roles.current.cell,
    }
    follower = _core.Follower(folder, roles.current.relay, view)
    if sys.stdout:
        sys.stdout.flush()
    while (outcome := follower.advance())["state"] in ("", "running"):
        time.sleep(0.05 if outcome["state"] else 0)
    roles.current.drain()
    return outcome


def _finder(folder: _core.JobFolder) -> results.Finding:
    """Finds the definitions in a job's results: the very ones that were sent, else the notebook's
    of the same name, else copies from the job's module."""

    @functools.cache
    def copies() -> Restoration:
        module = os.path.join(folder.path, folder.plan["command"][0])
        return kept.restore_copies(module)

    def find(stored: tuple[str, str]) -> object:
        uid, name = stored
        if (record := registry.by_uid.get(uid)) and record.target() is not None:
            return record.target()
        found: Any = sys.modules["__main__"]
        for part in name.split("."):
            found = getattr(found, "__dict__", {}).get(part)
        is_own = getattr(found, "__qualname__", None) == name and found.__module__ == "__main__"
        return found if is_own else copies().make(uid)

    return find


def _collect(job: _core.JobFolder, outcome: "Outcome") -> list[Any]:
    plan = job.plan

    def read(rank: int) -> bytes | None:
        file, is_due = (
            Path(job.result_of(rank)),
            outcome["state"] == "succeeded" or outcome["has_results"],
        )
        return (
            file.read_bytes() if plan["kind"] == "function" and (is_due or file.exists()) else None
        )

    return results.collect(outcome, plan["nprocs"] * plan["nnodes"], read, finding=_finder(job))


def _await_end(job: _core.JobFolder, timeout: float | None = None) -> "Outcome":
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    while (outcome := job.outcome())["state"] == "running" and time.monotonic() < deadline:
        time.sleep(0.02)
    roles.current.drain()
    return outcome


def stop(job: _core.JobFolder, grace: float | None = None) -> None:
    """An interrupt ends the ranks at once."""
    if job.outcome()["state"] == "running":
        job.request_stop(grace)
    try:
        _await_end(job)
    except KeyboardInterrupt:
        job.request_stop(0)
        raise


def result(job: _core.JobFolder, timeout: float | None) -> list[Any]:
    if (outcome := _await_end(job, timeout))["state"] == "running":
        raise TimeoutError(f"job {job.plan['id']} is still running after {timeout:g} s")
    return _collect(job, outcome)


def wait_for(job: _core.JobFolder) -> list[Any]:
    """For one that is shown already, and that the stop button is to stop."""
    try:
        return result(job, None)
    except KeyboardInterrupt:
        notices.say(local.grace_notice(job.plan["grace"]))
        stop(job)
        raise


def attach(job: _core.JobFolder) -> list[Any]:
    try:
        outcome = follow(job)
    except KeyboardInterrupt:
        name = job.plan["id"]
        notices.say(f"xspawn: job {name} goes on; `xspawn stop {name}` ends it.\n")
        raise
    return _collect(job, outcome)


def see_through(job: _core.JobFolder) -> list[Any]:
    """For a job that is not detached, and so is this call's alone."""
    is_kept = False
    try:
        return _collect(job, follow(job))
    except Exception as error:
        if is_kept := results.NOT_LOADED in vars(error):
            error.add_note(
                f"The job is kept. Mend that, and call xspawn.attach({job.plan['id']!r})."
            )
        raise
    except KeyboardInterrupt:
        notices.say(local.grace_notice(job.plan["grace"]))
        stop(job)
        notices.say(f"xspawn: {job.outcome()['report']}")
        raise
    finally:
        stop(job, 0)
        if not (is_kept or job.plan["name"]):
            job.remove()
