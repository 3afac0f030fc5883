"""How objects that plain pickle refuses, or would get wrong, are taken apart."""

import _thread
import contextlib
import copyreg
import gc
import io
import marshal
import sys
import threading
import types
import weakref
from _queue import Empty, SimpleQueue
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from xspawn._os.this import system
from xspawn._stored import stored
from xspawn._transfer.model import annotations
from xspawn._transfer.model.classes import holds_only_attributes, native
from xspawn._transfer.model.unsendable import Unsendable, message_of
from xspawn._transfer.values import library_objects

if TYPE_CHECKING:
    import logging
    from typing import ForwardRef

Reduced = library_objects.Reduced
Reducer = Callable[[Any], Reduced | None]
HOOKS = "__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs__", "__getnewargs_ex__"


class Ready:
    """A wrapper that pickles as the reduction that it was given."""

    def __init__(self, reduced: Reduced) -> None:
        self._reduced = reduced

    def __reduce__(self) -> Reduced:
        return self._reduced


@stored
def _new_method(function: Callable[..., object], receiver: object) -> types.MethodType:
    return types.MethodType(function, receiver)


@stored
def _attribute_of(obj: object, name: str) -> object:
    """Return an attribute. A stand-in is its own attribute, so a method fails only when used."""
    return obj if type(obj) is Unsendable else getattr(obj, name)


attribute_of = _attribute_of


@stored
def _new_proxy(mapping: dict[object, object]) -> object:
    return types.MappingProxyType(mapping)


@stored
def _set_attributes(obj: object, state: dict[str, object]) -> None:
    vars(obj).update(state)


def with_attributes(
    make: Callable[..., object], args: tuple[object, ...], state: dict[str, object]
) -> Reduced:
    """Return a reduction that calls `make`, and puts `state` straight into the `__dict__`."""
    return make, args, state or None, None, None, _set_attributes


def by_attributes(obj: object) -> Reduced:
    """Reduce an instance of a Python class as if that had no hooks of pickle's."""
    return with_attributes(object.__new__, (type(obj),), dict(vars(obj)))


def reduce_method(method: types.MethodType) -> Reduced | None:
    """Reduce a bound method to its function and object, unless pickle's look-up by name is safe."""
    # By name, a worker would find the class's present method, which may be another function.
    home = getattr(method.__func__, "__globals__", {}).get("__name__")
    name = getattr(method.__func__, "__name__", "")
    is_python = type(method.__func__) is types.FunctionType
    if home == "__main__" or (is_python and getattr(method.__self__, name, None) != method):
        return _new_method, (method.__func__, method.__self__)
    return None


def _reduce_property(obj: property) -> Reduced:
    state = getattr(obj, "__dict__", {})
    args = type(obj), obj.fget, obj.fset, obj.fdel, obj.__doc__
    return with_attributes(_new_property, args, state)


@stored
def _new_property(cls: type[property], *parts: Any) -> property:
    made = property.__new__(cls)
    property.__init__(made, *parts)
    return made


@stored
def _fill_variable(variable: types.CellType, content: list[object]) -> None:
    """Fill a closure's cell. `content` has one item, or none for an empty cell."""
    for value in content:
        variable.cell_contents = value


def _reduce_variable(variable: types.CellType) -> Reduced:
    """Reduce a closure's cell that is held as a value, as by a NamedTuple's namespace."""
    return types.CellType, (), gc.get_referents(variable), None, None, _fill_variable


@stored
def _new_weak(cls: Callable[[object], object], content: object) -> object:
    return cls(content)


@stored
def _dead_reference() -> object:
    return weakref.ref(set())


def _reduce_weak_reference(reference: weakref.ref[object]) -> Reduced:
    target = reference()
    return (_dead_reference, ()) if target is None else (type(reference), (target,))


