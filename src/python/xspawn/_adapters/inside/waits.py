"""Adapters that mark in a worker's timeline where it waits in torch. Read against torch 2.13."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING

from xspawn._adapters.seams import needs
from xspawn._base import roles
from xspawn._base.patching import wraps
from xspawn._ranks.inside import stops

if TYPE_CHECKING:
    from xspawn._adapters.library_types import Module


def _mark(phase: str) -> None:
    if isinstance(worker := roles.current, roles.Worker):
        worker.status.mark(phase)
    if stopper := stops.current():
        stopper.page.is_in_collective = phase == "collective"


def _count_as(phase: str, holder: type, name: str) -> None:
    """Patch a method so that the time in it counts as this phase."""

    @wraps(holder, name)
    def _(original: Callable[..., object], *args: object, **kwargs: object) -> object:
        _mark(phase)
        try:
            return original(*args, **kwargs)
        finally:
            _mark("working")


@needs("_BaseDataLoaderIter.__next__")
def adapt_loader(dataloader: ModuleType) -> None:
    _count_as("data", dataloader._BaseDataLoaderIter, "__next__")


@needs("Work.wait")
def adapt_collectives(distributed: ModuleType) -> None:
    """Mark `Work.wait`. The collectives stay, since torch's compiler knows them by identity."""
    _count_as("collective", distributed.Work, "wait")


@needs(DistributedDataParallel="_distributed_broadcast_coalesced")
def adapt_ddp(parallel: ModuleType) -> None:
    """Mark DDP's broadcasts, and its wait for the gradients.

    DDP waits in a callback of autograd's, so xspawn queues one just before it and one just after.
    """
    torch, cls = sys.modules["torch"], parallel.DistributedDataParallel
    _count_as("collective", cls, "_distributed_broadcast_coalesced")

    def later(call: Callable[[], None]) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(call)

    def begin() -> None:
        _mark("collective")
        later(lambda: _mark("working"))

    @wraps(cls, "__init__")
    def _(
        original: Callable[..., object], wrapper: "Module", *args: object, **kwargs: object
    ) -> None:
        original(wrapper, *args, **kwargs)
        trained = [each for each in wrapper.parameters() if each.requires_grad]
        if trained and hasattr(graph := torch.autograd.graph, "get_gradient_edge"):
            graph.get_gradient_edge(trained[-1]).node.register_prehook(lambda _: later(begin))
