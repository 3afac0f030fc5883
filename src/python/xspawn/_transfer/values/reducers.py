"""How objects that plain pickle refuses, or would get wrong, are taken apart."""

import _thread
import contextlib
import contextvars
import copyreg
import functools
import gc
import importlib
import marshal
import operator
import sys
import threading
import types
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

from xspawn import _core
from xspawn._base import imports
from xspawn._stored import stored
from xspawn._transfer.model import annotations, paths
from xspawn._transfer.model.classes import holds_only_attributes, native
from xspawn._transfer.model.registry import ABSENT
from xspawn._transfer.model.unsendable import Unsendable, message_of

Reduced = tuple[Any, ...]
Reducer = Callable[[Any], Reduced | None]
HOOKS = "__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs__", "__getnewargs_ex__"
_SCALARS = type(None), bool, int, float, str, bytes
_COLLECTIONS = Counter, OrderedDict, defaultdict, deque, set

# The attributes of modules and classes that have been replaced, by module and dotted name. Each
# function tells whether an object is the one that the import had put there.
replaced: dict[tuple[Any, str], Callable[[object], bool]] = {}


def is_never_original(obj: object) -> bool:
    """This serves where the original is unknown, and gives way to what the tracker knows."""
    return False


def note_replaced(holder: Any, name: str, is_original: Callable[[object], bool] | None) -> None:
    """With None, note that the attribute is the import's own again."""
    if issubclass(type(holder), type):
        key = holder.__module__, f"{holder.__qualname__}.{name}"
    elif issubclass(type(holder), types.ModuleType):
        key = holder.__name__, name
    else:
        return
    if is_original is None:
        replaced.pop(key, None)
    elif is_original is not is_never_original or key not in replaced:
        replaced[key] = is_original


def reduce_original(obj: Any) -> Reduced | None:
    """A function or class whose name the notebook has given to another."""
    if replaced and (type(obj) is types.FunctionType or issubclass(type(obj), type)):
        key = getattr(obj, "__module__", None), obj.__qualname__
        if key in replaced and replaced[key](obj):
            return _library_object, (*key, "")
    return None


def reduce_displaced(obj: object, name: str) -> Reduced | None:
    """Reduce an object that pickles as this name, if the notebook has given the name to another."""
    for key, is_original in replaced.items():
        if key[1] == name and is_original(obj):
            return _library_object, (*key, "")
    return None


@stored
def _library_object(module: str, name: str, sort: str) -> object:
    found = importlib.import_module(module)
    for part in name.split("."):
        original = paths.original(found, "attribute", part)
        found = getattr(found, part) if original is ABSENT else original
    if sort and type(found).__name__ != sort:
        raise LookupError(f"{module}.{name} is not set up in a new process")
    return found


library_object = _library_object


class Ready:
    """Pickles as what has been reduced already."""

    def __init__(self, reduced: Reduced) -> None:
        self._reduced = reduced

    def __reduce__(self) -> Reduced:
        return self._reduced


@stored
def _set_state(obj: object, state: Any) -> None:
    attributes, slots = state if type(state) is tuple else (state, {})
    if attributes:
        object.__getattribute__(obj, "__dict__").update(attributes)
    for name, value in slots.items():
        object.__setattr__(obj, name, value)


set_state = _set_state


def set_own_state(obj: Any, state: object, setter: Callable[[Any, Any], object] | None) -> None:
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
def _fill_container(obj: Any, whole: tuple[Any, object]) -> None:
    content, state = whole
    if type(content) is dict:
        put = native(type(obj), "__setitem__")
        for key, value in content.items():
            put(obj, key, value)
    elif content:
        native(type(obj), "extend")(obj, content)
    set_own_state(obj, state, None)


def _base_with(cls: type, name: str) -> type:
    for base in cls.__mro__:
        if name in vars(base):
            return base
    return object


def _is_reduced_by_default(cls: Any) -> bool:
    is_inherited = cls.__reduce_ex__ is object.__reduce_ex__ and cls.__reduce__ is object.__reduce__
    return is_inherited and cls not in copyreg.dispatch_table


