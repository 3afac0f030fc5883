"""What a Trainer's run leaves in the notebook, where a script's own process would be rank 0.

That is the module as rank 0 has it, with whole weights, the progress of the loops and the state of
the callbacks. lightning.py makes the patches. Read against Lightning 2.6.
"""

import contextlib
import importlib
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, TypedDict

from xspawn._adapters import lightning_attributes
from xspawn._adapters.lightning_attributes import UNCONFIGURED
from xspawn._base import notices, roles
from xspawn._ranks import gathering, results
from xspawn._transfer.values import gpu_choice

if TYPE_CHECKING:
    from xspawn._adapters.library_types import LightningModule, Stateful, Trainer

# This attribute marks a launcher that has replaced one which would run the script again.
IN_PLACE_OF_SCRIPT = "_xspawn_in_place_of_script"
# In a rank, these are the names of the module's children in which `configure_model` has made
# weights.
_made: set[str] = set()
# In a rank, these are the names of the module's children at the start.
_first_layers: set[str] = set()
# Only the first rank of a host sets this.
_starting_state: lightning_attributes.StartingState | None = None


class RunState(TypedDict, total=False):
    """What a rank sends to the notebook at the end of a run."""

    attributes: bytes  # This is the result of `StartingState.changes`.
    weights: dict[str, object]
    layers: list[str]  # These files have the layers that each rank has made.
    # This has the state of each of the loops' counters, by its path.
    progress: dict[str, dict[str, object]]
    callbacks: dict[str, dict[str, object]]  # This has each callback's state, by its `state_key`.


def _state_dicts() -> ModuleType:
    return importlib.import_module("torch.distributed.checkpoint.state_dict")


def _plain_name(key: str) -> str:
    """Return a weight's name as it would be without torch.compile."""
    return key.replace("_orig_mod.", "")


def _weights_of(module: "LightningModule") -> dict[str, object]:
    return {_plain_name(key): value for key, value in module.state_dict().items()}


def _counters_in(loop: object, path: str = "") -> "Iterator[tuple[str, Stateful]]":
    """List the objects in which a loop and its inner loops count their progress."""
    for name, value in vars(loop).items():
        bases = {base.__name__ for base in type(value).__mro__}
        if "_BaseProgress" in bases:
            yield f"{path}.{name}", value
        elif "_Loop" in bases:
            yield from _counters_in(value, f"{path}.{name}")


@contextlib.contextmanager
def configuring(module: "LightningModule") -> Iterator[None]:
    """Wrap a rank's call of `configure_model`.

    That hook does nothing if it finds its layers, and so would leave those from an earlier run
    unsharded. They are therefore taken out for it, and their weights are loaded into the new ones.
    """
    launcher = module.trainer.strategy.launcher
    has_mesh = getattr(module, "_device_mesh", None) is not None
    if not (has_mesh and hasattr(launcher, IN_PLACE_OF_SCRIPT)):
        yield
        return
    weights = _weights_of(module)
    earlier = vars(module).pop(UNCONFIGURED, {})
    for name, layer in earlier.items():
        delattr(module, name)
        setattr(module, name, layer)
    before = set(_weights_of(module))
    yield
    new = _weights_of(module).keys() - before
    _made.update(module._modules.keys() & {key.partition(".")[0] for key in new})
    if earlier:
        options = _state_dicts().StateDictOptions(full_state_dict=True)
        _state_dicts().set_model_state_dict(module, weights, options=options)


def _layers_file(port: int, rank: int) -> Path:
    return Path(roles.current.workspace["folder"], f"layers-{port}-{rank}")


def begin(trainer: "Trainer", local_rank: int) -> None:
    """Record the module's state at the start. Every rank calls this before the module's hooks."""
    global _starting_state
    _first_layers.update(trainer.lightning_module._modules)
    if local_rank == 0:
        _starting_state = lightning_attributes.StartingState(trainer)


