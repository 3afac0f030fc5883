"""Records of definitions, and the uids by which all processes of a kernel know the same one."""

import collections
import enum
import gc
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, MutableMapping
from typing import TYPE_CHECKING, Any, NamedTuple

from xspawn._base import weak
from xspawn._os.this import system

if TYPE_CHECKING:
    from xspawn._transfer.definitions.packed import PackedValue
    from xspawn._transfer.receive.restore import ReceivedValue
    from xspawn._transfer.send.capture import Mentions

ABSENT: Any = object()  # This is the value of a binding that does not exist.
_IMMUTABLE = type(None), int, float, complex, str, bytes, tuple, frozenset, enum.Enum
# The function that makes a definition's skeleton, and its arguments.
Recipe = tuple[Callable[..., object], tuple[object, ...]]


class Kind:
    """The way to rebuild one sort of definition: an empty skeleton first, then its bindings.

    A binding is anything that the notebook can change later: a global, a class attribute, a
    function's defaults, a closure's free variable.
    """

    # Whether `read` makes a new object each time, so that only its content can show a change.
    volatile = False
    # Whether `write` takes a function that loads the value, to call when it is needed.
    lazy = False
    # Whether `read` gives copies, so that an equal one means that nothing has changed.
    is_summary = False
    # Whether a receiver keeps each value alive, even if no other value refers to it.
    keeps_values = True

    def recipe(self, obj: Any) -> Recipe:
        """Return the call that makes the definition's empty skeleton."""
        raise NotImplementedError

    def names(self, obj: Any) -> Iterable[str] | None:
        """List the definition's bindings, or return None to send only those that code mentions."""
        return ()

    def read(self, obj: Any, name: str) -> object:
        """Return a binding's value, or ABSENT."""
        raise NotImplementedError

    def write(self, obj: Any, name: str, value: Any) -> None:
        """Bind the name, or unbind it if the value is ABSENT."""
        raise NotImplementedError

    def locate(self, name: str, obj: object) -> tuple[object, ...] | None:
        """Reduce an object inside a binding to a look-up, if the receiver has its own of it."""
        return None

    def vouches_for(self, name: str) -> bool:
        """Tell whether `read` gives the same object again only if nothing in it has changed."""
        return False

    def thin_out(self, name: str, value: Any, pack: Callable[[object], "PackedValue"]) -> bool:
        """Take out of a binding that does not arrive whole what a receiver had better make anew.

        `pack` packs a part of it on trial. The result tells whether the value has changed.
        """
        return False

    def is_argument(self, name: str) -> bool:
        """Tell whether a binding holds arguments, which are pickled as multiprocessing would."""
        return False

    def cell_of(self, name: str) -> str:
        """Return the cell that made a binding, or "" to leave that question to the notebook."""
        return ""

    def title(self, record: "Record", name: str) -> str:
        """Spell a binding as a user would write it."""
        return f"{record.name}.{name}"


class Sent:
    """The state that a sender keeps for one definition."""

    def __init__(self) -> None:
        self.mentions: Mentions | None = None
        self.skeleton: PackedValue | None = None
        self.named_bases: tuple[bool, ...] = ()  # Which bases the skeleton refers to by name.
        # For each name: the address of the value last seen, and how often the name was bound.
        self.addresses: dict[str, tuple[int, int]] = {}
        # References to the values that were sent, so that no other object gets such an address
        # unnoticed.
        self.pins: dict[str, object] = {}
        self._bound_again: set[str] = set()

    def note_binding(self, name: str) -> None:
        """Record that a name is being bound, perhaps to the object that it already has."""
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
    """The state that a receiver keeps for one definition."""

    def __init__(self, keeps_values: bool) -> None:
        self.applied: MutableMapping[str, ReceivedValue] = (
            {} if keeps_values else weakref.WeakValueDictionary()
        )
        # This keeps the definition alive for as long as the kernel's original lives.
        self.strong_ref: object = None
        self.fresh_in = 0  # The definition last received its values in this cell.
        # The definition was last fetched for the call with this number.
        self.fetched_for: object = None


