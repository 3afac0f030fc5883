"""Definitions inside multiprocessing's own pickles: arguments, results and what queues carry."""

import functools
import io
import pickle
import types
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any

from xspawn import _core
from xspawn._base import roles
from xspawn._transfer import fetch
from xspawn._transfer.definitions import inherited, kinds, references
from xspawn._transfer.definitions.packing import Packer
from xspawn._transfer.definitions.references import Refer, definition
from xspawn._transfer.model import moments, registry, unsendable
from xspawn._transfer.model.classes import CLASS
from xspawn._transfer.model.registry import Record
from xspawn._transfer.model.unsendable import Unsendable
from xspawn._transfer.receive import restore
from xspawn._transfer.send import snapshot
from xspawn._transfer.values import (
    buffers,
    by_name,
    library_objects,
    plain_modules,
    reducers,
    tensors,
    views,
)

_HARMLESS = (
    types.MethodType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    functools.partial,
)


def _reduce(obj: Any, refer: Refer, new_sentinels: bool) -> Any:
    cls = type(obj)
    if cls is Unsendable:
        return NotImplemented  # It raises its own error.
    if (reduced := references.reduce_code(obj, refer)) is not None:
        return reduced
    if cls is object and (new_sentinels or registry.find(obj)):
        with registry.lock:
            return library_objects.reduce_singleton(obj) or refer(
                kinds.record_of(obj, kinds.SENTINEL)
            )
    if issubclass(cls, BaseException) and cls not in ForkingPickler._copyreg_dispatch_table:  # type: ignore[attr-defined]
        return reducers.reduce_exception(obj) or NotImplemented
    if cls is types.MethodType:
        return reducers.reduce_method(obj) or NotImplemented
    return NotImplemented


def _refer_anywhere(record: Record) -> Any:
    if record.rooted:
        if roles.is_host():
            registry.lend(record, roles.current.cell)
        return fetch.resolve, (
            record.uid,
            record.name,
            roles.current.cell if roles.is_host() else 0,
        )
    # The child of a plain os.fork() and the kernel have the same names, but not the same new uids.
    is_plain_fork = roles.current.has_notebook and isinstance(roles.current, roles.Fork)
    if is_plain_fork and kinds.is_found_by_name(record.target()):
        return NotImplemented
    portable = record.uid, snapshot.portable(record)
    if record.kind is CLASS and inherited.is_fork():
        return fetch.load_class_of_fork, (inherited.landmark_of(record), *portable)
    return fetch.load_portable, portable


def reduce_for_anyone(pickler: ForkingPickler, obj: object) -> Any:
    """ForkingPickler's reducer_override: the receiver is unknown."""
    return _reduce(obj, _refer_anywhere, new_sentinels=False)


class ByValue(pickle.Pickler):
    """For results. multiprocessing's own would lend tensors, which die with their process."""

    def reducer_override(self, obj: Any) -> Any:
        reduced = tensors.reduce_in_result(obj) or plain_modules.reduce_group(obj)
        return reduced or _reduce(obj, _refer_anywhere, new_sentinels=False)


