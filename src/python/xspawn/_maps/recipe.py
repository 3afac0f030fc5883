"""A map's recipe: all that its results depend on, besides their items.

A named map's folder keeps it as recipe.json:

    {"version": 1, "entries": {TITLE: DIGEST}, "guesses": {TITLE: DIGEST},
     "of_items": {TITLE: DIGEST}, "variables": {NAME: DIGEST},
     "settings": {PACKAGE: {TITLE: DIGEST}}, "covered": {MODULE: [NAME, ...]},
     "guessed": [NAME, ...], "has_generators": BOOLEAN, "is_seeded": BOOLEAN,
     "item_keys": DIGEST}

Results are reused only between recipes whose entries are all equal. A guess counts only where both
have it, since a name that was not bound cannot have been used. "of_items" has what the items' own
functions and classes reach. That is part of each item's key, and is kept only to name a change.

The other fields serve uses.py. "variables" and "settings" have the whole environment and the state
of every library, of which only what the workers turn out to use counts. The next three tell the
workers what to watch: the user's modules, each with the names that need no watching, the globals
that a string may name, and whether the function reaches a random generator.
"""

import ast
import dataclasses
import functools
import importlib.util
import json
import os
import random
import sys
from collections.abc import Iterable
from pathlib import Path

from xspawn import _core
from xspawn._base import imports, roles
from xspawn._maps import library_state
from xspawn._maps.plan import MapPlan
from xspawn._maps.reach import OPAQUE, Reach
from xspawn._ranks import fixed
from xspawn._transfer.modules import initializers, opaque, watch
from xspawn._transfer.values import generators

_FORMAT, FILE = 1, "recipe.json"
_IMPORTING = frozenset(["__import__", "import_module"])


def digest_of(entries: dict[str, str]) -> str:
    """Return one digest of all entries, or a random one if an entry cannot be compared."""
    if any(digest.startswith(OPAQUE) for digest in entries.values()):
        return os.urandom(16).hex()
    return _core.digest(repr(sorted(entries.items())).encode())


def _change(title: str, before: str | None, now: str | None) -> str | None:
    """Return a phrase for how an entry has changed, or None if it has not."""
    if now and now.startswith(OPAQUE):
        return f"{title} may have changed (it holds a {now[1:]}, which cannot be compared)"
    if before == now:
        return None
    if before is None:
        return f"{title} is new"
    return f"{title} has changed" if now else f"{title} is no longer in use"


def _changes(before: dict[str, str], now: dict[str, str], titles: Iterable[str]) -> list[str]:
    found = (_change(title, before.get(title), now.get(title)) for title in titles)
    return [change for change in found if change]


def changes_between(before: dict[str, str], now: dict[str, str]) -> list[str]:
    return _changes(before, now, {**now, **before})


@dataclasses.dataclass
class Recipe:
    """The contents of recipe.json. The module's docstring explains the fields."""

    entries: dict[str, str]
    guesses: dict[str, str]
    of_items: dict[str, str] = dataclasses.field(default_factory=dict)
    variables: dict[str, str] = dataclasses.field(default_factory=dict)
    settings: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    covered: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    guessed: list[str] = dataclasses.field(default_factory=list)
    has_generators: bool = False
    is_seeded: bool = False  # This is true if the notebook has seeded a library's global generator.
    item_keys: str = ""  # This is one digest of all the items in order. It is empty for a stream.

    def changes_since(self, earlier: "Recipe") -> list[str]:
        """Return a phrase for each difference. Entries that both recipes have come first."""
        before, now = {**earlier.guesses, **earlier.entries}, {**self.guesses, **self.entries}
        common = [title for title in now if title in before]
        others = [title for title in {**self.entries, **earlier.entries} if title not in common]
        return _changes(before, now, common) + _changes(before, now, others)

    def changes_in_items_since(self, earlier: "Recipe") -> list[str]:
        common = [title for title in self.of_items if title in earlier.of_items]
        return _changes(earlier.of_items, self.of_items, common)

    def take_over(self, earlier: "Recipe") -> None:
        """Adopt an earlier recipe's guesses, which must be handed on together with its results."""
        self.guesses = {**earlier.guesses, **self.guesses}

    def digest(self) -> str:
        return digest_of({**self.guesses, **self.entries})

    def write(self, folder: str) -> None:
        record = {"version": _FORMAT, **dataclasses.asdict(self)}
        Path(folder, FILE).write_text(json.dumps(record, indent=1), encoding="ascii")


