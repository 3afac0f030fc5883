"""What src/python/fingerprint.cpp needs to know of Python's types."""

import copyreg
import enum
import types
from collections.abc import Iterator
from typing import Any

from xspawn import _core
from xspawn._transfer import classes, reducers

_ADDRESS, _IMMUTABLE, _ATTRIBUTES, _SLOTS, _BUFFER, _TENSOR, _REDUCE = range(7)
_BY_NAME = {
    **dict.fromkeys(("numpy.ndarray", "builtins.bytearray", "array.array"), _BUFFER),
    **dict.fromkeys(("pickle.PickleBuffer", "builtins.memoryview"), _BUFFER),
    "torch.Tensor": _TENSOR,
    "builtins.object": _ADDRESS,
}
_IMMUTABLE_BASES = {
    *("datetime.date", "datetime.time", "datetime.timedelta", "decimal.Decimal", "uuid.UUID"),
    *("pathlib.PurePath", "numpy.number", "numpy.character", "numpy.dtype", "builtins.complex"),
}
_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs__", "__getnewargs_ex__")


def is_pickled_plainly(cls: type) -> bool:
    """Whether all that pickle takes of an instance is its attributes."""
    return (
        all(classes.is_python_class(base) for base in cls.__mro__[:-1])
        and not any(hook in vars(base) for base in cls.__mro__[:-1] for hook in _HOOKS)
        and cls not in copyreg.dispatch_table
        and reducers.reducer_for(cls) is None
    )


def _plan(cls: type) -> int:
    names = [f"{base.__module__}.{base.__qualname__}" for base in cls.__mro__]
    if issubclass(cls, (type, types.FunctionType, types.ModuleType, enum.Enum)):
        return _ADDRESS
    if names[0] in _BY_NAME:
        return _BY_NAME[names[0]]
    if cls.__module__ != "__main__" and _IMMUTABLE_BASES & {*names}:
        return _IMMUTABLE
    if is_pickled_plainly(cls):
        return _SLOTS if any(vars(base).get("__slots__") for base in cls.__mro__) else _ATTRIBUTES
    return _REDUCE


def _reduce(obj: Any) -> object:
    if issubclass(type(obj), tuple) and not type(obj).__dictoffset__:
        return tuple.__getitem__(obj, slice(None))
    try:
        registered = copyreg.dispatch_table.get(type(obj))
        reduced: Any = registered(obj) if registered else obj.__reduce_ex__(5)
    except Exception:
        if not (reducer := reducers.reducer_for(type(obj))) or not (reduced := reducer(obj)):
            raise
    if isinstance(reduced, str):
        return id(obj)
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def of(value: object) -> int | None:
    try:
        return _core.fingerprint(value, _plan, _reduce)
    except Exception:  # A hook of pickle's may raise anything.
        return None
