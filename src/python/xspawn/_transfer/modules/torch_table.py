"""torch's settings for table.py, in the order in which they are applied.

Read against torch 2.13.
"""

import importlib
import sys
import types

from xspawn._transfer.modules.setting import Setting, accessors, attribute
from xspawn._transfer.values import compiled, generators

# Setting one of these also sets its parts, so the parts come later in the list.
_PRECISIONS = [("generic", "all")] + [
    (backend, op) for backend in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")
]
_USUAL_PRECISIONS = {("cuda", "conv"): "tf32", ("cuda", "rnn"): "tf32"}
_AUTOCAST_DEVICES = "cpu", "cuda"


def _set_determinism(torch: types.ModuleType, mode: int) -> None:
    # torch's own setter imports its compiler, which takes a second.
    torch._C._set_deterministic_algorithms(mode > 0, warn_only=mode == 1)


def _default_device(torch: types.ModuleType) -> str | None:
    """Return the device of `set_default_device`, or of the innermost `with torch.device(...)`."""
    for mode in reversed(torch.overrides._get_current_function_mode_stack()):
        if isinstance(mode, importlib.import_module("torch.utils._device").DeviceContext):
            return str(mode.device)
    return None


def _precisions(torch: types.ModuleType) -> dict[tuple[str, str], str]:
    """Return the fp32 precision of each back end and operation, or {} if all are the usual ones."""
    if not hasattr(torch.backends, "fp32_precision"):  # This interface is new in torch 2.9.
        return {}
    now = {key: torch._C._get_fp32_precision_getter(*key) for key in _PRECISIONS}
    return {} if all(now[key] == _USUAL_PRECISIONS.get(key, "none") for key in now) else now


def _set_precisions(torch: types.ModuleType, wanted: dict[tuple[str, str], str]) -> None:
    for key in _PRECISIONS:
        value = wanted.get(key) or _USUAL_PRECISIONS.get(key, "none")
        # A precision that is right already is left alone, so that it goes on inheriting.
        if torch._C._get_fp32_precision_getter(*key) != value:
            torch._C._set_fp32_precision_setter(*key, value)


def _autocast_types(torch: types.ModuleType) -> dict[str, str]:
    """Return the name of the dtype for each sort of device on which autocast is enabled."""
    enabled = filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES)
    return {each: str(torch.get_autocast_dtype(each)).removeprefix("torch.") for each in enabled}


def _set_autocast_types(torch: types.ModuleType, wanted: dict[str, str]) -> None:
    torch.clear_autocast_cache()
    for device in _AUTOCAST_DEVICES:
        torch.set_autocast_enabled(device, device in wanted)
        if device in wanted:
            torch.set_autocast_dtype(device, getattr(torch, wanted[device]))


def _wrapped_names(tracing: types.ModuleType) -> list[str]:
    """List the globals that `torch.fx.wrap` has marked. torch keeps them with their namespace."""
    scope = vars(sys.modules["__main__"])
    return [name for (_, name), home in tracing._wrapped_fns_to_patch.items() if home is scope]


def _wrap_names(tracing: types.ModuleType, names: list[str]) -> None:
    scope = vars(sys.modules["__main__"])
    tracing._wrapped_fns_to_patch.update(((id(scope), name), scope) for name in names)


TABLE: dict[str, Setting] = {
    "torch seed": Setting("torch", generators.TORCH.read, generators.TORCH.write),
    "torch CUDA seeds": Setting("torch", generators.read_cuda, generators.write_cuda),
    "torch default dtype": Setting(
        "torch",
        lambda m: str(m.get_default_dtype()).removeprefix("torch."),
        lambda m, v: m.set_default_dtype(getattr(m, v)),
        "float32",
    ),
    "torch default device": Setting("torch", _default_device, lambda m, v: m.set_default_device(v)),
    "torch determinism": Setting(
        "torch", lambda m: m.get_deterministic_debug_mode(), _set_determinism, 0
    ),
    "torch matmul precision": accessors(
        "torch", "get_float32_matmul_precision", "set_float32_matmul_precision", "highest"
    ),
    "torch gradients": Setting(
        "torch", lambda m: m.is_grad_enabled(), lambda m, v: m._C._set_grad_enabled(v), True
    ),
    "torch autocast": Setting("torch", _autocast_types, _set_autocast_types, {}),
    "torch anomaly detection": Setting(
        "torch",
        lambda m: (m.is_anomaly_enabled(), m.is_anomaly_check_nan_enabled()),
        lambda m, v: m.set_anomaly_enabled(*v),
        (False, True),
    ),
    "torch denormals": Setting(
        "torch", lambda _: sys.float_info.min / 2 == 0, lambda m, v: m.set_flush_denormal(v), False
    ),
    "torch operators": Setting(
        "torch._library.custom_ops", compiled.users_operators, lambda m, v: None, []
    ),
    "torch.fx.wrap": Setting("torch.fx._symbolic_trace", _wrapped_names, _wrap_names, []),
    "torch sharing strategy": accessors(
        "torch.multiprocessing", "get_sharing_strategy", "set_sharing_strategy", "file_descriptor"
    ),
    **{
        f"torch.backends.{path}": attribute("torch", f"backends.{path}", default)
        for path, default in {
            "cudnn.enabled": True,
            "cudnn.benchmark": False,
            "cudnn.deterministic": False,
            "cudnn.allow_tf32": True,
            "cuda.matmul.allow_fp16_reduced_precision_reduction": True,
            "cuda.matmul.allow_bf16_reduced_precision_reduction": True,
            "cuda.matmul.allow_fp16_accumulation": False,
            "mkldnn.enabled": True,
            "mkldnn.deterministic": False,
        }.items()
    },
    "torch fp32_precision": Setting("torch", _precisions, _set_precisions, {}),
    **{
        f"torch {name} attention": accessors(
            "torch.backends.cuda", f"{name}_sdp_enabled", f"enable_{name}_sdp", True
        )
        for name in ("flash", "mem_efficient", "math", "cudnn")
    },
    "torch attention's reduction": accessors(
        "torch.backends.cuda",
        "fp16_bf16_reduction_math_sdp_allowed",
        "allow_fp16_bf16_reduction_math_sdp",
        False,
    ),
}
