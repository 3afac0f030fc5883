"""Rebuilding a class without running its body, its metaclass or its bases' hooks again."""

import _abc
import abc
import contextlib
import enum
import functools
import gc
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any

from xspawn._stored import stored
from xspawn._transfer.model.registry import ABSENT, Kind, Recipe, Record

_HEAP_TYPE = 1 << 9
_NATIVE_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)
_LAYOUT = (types.MemberDescriptorType, types.GetSetDescriptorType)
_MADE_ANEW = ("__module__", "_abc_impl", "__slotnames__", "__classdictcell__")
# Attributes that a type keeps in its dict, though its metatype has descriptors for them.
_PLAIN = ("__doc__", "__abstractmethods__", "__annotations__", "__type_params__")
# Bindings that are not attributes.
VIRTUAL_SUBCLASSES, VIRTUAL_BASES = "(virtual subclasses)", "(virtual bases)"


def _is_own(cls: type, value: Any, sorts: tuple[type, ...]) -> bool:
    return type(value) in sorts and value.__objclass__ is cls


def is_python_class(cls: type) -> bool:
    return bool(cls.__flags__ & _HEAP_TYPE) and not any(
        _is_own(cls, value, _NATIVE_METHODS) for value in vars(cls).values()
    )


def holds_only_attributes(cls: type) -> bool:
    """Tell whether an instance has no room for anything but a `__dict__` and `__slots__`.

    A Cython class can pass for one written in Python, but for the size of its instances.
    """
    bases = cls.__mro__[:-1]
    if cls.__itemsize__ or not all(map(is_python_class, bases)):
        return False
    slots = sum(
        _is_own(base, value, (types.MemberDescriptorType,))
        for base in bases
        if "__slots__" in vars(base)
        for value in vars(base).values()
    )
    pointers = slots + (cls.__dictoffset__ > 0) + (cls.__weakrefoffset__ > 0)
    return cls.__basicsize__ == object.__basicsize__ + pointers * tuple.__itemsize__


def native(cls: type, method: str) -> Any:
    """The first implementation of a method that is not written in Python."""
    found = (vars(base).get(method) for base in cls.__mro__)
    return next(m for m in found if isinstance(m, (types.BuiltinFunctionType, *_NATIVE_METHODS)))


def own_attributes(obj: object) -> dict[str, Any]:
    """An instance's, without asking its class."""
    try:
        found = object.__getattribute__(obj, "__dict__") if type(obj).__dictoffset__ else {}
    except AttributeError:
        return {}
    return found if isinstance(found, dict) else {}


def real_dict(cls: type) -> dict[str, Any]:
    content: dict[str, Any] = gc.get_referents(vars(cls))[0]
    return content


_by_dict: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


def all_classes() -> Iterator[type]:
    pending, seen = [object], set()
    while pending:
        for cls in type.__subclasses__(pending.pop()):
            if id(cls) not in seen:
                seen.add(id(cls))
                pending.append(cls)
                yield cls


def class_with_dict(content: object) -> type | None:
    """The class whose very attributes these are. Lazy annotations in its body close over them."""
    if type(content) is not dict or "__static_attributes__" not in content:
        return None
    # A class body's own namespace, which some metaclasses keep, still has its name.
    if id(content) not in _by_dict and "__qualname__" not in content:
        _by_dict.update({id(real_dict(cls)): cls for cls in all_classes()})
    return _by_dict.get(id(content))


def set_attribute(cls: type, name: str, value: object) -> None:
    meta: type = type(cls)
    guarded = next((vars(base)[name] for base in meta.__mro__ if name in vars(base)), None)
    if name not in _PLAIN and hasattr(type(guarded), "__set__"):
        real_dict(cls).pop(name, None)
        real_dict(cls).update({} if value is ABSENT else {name: value})
        name, value = "__module__", cls.__module__  # Any assignment clears the method cache.
    if value is not ABSENT:
        native(meta, "__setattr__")(cls, name, value)
    elif name in vars(cls):
        native(meta, "__delattr__")(cls, name)


@contextlib.contextmanager
def _hooks_silenced(bases: tuple[type, ...]) -> Iterator[None]:
    hooks = {
        base: hook
        for base in bases
        if (hook := vars(base).get("__init_subclass__")) and base.__flags__ & _HEAP_TYPE
    }
    try:
        for base in hooks:
            set_attribute(base, "__init_subclass__", classmethod(lambda cls: None))
        yield
    finally:
        for base, hook in hooks.items():
            set_attribute(base, "__init_subclass__", hook)


@stored
def _new_class(meta: type | None, name: str, bases: tuple[type, ...], body: dict[str, Any]) -> type:
    meta = meta or type(bases[0])
    with _hooks_silenced(tuple(ancestor for base in bases for ancestor in base.__mro__)):
        cls: type = native(meta, "__new__")(meta, name, bases, body)
        native(meta, "__init__")(cls, name, bases, body)
    if isinstance(cls, abc.ABCMeta):
        _abc._abc_init(cls)
        # A skeleton has no methods yet. Which are abstract comes with its other bindings.
        set_attribute(cls, "__abstractmethods__", frozenset())
    return cls


