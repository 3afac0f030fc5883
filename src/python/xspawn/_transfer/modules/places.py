"""Places, the units in which state inside modules travels, as made from the tracker's changes.

A place travels as (steps, how, content, serial), and putting.py applies it. Its content is:

| how | The steps lead to | Content |
|---|---|---|
| slot | One value | () if it is gone; (value,); or (None, address) for the import's own |
| items | A dict | How many keys are gone (-1 for all), those keys, and then keys and values |
| members | A list, deque or set | How many go in front (-1: these are all), 0, and the added |
| weak | A weak container | Whether these are all its entries, and then keys and values |
| cached | A functools.lru_cache | Its entries, each as (args, kwargs, result) |
| whole, count | What opaque.py knows | (a copy,), or (the counter's repr,) |
| own_dict | An instance | (), and the instance stops sharing its `__dict__` with any other |
| frozen | A frozenset | (), since a change in a member that has no path cannot be sent |
| accessors | A module | A getter's name, its setters' names, and the value |
"""

import collections
import functools
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from xspawn import _core
from xspawn._base import imports, patching
from xspawn._transfer.definitions import inherited
from xspawn._transfer.model import classes, paths, policy
from xspawn._transfer.model.registry import ABSENT
from xspawn._transfer.modules import function_caches, listed, outlines, weak_containers
from xspawn._transfer.modules.differences import Change, ChangedEntry, Site
from xspawn._transfer.values import caches, library_objects, reducers

WHOLE = -1

_SCALARS = (type(None), bool, int, float, str, bytes)
_PLAIN_CLASSES = frozenset(
    [
        *("enum.Enum", "pathlib.PurePath", "datetime.timedelta", "datetime.date"),
        *("decimal.Decimal", "re.Pattern", "numpy.generic", "numpy.dtype", "torch.dtype"),
    ]
)


@dataclass(eq=False)
class Place:
    """One changed attribute or container inside a module."""

    module: str
    steps: paths.Steps
    how: str  # The table above lists each value of `how`, with the layout of its content.
    content: tuple[Any, ...]
    serial: int = 0  # It is higher for a later change, also for one to an equal value.
    site: Site | None = None  # It is None if nothing tells when, or whether, the place changed.
    # This identifies the place in this process, from one hand-over to the next.
    key: object = None
    keys: list[object] = field(default_factory=list)  # The keys of a dict that have changed.
    added: list[object] = field(default_factory=list)  # These members or keys are new.
    # Whether the place is again as the import left it. It then matters only to a worker that has
    # had another value.
    is_undone: bool = False

    @property
    def is_tracked(self) -> bool:
        """Tell whether the tracker saw this change. Other places are read at each hand-over."""
        return self.serial != 0

    @property
    def title(self) -> str:
        if self.how == "accessors":
            return f"{self.module}.{self.content[0]}()"
        item = (("item", self.keys[0]),) if len(self.keys) == 1 else ()
        return paths.title(self.module, (*self.steps, *item))


def place_for_global(module: str, name: str, value: object) -> Place:
    """Make the place for a global that has not changed, but that a worker's import gets wrong."""
    return Place(module, (("attribute", name),), "slot", (value,), key=(module, name))


def is_global_among(places: Iterable[Place], module: str, name: str) -> bool:
    """Tell whether one of these places is a module's global of that name."""
    return any(each.module == module and each.steps == (("attribute", name),) for each in places)


def is_equal(a: object, b: object) -> bool:
    """Compare two values. Those whose `==` gives no truth value, such as arrays, are unequal."""
    try:
        return a is b or bool(a == b)
    except (ValueError, TypeError, RuntimeError):
        return False


def is_plain(value: Any, depth: int = 3) -> bool:
    """Tell whether a value is made of numbers, strings and the like, as a native setting is."""
    cls = type(value)
    if issubclass(cls, _SCALARS):
        return True
    if any(cls is each for each in (tuple, list, set, frozenset, dict)):
        items = [*value, *value.values()] if cls is dict else value
        return depth > 0 and len(value) <= 1000 and all(is_plain(x, depth - 1) for x in items)
    return any(classes.full_name(base) in _PLAIN_CLASSES for base in cls.__mro__)


