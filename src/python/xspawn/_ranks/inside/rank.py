"""What every rank does around the user's function, whoever started it."""

import contextlib
import os
import sys
from collections.abc import Callable
from pathlib import Path

from xspawn import _core
from xspawn._base import roles
from xspawn._ranks import call, fixed, peeks, result_classes, results
from xspawn._transfer import kept
from xspawn._transfer.model import unsendable
from xspawn._workers import displays, gpus, streams, traces
from xspawn._workers.inside import lifecycle


def own_role() -> roles.Rank:
    assert isinstance(roles.current, roles.Rank)
    return roles.current


def run(
    work: Callable[[], object],
    deliver: Callable[[bytes], object],
    naming: results.Naming | None = None,
) -> None:
    """Call `work`, and deliver its pickled result. If it raises, deliver the error and exit."""
    try:
        try:
            value = work()
        except SystemExit as leaving:
            if leaving.code not in (None, 0):
                raise
            value = None
        gpus.wait()
        displays.display(*displays.take_open_figures(but=value))
        data = results.dump_value(value, naming)
    except Exception as raised:
        error = unsendable.as_not_sent(raised)
        streams.flush()
        traces.report_failure(error)
        deliver(results.dump_error(error, naming))
        raise SystemExit(1) from None
    streams.flush()
    deliver(data)


def _leave_groups() -> None:
    """Close the gloo connections, so that peers which wait for this rank fail and do not hang."""
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        return
    if distributed.get_backend() in ("gloo", "undefined", "cpu:gloo"):
        distributed.destroy_process_group()


def finish(rank: roles.Rank) -> None:
    """End a rank's part in the launch.

    The rank that serves torch's store waits until its socket is closed, since the others may still
    need the store.
    """
    if rank.store is not None:
        _leave_groups()
        lifecycle.tell_imports()
        rank.status.rest()
        _core.receive(rank.socket)
    # Workers end without the interpreter's last steps, in which mpi4py would do this.
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and mpi.Is_initialized() and not mpi.Is_finalized():
        mpi.Finalize()


def main(uid: str, folder: str, is_listed: bool) -> None:
    """Run the call with this uid, in a rank that `xspawn.launch` has started on this host.

    `folder` is empty if the run has none.
    """
    rank = own_role()
    namer = result_classes.Namer() if folder else None
    if folder:
        rank.on_step = peeks.Answerer(os.path.join(folder, peeks.FOLDER), result_classes.Namer())

    def work() -> object:
        if folder:
            fixed.enter(folder)
        function, args, kwargs = call.received(uid)
        return function(*args, **kwargs)

    def deliver(data: bytes) -> None:
        # A later kernel needs the classes. On a full disk the result goes without them.
        if is_listed and namer and namer.records:
            with contextlib.suppress(Exception):
                kept.write(
                    namer.records, Path(folder, result_classes.DEFINITIONS), with_settings=False
                )
        _core.send(rank.socket, data, [])

    run(work, deliver, namer)
    finish(rank)
