"""Bringing this process up to date with a snapshot.

Skeletons are made before values, so that any value can refer to any definition. A binding is then
applied only if its version is new, which is what lets a worker keep its own changes between tasks.
"""

import contextlib
import functools
import gc
import importlib
import io
import os
import pickle
import sys
from _thread import get_ident
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import nullcontext
from typing import Any

from xspawn import _core, _stored
from xspawn._base import imports, notices
from xspawn._transfer.definitions import inherited, kinds, references
from xspawn._transfer.model import classes, paths, registry, unsendable
from xspawn._transfer.model.classes import CLASS
from xspawn._transfer.model.manifest import (
    FORMAT,
    SEALED,
    Binding,
    Definition,
    Key,
    LazyValue,
    Manifest,
    SealedPickle,
)
from xspawn._transfer.model.registry import ABSENT, Record
from xspawn._transfer.modules import applying, putting
from xspawn._transfer.values import constants, device_tensors, jax_arrays

_PICKLES = ("pickle", SEALED)
# Such a function tells whether a binding of a definition is to be left as it is.
Spare = Callable[[Record, str], bool]

# The values that this process's template has loaded, and the skeletons of their classes. Each stays
# here until a snapshot asks for it.
_preloaded: dict[Key, "ReceivedValue"] = {}
_prebuilt: dict[str, Record] = {}
# These are never freed, because freeing would copy the pages that are shared with the template.
_preloadings: list["Restoration"] = []


@contextlib.contextmanager
def _without_collector() -> Iterator[None]:
    """Pause the garbage collector, which would traverse a large value repeatedly as it grows."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Loader(_stored.Unpickler):
    """An unpickler that resolves the persistent ids in a packed value."""

    needs: dict[Key, "ReceivedValue"]

    def persistent_load(self, reference: tuple[Key, Any]) -> object:
        holder, where = reference
        if holder == inherited.HOLDER:
            return inherited.object_at(where)
        if holder == paths.HOLDER:
            return paths.follow(*where)
        if holder == constants.HOLDER:
            return where
        return self.needs[holder].part(where)


class ReceivedValue:
    """One version of a binding. It keeps its unpickler's memo, for values that share objects."""

    def __init__(self, binding: Binding, needs: dict[Key, "ReceivedValue"], folder: str) -> None:
        self.version = binding.version
        self._binding: Binding | None = binding
        self._needs = needs
        self._value: object = ABSENT
        self.error: Exception | None = None  # If the value is a stand-in, this error says why.
        self._loading_thread: int | None = None
        self._loader: _Loader | None = None
        self._memo: dict[int, Any] | None = None
        # This keeps the definitions alive for a value that loads later.
        self.definitions: dict[str, object] = {}
        is_sealed = binding.form == SEALED
        self.sealed = SealedPickle(binding.content, binding.type_name) if is_sealed else None
        if binding.form in _PICKLES:
            # The files are mapped now, since they may be gone when a lazy binding is loaded.
            self._buffers = [_core.Mapping(os.path.join(folder, name)) for name in binding.buffers]
            self._data = binding.content
            if isinstance(binding.content, str):
                self._data = _core.Mapping(os.path.join(folder, binding.content))

    def is_as(self, binding: Binding, needs: dict[Key, "ReceivedValue"]) -> bool:
        """Tell whether a binding has this value's content, however often it has been rebound."""
        _, own_digest, *_ = self.version
        _, digest, *_ = binding.version
        return bool(own_digest == digest) and self._needs == needs

    def value(self) -> object:
        """Load the value if that has not been done. One that fails to load becomes a stand-in."""
        if (binding := self._binding) is not None:
            self._loading_thread = get_ident()
            try:
                self._value = self._load(binding)
            except MemoryError:
                raise
            except Exception as error:
                if applying.can_wait():
                    raise applying.StillLoading from error
                self.error = error
                why = f"loading it raised {type(error).__name__}: {error}"
                text = unsendable.message(binding.subject, binding.type_name, why)
                self._value = unsendable.Unsendable(text)
            finally:
                self._loading_thread = None
            self._binding = None
        return self._value

    def value_at_import(self) -> object:
        """Load a lazy binding, which the loading of another value may have made due."""
        if self._is_loading():
            raise applying.StillLoading
        return self.value()

    def _is_loading(self) -> bool:
        """Tell whether this thread is loading this value, or one that it shares objects with."""
        if self._binding is None:
            return False
        needs = self._needs.values()
        return self._loading_thread == get_ident() or any(each._is_loading() for each in needs)

    def _load(self, binding: Binding) -> object:
        if binding.form == "definition":
            return references.definition(binding.content)
        if binding.form not in _PICKLES:
            return ABSENT if binding.form == "absent" else binding.content
        with io.BytesIO(self._data) as stream:
            loader = _Loader(stream, buffers=map(memoryview, self._buffers))
            loader.needs = self._needs
            with _without_collector() if isinstance(binding.content, str) else nullcontext():
                value = loader.load()
            if self._binding is None:
                # Another thread, or a definition that it has fetched, has loaded it meanwhile.
                return self._value
            if stream.read(1):  # A second pickle has the layouts of the value's sets.
                stream.seek(-1, io.SEEK_CUR)
                memo: dict[int, Any] = loader.memo.copy()
                for index, layout in pickle.load(stream).items():
                    _core.lay_out_set(memo[index], layout)
        self._loader, self._data, self._buffers = loader, b"", []
        return value

    def whole(self) -> object:
        """Return the value, or raise the error that kept it from loading."""
        value = self.value()
        if self.error:
            raise self.error
        return value

    def part(self, index: int) -> object:
        """Return the object at an index of the memo, or for a negative index the value itself."""
        value = self.value()
        if index < 0:
            return value
        if self._loader is None:
            raise self.error or pickle.UnpicklingError(f"it shares an object with {value!r}")
        if self._memo is None:
            self._memo = self._loader.memo.copy()
        return self._memo[index]


