"""torch's tensors, as private copies unless the user has shared them.

Read against torch 2.13.
"""

import ctypes
import functools
import io
import pickle
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from xspawn._base import notices
from xspawn._stored import stored
from xspawn._transfer.values import buffers, gpu_choice, reducers, views

if TYPE_CHECKING:
    import torch

_HANDLE = "_xspawn_handle"  # This attribute holds the IPC handle of a shared CUDA storage.


def _bytes_of(storage: "torch.UntypedStorage") -> Any:
    """Return a buffer over a CPU storage's memory, which keeps the storage alive."""
    view = (ctypes.c_ubyte * storage.nbytes()).from_address(storage.data_ptr())
    vars(view)["storage"] = storage
    return view


def _storage_of(obj: Any) -> "torch.UntypedStorage | None":
    """Return the storage behind a tensor or behind a result of `_bytes_of`, or None."""
    torch = sys.modules.get("torch")
    if torch and issubclass(type(obj), torch.Tensor) and obj.layout == torch.strided:
        return obj.untyped_storage()
    return vars(obj).get("storage") if issubclass(type(obj), ctypes.Array) else None


@stored
def _new_storage(data: bytes | bytearray | memoryview, device: str) -> "torch.UntypedStorage":
    import torch

    if device.startswith("cuda"):
        device = str(gpu_choice.for_global(device))
    if len(data) == 0:
        return torch.UntypedStorage(0, device=device)
    if len(data) < buffers.SMALLEST_STORED and device == "cpu":
        storage = torch.UntypedStorage(len(data))  # torch's own copy could start its threads.
        ctypes.memmove(storage.data_ptr(), bytes(data), len(data))
        return storage
    return torch.frombuffer(data, dtype=torch.uint8).to(device).untyped_storage()


@stored
def _new_storage_over(memory: memoryview) -> "torch.UntypedStorage":
    import torch

    return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()


@stored
def _new_shared_storage(
    rebuild: "Callable[..., torch.UntypedStorage]", args: tuple[object, ...]
) -> "torch.UntypedStorage":
    storage = rebuild(*args)
    if rebuild.__name__ == "rebuild_storage_filename":
        storage._shared_incref()  # torch has taken off the count that it expects a sender to add.
    setattr(storage, views.ON_PURPOSE, True)
    return storage


@stored
def _open_device_storage(handle: tuple[object, ...]) -> "torch.UntypedStorage":
    import torch

    torch.cuda._lazy_init()
    storage = torch.UntypedStorage._new_shared_cuda(*handle)
    setattr(storage, views.ON_PURPOSE, True)
    setattr(storage, _HANDLE, handle)  # torch refuses to share what it has been lent.
    return storage


def _reduce_shared_on_device(storage: "torch.UntypedStorage") -> reducers.Reduced:
    """Reduce a shared CUDA storage to its IPC handle.

    torch expects one receiver for each handle, but a snapshot has any number. Receivers are
    therefore not counted, and the hand-over keeps the storage alive.
    """
    torch = sys.modules["torch"]
    if not hasattr(storage, _HANDLE):
        *where, counter, offset, event, _ = storage._share_cuda_()
        torch.UntypedStorage._release_ipc_counter_cuda(counter, offset)
        setattr(storage, _HANDLE, (*where, counter + b"-none", offset, event, False))
    torch.cuda.synchronize(storage.device)
    return _open_device_storage, (getattr(storage, _HANDLE),)


def is_lent(obj: object) -> bool:
    """Tell whether an object is a CUDA storage that is shared through an IPC handle."""
    return type(obj).__name__ == "UntypedStorage" and hasattr(obj, _HANDLE)


def needs_torch_to_share(obj: Any) -> bool:
    """Tell whether a tensor or storage needs torch's reducer, to be shared as a fork shares it.

    That holds on a device, and for a storage that torch has moved to shared memory by itself. Our
    own reducers lead from a CPU tensor to its storage, and keep shared what the user has shared.
    """
    storage = getattr(obj, "_untyped_storage", obj)
    if storage.device.type != "cpu":
        return True
    is_storage = type(obj).__name__ == "UntypedStorage"
    return is_storage and bool(obj.is_shared()) and not hasattr(obj, views.ON_PURPOSE)


