"""Turning a worker's modules back, during an import, to how the notebook's import saw them.

epochs.py describes the bindings that say how. For a local module, all that it can get at is turned
back. For an installed one, only the functions and classes that a patch has replaced are. Nothing is
turned back while another thread runs the user's code, since it would see the old values too.
"""

import contextlib
import functools
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from xspawn._base import imports, loading, notices
from xspawn._os.this import system
from xspawn._transfer.model import paths
from xspawn._transfer.model.manifest import LazyValue
from xspawn._transfer.model.registry import ABSENT
from xspawn._transfer.modules import epochs, turning
from xspawn._transfer.modules.former_values import is_address


class _Epoch(NamedTuple):
    owner: str  # This is the pid of the process that has made the import.
    number: int


class _Address(NamedTuple):
    """The way to a container inside a module."""

    module: str
    steps: paths.Steps
    how: str


@dataclass
class _Written:
    """A container that bindings have changed, and what it held before."""

    holder: object
    originals: dict[object, object] = field(default_factory=dict)
    # These are the members of a list, deque or set, or else the keys of a dict of items.
    members: list[object] = field(default_factory=list)


received: dict[str, LazyValue] = {}
# A process with a tracker finds the changes that it has applied, and hands them on as its own. It
# puts a context manager here that keeps them apart from the changes that its own code makes.
apart: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext

_written: dict[_Address, _Written] = {}
_refills: dict[str, dict[str, Callable[[], None]]] = {}  # By module, and then by binding.
_pasts: dict[tuple[str, str], dict[int, LazyValue]] = {}  # The keys are an owner and a module.


def _note(address: _Address, holder: object) -> _Written | None:
    if not (epochs.is_ordered(address.module, address.how) and is_address(address.steps)):
        return None
    known = _written.get(address)
    if known is None or known.holder is not holder:
        known = _written[address] = _Written(holder)
        if address.how in ("item", "members"):
            known.members = list(turning.content_of(paths.items_of(holder)))
    return known


def note_entry(
    module: str, steps: paths.Steps, holder: object, step: paths.Step, original: object
) -> None:
    """Record that a binding is about to change one entry of the container at a path."""
    how, key = step
    if original is not paths.UNKNOWN and (known := _note(_Address(module, steps, how), holder)):
        known.originals.setdefault(key, original)


def note_members(module: str, steps: paths.Steps, holder: object) -> None:
    """Record that a binding is about to change the list, deque or set at a path."""
    _note(_Address(module, steps, "members"), holder)


def note_refill(module: str, binding: str, refill: Callable[[], None]) -> None:
    """Record how to fill a cache again, in which an import may leave results of former values."""
    if imports.is_users_module(module):
        _refills.setdefault(module, {})[binding] = refill


def forget(module: str) -> None:
    """Forget what has been written into a module, which has been reloaded since."""
    _refills.pop(module, None)
    for address in [each for each in _written if each.module == module]:
        del _written[address]


@functools.cache
def _epochs_by_module() -> dict[str, _Epoch]:
    """Map each module that an owner has imported to its epoch. The notebook's own comes first."""
    found: dict[str, _Epoch] = {}
    for name, value in reversed(received.items()):
        _, what, owner = name.split(" ")
        if what == "epochs":
            for number, line in enumerate(value.load().split("\n")):
                found.update(dict.fromkeys(line.split(), _Epoch(owner, number)))
    return found


def _pasts_in(epoch: _Epoch) -> dict[_Address, epochs.Past]:
    """Load how the containers stood in an epoch, for the modules that are ready."""
    running = {each.name for each in loading.under_way()}
    found = {}
    for (owner, module), by_epoch in list(_pasts.items()):
        if owner != epoch.owner or module not in sys.modules or module in running:
            continue
        for number in sorted(each for each in by_epoch if each <= epoch.number):
            value: epochs.ModulesPast = by_epoch[number].load()
            for past in value["containers"]:
                found[_Address(module, past["steps"], past["how"])] = past
    return found


