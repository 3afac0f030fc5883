"""torch's optimizers: a persistent rank can be stopped after each step. Read against torch 2.13."""

from typing import Any

from xspawn._adapters.seams import needs
from xspawn._ranks.inside import stops


def _after_step(optimizer: Any, *_: object) -> None:
    if stopper := stops.current():
        stopper.note_step(optimizer)


@needs("_global_optimizer_post_hooks torch._compile:_disable_dynamo")
def adapt(optimizer: Any) -> None:
    from torch._compile import _disable_dynamo

    # The key is not one of torch's numbers, since the notebook's own hooks arrive with those.
    optimizer._global_optimizer_post_hooks["xspawn"] = _disable_dynamo(_after_step)
