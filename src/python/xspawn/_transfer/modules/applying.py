"""Applying the notebook's changes to this process's modules, each once its module is imported.

binding_names.py lists the sorts of binding, and putting.py writes a place into its module.
"""

import contextlib
import importlib
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from xspawn._base import imports, loading, notices
from xspawn._transfer.model import paths
from xspawn._transfer.model.manifest import LazyValue
from xspawn._transfer.model.registry import ABSENT
from xspawn._transfer.modules import (
    binding_names,
    getters,
    past_views,
    putting,
    reloading,
    rewinding,
    staging,
    written,
)
from xspawn._transfer.modules.binding_names import Sort
from xspawn._transfer.modules.places import is_equal

received: dict[str, LazyValue] = {}

_current: set[str] = set()  # The owner still has these bindings. A reload there has ended others.
_waiting: dict[str, None] = {}
_tracked: set[str] = set()  # The bindings that have been applied where a tracker sees them.


class _State(threading.local):
    is_inside_import = False  # Whether an import is under way around the present binding.
    loads_at = 0  # The present binding's value is being loaded inside so many imports.
    repeated = ""  # The present binding repeats the import of this module.


_state = _State()


class StillLoading(BaseException):
    """The signal that a binding must wait for a value or a module that this thread is loading.

    Loading that has imported the binding's module, and the binding holds one of its objects or
    already has the outcome of that import.
    """


def _reload(module: str, sent: int | tuple[int, ...]) -> None:
    """Repeat a reload if that is due, and have the module's changes applied again."""
    if reloading.catch_up(module, sent):
        for name in received:
            parsed = binding_names.parse(name)
            if parsed.module == module and parsed.sort is not Sort.RELOAD and name in _current:
                _waiting[name] = None
        paths.forget_originals(module)
        written.forget(module)


def _load(name: str) -> Any:
    outer, _state.loads_at = _state.loads_at, len(loading.under_way())
    try:
        return received[name].load()
    finally:
        _state.loads_at = outer


def _apply(name: str) -> None:
    """Load and apply one binding."""
    module, sort, _ = binding_names.parse(name)
    value = _load(name)
    if sort is Sort.IMPORT:
        imports.locations.update(value)
        imports.install()
        outer, _state.repeated = _state.repeated, module
        try:
            importlib.import_module(module)
        finally:
            _state.repeated = outer
    elif sort is Sort.RELOAD:
        _reload(module, value)
    else:
        steps, how, content, serial = value
        put = putting.Put(binding_names.number_of(name), module, steps, how, content, bool(serial))
        if put.has_all_members and paths.package_of(module) in _changed_by(_running()):
            raise StillLoading  # The import would add its members once more.
        with rewinding.clock.apart():
            putting.carry_out(put)
        if serial or how in ("whole", "count"):
            _tracked.add(name)


def _warn_of_failure(name: str, error: Exception) -> None:
    module, sort, title = binding_names.parse(name)
    subject = title if sort is Sort.PLACE else f"the import of {module}"
    notices.warn_once(f"state {subject}", f"{subject} could not be set in a worker: {error}")


def _is_over_before(earlier: str, later: str) -> bool:
    """Tell whether the import of one binding had ended, in the notebook, when another's began."""
    beginnings = list(received)
    if beginnings.index(earlier) >= beginnings.index(later):
        return False
    modules = [binding_names.parse(name).module for name in (earlier, later)]
    ends = [module for module in past_views.epochs_by_module() if module in modules]
    return ends == modules


def _changed_by(imports_under_way: Iterable[str]) -> set[str]:
    """Return the packages that the imports of these bindings change."""
    details = (binding_names.parse(name).detail for name in imports_under_way)
    return {paths.package_of(other) for detail in details for other in detail.split()}


def _bindings_of(wanted: Iterable[loading.Import], among: Iterable[str]) -> list[str]:
    """Pick the bindings that would repeat these imports."""
    prefixes = tuple(binding_names.of(each.name, Sort.IMPORT, "") for each in wanted)
    return [name for name in list(among) if name.startswith(prefixes)] if prefixes else []


def _running() -> list[str]:
    """List the bindings of the imports that are under way."""
    return _bindings_of(loading.under_way(), received)


