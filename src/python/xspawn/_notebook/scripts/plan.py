"""Deciding how each value that a function reaches gets into its script."""

import ast
import collections
import re
import sys

from xspawn._errors import NotExported
from xspawn._notebook.history import History
from xspawn._notebook.scripts import values
from xspawn._notebook.scripts.repeatable import Judge
from xspawn._notebook.scripts.steps import Step, Steps, Unknown
from xspawn._transfer import kinds, registry
from xspawn._transfer.capture import Capture, capture
from xspawn._transfer.manifest import Key
from xspawn._transfer.sender import Sender

# A plain value that comes from these is meant to follow the machine.
_OF_THE_MACHINE = {"is_available", "device_count", "device"}
_OPENS_GLOBALS = {"globals", "eval", "exec"}


def _groups(found: Capture) -> dict[str, list[Key]]:
    """By global, all the bindings with which it shares an object."""
    groups: dict[Key, set[Key]] = {}
    for key, packed in found.bindings.items():
        if packed.needs:
            joined = {key, *packed.needs}.union(*(groups.get(k, ()) for k in (key, *packed.needs)))
            groups.update(dict.fromkeys(joined, joined))
    return {name: sorted(keys) for (uid, name), keys in groups.items() if uid == found.main.uid}


class Chain:
    def __init__(self) -> None:
        self.steps: set[Step] = set()
        self.wanted: set[str] = set()  # Names whose present values they need.


