"""The sender, which remembers what one pool or process has been sent between hand-overs."""

import functools
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Final

from xspawn import _core
from xspawn._base import notices, weak
from xspawn._transfer.changes import retained
from xspawn._transfer.changes.retained import ROOT, Entry
from xspawn._transfer.changes.trust import Trust
from xspawn._transfer.definitions import cached_calls, inherited, kinds, parts
from xspawn._transfer.definitions.identity import has_identity
from xspawn._transfer.definitions.packed import PackedValue, pack_simply
from xspawn._transfer.definitions.packing import Packer
from xspawn._transfer.model import origin, paths, registry
from xspawn._transfer.model.manifest import Key
from xspawn._transfer.model.origin import subject_of
from xspawn._transfer.model.registry import Record
from xspawn._transfer.modules import settings, watch
from xspawn._transfer.modules.places import is_equal
from xspawn._transfer.send.baseline import INHERITED, Inheritance
from xspawn._transfer.values import views

if TYPE_CHECKING:
    from xspawn._transfer.send.repeats import Repeat
    from xspawn._transfer.send.snapshot import Snapshot

_LARGE_STREAM, _LARGE_VALUE = 16 * 1024, 1024 * 1024
# These stand in place of a holder's number; see src/python/aliases.cpp.
_IN_A_MODULE, _LIKE_GLOBALS = -1, -2
_SMALL_SURVEY, _LARGE_SURVEY = 500, 2000  # The unit is an object, or a kilobyte of memory.


class _PackFirst(BaseException):
    """Another binding seems to hold an object that was met, and must be packed before this one."""

    def __init__(self, record: Record, name: str) -> None:
        self.record, self.name = record, name


