"""The torch adapter that makes a rank's globals follow its first choice of a GPU.

Read against torch 2.10 and 2.13.
"""

from collections.abc import Callable
from types import ModuleType

from xspawn._adapters.seams import needs
from xspawn._base.patching import wraps
from xspawn._transfer.values import device_tensors, gpu_choice, torch_scripts, waiting_tensors


def _follow_choice(torch: ModuleType) -> None:
    """Record the current GPU as the user's choice. At the first, move the globals there."""
    own, chosen = gpu_choice.own, torch.cuda.current_device()
    before, was_users = own.index, own.is_users
    own.index, own.is_users = chosen, True
    # After the first choice, tensors stay where they are, as in any program with several GPUs.
    if not was_users and before not in (None, chosen):
        old, new = torch.device("cuda", before), torch.device("cuda", chosen)
        device_tensors.move_arrived(old, new)
        torch_scripts.move_arrived(old, new)
        torch.cuda.empty_cache()


@needs("_C cuda.current_device")
def adapt(torch: ModuleType) -> None:
    """Patch the two native setters of the device.

    The public functions call them, under whatever names those have been imported.
    """

    def set_device(original: Callable[..., object], index: int) -> object:
        result = original(index)
        if index >= 0 and torch.cuda.is_initialized():
            if gpu_choice.local_rank() is not None:
                _follow_choice(torch)
            waiting_tensors.place_all()
        return result

    for name in ("_cuda_setDevice", "_accelerator_setDeviceIndex"):
        if hasattr(torch._C, "_cuda_setDevice") and hasattr(torch._C, name):
            wraps(torch._C, name)(set_device)
