"""CUDA tensors among the globals. They travel through host memory, and arrive as real ones.

They arrive as waiting tensors only where taking a GPU at once would be wrong or has failed: see
`Arrival`. Read against torch 2.10 and 2.13.
"""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

from xspawn import _core
from xspawn._stored import stored
from xspawn._transfer.values import (
    gpu_choice,
    gradient_hooks,
    rebuilding,
    reducers,
    tensors,
    views,
    waiting_tensors,
)
from xspawn._transfer.values.waiting_tensors import Look, Waiting

if TYPE_CHECKING:
    import torch

_VISIBLE = {"CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"}
# In this attribute, a GPU's storage has the DeviceBytes that it was made from.
_SOURCE = "_xspawn_source"
_copies: "weakref.WeakValueDictionary[int, _ThroughHost]" = weakref.WeakValueDictionary()
# The tensors that have arrived and are not merely a view of a storage.
_composed: "weakref.WeakValueDictionary[int, torch.Tensor]" = weakref.WeakValueDictionary()


class Arrival:
    """The reasons for which CUDA tensors may have to wait in this process."""

    # Each worker of a DataLoader would take a CUDA context, and most would never use it.
    is_loader_worker = False
    # CUDA reads CUDA_VISIBLE_DEVICES only once, so it must not start before the code has set it.
    code_chooses_gpus = False

    def expect(self, variables: Collection[str]) -> None:
        """Note the environment variables that the code which is arriving may set."""
        self.code_chooses_gpus = not _VISIBLE.isdisjoint(variables)

    def must_wait(self) -> bool:
        """Tell whether a CUDA tensor that arrives now must not take a GPU yet."""
        is_early = self.code_chooses_gpus and not sys.modules["torch"].cuda.is_initialized()
        return self.is_loader_worker or is_early


arrival = Arrival()


class DeviceBytes:
    """A CUDA storage as it arrives. All tensors that view it get the same storage on a GPU."""

    def __init__(self, host: "torch.UntypedStorage", home: str) -> None:
        self._host, self._home = host, home
        # This refers to the GPU's storage weakly, so that the user can free its memory.
        self._placed: torch.multiprocessing.reductions.StorageWeakRef | None = None
        # This refers to that storage strongly, while a waiting tensor may yet need its contents.
        self._strong_ref: torch.UntypedStorage | None = None
        self.is_awaited = False

    def placed(self) -> "torch.UntypedStorage | None":
        """Return the storage on the GPU, or None if there is none or it has been freed."""
        storage_type = sys.modules["torch"].UntypedStorage
        return self._placed and storage_type._new_with_weak_ptr(self._placed.cdata)

    def copy_to(self, device: "torch.device") -> "torch.UntypedStorage":
        """Copy the contents to a new storage on that GPU, which replaces any earlier one."""
        torch = sys.modules["torch"]
        source = self.on("cpu")
        storage = torch.UntypedStorage(source.nbytes(), device=device).copy_(source)
        setattr(storage, _SOURCE, self)
        self._placed = torch.multiprocessing.reductions.StorageWeakRef(storage)
        self._strong_ref = storage if self.is_awaited else None
        return storage

    def on(self, device: str | None) -> "torch.UntypedStorage":
        """Return the storage on this process's GPU, or for "cpu" its contents on the host."""
        placed = self.placed()
        if device == "cpu":
            return self._host if placed is None else placed.cpu()
        return self.copy_to(gpu_choice.for_global(self._home)) if placed is None else placed

    def __reduce__(self) -> reducers.Reduced:
        return _new_waiting_storage, (tensors.host_bytes(self._host), self._home)


class _ThroughHost:
    """A CUDA storage that pickles as its bytes.

    Each storage has only one such wrapper, so that a pickle keeps views and tied weights together.
    """

    def __init__(self, storage: "torch.UntypedStorage") -> None:
        self._storage = storage

    def __reduce__(self) -> reducers.Reduced:
        return _new_waiting_storage, (tensors.host_bytes(self._storage), str(self._storage.device))


@stored
class TypedBytes:
    """The stand-in for a TypedStorage among the arguments that rebuild a tensor."""

    def __init__(self, source: Any, dtype: "torch.dtype") -> None:
        self.source, self.dtype = source, dtype

    def __reduce__(self) -> reducers.Reduced:
        return TypedBytes, (self.source, self.dtype)


@stored
def _new_waiting_storage(data: bytes | bytearray | memoryview, device: str) -> DeviceBytes:
    return DeviceBytes(tensors._new_storage(data, "cpu"), device)


def _map_parts(change: Callable[[object], object], part: object) -> Any:
    """Apply a change to the arguments that rebuild a tensor, at any depth of tuples."""
    if type(part) is tuple:
        return tuple(_map_parts(change, each) for each in part)
    return change(part)


