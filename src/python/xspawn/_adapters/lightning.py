"""Lightning's Trainer and Fabric: their launchers for notebooks start clean ranks, and do not fork.

Read against Lightning 2.6.
"""

import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from xspawn._adapters.seams import needs
from xspawn._base import roles
from xspawn._base.patching import assign, wraps
from xspawn._ranks import call, results
from xspawn._workers import popen


def _run(index: int, uid: str) -> None:
    function, args, _ = call.received(uid)
    function(index, *args)


class _ResultFile:
    """Stands in for the queue of rank 0's result. That is read when the ranks have ended, and by
    then a tensor in it could not be received, and a large value would have blocked its sender."""

    def __init__(self) -> None:
        self._path = Path(roles.current.workspace["folder"], f"result-{os.urandom(8).hex()}")

    def put(self, value: object) -> None:
        self._path.write_bytes(results.dump_value(value))

    def get(self) -> Any:
        data = self._path.read_bytes()
        self._path.unlink()
        return results.load_value(data, 0)


class _Multiprocessing:
    """Stands in for torch.multiprocessing, which would put the ranks' tensors in shared memory.
    Lightning takes a module's weights out of it again, but nothing else."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def get_context(self, method: str) -> object:
        return SimpleNamespace(SimpleQueue=_ResultFile)

    def start_processes(self, function: Any, args: Any = (), **options: Any) -> Any:
        with call.Call(function, args, {}) as sent:
            how = popen.StartOptions("process", sent.take_snapshot(), {})
        with popen.starting_as(how):
            return self._real.start_processes(_run, (sent.uid,), **options)


@needs("mp", _MultiProcessingLauncher="launch is_interactive_compatible ()._start_method")
def adapt_launcher(library: Any) -> None:
    launcher_type = library._MultiProcessingLauncher
    assign(library, "mp", _Multiprocessing(library.mp))
    assign(launcher_type, "is_interactive_compatible", True)

    @wraps(launcher_type, "launch")
    def _(original: Any, launcher: Any, *args: Any, **kwargs: Any) -> Any:
        # In the launcher itself, so that it does for its ranks what it does under spawn.
        launcher._start_method = "spawn"
        return original(launcher, *args, **kwargs)


@needs("MPIEnvironment.detect")
def adapt_mpi(library: Any) -> None:
    @wraps(library.MPIEnvironment, "detect")
    def _(original: Any) -> Any:
        # Asking starts MPI in this process, and only an MPI launcher can make the answer yes.
        signs = "PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"
        return any(name in os.environ for name in signs) and original()
