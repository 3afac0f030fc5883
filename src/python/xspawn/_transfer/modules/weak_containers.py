"""The entries of a WeakKeyDictionary, WeakValueDictionary or WeakSet inside a module.

An entry travels as a key and a value, one of which is a weak reference. A set's members are keys.
The reference is followed only when it is packed, so that a place keeps no entry's object alive.
"""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

Pair = tuple[object, object]


def all_entries(container: object) -> list[Pair]:
    """List what a container holds, as the tracker reports it."""
    references = vars(container)["data"].copy()  # The garbage collector may change it.
    if isinstance(references, set):
        return list(enumerate(references))
    return list(references.items())


def _own_reference(target: object) -> weakref.ref[object]:
    """Make a weak reference that no other place has, as it would have one without a callback.

    A fork would be told to use its own copy of an object that two places share.
    """
    return weakref.ref(target, id)


def to_send(container: object, entries: Iterable[tuple[Any, Any]]) -> Iterator[Pair]:
    """Make entries that can be pickled, and leave out those whose object has been freed."""
    for key, value in entries:
        is_key_weak = isinstance(container, weakref.WeakKeyDictionary)
        if (target := key() if is_key_weak else value()) is None:
            continue
        if isinstance(container, weakref.WeakValueDictionary):
            yield key, _own_reference(target)
        else:
            yield _own_reference(target), value if is_key_weak else None


def resolved(container: object, flat: Sequence[Any]) -> Iterator[Pair]:
    """Follow the weak references in entries that `to_send` has made, given as one sequence."""
    is_value_weak = isinstance(container, weakref.WeakValueDictionary)
    for key, value in zip(flat[::2], flat[1::2], strict=True):
        if (target := value() if is_value_weak else key()) is not None:
            yield (key, target) if is_value_weak else (target, value)


def replace(container: Any, gone: Iterable[object] | None, pairs: Iterable[Pair]) -> None:
    """Remove some keys, or all for None, and then add entries. No hook of a subclass runs."""
    if isinstance(container, weakref.WeakSet):
        for key in list(container) if gone is None else gone:
            weakref.WeakSet.discard(container, key)
        for key, _ in pairs:
            weakref.WeakSet.add(container, key)
        return
    base: Any = weakref.WeakValueDictionary
    if isinstance(container, weakref.WeakKeyDictionary):
        base = weakref.WeakKeyDictionary
    for key in list(base.keys(container)) if gone is None else gone:
        base.pop(container, key, None)
    for key, value in pairs:
        base.__setitem__(container, key, value)
