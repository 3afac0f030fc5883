"""Models in a result, without what tied them to their rank.

A DDP or compiled wrapper goes as the module inside it. A module that was sharded in place goes
without the class, hooks and attributes that torch.distributed gave it. The rank's own objects are
not changed. Read against torch 2.10 and 2.13.
"""

import functools
import importlib
import operator
import sys
import types
from typing import Any

from xspawn._stored import stored
from xspawn._transfer.model import unsendable
from xspawn._transfer.values import ddp_wrappers
from xspawn._transfer.values.reducers import Reduced

# These parallelise a module in place. Their hooks are of use only inside a process group.
_SHARDING_PACKAGES = (
    "torch.distributed.fsdp.",
    "torch.distributed.tensor.",
    "torch.distributed._composable.",
)
_MARKS = "_is_fsdp_managed_module", "_fsdp_use_orig_params", "_distribute_module_applied"
# For each of a module's tables of hooks, the tables that hold the options of those hooks.
_HOOK_TABLES = {
    "_forward_pre_hooks": ("_forward_pre_hooks_with_kwargs",),
    "_forward_hooks": ("_forward_hooks_with_kwargs", "_forward_hooks_always_called"),
    "_state_dict_pre_hooks": (),
    "_state_dict_hooks": (),
    "_load_state_dict_pre_hooks": (),
    "_load_state_dict_post_hooks": (),
}
_FIRST_FSDP_CURE = (
    "it holds this rank's part of a model under FullyShardedDataParallel. Return "
    "torch.distributed.checkpoint.state_dict.get_model_state_dict(model, "
    "options=StateDictOptions(full_state_dict=True)) instead, and call that on all ranks."
)


def is_instance(obj: object, module: str, name: str) -> bool:
    """Test for one of torch's classes, without importing its module or calling the object."""
    cls = getattr(sys.modules.get(module), name, None)
    return cls is not None and issubclass(type(obj), cls)


def _as(other: object) -> Reduced:
    """Return a reduction that loads as another object."""
    return operator.getitem, ((other,), 0)


def content_of(reduced: Reduced) -> object:
    """Return the object or the state that an `Unwrapper` has sent in a model's place."""
    rebuild, args, *_ = reduced
    if rebuild is operator.getitem:
        (content,), _ = args
        return content
    return reduced[2]


def _is_from_sharding(obj: object) -> bool:
    """Tell whether a hook, a method or a class is one of torch.distributed's."""
    while isinstance(obj, functools.partial):
        obj = obj.func
    homes = [getattr(obj, "__module__", None)]
    # A wrapper's `__module__` is that of the function it wraps, so its globals are checked too.
    if type(obj) is types.MethodType:
        homes.append(getattr(obj.__func__, "__globals__", {}).get("__name__"))
    return any(f"{home}.".startswith(_SHARDING_PACKAGES) for home in homes)


def class_before_changes(cls: type) -> Any:
    """Return the class that a module had before torch derived others from it on the spot.

    fully_shard and replicate make one of their own class and the old one. A parametrization makes
    one that refuses to be pickled.
    """
    while True:
        getstate = getattr(vars(cls).get("__getstate__"), "__qualname__", "")
        if len(cls.__bases__) == 2 and _is_from_sharding(cls.__bases__[0]):
            cls = cls.__bases__[1]
        elif getstate.startswith("_inject_new_class."):
            cls = cls.__bases__[0]
        else:
            return cls


def parametrized_names(module: object) -> list[str]:
    """Return the names of the module's tensors that torch.nn.utils.parametrize computes."""
    found = vars(module).get("_modules", {}).get("parametrizations")
    return list(found) if is_instance(found, "torch.nn", "ModuleDict") else []


@stored
def new_module(cls: type, parametrized: list[str]) -> object:
    """Make an empty module, with a property for each tensor that is parametrized."""
    module: object = object.__new__(cls)
    if parametrized:
        parametrize = importlib.import_module("torch.nn.utils.parametrize")
        parametrize._inject_new_class(module)
        for name in parametrized:
            parametrize._inject_property(module, name)
    return module


def _names_from_sharding(attributes: dict[str, object]) -> list[str]:
    contract = sys.modules.get("torch.distributed._composable.contract")
    marks = (*_MARKS, getattr(contract, "STATE_KEY", ""), getattr(contract, "REGISTRY_KEY", ""))
    return [
        name
        for name, value in attributes.items()
        if name in marks or (type(value) is types.MethodType and _is_from_sharding(value))
    ]


