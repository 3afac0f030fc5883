"""How every pickler of xspawn's refers to code, and how a receiver resolves such a reference."""

import copyreg
import sys
import types
from collections.abc import Callable
from typing import Any

from xspawn._stored import stored
from xspawn._transfer.definitions import inherited, kinds
from xspawn._transfer.model import registry
from xspawn._transfer.model.registry import Record
from xspawn._transfer.values import by_name, compiled, library_objects, tensors
from xspawn._transfer.values.reducers import Reduced

# A function of this type says how a pickler names a definition. It may return NotImplemented, which
# leaves the definition to pickle.
Refer = Callable[[Record], object]

# For each restoration that is under way, the function that makes a definition from its uid.
makers: list[Callable[[str], object]] = []
# This maps the uid of each definition that the latest restoration could not make to the error.
failures: dict[str, Exception] = {}


@stored
def main_module() -> types.ModuleType:
    """Return the receiver's own `__main__`."""
    return sys.modules["__main__"]


@stored
def definition(uid: str) -> Any:
    """Return what a uid in a packed value stands for."""
    if makers:
        return makers[-1](uid)
    if (record := inherited.record_for(uid)) is None:
        raise failures.get(uid) or LookupError("a definition was not sent to this process")
    return record.target()


def _reduce_class(cls: type) -> Reduced | None:
    """Reduce a class that is made by a call, such as a ctypes array type or a jitclass."""
    if reduced := library_objects.reduce_native_type(cls) or compiled.reduce_jitclass(cls):
        return reduced
    if type(cls) in copyreg.dispatch_table and cls.__module__ != "__main__":
        registered = copyreg.dispatch_table[type(cls)](cls)
        return None if isinstance(registered, str) else registered
    return None


def reduce_code(obj: Any, refer: Refer, searches_modules: bool = True) -> Any:
    """Reduce a function, class or other definition that plain pickle would get wrong.

    Return None for any other object. With `searches_modules`, a library's callable that has no
    name of its own is looked for among the attributes of all modules.
    """
    cls = type(obj)
    if issubclass(cls, type) and (reduced := _reduce_class(obj)):
        return reduced
    if cls is types.FunctionType and (reduced := tensors.reduce_rebuilder(obj)):
        return reduced
    if reduced := library_objects.reduce_original(obj):
        return reduced
    kind = kinds.kind_of(obj)
    is_unnamed = kind is not None or cls is not types.FunctionType
    is_sought = searches_modules and is_unnamed and by_name.is_librarys_callable(obj)
    if is_sought and (reduced := by_name.as_attribute(obj)):
        return reduced
    if kind is None:
        return None
    with registry.lock:
        return refer(kinds.record_of(obj, kind))
