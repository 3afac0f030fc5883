"""Models in a result, without what tied them to their rank.

A DDP or compiled wrapper goes as the module inside it. A module that was sharded in place goes
without the class, hooks and attributes that torch.distributed gave it. The rank's own objects are
not changed. Read against torch 2.10 and 2.13.
"""

import functools
import operator
import sys
import types
from typing import Any

from xspawn._transfer.model import unsendable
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
    return operator.getitem, ((other,), 0)


def content_of(reduced: Reduced) -> object:
    """Return the object or the state that an `Unwrapper` has sent in a model's place."""
    return reduced[1][0][0] if reduced[0] is operator.getitem else reduced[2]


def _is_from_sharding(obj: Any) -> bool:
    """Tell whether a hook, a method or a class is one of torch.distributed's."""
    while isinstance(obj, functools.partial):
        obj = obj.func
    homes = [getattr(obj, "__module__", None)]
    if type(obj) is types.MethodType:  # A wrapper has the module's name of what it wraps.
        homes.append(getattr(obj.__func__, "__globals__", {}).get("__name__"))
    return any(f"{home}.".startswith(_SHARDING_PACKAGES) for home in homes)


def _class_before_sharding(cls: type) -> Any:
    """fully_shard and replicate give a module a new class, made of their own and its old one."""
    while len(cls.__bases__) == 2 and _is_from_sharding(cls.__bases__[0]):
        cls = cls.__bases__[1]
    return cls


def _names_from_sharding(attributes: dict[str, Any]) -> list[str]:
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
        for name in (table, *options) if gone else ():
            old = attributes[name]
            tables[name] = type(old)(item for item in old.items() if item[0] not in gone)
    return tables


def _reduce_compiled_method(function: Any) -> Reduced | None:
    """This is for `model.forward = torch.compile(model.forward)`."""
    while type(function) is types.FunctionType and "__wrapped__" in vars(function):
        if not str(function.__globals__.get("__name__")).startswith("torch._dynamo."):
            return None
        function = vars(function)["__wrapped__"]
    return _as(function) if type(function) is types.MethodType else None


def reduce_group(obj: object) -> Reduced | None:
    """A process group or a device mesh arrives as a stand-in, so that what holds it is not lost."""
    if is_instance(obj, "torch.distributed.tensor", "DTensor"):  # A rank's result never gets here.
        raise TypeError("a DTensor cannot leave its ranks this way; send its .full_tensor()")
    is_group = is_instance(obj, "torch._C._distributed_c10d", "ProcessGroup")
    if is_group or is_instance(obj, "torch.distributed.device_mesh", "DeviceMesh"):
        text = f"this was a {type(obj).__name__}, which can be used only in the rank that made it."
        return unsendable.Unsendable, (text,)
    return None


class Unwrapper:
    """Reduces the models in one pickle."""

    def __init__(self) -> None:
        # By a module's address and a parameter's name. After a forward pass, FSDP may leave a
        # gathered copy in a parameter's place, and that copy may have a lower precision.
        self._sharded_parameters: dict[tuple[int, str], object] = {}

    def reduce(self, obj: Any) -> Reduced | None:
        if type(obj) is types.FunctionType:
            return _reduce_compiled_method(obj)
        if is_instance(obj, "torch.distributed._functional_collectives", "AsyncCollectiveTensor"):
            return _as(obj.trigger_wait())
        if is_instance(obj, "torch.distributed._shard.sharded_tensor", "ShardedTensor"):
            raise TypeError(_FIRST_FSDP_CURE)
        if not is_instance(obj, "torch.nn", "Module"):
            return None
        if is_instance(obj, "torch.nn.parallel", "DistributedDataParallel"):
            return _as(obj.module)
        if is_instance(obj, "torch._dynamo.eval_frame", "OptimizedModule"):
            return _as(obj._orig_mod)
        if is_instance(obj, "torch.distributed.fsdp", "FullyShardedDataParallel"):
            raise TypeError(_FIRST_FSDP_CURE)
        if is_instance(obj, "torch.distributed.fsdp", "FSDPModule"):
            self._note_sharded_parameters(obj._get_fsdp_state())
        return self._reduce_sharded(obj)

    def _note_sharded_parameters(self, state: Any) -> None:
        has_several = hasattr(state, "_fsdp_param_groups")
        groups = state._fsdp_param_groups if has_several else [state._fsdp_param_group]
        for parameter in (each for group in groups if group for each in group.fsdp_params):
            where = parameter._module_info
            modules = where.module, *where.shared_modules
            for module, name in zip(
                modules, (where.param_name, *where.shared_param_names), strict=True
            ):
                self._sharded_parameters[id(module), name] = parameter.sharded_param

    def _reduce_sharded(self, module: Any) -> Reduced | None:
        cls, attributes = _class_before_sharding(type(module)), vars(module)
        dropped, tables = (
            _names_from_sharding(attributes),
            _hook_tables_without_sharding(attributes),
        )
        if cls is type(module) and not dropped and not tables:
            return None
        tables["_parameters"] = {
            name: self._sharded_parameters.get((id(module), name), parameter)
            for name, parameter in attributes["_parameters"].items()
        }
        state = cls.__getstate__(module)
        if type(state) is dict:
            state = {name: tables.get(name, state[name]) for name in state if name not in dropped}
        return object.__new__, (cls,), state
