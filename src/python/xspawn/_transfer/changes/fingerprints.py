"""The one answer to "has this value changed?": equal fingerprints imply equal pickles.

src/python/fingerprint.cpp does the walking. This file tells it how to look into each type.
"""

import copyreg
import enum
import functools
import re
import types
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from xspawn import _core
from xspawn._transfer.values import left_out, reducers

if TYPE_CHECKING:
    import torch


class Plan(enum.IntEnum):
    """The way in which the walk treats the instances of a type."""

    ADDRESS = 0
    TEXT = 1  # The instance's `str` describes it completely.
    TIME = 2
    ATTRIBUTES = 3
    SLOTS = 4
    BUFFER = 5
    TENSOR = 6
    REDUCE = 7


_NUMPY_SCALARS = [
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
]
# These plans are for exactly these classes, since a subclass may hold more.
_BY_NAME = {
    **dict.fromkeys(("numpy.ndarray", "builtins.bytearray", "array.array"), Plan.BUFFER),
    **dict.fromkeys(("pickle.PickleBuffer", "builtins.memoryview"), Plan.BUFFER),
    **{f"numpy.{name}": Plan.BUFFER for name in _NUMPY_SCALARS},
    **dict.fromkeys(("torch.Tensor", "torch.nn.parameter.Parameter"), Plan.TENSOR),
    **dict.fromkeys(("datetime.date", "datetime.datetime"), Plan.TIME),
    **dict.fromkeys(("datetime.timedelta", "decimal.Decimal", "builtins.complex"), Plan.TEXT),
    **dict.fromkeys(("pathlib.PosixPath", "pathlib._local.PosixPath", "numpy.str_"), Plan.TEXT),
    "builtins.object": Plan.ADDRESS,
}
# The pickling hooks of these packages' classes only read, and so are safe to call for a hint.
_TRANSPARENT = re.compile(
    r"(builtins|_?collections|_?random|array|datetime|decimal|fractions|functools|pathlib|re|types|"
    r"uuid|_cython\w*|numpy|pandas|pyarrow|scipy|sklearn|torch(?!.*(distributed|jit|_dynamo)))\b"
)


def plan_for(cls: type) -> Plan:
    if issubclass(cls, (type, types.FunctionType, types.ModuleType, enum.Enum)):
        return Plan.ADDRESS
    if (plan := _BY_NAME.get(f"{cls.__module__}.{cls.__qualname__}")) is not None:
        return plan
    return plan_of_attributes(cls) if reducers.is_pickled_plainly(cls) else Plan.REDUCE


def plan_of_attributes(cls: type) -> Plan:
    has_slots = any(vars(base).get("__slots__") for base in cls.__mro__)
    return Plan.SLOTS if has_slots else Plan.ATTRIBUTES


def pickled_state(finder: left_out.Finder, obj: Any) -> object:
    """Return what is sent of an object, as something that the walk can enter."""
    if issubclass(type(obj), tuple) and not type(obj).__dictoffset__:
        return tuple.__getitem__(obj, slice(None))
    if fuller := finder.reduce_fully(obj):
        return list(fuller)
    try:
        registered = copyreg.dispatch_table.get(type(obj))
        reduced = registered(obj) if registered else obj.__reduce_ex__(5)
    except Exception:
        if not (reducer := reducers.reducer_for(type(obj))) or not (reduced := reducer(obj)):
            raise
    if isinstance(reduced, str):
        return id(obj)
    parts = [list(part) if isinstance(part, Iterator) else part for part in reduced]
    more = finder.find(obj, reduced)
    return [*parts, more.foreign, more.scalars] if more else parts


def of(value: object, effort: int | None = None) -> int | None:
    """Return a value's fingerprint, or None if it cannot be seen into and so counts as changed.

    With an `effort`, it leaves addresses out, and gives up after so many objects or kilobytes.
    """
    state_of = functools.partial(pickled_state, left_out.Finder())
    try:
        return _core.fingerprint(value, plan_for, state_of, effort)
    except Exception:  # An object's pickling hooks may raise anything.
        return None


def _plan_for_content(cls: type) -> int:
    return Plan.REDUCE if issubclass(cls, (type, types.FunctionType)) else plan_for(cls)


def _state_of_definition(obj: object) -> object:
    """Return the state of a notebook's function or class, or the id of any other."""
    if type(obj) is not types.FunctionType:
        is_own = type.__getattribute__(obj, "__module__") == "__main__"
        return [item for item in vars(obj).items() if item[0][:2] != "__"] if is_own else id(obj)
    variables = [each.cell_contents for each in obj.__closure__ or ()]
    is_own = obj.__globals__.get("__name__") == "__main__"
    state = id(obj.__code__), obj.__defaults__, obj.__kwdefaults__, vars(obj), variables
    return state if is_own else id(obj)


def memory_of(tensor: "torch.Tensor") -> memoryview:
    """Return a tensor's bytes. Going through numpy would leave the tensor unable to be resized."""
    import ctypes

    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    raw = (ctypes.c_char * flat.nbytes).from_address(flat.data_ptr())
    vars(raw)["owner"] = flat
    return memoryview(raw)


def of_content(value: object, effort: int) -> int | None:
    """Return a fingerprint for hints, without addresses and with the state of definitions.

    This runs none of the user's code. The result is None after `effort` objects or kilobytes, or if
    the value cannot be seen into.
    """
    is_definition = issubclass(type(value), (type, types.FunctionType))
    finder = left_out.Finder()

    def reduce(obj: Any) -> object:
        cls = type(obj)
        if issubclass(cls, (type, types.FunctionType)):
            return _state_of_definition(obj)
        homes = {
            b.__module__ for b in cls.__mro__ if any(hook in vars(b) for hook in reducers.HOOKS)
        }
        is_opaque = not all(map(_TRANSPARENT.match, homes))
        if cls.__module__ == "_thread" or (is_opaque and is_definition):
            return id(obj)
        if is_opaque or str(cls.__module__).startswith("multiprocessing"):
            raise TypeError
        if "torch.Tensor" in (f"{base.__module__}.{base.__name__}" for base in cls.__mro__):
            raise TypeError  # The walk itself reads the tensors that are cheap to read.
        if cls.__name__ == "ndarray" and obj.nbytes > 1024 * effort:
            raise OverflowError
        try:
            return pickled_state(finder, obj)
        except TypeError:
            if is_definition:
                return id(obj)
            raise

    try:
        return _core.fingerprint(value, _plan_for_content, reduce, effort)
    except Exception:  # An object's pickling hooks may raise anything.
        return None
