"""torch: global tensors as private copies, and the first failure of spawn's ranks.

Read against torch 2.13.
"""

import atexit
import contextlib
import ctypes
import faulthandler
import io
import os
import pickle
import sys
import time
from multiprocessing import connection, util
from typing import Any

from xspawn import _core
from xspawn._adapters.patching import wraps
from xspawn._context import here
from xspawn._transfer import buffers, generators, reducers, views
from xspawn._workers import probes, traces

_AFTER_QUEUES = -10  # As a finalizer's priority: a queue waits for its thread at -5.


def _bytes_of(storage: Any) -> Any:
    view = (ctypes.c_ubyte * storage.nbytes()).from_address(storage.data_ptr())
    vars(view)["storage"] = storage
    return view


def _new_storage(data: Any, device: str) -> Any:
    import torch

    if len(data) == 0:
        return torch.UntypedStorage(0, device=device)
    large = len(data) >= buffers.SMALLEST_STORED
    tensor = torch.frombuffer(data, dtype=torch.uint8)
    return tensor.to(device, copy=not large).untyped_storage()


def _new_storage_over(memory: memoryview) -> Any:
    import torch

    return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()


def _new_shared_storage(rebuild: Any, args: tuple[Any, ...]) -> Any:
    storage = rebuild(*args)
    setattr(storage, views.ON_PURPOSE, True)
    return storage


def _reduce_storage(storage: Any) -> reducers.Reduced:
    torch, device = sys.modules["torch"], storage.device
    if device.type == "cpu" and getattr(storage, views.ON_PURPOSE, False):
        return _new_shared_storage, torch.multiprocessing.reductions.reduce_storage(storage)
    borrowed = device.type == "cpu" and not storage.resizable() and not storage.is_shared()
    if borrowed and (shared := views.current.shared_bytes(storage.data_ptr(), storage.nbytes())):
        return _new_storage_over, (shared,)
    data = pickle.PickleBuffer(_bytes_of(storage.cpu())) if storage.nbytes() else b""
    return _new_storage, (data, str(device))


def _new_typed_storage(storage: Any, dtype: Any) -> Any:
    return sys.modules["torch"].storage.TypedStorage(
        wrap_storage=storage, dtype=dtype, _internal=True
    )


def _with_grad(tensor: Any, grad: Any) -> None:
    tensor.grad = grad


def _reduce_tensor(tensor: Any) -> reducers.Reduced | None:
    if not tensor.is_leaf or tensor.grad is None:
        return None
    make, args, *rest = tensor.__reduce_ex__(5)
    return None if any(rest) else (make, args, tensor.grad, None, None, _with_grad)


def _load_script(data: bytes) -> Any:
    import torch

    return torch.jit.load(io.BytesIO(data))


def _reduce_script(script: Any) -> reducers.Reduced:
    return _load_script, (script.save_to_buffer(),)


def _adapt_values(torch: Any) -> None:
    reducers.register("torch.storage.UntypedStorage", _reduce_storage)
    reducers.register(
        "torch.storage.TypedStorage", lambda s: (_new_typed_storage, (s._untyped_storage, s.dtype))
    )
    # Its own __getstate__ drops what a subclass or a scheduler has added.
    reducers.register(
        "torch.optim.optimizer.Optimizer", lambda o: (object.__new__, (type(o),), dict(vars(o)))
    )
    reducers.register("torch.Tensor", _reduce_tensor)
    reducers.register(f"torch.jit.{torch.jit.ScriptFunction.__qualname__}", _reduce_script)
    reducers.register("torch.jit._script.RecursiveScriptModule", _reduce_script)
    reducers.remarks[_new_storage] = lambda _, device: (
        "" if device == "cpu" else f"copied through host memory to {device}"
    )
    buffers.owner_finders.append(
        lambda e: vars(e).get("storage") if isinstance(e, ctypes.Array) else None
    )
    buffers.viewers[torch.UntypedStorage] = _bytes_of

    @wraps(torch.UntypedStorage, "share_memory_")
    def _(original: Any, storage: Any, *args: Any, **kwargs: Any) -> Any:
        setattr(storage, views.ON_PURPOSE, True)
        return original(storage, *args, **kwargs)


