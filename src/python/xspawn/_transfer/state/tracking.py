"""The tracker, kept up to date with imports: a module's state counts from the end of its import."""

import contextlib
import sys
import threading
import time
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from xspawn import _core
from xspawn._base import imports, loading
from xspawn._transfer.registry import ABSENT
from xspawn._transfer.state import intent, paths, places, policy
from xspawn._transfer.state.opaque import Opaque


class Change(NamedTuple):
    """In one holder."""

    module: str
    steps: paths.Steps
    how: str
    obj: Any
    holder: Any
    entries: list[tuple[Any, Any, Any]]  # Key, old and new; for members None and two lists.
    # If the holder came after the import: the last that did not, as (steps to it, obj, holder).
    anchor: tuple[int, Any, Any] | None
    is_local: bool


def _is_same(old: Any, new: Any) -> bool:
    return places.is_plain(new) and places.is_plain(old) and old == new


def _is_effect(change: Change, key: Any, new: Any) -> bool:
    """Of an installed library's import. Plain data in a private table is taken for a cache."""
    names = [str(name) for how, name in (*change.steps, (change.how, key)) if how == "attribute"]
    is_private_table = change.how == "item" and names[-1].startswith("_")
    return not any(map(policy.is_cache, names)) and not (
        is_private_table and places.is_plain(new, depth=0) and not change.is_local
    )


def _is_noise(change: Change, key: Any, old: Any, new: Any) -> bool:
    if (
        type(old) is type(new)
        and type(new) in (int, float, str, bytes, tuple)
        and _is_same(old, new)
    ):
        return True
    if change.how == "item":
        return type(key) is int and key > 1 << 32  # An address.
    if change.how != "attribute":
        return False
    if old is ABSENT and not change.steps:
        # What an import, or a lazy module's own hook, has put there.
        if issubclass(type(new), types.ModuleType):
            return intent.home_of(new) == f"{change.module}.{key}"
        if callable(new) and "__getattr__" in {*change.holder, *vars(type(change.obj))}:
            return intent.package_of(intent.home_of(new)) == intent.package_of(change.module)
    return policy.is_bookkeeping("" if change.steps else change.module, key)


class Tracking:
    def __init__(self, before_import: Callable[[], bool], has_opaque: bool) -> None:
        self.tracker = _core.StateTracker(policy)
        self.opaque = Opaque(self.tracker)
        self.local_packages: set[str] = set()
        # By module, in the order of their imports: the packages that the import changed.
        self.effects: dict[str, set[str]] = {}
        self.reloads: dict[str, int] = {}  # When each local module was last reloaded.
        self.imports = 0  # How many have ended.
        self._before_import, self._has_opaque = before_import, has_opaque
        self._thread = threading.get_ident()
        self._known: set[str] = set()
        self._modules_seen = 0
        self._is_wanted = self._is_reload = False  # Of the outermost import.
        self._outermost = ""
        self._add_new_modules()
        loading.on_begin.append(self._begin_import)
        loading.on_end.insert(0, self._end_import)
        loading.install()

    def close(self) -> None:
        loading.on_begin.remove(self._begin_import)
        loading.on_end.remove(self._end_import)

    def look(self, packages: Iterable[str] | None = None, is_import: bool = False) -> list[Change]:
        """Lists, sets and the like are compared only in `packages`, or in all if that is None."""
        is_own = threading.get_ident() == self._thread
        is_calm = not is_import and is_own and not loading.under_way()
        if is_calm and self._modules_seen != len(sys.modules):
            self._modules_seen = len(sys.modules)
            self._add_new_modules()
        changes = []
        for fields in self.tracker.look(
            None if packages is None else [*packages], is_import, is_own
        ):
            change = Change(*fields)
            if entries := [entry for entry in change.entries if not _is_noise(change, *entry)]:
                changes.append(change._replace(entries=entries))
        return changes

    @contextlib.contextmanager
    def unwatched(self) -> Iterator[None]:
        self._before_import()
        try:
            yield
        finally:
            self.look()  # Not as an import's: a new process would not have these objects.

    def note_reload(self, name: str) -> None:
        self.reloads[name] = time.time_ns()

    def _add_new_modules(self) -> None:
        if not (new := sys.modules.keys() - self._known):
            return
        busy = {each.package for each in loading.under_way()}
        inside = tuple(f"{package}." for package in busy)
        new = {name for name in new - busy if not str(name).startswith(inside)}
        batch = []
        for name in filter(new.__contains__, list(sys.modules)) if len(new) > 1 else new:
            module = sys.modules.get(name)
            is_module = issubclass(type(module), types.ModuleType)
            names = paths.attributes_of(module) if is_module else {}
            is_lazy = type(module).__module__ == "importlib.util"
            is_running = getattr(names.get("__spec__"), "_initializing", False) is True
            if is_lazy or is_running:
                continue
            self._known.add(name)
            for ignored in policy.IGNORED.get(name, "").split():
                self.tracker.ignore(names.get(ignored))
            if names.get("__name__") == name and not policy.is_left_alone(name):
                batch.append((name, module, is_local := imports.is_local(module)))
                self.local_packages.update([intent.package_of(name)] if is_local else [])
        found = self.tracker.add_modules(batch)
        self.opaque.add(found if self._has_opaque else ())

    def _note_effects(self, importer: loading.Import, packages: list[str] | None) -> None:
        for change in self.look(packages, is_import=True):
            package = intent.package_of(change.module)
            is_effect = importer.is_local or any(
                _is_effect(change, k, v) for k, _, v in change.entries
            )
            is_own_doing = package == importer.package and packages is not None
            # A library that another has brought in gives old names back to a third, for itself.
            is_shim = importer.package != self._outermost and not importer.is_local
            is_shim &= not change.steps and all(old is ABSENT for _, old, _ in change.entries)
            if (
                is_effect
                and not (is_own_doing or is_shim)
                and (self._is_wanted or importer.is_local)
            ):
                self.effects.setdefault(importer.name, set()).add(package)

    def _begin_import(self, which: loading.Import) -> None:
        if threading.get_ident() != self._thread:
            return
        if stack := loading.under_way():
            self._note_effects(_entry_of(stack), [which.package])
        else:
            self._is_wanted = self._before_import() or loading.is_asked_for_by_user()
            self._outermost = which.package
            self._is_reload = which.is_local and which.name in self._known

    def _end_import(self, which: loading.Import) -> None:
        if threading.get_ident() != self._thread:
            return
        is_outermost = not loading.under_way()
        self._note_effects(which, None if is_outermost else [which.package])
        if which.name not in sys.modules:
            self.effects.pop(which.name, None)  # It failed.
        elif is_outermost and self._is_reload:
            self.note_reload(which.name)
        self._known.discard(which.name)
        self._add_new_modules()
        self.imports += 1


def _entry_of(stack: list[loading.Import]) -> loading.Import:
    """The import by which the innermost package was entered."""
    at = len(stack) - 1
    while at > 0 and stack[at - 1].package == stack[at].package:
        at -= 1
    return stack[at]