def host_bytes(storage: "torch.UntypedStorage") -> pickle.PickleBuffer | bytes:
    """Return a storage's bytes for a pickle, copied to host memory if they are on a device."""
    return pickle.PickleBuffer(_bytes_of(storage.cpu())) if storage.nbytes() else b""


def _reduce_shared(storage: "torch.UntypedStorage") -> reducers.Reduced:
    """Reduce a CPU storage that the user has shared.

    Under the file_system strategy torch expects one receiver for each pickle, but a snapshot has
    any number. Receivers are therefore not counted, and the notebook's own storage keeps the file.
    """
    rebuild, args = sys.modules["torch"].multiprocessing.reductions.reduce_storage(storage)
    if rebuild.__name__ == "rebuild_storage_filename":
        storage._shared_decref()
    return _new_shared_storage, (rebuild, args)


def _reduce_storage(storage: "torch.UntypedStorage") -> reducers.Reduced:
    device = storage.device
    if device.type == "cuda" and getattr(storage, views.ON_PURPOSE, False) and storage.nbytes():
        return _reduce_shared_on_device(storage)
    if device.type == "cpu" and getattr(storage, views.ON_PURPOSE, False):
        return _reduce_shared(storage)
    borrowed = device.type == "cpu" and not storage.resizable() and not storage.is_shared()
    if borrowed and (shared := views.current.shared_bytes(storage.data_ptr(), storage.nbytes())):
        return _new_storage_over, (shared,)
    if borrowed and storage.nbytes():
        views.current.overlaps.note_storage(storage)
        if memory := views.current.overlaps.memory_for(storage):
            return _new_storage_over, (memory,)
    return _new_storage, (host_bytes(storage), str(device))


@stored
def _new_result_storage(data: bytes | bytearray, device: str) -> "torch.UntypedStorage":
    import torch

    storage = torch.UntypedStorage(len(data), device="cpu")
    if data:
        storage.copy_(torch.frombuffer(data, dtype=torch.uint8).untyped_storage())
    if device == "cpu":
        return storage
    on_host = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
    return gpu_choice.for_result(on_host, device).untyped_storage()


def reduce_in_result(obj: Any) -> reducers.Reduced | None:
    """Reduce a storage in a result. torch's pickling copies it for each tensor that views it."""
    name = f"{type(obj).__module__}.{type(obj).__name__}"
    if name == "torch.storage.TypedStorage":
        return _reduce_typed(obj)
    if name == "torch.storage.UntypedStorage" and obj.device.type != "meta":
        return _new_result_storage, (host_bytes(obj), gpu_choice.name_in_result(obj.device))
    return None


def load_old_result(data: bytes) -> object:
    """Load a storage that an earlier release stored through torch.storage._load_from_bytes."""
    import torch

    def place(storage: "torch.UntypedStorage", device: str) -> "torch.UntypedStorage | None":
        return storage if gpu_choice.device_for_result(device).type == "cpu" else None

    return torch.load(io.BytesIO(data), map_location=place, weights_only=False)


@stored
def _new_typed_storage(
    storage: "torch.UntypedStorage", dtype: "torch.dtype"
) -> "torch.TypedStorage":
    return sys.modules["torch"].storage.TypedStorage(
        wrap_storage=storage, dtype=dtype, _internal=True
    )


def _reduce_typed(storage: "torch.TypedStorage") -> reducers.Reduced:
    return _new_typed_storage, (storage._untyped_storage, storage.dtype)


def _rebuild_from_bytes(storage: Any, *layout: object) -> "torch.Tensor":
    import torch

    if type(storage) is torch.UntypedStorage:
        storage = _new_typed_storage(storage, torch.uint8)
    return torch._utils._rebuild_tensor_v3(storage, *layout)


@stored
def _tensor_rebuilder() -> Callable[..., object]:
    return _rebuild_from_bytes


