"""The notebook's past as steps, and a guess at which of them made the value of a name."""

import ast
import collections
import inspect
import re
import sys
import textwrap
import types
from collections.abc import Iterable

from xspawn._base import imports
from xspawn._notebook.scripts import statements
from xspawn._notebook.scripts.effects import (
    DEFINITIONS,
    Effects,
    bound_by,
    own_scope,
    read_before_bound,
)
from xspawn._notebook.scripts.header import Import
from xspawn._notebook.scripts.past import PastCells
from xspawn._notebook.scripts.statements import Statement

# An object that one of these has made is changed by any use.
_USED_UP = frozenset(
    [
        "default_rng",
        "RandomState",
        "Random",
        "Generator",
        "SeedSequence",
        "Faker",
        "iter",
        "count",
        "cycle",
        "open",
    ]
)
_HOLDS_NO_CODE = frozenset(
    ["ndarray", "Tensor", "DataFrame", "Series", "int", "float", "str", "bytes", "bool"]
)


class Step:
    """A top-level statement of a cell, with the effects of the functions that it may have run."""

    def __init__(self, index: int, statement: Statement, label: str) -> None:
        self.index = index  # An index among all steps is also called a moment.
        self.cell_name = f"cell {label}"
        self.cell, self.source, self.node, self.is_unfinished = statement
        self.own = Effects([self.node])
        self.is_definition = isinstance(self.node, DEFINITIONS)
        self.is_import = isinstance(self.node, ast.Import | ast.ImportFrom)
        self.replaces: set[str] = set()  # The step binds these names whichever branch it takes.
        # The names whose earlier values it may read.
        self.needs = self.own.loads & read_before_bound([self.node], self.replaces)
        self.replaces &= self.own.binds
        self.binds = set(self.own.binds)
        self.changes = self.own.stores | self.own.touches
        # These are the effects of the step's own code, and of the notebook's functions that it
        # runs.
        self.active = [self.own]
        # These are the effects of the local modules' functions that the step runs.
        self.in_modules: list[Effects] = []

    @property
    def code(self) -> list[Effects]:
        return [*self.active, *self.in_modules]

    @property
    def words(self) -> set[str]:
        return {word for each in self.code for word in each.words}

    @property
    def deferred(self) -> set[str]:
        """The globals that its functions look up when they are called."""
        named = {name for each in self.own.functions for name in each.loads}
        texts = (text for each in (self.own, *self.own.functions) for text in each.strings)
        return named | {word for text in texts for word in re.findall(r"(?<!\w)@(\w+)", text)}


def _named_among(code: list[Effects], others: list[Effects]) -> list[Effects]:
    """Return `code` with those of the others that may run: all but methods that nothing names."""
    found, rest = list(code), list(others)
    while True:
        # A plain function has "" as its method's name, and torch calls `forward` implicitly.
        named = {"", "forward"}.union(*(each.attributes for each in found))
        due = [
            each
            for each in rest
            if each.method in named or (each.method.startswith("__") and each.method != "__hash__")
        ]
        if not due:
            return found
        found += due
        rest = [each for each in rest if each not in due]


class _LocalCode:
    """The functions and classes of the user's modules, by their bare names."""

    def __init__(self) -> None:
        self._objects: dict[str, list[type | types.FunctionType]] = collections.defaultdict(list)
        self._effects: dict[str, list[Effects]] = {}
        for module_name, module in list(sys.modules.items()):
            if not imports.is_local(module) or module_name.partition(".")[0] == "xspawn":
                continue
            for name, value in list(vars(module).items()):
                is_definition = issubclass(type(value), type | types.FunctionType)
                if is_definition and value.__module__ == module_name:
                    self._objects[name].append(value)

    def _read(self, name: str) -> list[Effects]:
        if name not in self._effects:
            self._effects[name] = []
            for each in self._objects.get(name, ()):
                try:
                    source = textwrap.dedent(inspect.getsource(each))
                except (OSError, TypeError, SyntaxError):
                    continue
                self._effects[name] += Effects([*statements.parse(source)]).functions
        return self._effects[name]

    def run_by(self, code: list[Effects], names: set[str]) -> list[Effects]:
        """Return the local modules' functions that this code, or one of these names, may run."""
        found: list[Effects] = []
        pending, met = names.union(*(each.words for each in code)), set[str]()
        while pending:
            met.add(name := pending.pop())
            found += self._read(name)
            pending |= {word for each in self._read(name) for word in each.words} - met
        return _named_among(code, found)[len(code) :]