def read(folder: str) -> Recipe | None:
    """Return the recipe in a job's folder.

    Return None for a launch, and for a recipe that is cut short or of a later format.
    """
    try:
        record = json.loads(Path(folder, FILE).read_bytes())
        if record["version"] != _FORMAT:
            return None
        names = {field.name for field in dataclasses.fields(Recipe)}
        return Recipe(**{name: value for name, value in record.items() if name in names})
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        return None


@functools.lru_cache(maxsize=1024)
def digest_of_source(source: bytes) -> str:
    """Return a digest of a module's syntax tree, so that comments and layout do not count."""
    try:
        return _core.digest(ast.dump(ast.parse(source)).encode(errors="backslashreplace"))
    except (SyntaxError, ValueError, RecursionError):
        return _core.digest(source)


def _installation_of(package: str) -> str:
    """Return a stamp that changes when a package is installed anew, without importing it."""
    path = imports.file_of(sys.modules.get(package))
    if package not in sys.modules:
        path = getattr(importlib.util.find_spec(package), "origin", None)
    if not path or (imports.is_local_file(path) and path.endswith(".py")):
        return ""
    return _core.file_stamp(os.fsencode(path))


def installations(packages: Iterable[str]) -> dict[str, str]:
    """Return the entries for those of these packages that are installed."""
    found = {}
    for package in sorted(set(packages) - sys.stdlib_module_names):
        if package.isidentifier() and (stamp := _installation_of(package)):
            found[f"the installation of `{package}`"] = stamp
    return found


class Libraries:
    """A source of recipe entries for the modules that some code uses, cached during one map."""

    def __init__(self, with_state: bool = True) -> None:
        """Begin with an empty cache. Without state, entries cover only sources and installs."""
        self._state, self._with_state = library_state.LibraryState(), with_state
        self._reached: dict[int, dict[str, str]] = {}  # The keys are the ids of changes.
        self._known: dict[tuple[frozenset[str], bool], Recipe] = {}

    def recipe_for(self, modules: frozenset[str], may_import_any: bool = False) -> Recipe:
        if (modules, may_import_any) not in self._known:
            self._known[modules, may_import_any] = self._find(modules, may_import_any)
        return self._known[modules, may_import_any]

    def _find(self, modules: frozenset[str], may_import_any: bool) -> Recipe:
        found = Recipe({}, {})
        local, imported = fixed.local_modules(sorted(modules), may_import_any)
        for name, version in local.items():
            found.entries[f"the module `{name}`"] = digest_of_source(bytes(version.source))
        packages = {name.partition(".")[0] for name in imported} - {"", "__main__", "xspawn"}
        found.entries.update(installations(packages))
        if self._with_state:
            for change in self._state.concerning(packages):
                self._add_change(found.entries if change.is_certain else found.guesses, change)
        return found

    def _add_change(self, into: dict[str, str], change: library_state.LibraryChange) -> None:
        if id(change) not in self._reached:
            self._reached[id(change)] = Reach(change.value, "it").entries
        # Several places may have one title, such as two changes of one dict.
        parts = {**self._reached[id(change)], "earlier": into.get(change.title, "")}
        unknown = [each for each in parts.values() if each.startswith(OPAQUE)]
        into[change.title] = unknown[0] if unknown else digest_of(parts)

    def all_settings(self) -> dict[str, dict[str, str]]:
        """Return, by package, the entries for all that the notebook has set there."""
        found: dict[str, dict[str, str]] = {}
        for change in self._state.changes:
            if change.is_certain:
                self._add_change(found.setdefault(change.package, {}), change)
        return found

    def with_dependencies(self, packages: set[str]) -> set[str]:
        """Add the libraries that these packages use, except those of the standard library."""
        return packages | (self._state.with_dependencies(packages) - sys.stdlib_module_names)


def _of_text(text: str) -> str:
    return _core.digest(text.encode(errors="backslashreplace"))