def _is_code(value: object) -> bool:
    return callable(value) or type(value) in (property, classmethod, staticmethod)


def is_shells_patch(value: object) -> bool:
    """Tell whether xspawn or the front end has put a value in a library, for its own use."""
    if any(value is each.after for each in patching.patches) and _is_code(value):
        return True
    function = value.__func__ if type(value) is types.MethodType else value
    if type(function) is types.FunctionType:
        return policy.is_shells(str(function.__globals__.get("__name__")))
    return policy.is_shells(classes.full_name(type(value)))


def _is_lazy_export(change: Change, entry: ChangedEntry) -> bool:
    """Tell whether a lazy module has kept what its `__getattr__` gave, as it would in a worker."""
    if change.steps or not entry.is_new:
        return False
    if "__getattr__" not in change.container and "__getattr__" not in vars(type(change.owner)):
        return False
    if issubclass(type(entry.value), types.ModuleType):
        name = paths.home_of(entry.value).rpartition(".")[2]
    elif issubclass(type(entry.value), (type, types.FunctionType)):
        name = entry.value.__name__
    else:
        return False
    home = paths.package_of(paths.home_of(entry.value))
    return bool(name == entry.key and home == paths.package_of(change.module))


def _has_been_cleared(change: Change) -> bool:
    """Tell whether the notebook has removed keys from a dict that the user's import left empty.

    Such a dict is sent whole, so that clearing a cache also drops what a live worker has added.
    """
    is_all_new = sum(each.is_new for each in change.entries) == dict.__len__(change.container)
    has_lost_keys = change.removal_serial != 0 and not change.removed
    return has_lost_keys and is_all_new and imports.is_users_module(change.module)


def _has_key(change: Change, key: object) -> bool:
    """Tell whether a changed container has an entry, an attribute or a slot now."""
    if change.how in ("item", "attribute"):
        return dict.__contains__(change.container, key)
    return paths.read(change.container, change.how, key) is not ABSENT


