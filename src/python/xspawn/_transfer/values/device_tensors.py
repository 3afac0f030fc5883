"""CUDA tensors among the globals. They wait in host memory until a worker first uses them.

A waiting tensor is a CPU tensor of a subclass that intercepts every operation. The first that needs
its values on the device turns it, in place, into the tensor that it stands for. Native code that
bypasses the subclass sees the right values on the CPU. Read against torch 2.10 and 2.13.
"""

import functools
import os
import re
import sys
import threading
import weakref
from typing import Any

from xspawn._base import roles
from xspawn._stored import stored
from xspawn._transfer.values import reducers, tensors, views

# On the host's storage: the device that it came from, and then its copy on a device.
_HOME, _PLACED = "_xspawn_home", "_xspawn_placed"
_NEEDS_NO_VALUES = {
    *("shape", "dtype", "ndim", "layout", "requires_grad", "is_leaf", "grad", "grad_fn", "size"),
    *("dim", "numel", "stride", "element_size", "is_floating_point", "is_complex", "is_sparse"),
    *("requires_grad_", "__len__", "__hash__", "_has_compatible_shallow_copy_type"),
}
_lock = threading.RLock()
_copies: "weakref.WeakValueDictionary[int, _ThroughHost]" = weakref.WeakValueDictionary()


class _ThroughHost:
    """One for each storage, so that a pickle keeps views and tied weights together."""

    def __init__(self, storage: Any) -> None:
        self._storage = storage

    def __reduce__(self) -> reducers.Reduced:
        storage = self._storage
        home = str(_device_for(storage) if storage.device.type == "cpu" else storage.device)
        return _new_waiting_storage, (tensors.host_bytes(storage), home)


@stored
def _new_waiting_storage(data: Any, device: str) -> Any:
    storage = tensors._new_storage(data, "cpu")
    setattr(storage, _HOME, device)
    return storage


@stored
def _new_waiting_tensor(storage: Any, cls: type, dtype: Any, view: Any, needs_grad: bool) -> Any:
    torch = sys.modules["torch"]
    plain = torch.empty(0, dtype=dtype, device="cpu").set_(storage, *view)
    return torch.Tensor._make_subclass(_waiting(cls), plain, needs_grad)


@stored
def _set_tensor_state(tensor: Any, state: tuple[Any, dict[str, Any]]) -> None:
    with sys.modules["torch"]._C.DisableTorchFunctionSubclass():
        tensor.grad = state[0]
    vars(tensor).update(state[1])


def _local_rank() -> int | None:
    match = re.search(r"(?:^|/)rank (\d+)$", roles.current.label)
    if match and isinstance(roles.current, roles.Rank):
        return int(os.environ.get("LOCAL_RANK", match[1]))
    return int(match[1]) if match else None


def _device_for(storage: Any) -> Any:
    """In a rank, the GPU that it uses. Elsewhere the notebook's, if this process can see it."""
    torch = sys.modules["torch"]
    cuda, home, rank = torch.cuda, torch.device(getattr(storage, _HOME)), _local_rank()
    count = cuda.device_count()
    if not count:
        raise RuntimeError(f"this tensor was on {home}, and {roles.current.label} sees no GPU")
    current = cuda.current_device() if cuda.is_initialized() else 0
    if rank is None:
        return home if home.index < count else torch.device("cuda", current)
    used = (index for index in range(count) if cuda.memory_reserved(index))
    return torch.device("cuda", current or next(used, rank % count))


def _become_plain(tensor: Any) -> None:
    tensor.__class__ = type(tensor).__base__


def _place(tensor: Any) -> None:
    torch = sys.modules["torch"]
    with _lock, torch.inference_mode(False), torch.no_grad():
        if not _is_waiting(tensor):
            return
        host, grad = tensor.untyped_storage(), tensor.grad
        if not hasattr(host, _PLACED):
            placed = torch.UntypedStorage(host.nbytes(), device=_device_for(host))
            setattr(host, _PLACED, placed.copy_(host))
        placed = getattr(host, _PLACED)
        tensor.data = torch.empty(0, dtype=tensor.dtype, device=placed.device).set_(
            placed, tensor.storage_offset(), tensor.size(), tensor.stride()
        )
        _become_plain(tensor)
        if grad is not None:
            _place(grad)


