"""The real arguments of a function's latest launch, noted without keeping them alive."""

import io
import pickle
import sys
import types
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from xspawn._transfer.values import reducers

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_LARGEST_COPY = 1 << 18  # The unit is a byte.
# Pickling an object of these packages has no effect on it.
_HARMLESS = frozenset(
    [
        "argparse",
        "builtins",
        "collections",
        "datetime",
        "decimal",
        "fractions",
        "functools",
        "numpy",
        "pathlib",
        "torch",
        "types",
    ]
)


class StartedCall(NamedTuple):
    """A call that a launch or a `Process` has just started, with its live arguments."""

    function: object
    args: tuple[object, ...]
    kwargs: dict[str, object]
    nprocs: int  # The count is 0 for a single `Process`.
    variables: dict[str, str]


class Argument(NamedTuple):
    """A description of one argument, which holds no reference to it."""

    type_name: str
    name: str  # If a global held this very object, this is its name.
    address: int
    copy: bytes | None  # This is the value's pickle, if the value was small.


@dataclass
class Launch:
    """The record of a function's latest launch."""

    cell: int  # An index into `PastCells.cells`.
    args: list[Argument]
    kwargs: dict[str, Argument]
    nprocs: int
    variables: dict[str, str]
    passes_rank: bool  # The first argument is the rank, as with torch's spawn.


class _SmallFile(io.BytesIO):
    """A file in memory that raises OverflowError before it grows too large."""

    def write(self, data: "ReadableBuffer") -> int:
        if self.tell() + memoryview(data).nbytes > _LARGEST_COPY:
            raise OverflowError
        return super().write(data)


class _HarmlessPickler(pickle.Pickler):
    """A pickler that gives up before it would run the user's code, or copy a large buffer."""

    def reducer_override(self, obj: Any) -> object:
        cls = type(obj)
        if issubclass(cls, type | types.FunctionType):
            return NotImplemented
        package = cls.__module__.partition(".")[0]
        is_enum = type(cls).__module__ == "enum"
        if not (package in _HARMLESS or is_enum or reducers.is_pickled_plainly(cls)):
            raise pickle.PicklingError
        if package == "numpy" and cls.__name__ == "ndarray" and obj.nbytes > _LARGEST_COPY:
            raise OverflowError
        is_tensor = package == "torch" and issubclass(cls, sys.modules["torch"].Tensor)
        if is_tensor and (not obj.is_cpu or obj.untyped_storage().nbytes() > _LARGEST_COPY):
            raise OverflowError
        return NotImplemented


def _copy_of(value: object) -> bytes | None:
    if type(value) in (str, bytes) and sys.getsizeof(value) > _LARGEST_COPY:
        return None
    file = _SmallFile()
    try:
        _HarmlessPickler(file, 5).dump(value)
    except Exception:  # The value is large, or cannot be pickled.
        return None
    return file.getvalue()


def _argument(value: object, scope: dict[str, object]) -> Argument:
    names = (name for name, each in list(scope.items()) if each is value and name[0] != "_")
    return Argument(type(value).__name__, next(names, ""), id(value), _copy_of(value))


def _is_function(function: object, module: str, name: str) -> bool:
    if type(function) is not types.FunctionType:
        return False
    return (function.__module__, function.__name__) == (module, name)


def record(
    latest: dict[str, Launch], call: StartedCall, scope: dict[str, object], cell: int
) -> None:
    """Note the call in `latest`, if it is for one of the notebook's functions."""
    function = call.function
    args: Any = call.args
    nprocs, variables, passes_rank = call.nprocs, call.variables, False
    # torch's spawn and accelerate's launcher start a wrapper, which is given the user's function.
    if _is_function(function, "torch.multiprocessing.spawn", "_wrap"):
        function, rank, rest = args[:3]
        args, nprocs, passes_rank = (rank, *rest), rank + 1, True
    elif _is_function(function, "xspawn._adapters.accelerate", "_train"):
        function, args, variables = args
    if type(function) is not types.FunctionType or function.__module__ != "__main__":
        return
    latest[function.__name__] = Launch(
        cell,
        [_argument(each, scope) for each in args],
        {key: _argument(each, scope) for key, each in call.kwargs.items()},
        nprocs,
        variables,
        passes_rank,
    )
