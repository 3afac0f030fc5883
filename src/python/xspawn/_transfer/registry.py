"""Records of definitions, and the uids by which all processes of a kernel know the same one."""

import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from xspawn._transfer.capture import Mentions
    from xspawn._transfer.packing import PackedValue
    from xspawn._transfer.restore import ReceivedValue

ABSENT: Any = object()
Recipe = tuple[Callable[..., Any], tuple[Any, ...]]


class Kind:
    """How one sort of definition is rebuilt: an empty skeleton first, then its bindings by name.

    A binding is anything that the notebook can change later: a global, a class attribute, a
    function's defaults, a closure's free variable.
    """

    # Whether `read` makes a new object each time, so that only its content can show a change.
    volatile = False
    # Whether `write` takes a function that loads the value, to call when it is needed.
    lazy = False

    def recipe(self, obj: Any) -> Recipe:
        raise NotImplementedError

    def names(self, obj: Any) -> Iterable[str] | None:
        """All its bindings, or None if only those that code mentions are to be sent."""
        return ()

    def read(self, obj: Any, name: str) -> Any:
        raise NotImplementedError

    def write(self, obj: Any, name: str, value: Any) -> None:
        """Bind the name, or unbind it if the value is ABSENT."""
        raise NotImplementedError

    def finish(self, obj: Any) -> None:
        """Called once, when a rebuilt object has its bindings."""

    def title(self, record: "Record", name: str) -> str:
        """The binding, as a user would write it."""
        return f"{record.name}.{name}"


class Record:
    """What this process knows about one definition."""

    def __init__(self, uid: str, kind: Kind, target: Callable[[], Any], name: str) -> None:
        self.uid = uid
        self.kind = kind
        self.target = target
        self.name = name
        # Whether the kernel keeps it for good, so that the uid alone is enough to send.
        self.rooted = False
        self.place: tuple[str, int] | None = None  # A line of a class's source.
        self.code: object = None  # The code object that a function had when it was recorded.
        self.mentions: Mentions | None = None
        self.variables: list[Record] = []
        # As a sender: by name, the address last seen and how often another object was bound.
        self.addresses: dict[str, tuple[int, int]] = {}
        self.skeleton: PackedValue | None = None
        # As a receiver.
        self.applied: dict[str, ReceivedValue] = {}
        self.fresh_in = 0  # The cell whose values it was last given.
        self.fetched_for: object = None

    def epoch(self, name: str, value: object) -> int:
        address, count = self.addresses.get(name, (0, 0))
        if address != id(value):
            count += 1
            self.addresses[name] = id(value), count
        return count


# Held while capturing or restoring.
lock = threading.RLock()
by_uid: weakref.WeakValueDictionary[str, Record] = weakref.WeakValueDictionary()
_by_address: weakref.WeakValueDictionary[int, Record] = weakref.WeakValueDictionary()
_living: dict[str, Record] = {}
_numbers = itertools.count()
_origin = os.urandom(6).hex()


def _after_fork() -> None:
    global _origin
    _origin = os.urandom(6).hex()
    lock._at_fork_reinit()  # type: ignore[attr-defined]


os.register_at_fork(after_in_child=_after_fork)


def find(obj: object) -> Record | None:
    record = _by_address.get(id(obj))
    return record if record is not None and record.target() is obj else None


def add(
    obj: object,
    kind: Kind,
    name: str,
    uid: str | None = None,
    target: Callable[[], Any] | None = None,
) -> Record:
    """Record `obj`. With a `target` that finds the object, the caller keeps the record alive."""
    key = uid or f"{_origin}.{next(_numbers)}"
    living = _living
    try:
        finder = target or weakref.ref(obj, lambda _: living.pop(key, None))
    except TypeError:
        finder = lambda: obj  # noqa: E731
    record = by_uid[key] = _by_address[id(obj)] = Record(key, kind, finder, name)
    if target is None:
        _living[key] = record
    return record


def forget_all() -> None:
    """Let go of every value that was received, for a worker that is about to end."""
    for record in list(by_uid.values()):
        record.applied.clear()


def root(record: Record) -> None:
    obj = record.target()
    record.rooted = True
    record.target = lambda: obj
