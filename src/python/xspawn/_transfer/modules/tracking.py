"""The tracker, kept up to date with imports. A module's state counts from the end of its import.

What one import changes in other modules is that import's effect. It is not sent, since a worker
gets it by making the same import.
"""

import sys
import types
from _thread import get_ident
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from importlib.util import _LazyModule  # type: ignore[attr-defined]
from typing import NamedTuple

from xspawn import _core
from xspawn._base import imports, loading, roles
from xspawn._transfer.model import classes, paths, policy
from xspawn._transfer.modules import listed, loggers, outlines
from xspawn._transfer.modules.differences import Change
from xspawn._transfer.modules.epochs import Epochs
from xspawn._transfer.modules.leftovers import DroppedNames, FormerDefinitions, LibraryReload
from xspawn._transfer.modules.locations import Location
from xspawn._transfer.modules.reload_times import ReloadTimes
from xspawn._transfer.modules.stages import Stages

# At most this many frames are searched for the modules that have asked for an import.
_DEEPEST_IMPORTER = 30
_DICTS_REPORT = sys.version_info >= (3, 12)


class Amendment(NamedTuple):
    """A place in another module that an import has changed."""

    module: str
    steps: paths.Steps
    is_new: bool


class Polled(NamedTuple):
    """The containers that a look compares, of those that cannot report their changes."""

    packages: list[str] | None  # This is None for all.
    all_collections: bool = False  # That is the lists, sets and deques of the other packages too.


@dataclass
class Effect:
    """The conditions under which a worker has to repeat an import."""

    began: float  # Workers repeat imports in this order.
    # The import has changed these packages. A worker repeats it once it has one of them.
    packages: set[str] = field(default_factory=set)
    # A library made the import by itself, from these modules or with an effect on them. It would do
    # so in a worker too, unless the changes sent to one of them say that it has done so already.
    importers: set[str] = field(default_factory=set)
    # These local packages have got subclasses, which matters to code that asks for those.
    subclassed: set[str] = field(default_factory=set)


def _importing_modules() -> set[str]:
    """List the installed modules whose code has led to this import, up to the user's own."""
    found: set[str] = set()
    frame: types.FrameType | None = sys._getframe()
    for _ in range(_DEEPEST_IMPORTER):
        if frame is None or imports.is_users(frame.f_globals):
            break
        name = dict.get(frame.f_globals, "__name__")
        if type(name) is str and not policy.is_machinery(name):
            found.add(name)
        frame = frame.f_back
    return found


def _is_ready(module: object) -> bool:
    """Tell whether a module has run. A lazy one has not, and another thread's may be running."""
    cls = type(module)
    if not issubclass(cls, types.ModuleType):
        return True
    if cls is _LazyModule:
        return False
    spec = paths.attributes_of(module).get("__spec__")
    return not (type(spec) is ModuleSpec and vars(spec).get("_initializing") is True)


def _is_generated(name: str) -> bool:
    """Tell whether a library or the shell has made this entry of sys.modules for its own use."""
    module = sys.modules.get(name)
    if policy.is_untracked(name) or not name.replace(".", "_").isidentifier():
        return True
    if not issubclass(type(module), types.ModuleType):
        return False
    own_name = paths.attributes_of(module).get("__name__")
    is_its_own = type(own_name) is str and own_name == name
    is_inside = "." in name and imports.is_installed(paths.package_of(name))
    return not _is_ready(module) or (is_its_own and is_inside)


def _subclassed_by(module: str) -> set[str]:
    """Name the packages of the other local modules from whose classes a module's own derive."""
    homes: set[str] = set()
    for cls in classes.defined_in(module, paths.globals_of(module).values()):
        homes.update(classes.homes_along_mro(cls))
    return {paths.package_of(home) for home in homes - {module} if imports.is_users_module(home)}