def _sources_in(args: tuple[object, ...]) -> list[DeviceBytes]:
    """List the CUDA storages among the arguments that rebuild a tensor, at any depth of tuples."""
    sources = []
    for part in args:
        if type(part) is tuple:
            sources += _sources_in(part)
            continue
        source = part.source if type(part) is TypedBytes else part
        if type(source) is DeviceBytes:
            sources.append(source)
    return sources


def _arrive(
    cls: type,
    look: Look | None,
    make: "Callable[[str | None], torch.Tensor]",
    sent: reducers.Reduced,
) -> "torch.Tensor":
    """Return the real tensor if it can be had, and otherwise a waiting one."""
    if not arrival.must_wait():
        # Without a GPU, or with a full one, the tensor waits, and fails only when it is used.
        with contextlib.suppress(RuntimeError), sys.modules["torch"].inference_mode(False):
            real = make(None)
            waiting_tensors.place_all()
            return real
    sources = _sources_in(sent[1])
    for source in sources:
        source.is_awaited = True

    def reduce() -> reducers.Reduced | None:
        return None if any(source.placed() is not None for source in sources) else sent

    places_all = arrival.code_chooses_gpus and not arrival.is_loader_worker
    return waiting_tensors.new(cls, look, Waiting(make, reduce, look is not None, places_all))


# A view has a tensor's offset, shape and strides.
_View = tuple[int, tuple[int, ...], tuple[int, ...]]


def _view_of(storage: "torch.UntypedStorage", dtype: "torch.dtype", view: _View) -> "torch.Tensor":
    return sys.modules["torch"].empty(0, dtype=dtype, device=storage.device).set_(storage, *view)


@stored
def _new_waiting_tensor(
    source: DeviceBytes, cls: type, dtype: "torch.dtype", view: _View, needs_grad: bool
) -> "torch.Tensor":
    """Rebuild a plain dense tensor or parameter."""

    def make(device: str | None) -> "torch.Tensor":
        dense = _view_of(source.on(device), dtype, view)
        return sys.modules["torch"].Tensor._make_subclass(cls, dense, needs_grad)

    sent = _new_waiting_tensor, (source, cls, dtype, view, needs_grad)
    _, shape, _ = view
    return _arrive(cls, Look(shape, dtype, needs_grad), make, sent)


def _real_part(device: str | None, part: Any) -> object:
    """Turn one of the arguments that rebuild a tensor into what torch expects on this device."""
    torch = sys.modules["torch"]
    if type(part) is DeviceBytes:
        return part.on(device)
    if type(part) is TypedBytes:
        return tensors._new_typed_storage(part.source.on(device), part.dtype)
    if type(part) is torch.device and part.type == "cuda":
        return torch.device(device) if device else gpu_choice.for_global(str(part))
    if type(part) is dict:  # The dict holds the attributes of a tensor subclass.
        return {name: _real_part(device, value) for name, value in part.items()}
    if state := waiting_tensors.state_of(part):
        return state.make(device) if device else waiting_tensors.place(part)
    return part


@stored
def _new_composed_tensor(
    cls: type, look: Any, rebuild: "Callable[..., torch.Tensor]", args: object, state: object
) -> "torch.Tensor":
    """Rebuild any other tensor in torch's own way: a subclass, or a sparse or quantized one."""

    def make(device: str | None) -> "torch.Tensor":
        real = functools.partial(_real_part, device)
        tensor = rebuild(*_map_parts(real, args))
        rebuilding.set_own_state(tensor, _map_parts(real, state), None)
        return tensor

    sent = _new_composed_tensor, (cls, look, rebuild, args, state)
    tensor = _arrive(cls, look and Look(*look), make, sent)
    _composed[id(tensor)] = tensor
    return tensor


@stored
def _set_tensor_state(tensor: "torch.Tensor", state: tuple[object, dict[str, object]]) -> None:
    grad, attributes = state
    if waiting := waiting_tensors.state_of(tensor):
        waiting.grad = grad
    elif grad is not None:
        tensor.grad = waiting_tensors.place(grad)
    vars(tensor).update(attributes)


def is_on_device(obj: Any) -> bool:
    """Tell whether an object is a CUDA tensor, or is waiting to be one."""
    torch = sys.modules.get("torch")
    if not (torch and issubclass(type(obj), torch.Tensor)):
        return False
    with torch._C.DisableTorchFunctionSubclass():
        return bool(waiting_tensors.state_of(obj) or obj.is_cuda)


def _is_dense(tensor: "torch.Tensor") -> bool:
    """Tell whether a tensor is no more than a view of a storage."""
    torch = sys.modules["torch"]
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_special = tensor.is_quantized or tensor.is_nested
    return bool(tensor.layout == torch.strided and not is_special and not is_wrapper)


