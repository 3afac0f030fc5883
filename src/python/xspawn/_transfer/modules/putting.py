"""Putting one place's content into a module of this process. places.py describes each content."""

import contextlib
import functools
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from xspawn import _core
from xspawn._transfer.definitions import inherited
from xspawn._transfer.model import paths
from xspawn._transfer.model.registry import ABSENT
from xspawn._transfer.modules import opaque, outlines, places, turning, weak_containers, written
from xspawn._transfer.modules.former_values import is_portable
from xspawn._transfer.modules.places import is_equal
from xspawn._transfer.values import caches, library_objects

# For each binding: the members that it has put into its list or set.
_added: dict[str, list[Any]] = {}
# For each binding: the keys that it has added to a dict, or the entries to a weak container.
_added_keys: dict[str, list[object]] = {}
_weak_entries: dict[str, list[weak_containers.Pair]] = {}


class Put(NamedTuple):
    """A change inside a module that this process has received and must apply."""

    number: str  # This identifies the place; see binding_names.py.
    module: str
    steps: paths.Steps
    how: str
    content: tuple[Any, ...]
    # Whether the owner's tracker saw the change, and so knows which imports came before it.
    is_dated: bool

    @property
    def has_all_members(self) -> bool:
        """Tell whether this replaces the whole content of a list, deque or set."""
        return self.how == "members" and self.content[0] == places.WHOLE

    def target(self) -> Any:
        """Return this process's own object at the end of the steps."""
        return paths.follow(self.module, self.steps)


class Write(NamedTuple):
    """A place that a binding has written to: one step from a holder, or else all its content."""

    holder: object
    step: paths.Step | None


class _Noting(threading.local):
    written: list[Write] | None = None


_noting = _Noting()


def _put_slot(put: Put) -> None:
    """Set or delete one attribute, item or variable. places.py describes each kind of content."""
    holder, (how, key) = paths.follow(put.module, put.steps[:-1]), put.steps[-1]
    now = paths.read(holder, how, key)
    original = paths.remember(holder, how, key, now) if how != "property" else now
    if len(put.content) == 2:  # The notebook has put the import's own value back.
        if original is paths.UNKNOWN:
            original = paths.found_original(
                holder, how, key, inherited.find_anywhere(put.content[1])
            )
        value = original
    else:
        value = put.content[0] if put.content else ABSENT
    if how == "attribute":
        is_original = None if value is original else lambda obj: obj is original
        library_objects.note_replaced(holder, key, is_original)
    if put.is_dated:
        written.note_entry(put.module, put.steps[:-1], holder, (how, key), original)
    if how != "property" or not is_equal(now, value):
        paths.write(holder, how, key, value)
    if how != "property":
        _note_write(holder, (how, key))


def _put_items(put: Put) -> None:
    """Remove and set the entries of a dict."""
    holder, (count, *rest) = put.target(), put.content
    gone = list(dict.keys(paths.items_of(holder))) if count == places.WHOLE else rest[:count]
    pairs = rest[max(count, 0) :]
    # A key that is compared by identity arrives as a new object, so its last copy has to go.
    earlier, keys = set(_added_keys.get(put.number, ())), pairs[::2]
    if not earlier <= {*keys, *gone}:
        gone = [*gone, *earlier]
    _added_keys[put.number] = []
    changes = [*((key, ABSENT) for key in gone), *zip(keys, pairs[1::2], strict=True)]
    # functools.singledispatch remembers which overload each class gets.
    is_registry = put.steps[-1] == ("attribute", "registry")
    owner = paths.follow(put.module, put.steps[:-1]) if is_registry else None
    clear_cache = getattr(owner, "_clear_cache", None)
    for key, value in changes:
        original = paths.remember(holder, "item", key, paths.read(holder, "item", key))
        if value is not ABSENT and (original is ABSENT or key in earlier):
            _added_keys[put.number].append(key)
        if not clear_cache:
            written.note_entry(put.module, put.steps, holder, ("item", key), original)
        paths.write(holder, "item", key, value)
    for key in earlier - set(keys):
        if not is_portable(key):
            written.forget_item(put.module, put.steps, holder, key)
    if clear_cache:
        clear_cache()
    _note_write(paths.items_of(holder))


def _put_weak(put: Put) -> None:
    """Change the entries of a weak container, and keep their objects alive as the owner does."""
    holder, (is_whole, *flat) = put.target(), put.content
    entries = list(weak_containers.resolved(holder, flat))
    gone = None if is_whole else [key for key, _ in _weak_entries.get(put.number, ())]
    weak_containers.replace(holder, gone, entries)
    _weak_entries[put.number] = entries