def _add_variables(recipe: Recipe) -> None:
    """Add the environment variables that the notebook has set or deleted.

    Native code or another program may read those unseen. The workers report what Python code reads.
    """
    recipe.variables = {name: _of_text(value) for name, value in os.environ.items()}
    from_imports = watch.current.tracking.variables_from_imports if watch.current else {}
    deleted = roles.VARIABLES_AT_START.keys() - os.environ.keys()
    for name in sorted({*fixed.variables_set_here(), *deleted}):
        # Imports set variables too, and another kernel need not have made those imports.
        is_an_imports = name in from_imports and from_imports[name] == os.environ.get(name)
        into = recipe.guesses if is_an_imports else recipe.entries
        into[f"the environment variable {name}"] = recipe.variables.get(name, "deleted")


def _add_arguments(recipe: Recipe) -> None:
    """Add `sys.argv`, unless it still holds the arguments that the kernel was started with.

    Those differ each time, and mean nothing to a cell.
    """
    words = list(map(str, sys.argv))
    of_kernel = {*sys.orig_argv, "--ext=xspawn"}
    if not (roles.current.has_notebook and words[1:] and of_kernel.issuperset(words[1:])):
        recipe.entries["`sys.argv`"] = _of_text(repr(words))


def _add_what_to_watch(recipe: Recipe, reached: Reach) -> None:
    """Fill in the fields that tell the workers which names and generators to watch."""
    for name, module in list(sys.modules.items()):
        is_local = imports.is_local(module) and name.partition(".")[0] != "xspawn"
        if name == "__main__" or (is_local and module is not sys.modules["__main__"]):
            recipe.covered[name] = sorted(reached.covered[name])
    recipe.guessed = sorted(reached.deferred - reached.covered["__main__"])
    recipe.has_generators = bool(reached.generators)
    recipe.is_seeded = opaque.content_of(vars(random)["_inst"]) is not None
    for generator in (generators.NUMPY, generators.TORCH):
        if (library := sys.modules.get(generator.module)) and generator.read(library):
            recipe.is_seeded = True


def _add_versions(recipe: Recipe, modules: set[str]) -> None:
    """Add the `__version__` of each package that the code uses.

    A kernel goes on running the version that it imported, whatever has been installed since.
    """
    for package in sorted({name.partition(".")[0] for name in modules}):
        version = getattr(sys.modules.get(package), "__dict__", {}).get("__version__")
        if isinstance(version, str):
            recipe.guesses[f"the version of `{package}`"] = _of_text(version)


def of_reach(reached: Reach, libraries: Libraries) -> Recipe:
    """Return the recipe for what a search has reached, and for the modules that this uses."""
    may_import_any = bool(reached.names & _IMPORTING)
    modules = {*reached.modules, *(reached.words if may_import_any else ())}
    # `from package import name` may import a module.
    modules |= {
        f"{module}.{name}"
        for module in reached.modules - {"__main__"}
        if module.partition(".")[0] not in sys.stdlib_module_names
        and not imports.is_installed(module)
        for name in reached.names
    }
    of_modules = libraries.recipe_for(frozenset(modules), may_import_any)
    return Recipe(
        {**reached.entries, **of_modules.entries}, {**reached.guesses, **of_modules.guesses}
    )


def of_map(function: object, plan: MapPlan, libraries: Libraries) -> Recipe:
    """Return the whole recipe of a map of this function."""
    set_ups = [each for _, each in initializers.registered.values()]
    reached = Reach(function, "the function", defers_guesses=True)
    recipe = of_reach(reached, libraries)
    if set_ups:
        recipe.entries["an initializer"] = of_reach(Reach(set_ups, "all"), libraries).digest()
    recipe.entries["the version of Python"] = _of_text(sys.implementation.cache_tag)
    recipe.entries["`nprocs=`"] = _of_text(str(plan.nprocs))
    recipe.entries["`env=`"] = digest_of({name: _of_text(v) for name, v in plan.variables.items()})
    _add_variables(recipe)
    _add_arguments(recipe)
    _add_what_to_watch(recipe, reached)
    recipe.settings = libraries.all_settings()
    _add_versions(recipe, reached.modules)
    return recipe