def _registered_with(cls: type) -> list[type]:
    return [found for ref in _abc._get_dump(cls)[0] if (found := ref()) is not None]


@functools.lru_cache(maxsize=1)
def _virtual_bases(registrations: object) -> weakref.WeakKeyDictionary[type, list[type]]:
    """For each class, the library ABCs that it was registered with."""
    found: weakref.WeakKeyDictionary[type, list[type]] = weakref.WeakKeyDictionary()
    for cls in all_classes():
        if "_abc_impl" in vars(cls) and cls.__module__ != "__main__":
            for member in _registered_with(cls):
                found.setdefault(member, []).append(cls)
    return found


def _by_name(classes: list[type]) -> list[type]:
    return sorted(classes, key=lambda cls: (cls.__module__, cls.__qualname__))


class _Class(Kind):
    def recipe(self, obj: type) -> Recipe:
        body: dict[str, Any] = {"__module__": obj.__module__, "__qualname__": obj.__qualname__}
        if "__slots__" in vars(obj):
            body["__slots__"] = [n for n, v in vars(obj).items() if _is_own(obj, v, _LAYOUT)]
        if type(obj).__module__ == "_ctypes":
            # ctypes needs these to make the type at all.
            body.update({n: v for n, v in vars(obj).items() if n in ("_type_", "_length_")})
        # Some native metaclasses cannot be imported.
        meta = None if type(obj) is type(obj.__bases__[0]) else type(obj)
        return _new_class, (meta, obj.__name__, obj.__bases__, body)

    def names(self, obj: type) -> list[str]:
        names = [
            name
            for name, value in vars(obj).items()
            if name not in _MADE_ANEW
            and not _is_own(obj, value, _LAYOUT)
            and type(value).__name__ != "CField"
        ]
        return names + [n for n in (VIRTUAL_SUBCLASSES, VIRTUAL_BASES) if self.read(obj, n)]

    def read(self, obj: type, name: str) -> Any:
        if name == VIRTUAL_SUBCLASSES:
            return _by_name(_registered_with(obj)) if "_abc_impl" in vars(obj) else []
        if name == VIRTUAL_BASES:
            hashable = type(obj).__hash__ is not None
            return _by_name(_virtual_bases(abc.get_cache_token()).get(obj, []) if hashable else [])
        return vars(obj).get(name, ABSENT)

    def write(self, obj: Any, name: str, value: Any) -> None:
        if name not in (VIRTUAL_SUBCLASSES, VIRTUAL_BASES):
            set_attribute(obj, name, value)
            return
        for other in () if value is ABSENT else value:
            _abc._abc_register(*((obj, other) if name == VIRTUAL_SUBCLASSES else (other, obj)))

    def finish(self, obj: type) -> None:
        """Let a library that keeps a register of its subclasses hear of this one."""
        if hasattr(obj, "_sa_registry"):
            return  # SQLAlchemy's would map it again.
        for base in obj.__mro__[1:]:
            hook = vars(base).get("__init_subclass__")
            package = str(base.__module__).partition(".")[0]
            if isinstance(hook, classmethod) and package not in (
                "__main__",
                *sys.stdlib_module_names,
            ):
                break
        else:
            return
        # What the hook did to the class itself has come with the class, and must not be doubled.
        before = dict(vars(obj))
        own = tuple(base for base in obj.__mro__ if base.__module__ == "__main__")
        with _hooks_silenced(own), contextlib.suppress(Exception):
            hook.__get__(None, obj)()
        for name in {*before, *vars(obj)}:
            if vars(obj).get(name, ABSENT) is not before.get(name, ABSENT):
                set_attribute(obj, name, before.get(name, ABSENT))

    def title(self, record: Record, name: str) -> str:
        return f"{record.name} {name}" if name.startswith("(") else f"{record.name}.{name}"


CLASS = _Class()

_members: weakref.WeakKeyDictionary[type, dict[str, enum.Enum]] = weakref.WeakKeyDictionary()


@stored
def _member(cls: Any, data_type: Any, args: tuple[Any, ...], name: str, value: object) -> enum.Enum:
    """The one member of a rebuilt enum, however many bindings mention it."""
    members = _members.setdefault(cls, {})
    key = repr(value) if isinstance(value, int) else name
    if key not in members:
        made = vars(cls).get("_value2member_map_", {}).get(value) if type(value) is int else None
        if made is None:
            made = native(data_type, "__new__")(cls, *args)
            vars(made).update(_name_=name, _value_=value)
        members[key] = made
    return members[key]


@stored
def _fill_member(member: enum.Enum, state: dict[str, Any]) -> None:
    vars(member).update(state)


def reduce_member(member: Any) -> tuple[Any, ...]:
    """Enum's own way asks the class for the member, and the class is not yet whole."""
    data_type = type(member)._member_type_
    if hasattr(data_type, "__getnewargs__"):
        args = data_type.__getnewargs__(member)
    else:
        args = (
            ()
            if is_python_class(data_type) or data_type is object
            else data_type.__reduce__(member)[1]
        )
    state = {k: v for k, v in vars(member).items() if k not in ("_name_", "_value_", "_inverted_")}
    made = type(member), data_type, args, member._name_, member._value_
    return _member, made, state, None, None, _fill_member
