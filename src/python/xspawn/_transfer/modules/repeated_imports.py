"""Keeping a worker's import of a local module from undoing what has happened since the owner's.

A module may call `random.seed(0)`, add a handler to a logger or set a variable as it is imported.
The worker has been sent the outcome of that already, with all later changes on top. So it puts the
settings back that its own import has changed.

A worker in place of a fork also keeps its random streams, its environment and the existing files,
and shows the import the surroundings that the owner's had. In any other worker those are the
import's to change, as in a script.
"""

import contextlib
import os
import random
import sys
import threading
from collections.abc import Iterator

from xspawn import _core
from xspawn._base import barrier, loading, variables
from xspawn._os.this import system
from xspawn._transfer.model.manifest import LazyValue
from xspawn._transfer.model.registry import ABSENT
from xspawn._transfer.modules import loggers, outlines, past_views, rewinding, table
from xspawn._transfer.modules.file_shield import FileShield
from xspawn._transfer.modules.places import is_equal
from xspawn._transfer.values import generators

_settings: dict[str, LazyValue] = {}  # The owner has sent these settings of the table.
_first_variables: dict[str, str] = {}  # This is the environment before any of the user's code.


def note_start() -> None:
    global _first_variables
    _first_variables = _core.environment()


@contextlib.contextmanager
def _keeping_setting(name: str) -> Iterator[None]:
    """Give a setting its value back, or the owner's if the block imports its library."""
    before, setting = table.read(name), table.find(name)
    yield
    if (now := table.read(name)) is ABSENT:
        return
    if before is ABSENT:
        setting.write(sys.modules[setting.module], _settings[name].load())
    elif not is_equal(now, before):
        setting.write(sys.modules[setting.module], before)


@contextlib.contextmanager
def _keeping_streams() -> Iterator[None]:
    state = random.getstate()
    with generators.NUMPY.untouched(), generators.TORCH.untouched():
        yield
    random.setstate(state)


@contextlib.contextmanager
def _amid(then: outlines.Surroundings, owners_variables: dict[str, str]) -> Iterator[None]:
    """Show a block the surroundings of the owner's import, and restore the worker's after it."""
    own, folder, arguments = dict(os.environ), os.getcwd(), sys.argv
    changed = {name for name, _ in then.variables.items() ^ owners_variables.items()}
    # A variable that the worker has for itself is left alone.
    turned = {name for name in changed if own.get(name) == owners_variables.get(name)}
    # A live worker lacks what its owner has set since the worker's start.
    for name, _ in then.variables.items() - own.items():
        if own.get(name) == _first_variables.get(name) and not _core.is_read_late(name):
            turned.add(name)
    variables.assign({name: then.variables.get(name) for name in turned})
    with barrier.ignoring(OSError):
        os.chdir(then.folder)
    sys.argv = list(then.arguments)
    yield
    sys.argv = arguments
    os.chdir(folder)
    variables.assign(dict.fromkeys(turned - own.keys()))
    variables.assign(dict(own.items() - os.environ.items()))


class _Repetition:
    """The outermost import of a local module that the owner has imported too."""

    def __init__(self, which: loading.Import) -> None:
        self.which, self.thread = which, threading.get_ident()
        self.undoing = contextlib.ExitStack()
        self.shield: FileShield | None = None

    def begin(self) -> None:
        received = outlines.received()
        recorded = received.by_module.get(self.which.name) if received else None
        enter = self.undoing.enter_context
        for name in list(_settings):
            if name.startswith(table.LOGGER) and not recorded:
                enter(loggers.without_doubles(name.removeprefix(table.LOGGER)))
            elif name not in table.SEEDS or (recorded and table.read(name) is ABSENT):
                enter(_keeping_setting(name))
        if received and recorded:
            enter(_amid(recorded.surroundings, received.variables))
        # On ipykernel no live worker repeats a reload, so none may do harm by it here.
        is_reload = self.which.name in sys.modules
        if recorded or is_reload:
            enter(_keeping_streams())
        if recorded or (is_reload and _core.FORKS_BY_DEFAULT):
            self.shield = FileShield(received.open_files() if received else {})
            self.undoing.callback(self.shield.finish)

    def shield_if(self, is_local: bool) -> None:
        """Shield files from local modules only. A library's import may look after its own cache."""
        if self.shield and is_local:
            self.shield.put_up()
        elif self.shield:
            self.shield.take_down()


class _Repeater:
    """The listener to imports. It looks after one thread's at a time."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._turn = threading.Lock()
        self._current: _Repetition | None = None

    def _own(self) -> _Repetition | None:
        current = self._current
        return current if current and current.thread == threading.get_ident() else None

    def begin_import(self, which: loading.Import) -> None:
        is_first = which.is_local and which.name not in sys.modules
        is_repeated = is_first and which.name in past_views.epochs_by_module()
        is_repeated = is_repeated or rewinding.clock.is_reloading(which.name)
        if is_repeated and self._turn.acquire(blocking=False):
            self._current = _Repetition(which)
            self._current.begin()
        if current := self._own():
            current.shield_if(which.is_local)

    def end_import(self, which: loading.Import) -> None:
        if not (current := self._own()):
            return
        if which is not current.which:
            # The stack is empty if a listener has imported before the repetition has begun.
            stack = loading.under_way()
            outer = stack[-1] if stack else current.which
            current.shield_if(outer.is_local)
            return
        self._current = None
        self._turn.release()
        current.undoing.close()


_repeater = _Repeater()
system.after_fork(_repeater.reset)


def note_setting(name: str, value: LazyValue) -> None:
    _settings[name] = value
    listen()


def listen() -> None:
    """Look after this process's imports from now on."""
    if _repeater.begin_import not in loading.before_each:
        loading.before_each.append(_repeater.begin_import)
        loading.after_each.insert(0, _repeater.end_import)
        loading.install()
