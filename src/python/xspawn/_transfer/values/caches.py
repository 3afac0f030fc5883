"""The entries of a functools.lru_cache, as calls that another process can put in its own."""

import functools
import types
from typing import Any, NamedTuple

from xspawn import _core
from xspawn._base import imports
from xspawn._transfer.model import paths


class CachedCall(NamedTuple):
    args: tuple[object, ...]
    kwargs: dict[str, object]
    result: object


@functools.cache
def keyword_mark() -> object:
    """Return the object that separates positional from keyword arguments in a cache's key."""
    probe: Any = functools.lru_cache(dict)
    probe(keyword=None)
    [(key, _)] = _core.cache_entries(probe)
    return key[0]


def call_of(key: object, result: object, is_typed: bool, separator: object) -> CachedCall:
    """Recover a call's arguments from its key. `separator` is the key's own `keyword_mark`."""
    if type(key) is not tuple:  # A lone str or int is its own key.
        return CachedCall((key,), {}, result)
    mark = next((at for at, each in enumerate(key) if each is separator), None)
    # A typed cache ends each key with the type of each argument.
    if mark is None:
        return CachedCall(key[: len(key) // 2] if is_typed else key, {}, result)
    rest = key[mark + 1 :]
    count = (len(rest) - mark) // 3 if is_typed else len(rest) // 2
    pairs = rest[: 2 * count]
    return CachedCall(key[:mark], dict(zip(pairs[::2], pairs[1::2], strict=True)), result)


def _can_recur(argument: object) -> bool:
    """Tell whether a call in another process could have an argument that equals this one."""
    cls = type(argument)
    is_code = issubclass(cls, (type, types.FunctionType, types.ModuleType))
    return argument is None or is_code or cls.__hash__ is not object.__hash__


def calls_in(cache: Any, tracker: _core.StateTracker) -> list[CachedCall]:
    """List a cache's entries, except a library's for arguments that are compared by identity.

    Those would make every worker carry the arguments, such as all the models that have been used.
    """
    is_typed, mark = cache.cache_parameters()["typed"], keyword_mark()
    calls = [call_of(key, result, is_typed, mark) for key, result in _core.cache_entries(cache)]
    if imports.is_users_module(paths.home_of(cache.__wrapped__)):
        return calls
    return [
        call
        for call in calls
        if all(_can_recur(x) or tracker.path_of(x) for x in (*call.args, *call.kwargs.values()))
    ]


def refill(cache: Any, calls: list[CachedCall]) -> None:
    """Give a cache these entries and no others, without calling its function."""
    results: list[object] = []

    def recall(*args: object, **kwargs: object) -> object:
        return results.pop()

    cache.cache_clear()
    function = _core.swap_cached_function(cache, cache.__wrapped__, recall)
    try:
        for call in calls:
            results[:] = [call.result]
            cache(*call.args, **call.kwargs)
    finally:
        _core.swap_cached_function(cache, recall, function)


def set_result(cache: Any, key: object, result: object) -> None:
    """Give a cache another result for one of its keys, or a new entry."""
    is_typed, mark = cache.cache_parameters()["typed"], keyword_mark()
    results = dict(_core.cache_entries(cache)) | {key: result}
    refill(cache, [call_of(key, result, is_typed, mark) for key, result in results.items()])