def _collect_sharded(trainer: "Trainer") -> RunState:
    """Gather a sharded module's whole weights, and write the layers that this rank has made."""
    module, port = trainer.lightning_module, int(os.environ["MASTER_PORT"])
    if trainer.strategy.model is module:
        _made.update(module._modules.keys() - _first_layers)
    if _made:
        layers = {name: module._modules[name] for name in sorted(_made)}
        _layers_file(port, trainer.local_rank).write_bytes(results.dump_value(layers))
    # Without offloading, the first rank of every host gets the weights.
    options = _state_dicts().StateDictOptions(
        full_state_dict=True, cpu_offload=trainer.num_nodes == 1
    )
    weights = _state_dicts().get_model_state_dict(trainer.strategy.model, options=options)
    return {
        "weights": {_plain_name(key): value for key, value in weights.items()},
        "layers": [str(_layers_file(port, n)) for n in range(trainer.num_devices) if _made],
    }


def collect(trainer: "Trainer") -> RunState:
    """Collect the run's state. Every rank calls this, and rank 0's result is for `recover`."""
    module, is_fit = trainer.lightning_module, trainer.state.fn == "fit"
    has_mesh = getattr(module, "_device_mesh", None) is not None
    is_sharded = has_mesh or trainer.strategy.model is not module
    state: RunState = _collect_sharded(trainer) if is_sharded and is_fit else {}
    if _starting_state is None:
        return state
    state["attributes"] = _starting_state.changes(is_sharded)
    if _starting_state.lacks_weights and not is_sharded:
        state["weights"] = _weights_of(module)
    if is_fit:
        counters = _counters_in(trainer.fit_loop)
        state["progress"] = {path: each.state_dict() for path, each in counters}
        state["callbacks"] = {each.state_key: each.state_dict() for each in trainer.callbacks}
    return state


def _take_layers(module: object, files: list[Path]) -> None:
    """Put the ranks' layers together from their files, and set them on the notebook's module."""
    sent = [file.read_bytes() for file in files]
    for file in files:
        file.unlink()
    with gathering.together(sent), gpu_choice.results_on_cpu():
        layers = results.load_value(sent[0], 0)
    for name, layer in layers.items():
        vars(module).setdefault(UNCONFIGURED, {}).setdefault(name, getattr(module, name, None))
        setattr(module, name, layer)


def _load_weights(module: "LightningModule", weights: dict[str, object]) -> None:
    """Load the ranks' weights. If the module has no place for some, save them all to a file."""
    if weights.keys() - _weights_of(module).keys() and UNCONFIGURED not in vars(module):
        module.configure_model()  # load_from_checkpoint does the same.
    own = module.state_dict()
    found = {key: weights[_plain_name(key)] for key in own if _plain_name(key) in weights}
    is_empty = any(getattr(value, "is_meta", False) for value in own.values())
    module.load_state_dict(found, strict=False, assign=is_empty)
    if homeless := sorted(weights.keys() - set(map(_plain_name, own))):
        descriptor, path = tempfile.mkstemp(".pt", "weights-", os.getcwd())
        with open(descriptor, "wb") as file:
            sys.modules["torch"].save(weights, file)
        notices.say(
            f"xspawn: the notebook's module has no place for {', '.join(homeless)}, whose layers "
            f"could not be brought from the ranks. The whole state dict is in {path}.\n"
        )


def recover(trainer: "Trainer", state: RunState) -> None:
    """Apply to the notebook's trainer the state that `collect` has returned in rank 0."""
    module = trainer.lightning_module
    lightning_attributes.apply(trainer, state["attributes"])
    if state.get("layers"):
        _take_layers(module, list(map(Path, state["layers"])))
    if "weights" in state:
        _load_weights(module, state["weights"])
    if "progress" not in state:
        return
    for path, counter in _counters_in(trainer.fit_loop):
        counter.load_state_dict(state["progress"][path])
    for callback in trainer.callbacks:
        if saved := state["callbacks"].get(callback.state_key):
            if "dirpath" in saved:  # A ModelCheckpoint ignores a state that is for another folder.
                callback.dirpath = saved["dirpath"]
            callback.load_state_dict(saved)
