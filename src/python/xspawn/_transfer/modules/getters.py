"""State that the tracker cannot see, but that a getter shows: native settings and properties.

The cells' text only suggests which getters to try. They are called at a hand-over, and a worker
calls the setter only if its own getter disagrees. The same route serves cells that ran before
xspawn was loaded, when there was no tracker.
"""

import ast
import dis
import re
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from xspawn import _core
from xspawn._base import imports
from xspawn._transfer.changes import statements
from xspawn._transfer.changes.statements import AccessPath, CodeFacts
from xspawn._transfer.definitions import kinds
from xspawn._transfer.model import paths, policy
from xspawn._transfer.model.registry import ABSENT
from xspawn._transfer.modules import listed, places, table
from xspawn._transfer.modules.differences import Site
from xspawn._transfer.modules.places import Place
from xspawn._transfer.values import library_objects

# A call in the middle of an access path is made again only if it is named like a getter.
_GETTER = re.compile(r"(?i)_?(get|current|default|instance|global)")

Path = tuple[str, paths.Steps]


class CellText(NamedTuple):
    """The text of a cell that has run."""

    label: str
    file: str
    source: str
    lines_above: int
    is_earlier: bool  # Whether the cell ran before xspawn was loaded.


class _Accessors(NamedTuple):
    """The functions through which a module reads and writes one setting."""

    module: str
    getter: str
    setters: tuple[str, ...]  # One setter takes the value. Two are `disable` and `enable`.


def read_safely(module: str, steps: paths.Steps) -> Any:
    """Follow a path from an imported module, and return ABSENT if that fails in any way."""
    obj: Any = sys.modules.get(module, ABSENT)
    try:
        for step in steps:
            if obj is not ABSENT:
                obj = paths.read(obj, *step)
    except Exception:  # A property may raise anything.
        return ABSENT
    return obj


def _usual_getters(setter: str) -> Iterator[tuple[str, tuple[str, ...]]]:
    """List the getters that usually go with a setter of this name, each with its setters."""
    if match := re.fullmatch(r"(_?)set(_?)(.+)", setter):
        private, gap, what = match.groups()
        bare = what[0].lower() + what[1:]
        for getter in (f"{private}get{gap}{what}", f"is_{what}", f"is_{what}_enabled", bare):
            yield getter, (setter,)
    elif match := re.fullmatch(r"(?:en|dis)able(_?)(.*)", setter):
        gap, what = match.groups()
        with_subject = f"is_{what}_enabled", f"{what}_enabled", f"using_{what}"
        for getter in with_subject if what else ("is_enabled", "isenabled"):
            yield getter, (f"disable{gap}{what}", f"enable{gap}{what}")


def _accessors_of(access: AccessPath, objects: list[object]) -> _Accessors | None:
    """Return the accessors of a setting, if a call leads to a setter that has a getter."""
    setter = objects[-1]
    holder = objects[-2] if access.steps else sys.modules.get(paths.home_of(setter))
    if not issubclass(type(holder), types.ModuleType):
        return None
    module, names = paths.home_of(holder), paths.attributes_of(holder)
    is_per_process = policy.is_machinery(module) or policy.is_machinery(paths.home_of(setter))
    if is_per_process and module != "sys":
        return None
    for getter, setters in _usual_getters(str(getattr(setter, "__name__", ""))):
        found = names.get(getter)
        if callable(found) and not isinstance(found, type) and all(s in names for s in setters):
            return _Accessors(module, getter, setters)
    return None


def _uses_module_state(function: object) -> bool:
    """Tell whether a function binds a global, or names one that is a container."""
    if type(function) is not types.FunctionType:
        return False
    steps = list(dis.get_instructions(function))
    named = [function.__globals__.get(s.argval) for s in steps if s.opname == "LOAD_GLOBAL"]
    binds = any(step.opname == "STORE_GLOBAL" for step in steps)
    return binds or any(isinstance(each, dict | list | set) for each in named)


