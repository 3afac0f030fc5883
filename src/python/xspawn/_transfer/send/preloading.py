"""The choice of the values that a template loads once, for all the workers that it forks.

Loading those values must run no code of the user's, and leave nothing that workers could not share.
"""

import abc

from xspawn._base import imports
from xspawn._transfer.definitions import kinds
from xspawn._transfer.definitions.packed import PackedValue
from xspawn._transfer.model.classes import CLASS
from xspawn._transfer.model.manifest import Key
from xspawn._transfer.model.registry import Record

_SMALLEST_STREAM = 256 * 1024
_DATA_PACKAGES = (
    "builtins",
    "copyreg",
    "_operator",
    "array",
    "collections",
    "datetime",
    "decimal",
    "fractions",
    "pathlib",
    "types",
    "uuid",
    "zoneinfo",
    "xspawn._stored",
    "numpy",
    "pandas",
    "pyarrow",
    "scipy.sparse",
    "torch",
    "networkx",
)
_DATA = tuple(f"{name}." for name in _DATA_PACKAGES)
_NOT_DATA = ("numpy.random.", "torch.multiprocessing.", "torch.nn.", "torch.optim.")
# A template has only a class's skeleton, so it cannot load instances of a class with these hooks.
_HOOKS = (
    *("__reduce__", "__reduce_ex__", "__setstate__", "__setattr__", "__hash__", "__del__"),
    *("__setitem__", "append", "extend", "__getattr__", "__getattribute__"),
)


def _is_inert_class(record: Record) -> bool:
    if record.kind is not CLASS:
        return record.kind is kinds.SENTINEL
    cls: type | None = record.target()
    if cls is None or type(cls) not in (type, abc.ABCMeta):
        return False
    own = [base for base in cls.__mro__ if not imports.is_installed(base.__module__)]
    hooks = _HOOKS if issubclass(cls, tuple) and hasattr(cls, "_fields") else (*_HOOKS, "__new__")
    return all(
        base.__module__ == "__main__" and not any(vars(base).get(hook) for hook in hooks)
        for base in own
    )


def _is_inert(packed: PackedValue) -> bool:
    """Tell whether a value is mere data, whose loading has no effect but to make it."""
    if packed.is_inert is None:
        modules = [f"{name}." for name in packed.modules]
        packed.is_inert = (
            not (packed.shared or packed.descriptors or packed.problems or packed.remarks)
            and all(name.startswith(_DATA) and not name.startswith(_NOT_DATA) for name in modules)
            and all(map(_is_inert_class, {*packed.records}))
            and all(map(_is_inert, packed.needs.values()))
        )
    return packed.is_inert


def choose(bindings: dict[Key, PackedValue]) -> list[Key]:
    """Return the large inert bindings, together with those that they refer into."""
    keys = [
        key
        for key, packed in bindings.items()
        if packed.stream_size >= _SMALLEST_STREAM and _is_inert(packed)
    ]
    for key in keys:  # The loop appends to `keys`, and so follows indirect references too.
        keys += [other for other in bindings[key].needs if other not in keys]
    return sorted(keys)
