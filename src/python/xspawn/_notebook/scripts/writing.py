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
from typing import Any

from IPython.display import display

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
from xspawn._notebook.scripts.chains import Chains, Effort, Unknown
from xspawn._notebook.scripts.module_state import Changes
from xspawn._notebook.scripts.plan import Lessons, Notebook, Plan
from xspawn._notebook.scripts.reach import Reach, global_
from xspawn._notebook.scripts.script import Script
from xspawn._notebook.scripts.secret_texts import Secrets
from xspawn._notebook.scripts.steps import Step, Steps
from xspawn._notebook.scripts.trial import Request
from xspawn._notebook.scripts.verdict import CannotRun, Verdict
from xspawn._notebook.tables import Table
from xspawn._transfer.modules import initializers

_MOST_CHECKS = 20
# In seconds: what a statement may take if its cell was slow and its value can be saved, and else.
_SHORT_LIMIT, _USUAL_LIMIT = 5, 30


@functools.cache
def _distributions(modules_loaded: int) -> dict[str, list[str]]:
    """This takes a second, and can have changed only if something has been imported since."""
    return dict(importlib.metadata.packages_distributions())


def _name_initializers(scope: dict[str, Any]) -> list[str]:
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
    def __init__(self, name: str, path: Path, may_run: bool, unnamed: list[Any]) -> None:
        """The script is to have a name for each of the `unnamed` definitions."""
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
        reach = Reach(cells, scope, steps)
        self._changes = Changes(cells.watch)
        self.notebook = Notebook(
            cells,
            steps,
            reach,
            secrets,
            Chains(steps, reach, secrets, may_run),
            self._changes.titles,
            _distributions(len({name.partition(".")[0] for name in sys.modules})),
            initializer_names,
        )
        self._lessons = Lessons()

    def _name_arguments(
        self, scope: dict[str, Any], steps: Steps, secrets: Secrets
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

    def _add_arguments(self, plan: Plan) -> None:
        """An argument's expression has no value to be compared with, so it must leave no doubt."""
        chains = self.notebook.chains
        for key, step in list(self._argument_steps.items()):
            try:
                if (
                    step in chains.failed
                    or chains.numbers_of(step)[1]
                    or chains.doubts.cost_of(step)
                ):
                    raise Unknown("cannot be computed again")
                chain = chains.follow([step], Effort.COSTLY)
                if chain.steps != {step}:
                    raise Unknown("needs values that have changed since")
                plan.take(chain)
            except Unknown:
                text = self._call.given[key].expression
                why = f"the latest call gave it `{text}`, which may not give the same again"
                self._call.given[key] = arguments.Given(lost=why, may_be_text=False)
                del self._argument_steps[key]
        for key, given in self._call.given.items():
            if given.name and key not in self._argument_steps:
                plan.want(given.name)

    def _plan(self) -> tuple[Plan, surroundings.Settings, list[str]]:
        plan = Plan(self.notebook, self._lessons)
        for name in (self._name, *self.notebook.initializers):
            plan.want(name)
        self._add_arguments(plan)
        plan.settle()
        settings = surroundings.Settings(plan, self._changes.cells)
        generators = surroundings.generators_that_go_on(plan, self._name)
        surroundings.add_seeds(plan, generators)
        return plan, settings, generators

    def _check(self, plan: Plan, script: Script, draft: Path) -> checking.Outcome:
        reach, cells = self.notebook.reach, self.notebook.steps.cells
        for name, data in script.files.items():
            (draft / name).write_bytes(data)
        lines = {node.lineno: script.piece_at(node.lineno) for node in ast.parse(script.text).body}
        steps = {line: piece.step for line, piece in lines.items() if piece and piece.step}

        insisting = (chain for t, chain in plan.chains.items() if plan.efforts[t] > Effort.USUAL)
        needed = {step for chain in insisting for step in chain.steps - chain.optional}

        def limit_at(line: int) -> float:
            if line not in steps or steps[line].is_definition or steps[line].is_import:
                return checking.LONG_LIMIT
            is_slow = cells[steps[line].cell].seconds > _SHORT_LIMIT and steps[line] not in needed
            return _SHORT_LIMIT if is_slow else _USUAL_LIMIT

        request = Request(
            script.text,
            str(self._path),
            (script.folder_constant, str(draft)),
            {target: reach.slots.get(target) for target in plan.ways},
            [name for name in reach.named.values() if global_(name) in plan.ways],
            reach.notebook_words,
            self._changes.places,
            {line for line, step in steps.items() if step in script.settings.on_trial},
            script.first_own_line(),
            script.calls,
            os.environ.get("PYTHONHASHSEED"),
        )
        variables = {k: v for each in plan.literals.values() for k, v in each.variables.items()}
        return checking.run(request, variables, limit_at)

    def _checked(self, draft: Path) -> tuple[Plan, Script]:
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
        if read := {
            path for path in read if not path.startswith(str(draft)) and os.path.isfile(path)
        }:
            self.notes.append(f"It reads {', '.join(sorted(read))}.")
        if unset := self._changes.differing(outcome.findings.places, script.packages):
            self.notes.append(f"Unlike the notebook, it does not set {', '.join(unset)}.")
        return plan, script

    def in_the_way_of_saving(self) -> list[Any]:
        """Return the definitions without a name that are in the values that could not be saved."""
        digests = self.notebook.reach.digests
        found = (each for target in self._lessons.unsaveable for each in digests[target].unnamed)
        return list({id(each): each for each in found}.values())

    def run(self) -> tuple[Plan, Script]:
        if self.notebook.chains.may_run:
            with tempfile.TemporaryDirectory(dir=self._path.parent, prefix=".export-") as draft:
                return self._checked(Path(draft))
        plan, settings, generators = self._plan()
        return plan, Script(plan, settings, self._name, self._path, self._call, generators)


def _find_script(name: str, path: Path, may_run: bool) -> tuple[_Export, Plan, Script]:
    """Further names for definitions are a last resort: they make the script harder to read."""
    unnamed: list[Any] = []
    while True:
        attempt = _Export(name, path, may_run, unnamed)
        try:
            return attempt, *attempt.run()
        except NotExported:
            known = set(map(id, unnamed))
            if not (new := [d for d in attempt.in_the_way_of_saving() if id(d) not in known]):
                raise
            unnamed += new


def _account(done: _Export, plan: Plan, script: Script, path: Path) -> Table:
    notebook = done.notebook
    rows = [
        [str(target), notebook.cell_of(target), way.how, way.remark]
        for target, way in sorted(plan.ways.items())
        if way.how != "definition"
    ]
    wrote = (
        f"Wrote {path.name}, and {script.folder.name}/." if script.files else f"Wrote {path.name}."
    )
    notes = [wrote, *done.notes]
    for step, why in script.settings.left_out.items():
        notes.append(f"It leaves out `{ast.unparse(step.node).splitlines()[0]:.60}`: {why}.")
    hide = functools.partial(secret_forms.mask, known=notebook.secrets.texts())
    rows = [[*row[:3], hide(row[3])] for row in rows]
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
