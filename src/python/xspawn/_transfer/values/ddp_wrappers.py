"""A DistributedDataParallel wrapper in a result, with all that the user has added to it.

Read against torch 2.13.
"""

import contextlib
import dis
import functools
import importlib
import inspect
import operator
import sys
from typing import TYPE_CHECKING, Any

from xspawn._stored import stored
from xspawn._transfer.values import reducers
from xspawn._transfer.values.reducers import Reduced

if TYPE_CHECKING:
    from torch.nn.parallel import DistributedDataParallel


def _ddp_class() -> Any:
    return importlib.import_module("torch.nn.parallel").DistributedDataParallel


@functools.cache
def _names_set_by_ddp() -> frozenset[str]:
    """Return the attributes that DDP's own methods assign, less those that every module has."""
    names: set[str] = set()
    for base in _ddp_class().__mro__[:-1]:
        for method in filter(inspect.isfunction, vars(base).values()):
            instructions = dis.get_instructions(inspect.unwrap(method))
            names.update(each.argval for each in instructions if each.opname == "STORE_ATTR")
    return frozenset(names - vars(sys.modules["torch"].nn.Module()).keys())


@functools.cache
def _class_without_group(cls: type) -> type:
    """Derive a class in which DDP's part only calls the inner module, and so needs no group."""
    ddp, module_class = _ddp_class(), sys.modules["torch"].nn.Module
    members = {
        "forward": lambda self, *args, **kwargs: self.module(*args, **kwargs),
        "no_sync": lambda self: contextlib.nullcontext(),
        "__reduce_ex__": lambda self, protocol: (_new_ddp_wrapper, (cls,), dict(vars(self))),
        "__getstate__": module_class.__getstate__,
        "__setstate__": module_class.__setstate__,
    }
    local = type(ddp.__name__, (ddp,), members)
    if cls is ddp:
        return local
    # The user's `super().forward` finds `local`, which stands just before DDP in the MRO.
    return type(cls.__name__, (cls, local), {"_xspawn_class_in_rank": cls})


@stored
def _new_ddp_wrapper(cls: type) -> object:
    return object.__new__(_class_without_group(cls))


def reduce(wrapper: "DistributedDataParallel") -> Reduced:
    """Send the inner module if it can stand for the wrapper, and else a wrapper without a group."""
    cls, empty = type(wrapper), vars(sys.modules["torch"].nn.Module())
    state = {name: each for name, each in vars(wrapper).items() if name not in _names_set_by_ddp()}
    added = {name: each for name, each in state.items() if name not in empty}
    tables = [name for name in empty if isinstance(empty[name], dict) and name != "_modules"]
    is_plain = (
        cls is _ddp_class()
        and list(state["_modules"]) == ["module"]
        and not any(state[name] for name in tables)
        and not any(hasattr(wrapper.module, name) for name in added)
    )
    if is_plain:
        return reducers.with_attributes(operator.getitem, ((wrapper.module,), 0), added)
    return _new_ddp_wrapper, (vars(cls).get("_xspawn_class_in_rank", cls),), state
