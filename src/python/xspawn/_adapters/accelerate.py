"""The accelerate adapter: `notebook_launcher` starts clean ranks, and does not fork the kernel.

Read against accelerate 1.10 and 1.13.
"""

import inspect
import os
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from xspawn import _core
from xspawn._adapters.seams import needs
from xspawn._base.patching import assign, wraps
from xspawn._workers import traces


def _train(
    function: Callable[..., object], args: Iterable[object], variables: dict[str, str]
) -> None:
    os.environ.update(variables)
    function(*args)


def _as_child_failed(error: Exception, function: object) -> Exception:
    """Turn a launch's error into the ChildFailedError that `notebook_launcher` would raise."""
    from torch.distributed.elastic.multiprocessing import errors

    rank, pid, report = vars(error)[traces.ORIGIN]
    name = getattr(function, "__name__", "function")
    failed: Exception = errors.ChildFailedError(
        name, {rank: errors.ProcessFailure(rank, pid, 1, "")}
    )
    failed.args = (f"{name} failed\n\n{_core.without_colour(report)}",)
    setattr(failed, traces.REPORT, report)
    return failed


def _launch(library: ModuleType, given: dict[str, Any]) -> None:
    """Launch the ranks on this host. `given` has the arguments of `notebook_launcher`."""
    from xspawn._ranks import request

    count, function = given["num_processes"], given["function"]
    device = "cuda"
    if hasattr(library, "get_current_device_type"):  # The function is new in accelerate 1.12.
        device, *_ = library.get_current_device_type()
    if device == "cuda" and not library.torch.cuda.is_available():
        device = "cpu"  # accelerate says "cuda" where it finds no device.
    # These variables are set in the rank, since the kernel's decide whether a rank can start warm.
    variables = {
        "NPROC": str(count),
        "NODE_RANK": "0",
        "MIXED_PRECISION": str(library.PrecisionType(given["mixed_precision"].lower())),
    }
    if not library.check_cuda_p2p_ib_support():
        variables.update(NCCL_P2P_DISABLE="1", NCCL_IB_DISABLE="1")
    if device == "cpu":
        # Without this, a plain Accelerator() would silently have each rank train on its own.
        variables["ACCELERATE_USE_CPU"] = os.environ.get("ACCELERATE_USE_CPU", "true")
    print(f"Launching training on {count} {device.upper()}s.")
    args = function, given["args"], variables
    try:
        request.launch(_train, args, None, count, None, None, given.get("max_restarts", 0))
    except Exception as error:
        if traces.ORIGIN not in vars(error):
            raise
        raise _as_child_failed(error, function) from None


def _spawn_for_several_hosts() -> None:
    """Make torch's elastic launcher spawn its ranks when `notebook_launcher` calls it."""
    from torch.distributed.launcher import api

    @wraps(api.elastic_launch, "__call__")
    def _(original: Callable[..., object], launcher: Any, *args: object) -> object:
        if sys._getframe(2).f_code.co_name == "notebook_launcher":
            launcher._config.start_method = "spawn"
        return original(launcher, *args)


@needs("notebook_launcher check_cuda_p2p_ib_support PrecisionType torch")
def adapt(library: ModuleType) -> None:
    signature = inspect.signature(library.notebook_launcher)

    @wraps(library, "notebook_launcher")
    def _(original: Callable[..., object], *args: object, **kwargs: object) -> object:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        on_tpu = "TPU_NAME" in os.environ or os.environ.get("PJRT_DEVICE") == "TPU"
        alone_on_colab = "google.colab" in sys.modules and library.torch.cuda.device_count() < 2
        if on_tpu or alone_on_colab or (given["num_processes"] or 0) < 2:
            return original(*args, **kwargs)
        if given["num_nodes"] > 1:
            _spawn_for_several_hosts()
            return original(*args, **kwargs)
        _launch(library, given)
        return None

    if "notebook_launcher" in vars(package := sys.modules["accelerate"]):
        assign(package, "notebook_launcher", library.notebook_launcher)
