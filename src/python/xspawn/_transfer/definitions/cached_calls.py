"""The entries of the caches that cells have defined, for a worker that takes the place of a fork.

A cache's entries are listed once in a statement, and again for each exact hand-over. A loop of
`submit` thus sees one list, which a sender checks as it does any other value.
"""

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from xspawn import _core
from xspawn._base import notices
from xspawn._transfer.model import unsendable
from xspawn._transfer.model.registry import ABSENT
from xspawn._transfer.values import caches

if TYPE_CHECKING:
    from xspawn._transfer.definitions.packed import PackedValue


class _Listing(NamedTuple):
    cache: object  # Holding it keeps its address from being reused.
    statement: int
    misses: int
    clearings: int
    # This travels. It has the type of a result that was left out or else "", the keys' mark, and
    # then each key and its result. That is far quicker to pack than a record for each call.
    entries: list[object]


_listings: dict[int, _Listing] = {}  # The keys are the addresses of caches.


def _has_any(entries: list[object]) -> bool:
    return len(entries) > 2 or bool(entries[0])


def take(cache: Any, statement: int, exact: bool) -> bool:
    """List a cache's entries if that is due, and tell whether there are any."""
    misses, clearings = type(cache).cache_info(cache).misses, _core.clearings_of(cache)
    known = _listings.get(id(cache))
    if known and known.clearings == clearings:
        is_due = known.misses != misses and (exact or known.statement != statement)
        if not is_due:
            return _has_any(known.entries)
    flat = itertools.chain.from_iterable(_core.cache_entries(cache))
    entries = ["", caches.keyword_mark(), *flat]
    _listings[id(cache)] = _Listing(cache, statement, misses, clearings, entries)
    return _has_any(entries)


def taken_from(cache: object) -> object:
    """Return the list that `take` has made for a cache, or ABSENT."""
    known = _listings.get(id(cache))
    return known.entries if known else ABSENT


def left_out_of(cache: object) -> str:
    """Return the type of a result that `drop_unsendable` has left out, or an empty string."""
    known = _listings.get(id(cache))
    return str(known.entries[0]) if known else ""


def drop_unsendable(entries: list[object], pack: Callable[[object], "PackedValue"]) -> bool:
    """Remove the entries that a worker had better compute again, and tell whether there were any.

    Only the function can give a worker a whole connection or client of its own. But to open a file
    for writing again would empty it, so such a file stays, and arrives as a stand-in.
    """
    left_out, mark, *flat = entries
    kept: list[object] = []
    for key, result in zip(flat[::2], flat[1::2], strict=True):
        packed = pack(result)
        if (packed.is_whole or packed.holds_written_file) and pack(key).is_whole:
            kept += key, result
        else:
            left_out = unsendable.type_name(result)
    entries[:] = left_out, mark, *kept
    return len(kept) < len(flat)


def release() -> None:
    _listings.clear()


def give(cache: Any, entries: object) -> None:
    """Fill a worker's cache, unless the worker has used it. Like a fork, it then keeps its own.

    `entries` is no list if they could not be sent or loaded.
    """
    if type(entries) is not list or type(cache).cache_info(cache).misses:
        return
    is_typed, (left_out, mark, *flat) = cache.cache_parameters()["typed"], entries
    pairs = zip(flat[::2], flat[1::2], strict=True)
    caches.refill(cache, [caches.call_of(key, result, is_typed, mark) for key, result in pairs])
    if left_out:
        name = getattr(cache, "__name__", "a cached function")
        notices.warn_once(
            f"cached {name}",
            f"a result of `{name}` (a {left_out}) cannot be sent, so each worker that needs it "
            "calls the function again and has one of its own.",
        )
