"""The baseline that forked workers inherited, so that a hand-over sends only later changes.

Nothing is read at the fork, however large the notebook's values are. A pool keeps one frozen fork
instead (original.py), and a value that a task reaches is compared with the copy there.
"""

import builtins
import dataclasses
import functools
import itertools
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, NoReturn

from xspawn import _core
from xspawn._base import sources
from xspawn._transfer.changes import surveys
from xspawn._transfer.changes.original import Summary, is_compared_by_content
from xspawn._transfer.changes.surveys import Depth, Survey
from xspawn._transfer.definitions import inherited, kinds, parts
from xspawn._transfer.definitions.packed import PackedValue, is_atom
from xspawn._transfer.model import registry
from xspawn._transfer.model.classes import CLASS
from xspawn._transfer.model.manifest import Address, Key, Landmark
from xspawn._transfer.model.registry import ABSENT, Record
from xspawn._transfer.modules import settings, watch
from xspawn._transfer.modules.places import is_equal

INHERITED = "inherited"  # This is the form of a packed value that is not sent.

_numbers = itertools.count(1)
by_number = weakref.WeakValueDictionary[int, "Baseline"]()


class OriginalLost(Exception):
    """The frozen fork has ended, or there never was one."""


@dataclasses.dataclass
class Unchanged:
    """A binding that forks have as it is now."""

    packed: PackedValue  # This has no content, but leads on to the definitions in the value.
    survey: Survey | None = None


class _Confirmed(NamedTuple):
    """The record that a binding was found to be as the forks have inherited it."""

    fingerprint: int  # This is 0 for a value that needed no survey.
    leads: PackedValue


def _leads_of(named: Iterable[Any]) -> PackedValue:
    """Return a packed value without content, which leads the search on to these objects."""
    packed = PackedValue(INHERITED, None, INHERITED)
    for obj in named:
        if issubclass(type(obj), types.ModuleType):
            if kinds.is_made(obj):
                packed.whole_scopes.append(kinds.namespace_record(vars(obj)))
            else:
                packed.modules.add(obj.__name__)
        elif kind := kinds.kind_of(obj):
            packed.records.append(kinds.record_of(obj, kind))
        elif issubclass(type(obj), type) and str(obj.__module__).startswith("multiprocessing."):
            packed.shared.append(obj)
    return packed


def is_leaf(value: object) -> bool:
    """Tell whether nothing can change in a value, other than bindings of its own."""
    is_code = issubclass(type(value), (types.FunctionType, type, types.ModuleType))
    return is_code or value is ABSENT or is_atom(value)


class Inheritance:
    """The view of a fork that is about to be made, and that will therefore have everything.

    A capture with this view sends nothing. It finds the code that is near its roots, for hints.
    """

    def has_definition(self, record: Record) -> bool:
        """Tell whether the forks have inherited this definition."""
        return True

    def landmark_of(self, record: Record) -> Landmark | None:
        """Return what a fork needs to find an inherited definition, unless it knows the uid."""
        return None

    def names(self, record: Record, now: Iterable[str]) -> Iterable[str]:
        """Return the names of a definition's bindings to consider, given its present ones."""
        return now

    def unchanged(self, record: Record, name: str, value: object) -> Unchanged | None:
        """Return the binding as forks have inherited it, or None if it must be sent."""
        roots = [value]
        # The target and each argument get a glance of their own, however large the others are.
        if record.kind is kinds.START:
            given = vars(value)
            roots += [given.get("_target"), *given.get("_args", ())]
        named = (obj for root in roots for obj in Survey(root, Depth.GLANCE, list).named())
        return Unchanged(_leads_of(named))

    def was_changed_in_place(self, key: Key) -> bool:
        """Tell whether a binding that is sent still has the object that forks inherited."""
        return False

    def existing(self, objects: Iterable[object]) -> set[int]:
        """Return the ids of those objects that forks have at the same address."""
        return set()

    def is_global(self, obj: object) -> bool:
        """Tell whether a global has been bound to this object ever since the fork."""
        return False


def _no_original(question: str, *arguments: object) -> NoReturn:
    raise OriginalLost


