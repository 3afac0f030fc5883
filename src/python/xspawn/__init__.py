"""Multiprocessing that just works in Jupyter. Importing this package changes nothing."""

import functools
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from xspawn import _stored  # noqa: F401 (old pickles need it imported)
from xspawn._errors import WorkerLost
from xspawn._handles import Job, Jobs, LibraryMap, Ranks

if TYPE_CHECKING:
    from pathlib import Path

    from xspawn._notebook.explain import Explanation
    from xspawn._notebook.export import ExtractedModule

# `map` is left out, so that `from xspawn import *` does not hide Python's own.
__all__ = [
    "Job",
    "WorkerLost",
    "attach",
    "explain",
    "export",
    "extract",
    "initializer",
    "jobs",
    "last",
    "launch",
    "ranks",
    "report",
    "stopping",
]

_Result = TypeVar("_Result")
_SetUp = TypeVar("_SetUp", bound=Callable[[], object])

ranks = Ranks()


def extract(fn: Callable[..., Any], to: str | os.PathLike[str] | None = None) -> "ExtractedModule":
    """Write `fn`, and the definitions and values that it reaches, as an importable module.

    The module lasts as long as the kernel does, unless `to` names a folder to keep it in. Run as
    `python -m NAME` or `torchrun -m NAME`, it calls `fn` with the command line's arguments.
    """
    from xspawn._notebook.export import extract

    return extract(fn, to)


def export(
    fn: Callable[..., Any],
    path: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    check: bool = True,
) -> "Path":
    """Write `fn` and what it reaches as a script that needs no xspawn, and return its path.

    A statement of the notebook is written only if it has given the notebook's value again in a
    clean process. Any other value is saved to a file beside the script. Secrets are never written.

    overwrite: replace even a file that export did not write, or that has been edited since.
    check: if false, run nothing, and write only definitions, literals and saved values.

    It raises `NotExported`, naming the value, if something can be neither made again nor saved.
    """
    from xspawn._notebook.scripts import writing

    return writing.export(fn, path, overwrite, check)


def explain(fn: object) -> "Explanation":
    """Tell what a worker that runs `fn` would be sent, and what cannot go."""
    from xspawn._notebook import explain

    return explain.Explanation(fn)


def initializer(fn: _SetUp) -> _SetUp:
    """Run `fn` once in every present and future worker, rank and job, before its next task.

    It is for set-up that lives in native code, which cannot be sent. The notebook itself does not
    run `fn`. A later initializer of the same name replaces it. If it raises, so does each task.

    It returns `fn`, and raises TypeError unless that is a named function that needs no arguments.

    Example:
        @xspawn.initializer
        def private_files():
            os.umask(0o077)
    """
    from xspawn._transfer.modules import initializers

    initializers.register(fn)
    return fn


