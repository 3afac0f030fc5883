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
from collections.abc import Iterable, Iterator
from typing import Any

from xspawn._stored import stored
from xspawn._transfer.model.registry import ABSENT, Kind, Recipe, Record

_HEAP_TYPE = 1 << 9
_MODULE_OF_CLASS, _NAME_OF_CLASS = vars(type)["__module__"], vars(type)["__name__"]
_NATIVE_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)
_LAYOUT = (types.MemberDescriptorType, types.GetSetDescriptorType)
_MADE_ANEW = ("__module__", "_abc_impl", "__slotnames__", "__classdictcell__")
# A class keeps these attributes in its dict, although its metaclass has descriptors for them.
_PLAIN = ("__doc__", "__abstractmethods__", "__annotations__", "__type_params__")
# These two bindings of a class are not attributes. They hold what `ABCMeta.register` was told.
VIRTUAL_SUBCLASSES, VIRTUAL_BASES = "(virtual subclasses)", "(virtual bases)"


def _is_own(cls: type, value: Any, sorts: tuple[type, ...]) -> bool:
    """Tell whether a value is a descriptor of one of these sorts that was made for this class."""
    return type(value) in sorts and value.__objclass__ is cls


def is_python_class(cls: type) -> bool:
    """Tell whether a class was written in Python, and not in native code."""
    return bool(cls.__flags__ & _HEAP_TYPE) and not any(
        _is_own(cls, value, _NATIVE_METHODS) for value in vars(cls).values()
    )


def holds_only_attributes(cls: type) -> bool:
    """Tell whether an instance has no room for anything but a `__dict__` and `__slots__`.

    A Cython class can look like one written in Python. Only the size of its instances differs.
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
    pointers = slots
    if cls.__dictoffset__ > 0:
        pointers += 1
    if cls.__weakrefoffset__ > 0:
        pointers += 1
    return cls.__basicsize__ == object.__basicsize__ + pointers * tuple.__itemsize__


def full_name(cls: type) -> str:
    """Return a class's module and name, without asking its metaclass. It may have no module."""
    name = _NAME_OF_CLASS.__get__(cls)
    try:
        module = _MODULE_OF_CLASS.__get__(cls)
    except AttributeError:
        return f".{name}"
    return f"{module}.{name}" if type(module) is str else f".{name}"


def native(cls: type, method: str) -> Any:
    """Return the first implementation of a method in the MRO that is not written in Python."""
    found = (vars(base).get(method) for base in cls.__mro__)
    for each in found:
        if isinstance(each, (types.BuiltinFunctionType, *_NATIVE_METHODS)):
            return each
    raise AttributeError(f"{cls.__name__} has no native {method}")


def own_attributes(obj: object) -> dict[str, Any]:
    """Return an instance's `__dict__` without calling its class's hooks, or else an empty dict."""
    try:
        found = object.__getattribute__(obj, "__dict__") if type(obj).__dictoffset__ else {}
    except AttributeError:
        return {}
    return found if isinstance(found, dict) else {}


def real_dict(cls: type) -> dict[str, object]:
    """Return the mutable dict behind a class's `__dict__`, which is only a mappingproxy."""
    content: dict[str, object] = gc.get_referents(vars(cls))[0]
    return content


_by_dict: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


def homes_along_mro(cls: type) -> list[str]:
    """Name the module of a class and of each of its bases, without calling a metaclass's hooks."""
    bases: tuple[type, ...] = vars(type)["__mro__"].__get__(cls)
    return [full_name(base).rpartition(".")[0] for base in bases]


def defined_in(module: str, values: Iterable[Any]) -> list[type]:
    """Pick the classes that a module has defined, without calling a metaclass's hooks."""
    found = (value for value in values if issubclass(type(value), type))
    return [cls for cls in found if full_name(cls).rpartition(".")[0] == module]


def all_classes() -> Iterator[type]:
    """List every class in this process, except `object`."""
    pending, seen = [object], set()
    while pending:
        for cls in type.__subclasses__(pending.pop()):
            if id(cls) not in seen:
                seen.add(id(cls))
                pending.append(cls)
                yield cls


def class_with_dict(content: object) -> type | None:
    """Return the class whose attribute dict this is, or None.

    The lazy annotations in a class's body hold that dict in their closure.
    """
    if type(content) is not dict or "__static_attributes__" not in content:
        return None
    # Some metaclasses keep the namespace of a class's body. That dict still has `__qualname__`, and
    # is not worth a search.
    if id(content) not in _by_dict and "__qualname__" not in content:
        _by_dict.update({id(real_dict(cls)): cls for cls in all_classes()})
    return _by_dict.get(id(content))


def set_attribute(cls: type, name: str, value: object) -> None:
    """Set a class's attribute, or delete it for ABSENT, without running its metaclass's code."""
    meta: type = type(cls)
    descriptor = next((vars(base)[name] for base in meta.__mro__ if name in vars(base)), None)
    if name not in _PLAIN and hasattr(type(descriptor), "__set__"):
        # The metaclass's descriptor would intercept an assignment, so the dict is changed directly.
        real_dict(cls).pop(name, None)
        if value is not ABSENT:
            real_dict(cls)[name] = value
        # Any assignment clears the interpreter's method cache.
        native(meta, "__setattr__")(cls, "__module__", cls.__module__)
    elif value is not ABSENT:
        native(meta, "__setattr__")(cls, name, value)
    elif name in vars(cls):
        native(meta, "__delattr__")(cls, name)