def _is_users_code_in_other_threads() -> bool:
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    stacks = (traceback.walk_stack(top) for top in frames.values())
    return any(imports.is_users(frame.f_globals) for stack in stacks for frame, _ in stack)


class _View(NamedTuple):
    """What an import is to see."""

    epoch: _Epoch
    importer: str
    reach: frozenset[str] | None  # This has the modules to turn back, or is None for patches only.

    def covers(self, nested: "_View") -> bool:
        if self.epoch != nested.epoch:
            return False
        return nested.reach is None or (self.reach is not None and nested.reach <= self.reach)

    def _wanted(self, written: _Written, past: epochs.Past | None) -> dict[object, object]:
        """Return the values that a container's entries had, where they may differ now."""
        wanted = dict(written.originals)
        if past is not None:
            # The notebook has not recorded the keys that are not plain data.
            unchanged = {*past["kept"], *past["lost"], *past["contents"]}
            wanted = {k: v for k, v in wanted.items() if is_address(k) and k not in unchanged}
            wanted |= dict.fromkeys(past["removed"], ABSENT) | past["values"]
        if self.reach is None:
            return {k: v for k, v in wanted.items() if callable(written.originals.get(k))}
        return wanted

    def _warn_of_losses(self, address: _Address, past: epochs.Past) -> None:
        for key, readers in past["lost"].items():
            if self.importer in readers and self.importer != address.module:
                title = paths.title(address.module, (*address.steps, (address.how, key)))
                notices.warn_once(
                    f"lost {title}",
                    f"the notebook imported `{self.importer}` while `{title}` had a value that has "
                    "been replaced since. A worker's import gets the present one.",
                )

    def _turns_of(
        self, address: _Address, written: _Written, past: epochs.Past | None
    ) -> Iterator[Callable[[], turning.Undo]]:
        holder, how = written.holder, address.how
        if how == "members":
            members = written.members if past is None else past.get("members")
            if members is not None:
                yield functools.partial(turning.turn_members, holder, members)
            return
        if past is not None and "kept" not in past:
            return
        wanted = self._wanted(written, past)
        if wanted := {k: v for k, v in wanted.items() if paths.read(holder, how, k) is not v}:
            sent, order = written.originals, written.members
            yield functools.partial(turning.turn_entries, holder, how, wanted, sent, order)
        if past is not None and self.reach is not None:
            self._warn_of_losses(address, past)
            for key, content in past["contents"].items():
                if type(container := paths.read(holder, how, key)) is type(content):
                    yield functools.partial(turning.turn_content, container, content)

    def _includes(self, address: _Address) -> bool:
        return address.how == "attribute" if self.reach is None else address.module in self.reach

    def show(self, undoing: list[turning.Undo]) -> None:
        """Turn the modules back, and add to a list what undoes that."""
        pasts, containers = _pasts_in(self.epoch), dict(_written)
        for address in pasts.keys() - containers.keys() if self.reach else ():
            # No binding carries a change that the notebook has undone since.
            if imports.is_users_module(address.module):
                with contextlib.suppress(LookupError):
                    containers[address] = _Written(paths.follow(address.module, address.steps))
        turns = [
            turn
            for address, written in containers.items()
            if self._includes(address)
            for turn in self._turns_of(address, written, pasts.get(address))
        ]
        if turns and not _is_users_code_in_other_threads():
            with apart():
                for module in self.reach or ():
                    undoing.extend(_refills.get(module, {}).values())
                undoing.extend(turn() for turn in turns)
        elif turns and self.reach:
            notices.warn_once(
                f"threads {self.importer}",
                f"a worker imports `{self.importer}` while its other threads are running, so that "
                "import sees changes which the notebook made only after its own. Import the "
                "module at the top of a cell, and use it by its global name.",
            )


class _Level(NamedTuple):
    """An import that is under way. Without a view, it is to see the present."""

    view: _View | None
    importer: loading.Import | None