@overload
def launch(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    nprocs: int | str,
    detach: Literal[True],
    **options: Any,
) -> Job: ...
@overload
def launch(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    nprocs: int | str,
    wait: Literal[False],
    **options: Any,
) -> Job: ...
@overload
def launch(
    fn: Callable[..., _Result],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    nprocs: int | str,
    detach: Literal[False] = False,
    wait: Literal[True] = True,
    **options: Any,
) -> list[_Result]: ...
def launch(  # type: ignore[misc]
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    nprocs: int | str,
    engine: str = "local",
    detach: bool = False,
    wait: bool = True,
    name: str | None = None,
    grace: float | None = None,
    env: Mapping[str, object] | None = None,
    timeout: float | None = None,
    max_restarts: int = 0,
    nnodes: int = 1,
    address: str = "",
    rdzv_endpoint: str = "",
    rdzv_backend: str = "c10d",
    engine_args: Sequence[str] = (),
    batch: bool = False,
) -> list[Any] | Job:
    """Call `fn(*args, **kwargs)` in each rank, and return the results in the order of the ranks.

    Each rank has torchrun's variables, so `init_process_group()` needs no arguments, and its own
    copy of the arguments. The first failure ends the other ranks and is raised here.

    nprocs: ranks on each host, or "gpu" for one for each visible device.
    engine: "local", "torchrun", "mpi", "slurm" or "mindspore".
    detach: return a `Job` at once. It outlives this process; `attach` collects it.
    wait: if false, return a `Job` at once. It runs beside later cells, and ends with this process.
    name: by which `Job`, `attach` and the command find it. A named run is kept as a job.
    grace: at a stop or a timeout, seconds for the ranks to see `stopping()` and return.
    env: further environment variables for the ranks.
    timeout: seconds after which the ranks are ended and TimeoutError is raised.
    max_restarts: how often all ranks are started again after a failure.
    nnodes: hosts. `address` is where the others reach this one.
    rdzv_endpoint, rdzv_backend: for torchrun.
    engine_args: further arguments for torchrun, mpiexec, srun or sbatch.
    batch: submit to Slurm with sbatch.
    """
    from xspawn._programs import script
    from xspawn._ranks import request

    placing = {
        "engine": engine,
        "nnodes": nnodes,
        "address": address,
        "rdzv_endpoint": rdzv_endpoint,
        "rdzv_backend": rdzv_backend,
        "engine_args": engine_args,
        "batch": batch,
    }
    script.ensure_relay()
    done = request.launch(
        fn,
        args,
        kwargs,
        nprocs,
        env,
        timeout,
        max_restarts,
        detach,
        placing,
        wait=wait,
        name=name,
        grace=grace,
    )
    return done if isinstance(done, list) else Job._of(done)


@overload
def map(
    fn: Callable[[Any], Any], items: Iterable[Any], *, detach: Literal[True], **options: Any
) -> Job: ...
@overload
def map(
    fn: Callable[[Any], Any], items: Iterable[Any], *, wait: Literal[False], **options: Any
) -> Job: ...
@overload
def map(
    fn: Callable[[Any], _Result], items: Iterable[Any], *, nprocs: int | str, **options: Any
) -> list[list[_Result]]: ...
@overload
def map(fn: Callable[[Any], _Result], items: Iterable[Any], **options: Any) -> list[_Result]: ...
def map(  # type: ignore[misc]
    fn: Callable[[Any], Any],
    items: Iterable[Any],
    *,
    workers: int | str | None = None,
    name: str | None = None,
    timeout: float | None = None,
    retries: int = 0,
    nprocs: int | str | None = None,
    wait: bool = True,
    detach: bool = False,
    grace: float | None = None,
    env: Mapping[str, object] | None = None,
    engine: str = "local",
    nnodes: int = 1,
    address: str = "",
    rdzv_endpoint: str = "",
    rdzv_backend: str = "c10d",
    engine_args: Sequence[str] = (),
    batch: bool = False,
) -> list[Any] | Job:
    """Call `fn(item)` for each item in worker processes, and return the results in order.

    An item that raises, crashes its worker or runs out of time costs only that item. The others go
    on, and the first failure is raised at the end. `last()` then has `.results` and `.errors`.

    items: a list, or any other iterable. A generator is read as the workers need more.
    workers: how many items run at once on each host; by default the usable cores. With "gpu", each
        worker sees one device of its own.
    name: keep each result on disk as its item ends. A later call with that name computes only what
        is missing, unless something that `fn` reaches has changed.
    timeout: seconds for each attempt at an item, after which it fails with TimeoutError.
    retries: how often an item that has failed is tried again.
    nprocs: make each item a launch of so many ranks, whose result is the list of theirs.
    wait, detach: as for `launch`, return a `Job` at once.
    grace: at a stop or a timeout, seconds for running items to see `stopping()` and return.
    env: further environment variables for the workers.
    engine: "local", or "torchrun", "mpi" or "slurm" to place the workers on several hosts. The
        remaining arguments are for the engine, as in `launch`.

    Before any work starts, it raises TypeError or ValueError for a wrong argument or an item that
    cannot be stored under a name, and `NotSent` for a function that cannot go to the workers.

    Example:
        sizes = xspawn.map(os.path.getsize, paths, name="sizes", retries=1)
    """
    from xspawn._maps import request
    from xspawn._programs import script

    placing = {
        "engine": engine,
        "nnodes": nnodes,
        "address": address,
        "rdzv_endpoint": rdzv_endpoint,
        "rdzv_backend": rdzv_backend,
        "engine_args": engine_args,
        "batch": batch,
    }
    script.ensure_relay()
    given = request.Arguments(
        workers, name, timeout, retries, nprocs, wait, detach, grace, env, placing
    )
    done = request.run(fn, items, given)
    return done if isinstance(done, list) else Job._of(done)


