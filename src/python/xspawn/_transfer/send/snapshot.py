"""A capture, written down for another process. restore.py reads it.

The manifest is a pickle of plain data; its entries are described by the tuples in manifest.py.
"""

import functools
import os
import pickle
import re
import sys
from collections.abc import Callable, Iterable, Sequence

from xspawn import _core
from xspawn._base import barrier, imports, roles, sources
from xspawn._transfer.definitions import cached_calls, kinds
from xspawn._transfer.definitions.packed import PackedValue
from xspawn._transfer.definitions.packing import pack_skeleton
from xspawn._transfer.model import origin, registry
from xspawn._transfer.model.classes import CLASS
from xspawn._transfer.model.manifest import (
    FORMAT,
    SEALED,
    Binding,
    Definition,
    Inherited,
    Key,
    Manifest,
)
from xspawn._transfer.model.origin import SourceLocation, subject_of
from xspawn._transfer.model.registry import Record
from xspawn._transfer.modules import watch
from xspawn._transfer.send import preloading
from xspawn._transfer.send.baseline import INHERITED
from xspawn._transfer.send.capture import Capture, capture
from xspawn._transfer.send.repeats import Repeat, can_repeat
from xspawn._transfer.send.sender import Sender
from xspawn._transfer.values import buffers

_COMPUTING = {"numpy", "pandas", "scipy", "torch"}
_STARTING = re.compile("(?i)process|pool|loader|spawn|launch|manager|parallel|workers")


def _location_of(record: Record) -> SourceLocation | None:
    obj = record.target()
    if record.kind is kinds.FUNCTION:
        return obj.__code__.co_filename, obj.__code__.co_firstlineno
    if record.kind is CLASS and record.location is None:
        return origin.current.location_of_class(obj)
    return record.location


def locations_in(found: Capture) -> dict[str, SourceLocation]:
    """Return the file and line of each captured definition that has them, by uid."""
    locations = {uid: _location_of(record) for uid, record in found.records.items()}
    return {uid: location for uid, location in locations.items() if location}


def _submodules(found: Capture) -> list[str]:
    """Return the imported submodules that the code may use as attributes of their packages.

    `xml.dom` is an attribute of `xml` only once somebody has imported it.
    """
    names = found.attributes | found.words
    packages = sorted(name for name in found.own_modules if name and name != "__main__")
    imported = [
        name
        for name in origin.current.imports
        if "." in name and name.partition(".")[0] in packages and name in sys.modules
    ]
    pending = packages + imported
    for package in pending:  # The loop appends to `pending`, and so finds deeper submodules too.
        for name in names:
            if (inner := f"{package}.{name}") in sys.modules and inner not in pending:
                pending.append(inner)
    return pending[len(packages) :]


def _local_files(modules: Iterable[str]) -> dict[str, str]:
    tops = {name.partition(".")[0] for name in modules if name and name != "__main__"}
    found = {top: sys.modules.get(top) for top in sorted(tops)}
    return {top: imports.file_of(m) or "" for top, m in found.items() if imports.is_local(m)}


def _runs_notebook_code(packed: PackedValue) -> bool:
    """Tell whether loading a value, or one that it shares objects with, runs notebook code."""
    pending, seen = [packed], {id(packed)}
    for each in pending:  # The loop appends to `pending`, for a breadth-first search.
        if each.runs_notebook_code:
            return True
        pending += [other for other in each.needs.values() if id(other) not in seen]
        seen.update(map(id, each.needs.values()))
    return False


def _subject_of_key(key: Key) -> str:
    uid, name = key
    return subject_of(registry.by_uid[uid], name)


def _sealed_among(bindings: dict[Key, PackedValue]) -> set[Key]:
    """Pick the bindings of state inside modules that share nothing with any other binding."""
    needed = {key for packed in bindings.values() for key in packed.needs}
    return {
        (uid, name)
        for (uid, name), packed in bindings.items()
        if registry.by_uid[uid].kind.lazy and (uid, name) not in needed and packed.is_sealed()
    }


def describe(
    found: Capture,
    locate: Callable[[_core.StoredValue], str] = lambda value: value.path,
    source_file: str = "",
    for_templates: Iterable[Key] = (),
    sources_file: str = "",
) -> bytes:
    """Return a capture's pickled manifest. `locate` gives the path to write for a stored value.

    `source_file` is given only for a kept module.
    """
    sent = {key: packed for key, packed in found.bindings.items() if packed.form != INHERITED}
    holders = {uid for uid, _ in sent}
    locations = {uid: at for uid, at in locations_in(found).items() if uid not in found.inherited}
    source, shifts = "", {}
    if locations:
        source, moved = origin.current.write_source(list(locations.values()))
        shifts = dict(zip(locations, moved, strict=True))
    definitions = {
        uid: tuple(
            Definition(
                kinds.NAMES.get(record.kind, record.name),
                record.name,
                pack_skeleton(record).content,
                record.rooted,
                found.names.get(uid),
                locations.get(uid),
                shifts.get(uid),
            )
        )
        for uid, record in found.records.items()
        if uid in holders or uid not in found.inherited
    }
    sealed = set() if source_file else _sealed_among(sent)
    bindings = {
        key: tuple(
            Binding(
                packed.version,
                SEALED if key in sealed else packed.form,
                locate(packed.content)
                if type(packed.content) is _core.StoredValue
                else packed.content,
                [locate(buffer) for buffer in packed.buffers],
                list(packed.needs),
                _subject_of_key(key) if packed.form != "atom" else "",
                packed.type_name,
            )
        )
        for key, packed in sent.items()
    }
    # What runs the notebook's code as it loads comes last, after all that this code reaches.
    ordered = (found.items[node] for node in found.graph.load_order())
    keys = [(record.uid, name) for record, name in ordered if name is not None]
    late = [key for key in keys if key in sent and _runs_notebook_code(sent[key])]
    manifest = Manifest(
        definitions,
        bindings,
        late,
        found.made_first,
        found.wanted,
        found.main.uid,
        source_file or source,
        _submodules(found),
        _local_files(found.modules),
        list(for_templates),
        sources=sources_file,
        variables=sorted(found.variables),
        calls_initialize="initialize" in found.attributes | found.named,
    )
    if found.is_for_forks:
        addresses = [address for packed in sent.values() for address in packed.addresses]
        manifest = manifest._replace(inherited=Inherited(found.inherited, addresses))
    return pickle.dumps((FORMAT, tuple(manifest)), 5)


