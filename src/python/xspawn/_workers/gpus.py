"""What torch has on GPUs in this process. Nothing here starts CUDA. Read against torch 2.13."""

import contextlib
import json
import re
import sys
from types import ModuleType
from typing import Any

from xspawn import _core
from xspawn._base import roles
from xspawn._os.this import system

_told: dict[str, int] = {}
system.after_fork(_told.clear)


def _cuda() -> Any:
    cuda = sys.modules.get("torch.cuda")
    is_up = type(cuda) is ModuleType and vars(cuda).get("_initialized") is True
    return cuda if is_up and vars(cuda)["is_initialized"]() else None


def _in_use(cuda: Any) -> list[int]:
    return list(filter(cuda.torch._C._cuda_hasPrimaryContext, range(cuda.device_count())))


def _identity(cuda: Any, index: int) -> str:
    """The same in all processes, whichever devices each can see."""
    return str(getattr(cuda.get_device_properties(index), "uuid", index))


def wait() -> None:
    """Raises the error of any work that is still queued on a device."""
    for index in _in_use(cuda) if (cuda := _cuda()) else ():
        cuda.synchronize(index)


def tell_memory() -> None:
    """So that the relay knows who holds a GPU's memory when another process runs out of it."""
    if roles.current.opened and (cuda := _cuda()):
        held = {_identity(cuda, index): cuda.memory_reserved(index) for index in _in_use(cuda)}
        if held != _told:
            _told.update(held)
            roles.current.emit(_core.Event.gpu_memory(held))


def explain(error: BaseException) -> None:
    """Add to an out-of-memory error who else of this notebook holds memory on that GPU."""
    cuda = _cuda()
    if not (cuda and isinstance(error, RuntimeError) and roles.is_worker()):
        return
    text = str(error)
    if re.match(r"(CUDA|HIP)( error:)? out of memory", text) and "xspawn: " not in str(vars(error)):
        named = re.search(r"GPU (\d+)", text)
        index = int(named[1]) if named else cuda.current_device()
        if holders := roles.current.relay.gpu_holders(_identity(cuda, index)):
            error.add_note(f"xspawn: on GPU {index}, {holders}")


def has_unfinished_collective() -> bool:
    """NCCL's return at once, so that a rank waits for its peers in some later call."""
    c10d = sys.modules.get("torch._C._distributed_c10d")
    # Without their list, this asks nothing of the device.
    for name in ("_dump_nccl_trace_json", "_dump_fr_trace_json"):
        with contextlib.suppress(AttributeError, KeyError, RuntimeError, TypeError, ValueError):
            for group in json.loads(getattr(c10d, name)(False, True))["pg_status"].values():
                if int(group["last_enqueued_collective"]) > int(group["last_completed_collective"]):
                    return True
    return False
