"""Finding the parts of a local module that a worker's import has made otherwise than the owner's.

A clean worker imports a module for itself, and gets another `uuid4()`, `time.time()` or `mp.Lock()`
than the notebook has. One that takes the place of a fork must have the notebook's. So each process
takes an *outline* as a local module's import ends (src/python/outline.cpp), and a hand-over carries
the owner's. The worker fetches the parts whose digests differ (send/import_results.py).
"""

import functools
import marshal
import sys
import types
from collections.abc import Iterable
from os import getcwd
from typing import NamedTuple

from xspawn import _core
from xspawn._base import barrier, loading
from xspawn._transfer.model import paths, policy
from xspawn._transfer.model.manifest import LazyValue
from xspawn._transfer.values import sharing


class _Part(NamedTuple):
    """One entry of an outline; see `portable_digests::result`. It travels as a plain tuple."""

    digest: int
    is_bound_to_process: bool


class Surroundings(NamedTuple):
    """The working folder, `sys.argv` and the environment variables, as an import began."""

    folder: str
    arguments: tuple[str, ...]
    variables: dict[str, str]


class Recorded(NamedTuple):
    """One import of a local module. Its outline is marshalled, which keeps it small."""

    run: str  # See `_runs`.
    outline: bytes
    surroundings: Surroundings
    files: dict[str, sharing.Name]  # The import has left the files with these paths open.


class Outlines(NamedTuple):
    """What a hand-over carries: the imports, and the owner's present environment variables."""

    by_module: dict[str, Recorded]
    variables: dict[str, str]

    def open_files(self) -> dict[str, sharing.Name]:
        return {path: name for each in self.by_module.values() for path, name in each.files.items()}


class _Beginning(NamedTuple):
    is_reload: bool
    descriptors: set[int]
    surroundings: Surroundings


class PartSet:
    """A set of parts of modules, each with all that lies inside it."""

    def __init__(self) -> None:
        self._steps: dict[str, set[paths.Steps]] = {}

    def add(self, module: str, parts: Iterable[paths.Steps]) -> None:
        self._steps.setdefault(module, set()).update(parts)

    def forget(self, module: str) -> None:
        self._steps.pop(module, None)

    def covers(self, module: str, steps: paths.Steps) -> bool:
        """Tell whether a path leads to one of the parts, or through one."""
        if not (known := self._steps.get(module)):
            return False
        for count, (_, key) in enumerate(steps, 1):
            # A part's keys are all plain, and the hash of any other could run the user's code.
            if type(key) not in (str, int, type(None)):
                return False
            if steps[:count] in known:
                return True
        return False


given = PartSet()  # Workers have fetched these parts from this process.
refused = PartSet()  # Workers have asked for these parts, which cannot be sent.
taken = PartSet()  # This process has fetched these parts from its owner.

_own: dict[str, Recorded] = {}  # The keys are modules.
_received: LazyValue | None = None  # This is what the owner's `to_hand_on` has returned.
# This names the latest run of each local module's source, and so tells a class from its namesake of
# before a reload. A worker's import counts as the owner's latest run.
_runs: dict[str, str] = {}
_beginnings: dict[str, _Beginning] = {}  # The keys are the modules that are being imported.


@functools.cache
def _outliner() -> _core.Outliner:
    return _core.Outliner(policy)


_Variables = tuple[tuple[str, str], ...]


@functools.lru_cache(maxsize=1)
def _described(folder: str, arguments: tuple[str, ...], variables: _Variables) -> Surroundings:
    """Make a description, which all the modules of a package can then share."""
    return Surroundings(folder, arguments, dict(variables))


def _surroundings() -> Surroundings:
    folder, given = "", vars(sys).get("argv")
    with barrier.ignoring(OSError):  # The folder may have been removed.
        folder = getcwd()
    arguments = tuple(each for each in given if type(each) is str) if type(given) is list else ()
    return _described(folder, arguments, tuple(_core.environment().items()))


