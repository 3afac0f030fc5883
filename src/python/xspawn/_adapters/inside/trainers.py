"""Adapters that pass trainers' losses to `xspawn.report`.

Read against Lightning 2.6 and transformers 5.
"""

import contextlib
import time
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

from xspawn._adapters.seams import needs
from xspawn._base.patching import wraps
from xspawn._workers import metrics

if TYPE_CHECKING:
    from xspawn._adapters.library_types import Trainer, TrainerState

# Reading a loss waits for the GPU, so after the first steps it is read only at intervals.
_SECONDS_BETWEEN, _FIRST_STEPS = 0.1, 100


def _report(step: int, values: Mapping[str, object]) -> None:
    losses = {name: value for name, value in values.items() if "loss" in name}
    # The user has not asked for this report, so it must not raise.
    with contextlib.suppress(TypeError):
        metrics.report({"step": step, **losses} if losses else {})


def _as_returned(trainer: "Trainer", outputs: dict[str, Any]) -> dict[str, object]:
    """Undo Lightning's division of `training_step`'s loss by the number of accumulated batches."""
    if outputs.get("loss") is None or not trainer.lightning_module.automatic_optimization:
        return outputs
    return {**outputs, "loss": outputs["loss"] * trainer.accumulate_grad_batches}


@needs("_call_callback_hooks")
def adapt_lightning(call: ModuleType) -> None:
    due = 0.0

    @wraps(call, "_call_callback_hooks")
    def _(
        original: Callable[..., object],
        trainer: "Trainer",
        hook: str,
        *args: object,
        **kwargs: object,
    ) -> object:
        nonlocal due
        if hook == "on_train_batch_end" and args and isinstance(args[0], dict):
            if trainer.global_step <= _FIRST_STEPS or time.monotonic() >= due:
                due = time.monotonic() + _SECONDS_BETWEEN
                _report(trainer.global_step, _as_returned(trainer, args[0]))
        elif hook == "on_validation_end" and not trainer.sanity_checking:
            logged = trainer.callback_metrics.items()
            _report(trainer.global_step, {name: value for name, value in logged if "val" in name})
        return original(trainer, hook, *args, **kwargs)


@needs("CallbackHandler.on_log")
def adapt_transformers(callbacks: ModuleType) -> None:
    @wraps(callbacks.CallbackHandler, "on_log")
    def _(
        original: Callable[..., object],
        handler: object,
        args: object,
        state: "TrainerState",
        *rest: Any,
        **more: Any,
    ) -> object:
        if "logs" in more:
            logs = more["logs"]
        else:
            _control, logs, *_ = rest
        if state.is_world_process_zero:  # This rank has the mean over all ranks.
            _report(state.global_step, {k: v for k, v in logs.items() if k != "train_loss"})
        return original(handler, args, state, *rest, **more)
