"""Showing the import of an installed module the stage that the notebook's had; see stages.py."""

import contextlib
import os
import pickle
import sys
import threading
from collections.abc import Iterator
from typing import NamedTuple

from xspawn._base import loading, variables
from xspawn._os.this import system
from xspawn._transfer.model import paths
from xspawn._transfer.model.registry import ABSENT
from xspawn._transfer.modules import stages
from xspawn._transfer.modules.locations import Location, Reader


class _Turned(NamedTuple):
    """A setting that has its stage's value for now."""

    holder: object
    original: object


def _holder_of(location: Location) -> object:
    """Return the object that has a setting, or ABSENT until its module's import has ended."""
    if any(each.name == location.module for each in loading.under_way()):
        return ABSENT
    holder, reader = sys.modules.get(location.module, ABSENT), Reader()
    for step in location.steps[:-1]:
        holder = reader.take_step(holder, step)
    return holder


class _Showing:
    """A stage that one import sees, and can go on seeing after a pause."""

    def __init__(self, stage: stages.Stage) -> None:
        self.stage = stage
        self._turned: dict[Location, _Turned] = {}
        self._own_variables: dict[str, str | None] = {}
        # This has the values as the import had them at the last pause. It may have changed them.
        self._paused: dict[Location, object] = {}

    def show(self) -> None:
        """Set the variables, and the settings of the modules that have been imported by now."""
        if not self._own_variables:
            self._own_variables = {name: os.environ.get(name) for name in self.stage.variables}
            variables.assign(self.stage.variables)
        for location, packed in self.stage.settings.items():
            if location in self._turned or (holder := _holder_of(location)) is ABSENT:
                continue
            step = location.steps[-1]
            self._turned[location] = _Turned(holder, paths.read(holder, *step))
            value = self._paused[location] if location in self._paused else pickle.loads(packed)
            paths.write(holder, *step, value)

    def hide(self) -> None:
        variables.assign(self._own_variables)
        self._own_variables = {}
        while self._turned:
            location, (holder, original) = self._turned.popitem()
            self._paused[location] = paths.read(holder, *location.steps[-1])
            paths.write(holder, *location.steps[-1], original)


class _Level(NamedTuple):
    """An import that is under way. Without a stage, it sees what this process has."""

    showing: _Showing | None
    importer: loading.Import | None


class _Stager:
    """The listener to imports. It looks after one thread's at a time."""

    def __init__(self) -> None:
        self.by_module: dict[str, stages.Stage] = {}
        self.path = ""
        self.reset()

    def reset(self) -> None:
        self._turn = threading.Lock()
        self._thread: int | None = None
        self._levels: list[_Level] = []

    @property
    def is_at_work(self) -> bool:
        return self._thread == threading.get_ident()

    def _switch(self, old: _Showing | None, new: _Showing | None) -> None:
        if old and old is not new:
            old.hide()
        if new:
            new.show()

    def push(self, stage: stages.Stage | None, importer: loading.Import | None) -> None:
        outer = showing = self._levels[-1].showing if self._levels else None
        if outer is None or outer.stage is not stage:
            showing = _Showing(stage) if stage else None
        self._levels.append(_Level(showing, importer))
        self._switch(outer, showing)

    def pop(self) -> None:
        inner = self._levels.pop().showing
        try:
            self._switch(inner, self._levels[-1].showing if self._levels else None)
        finally:
            if not self._levels:
                self._thread = None
                self._turn.release()

    def begin_import(self, which: loading.Import) -> None:
        stage = None if which.name in sys.modules else self.by_module.get(which.name)
        if stage and not self.is_at_work and self._turn.acquire(blocking=False):
            self._thread = threading.get_ident()
        if self.is_at_work:
            self.push(stage, which)

    def end_import(self, which: loading.Import) -> None:
        if self.is_at_work and self._levels[-1].importer is which:
            self.pop()


_stager = _Stager()
system.after_fork(_stager.reset)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Give the settings this process's own values during a block, also inside an import."""
    if not _stager.is_at_work:
        yield
        return
    _stager.push(None, None)
    try:
        yield
    finally:
        _stager.pop()


def start() -> None:
    """In a new interpreter, read the owner's stages if it has any, and show them from now on."""
    _stager.path = os.environ.get(stages.VARIABLE, "")
    if not _stager.path:
        return
    with open(_stager.path, "rb") as file:
        all_stages: list[stages.Stage] = pickle.load(file)
    _stager.by_module = {module: stage for stage in all_stages for module in stage.modules}
    loading.before_each.append(_stager.begin_import)
    loading.after_each.insert(0, _stager.end_import)
    loading.install()


def to_hand_on() -> dict[str, str]:
    """Return the variable that gives this worker's own workers the same stages."""
    return {stages.VARIABLE: _stager.path} if _stager.path else {}
