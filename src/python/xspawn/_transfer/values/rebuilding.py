"""Rebuilding an instance without those methods of its class that were not written for pickle."""

import contextlib
import copyreg
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

from xspawn import _core
from xspawn._base import imports
from xspawn._stored import stored
from xspawn._transfer.model.classes import holds_only_attributes, native, own_attributes
from xspawn._transfer.values.library_objects import Reduced

_SCALARS = type(None), bool, int, float, str, bytes
_OWN_DICT = types.GetSetDescriptorType, types.MemberDescriptorType
_COLLECTIONS = Counter, OrderedDict, defaultdict, deque, set


def all_parts(
    make: Any,
    args: Any,
    state: Any = None,
    items: Any = None,
    pairs: Any = None,
    setter: Any = None,
) -> Reduced:
    """Return all six parts of a reduction, with None for the optional ones that it omits.

    The result is a plain tuple, because this runs for each instance that is pickled.
    """
    return make, args, state, items, pairs, setter


@stored
def _set_state(obj: object, state: object) -> None:
    """Set an object's attributes and slots without calling its class's hooks."""
    attributes, slots = state if type(state) is tuple else (state, {})
    if attributes:
        object.__getattribute__(obj, "__dict__").update(attributes)
    for name, value in slots.items():
        object.__setattr__(obj, name, value)


set_state = _set_state


def set_own_state(
    obj: Any, state: object, setter: Callable[[object, object], object] | None
) -> None:
    """Give an object the state of its reduction, as pickle would."""
    if state is None:
        return
    if setter is not None:
        setter(obj, state)
    elif hasattr(type(obj), "__setstate__"):
        obj.__setstate__(state)
    else:
        _set_state(obj, state)


@stored
def _fill_container(obj: object, whole: tuple[object, object]) -> None:
    """Fill a subclass of dict or list through its native methods, and then set its state."""
    content, state = whole
    if type(content) is dict:
        put = native(type(obj), "__setitem__")
        for key, value in content.items():
            put(obj, key, value)
    elif content:
        native(type(obj), "extend")(obj, content)
    set_own_state(obj, state, None)


def _base_with(cls: type, name: str) -> type:
    """Return the first class in the MRO that defines a name, or else `object`."""
    for base in cls.__mro__:
        if name in vars(base):
            return base
    return object


def _is_reduced_by_default(cls: type[object]) -> bool:
    is_inherited = cls.__reduce_ex__ is object.__reduce_ex__ and cls.__reduce__ is object.__reduce__
    return is_inherited and cls not in copyreg.dispatch_table


@stored
def _new_instance(cls: type[object]) -> object:
    """Make an instance through its own `__new__` if that works, and else through the native one.

    The class's own may return a singleton. But it may also need arguments, or choose another class,
    or read a class attribute that is still being loaded.
    """
    with contextlib.suppress(TypeError, AttributeError):
        if type(made := cls.__new__(cls)) is cls:
            return made
    return native(cls, "__new__")(cls)


def _lacks_arguments(cls: type, reduced: Reduced) -> bool:
    """Tell whether pickle would call `__new__` with fewer arguments than it requires.

    That happens when a class has inherited its `__getnewargs__`.
    """
    if reduced[0] is not vars(copyreg)["__newobj__"] or type(cls.__new__) is not types.FunctionType:
        return False
    required = cls.__new__.__code__.co_argcount - len(cls.__new__.__defaults__ or ())
    return len(reduced[1]) < required and hasattr(cls, "__getnewargs__")


def _without_own_new(obj: Any, reduced: Reduced) -> Reduced:
    """Avoid a `__new__` written in Python that does not expect pickle's arguments.

    pickle calls it with a finished number, string or tuple, or with no argument at all.
    """
    cls = type(obj)
    if type(cls.__new__) is types.BuiltinFunctionType or not _is_reduced_by_default(cls):
        return reduced
    if hasattr(cls, "__getnewargs_ex__"):
        return reduced
    if not hasattr(cls, "__getnewargs__"):
        return _new_instance, (cls,), *reduced[2:]
    base_with_new, base_with_args = _base_with(cls, "__new__"), _base_with(cls, "__getnewargs__")
    if issubclass(cls, tuple) and not issubclass(base_with_args, base_with_new):
        return native(cls, "__new__"), (cls, tuple.__getitem__(obj, slice(None))), *reduced[2:]
    is_native = type(cls.__getnewargs__) is types.MethodDescriptorType
    return (native(cls, "__new__"), *reduced[1:]) if is_native else reduced


@stored
def _new_hashable(cls: type[object], state: object) -> object:
    made = cls.__new__(cls)
    _set_state(made, state)
    return made


def _constants_in(values: dict[str, object] | None) -> dict[str, object]:
    return {
        name: value
        for name, value in (values or {}).items()
        if type(value) in _SCALARS or (type(value) is tuple and _core.is_plain(value))
    }


def _hashable_early(cls: type, reduced: Reduced) -> Reduced:
    """Give an object that computes its hash its constant attributes as soon as it is made.

    In a reference cycle, pickle puts an object in a set or dict before the object has its state.
    """
    hashing = vars(_base_with(cls, "__hash__"))["__hash__"]  # A mock's descriptor must not run.
    if type(hashing) is not types.FunctionType or hasattr(cls, "__setstate__"):
        return reduced
    if reduced[0] is not vars(copyreg)["__newobj__"] or len(reduced[1]) > 1 or len(reduced) < 3:
        return reduced
    if type(state := reduced[2]) not in (dict, tuple):
        return reduced
    parts = state if type(state) is tuple else (state, None)
    constants = tuple(map(_constants_in, parts))
    if sum(map(len, constants)) == sum(len(part or ()) for part in parts):
        return reduced
    return _new_hashable, (cls, constants), *reduced[2:]


