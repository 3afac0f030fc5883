"""Deciding how each value that a function reaches gets into its script.

A plan is made afresh after each check, with what the checks so far have ruled out (`Lessons`).
"""

import ast
import collections
import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from xspawn._base import secrets as secret_forms
from xspawn._errors import NotExported
from xspawn._notebook.history import History
from xspawn._notebook.scripts import values
from xspawn._notebook.scripts.derivations import (
    Derivation,
    Derivations,
    Effort,
    Unknown,
    is_constant,
)
from xspawn._notebook.scripts.header import Import
from xspawn._notebook.scripts.reach import NeededValues, global_
from xspawn._notebook.scripts.secret_texts import Secrets
from xspawn._notebook.scripts.steps import Step, Steps
from xspawn._notebook.scripts.texts import texts_in
from xspawn._transfer.digests import Target

# A plain value that comes from these is meant to follow the machine.
_OF_THE_MACHINE = {"is_available", "device_count", "device"}


class Way(NamedTuple):
    """How a value gets into the script, in the words of the table that export shows."""

    how: str  # "definition", "its statements", "a literal", "the environment" or "a file"
    remark: str = ""


class Rejection(NamedTuple):
    """Steps that a check has shown not to give a value."""

    effort: Effort
    steps: set[Step]
    why: str


@dataclass
class Lessons:
    """What the checks so far have ruled out."""

    tried: dict[Target, list[Rejection]] = field(
        default_factory=lambda: collections.defaultdict(list)
    )
    # This maps each value that cannot be saved to the reason.
    unsaveable: dict[Target, str] = field(default_factory=dict)
    idle_settings: set[Step] = field(default_factory=set)  # These steps have changed nothing.
    # The evident settings of these packages were too few, so any step that uses them is tried.
    wide_packages: set[str] = field(default_factory=set)
    # The files that have been made so far, so that no value is pickled twice.
    files: dict[tuple[Target, ...], values.Saved] = field(default_factory=dict)


@dataclass
class Notebook:
    """All that is known of the notebook during one export."""

    history: History
    steps: Steps
    reach: NeededValues
    secrets: Secrets
    derivations: Derivations
    # These are the titles of the places that cells have changed inside modules.
    changed_places: list[str]
    # This maps each package to the distributions that have installed it.
    distributions: Mapping[str, list[str]]
    # These globals hold the functions that are marked with @xspawn.initializer.
    initializers: list[str]

    def cell_of(self, target: Target) -> str:
        """Return the label of the cell that last bound a global, or "" for a module's value."""
        if target.module:
            return ""
        if binder := self.steps.binder(target.path[0], self.steps.now):
            return self.steps.cells[binder.cell].label
        return self.history.cell_of(self.history.namespace, target.path[0])

    def refuse(self, target: Target, why: str) -> NotExported:
        """Return the error that says why a value cannot be exported, with secrets masked."""
        cell = self.cell_of(target)
        subject = f"`{target}` (from cell {cell})" if cell else f"`{target}`"
        text = secret_forms.mask(why, self.secrets.texts())
        return NotExported(f"{subject} cannot be exported: {text}.")

    def has_changed(self, target: Target) -> bool:
        """Tell whether a cell has changed this part of a local module."""
        return any(
            title == str(target) or title.startswith((f"{target}.", f"{target}["))
            for title in self.changed_places
        )