class Tracking:
    """The tracker with its import hooks. It follows only the thread that has created it.

    `before_import` is to look for changes, so that earlier ones are not taken for an import's.
    """

    def __init__(self, before_import: Callable[[Polled], None]) -> None:
        self.tracker = _core.StateTracker(policy)
        self.local_packages: list[str] = []
        self.effects: dict[str, Effect] = {}  # The keys are modules.
        self.reloads = ReloadTimes()
        self.epochs = Epochs(self.tracker)
        self.stages = Stages()
        self.former_definitions = FormerDefinitions(self.tracker)
        self._dropped_names = DroppedNames(self.tracker)
        self.put_by_hand: dict[str, None] = {}  # No import has made these entries of sys.modules.
        # Libraries' imports have set these environment variables, or deleted those with the value
        # None.
        self.variables_from_imports: dict[str, str | None] = {}
        self._before_import = before_import
        self._thread = get_ident()
        self._known: dict[str, int] = {}  # This has the id of each entry of sys.modules, by name.
        # These describe the outermost import that is under way.
        self._is_wanted = self._is_reload = self._has_effect = False
        self._has_reloaded = False  # The source of a local module has run to its end once more.
        self._library_reload: LibraryReload | None = None
        self._polled = Polled(None)
        self._importers: set[str] = set()
        self._variables_before: dict[str, str] = {}
        self._recorded: list[str] = []  # These are its modules that the tracker has got so far.
        # In the extension, cells may have changed these modules before there was a tracker.
        self.imported_earlier = frozenset[str]()
        self.absorb(Polled(None))
        self.epochs.end_import(self._recorded)
        loggers.note_imported()
        loading.on_begin.append(self._begin_import)
        loading.on_end.insert(0, self._end_import)
        loading.after_source.insert(0, self._note_success)
        loading.after_each.insert(0, self._note_version)
        loading.install()
        outlines.start_recording()

    def close(self) -> None:
        loading.on_begin.remove(self._begin_import)
        loading.on_end.remove(self._end_import)
        loading.after_source.remove(self._note_success)
        loading.after_each.remove(self._note_version)
        outlines.stop_recording()
        self.tracker.close()

    def is_calm(self) -> bool:
        """Tell whether a change that is found now cannot be an import's."""
        return get_ident() != self._thread or not loading.under_way()

    def begin_reload_in_place(self, name: str) -> None:
        """Stop comparing a module that `%autoreload` will empty, and refill after a failure."""
        self.tracker.set_aside(sys.modules.get(name), True)
        self.reloads.begin_in_place(name)

    def end_reload_in_place(self, name: str) -> None:
        """Record that `%autoreload` has updated the old objects, unless the source has raised."""
        self.tracker.set_aside(sys.modules.get(name), False)
        if self.reloads.end_in_place(name):
            self.absorb(Polled(self.local_packages))  # A worker repeats these updates by itself.
            self.former_definitions.note_update_in_place(name)

    def note_patch(self, name: str) -> None:
        """Record that `%autoreload` has changed a module without running its source again."""
        self.reloads.note_patch(name)
        self.absorb(Polled(self.local_packages))
        self.epochs.note_patch(self._all_changes(), name)

    def absorb(self, polled: Polled, has_new_modules: bool = True) -> list[Amendment]:
        """Attribute the changes since the last look to an import, and return them."""
        found = self.tracker.absorb(self._new_modules() if has_new_modules else [], *polled)
        return [
            Amendment(module, (*steps, (how, key)), new) for module, steps, how, key, new in found
        ]

    def note_modules(self) -> None:
        """Find what has come into sys.modules outside this thread's imports."""
        if get_ident() != self._thread or loading.under_way():
            return
        if not (names := _core.rebound_modules(self._known)):
            return
        for name in names:
            is_imported = name not in self._known and name in imports.sought
            if not is_imported and not _is_generated(name):
                self.put_by_hand[name] = None
        self.tracker.absorb(self._new_modules(), [])

    def _new_modules(self) -> list[tuple[str, object, bool]]:
        """List the modules to be recorded. Those of a package wait until its import has ended."""
        busy = list({each.package for each in loading.under_way()})
        batch: list[tuple[str, object, bool]] = []
        for name in _core.rebound_modules(self._known, ignored=busy):
            module = sys.modules.get(name)
            if not _is_ready(module):
                continue
            self._known[name] = id(module)
            if not issubclass(type(module), types.ModuleType) or policy.is_untracked(name):
                continue
            own_name = paths.attributes_of(module).get("__name__")
            if type(own_name) is str and own_name == name:
                is_local = imports.is_local(module)
                batch.append((name, module, is_local))
                self._recorded.append(name)
                if is_local and paths.package_of(name) not in self.local_packages:
                    self.local_packages.append(paths.package_of(name))
        return batch

    def _effect_of(self, which: loading.Import) -> Effect:
        """Return an import's entry in `effects`, which this adds if there is none."""
        return self.effects.setdefault(which.name, Effect(which.began))

    def _note_effects(self, importer: loading.Import, amendments: list[Amendment]) -> None:
        """Record those of an import's changes for which workers must repeat it."""
        is_nested = bool(loading.under_way())
        for module, steps, is_new in amendments:
            package = paths.package_of(module)
            how, key = steps[-1]
            if package in self.local_packages and module != importer.name:
                outlines.note_effect(importer.name, Location(module, steps))
            elif importer.name in self.effects and package in self.effects[importer.name].packages:
                continue
            # Filling another package's cache or weak container does not count as an effect.
            is_cached_call = how == "cached" or (how == "weak" and not importer.is_local)
            is_own_doing = is_nested and package == importer.package
            is_bookkeeping = how == "attribute" and key in policy.BOOKKEEPING
            if is_cached_call or is_own_doing or is_bookkeeping:
                continue
            is_unsent = listed.is_listed(module, steps) or policy.is_machinery(module)
            if is_unsent and not importer.is_local:
                continue
            # A library that another one has imported may add old names back to a third, for its own
            # use.
            if is_nested and len(steps) == 1 and not importer.is_local and is_new:
                continue
            if self._is_wanted or importer.is_local:
                self._effect_of(importer).packages.add(package)
            else:
                self._has_effect = True
                if package == importer.package:
                    self._importers.add(module)

    def note_effects_so_far(self) -> None:
        """Absorb the changes of the import that is under way, if there is one."""
        if not self.is_calm():
            amendments = self.absorb(Polled(self.local_packages))
            self._note_effects(_entry_of(loading.under_way()), amendments)

    def _has_outgrown_polling(self, nested: loading.Import) -> bool:
        """Tell whether a library's own import has become large enough to poll every package for.

        Where dicts do not report, all that it does to other packages would else count as changes.
        """
        packages = self._polled.packages
        if _DICTS_REPORT or packages is None:
            return False
        return nested.package not in packages and nested.package not in sys.stdlib_module_names

    def _begin_import(self, which: loading.Import) -> None:
        if get_ident() != self._thread:
            return
        if stack := loading.under_way():
            if self._has_outgrown_polling(which):
                self._note_effects(_entry_of(stack), self.absorb(Polled(self._polled.packages)))
                self._polled = Polled(None)
                self._before_import(self._polled)
            self._note_effects(_entry_of(stack), self.absorb(Polled([]), has_new_modules=False))
            self._before_import(Polled([which.package]))
            return
        self._is_wanted, self._has_effect = loading.is_asked_for_by_user(), False
        self._importers = set() if self._is_wanted else _importing_modules()
        is_again = which.name in self._known and which.name in sys.modules
        self._is_reload, self._has_reloaded = which.is_local and which.name in self._known, False
        # To poll every package for each import would be slow. What an import does to a slot or a
        # closure in another package therefore counts as a change, and is sent. But a member that it
        # adds to a list would then be there twice, so the user's imports poll all of those.
        is_users = self._is_wanted or which.is_local
        is_standard = which.package in sys.stdlib_module_names
        near = {which.package, *self.local_packages, *map(paths.package_of, self._importers)}
        packages = None if self._is_wanted and not _DICTS_REPORT else sorted(near)
        self._polled = Polled(packages, all_collections=is_users and not is_standard)
        self._before_import(self._polled)
        if is_again and self._is_wanted and not which.is_local and not is_standard:
            self._library_reload = LibraryReload(which.name)
        self._recorded = [which.name] if self._is_reload or self._library_reload else []
        if is_users:
            changes = self._all_changes()
            self.epochs.begin_import(changes, which.name if self._is_reload else None)
            self.stages.begin_users_import(changes if roles.is_host() and not is_standard else [])
        # What a reload binds counts as its import's only if it succeeds. Workers do not repeat one
        # that fails, so they get what it has bound by then as changes.
        if self._is_reload and is_again:
            self.tracker.set_aside(sys.modules[which.name], True)
        self._variables_before = _core.environment()
        loggers.note_changes()

    def _note_success(self, which: loading.Import) -> None:
        if get_ident() == self._thread and self._is_reload and len(loading.under_way()) == 1:
            self._has_reloaded = True
            self.tracker.set_aside(sys.modules.get(which.name), False)

    def _is_failed_reload(self) -> bool:
        """Tell whether the import that is just ending is a reload which has raised."""
        return self._is_reload and not self._has_reloaded and not loading.under_way()

    def _end_import(self, which: loading.Import) -> None:
        if get_ident() != self._thread:
            return
        is_outermost = not loading.under_way()
        polled = self._polled if is_outermost else Polled([which.package])
        if polled.packages is not None and is_outermost:
            # The import may have brought in more local packages.
            polled = polled._replace(packages=[*polled.packages, *self.local_packages])
        self._note_effects(which, self.absorb(polled))
        if outlines.record_effects(which.name):
            self._effect_of(which).packages.add(which.package)
        self.put_by_hand.pop(which.name, None)
        if which.name not in sys.modules:
            self.effects.pop(which.name, None)  # The import has failed.
        elif self._is_failed_reload():
            self.tracker.set_aside(sys.modules[which.name], False)
        elif is_outermost and self._is_reload:
            self.reloads.note_reload(which.name)
        elif is_outermost and self._importers and self._leaves_a_trace(which):
            self._effect_of(which).importers |= self._importers
        if is_outermost:
            self._end_outermost_import(which)

    def _end_outermost_import(self, which: loading.Import) -> None:
        if self._library_reload:
            self._library_reload.note_new_values(self.tracker)
            self._library_reload = None
        if self._is_wanted or which.is_local:
            self.epochs.end_import(self._recorded)
        if roles.is_host():
            self.stages.end_import(self._recorded, self._variables_before)
        loggers.note_imported(is_library=not which.is_local)
        if not which.is_local:
            self.note_variables_since(self._variables_before)
        self.tracker.set_foreign([])

    def _all_changes(self) -> list[Change]:
        return [Change.of(fields) for fields in self.tracker.changes_since(0).values() if fields]

    def _note_version(self, which: loading.Import) -> None:
        if which.is_local and get_ident() == self._thread and not self._is_failed_reload():
            self.reloads.note_import(which.name)
            if subclassed := _subclassed_by(which.name):
                self._effect_of(which).subclassed = subclassed
            self.epochs.note_local_import(which.name, self._dropped_names.note_import(which.name))
            self.former_definitions.note_import(which.name)

    def note_variables_since(self, before: dict[str, str]) -> None:
        """Attribute the changes in the environment since `before` to a library's import."""
        now = _core.environment()
        for name, _ in now.items() ^ before.items():
            self.variables_from_imports[name] = now.get(name)

    def _leaves_a_trace(self, which: loading.Import) -> bool:
        """Tell whether an import has done more than bind a name in the function that made it."""
        return self._has_effect or which.package in map(paths.package_of, self._importers)


def _entry_of(stack: list[loading.Import]) -> loading.Import:
    """Return the import by which the innermost package was entered."""
    at = len(stack) - 1
    while at > 0 and stack[at - 1].package == stack[at].package:
        at -= 1
    return stack[at]
