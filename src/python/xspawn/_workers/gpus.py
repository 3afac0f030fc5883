"""What torch has on GPUs in this process. Nothing here starts CUDA. Read against torch 2.13."""

import contextlib
import json
import re
import sys
from types import ModuleType

from xspawn import _core
from xspawn._base import roles
from xspawn._os.this import system

_told: dict[str, int] = {}
system.after_fork(_told.clear)


def _cuda() -> ModuleType | None:
    """Return `torch.cuda` if it has been imported and initialised, and otherwise None."""
    cuda = sys.modules.get("torch.cuda")
    if type(cuda) is not ModuleType or vars(cuda).get("_initialized") is not True:
        return None
    return cuda if vars(cuda)["is_initialized"]() else None


def _in_use(cuda: ModuleType) -> list[int]:
    """Return the indexes of the GPUs on which this process has a context."""
    return list(filter(cuda.torch._C._cuda_hasPrimaryContext, range(cuda.device_count())))


def _identity(cuda: ModuleType, index: int) -> str:
    """Return an id of a GPU that is the same in all processes, whichever devices each can see."""
    return str(getattr(cuda.get_device_properties(index), "uuid", index))


def wait() -> None:
    """Wait for the work that is still queued on the GPUs, so that its errors are raised here."""
    if cuda := _cuda():
        for index in _in_use(cuda):
            cuda.synchronize(index)


def has_lost_context() -> bool:
    """Tell whether an error such as a device-side assert has left CUDA unusable in this process."""
    try:
        wait()
    except RuntimeError:
        return True
    return False


def tell_memory() -> None:
    """Report reserved GPU memory to the relay, which names the holders when a process runs out."""
    if roles.current.opened_workspace and (cuda := _cuda()):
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
    """Tell whether this rank has enqueued a collective that has not completed.

    NCCL's collectives return at once, so a rank waits for its peers in some later call.
    """
    c10d = sys.modules.get("torch._C._distributed_c10d")
    # The arguments leave out the list of collectives, so the dump asks nothing of the device.
    for name in ("_dump_nccl_trace_json", "_dump_fr_trace_json"):
        with contextlib.suppress(AttributeError, KeyError, RuntimeError, TypeError, ValueError):
            for group in json.loads(getattr(c10d, name)(False, True))["pg_status"].values():
                if int(group["last_enqueued_collective"]) > int(group["last_completed_collective"]):
                    return True
    return False
