"""Turning a worker's modules back, during an import, to how the notebook's import saw them.

epochs.py describes the bindings that say how, and past_views.py turns the modules. This file
decides which view is shown at each moment, as imports begin, nest and end.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import NamedTuple

from xspawn._base import loading
from xspawn._os.this import system
from xspawn._transfer.model import paths
from xspawn._transfer.model.manifest import LazyValue
from xspawn._transfer.modules import binding_names, past_views, turning
from xspawn._transfer.modules.past_views import View


class _Level(NamedTuple):
    """An import that is under way. Without a view, it is to see the present."""

    view: View | None
    importer: loading.Import | None


class Clock:
    """The epoch that the modules show. One thread at a time can turn it, while it imports."""

    def __init__(self) -> None:
        # A process with a tracker finds the changes that it has applied, and hands them on as its
        # own. It puts a context manager here that keeps them apart from its own code's changes.
        self.apart: past_views.Apart = contextlib.nullcontext
        self.reset()

    def reset(self) -> None:
        self._turn = threading.Lock()
        self._thread: int | None = None
        self._levels: list[_Level] = []
        self._shown: View | None = None
        self._undoing: list[turning.Undo] = []
        self._reloading = ""

    @property
    def view(self) -> View | None:
        """Return the view of this thread's innermost import."""
        return self._levels[-1].view if self._thread == threading.get_ident() else None

    def _show(self, view: View | None) -> None:
        if view is self._shown:
            return
        with self.apart() if self._undoing else contextlib.nullcontext():
            while self._undoing:
                self._undoing.pop()()
        self._shown = view
        if view:
            # Loading a former value may import, which must not turn the clock meanwhile.
            thread, self._thread = self._thread, None
            try:
                view.show(self._undoing, self.apart)
            finally:
                self._thread = thread

    def _push(self, level: _Level) -> None:
        self._levels.append(level)
        self._show(level.view)

    def _pop(self) -> None:
        self._levels.pop()
        try:
            self._show(self._levels[-1].view if self._levels else None)
        finally:
            if not self._levels:
                self._thread = None
                self._turn.release()

    def begin_import(self, which: loading.Import) -> None:
        is_repeated = which.name not in sys.modules or self.is_reloading(which.name)
        view = past_views.view_for(which) if is_repeated else None
        if self._thread == threading.get_ident():
            outer = self.view
            is_covered = view is None or (outer is not None and outer.covers(view))
            self._push(_Level(outer if is_covered else view, which))
        elif view and self._turn.acquire(blocking=False):
            self._thread = threading.get_ident()
            self._push(_Level(view, which))

    def end_import(self, which: loading.Import) -> None:
        if self._thread == threading.get_ident() and self._levels[-1].importer is which:
            # A module that `%autoreload` has patched since has to be turned back even for an import
            # of its own epoch, whose view is being shown already.
            if self._shown and past_views.has_past(which.name, self._shown.epoch):
                self._show(None)
            self._pop()

    @contextlib.contextmanager
    def reloading(self, module: str) -> Iterator[None]:
        """Mark the repetition of the notebook's reload. A task's own reload sees the present."""
        self._reloading = module
        try:
            yield
        finally:
            self._reloading = ""

    def is_reloading(self, module: str) -> bool:
        return module == self._reloading

    @contextlib.contextmanager
    def at_present(self) -> Iterator[None]:
        """Give modules their present values during a block, even if an import turned them back."""
        if self._thread != threading.get_ident():
            yield
            return
        self._push(_Level(None, None))
        try:
            yield
        finally:
            self._pop()


clock = Clock()
system.after_fork(clock.reset)


def was_finished_earlier(module: str) -> bool:
    """Tell whether the notebook had imported a module before the import that is under way here."""
    view = clock.view
    then = past_views.epochs_by_module().get(module) if view else None
    is_running = any(each.name == module for each in loading.under_way())
    if view is None or then is None or is_running:
        return False
    return then.owner == view.epoch.owner and then.number < view.epoch.number


def attributes_in_force() -> set[str]:
    """List the titles of the attributes that were changed before this import, and not since."""
    view = clock.view
    return {
        paths.title(address.module, (*address.steps, (address.how, key)))
        for address, past in (past_views.pasts_in(view.epoch) if view else {}).items()
        if address.how == "attribute" and was_finished_earlier(address.module)
        for key in past.get("kept", ())
    }


def receive(name: str, value: LazyValue) -> bool:
    """Keep a binding if it is one of those that epochs.py makes, and tell whether it is."""
    if not binding_names.is_about_import_order(name):
        return False
    past_views.receive(name, value)
    if clock.begin_import not in loading.before_each:
        loading.before_each.append(clock.begin_import)
        loading.after_each.insert(0, clock.end_import)
        loading.install()
    return True
