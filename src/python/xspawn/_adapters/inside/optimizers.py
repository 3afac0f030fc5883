"""The torch.optim adapter, by which a persistent rank can stop after each step.

Read against torch 2.13.
"""

from types import ModuleType

from xspawn._adapters.seams import needs
from xspawn._ranks.inside import stops


def _after_step(optimizer: "stops._Optimizer", *_: object) -> None:
    if stopper := stops.current():
        stopper.note_step(optimizer)


@needs("_global_optimizer_post_hooks torch._compile:_disable_dynamo")
def adapt(optimizer: ModuleType) -> None:
    from torch._compile import _disable_dynamo

    # The key is not one of torch's numbers, since the notebook's own hooks arrive with those.
    optimizer._global_optimizer_post_hooks["xspawn"] = _disable_dynamo(_after_step)