def _blame(library: Any, context: Any, raised: Any) -> BaseException:
    """torch reports the rank that it saw exit first, which is often a bystander."""
    found = here.ask("report", ids=[p._popen.id for p in context.processes], any_exit=False)
    if not found["text"]:
        return raised  # type: ignore[no-any-return]
    index = context.pids().index(found["pid"])
    plain, code = _core.without_colour(found["text"]), context.processes[index].exitcode
    if found["raised"]:
        text = f"\n\n-- Process {index} terminated with the following error:\n{plain}"
        error = library.ProcessRaisedException(text, index, found["pid"])
    else:
        name = found["headline"].rpartition(" ")[2] if code < 0 else None
        text = f"process {index} terminated with " + (
            f"signal {name}" if name else f"exit code {code}"
        )
        error = library.ProcessExitedException(
            f"{text}\n\n{plain}", index, found["pid"], code, name
        )
    setattr(error, traces.REPORT, found["text"])
    return error  # type: ignore[no-any-return]


def _adapt_spawn(library: Any) -> None:
    @wraps(library.ProcessContext, "join")
    def _(
        original: Any, context: Any, timeout: float | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        ids = [getattr(process._popen, "id", 0) for process in context.processes]
        if not all(ids) or not context.sentinels:
            return original(context, timeout, *args, **kwargs)
        here.tell("claim", ids=ids, claimed=True)
        try:
            ready = connection.wait(list(context.sentinels), timeout)
            ended = [context.processes[context.sentinels[sentinel]] for sentinel in ready]
            for process in ended:
                process.join()
            if any(process.exitcode for process in ended):
                probes.probe(ids)  # Before torch stops them: one may be unwinding the real cause.
            try:
                return original(context, 0, *args, **kwargs)
            except library.ProcessException as raised:
                error = _blame(library, context, raised)
            for file in context.error_files:
                with contextlib.suppress(OSError):
                    os.unlink(file)
            raise error
        finally:
            here.tell("claim", ids=ids, claimed=False)


def adapt_loader(signal_handling: Any) -> None:
    @wraps(signal_handling, "_set_worker_signal_handlers")
    def _(original: Any) -> None:
        if not here.board:
            original()
            return
        # Python's handlers name the line of a crash, and then pass the signal on to torch's.
        faulthandler.disable()
        original()
        faulthandler.enable(here.line)


def _wait_for_receivers() -> None:
    """A tensor in a queue can be received only while its sender lives. A spawned process takes a
    while to exit, and programs have come to rely on that."""
    sharer = sys.modules.get("multiprocessing.resource_sharer")
    has_sent = sharer and sharer._resource_sharer._address
    if (
        sharer
        and has_sent
        and here.board
        and sys.modules["torch"].utils.data.get_worker_info() is None
    ):
        deadline = time.monotonic() + 1
        while sharer._resource_sharer._cache and time.monotonic() < deadline:
            time.sleep(0.002)
        sharer._resource_sharer._cache.clear()  # Nobody is waited for twice.
        time.sleep(0.005)  # A descriptor leaves the list just before it is sent.


def _keep_sharing_at_exit() -> None:
    """Queues send their last items, and the sharer's socket is removed, in multiprocessing's exit
    handler. That runs before atexit's others up to Python 3.12, and after them from then on."""

    def unlink(path: str) -> None:
        if util.is_exiting():
            _wait_for_receivers()
        os.unlink(path)

    @wraps(util.Finalize, "__init__")
    def _(
        original: Any, finalizer: Any, obj: Any, callback: Any, *args: Any, **kwargs: Any
    ) -> None:
        if here.board and callback is os.unlink and type(obj).__name__ == "SocketListener":
            callback, kwargs["exitpriority"] = unlink, _AFTER_QUEUES
        original(finalizer, obj, callback, *args, **kwargs)

    @atexit.register
    def _() -> None:
        if util.is_exiting():
            _wait_for_receivers()
        else:
            util.Finalize(None, _wait_for_receivers, exitpriority=_AFTER_QUEUES)


def adapt(torch: Any) -> None:
    generators.TORCH.note_birth(torch)
    _adapt_values(torch)
    _adapt_spawn(sys.modules["torch.multiprocessing.spawn"])
    _keep_sharing_at_exit()
