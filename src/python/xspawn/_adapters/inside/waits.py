"""Where a worker waits in torch, for its timeline. Read against torch 2.13."""

import sys
from typing import Any

from xspawn._adapters.seams import needs
from xspawn._base import roles
from xspawn._base.patching import wraps
from xspawn._ranks.inside import stops


def _mark(phase: str) -> None:
    if isinstance(worker := roles.current, roles.Worker):
        worker.status.mark(phase)
    if stopper := stops.current():
        stopper.page.is_in_collective = phase == "collective"


def _count_as(phase: str, holder: type, name: str) -> None:
    @wraps(holder, name)
    def _(original: Any, *args: Any, **kwargs: Any) -> Any:
        _mark(phase)
        try:
            return original(*args, **kwargs)
        finally:
            _mark("working")


@needs("_BaseDataLoaderIter.__next__")
def adapt_loader(dataloader: Any) -> None:
    _count_as("data", dataloader._BaseDataLoaderIter, "__next__")


@needs("Work.wait")
def adapt_collectives(distributed: Any) -> None:
    """Not the collectives themselves, which torch's compiler knows by their identity."""
    _count_as("collective", distributed.Work, "wait")


@needs(DistributedDataParallel="_distributed_broadcast_coalesced")
def adapt_ddp(parallel: Any) -> None:
    """It waits for the gradients in a callback of autograd's. Ours come just before and after."""
    torch, cls = sys.modules["torch"], parallel.DistributedDataParallel
    _count_as("collective", cls, "_distributed_broadcast_coalesced")

    def later(call: Any) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(call)

    def begin() -> None:
        _mark("collective")
        later(lambda: _mark("working"))

    @wraps(cls, "__init__")
    def _(original: Any, wrapper: Any, *args: Any, **kwargs: Any) -> None:
        original(wrapper, *args, **kwargs)
        trained = [each for each in wrapper.parameters() if each.requires_grad]
        if trained and hasattr(graph := torch.autograd.graph, "get_gradient_edge"):
            graph.get_gradient_edge(trained[-1]).node.register_prehook(lambda _: later(begin))
