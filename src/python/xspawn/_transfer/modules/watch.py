"""The times to look for changes in modules: around imports, at a cell's end and at a hand-over.

Only a hand-over compares everything. Between statements only the dicts that have reported a change,
and the user's own modules, are compared. That costs next to nothing, and tells which line made a
change.
"""

import contextlib
import sys
from collections.abc import Collection, Iterator

from xspawn import _core
from xspawn._base import imports
from xspawn._transfer.definitions import kinds
from xspawn._transfer.model import paths, registry
from xspawn._transfer.modules import binding_names, putting, rewinding
from xspawn._transfer.modules.differences import Site
from xspawn._transfer.modules.ledger import Ledger
from xspawn._transfer.modules.resources import Resources
from xspawn._transfer.modules.tracking import Polled, Tracking
from xspawn._transfer.values import by_name

# `submit` and `apply` look everywhere in a statement's first calls, and then for this share of the
# time. In between they look at every dict, and at all else in the packages that the task uses.
_FIRST_CALLS, _SHARE = 3, 0.02


class Watch:
    """The watch over this process's modules, which drives the tracker and the ledger."""

    def __init__(self, in_notebook: bool) -> None:
        self.tracking = Tracking(self._before_import)
        self._tracker = self.tracking.tracker
        # The tracker marks each change with a *moment*, which is an index into this list.
        self._sites = [Site(cell="In[0]" if in_notebook else "")]
        self._cell_moment = self._moment = self._vague_moment = 0
        self._resources = Resources()
        self.ledger = Ledger(self.tracking, self._sites, self._resources)
        self.run = 0  # This counts statements.
        # The current hand-over reads everything in these packages. None means all packages.
        self.due: list[str] | None = None
        self._calls, self._next_whole_look = 0, 0.0
        self._serial_at_begin = self._serial_at_cell = 0
        self._packages_of: dict[frozenset[str], list[str]] = {}

    def _enter(self, site: Site) -> int:
        self._sites.append(site)
        return len(self._sites) - 1

    def begin_cell(self, label: str) -> None:
        run = self._sites[self._cell_moment].run + 1
        self._cell_moment = self._moment = self._enter(Site(run, label))
        self._serial_at_cell = self._tracker.serial

    def begin_statement(self, line: int, file: str, line_in_file: int) -> None:
        self._look_at_dicts()
        # The site of a statement that has changed nothing is not needed again.
        is_unused = self._tracker.serial == self._serial_at_begin
        if is_unused and self._cell_moment < self._moment == len(self._sites) - 1:
            self._sites.pop()
        cell = self._sites[self._cell_moment]
        self._moment = self._enter(Site(cell.run, cell.cell, line, file, line_in_file))
        self._serial_at_begin = self._tracker.serial
        self.run, self._calls = self.run + 1, 0

    def _look_at_dicts(self) -> None:
        if self.tracking.is_calm():
            self._tracker.look(self.tracking.local_packages, self._moment)

    def _poll(self, polled: Polled) -> None:
        """Compare the containers that cannot report their changes.

        A list that is found to differ may have changed in any cell since it was last polled.
        """
        site = self._sites[self._cell_moment]
        if self._sites[self._vague_moment].run != site.run:
            label = f"{site.cell} or earlier" if site.cell else ""
            self._vague_moment = self._enter(Site(site.run, label))
        self._tracker.look(polled.packages, self._vague_moment, polled.all_collections)

    def _before_import(self, polled: Polled) -> None:
        self._look_at_dicts()
        self._poll(polled)
        self.tracking.note_modules()

    def look(self) -> None:
        """Compare everything."""
        if self.tracking.is_calm():
            self._before_import(Polled(None))

    def end_cell(self) -> None:
        """Look for the cell's changes, and release the ledger's values.

        A package is polled only if the cell has changed one of its dicts. The rest can wait.
        """
        self._look_at_dicts()
        self._moment = self._cell_moment
        if self._tracker.serial != self._serial_at_cell and self.tracking.is_calm():
            changed = self._tracker.packages_changed_since(self._serial_at_cell)
            self._tracker.look(changed, self._cell_moment)
        self._resources.note(self._sites[self._cell_moment].run)
        with registry.lock:
            self.ledger.release()
            self.ledger.getters.end_cell()
            self._packages_of = {}

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """In a worker, keep the changes applied in the block apart from its own code's.

        That holds for a local module too that is being imported meanwhile.
        """
        label = self._sites[self._cell_moment].cell
        self.tracking.note_effects_so_far()
        self._look_at_dicts()
        self.begin_cell(label)
        try:
            yield
        finally:
            self._tracker.look(self.tracking.local_packages, self._moment)
            self.begin_cell(label)

    def take_as_sent(self) -> None:
        """In a new fork, record the inherited changes as if they had been sent and applied."""
        for owner, how, key, original in self._tracker.displaced():
            paths.remember(owner, how, key, paths.UNKNOWN if original is None else original)
        for name, place in self.ledger.named_places():
            with contextlib.suppress(LookupError):  # Applying it would fail too, and say so.
                if place.added or place.how == "weak":
                    putting.note_added(binding_names.number_of(name), place)
                elif place.how == "slot" and place.is_tracked and not place.is_undone:
                    holder = paths.follow(place.module, place.steps[:-1])
                    paths.remember(holder, *place.steps[-1], paths.UNKNOWN)

    def _may_glance(self) -> bool:
        return self._calls > _FIRST_CALLS and _core.steady_time() < self._next_whole_look

    def _begin_glance(self) -> None:
        self._look_at_dicts()
        self.ledger.note_changes()
        self.due = []

    def glance(self, modules: frozenset[str]) -> bool:
        """Update the ledger for these modules, or return False if a look at everything is due."""
        if not self._may_glance():
            return False
        self._begin_glance()
        self.reach(modules)
        return True

    def hand_over(self, exact: bool) -> None:
        """Bring the ledger up to date. The caller holds `registry.lock`.

        Unless the hand-over is `exact`, this may leave most of the work to `reach`.
        """
        self._calls += 1
        if not exact and self._may_glance():
            self._begin_glance()
            return
        started = _core.steady_time()
        self.look()
        site = self._sites[self._cell_moment]
        self._resources.note(site.run)
        kinds.modules_put.update(self.tracking.put_by_hand)
        self.ledger.getters.read_cells(site.cell)
        self.ledger.update(None)
        self.due, now = None, _core.steady_time()
        self._next_whole_look = now + (now - started) / _SHARE

    def reach(self, modules: Collection[str]) -> None:
        """Complete a hand-over, once it is known which modules the work uses."""
        if self.due is None:
            return
        key = frozenset(modules)
        if key not in self._packages_of:
            self._packages_of[key] = _packages_behind(key)
        self.due = self._packages_of[key]
        if self.due and self.tracking.is_calm():
            self._poll(Polled(self.due))
        self.ledger.update(self.due)


