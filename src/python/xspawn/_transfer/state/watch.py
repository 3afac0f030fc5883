"""When to look for changes inside modules: around set-up, at a cell's end, and at a hand-over."""

import ast
from collections.abc import Iterable
from typing import Any

from xspawn._transfer import by_name, registry
from xspawn._transfer.state import applying
from xspawn._transfer.state.intent import package_of
from xspawn._transfer.state.ledger import Ledger
from xspawn._transfer.state.places import Site
from xspawn._transfer.state.run import Run
from xspawn._transfer.state.tracking import Tracking


class Watch:
    def __init__(self, in_notebook: bool) -> None:
        self.tracking = Tracking(self._before_import, has_opaque=in_notebook)
        self.ledger = Ledger(self.tracking)
        self.run = Run(self.tracking, self.ledger, Site("In[0]" if in_notebook else "", 0, ""))
        self._idle = self.run  # Between statements. It has the site of the last that did anything.
        self._is_behind = False  # Whether code has run since the last whole look.
        self.is_repeating = False  # Whether no setting can have changed since the last hand-over.
        self._mentioned: dict[str, Site] = {}  # Local packages, since their data was compared.
        applying.unwatched = self.tracking.unwatched
        by_name.path_of = self.tracking.tracker.path_of

    def _before_import(self) -> bool:
        """Returns whether the import is part of a set-up."""
        # Its holder may be waiting for this very import.
        if registry.lock.acquire(timeout=1):
            try:
                self.run.collect()
            finally:
                registry.lock.release()
        return bool(self.run.site.cell and self.run.intent.force)

    def new_run(self, site: Site, nodes: list[ast.stmt], file: str, scope: dict[str, Any]) -> Run:
        return Run(self.tracking, self.ledger, site, nodes, file, scope)

    def begin(self, run: Run) -> None:
        with registry.lock:
            if run.facts.can_change_modules:
                # Else what earlier statements have cached would count as set by this one.
                may_set = run.intent.force or run.intent.runs_unseen_code
                if self._is_behind and (may_set or run.intent.local_packages):
                    self._idle.collect(None if may_set else self.tracking.local_packages)
                if run.intent.set_ups or run.repeat:
                    run.prepare()
                self._idle, self._is_behind = Run(self.tracking, self.ledger, run.site), True
            self.run = run

    def end(self) -> None:
        run, self.run = self.run, self._idle
        with registry.lock:
            run.note_functions()
            if not run.facts.can_change_modules:
                return
            intent = run.intent
            self._mentioned.update(dict.fromkeys(intent.local_packages, run.site))
            if intent.force or intent.runs_unseen_code or run.facts.defines_class or run.repeat:
                run.collect()
                self._is_behind = False
            elif intent.local_packages:
                run.collect(self.tracking.local_packages)
            if intent.set_ups or run.repeat:
                run.finish()

    def end_cell(self) -> None:
        with registry.lock:
            if self._is_behind:
                self._idle.collect(self.tracking.local_packages)  # The rest can wait.
            self.ledger.release()
            self.tracking.opaque.release()

    def hand_over(self, exact: bool) -> None:
        """The caller holds `registry.lock`. In a loop of `submit`, this must cost little."""
        run = self.run
        is_first, run.has_handed_over = not run.has_handed_over, True
        if not run.site.cell:
            run.collect(None if is_first or exact else self.tracking.local_packages)
            run.collect_named()
            return
        intent = run.intent
        self.is_repeating = not (is_first or exact or intent.set_ups or intent.runs_unseen_code)
        packages: Iterable[str] = {*self.tracking.local_packages, *map(package_of, intent.modules)}
        run.collect(None if is_first else packages)
        if intent.set_ups:
            run.collect_named()
        if is_first or exact:
            self._mentioned.update(dict.fromkeys(intent.local_packages, run.site))
        if self._mentioned:
            mentioned, self._mentioned = self._mentioned, {}
            self.ledger.note_opaque(mentioned)


current: Watch | None = None
_stopped: list[Watch] = []


def start(in_notebook: bool) -> Watch:
    global current
    current = current or Watch(in_notebook)
    return current


def stop(free: bool) -> None:
    """To free it would be to write to, and so copy, much of a template's memory."""
    global current
    if current:
        current.tracking.close()
        applying.unwatched, by_name.path_of = applying.NOT_WATCHING, lambda _: None
        _stopped.extend([] if free else [current])
    current = None
