"""Definitions inside multiprocessing's own pickles: arguments, results and what queues carry."""

import functools
import io
import pickle
import types
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any, NamedTuple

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

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, SupportsWrite

# multiprocessing has reducers for these too, but pickling one has no side effect.
_HARMLESS = (
    types.MethodType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    functools.partial,
)


def _reduce(obj: Any, refer: Refer, new_sentinels: bool) -> object:
    """Reduce what multiprocessing's pickler would get wrong, or return NotImplemented.

    With `new_sentinels`, a bare `object()` becomes a definition even if it is not one yet.
    """
    cls = type(obj)
    if cls is Unsendable:
        return NotImplemented  # A stand-in raises its own error when it is pickled.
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


def _refer_anywhere(record: Record) -> object:
    """Reduce a definition for a receiver that may not have it, and may not be able to ask."""
    if record.rooted:
        cell = 0
        if roles.is_host():
            cell = roles.current.cell
            registry.lend(record, cell)
        return fetch.resolve, (record.uid, record.name, cell)
    # The child of a plain os.fork() and the kernel have the same names, but not the same new uids.
    is_plain_fork = roles.current.has_notebook and isinstance(roles.current, roles.Fork)
    if is_plain_fork and kinds.is_found_by_name(record.target()):
        return NotImplemented
    portable = record.uid, snapshot.portable(record)
    if record.kind is CLASS and inherited.is_fork():
        return fetch.load_class_of_fork, (inherited.landmark_of(record), *portable)
    return fetch.load_portable, portable


def reduce_for_anyone(pickler: ForkingPickler, obj: object) -> object:
    """Serve as ForkingPickler's `reducer_override`, which does not know the receiver."""
    return _reduce(obj, _refer_anywhere, new_sentinels=False)


class ByValue(pickle.Pickler):
    """The pickler of results. multiprocessing's shares tensors, which die with their process."""

    def reducer_override(self, obj: object) -> object:
        reduced = tensors.reduce_in_result(obj) or plain_modules.reduce_group(obj)
        return reduced or _reduce(obj, _refer_anywhere, new_sentinels=False)


class StoredArrays:
    """A cache that spares hashing an array again for each task of one call."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[object], _core.StoredValue]] = {}

    def store(self, buffer: pickle.PickleBuffer) -> _core.StoredValue:
        array, known = memoryview(buffer).obj, self._known
        if type(array).__name__ != "ndarray":
            return buffers.store(buffer)
        if (key := id(array)) not in known:
            known[key] = weakref.ref(array, lambda _: known.pop(key, None)), buffers.store(buffer)
        _, value = known[key]
        return value


class Prepacked:
    """A task's argument that is packed like a global, so its large arrays are mapped.

    The files of those arrays exist for as long as this object lives.
    """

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
    """A pickler that lists a call's definitions and modules, which then go in a snapshot."""

    def __init__(
        self, file: "SupportsWrite[bytes]", protocol: int | None = None, **options: Any
    ) -> None:
        super(ForkingPickler, self).__init__(file, protocol, **options)
        self.dispatch_table = {**self._copyreg_dispatch_table, **self._extra_reducers}  # type: ignore[attr-defined]
        self.records: list[Record] = []
        self.modules: set[str] = set()

    def _refer(self, record: Record) -> reducers.Reduced:
        self.records.append(record)
        return definition, (record.uid,)

    def reducer_override(self, obj: object) -> object:
        if type(obj) is types.FunctionType or issubclass(type(obj), type):
            self.modules.add(obj.__module__)
        elif type(obj) is Prepacked:
            self.records += obj.packed.records
            self.modules |= obj.packed.modules
        elif by_name.is_librarys_callable(obj) and (module := getattr(obj, "__module__", None)):
            self.modules.add(module)
        return _reduce(obj, self._refer, new_sentinels=True)


class _Trial(Collecting):
    """A pickler that leaves out what has a side effect when pickled, such as a tensor or a pipe."""

    is_whole, is_torn = True, False

    def reducer_override(self, obj: object) -> object:
        if type(obj) in self._extra_reducers and type(obj) not in _HARMLESS:  # type: ignore[attr-defined]
            self.is_whole = False
            return tuple, ()
        return super().reducer_override(obj)


class _Sink:
    """A file that keeps what is written to it until that exceeds `room` bytes."""

    def __init__(self, room: int) -> None:
        self.room = room
        self.parts: list[bytes] = []

    def write(self, data: "ReadableBuffer") -> None:
        self.room -= memoryview(data).nbytes
        if self.room >= 0:
            self.parts.append(bytes(data))


class _Attempt(NamedTuple):
    trial: _Trial
    data: bytes | None


def _differing(earlier: _Attempt, later: _Attempt) -> list[str]:
    return ["an argument"] if earlier.data != later.data else []


def _survey_plain_call(
    call: object, room: int
) -> tuple[list[Record], set[str], bytes | None] | None:
    """Survey a call that gives plain data to a notebook's function, or else return None.

    Most calls are of that kind, and need no pickler of ours.
    """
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
    """Return a call's definitions, its modules, and its pickle if that is whole and fits `room`."""
    if plain := _survey_plain_call(call, room):
        return plain

    def take() -> _Attempt:
        sink = _Sink(room)
        # Protocol 5 spares the copy of an array that will not be kept anyway.
        trial = _Trial(sink, None if room > 0 else 5)
        try:
            trial.dump(call)
        except Exception as error:
            # The call fails again when it is sent, in the library's usual way.
            trial.is_whole, trial.is_torn = False, unsendable.is_torn(str(error))
        is_complete = trial.is_whole and sink.room >= 0
        return _Attempt(trial, b"".join(sink.parts) if is_complete else None)

    with registry.lock:
        trial, data = moments.at_one_moment(take, lambda taken: taken.trial.is_torn, _differing)
    return trial.records, trial.modules, data


class _ForTask(ForkingPickler):
    """The pickler of a task for a worker that will have the definitions in `uids`."""

    uids: frozenset[str]
    call_number: object

    def _refer(self, record: Record) -> object:
        if record.uid in self.uids:
            return definition, (record.uid,)
        if record.rooted:
            registry.lend(record, roles.current.cell)
            return fetch.resolve_for_task, (record.uid, record.name, self.call_number)
        return _refer_anywhere(record)

    def reducer_override(self, obj: object) -> object:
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
