"""A capture, written down for another process. restore.py reads it.

The manifest is a pickle of plain data; its entries are described by the tuples in manifest.py.
"""

import pickle
import sys
from collections.abc import Callable, Iterable, Sequence

from xspawn import _core, _imports
from xspawn._context import here
from xspawn._transfer import kinds, registry
from xspawn._transfer.capture import Capture, capture
from xspawn._transfer.classes import CLASS
from xspawn._transfer.manifest import FORMAT, Binding, Definition, Key, Manifest
from xspawn._transfer.packing import pack_shell
from xspawn._transfer.registry import Record
from xspawn._transfer.shipper import Shipper, subject_of

Place = tuple[str, int]
# Writes the text at some places in cells as a module. Returns its source file, and for each place
# how far its lines have moved, or None if it is not in a cell.
SourceWriter = Callable[[list[Place]], tuple[str, list[int | None]]]


def _place_of(record: Record) -> Place | None:
    obj = record.target()
    if record.kind is kinds.FUNCTION:
        return obj.__code__.co_filename, obj.__code__.co_firstlineno
    if record.kind is CLASS and record.place is None and here.notebook:
        return here.notebook.place_of_class(obj)
    return record.place


def places_in(found: Capture) -> dict[str, Place]:
    places = {token: _place_of(record) for token, record in found.records.items()}
    return {token: place for token, place in places.items() if place}


def _submodules(found: Capture) -> list[str]:
    """`xml.dom` is an attribute of `xml` only once somebody has imported it."""
    names = found.attributes | found.words
    packages = sorted(name for name in found.modules if name and name != "__main__")
    imported = [
        name
        for name in (here.notebook.imports if here.notebook else ())
        if "." in name and name.partition(".")[0] in packages and name in sys.modules
    ]
    for package in (pending := packages + imported):
        for name in names:
            if (inner := f"{package}.{name}") in sys.modules and inner not in pending:
                pending.append(inner)
    return pending[len(packages) :]


def _local_files(modules: Iterable[str]) -> dict[str, str]:
    tops = {name.partition(".")[0] for name in modules if name and name != "__main__"}
    found = {top: sys.modules.get(top) for top in sorted(tops)}
    return {top: _imports.file_of(m) or "" for top, m in found.items() if _imports.is_local(m)}


def describe(
    found: Capture,
    write_source: SourceWriter | None,
    locate: Callable[[_core.StoredValue], str] = lambda value: value.path,
) -> bytes:
    places = places_in(found)
    source, shifts = "", {}
    if write_source and places:
        source, moved = write_source(list(places.values()))
        shifts = dict(zip(places, moved, strict=True))
    definitions = {
        token: tuple(
            Definition(
                type(record.kind).__name__,
                record.name,
                pack_shell(record).content,
                record.rooted,
                found.names.get(token),
                places.get(token),
                shifts.get(token),
            )
        )
        for token, record in found.records.items()
    }
    bindings = {
        key: tuple(
            Binding(
                parcel.version,
                parcel.form,
                locate(parcel.content)
                if type(parcel.content) is _core.StoredValue
                else parcel.content,
                [locate(buffer) for buffer in parcel.buffers],
                list(parcel.needs),
                subject_of(registry.by_token[key[0]], key[1]) if parcel.form != "atom" else "",
                parcel.type_name,
            )
        )
        for key, parcel in found.parcels.items()
    }
    # What runs the notebook's code as it loads comes last, after all that this code reaches.
    ordered = (found.items[node] for node in found.graph.load_order())
    keys = [(record.token, name) for record, name in ordered if name is not None]
    late = [key for key in keys if found.parcels[key].runs_notebook_code]
    manifest = Manifest(
        definitions,
        bindings,
        late,
        found.elders,
        found.wanted,
        found.main.token,
        source,
        _submodules(found),
        _local_files(found.modules),
    )
    return pickle.dumps((FORMAT, tuple(manifest)), 5)


class Snapshot:
    """A stored manifest. Workers can load it for as long as this object lives."""

    def __init__(self, found: Capture, signature: object) -> None:
        self.signature = signature
        self.tokens = frozenset(found.records)
        self.modules = found.modules
        self.variables = found.variables
        parcels = list(found.parcels.values())
        self.descriptors = [name for parcel in parcels for name in parcel.descriptors]
        self._held = parcels, found.objects
        notebook = here.notebook
        self._stored = here.store.put(describe(found, notebook.write_source if notebook else None))
        self.path = self._stored.path


def take(
    shipper: Shipper,
    roots: Sequence[Record | Key],
    modules: Iterable[str] = (),
    exact: bool = True,
    with_settings: bool = True,
) -> Snapshot:
    """`modules` are those that the call itself names."""
    with registry.lock:
        found = capture(shipper, roots, exact, with_settings)
        found.modules.update(modules)
        if here.notebook:
            here.notebook.local_modules.warn(found.modules)
        versions = [(key, parcel.version) for key, parcel in found.parcels.items()]
        signature = list(found.records), found.names, versions, found.modules
        if shipper.latest is None or shipper.latest.signature != signature:
            shipper.latest = Snapshot(found, signature)
        latest: Snapshot = shipper.latest
        return latest


def portable(record: Record) -> bytes:
    """A manifest that stands alone, for a definition that may be gone when it is received."""
    with registry.lock:
        found = capture(Shipper(store=False), [record], with_settings=False, portable=True)
        return describe(found, here.notebook.write_source if here.notebook else None)
