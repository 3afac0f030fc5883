"""Trainers' losses go to xspawn.report. Read against Lightning 2.6 and transformers 5."""

import contextlib
import time
from typing import Any

from xspawn._adapters.seams import needs
from xspawn._base.patching import wraps
from xspawn._workers import metrics

# After the first steps. Reading a loss makes a GPU catch up.
_SECONDS_BETWEEN, _FIRST_STEPS = 0.1, 100


def _report(step: int, values: dict[str, Any]) -> None:
    losses = {name: value for name, value in values.items() if "loss" in name}
    with contextlib.suppress(TypeError):  # The user has not asked for this.
        metrics.report({"step": step, **losses} if losses else {})


def _as_returned(trainer: Any, outputs: dict[str, Any]) -> dict[str, Any]:
    """Lightning has divided the loss of `training_step` by the number of accumulated batches."""
    if outputs.get("loss") is None or not trainer.lightning_module.automatic_optimization:
        return outputs
    return {**outputs, "loss": outputs["loss"] * trainer.accumulate_grad_batches}


@needs("_call_callback_hooks")
def adapt_lightning(call: Any) -> None:
    due = 0.0

    @wraps(call, "_call_callback_hooks")
    def _(original: Any, trainer: Any, hook: str, *args: Any, **kwargs: Any) -> Any:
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
def adapt_transformers(callbacks: Any) -> None:
    @wraps(callbacks.CallbackHandler, "on_log")
    def _(original: Any, handler: Any, args: Any, state: Any, *rest: Any, **more: Any) -> Any:
        logs = more["logs"] if "logs" in more else rest[1]
        if state.is_world_process_zero:  # It has the mean over the ranks.
            _report(state.global_step, {k: v for k, v in logs.items() if k != "train_loss"})
        return original(handler, args, state, *rest, **more)