class Plan:
    def __init__(self, notebook: History, roots: list[str]) -> None:
        self.notebook, self.values = notebook, notebook.namespace.target()
        with registry.lock:
            keys = [(notebook.namespace.uid, name) for name in roots]
            self.found = found = capture(Sender(), keys, with_settings=False)
        own = {name: each for (uid, name), each in found.bindings.items() if uid == found.main.uid}
        shared = {name for name, each in own.items() if each.shared or each.descriptors}
        self.past = Steps(notebook.log, self.values, shared)
        self.judge, self.secrets = Judge(self.past, self.values), values.Secrets(self.values)
        self._groups, self._reached = _groups(found), {*roots, *found.named} & self.values.keys()
        self.steps: set[Step] = set()
        self.literals: dict[str, str] = {}
        self.saved: dict[tuple[str, ...], values.Saved] = {}
        self.imports: dict[str, str] = {}  # Those that no statement shows, with their sources.
        self.ways: dict[str, tuple[str, str]] = {}  # By name: how it goes, and a remark.
        self._asked: set[str] = set()
        self._objections: dict[tuple[Step, bool], str] = {}  # Many chains pass through one step.
        self._pending = collections.deque(roots)
        self.finish()

    def refuse(self, name: str, why: str) -> NotExported:
        cell = self.notebook.cell_of(self.notebook.namespace, name)
        return NotExported(f"`{name}`{cell and f' (from cell {cell})'} cannot be exported: {why}.")

    def last_change(self, name: str) -> int:
        group = [other for uid, other in self._groups.get(name, ()) if uid == self.found.main.uid]
        return max(map(self.past.last_change, group or [name]))

    def _literal(self, name: str) -> str | None:
        """A NUL stands for the name of the module `os`."""

        def read(variable: str) -> str:
            return f"\0.environ[{values.quoted(variable)}]"

        if name not in self.values or (name in self._groups and type(self.values[name]) is not str):
            return None
        return values.literal(self.values[name], self.secrets, read, len(name) + 3)

    def _drawn(self, generator: str, moment: int) -> list[Step]:
        found = []
        for step in reversed(self.past.all[:moment]):
            if generator in step.draws:
                found.append(step)
                if generator in self.judge.seeds(step):
                    return found
        raise Unknown(f"it depends on {generator}'s random numbers, which had no seed")

    def _objection(self, step: Step, is_strict: bool) -> str:
        if (key := (step, is_strict)) not in self._objections:
            variable = self.secrets.find(ast.unparse(step.node))
            self._objections[key] = variable and (
                f"{step.place} spells out a secret ({variable}); read it from the environment"
            )
            try:
                self.judge.check(step, is_strict)
            except Unknown as unknown:
                self._objections[key] = str(unknown)
        return self._objections[key]

    def follow(self, steps: list[Step], is_strict: bool) -> Chain:
        """These, and all that they need. Raises Unknown."""
        chain, pending = Chain(), list(steps)
        while pending:
            if (step := pending.pop()) in chain.steps or step in self.steps:
                continue
            chain.steps.add(step)
            if objection := self._objection(step, is_strict):
                raise Unknown(objection)
            for name in sorted(n for n in step.loads if self.past.is_known(n, step.index)):
                is_final = name in self.values and self.last_change(name) < step.index
                if is_final and (name in self._reached or not is_strict or self._literal(name)):
                    chain.wanted.add(name)
                else:
                    pending += self.past.makers(name, step.index)
            for generator in step.draws - self.judge.seeds(step):
                pending += self._drawn(generator, step.index)
        return chain

    def follow_generator(self, generator: str) -> Chain:
        return self.follow(self._drawn(generator, self.past.now), is_strict=True)

    def take(self, chain: Chain) -> None:
        self.steps |= chain.steps
        self._pending += sorted(chain.wanted)

    def finish(self) -> None:
        while True:
            while self._pending:
                name = self._pending.popleft()
                is_own = self.notebook.is_shells_own(self.found.main, name) or name.startswith("__")
                if name in self.values and name not in self.ways and not is_own:
                    self._decide(name)
            bound = self.ways.keys() | {name for step in self.steps for name in step.own.binds}
            named = {name for step in self.steps for name in step.deferred} - bound
            self._pending += sorted(n for n in named & self.values.keys() if n not in self._asked)
            self._asked |= named
            if not self._pending:
                return

    def _own_statement(self, name: str) -> Chain | None:
        """For a plain value: the user's line, if that says no more than a literal would."""
        try:
            step, *earlier = self.past.makers(name, self.past.now)
            chain = self.follow([step], is_strict=True)
        except Unknown:
            return None
        if earlier or not isinstance(step.node, ast.Assign | ast.AnnAssign):
            return None
        if step.own.calls:
            return chain if step.own.words <= _OF_THE_MACHINE else None
        return chain if chain.steps <= {step} and chain.wanted <= self._reached else None

    def _by_statements(self, names: list[str], is_strict: bool) -> None:
        makers = [step for name in names for step in self.past.makers(name, self.past.now)]
        self.take(self.follow(makers, is_strict))
        for name in names:
            is_defined = any(s.is_definition or s.is_import for s in makers if name in s.own.binds)
            remark = "" if is_strict or is_defined else "they are taken to give the same again"
            self.ways[name] = "definition" if is_defined else "its statements", remark
        # What a function looks up when it is called is the value of today.
        self._pending += sorted(
            name for step in self.steps for name in step.deferred & self._reached
        )
        for step in makers:
            self._check_functions(step, names[0])

    def _check_functions(self, step: Step, name: str) -> None:
        units = step.own.functions
        calls = [call for each in units for call in each.calls]
        if any("get_ipython" in each.loads for each in units):
            raise self.refuse(name, "it uses a magic or a ! command, which only IPython has")
        if any(getattr(call.func, "id", "") in _OPENS_GLOBALS for call in calls) or any(
            "modules" in ast.unparse(step.node) and "__main__" in each.strings for each in units
        ):
            names = [n for uid, n in self.found.bindings if uid == self.found.main.uid]
            self._pending += [n for n in names if self.past.binder(n, self.past.now)]

    def _save(self, names: list[str], why: str) -> None:
        given = [self.values[name] for name in names]
        saved = values.save(given[0] if len(given) == 1 else tuple(given))
        if variable := self.secrets.find(saved.data):
            raise ValueError(f"it holds a secret ({variable})")
        self.saved[tuple(names)] = saved
        self.ways.update(dict.fromkeys(names, ("a file", why)))
        self._pending += sorted(saved.definitions)

    def _import_of(self, name: str) -> str:
        value = self.values[name]
        if type(value) is type(sys):
            return (
                value.__name__
                if sys.modules.get(value.__name__) is value and value.__spec__
                else ""
            )
        home, own = getattr(value, "__module__", None), getattr(value, "__name__", "")
        for module in [home, *self.notebook.imports]:
            for attribute in (own, name):
                is_there = vars(sys.modules.get(module or "", sys)).get(attribute, self) is value
                if is_there and module in sys.modules and module != "__main__":
                    return f"{module}:{attribute}"
        return ""

    def _decide(self, name: str) -> None:
        binder = self.past.binder(name, self.past.now)
        if (text := self._literal(name)) is not None and not (binder and binder.is_import):
            if "\0" not in text and (chain := self._own_statement(name)):
                self.take(chain)
                self.ways[name] = "its statements", ""
            else:
                self.literals[name] = text
                secrets = ", ".join(dict.fromkeys(re.findall(r'\0.environ\["(\w+)', text)))
                remark = secrets and f"it looks like a secret; set {secrets} to run the script"
                self.ways[name] = "the environment" if secrets else "a literal", remark
            return
        if not binder and (dotted := self._import_of(name)):
            self.imports[name], self.ways[name] = dotted, ("definition", "")
            return
        keys = self._groups.get(name, [(self.found.main.uid, name)])
        names = [other for uid, other in keys if uid == self.found.main.uid]
        holders = [registry.by_uid[uid] for uid, _ in keys if uid != self.found.main.uid]
        # A file could not give it back the objects that it shares with a class or function.
        is_tied = any(
            each.kind in kinds.NAMES and each.kind is not kinds.NAMESPACE for each in holders
        )
        try:
            self._by_statements(names, is_strict=True)
            return
        except Unknown as unknown:
            why = str(unknown)
        if text is not None:
            self.literals[name], self.ways[name] = text, ("a literal", "")
            return
        if not (
            is_tied or kinds.kind_of(self.values[name]) or type(self.values[name]) is type(sys)
        ):
            try:
                self._save(names, why)
                return
            except Exception as error:
                why += f", and it cannot be saved ({error})"
        try:
            self._by_statements(names, is_strict=False)
        except Unknown as unknown:
            raise self.refuse(name, why if str(unknown) in why else f"{why}; {unknown}") from None