class Record:
    """The identity of one definition, by which all processes of a kernel know it."""

    def __init__(self, uid: str, kind: Kind, target: Callable[[], Any], name: str) -> None:
        self.uid = uid
        self.kind = kind
        self.target = target  # This returns the definition, or None once it has died.
        self.name = name
        # Whether workers can fetch the definition from the kernel, so that its uid is enough.
        self.rooted = False
        # For a class, this is a file and a line within its source.
        self.location: tuple[str, int] | None = None
        self.code: object = None  # A function had this code object when it was recorded.
        self.variables: list[Record] = []  # These are the records of a function's free variables.
        self.sent = Sent()
        self.received = Received(kind.keeps_values)

    def pin(self, name: str, value: object, is_small: bool) -> None:
        """Keep the address of a binding's value from being reused unnoticed.

        A weak reference does that where one is possible. Otherwise only a small value is held,
        because the user must be able to free a large one.
        """
        pins = self.sent.pins
        if name not in pins:
            try:
                pins[name] = _WeakPin(value)
            except TypeError:
                if is_small:
                    pins[name] = value
                    _pinning.add(self)


class _WeakPin(weakref.ref[object]):
    """A pin's weak reference. Its class tells it from a pinned value that is itself one."""

    __slots__ = ()


class _Loan(NamedTuple):
    cell: int
    definitions: dict[str, object]  # The keys are uids.


# This lock is held while a snapshot is captured or restored.
lock = threading.RLock()
by_uid: weakref.WeakValueDictionary[str, Record] = weakref.WeakValueDictionary()
_by_address: weakref.WeakValueDictionary[int, Record] = weakref.WeakValueDictionary()
_living: dict[str, Record] = {}
_pinning: weakref.WeakSet[Record] = weakref.WeakSet()
# The uids of the rooted definitions that have died most recently.
dead: collections.deque[str] = collections.deque(maxlen=256)
# For each definition's name: the last two cells that sent such a definition as a bare uid, each
# with the definitions that it sent.
_lent: dict[str, collections.deque[_Loan]] = {}
_numbers = itertools.count()
_origin = os.urandom(6).hex()


def _after_fork() -> None:
    """Give a fork uids of its own, and a lock that no thread holds."""
    global _origin
    _origin = os.urandom(6).hex()
    lock._at_fork_reinit()  # type: ignore[attr-defined]


system.after_fork(_after_fork)


def find(obj: object) -> Record | None:
    """Return the record of an object, or None if it has none."""
    record = _by_address.get(id(obj))
    return record if record is not None and record.target() is obj else None


def add(
    obj: object,
    kind: Kind,
    name: str,
    uid: str | None = None,
    target: Callable[[], object] | None = None,
) -> Record:
    """Make a record for an object.

    The record normally lives as long as the object does. If a `target` is given to find the object,
    the caller must keep the record alive.
    """
    key = uid or f"{_origin}.{next(_numbers)}"
    living, died = _living, dead  # The callback may run after this module's globals are cleared.

    def on_death(_: object) -> None:
        if (record := living.pop(key, None)) and record.rooted:
            died.append(key)

    try:
        finder = target or weakref.ref(obj, on_death)
    except TypeError:
        finder = lambda: obj  # noqa: E731
    record = Record(key, kind, finder, name)
    by_uid[key] = record
    _by_address[id(obj)] = record
    if target is None:
        _living[key] = record
    return record


def forget_all() -> None:
    """Let go of every value that was received, for a worker that is about to end."""
    for record in weak.values(by_uid):
        record.received.applied.clear()


def check_pins(keep: Record | None) -> None:
    """Note which pinned bindings have been rebound, and release the pins of all but `keep`."""
    for record in weak.members(_pinning):
        if (obj := record.target()) is not None:
            held = [name for name, pin in record.sent.pins.items() if type(pin) is not _WeakPin]
            for name in held:
                record.sent.epoch(name, record.kind.read(obj, name))
                if record is not keep:
                    record.sent.pins.pop(name, None)
        if record is not keep:
            _pinning.discard(record)


def lend(record: Record, cell: int) -> None:
    """Keep a definition alive for the process that will take its uid from a queue."""
    loans = _lent.setdefault(record.name, collections.deque(maxlen=2))
    if not loans or loans[-1].cell != cell:
        loans.append(_Loan(cell, {}))
    loans[-1].definitions[record.uid] = record.target()


def release(uids: Iterable[str]) -> None:
    """Let a worker free the definitions that have died in the kernel."""
    records = [record for uid in uids if (record := by_uid.get(uid)) and record.rooted]
    for record in records:
        record.rooted, record.received.strong_ref = False, None
        record.received.applied.clear()
        for variable in record.variables:
            variable.received.applied.clear()
    if records:
        gc.collect()
