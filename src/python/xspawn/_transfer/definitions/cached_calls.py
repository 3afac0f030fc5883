"""The entries of the caches that cells have defined, for a worker that takes the place of a fork.

A cache's entries are listed once in a statement, and again for each exact hand-over. A loop of
`submit` thus sees one list, which a sender checks as it does any other value.
"""

from typing import Any, NamedTuple

from xspawn import _core
from xspawn._transfer.model.registry import ABSENT
from xspawn._transfer.values import caches


class _Listing(NamedTuple):
    cache: object  # Holding it keeps its address from being reused.
    statement: int
    misses: int
    clearings: int
    calls: list[tuple[object, ...]]  # Each is a CachedCall as a plain tuple.


_listings: dict[int, _Listing] = {}  # The keys are the addresses of caches.


def take(cache: Any, statement: int, exact: bool) -> bool:
    """List a cache's entries if that is due, and tell whether there are any."""
    misses, clearings = type(cache).cache_info(cache).misses, _core.clearings_of(cache)
    known = _listings.get(id(cache))
    if known and known.clearings == clearings:
        is_due = known.misses != misses and (exact or known.statement != statement)
        if not is_due:
            return bool(known.calls)
    calls = list(map(tuple, caches.all_calls_in(cache)))
    _listings[id(cache)] = _Listing(cache, statement, misses, clearings, calls)
    return bool(calls)


def taken_from(cache: object) -> object:
    """Return the list that `take` has made for a cache, or ABSENT."""
    known = _listings.get(id(cache))
    return known.calls if known else ABSENT


def release() -> None:
    _listings.clear()


def give(cache: Any, calls: object) -> None:
    """Fill a worker's cache, unless the worker has used it. Like a fork, it then keeps its own.

    `calls` is no list if the entries could not be sent or loaded.
    """
    if type(calls) is list and not type(cache).cache_info(cache).misses:
        caches.refill(cache, [caches.CachedCall(*call) for call in calls])