def _guards_content(cls: type) -> bool:
    """Tell whether pickle would fill a subclass of dict or list through Python methods.

    Such methods may refuse an item, change it, or need attributes that are set only later.
    """
    if not issubclass(cls, (dict, list)) or not _is_reduced_by_default(cls):
        return False
    names = ("__setitem__", "items") if issubclass(cls, dict) else ("append", "extend", "__iter__")
    is_guarded = any(type(getattr(cls, name)) is types.FunctionType for name in names)
    return is_guarded and native(cls, "__init__") in (dict.__init__, list.__init__)


@stored
def _new_collection(cls: type, base: Any, args: tuple[object, ...]) -> object:
    made = base.__new__(cls)
    base.__init__(made, *args)
    return made


def _without_own_constructor(obj: object, reduced: Reduced) -> Reduced:
    """Rebuild a subclass of a native class, such as `datetime`, through the native `__new__`.

    The native class's reduction calls the subclass with the native arguments, but the subclass's
    `__new__` may take others.
    """
    cls = type(obj)
    hooks = cls.__reduce__, cls.__reduce_ex__
    if type(cls.__new__) is not types.FunctionType or cls.__init__ is not object.__init__:
        return reduced
    if any(type(hook) is not types.MethodDescriptorType for hook in hooks):
        return reduced
    return native(cls, "__new__"), (cls, *reduced[1]), *reduced[2:]


def _without_own_init(obj: object, reduced: Reduced) -> Reduced | None:
    """Rebuild the user's subclass of a collection, such as `Counter`, without its `__init__`.

    The collection's reduction calls the subclass with the collection's own arguments, but the
    subclass may take others, or ignore them.
    """
    cls = type(obj)
    base = _base_with(cls, "__reduce__")
    if base is cls or not any(base is each for each in _COLLECTIONS):
        return None
    subclasses = cls.__mro__[: cls.__mro__.index(base)]
    if not all(imports.is_users_module(each.__module__) for each in subclasses):
        return None
    _, args, state, items, pairs, _ = all_parts(*reduced)
    content = list(items or ()) if pairs is None else dict(pairs)
    return _new_collection, (cls, base, args), (content, state), None, None, _fill_container


@stored
def _adopt_attributes(obj: object, attributes: dict[object, object]) -> None:
    """Make this very dict the object's `__dict__`."""
    if type(attributes) is dict:
        # Python finds an attribute quickly only if its name is interned.
        entries = [(sys.intern(k) if type(k) is str else k, v) for k, v in attributes.items()]
        attributes.clear()
        attributes.update(entries)
    _core.set_attribute_dict(obj, attributes)


def with_same_dict(obj: object, reduced: Reduced) -> Reduced:
    """Give the rebuilt object the very dict of its state, where pickle would copy the entries.

    That dict may be the object itself, or be shared with other instances or with `vars(obj)`.
    """
    make, args, state, items, pairs, setter = all_parts(*reduced)
    attributes = own_attributes(obj)
    is_its_state = state is attributes or (state is None and attributes is obj)
    if not is_its_state or setter not in (None, _set_state) or hasattr(type(obj), "__setstate__"):
        return reduced
    if type(vars(_base_with(type(obj), "__dict__")).get("__dict__")) not in _OWN_DICT:
        return reduced  # A proxy's `__dict__` may be that of another object.
    return make, args, attributes, items, pairs, _adopt_attributes


def without_hooks(obj: Any, reduced: Reduced) -> Reduced:
    """Keep pickle from rebuilding an object through methods that were not written for that.

    The functions above deal with constructors and containers. pickle also asks an empty object for
    `__setstate__`, on which many a `__getattr__` recurses, and it fills slots through
    `__setattr__`, which a frozen class refuses.
    """
    cls = type(obj)
    if reduced[0] is cls and (collection := _without_own_init(obj, reduced)):
        return collection
    if reduced[0] is cls and cls not in copyreg.dispatch_table:
        reduced = _without_own_constructor(obj, reduced)
    if _lacks_arguments(cls, reduced) and holds_only_attributes(cls):
        return object.__new__, (cls,), object.__getstate__(obj), None, None, _set_state
    reduced = _hashable_early(cls, _without_own_new(obj, reduced))
    if len(reduced) == 5 and _guards_content(cls):
        content = dict(dict.items(obj)) if issubclass(cls, dict) else list.copy(obj)
        make, args, state, _, _ = reduced
        return make, args, (content, state), None, None, _fill_container
    if not 3 <= len(reduced) < 6 or type(reduced[2]) not in (dict, tuple):
        return reduced
    guards_slots = type(reduced[2]) is tuple and type(cls.__setattr__) is types.FunctionType
    if (guards_slots or hasattr(cls, "__getattr__")) and not hasattr(cls, "__setstate__"):
        make, args, state, items, pairs, _ = all_parts(*reduced)
        return make, args, state, items, pairs, _set_state
    return reduced


def is_plain_named_tuple(cls: type) -> bool:
    """Tell whether a subclass of tuple has fields, but no `__dict__` and no pickling hooks."""
    hooks = "__reduce__", "__reduce_ex__"
    is_plain = all(getattr(cls, hook) is getattr(tuple, hook) for hook in hooks)
    return is_plain and hasattr(cls, "_fields") and not cls.__dictoffset__


def reduce_named_tuple(obj: tuple[object, ...]) -> Reduced:
    """Reduce a named tuple without its class's `__new__`, which a template does not have."""
    return tuple.__new__, (type(obj), tuple.__getitem__(obj, slice(None)))
