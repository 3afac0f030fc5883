"""What to conclude from a check: either that the script is right, or what to try instead."""

import re
from typing import TYPE_CHECKING

from xspawn._base import secrets
from xspawn._errors import NotExported
from xspawn._notebook.scripts import module_state
from xspawn._notebook.scripts.checking import Outcome
from xspawn._notebook.scripts.derivations import Effort
from xspawn._notebook.scripts.plan import Rejection, ScriptPlan
from xspawn._notebook.scripts.reach import global_
from xspawn._notebook.scripts.steps import Step
from xspawn._notebook.scripts.trial import Findings, Report
from xspawn._transfer import digests
from xspawn._transfer.digests import Target
from xspawn._transfer.modules import table

if TYPE_CHECKING:
    from xspawn._notebook.scripts.script import Script


class CannotRun(Exception):
    """The script cannot be checked at all, since an import or a definition has a side effect."""


def _shared_with(
    shared: list[tuple[int, Target, int]], owners: set[Target]
) -> list[tuple[int, Target, int]]:
    """Return those of a value's entries in `digests.sharing` that belong to these owners."""
    return [(part, owner, owners_part) for part, owner, owners_part in shared if owner in owners]


class Verdict:
    """The judgement of one check. Making one adds to the plan's lessons.

    If `is_right` is false, the next plan will differ.
    """

    def __init__(self, plan: ScriptPlan, script: "Script", outcome: Outcome) -> None:
        self.is_right = True
        self._plan, self._script = plan, script
        self._notebook, self._lessons = plan.notebook, plan.lessons
        self._spoiled: set[Step] = set()  # The values that these steps have made prove nothing.
        self._has_failed = False  # After one failure, later ones may be mere consequences.
        for line, report in outcome.reports.items():
            self._judge_statement(line, report)
        if outcome.findings is None:
            return
        self._judge_values(outcome.findings)
        if self.is_right:
            self._judge_sharing(outcome.findings)
        if self.is_right:
            self._judge_settings(outcome.findings)

    def _rule_out(self, target: Target, why: str) -> None:
        """Keep later plans from making a value as this one did."""
        plan = self._plan
        steps = plan.derivations[target].steps if target in plan.derivations else set()
        effort = plan.efforts.get(target, Effort.USUAL)
        self._lessons.tried[target].append(Rejection(effort, steps, why))
        self.is_right = False

    def _judge_statement(self, line: int, report: Report) -> None:
        piece, derivations = self._script.piece_at(line), self._notebook.derivations
        step = piece.step if piece else None
        if report.effect or report.error:
            self.is_right = False
            if step:
                self._judge_failure(step, report)
            elif piece and piece.targets and not self._has_failed:
                problem = report.effect or report.error
                why = f"its file cannot be loaded in a new process ({problem})"
                if piece.targets[0] in self._plan.literals:
                    raise self._notebook.refuse(piece.targets[0], report.error)
                self._lessons.unsaveable.update(dict.fromkeys(piece.targets, why))
            elif report.effect and not self._has_failed:
                raise CannotRun(f"`{self._script.line(line)}` {report.effect}")
            elif not self._has_failed:
                text = f"`{self._script.line(line)}` fails in a new process: {report.error}"
                raise NotExported(secrets.mask(text, self._notebook.secrets.texts()))
            self._has_failed = True
        elif step and report.chance and step not in derivations.unsteady:
            derivations.unsteady[step] = f"{step.cell_name} {report.chance}"
            self._spoiled.add(step)
            self.is_right = False
        elif step in self._script.settings.on_trial and not report.has_set_something:
            if step and step in self._script.settings.derivations and not self._has_failed:
                self._lessons.idle_settings.add(step)
                self.is_right = False

    def _judge_failure(self, step: Step, report: Report) -> None:
        derivations = self._notebook.derivations
        self._spoiled.add(step)
        if report.effect and step.is_definition and not self._has_failed:
            raise CannotRun(f"a definition in {step.cell_name} {report.effect}")
        if report.effect:
            derivations.barred[step] = f"{step.cell_name} {report.effect}"
            return
        if self._has_failed:  # The earlier failure may be the cause.
            return
        derivations.failed.add(step)
        why = f"its statement in {step.cell_name} fails in a new process ({report.error})"
        for target, derivation in self._plan.derivations.items():
            if step in derivation.steps - derivation.optional:
                self._rule_out(target, why)
        for setting, derivation in self._script.settings.derivations.items():
            if step in derivation.steps:
                derivations.failed.add(setting)

    def _inputs_of(self, target: Target) -> set[Target]:
        """Return the other values from which the script makes this one."""
        owner = target if target.is_global or target.module else global_(target.path[0])
        is_own = target is owner or self._plan.ways[target].how == "definition"
        derivation = self._plan.derivations.get(owner) if is_own else None
        return {global_(name) for name in derivation.wanted} - {target} if derivation else set()

    def _is_spoiled(self, target: Target) -> bool:
        derivation = (
            self._plan.derivations.get(global_(target.path[0])) if not target.module else None
        )
        return bool(derivation and derivation.steps & self._spoiled)

    def _judge_values(self, findings: Findings) -> None:
        """Judge the values that differ, but not those that are made from another such value."""
        plan, reach = self._plan, self._notebook.reach
        differing = {t for t in plan.ways if findings.contents.get(t) != reach.digests[t].content}
        if self._has_failed:
            differing &= findings.contents.keys()
        by_value = {*plan.literals, *(target for targets in plan.saved for target in targets)}
        if self.is_right:
            for target in sorted(differing & by_value):
                if self._judge_copy(target, target in findings.contents):
                    differing.discard(target)
        suspects = differing | {each for each in plan.ways if self._is_spoiled(each)}
        causes = [
            target
            for target in sorted(differing - by_value)
            if not self._is_spoiled(target) and not self._depends_on(target, suspects)
        ]
        if self._has_failed:
            return
        if not causes and self.is_right:  # The differing values depend on one another.
            causes = sorted(differing - by_value)
        for target in causes:
            self._judge_difference(target)

    def _depends_on(self, target: Target, suspects: set[Target]) -> bool:
        met, pending = {target}, [target]
        while pending:
            inputs = (self._inputs_of(pending.pop()) & self._plan.ways.keys()) - met
            met |= inputs
            pending += inputs
        return bool((met - {target}) & suspects)

    def _judge_copy(self, target: Target, is_there: bool) -> bool:
        """Judge a literal or a saved value that differs. Return whether it may stay as it is."""
        name, plan = target.path[0], self._plan
        users = [
            other
            for other, derivation in plan.derivations.items()
            if any(name in step.needs and step.own.words for step in derivation.steps)
            and other not in self._notebook.reach.slots
        ]
        for other in users:
            self._rule_out(other, f"its statements change `{target}`")
        if users:
            return False
        if target in plan.literals or not is_there:
            raise self._notebook.refuse(target, "other statements of the script change it")
        if self._notebook.reach.digests[target].has_own_pickling:
            self._lessons.unsaveable[target] = "its class leaves a part of it out of a pickle"
            self.is_right = False
            return False
        return True  # A library knows best what its objects need in a pickle.

    def _judge_difference(self, target: Target) -> None:
        """Judge a differing value that statements, a definition or an import were to give."""
        notebook, lessons = self._notebook, self._lessons
        if target.is_global:
            self._rule_out(target, "its statements give another value in a new process")
            return
        is_definition = target in notebook.reach.slots
        if not is_definition and not lessons.tried[target]:
            self._rule_out(target, "a new process has another value there")
            return
        hindrance = lessons.unsaveable.get(target, "it cannot be saved")
        if not target.module:
            why = f"`{target}` has another value in a new process, and {hindrance}"
            self._rule_out(global_(target.path[0]), why)
        elif notebook.has_changed(target):
            if (package := target.module.partition(".")[0]) in lessons.wide_packages:
                raise notebook.refuse(target, f"a cell has changed it, and {hindrance}")
            lessons.wide_packages.add(package)
            lessons.idle_settings.clear()
            self.is_right = False
        elif is_definition:
            why = f"the notebook runs another version than its file has; reload {target.module}"
            raise notebook.refuse(target, why)

    def _judge_sharing(self, findings: Findings) -> None:
        """Judge whether the values share the same objects as they do in the notebook."""
        plan, reach = self._plan, self._notebook.reach
        equal = {t for t in plan.ways if findings.contents.get(t) == reach.digests[t].content}
        expected = digests.sharing({target: reach.digests[target] for target in plan.ways})
        saved = {target for targets in plan.saved for target in targets}
        for target in sorted(equal):
            theirs = _shared_with(findings.sharing[target], equal)
            if theirs == _shared_with(expected[target], equal):
                continue
            owners = {owner for _, owner, _ in theirs}
            group = plan.groups.get(target, frozenset([target])) | owners
            group &= plan.ways.keys()
            names = ", ".join(f"`{each}`" for each in sorted(group))
            why = f"a new process does not give {names} the objects that they share"
            rest = group - saved - plan.literals.keys()
            data = sorted(each for each in rest if each not in reach.slots)
            for each in data or sorted(rest):
                if each.is_global or not (self._lessons.tried[each] or each in reach.slots):
                    self._rule_out(each, why)
                elif not each.module or self._notebook.has_changed(each):
                    self._judge_difference(each)
            changed = {n for step in plan.steps for f in step.own.functions for n in f.stores}
            if not rest and changed & {str(each) for each in group}:
                raise self._notebook.refuse(target, f"{why}, and a function changes them in place")
            if not self.is_right:
                return

    def _judge_settings(self, findings: Findings) -> None:
        """Judge the libraries' settings. For one that differs, try more steps once, then refuse."""
        for name, value in module_state.settings().items():
            package = table.TABLE[name].module.partition(".")[0]
            if findings.settings.get(name, value) == value:
                continue
            if package not in self._script.packages | {"sys"}:
                continue
            if package in self._lessons.wide_packages:
                title = re.sub(r"^(\w+) ", r"\1's ", name)
                raise NotExported(
                    f"{title} cannot be exported: no statement that can be run again sets it to "
                    f"{value:.200}. Set it in a statement of its own, or inside the function."
                )
            self._lessons.wide_packages.add(package)
            self.is_right = False
