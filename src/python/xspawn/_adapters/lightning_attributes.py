"""Repeating in the notebook what a run has changed in rank 0's module, callbacks and loggers.

The objects that both sides had at the start are changed in place, so the user's other names for a
layer or a weight stay right. Read against Lightning 2.6.
"""

import collections
import hashlib
import sys
import types
from typing import TYPE_CHECKING, Any, NamedTuple

from xspawn._base import notices
from xspawn._ranks import results
from xspawn._transfer.values import gpu_choice, plain_modules

if TYPE_CHECKING:
    import torch

    from xspawn._adapters.library_types import Trainer

# A sharded LightningModule gets this attribute. It has, by name, what the module had in place of
# each layer that came from the ranks.
UNCONFIGURED = "_xspawn_unconfigured"
# These attributes of a LightningModule are of use only in the process that has set them.
_OF_PROCESS = {"_trainer", "_device_mesh", "_metric_attributes", "_current_fx_name", UNCONFIGURED}
# These attributes of a logger say where its run is kept.
_OF_LOGGED_RUN = {"_version", "_id", "_run_id", "_experiment_id"}
_CONTAINERS = list, dict, set, collections.OrderedDict, collections.defaultdict


class _Value(NamedTuple):
    """An attribute at the start of the run."""

    value: object
    digest: bytes | None  # The digest is None if the value cannot be pickled.


class _AttributeChanges(NamedTuple):
    """What a run has done to the attributes of one object."""

    assigned: dict[str, object]
    # Each of these attributes is the same container as before, with new contents.
    filled: dict[str, object]
    deleted: set[str]
    lost: list[str]  # These attributes cannot be pickled.


class _RunChanges(NamedTuple):
    """All that a run has changed. The keys are the names that `_objects_of` gives."""

    attributes: dict[str, _AttributeChanges]
    tensors: dict[str, tuple[object, bool]]  # This has each value, and whether it requires grad.
    # This has each changed layer's plain class, and the names of its parametrized tensors.
    classes: dict[str, tuple[type, list[str]]]
    next_hook_id: int


def _is_lightnings(obj: object) -> bool:
    return type(obj).__module__.startswith(("lightning.", "pytorch_lightning."))


def _is_scripted(obj: object) -> bool:
    return plain_modules.is_instance(obj, "torch.jit", "ScriptModule")


def _objects_of(trainer: "Trainer") -> dict[str, object]:
    """Return the objects that both sides have, under names that are the same on both."""
    module, is_lazy = trainer.lightning_module, sys.modules["torch"].nn.parameter.is_lazy
    found: dict[str, object] = {"trainer": trainer}
    for path, layer in module.named_modules(prefix="model"):
        found[path] = layer
    for path, tensor in (*module.named_parameters("model"), *module.named_buffers("model")):
        if not (tensor.is_meta or is_lazy(tensor)):
            found[path] = tensor
    for kind in ("callbacks", "loggers"):
        for number, each in enumerate(getattr(trainer, kind)):
            found[f"trainer.{kind}[{number}]"] = each
    return found


def _attributes_of(name: str, obj: object) -> dict[str, object]:
    """Return those of an object's attributes that are to follow rank 0's."""
    if name.startswith("trainer.loggers"):
        followed = set(_OF_LOGGED_RUN)
        # A CSVLogger that had to make its writer again would delete the metrics of this run.
        if type(vars(obj).get("_experiment")).__name__.endswith("ExperimentWriter"):
            followed.add("_experiment")
        return {key: value for key, value in vars(obj).items() if key in followed}
    if name.startswith("trainer.callbacks"):
        state = None if _is_lightnings(obj) else obj.__getstate__()
        return dict(state) if isinstance(state, dict) else {}
    if not plain_modules.is_instance(obj, "torch.nn", "Module") or _is_scripted(obj):
        return {}
    if plain_modules.is_instance(obj, "torch._dynamo.eval_frame", "OptimizedModule"):
        return {}
    return {
        key: value
        for key, value in plain_modules.attributes_before_sharding(obj).items()
        if key not in _OF_PROCESS and not _is_own_method(obj, key, value)
    }


def _is_own_method(obj: object, name: str, value: object) -> bool:
    """Tell whether an attribute is the object's own method, bound in the instance.

    Lightning leaves `forward` and the step methods like that.
    """
    if type(value) is not types.MethodType:
        return False
    return value.__self__ is obj and value.__func__ is getattr(type(obj), name, None)


