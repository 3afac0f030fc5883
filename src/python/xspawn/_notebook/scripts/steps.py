"""The notebook's past as steps, and which of them made the value that a name had at some moment."""

import ast
import bisect
import collections
import itertools
import re
from typing import Any

from xspawn._notebook.scripts.effects import (
    FUNCTIONS,
    Effects,
    bound_by,
    own_scope,
    read_before_bound,
)
from xspawn._notebook.scripts.log import Log, Ran, Sight

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_UNCHANGING = ("module", "atom", "pool")


class Unknown(Exception):
    """Why the statements that made a value cannot be given."""


def _without_guard(node: ast.stmt) -> list[ast.stmt]:
    is_guard = type(node) is ast.If and ast.unparse(node.test) == "__name__ == '__main__'"
    texts = (each for each in ast.walk(node) if isinstance(each, ast.Constant | ast.JoinedStr))
    # A string of several lines could not be moved to the left.
    if is_guard and all(each.lineno == each.end_lineno for each in texts):
        return list(vars(node)["body"])
    return [node]


class Step:
    """A statement at the top of a cell, with the effects of the functions that it may have run."""

    def __init__(self, index: int, ran: Ran, node: ast.stmt, pools: set[str]) -> None:
        self.index, self.ran, self.node = index, ran, node
        self.own = own = Effects([node], pools)
        self.is_definition = isinstance(node, _DEFINITIONS)
        self.is_import = isinstance(node, ast.Import | ast.ImportFrom)
        self.runs: list[Effects] = []
        self.loads, self.binds = own.loads & read_before_bound([node], set()), set(own.binds)
        self.writes, self.touches = set(own.writes), set(own.touches)
        self.draws = ran.draws if own.calls or len(ran.nodes) == 1 else set()

    @property
    def place(self) -> str:
        return f"cell {self.ran.cell}"

    @property
    def deferred(self) -> set[str]:
        """The names that its functions look up, also in strings that pandas or typing evaluate."""
        units = [self.own, *self.own.functions]
        named = {name for each in self.own.functions for name in each.loads}
        texts = [text for each in units for text in each.strings]
        quoted = [
            each.value
            for node in ast.walk(self.node)
            for hint in filter(
                None, [getattr(node, "annotation", None), getattr(node, "returns", None)]
            )
            for each in ast.walk(hint)
            if type(each) is ast.Constant and type(each.value) is str
        ]
        named.update(word for text in quoted for word in re.findall(r"\w+", text))
        if any({"query", "eval", "evaluate"} & each.words for each in units):
            named.update(word for text in texts for word in re.findall(r"@(\w+)", text))
        if any("evaluate" in each.words for each in units):
            named.update(word for text in texts for word in re.findall(r"\w+", text))
        return named

    def active(self) -> list[Effects]:
        """Itself, and the code that it runs but for methods that nothing names."""
        found, rest = [self.own], list(self.runs)
        while due := [
            each
            for each in rest
            if each.name[:2] in ("", "__")
            or each.name == "forward"
            or any(each.name in f.words for f in found)
        ]:
            found, rest = found + due, [each for each in rest if each not in due]
        return found

    def replaces(self, name: str) -> bool:
        """Whether it binds the name in any case."""
        node = self.node
        if isinstance(node, ast.Import):  # `import a.b` adds to `a`.
            return all(alias.asname for alias in node.names if name in bound_by(alias))
        is_simple = isinstance(node, ast.Assign | ast.AnnAssign | ast.ImportFrom | ast.Delete)
        return (
            name in self.own.binds and (is_simple or self.is_definition) and not self.ran.has_failed
        )