def reduce_rebuilder(function: types.FunctionType) -> reducers.Reduced | None:
    """Reduce the function with which torch rebuilds a tensor of a newer dtype, such as uint16.

    It is given an untyped storage, and relies on torch's own pickling to make that a typed one.
    The files that `torch.save` has written hold its name, so torch cannot rename it.
    """
    if function.__name__ == "_rebuild_tensor_v3" and function.__module__ == "torch._utils":
        return _tensor_rebuilder, ()
    return None


@stored
def _new_parameter(cls: type, rebuild: Callable[..., object], *args: object) -> object:
    parameter = rebuild(*args)
    parameter.__class__ = cls
    return parameter


def _reduce_with_class(tensor: "torch.Tensor") -> reducers.Reduced | None:
    """Reduce an instance of a subclass of Parameter, which torch would rebuild as a plain one."""
    cls, parameter = type(tensor), sys.modules["torch"].nn.Parameter
    if cls is parameter or cls.__reduce_ex__ is not parameter.__reduce_ex__:
        return None
    rebuild, args = tensor.__reduce_ex__(5)
    return _new_parameter, (cls, rebuild, *args)


@stored
def _with_grad(tensor: "torch.Tensor", grad: object) -> None:
    tensor.grad = grad


@functools.cache
def _end_of_graph() -> "type[torch.autograd.Function]":
    """Return the operation that stands for the part of a graph that a worker does not have."""
    import torch

    class LeftInNotebook(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(ctx: Any, tensor: torch.Tensor, leaf: torch.Tensor) -> torch.Tensor:
            ctx.mark_dirty(tensor)
            return tensor

        @staticmethod
        def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, None]:
            notices.warn_once(
                "end of graph",
                "`backward` has reached a tensor that was computed outside this worker. Its graph "
                "cannot be sent, so the gradient goes no further. Compute the tensor inside the "
                "worker, or `detach` it.",
            )
            return None, None

    return LeftInNotebook


@stored
def _as_computed(tensor: "torch.Tensor", _: object) -> None:
    """Make a tensor the result of a computation again. Unpickling has made it a leaf."""
    if not tensor.is_leaf:  # A nested tensor is rebuilt as a view of its values.
        return
    torch = sys.modules["torch"]
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.empty(0, device="cpu", dtype=torch.float32, requires_grad=True)
        _end_of_graph().apply(tensor.requires_grad_(False), leaf)


def reduce_tensor(tensor: "torch.Tensor") -> reducers.Reduced | None:
    """Reduce a tensor with what torch's pickling drops: its gradient, class or being no leaf."""
    torch = sys.modules["torch"]
    if (
        type(tensor) is torch.Tensor
        and tensor.is_nested
        and tensor.is_leaf
        and tensor.requires_grad
    ):
        # torch would rebuild it as a view of values that are computed from it.
        return torch.Tensor.requires_grad_, (tensor.detach(),), tensor.grad, None, None, _with_grad
    if tensor.is_leaf and tensor.grad is None:
        return _reduce_with_class(tensor)
    make, args, *rest = _reduce_with_class(tensor) or tensor.__reduce_ex__(5)
    if any(rest):
        return None
    if tensor.is_leaf:
        return make, args, tensor.grad, None, None, _with_grad
    return make, args, (), None, None, _as_computed


reducers.register("torch.storage.UntypedStorage", _reduce_storage)
reducers.register("torch.storage.TypedStorage", _reduce_typed)
# An optimizer's own `__getstate__` drops what a subclass or a scheduler has added.
reducers.register(
    "torch.optim.optimizer.Optimizer", lambda o: (object.__new__, (type(o),), dict(vars(o)))
)
reducers.remarks[_new_storage] = lambda _, device: (
    "" if device == "cpu" else f"copied through host memory to {device}"
)
reducers.remarks[_open_device_storage] = lambda _: "shared with the notebook, on its GPU"
buffers.base_finders.append(_storage_of)
buffers.viewers["UntypedStorage"] = _bytes_of