class StartingState:
    """Rank 0's objects at the start of a run."""

    def __init__(self, trainer: "Trainer") -> None:
        self._objects = _objects_of(trainer)
        self._names = {id(obj): (name,) for name, obj in self._objects.items()}
        self._classes = {name: type(obj) for name, obj in self._objects.items()}
        self._values = {
            name: {
                key: _Value(value, self._digest(value))
                for key, value in _attributes_of(name, obj).items()
            }
            for name, obj in self._objects.items()
        }
        # This says whether `changes` has left out weights, which then have to go as a state dict.
        self.lacks_weights = any(map(_is_scripted, self._objects.values()))

    def _dump(self, value: object) -> bytes:
        """Pickle a value, in which the objects that both sides have appear as their names."""
        return results.dump_value(value, lambda obj: self._names.get(id(obj)))

    def _digest(self, value: object) -> bytes | None:
        try:
            return hashlib.sha256(self._dump(value)).digest()
        except Exception:
            return None

    def _changes_in(self, name: str, obj: object, skipped: set[str]) -> _AttributeChanges:
        """Compare an object's attributes with those that it had at the start."""
        before, now = self._values[name], _attributes_of(name, obj)
        deleted = before.keys() - now.keys() - skipped
        changes = _AttributeChanges(assigned={}, filled={}, deleted=deleted, lost=[])
        for key, value in now.items():
            if key in skipped:
                continue
            digest, old = self._digest(value), before.get(key)
            if digest is None:
                changes.lost.append(key)
                self.lacks_weights |= key in ("_modules", "_parameters", "_buffers")
            elif old is None or old.digest != digest:
                if old is not None and old.value is value and type(value) in _CONTAINERS:
                    changes.filled[key] = value
                else:
                    changes.assigned[key] = value
        return changes

    def changes(self, is_sharded: bool) -> bytes:
        """Pickle what has changed. The layers and weights of a sharded module go another way."""
        torch = sys.modules["torch"]
        attributes, tensors, classes = {}, {}, {}
        for name, obj in self._objects.items():
            if is_sharded and name.startswith("model."):
                continue
            if isinstance(obj, torch.Tensor):
                tensors[name] = obj.detach(), obj.requires_grad
                continue
            skipped = {"_modules", "_parameters"} if is_sharded else set()
            attributes[name] = self._changes_in(name, obj, skipped)
            parametrized = plain_modules.parametrized_names(obj)
            if not is_sharded and (parametrized or type(obj) is not self._classes[name]):
                classes[name] = plain_modules.class_before_changes(type(obj)), parametrized
        next_hook = torch.utils.hooks.RemovableHandle.next_id
        return self._dump(_RunChanges(attributes, tensors, classes, next_hook))


def _set_tensor(own: "torch.Tensor", value: "torch.Tensor", needs_grad: bool) -> None:
    # A copy keeps the user's views of the tensor right, but an expanded tensor cannot take one.
    is_dense = own.layout == sys.modules["torch"].strided and own.is_contiguous()
    if is_dense and not own.is_inference() and (own.shape, own.dtype) == (value.shape, value.dtype):
        own.detach().copy_(value)
    else:
        own.data = value.to(own.device)
    if own.is_leaf:
        own.requires_grad_(needs_grad)


def _set_attributes(own: dict[str, Any], changes: _AttributeChanges) -> None:
    for key in changes.deleted:
        own.pop(key, None)
    own.update(changes.assigned)
    for key, value in changes.filled.items():
        if type(own.get(key)) is not type(value):
            own[key] = value
        elif isinstance(value, list):
            own[key][:] = value
        else:
            own[key].clear()
            own[key].update(value)


def apply(trainer: "Trainer", data: bytes) -> None:
    """Make the changes that `StartingState.changes` has pickled."""
    objects = _objects_of(trainer)
    with gpu_choice.results_on_cpu():
        run: _RunChanges = results.load_value(data, 0, lambda key: objects[key[0]])
    for name, (value, needs_grad) in run.tensors.items():
        _set_tensor(objects[name], value, needs_grad)
    for name, (cls, parametrized) in run.classes.items():
        objects[name].__class__ = type(plain_modules.new_module(cls, parametrized))
    lost = []
    for name, changes in run.attributes.items():
        _set_attributes(vars(objects[name]), changes)
        lost += [f"{name}.{key}" for key in changes.lost]
    # A hook that is registered later must not take the number of one that has come from the rank.
    handles = sys.modules["torch"].utils.hooks.RemovableHandle
    handles.next_id = max(handles.next_id, run.next_hook_id)
    if lost:
        notices.say(
            "xspawn: these cannot be pickled, so the notebook lacks whatever rank 0 has done to "
            f"them: {', '.join(lost)}.\n"
        )
