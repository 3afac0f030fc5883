"""SQLAlchemy's mappers and engines.

SQLAlchemy's own pickles refer to a mapping that the receiver must have already. Here the mapping's
objects are copied attribute by attribute. Read against SQLAlchemy 2.1.
"""

import contextlib
import copyreg
import importlib
import sys
from typing import Any

from xspawn._stored import stored
from xspawn._transfer.model import classes
from xspawn._transfer.values import rebuilding, reducers
from xspawn._transfer.values.reducers import Reduced


def _copy(obj: object) -> Reduced | None:
    """Reduce an object to its attributes, slots and items, without what it has memoized."""
    if issubclass(cls := type(obj), (str, tuple)):
        return None
    slots = {}
    attributes = dict(classes.own_attributes(obj))
    for name in copyreg._slotnames(cls):  # type: ignore[attr-defined]
        with contextlib.suppress(AttributeError):
            slots[name] = object.__getattribute__(obj, name)
    # SQLAlchemy computes memoized values again, and many of them hash by address.
    for name in ("_memoized_keys", *attributes.get("_memoized_keys", ())):
        attributes.pop(name, None)
    for held in (attributes, slots):
        for name in [name for name in held if hasattr(cls, f"_memoized_attr_{name}")]:
            del held[name]
    items = iter(dict.items(obj)) if isinstance(obj, dict) else None
    new = classes.native(cls, "__new__")
    return new, (cls,), (attributes, slots), None, items, rebuilding.set_state


@stored
def _new_annotated(cls: type, element: object) -> object:
    made: object = object.__new__(cls)
    vars(made)["_hash"] = hash(element)
    return made


def _reduce_annotated(obj: Any) -> Reduced:
    """Reduce an annotated element without its hash, which depends on the element's address."""
    state = {name: value for name, value in vars(obj).items() if name != "_hash"}
    return reducers.with_attributes(_new_annotated, (type(obj), obj._Annotated__element), state)


@stored
def _class_level_event(events: str, name: str) -> object:
    registrars = importlib.import_module("sqlalchemy.event.base")._registrars[name]
    return next(getattr(each.dispatch, name) for each in registrars if each.__name__ == events)


def _reduce_class_level(event: Any) -> Reduced:
    registrars = sys.modules["sqlalchemy.event.base"]._registrars[event.name]
    events = next(each for each in registrars if getattr(each.dispatch, event.name) is event)
    return _class_level_event, (events.__name__, event.name)


def _reduce_pool(pool: Any) -> Reduced | None:
    """Reduce a connection pool to one with the same settings and no connections."""
    if type(pool).__name__ in ("SingletonThreadPool", "StaticPool"):
        raise TypeError("its database is in memory")
    return _copy(pool.recreate())


for _name in (
    "orm.attributes.QueryableAttribute",
    "orm.instrumentation.ClassManager",
    "orm.mapper.Mapper",
    "sql.type_api.TypeEngine.Comparator",
    "orm.path_registry.PathRegistry",
    "event.base._DispatchCommon",
    "util.langhelpers.MemoizedSlots",
):
    reducers.register(f"sqlalchemy.{_name}", _copy)
reducers.register("sqlalchemy.event.attr._ClsLevelDispatch", _reduce_class_level)
reducers.register("sqlalchemy.sql.annotation.Annotated", _reduce_annotated)
reducers.register("sqlalchemy.util._collections.LRUCache", lambda c: (type(c), (c.capacity,)))
# A symbol is an integer whose value is the hash of its name, so it is made from the name.
reducers.register("sqlalchemy.util.langhelpers.symbol", lambda s: (type(s), (s.name,)))
reducers.register("sqlalchemy.pool.base.Pool", _reduce_pool)
