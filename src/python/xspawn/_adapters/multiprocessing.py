"""multiprocessing: spawn by default, xspawn's workers, and cell definitions in its pickles.

Read against CPython 3.12.
"""

import importlib
import subprocess
from collections.abc import Sequence
from typing import Any


def _starter(name: str) -> Any:
    def start(process: object) -> object:
        return getattr(importlib.import_module("xspawn._workers.popen"), name)(process)

    return staticmethod(start)


def adapt(multiprocessing: Any) -> None:
    from xspawn._transfer import wire

    context = multiprocessing.context
    default = context._default_context
    default._default_context = context._concrete_contexts["spawn"]
    context.SpawnProcess._Popen = context.ForkServerProcess._Popen = _starter("Popen")
    context.ForkProcess._Popen = _starter("ForkPopen")
    # Nothing is inherited, so nothing needs to be reset.
    context.ForkServerProcess._after_fork = staticmethod(context.SpawnProcess._after_fork)
    multiprocessing.reduction.ForkingPickler.reducer_override = wire.reduce_for_anyone

    set_once = default.set_start_method

    def set_start_method(method: str | None, force: bool = False) -> None:
        """Choose how processes are started. In a notebook, this may be done again."""
        set_once(method, force=True)

    multiprocessing.set_start_method = default.set_start_method = set_start_method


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
    util.spawnv_passfds, util.get_temp_dir = spawnv_passfds, get_temp_dir
