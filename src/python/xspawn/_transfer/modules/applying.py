"""Putting the notebook's changes into this process's modules, each once its module is imported.

binding_names.py lists the sorts of binding.
"""

import contextlib
import functools
import importlib
import sys
import threading
import types
from collections.abc import Iterable, Iterator
from typing import Any

from xspawn._base import imports, loading, notices, sources
from xspawn._transfer.definitions import inherited
from xspawn._transfer.model import paths
from xspawn._transfer.model.manifest import LazyValue
from xspawn._transfer.model.registry import ABSENT
from xspawn._transfer.modules import (
    binding_names,
    caches,
    getters,
    opaque,
    places,
    rewinding,
    written,
)
from xspawn._transfer.modules.binding_names import Sort
from xspawn._transfer.modules.places import is_equal
from xspawn._transfer.values import library_objects

received: dict[str, LazyValue] = {}

_current: set[str] = set()  # The owner still has these bindings. A reload there has ended others.
_waiting: dict[str, None] = {}
_tracked: set[str] = set()  # The bindings that have been applied where a tracker sees them.
# For each binding: its list or set, and the members that the binding has put there.
_added: dict[str, tuple[Any, list[Any]]] = {}


class _State(threading.local):
    is_inside_import = False  # Whether an import is under way around the present binding.


_state = _State()


class StillLoading(BaseException):
    """The signal that a binding must wait for a value or a module that this thread is loading.

    Loading that has imported the binding's module, and the binding holds one of its objects.
    """


def _is_dated(name: str) -> bool:
    """Tell whether the owner's tracker saw a change, and so knows which imports came before it."""
    _, _, _, serial = received[name].load()
    return bool(serial)


def _put_slot(name: str, module: str, steps: paths.Steps, content: tuple[Any, ...]) -> None:
    """Set or delete one attribute, item or variable. places.py describes each kind of content."""
    holder, (how, key) = paths.follow(module, steps[:-1]), steps[-1]
    now = paths.read(holder, how, key)
    original = paths.remember(holder, how, key, now) if how != "property" else now
    if len(content) == 2:  # The notebook has put the import's own value back.
        if original is paths.UNKNOWN:
            original = paths.found_original(holder, how, key, inherited.find_anywhere(content[1]))
        value = original
    else:
        value = content[0] if content else ABSENT
    if how == "attribute":
        is_original = None if value is original else lambda obj: obj is original
        library_objects.note_replaced(holder, key, is_original)
    if _is_dated(name):
        written.note_entry(module, steps[:-1], holder, (how, key), original)
    if how != "property" or not is_equal(now, value):
        paths.write(holder, how, key, value)


def _put_items(name: str, module: str, steps: paths.Steps, content: tuple[Any, ...]) -> None:
    """Remove and set the entries of a dict."""
    holder, (count, *rest) = paths.follow(module, steps), content
    gone = list(dict.keys(paths.items_of(holder))) if count == places.WHOLE else rest[:count]
    pairs = rest[max(count, 0) :]
    changes = [*((key, ABSENT) for key in gone), *zip(pairs[::2], pairs[1::2], strict=True)]
    # functools.singledispatch remembers which overload each class gets.
    owner = paths.follow(module, steps[:-1]) if steps[-1] == ("attribute", "registry") else None
    clear_cache = getattr(owner, "_clear_cache", None)
    for key, value in changes:
        original = paths.remember(holder, "item", key, paths.read(holder, "item", key))
        if not clear_cache:
            written.note_entry(module, steps, holder, ("item", key), original)
        paths.write(holder, "item", key, value)
    if clear_cache:
        clear_cache()


def _put_members(name: str, module: str, steps: paths.Steps, content: tuple[Any, ...]) -> None:
    """Change the members of a list, deque or set.

    The content is the number of members added in front, the number removed, the removed members,
    and then the added ones.
    """
    holder, (front, count, *rest) = paths.follow(module, steps), content
    removed, added = rest[:count], rest[count:]
    if not isinstance(holder, set):
        for index, member in enumerate(holder):
            paths.remember(holder, "members", index, member)
    written.note_members(module, steps, holder)
    _, added_before = _added.get(name, (None, ()))
    ours = {id(each) for each in (*added_before, *added)}
    others = [each for each in holder if id(each) not in ours and each not in removed]
    whole = added if front == places.WHOLE else [*added[:front], *others, *added[front:]]
    opaque.refill(holder, whole)
    _added[name] = holder, added