def _begin_import(which: loading.Import) -> None:
    if which.is_local:
        recorded = _owners_import_of(name := which.name)
        _runs[name] = recorded.run if recorded else str(which.began)
        descriptors = set(_core.own_descriptors())
        _beginnings[name] = _Beginning(name in sys.modules, descriptors, _surroundings())


def _end_import(which: loading.Import) -> None:
    _beginnings.pop(which.name, None)


def _opened_by(name: str) -> set[int]:
    """Return the descriptors that have been opened since a module's import began."""
    beginning = _beginnings.get(name)
    return set(_core.own_descriptors()) - beginning.descriptors if beginning else set()


def _files_behind(descriptors: set[int]) -> dict[str, sharing.Name]:
    files = {}
    for descriptor in descriptors:
        with barrier.ignoring(OSError):  # Another thread may have closed it.
            files[_core.file_behind(descriptor)] = sharing.name_of(descriptor)
    return files


def _outline_of(name: str, opened: set[int]) -> dict[paths.Steps, tuple[int, bool]] | None:
    """Take the outline of a module whose import is just ending, or return None if it has none."""
    module = sys.modules.get(name)
    if not issubclass(type(module), types.ModuleType) or name not in _beginnings:
        return None
    return _outliner().outline(name, module, _runs, opened)


def _record(which: loading.Import) -> None:
    name, opened = which.name, _opened_by(which.name)
    if (outline := _outline_of(name, opened)) is not None:
        surroundings, files = _beginnings[name].surroundings, _files_behind(opened)
        _own[name] = Recorded(_runs[name], marshal.dumps(outline), surroundings, files)
    for parts in (given, refused):
        parts.forget(which.name)
    _outlines_with.cache_clear()


def _listen() -> None:
    if _begin_import not in loading.before_each:
        loading.before_each.append(_begin_import)
        loading.after_each.append(_end_import)
        loading.install()


def start_recording() -> None:
    """Keep an outline of each local module from now on, where a worker can replace a fork."""
    if _core.FORKS_BY_DEFAULT:
        _listen()
        loading.after_source.append(_record)


def stop_recording() -> None:
    if _record in loading.after_source:
        loading.after_source.remove(_record)
        loading.before_each.remove(_begin_import)
        loading.after_each.remove(_end_import)


def exist() -> bool:
    return bool(_own or _received)


@functools.lru_cache(maxsize=1)
def _outlines_with(variables: _Variables) -> Outlines:
    owners = received()
    return Outlines((owners.by_module if owners else {}) | _own, dict(variables))


def to_hand_on() -> Outlines:
    """Return what this process's workers get. It is the same object until something changes."""
    return _outlines_with(tuple(_core.environment().items()))


def receive(value: LazyValue) -> None:
    global _received
    _received = value
    _outlines_with.cache_clear()
    _listen()


def received() -> Outlines | None:
    """Return the owner's outlines. Only a worker that takes the place of a fork has any."""
    return _received.load() if _received else None


def _owners_import_of(name: str) -> Recorded | None:
    owners = received()
    return owners.by_module.get(name) if owners else None


def differing_parts(name: str) -> list[paths.Steps]:
    """List the outermost parts that a module's first import has made otherwise than the owner's.

    A part with a descriptor, an address or thread-local data in both processes is meant to differ.
    """
    recorded, beginning = _owners_import_of(name), _beginnings.get(name)
    if recorded is None or beginning is None or beginning.is_reload:
        return []
    if (own := _outline_of(name, _opened_by(name))) is None:
        return []
    found, outer = [], PartSet()
    for steps, fields in marshal.loads(recorded.outline).items():
        if own.get(steps) == fields or outer.covers(name, steps):
            continue
        wanted, made = _Part(*fields), _Part(*own.get(steps, (0, False)))
        if wanted.digest != made.digest and not (
            wanted.is_bound_to_process and made.is_bound_to_process
        ):
            found.append(steps)
        outer.add(name, [steps])
    return found
