"""Starting a job from a notebook or a script, and following it to its results."""

import contextlib
import inspect
import math
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from xspawn import _core
from xspawn._base import imports, notices, options, roles, sources
from xspawn._ranks import fixed, gathering, held, local, results
from xspawn._ranks.call import Limits, SendableCall
from xspawn._ranks.item_results import ItemResults
from xspawn._ranks.result_classes import Finder
from xspawn._transfer import kept
from xspawn._transfer.send.capture import Capture
from xspawn._workers import spawner

if TYPE_CHECKING:
    from xspawn._core import Outcome

# A reader takes a rank's number, and returns the bytes that the rank has sent back, if any.
Reader = Callable[[int], bytes | None]


def plan_for(title: str, limits: Limits) -> "_core.JobPlan":
    """Return the part of a job's plan that launches and maps share. See src/jobs/job.hpp."""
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


def keep_source(folder: Path, function: object, cells: str) -> None:
    """Write the run's code: the extracted file `cells`, and any file of the function's own."""
    texts = []
    if cells:
        with contextlib.suppress(OSError):
            texts.append(Path(cells).read_text(encoding="utf-8", errors="replace"))
    with contextlib.suppress(Exception):
        plain = inspect.unwrap(getattr(function, "func", function))  # type: ignore[arg-type]
        file = plain.__code__.co_filename
        if imports.is_local_file(file) and file == plain.__globals__.get("__file__"):
            texts.append(f"# {file}\n{sources.text_of(file)}")
    (folder / _core.SOURCE_FILE).write_text("\n".join(texts), encoding="utf-8")


def source_of(job: _core.JobFolder) -> str:
    """Return a job's code. The folders of older jobs have it only in their extracted module."""
    module = job.plan["command"][:1] if job.plan["kind"] == "function" else []
    for folder in (Path(job.path), Path(job.path, *module)):
        with contextlib.suppress(FileNotFoundError):
            return (folder / _core.SOURCE_FILE).read_text(encoding="utf-8", errors="replace")
    return ""


def start(call: SendableCall, plan: "_core.JobPlan", detach: bool) -> _core.JobFolder:
    _core.require_jobs()
    return start_in(_core.JobDraft(), call, plan, detach)


def start_in(
    draft: _core.JobDraft,
    call: SendableCall,
    plan: "_core.JobPlan",
    detach: bool,
    check: Callable[[Capture], None] = lambda found: None,
) -> _core.JobFolder:
    """Write the call into the draft's folder, and start the job's supervisor.

    `check` is called once it is known what the call reaches, and may refuse the job by raising.
    """
    folder = Path(draft.path)

    def on_capture(found: Capture) -> None:
        check(found)
        fixed.write(folder, found.possible_imports())

    try:
        module = kept.write(call.roots, folder, on_capture=on_capture)
        keep_source(folder, call.function, str(module / _core.SOURCE_FILE))
        plan = {**plan, "command": [module.name, call.uid]}
        if plan["nnodes"] > 1:  # A host that joins has an environment of its own.
            plan["variables"] = {**fixed.variables_set_here(), **plan["variables"]}
        job = draft.start(plan, roles.program("xspawn-job"), detach)
    finally:
        # A traceback would otherwise keep the draft alive, and with it the draft's folder.
        del draft
    held.latest = held.HeldRun(job)
    return job


def follower_of(folder: _core.JobFolder, in_background: bool = False) -> _core.Follower:
    """Return a follower that shows the job's output in the current cell."""
    view = {
        **options.current(),
        "folder": roles.current.workspace["folder"],
        "cell": roles.current.cell,
        "in_background": in_background,
    }
    if sys.stdout:
        sys.stdout.flush()
    return _core.Follower(folder, roles.current.relay, view)


def follow(follower: _core.Follower) -> "Outcome":
    """Show a job's output until the job has ended, and return its outcome."""
    while (outcome := follower.advance())["state"] in ("", "running"):
        time.sleep(0.05 if outcome["state"] else 0)
    roles.current.drain()
    return outcome


def unsaved_notice(job: _core.JobFolder) -> str:
    """Return the last line of the job's report if the disk was too full for it, and else ""."""
    outcome = job.outcome()
    return outcome["report"].splitlines(keepends=True)[-1] if outcome["unsaved"] else ""


def _world_size(job: _core.JobFolder) -> int:
    plan = job.plan
    return int(plan["nprocs"] * plan["nnodes"])


def _reader_for(job: _core.JobFolder, outcome: "Outcome") -> Reader:
    are_all_due = outcome["state"] == "succeeded" or outcome["has_results"]
    run = held.find(job.path)
    hosted = run.hosted if run else None
    is_function = job.plan["kind"] == "function"

    def read(rank: int) -> bytes | None:
        if hosted and (data := hosted.unsaved_result(rank)) is not None:
            return data
        if not hosted and "results" in outcome["unsaved"] and are_all_due:
            error = OSError(unsaved_notice(job).removeprefix("xspawn: ").strip())
            vars(error)[results.NOT_LOADED] = True
            raise error
        file = Path(job.result_of(rank))
        if is_function and (are_all_due or file.exists()):
            return file.read_bytes()
        return None

    return read


def _show_scheduler_log(job: _core.JobFolder, outcome: "Outcome") -> None:
    """Show the end of the log of MindSpore's scheduler, if the job has failed and has one."""
    log = Path(job.path, results.SCHEDULER_LOG)
    if outcome["state"] == "failed" and log.exists() and log.stat().st_size:
        lines = log.read_text(encoding="utf-8", errors="replace").splitlines(keepends=True)
        notices.say(f"xspawn: the scheduler's log ends with:\n{''.join(lines[-5:])}\n")


