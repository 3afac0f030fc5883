"""Notification of when the import of a package begins and ends, and the imports in progress."""

import importlib._bootstrap as bootstrap
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from time import time_ns
from typing import NamedTuple

from xspawn import _core
from xspawn._base import barrier, imports, patching, sources


class Import(NamedTuple):
    """An import in progress. `began` is a time from `_core.steady_time`."""

    name: str
    package: str
    is_local: bool
    began: float


# These listeners are called for every import, except one that a module of the same package has
# asked for.
on_begin: list[Callable[[Import], None]] = []
on_end: list[Callable[[Import], None]] = []
# These listeners are called for every import, before `on_begin` and after `on_end`.
before_each: list[Callable[[Import], None]] = []
after_each: list[Callable[[Import], None]] = []
# These listeners are called as the first part of every import, which is then in `under_way`.
before_source: list[Callable[[Import], None]] = []
# These listeners are called once a local module's source has run, as the last part of its import.
after_source: list[Callable[[Import], None]] = []
# This has the time at which each local module last ran, in nanoseconds.
loaded_at: dict[str, int] = {}
seconds: dict[str, float] = {}  # This has the total time that each package's imports took.


class _Thread(threading.local):
    def __init__(self) -> None:
        self.stack: list[Import] = []


_thread = _Thread()


def under_way() -> list[Import]:
    """Return this thread's imports in progress, from the outermost to the innermost.

    A listener does not find the import that it is being told of in this list.
    """
    return _thread.stack


@barrier.guarded("what cells have set inside modules")
def _call(listener: Callable[[Import], None], which: Import) -> None:
    listener(which)


def _tell(listeners: list[Callable[[Import], None]], which: Import) -> None:
    if (stack := under_way()) and stack[-1].package == which.package:
        return
    for listener in listeners:
        _call(listener, which)


def _describe(spec: ModuleSpec) -> Import:
    """Describe the import of a spec.

    A finder may return any object as a spec, so only the object's `__dict__` is read.
    """
    fields = getattr(spec, "__dict__", {})
    name, origin = fields.get("name"), fields.get("origin")
    name = name if type(name) is str else ""
    is_local = type(origin) is str and imports.is_local_file(origin)
    return Import(name, name.partition(".")[0], is_local, _core.steady_time())


_SOURCES = "the version of a local module that the notebook has imported"
_before_local = barrier.guarded(_SOURCES)(sources.before_import)
_after_local = barrier.guarded(_SOURCES)(sources.after_import)


def begin(spec: ModuleSpec) -> None:
    """Tell the listeners that a module's source is about to run."""
    which = _describe(spec)
    for listener in before_each:
        _call(listener, which)
    _tell(on_begin, which)
    under_way().append(which)
    if which.is_local:
        _before_local(spec)
    for listener in before_source:
        _call(listener, which)


def end(spec: ModuleSpec, has_succeeded: bool) -> None:
    """Tell the listeners that a module's source has run to its end, or has raised."""
    which = under_way()[-1]
    try:
        for listener in after_source if which.is_local and has_succeeded else ():
            _call(listener, which)
    finally:
        under_way().pop()
    if not (stack := under_way()) or stack[-1].package != which.package:
        seconds[which.package] = seconds.get(which.package, 0) + _core.steady_time() - which.began
    if which.is_local:
        loaded_at[which.name] = time_ns()
        _after_local(spec, has_succeeded)
    else:
        sources.note_installed(which.name)
    _tell(on_end, which)
    for listener in after_each:
        _call(listener, which)


def is_asked_for_by_user() -> bool:
    """Tell a listener whether the import is written in the notebook or in a local module."""
    frame = sys._getframe().f_back
    while frame and str(frame.f_globals.get("__name__")).startswith(("xspawn.", "importlib")):
        frame = frame.f_back
    return bool(frame and imports.is_users(frame.f_globals))


def install() -> None:
    """Wrap importlib's `_load_unlocked`, which runs a new module, and `_exec`, which reloads."""
    for name in ("_load_unlocked", "_exec"):
        if hasattr(function := getattr(bootstrap, name), "__code__"):
            patching.assign(bootstrap, name, _core.around(function, begin, end))
