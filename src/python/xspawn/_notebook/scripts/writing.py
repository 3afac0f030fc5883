"""xspawn.export: plan a script, check it, and plan again until it gives the notebook's values."""

import ast
import functools
import importlib.metadata
import os
import re
import sys
import tempfile
import warnings
from pathlib import Path

from IPython.display import display

from xspawn import _core
from xspawn._base import secrets as secret_forms
from xspawn._errors import NotExported
from xspawn._notebook import history
from xspawn._notebook.scripts import (
    aliases,
    arguments,
    checking,
    guard,
    receipts,
    statements,
    surroundings,
    values,
)
from xspawn._notebook.scripts.derivations import Derivations, Effort, Unknown
from xspawn._notebook.scripts.module_state import ChangedPlaces
from xspawn._notebook.scripts.plan import Lessons, Notebook, ScriptPlan
from xspawn._notebook.scripts.reach import NeededValues, global_
from xspawn._notebook.scripts.script import Script
from xspawn._notebook.scripts.secret_texts import Secrets
from xspawn._notebook.scripts.steps import Step, Steps
from xspawn._notebook.scripts.trial import Request
from xspawn._notebook.scripts.verdict import CannotRun, Verdict
from xspawn._notebook.tables import Table
from xspawn._transfer.modules import initializers

_MOST_CHECKS = 20
_USUAL_LIMIT = 30  # The seconds that a statement may take in the check.
_SHORT_LIMIT = 5  # The limit for a statement whose cell was slow, and whose value can be saved.


@functools.cache
def _distributions(modules_loaded: int) -> dict[str, list[str]]:
    """Return the distributions that provide each package. The argument is only the cache's key.

    The search takes a second, and its answer matters anew only if something has been imported
    since.
    """
    return dict(importlib.metadata.packages_distributions())


def _name_initializers(scope: dict[str, object]) -> list[str]:
    """Return a global for each @xspawn.initializer. Add one to `scope` for a module's function."""
    found = []
    for _, function in initializers.registered.values():
        name = function.__name__
        if scope.get(name) is not function:
            name = next((key for key, value in scope.items() if value is function), name)
        while scope.setdefault(name, function) is not function:
            name += "_"
        found.append(name)
    return found


