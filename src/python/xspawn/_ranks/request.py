"""Checking the arguments of xspawn.launch, and choosing who runs it."""

import math
import numbers
import operator
import os
import sys
from collections.abc import Mapping, Sequence
from typing import TypedDict

from xspawn import _core
from xspawn._base import notices, options, roles
from xspawn._ranks import background, hosted, jobs, parameters
from xspawn._ranks.call import Limits, SendableCall
from xspawn._transfer.model import origin


class Placing(TypedDict):
    """The options that say where a launch or a map runs, under their keys in its plan."""

    engine: str
    nnodes: int
    address: str
    rdzv_endpoint: str
    rdzv_backend: str
    engine_args: Sequence[str]
    batch: bool


def make_placing(
    engine: str,
    nnodes: int,
    address: str,
    rdzv_endpoint: str,
    rdzv_backend: str,
    engine_args: Sequence[str],
    batch: bool,
) -> Placing:
    return {
        "engine": engine,
        "nnodes": nnodes,
        "address": address,
        "rdzv_endpoint": rdzv_endpoint,
        "rdzv_backend": rdzv_backend,
        "engine_args": engine_args,
        "batch": batch,
    }


ON_THIS_HOST = make_placing(
    "local",
    nnodes=1,
    address="",
    rdzv_endpoint="",
    rdzv_backend="c10d",
    engine_args=[],
    batch=False,
)


def whole(name: str, value: object, least: int) -> int:
    """Return the option `name` as an int, or raise unless it is a whole number from `least` up."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    number = operator.index(value)
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return number


def seconds(name: str, value: object) -> float:
    """Return the option `name`, which may be a number or a timedelta, as seconds."""
    value = value.total_seconds() if hasattr(value, "total_seconds") else value
    if isinstance(value, bool) or not (isinstance(value, numbers.Real) and 0 <= float(value) < 1e9):
        raise ValueError(f"{name} must be a number of seconds, not {value!r}")
    return float(value)


def count_ranks(nprocs: object, variables: dict[str, str]) -> int:
    """Return the number of ranks. "gpu" counts the devices that are visible under `variables`."""
    if nprocs == "gpu":
        return _core.count_gpus(roles.program("xspawn-job"), sys.executable, variables)
    if isinstance(nprocs, str):
        raise ValueError(f'nprocs must be a number or "gpu", not {nprocs!r}')
    return whole("nprocs", nprocs, 1)


def variables_in(env: Mapping[str, object] | None) -> dict[str, str]:
    """Check the option `env`, and return it with each value as text."""
    if not isinstance(env, Mapping | None):
        raise TypeError(f"env must map names to values, not be {env!r:.80}")
    for name, value in (env or {}).items():
        if not isinstance(name, str) or not name or "=" in name or "\0" in f"{name}{value}":
            raise ValueError(f"env cannot set {name!r} to {value!r}")
        if not isinstance(value, str | int | float | os.PathLike):
            raise TypeError(f"env[{name!r}] must be text, a number or a path, not {value!r:.80}")
    return {name: str(value) for name, value in (env or {}).items()}


def checked_name(name: object) -> str:
    if not (name is None or (isinstance(name, str) and name.strip())):
        raise ValueError(f"name must be some text, not {name!r:.80}")
    return name or ""


def checked_placing(placing: Placing) -> Placing:
    if not isinstance(placing["engine_args"], tuple | list):
        raise TypeError('engine_args must be a list of words, as in ["--partition", "gpu"]')
    words, nnodes = list(map(str, placing["engine_args"])), whole("nnodes", placing["nnodes"], 1)
    return {**placing, "engine_args": words, "nnodes": nnodes}


def title_of(function: object) -> str:
    return getattr(function, "__qualname__", None) or type(function).__name__


def follow_job(job: _core.JobFolder, detach: bool, wait: bool) -> list[object] | _core.JobFolder:
    """Return the results of a job that has a supervisor, or the job if nobody is to wait."""
    if detach:
        key = job.plan["name"] or job.plan["id"]
        notices.say(
            f"xspawn: job {job.plan['id']} is running. To follow it: xspawn.attach({key!r})\n"
        )
        return job
    return jobs.see_through(job) if wait else background.follow(job)


def launch(
    fn: object,
    args: object,
    kwargs: Mapping[str, object] | None,
    nprocs: object,
    env: Mapping[str, object] | None,
    timeout: object,
    max_restarts: object,
    detach: bool = False,
    placing: Placing = ON_THIS_HOST,
    *,
    wait: bool = True,
    name: object = None,
    grace: object = None,
) -> list[object] | _core.JobFolder:
    """Run `xspawn.launch`, and return the results, or the job if nobody is to wait for them."""
    if not callable(fn):
        raise TypeError(f"launch takes a function, not {fn!r:.80}. Pass it without calling it.")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple or list, not {type(args).__name__}: write args=(x,)")
    timeout = timeout.total_seconds() if hasattr(timeout, "total_seconds") else timeout
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    placing, name = checked_placing(placing), checked_name(name)
    variables = variables_in(env)
    limits = Limits(
        count_ranks(nprocs, variables),
        variables,
        None if timeout == math.inf else timeout,
        whole("max_restarts", max_restarts, 0),
        0 if grace is None else seconds("grace", grace),
    )
    if placing["engine"] != "slurm" and limits.nprocs > (most := options.get("max_workers")):
        raise ValueError(
            f"nprocs is {limits.nprocs}, above the option max_workers, which is {most}"
        )

    origin.current.note_launch(fn, args, kwargs or {}, limits.nprocs, variables)
    plan: _core.JobPlan = {**jobs.plan_for(title_of(fn), limits), **placing, "name": name}
    plan["in_background"] = not (wait or detach)
    plan["params"] = parameters.of_call(fn, args, kwargs or {})
    is_local = placing == ON_THIS_HOST and not detach
    with SendableCall(fn, args, kwargs or {}) as call:
        if is_local and (wait or roles.is_host()):
            run = hosted.HostedRun(call, plan, limits)
            return run.wait() if wait else background.see_through(run)
        job = jobs.start(call, plan, detach)
    return follow_job(job, detach, wait)