class Steps:
    """All steps of the notebook in the order of their running. `now` is the moment after them."""

    def __init__(self, past: PastCells, ran: Iterable[Statement], scope: dict[str, object]) -> None:
        self.all: list[Step] = []
        self.cells = past.cells
        self._scope = scope
        self._local_code = _LocalCode()
        # For each name, the steps whose functions its value may hold.
        self._holders: dict[str, set[Step]] = {}
        # For each name, the globals that its value is a part of.
        self._parts_of: dict[str, set[str]] = {}
        # These names hold iterators and random generators, which change as they are used.
        self._used_up: set[str] = set()
        self._binders: dict[str, list[Step]] = collections.defaultdict(list)
        for statement in ran:
            step = Step(len(self.all), statement, past.cells[statement.cell].label)
            self.all.append(step)
            self._find_what_it_runs(step)
            self._note_bindings(step)
        self.now = len(self.all)

    def beside(self, step: Step, source: str) -> Step:
        """Return a step for this text, as though it had stood in the place of `step`."""
        statement = Statement(step.cell, source, statements.parse(source)[0], False)
        new = Step(step.index, statement, self.cells[step.cell].label)
        self._find_what_it_runs(new)
        return new

    def _find_what_it_runs(self, step: Step) -> None:
        """Add to a step the effects of the user's functions that it may have called."""
        if not (step.own.words or step.own.has_loop):
            return
        functions = [] if step.is_definition else list(step.own.functions)
        pending = [*step.own.loads, *(name for each in functions for name in each.loads)]
        met: set[Step] = set()
        while pending:
            for holder in self._holders.get(pending.pop(), set()) - met:
                met.add(holder)
                functions += holder.own.functions
                pending += holder.deferred
        if step.is_definition and step.own.words == {"__init_subclass__"}:
            functions = [each for each in functions if each.method.startswith("__init_sub")]
        step.active = _named_among([step.own], functions)
        step.needs |= {name for each in functions for name in each.loads}
        if not step.is_definition:
            step.needs |= step.deferred
        for each in step.active[1:]:
            step.binds |= each.binds
            step.changes |= each.stores | each.touches
        step.changes |= step.needs & self._used_up
        found = (self.import_of(name, step.index) for name in step.needs)
        local = [each for each in found if each and imports.is_local(sys.modules.get(each.module))]
        if local:
            step.in_modules = self._local_code.run_by(step.active, {each.member for each in local})

    def _note_bindings(self, step: Step) -> None:
        """Record what the step has bound, and which functions and parts those values hold."""
        step.changes |= {whole for name in step.changes for whole in self._parts_of.get(name, ())}
        held = {each for name in step.own.loads for each in self._holders.get(name, ())}
        if step.own.functions:
            held.add(step)
        for name in step.binds | step.own.stores | step.own.touches:
            if type(self._scope.get(name)).__name__ in _HOLDS_NO_CODE and not step.is_definition:
                self._holders[name] = set()
            elif name in step.replaces:
                self._holders[name] = held
            elif not self.import_of(name, step.index):
                self._holders[name] = held | self._holders.get(name, set())
        is_alias = isinstance(step.node, ast.Assign) and isinstance(
            step.node.value, ast.Name | ast.Attribute | ast.Subscript
        )
        for name in step.binds:
            self._binders[name].append(step)
            self._parts_of[name] = step.own.loads - {name} if is_alias else set()
            value_type = type(self._scope.get(name))
            is_made = step.own.words & _USED_UP and name not in self._scope
            if is_made or value_type.__name__ in _USED_UP or hasattr(value_type, "__next__"):
                self._used_up.add(name)

    def binder(self, name: str, moment: int) -> Step | None:
        """Return the last step before `moment` that may have bound the name."""
        earlier = (step for step in reversed(self._binders.get(name, ())) if step.index < moment)
        return next(earlier, None)

    def last_change(self, name: str) -> int:
        """Return the index of the last step that may have bound or changed the name, or -1."""
        changing = (s.index for s in reversed(self.all) if name in s.binds or name in s.changes)
        return next(changing, -1)

    def makers(self, name: str, moment: int, widely: bool = False) -> list[Step]:
        """Return the steps that seem to have given the name the value that it had at `moment`.

        `widely` adds every step that has used the value, or another that was made from it.
        """
        binders = [each for each in self._binders.get(name, ()) if each.index < moment]
        if not binders:
            return []
        first = next((each for each in reversed(binders) if name in each.replaces), binders[0])
        found, related = [first], {name}
        for step in self.all[first.index + 1 : moment]:
            uses_it = bool(related & step.needs)
            may_act = step.own.words or step.changes or step.own.has_loop
            if name in step.binds or name in step.changes or (widely and uses_it and may_act):
                found.append(step)
            if uses_it:
                related |= step.binds
        return found

    def import_of(self, name: str, moment: int) -> Import | None:
        """Return the import that had bound the name at that moment, if one had."""
        step = self.binder(name, moment)
        if step is None or step.is_definition:
            return None
        for node in own_scope([step.node]):
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            for alias in (each for each in node.names if name in bound_by(each)):
                if isinstance(node, ast.ImportFrom):
                    return Import(node.module or "", alias.name, name)
                return Import(alias.name if alias.asname else name, "", name)
        return None

    def packages_of(self, step: Step) -> set[str]:
        """Return the packages that the step, or a function that it runs, has under a name."""
        names = {name for each in step.active for name in each.loads}
        found = (self.import_of(name, step.index + 1) for name in names)
        return {each.module.partition(".")[0] for each in found if each}
