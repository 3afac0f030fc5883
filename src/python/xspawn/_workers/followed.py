"""The names that objects living in a worker may use, although no later call reaches them.

A model that a rank, a pool's initializer or a manager has made goes on calling the notebook's
helpers. The owner cannot see such objects, so it remembers what the code that it sent has named.
"""

import contextlib
import inspect
import sys
import weakref
from collections.abc import Collection, Iterator
from typing import Any

from xspawn import _core
from xspawn._transfer.definitions import kinds
from xspawn._transfer.definitions.packed import is_atom
from xspawn._transfer.model import registry
from xspawn._transfer.model.classes import CLASS
from xspawn._transfer.model.manifest import Key
from xspawn._transfer.model.registry import ABSENT, Record

_MOST_SEEN = 10_000  # A loop may make a new lambda for each call.


def _value_of(key: Key) -> object:
    """Return the value that a binding has now, or ABSENT if it or its holder has gone."""
    uid, name = key
    record = registry.by_uid.get(uid)
    holder = record.target() if record else None
    return ABSENT if record is None or holder is None else record.kind.read(holder, name)


class _Mark:
    """The identity of a name's value, recorded without keeping a large value alive."""

    def __init__(self, value: object) -> None:
        self._address = id(value), id(type(value))
        # An atom is kept alive, so that no other value can get its address.
        self._atom = value if is_atom(value) else None
        self._reference = weakref.ref(value) if type(value).__weakrefoffset__ else None

    def is_of(self, value: object) -> bool:
        is_alive = self._reference is None or self._reference() is value
        return is_alive and self._address == (id(value), id(type(value)))


class Followed:
    """The names that one set of workers may still use, and which of them have been bound again.

    With `checks_contents`, each hand-over looks at all these names, and so finds a change in place
    too. Otherwise a name costs nothing until the notebook binds it again.
    """

    def __init__(self, checks_contents: bool = False) -> None:
        self.checks_contents = checks_contents
        self._marks: dict[Key, _Mark] = {}
        self._rebound: dict[Key, None] = {}
        self._seen: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._marks)

    def note(self, uids: Collection[str], only_classes: bool = False) -> None:
        """Follow the names that these definitions use, now that the worker has them.

        With `only_classes`, a plain function is assumed to be of no further use once its call has
        returned.
        """
        for uid in {*uids} - self._seen:
            if (record := registry.by_uid.get(uid)) and (obj := record.target()) is not None:
                for key in self._named_by(record, obj, only_classes):
                    if key not in self._marks:
                        self._marks[key] = _Mark(_value_of(key))
        if len(self._seen) > _MOST_SEEN:
            self._seen.clear()
        self._seen.update(uids)

    def _named_by(self, record: Record, obj: Any, only_classes: bool) -> list[Key]:
        """Return the bindings to follow: a class's attributes, or a function's globals."""
        if record.kind is CLASS:
            return [(record.uid, name) for name in CLASS.names(obj) if not name.startswith("(")]
        if record.kind is not kinds.FUNCTION:
            return []
        if obj.__globals__ is not vars(sys.modules["__main__"]):
            return []
        is_cell = not obj.__code__.co_flags & inspect.CO_NEWLOCALS
        if is_cell or (only_classes and "." not in obj.__qualname__):
            return []
        main = kinds.namespace_record(obj.__globals__)
        return [
            (main.uid, name)
            for name in _core.Mentions(obj.__code__).globals
            if name in obj.__globals__
        ]

    def has_news(self, sent_anyway: Collection[Key] = ()) -> bool:
        """Tell whether any name has been bound again since the last call, and make those roots."""
        has_found = False
        for key in [key for key in self._marks if key not in sent_anyway]:
            mark, value = self._marks[key], _value_of(key)
            uid, _ = key
            if uid not in registry.by_uid:
                del self._marks[key]
                self._rebound.pop(key, None)
            elif value is not ABSENT and not mark.is_of(value):
                self._marks[key], has_found = _Mark(value), True
                self._rebound[key] = None
        return has_found

    @contextlib.contextmanager
    def roots(self) -> Iterator[list[Key]]:
        """Yield the bindings that a hand-over is to add. A deleted name stays in the worker."""
        keys = list(self._marks if self.checks_contents else self._rebound)
        # The garbage collector must not take a redefined class in the middle of the capture.
        held = [
            (record, record.target()) for uid, _ in keys if (record := registry.by_uid.get(uid))
        ]
        yield [key for key in keys if _value_of(key) is not ABSENT]
        del held
