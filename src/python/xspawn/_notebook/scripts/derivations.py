"""Following a value back through the statements that seem to have made it."""

import ast
import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from xspawn._notebook.scripts import doubts, layout, values
from xspawn._notebook.scripts.doubts import Doubts
from xspawn._notebook.scripts.effects import root_of
from xspawn._notebook.scripts.header import Import
from xspawn._notebook.scripts.reach import NeededValues
from xspawn._notebook.scripts.secret_texts import Secrets
from xspawn._notebook.scripts.steps import Step, Steps


class Unknown(Exception):
    """The statements that made a value cannot be given. The message says why."""


class Effort(enum.IntEnum):
    """How far to go for a value's statements.

    The levels above `USUAL` are only for values that cannot be saved.
    """

    USUAL = 0
    COSTLY = 1  # Statements that train or wait are run too.
    WIDE = 2  # Every statement that has used the value is run too.


@dataclass
class Derivation:
    """The steps that seem to have made a value, with all that they need."""

    steps: set[Step] = field(default_factory=set)
    optional: set[Step] = field(default_factory=set)  # The value may not need these steps.
    # The steps need the present values of these globals.
    wanted: set[str] = field(default_factory=set)
    # Each import comes after the index of its step.
    imports: set[tuple[int, Import]] = field(default_factory=set)

    def absorb(self, other: "Derivation", is_optional: bool) -> None:
        if is_optional:
            self.optional |= other.steps - self.steps
        else:
            self.optional |= other.optional
        self.steps |= other.steps
        self.wanted |= other.wanted
        self.imports |= other.imports


class RandomUse(NamedTuple):
    """The global random generators that a step seems to use, such as "numpy"."""

    seeds: set[str]
    draws: set[str]


def is_constant(step: Step) -> bool:
    """Tell whether the step only gives names to literals."""
    if not isinstance(step.node, ast.Assign | ast.AnnAssign) or step.own.stores:
        return False
    try:
        ast.literal_eval(step.node.value or step.node)
    except (ValueError, TypeError, RecursionError):
        return False
    return True


