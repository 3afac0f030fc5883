"""Finding the parts of a local module that a worker's import has made otherwise than the owner's.

A clean worker imports a module for itself, and gets another `uuid4()`, `time.time()` or `mp.Lock()`
than the notebook has. One that takes the place of a fork must have the notebook's. So each process
takes an *outline* as a local module's import ends (src/python/outline.cpp), and a hand-over carries
the owner's. The worker fetches the parts whose digests differ (send/import_results.py). The same
goes for the parts that an import sets in other local modules, which are its *effects*.
"""

import functools
import marshal
import sys
import types
from collections.abc import Iterable, Iterator
from os import getcwd
from typing import NamedTuple

from xspawn import _core
from xspawn._base import barrier, loading
from xspawn._transfer.model import paths, policy
from xspawn._transfer.model.manifest import LazyValue
from xspawn._transfer.model.registry import ABSENT
from xspawn._transfer.modules.locations import Location, PartSet, Reader, is_plain_key
from xspawn._transfer.values import sharing


class _Part(NamedTuple):
    """One entry of an outline; see `portable_digests::result`. It travels as a plain tuple."""

    digest: int
    is_bound_to_process: bool

    def has_to_replace(self, own: "_Part") -> bool:
        """Tell whether a worker needs this part of the owner's.

        A part with a descriptor, an address or thread-local data in both is meant to differ.
        """
        return self.digest != own.digest and not (
            self.is_bound_to_process and own.is_bound_to_process
        )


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
    effects: bytes = marshal.dumps({})  # This is a dict of parts, by their locations.


class Outlines(NamedTuple):
    """What a hand-over carries: the imports, and the owner's present environment variables."""

    by_module: dict[str, Recorded]
    variables: dict[str, str]

    def open_files(self) -> dict[str, sharing.Name]:
        return {path: name for each in self.by_module.values() for path, name in each.files.items()}


class _Beginning(NamedTuple):
    is_reload: bool
    descriptors: set[sharing.Name]
    surroundings: Surroundings
    effects: list[Location]
    inner: list[str]  # These modules of the same package have been imported meanwhile.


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


def _open_descriptors() -> set[sharing.Name]:
    """Name each descriptor with its file, since an import may get a number that was just closed."""
    return {(each, _core.identity_of(each)) for each in _core.own_descriptors()}


def _begin_import(which: loading.Import) -> None:
    if which.is_local:
        recorded = _owners_import_of(name := which.name)
        _runs[name] = recorded.run if recorded else str(which.began)
        descriptors = _open_descriptors()
        _beginnings[name] = _Beginning(name in sys.modules, descriptors, _surroundings(), [], [])


def _end_import(which: loading.Import) -> None:
    _beginnings.pop(which.name, None)


def _opened_by(name: str) -> set[int]:
    """Return the descriptors that have been opened since a module's import began."""
    beginning = _beginnings.get(name)
    opened = _open_descriptors() - beginning.descriptors if beginning else ()
    return {descriptor for descriptor, _ in opened}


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
    return _outliner().outline(name, module, _runs, opened, None)


def _record(which: loading.Import) -> None:
    name, opened = which.name, _opened_by(which.name)
    if (outline := _outline_of(name, opened)) is not None:
        surroundings, files = _beginnings[name].surroundings, _files_behind(opened)
        _own[name] = Recorded(_runs[name], marshal.dumps(outline), surroundings, files)
        for outer in loading.under_way()[:-1]:
            if outer.package == which.package and outer.name in _beginnings:
                _beginnings[outer.name].inner.append(name)
    for parts in (given, refused):
        parts.forget(which.name)
    _outlines_with.cache_clear()


def note_effect(importer: str, location: Location) -> None:
    """Note a place that the tracker has seen an import change in another local module."""
    *_, (how, _) = location.steps
    # A list's members cannot be told from those that later imports have added.
    is_settable = how not in ("members", "weak") and is_plain_key(location.steps)
    if is_settable and importer in _beginnings:
        _beginnings[importer].effects.append(location)


def _changed_since_import(module: str) -> Iterator[Location]:
    """List the parts that differ from a module's outline.

    The tracker cannot see these changes, since it records a package when all of it is imported.
    """
    before, imported = marshal.loads(_own[module].outline), sys.modules.get(module)
    if not issubclass(type(imported), types.ModuleType):
        return
    divided = {steps[:-1] for steps in before}
    for steps, (digest, _) in _outliner().outline(module, imported, _runs, set(), divided).items():
        (_, name), *_ = steps
        is_submodule = f"{module}.{name}" in sys.modules
        if not is_submodule and (steps not in before or _Part(*before[steps]).digest != digest):
            yield Location(module, steps)


def _parts_at(importer: str, locations: Iterable[Location]) -> Iterator[tuple[Location, _Part]]:
    """Take the digests of what these places hold now, except inside one another."""
    opened, outer, reader = _opened_by(importer), PartSet(), Reader()
    for module, steps in locations:
        holder = functools.reduce(reader.take_step, steps[:-1], sys.modules.get(module, ABSENT))
        if holder is not ABSENT and not outer.covers(module, steps):
            outer.add(module, steps)
            value = reader.take_step(holder, steps[-1])
            yield Location(module, steps), _Part(*_outliner().digest(module, value, _runs, opened))


def record_effects(name: str) -> bool:
    """Add its effects to the record of an import, which the tracker has seen to its end.

    Tell whether it has changed a module of its own package that it has imported itself.
    """
    if name not in _own or not (beginning := _beginnings.get(name)):
        return False
    inside = [each for module in beginning.inner for each in _changed_since_import(module)]
    if locations := [*beginning.effects, *inside]:
        plain = {tuple(location): tuple(part) for location, part in _parts_at(name, locations)}
        _own[name] = _own[name]._replace(effects=marshal.dumps(plain))
        _outlines_with.cache_clear()
    return bool(inside)


def _listen() -> None:
    if _begin_import not in loading.before_each:
        loading.before_each.append(_begin_import)
        loading.after_each.append(_end_import)
        loading.install()


def start_recording() -> None:
    """Keep an outline of each local module from now on."""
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
    """Return the owner's outlines. Only a live fork, or a worker in its place, has any."""
    return _received.load() if _received else None


def _owners_import_of(name: str) -> Recorded | None:
    owners = received()
    return owners.by_module.get(name) if owners else None


def differing_parts(name: str) -> list[Location]:
    """List the outermost parts that a module's first import has made otherwise than the owner's."""
    recorded, beginning = _owners_import_of(name), _beginnings.get(name)
    if recorded is None or beginning is None or beginning.is_reload:
        return []
    if (own := _outline_of(name, _opened_by(name))) is None:
        return []
    found, outer = [], PartSet()
    for steps, fields in marshal.loads(recorded.outline).items():
        if own.get(steps) == fields or outer.covers(name, steps):
            continue
        if _Part(*fields).has_to_replace(_Part(*own.get(steps, (0, False)))):
            found.append(Location(name, steps))
        outer.add(name, steps)
    effects = marshal.loads(recorded.effects)
    for location, made in _parts_at(name, effects) if effects else ():
        if _Part(*effects[location]).has_to_replace(made):
            found.append(location)
    return found
