"""Stand-ins for CUDA tensors, in a process that must not or cannot take a GPU yet.

A waiting tensor is a meta tensor of a subclass that intercepts every operation. The first that
needs its values turns it, in place, into the CUDA tensor that it stands for. It has no memory, so
whatever bypasses the subclass fails, and nothing computes on the CPU in its place. Read against
torch 2.10 and 2.13.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from xspawn._base import weak
from xspawn._transfer.values.reducers import Reduced

if TYPE_CHECKING:
    import torch

# A waiting tensor has its state in this attribute, which also marks its class.
_STATE = "_xspawn_waiting"
_NEEDS_NO_VALUES = {
    *("shape", "dtype", "ndim", "requires_grad", "is_leaf", "grad_fn", "size", "dim", "numel"),
    *("element_size", "is_floating_point", "is_complex", "requires_grad_", "__len__", "__hash__"),
}
_lock = threading.RLock()
_all: "weakref.WeakValueDictionary[int, torch.Tensor]" = weakref.WeakValueDictionary()


class Look(NamedTuple):
    """The facts that a waiting tensor can tell without its values."""

    shape: tuple[int, ...]
    dtype: "torch.dtype"
    needs_grad: bool


@dataclass
class Waiting:
    """The state of a waiting tensor."""

    # This makes the real tensor on the given device, or for None on this process's GPU.
    make: Callable[[str | None], "torch.Tensor"]
    # This reduces the tensor for a further process. It returns None once a storage is on a GPU.
    reduce: Callable[[], Reduced | None]
    has_look: bool
    # If this is true, the tensor's first use puts all such waiting tensors on their GPUs.
    places_all: bool
    grad: "torch.Tensor | None" = None


def state_of(obj: object) -> Waiting | None:
    """Return the state of a waiting tensor, or None for any other object."""
    return vars(obj)[_STATE] if _STATE in vars(type(obj)) else None


def own_attributes(tensor: "torch.Tensor") -> dict[str, object]:
    return {name: value for name, value in vars(tensor).items() if name != _STATE}


def new(cls: type, look: Look | None, state: Waiting) -> "torch.Tensor":
    """Make a waiting tensor that stands for an instance of `cls`."""
    torch = sys.modules["torch"]
    shape, dtype, needs_grad = look or Look((), torch.uint8, False)
    with torch.inference_mode(False):
        empty = torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device="meta")
        # Native code that asks for its device gets the real one, and an error for its address.
        torch._C._set_throw_on_mutable_data_ptr(empty)
        tensor = torch.Tensor._make_subclass(
            _waiting_class(cls), empty, needs_grad, dispatch_device=True
        )
    vars(tensor)[_STATE] = state
    _all[id(tensor)] = tensor
    return tensor


def _become(tensor: "torch.Tensor", real: "torch.Tensor") -> None:
    """Turn a waiting tensor, in place, into the real one."""
    torch, state = sys.modules["torch"], vars(tensor)[_STATE]
    if tensor._use_count() > 1:
        raise RuntimeError(
            "this CUDA tensor was waiting for its first use to take a GPU, and cannot take one "
            "while native code holds it. Use it once before this call, as in `tensor.device`."
        )
    if state.has_look and real.is_leaf:
        real.requires_grad_(tensor.requires_grad)
    torch._C._swap_tensor_impl(tensor, real)
    attributes = {**vars(real), **own_attributes(tensor)}
    tensor.__class__, tensor.__dict__ = type(real), attributes
    for name in sys.modules["copyreg"]._slotnames(type(real)):
        if hasattr(real, name):
            setattr(tensor, name, getattr(real, name))
    _all.pop(id(tensor), None)


def place(tensor: "torch.Tensor") -> "torch.Tensor":
    """Turn a tensor into the real one if it is waiting, and return it."""
    torch = sys.modules["torch"]
    with _lock, torch._C.DisableTorchFunction(), torch.inference_mode(False):
        if state := state_of(tensor):
            _become(tensor, state.make(None))
            if state.grad is not None:
                tensor.grad = place(state.grad)
    return tensor


def place_all() -> None:
    """Place the tensors that have waited only for the code to choose its GPUs."""
    for tensor in weak.values(_all):
        if (state := state_of(tensor)) and state.places_all:
            with sys.modules["torch"]._C.DisableTorchFunction():
                is_free = tensor._use_count() == 1
            if is_free:
                place(tensor)


def _is_copy_to_cpu(name: str, args: Sequence[Any], kwargs: dict[str, object]) -> bool:
    torch, tensor = sys.modules["torch"], args[0]
    if name not in ("cpu", "to") or (tensor.requires_grad and torch.is_grad_enabled()):
        return False
    if name == "cpu":
        return True
    target = kwargs.get("device", args[1] if len(args) > 1 else None)
    return isinstance(target, str | torch.device) and torch.device(target).type == "cpu"


def _without_gpu(
    function: Any, args: Sequence[Any], kwargs: dict[str, object]
) -> tuple[object] | None:
    """Return the call's result, in a tuple, if no GPU is needed for it."""
    state = state_of(args[0]) if args else None
    if state is None or not state.has_look:
        return None
    name = getattr(function, "__name__", "")
    is_setter = name == "__set__"
    if is_setter or name == "__get__":
        name = getattr(function.__self__, "__name__", "")
    if name in _NEEDS_NO_VALUES and (not is_setter or name == "requires_grad"):
        return (function(*args, **kwargs),)
    if name == "grad" and not is_setter:
        return (state.grad,)
    if state.grad is None and not any(map(state_of, args[1:])):
        # A module's `.cpu()` calls this function, and then sets each parameter's `data`.
        if name == "_has_compatible_shallow_copy_type":
            return (True,)
        if name == "data" and is_setter:
            _become(args[0], args[1].detach().as_subclass(type(args[0]).__base__))
            return (None,)
    if _is_copy_to_cpu(name, args, kwargs):
        return (function(state.make("cpu").detach().clone(), *args[1:], **kwargs),)
    return None


