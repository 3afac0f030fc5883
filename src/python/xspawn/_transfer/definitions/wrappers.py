"""The kinds of definition that functools makes around a callable: caches and dispatchers."""

import functools
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from xspawn import _core
from xspawn._stored import stored
from xspawn._transfer.definitions import cached_calls
from xspawn._transfer.definitions.attributes import WithAttributes
from xspawn._transfer.model.registry import Recipe, Record

if TYPE_CHECKING:
    from xspawn._transfer.definitions.packed import PackedValue

CLEARINGS, ENTRIES = "(clearings)", "(entries)"


def _wraps_function(wrapper: Any) -> bool:
    """Tell whether a wrapper's skeleton can be made around what it wraps.

    Any other callable is a value and has to be a binding. It may well lead back to its wrapper, as
    the method in `self.get = functools.cache(self._get)` does.
    """
    return type(wrapper.__wrapped__) is types.FunctionType


class _Wrapper(WithAttributes):
    def names(self, obj: Any) -> list[str]:
        names = super().names(obj)
        return names if _wraps_function(obj) else [*names, "__wrapped__"]


@stored
def _new_cached(function: Callable[..., object], maxsize: int | None, typed: bool) -> object:
    return functools.lru_cache(maxsize, typed)(function)


class Cached(_Wrapper):
    """The kind of a functools.lru_cache. Only capture.py adds the binding with its entries.

    Once the cache has been cleared, the number of its clearings is a binding too. A live worker
    thus empties its own cache whenever the notebook does.
    """

    made_anew = ("cache_parameters", "__wrapped__")

    def recipe(self, obj: "functools._lru_cache_wrapper[object]") -> Recipe:
        parameters = obj.cache_parameters()
        function = obj.__wrapped__ if _wraps_function(obj) else functools.partial(id)
        return _new_cached, (function, parameters["maxsize"], parameters["typed"])

    def names(self, obj: Any) -> list[str]:
        names = super().names(obj)
        return [*names, CLEARINGS] if _core.clearings_of(obj) else names

    def read(self, obj: Any, name: str) -> object:
        if name == ENTRIES:
            return cached_calls.taken_from(obj)
        return _core.clearings_of(obj) if name == CLEARINGS else super().read(obj, name)

    def write(self, obj: Any, name: str, value: object) -> None:
        if name == CLEARINGS:
            type(obj).cache_clear(obj)
        elif name == ENTRIES:
            cached_calls.give(obj, value)
        else:
            if name == "__wrapped__":
                _core.swap_cached_function(obj, obj.__wrapped__, value)
            super().write(obj, name, value)

    def thin_out(self, name: str, value: Any, pack: Callable[[object], "PackedValue"]) -> bool:
        return name == ENTRIES and cached_calls.drop_unsendable(value, pack)

    def title(self, record: Record, name: str) -> str:
        return f"{record.name}(…)" if name == ENTRIES else super().title(record, name)


@stored
def _new_dispatcher(*titles: str) -> object:
    """Make a dispatcher that has yet to get even its first overload."""
    made: Any = functools.singledispatch(functools.partial(id))
    made.__name__, made.__qualname__, made.__module__, made.__doc__ = titles
    return made


class Dispatcher(_Wrapper):
    """The kind of a functools.singledispatch function.

    A receiver registers the overloads again, which also clears the dispatcher's cache.
    """

    volatile = True
    made_anew = ("register", "dispatch", "_clear_cache", "__wrapped__")

    def recipe(self, obj: Any) -> Recipe:
        if _wraps_function(obj):
            return functools.singledispatch, (obj.__wrapped__,)
        return _new_dispatcher, (obj.__name__, obj.__qualname__, obj.__module__, obj.__doc__)

    def read(self, obj: Any, name: str) -> object:
        return list(obj.registry.items()) if name == "registry" else super().read(obj, name)

    def write(self, obj: Any, name: str, value: Any) -> None:
        if name != "registry":
            super().write(obj, name, value)
            return
        for accepted, overload in value:
            obj.register(accepted, overload)
