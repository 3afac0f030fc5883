"""Copies of a failed worker's variables, for `%debug`. What cannot be copied leaves an outline."""

import copyreg
import importlib
import io
import math
import pickle
import sys
import types
from typing import TYPE_CHECKING, Any, NoReturn

from xspawn._transfer import call_pickles
from xspawn._workers import local_variables

if TYPE_CHECKING:
    import torch
    from typing_extensions import Buffer

_LARGEST_VALUE, _LARGEST_FAILURE = 4 << 20, 16 << 20
# If a value is too large as a whole, such as a model, arrays above this size become outlines.
_SMALL_ARRAY = 1024
_FACTS = "shape", "dtype", "device", "requires_grad", "columns", "dtypes"
_SIZED = list, tuple, dict, set, frozenset, str, bytes, bytearray
_WHY_NOT_COPIED = "this value was too large to keep, or could not be copied"


class NotCopied:
    """A stand-in for a value that was not copied. For an array, it still tells the layout."""

    def __init__(
        self, description: str, facts: dict[str, object] | None = None, length: int | None = None
    ) -> None:
        self._description, self._length = description, length
        vars(self).update(facts or {})

    def __repr__(self) -> str:
        return f"<not kept: {self._description}>"

    def __getattr__(self, name: str) -> Any:
        shape = vars(self).get("shape")
        if shape is not None and name in ("ndim", "dim", "size", "numel"):
            return _derived_from(shape, name, is_tensor="device" in vars(self))
        raise AttributeError(f"{name}: {_WHY_NOT_COPIED}")

    def __len__(self) -> int:
        if "shape" in vars(self):
            return int(self.shape[0])
        if self._length is None:
            raise TypeError(_WHY_NOT_COPIED)
        return self._length

    def __getitem__(self, key: object) -> NoReturn:
        raise TypeError(_WHY_NOT_COPIED)


def _derived_from(shape: tuple[int, ...], name: str, is_tensor: bool) -> object:
    """Return an array's `ndim`, `dim`, `numel` or `size`, as torch or numpy would give it."""

    def size(axis: int | None = None) -> object:
        return shape if axis is None else shape[axis]

    answers = {
        "ndim": len(shape),
        "dim": lambda: len(shape),
        "numel": lambda: math.prod(shape),
        "size": size if is_tensor else math.prod(shape),
    }
    return answers[name]


def _is_instance(obj: object, module: str, name: str) -> bool:
    """Tell whether an object is of a library's class, without importing the library."""
    cls = getattr(sys.modules.get(module), name, None)
    return cls is not None and issubclass(type(obj), cls)


def _fits_storage(tensor: "torch.Tensor") -> bool:
    """Tell whether a tensor can be read. After a failed `resize_`, it is larger than its memory."""
    if tensor.layout != sys.modules["torch"].strided or not tensor.numel():
        return True
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = tensor.storage_offset() + sum((count - 1) * stride for count, stride in steps)
    return bool((last + 1) * tensor.element_size() <= tensor.untyped_storage().nbytes())


def _bytes_in(array: Any) -> float | None:
    """Return the size in bytes of an array, data frame or tensor, and None for any other object.

    The size is infinite for a tensor that must not be copied.
    """
    if _is_instance(array, "torch", "Tensor"):
        # A device that has failed may never answer, and a shard's peers may have gone.
        is_plain = type(array).__name__ in ("Tensor", "Parameter") and array.is_cpu
        if not is_plain or array.is_nested:
            return math.inf
        if array.is_sparse:
            return 0
        return int(array.numel() * array.element_size()) if _fits_storage(array) else math.inf
    if _is_instance(array, "numpy", "ndarray"):
        return int(array.nbytes)
    if _is_instance(array, "pandas", "DataFrame") or _is_instance(array, "pandas", "Series"):
        return int(array.size * 8)
    return None


