"""Every name of xspawn's that a stored pickle can hold, in a kept module or a job's result.

Such a pickle says `xspawn._stored.NAME` wherever the code lives, so the code is free to move. None
of these names may ever be removed, or stop accepting the arguments that it has accepted.
"""

import importlib
import io
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar

_Stored = TypeVar("_Stored", bound=Callable[..., object])

# These are the names in the first release's pickles, by the module that those pickles give.
_FIRST_RELEASE = {
    "_adapters.numpy": ("_new_view", "_new_over"),
    "_adapters.torch": (
        "_new_storage",
        "_new_storage_over",
        "_new_shared_storage",
        "_new_typed_storage",
        "_with_grad",
        "_load_script",
    ),
    "_launch.persistent_rank": ("ByRank",),
    "_transfer.classes": ("_new_class", "_member", "_fill_member"),
    "_transfer.fetch": ("resolve", "load_portable"),
    "_transfer.generators": ("Seeding",),
    "_transfer.kinds": (
        "_new_namespace",
        "_new_cell",
        "_new_function",
        "_new_cached",
        "_new_type_form",
        "_new_alias",
    ),
    "_transfer.packing": ("_load_module",),
    "_transfer.reducers": (
        "_library_object",
        "_new_method",
        "_new_proxy",
        "_set_attributes",
        "_new_property",
        "_fill_cell",
        "_new_weak",
        "_dead_reference",
        "_new_condition",
        "_new_view",
        "_new_exception",
        "_fill_exception",
        "_new_handler",
    ),
    "_transfer.restore": ("definition", "main_module"),
    "_transfer.sharing": ("Descriptor",),
    "_transfer.unsendable": ("Unsendable",),
    "_transfer.views": ("_map_again",),
}
# Some of the moved names above have also been renamed. The values are their names today.
_RENAMED = {
    ("_adapters.numpy", "_new_view"): "_new_array_view",
    ("_adapters.numpy", "_new_over"): "_new_array_over",
    ("_transfer.kinds", "_new_cell"): "_new_variable",
    ("_transfer.reducers", "_fill_cell"): "_fill_variable",
}
OLD_SPELLINGS = {
    (f"xspawn.{module}", name): _RENAMED.get((module, name), name)
    for module, names in _FIRST_RELEASE.items()
    for name in names
}
_SINCE_FORMAT_2 = (
    "_follow_path",
    "_new_context_variable",
    "_new_module_scope",
    "_module_with",
    "_set_state",
    "_reopen",
    "_closed_file",
    "_named_temporary",
    "_open_lmdb",
    "_set_up_sqlite",
    "_foreign_function",
    "_new_typed",
    "_new_jitclass",
    "_new_jit_instance",
    "_new_operator",
    "_class_level_event",
    "_new_annotated",
)
_FOR_DEVICES = (
    "_new_waiting_storage",
    "_new_waiting_tensor",
    "_set_tensor_state",
    "_open_device_storage",
    "_new_result_storage",
    "whole_tensor",
    "_new_composed_tensor",
    "TypedBytes",
    "_new_jax_array",
    "_new_cupy_array",
    "_new_numba_array",
    "_new_ddp_wrapper",
    "new_module",
)
_SINCE_FORMAT_3 = (
    "_set_whole_state",
    "_attribute_of",
    "named_in_result",
    "_same_comm",
    "_new_hashable",
    "_new_instance",
    "_fill_handler",
    "_fill_container",
    "_new_collection",
    "_adopt_attributes",
    "_match_again",
    "_new_scanner",
    "_new_memory_view",
    "_new_broadcast",
    "_own_constant",
    "_new_row_view",
)
_SINCE_FORMAT_5 = (
    "_as_computed",
    "_bytes_within",
    "_load_code",
    "_new_array",
    "_new_dispatcher",
    "_new_parameter",
    "_refill_queue",
    "_register_hooks",
    "_tensor_rebuilder",
)
NAMES = {
    *OLD_SPELLINGS.values(),
    *_SINCE_FORMAT_2,
    *_FOR_DEVICES,
    *_SINCE_FORMAT_3,
    *_SINCE_FORMAT_5,
}
# Users hold these objects and see their names, so they stay in their own modules, as the public
# names do.
IN_PLACE = {
    "xspawn._errors.NotExported",
    "xspawn._errors.NotSent",
    "xspawn._handles.Ranks",
    "xspawn._kept.load",
    "xspawn._kept.run",
    "xspawn._notebook.explain.Explanation",
    "xspawn._notebook.export.ExtractedModule",
}
# Importing these modules defines all of NAMES.
_HOMES = "xspawn._transfer.fetch", "xspawn._ranks.inside.persistent"


def stored(obj: _Stored) -> _Stored:
    """Decorate a function or class so that pickles refer to it as `xspawn._stored.NAME`."""
    assert obj.__name__ in NAMES
    obj.__module__ = __name__
    globals()[obj.__name__] = obj
    return obj


def __getattr__(name: str) -> object:
    if name in NAMES:
        for home in _HOMES:
            importlib.import_module(home)
            if name in globals():
                return globals()[name]
    raise AttributeError(f"{name!r} was stored by a later xspawn; upgrade xspawn")


class Unpickler(pickle.Unpickler):
    """An unpickler that also accepts the module paths and names of the first release."""

    def find_class(self, module: str, name: str) -> object:
        new = OLD_SPELLINGS.get((module, name))
        return super().find_class(__name__, new) if new else super().find_class(module, name)


def loads(data: bytes) -> Any:
    return Unpickler(io.BytesIO(data)).load()


# Users save the values from `xspawn.ranks` with plain pickle, which does not translate old names.
# These placeholder modules let it load such files.
for _gone in ("xspawn._launch", "xspawn._launch.persistent_rank"):
    sys.modules[_gone] = types.ModuleType(_gone)
    vars(sys.modules[_gone]).update(__path__=[], __getattr__=__getattr__)
