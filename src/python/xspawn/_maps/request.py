"""Checking the arguments of xspawn.map, and choosing who runs it."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from xspawn import _core
from xspawn._base import options, roles
from xspawn._maps import crew, intake, items, sendable
from xspawn._maps.hosted import HostedMap
from xspawn._maps.inside.rank import Work
from xspawn._maps.plan import MapPlan
from xspawn._ranks import background, jobs, parameters, request
from xspawn._ranks.call import Limits, SendableCall

MOST_ITEMS = 100_000_000


class Arguments(NamedTuple):
    """The options of xspawn.map, as the user gave them."""

    workers: object
    name: object
    timeout: object
    retries: object
    nprocs: object
    wait: bool
    detach: bool
    grace: object
    env: Mapping[str, object] | None
    placing: request.Placing


def _check_function(function: object) -> None:
    if not callable(function):
        raise TypeError(f"map takes a function, not {function!r:.80}. Pass it without calling it.")
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise TypeError("calling this function would not run its body; map takes a plain `def`")
    try:
        inspect.signature(function, follow_wrapped=False).bind(None)
    except TypeError as error:
        raise TypeError(
            f"map calls the function with one item, which it cannot take: {error}. "
            "Give the other arguments with functools.partial, or unpack a tuple in a lambda."
        ) from None
    except ValueError:
        pass  # A native function may have no signature.


def _check_items(given: object) -> None:
    if not (isinstance(given, Iterable) or hasattr(type(given), "__getitem__")):
        raise TypeError(f"map takes a list or another iterable of items, not {given!r:.80}")
    try:
        is_too_long = (items.length_of(given) or 0) > MOST_ITEMS
    except OverflowError:
        is_too_long = True
    if is_too_long:
        raise ValueError(f"a map takes at most {MOST_ITEMS:,} items; let each item be a batch")


def _count_workers(given: Arguments, nprocs: int | None, gpus: Callable[[], int]) -> int:
    each, most = nprocs or 1, options.get("max_workers")
    processes_each = each + 1 if nprocs else 1  # The ranks of an item have a launcher.
    if given.workers == "gpu":
        if (count := gpus() // each) == 0:
            raise ValueError(f"each item is to have {each} GPUs, and only {gpus()} are visible")
    elif isinstance(given.workers, str):
        raise ValueError(f'workers must be a number or "gpu", not {given.workers!r}')
    elif given.workers is not None:
        count = request.whole("workers", given.workers, 1)
    elif given.nprocs == "gpu":
        count = 1
    else:
        count = max(1, min(_core.usable_cores() // each, most // processes_each))
    if count * processes_each > most and given.placing["engine"] != "slurm":
        raise ValueError(
            f"{count} workers would be {count * processes_each} processes, above the option "
            f"max_workers, which is {most}"
        )
    return count


def _make_plan(given: Arguments) -> tuple[MapPlan, list[str]]:
    """Return the plan, and the GPUs that its workers share out."""
    variables = request.variables_in(given.env)
    devices: list[str] = []

    def gpus() -> int:
        if not devices:
            devices.extend(
                crew.visible_devices(lambda: request.count_ranks("gpu", variables), variables)
            )
        return len(devices)

    nprocs = None if given.nprocs is None else request.count_ranks(given.nprocs, variables)
    timeout = (
        None if given.timeout in (None, math.inf) else request.seconds("timeout", given.timeout)
    )
    if timeout == 0:
        raise ValueError("timeout must be a positive number of seconds, not 0")
    plan = MapPlan(
        workers=_count_workers(given, nprocs, gpus),
        timeout=timeout,
        retries=request.whole("retries", given.retries, 0),
        grace=0 if given.grace is None else request.seconds("grace", given.grace),
        nprocs=nprocs,
        variables=variables,
        uses_gpus=given.workers == "gpu",
    )
    return plan, devices


def _start_job(
    function: Callable[[object], object],
    sequence: Sequence[object],
    plan: MapPlan,
    job_plan: "_core.JobPlan",
    detach: bool,
) -> _core.JobFolder | None:
    """Start a job with a supervisor, or return None if every item has a result already."""
    _core.require_jobs()
    taken = intake.Intake(function, sequence, plan, job_plan["name"])
    feed = taken.feed
    assert isinstance(feed, items.SequenceFeed)
    draft = _core.JobDraft()
    try:
        writer = _core.ItemWriter(draft.path)
        taken.enter(draft.path, writer, keeps_loaded=False)
        if not feed.pending:
            return None
        if not writer.catch_up():
            raise OSError(f"there is no room for the job in {draft.path}")
        # An engine places one rank for each worker. On this host, one rank can have them all.
        count = taken.workers_needed() if job_plan["nnodes"] == 1 else plan.workers
        ranks, workers_each = (1, count) if job_plan["engine"] == "local" else (count, 1)
        missing = {index: sequence[index] for index in feed.pending} if feed.reused else sequence
        of_rank = plan._replace(workers=workers_each, variables={})
        work = Work(of_rank, missing, feed.packer.keys, taken.earlier_reports)
        with SendableCall(function, work.as_arguments(), {}) as call:
            job = jobs.start_in(
                draft,
                call,
                {**job_plan, "nprocs": ranks},
                detach,
                check=lambda found: sendable.require(call, found.bindings),
            )
    finally:
        del draft  # Deleting the draft removes its folder, which a traceback would otherwise keep.
    taken.announce()
    return job


def run(
    function: Callable[[Any], object], given_items: Iterable[object], given: Arguments
) -> list[object] | _core.JobFolder:
    """Run a map, and return its results, or its job if the caller does not wait for them."""
    _check_function(function)
    _check_items(given_items)
    name, placing = request.checked_name(given.name), request.checked_placing(given.placing)
    if placing["engine"] == "mindspore":
        raise ValueError("a map's engine is local, torchrun, mpi or slurm, and not mindspore")
    plan, devices = _make_plan(given)
    limits = Limits(plan.workers, plan.variables, None, 0, plan.grace)
    job_plan: _core.JobPlan = {**jobs.plan_for(request.title_of(function), limits), **placing}
    job_plan["name"] = name
    job_plan["is_map"] = True
    job_plan["in_background"] = not (given.wait or given.detach)
    job_plan["params"] = parameters.of_call(function, (), {})
    is_waited_for = given.wait and not given.detach
    can_host = roles.is_host() or (is_waited_for and not name)
    if placing != request.ON_THIS_HOST or given.detach or not can_host:
        # A job may outlive this process, and so cannot go on reading a generator.
        given_items = given_items if type(given_items) is range else list(given_items)
        if job := _start_job(function, given_items, plan, job_plan, given.detach):
            return request.follow_job(job, given.detach, given.wait)
        # No engine need be asked for a map that has nothing left to compute.
        job_plan = {**job_plan, **request.ON_THIS_HOST, "in_background": not is_waited_for}
        hosted = HostedMap(function, given_items, plan, job_plan, devices)
        if is_waited_for or hosted.held is None:
            return hosted.wait()
        hosted.see_through()
        return hosted.held.folder
    hosted = HostedMap(function, given_items, plan, job_plan, devices)
    return hosted.wait() if given.wait else background.see_through(hosted)
