"""The torch adapters: shared storages, the first failure of spawn's ranks, and DataLoader.

Read against torch 2.13.
"""

import atexit
import contextlib
import faulthandler
import os
import sys
import time
from collections.abc import Callable
from multiprocessing import connection, util
from types import ModuleType
from typing import TYPE_CHECKING

from xspawn import _core
from xspawn._adapters.seams import needs
from xspawn._base import roles
from xspawn._base.patching import wraps
from xspawn._transfer.values import generators, views
from xspawn._workers import probes, starts, traces

if TYPE_CHECKING:
    from torch.multiprocessing import ProcessContext

# This is a finalizer's priority. A queue waits for its feeder thread earlier, at -5.
_AFTER_QUEUES = -10


@needs("UntypedStorage.share_memory_ default_generator random._seed_custom_device")
def adapt_values(torch: ModuleType) -> None:
    """Count the seedings, and mark the storages that the user has shared on purpose."""
    generators.TORCH.note_birth(torch)

    @wraps(torch.random, "_seed_custom_device")
    def count(original: Callable[..., object], *args: object) -> object:
        """Count a seeding. `manual_seed` calls this, under whatever name it was imported."""
        generators.TORCH.seedings += 1
        return original(*args)

    @wraps(torch.UntypedStorage, "share_memory_")
    def _(
        original: Callable[..., object], storage: object, *args: object, **kwargs: object
    ) -> object:
        setattr(storage, views.ON_PURPOSE, True)
        return original(storage, *args, **kwargs)


def _blame(library: ModuleType, context: "ProcessContext", raised: BaseException) -> BaseException:
    """Return torch's exception for the rank that failed first.

    torch itself reports the rank that it saw exit first, which is often a bystander.
    """
    found = roles.current.relay.report([p._popen.id for p in context.processes], False)
    if not found:
        return raised
    index = context.pids().index(found["pid"])
    plain, code = _core.without_colour(found["report"]), context.processes[index].exitcode
    if found["raised"]:
        text = f"\n\n-- Process {index} terminated with the following error:\n{plain}"
        error: BaseException = library.ProcessRaisedException(text, index, found["pid"])
    else:
        name = _core.signal_name(-code) if code < 0 else None
        text = f"process {index} terminated with " + (
            f"signal {name}" if name else f"exit code {code}"
        )
        error = library.ProcessExitedException(
            f"{text}\n\n{plain}", index, found["pid"], code, name
        )
    setattr(error, traces.REPORT, found["report"])
    return error


@needs(
    *(
        f"torch.multiprocessing.spawn:{seam}"
        for seam in (
            "ProcessContext.join",
            "ProcessRaisedException",
            "ProcessExitedException",
            "ProcessException",
            "ProcessContext().sentinels",
            "ProcessContext().error_files",
        )
    )
)
def adapt_spawn(torch: ModuleType) -> None:
    library = sys.modules["torch.multiprocessing.spawn"]

    @wraps(library.ProcessContext, "join")
    def _(
        original: Callable[..., object],
        context: "ProcessContext",
        timeout: float | None = None,
        *args: object,
        **kwargs: object,
    ) -> object:
        ids = [getattr(process._popen, "id", 0) for process in context.processes]
        if not all(ids) or not context.sentinels:
            return original(context, timeout, *args, **kwargs)
        roles.current.relay.set_awaited(ids, True)
        try:
            ready = connection.wait(list(context.sentinels), timeout)
            ended = [context.processes[context.sentinels[sentinel]] for sentinel in ready]
            for process in ended:
                process.join()
            if any(process.exitcode for process in ended):
                # The probe comes before torch stops the ranks, since one may still be unwinding the
                # real cause.
                probes.probe(ids)
            try:
                return original(context, 0, *args, **kwargs)
            except library.ProcessException as raised:
                error = _blame(library, context, raised)
            for file in context.error_files:
                with contextlib.suppress(OSError):
                    os.unlink(file)
            raise error
        finally:
            roles.current.relay.set_awaited(ids, False)


@needs("_set_worker_signal_handlers")
def adapt_loader(signal_handling: ModuleType) -> None:
    @wraps(signal_handling, "_set_worker_signal_handlers")
    def _(original: Callable[..., object]) -> None:
        if not isinstance(worker := roles.current, roles.Worker):
            original()
            return
        # Python's handlers name the line of a crash, and then pass the signal on to torch's.
        faulthandler.disable()
        original()
        faulthandler.enable(worker.probe_socket)


@needs("_MultiProcessingDataLoaderIter")
def adapt_epoch(dataloader: ModuleType) -> None:
    @wraps(dataloader._MultiProcessingDataLoaderIter, "__init__")
    def _(original: Callable[..., object], *args: object, **kwargs: object) -> None:
        with starts.at_one_moment():
            original(*args, **kwargs)


def _wait_for_receivers() -> None:
    """Wait up to a second for the tensors that this worker has sent to be received.

    A tensor in a queue can be received only while its sender lives. A spawned process takes a while
    to exit, and programs have come to rely on that.
    """
    sharer = sys.modules.get("multiprocessing.resource_sharer")
    has_sent = sharer and sharer._resource_sharer._address
    if (
        sharer
        and has_sent
        and roles.is_worker()
        and sys.modules["torch"].utils.data.get_worker_info() is None
    ):
        deadline = time.monotonic() + 1
        while sharer._resource_sharer._cache and time.monotonic() < deadline:
            time.sleep(0.002)
        sharer._resource_sharer._cache.clear()  # This spares a later call the same wait.
        time.sleep(0.005)  # A descriptor leaves the list just before it is sent.


@needs("multiprocessing.util:Finalize multiprocessing.util:is_exiting")
def adapt_exit(torch: ModuleType) -> None:
    """Make a worker wait for its tensors' receivers after its queues have been flushed.

    Queues send their last items, and the sharer's socket is removed, in multiprocessing's exit
    handler. That runs before atexit's other handlers up to Python 3.12, and after them from then
    on.
    """

    def unlink(path: str) -> None:
        if util.is_exiting():
            _wait_for_receivers()
        os.unlink(path)

    @wraps(util.Finalize, "__init__")
    def _(
        original: Callable[..., object],
        finalizer: object,
        obj: object,
        callback: Callable[..., object],
        *args: object,
        **kwargs: object,
    ) -> None:
        if roles.is_worker() and callback is os.unlink and type(obj).__name__ == "SocketListener":
            callback, kwargs["exitpriority"] = unlink, _AFTER_QUEUES
        original(finalizer, obj, callback, *args, **kwargs)

    @atexit.register
    def _() -> None:
        if util.is_exiting():
            _wait_for_receivers()
        else:
            util.Finalize(None, _wait_for_receivers, exitpriority=_AFTER_QUEUES)
