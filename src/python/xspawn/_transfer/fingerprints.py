"""What src/python/fingerprint.cpp needs to know of Python's types."""

import copyreg
import enum
import re
import types
from collections.abc import Iterator
from typing import Any

from xspawn import _core
from xspawn._transfer import classes, reducers


class Plan(enum.IntEnum):
    """How the walk treats the instances of a type."""

    ADDRESS = 0
    IMMUTABLE = 1
    ATTRIBUTES = 2
    SLOTS = 3
    BUFFER = 4
    TENSOR = 5
    REDUCE = 6


_BY_NAME = {
    **dict.fromkeys(("numpy.ndarray", "builtins.bytearray", "array.array"), Plan.BUFFER),
    **dict.fromkeys(("pickle.PickleBuffer", "builtins.memoryview"), Plan.BUFFER),
    "torch.Tensor": Plan.TENSOR,
    "builtins.object": Plan.ADDRESS,
}
_IMMUTABLE_BASES = {
    *("datetime.date", "datetime.time", "datetime.timedelta", "decimal.Decimal", "uuid.UUID"),
    *("pathlib.PurePath", "numpy.number", "numpy.character", "numpy.dtype", "builtins.complex"),
}
# Their hooks of pickle's only read.
_TRANSPARENT = re.compile(
    r"(builtins|_?collections|_?random|array|datetime|decimal|fractions|functools|pathlib|re|types|"
    r"uuid|_cython\w*|numpy|pandas|pyarrow|scipy|sklearn|torch(?!.*(distributed|jit|_dynamo)))\b"
)
_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs__", "__getnewargs_ex__")


def is_pickled_plainly(cls: type) -> bool:
    """Whether all that pickle takes of an instance is its attributes."""
    return (
        all(classes.is_python_class(base) for base in cls.__mro__[:-1])
        and not any(hook in vars(base) for base in cls.__mro__[:-1] for hook in _HOOKS)
        and cls not in copyreg.dispatch_table
        and reducers.reducer_for(cls) is None
    )


def plan_for(cls: type) -> Plan:
    names = [f"{base.__module__}.{base.__qualname__}" for base in cls.__mro__]
    if issubclass(cls, (type, types.FunctionType, types.ModuleType, enum.Enum)):
        return Plan.ADDRESS
    if names[0] in _BY_NAME:
        return _BY_NAME[names[0]]
    if cls.__module__ != "__main__" and _IMMUTABLE_BASES & {*names}:
        return Plan.IMMUTABLE
    if is_pickled_plainly(cls):
        return Plan.SLOTS if any(vars(base).get("__slots__") for base in cls.__mro__) else Plan.ATTRIBUTES
    return Plan.REDUCE


def reduce_as_pickle_does(obj: Any) -> Any:
    registered = copyreg.dispatch_table.get(type(obj))
    return registered(obj) if registered else obj.__reduce_ex__(5)


def _reduce(obj: Any) -> object:
    if issubclass(type(obj), tuple) and not type(obj).__dictoffset__:
        return tuple.__getitem__(obj, slice(None))
    try:
        reduced = reduce_as_pickle_does(obj)
    except Exception:
        if not (reducer := reducers.reducer_for(type(obj))) or not (reduced := reducer(obj)):
            raise
    if isinstance(reduced, str):
        return id(obj)
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def of(value: object) -> int | None:
    try:
        return _core.fingerprint(value, plan_for, _reduce, None)
    except Exception:  # A hook of pickle's may raise anything.
        return None


def _plan_for_content(cls: type) -> int:
    is_own = issubclass(cls, (type, types.FunctionType))
    return Plan.REDUCE if is_own or (plan := plan_for(cls)) == Plan.TENSOR else plan


def _state_of_definition(obj: Any) -> object:
    if type(obj) is not types.FunctionType:
        is_own = type.__getattribute__(obj, "__module__") == "__main__"
        return [item for item in vars(obj).items() if item[0][:2] != "__"] if is_own else id(obj)
    variables = [each.cell_contents for each in obj.__closure__ or ()]
    is_own = obj.__globals__.get("__name__") == "__main__"
    state = id(obj.__code__), obj.__defaults__, obj.__kwdefaults__, vars(obj), variables
    return state if is_own else id(obj)


def memory_of(tensor: Any) -> memoryview:
    """Not through numpy, after which the tensor could no longer be resized."""
    import ctypes

    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    raw = (ctypes.c_char * flat.nbytes).from_address(flat.data_ptr())
    vars(raw)["owner"] = flat
    return memoryview(raw)


def of_content(value: object, effort: int) -> int | None:
    """Without addresses, and with the state of the notebook's definitions. It runs no code of the
    user's, and gives up after so many objects or kilobytes, or at what it cannot look into."""
    is_definition = issubclass(type(value), (type, types.FunctionType))

    def reduce(obj: Any) -> object:
        cls = type(obj)
        if issubclass(cls, (type, types.FunctionType)):
            return _state_of_definition(obj)
        homes = {b.__module__ for b in cls.__mro__ if any(hook in vars(b) for hook in _HOOKS)}
        is_opaque = not all(map(_TRANSPARENT.match, homes))
        if cls.__module__ == "_thread" or (is_opaque and is_definition):
            return id(obj)
        if is_opaque or cls.__module__.startswith("multiprocessing"):
            raise TypeError
        is_tensor = "torch.Tensor" in (f"{b.__module__}.{b.__name__}" for b in cls.__mro__)
        if (is_tensor or cls.__name__ == "ndarray") and obj.nbytes > 1024 * effort:
            raise OverflowError
        if is_tensor:
            if not obj.is_cpu:
                raise TypeError
            gradient = obj.grad if obj.is_leaf else None
            return [*obj.shape, str(obj.dtype), obj.requires_grad, gradient, memory_of(obj)]
        try:
            return _reduce(obj)
        except TypeError:
            if is_definition:
                return id(obj)
            raise

    try:
        return _core.fingerprint(value, _plan_for_content, reduce, effort)
    except Exception:  # A hook of pickle's may raise anything.
        return None