def load_packed(content: bytes | str, files: list[str]) -> object:
    """Load a value that shares nothing with others, and whose definitions this process has."""
    binding = Binding(
        version=None,
        form="pickle",
        content=content,
        buffers=files,
        needs=[],
        subject="",
        type_name="",
    )
    return ReceivedValue(binding, needs={}, folder="").whole()


def read_manifest(data: bytes) -> Manifest:
    """Unpickle a manifest, or raise ImportError if its format is too new."""
    version, fields = pickle.loads(data)
    if version > FORMAT:
        raise ImportError(f"this was written by a later xspawn (format {version}); upgrade xspawn")
    return Manifest(*fields)


class Restoration:
    """The application of one manifest to this process.

    It keeps the definitions alive, since nothing else may refer to them yet. `folder` is that of a
    kept module, and is empty for a hand-over.
    """

    def __init__(self, manifest: Manifest, folder: str = "") -> None:
        self.manifest = manifest
        self._folder = folder
        self._objects: dict[str, Any] = {}
        self._records: dict[str, Record] = {}
        self._new: dict[str, Record] = {}
        self._failures: dict[str, Exception] = {}
        # These skeletons are being made. Each has the number of modules at the time.
        self._making: dict[str, int] = {}
        self._received: dict[Key, ReceivedValue] = {}

    def adopt(self, record: Record) -> None:
        """Use this record for its uid, whatever else this process knows by it."""
        self._objects[record.uid], self._records[record.uid] = record.target(), record

    def _adopt_known(self, uid: str) -> bool:
        """Use this process's own definition for a uid, and tell whether it has one."""
        if uid not in self._objects:
            record = None if self._folder else inherited.record_for(uid)
            if record is None or record.target() is None:
                return False
            if uid in _prebuilt:
                self._new[uid] = _prebuilt.pop(uid)
            self.adopt(record)
        return True

    def make(self, uid: str) -> Any:
        """Return the definition with this uid, and make its skeleton if this process lacks it."""
        if uid in self._failures:
            raise self._failures[uid]
        if not self._adopt_known(uid):
            try:
                self._build(uid, Definition(*self.manifest.definitions[uid]))
            except Exception as error:
                # During an import, a base class may be missing only for the time being.
                if not applying.can_wait():
                    self._failures[uid] = error
                raise
        return self._objects[uid]

    def _build(self, uid: str, entry: Definition) -> None:
        """Make a skeleton and its record.

        That may import a module, whose changes are then applied and may ask for this very skeleton.
        """
        if self._making.get(uid) == len(sys.modules):
            raise RecursionError("it is defined in terms of itself")
        self._making[uid] = len(sys.modules)
        try:
            make_skeleton = _stored.loads(entry.skeleton)
            obj = None if uid in self._objects else make_skeleton()
        finally:
            self._making.pop(uid, None)
        if uid not in self._objects:
            record = self._enter(uid, entry, obj)
            self._objects[uid], self._records[uid], self._new[uid] = obj, record, record

    def _enter(self, uid: str, entry: Definition, obj: Any) -> Record:
        kind, place = kinds.BY_NAME[entry.kind], entry.place
        if place and entry.shift is not None:
            source = os.path.join(self._folder, self.manifest.source)
            place = source, place[1] + entry.shift
            if kind is kinds.FUNCTION:
                obj.__code__ = kinds.relocate(obj.__code__, source, entry.shift)
        # A kept module is a copy: its definitions are not the notebook's, even in the notebook.
        record = kinds.enter(obj, kind, entry.name, None if self._folder else uid)
        record.location = place
        if entry.rooted and not self._folder:
            record.rooted, record.received.strong_ref = True, obj
        return record

    def _receive(self, key: Key) -> ReceivedValue:
        """Return this manifest's version of a binding, and reuse one that is here already."""
        if key not in self._received:
            binding = Binding(*self.manifest.bindings[key])
            uid, name = key
            record = self._records.get(uid)
            known = record.received.applied.get(name) if record else None
            if known is None or known.version != binding.version:
                needs = {other: self._receive(other) for other in binding.needs}
                known = _preloaded.pop(key, None)
                if known and known.is_as(binding, needs):
                    known.version = binding.version
                else:
                    known = ReceivedValue(binding, needs, self._folder)
            self._received[key] = known
        return self._received[key]

    def preload(self) -> str:
        """Load the values that a template keeps for its workers. Return the first error, or ""."""
        _preloadings.append(self)
        references.makers.append(self.make)
        with _without_collector():
            loaded = {key: self._receive(key) for key in self.manifest.for_templates}
            for value in loaded.values():
                value.value()
            gc.freeze()
        references.makers.pop()
        _preloaded.update(loaded)
        _prebuilt.update(self._new)
        return next((repr(value.error) for value in loaded.values() if value.error), "")

    def value_of(self, key: Key) -> object:
        """Return the value of an applied binding, or raise the error that kept it from loading."""
        uid, name = key
        return self._records[uid].received.applied[name].whole()

    def _apply(self, key: Key) -> None:
        """Write a binding into its definition, unless this version has been applied before."""
        uid, name = key
        record, obj = self._records[uid], self._objects[uid]
        earlier = record.received.applied.get(name)
        if earlier is not None and earlier.version == self.manifest.bindings[key][0]:
            return
        received = self._receive(key)
        if record.kind.lazy:
            received.definitions = self._objects
            later = functools.partial(self._load_later, received)
            load = later if self._folder else received.value_at_import
            record.kind.write(obj, name, LazyValue(load, received.sealed))
        # A global that the worker has bound for itself stays when the name is first sent.
        elif (
            earlier is not None
            or record.kind is not kinds.NAMESPACE
            or name not in obj
            or inherited.was_bound(obj, name)
        ):
            try:
                record.kind.write(obj, name, value := received.value())
            except TypeError:
                # A function's defaults, say, cannot be a stand-in.
                if type(value) is not unsendable.Unsendable:
                    raise
                notices.warn_once(f"{key} {received.version}", unsendable.message_of(value))
        record.received.applied[name] = received

    def _load_later(self, received: ReceivedValue) -> object:
        """Load a lazy binding of a kept module, whose definitions no other process's uid names."""
        references.makers.append(self.make)
        try:
            return received.value_at_import()
        finally:
            references.makers.remove(self.make)

    def _unbind_missing(self, uid: str, names: Collection[str]) -> None:
        """Remove the bindings that were applied earlier, and that the definition no longer has."""
        record = self._records[uid]
        for name in [name for name in record.received.applied if name not in names]:
            del record.received.applied[name]
            if not record.kind.lazy:
                record.kind.write(self._objects[uid], name, ABSENT)

    def run(self, cell: int, spare: Spare | None = None) -> "Restoration":
        """Make the skeletons, apply the bindings, and return this object.

        `spare` tells which bindings to leave as they are, in definitions that were here already.
        """
        manifest = self.manifest
        with registry.lock:
            references.makers.append(self.make)
            try:
                imports.locations.update(manifest.local_files)
                inherited.expect(manifest)
                device_tensors.arrival.expect(manifest.variables)
                jax_arrays.arrival.calls_initialize = manifest.calls_initialize
                with putting.noting_writes() as written:
                    self._receive_state(spare)
                    self._make_skeletons()
                    self._bind(spare)
                self._run_subclass_hooks(written)
            finally:
                references.makers.pop()
                references.failures.clear()
                references.failures.update(self._failures)
        uids = manifest.inherited.definitions if manifest.inherited else ()
        for record in (*self._records.values(), *filter(None, map(registry.by_uid.get, uids))):
            if spare is None or record.uid in self._new:
                record.received.fresh_in = cell
        return self

    def _apply_all(self, keys: Iterable[Key], spare: Spare | None) -> None:
        for key in keys:
            uid, name = key
            record = self._records.get(uid)
            if record and (uid in self._new or not spare or not spare(record, name)):
                self._apply(key)

    def _receive_state(self, spare: Spare | None) -> None:
        """Take what is set inside modules. That comes first, since all else may cause an import."""
        manifest, late = self.manifest, set(self.manifest.late)
        for uid in manifest.definitions:
            with contextlib.suppress(LookupError):  # `make` raises it again.
                self._adopt_known(uid)
        lazy = {uid for uid, record in self._records.items() if record.kind.lazy}
        keys = [(uid, name) for uid, name in manifest.bindings if uid in lazy]
        self._apply_all([key for key in keys if key not in late], spare)
        if spare is None and (entry := manifest.definitions.get("places")):
            applying.keep_only(Definition(*entry).names or ())

    def _make_skeletons(self) -> None:
        applying.repeat_reloads()  # A class must get its base from the right version.
        for uid in (*self.manifest.made_first, *self.manifest.definitions):
            # The error is raised again where the definition is needed.
            with contextlib.suppress(Exception):
                self.make(uid)

    def _bind(self, spare: Spare | None) -> None:
        """Apply all bindings, in an order in which each finds what it needs to load."""
        manifest, late = self.manifest, set(self.manifest.late)
        applying.apply_due()
        for name in manifest.submodules:
            # A submodule is imported only if its package is wanted. A failure is reported by the
            # module's own binding.
            with contextlib.suppress(Exception):
                importlib.import_module(name)
        self._apply_all([key for key in manifest.bindings if key not in late], spare)
        self._apply_all(manifest.late, spare)
        applying.apply_due()
        for uid, entry in manifest.definitions.items():
            names = Definition(*entry).names
            if spare is None and names is not None and uid in self._records:
                self._unbind_missing(uid, names)

    def _run_subclass_hooks(self, written: list[putting.Write]) -> None:
        """Let libraries register the new classes, but undo that where it has been sent already."""
        new = (self._objects[uid] for uid, record in self._new.items() if record.kind is CLASS)
        if with_hooks := list(filter(classes.has_subclass_hook, new)):
            with putting.unchanged(written):
                for cls in with_hooks:
                    classes.run_subclass_hook(cls)


def load(path: str) -> Restoration:
    """Read the manifest in a file. The caller then runs the restoration."""
    with open(path, "rb") as file:
        return Restoration(read_manifest(file.read()))
