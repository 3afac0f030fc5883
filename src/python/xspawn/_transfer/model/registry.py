"""Records of definitions, and the uids by which all processes of a kernel know the same one."""

import collections
import enum
import gc
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, MutableMapping
from typing import TYPE_CHECKING, Any

from xspawn._os.this import system

if TYPE_CHECKING:
    from xspawn._transfer.definitions.packing import PackedValue
    from xspawn._transfer.receive.restore import ReceivedValue
    from xspawn._transfer.send.capture import Mentions

ABSENT: Any = object()
_IMMUTABLE = type(None), int, float, complex, str, bytes, tuple, frozenset, enum.Enum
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
    # Whether `read` gives copies, so that an equal one means that nothing has changed.
    is_summary = False
    keeps_values = True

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

    def locate(self, obj: object) -> tuple[Any, ...] | None:
        """How a receiver finds its own of an object in one of these bindings, if it has one."""
        return None

    def vouches_for(self, name: str) -> bool:
        """Tell whether `read` gives the same object again only if nothing in it has changed."""
        return False

    def is_argument(self, name: str) -> bool:
        """Whether what is in this binding keeps the meaning that multiprocessing gives it."""
        return False

    def cell_of(self, name: str) -> str:
        """If it knows better than the notebook does."""
        return ""

    def title(self, record: "Record", name: str) -> str:
        """The binding, as a user would write it."""
        return f"{record.name}.{name}"


class Sent:
    """What a sender remembers of a definition."""

    def __init__(self) -> None:
        self.mentions: Mentions | None = None
        self.skeleton: PackedValue | None = None
        # By name, the address last seen and how often the name has been bound.
        self.addresses: dict[str, tuple[int, int]] = {}
        # What was sent, so that no other object gets its address unnoticed.
        self.pins: dict[str, object] = {}
        self._bound_again: set[str] = set()

    def note_binding(self, name: str) -> None:
        """Hear that a name is being bound, perhaps to the object that it has."""
        if name in self.addresses:
            self._bound_again.add(name)

    def epoch(self, name: str, value: object) -> int:
        """Return a number that grows whenever the name is bound again.

        To bind the very same mutable object again, as `model = model.eval()` does, is no change.
        """
        address, count = self.addresses.get(name, (0, 0))
        pin = self.pins.get(name)
        is_other = address != id(value) or (type(pin) is _WeakPin and pin() is not value)
        if is_other or (name in self._bound_again and issubclass(type(value), _IMMUTABLE)):
            count += 1
            self.addresses[name] = id(value), count
        if is_other:
            self.pins.pop(name, None)
        self._bound_again.discard(name)
        return count


class Received:
    """What a receiver remembers of a definition."""

    def __init__(self, keeps_values: bool) -> None:
        self.applied: MutableMapping[str, ReceivedValue] = (
            {} if keeps_values else weakref.WeakValueDictionary()
        )
        self.kept: object = None  # The object, until the kernel's has died.
        self.fresh_in = 0  # The cell whose values it was last given.
        self.fetched_for: object = None


class Record:
    """The identity of one definition, by which all processes of a kernel know it."""

    def __init__(self, uid: str, kind: Kind, target: Callable[[], Any], name: str) -> None:
        self.uid = uid
        self.kind = kind
        self.target = target
        self.name = name
        # Whether the kernel can be asked for it, so that the uid alone is enough to send.
        self.rooted = False
        self.place: tuple[str, int] | None = None  # A line of a class's source.
        self.code: object = None  # The code object that a function had when it was recorded.
        self.variables: list[Record] = []
        self.sent = Sent()
        self.received = Received(kind.keeps_values)

    def pin(self, name: str, value: object, is_small: bool) -> None:
        """Keep a binding's address from being reused. A large value must stay free to go."""
        pins = self.sent.pins
        if name not in pins:
            try:
                pins[name] = _WeakPin(value)
            except TypeError:
                if is_small:
                    pins[name] = value
                    _pinning.add(self)


class _WeakPin(weakref.ref[Any]):
    __slots__ = ()


# Held while capturing or restoring.
lock = threading.RLock()
by_uid: weakref.WeakValueDictionary[str, Record] = weakref.WeakValueDictionary()
_by_address: weakref.WeakValueDictionary[int, Record] = weakref.WeakValueDictionary()
_living: dict[str, Record] = {}
_pinning: weakref.WeakSet[Record] = weakref.WeakSet()
dead: collections.deque[str] = collections.deque(maxlen=256)  # The uids of rooted ones.
# By name: for the last two cells that sent such a definition as a mere uid, what they sent.
_lent: dict[str, collections.deque[tuple[int, dict[str, object]]]] = {}
_numbers = itertools.count()
_origin = os.urandom(6).hex()


def _after_fork() -> None:
    global _origin
    _origin = os.urandom(6).hex()
    lock._at_fork_reinit()  # type: ignore[attr-defined]


system.after_fork(_after_fork)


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
    living, died = _living, dead

    def on_death(_: object) -> None:
        if (record := living.pop(key, None)) and record.rooted:
            died.append(key)

    try:
        finder = target or weakref.ref(obj, on_death)
    except TypeError:
        finder = lambda: obj  # noqa: E731
    record = by_uid[key] = _by_address[id(obj)] = Record(key, kind, finder, name)
    if target is None:
        _living[key] = record
    return record


def forget_all() -> None:
    """Let go of every value that was received, for a worker that is about to end."""
    for record in list(by_uid.values()):
        record.received.applied.clear()


def check_pins(keep: Record | None) -> None:
    """Note what has been rebound, and let go of what is pinned in any record but this one."""
    for record in list(_pinning):
        if (obj := record.target()) is not None:
            for name in [
                name for name, pin in record.sent.pins.items() if type(pin) is not _WeakPin
            ]:
                record.sent.epoch(name, record.kind.read(obj, name))
                if record is not keep:
                    record.sent.pins.pop(name, None)
        if record is not keep:
            _pinning.discard(record)


def lend(record: Record, cell: int) -> None:
    """Keep it for whoever takes its uid from a queue."""
    loans = _lent.setdefault(record.name, collections.deque(maxlen=2))
    if not loans or loans[-1][0] != cell:
        loans.append((cell, {}))
    loans[-1][1][record.uid] = record.target()


def release(uids: Iterable[str]) -> None:
    """For a worker: the kernel no longer has these."""
    records = [record for uid in uids if (record := by_uid.get(uid)) and record.rooted]
    for record in records:
        record.rooted, record.received.kept = False, None
        record.received.applied.clear()
        for variable in record.variables:
            variable.received.applied.clear()
    if records:
        gc.collect()
