"""multiprocessing: spawn by default, xspawn's workers, and cell definitions in its pickles.

Read against CPython 3.12.
"""

import importlib
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from xspawn import _config
from xspawn._adapters.patching import assign, wraps


def _starter(file: str, name: str) -> Any:
    def start(process: object) -> object:
        return getattr(importlib.import_module(f"xspawn._workers.{file}"), name)(process)

    return staticmethod(start)


def adapt(multiprocessing: Any) -> None:
    from xspawn._transfer import wire

    context = multiprocessing.context
    default = context._default_context
    assign(default, "_default_context", context._concrete_contexts["spawn"])
    assign(default, "_actual_context", default._actual_context)  # The first use changes it.
    assign(context.SpawnProcess, "_Popen", _starter("popen", "Popen"))
    assign(context.ForkServerProcess, "_Popen", _starter("popen", "Popen"))
    assign(context.ForkProcess, "_Popen", _starter("fork", "ForkPopen"))
    # Nothing is inherited, so nothing needs to be reset.
    assign(context.ForkServerProcess, "_after_fork", staticmethod(context.SpawnProcess._after_fork))
    assign(multiprocessing.reduction.ForkingPickler, "reducer_override", wire.reduce_for_anyone)

    set_once = default.set_start_method

    def set_start_method(method: str | None, force: bool = False) -> None:
        """Choose how processes are started. In a notebook, this may be done again."""
        set_once(method, force=True)

    assign(multiprocessing, "set_start_method", set_start_method)
    assign(default, "set_start_method", set_start_method)


def _default_size() -> int | None:
    """A pool with no size of its own must not fail where processors outnumber the limit."""
    limit = _config.get("max_workers")
    return limit if limit < (os.cpu_count() or 1) else None


def adapt_pool_size(library: Any) -> None:
    @wraps(library.Pool, "__init__")
    def _(
        original: Any, pool: Any, processes: int | None = None, *args: Any, **kwargs: Any
    ) -> None:
        is_default = processes is None and type(pool) is not library.ThreadPool
        original(pool, _default_size() if is_default else processes, *args, **kwargs)


def adapt_executor_size(library: Any) -> None:
    @wraps(library.ProcessPoolExecutor, "__init__")
    def _(
        original: Any, executor: Any, max_workers: int | None = None, *args: Any, **kwargs: Any
    ) -> None:
        original(executor, _default_size() if max_workers is None else max_workers, *args, **kwargs)


def adapt_queues(queues: Any) -> None:
    @wraps(queues, "is_exiting")
    def _(original: Any) -> bool:
        # At a process's end the library drops an item that will not pickle, and all after it,
        # without a word. Only a closed pipe deserves that.
        return bool(original()) and isinstance(sys.exception(), OSError | None)

    @wraps(queues.Queue, "_on_queue_feeder_error")
    def _(original: Any, error: Exception, item: object) -> None:
        error.add_note("xspawn: this item was not put in the queue, so nobody will get it.")
        original(error, item)


def adapt_helpers(util: Any) -> None:
    from xspawn._context import here

    def spawnv_passfds(path: bytes, args: Sequence[Any], passfds: Sequence[int]) -> int:
        """Start the resource tracker outside the kernel's process group, so that it outlives a
        SIGKILL of that group and removes the semaphores and segments that are left."""
        helper = subprocess.Popen(args, executable=path, pass_fds=passfds, process_group=0)
        helper.returncode = 0  # Its caller does the waiting.
        return helper.pid

    def get_temp_dir() -> str:
        """Sockets of managers go where they are removed even after a crash."""
        folder: str = here.workspace["folder"]
        # A socket's path has room for 108 bytes, and multiprocessing knows what to do about that.
        return folder if len(folder) < 70 else own_temp_dir()

    own_temp_dir = util.get_temp_dir
    assign(util, "spawnv_passfds", spawnv_passfds)
    assign(util, "get_temp_dir", get_temp_dir)
