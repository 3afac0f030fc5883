"""torch's tensors, as private copies unless the user has shared them.

Read against torch 2.13.
"""

import ctypes
import io
import pickle
import sys
from typing import Any

from xspawn._stored import stored
from xspawn._transfer import buffers, reducers, views


def _bytes_of(storage: Any) -> Any:
    view = (ctypes.c_ubyte * storage.nbytes()).from_address(storage.data_ptr())
    vars(view)["storage"] = storage
    return view


def _storage_of(obj: Any) -> Any:
    torch = sys.modules.get("torch")
    if torch and issubclass(type(obj), torch.Tensor) and obj.layout == torch.strided:
        return obj.untyped_storage()
    return vars(obj).get("storage") if issubclass(type(obj), ctypes.Array) else None


@stored
def _new_storage(data: Any, device: str) -> Any:
    import torch

    if len(data) == 0:
        return torch.UntypedStorage(0, device=device)
    if len(data) < buffers.SMALLEST_STORED and device == "cpu":
        storage = torch.UntypedStorage(len(data))  # torch's own copy could start its threads.
        ctypes.memmove(storage.data_ptr(), bytes(data), len(data))
        return storage
    return torch.frombuffer(data, dtype=torch.uint8).to(device).untyped_storage()


@stored
def _new_storage_over(memory: memoryview) -> Any:
    import torch

    return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()


@stored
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


@stored
def _new_typed_storage(storage: Any, dtype: Any) -> Any:
    return sys.modules["torch"].storage.TypedStorage(
        wrap_storage=storage, dtype=dtype, _internal=True
    )


@stored
def _with_grad(tensor: Any, grad: Any) -> None:
    tensor.grad = grad


def _reduce_tensor(tensor: Any) -> reducers.Reduced | None:
    if not tensor.is_leaf or tensor.grad is None:
        return None
    make, args, *rest = tensor.__reduce_ex__(5)
    return None if any(rest) else (make, args, tensor.grad, None, None, _with_grad)


@stored
def _load_script(data: bytes) -> Any:
    import torch

    return torch.jit.load(io.BytesIO(data))


def _reduce_script(script: Any) -> reducers.Reduced:
    return _load_script, (script.save_to_buffer(),)


reducers.register("torch.storage.UntypedStorage", _reduce_storage)
reducers.register(
    "torch.storage.TypedStorage", lambda s: (_new_typed_storage, (s._untyped_storage, s.dtype))
)
# Its own __getstate__ drops what a subclass or a scheduler has added.
reducers.register(
    "torch.optim.optimizer.Optimizer", lambda o: (object.__new__, (type(o),), dict(vars(o)))
)
reducers.register("torch.Tensor", _reduce_tensor)
reducers.register("torch.jit.ScriptFunction", _reduce_script)
reducers.register("torch.jit.torch.jit.ScriptFunction", _reduce_script)  # In some versions.
reducers.register("torch.jit._script.RecursiveScriptModule", _reduce_script)
reducers.remarks[_new_storage] = lambda _, device: (
    "" if device == "cpu" else f"copied through host memory to {device}"
)
buffers.base_finders.append(_storage_of)
buffers.viewers["UntypedStorage"] = _bytes_of
