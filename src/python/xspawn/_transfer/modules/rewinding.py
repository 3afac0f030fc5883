"""Turning a worker's modules back, during an import, to how the notebook's import saw them.

epochs.py describes the bindings that say how. Other threads see the old values meanwhile. So while
a worker's code has threads of its own, this is done only for the import of a local module.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xspawn._base import imports, loading, notices
from xspawn._os.this import system
from xspawn._transfer.model import classes, paths
from xspawn._transfer.model.manifest import LazyValue
from xspawn._transfer.model.registry import ABSENT
from xspawn._transfer.modules import epochs, opaque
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
    members: list[object] | None = None


received: dict[str, LazyValue] = {}
# A process with a tracker finds the changes that it has applied, and hands them on as its own. It
# puts a context manager here that keeps them apart from the changes that its own code makes.
apart: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext

_written: dict[_Address, _Written] = {}
_pasts: dict[tuple[str, str], dict[int, LazyValue]] = {}  # The keys are an owner and a module.


def _note(module: str, steps: paths.Steps, how: str, holder: object) -> _Written:
    if not (epochs.is_ordered(module, how) and is_address(steps)):
        return _Written(holder)
    known = _written.get(address := _Address(module, steps, how))
    if known is None or known.holder is not holder:
        known = _written[address] = _Written(holder)
    return known


def note_entry(
    module: str, steps: paths.Steps, holder: object, step: paths.Step, original: object
) -> None:
    """Record that a binding is about to change one entry of the container at a path."""
    how, key = step
    if original is not paths.UNKNOWN:
        _note(module, steps, how, holder).originals.setdefault(key, original)


def note_members(module: str, steps: paths.Steps, holder: object) -> None:
    """Record that a binding is about to change the list, deque or set at a path."""
    known = _note(module, steps, "members", holder)
    if known.members is None:
        known.members = _content_of(holder)


def forget(module: str) -> None:
    """Forget what has been written into a module, which has been reloaded since."""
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


def _content_of(container: Any) -> Any:
    if issubclass(type(container), dict):
        return dict(dict.items(container))
    return list(classes.native(type(container), "__iter__")(container))


class _Rewound:
    """The changes that turn the modules back to one epoch, until `undo`."""

    def __init__(self, epoch: _Epoch, importer: loading.Import) -> None:
        self.epoch, self._importer = epoch, importer
        self._undoing: list[Callable[[], None]] = []

    def _set(self, holder: object, step: paths.Step, value: object, is_sent: bool) -> None:
        present = paths.read(holder, *step)
        if present is value:
            return

        def undo() -> None:
            # What the import sets stays, unless the notebook has replaced it afterwards.
            if is_sent or paths.read(holder, *step) is value:
                paths.write(holder, *step, present)

        self._undoing.append(undo)
        paths.write(holder, *step, value)

    def _refill(self, container: object, content: Any, keeps_additions: bool) -> None:
        present = _content_of(container)

        def undo() -> None:
            restored = present
            if keeps_additions:
                known = {id(each) for each in (*content, *present)}
                added = [each for each in _content_of(container) if id(each) not in known]
                restored = _merged(content, added, present)
            opaque.refill(container, restored)

        self._undoing.append(undo)
        opaque.refill(container, content)

    def _rewind_entries(self, address: _Address, written: _Written, past: epochs.Past) -> None:
        holder, how = written.holder, address.how
        # The notebook has not recorded the keys that are not plain data.
        wanted = {key: value for key, value in written.originals.items() if is_address(key)}
        for key in (*past["kept"], *past["lost"], *past["contents"]):
            wanted.pop(key, None)
        wanted.update(dict.fromkeys(past["removed"], ABSENT))
        wanted.update(past["values"])
        for key, value in wanted.items():
            self._set(holder, (how, key), value, is_sent=key in written.originals)
        for key, content in past["contents"].items():
            if type(container := paths.read(holder, how, key)) is type(content):
                self._refill(container, content, keeps_additions=False)
        if self._importer.is_local and imports.is_users_module(address.module):
            for key in past["lost"]:
                title = paths.title(address.module, (*address.steps, (how, key)))
                notices.warn_once(
                    f"lost {title}",
                    f"the notebook imported `{self._importer.name}` while `{title}` had a value "
                    "that has been replaced since. A worker's import gets the present one.",
                )

    def _rewind(self, address: _Address, written: _Written, past: epochs.Past | None) -> None:
        if past is None:
            for key, value in written.originals.items():
                self._set(written.holder, (address.how, key), value, is_sent=True)
            if written.members is not None:
                self._refill(written.holder, written.members, keeps_additions=True)
        elif "members" in past:
            self._refill(written.holder, past["members"], keeps_additions=True)
        elif "kept" in past:
            self._rewind_entries(address, written, past)

    def _load_pasts(self) -> dict[_Address, epochs.Past]:
        """Load how the containers stood in this epoch, for the modules that are ready."""
        running = {each.name for each in loading.under_way()}
        found = {}
        for (owner, module), by_epoch in list(_pasts.items()):
            earlier = [number for number in by_epoch if number <= self.epoch.number]
            is_ready = module in sys.modules and module not in running
            if owner == self.epoch.owner and earlier and is_ready:
                value: epochs.ModulesPast = by_epoch[max(earlier)].load()
                for past in value["containers"]:
                    found[_Address(module, past["steps"], past["how"])] = past
        return found

    def begin(self) -> None:
        pasts, containers = self._load_pasts(), dict(_written)
        for address in pasts.keys() - containers.keys():
            # No binding carries a change that the notebook has undone since.
            if imports.is_users_module(address.module):
                with contextlib.suppress(LookupError):
                    containers[address] = _Written(paths.follow(address.module, address.steps))
        if containers:
            with apart():
                for address, written in containers.items():
                    self._rewind(address, written, pasts.get(address))

    def undo(self) -> None:
        if self._undoing:
            with apart():
                while self._undoing:
                    self._undoing.pop()()


def _merged(then: list[object], added: list[object], present: list[object]) -> list[object]:
    """Put what an import has added to a list behind the members that the list had at that time."""
    addresses = {id(each) for each in then}
    at = max((at + 1 for at, each in enumerate(present) if id(each) in addresses), default=0)
    return [*present[:at], *added, *present[at:]]


def _has_other_threads() -> bool:
    others = (each for each in threading.enumerate() if each is not threading.current_thread())
    return any(not each.name.startswith(("xspawn", "QueueFeederThread")) for each in others)


class _Level(NamedTuple):
    """An import that is under way. Its epoch is None if it is to see the present."""

    epoch: _Epoch | None
    importer: loading.Import | None


class _Clock:
    """The epoch that the modules show. One thread at a time can turn it, while it imports."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._turn = threading.Lock()
        self._thread: int | None = None
        self._levels: list[_Level] = []
        self._rewound: _Rewound | None = None
        self._reloading = ""

    @property
    def epoch(self) -> _Epoch | None:
        """Return the epoch of this thread's innermost import."""
        return self._levels[-1].epoch if self._thread == threading.get_ident() else None

    def _show(self, level: _Level) -> None:
        if self._rewound and self._rewound.epoch != level.epoch:
            rewound, self._rewound = self._rewound, None
            rewound.undo()
        if self._rewound is None and level.epoch and level.importer:
            rewound = _Rewound(level.epoch, level.importer)
            # Loading a former value may import, which must not turn the clock meanwhile.
            thread, self._thread = self._thread, None
            try:
                rewound.begin()
            finally:
                self._thread, self._rewound = thread, rewound

    def _push(self, level: _Level) -> None:
        self._levels.append(level)
        self._show(level)

    def _pop(self) -> None:
        self._levels.pop()
        try:
            self._show(self._levels[-1] if self._levels else _Level(None, None))
        finally:
            if not self._levels:
                self._thread = None
                self._turn.release()

    def begin_import(self, which: loading.Import) -> None:
        is_nested = self._thread == threading.get_ident()
        if not (is_nested or which.is_local or (_written and not _has_other_threads())):
            return
        is_repeated = which.name not in sys.modules or which.name == self._reloading
        epoch = _epochs_by_module().get(which.name) if is_repeated else None
        if is_nested:
            self._push(_Level(epoch or self.epoch, which))
        elif epoch and self._turn.acquire(blocking=False):
            self._thread = threading.get_ident()
            self._push(_Level(epoch, which))

    def end_import(self, which: loading.Import) -> None:
        if self._thread == threading.get_ident() and self._levels[-1].importer is which:
            self._pop()

    @contextlib.contextmanager
    def reloading(self, module: str) -> Iterator[None]:
        """Take a reload in this block for the notebook's. Any other is to see the present."""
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
    now, then = clock.epoch, _epochs_by_module().get(module) if clock.epoch else None
    is_running = any(each.name == module for each in loading.under_way())
    return bool(now and then and not is_running and then.owner == now.owner and then < now)


def receive(name: str, value: LazyValue) -> bool:
    """Keep a binding if it is one of those that epochs.py makes, and tell whether it is."""
    module, what, *rest = name.split(" ")
    if what not in ("epochs", "past"):
        return False
    received[name] = value
    if what == "past":
        owner, number = rest[0].split(".")
        _pasts.setdefault((owner, module), {})[int(number)] = value
    else:
        _epochs_by_module.cache_clear()
    if clock.begin_import not in loading.before_each:
        loading.before_each.append(clock.begin_import)
        loading.after_each.insert(0, clock.end_import)
        loading.install()
    return True