def modules_behind(modules: Collection[str]) -> list[str]:
    """List these modules, and those from which the local ones among them have imported names."""
    reached = [name for name in modules if name and name != "__main__"]
    for name in reached:  # The loop appends to `reached`, and so visits the new modules too.
        if imports.is_local(found := sys.modules.get(name)):
            homes = map(paths.home_of, list(vars(found).values()))
            reached += {*homes} - {*reached, "__main__"}
    return reached


def _packages_behind(modules: Collection[str]) -> list[str]:
    packages = {paths.package_of(name) for name in modules_behind(modules)}
    return sorted(packages - {"xspawn", "builtins", "functools"})  # Every skeleton names these.


current: Watch | None = None
_stopped: list[Watch] = []


def start(in_notebook: bool) -> Watch:
    global current
    if current is None:
        current = Watch(in_notebook)
        rewinding.clock.apart = current.apart
        by_name.path_of = current.tracking.tracker.path_of
    return current


def stop(free: bool) -> None:
    """Stop watching, and free the tracker if `free` is true.

    In a fork of a template, freeing it would write to, and so copy, much of the shared memory.
    """
    global current
    if current:
        current.tracking.close()
        rewinding.clock.apart, by_name.path_of = contextlib.nullcontext, lambda _: None
        if not free:
            _stopped.append(current)
    current = None