def _put_cached(name: str, module: str, steps: paths.Steps, content: tuple[Any, ...]) -> None:
    cache = paths.follow(module, steps)
    paths.remember_results(cache)
    refill = functools.partial(caches.refill, cache, [caches.CachedCall(*call) for call in content])
    refill()
    written.note_refill(module, name, refill)


def _put_whole(name: str, module: str, steps: paths.Steps, content: tuple[object, ...]) -> None:
    """Replace an opaque object's content. That is done in place if possible, for its aliases."""
    if not opaque.put_whole(paths.follow(module, steps), content[0]):
        _put_slot(name, module, steps, content)


def _put_count(name: str, module: str, steps: paths.Steps, content: tuple[Any, ...]) -> None:
    opaque.advance(paths.follow(module, steps), content[0])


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


def _put_accessors(name: str, module: str, steps: paths.Steps, content: tuple[Any, ...]) -> None:
    """Set a value through a library's setter, unless its getter returns that value already."""
    library, (getter, setters, value) = sys.modules[module], content

    def is_set(_: object = None) -> bool:
        return is_equal(getattr(library, getter)(), value)

    if not is_set() and not any(map(is_set, _ways_to_set(library, setters, value))):
        raise ValueError(f"{setters[0]} does not make it {value!r}")


def _put_call(name: str, module: str, steps: paths.Steps, content: tuple[Any, ...]) -> None:
    """Repeat a chain of calls, which only format 2 stores. Each call goes to the last result."""
    callee, *rounds = content
    for args, kwargs in rounds:
        callee = callee(*args, **kwargs)


_PUT = {
    "accessors": _put_accessors,
    "cached": _put_cached,
    "call": _put_call,
    "count": _put_count,
    "items": _put_items,
    "members": _put_members,
    "slot": _put_slot,
    "whole": _put_whole,
}


def _reload(module: str, when: int) -> None:
    """Reload a module if this process has an older version than the notebook's reload gave."""
    if loading.loaded_at.get(module, 0) < when or sources.is_outdated(module):
        # autoreload gives the new code to the old functions, classes and instances too.
        autoreload = importlib.import_module("IPython.extensions.autoreload")
        with sources.following_owner(), rewinding.clock.reloading(module):
            autoreload.superreload(sys.modules[module])
        for name in received:
            parsed = binding_names.parse(name)
            if parsed.module == module and parsed.sort is not Sort.RELOAD and name in _current:
                _waiting[name] = None
        paths.forget_originals(module)
        written.forget(module)


def _apply(name: str) -> None:
    """Load and apply one binding."""
    module, sort, _ = binding_names.parse(name)
    value = received[name].load()
    if sort is Sort.IMPORT:
        imports.locations.update(value)
        imports.install()
        importlib.import_module(module)
    elif sort is Sort.RELOAD:
        _reload(module, value)
    else:
        steps, how, content, serial = value
        with rewinding.clock.apart():
            _PUT[how](name, module, steps, content)
        if serial or how in ("whole", "count"):
            _tracked.add(name)


def _warn_of_failure(name: str, error: Exception) -> None:
    module, sort, title = binding_names.parse(name)
    subject = title if sort is Sort.PLACE else f"the import of {module}"
    notices.warn_once(f"state {subject}", f"{subject} could not be set in a worker: {error}")