def _reduce_weak_proxy(proxy: object) -> Reduced:
    """Reduce a weak proxy to a new proxy of its referent.

    pickle would ask the proxy for a reduction, and so make a second copy of the referent. Only a
    bound method shows which object that is.
    """
    method: Any = proxy.__subclasshook__ if isinstance(proxy, type) else proxy.__sizeof__
    return weakref.proxy, (method.__self__,)


@stored
def _new_condition(cls: type[threading.Condition]) -> threading.Condition:
    return cls.__new__(cls)


def _reduce_condition(condition: Any) -> Reduced:
    """Make a condition anew around its lock.

    Its waiters are the notebook's threads, and its methods are bound to the old lock.
    """
    set_lock = threading.Condition.__init__
    return _new_condition, (type(condition),), condition._lock, None, None, set_lock


def waiting_in(queue: "SimpleQueue[object]") -> list[object]:
    """List the items of a SimpleQueue without taking them, which its methods cannot do."""
    with_class, count = gc.get_referents(queue), SimpleQueue.qsize(queue)
    # The queue's class comes last. Before Python 3.13 the items are at the end of one list.
    items: list[object] = with_class[:-1] if sys.version_info >= (3, 13) else with_class[-2]
    return items[len(items) - count :]


@stored
def _refill_queue(queue: "SimpleQueue[object]", items: list[object]) -> None:
    with contextlib.suppress(Empty):
        while True:
            SimpleQueue.get_nowait(queue)
    for item in items:
        SimpleQueue.put(queue, item)


refill_queue = _refill_queue


def _reduce_queue(queue: "SimpleQueue[object]") -> Reduced | None:
    if type(queue) is not SimpleQueue:
        return None
    return SimpleQueue, (), waiting_in(queue), None, None, _refill_queue


@stored
def _new_view(mapping: dict[object, object], which: str) -> object:
    return getattr(mapping, which)()


@stored
def _new_exception(cls: type[BaseException], args: tuple[object, ...]) -> BaseException:
    error: BaseException = native(cls, "__new__")(cls, *args)
    native(cls, "__init__")(error, *args)
    return error


def reduce_exception(error: BaseException) -> Reduced | None:
    """Reduce an exception so that its constructor does not run again.

    pickle would call the constructor with `args`, and few constructors written in Python take
    those. Return None if the class has its own pickling or a native constructor.
    """
    cls = type(error)
    has_own_reduce = cls.__reduce__ is not native(cls, "__reduce__")
    if has_own_reduce or cls.__reduce_ex__ is not object.__reduce_ex__:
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
    attributes = state[0] if state else {}
    return _new_exception, (cls, args), {**attributes, **slots}, None, None, _fill_exception


@stored
def _fill_exception(error: BaseException, state: dict[str, object]) -> None:
    for name, value in state.items():
        object.__setattr__(error, name, value)


@stored
def _new_handler(cls: "type[logging.Handler]", is_bare: bool = False) -> object:
    handler = cls.__new__(cls)
    if not is_bare:  # Formats 1 and 2 have no `_fill_handler`.
        sys.modules["logging"].Handler.__init__(handler)
    return handler


@stored
def _fill_handler(handler: object, state: dict[str, object]) -> None:
    """Initialise a logging handler, and give it its attributes.

    Initialising registers the handler with logging. That must wait until the state is loaded,
    because a library's import may flush all handlers.
    """
    sys.modules["logging"].Handler.__init__(handler)
    vars(handler).update(state)


def _reduce_handler(handler: object) -> Reduced:
    state = {name: value for name, value in vars(handler).items() if name != "lock"}
    if "baseFilename" in state:
        # The worker opens the file again at its first use, and does not empty it.
        # The handler here must then append too, or it would overwrite the workers' lines.
        if state.get("mode") == "w" and type(stream := state.get("stream")) is io.TextIOWrapper:
            with contextlib.suppress(OSError, ValueError):  # The file may be closed or gone.
                system.keep_appending(stream.fileno())
        state.update(stream=None, mode="a", _closed=False, _builtin_open=open)
    if isinstance(handler, getattr(sys.modules.get("logging.handlers"), "BufferingHandler", ())):
        state["buffer"] = []  # The records that wait there are the owner's to write.
    return _new_handler, (type(handler), True), state, None, None, _fill_handler


