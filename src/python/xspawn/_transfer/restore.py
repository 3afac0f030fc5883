"""Bringing this process up to date with a snapshot.

Shells are made first, so that any value can refer to any definition. A binding is then applied only
if its version is new, which is what lets a worker keep its own changes between tasks.
"""

import contextlib
import importlib
import io
import os
import pickle
import sys
import types
from collections.abc import Callable, Collection
from typing import Any

from xspawn import _core, _imports
from xspawn._context import here
from xspawn._transfer import kinds, registry, unsendable
from xspawn._transfer.manifest import FORMAT, Binding, Definition, Key, Manifest
from xspawn._transfer.registry import ABSENT, Record

_active: list["Restoration"] = []
_failures: dict[str, Exception] = {}  # Of the latest restoration.


def main_module() -> types.ModuleType:
    return sys.modules["__main__"]


def definition(token: str) -> Any:
    """What a token in a parcel stands for."""
    if _active:
        return _active[-1].make(token)
    if (record := registry.by_token.get(token)) is None:
        raise _failures.get(token) or LookupError("a definition was not sent to this process")
    return record.target()


class _Loader(pickle.Unpickler):
    needs: dict[Key, "Delivery"]

    def persistent_load(self, reference: tuple[Key, int]) -> object:
        return self.needs[reference[0]].part(reference[1])


class Delivery:
    """One version of a binding. It keeps what it loaded, for parcels that share objects."""

    def __init__(self, binding: Binding, needs: dict[Key, "Delivery"], folder: str) -> None:
        self.version = binding.version
        self._binding: Binding | None = binding
        self._needs = needs
        self._value: object = ABSENT
        self._loader: _Loader | None = None
        self._memo: dict[int, Any] | None = None
        self.definitions: list[object] = []  # Kept alive for a value that loads later.
        if binding.form == "pickle":
            # Mapped now: the files may be gone by the time a lazy binding is loaded.
            self._buffers = [_core.Mapping(os.path.join(folder, name)) for name in binding.buffers]
            stored = isinstance(binding.content, str)
            self._data = (
                _core.Mapping(os.path.join(folder, binding.content)) if stored else binding.content
            )

    def value(self) -> Any:
        if (binding := self._binding) is not None:
            try:
                self._value = self._load(binding)
            except MemoryError:
                raise
            except Exception as error:
                why = f"loading it raised {type(error).__name__}: {error}"
                text = unsendable.message(binding.subject, binding.type_name, why)
                self._value = unsendable.Unsendable(text)
            self._binding = None
        return self._value

    def _load(self, binding: Binding) -> object:
        if binding.form == "definition":
            return definition(binding.content)
        if binding.form != "pickle":
            return ABSENT if binding.form == "absent" else binding.content
        with io.BytesIO(self._data) as stream:
            loader = _Loader(stream, buffers=map(memoryview, self._buffers))
            loader.needs = self._needs
            value = loader.load()
        self._loader, self._data, self._buffers = loader, b"", []
        return value

    def part(self, index: int) -> object:
        value = self.value()
        if index < 0:
            return value
        if self._loader is None:
            raise pickle.UnpicklingError(f"it shares an object with a value that failed: {value!r}")
        if self._memo is None:
            self._memo = self._loader.memo.copy()
        return self._memo[index]


def read_manifest(data: bytes) -> Manifest:
    version, fields = pickle.loads(data)
    if version != FORMAT:
        raise ImportError(f"this was written by a later xspawn (format {version}); upgrade xspawn")
    return Manifest(*fields)