def _outline_of(array: object) -> tuple[object, ...]:
    """Reduce an array to a NotCopied that has its shape, dtype and the like."""
    facts = {}
    for name in _FACTS:
        is_wanted = name != "device" or _is_instance(array, "torch", "Tensor")
        if is_wanted and hasattr(type(array), name):
            facts[name] = getattr(array, name)
    return NotCopied, (local_variables.describe(array), facts)


def _tensor_from(
    data: "torch.Tensor", is_parameter: bool, requires_grad: bool, gradient: object
) -> object:
    torch = sys.modules["torch"]
    tensor = torch.nn.Parameter(data, False) if is_parameter else data
    tensor.requires_grad_(requires_grad)
    if isinstance(gradient, torch.Tensor):
        tensor.grad = gradient
    return tensor


class _Bounded(io.BytesIO):
    """A stream in memory that raises OverflowError rather than grow beyond `room` bytes."""

    def __init__(self, room: int) -> None:
        super().__init__()
        self._room = room

    def write(self, data: "Buffer") -> int:
        if self.tell() + memoryview(data).nbytes > self._room:
            raise OverflowError
        return super().write(data)


class _Pickler(call_pickles.ByValue):
    """A pickler that replaces large arrays and unpicklable objects by NotCopied."""

    def __init__(self, stream: _Bounded, largest_array: int) -> None:
        super().__init__(stream, 5)
        self._largest_array = largest_array
        self._own_copies: dict[int, object] = {}

    def reducer_override(self, obj: object) -> object:
        try:
            return self._reduce(obj)
        except RecursionError:
            raise
        # The object is a file, a lock or the like. Its holder is kept without it.
        except Exception:
            return NotCopied, (local_variables.describe(obj),)

    def _reduce(self, obj: Any) -> object:
        if issubclass(type(obj), types.ModuleType):
            return importlib.import_module, (obj.__name__,)
        size = None if id(obj) in self._own_copies else _bytes_in(obj)
        if size is not None and size > self._largest_array:
            return _outline_of(obj)
        if size is not None and _is_instance(obj, "torch", "Tensor"):
            return self._reduce_tensor(obj)
        reduced = super().reducer_override(obj)
        is_by_name = issubclass(type(obj), (type, types.FunctionType))
        if reduced is NotImplemented and not is_by_name and type(obj) not in copyreg.dispatch_table:
            # This is called here, since a failure inside pickle would lose the whole value.
            return obj.__reduce_ex__(5)
        return reduced

    def _reduce_tensor(self, tensor: "torch.Tensor") -> tuple[object, ...]:
        """Reduce a tensor without its autograd graph or, for a view, the rest of its storage."""
        data = tensor.detach().clone()
        self._own_copies[id(data)] = data
        is_parameter = type(tensor).__name__ == "Parameter"
        gradient = tensor.grad if tensor.is_leaf else None
        return _tensor_from, (data, is_parameter, tensor.requires_grad, gradient)


class Copier:
    """A pickler of one failure's variables, which all share a limited number of bytes."""

    def __init__(self) -> None:
        self._room = _LARGEST_FAILURE
        self._known: dict[int, bytes] = {}

    def copy(self, value: object) -> bytes:
        if id(value) not in self._known:
            data = self._pickle(value)
            self._known[id(value)] = data
            self._room = max(self._room - len(data), 4 * _SMALL_ARRAY)
        return self._known[id(value)]

    def _pickle(self, value: Any) -> bytes:
        """Pickle a value whole if it fits, or else without its arrays, or else as a NotCopied."""
        room = min(self._room, _LARGEST_VALUE)
        for largest_array in (room, _SMALL_ARRAY):
            stream = _Bounded(room)
            try:
                _Pickler(stream, largest_array).dump(value)
            except Exception:
                continue
            return stream.getvalue()
        length = next((cls.__len__(value) for cls in _SIZED if issubclass(type(value), cls)), None)
        return pickle.dumps(NotCopied(local_variables.describe(value), length=length))


def load(data: bytes) -> object:
    """Unpickle a copied variable. Return a NotCopied that names the error if that fails."""
    try:
        return pickle.loads(data)
    except Exception as error:
        return NotCopied(f"loading it raised {error!r}")
