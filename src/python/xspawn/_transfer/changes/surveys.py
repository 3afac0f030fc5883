"""Surveying a value, in order to compare it with the copy that a fork has at the same addresses.

A survey is the walk of src/python/fingerprint.cpp. Unlike a pickle it never fails: what it cannot
look into, such as a generator or an open file, counts by its address.
"""

import enum
import functools
import sys
import types
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from xspawn import _core
from xspawn._base import imports
from xspawn._transfer.changes import fingerprints
from xspawn._transfer.changes.fingerprints import Plan
from xspawn._transfer.definitions import kinds
from xspawn._transfer.model import classes
from xspawn._transfer.values import left_out

if TYPE_CHECKING:
    import torch

Regions = list[tuple[int, int]]  # Each pair is the start and the end of a shared mapping.

# The objects of these packages are parts of a running process. Through them a walk would reach
# every object that there is.
_MACHINERY = frozenset(
    ["IPython", "asyncio", "concurrent", "ipykernel", "logging", "multiprocessing", "threading"]
) | {"xspawn", "zmq"}
# Through the objects of these packages a walk would reach all that numba knows, which takes
# seconds.
_COMPILER = "llvmlite.", "numba.core."
_JITTED = "numba.core.dispatcher.Dispatcher"
_GLANCE_EFFORT = 500


class Depth(enum.Enum):
    """The thoroughness of a survey."""

    # The walk visits only the nearest objects, and enters none of a native type. This serves to
    # find the code in a value.
    GLANCE = enum.auto()
    # The walk visits every object. Instances of Python classes count by their attributes, and no
    # pickling hook of theirs runs.
    ATTRIBUTES = enum.auto()
    # A library's instances count by their pickled state, which leaves their caches out.
    PICKLED = enum.auto()


def _names_of(cls: type) -> list[str]:
    return [f"{base.__module__}.{base.__qualname__}" for base in cls.__mro__]


def _choose_plan(cls: type, depth: Depth) -> Plan:
    names = _names_of(cls)
    is_machinery = names[0].partition(".")[0] in _MACHINERY
    if cls is object or is_machinery or fingerprints.plan_for(cls) is Plan.ADDRESS:
        return Plan.ADDRESS
    if classes.holds_only_attributes(cls):
        if names[0].startswith(_COMPILER):
            return Plan.ADDRESS
        if depth is Depth.PICKLED and not imports.is_users_module(cls.__module__):
            return fingerprints.plan_for(cls)
        return fingerprints.plan_of_attributes(cls)
    if depth is Depth.GLANCE:
        return Plan.REDUCE
    return Plan.BUFFER if "_ctypes._CData" in names else fingerprints.plan_for(cls)


# The key has the type's id, since a metaclass may make the type unhashable.
_plans: dict[tuple[int, Depth], tuple[weakref.ref[type], Plan]] = {}


def _plan(depth: Depth, cls: type) -> Plan:
    key = id(cls), depth
    known = _plans.get(key)
    if known is None or known[0]() is not cls:
        known = _plans[key] = weakref.ref(cls), _choose_plan(cls, depth)
    return known[1]


def _state_of_array(array: Any) -> object:
    """Describe a strided or mapped array without copying it."""
    start = end = array.__array_interface__["data"][0]
    for length, stride in zip(array.shape, array.strides, strict=True):
        start += min((length - 1) * stride, 0)
        end += max((length - 1) * stride, 0)
    memory = _core.memory_at(start, end - start + array.itemsize) if array.size else None
    return array.shape, array.strides, str(array.dtype), memory


def _state_of_tensor(tensor: "torch.Tensor") -> object:
    """Describe a tensor without computing, which would start torch's threads."""
    if not tensor.is_cpu:
        return tensor._version
    storage = tensor.untyped_storage()
    memory = _core.memory_at(storage.data_ptr(), storage.nbytes()) if storage.data_ptr() else None
    layout = tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), str(tensor.dtype)
    return layout, tensor.requires_grad, tensor.grad if tensor.is_leaf else False, memory


def _native_state(finder: left_out.Finder, obj: Any) -> object:
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    if numpy and issubclass(type(obj), numpy.ndarray) and not obj.dtype.hasobject:
        return _state_of_array(obj), classes.own_attributes(obj)
    if torch and issubclass(type(obj), torch.Tensor):
        return _state_of_tensor(obj), classes.own_attributes(obj)
    if issubclass(type(obj), tuple):
        return tuple.__getitem__(obj, slice(None))
    return fingerprints.pickled_state(finder, obj)


def _state_of(depth: Depth, definitions: list[object], finder: left_out.Finder, obj: Any) -> object:
    """Return what the walk is to enter in place of an object that it has no plan for."""
    try:
        if kinds.kind_of(obj):
            definitions.append(obj)
            return None
        if str(type(obj).__module__).startswith(_COMPILER) and _JITTED in _names_of(type(obj)):
            return obj.py_func  # A fork compiles what it lacks.
        if depth is Depth.GLANCE:
            is_wrapper = type(obj) in (types.MethodType, functools.partial)
            return obj.__reduce__() if is_wrapper else classes.own_attributes(obj)
        state = _native_state(finder, obj)
    except Exception:  # An object's pickling hooks may raise anything.
        state = None
    return state if depth is Depth.PICKLED else (state, classes.own_attributes(obj))


def shared_regions() -> Regions:
    return [(region["start"], region["end"]) for region in _core.shared_regions()]


class Survey:
    """One walk over a value.

    Two processes have the same value if their fingerprints are equal, and so are the contents of
    their `large_memory`. With `by_content`, the addresses of containers make no difference.
    """

    def __init__(
        self, value: object, depth: Depth, regions: Callable[[], Regions], by_content: bool = False
    ) -> None:
        self._definitions: list[object] = []
        effort = _GLANCE_EFFORT if depth is Depth.GLANCE else sys.maxsize
        self.walk = _core.Walk(
            functools.partial(_plan, depth),
            functools.partial(_state_of, depth, self._definitions, left_out.Finder()),
            regions,
            by_content,
            effort,
        )
        try:
            self.fingerprint = self.walk.run(value)
        except OverflowError:
            self.fingerprint = 0
        # The unit is an object, or a kilobyte of memory.
        self.effort = effort - self.walk.effort_left
        self.large_memory = self.walk.large_memory

    def named(self) -> list[object]:
        """Return the functions, classes, modules and sentinels that the value leads to."""
        return [*self.walk.named, *self._definitions]