class _Clock:
    """The epoch that the modules show. One thread at a time can turn it, while it imports."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._turn = threading.Lock()
        self._thread: int | None = None
        self._levels: list[_Level] = []
        self._shown: _View | None = None
        self._undoing: list[turning.Undo] = []
        self._reloading = ""

    @property
    def view(self) -> _View | None:
        """Return the view of this thread's innermost import."""
        return self._levels[-1].view if self._thread == threading.get_ident() else None

    def _show(self, view: _View | None) -> None:
        if view is self._shown:
            return
        with apart() if self._undoing else contextlib.nullcontext():
            while self._undoing:
                self._undoing.pop()()
        self._shown = view
        if view:
            # Loading a former value may import, which must not turn the clock meanwhile.
            thread, self._thread = self._thread, None
            try:
                view.show(self._undoing)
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

    def _view_for(self, which: loading.Import) -> _View | None:
        is_repeated = which.name not in sys.modules or which.name == self._reloading
        if not is_repeated or (epoch := _epochs_by_module().get(which.name)) is None:
            return None
        if not which.is_local:
            return _View(epoch, which.name, None)
        reaches = received.get(f"builtins reaches {epoch.owner}")
        reach = reaches.load().get(which.name, ()) if reaches else ()
        return _View(epoch, which.name, frozenset(reach))

    def begin_import(self, which: loading.Import) -> None:
        view = self._view_for(which)
        if self._thread == threading.get_ident():
            outer = self.view
            is_covered = view is None or (outer is not None and outer.covers(view))
            self._push(_Level(outer if is_covered else view, which))
        elif view and self._turn.acquire(blocking=False):
            self._thread = threading.get_ident()
            self._push(_Level(view, which))

    def end_import(self, which: loading.Import) -> None:
        if self._thread == threading.get_ident() and self._levels[-1].importer is which:
            self._pop()

    @contextlib.contextmanager
    def reloading(self, module: str) -> Iterator[None]:
        """Mark the repetition of the notebook's reload. A task's own reload sees the present."""
        self._reloading = module
        try:
            yield
        finally:
            self._reloading = ""

    @contextlib.contextmanager
    def at_present(self) -> Iterator[None]:
        """Show the present during a block, even in the middle of an import."""
        if self._thread != threading.get_ident():
            yield
            return
        self._push(_Level(None, None))
        try:
            yield
        finally:
            self._pop()


clock = _Clock()
system.after_fork(clock.reset)


def was_finished_earlier(module: str) -> bool:
    """Tell whether the notebook had imported a module before the import that is under way here."""
    view = clock.view
    then = _epochs_by_module().get(module) if view else None
    is_running = any(each.name == module for each in loading.under_way())
    if view is None or then is None or is_running:
        return False
    return then.owner == view.epoch.owner and then.number < view.epoch.number


def attributes_in_force() -> set[str]:
    """List the titles of the attributes that were changed before this import, and not since."""
    view = clock.view
    return {
        paths.title(address.module, (*address.steps, (address.how, key)))
        for address, past in (_pasts_in(view.epoch) if view and _pasts else {}).items()
        if address.how == "attribute" and was_finished_earlier(address.module)
        for key in past.get("kept", ())
    }


def receive(name: str, value: LazyValue) -> bool:
    """Keep a binding if it is one of those that epochs.py makes, and tell whether it is."""
    module, what, *rest = name.split(" ")
    if what not in ("epochs", "reaches", "past"):
        return False
    received[name] = value
    if what == "past":
        owner, number = rest[0].split(".")
        _pasts.setdefault((owner, module), {})[int(number)] = value
    elif what == "epochs":
        _epochs_by_module.cache_clear()
    if clock.begin_import not in loading.before_each:
        loading.before_each.append(clock.begin_import)
        loading.after_each.insert(0, clock.end_import)
        loading.install()
    return True
