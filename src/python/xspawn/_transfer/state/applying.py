"""Putting the notebook's changes into this process's modules, each once its module is imported.

A binding is named "module what". That is a place (places.py), "import NAME ..." for an import that
had an effect on the packages named, or "reload".
"""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from xspawn._base import imports, loading, notices
from xspawn._transfer import reducers
from xspawn._transfer.registry import ABSENT
from xspawn._transfer.state import paths, places, policy
from xspawn._transfer.state.places import Slot, is_equal

received: dict[str, Callable[[], Any]] = {}  # They go on to this process's own workers.
# So that the tracker does not take these changes for this process's own.
NOT_WATCHING = contextlib.nullcontext
unwatched: Callable[[], contextlib.AbstractContextManager[None]] = NOT_WATCHING

_waiting: dict[str, None] = {}
_originals: dict[str, Any] = {}
_added: dict[str, tuple[Any, list[Any]]] = {}  # Each list or set, and what was put in it.


def _put_slot(name: str, module: str, steps: paths.Steps, content: tuple[Any, ...]) -> None:
    holder, (how, key) = paths.follow(module, steps[:-1]), steps[-1]
    now = paths.read(holder, how, key)
    original = _originals.setdefault(name, now)
    value = original if len(content) == len(Slot.ORIGINAL) else content[0] if content else ABSENT
    if how == "attribute":
        reducers.note_replaced(holder, key, original, value)
    if how != "property" or not is_equal(now, value):
        paths.write(holder, how, key, value)


def _put_items(name: str, module: str, steps: paths.Steps, content: tuple[Any, ...]) -> None:
    holder, (count, *rest) = paths.follow(module, steps), content
    for key in rest[:count]:
        paths.write(holder, "item", key, ABSENT)
    for key, value in zip(rest[count::2], rest[count + 1 :: 2], strict=True):
        paths.write(holder, "item", key, value)
    if steps[-1] == ("attribute", "registry"):  # Of functools.singledispatch, perhaps.
        getattr(paths.follow(module, steps[:-1]), "_clear_cache", int)()


def _refill(holder: Any, members: Any) -> None:
    holder.clear()
    (holder.update if isinstance(holder, set | dict) else holder.extend)(members)


def _put_members(name: str, module: str, steps: paths.Steps, content: tuple[Any, ...]) -> None:
    holder, (front, count, *rest) = paths.follow(module, steps), content
    removed, added = rest[:count], rest[count:]
    ours = {id(each) for each in (*_added.get(name, (None, ()))[1], *added)}
    kept = [each for each in holder if id(each) not in ours and each not in removed]
    _refill(holder, added if front < 0 else [*added[:front], *kept, *added[front:]])
    _added[name] = holder, added


def _put_whole(name: str, module: str, steps: paths.Steps, content: tuple[Any, ...]) -> None:
    """In place, as other names may lead to it."""
    old, [new] = paths.follow(module, steps), content
    if hasattr(old, "bit_generator"):
        old.bit_generator.state = new.bit_generator.state
    elif hasattr(old, "requires_grad"):
        old.data = new.data
    elif hasattr(old, "flat") and (old.shape, old.dtype) == (new.shape, new.dtype):
        old[...] = new
    elif hasattr(old, "clear"):
        _refill(old, new)
    elif hasattr(old, "__setstate__") and not hasattr(old, "flat"):
        old.__setstate__(new.__reduce_ex__(4)[2])
    else:
        paths.write(paths.follow(module, steps[:-1]), *steps[-1], new)


def _ways_to_set(library: Any, setters: tuple[str, ...], value: Any) -> Iterator[object]:
    if len(setters) == 2:  # Such as disable and enable.
        yield getattr(library, setters[bool(value)])()
    setter = getattr(library, setters[0])
    if type(value) in (dict, tuple):
        with contextlib.suppress(TypeError):
            yield setter(**value) if type(value) is dict else setter(*value)
    yield setter(value)


