"""The hooks that autograd calls for a tensor, which torch's own pickling drops.

Read against torch 2.13.
"""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from xspawn._stored import stored
from xspawn._transfer.values import rebuilding
from xspawn._transfer.values.reducers import Reduced

if TYPE_CHECKING:
    import torch


@stored
def _register_hooks(tensor: "torch.Tensor", whole: tuple[Any, ...]) -> None:
    """Give a tensor its own state, and then the hooks that `reduce_with` has added."""
    state, setter, on_gradient, after_accumulation = whole
    rebuilding.set_own_state(tensor, state, setter)
    for hook in on_gradient:
        tensor.register_hook(hook)
    for hook in after_accumulation:
        tensor.register_post_accumulate_grad_hook(hook)


def reduce_with(
    tensor: "torch.Tensor", reduce: Callable[["torch.Tensor"], Reduced | None]
) -> Reduced | None:
    """Reduce a tensor through a reducer, and add its hooks if it has any."""
    if not tensor.requires_grad:
        return reduce(tensor)
    on_gradient = list((tensor._backward_hooks or {}).values())
    after_accumulation = list((tensor._post_accumulate_grad_hooks or {}).values())
    if not on_gradient and not after_accumulation:
        return reduce(tensor)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "backward hook .* will not be serialized")
        reduced = reduce(tensor) or tensor.__reduce_ex__(5)
    make, args, state, items, pairs, setter = rebuilding.all_parts(*reduced)
    whole = state, setter, on_gradient, after_accumulation
    return make, args, whole, items, pairs, _register_hooks