class StoredArrays:
    """Spares the hashing of an array that many tasks of one call are given."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[Any], _core.StoredValue]] = {}

    def store(self, buffer: pickle.PickleBuffer) -> _core.StoredValue:
        array, known = memoryview(buffer).obj, self._known
        if type(array).__name__ != "ndarray":
            return buffers.store(buffer)
        if (key := id(array)) not in known:
            known[key] = weakref.ref(array, lambda _: known.pop(key, None)), buffers.store(buffer)
        return known[key][1]


class Prepacked:
    """A task's argument, which goes as a global would: its large arrays are mapped, not copied.
    They are there for as long as this object lives."""

    def __init__(self, value: object, arrays: StoredArrays) -> None:
        packer = Packer(lambda: "an argument", store=True)
        packer.store_buffer = arrays.store
        with registry.lock:
            views.current = views.Views()
            self.packed = packer.pack(value)
            self._definitions = [record.target() for record in self.packed.records]

    def __reduce__(self) -> reducers.Reduced:
        content = self.packed.content
        paths = [buffer.path for buffer in self.packed.buffers]
        return restore.load_packed, (getattr(content, "path", content), paths)


class Collecting(ForkingPickler):
    """Pickles a call whose definitions will go in a snapshot, and gathers them."""

    def __init__(self, file: Any, protocol: int | None = None, **options: Any) -> None:
        super(ForkingPickler, self).__init__(file, protocol, **options)
        self.dispatch_table = {**self._copyreg_dispatch_table, **self._extra_reducers}  # type: ignore[attr-defined]
        self.records: list[Record] = []
        self.modules: set[str] = set()

    def _refer(self, record: Record) -> reducers.Reduced:
        self.records.append(record)
        return definition, (record.uid,)

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is types.FunctionType or issubclass(type(obj), type):
            self.modules.add(obj.__module__)
        elif type(obj) is Prepacked:
            self.records += obj.packed.records
            self.modules |= obj.packed.modules
        elif by_name.is_librarys_callable(obj) and (module := getattr(obj, "__module__", None)):
            self.modules.add(module)
        return _reduce(obj, self._refer, new_sentinels=True)


class _Trial(Collecting):
    """Leaves out what has an effect when it is pickled, such as a tensor or a connection."""

    is_whole, is_torn = True, False

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) in self._extra_reducers and type(obj) not in _HARMLESS:  # type: ignore[attr-defined]
            self.is_whole = False
            return tuple, ()
        return super().reducer_override(obj)


class _Sink:
    def __init__(self, room: int) -> None:
        self.room = room
        self.parts: list[bytes] = []

    def write(self, data: Any) -> None:
        self.room -= memoryview(data).nbytes
        if self.room >= 0:
            self.parts.append(bytes(data))


def _survey_plain_call(call: Any, room: int) -> tuple[list[Record], set[str], bytes | None] | None:
    """Most calls give plain data to a function of the notebook, and need no pickler of ours."""
    if type(call) is not tuple or len(call) != 3 or type(call[0]) is not types.FunctionType:
        return None
    function, args, kwargs = call
    record = registry.find(function)
    if record is None or record.code is not function.__code__ or type(kwargs) is not dict:
        return None
    is_notebooks = function.__globals__.get("__name__") == "__main__"
    if not is_notebooks or not _core.is_plain((args, *kwargs.values())):
        return None
    data = pickle.dumps((reducers.Ready((definition, (record.uid,))), args, kwargs))
    modules = {function.__module__, definition.__module__}
    return [record], modules, data if len(data) <= room else None


def survey(call: object, room: int) -> tuple[list[Record], set[str], bytes | None]:
    """The definitions and modules in a call, and its pickle if that is whole and fits in `room`."""
    if plain := _survey_plain_call(call, room):
        return plain

    def take() -> tuple[_Trial, bytes | None]:
        sink = _Sink(room)
        # Protocol 5 spares the copy of an array that will not be kept anyway.
        trial = _Trial(sink, None if room > 0 else 5)
        try:
            trial.dump(call)
        except Exception as error:
            # It fails again when it is sent, in the library's usual way.
            trial.is_whole, trial.is_torn = False, unsendable.is_torn(str(error))
        return trial, b"".join(sink.parts) if trial.is_whole and sink.room >= 0 else None

    with registry.lock:
        trial, data = moments.at_one_moment(
            take, lambda taken: taken[0].is_torn, lambda a, b: ["an argument"] * (a[1] != b[1])
        )
    return trial.records, trial.modules, data


class _ForTask(ForkingPickler):
    uids: frozenset[str]
    call_number: object

    def _refer(self, record: Record) -> Any:
        if record.uid in self.uids:
            return definition, (record.uid,)
        if record.rooted:
            registry.lend(record, roles.current.cell)
            return fetch.resolve_for_task, (record.uid, record.name, self.call_number)
        return _refer_anywhere(record)

    def reducer_override(self, obj: Any) -> Any:
        return _reduce(obj, self._refer, new_sentinels=False)


def dump_task(call: object, uids: frozenset[str], call_number: object) -> bytes:
    """Pickle a call for a worker that will have the definitions in `uids`."""
    if _core.is_plain(call):
        return pickle.dumps(call)
    stream = io.BytesIO()
    pickler = _ForTask(stream)
    pickler.uids, pickler.call_number = uids, call_number
    pickler.dump(call)
    return stream.getvalue()