def _due() -> list[str]:
    """List the next import that can be repeated now, or else all other bindings that are due.

    Imports come first, in the notebook's order. Nothing is put in a package while it is being
    imported, or while a module that changes it is, except in a module that the notebook had
    finished importing before, or by an import that it had finished before.
    """
    running, imported = _running(), {each.package for each in loading.under_way()}
    busy = imported | _changed_by(running)
    due = []
    for name in list(_waiting):
        module, sort, others = binding_names.parse(name)
        if sort is not Sort.IMPORT and module not in sys.modules:
            continue
        if paths.package_of(module) in busy and not rewinding.was_finished_earlier(module):
            continue
        if sort is not Sort.IMPORT:
            due.append(name)
        elif present := {paths.package_of(m) for m in others.split() if m in sys.modules}:
            ahead = (each for each in running if not _is_over_before(name, each))
            if present - imported - _changed_by(ahead):
                return [name]
    return due


def _due_for_library() -> list[str]:
    """List the bindings that an installed library's import may need, such as `np.float = float`."""
    if not (titles := rewinding.attributes_in_force()):
        return []
    return [name for name in list(_waiting) if binding_names.parse(name).detail in titles]


def _in_turn() -> Iterator[str]:
    """Yield the waiting bindings as they become due."""
    is_in_library = not all(each.is_local for each in loading.under_way())
    while _waiting and (names := _due_for_library() if is_in_library else _due()):
        yield from names


def can_wait() -> bool:
    """Tell whether a binding that fails to load now can be tried again after an import."""
    return _state.is_inside_import


def _apply_at_present(name: str) -> None:
    outer, _state.is_inside_import = _state.is_inside_import, bool(loading.under_way())
    try:
        with staging.paused(), rewinding.clock.at_present():
            _apply(name)
    finally:
        _state.is_inside_import = outer


def _import_package_of(name: str) -> None:
    """Import the package of a module whose import is due, while that binding is still waiting.

    The end of the package's import applies what is due then, and so must find this binding first.
    """
    module, sort, _ = binding_names.parse(name)
    package, _, _ = module.rpartition(".")
    if sort is Sort.IMPORT and package and package not in sys.modules and name in _waiting:
        # The module's own import meets the same error, and reports it.
        with contextlib.suppress(Exception), staging.paused(), rewinding.clock.at_present():
            importlib.import_module(package)


def apply_due() -> None:
    """Apply the waiting bindings whose modules have been imported."""
    later: dict[str, None] = {}
    refused: set[str] = set()
    for name in _in_turn():
        _import_package_of(name)
        if _waiting.pop(name, ABSENT) is ABSENT:  # An import or another thread has taken it.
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


def repeat_reloads() -> None:
    """Apply the waiting bindings at once if one of them reloads a module that is here."""
    waiting = map(binding_names.parse, list(_waiting))
    if any(each.sort is Sort.RELOAD and each.module in sys.modules for each in waiting):
        apply_due()


def _keep_order(which: loading.Import) -> None:
    """Keep a value from importing a plugin that is about to run, or whose turn comes after that."""
    outer = loading.under_way()[: _state.loads_at]
    if which.name not in sys.modules and any(each.name == which.name for each in outer):
        raise StillLoading
    is_asked_by_value = bool(outer) and len(outer) == len(loading.under_way())
    if is_asked_by_value and _changed_by(_bindings_of([which], _waiting)) & _changed_by(_running()):
        raise StillLoading


def _before_source(which: loading.Import) -> None:
    """Give a repeated import the changes that it may need. They were waiting for it to go first."""
    if which.name == _state.repeated:
        apply_due()


def _after_import(which: loading.Import) -> None:
    if which.name == _state.repeated:
        return  # `apply_due` goes on by itself. To call it here would nest it once for each import.
    stack = loading.under_way()
    if which.is_local or not stack or stack[-1].package != which.package:
        apply_due()


def receive(name: str, value: LazyValue) -> None:
    """Keep a binding for the next `apply_due`."""
    received[name], _waiting[name] = value, None
    _current.add(name)
    _tracked.discard(name)
    if _after_import not in loading.after_each:
        # No other listener must have begun its work when this one refuses an import.
        loading.before_each.insert(0, _keep_order)
        loading.before_source.append(_before_source)
        loading.after_each.append(_after_import)
    loading.install()


def keep_only(names: Iterable[str]) -> None:
    """Note which bindings the owner still has. A reload does not apply the others again."""
    _current.clear()
    _current.update(names)


def has_put(module: str, steps: paths.Steps, content: tuple[object, ...]) -> bool:
    """Tell whether a binding has put this plain content at a place."""
    for name in _tracked:
        if binding_names.parse(name).module == module:
            sent_steps, _, sent_content, _ = received[name].load()
            if sent_steps == steps and is_equal(sent_content, content):
                return True
    return False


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
