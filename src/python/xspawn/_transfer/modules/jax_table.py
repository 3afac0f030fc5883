"""JAX's settings for table.py. JAX keeps its options and pytree classes in native code.

Read against JAX 0.9.
"""

import contextlib
import inspect
import sys
import types
from typing import Any

from xspawn._base import imports, loading, patching
from xspawn._transfer.modules.places import is_plain
from xspawn._transfer.modules.setting import Setting

_TREES = "jax._src.tree_util"
# The options as the import left them. A worker takes those from its own environment.
_imported: dict[str, object] = {}
# By class, the function of _TREES that has registered it, and the arguments after the class.
_registrations: dict[type, tuple[str, dict[str, object]]] = {}


def _record_registrations(trees: Any) -> None:
    """Record each registration of a pytree class, since the registry does not give all back."""

    def record(original: Any, *args: object, **kwargs: object) -> object:
        result = original(*args, **kwargs)
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        # A worker's own import of a module registers that module's classes.
        if not loading.under_way() and (cls := given.pop("nodetype", None)) is not None:
            _registrations[cls] = original.__name__, given
        return result

    for name in ("register_pytree_node", "register_dataclass"):
        if hasattr(trees, name):
            patching.wraps(trees, name)(record)


def _note_options(jax: types.ModuleType) -> None:
    with contextlib.suppress(AttributeError):  # The table reports that at a hand-over.
        _imported.update(jax.config.values)


def watch() -> None:
    """Start to record JAX's registrations and options, as soon as it is imported."""
    imports.when_imported(_TREES, _record_registrations)
    if "jax" not in sys.modules:  # Otherwise a cell may have set any option, so all are sent.
        imports.when_imported("jax", _note_options)


def _options(jax: types.ModuleType) -> dict[str, object]:
    """Return the options that have changed since JAX was imported."""
    changed = {}
    for name, value in jax.config.values.items():
        if name not in _imported or value != _imported[name]:
            # The option is sent from now on, so that a live worker sees it return to its default.
            _imported.pop(name, None)
            changed[name] = value if is_plain(value) else _locate_device(jax, value)
    return changed


def _locate_device(jax: types.ModuleType, device: Any) -> tuple[str, int]:
    return device.platform, jax.devices(device.platform).index(device)


def _set_options(jax: types.ModuleType, options: dict[str, object]) -> None:
    now = jax.config.values
    for name, value in options.items():
        if name == "jax_default_device" and type(value) is tuple:
            platform, index = value
            jax.config.update(name, jax.devices(platform)[index])
        elif name in now and now[name] != value:
            jax.config.update(name, value)


def _with_fields(
    trees: types.ModuleType, cls: type, arguments: dict[str, object]
) -> dict[str, object]:
    """Add a dataclass's fields to the arguments of its registration.

    A worker may register the class while it is a skeleton, and then JAX cannot find the fields.
    """
    found = inspect.getclosurevars(trees._registry[cls].to_iter).nonlocals
    return {**arguments, **{name: found[name] for name in ("data_fields", "meta_fields")}}


def _pytrees(jax: types.ModuleType) -> dict[type, tuple[str, dict[str, object]]]:
    trees = jax._src.tree_util
    # Cells that ran before xspawn was loaded have left no record.
    calls = {
        cls: (
            "register_pytree_node",
            {"flatten_func": entry.to_iter, "unflatten_func": entry.from_iter},
        )
        for cls, entry in trees._registry.items()
        if cls.__module__ == "__main__"
    }
    for cls, (name, given) in _registrations.items():
        arguments = _with_fields(trees, cls, given) if name == "register_dataclass" else given
        calls[cls] = name, arguments
    return calls


def _register_pytrees(
    jax: types.ModuleType, calls: dict[type, tuple[str, dict[str, object]]]
) -> None:
    trees = jax._src.tree_util
    for cls, (name, arguments) in calls.items():
        if cls not in trees._registry:
            getattr(trees, name)(cls, **arguments)
            _registrations[cls] = name, arguments


TABLE: dict[str, Setting] = {
    "JAX options": Setting("jax", _options, _set_options, {}),
    "JAX pytrees": Setting("jax", _pytrees, _register_pytrees, {}),
}
