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
from typing import NamedTuple

from xspawn import _core
from xspawn._base import loading, sources
from xspawn._transfer.model import paths, policy
from xspawn._transfer.model.manifest import LazyValue


class _Part(NamedTuple):
    """One entry of an outline; see `portable_digests::result`. It travels as a plain tuple."""

    digest: int
    is_bound_to_process: bool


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

_own: dict[str, bytes] = {}  # These are the marshalled outlines, by module.
_received: LazyValue | None = None  # This is what the owner's `to_hand_on` has returned.
# For each import that is under way, these descriptors were open as it began.
_descriptors: dict[str, set[int]] = {}


@functools.cache
def _outliner() -> _core.Outliner:
    return _core.Outliner(policy)


def _note_descriptors(which: loading.Import) -> None:
    if which.is_local:
        _descriptors[which.name] = set(_core.own_descriptors())


def _drop_descriptors(which: loading.Import) -> None:
    _descriptors.pop(which.name, None)


def _outline_of(name: str) -> dict[paths.Steps, tuple[int, bool]] | None:
    """Take the outline of a module whose import is just ending, or return None if it has none."""
    module, before = sys.modules.get(name), _descriptors.get(name)
    if not issubclass(type(module), types.ModuleType) or before is None:
        return None
    opened = set(_core.own_descriptors()) - before
    return _outliner().outline(name, module, sources.digests, opened)


def _record(which: loading.Import) -> None:
    if (outline := _outline_of(which.name)) is not None:
        _own[which.name] = marshal.dumps(outline)
    for parts in (given, refused):
        parts.forget(which.name)
    to_hand_on.cache_clear()


def _watch_descriptors() -> None:
    if _note_descriptors not in loading.before_each:
        loading.before_each.append(_note_descriptors)
        loading.after_each.append(_drop_descriptors)
        loading.install()


def start_recording() -> None:
    """Keep an outline of each local module from now on, where a worker can replace a fork."""
    if _core.FORKS_BY_DEFAULT:
        _watch_descriptors()
        loading.after_source.append(_record)


def stop_recording() -> None:
    if _record in loading.after_source:
        loading.after_source.remove(_record)
        loading.before_each.remove(_note_descriptors)
        loading.after_each.remove(_drop_descriptors)


@functools.cache
def to_hand_on() -> dict[str, bytes]:
    """Return the outlines for this process's workers. It is the same dict until one changes."""
    return {**(_received.load() if _received else {}), **_own}


def receive(value: LazyValue) -> None:
    global _received
    _received = value
    to_hand_on.cache_clear()
    _watch_descriptors()


def differing_parts(name: str) -> list[paths.Steps]:
    """List the outermost parts that a module's first import has made otherwise than the owner's.

    A part that stands for a descriptor or an address in both processes is rightly different.
    """
    is_first = _received is not None and name not in sources.digests
    owners = _received.load().get(name) if _received and is_first else None
    if owners is None or (own := _outline_of(name)) is None:
        return []
    found, outer = [], PartSet()
    for steps, fields in marshal.loads(owners).items():
        if own.get(steps) == fields or outer.covers(name, steps):
            continue
        wanted, made = _Part(*fields), _Part(*own.get(steps, (0, False)))
        if wanted.digest != made.digest and not (
            wanted.is_bound_to_process and made.is_bound_to_process
        ):
            found.append(steps)
        outer.add(name, [steps])
    return found
