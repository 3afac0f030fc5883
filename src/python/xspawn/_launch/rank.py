"""What every rank does around the user's function, whoever started it."""

import os
import sys
from collections.abc import Callable
from multiprocessing import context, reduction
from typing import Any

from xspawn import _adapters, _core, _imports
from xspawn._adapters import distributed
from xspawn._context import here
from xspawn._launch import call, results
from xspawn._workers import life, streams, traces


class Process(context.SpawnProcess):
    """Starts through xspawn even in a script, whose multiprocessing is not adapted."""

    @staticmethod
    def _Popen(process: Any) -> Any:
        from xspawn._workers.popen import Popen

        return Popen(process)


def _take(descriptor: Any) -> int:
    return int(descriptor.detach())


class Passed:
    """A descriptor, which arrives in the rank as its number there."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def __reduce__(self) -> tuple[Any, ...]:
        return _take, (reduction.DupFd(self._fd),)


def _check_mpi_world(mpi: Any, engine: str) -> None:
    if not mpi.Is_initialized():
        return
    size, wanted = mpi.COMM_WORLD.Get_size(), int(os.environ["WORLD_SIZE"])
    if size == wanted:
        return
    text = f"MPI's world has the size {size}, but {wanted} ranks were launched. "
    cures = {
        "mpi": "mpiexec and mpi4py belong to different MPI libraries; get both from one source.",
        "slurm": 'Name the way that Slurm starts this MPI: engine_args=["--mpi=pmi2"], or pmix.',
    }
    if engine in cures:
        raise RuntimeError(text + cures[engine])
    here.warn_once(f"mpi world {here.cell}", f'{text}To use MPI, launch with engine="mpi".')


def prepare(listener: int | None, engine: str = "local") -> None:
    if listener is not None:
        distributed.listener.append(listener)
    _adapters.install(_adapters.IN_RANKS)
    _imports.when_imported("mpi4py.MPI", lambda mpi: _check_mpi_world(mpi, engine))


def run(
    work: Callable[[], object],
    deliver: Callable[[bytes], object],
    naming: results.Naming | None = None,
) -> None:
    """Deliver what `work` returns. Deliver what it raises too, and then exit."""
    try:
        try:
            value = work()
        except SystemExit as leaving:
            if leaving.code not in (None, 0):
                raise
            value = None
        data = results.dump_value(value, naming)
    except Exception as error:
        streams.flush()
        traces.report_failure(error)
        deliver(results.dump_error(error, naming))
        raise SystemExit(1) from None
    streams.flush()
    deliver(data)


def linger(socket: int) -> None:
    """The rank that serves the store stays until its socket is closed: the others may need it."""
    if distributed.served and here.board:
        distributed.leave_groups()
        life.tell_imports()
        here.board.rest()
        _core.receive(socket)


def main(socket: int, listener: int | None, token: str) -> None:
    """Of a rank that xspawn.launch has started on this host."""
    prepare(listener)

    def work() -> object:
        function, args, kwargs = call.received(token)
        return function(*args, **kwargs)

    run(work, lambda data: _core.send(socket, data, []))
    linger(socket)
    finish_mpi()


def finish_mpi() -> None:
    """Workers end without the interpreter's last steps, in which mpi4py would do this."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and mpi.Is_initialized() and not mpi.Is_finalized():
        mpi.Finalize()