class Sender:
    """A packer of bindings, which preserves the identity of objects that several of them share.

    Such an object travels with the binding that was first seen to hold it, and the others refer
    into that one's pickle. A binding that forks have as their `inheritance` is not packed, and the
    others refer to its objects by address. A sender is used under `registry.lock`.
    """

    def __init__(
        self,
        store: bool = True,
        inheritance: Inheritance | None = None,
        replaces_fork: bool = False,
        is_lacking: Callable[[str, paths.Steps], bool] | None = None,
    ) -> None:
        """Prepare to pack for one group of receivers.

        With `replaces_fork`, they are clean workers that take the place of forks. They then get
        copies of the tensors in their arguments, the entries of the cells' caches, and the outlines
        of local modules. `is_lacking` tells whether they lack the object at a path in a module,
        although their imports should have made it.
        """
        self._store = store
        self.inheritance = inheritance
        self.replaces_fork: Final = replaces_fork
        self._is_lacking = is_lacking
        self._by_address: set[int] = set()  # This hand-over refers to these objects by address.
        self._aliases = _core.Aliases(has_identity)
        self._views = views.Views()
        self._keys: list[Key] = []
        self._numbers: dict[Key, int] = {}
        self._entries: dict[Key, Entry] = {}  # These are the bindings packed in this hand-over.
        self._roots: dict[int, Key] = {}
        self._waiting: list[Key] = []
        self._large: dict[Key, Entry] = {}  # These are the large values packed in this cell.
        self._steady: dict[Key, Entry] = {}  # These hold the state inside modules.
        self._trust = Trust()
        self.is_exact = True
        self._parts: list[parts.Part] = []
        # While this is set, what has been packed serves the next hand-over too.
        self.is_one_moment = False
        self.is_for_start = False  # Whether the hand-over under way is one that starts workers.
        # This is the last Snapshot, which the next may turn out to equal.
        self.latest: Snapshot | None = None
        self.repeat: Repeat | None = None  # This tells quickly whether the next snapshot does.
        _senders.add(self)

    def begin(self, exact: bool) -> None:
        """Begin a hand-over. Unless it is `exact`, large values may go unchecked (trust.py)."""
        self.is_exact = exact
        self._trust.begin(watch.current.run if watch.current else 0)
        views.current = self._views
        self._views.begin()

    def end(self) -> bool:
        """End a hand-over, and return False if what was packed must be packed again."""
        self._trust.end()
        if again := self._views.end():
            self.forget()
        elif self.inheritance and self._finds_inherited_objects(self.inheritance):
            again = True
        elif not self.is_one_moment:
            self._by_address = set()
            self._entries, self._roots, self._parts = {}, {}, []
        return not again

    def _finds_inherited_objects(self, inheritance: Inheritance) -> bool:
        """Find packed objects that forks must keep as they have them, and tell if there are any.

        Such an object is one that an unchanged binding holds too, or one that cannot be sent. What
        has been packed is then dropped, so that the next packing refers to the object by address.
        """
        sent = [(key, entry) for key, entry in self._entries.items() if entry.claims]
        walks = [entry.walk for entry in self._entries.values() if entry.walk] if sent else []
        has_found = False
        for key, entry in sent:
            assert entry.claims and entry.packer
            copied = entry.claims.objects() if walks else []
            objects = [obj for walk in walks for obj in walk.met_among(copied)]
            # A value that was bound later may have a new object at the address of an old one.
            objects += [
                obj
                for obj in entry.packer.unsent_objects
                if inheritance.was_changed_in_place(key) or inheritance.is_global(obj)
            ]
            if not objects:
                continue
            if found := inheritance.existing(objects) - self._by_address:
                if entry.packed.is_unsent and inheritance.was_changed_in_place(key):
                    _warn_of_stale(key)
                self._by_address |= found
                has_found = True
        if has_found:
            for key, _ in sent:
                retained.entries.pop(key, None)
                self._large.pop(key, None)
                self._steady.pop(key, None)
                self.drop(key)
        return has_found

    def forget(self) -> None:
        """Discard all that has been packed, since it may be wrong."""
        for key in self._large:
            retained.entries.pop(key, None)
        self._entries, self._roots, self._large, self._steady = {}, {}, {}, {}

    def drop(self, key: Key) -> None:
        """Discard a packed binding and all that refer into it, so that they are packed anew."""
        if self._entries.pop(key, None):
            for other in [k for k, entry in self._entries.items() if key in entry.packed.needs]:
                self.drop(other)

    def pack(self, record: Record, name: str) -> PackedValue:
        """Return a packed binding, after packing the bindings that it refers into."""
        key = record.uid, name
        pending = [(record, name)]
        while key not in self._entries:
            self._waiting = [(holder.uid, each) for holder, each in pending]
            try:
                self._entries[self._waiting[-1]] = self._pack_one(*pending[-1])
                pending.pop()
            except _PackFirst as other:
                pending.append((other.record, other.name))
        return self._entries[key].packed

    def _require(self, key: Key) -> Entry | None:
        """Return another binding's entry, or raise _PackFirst if it has yet to be packed.

        The result is None if that binding is itself waiting to be packed, or its holder is gone.
        """
        if key not in self._entries and key not in self._waiting:
            uid, name = key
            holder = registry.by_uid.get(uid)
            if holder is not None and holder.target() is not None:
                raise _PackFirst(holder, name)
        return self._entries.get(key)

    def _pack_one(self, record: Record, name: str) -> Entry:
        """Pack one binding by the cheapest route: inherited, simple, reused, cached or pickled."""
        key = record.uid, name
        value = record.kind.read(record.target(), name)
        volatile = record.kind.volatile or name.startswith("(")
        epoch = 0 if volatile else record.sent.epoch(name, value)
        if self.inheritance and (known := self._inherited(self.inheritance, key, record, value)):
            return known
        if packed := pack_simply(value):
            entry = Entry(value, packed)
        elif known := self._reusable(key, record, value):
            return known
        elif known := self._retained(key, record, value):
            entry = known
        else:
            if self._store and not record.kind.lazy:
                self._pack_parts(record, name, value)
            started = time.perf_counter()
            entry = self._pickle(key, value, lambda: subject_of(record, name), record.kind)
            if not entry.packed.is_whole and record.kind.thin_out(name, value, _pack_on_trial):
                entry = self._pickle(key, value, lambda: subject_of(record, name), record.kind)
            packed, earlier = entry.packed, self._large.pop(key, None)
            entry.part = parts.find(name) if record is parts.RECORD else None
            is_large = packed.stream_size > _LARGE_STREAM or packed.size > _LARGE_VALUE
            if not volatile:
                record.pin(name, value, packed.size < _LARGE_STREAM and not packed.buffers)
            if record.kind.vouches_for(name):
                self._steady[key] = entry
            elif record.kind.lazy or (is_large and record.kind is not kinds.START):
                self._large[key] = entry
                retained.offer(key, entry)
                if entry.fingerprint is not None and entry.claims:
                    self._aliases.adopt(self._number_of(key), entry.claims)
                self._trust.note_check(time.perf_counter() - started)
            if earlier and earlier.value is value:
                self._trust.note_outcome(key, record, earlier.packed.digest != packed.digest)
        needs = "".join(str(other.version) for other in entry.packed.needs.values())
        needs_digest = _core.digest(needs.encode()) if needs else ""
        # Manifests store the version, so it is a plain tuple. restore.py unpacks it.
        entry.packed.version = epoch, entry.packed.digest, needs_digest
        return entry

    def _inherited(
        self, inheritance: Inheritance, key: Key, record: Record, value: object
    ) -> Entry | None:
        """Return an entry without content if forks still have this value, or else None."""
        _, name = key
        steady = self._steady.get(key) if record.kind.vouches_for(name) else None
        if steady and steady.value is value and steady.packed.form == INHERITED:
            return steady
        if steady and steady.packed.form == INHERITED:
            del self._steady[key], steady
        earlier = self._large.get(key)
        if earlier and earlier.walk and self._reusable(key, record, value):
            return earlier
        started = time.perf_counter()
        unchanged = inheritance.unchanged(record, name, value)
        if earlier and earlier.walk:
            del self._large[key]
            if earlier.value is value:
                self._trust.note_outcome(key, record, unchanged is None)
        if unchanged is None:
            return None
        entry = Entry(value, unchanged.packed)
        if unchanged.survey:
            entry.walk = unchanged.survey.walk
            if record.kind.vouches_for(name):
                self._steady[key] = entry
            elif record.kind.lazy or unchanged.survey.effort > _LARGE_SURVEY:
                self._large[key] = entry
                self._trust.note_check(time.perf_counter() - started)
            elif not record.kind.volatile:
                record.pin(name, value, is_small=unchanged.survey.effort < _SMALL_SURVEY)
        return entry

    def _reusable(self, key: Key, record: Record, value: object) -> Entry | None:
        """Return an earlier entry of this sender's that may serve without a check, or None."""
        _, name = key
        if record.kind.vouches_for(name) and (known := self._steady.get(key)):
            if record.kind.is_summary:
                return known if is_equal(known.value, value) else None
            # The ledger gives the same object for as long as a place's content is unchanged.
            if known.value is value and self._has_needs(known):
                return known
            # The old entry goes first, or it would keep dropped members of a weak container alive.
            del self._steady[key]
            return None
        known = self._large.get(key)
        if self.is_exact or not known or known.value is not value or self._trust.is_time_to_check:
            return None
        is_trusted = self._has_needs(known) and self._trust.may_skip_check(key, record, known.holds)
        return known if is_trusted else None

    def _has_needs(self, entry: Entry) -> bool:
        """Tell whether the bindings that an entry refers into are as they were."""
        for other, packed in entry.packed.needs.items():
            current = self._require(other)
            if current is None or current.packed.version != packed.version:
                return False
        return True

    def _retained(self, key: Key, record: Record, value: object) -> Entry | None:
        """Return the entry from the cache in retained.py, if its fingerprint still matches."""
        known = retained.entries.get(key) if self._store else None
        if not known or known.value is not value or not self._has_needs(known):
            return None
        started = time.perf_counter()
        if not retained.unchanged(key, value) or not known.claims:
            return None
        if not self._aliases.adopt(self._number_of(key), known.claims):
            return None
        self._trust.note_check(time.perf_counter() - started)
        if (earlier := self._large.get(key)) and earlier.value is value:
            self._trust.note_outcome(key, record, earlier.packed.digest != known.packed.digest)
        self._large[key] = known
        return known

    def _pack_parts(self, record: Record, name: str, value: object) -> None:
        """Have the large containers inside a value packed first, as bindings of their own."""
        found = [(obj, steps, False) for obj, steps in parts.large_in(value)]
        if record.kind is kinds.START:
            given = [*getattr(value, "_args", ()), *getattr(value, "_kwargs", {}).values()]
            found = [(obj, "", True) for obj in given if parts.has_plain_attributes(obj)] + [
                (obj, "", False) for obj, _ in parts.large_in([*given, dict(vars(value))])
            ]
        for obj, steps, is_argument in found:
            title = record.kind.title(record, name) + steps
            cell = record.kind.cell_of(name) or origin.current.cell_of(record, name)
            copies_tensors = is_argument and self.replaces_fork
            part = parts.enter(parts.Part(obj, title, cell, is_argument, copies_tensors))
            self._parts.append(part)
            self._require((parts.RECORD.uid, part.name))

    def _number_of(self, key: Key) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self._keys)
            self._keys.append(key)
        return self._numbers[key]

    def _pickle(
        self, key: Key, value: object, subject: Callable[[], str], kind: registry.Kind
    ) -> Entry:
        """Pickle a value, with a persistent id for each object that something else holds."""
        uid, name = key
        locate = functools.partial(kind.locate, name) if kind.lazy else None
        packer = Packer(subject, self._store, locate, kind.is_argument(name), self.replaces_fork)
        needs = packer.packed.needs
        if kind.is_summary:
            return Entry(value, packer.pack(value), packer)
        # A pickle that is made without the value store cannot refer to objects in modules.
        ledger = watch.current.ledger if watch.current and self._store else None

        def refer(obj: object, number: int) -> tuple[Key, object] | None:
            if ledger and number in (_IN_A_MODULE, _LIKE_GLOBALS):
                if number == _LIKE_GLOBALS:
                    path = paths.to_globals(obj)
                else:
                    path = ledger.shared_path(obj, name if kind.lazy else None)
                if path is None or (self._is_lacking and self._is_lacking(*path)):
                    return None
                module, _ = path
                packer.packed.modules.add(module)
                return paths.HOLDER, path
            holder = self._keys[number]
            holder_uid, _ = holder
            # What is set inside modules is read last, and may be loaded late or never.
            if holder_uid != uid and settings.is_record(holder_uid):
                self._steady.pop(holder, None)
                return None
            other = self._require(holder)
            index = other.index_of(obj) if other else None
            if other is None or index is None:
                return None
            needs[holder] = other.packed
            return holder, index

        # Two globals that name the same immutable object must still share it in the worker.
        twin = self._roots.get(id(value)) if type(value) in (tuple, frozenset, str, bytes) else None
        if twin is not None and twin in self._entries and not kind.lazy:
            needs[twin] = self._entries[twin].packed
            packer.persistent_id = lambda obj: (twin, ROOT) if obj is value else None  # type: ignore[method-assign]
            return Entry(value, packer.pack(value))
        tracker = ledger.tracker if ledger else None
        claims = _core.Claims(self._aliases, self._number_of(key), refer, tracker)
        packer.persistent_id = claims.hook()  # type: ignore[method-assign]
        if self._by_address:
            self._refer_by_address(packer)
        packer.sets = claims.sets
        try:
            entry = Entry(value, packer.pack(value), packer)
        finally:
            claims.finish()
        entry.claims = claims
        if not kind.lazy:
            self._roots[id(value)] = key
        return entry

    def _refer_by_address(self, packer: Packer) -> None:
        """Make a packer refer by address to the objects that forks have inherited."""
        otherwise, wanted, used = packer.persistent_id, self._by_address, packer.packed.addresses

        def persistent_id(obj: object) -> object:
            if id(obj) not in wanted:
                return otherwise(obj)
            used.append(inherited.address_of(obj))
            return inherited.HOLDER, used[-1]

        packer.persistent_id = persistent_id  # type: ignore[method-assign]

    def audit(self) -> None:
        """Check what was taken on trust, and let go of all values."""
        self.begin(exact=True)
        try:
            for uid, name in list(self._trust.unchecked):
                if (holder := registry.by_uid.get(uid)) and holder.target() is not None:
                    self.pack(holder, name)
        finally:
            self.end()
            self._large, self._trust, self.latest = {}, Trust(), None
            self.repeat = None
            self._steady = {
                (uid, name): entry
                for (uid, name), entry in self._steady.items()
                if registry.by_uid[uid].kind.is_summary and entry.packed.form != INHERITED
            }

    @property
    def holds_values(self) -> bool:
        return bool(self._large) or self.latest is not None


def _pack_on_trial(value: object) -> PackedValue:
    return pack_simply(value) or Packer(str, store=True).pack(value)


def _warn_of_stale(key: Key) -> None:
    uid, name = key
    subject = subject_of(registry.by_uid[uid], name)
    notices.warn_once(
        f"stale {key}",
        f"{subject} has changed since the pool's workers were forked, but cannot be sent, so they "
        "keep it as it was. Make the pool again.",
    )


_senders: weakref.WeakSet[Sender] = weakref.WeakSet()


def forget_senders() -> None:
    """Forget all senders in a new fork, since its owner's pools are not its own."""
    _senders.clear()


def audit_all() -> None:
    """Audit every sender, at the end of a cell or a task, or when a global has been rebound."""
    if _senders or settings.holds_values():
        with registry.lock:
            for sender in weak.members(_senders):
                if sender.holds_values:
                    sender.audit()
            settings.release()
            registry.check_pins(keep=origin.current.namespace)
    cached_calls.release()