def _put_members(put: Put) -> None:
    """Change the members of a list, deque or set.

    The content is the number of members added in front, the number removed, the removed members,
    and then the added ones.
    """
    holder, (front, count, *rest) = put.target(), put.content
    if front != places.WHOLE and outlines.taken.covers(put.module, put.steps):
        return  # The container came from the owner after this change.
    removed, added = rest[:count], rest[count:]
    if not isinstance(holder, set):
        for index, member in enumerate(holder):
            paths.remember(holder, "members", index, member)
    written.note_members(put.module, put.steps, holder)
    added_before = _added.get(put.number, ())
    ours = {id(each) for each in (*added_before, *added)}
    others = [each for each in holder if id(each) not in ours and each not in removed]
    whole = added if front == places.WHOLE else [*added[:front], *others, *added[front:]]
    opaque.refill(holder, whole)
    _added[put.number] = added
    _note_write(holder)


def _put_cached(put: Put) -> None:
    cache = put.target()
    paths.remember_results(cache)
    refill = functools.partial(
        caches.refill, cache, [caches.CachedCall(*call) for call in put.content]
    )
    refill()
    written.note_refill(put.module, put.number, refill)


def _put_whole(put: Put) -> None:
    """Replace an opaque object's content. That is done in place if possible, for its aliases."""
    if not opaque.put_whole(put.target(), put.content[0]):
        _put_slot(put)


def _put_own_dict(put: Put) -> None:
    instance = put.target()
    _core.set_attribute_dict(instance, dict(paths.attributes_of(instance)))


def _put_count(put: Put) -> None:
    opaque.advance(put.target(), put.content[0])


def _ways_to_set(
    library: types.ModuleType, setters: tuple[str, ...], value: Any
) -> Iterator[object]:
    """Call a setter in each way that it may expect, and yield after each for a check."""
    if len(setters) == 2:
        disable, enable = setters
        yield getattr(library, enable if value else disable)()
    setter = getattr(library, setters[0])
    if type(value) in (dict, tuple):
        with contextlib.suppress(TypeError):
            yield setter(**value) if type(value) is dict else setter(*value)
    yield setter(value)


def _put_accessors(put: Put) -> None:
    """Set a value through a library's setter, unless its getter returns that value already."""
    library, (getter, setters, value) = sys.modules[put.module], put.content

    def is_set(_: object = None) -> bool:
        return is_equal(getattr(library, getter)(), value)

    if not is_set() and not any(map(is_set, _ways_to_set(library, setters, value))):
        raise ValueError(f"{setters[0]} does not make it {value!r}")


def _put_call(put: Put) -> None:
    """Repeat a chain of calls, which only format 2 stores. Each call goes to the last result."""
    callee, *rounds = put.content
    for args, kwargs in rounds:
        callee = callee(*args, **kwargs)


_PUT = {
    "accessors": _put_accessors,
    "cached": _put_cached,
    "call": _put_call,
    "count": _put_count,
    "items": _put_items,
    "members": _put_members,
    "own_dict": _put_own_dict,
    "slot": _put_slot,
    "weak": _put_weak,
    "whole": _put_whole,
}


def carry_out(put: Put) -> None:
    _PUT[put.how](put)


def note_added(number: str, place: places.Place) -> None:
    """Tell a fork which members or keys a binding has added, for its next version to replace."""
    if place.how == "members":
        _added[number] = place.added
    elif place.how == "weak":
        holder, (_, *flat) = paths.follow(place.module, place.steps), place.content
        _weak_entries[number] = list(weak_containers.resolved(holder, flat))
    else:
        _added_keys[number] = place.added


@contextlib.contextmanager
def noting_writes() -> Iterator[list[Write]]:
    """Yield a list that collects what bindings write to during the block."""
    outer, _noting.written = _noting.written, []
    try:
        yield _noting.written
    finally:
        _noting.written = outer


def _note_write(holder: object, step: paths.Step | None = None) -> None:
    if _noting.written is not None:
        _noting.written.append(Write(holder, step))


@contextlib.contextmanager
def unchanged(places_written: list[Write]) -> Iterator[None]:
    """Undo what a block does to these places."""
    undoing: list[turning.Undo] = []
    for holder, step in places_written:
        if step is None:
            content = turning.content_of(holder)
            undoing.append(functools.partial(_refill_if_changed, holder, content))
        else:
            undoing.append(functools.partial(paths.write, holder, *step, paths.read(holder, *step)))
    try:
        yield
    finally:
        for undo in undoing:
            undo()


def _refill_if_changed(container: object, content: Any) -> None:
    """Give a container its earlier content. Another thread may be reading one that has it still."""

    def addresses(content: Any) -> list[int]:
        values = content.values() if type(content) is dict else ()
        return [*map(id, content), *map(id, values)]

    if addresses(turning.content_of(container)) != addresses(content):
        opaque.refill(container, content)
