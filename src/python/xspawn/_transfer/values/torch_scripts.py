"""TorchScript's functions and modules, as the archive that torch saves. Read against torch 2.13."""

import contextlib
import functools
import io
import pickletools
import re
import sys
import weakref
import zipfile
from typing import TYPE_CHECKING

from xspawn._base import weak
from xspawn._stored import stored
from xspawn._transfer.values import device_tensors, gpu_choice, reducers

if TYPE_CHECKING:
    import torch

_GPU = re.compile(r"cuda:\d+")
_on_gpus: "weakref.WeakValueDictionary[int, torch.jit.ScriptModule]" = weakref.WeakValueDictionary()


def _pickles_in(archive: zipfile.ZipFile) -> list[str]:
    """Name the archive's pickles. They hold the attributes and constants, with their devices."""
    return [name for name in archive.namelist() if re.fullmatch(r"[^/]*/\w+\.pkl", name)]


def _gpus_named_in(pickled: bytes) -> list[tuple[int, str]]:
    """List the strings that name a GPU, each with the position of its opcode."""
    return [
        (position or 0, str(text))
        for operation, text, position in pickletools.genops(pickled)
        if operation.name == "BINUNICODE" and _GPU.fullmatch(str(text))
    ]


def _for_own_gpu(data: bytes) -> bytes:
    """Rename the GPUs in an archive. torch's `map_location` would move its CPU tensors too."""
    stream = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(stream, "w") as new:
        pickles = _pickles_in(old)
        for name in old.namelist():
            content = old.read(name)
            named = _gpus_named_in(content) if name in pickles else []
            for at, home in reversed(named):
                own = str(gpu_choice.for_global(home)).encode()
                end = at + 5 + len(home)  # The opcode has one byte, and the length four.
                content = content[: at + 1] + len(own).to_bytes(4, "little") + own + content[end:]
            new.writestr(name, content)
    return stream.getvalue()


def _load_on_gpu(data: bytes) -> object:
    module = sys.modules["torch"].jit.load(io.BytesIO(_for_own_gpu(data)))
    _on_gpus[id(module)] = module
    return module


@functools.cache
def _waiting_class() -> type:
    """Return the class of a module that waits for its GPU.

    An instance holds only its archive, and becomes the real module at the first access to an
    attribute.
    """

    def load_and_get(waiting: object, name: str) -> object:
        if name == "__class__":
            return type(waiting)
        attributes = object.__getattribute__(waiting, "__dict__")
        real = _load_on_gpu(attributes["archive"])
        del attributes["archive"]
        attributes.update(vars(real))
        object.__setattr__(waiting, "__class__", type(real))
        return getattr(waiting, name)

    base = sys.modules["torch"].jit.RecursiveScriptModule
    return type(base)(base.__name__, (base,), {"__getattribute__": load_and_get})  # type: ignore[no-any-return]


@stored
def _load_script(data: bytes) -> object:
    import torch

    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        has_gpus = any(_gpus_named_in(archive.read(name)) for name in _pickles_in(archive))
    if not has_gpus:
        return torch.jit.load(io.BytesIO(data))
    if not device_tensors.arrival.must_wait():
        with contextlib.suppress(RuntimeError):  # The module's first use raises the error again.
            return _load_on_gpu(data)
    waiting: object = object.__new__(_waiting_class())
    object.__getattribute__(waiting, "__dict__")["archive"] = data
    return waiting


def move_arrived(old: "torch.device", new: "torch.device") -> None:
    """Move the parameters and buffers of the modules that have arrived on one GPU to another."""
    for module in weak.values(_on_gpus):
        for tensor in (*module.parameters(), *module.buffers()):
            if tensor.device == old:
                tensor.data = tensor.data.cpu().to(new)


def _reduce(script: "torch.jit.ScriptModule") -> reducers.Reduced:
    return _load_script, (script.save_to_buffer(),)


reducers.register("torch.jit.ScriptFunction", _reduce)
# Some versions of torch give the class this name.
reducers.register("torch.jit.torch.jit.ScriptFunction", _reduce)
reducers.register("torch.jit._script.RecursiveScriptModule", _reduce)
