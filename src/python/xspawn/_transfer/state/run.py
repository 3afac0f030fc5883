"""One run of a statement: how things stood before it, and which of its changes follow.

In a worker, all the code that it has been given counts as one statement.
"""

import ast
import linecache
import sys
import threading
from collections.abc import Iterable
from typing import Any

from xspawn import _core
from xspawn._base import imports
from xspawn._transfer import kinds, registry
from xspawn._transfer.registry import ABSENT
from xspawn._transfer.state import (
    judging,
    places,
    policy,
    probes,
    repeats,
    statements,
    table,
)
from xspawn._transfer.state.intent import Force, Intent, SetUp, package_of
from xspawn._transfer.state.ledger import Ledger
from xspawn._transfer.state.places import Cause, Site
from xspawn._transfer.state.tracking import Tracking


class _Process:
    """What a set-up call may bring with it."""

    def __init__(self) -> None:
        self.threads, self.has_device = set(threading.enumerate()), _core.cuda_initialised()
        self.descriptors = set(_core.own_descriptors())
        self.variables = _core.environment()

    def gained(self, numbers: Iterable[int]) -> str:
        now = _Process()
        if now.threads - self.threads:
            return "a thread"
        if (now.descriptors - self.descriptors) & {*numbers}:
            return "an open descriptor"
        return "a device" if now.has_device > self.has_device else ""