def _intercept(
    cls: type,
    function: Callable[..., object],
    types: object,
    args: Sequence[object] = (),
    kwargs: dict[str, object] | None = None,
) -> object:
    """Serve as `__torch_function__`: place the waiting arguments, unless the call needs no GPU."""
    torch, kwargs = sys.modules["torch"], kwargs or {}
    with torch._C.DisableTorchFunctionSubclass():
        if answer := _without_gpu(function, args, kwargs):
            return answer[0]
    leaves = torch.utils._pytree.tree_leaves((args, kwargs))
    states = [state for state in map(state_of, leaves) if state]
    for each in leaves:
        place(each)
    if any(state.places_all for state in states):
        place_all()
    if states:
        return function(*args, **kwargs)
    # The waiting tensor is inside a container that pytree does not know.
    with torch._C.DisableTorchFunctionSubclass():
        return function(*args, **kwargs)


def _dispatch(
    cls: type,
    function: Callable[..., object],
    types: object,
    args: Sequence[object] = (),
    kwargs: dict[str, object] | None = None,
) -> object:
    """Serve as `__torch_dispatch__`, for native code that has gone past `_intercept`.

    That code gets another tensor over the same GPU memory.
    """

    def real(each: object) -> object:
        state = state_of(each)
        return state.make(None).detach() if state else each

    args, kwargs = sys.modules["torch"].utils._pytree.tree_map(real, (args, kwargs or {}))
    return function(*args, **kwargs)


def _missing_attribute(tensor: "torch.Tensor", name: str) -> object:
    """Serve as `__getattr__`. A subclass's own attributes come only with the real tensor."""
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(place(tensor), name)


@functools.cache
def _waiting_class(cls: type) -> type:
    """Derive the class of the waiting tensors that stand for instances of `cls`."""
    torch = sys.modules["torch"]
    members: dict[str, object] = {
        _STATE: None,
        "__torch_function__": classmethod(_intercept),
        "__torch_dispatch__": classmethod(_dispatch),
        "__reduce_ex__": lambda self, protocol: place(self).__reduce_ex__(protocol),
        "__deepcopy__": lambda self, memo: place(self).__deepcopy__(memo),
        "__repr__": lambda self: repr(place(self)),
        "__module__": cls.__module__,
        "__slots__": (),
    }
    if cls not in (torch.Tensor, torch.nn.Parameter):
        members["__getattr__"] = _missing_attribute
    return type(cls)(cls.__name__, (cls,), members)
