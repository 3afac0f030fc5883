"""Multiprocessing that just works in Jupyter. Importing this package changes nothing."""

import functools
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, SupportsFloat, TypeVar, overload

from xspawn import _stored  # noqa: F401 (old pickles need it imported)
from xspawn._errors import NotExported, NotSent, WorkerLost
from xspawn._handles import Jobs, Ranks
from xspawn._job import Job, LibraryMap

if TYPE_CHECKING:
    from pathlib import Path

    from xspawn._notebook.explain import Explanation
    from xspawn._notebook.export import ExtractedModule

# `map` is left out, so that `from xspawn import *` does not hide Python's own.
__all__ = [
    "Job",
    "NotExported",
    "NotSent",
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

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_SetUp = TypeVar("_SetUp", bound=Callable[[], object])

ranks = Ranks()
"""The variables of the persistent ranks, which `%ranks start` has started.

Example:
    %ranks start 2
    xspawn.ranks["shard"] = [[1, 2], [3, 4]]
    assert xspawn.ranks["sum(shard)"] == [3, 7]
    %ranks stop
"""

__version__: str
"""The version of xspawn, such as "0.2.0".

Example:
    print(xspawn.__version__)
"""

if not TYPE_CHECKING:  # A type checker would take this to mean that every name exists.

    def __getattr__(name: str) -> str:
        """Read `__version__` on demand, so that `import xspawn` need not load the C++ core."""
        if name == "__version__":
            from xspawn import _core

            return _core.VERSION
        raise AttributeError(f"module 'xspawn' has no attribute {name!r}")


def extract(
    fn: Callable[..., object], to: str | os.PathLike[str] | None = None
) -> "ExtractedModule":
    """Write a function, and all that it reaches, as a package that can be imported.

    The package has `fn` under its own name, or as `function` if it is a lambda. Run as `python -m
    NAME` or `torchrun -m NAME`, it calls `fn` with the command line's arguments. Importing it needs
    xspawn and the same minor version of Python. It holds pickles, so trust it as you trust code.
    For a readable script that needs no xspawn, use `export`.

    Args:
        fn: A function or class of the notebook.
        to: The folder to keep the package in. Without one, the package ends with the kernel.

    Returns:
        An object with the package's `name`, its `root` folder and the `path` of its source.

    Raises:
        TypeError: `fn` is not a function or class of the notebook.
        RuntimeError: The call is not made in a notebook or an IPython shell.

    Example:
        import subprocess, sys

        def greet(name):
            print("Hello,", name)

        module = xspawn.extract(greet, to="packages")
        subprocess.run([sys.executable, "-m", module.name, "Ada"], cwd=module.root, check=True)
    """
    from xspawn._notebook.export import extract

    return extract(fn, to)


def export(
    fn: Callable[..., object],
    path: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    check: bool = True,
) -> "Path":
    """Write a function, and all that it reaches, as a readable script that needs no xspawn.

    A statement of the notebook is written only if it has given the notebook's value again in a
    clean process. Any other value is saved to a file beside the script. Secrets are never written.
    The function's parameters become the script's options, and the cell shows where each value comes
    from.

    Args:
        fn: A function that the notebook has under a name.
        path: The script's file, which must end in `.py`.
        overwrite: Replace even a file that export did not write, or that has been edited since.
        check: If false, run nothing, and write only definitions, literals and saved values.

    Returns:
        The absolute path of the script.

    Raises:
        NotExported: A value can be neither made again nor saved. The message names it.
        FileExistsError: A file is in the way, and `overwrite` is false.
        FileNotFoundError: The script's folder does not exist.
        TypeError: `fn` is not a function that has a name in the notebook.
        ValueError: `path` is not that of a `.py` file.
        RuntimeError: The call is not made in a notebook or an IPython shell.

    Example:
        RATE = 0.1

        def train(epochs=3):
            return RATE * epochs

        script = xspawn.export(train, "train.py")
        print(script.read_text())
    """
    from xspawn._notebook.scripts import writing

    return writing.export(fn, path, overwrite, check)


def explain(fn: object) -> "Explanation":
    """Show how a worker would start, and what it would be sent to run a function.

    Args:
        fn: The function, or any other object that would be handed to a worker.

    Returns:
        A table for the cell to show. It has a row for each name that a clean worker would be sent,
            with its type, cell and size, the names that lead to it, and why it cannot be sent if it
            cannot.

    Raises:
        RuntimeError: The call is not made in a notebook or an IPython shell.

    Example:
        WORDS = ["spam", "eggs"]

        def count(text):
            return sum(text.count(word) for word in WORDS)

        xspawn.explain(count)
    """
    from xspawn._notebook import explain

    return explain.Explanation(fn)


def initializer(fn: _SetUp) -> _SetUp:
    """Run a function once in every present and future worker, rank and job.

    Use this decorator for set-up that lives in native code, which cannot be sent. A worker runs the
    function before its next task, and if the function raises, so does each task. The notebook
    itself does not run it. A later initializer of the same name replaces it.

    Args:
        fn: A named function that needs no arguments.

    Returns:
        `fn`, unchanged.

    Raises:
        TypeError: `fn` is not a named function, or it needs arguments.

    Example:
        @xspawn.initializer
        def make_files_private():
            import os
            os.umask(0o077)
    """
    from xspawn._transfer.modules import initializers

    initializers.register(fn)
    return fn


# The overloads differ only in what they return. Each spells out every option, because Jupyter's
# completer does not look into `**options: Unpack[...]`.
# fmt: off
@overload
def launch(
    fn: Callable[..., object], args: Sequence[object] = ...,
    kwargs: Mapping[str, object] | None = ..., *, nprocs: int | str, engine: str = ...,
    detach: Literal[True], wait: bool = ..., name: str | None = ..., grace: float | None = ...,
    env: Mapping[str, object] | None = ..., timeout: float | None = ..., max_restarts: int = ...,
    nnodes: int = ..., address: str = ..., rdzv_endpoint: str = ..., rdzv_backend: str = ...,
    engine_args: Sequence[str] = ..., batch: bool = ...,
) -> Job: ...
@overload
def launch(
    fn: Callable[..., object], args: Sequence[object] = ...,
    kwargs: Mapping[str, object] | None = ..., *, nprocs: int | str, engine: str = ...,
    detach: bool = ..., wait: Literal[False], name: str | None = ..., grace: float | None = ...,
    env: Mapping[str, object] | None = ..., timeout: float | None = ..., max_restarts: int = ...,
    nnodes: int = ..., address: str = ..., rdzv_endpoint: str = ..., rdzv_backend: str = ...,
    engine_args: Sequence[str] = ..., batch: bool = ...,
) -> Job: ...
@overload
def launch(
    fn: Callable[..., _Result], args: Sequence[object] = ...,
    kwargs: Mapping[str, object] | None = ..., *, nprocs: int | str, engine: str = ...,
    detach: Literal[False] = ..., wait: Literal[True] = ..., name: str | None = ...,
    grace: float | None = ..., env: Mapping[str, object] | None = ..., timeout: float | None = ...,
    max_restarts: int = ..., nnodes: int = ..., address: str = ..., rdzv_endpoint: str = ...,
    rdzv_backend: str = ..., engine_args: Sequence[str] = ..., batch: bool = ...,
) -> list[_Result]: ...
@overload
def launch(
    fn: Callable[..., _Result], args: Sequence[object] = ...,
    kwargs: Mapping[str, object] | None = ..., *, nprocs: int | str, engine: str = ...,
    detach: bool = ..., wait: bool = ..., name: str | None = ..., grace: float | None = ...,
    env: Mapping[str, object] | None = ..., timeout: float | None = ..., max_restarts: int = ...,
    nnodes: int = ..., address: str = ..., rdzv_endpoint: str = ..., rdzv_backend: str = ...,
    engine_args: Sequence[str] = ..., batch: bool = ...,
) -> list[_Result] | Job: ...
# fmt: on
def launch(
    fn: Callable[..., object],
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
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
    """Call `fn(*args, **kwargs)` in each of several ranks, and return their results.

    Each rank has torchrun's variables, so `init_process_group()` needs no arguments. Each has its
    own copy of the arguments. The first failure ends the other ranks, and is raised here.

    Args:
        fn: The function that each rank calls.
        args: Its positional arguments, as a tuple or list.
        kwargs: Its keyword arguments.
        nprocs: The number of ranks on each host, or "gpu" for one on each visible device.
        engine: What starts the ranks: "local", "torchrun", "mpi", "slurm" or "mindspore".
        detach: Return a `Job` at once. The job outlives this process, and `attach` collects it.
        wait: If false, return a `Job` at once. The job runs beside later cells, and ends with this
            process.
        name: The name by which `Job`, `attach` and the command find the run. A named run stays on
            disk as a job.
        grace: At a stop or a timeout, the seconds that ranks get to see `stopping()` and return.
        env: Further environment variables for the ranks.
        timeout: The seconds, for all attempts together, after which the ranks are ended.
        max_restarts: How often all ranks are started again after a failure.
        nnodes: The number of hosts.
        address: The address at which the other hosts reach this one.
        rdzv_endpoint: The endpoint of torchrun's rendezvous.
        rdzv_backend: The backend of torchrun's rendezvous.
        engine_args: Further arguments for torchrun, mpiexec, srun or sbatch.
        batch: Submit the job to Slurm with sbatch.

    Returns:
        The results in the order of the ranks, or a `Job` with `detach=True` or `wait=False`.

    Raises:
        Exception: Whatever the first rank to fail has raised.
        WorkerLost: A rank died, or the job was stopped or lost.
        TimeoutError: The ranks had not ended after `timeout` seconds.
        NotSent: A rank used a value that could not be sent to it.
        TypeError: An argument has the wrong type.
        ValueError: An argument has a wrong value.

    Example:
        import os

        def add_share(numbers):
            rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
            return sum(numbers[rank::world])

        assert xspawn.launch(add_share, args=([1, 2, 3, 4],), nprocs=2) == [4, 6]
    """
    from xspawn._programs import script
    from xspawn._ranks import request
    from xspawn._ranks.request import make_placing

    placing = make_placing(engine, nnodes, address, rdzv_endpoint, rdzv_backend, engine_args, batch)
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


# fmt: off
@overload
def map(
    fn: Callable[[_Item], object], items: Iterable[_Item], *, workers: int | str | None = ...,
    name: str | None = ..., timeout: float | None = ..., retries: int = ...,
    nprocs: int | str | None = ..., wait: bool = ..., detach: Literal[True],
    grace: float | None = ..., env: Mapping[str, object] | None = ..., engine: str = ...,
    nnodes: int = ..., address: str = ..., rdzv_endpoint: str = ..., rdzv_backend: str = ...,
    engine_args: Sequence[str] = ..., batch: bool = ...,
) -> Job: ...
@overload
def map(
    fn: Callable[[_Item], object], items: Iterable[_Item], *, workers: int | str | None = ...,
    name: str | None = ..., timeout: float | None = ..., retries: int = ...,
    nprocs: int | str | None = ..., wait: Literal[False], detach: bool = ...,
    grace: float | None = ..., env: Mapping[str, object] | None = ..., engine: str = ...,
    nnodes: int = ..., address: str = ..., rdzv_endpoint: str = ..., rdzv_backend: str = ...,
    engine_args: Sequence[str] = ..., batch: bool = ...,
) -> Job: ...
@overload
def map(
    fn: Callable[[_Item], _Result], items: Iterable[_Item], *, workers: int | str | None = ...,
    name: str | None = ..., timeout: float | None = ..., retries: int = ..., nprocs: int | str,
    wait: Literal[True] = ..., detach: Literal[False] = ..., grace: float | None = ...,
    env: Mapping[str, object] | None = ..., engine: str = ..., nnodes: int = ...,
    address: str = ..., rdzv_endpoint: str = ..., rdzv_backend: str = ...,
    engine_args: Sequence[str] = ..., batch: bool = ...,
) -> list[list[_Result]]: ...
@overload
def map(
    fn: Callable[[_Item], _Result], items: Iterable[_Item], *, workers: int | str | None = ...,
    name: str | None = ..., timeout: float | None = ..., retries: int = ..., nprocs: None = ...,
    wait: Literal[True] = ..., detach: Literal[False] = ..., grace: float | None = ...,
    env: Mapping[str, object] | None = ..., engine: str = ..., nnodes: int = ...,
    address: str = ..., rdzv_endpoint: str = ..., rdzv_backend: str = ...,
    engine_args: Sequence[str] = ..., batch: bool = ...,
) -> list[_Result]: ...
@overload
def map(
    fn: Callable[[_Item], object], items: Iterable[_Item], *, workers: int | str | None = ...,
    name: str | None = ..., timeout: float | None = ..., retries: int = ...,
    nprocs: int | str | None = ..., wait: bool = ..., detach: bool = ..., grace: float | None = ...,
    env: Mapping[str, object] | None = ..., engine: str = ..., nnodes: int = ...,
    address: str = ..., rdzv_endpoint: str = ..., rdzv_backend: str = ...,
    engine_args: Sequence[str] = ..., batch: bool = ...,
) -> list[Any] | Job: ...
# fmt: on
def map(
    fn: Callable[[_Item], object],
    items: Iterable[_Item],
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

    Args:
        fn: A function that takes one item.
        items: A list, or any other iterable. A generator is read as the workers need more.
        workers: How many items run at once on each host. The default is the number of usable cores.
            With "gpu", each worker sees one device of its own.
        name: Keep each result on disk as its item ends. A later call with this name computes only
            what is missing, unless something that `fn` reaches has changed.
        timeout: The seconds for each attempt at an item.
        retries: How often an item that has failed is tried again.
        nprocs: Make each item a launch of so many ranks. Its result is the list of theirs.
        wait: If false, return a `Job` at once. The job runs beside later cells, and ends with this
            process.
        detach: Return a `Job` at once. The job outlives this process, and `attach` collects it.
        grace: At a stop or a timeout, the seconds that items get to see `stopping()` and return.
        env: Further environment variables for the workers.
        engine: "local", or else "torchrun", "mpi" or "slurm" to place workers on several hosts.
        nnodes: The number of hosts.
        address: The address at which the other hosts reach this one.
        rdzv_endpoint: The endpoint of torchrun's rendezvous.
        rdzv_backend: The backend of torchrun's rendezvous.
        engine_args: Further arguments for torchrun, mpiexec, srun or sbatch.
        batch: Submit the job to Slurm with sbatch.

    Returns:
        The results in the order of the items, or a `Job` with `detach=True` or `wait=False`.

    Raises:
        Exception: Whatever the first of the failed items has raised.
        WorkerLost: That item's worker died, or the job was stopped or lost.
        TimeoutError: That item took longer than `timeout`.
        NotSent: The function cannot be sent to the workers. No work has started.
        TypeError: An argument has the wrong type, or an item cannot be stored under a name.
        ValueError: An argument has a wrong value.

    Example:
        def square(number):
            return number * number

        assert xspawn.map(square, range(4), workers=2, name="squares") == [0, 1, 4, 9]
    """
    from xspawn._maps import request
    from xspawn._programs import script
    from xspawn._ranks.request import make_placing

    placing = make_placing(engine, nnodes, address, rdzv_endpoint, rdzv_backend, engine_args, batch)
    script.ensure_relay()
    given = request.Arguments(
        workers, name, timeout, retries, nprocs, wait, detach, grace, env, placing
    )
    done = request.run(fn, items, given)
    return done if isinstance(done, list) else Job._of(done)


def report(**numbers: SupportsFloat) -> None:
    """Record a point on the run's curves, from a rank or from a map's item.

    The cell plots the curves while the run goes on, and `Job.metrics` has the points. Outside a
    worker nothing is recorded, so the same function also runs in the notebook.

    Args:
        **numbers: Real numbers by name. A tensor or array with one element counts as a number. The
            one named `step` is the horizontal axis.

    Raises:
        TypeError: A value is not a single real number.
        ValueError: A name is `rank` or `time`, or `item` or `attempt` in a map. Rows have these.

    Example:
        def train():
            for step in range(3):
                xspawn.report(step=step, loss=1 / (step + 1))

        xspawn.launch(train, nprocs=1)
        assert xspawn.last().metrics[1]["loss"] == 0.5
    """
    _metrics().report(numbers)


def stopping() -> bool:
    """Tell whether this run has been asked to stop.

    Call it once per step on every rank. All ranks get True at the same step, so none is left
    waiting in a collective. It works in a launch or a map that has a `grace`, and in `%%ranks`.

    Returns:
        True once the run is to stop. Outside a worker it is always False.

    Example:
        def train(steps):
            for step in range(steps):
                if xspawn.stopping():
                    return f"stopped at step {step}"
            return "finished"

        assert xspawn.launch(train, args=(100,), nprocs=2, grace=30) == ["finished"] * 2
    """
    return bool(_metrics().stopping())


@functools.cache
def _metrics() -> ModuleType:
    """Import the module on first use. The cache spares a training loop the import statement."""
    from xspawn._workers import metrics

    return metrics


def jobs(pattern: str | None = None) -> Jobs:
    """Return the running and past jobs.

    Args:
        pattern: A name, an id, or a shell pattern such as "lr-*". By default all jobs match.

    Returns:
        A list of `Job`, the oldest first. A cell shows it as a table, with the parameters that
            differ beside the final metrics. `.rows()` gives that table for a DataFrame, and
            `.plot(metric)` overlays the jobs' curves.

    Raises:
        TypeError: `pattern` is not a string.

    Example:
        def train(lr):
            xspawn.report(loss=1 - lr)

        for lr in (0.1, 0.2):
            xspawn.launch(train, args=(lr,), nprocs=1, name=f"lr-{lr}")
        xspawn.jobs("lr-*")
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
    """Return the `Job` of this process's latest launch or map, also after a failure or a stop.

    A run that has no name and was waited for is not listed by `jobs`. Its results stay until the
    next run, or for as long as you hold its `Job`. A map of a pool, an executor or joblib counts
    only if it has failed, timed out or been stopped, and then has `.state`, `.results` and
    `.errors`.

    Returns:
        The latest run's `Job`.

    Raises:
        LookupError: Nothing has been launched or mapped yet.

    Example:
        try:
            xspawn.map(lambda number: 1 / number, [1, 0, 2], workers=1)
        except ZeroDivisionError:
            assert xspawn.last().results == {0: 1.0, 2: 0.5}
    """
    from xspawn._ranks import held

    latest = held.latest
    if latest is None:
        raise LookupError("nothing has been launched here yet; xspawn.jobs() lists earlier runs")
    return Job._of(latest.folder) if isinstance(latest, held.HeldRun) else LibraryMap(latest)


def attach(job_id: str | Job) -> list[Any]:
    """Replay a job's output, follow the rest of it, and return its results.

    The job may have been started by another kernel. An interrupt leaves the job running.

    Args:
        job_id: The job's id or name, or a `Job`.

    Returns:
        The results in the order of the ranks, or of a map's items.

    Raises:
        Exception: The job's failure, as `launch` or `map` would have raised it.
        WorkerLost: A rank died, or the job was stopped or lost.
        ValueError: There is no such job.

    Example:
        xspawn.launch(lambda: "trained", nprocs=1, name="overnight", detach=True)
        # Later, and perhaps in another kernel:
        assert xspawn.attach("overnight") == ["trained"]
    """
    from xspawn._programs import script
    from xspawn._ranks.jobs import attach

    script.ensure_relay()
    return attach((job_id if isinstance(job_id, Job) else Job(job_id))._folder)


def load_ipython_extension(shell: object) -> None:
    """Answer `%load_ext xspawn`. In the xspawn kernel there is nothing to do."""
    try:
        from xspawn._notebook import extension

        extension.prepare(shell)
    except (ImportError, OSError, RuntimeError) as error:
        from xspawn._notebook import absence

        absence.announce(shell, error)
    else:
        extension.load(shell)


def unload_ipython_extension(shell: object) -> None:
    """Answer `%unload_ext xspawn`."""
    if extension := sys.modules.get("xspawn._notebook.extension"):
        extension.unload()
