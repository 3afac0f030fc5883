"""Jobs, for a notebook or script: starting one, and following it to its results."""

import contextlib
import functools
import os
import sys
import time
from pathlib import Path
from typing import Any

from xspawn import _config, _core, _kept
from xspawn._context import here, program
from xspawn._errors import WorkerLost
from xspawn._handles import Job
from xspawn._launch import request, results
from xspawn._launch.call import Call
from xspawn._notebook import export
from xspawn._transfer import registry
from xspawn._transfer.restore import Restoration

_NOT_FAILED = {"timed out": TimeoutError, "stopped": WorkerLost, "lost": WorkerLost}


def start(
    call: Call, title: str, limits: request.Limits, placing: dict[str, Any], detach: bool
) -> Job:
    draft = _core.JobDraft()
    try:
        module = export.write(call.roots, Path(draft.path))
        plan = {
            **placing,
            "kind": "function",
            "title": title,
            "command": [module.name, call.token],
            "nprocs": limits.nprocs,
            "variables": limits.variables,
            "timeout": limits.timeout or 0,
            "max_restarts": limits.max_restarts,
            "python": sys.executable,
            "search_path": [os.path.abspath(path) for path in sys.path if isinstance(path, str)],
            "hang_after": _config.get("hang_after"),
            "lost_after": _config.get("lost_after"),
        }
        return Job(draft.start(plan, program("xspawn-job"), detach).path)
    finally:
        del draft  # Now: a traceback would keep its folder.


def _follow(folder: _core.JobFolder) -> dict[str, Any]:
    view = {**_config.current(), "folder": here.workspace["folder"], "cell": here.cell}
    follower = _core.Follower(folder, here.link, view)
    if sys.stdout:
        sys.stdout.flush()
    while (outcome := follower.advance())["state"] in ("", "running"):
        time.sleep(0.05 if outcome["state"] else 0)
    if here.hub:
        here.hub.drain()
    return outcome


def _finder(folder: _core.JobFolder) -> results.Finding:
    """Finds the definitions in a job's results: the very ones that were sent, else the notebook's
    of the same name, else copies from the job's module."""

    @functools.cache
    def copies() -> Restoration:
        module = os.path.join(folder.path, folder.plan["command"][0])
        return _kept.restore_copies(module)

    def find(stored: tuple[str, str]) -> object:
        token, name = stored
        if (record := registry.by_token.get(token)) and record.target() is not None:
            return record.target()
        found: Any = sys.modules["__main__"]
        for part in name.split("."):
            found = getattr(found, "__dict__", {}).get(part)
        is_own = getattr(found, "__qualname__", None) == name and found.__module__ == "__main__"
        return found if is_own else copies().make(token)

    return find


def _collect(folder: _core.JobFolder, outcome: dict[str, Any]) -> list[Any]:
    plan, find = folder.plan, _finder(folder)
    world = range(plan["nprocs"] * plan["nnodes"])

    def read(rank: int) -> bytes:
        return Path(folder.result_of(rank)).read_bytes()

    if outcome["state"] == "succeeded":
        has_results = plan["kind"] == "function"
        return [
            results.load_value(read(rank), rank, find) if has_results else None for rank in world
        ]
    if sort := _NOT_FAILED.get(outcome["state"]):
        raise results.with_report(sort, outcome["headline"], outcome["report"])
    if outcome["rank"] < 0:
        raise results.with_report(RuntimeError, outcome["headline"], outcome["report"])
    data = None
    with contextlib.suppress(OSError):
        data = read(outcome["rank"])
    raise results.to_raise(data, outcome, find)


def attach(job: Job) -> list[Any]:
    request.ensure_session()
    folder = _core.JobFolder(job.folder)
    try:
        outcome = _follow(folder)
    except KeyboardInterrupt:
        here.emit("print", text=f"xspawn: job {job.id} goes on; `xspawn stop {job.id}` ends it.\n")
        raise
    return _collect(folder, outcome)


def see_through(job: Job) -> list[Any]:
    """For a job that is not detached, and so is this call's alone."""
    folder = _core.JobFolder(job.folder)
    try:
        return _collect(folder, _follow(folder))
    except KeyboardInterrupt:
        job.stop()
        here.emit("print", text=f"xspawn: {folder.outcome()['report']}")
        raise
    finally:
        job.stop()
        folder.remove()