def _collect(job: _core.JobFolder, outcome: "Outcome") -> list[object]:
    if job.plan["is_map"]:
        return ItemResults.of_job(job).collect(outcome)
    _show_scheduler_log(job, outcome)
    return results.collect(
        outcome, _world_size(job), _reader_for(job, outcome), finding=Finder(job)
    )


def returned(job: _core.JobFolder) -> dict[int, object]:
    """Return the results of the ranks that have returned, whatever became of the others."""
    if job.plan["is_map"]:
        return ItemResults.of_job(job).by_index()
    if (outcome := job.outcome())["state"] == "running":
        return {}
    read, finder = _reader_for(job, outcome), Finder(job)
    sent = list(map(read, range(_world_size(job))))
    with gathering.together(sent, is_strict=False):
        return {
            rank: results.load_value(data, rank, finder)
            for rank, data in enumerate(sent)
            if data and results.is_value(data)
        }


def pointer_to_results(outcome: "Outcome", world: int, read: Reader) -> str:
    """Return the line that tells where the results are, for a launch that cannot return them."""
    try:
        sent = {n: data for n in range(world) if (data := read(n)) and results.is_value(data)}
    except OSError:  # The outcome's report tells of the full disk.
        return ""
    if all(map(results.is_none, sent.values())):
        return ""
    if outcome["has_results"]:
        return "xspawn: the results are not lost: xspawn.last().result() returns them.\n"
    names = _core.names_of([f"rank {rank}" for rank in sent])
    return f"xspawn: xspawn.last().results has what {names} returned.\n"


def pointer_to_items(outcome: "Outcome") -> str:
    """Return the lines that tell how far a map had got, and where its results are."""
    _, title, counts = outcome["report"].rpartition(_core.bold("xspawn: "))
    return f"{title}{counts}xspawn: xspawn.last().results has the results, by index.\n"


def hand_back(
    outcome: "Outcome", world: int, read: Reader, finding: results.Finding, pid: int | None = 0
) -> list[object]:
    """Return a launch's results, or raise its failure and say where its finished work is."""
    has_results = outcome["state"] == "succeeded" or outcome["has_results"]
    if outcome["state"] == "timed out" or not has_results:
        report = outcome["report"] + pointer_to_results(outcome, world, read)
        outcome = {**outcome, "report": report, "has_results": False}
    try:
        return results.collect(outcome, world, read, pid, finding)
    except Exception as error:
        if results.NOT_LOADED in vars(error):
            error.add_note("The results are kept. Mend that, and call xspawn.last().result().")
        raise


def _await_end(job: _core.JobFolder, timeout: float | None = None) -> "Outcome":
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    while (outcome := job.outcome())["state"] == "running" and time.monotonic() < deadline:
        time.sleep(0.02)
    roles.current.drain()
    return outcome


def _is_kernel_ending() -> bool:
    return roles.is_host() and roles.current.relay.is_ending()


def stop(job: _core.JobFolder, grace: float | None = None) -> None:
    """Ask a job to stop, and wait for its end.

    An interrupt of the wait ends the ranks at once, unless it is the one that shuts the kernel
    down.
    """
    if job.outcome()["state"] == "running":
        job.request_stop(grace)
    try:
        _await_end(job)
    except KeyboardInterrupt:
        if not _is_kernel_ending():
            job.request_stop(0)
        raise


def result(job: _core.JobFolder, timeout: float | None) -> list[object]:
    if (outcome := _await_end(job, timeout))["state"] == "running":
        raise TimeoutError(f"job {job.plan['id']} is still running after {timeout:g} s")
    return _collect(job, outcome)


def attach(job: _core.JobFolder) -> list[object]:
    """Show a job's output and return its results. An interrupt leaves the job running."""
    try:
        outcome = follow(follower_of(job))
    except KeyboardInterrupt:
        name = job.plan["id"]
        notices.say(f"xspawn: job {name} goes on; `xspawn stop {name}` ends it.\n")
        raise
    return _collect(job, outcome)


def see_through(job: _core.JobFolder) -> list[object]:
    """Follow a job that is not detached, and return its results.

    The job belongs to this call alone, so it is stopped when the call ends in any way. It stays
    listed only if it has a name, or has results that could not be loaded.
    """
    stays_listed = bool(job.plan["name"])
    try:
        outcome = follow(follower_of(job))
        notices.say(unsaved_notice(job))
        if job.plan["is_map"]:
            return _collect(job, outcome)
        _show_scheduler_log(job, outcome)
        return hand_back(outcome, _world_size(job), _reader_for(job, outcome), Finder(job))
    except Exception as error:
        if results.NOT_LOADED in vars(error):
            stays_listed = True
            error.add_note(
                f"The job is kept, so a later kernel can call xspawn.attach({job.plan['id']!r})."
            )
        raise
    except KeyboardInterrupt:
        notices.say(local.grace_notice(job.plan["grace"]))
        stop(job)
        outcome = job.outcome()
        if job.plan["is_map"]:
            notices.say(pointer_to_items(outcome))
        else:
            notices.say(f"xspawn: {outcome['report']}")
            notices.say(pointer_to_results(outcome, _world_size(job), _reader_for(job, outcome)))
        raise
    finally:
        # If the kernel is ending, the supervisor gives the grace and clears up.
        if not _is_kernel_ending():
            stop(job, 0)
            if not stays_listed:
                held.unlist(job)