@contextlib.contextmanager
def _hooks_silenced(bases: tuple[type, ...]) -> Iterator[None]:
    """Replace each of these classes' `__init_subclass__` by one that does nothing, for a block."""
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
def _new_class(
    meta: type | None, name: str, bases: tuple[type, ...], body: dict[str, object]
) -> type:
    """Make the skeleton of a class. With no `meta`, its metaclass is that of its first base."""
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
    """List the virtual subclasses of an abstract base class."""
    return [found for ref in _abc._get_dump(cls)[0] if (found := ref()) is not None]


@functools.lru_cache(maxsize=1)
def _virtual_bases(registrations: object) -> weakref.WeakKeyDictionary[type, list[type]]:
    """Map each class to the libraries' abstract base classes that it was registered with.

    `registrations` is abc's cache token, and serves only as the key of this function's cache.
    """
    found: weakref.WeakKeyDictionary[type, list[type]] = weakref.WeakKeyDictionary()
    for cls in all_classes():
        if "_abc_impl" in vars(cls) and cls.__module__ != "__main__":
            for member in _registered_with(cls):
                found.setdefault(member, []).append(cls)
    return found


def index_virtual_bases() -> None:
    """Do the search for virtual bases ahead of a fork.

    The search writes to the reference count of every class. After a fork that would copy tens of
    megabytes.
    """
    _virtual_bases(abc.get_cache_token())


def _by_name(classes: list[type]) -> list[type]:
    return sorted(classes, key=lambda cls: (cls.__module__, cls.__qualname__))


def _librarys_subclass_hook(cls: type) -> "classmethod[object, ..., object] | None":
    """Return the nearest `__init_subclass__` that is neither the notebook's nor Python's own."""
    for base in cls.__mro__[1:]:
        hook = vars(base).get("__init_subclass__")
        package = str(base.__module__).partition(".")[0]
        is_librarys = package != "__main__" and package not in sys.stdlib_module_names
        if isinstance(hook, classmethod) and is_librarys:
            return hook
    return None


def has_subclass_hook(cls: type) -> bool:
    """Tell whether a library is to be told of a rebuilt class. SQLAlchemy would map it again."""
    return _librarys_subclass_hook(cls) is not None and not hasattr(cls, "_sa_registry")


def run_subclass_hook(cls: type) -> None:
    """Run a library's `__init_subclass__`, so that the library can register a rebuilt class."""
    hook = _librarys_subclass_hook(cls)
    assert hook
    # What the hook did to the class itself has come with the class, and must not be doubled.
    before = dict(vars(cls))
    own = tuple(base for base in cls.__mro__ if base.__module__ == "__main__")
    with _hooks_silenced(own), contextlib.suppress(Exception):
        hook.__get__(None, cls)()
    for name in {*before, *vars(cls)}:
        if vars(cls).get(name, ABSENT) is not before.get(name, ABSENT):
            set_attribute(cls, name, before.get(name, ABSENT))


class _Class(Kind):
    """The kind of a class. Its bindings are its attributes and its registrations with ABCs."""

    def recipe(self, obj: type) -> Recipe:
        body: dict[str, object] = {"__module__": obj.__module__, "__qualname__": obj.__qualname__}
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
            # `%autoreload` puts the new class's descriptors for these two into the old class.
            and not (name in ("__dict__", "__weakref__") and type(value) in _LAYOUT)
            and type(value).__name__ != "CField"
        ]
        return names + [n for n in (VIRTUAL_SUBCLASSES, VIRTUAL_BASES) if self.read(obj, n)]

    def read(self, obj: type, name: str) -> object:
        if name == VIRTUAL_SUBCLASSES:
            return _by_name(_registered_with(obj)) if "_abc_impl" in vars(obj) else []
        if name == VIRTUAL_BASES:
            if type(obj).__hash__ is None:
                return []
            return _by_name(_virtual_bases(abc.get_cache_token()).get(obj, []))
        return vars(obj).get(name, ABSENT)

    def write(self, obj: type, name: str, value: Any) -> None:
        if name not in (VIRTUAL_SUBCLASSES, VIRTUAL_BASES):
            set_attribute(obj, name, value)
            return
        if value is ABSENT:
            return  # A registration cannot be undone.
        for other in value:
            if name == VIRTUAL_SUBCLASSES:
                _abc._abc_register(obj, other)
            else:
                _abc._abc_register(other, obj)

    def title(self, record: Record, name: str) -> str:
        return f"{record.name} {name}" if name.startswith("(") else f"{record.name}.{name}"


CLASS = _Class()

_members: weakref.WeakKeyDictionary[type, dict[str, enum.Enum]] = weakref.WeakKeyDictionary()


@stored
def _member(
    cls: type, data_type: type, args: tuple[object, ...], name: str, value: object
) -> enum.Enum:
    """Return a member of a rebuilt enum. It is made once, however many bindings mention it."""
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
def _fill_member(member: enum.Enum, state: dict[str, object]) -> None:
    vars(member).update(state)


def reduce_member(member: Any) -> tuple[object, ...]:
    """Reduce a member of one of the notebook's enums.

    Enum's own pickling asks the class for the member, but a receiver's class is still a skeleton.
    """
    data_type = type(member)._member_type_
    if hasattr(data_type, "__getnewargs__"):
        args = data_type.__getnewargs__(member)
    elif is_python_class(data_type) or data_type is object:
        args = ()
    else:
        args = data_type.__reduce__(member)[1]
    state = {k: v for k, v in vars(member).items() if k not in ("_name_", "_value_", "_inverted_")}
    made = type(member), data_type, args, member._name_, member._value_
    return _member, made, state, None, None, _fill_member