class Getters:
    """The getters and properties that the cells' text suggests reading at a hand-over."""

    def __init__(self, tracker: _core.StateTracker) -> None:
        self._tracker = tracker
        self._unread: list[CellText] = []
        # These are the facts of the cell that is running.
        self._latest: list[tuple[CellText, CodeFacts]] = []
        self._accessors: dict[_Accessors, Site] = {}
        self._properties: dict[Path, Site] = {}
        self._assigned: set[Path] = set()
        self._unseen: dict[tuple[str, Site], str] = {}
        self.spells_subclasses = False  # Whether any cell has mentioned `__subclasses__`.

    def add(self, cell: CellText) -> None:
        """Keep a cell's text for the next hand-over."""
        self._unread.append(cell)
        self.spells_subclasses |= "__subclasses__" in cell.source

    def end_cell(self) -> None:
        """Queue a cell that has handed work over for a second reading, with all its names bound."""
        self._unread += [cell for cell, _ in self._latest]
        self._latest = []

    def read_cells(self, running: str) -> None:
        """Find what to try in the cells that have run. `running` is the current one's label."""
        unread, self._unread = self._unread, []
        finished: list[tuple[CellText, CodeFacts]] = []
        for cell in unread:
            facts = CodeFacts(ast.parse(cell.source).body, cell.file)
            (self._latest if cell.label == running else finished).append((cell, facts))
        scope = vars(sys.modules["__main__"])
        for cell, facts in (*finished, *self._latest):
            self._read(cell, facts, scope)
            for call in facts.calls:
                helper = None if call.steps else scope.get(call.root)
                if type(helper) is types.FunctionType and helper.__globals__ is scope:
                    self._read(cell, statements.facts_of(helper.__code__), scope, call.line)

    def _read(
        self, cell: CellText, facts: CodeFacts, scope: dict[str, object], line: int = 0
    ) -> None:
        """Note the assignments and the calls of setters in a cell, or in a function that it calls.

        For such a function, `line` is the line of the call.
        """

        def site_of(access: AccessPath) -> Site:
            at = line or access.line
            return Site(0, cell.label, at + cell.lines_above, cell.file, at)

        for access in facts.stores:
            objects = statements.resolve(access, facts, scope)[: len(access.steps)]
            if objects and not self._note_store(access, objects, site_of(access), cell.is_earlier):
                self._note_unseen(objects[0], site_of(access), cell.is_earlier)
        for access in facts.calls:
            objects = statements.resolve(access, facts, scope)
            is_resolved = len(objects) > len(access.steps)
            if is_resolved and (accessors := _accessors_of(access, objects)):
                self._accessors[accessors] = site_of(access)
            elif objects:
                self._note_unseen(objects[-1], site_of(access), cell.is_earlier)

    def _path_to(self, obj: Any) -> Path | None:
        """Return the path by which a worker finds its own of an object, or None."""
        if issubclass(type(obj), types.ModuleType):
            name = paths.home_of(obj)
            return (name, ()) if sys.modules.get(name) is obj else None
        if path := self._tracker.path_of(obj):
            return path
        if issubclass(type(obj), type) and kinds.is_found_by_name(obj):
            names = obj.__qualname__.split(".")
            return obj.__module__, tuple(("attribute", name) for name in names)
        return None

    def _note_store(
        self, access: AccessPath, objects: list[Any], site: Site, is_earlier: bool
    ) -> bool:
        """Note an assignment to an attribute inside a module, and tell whether it follows.

        `objects` are the first objects that the assignment's access path leads through.
        """
        path, at = None, len(objects)
        while path is None and at > 0:
            at -= 1
            path = self._path_to(objects[at]) if access.steps[at][0] != "call" else None
        rest = list(access.steps[at:])
        if path is None and rest[0][0] == "call" and kinds.is_found_by_name(getter := objects[0]):
            path, rest = (getter.__module__, ()), [("property", getter.__name__), *rest]
        if path is None or path[0] == "sys" or policy.is_untracked(path[0]):
            return False  # Each process has its own streams, hooks, arguments and path.
        for (_, before), (how, _) in zip([("", ""), *rest], rest, strict=False):
            if how != "property" and not (how == "call" and _GETTER.match(str(before))):
                return False
        (module, steps), holder, name = path, objects[at], rest[-1][1]
        if rest[-1][0] != "property" or name in policy.BOOKKEEPING:
            return False
        is_plain_holder = type(holder) is types.ModuleType or issubclass(type(holder), type)
        if len(rest) > 1 or not is_plain_holder:
            self._properties[module, (*steps, *rest)] = site
            return True
        target = module, (*steps, ("attribute", name))
        self._assigned.add(target)
        if is_earlier or policy.is_machinery(module) or listed.is_listed(*target):
            self._properties[target] = site
        return True

    def _note_unseen(self, used: object, site: Site, is_earlier: bool) -> None:
        """Prepare a warning if a library was used before there was a tracker to see its changes."""
        path = self._tracker.path_of(used) if is_earlier else None
        is_code = issubclass(type(used), (types.ModuleType, type)) or callable(used)
        if path:
            module, _ = path
        elif is_earlier and is_code:
            module = paths.home_of(used)
        else:
            module = ""
        package = paths.package_of(module)
        if module not in sys.modules or policy.is_machinery(module) or package in table.PACKAGES:
            return
        is_known = any(known == package for known, _ in self._unseen)
        if is_known or (package in sys.stdlib_module_names and not _uses_module_state(used)):
            return
        self._unseen[package, site] = (
            f"{site} ran before xspawn was loaded, so what it set does not follow. Workers have "
            f"`{package}` without it. Load xspawn in the first cell, and restart the kernel."
        )

    def unseen(self) -> dict[tuple[str, Site], str]:
        """Return the warnings about calls that ran before the tracker, by package and site."""
        return self._unseen

    def is_assigned(self, place: Place) -> bool:
        """Tell whether a cell itself assigns to this attribute of a module or a class."""
        is_named = all(type(key) is str for _, key in place.steps)
        return is_named and (place.module, place.steps) in self._assigned

    def places(self, packages: list[str] | None = None) -> Iterator[Place]:
        """Call the getters of these packages, or of all."""
        for (module, steps), site in self._properties.items():
            if packages is not None and paths.package_of(module) not in packages:
                continue
            value = read_safely(module, steps)
            how, name = steps[-1]
            if how == "attribute" and value is not ABSENT:
                holder = read_safely(module, steps[:-1])
                library_objects.note_replaced(holder, name, library_objects.is_never_original)
            is_sent = places.is_plain(value) or how == "attribute" or _is_users_code(value)
            if value is not ABSENT and is_sent:
                yield Place(module, steps, "slot", (value,), site=site, key=(module, steps))
        for accessors, site in self._accessors.items():
            module, getter, setters = accessors
            if packages is not None and paths.package_of(module) not in packages:
                continue
            value = read_safely(module, (("property", getter), ("call", None)))
            if value is not ABSENT and places.is_plain(value):
                content = getter, setters, value
                yield Place(module, (), "accessors", content, site=site, key=accessors)


def _is_users_code(value: object) -> bool:
    is_code = issubclass(type(value), (type, types.FunctionType))
    return is_code and imports.is_users_module(paths.home_of(value))