@stored
def _new_instance(cls: Any) -> object:
    """A `__new__` may give a singleton. But it may also need arguments, or choose another class."""
    with contextlib.suppress(TypeError):
        if type(made := cls.__new__(cls)) is cls:
            return made
    return native(cls, "__new__")(cls)


def _without_own_new(obj: Any, reduced: Reduced) -> Reduced:
    """pickle calls a Python `__new__` with arguments that were not meant for it: with a finished
    number, string or tuple, or with none."""
    cls = type(obj)
    if type(cls.__new__) is types.BuiltinFunctionType or not _is_reduced_by_default(cls):
        return reduced
    if hasattr(cls, "__getnewargs_ex__"):
        return reduced
    if not hasattr(cls, "__getnewargs__"):
        return _new_instance, (cls,), *reduced[2:]
    maker, teller = _base_with(cls, "__new__"), _base_with(cls, "__getnewargs__")
    if issubclass(cls, tuple) and not issubclass(teller, maker):
        return native(cls, "__new__"), (cls, tuple.__getitem__(obj, slice(None))), *reduced[2:]
    is_native = type(cls.__getnewargs__) is types.MethodDescriptorType
    return (native(cls, "__new__"), *reduced[1:]) if is_native else reduced


@stored
def _new_hashable(cls: Any, state: object) -> object:
    made = cls.__new__(cls)
    _set_state(made, state)
    return made


def _constants_in(values: dict[str, Any] | None) -> dict[str, Any]:
    return {
        name: value
        for name, value in (values or {}).items()
        if type(value) in _SCALARS or (type(value) is tuple and _core.is_plain(value))
    }


def _hashable_early(cls: Any, reduced: Reduced) -> Reduced:
    """In a reference cycle pickle puts an object in a set or dict before it has its state. So one
    that computes its hash gets its constant attributes as it is made."""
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


def _guards_content(cls: Any) -> bool:
    """Tell whether pickle would fill a subclass of dict or list through Python methods, which may
    refuse, change what they are given, or need attributes that come later."""
    if not issubclass(cls, (dict, list)) or not _is_reduced_by_default(cls):
        return False
    names = ("__setitem__", "items") if issubclass(cls, dict) else ("append", "extend", "__iter__")
    is_guarded = any(type(getattr(cls, name)) is types.FunctionType for name in names)
    return is_guarded and native(cls, "__init__") in (dict.__init__, list.__init__)


@stored
def _new_collection(cls: Any, base: Any, args: tuple[Any, ...]) -> object:
    made = base.__new__(cls)
    base.__init__(made, *args)
    return made


def _without_own_init(obj: Any, reduced: Reduced) -> Reduced | None:
    """These collections are rebuilt by a call of their class, with the arguments of their own
    constructor. That of the user's subclass may take others, or ignore them."""
    cls = type(obj)
    base = _base_with(cls, "__reduce__")
    if base is cls or not any(base is each for each in _COLLECTIONS):
        return None
    if not all(
        imports.is_users_module(b.__module__) for b in cls.__mro__[: cls.__mro__.index(base)]
    ):
        return None
    _, args, state, items, pairs = (*reduced, None, None, None)[:5]
    content = list(items or ()) if pairs is None else dict(pairs)
    return _new_collection, (cls, base, args), (content, state), None, None, _fill_container


def without_hooks(obj: Any, reduced: Reduced) -> Reduced:
    """Keep pickle from rebuilding an object through methods that were not written for that.

    Besides those above, it asks an empty object for __setstate__, on which many a __getattr__
    recurses, and it fills slots through __setattr__, which a frozen class refuses.
    """
    cls = type(obj)
    if reduced[0] is cls and (collection := _without_own_init(obj, reduced)):
        return collection
    reduced = _hashable_early(cls, _without_own_new(obj, reduced))
    if len(reduced) == 5 and _guards_content(cls):
        content = dict(dict.items(obj)) if issubclass(cls, dict) else list.copy(obj)
        return *reduced[:2], (content, reduced[2]), None, None, _fill_container
    if not 3 <= len(reduced) < 6 or type(reduced[2]) not in (dict, tuple):
        return reduced
    guards_slots = type(reduced[2]) is tuple and type(cls.__setattr__) is types.FunctionType
    if (guards_slots or hasattr(cls, "__getattr__")) and not hasattr(cls, "__setstate__"):
        return *(*reduced, None, None)[:5], _set_state
    return reduced