class Places:
    """The maker of places from changes. It remembers which keys workers may have been given."""

    def __init__(self, tracker: _core.StateTracker, sites: list[Site]) -> None:
        self._tracker, self._sites = tracker, sites
        # The keys sent for each container, by its number. Only keys that are plain data are kept.
        self._keys_sent: dict[int, dict[object, None]] = {}
        self._sent_whole: set[int] = set()
        # For each changed instance: the address of its `__dict__`, and the serial of the change
        # that last gave it another.
        self._dicts: dict[int, int] = {}
        self._replaced_at: dict[int, int] = {}

    def of(self, change: Change) -> list[Place]:
        """Return the places that carry a change. A listed change has none."""
        is_installed = not imports.is_users_module(change.module)
        is_listed = change.how not in ("attribute", "slot") and listed.is_listed(
            change.module, (*change.steps, (change.how, None))
        )
        is_unsent = function_caches.includes(change) or listed.is_environment(change.container)
        if is_unsent or (is_installed and is_listed):
            self._tracker.mute(change.number)
            return []
        if change.how == "weak":
            return [self._weak_entries(change)]
        if issubclass(type(change.container), frozenset):
            return [self._whole_place(change, "frozen", ())]
        if change.how == "item":
            if is_installed and paths.package_of(change.module) in listed.WITH_CACHING_KEYS:
                change = change._replace(is_carrier=False)
            return [self._items(change)]
        if change.how == "members" and listed.is_shallow_registry(change.module, change.steps):
            return [self._users_members(change)]
        if change.how == "members":
            return [self._members(change)]
        if change.how == "cached":
            calls = caches.calls_in(change.container, self._tracker)
            return [self._whole_place(change, "cached", tuple(map(tuple, calls)))]
        slots = list(self._slots(change))
        return [*self._own_dict(change, slots), *slots]

    def _own_dict(self, change: Change, slots: list[Place]) -> Iterator[Place]:
        """Make a place for an instance that has got another `__dict__` since the last hand-over.

        A fork may still have the former one, and another instance may share that.
        """
        if change.how != "attribute" or change.owner is None:
            return
        address = id(change.container)
        if self._dicts.setdefault(change.number, address) != address:
            self._dicts[change.number], self._replaced_at[change.number] = address, change.serial
        if slots and (serial := self._replaced_at.get(change.number)):
            place = self._whole_place(change, "own_dict", ())
            place.serial, place.key = serial, (change.number, "__dict__")
            yield place

    def _locate(self, value: object) -> object:
        """Replace an object that an import made by its path.

        This cannot be left to the pickler, which calls no reducer for a plain container.
        """
        path = self._tracker.path_of(value) if not is_plain(value, depth=0) else None
        is_by_name = issubclass(type(value), (type, types.FunctionType, types.ModuleType))
        return reducers.Ready((paths.follow, path)) if path and not is_by_name else value

    def _whole_place(self, change: Change, how: str, content: tuple[object, ...]) -> Place:
        site = self._sites[change.moment]
        return Place(change.module, change.steps, how, content, change.serial, site, change.number)

    def _gone(self, change: Change) -> list[object]:
        """List the keys that a worker must lose: the import's, and those that it was sent."""
        sent = self._keys_sent.setdefault(change.number, {})
        gone = [key for key in sent if not _has_key(change, key) and key not in change.removed]
        sent.update((each.key, None) for each in change.entries if is_plain(each.key))
        return [*change.removed, *gone]

    def _items(self, change: Change) -> Place:
        """Make the place for a changed dict."""
        holder = change.container
        was_sent = change.number in self._keys_sent
        entries = [each for each in change.entries if was_sent or not each.is_as_imported]
        gone = self._gone(change)
        if change.is_whole or change.is_reordered:
            self._sent_whole.add(change.number)
        if change.number in self._sent_whole or _has_been_cleared(change):
            pairs = list(classes.native(type(holder), "items")(holder))
            head: tuple[object, ...] = (WHOLE,)
        else:
            pairs = [(each.key, each.value) for each in entries]
            head = (len(gone), *gone)
        flat = [self._locate(each) for pair in pairs for each in pair]
        place = self._whole_place(change, "items", (*head, *flat))
        changed = [each.key for each in entries if not each.is_as_imported]
        place.keys = [*change.removed, *changed]
        place.added = [each.key for each in entries if each.is_new]
        place.is_undone = not (place.keys or change.is_whole or change.is_reordered)
        return place

    def _weak_entries(self, change: Change) -> Place:
        """Make the place for a weak container. Mostly, only the new entries have to be sent."""
        is_reordered = change.is_reordered and issubclass(type(change.container), dict)
        is_whole = change.is_whole or is_reordered or bool(change.removed)
        if is_whole or not all(each.is_new for each in change.entries):
            self._sent_whole.add(change.number)
        is_whole = change.number in self._sent_whole
        entries = [(each.key, each.value) for each in change.entries]
        if is_whole:
            entries = weak_containers.all_entries(change.owner)
        pairs = list(weak_containers.to_send(change.owner, entries))
        flat = [self._locate(each) for pair in pairs for each in pair]
        place = self._whole_place(change, "weak", (is_whole, *flat))
        place.is_undone = not (pairs or is_whole)
        return place

    def _users_members(self, change: Change) -> Place:
        """Make the place for a library's registry, of which only the user's own members follow."""
        added = [each.value for each in change.entries if each.is_new]
        members = list(change.container) if change.is_whole else added
        own = list(filter(listed.involves_users_code, members))
        place = self._whole_place(change, "members", (0, 0, *own))
        place.added, place.is_undone = own, not own
        return place

    def _members(self, change: Change) -> Place:
        """Make the place for a changed list, deque or set."""
        holder = change.container
        is_set = issubclass(type(holder), set)
        base: Any = collections.deque
        if is_set:
            base = set
        elif issubclass(type(holder), list):
            base = list
        added = [each for each in change.entries if each.is_new]
        # What imports have put in a list may differ in a worker. If the new members are all at the
        # list's two ends, only they are sent.
        front = sum(each.key == at for at, each in enumerate(added))
        size = base.__len__(holder)
        behind = [each.key for each in added[front:]]
        is_at_the_ends = behind == list(range(size - len(behind), size))
        is_shuffled = not is_set and (change.is_reordered or not is_at_the_ends)
        # A worker that has fetched the container has an unknown share of the new members already.
        is_fetched = outlines.given.covers(change.module, change.steps)
        if change.is_whole or is_shuffled or is_fetched or change.number in self._sent_whole:
            self._sent_whole.add(change.number)
            content = (WHOLE, 0, *map(self._locate, base.__iter__(holder)))
        else:
            front = 0 if is_set or front == size else front
            content = (front, 0, *(self._locate(each.value) for each in added))
        place = self._whole_place(change, "members", content)
        place.added = [each.value for each in added]
        place.is_undone = not (added or change.is_whole or is_shuffled)
        return place

    def _follows(self, change: Change, entry: ChangedEntry) -> bool:
        """Tell whether a change of an attribute is the user's, or a library's on their behalf."""
        if entry.key in policy.BOOKKEEPING or _is_lazy_export(change, entry):
            return False
        if not entry.is_as_imported:
            self._note_replaced(change, entry.key)
        if imports.is_users_module(change.module):
            return True
        if entry.key == "__code__" and listed.is_lazy_wrapper(change.owner):
            return False
        if is_shells_patch(entry.value) or listed.is_native_registry(change.module, entry.key):
            return False
        if _is_code(entry.value) and imports.is_users_module(paths.home_of(entry.value)):
            return True
        # Code that a library puts where it had None, such as its choice of a back end, is data.
        is_patch = _is_code(entry.value) and not self._tracker.had(change.number, entry.key, None)
        # A patch of a class's methods may need a default that it adds, as nest_asyncio's does.
        is_default = entry.is_new and type(entry.value) in _SCALARS and change.how == "attribute"
        is_patch = is_patch or (is_default and issubclass(type(change.owner), type))
        if policy.is_machinery(change.module) and not is_patch:
            return False
        if listed.is_lazy_wrapper(entry.value) or listed.is_derived(change.owner, entry.key):
            return False
        return not listed.is_listed(change.module, (*change.steps, (change.how, entry.key)))

    def _note_replaced(self, change: Change, key: str) -> None:
        was_there = functools.partial(self._tracker.had, change.number, key)
        library_objects.note_replaced(change.owner, key, was_there)

    def _slots(self, change: Change) -> Iterator[Place]:
        """Make a place for each attribute, slot or variable that has changed or gone."""

        def place(key: object, content: tuple[object, ...], moment: int, serial: int) -> Place:
            steps, site = (*change.steps, (change.how, key)), self._sites[moment]
            return Place(change.module, steps, "slot", content, serial, site, (change.number, key))

        entries = change.entries
        has_names = change.how in ("attribute", "slot")
        if change.is_whole and change.how == "attribute":
            items = dict.items(change.container)
            entries = [
                ChangedEntry(k, v, True, False, change.moment, change.serial) for k, v in items
            ]
        if has_names:
            entries = [each for each in entries if self._follows(change, each)]
        for entry in entries:
            value = entry.value
            # A new object may have got the address of the import's, unless that is known to live.
            is_known = is_plain(value, depth=0) or _is_code(value) or self._tracker.path_of(value)
            is_undone = entry.is_as_imported and bool(is_known)
            is_original = is_undone and not is_plain(value, depth=0)
            content = (None, inherited.address_of(value)) if is_original else (self._locate(value),)
            made = place(entry.key, content, entry.moment, entry.serial)
            made.is_undone = is_undone
            yield made
        if change.how == "context" or policy.is_machinery(change.module):
            return
        for key in self._gone(change._replace(entries=entries)):
            step = (change.how, key)
            if key in policy.BOOKKEEPING or listed.is_listed(change.module, (*change.steps, step)):
                continue
            made = place(key, (), change.removal_moment, change.removal_serial)
            made.is_undone = key not in change.removed
            yield made