def report(**numbers: Any) -> None:
    """In a worker, record a point on the run's curves; `step` is their axis. Elsewhere, nothing."""
    _metrics().report(numbers)


def stopping() -> bool:
    """Tell whether this rank has been asked to stop, in a launch with a grace or in `%%ranks`.

    Ranks that ask once a step all get True at the same step. It works in a map's items
    too, and elsewhere returns False.
    """
    return bool(_metrics().stopping())


@functools.cache
def _metrics() -> Any:
    from xspawn._workers import metrics

    return metrics


def jobs(pattern: str | None = None) -> Jobs:
    """Return the running and past jobs, or those whose name or id matches a shell pattern.

    A cell shows them as a table, with the parameters that differ beside the final metrics.
    `.rows()` gives that for a DataFrame, and `.plot(metric)` overlays their curves.

    Example:
        xspawn.jobs("lr-*").plot("loss")
    """
    from fnmatch import fnmatchcase

    from xspawn import _core
    from xspawn._base import notices

    if not isinstance(pattern, str | None):
        raise TypeError(f'jobs takes a pattern for names, as in "lr-*", not {pattern!r:.80}')
    found, complaints = _core.all_jobs()
    for text in complaints:
        notices.warn_once(text, text)
    every = Jobs(Job._of(folder) for folder in found)
    if pattern is None:
        return every
    return Jobs(
        job
        for job in every
        if job.name == pattern or fnmatchcase(job.name or job.id, pattern) or job.id == pattern
    )


def last() -> Job:
    """Return the Job of this process's latest launch or map, also after a failure or a stop.

    One that has no name and was waited for is not listed by `jobs`. It is kept until the next, or
    for as long as you hold its Job. A map of a pool, an executor or joblib counts only if it has
    failed, timed out or was stopped, and has `.results` and `.errors`. This raises LookupError if
    there has been none.

    Example:
        xspawn.launch(train, nprocs=2, grace=60)  # Stopped with the stop button.
        weights = xspawn.last().result()[0]
    """
    from xspawn._ranks import held

    if not held.latest:
        raise LookupError("nothing has been launched here yet; xspawn.jobs() lists earlier runs")
    latest = held.latest[0]
    return Job._of(latest.folder) if isinstance(latest, held.HeldRun) else LibraryMap(latest)


def attach(job_id: str | Job) -> list[Any]:
    """Replay a job's output, follow the rest, and return its results or raise its failure.

    Interrupting this leaves the job running.
    """
    from xspawn._programs import script
    from xspawn._ranks.jobs import attach

    script.ensure_relay()
    return attach((job_id if isinstance(job_id, Job) else Job(job_id))._folder)


def load_ipython_extension(shell: Any) -> None:
    """For `%load_ext xspawn`. In the xspawn kernel there is nothing to do."""
    try:
        from xspawn._notebook import extension

        extension.prepare(shell)
    except (ImportError, OSError, RuntimeError) as error:
        from xspawn._notebook import absence

        absence.announce(shell, error)
    else:
        extension.load(shell)


def unload_ipython_extension(shell: object) -> None:
    if extension := sys.modules.get("xspawn._notebook.extension"):
        extension.unload()
