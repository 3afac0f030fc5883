"""Checking the arguments of xspawn.launch, and choosing who runs it."""

import math
import operator
import os
from collections.abc import Mapping
from typing import Any

from xspawn import _core
from xspawn._base import options, roles
from xspawn._ranks import jobs, local
from xspawn._ranks.call import Call, Limits

_ON_THIS_HOST = {
    "engine": "local",
    "nnodes": 1,
    "address": "",
    "rdzv_endpoint": "",
    "rdzv_backend": "c10d",
    "engine_args": [],
    "batch": False,
}


def _whole(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return operator.index(value)


def count_ranks(nprocs: object, variables: dict[str, str]) -> int:
    if nprocs == "gpu":
        return _core.count_gpus(roles.program("xspawn-job"), variables)
    if isinstance(nprocs, str):
        raise ValueError(f'nprocs must be a number or "gpu", not {nprocs!r}')
    return _whole("nprocs", nprocs, 1)


def _variables(env: Mapping[str, object] | None) -> dict[str, str]:
    if not isinstance(env, Mapping | None):
        raise TypeError(f"env must map names to values, not be {env!r:.80}")
    for name, value in (env or {}).items():
        if not isinstance(name, str) or not name or "=" in name or "\0" in f"{name}{value}":
            raise ValueError(f"env cannot set {name!r} to {value!r}")
        if not isinstance(value, str | int | float | os.PathLike):
            raise TypeError(f"env[{name!r}] must be text, a number or a path, not {value!r:.80}")
    return {name: str(value) for name, value in (env or {}).items()}


def launch(
    fn: object,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    nprocs: object,
    env: Mapping[str, object] | None,
    timeout: Any,
    max_restarts: object,
    detach: bool = False,
    placing: dict[str, Any] = _ON_THIS_HOST,
) -> list[Any] | _core.JobFolder:
    """The results, or else the job if it is detached."""
    if not callable(fn):
        raise TypeError(f"launch takes a function, not {fn!r:.80}. Pass it without calling it.")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple or list, not {type(args).__name__}: write args=(x,)")
    if not isinstance(placing["engine_args"], tuple | list):
        raise TypeError('engine_args must be a list of words, as in ["--partition", "gpu"]')
    timeout = timeout.total_seconds() if hasattr(timeout, "total_seconds") else timeout
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    words, nnodes = list(map(str, placing["engine_args"])), _whole("nnodes", placing["nnodes"], 1)
    placing = {**placing, "engine_args": words, "nnodes": nnodes}
    variables = _variables(env)
    limits = Limits(
        count_ranks(nprocs, variables),
        variables,
        None if timeout == math.inf else timeout,
        _whole("max_restarts", max_restarts, 0),
    )
    if placing["engine"] != "slurm" and limits.nprocs > (most := options.get("max_workers")):
        raise ValueError(
            f"nprocs is {limits.nprocs}, above the option max_workers, which is {most}"
        )

    with Call(fn, args, kwargs or {}) as call:
        if placing == _ON_THIS_HOST and not detach:
            return local.run(call, limits)
        title = getattr(fn, "__qualname__", None) or type(fn).__name__
        job = jobs.start(call, title, limits, placing, detach)
    return job if detach else jobs.see_through(job)