class _Export:
    """One attempt at an export, with all of its checks."""

    def __init__(
        self, name: str, path: Path, may_run: bool, unnamed: list[aliases.Definition]
    ) -> None:
        """Read the notebook. The script is to have a name for each `unnamed` definition."""
        self._name, self._path = name, path
        self.notes: list[str] = []
        cells = history.require()
        past = cells.past
        # The copy gets further names, for the arguments that no global holds.
        scope = dict(cells.namespace.target())
        ran = aliases.add(unnamed, list(statements.read(past)), past.cells, scope)
        steps = Steps(past, ran, scope)
        launch = past.launches.get(getattr(scope[name], "__name__", ""))
        self._call = arguments.latest_call(name, steps, scope, launch)
        given = {key: each.value for key, each in self._call.given.items()}
        secrets = Secrets(scope, steps, past.first_variables, given)
        self._argument_steps = self._name_arguments(scope, steps, secrets)
        initializer_names = _name_initializers(scope)
        reach = NeededValues(cells, scope, steps)
        self._changes = ChangedPlaces(cells.watch)
        self.notebook = Notebook(
            cells,
            steps,
            reach,
            secrets,
            Derivations(steps, reach, secrets, may_run),
            self._changes.titles,
            _distributions(len({name.partition(".")[0] for name in sys.modules})),
            initializer_names,
        )
        self._lessons = Lessons()

    def _name_arguments(
        self, scope: dict[str, object], steps: Steps, secrets: Secrets
    ) -> dict[str, Step]:
        """Give a global to each argument that needs one. Return the steps that compute some."""
        found = {}
        for key, given in self._call.given.items():
            literal = values.literal(given.value, secrets)
            is_inline = literal and not literal.variables and not given.expression
            if given.lost or given.name or is_inline:
                continue
            if not literal and values.is_plain(given.value):
                self._call.given[key] = arguments.Given(lost="its value may be a secret")
                continue
            given.name, given.is_copy = "latest_" + re.sub(r"\W", "_", key), True
            while given.name in scope:
                given.name += "_"
            if given.expression and self._call.step:
                found[key] = steps.beside(self._call.step, f"{given.name} = {given.expression}")
            else:
                scope[given.name] = given.value
        return found

    def _add_arguments(self, plan: ScriptPlan) -> None:
        """Add the latest call's arguments to the plan.

        An argument's expression has no value that the check could compare, so it is used only if it
        leaves no doubt.
        """
        derivations = self.notebook.derivations
        for key, step in list(self._argument_steps.items()):
            try:
                if (
                    step in derivations.failed
                    or derivations.random_use_of(step).draws
                    or derivations.doubts.cost_of(step)
                ):
                    raise Unknown("cannot be computed again")
                derivation = derivations.follow([step], Effort.COSTLY)
                if derivation.steps != {step}:
                    raise Unknown("needs values that have changed since")
                plan.take(derivation)
            except Unknown:
                text = self._call.given[key].expression
                why = f"the latest call gave it `{text}`, which may not give the same again"
                self._call.given[key] = arguments.Given(lost=why, may_be_text=False)
                del self._argument_steps[key]
        for key, given in self._call.given.items():
            if given.name and key not in self._argument_steps:
                plan.want(given.name)

    def _plan(self) -> tuple[ScriptPlan, surroundings.Settings, list[str]]:
        """Return a new plan, its settings, and the generators whose state the script needs."""
        plan = ScriptPlan(self.notebook, self._lessons)
        for name in (self._name, *self.notebook.initializers):
            plan.want(name)
        self._add_arguments(plan)
        plan.settle()
        settings = surroundings.Settings(plan, self._changes.cells)
        generators = surroundings.generators_that_go_on(plan, self._name)
        surroundings.add_seeds(plan, generators)
        # The calls that seed torch's generator seed CUDA's too.
        if "torch" in generators and sys.modules["torch"].cuda.is_initialized():
            generators.append("torch.cuda")
        return plan, settings, generators

    def _check(self, plan: ScriptPlan, script: Script, draft: Path) -> checking.Outcome:
        reach, cells = self.notebook.reach, self.notebook.steps.cells
        for name, data in script.files.items():
            (draft / name).write_bytes(data)
        lines = {node.lineno: script.piece_at(node.lineno) for node in ast.parse(script.text).body}
        steps = {line: piece.step for line, piece in lines.items() if piece and piece.step}

        # A value that needed more than the usual effort cannot be saved, so its steps get time.
        insisting = (
            derivation
            for t, derivation in plan.derivations.items()
            if plan.efforts[t] > Effort.USUAL
        )
        needed = {
            step for derivation in insisting for step in derivation.steps - derivation.optional
        }

        def limit_at(line: int) -> float:
            if line not in steps or steps[line].is_definition or steps[line].is_import:
                return checking.LONG_LIMIT
            is_slow = cells[steps[line].cell].seconds > _SHORT_LIMIT and steps[line] not in needed
            return _SHORT_LIMIT if is_slow else _USUAL_LIMIT

        request = Request(
            text=script.text,
            path=str(self._path),
            folder_constant=script.folder_constant,
            draft_folder=str(draft),
            targets={target: reach.slots.get(target) for target in plan.ways},
            named=[name for name in reach.named.values() if global_(name) in plan.ways],
            words=reach.notebook_words,
            places=self._changes.places,
            setting_lines={
                line for line, step in steps.items() if step in script.settings.on_trial
            },
            first_own_line=script.first_own_line(),
            calls=script.calls,
            hash_seed=os.environ.get("PYTHONHASHSEED"),
            uses_cuda=_core.cuda_initialised(),
        )
        variables = {k: v for each in plan.literals.values() for k, v in each.variables.items()}
        return checking.run(request, variables, limit_at)

    def _checked(self, draft: Path) -> tuple[ScriptPlan, Script]:
        """Plan and check until a script gives the notebook's values, and return that one."""
        for _ in range(_MOST_CHECKS):
            plan, settings, generators = self._plan()
            script = Script(plan, settings, self._name, self._path, self._call, [])
            outcome = self._check(plan, script, draft)
            if Verdict(plan, script, outcome).is_right and outcome.findings:
                break
        else:
            why = f"no script gave the notebook's values in {_MOST_CHECKS} checks"
            raise self.notebook.refuse(global_(self._name), why)
        ours, theirs = guard.generator_states(), outcome.findings.generators
        if states := [each for each in generators if ours[each] != theirs.get(each)]:
            script = Script(plan, settings, self._name, self._path, self._call, states)
        read = {path for report in outcome.reports.values() for path in report.files_read}
        read = {path for path in read if not path.startswith(str(draft)) and os.path.isfile(path)}
        if read:
            self.notes.append(f"It reads {', '.join(sorted(read))}.")
        if unset := self._changes.differing(outcome.findings.places, script.packages):
            self.notes.append(f"Unlike the notebook, it does not set {', '.join(unset)}.")
        return plan, script

    def in_the_way_of_saving(self) -> list[aliases.Definition]:
        """Return the definitions without a name that are in the values that could not be saved."""
        digests = self.notebook.reach.digests
        found = (each for target in self._lessons.unsaveable for each in digests[target].unnamed)
        return list({id(each): each for each in found}.values())

    def run(self) -> tuple[ScriptPlan, Script]:
        if self.notebook.derivations.may_run:
            with tempfile.TemporaryDirectory(dir=self._path.parent, prefix=".export-") as draft:
                return self._checked(Path(draft))
        plan, settings, generators = self._plan()
        return plan, Script(plan, settings, self._name, self._path, self._call, generators)


