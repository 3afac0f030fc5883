"""Jobs, for a notebook or script: starting one, and following it to its results."""

import functools
import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xspawn import _core
from xspawn._base import notices, options, roles
from xspawn._ranks import results
from xspawn._ranks.call import Call, Limits
from xspawn._transfer import kept, registry
from xspawn._transfer.restore import Restoration
from xspawn._workers import spawner

if TYPE_CHECKING:
    from xspawn._core import Outcome


def start(
    call: Call, title: str, limits: Limits, placing: dict[str, Any], detach: bool
) -> _core.JobFolder:
    draft = _core.JobDraft()
    try:
        module = kept.write(call.roots, Path(draft.path))
        plan = {
            **placing,
            "kind": "function",
            "title": title,
            "command": [module.name, call.uid],
            "nprocs": limits.nprocs,
            "variables": {**spawner.HASH_SEED, **limits.variables},
            "timeout": limits.timeout or 0,
            "max_restarts": limits.max_restarts,
            "python": sys.executable,
            "search_path": [os.path.abspath(path) for path in sys.path if isinstance(path, str)],
            "hang_after": options.get("hang_after"),
            "lost_after": options.get("lost_after"),
        }
        return draft.start(plan, roles.program("xspawn-job"), detach)
    finally:
        del draft  # Now: a traceback would keep its folder.


def _follow(folder: _core.JobFolder) -> "Outcome":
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
        file, is_due = Path(job.result_of(rank)), outcome["state"] == "succeeded"
        return (
            file.read_bytes() if plan["kind"] == "function" and (is_due or file.exists()) else None
        )

    return results.collect(outcome, plan["nprocs"] * plan["nnodes"], read, finding=_finder(job))


def stop(job: _core.JobFolder) -> None:
    if job.outcome()["state"] == "running":
        job.request_stop()
    while job.outcome()["state"] == "running":
        time.sleep(0.05)


def attach(job: _core.JobFolder) -> list[Any]:
    try:
        outcome = _follow(job)
    except KeyboardInterrupt:
        name = job.plan["id"]
        notices.say(f"xspawn: job {name} goes on; `xspawn stop {name}` ends it.\n")
        raise
    return _collect(job, outcome)


def see_through(job: _core.JobFolder) -> list[Any]:
    """For a job that is not detached, and so is this call's alone."""
    try:
        return _collect(job, _follow(job))
    except KeyboardInterrupt:
        stop(job)
        notices.say(f"xspawn: {job.outcome()['report']}")
        raise
    finally:
        stop(job)
        job.remove()