@functools.lru_cache(maxsize=512)
def _names_by_address(module: str, size: int) -> dict[int, str]:
    if not imports.is_installed(module) or module == "builtins":
        return {}
    return {id(value): name for name, value in list(vars(sys.modules[module]).items())}


@functools.lru_cache(maxsize=1)
def _library_sentinels(size: int) -> dict[int, tuple[str, str]]:
    return {
        id(value): (module_name, name)
        for module_name, module in list(sys.modules.items())
        if type(module) is types.ModuleType and module_name not in ("__main__", "__mp_main__")
        for name, value in list(vars(module).items())
        if type(value) in (object, contextvars.ContextVar) and module_name != "builtins"
    }


def reduce_singleton(obj: object) -> Reduced | None:
    """A library's one object (os.environ, dataclasses.MISSING) stands for the worker's own."""
    if type(obj) in (object, contextvars.ContextVar):
        module, name = _library_sentinels(len(sys.modules)).get(id(obj), ("", ""))
    else:
        module = type(obj).__module__
        size = len(getattr(sys.modules.get(module), "__dict__", ()))
        name = _names_by_address(module, size).get(id(obj), "")
    if name and vars(sys.modules[module]).get(name) is obj and (module, name) not in replaced:
        return _library_object, (module, name, type(obj).__name__)
    return None


def reduce_stream(stream: object) -> Reduced | None:
    for name in ("stdout", "stderr", "stdin"):
        if stream is getattr(sys, name) or stream is getattr(sys, f"__{name}__"):
            return _library_object, ("sys", name, "")
    return None


def _reduce_builtin(function: types.BuiltinFunctionType) -> Reduced | None:
    module, name = function.__self__, function.__name__
    if isinstance(module, types.ModuleType) and getattr(module, name, function) is not function:
        return _library_object, (module.__name__, name, "")
    return None


@stored
def _new_method(function: Callable[..., Any], receiver: object) -> types.MethodType:
    return types.MethodType(function, receiver)


@stored
def _attribute_of(obj: object, name: str) -> object:
    """A method of what could not be sent fails when it is used, as that object would."""
    return obj if type(obj) is Unsendable else getattr(obj, name)


attribute_of = _attribute_of


@stored
def _new_proxy(mapping: dict[Any, Any]) -> object:
    return types.MappingProxyType(mapping)


@stored
def _set_attributes(obj: object, state: dict[str, Any]) -> None:
    vars(obj).update(state)


def with_attributes(
    make: Callable[..., Any], args: tuple[Any, ...], state: dict[str, Any]
) -> Reduced:
    return make, args, state or None, None, None, _set_attributes


def by_attributes(obj: object) -> Reduced:
    """Reduce an instance of a Python class as if that had no hooks of pickle's."""
    return with_attributes(object.__new__, (type(obj),), dict(vars(obj)))


def reduce_method(method: types.MethodType) -> Reduced | None:
    # By name, a worker would find whatever the class calls so now, which may be another function.
    home = getattr(method.__func__, "__globals__", {}).get("__name__")
    name = getattr(method.__func__, "__name__", "")
    is_python = type(method.__func__) is types.FunctionType
    if home == "__main__" or (is_python and getattr(method.__self__, name, None) != method):
        return _new_method, (method.__func__, method.__self__)
    return None


def _reduce_property(obj: property) -> Reduced:
    state = getattr(obj, "__dict__", {})
    return with_attributes(
        _new_property, (type(obj), obj.fget, obj.fset, obj.fdel, obj.__doc__), state
    )


@stored
def _new_property(cls: type[property], *parts: Any) -> property:
    made = property.__new__(cls)
    property.__init__(made, *parts)
    return made


@stored
def _fill_variable(variable: types.CellType, content: list[object]) -> None:
    for value in content:
        variable.cell_contents = value


def _reduce_variable(variable: types.CellType) -> Reduced:
    """One that is held as a value, as by the namespace of a NamedTuple's body."""
    return types.CellType, (), gc.get_referents(variable), None, None, _fill_variable