class Baseline(Inheritance):
    """The view of forks that are running. It is made just before the first of them.

    Without a frozen fork to ask, a baseline sees that a global or a class attribute has been bound
    again, but not that a value has been changed in place.
    """

    def __init__(self, with_state: bool) -> None:
        self.number = next(_numbers)
        by_number[self.number] = self
        self._ask: Callable[..., Any] = _no_original
        self._forks_made = -1
        self._regions = functools.cache(surveys.shared_regions)
        self._main = kinds.namespace_record(vars(sys.modules["__main__"]))
        self._epochs: dict[Key, int] = {}
        self._atoms: list[object] = []  # While these live, no other value gets their addresses.
        self._marked: set[str] = set()  # These are the uids of the records that have epochs here.
        self.state: dict[Key, object] = {}
        with registry.lock:
            self._mark(self._main, self._main.target())
            if with_state:
                self._read_state()
            self._known_uids = frozenset(registry.by_uid)
        # This maps a uid to the names that the definition had at the fork, or to None if it is
        # newer.
        self._definitions: dict[str, list[str] | None] = {}
        # Once a binding has been sent, workers no longer have the inherited value.
        self._changed: set[Key] = set()
        self._rebound: set[Key] = set()
        self._confirmed: dict[Key, _Confirmed] = {}
        self._existing: dict[Address, bool] = {}

    def _mark(self, holder: Record, values: Mapping[str, object]) -> None:
        """Note what each name is bound to, and give its definition a uid that forks will know."""
        self._marked.add(holder.uid)
        for name, value in list(values.items()):
            if type(name) is not str:
                continue
            self._epochs[holder.uid, name] = holder.sent.epoch(name, value)
            if is_atom(value):
                self._atoms.append(value)
                continue
            if type(value).__weakrefoffset__:
                holder.pin(name, value, is_small=False)
            if kind := kinds.SENTINEL if type(value) is object else kinds.kind_of(value):
                record = kinds.record_of(value, kind)
                if kind is CLASS and record.uid not in self._marked:
                    self._mark(record, vars(value))

    def _read_state(self) -> None:
        sources.catch_up()  # After the fork, this would have to copy each page that it touches.
        if watch.current:
            watch.current.hand_over(True)
        for record in settings.sent_records((), replaces_fork=False, is_fork=True):
            for name in record.kind.names(record.target()) or ():
                self.state[record.uid, name] = record.kind.read(record.target(), name)

    def consult(self, ask: Callable[..., Any]) -> None:
        """Compare values with a frozen fork from now on.

        `ask(method, *arguments)` calls that fork's `Original`, or raises OriginalLost.
        """
        self._ask = ask
        self._forks_made = _core.count_forks()
        # Only the frozen fork needs what was in the modules, and the notebook may drop it.
        self.state = {
            (uid, name): value if registry.by_uid[uid].kind.is_summary else None
            for (uid, name), value in self.state.items()
        }

    def note_own_fork(self, count_before: int) -> None:
        """Allow for a worker's fork, if this process has run nothing since the frozen one."""
        if self._forks_made == count_before:
            self._forks_made = _core.count_forks()

    def has_definition(self, record: Record) -> bool:
        if record is self._main or record.kind.lazy or record is parts.RECORD:
            return record is self._main
        if record.uid not in self._definitions:
            is_known = record.uid in self._known_uids
            try:
                names = self._ask("definition", record.uid, self.landmark_of(record))
            except OriginalLost:
                names = [] if is_known else None
            self._definitions[record.uid] = names
        return self._definitions[record.uid] is not None

    def landmark_of(self, record: Record) -> Landmark | None:
        return None if record.uid in self._known_uids else inherited.landmark_of(record)

    def names(self, record: Record, now: Iterable[str]) -> Iterable[str]:
        """Add the names that have been deleted, so that forks delete them too."""
        return dict.fromkeys([*now, *(self._definitions.get(record.uid) or ())])

    def was_changed_in_place(self, key: Key) -> bool:
        return key in self._changed and key not in self._rebound

    def unchanged(self, record: Record, name: str, value: object) -> Unchanged | None:
        key = record.uid, name
        if value is ABSENT and self._outlasts_deletion(record, name):
            return Unchanged(_NO_LEADS)
        if key in self._changed:
            if key not in self._rebound and self._is_rebound(record, name, value):
                self._rebound.add(key)
            return None
        if not (record.kind.lazy or self.has_definition(record)):
            return None
        if self._is_rebound(record, name, value):
            self._rebound.add(key)
        elif found := self._compare(record, key, value):
            return found
        self._changed.add(key)
        self._confirmed.pop(key, None)
        return None

    def _outlasts_deletion(self, record: Record, name: str) -> bool:
        """Tell whether forks keep a global that the notebook has deleted, as on ipykernel.

        A notebook deletes a large value to free its own copy. It deletes a name such as `sum` to
        have the built-in function back, and then its workers need that too. Once a later value has
        been sent, some forks may have it and others not, so all lose the name.
        """
        key = record.uid, name
        is_inherited = record is self._main and key in self._epochs and key not in self._changed
        return is_inherited and name not in vars(builtins)

    def _is_rebound(self, record: Record, name: str, value: object) -> bool:
        key = record.uid, name
        if record.kind.lazy:
            return key not in self.state
        if record.uid not in self._marked or name.startswith("("):
            return False
        if key not in self._epochs:
            return value is not ABSENT
        return record.sent.epoch(name, value) != self._epochs[key]

    def _compare(self, record: Record, key: Key, value: object) -> Unchanged | None:
        """Compare a binding that has not been bound again, and return None if it has changed."""
        confirmed = self._confirmed.get(key)
        if record.kind.is_summary:
            return Unchanged(_NO_LEADS) if is_equal(self.state[key], value) else None
        if record.uid in self._marked and is_leaf(value):
            if confirmed is None:
                confirmed = self._confirmed[key] = _Confirmed(0, _leads_of([value]))
            return Unchanged(confirmed.leads)
        survey = Survey(value, Depth.ATTRIBUTES, self._regions, is_compared_by_content(key))
        is_as_confirmed = confirmed is not None and confirmed.fingerprint == survey.fingerprint
        if not is_as_confirmed or survey.large_memory:
            try:
                if not self._is_as_original(key, value, survey):
                    return None
            except OriginalLost:
                pass
        if confirmed is None or not is_as_confirmed:
            confirmed = _Confirmed(survey.fingerprint, _leads_of(survey.named()))
            self._confirmed[key] = confirmed
        return Unchanged(confirmed.leads, survey)

    def _is_as_original(self, key: Key, value: object, survey: Survey) -> bool:
        """Tell whether a value equals the frozen fork's copy. `survey` is of its attributes."""
        summary: Summary = self._ask("survey", key, Depth.ATTRIBUTES)
        if summary.fingerprint != survey.fingerprint:
            # A library's object may have done no more than fill a cache.
            survey = Survey(value, Depth.PICKLED, self._regions, is_compared_by_content(key))
            summary = self._ask("survey", key, Depth.PICKLED)
        if summary.fingerprint != survey.fingerprint:
            # If even the frozen copy differs from itself, the difference says nothing.
            return bool(self._ask("survey", key, Depth.PICKLED).fingerprint != summary.fingerprint)
        if not survey.large_memory:
            return True
        doubtful = list(map(self._parts_in_doubt, survey.large_memory, summary.addresses))
        digests = list(map(_core.digest_of_parts, survey.large_memory, doubtful))
        return bool(digests == self._ask("digests", doubtful))

    def _parts_in_doubt(self, memory: memoryview, address_at_fork: int) -> list[tuple[int, int]]:
        """Return the parts of a buffer that may differ from the frozen fork's.

        Normally those are the pages that are no longer shared. After another fork, a page may be
        shared with that fork although it has been written, so the whole buffer is in doubt.
        """
        is_in_place = _core.address_of_memory(memory) == address_at_fork
        if is_in_place and _core.count_forks() == self._forks_made:
            return _core.parts_not_shared(memory)
        return [(0, memory.nbytes)]

    def existing(self, objects: Iterable[object]) -> set[int]:
        addresses = list(map(inherited.address_of, objects))
        if new := [address for address in addresses if address not in self._existing]:
            try:
                found = set(self._ask("existing", new))
            except OriginalLost:
                found = set()
            self._existing.update((address, address in found) for address in new)
        return {address[0] for address in addresses if self._existing[address]}

    def is_global(self, obj: object) -> bool:
        names = [name for name, value in list(self._main.target().items()) if value is obj]
        return any(not self._is_rebound(self._main, name, obj) for name in names)


_NO_LEADS = PackedValue(INHERITED, None, INHERITED)