class Restoration:
    """Applies one manifest. It holds the definitions, which nothing else may yet refer to."""

    def __init__(self, manifest: Manifest, folder: str = "") -> None:
        self.manifest = manifest
        self._folder = folder
        self._objects: dict[str, Any] = {}
        self._records: dict[str, Record] = {}
        self._new: dict[str, Record] = {}
        self._failures: dict[str, Exception] = {}
        self._deliveries: dict[Key, Delivery] = {}

    def adopt(self, record: Record) -> None:
        """Use this record for its token, whatever else this process knows by it."""
        self._objects[record.token], self._records[record.token] = record.target(), record

    def make(self, token: str) -> Any:
        if token in self._failures:
            raise self._failures[token]
        if token not in self._objects:
            record = None if self._folder else registry.by_token.get(token)
            obj = record.target() if record else None
            if record is None or obj is None:
                self._failures[token] = RecursionError("it is defined in terms of itself")
                try:
                    obj, record = self._build(token, Definition(*self.manifest.definitions[token]))
                except Exception as error:
                    self._failures[token] = error
                    raise
                del self._failures[token]
                self._new[token] = record
            self._objects[token], self._records[token] = obj, record
        return self._objects[token]

    def _build(self, token: str, entry: Definition) -> tuple[object, Record]:
        obj = pickle.loads(entry.shell)()
        kind, place = kinds.BY_NAME[entry.kind], entry.place
        if place and entry.shift is not None:
            source = os.path.join(self._folder, self.manifest.source)
            place = source, place[1] + entry.shift
            if kind is kinds.FUNCTION:
                obj.__code__ = kinds.relocate(obj.__code__, source, entry.shift)
        # A kept module is a copy: its definitions are not the notebook's, even in the notebook.
        record = kinds.enter(obj, kind, entry.name, None if self._folder else token)
        record.place = place
        if entry.rooted and not self._folder:
            registry.root(record)
        return obj, record

    def _delivery(self, key: Key) -> Delivery:
        if key not in self._deliveries:
            binding = Binding(*self.manifest.bindings[key])
            record = self._records.get(key[0])
            known = record.applied.get(key[1]) if record else None
            if known is None or known.version != binding.version:
                needs = {other: self._delivery(other) for other in binding.needs}
                known = Delivery(binding, needs, self._folder)
            self._deliveries[key] = known
        return self._deliveries[key]

    def _apply(self, key: Key) -> None:
        token, name = key
        record, obj = self._records[token], self._objects[token]
        earlier = record.applied.get(name)
        if earlier is not None and earlier.version == self.manifest.bindings[key][0]:
            return
        delivery = self._delivery(key)
        if record.kind.lazy:
            delivery.definitions = list(self._objects.values())
            record.kind.write(obj, name, delivery.value)
        # A global that the worker has bound for itself is not undone by first mention.
        elif earlier is not None or record.kind is not kinds.NAMESPACE or name not in obj:
            try:
                record.kind.write(obj, name, value := delivery.value())
            except TypeError:
                # A function's defaults, say, cannot be a stand-in.
                if type(value) is not unsendable.Unsendable:
                    raise
                here.warn_once(f"{key} {delivery.version}", unsendable.message_of(value))
        record.applied[name] = delivery

    def _unbind_missing(self, token: str, names: Collection[str]) -> None:
        record = self._records[token]
        for name in [name for name in record.applied if name not in names]:
            del record.applied[name]
            if not record.kind.lazy:
                record.kind.write(self._objects[token], name, ABSENT)

    def run(self, cell: int, spare: Callable[[Record, str], bool] | None = None) -> "Restoration":
        """`spare` names bindings to leave as they are, in definitions that are already here."""
        manifest = self.manifest
        with registry.lock:
            _active.append(self)
            try:
                _imports.locations.update(manifest.local_files)
                for token in (*manifest.elders, *manifest.definitions):
                    with contextlib.suppress(Exception):  # Raised again where it is needed.
                        self.make(token)
                self._bind(spare)
            finally:
                _active.pop()
                _failures.clear()
                _failures.update(self._failures)
        for record in self._records.values():
            if spare is None or record.token in self._new:
                record.fresh_in = cell
        return self

    def _bind(self, spare: Callable[[Record, str], bool] | None) -> None:
        manifest, late = self.manifest, set(self.manifest.late)

        def apply(keys: list[Key]) -> None:
            for key in keys:
                record = self._records.get(key[0])
                if record and (key[0] in self._new or not spare or not spare(record, key[1])):
                    self._apply(key)

        for name in manifest.submodules:
            # Only once its package is wanted, and the module's own binding reports a failure.
            with contextlib.suppress(Exception):
                importlib.import_module(name)
        apply([key for key in manifest.bindings if key not in late])
        apply(manifest.late)
        for token, entry in manifest.definitions.items():
            names = Definition(*entry).names
            if spare is None and names is not None and token in self._records:
                self._unbind_missing(token, names)
        for token, record in self._new.items():
            record.kind.finish(self._objects[token])


def load(path: str) -> Restoration:
    with open(path, "rb") as file:
        return Restoration(read_manifest(file.read()))