def _hook_tables_without_sharding(attributes: dict[str, Any]) -> dict[str, Any]:
    """Return copies of those tables that have hooks of torch.distributed's, less these hooks."""
    tables = {}
    for table, options in _HOOK_TABLES.items():
        gone = {key for key, hook in attributes.get(table, {}).items() if _is_from_sharding(hook)}
        if not gone:
            continue
        for name in (table, *options):
            old = attributes[name]
            tables[name] = type(old)((key, each) for key, each in old.items() if key not in gone)
    return tables


def attributes_before_sharding(module: object) -> dict[str, object]:
    """Return a module's attributes, without the marks and hooks of torch.distributed's."""
    attributes = vars(module)
    dropped, tables = _names_from_sharding(attributes), _hook_tables_without_sharding(attributes)
    return {name: tables.get(name, attributes[name]) for name in attributes if name not in dropped}


def _shards_by_gathered_copy() -> dict[int, object]:
    """Return FSDP's sharded parameters in this process, by the addresses of their gathered copies.

    After a forward pass, FSDP may leave such a copy in a parameter's place, and that copy may have
    a lower precision. Nothing leads from it, or from its layer, to the module that was sharded.
    """
    registry = sys.modules.get("torch.distributed._composable_state")
    shards = {}
    for module in list(getattr(registry, "_module_state_mapping", ())):
        if not is_instance(module, "torch.distributed.fsdp", "FSDPModule"):
            continue
        state = module._get_fsdp_state()
        has_several = hasattr(state, "_fsdp_param_groups")
        groups = state._fsdp_param_groups if has_several else [state._fsdp_param_group]
        for parameter in (each for group in groups if group for each in group.fsdp_params):
            for name in ("_unsharded_param", "_sharded_post_forward_param"):
                if (gathered := getattr(parameter, name, None)) is not None:
                    shards[id(gathered)] = parameter.sharded_param
    return shards


def _reduce_compiled_method(function: object) -> Reduced | None:
    """Reduce a compiled method, as in `model.forward = torch.compile(...)`, to the plain one."""
    while type(function) is types.FunctionType and "__wrapped__" in vars(function):
        if not str(function.__globals__.get("__name__")).startswith("torch._dynamo."):
            return None
        function = vars(function)["__wrapped__"]
    return _as(function) if type(function) is types.MethodType else None


def reduce_group(obj: object) -> Reduced | None:
    """Reduce a process group or a device mesh to a stand-in, so that its holder is not lost."""
    if is_instance(obj, "torch.distributed.tensor", "DTensor"):  # A rank's result never gets here.
        raise TypeError("a DTensor cannot leave its ranks this way; send its .full_tensor()")
    is_group = is_instance(obj, "torch._C._distributed_c10d", "ProcessGroup")
    if is_group or is_instance(obj, "torch.distributed.device_mesh", "DeviceMesh"):
        text = f"this was a {type(obj).__name__}, which can be used only in the rank that made it."
        return unsendable.Unsendable, (text,)
    return None


class Unwrapper:
    """The reducer of the models in one pickle."""

    @functools.cached_property
    def _shards(self) -> dict[int, object]:
        return _shards_by_gathered_copy()

    def reduce(self, obj: Any) -> Reduced | None:
        if type(obj) is types.FunctionType:
            return _reduce_compiled_method(obj)
        if is_instance(obj, "torch.distributed._functional_collectives", "AsyncCollectiveTensor"):
            return _as(obj.trigger_wait())
        if is_instance(obj, "torch.distributed._shard.sharded_tensor", "ShardedTensor"):
            raise TypeError(_FIRST_FSDP_CURE)
        if is_instance(obj, "torch", "Tensor") and id(obj) in self._shards:
            return _as(self._shards[id(obj)])
        if not is_instance(obj, "torch.nn", "Module"):
            return None
        if is_instance(obj, "torch.nn.parallel", "DistributedDataParallel"):
            return ddp_wrappers.reduce(obj)
        if is_instance(obj, "torch._dynamo.eval_frame", "OptimizedModule"):
            return _as(obj._orig_mod)
        if is_instance(obj, "torch.distributed.fsdp", "FullyShardedDataParallel"):
            raise TypeError(_FIRST_FSDP_CURE)
        return _reduce_changed_in_place(obj)


def _reduce_changed_in_place(module: object) -> Reduced | None:
    """Reduce a module without what sharding or a parametrization has done to it, if anything."""
    cls, attributes = class_before_changes(type(module)), vars(module)
    dropped, tables = _names_from_sharding(attributes), _hook_tables_without_sharding(attributes)
    if cls is type(module) and not dropped and not tables:
        return None
    state = cls.__getstate__(module)
    if type(state) is dict:
        state = {name: tables.get(name, state[name]) for name in state if name not in dropped}
    return new_module, (cls, parametrized_names(module)), state