def _part_to_send(part: Any) -> object:
    """Wrap a private CUDA storage so that it goes through the host, and pass on all else."""
    torch = sys.modules["torch"]
    storage = part._untyped_storage if type(part) is torch.storage.TypedStorage else part
    if type(storage) is not torch.UntypedStorage or storage.device.type != "cuda":
        return part
    if getattr(storage, views.ON_PURPOSE, False):
        return part
    copy = _copies.setdefault(storage._cdata, _ThroughHost(storage))
    return copy if storage is part else TypedBytes(copy, part.dtype)


def _reduce_real(tensor: "torch.Tensor") -> reducers.Reduced | None:
    """Reduce a tensor that is on a GPU."""
    torch, cls = sys.modules["torch"], type(tensor)
    if _is_dense(tensor) and getattr(tensor.untyped_storage(), views.ON_PURPOSE, False):
        return tensors.reduce_tensor(tensor)
    grad = tensor.grad if tensor.is_leaf else None
    is_plain = cls in (torch.Tensor, torch.nn.Parameter) and _is_dense(tensor)
    if is_plain and not (tensor.is_conj() or tensor.is_neg()):
        view = tensor.storage_offset(), tuple(tensor.size()), tensor.stride()
        source = _part_to_send(tensor.untyped_storage())
        args = source, cls, tensor.dtype, view, tensor.requires_grad
        return _new_waiting_tensor, args, (grad, vars(tensor)), None, None, _set_tensor_state
    if torch.nn.parameter.is_lazy(tensor):
        return None
    reduced: reducers.Reduced = (*tensor.__reduce_ex__(5), None)
    rebuild, parts, state, *others = reduced
    if any(others):
        return None
    has_look = not (tensor.is_nested or tensor.is_quantized)
    look = (tuple(tensor.shape), tensor.dtype, tensor.requires_grad) if has_look else None
    composed = cls, look, rebuild, *_map_parts(_part_to_send, (parts, state))
    return _new_composed_tensor, composed, (grad, {}), None, None, _set_tensor_state


def _reduce(tensor: "torch.Tensor") -> reducers.Reduced | None:
    if not is_on_device(tensor):
        return gradient_hooks.reduce_with(tensor, tensors.reduce_tensor)
    if (waiting := waiting_tensors.state_of(tensor)) and (sent := waiting.reduce()):
        state = waiting.grad, waiting_tensors.own_attributes(tensor)
        return *sent, state, None, None, _set_tensor_state
    with sys.modules["torch"]._C.DisableTorchFunctionSubclass():
        return gradient_hooks.reduce_with(waiting_tensors.place(tensor), _reduce_real)


def _move(tensor: "torch.Tensor", old: "torch.device", new: "torch.device") -> None:
    """Move a tensor in place from one GPU to another, if it has arrived from another process."""
    torch = sys.modules["torch"]
    if waiting_tensors.state_of(tensor) or tensor.device != old:
        return
    if _is_dense(tensor):
        if (source := getattr(tensor.untyped_storage(), _SOURCE, None)) is None:
            return
        storage = source.on(None)
        storage = storage if storage.device == new else source.copy_to(new)
        view = tensor.storage_offset(), tensor.size(), tensor.stride()
        moved = _view_of(storage, tensor.dtype, view)
        torch._C._set_tensor_metadata(moved, torch._C._get_tensor_metadata(tensor))
        tensor.data = moved
    elif id(tensor) not in _composed:
        return
    elif type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        tensor.data = tensor.detach().cpu().to(new)
    # A wrapper subclass has no memory of its own, and its inner tensors are moved separately.
    else:
        view = tensor.size(), tensor.stride(), tensor.storage_offset()
        wrapper = torch.Tensor._make_wrapper_subclass(
            type(tensor), *view, dtype=tensor.dtype, device=new, requires_grad=tensor.requires_grad
        )
        torch._C._swap_tensor_impl(tensor, wrapper)
    if tensor.is_leaf and tensor.grad is not None:
        _move(tensor.grad, old, new)


def move_arrived(old: "torch.device", new: "torch.device") -> None:
    """Move the tensors that have arrived on one GPU to another, in place, and all views of them.

    They go through the host, since torch 2.10 opens every GPU for a copy between two.
    """
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunction(), torch.inference_mode(False):
        for tensor in _core.all_instances((torch.Tensor,)):
            _move(tensor, old, new)


reducers.register("torch.Tensor", _reduce)
reducers.remarks[_new_waiting_storage] = lambda _, device: (
    f"copied from {device} through host memory, to the GPU of each worker"
)