def _put_accessors(name: str, module: str, steps: paths.Steps, content: tuple[Any, ...]) -> None:
    library, (getter, setters, value) = sys.modules[module], content

    def is_set(_: object = None) -> bool:
        return is_equal(getattr(library, getter)(), value)

    if not is_set() and not any(map(is_set, _ways_to_set(library, setters, value))):
        raise ValueError(f"{setters[0]} does not make it {value!r}")


def _put_call(name: str, module: str, steps: paths.Steps, content: tuple[Any, ...]) -> None:
    callee, *rounds = content
    for args, kwargs in rounds:
        callee = callee(*args, **kwargs)


def _clear_caches(module: str, steps: paths.Steps) -> None:
    """A library's own setter would have emptied those that stand beside what it sets."""
    for count in range(max(len(steps) - 1, 1), len(steps) + 1):
        with contextlib.suppress(AttributeError, TypeError):
            holder = places.read_safely(module, steps[:count])
            for name, cache in list(paths.attributes_of(holder).items()):
                if policy.is_cache(name) and type(cache) is dict:
                    cache.clear()


_PUT = {
    "call": _put_call,
    "slot": _put_slot,
    "items": _put_items,
    "members": _put_members,
    "whole": _put_whole,
    "accessors": _put_accessors,
}


def _reload(module: str, when: int) -> None:
    if loading.loaded_at.get(module, 0) < when:
        # It gives the new code to the old functions, classes and instances too.
        importlib.import_module("IPython.extensions.autoreload").superreload(sys.modules[module])
        again = [name for name in received if name.startswith(f"{module} ")]
        _waiting.update((name, None) for name in again if name != f"{module} reload")
        for name in again:
            _originals.pop(name, None)


def _apply(name: str) -> None:
    module, what = name.split(" ", 1)
    try:
        value = received[name]()
        if what.startswith("import "):
            imports.locations.update(value)
            imports.install()
            importlib.import_module(module)
        elif what == "reload":
            _reload(module, value)
        else:
            steps, how, content, _ = value
            with unwatched():
                _PUT[how](name, module, steps, content)
                if how in ("items", "members") and not imports.is_local(sys.modules[module]):
                    _clear_caches(module, steps)
    except Exception as error:
        subject = what.split(" ", 1)[1] if what[0].isdigit() else f"the import of {module}"
        notices.warn_once(f"state {subject}", f"{subject} could not be set in a worker: {error}")


def _next_due() -> str | None:
    """Imports come first, in the notebook's order. Nothing is put in a package while it is being
    imported, or one that changes it."""
    stack = loading.under_way()
    busy = {each.package for each in stack}
    for name in received if stack else ():
        module, what, *packages = name.split(" ")
        busy.update(packages if what == "import" and any(module == i.name for i in stack) else ())
    due = None
    for name in list(_waiting):
        module, what, *packages = name.split(" ")
        if module.partition(".")[0] in busy:
            continue
        if what == "import" and any(p in sys.modules and p not in busy for p in packages):
            return name
        if what != "import" and module in sys.modules:
            due = due or name
    return due


def apply_due(_: object = None) -> None:
    # An installed library is imported as the notebook found it: before any of this was set.
    while _waiting and all(each.is_local for each in loading.under_way()) and (name := _next_due()):
        if _waiting.pop(name, ABSENT) is not ABSENT:  # Else another thread has it.
            _apply(name)


def receive(name: str, load: Callable[[], Any]) -> None:
    """It waits for the next `apply_due`."""
    received[name], _waiting[name] = load, None
    if apply_due not in loading.on_end:
        loading.on_end.append(apply_due)
    loading.install()


def drop_doubles() -> None:
    """A library's hook hears of a rebuilt class, and may list it where it is listed already."""
    for holder, added in _added.values():
        ours = {id(each) for each in added if isinstance(each, type)}
        if ours and not isinstance(holder, set):
            once = {id(x) if id(x) in ours else -at: x for at, x in enumerate(holder)}
            with unwatched():
                _refill(holder, once.values())