class ScriptPlan:
    """One choice, for each value, between its statements, a literal and a file."""

    def __init__(self, notebook: Notebook, lessons: Lessons) -> None:
        self.notebook, self.lessons = notebook, lessons
        self.ways: dict[Target, Way] = {}
        self.derivations: dict[Target, Derivation] = {}
        self.efforts: dict[Target, Effort] = {}
        self.literals: dict[Target, values.Literal] = {}
        self.saved: dict[tuple[Target, ...], values.Saved] = {}
        self.steps: set[Step] = set()
        self.imports: set[tuple[int, Import]] = set()
        self._reach, self._steps, self._derivations = (
            notebook.reach,
            notebook.steps,
            notebook.derivations,
        )
        self._to_save: list[Target] = []
        self._pending: list[Target] = []
        self._queued: set[Target] = set()
        self._unsteady_owners: dict[Target, str] = {}
        self._count_grouped = -1  # `groups` was last computed from this many values.
        # Each value that shares an object with others has all of them here.
        self.groups: dict[Target, frozenset[Target]] = {}

    def want(self, name: str) -> None:
        """Have the script give this global the value that it has now."""
        self._reach.add(name)
        if source := self._reach.imports.get(name):
            binder = self._steps.binder(name, self._steps.now)
            self.imports.add((binder.index if binder else -1, source))
        elif global_(name) in self._reach.digests:
            self._queue(global_(name))

    def _queue(self, target: Target) -> None:
        if target not in self._queued:
            self._queued.add(target)
            self._pending.append(target)

    def take(self, derivation: Derivation) -> None:
        """Put a derivation's steps into the script, and want all that they need."""
        self.steps |= derivation.steps
        self.imports |= derivation.imports
        for name in sorted(derivation.wanted):
            self.want(name)
        for _, source in derivation.imports:
            self._reach.add_module(source.module)

    def settle(self) -> None:
        """Decide on all that is wanted, and on all that this needs in turn."""
        while True:
            for target in [each for each in self._reach.digests if each.module]:
                self._queue(target)
            if not self._pending:
                break
            if self._count_grouped != len(self._reach.digests):
                self._count_grouped = len(self._reach.digests)
                self.groups = self._reach.groups()
            due, self._pending = self._pending, []
            for target in due:
                self._decide(target)
                for name in sorted(self._reach.globals_of[target]):
                    self.want(name)
                for slot in sorted(self._reach.slots.get(target, ())):
                    self._queue(Target(target.module, (*target.path, slot)))
        self._fill_files()

    def _fill_files(self) -> None:
        """Make the files of the saved values. Values that share an object go into one file."""
        self.saved = {}
        for target in self._to_save:
            members = tuple(sorted(self.groups.get(target, {target}) & {*self._to_save}))
            try:
                self.saved[members] = self._file_for(members)
            except Exception as error:  # A hook of pickle's may raise anything.
                raise self.notebook.refuse(target, f"it cannot be saved ({error})") from None

    def _file_for(self, targets: tuple[Target, ...]) -> values.Saved:
        if targets not in self.lessons.files:
            given = [each.read(self._reach.scope) for each in targets]
            value = given[0] if len(given) == 1 else tuple(given)
            saved = values.save(value, self._reach.named, self._reach.scope)
            if secret := self.notebook.secrets.in_data(saved.data):
                raise ValueError(f"it holds what may be a secret, from {secret.origin}")
            self.lessons.files[targets] = saved
        return self.lessons.files[targets]

    def _by_value(self, target: Target, why: str) -> str:
        """Plan a literal or a file for a value and return "", or return why neither is possible.

        `why` is the reason for not using the value's statements, which the table shows.
        """
        value = target.read(self._reach.scope)
        literal = values.literal(value, self.notebook.secrets, len(str(target)) + 3)
        if literal and target not in self.groups:
            self.literals[target] = literal
            self.ways[target] = Way("a literal")
            if literal.variables:
                remark = f"it may be a secret; set {', '.join(literal.variables)} to run the script"
                self.ways[target] = Way("the environment", remark)
            return ""
        if target in self.lessons.unsaveable:
            return self.lessons.unsaveable[target]
        try:
            saved = self._file_for((target,))
        except Exception as error:  # A hook of pickle's may raise anything.
            self.lessons.unsaveable[target] = f"it cannot be saved ({error})"
            return self.lessons.unsaveable[target]
        self._to_save.append(target)
        for name in sorted(saved.definitions):
            self.want(name)
        self.ways[target] = Way("a file", why)
        return ""

    def _derivation_for(self, target: Target, effort: Effort) -> Derivation:
        """Return the derivation of a global at this effort, or raise Unknown."""
        name, now, derivations = target.path[0], self._steps.now, self._derivations
        makers = self._steps.makers(name, now)
        if not makers:
            raise Unknown("no statement of a cell is known to have made it")
        is_definition = target in self._reach.slots
        binders = [each for each in makers if name in each.binds]
        opaque = self._reach.digests[target].opaque
        if opaque and not (is_definition or binders[-1].is_definition):
            raise Unknown(f"it holds a {opaque}, whose state cannot be compared")
        if not derivations.may_run and is_definition:
            self._require_only_slots_changed(target, makers)
        required = binders if is_definition or effort is Effort.WIDE else makers
        forgiven = {each for each in binders if is_definition and derivations.may_run}
        derivation = derivations.follow(required, effort, forgiven)
        if derivations.may_run:
            for step in self._steps.makers(name, now, widely=effort is Effort.WIDE):
                derivations.add_if_possible(derivation, step, effort)
        for step in forgiven & derivations.unsteady.keys():
            self._unsteady_owners[target] = derivations.unsteady[step]
        for rejection in self.lessons.tried[target]:
            if rejection.effort >= effort or rejection.steps == derivation.steps:
                raise Unknown(rejection.why)
        return derivation

    def _require_only_slots_changed(self, target: Target, makers: list[Step]) -> None:
        """Raise Unknown if a step has changed more of a definition than its data attributes."""
        for step in (each for each in makers if target.path[0] not in each.binds):
            attributes = (each for each in ast.walk(step.node) if isinstance(each, ast.Attribute))
            stored = [each.attr for each in attributes if not isinstance(each.ctx, ast.Load)]
            is_slot = stored and self._reach.slots[target].issuperset(stored)
            if not is_slot and (step.is_definition or target.path[0] in step.own.stores):
                raise Unknown(f"{step.cell_name} has changed it, and that needs the check")

    def _is_better_than_literal(self, target: Target, derivation: Derivation) -> bool:
        """Tell whether the statements of a plain value say something that its literal would not."""
        name, value = target.path[0], target.read(self._reach.scope)
        step, *later = self._steps.makers(name, self._steps.now)
        if not self._derivations.may_run:
            return not later and _gives(step, name, value)
        secrets = self.notebook.secrets
        texts = [text for _, text in texts_in(name, value)]
        if secrets.is_from_outside(name) or any(map(secrets.in_text, texts)):
            return True
        unexplained = (text for text in texts if not secrets.is_spelled(text))
        if any(secret_forms.is_opaque(text) and not os.path.isabs(text) for text in unexplained):
            return True
        if later or not isinstance(step.node, ast.Assign | ast.AnnAssign):
            return False
        if step.own.calls:
            return step.own.words <= _OF_THE_MACHINE
        return derivation.steps == {step} and all(map(self._reach.has, derivation.wanted))

    def _by_statements(self, target: Target, effort: Effort) -> str:
        """Plan the statements that seem to have made a global and return "", or return why not."""
        try:
            derivation = self._derivation_for(target, effort)
        except Unknown as unknown:
            return str(unknown)
        is_plain = target not in self.groups and values.is_plain(target.read(self._reach.scope))
        if (
            is_plain
            and effort is Effort.USUAL
            and not self._is_better_than_literal(target, derivation)
        ):
            return "it is a plain value"
        if not self._derivations.may_run and not is_plain and target not in self._reach.slots:
            if not all(step.is_definition for step in derivation.steps if not is_constant(step)):
                return "nothing was run"
            definitions = (step for step in derivation.steps if step.is_definition)
            if not any(target.path[0] in step.binds for step in definitions):
                return "nothing was run"
        self.take(derivation)
        self.derivations[target], self.efforts[target] = derivation, effort
        self.ways[target] = Way("definition" if target in self._reach.slots else "its statements")
        return ""

    def _refuse_unsteady_cache(self, target: Target) -> None:
        """Refuse a cached function that would not give its cached results again.

        A script starts with an empty cache.
        """
        function = target.read(self._reach.scope)
        if type(function) is not functools._lru_cache_wrapper or not function.cache_info().currsize:
            return
        call = self._steps.beside(self._steps.all[-1], f"{target}()")
        if self._derivations.doubts.gives_new_results(call):
            raise self.notebook.refuse(
                target,
                "its cache holds results that came from random numbers or the clock. Keep the "
                f"result in a global variable, or call {target}.cache_clear()",
            )

    def _decide(self, target: Target) -> None:
        """Choose a value's way: its statements, else its value, else costlier statements."""
        if not target.is_global:
            self._decide_attribute(target)
            return
        self._refuse_unsteady_cache(target)
        if not (why := self._by_statements(target, Effort.USUAL)):
            return
        reasons = [why]
        if target not in self._reach.slots:
            if not (why := self._by_value(target, why)):
                return
            reasons.append(why)
        for effort in (Effort.COSTLY, Effort.WIDE):
            if not (why := self._by_statements(target, effort)):
                return
        if why not in reasons:
            reasons[0] = why
        raise self.notebook.refuse(target, ", and ".join(reasons))

    def _decide_attribute(self, target: Target) -> None:
        """Let an attribute come with its class, function or module, until that proves wrong."""
        self.ways[target] = Way("definition")
        tried = self.lessons.tried[target]
        why = tried[-1].why if tried else self._unsteady_owners.get(global_(target.path[0]), "")
        if not self._derivations.may_run and self._may_differ_unchecked(target):
            why = "nothing was run"
        if not why or target in self._reach.slots:
            return
        hindrance = self._by_value(target, why)
        if hindrance and not self._derivations.may_run and self.notebook.has_changed(target):
            raise self.notebook.refuse(target, f"a cell has changed it, and {hindrance}")

    def _may_differ_unchecked(self, target: Target) -> bool:
        """Tell, without a check, whether an attribute may differ from what its source gives."""
        if target.module:
            if target in self._reach.slots and self.notebook.has_changed(target):
                is_in_slots = any(
                    self.notebook.has_changed(Target(target.module, (*target.path, slot)))
                    for slot in self._reach.slots[target]
                )
                if not is_in_slots:
                    raise self.notebook.refuse(target, "a cell has changed it; use the check")
            return self.notebook.has_changed(target)
        owner, slot = target.path
        binder, value = self._steps.binder(owner, self._steps.now), target.read(self._reach.scope)
        node = binder.node if binder else None
        if isinstance(node, ast.ClassDef):
            lines = (self._steps.beside(binder, ast.unparse(each)) for each in node.body if binder)
            return not any(_gives(each, slot, value) for each in lines)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and slot == "__defaults__":
            return not _is_literal_of(ast.Tuple(node.args.defaults), value)
        return True


def _is_literal_of(node: ast.expr, value: object) -> bool:
    try:
        written = values.literal(ast.literal_eval(node), None)
    except (ValueError, TypeError):
        return False
    return written is not None and written == values.literal(value, None)


def _gives(step: Step, name: str, value: object) -> bool:
    """Tell, without running it, whether the step binds the name to a literal of this value."""
    match step.node:
        case ast.Assign([ast.Name(bound)], given) | ast.AnnAssign(ast.Name(bound), _, given):
            return bound == name and given is not None and _is_literal_of(given, value)
        case ast.Assign([ast.Tuple(names)], ast.Tuple(items)):
            pairs = zip(names, items, strict=False)
            return any(getattr(n, "id", "") == name and _is_literal_of(i, value) for n, i in pairs)
    return False