class Derivations:
    """The finder of derivations. It remembers what is wrong with each step across checks.

    `may_run` is false if there will be no check, in which case hardly any step can be trusted.
    """

    def __init__(self, steps: Steps, reach: NeededValues, secrets: Secrets, may_run: bool) -> None:
        self.doubts = Doubts(steps, reach.scope)
        self.may_run = may_run
        # A step's text, or a check, puts it into these. The dicts have the reasons.
        self.barred: dict[Step, str] = {}  # These steps must never run again.
        # These steps may give another result when they run again.
        self.unsteady: dict[Step, str] = {}
        self.failed: set[Step] = set()  # These steps raise in a new process.
        self._steps, self._reach, self._secrets = steps, reach, secrets
        self._seen: set[Step] = set()
        self._followed: dict[tuple[object, ...], Derivation | None] = {}
        self._costs: dict[Step, str] = {}
        self._steady_forms: dict[Step, Step] = {}
        self._random_uses: dict[Step, RandomUse] = {}

    def _look_at(self, step: Step) -> None:
        """Note, once for each step, the doubts that its text raises."""
        if step in self._seen:
            return
        self._seen.add(step)
        if secret := self._secrets.in_source(layout.text_of(step), step.node):
            self.barred[step] = (
                f"{step.cell_name} spells out a secret ({secret.origin}); "
                "read it from the environment"
            )
        elif self.doubts.calls_xspawn(step):
            self.barred[step] = f"{step.cell_name} calls xspawn, which a script lacks"
        elif why := doubts.effect_of(step) or self.doubts.slowness_of(step):
            self.barred[step] = why
        if why := self.doubts.unsteadiness_of(step):
            self.unsteady[step] = why
        self._costs[step] = "" if step.is_definition else self.doubts.cost_of(step)

    def _steady_form(self, step: Step) -> Step:
        """Turn `config["run"] = uuid4().hex` into an assignment of the literal that it gave.

        This is for a value that was read from a file or the environment. To save all of it would
        copy what the script should read.
        """
        self._look_at(step)
        if step not in self.unsteady or not self.may_run:
            return step
        if step not in self._steady_forms:
            self._steady_forms[step] = step
            match step.node:
                case ast.Assign([ast.Subscript(slice=ast.Constant()) | ast.Attribute() as part]):
                    is_called = any(isinstance(each, ast.Call) for each in ast.walk(part))
                    if self._secrets.is_from_outside(root_of(part)) and not is_called:
                        self._steady_forms[step] = self._with_literal(step, part)
        return self._steady_forms[step]

    def _with_literal(self, step: Step, node: ast.expr) -> Step:
        """Return a step that assigns `node` its present value, or `step` if that is not plain."""
        part = ast.get_source_segment(step.source, node) or ast.unparse(node)
        try:
            literal = values.literal(eval(part, dict(self._reach.scope)), self._secrets)
        except Exception:  # The part has been removed since.
            return step
        if literal is None or literal.variables:
            return step
        return self._steps.beside(step, f"{part} = {literal.text}")

    def _object_to(self, step: Step, effort: Effort, is_forgiven: bool) -> None:
        """Raise Unknown if the step may not be used at this effort."""
        self._look_at(step)
        if step in self.barred:
            raise Unknown(self.barred[step])
        if step in self.unsteady and not is_forgiven:
            raise Unknown(self.unsteady[step])
        if effort is Effort.USUAL and self._costs[step]:
            raise Unknown(self._costs[step])
        is_lambda = isinstance(getattr(step.node, "value", None), ast.Lambda)
        if not (self.may_run or is_forgiven or is_lambda or is_constant(step)):
            raise Unknown(f"the statements of {step.cell_name} are not written without the check")

    def random_use_of(self, step: Step) -> RandomUse:
        if step not in self._random_uses:
            self._random_uses[step] = RandomUse(self.doubts.seeds(step), self.doubts.draws(step))
        return self._random_uses[step]

    def since_seeding(self, generator: str, moment: int) -> list[Step]:
        """Return the last step before `moment` that seeded a generator, and the draws since."""
        found: list[Step] = []
        for step in reversed(self._steps.all[:moment]):
            seeds, draws = self.random_use_of(step)
            if generator in seeds | draws:
                found.insert(0, step)
            if generator in seeds:
                return found
        return []

    def _trace(self, name: str, step: Step, effort: Effort, derivation: Derivation) -> list[Step]:
        """Return the steps that make a name which `step` reads.

        There are none if an import or the global's present value will do. The derivation notes
        that.
        """
        steps, reach = self._steps, self._reach
        binder, last = steps.binder(name, step.index), steps.binder(name, steps.now)
        is_current = binder is last and reach.is_there(name)
        source = reach.import_for(name) if is_current else None
        if source is None and binder and binder.is_import and not (is_current and reach.has(name)):
            source = steps.import_of(name, step.index)
        if source:
            derivation.imports.add((binder.index if binder else -1, source))
            return []
        if is_current and binder is None:
            derivation.wanted.add(name)
            return []
        if is_current and name not in step.changes:
            # A definition holds the object itself, so later changes to the object do not matter.
            is_final = step.is_definition or steps.last_change(name) <= step.index
            is_needed = reach.has(name) or values.is_plain(reach.scope[name])
            if is_final and (is_needed or step.is_definition or effort is not Effort.USUAL):
                derivation.wanted.add(name)
                return []
        return steps.makers(name, step.index)

    def follow(
        self, first: list[Step], effort: Effort, forgiven: set[Step] | None = None
    ) -> Derivation:
        """Return these steps with all that they need, or raise Unknown.

        The `forgiven` steps may be unsteady, and are written even if there is no check.
        """
        derivation, pending = Derivation(), list(first)
        drawing: set[Step] = set()
        while pending:
            if (step := self._steady_form(pending.pop())) in derivation.steps:
                continue
            derivation.steps.add(step)
            is_forgiven = step in (forgiven or ()) or (step.is_definition and not self.may_run)
            self._object_to(step, effort, is_forgiven)
            for name in sorted(step.needs):
                pending += self._trace(name, step, effort, derivation)
            seeds, draws = self.random_use_of(step)
            for generator in draws - seeds:
                drawing.update(self.since_seeding(generator, step.index))
        for step in sorted(drawing - derivation.steps, key=lambda each: each.index):
            self.add_if_possible(derivation, step, effort)
        return derivation

    def add_if_possible(self, derivation: Derivation, step: Step, effort: Effort) -> None:
        """Add a step with all that it needs as optional, unless something speaks against it."""
        if step in derivation.steps or step in self.failed:
            return
        # The three collections only grow, so their sizes tell whether a cached answer still holds.
        key = step, effort, len(self.barred), len(self.unsteady), len(self.failed)
        if key not in self._followed:
            self._followed[key] = None
            try:
                self._followed[key] = self.follow([step], effort)
            except Unknown:
                return
        if other := self._followed[key]:
            derivation.absorb(other, is_optional=True)