class Steps:
    def __init__(self, log: Log, values: dict[str, Any], shared: set[str]) -> None:
        """`shared` are the names of values that workers can change."""
        self.all: list[Step] = []
        self._log, self._values, self._shared = log, values, shared
        self._sorts: dict[str, str] = {}
        self._code: dict[str, set[Step]] = {}  # By name, whose functions its value may hold.
        self._kin: dict[str, set[str]] = {}  # By name, those whose values may share a part with it.
        self._suspects: dict[str, list[Step]] = collections.defaultdict(list)
        self._sights: dict[str, list[tuple[int, Sight]]] = collections.defaultdict(list)
        for ran in log.entries:
            self._sorts.update((name, sight.sort) for name, sight in ran.after.items())
            pools = {name for name, sight in ran.after.items() if sight.sort == "pool"}
            for node in (inner for each in ran.nodes for inner in _without_guard(each)):
                self._add(Step(len(self.all), ran, node, pools))
            for name, sight in ran.after.items():
                self._sights[name].append((len(self.all) - 1, sight))
        self.now = len(self.all)

    def _find_what_it_runs(self, step: Step) -> None:
        own = step.own
        if not (own.calls or "class" in own.words or "other" in map(self._sorts.get, own.loads)):
            return
        if not step.is_definition and "Process" not in own.words and own.calls:
            step.runs += own.functions
        pending = [*(own.loads - own.handed_over), *(n for f in step.runs for n in f.loads)]
        met: set[Step] = set()
        while pending:
            for holder in self._code.get(pending.pop(), set()) - met:
                met.add(holder)
                step.runs += holder.own.functions
                pending += holder.deferred
                step.loads |= holder.deferred
        for each in step.runs:
            step.loads |= each.loads
        for each in step.active()[1:]:
            step.binds |= each.binds
            step.writes |= each.writes
            step.touches |= each.touches | (
                each.loads | own.loads if each.changes_locals else set()
            )

    def _add(self, step: Step) -> None:
        self.all.append(step)
        self._find_what_it_runs(step)
        own = step.own
        if "Process" in own.words:
            step.touches |= self._shared
        step.touches |= {name for name in own.iterates if self._sorts.get(name) == "other"}
        mutable = {
            name for name in step.loads | step.binds if self._sorts.get(name) not in _UNCHANGING
        }
        changed = (step.writes | step.touches) & (mutable | self._shared)
        kin = {other for name in changed for other in self._kin.get(name, ())}
        for name in step.binds | changed | kin:
            self._suspects[name].append(step)
        step.writes &= mutable
        held = {each for name in own.loads for each in self._code.get(name, ())}
        held |= {step} if own.functions else set()
        data = {name for name in mutable if self._sorts.get(name) != "code"}
        sources = (own.shares | {n for f in step.runs for n in f.shares}) & data
        group = sources.union(*(self._kin.get(name, ()) for name in sources))
        for name in step.binds | step.writes:
            is_new = step.replaces(name)
            is_inert = self._sorts.get(name) in (*_UNCHANGING, "array")
            self._code[name] = (
                set() if is_inert else held | (set() if is_new else self._code.get(name, set()))
            )
            if is_new and name not in sources:
                self._kin.pop(name, {name}).discard(name)
        if group and (targets := (step.binds | step.writes) & data):
            group = group.union(targets, *(self._kin.get(name, ()) for name in targets))
            self._kin.update(dict.fromkeys(group, group))

    def _sights_of(self, name: str) -> list[tuple[int, Sight]]:
        sights = self._sights[name]
        if name in self._values and not (sights and sights[-1][0] == self.now):
            sights.append((self.now, self._log.see(name)))
        return sights

    def _around(self, name: str, index: int) -> tuple[tuple[int, Sight] | None, ...]:
        """The last sight before a step, and the first after it."""
        sights = self._sights_of(name)
        at = bisect.bisect_left(sights, index, key=lambda each: each[0])
        return sights[at - 1] if at else None, sights[at] if at < len(sights) else None

    def _has_changed(self, name: str, step: Step) -> bool | None:
        """None if nobody knows."""
        before, after = self._around(name, step.index)
        if name in step.own.binds:
            return True
        if not (before and after):
            return True if name in step.binds else None
        if before[1] == after[1] and (before[1].content is not None or before[1].sort == "code"):
            return before[1].content is None and name in step.writes
        if name in step.binds | step.writes:
            return True
        between = [each for each in self._suspects[name] if before[0] < each.index <= after[0]]
        if None in (before[1].content, after[1].content) and before[1].address == after[1].address:
            return None
        if len(between) == 1:
            return True
        # Another has plainly changed it, and this one only calls it or uses what it holds.
        is_other = any(name in each.binds | each.writes for each in between)
        return False if is_other and before[1].sort == "code" else None

    def _hidden_changes(self, name: str) -> list[tuple[int, int]]:
        """Between which steps it has changed, though none of them shows how."""
        sights, indexes = self._sights_of(name), [each.index for each in self._suspects[name]]
        return [
            (first, last)
            for (first, before), (last, after) in itertools.pairwise(sights)
            if before != after
            and bisect.bisect_right(indexes, first) == bisect.bisect_right(indexes, last)
        ]

    def last_change(self, name: str) -> int:
        suspects = (
            s.index
            for s in reversed(self._suspects[name])
            if self._has_changed(name, s) is not False
        )
        return max([next(suspects, -1), *(last for _, last in self._hidden_changes(name))])

    def binder(self, name: str, moment: int) -> Step | None:
        earlier = (
            s for s in reversed(self._suspects[name]) if s.index < moment and name in s.binds
        )
        return next(earlier, None)

    def makers(self, name: str, moment: int) -> list[Step]:
        """Those before that step which gave it the value that it had then."""
        found: list[Step] = []
        for step in (each for each in reversed(self._suspects[name]) if each.index < moment):
            if (has_changed := self._has_changed(name, step)) is None:
                raise Unknown(f"{step.place} may have changed `{name}`")
            found += [step] if has_changed else []
            before, after = self._around(name, step.index)
            is_another = (
                name in step.binds and before and after and before[1].address != after[1].address
            )
            if has_changed and (step.replaces(name) or (is_another and len(step.ran.nodes) == 1)):
                break
        if not any(name in step.binds for step in found):
            raise Unknown(f"no statement of a cell is known to have made `{name}`")
        if any(found[-1].index <= first < moment for first, _ in self._hidden_changes(name)):
            raise Unknown(f"`{name}` has changed in a way that no statement shows")
        return found

    def imported_as(self, name: str, moment: int) -> str:
        """The dotted name of what an import has bound to it; else empty."""
        step = self.binder(name, moment)
        for node in own_scope([step.node] if step and not isinstance(step.node, FUNCTIONS) else []):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                if name in bound_by(alias):
                    own = alias.name if alias.asname or type(node) is ast.ImportFrom else name
                    return ".".join(filter(None, [getattr(node, "module", None), own]))
        return ""

    def is_known(self, name: str, moment: int) -> bool:
        """Else it was a built-in, or nothing."""
        sights = self._sights_of(name)
        return self.binder(name, moment) is not None or bool(
            sights and (sights[0][0] < moment or not self._suspects[name])
        )