@stored
def _new_weak(cls: Any, content: object) -> object:
    return cls(content)


@stored
def _dead_reference() -> object:
    return weakref.ref(set())


def _reduce_weak_reference(reference: weakref.ref[Any]) -> Reduced:
    target = reference()
    return (_dead_reference, ()) if target is None else (type(reference), (target,))


def _reduce_weak_proxy(proxy: Any) -> Reduced:
    """pickle would ask it for a reduction, and so get a second copy of its referent."""
    method: Any = proxy.__subclasshook__ if isinstance(proxy, type) else proxy.__sizeof__
    return weakref.proxy, (method.__self__,)


@stored
def _new_condition(cls: type[threading.Condition]) -> threading.Condition:
    return cls.__new__(cls)


def _reduce_condition(condition: Any) -> Reduced:
    # Its waiters are the notebook's threads, and its methods are those of the old lock.
    return (
        _new_condition,
        (type(condition),),
        condition._lock,
        None,
        None,
        threading.Condition.__init__,
    )


@stored
def _new_view(mapping: dict[Any, Any], which: str) -> object:
    return getattr(mapping, which)()


@stored
def _new_exception(cls: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    error: BaseException = native(cls, "__new__")(cls, *args)
    native(cls, "__init__")(error, *args)
    return error


def reduce_exception(error: BaseException) -> Reduced | None:
    """Pickle would call the constructor with `args`, which few written in Python take."""
    cls = type(error)
    if (
        cls.__reduce__ is not native(cls, "__reduce__")
        or cls.__reduce_ex__ is not object.__reduce_ex__
    ):
        return None
    if cls.__init__ is native(cls, "__init__") and cls.__new__ is native(cls, "__new__"):
        return None
    reduced: Any = error.__reduce__()
    _, args, *state = reduced
    slots = {
        name: getattr(error, name)
        for base in cls.__mro__
        for name in vars(base).get("__slots__", ())
        if not name.startswith("__") and hasattr(error, name)
    }
    return (
        _new_exception,
        (cls, args),
        {**(state[0] if state else {}), **slots},
        None,
        None,
        _fill_exception,
    )


@stored
def _fill_exception(error: BaseException, state: dict[str, Any]) -> None:
    for name, value in state.items():
        object.__setattr__(error, name, value)


@functools.cache
def _native_type_names() -> dict[type, str]:
    return {cls: name for name, cls in vars(types).items() if isinstance(cls, type)}


def reduce_native_type(cls: Any) -> Reduced | None:
    if type(cls).__name__ == "PyCArrayType" and cls.__name__.endswith(f"_Array_{cls._length_}"):
        return operator.mul, (cls._type_, cls._length_)
    if type(cls).__name__ == "PyCPointerType" and cls.__name__.startswith("LP_"):
        return sys.modules["ctypes"].POINTER, (cls._type_,)
    if type(cls) is type and cls.__module__ == "builtins" and cls in _native_type_names():
        return _library_object, ("types", _native_type_names()[cls], "")
    return None


@stored
def _new_handler(cls: Any, is_bare: bool = False) -> object:
    handler = cls.__new__(cls)
    if not is_bare:  # Formats 1 and 2 have no `_fill_handler`.
        sys.modules["logging"].Handler.__init__(handler)
    return handler


@stored
def _fill_handler(handler: Any, state: dict[str, Any]) -> None:
    """Only now may logging hear of it, since a library's import may flush all handlers."""
    sys.modules["logging"].Handler.__init__(handler)
    vars(handler).update(state)


def _reduce_handler(handler: Any) -> Reduced:
    state = {name: value for name, value in vars(handler).items() if name != "lock"}
    if "baseFilename" in state:
        # Opened again on first use, without emptying it.
        state.update(stream=None, mode="a", _closed=False, _builtin_open=open)
    return _new_handler, (type(handler), True), state, None, None, _fill_handler


def _reduce_typing_alias(alias: Any) -> Reduced:
    return type(alias), (alias.__forward_arg__,)


def _refuse(obj: object) -> Reduced:
    raise TypeError("it belongs to the process that made it")


# By the module and name of a class or any of its bases, so that nothing is imported to look.
_BY_CLASS: dict[str, Reducer] = {
    "builtins.builtin_function_or_method": _reduce_builtin,
    "builtins.classmethod": lambda m: with_attributes(type(m), (m.__func__,), dict(vars(m))),
    "builtins.staticmethod": lambda m: with_attributes(type(m), (m.__func__,), dict(vars(m))),
    "builtins.cell": _reduce_variable,
    "builtins.code": lambda code: (marshal.loads, (marshal.dumps(code),)),
    "builtins.dict_keys": lambda view: (_new_view, (view.mapping, "keys")),
    "builtins.dict_values": lambda view: (_new_view, (view.mapping, "values")),
    "builtins.dict_items": lambda view: (_new_view, (view.mapping, "items")),
    "builtins.mappingproxy": lambda proxy: (_new_proxy, (gc.get_referents(proxy)[0],)),
    "builtins.method": reduce_method,
    "builtins.property": _reduce_property,
    "builtins.BaseException": reduce_exception,
    "_io._TextIOBase": reduce_stream,
    "_struct.Struct": lambda layout: (type(layout), (layout.format,)),
    "_thread.lock": lambda _: (_thread.allocate_lock, ()),
    "_thread.RLock": lambda _: (threading.RLock, ()),
    "_thread._local": lambda local: with_attributes(
        _thread._local.__new__, (type(local),), dict(vars(local))
    ),
    "annotationlib.ForwardRef": annotations.reduce_reference,
    "functools.partialmethod": by_attributes,
    "threading.Condition": _reduce_condition,
    "logging.Handler": _reduce_handler,
    "typing.ForwardRef": _reduce_typing_alias,
    "weakref.CallableProxyType": _reduce_weak_proxy,
    "weakref.ProxyType": _reduce_weak_proxy,
    "weakref.ReferenceType": _reduce_weak_reference,
    "weakref.WeakKeyDictionary": lambda weak: (_new_weak, (type(weak), list(weak.items()))),
    "weakref.WeakValueDictionary": lambda weak: (_new_weak, (type(weak), list(weak.items()))),
    "xspawn._stored.Unsendable": lambda stand_in: (
        Unsendable,
        (message_of(stand_in),),
    ),
    **dict.fromkeys(
        (
            "asyncio.events.AbstractEventLoop",
            "concurrent.futures._base.Executor",
            "IPython.core.interactiveshell.InteractiveShell",
            "multiprocessing.pool.ApplyResult",
            "multiprocessing.pool.Pool",
            "multiprocessing.process.BaseProcess",
            "multiprocessing.managers.BaseManager",
            "socket.socket",
            "subprocess.Popen",
            "threading.Thread",
        ),
        _refuse,
    ),
}


# By the function that rebuilds an object: what `explain` says of it, given that one's arguments.
remarks: dict[object, Callable[..., str]] = {
    _thread.allocate_lock: lambda: "a thread lock arrives new and unlocked",
    threading.RLock: lambda: "a thread lock arrives new and unlocked",
}


def remark_on(reduced: Reduced) -> str:
    return remarks[reduced[0]](*reduced[1]) if reduced[0] in remarks else ""


# These keep more of an object than its own pickling does, and have no effects.
_fuller: set[Reducer] = set()


def register(class_name: str, reducer: Reducer, is_fuller: bool = False) -> None:
    _BY_CLASS[class_name] = reducer
    if is_fuller:
        _fuller.add(reducer)


def fuller_reducer_for(cls: type) -> Reducer | None:
    return reducer if (reducer := reducer_for(cls)) in _fuller else None


def reducer_for(cls: type) -> Reducer | None:
    names = (f"{base.__module__}.{base.__qualname__}" for base in cls.__mro__)
    return next((_BY_CLASS[name] for name in names if name in _BY_CLASS), None)


def is_pickled_plainly(cls: type) -> bool:
    """Tell whether all that pickle takes of an instance is its attributes."""
    return (
        holds_only_attributes(cls)
        and not any(hook in vars(base) for base in cls.__mro__[:-1] for hook in HOOKS)
        and cls not in copyreg.dispatch_table
        and reducer_for(cls) is None
    )