def _reduce_typing_alias(alias: "ForwardRef") -> Reduced:
    return type(alias), (alias.__forward_arg__,)


def _reduce_method_wrapper(
    wrapper: "classmethod[object, ..., object] | staticmethod[..., object]",
) -> Reduced:
    """Reduce a classmethod or a staticmethod."""
    return with_attributes(type(wrapper), (wrapper.__func__,), dict(vars(wrapper)))


def _reduce_thread_local(local: _thread._local) -> Reduced:
    """Send the attributes that this thread sees."""
    return with_attributes(_thread._local.__new__, (type(local),), dict(vars(local)))


def refuse(obj: object) -> Reduced:
    raise TypeError("it belongs to the process that made it")


# The key is the full name of a class, and the reducer serves its subclasses too. A name, unlike the
# class itself, needs no import.
_BY_CLASS: dict[str, Reducer] = {
    "builtins.builtin_function_or_method": library_objects.reduce_builtin,
    "builtins.classmethod": _reduce_method_wrapper,
    "builtins.staticmethod": _reduce_method_wrapper,
    "builtins.cell": _reduce_variable,
    "builtins.code": lambda code: (marshal.loads, (marshal.dumps(code),)),
    "builtins.dict_keys": lambda view: (_new_view, (view.mapping, "keys")),
    "builtins.dict_values": lambda view: (_new_view, (view.mapping, "values")),
    "builtins.dict_items": lambda view: (_new_view, (view.mapping, "items")),
    "builtins.mappingproxy": lambda proxy: (_new_proxy, (gc.get_referents(proxy)[0],)),
    "builtins.method": reduce_method,
    "builtins.property": _reduce_property,
    "builtins.BaseException": reduce_exception,
    "_io._TextIOBase": library_objects.reduce_stream,
    "_queue.SimpleQueue": _reduce_queue,
    "_struct.Struct": lambda layout: (type(layout), (layout.format,)),
    "_thread.lock": lambda _: (_thread.allocate_lock, ()),
    "_thread.RLock": lambda _: (threading.RLock, ()),
    "_thread._local": _reduce_thread_local,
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
    "xspawn._stored.Unsendable": lambda stand_in: (Unsendable, (message_of(stand_in),)),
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
        refuse,
    ),
}


# The key is a function that rebuilds an object. The value takes that function's arguments, and
# returns what `explain` says about the object.
remarks: dict[object, Callable[..., str]] = {
    _thread.allocate_lock: lambda: "a thread lock arrives new and unlocked",
    threading.RLock: lambda: "a thread lock arrives new and unlocked",
}


def remark_on(reduced: Reduced) -> str:
    """Return what `explain` says about an object with this reduction, or an empty string."""
    remark = remarks.get(reduced[0])
    return remark(*reduced[1]) if remark else ""


# These reducers keep more of an object than its own pickling does, and have no side effects.
_fuller: set[Reducer] = set()


def register(class_name: str, reducer: Reducer, is_fuller: bool = False) -> None:
    """Register the reducer for a class and its subclasses.

    Set `is_fuller` if the reducer keeps more than the class's own pickling and has no side effects.
    Fingerprints then use it too.
    """
    _BY_CLASS[class_name] = reducer
    if is_fuller:
        _fuller.add(reducer)


def fuller_reducer_for(cls: type) -> Reducer | None:
    return reducer if (reducer := reducer_for(cls)) in _fuller else None


def reducer_for(cls: type) -> Reducer | None:
    """Return the reducer of a class or of its nearest base that has one, or None."""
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
