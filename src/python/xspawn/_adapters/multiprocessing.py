"""The multiprocessing adapter: the default start method, the workers, and definitions in pickles.

Read against CPython 3.12.
"""

import functools
import os
import subprocess
import sys
import traceback
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

from xspawn import _adapters
from xspawn._adapters.seams import needs
from xspawn._base import imports, options, roles
from xspawn._base.patching import assign, wraps
from xspawn._os.this import system

if TYPE_CHECKING:
    from xspawn._workers.process_type import Process

# These libraries have made fork the default. That applies only to their own processes.
_forking_libraries: set[str] = set()
_STARTERS = "multiprocessing", "concurrent", "xspawn"


def _calling_library() -> str | None:
    """Return the installed package that has called multiprocessing, or None for the user."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in _STARTERS:
            is_library = package not in sys.stdlib_module_names and imports.is_installed(package)
            return package if is_library and not imports.is_users(frame.f_globals) else None
    return None


def _is_for_forking_library() -> bool:
    return bool(_forking_libraries) and _calling_library() in _forking_libraries


def _method_for(process: "Process") -> str | None:
    from xspawn._workers import choice

    return choice.chosen_method(process) or ("fork" if _is_for_forking_library() else None)


def start_worker(process: "Process") -> object:
    """Start a fork or a clean worker. This replaces the Popen class of every start method."""
    from xspawn._workers import choice, popen
    from xspawn._workers.pool_state import PoolState

    pool_state: PoolState | None = getattr(popen.starting, "pool_state", None)
    made = (pool_state and pool_state.choice) or choice.choose(_method_for(process))
    if pool_state:
        pool_state.choice = made
    if not made.forks:
        try:
            return _start_clean(process, made.why)
        except choice.LastResort as needed:
            made = choice.Choice(True, str(needed))
            if pool_state:
                pool_state.turn_to_forks(made.why)
    return _fork(process, made.why)


def _start_clean(process: "Process", why: str) -> object:
    from xspawn._workers.clean import CleanPopen

    return CleanPopen(process, why)


def _fork(process: "Process", why: str) -> object:
    from xspawn._workers.fork import ForkPopen

    # A worker has these adapters already.
    table = [] if roles.is_worker() else _adapters.IN_FORKS
    _adapters.prepare(table)
    return ForkPopen(process, why, lambda: _adapters.install(table))


@needs(
    "get_start_method set_start_method reduction.ForkingPickler._extra_reducers",
    context="SpawnProcess._Popen _concrete_contexts _default_context "
    "DefaultContext()._default_context DefaultContext()._actual_context",
)
def adapt(multiprocessing: ModuleType) -> None:
    from xspawn._transfer import call_pickles
    from xspawn._workers import choice

    context = multiprocessing.context
    default = context._default_context
    assign(default, "_default_context", choice.Unchosen())
    # The context's first use changes this attribute, so its value is recorded for the undoing.
    assign(default, "_actual_context", default._actual_context)
    assign(context.SpawnProcess, "_Popen", staticmethod(start_worker))
    assign(
        multiprocessing.reduction.ForkingPickler, "reducer_override", call_pickles.reduce_for_anyone
    )

    set_once = default.set_start_method

    def set_start_method(method: str | None, force: bool = False) -> None:
        """Choose how processes are started. In a notebook, this may be done again."""
        if method == "fork" and (library := _calling_library()):
            _forking_libraries.add(library)
        else:
            set_once(method, force=True)
            choice.Default.set_by_launcher = False

    @functools.wraps(get_default := default.get_start_method)
    def get_start_method(allow_none: bool = False) -> str | None:
        method: str | None = get_default(allow_none)
        return "fork" if choice.is_default() and _is_for_forking_library() else method

    assign(multiprocessing, "get_start_method", get_start_method)
    assign(multiprocessing, "set_start_method", set_start_method)
    assign(default, "set_start_method", set_start_method)


@needs(context="SpawnProcess._after_fork ForkServerProcess._Popen ForkProcess._Popen")
def adapt_forks(multiprocessing: ModuleType) -> None:
    context = multiprocessing.context
    assign(context.ForkServerProcess, "_Popen", staticmethod(start_worker))
    assign(context.ForkProcess, "_Popen", staticmethod(start_worker))
    # A forkserver's worker is clean and inherits nothing, so nothing needs to be reset.
    assign(context.ForkServerProcess, "_after_fork", staticmethod(context.SpawnProcess._after_fork))


def _default_size() -> int | None:
    """Return the size for a pool that was given none, or None for the library's default.

    Such a pool must not fail where processors outnumber `max_workers`.
    """
    limit = options.get("max_workers")
    return limit if limit < (os.cpu_count() or 1) else None


@needs("Pool ThreadPool")
def adapt_pool_size(library: ModuleType) -> None:
    @wraps(library.Pool, "__init__")
    def _(
        original: Callable[..., object],
        pool: object,
        processes: int | None = None,
        *args: object,
        **kwargs: object,
    ) -> None:
        is_default = processes is None and type(pool) is not library.ThreadPool
        original(pool, _default_size() if is_default else processes, *args, **kwargs)


@needs("ProcessPoolExecutor")
def adapt_executor_size(library: ModuleType) -> None:
    @wraps(library.ProcessPoolExecutor, "__init__")
    def _(
        original: Callable[..., object],
        executor: object,
        max_workers: int | None = None,
        *args: object,
        **kwargs: object,
    ) -> None:
        original(executor, _default_size() if max_workers is None else max_workers, *args, **kwargs)


@needs("is_exiting Queue._on_queue_feeder_error")
def adapt_queues(queues: ModuleType) -> None:
    @wraps(queues, "is_exiting")
    def _(original: Callable[..., object]) -> bool:
        # At a process's end the library drops an item that will not pickle, and all after it,
        # without a word. Only a closed pipe deserves that.
        return bool(original()) and isinstance(sys.exception(), OSError | None)

    @wraps(queues.Queue, "_on_queue_feeder_error")
    def _(original: Callable[..., object], error: Exception, item: object) -> None:
        error.add_note("xspawn: this item was not put in the queue, so nobody will get it.")
        original(error, item)


@needs("spawnv_passfds get_temp_dir")
def adapt_helpers(util: ModuleType) -> None:
    def spawnv_passfds(path: bytes, args: Sequence[str | bytes], passfds: Sequence[int]) -> int:
        """Start the resource tracker outside the kernel's process group.

        It then outlives a SIGKILL of that group, and removes the semaphores and segments that are
        left.
        """
        helper = subprocess.Popen(args, executable=path, pass_fds=passfds, process_group=0)
        helper.returncode = 0  # The caller does the waiting.
        return helper.pid

    def get_temp_dir() -> str:
        """Return a folder for managers' sockets that is removed even after a crash."""
        folder: str = roles.current.workspace["folder"]
        # A socket's path has room for 108 bytes, and multiprocessing knows what to do about that.
        return folder if len(folder) < 70 else own_temp_dir()

    own_temp_dir = util.get_temp_dir
    assign(util, "spawnv_passfds", spawnv_passfds)
    assign(util, "get_temp_dir", get_temp_dir)


@needs("ResourceTracker _resource_tracker._lock")
def adapt_tracker(resource_tracker: ModuleType) -> None:
    """Keep this process from waiting for the resource tracker at its exit.

    Newer Pythons wait there for the tracker, which waits for all holders of its pipe: a worker's
    stray fork, or in gVisor the unread order of a killed worker. Those end only after the kernel,
    and the tracker clears up then.
    """
    assign(resource_tracker.ResourceTracker, "__del__", lambda self: None)
    # A pool's thread holds this lock while it replaces a worker, and a fork lacks that thread.
    system.after_fork(resource_tracker._resource_tracker._lock._at_fork_reinit)