def _is_waiting(obj: object) -> bool:
    return "_xspawn_waits" in vars(type(obj))


def _goes_elsewhere(name: str, tensor: Any, args: Any, kwargs: Any) -> bool:
    """Whether the call copies it to another device, and so can start from the host."""
    torch = sys.modules["torch"]
    host = tensor.untyped_storage()
    if hasattr(host, _PLACED) or (tensor.requires_grad and torch.is_grad_enabled()):
        return False
    target = "cpu" if name == "cpu" else kwargs.get("device", next(iter(args), None))
    if name == "cuda" and target is None:
        target = "cuda"
    if not isinstance(target, str | int | torch.device):
        return False
    device = torch.device("cuda", target) if isinstance(target, int) else torch.device(target)
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    return bool(device.type != "cuda" or device != _device_for(host))


def _intercept(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    torch, kwargs = sys.modules["torch"], kwargs or {}
    name = getattr(function, "__name__", "")
    accessor = name if name in ("__get__", "__set__") else ""
    name = function.__self__.__name__ if accessor else name
    with torch._C.DisableTorchFunctionSubclass():
        if name in _NEEDS_NO_VALUES and accessor != "__set__":
            return function(*args, **kwargs)
        if (name, accessor) == ("data", "__set__") and not _is_waiting(args[1]):
            function(*args)
            return _become_plain(args[0])
        is_move = name in ("to", "cuda", "cpu") and _is_waiting(args[0])
        if is_move and _goes_elsewhere(name, args[0], args[1:], kwargs):
            moved = function(*args, **kwargs)
            return moved.clone() if moved is args[0] else moved
        for each in torch.utils._pytree.tree_leaves((args, kwargs)):
            _place(each) if _is_waiting(each) else None
        if not any(map(_is_waiting, args)) and all("_xspawn_waits" in vars(t) for t in types):
            return function(*args, **kwargs)
    return function(*args, **kwargs)  # Another subclass has its turn.


@functools.cache
def _waiting(cls: type) -> type:
    members = {
        "_xspawn_waits": True,
        "__torch_function__": classmethod(_intercept),
        "__reduce_ex__": lambda self, protocol: _reduce_plainly(self, protocol),
        "__module__": cls.__module__,
        "__slots__": (),
    }
    return type(cls)(cls.__name__, (cls,), members)


def _reduce_plainly(tensor: Any, protocol: int) -> Any:
    """For torch.save and the like, which must get the real thing."""
    with sys.modules["torch"]._C.DisableTorchFunctionSubclass():
        _place(tensor)
    return tensor.__reduce_ex__(protocol)


def is_on_device(obj: Any) -> bool:
    """Whether it is a CUDA tensor of the sort that can wait."""
    torch = sys.modules.get("torch")
    if not (torch and issubclass(type(obj), torch.Tensor)):
        return False
    return _is_waiting(obj) or (
        type(obj) in (torch.Tensor, torch.nn.Parameter)
        and obj.is_cuda
        and obj.layout == torch.strided
        and not (obj.is_quantized or obj.is_nested or obj.is_conj() or obj.is_neg())
    )


def _reduce(tensor: Any) -> reducers.Reduced | None:
    if not is_on_device(tensor):
        return tensors.reduce_tensor(tensor)
    with sys.modules["torch"]._C.DisableTorchFunctionSubclass():
        if _is_waiting(tensor) and hasattr(tensor.untyped_storage(), _PLACED):
            _place(tensor)
        storage, grad = tensor.untyped_storage(), tensor.grad if tensor.is_leaf else None
        if getattr(storage, views.ON_PURPOSE, False):
            return tensors.reduce_tensor(tensor)
        cls = type(tensor).__base__ if _is_waiting(tensor) else type(tensor)
        view = tensor.storage_offset(), tuple(tensor.size()), tensor.stride()
        copy = _copies.setdefault(storage._cdata, _ThroughHost(storage))
        args = copy, cls, tensor.dtype, view, tensor.requires_grad
    return _new_waiting_tensor, args, (grad, vars(tensor)), None, None, _set_tensor_state


reducers.register("torch.Tensor", _reduce)
reducers.remarks[_new_waiting_storage] = lambda _, device: (
    f"copied from {device} through host memory, to the GPU of a worker that uses it"
)