def _first_problem(packed: PackedValue) -> tuple[str, str] | None:
    """Return the name, or "", and the type of the first part of a value that cannot be sent."""
    if packed.problems:
        type_name, _ = packed.problems[0]
        return packed.unsent[0], type_name
    return next(filter(None, map(_first_problem, packed.needs.values())), None)


def _cached_result(cache: Record, type_name: str) -> str:
    return f"a result of `{cache.name}` (a {type_name})"


def _unsent(found: Capture) -> tuple[list[str], dict[str, str]]:
    """Describe the arguments, and the globals named in the code, that arrive as stand-ins."""
    arguments: list[str] = []
    named: dict[str, str] = {}
    for record in found.records.values():
        is_named_cache = record.kind is kinds.CACHED and record.name in found.named
        if is_named_cache and (type_name := cached_calls.left_out_of(record.target())):
            named[record.name] = _cached_result(record, type_name)
    if not any(each.problems for each in found.bindings.values()):
        return arguments, named
    for (uid, name), packed in found.bindings.items():
        if not (problem := _first_problem(packed)):
            continue
        part_name, type_name = problem
        record = registry.by_uid[uid]
        if record.kind is kinds.START:
            subject = f"`{part_name}`" if part_name else "an argument"
            arguments.append(f"{subject} (a {type_name})")
        elif uid == found.main.uid and name in found.named:
            named[name] = f"`{name}` (a {type_name})"
        elif record.kind is kinds.CACHED and record.name in found.named:
            named[record.name] = _cached_result(record, type_name)
    return arguments, named


@functools.lru_cache(maxsize=1)
def _stored_sources(generation: int, pid: int) -> _core.StoredValue | None:
    """Store the local modules' versions. The arguments serve only as the cache's key.

    A fork stores its own copy, since its owner may remove the file at any time.
    """
    versions = sources.to_hand_on()
    return buffers.put(sources.pack(versions)) if versions else None


class Snapshot:
    """A stored manifest. Workers can load it for as long as this object lives."""

    def __init__(self, found: Capture, signature: object) -> None:
        self.signature = signature
        self.uids = frozenset(found.records)
        self.modules = found.own_modules
        self.variables = found.variables
        loaded = {name.partition(".")[0] for name in found.own_modules if name}
        packages = {name.partition(".")[0] for name in found.imports} - loaded
        self.packages = (loaded | packages) - sys.stdlib_module_names - {"", "__main__", "xspawn"}
        mentioned = found.attributes | found.named | found.imports | found.words
        self.may_start_workers = bool(
            self.packages - _COMPUTING or any(map(_STARTING.search, mentioned))
        )
        self.late_imports = sorted(packages - sys.stdlib_module_names - {""})
        values = list(found.bindings.values())
        self.descriptors = [name for packed in values for name in packed.descriptors]
        self._held = found.objects
        chosen = () if found.is_for_forks else preloading.choose(found.bindings)
        self.for_templates = {key: found.bindings[key] for key in chosen}
        self.bindings = found.bindings
        self.unsent_arguments, self.unsent_globals = _unsent(found)
        self.watched = origin.current.review(found, is_for_kept_module=False)
        self.possible_imports = found.possible_imports()
        self.sources_generation = sources.generation
        self._sources = _stored_sources(sources.generation, os.getpid())
        sources_file = self._sources.path if self._sources else ""
        self._stored = buffers.put(
            describe(found, for_templates=self.for_templates, sources_file=sources_file)
        )
        self.path = self._stored.path


def take(
    sender: Sender,
    roots: Sequence[Record | Key],
    modules: Iterable[str] = (),
    exact: bool = True,
    with_settings: bool = True,
) -> Snapshot:
    """Return a snapshot of what the roots reach, or the sender's last if nothing has changed.

    `modules` are those that the call itself names.
    """
    with registry.lock:
        buffers.mend()
        sources.catch_up()
        if sender.latest and sender.latest.sources_generation != sources.generation:
            sender.latest = None
        named = frozenset(modules)
        repeat = sender.repeat
        if repeat and not exact and sender.latest and repeat.holds(sender, roots, named):
            return sender.latest
        sender.repeat = None
        found = capture(sender, roots, exact, with_settings, modules=named)
        if not found.is_for_forks:
            barrier.warn_of_losses(roles.current.cell)
        if with_settings and watch.current and not found.is_for_forks:
            watch.current.ledger.warn(found.uses(modules))
        versions = [(key, packed.version) for key, packed in found.bindings.items()]
        signature = list(found.records), found.names, versions, found.modules
        if sender.latest is None or sender.latest.signature != signature:
            sender.latest = Snapshot(found, signature)
        elif not exact and with_settings and can_repeat(found):
            sender.repeat = Repeat(found, roots, named)
        return sender.latest


def portable(record: Record) -> bytes:
    """Return a self-contained manifest, for a definition that may be gone when it is received."""
    with registry.lock:
        found = capture(Sender(store=False), [record], with_settings=False, portable=True)
        return describe(found)