class Run:
    def __init__(
        self,
        tracking: Tracking,
        ledger: Ledger,
        site: Site,
        nodes: Iterable[ast.stmt] = (),
        file: str = "",
        scope: dict[str, Any] | None = None,
    ) -> None:
        self._tracking, self._ledger, self.site = tracking, ledger, site
        self._nodes, self.scope = list(nodes), scope or {}
        self.facts = statements.Facts(self._nodes, file)
        self.has_handed_over = self.stores_attributes = False
        self._has_changes = self._is_repeated = False
        self.set_up_packages: set[str] = set()  # Those in which it has changed a setting.
        self._intent: Intent | None = None
        self._stage: object = None
        self._causes: dict[str, Cause] = {}
        self._numbers: list[int] = []  # That it has put in modules.
        self._probes: list[tuple[SetUp, places.Slot | places.Accessors]] = []
        self._probed: dict[str, Any] = {}
        self._settings: dict[str, Any] = {}
        self._process: _Process | None = None
        self._modules: dict[str, Any] = {}
        self.repeat = repeats.candidate(self._nodes, self.facts, self.scope)

    def _code(self) -> list[statements.Scoped]:
        if self.site.cell:
            return [(self.facts, self.scope)]
        records = [r for r in list(registry.by_uid.values()) if r.kind is kinds.FUNCTION]
        found = [(f.__code__, f.__globals__) for record in records if (f := record.target())]
        found += [(frame.f_code, frame.f_globals) for frame in statements.users_frames()]
        return [(statements.facts_of(code), scope) for code, scope in found]

    @property
    def intent(self) -> Intent:
        # An import, or a new function, can make more of the code plain to see.
        stage = self._tracking.imports, 0 if self.site.cell else len(registry.by_uid)
        if self._intent is None or self._stage != stage:
            self._intent, self._stage = Intent(self._code(), self._tracking.tracker), stage
            self._intent.is_pure &= bool(self.site.cell)
            found = ((each, self._probe(each)) for each in self._intent.set_ups)
            self._probes = [(each, place) for each, place in found if place]
        return self._intent

    def _probe(self, set_up: SetUp) -> places.Slot | places.Accessors | None:
        if set_up.is_store:
            return probes.stored_to(set_up.chain, set_up.objects, self._tracking.tracker)
        return probes.accessors(set_up) if self.site.cell else None

    def _is_own(self, set_up: SetUp) -> bool:
        """Whether it is in the statement's own text, and not in a function."""
        if not self._nodes or set_up.file != self.facts.file:
            return False
        return self._nodes[0].lineno <= set_up.chain.line <= (self._nodes[-1].end_lineno or 0)

    def _site_of(self, set_ups: Iterable[SetUp]) -> Site:
        for each in filter(self._is_own, set_ups):
            line = self.site.line + each.chain.line - self._nodes[0].lineno
            return Site(self.site.cell, line, text_at(each.file, each.chain.line))
        return self.site

    def _in(self, package: str) -> list[SetUp]:
        return [each for each in self.intent.set_ups if package_of(each.module) == package]

    def _cause(self, module: str, is_local: bool) -> Cause:
        is_one = self.intent.is_pure and self.intent.force > Force.NONE
        cause = self._causes.get(key := "" if is_one else module)
        if cause is None or cause.is_vetted:
            own = self.intent.set_ups if is_one else self._in(package_of(module))
            own = sorted(own, key=lambda each: each.module != module)
            is_set_up = any(each.force is Force.VERB or is_local for each in own)
            cause = self._causes[key] = Cause(self._site_of(own), is_set_up)
        return cause

    def collect(self, packages: Iterable[str] | None = None) -> None:
        for change in self._tracking.look(packages):
            for key, old, new in change.entries:
                if self._ledger.expects(change, key) or judging.is_setting(
                    change, key, old, new, self.intent
                ):
                    self._ledger.note(
                        change, key, old, new, self._cause(change.module, change.is_local)
                    )
                    self._has_changes = True
                    if change.is_local or self._in(package_of(change.module)):
                        self.set_up_packages.add(package_of(change.module))
                    self._numbers += [new] if type(new) is int and self._process else []
                elif self._ledger.has(change, key):
                    self._ledger.note(change, key, old, new, None)

    def _read_settings(self) -> dict[str, Any]:
        is_wide = self.intent.is_pure and self.intent.force is Force.VERB
        return table.values(
            None if is_wide else {package_of(e.module) for e in self.intent.set_ups}
        )

    def _seeded(self) -> dict[str, Site]:
        """The installed packages whose own generators it may seed."""
        calls = [each for each in self.intent.set_ups if "seed" in each.chain.name.lower()]
        found = {package_of(each.module): self._site_of([each]) for each in calls}
        return {p: site for p, site in found.items() if p not in self._tracking.local_packages}

    def prepare(self) -> None:
        """Before a statement that has set-ups."""
        self._settings = self._read_settings()
        if any(obj is sys.modules for each in self.intent.set_ups for obj in each.objects):
            self._modules = dict(sys.modules)
        self._probed = {p.title(): p.value() for _, p in self._probes if p.is_safe_to_read}
        self._process = _Process() if self.intent.is_pure and self.intent.force else None
        list(self._tracking.opaque.changed(self._seeded()))

    def collect_named(self, is_certain: bool = False, is_told: bool = False) -> None:
        """What the tracker cannot see. If `is_told`, the table has it, and with `is_certain` a
        set-up in the statement's own text counts even if it changed nothing."""
        intent, has_changes = self.intent, self._has_changes
        for name, module in list(sys.modules.items()) if self._modules else ():
            is_imported = name not in self._modules and name in imports.sought
            if module is not self._modules.get(name) and not is_imported:
                kinds.modules_put[name] = None
        for set_up, place in self._probes:
            is_attribute = isinstance(place, places.Slot) and place.steps[-1][0] == "attribute"
            is_covered = intent.is_pure and (is_told or (has_changes and not set_up.is_store))
            if not place.is_safe_to_read and (is_covered or not self._is_own(set_up)):
                continue
            before, value = self._probed.get(place.title(), ABSENT), place.value()
            is_same = value is before if is_attribute else places.is_equal(value, before)
            is_due = not is_same or (is_certain and self._is_own(set_up))
            if value is not ABSENT and is_due and (is_attribute or not is_covered):
                self._probed[place.title()], self._has_changes = value, True
                # What an assignment cannot send arrives as a stand-in, as a global would.
                cause = Cause(self._site_of([set_up]), is_vetted=is_attribute)
                self._ledger.note_named(place, before, cause)
                self.set_up_packages.add(package_of(place.module))
        self._has_changes |= self._ledger.note_opaque(self._seeded())

    def _collect_settings(self) -> bool:
        changed = False
        for name, value in self._read_settings().items():
            before = self._settings.get(name, None if self.intent.is_pure else value)
            if not places.is_equal(value, before):
                table.note_change(name, self._site_of(self._in(table.package_of(name))), before)
                self.set_up_packages.add(table.package_of(name))
                changed = True
        return changed

    def finish(self) -> None:
        """After a statement that has set-ups, and after `collect`."""
        is_told = self._collect_settings()
        self.collect_named(self.intent.is_pure, is_told)
        cause = self._causes.get("")
        if cause and self._process and (gained := self._process.gained(self._numbers)):
            cause.why_it_stays = gained
        if self.repeat and not is_told:
            self._repeat_if_unseen(self.repeat)
        for each in self.intent.set_ups if self.intent.is_pure else ():
            if self._has_changes or is_told:
                self._ledger.effective.add((each.module, each.chain.name))
            self._note_if_unseen(each)
            if self._is_unseen_native_setter(each):
                self.set_up_packages.add(package_of(each.module))

    def _repeat_if_unseen(self, candidate: repeats.Candidate) -> None:
        is_native = any(map(self._is_unseen_native_setter, self.intent.set_ups))
        has_gained = self._process and self._process.gained(range(1 << 12))
        if self._has_changes or has_gained or not (is_native or candidate.has_kept_code()):
            return
        if place := candidate.place():
            self._ledger.note_named(place, ABSENT, Cause(self.site))
            self._is_repeated = True
            self.set_up_packages.add(package_of(candidate.module))

    def _is_unseen_native_setter(self, call: SetUp) -> bool:
        return bool(
            self._process
            and not self._is_repeated
            and (call.module, call.chain.name) not in self._ledger.effective
            and package_of(call.module) not in (*sys.stdlib_module_names, *table.PACKAGES)
            and probes.is_native_setter(call)
            and self._process.variables == _core.environment()
        )

    def _note_if_unseen(self, call: SetUp) -> None:
        name, package = call.chain.name, package_of(call.module)
        bound = next((each for each in policy.BOUND_TO_PROCESS if call.module.startswith(each)), "")
        if bound and name.startswith(("init", "set_device")):
            why = "set up a device or a process group, which stays behind in this process"
            self._ledger.note_staying(bound, self._site_of([call]), why)
        elif self._is_unseen_native_setter(call):
            why = "may have set something in native code, which stays behind in this process"
            self._ledger.note_staying(package, self._site_of([call]), why)

    def collect_late(self) -> None:
        """For a statement that ran before there was a tracker."""
        intent = self.intent
        self.collect_named(is_certain=True)
        named = [set_up for set_up, _ in self._probes]
        for each in filter(self._is_own, intent.set_ups):
            package = package_of(each.module)
            if package in table.PACKAGES:
                table.note_all(package, self._site_of([each]))
            elif not (any(each is x for x in named) or policy.is_left_alone(each.module)) and (
                each.force is Force.VERB or package not in sys.stdlib_module_names
            ):
                why = "ran before xspawn was loaded, so what it set does not follow"
                cure = "Load xspawn in the first cell, and restart the kernel."
                self._ledger.note_staying(package, self._site_of([each]), why, cure)

    def note_functions(self) -> None:
        """A function that it defines may be called where no text shows it."""
        for chain in statements.stores_in(self._nodes) if self.stores_attributes else ():
            objects = statements.resolve(chain, self.facts, self.scope)[: len(chain.steps)]
            slot = probes.stored_to(chain, objects, self._tracking.tracker) if objects else None
            if slot and slot.steps[-1][0] == "attribute":
                self._ledger.expect(slot)


def text_at(file: str, line: int) -> str:
    text = linecache.getline(file, line).strip()
    return text if len(text) <= 70 else f"{text[:69]}…"