def _next_due() -> str | None:
    """Return the next binding that can be applied now, or None.

    Imports come first, in the notebook's order. Nothing is put in a package while it is being
    imported, or while a module that changes it is, except in a module that the notebook had
    finished importing before.
    """
    stack = loading.under_way()
    busy = {each.package for each in stack}
    if stack:
        for name in received:
            module, sort, others = binding_names.parse(name)
            if sort is Sort.IMPORT and any(module == each.name for each in stack):
                busy.update(map(paths.package_of, others.split()))
    due = None
    for name in list(_waiting):
        module, sort, others = binding_names.parse(name)
        if paths.package_of(module) in busy and not rewinding.was_finished_earlier(module):
            continue
        if sort is not Sort.IMPORT:
            if due is None and module in sys.modules:
                due = name
        elif any(m in sys.modules and paths.package_of(m) not in busy for m in others.split()):
            return name
    return due


def _next_for_library() -> str | None:
    """Return a binding that an installed library's import may need, such as `np.float = float`."""
    titles = rewinding.attributes_in_force()
    needed = (name for name in list(_waiting) if binding_names.parse(name).detail in titles)
    return next(needed, None) if titles else None


def _next() -> str | None:
    if not _waiting:
        return None
    is_in_library = not all(each.is_local for each in loading.under_way())
    return _next_for_library() if is_in_library else _next_due()


def can_wait() -> bool:
    """Tell whether a binding that fails to load now can be tried again after an import."""
    return _state.is_inside_import


def _apply_at_present(name: str) -> None:
    outer, _state.is_inside_import = _state.is_inside_import, bool(loading.under_way())
    try:
        with rewinding.clock.at_present():
            _apply(name)
    finally:
        _state.is_inside_import = outer


def apply_due() -> None:
    """Apply the waiting bindings whose modules have been imported."""
    later: dict[str, None] = {}
    refused: set[str] = set()
    while name := _next():
        if _waiting.pop(name, ABSENT) is ABSENT:  # Another thread has taken it.
            continue
        try:
            _apply_at_present(name)
        except StillLoading:
            later[name] = None
        except Exception as error:
            # A library's setter may refuse a value until other places have been set, so a place
            # gets a second try after them.
            if name in refused or binding_names.parse(name).sort is not Sort.PLACE:
                _warn_of_failure(name, error)
            else:
                refused.add(name)
                _waiting[name] = None
    _waiting.update(later)


def _after_import(which: loading.Import) -> None:
    stack = loading.under_way()
    if which.is_local or not stack or stack[-1].package != which.package:
        apply_due()


def note_added(name: str, holder: object, added: list[object]) -> None:
    """Tell a fork that a binding has put these members, so that its next version replaces them."""
    _added[name] = holder, added


def receive(name: str, value: LazyValue) -> None:
    """Keep a binding for the next `apply_due`."""
    received[name], _waiting[name] = value, None
    _current.add(name)
    _tracked.discard(name)
    if _after_import not in loading.after_each:
        loading.after_each.append(_after_import)
    loading.install()


def keep_only(names: Iterable[str]) -> None:
    """Note which bindings the owner still has. A reload does not apply the others again."""
    _current.clear()
    _current.update(names)


def _as_it_is_now(name: str, value: Any) -> object:
    """Read a property again that a binding has set, since this process may have changed it."""
    module, sort, _ = binding_names.parse(name)
    if sort is not Sort.PLACE:
        return value
    steps, how, _, serial = value
    if how != "slot" or steps[-1][0] != "property":
        return value
    present = getters.read_safely(module, steps)
    return value if present is ABSENT else (steps, how, (present,), serial)


def to_hand_on(has_tracker: bool) -> dict[str, Any]:
    """Return what this process was sent and its own workers need, unless its tracker finds it."""
    return {
        name: value.to_hand_on() if name in _waiting else _as_it_is_now(name, value.load())
        for name, value in received.items()
        if not (has_tracker and name in _tracked)
    }


def drop_doubles() -> None:
    """Remove the second entry of a class from the lists that bindings have filled.

    A library's `__init_subclass__` runs for a rebuilt class, and may list it where it is listed
    already.
    """
    for holder, added in _added.values():
        ours = {id(each) for each in added if isinstance(each, type)}
        if ours and not isinstance(holder, set):
            seen: set[int] = set()
            members = []
            for member in holder:
                if id(member) not in ours or id(member) not in seen:
                    members.append(member)
                seen.add(id(member))
            opaque.refill(holder, members)