def _find_script(name: str, path: Path, may_run: bool) -> tuple[_Export, ScriptPlan, Script]:
    """Export, and after a refusal try again with names for the definitions that were in the way.

    Such names are a last resort, since they make the script harder to read.
    """
    unnamed: list[aliases.Definition] = []
    while True:
        attempt = _Export(name, path, may_run, unnamed)
        try:
            return attempt, *attempt.run()
        except NotExported:
            known = set(map(id, unnamed))
            if not (new := [d for d in attempt.in_the_way_of_saving() if id(d) not in known]):
                raise
            unnamed += new


def _account(done: _Export, plan: ScriptPlan, script: Script, path: Path) -> Table:
    """Return the table that tells the user where each value in the script comes from."""
    notebook = done.notebook
    hide = functools.partial(secret_forms.mask, known=notebook.secrets.texts())
    rows = [
        [str(target), notebook.cell_of(target), way.how, hide(way.remark)]
        for target, way in sorted(plan.ways.items())
        if way.how != "definition"
    ]
    written = f"{path.name}, and {script.folder.name}/" if script.files else path.name
    notes = [f"Wrote {written}.", *done.notes]
    for step, why in script.settings.left_out.items():
        notes.append(f"It leaves out `{ast.unparse(step.node).splitlines()[0]:.60}`: {why}.")
    return Table(["name", "cell", "comes from", "note"], rows, [*map(hide, notes), *script.notes])


def export(fn: object, given: str | os.PathLike[str], overwrite: bool, check: bool) -> Path:
    scope, path = history.require().namespace.target(), Path(given).expanduser().resolve()
    names = [name for name, value in scope.items() if value is fn]
    names = [name for name in names if not re.fullmatch(r"_+|_\d+", name)]
    if not callable(fn) or isinstance(fn, type) or not names:
        raise TypeError(
            f"export takes a function that the notebook has under a name, not {fn!r:.80}"
        )
    if path.suffix.lower() != ".py" or path.is_dir():
        raise ValueError(f"export writes a .py file, and {given} is none")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {path.parent}")
    name = next((each for each in names if each == getattr(fn, "__name__", "")), names[0])
    # Looking into values sets off libraries' warnings about their deprecated parts.
    with warnings.catch_warnings(action="ignore"):
        try:
            done, plan, script = _find_script(name, path, may_run=check)
        except CannotRun as hindrance:
            try:
                done, plan, script = _find_script(name, path, may_run=False)
            except NotExported as refusal:
                raise NotExported(f"{refusal} Nothing is checked, since {hindrance}.") from None
            done.notes.append(f"It is not checked, since {hindrance}.")
    files = {script.folder / file: data for file, data in script.files.items()}
    receipts.write(path, {**files, path: script.text.encode()}, overwrite)
    display(_account(done, plan, script, path))
    return path
