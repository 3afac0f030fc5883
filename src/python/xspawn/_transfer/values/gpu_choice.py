"""The GPU on which a tensor from another process is put. Read against torch 2.10 and 2.13."""

import contextlib
import contextvars
import importlib
import os
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from xspawn._base import notices, roles

if TYPE_CHECKING:
    import torch

_on_cpu = contextvars.ContextVar("results_on_cpu", default=False)


class RankChoice:
    """The GPU that is this rank's own."""

    # The index is None until a tensor arrives or the rank's code chooses a GPU.
    index: int | None = None
    is_users = False  # This is true if the rank's code has chosen the GPU with `set_device`.


own = RankChoice()


def local_rank() -> int | None:
    """Return this process's number among the ranks of its host, or None if it is no rank."""
    role = roles.current
    if type(role) is roles.Role:  # A kept module may run under any launcher.
        number = os.environ.get("LOCAL_RANK", "")
        return int(number) if number.isdecimal() else None
    if (match := re.search(r"(?:^|/)rank (\d+)$", role.label)) is None:
        return None
    if isinstance(role, roles.Rank):
        return int(os.environ.get("LOCAL_RANK", match[1]))
    return int(match[1])


def _gpu_in_use() -> int | None:
    """Return a GPU on which this process has a context, preferring the current one, or None."""
    torch = sys.modules["torch"]
    if not torch.cuda.is_initialized():
        return None
    indexes = torch.cuda.current_device(), *range(torch.cuda.device_count())
    return next(filter(torch._C._cuda_hasPrimaryContext, indexes), None)


def _gpu_of_rank(rank: int) -> int:
    torch = sys.modules["torch"]
    if own.index is None:
        own.index = _gpu_in_use()
    if own.index is None:
        own.index = rank % torch.cuda.device_count()
        # Make it the current device, so that what the code puts on "cuda" meets the globals there.
        torch.cuda.init()
        torch._C._cuda_exchangeDevice(own.index)
    return own.index


def for_global(home: str) -> "torch.device":
    """Return the device for a global that was on the GPU `home`.

    A rank uses its own GPU. Any other process uses `home` if it can see that GPU.
    """
    torch = importlib.import_module("torch")
    count, device = torch.cuda.device_count(), torch.device(home)
    if not count:
        who = roles.current.label or "this process"
        raise RuntimeError(f"this tensor was on {home}, and {who} sees no GPU")
    if (rank := local_rank()) is not None:
        return torch.device("cuda", _gpu_of_rank(rank))
    if device.index is not None and device.index < count:
        return device
    return torch.device("cuda", _gpu_in_use() or 0)


def name_in_result(device: "torch.device") -> str:
    """Name a result's device. Several ranks leave its index out, so the receiver takes one GPU."""
    is_alone = os.environ.get("WORLD_SIZE", "1") == "1" and not roles.is_host()
    return str(device if is_alone else device.type)


@contextlib.contextmanager
def results_on_cpu() -> Iterator[None]:
    """Load all tensors in results onto the CPU, inside the block."""
    token = _on_cpu.set(True)
    try:
        yield
    finally:
        _on_cpu.reset(token)


def device_for_result(name: str) -> "torch.device":
    """Return the device for a result. It is the CPU if the named one is missing here."""
    torch = importlib.import_module("torch")
    device = torch.device("cpu" if _on_cpu.get() else name)
    if device.type in ("cpu", "meta"):
        return device
    library = getattr(torch, device.type, None)
    if library and (device.index or 0) < library.device_count():
        return for_global(name) if name == "cuda" else device
    notices.warn_once(f"no {name}", f"a result was on {name}, which is not here. It is on the CPU.")
    return torch.device("cpu")


def for_result(tensor: "torch.Tensor", name: str) -> "torch.Tensor":
    """Move a result's CPU tensor to its device, or leave it where it is if that refuses it."""
    device = name
    try:
        device = device_for_result(name)
        return tensor.to(device)
    except RuntimeError as error:
        # A GPU that is too full for a context raises AcceleratorError, or in older versions of
        # torch a plain RuntimeError. So does one that another process has for itself.
        if isinstance(error, sys.modules["torch"].OutOfMemoryError):
            problem = "has no room for all of the results"
        else:
            reason = str(error).partition("\n")[0]
            problem = f"cannot take all of the results ({reason})"
        text = f"{device} {problem}. The rest of them is on the CPU."
        notices.warn_once(f"no room {roles.current.cell}", text)
        return tensor
