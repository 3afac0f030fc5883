"""Packing one value: a pickle in which definitions appear only as uids."""

import copyreg
import enum
import functools
import importlib
import io
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

from xspawn import _core
from xspawn._base import imports
from xspawn._stored import stored
from xspawn._transfer import arrays, buffers, classes, kinds, reducers, sharing, tensors, unsendable
from xspawn._transfer.manifest import Key
from xspawn._transfer.registry import ABSENT, Record
from xspawn._transfer.restore import definition, main_module

# These register their reducers as they are imported.
_LIBRARY_VALUES = arrays, tensors
_ATOMS = (type(None), bool, int, float, str)
# Equal ones are interchangeable, or the worker finds the same one by itself.
_WITHOUT_IDENTITY = frozenset(
    [
        "builtins.type",
        "builtins.function",
        "builtins.builtin_function_or_method",
        "builtins.module",
        "builtins.method",
        "builtins.NoneType",
        "builtins.int",
        "builtins.float",
        "builtins.complex",
        "builtins.str",
        "builtins.bytes",
        "builtins.tuple",
        "builtins.frozenset",
        "builtins.range",
        "builtins.slice",
        "builtins.ellipsis",
        "builtins.code",
        "builtins.method_descriptor",
        "builtins.wrapper_descriptor",
        "pickle.PickleBuffer",
        "functools._lru_cache_wrapper",
        "enum.Enum",
        "re.Pattern",
        "decimal.Decimal",
        "fractions.Fraction",
        "pathlib.PurePath",
        "datetime.date",
        "datetime.time",
        "datetime.timedelta",
        "datetime.tzinfo",
        "logging.Logger",
        "_io._IOBase",
        "types.GenericAlias",
        "types.UnionType",
        "numpy.dtype",
        "numpy.generic",
        "numpy.ufunc",
        "torch.dtype",
        "torch.device",
        "torch.layout",
        "pandas.api.extensions.ExtensionDtype",
        "pandas.core.dtypes.base.ExtensionDtype",
    ]
)


def has_identity(cls: type) -> bool:
    """Whether two values that share such an object must go on sharing it."""
    if cls is object or cls is Record or cls.__module__ in ("typing", "dataclasses"):
        return False
    if (
        cls.__module__ == "__main__"
        and cls.__dictoffset__
        and not issubclass(cls, (type, enum.Enum))
    ):
        return True
    return all(f"{b.__module__}.{b.__qualname__}" not in _WITHOUT_IDENTITY for b in cls.__mro__)


class PackedValue:
    """A packed value, and what it leads to."""

    def __init__(self, form: str, content: Any, digest: str) -> None:
        self.form = form  # "absent", "atom", "definition" or "pickle"
        self.content = content
        self.digest = digest
        self.buffers: list[_core.StoredValue] = []
        self.size = 0
        self.stream_size = 0
        self.records: list[Record] = []
        self.modules: set[str] = set()
        self.needs: dict[Key, PackedValue] = {}  # Those that hold objects which this one refers to.
        self.problems: list[tuple[str, str]] = []  # What could not go: its type, and why.
        self.remarks: list[str] = []
        self.descriptors: list[sharing.Name] = []
        self.shared: list[object] = []  # They must outlive the hand-over.
        self.runs_notebook_code = False
        self.type_name = ""
        self.version: object = None


def pack_simply(value: Any) -> PackedValue | None:
    """Most bindings need no pickler."""
    if value is ABSENT:
        return PackedValue("absent", None, "")
    if type(value) in _ATOMS and (size := sys.getsizeof(value)) < 1000:
        packed = PackedValue("atom", value, repr(value))
        packed.size = size
        return packed
    if type(value) is types.FunctionType and (kind := kinds.kind_of(value)):
        record = kinds.record_of(value, kind)
        packed = PackedValue("definition", record.uid, record.uid)
        packed.records.append(record)
        return packed
    return None


@stored
def _load_module(name: str, file: str | None) -> types.ModuleType:
    if file and name not in sys.modules and "." not in name:
        imports.locations.setdefault(name, file)
        imports.install()
    return importlib.import_module(name)


class Packer(pickle.Pickler):
    """Packs one value. With `store`, large parts go to the value store and not into the pickle."""

    def __init__(
        self, subject: Callable[[], str], store: bool, locate: reducers.Reducer | None = None
    ) -> None:
        self._locate = locate
        self.sets: list[Any] = []  # Whoever sees them, as they are pickled, lists them here.
        self._stream = io.BytesIO()
        self.packed = packed = PackedValue("pickle", None, "")
        self._large: list[pickle.PickleBuffer] = []
        large = self._large

        def is_inline(buffer: pickle.PickleBuffer) -> bool:
            if not store or buffer.raw().nbytes < buffers.SMALLEST_STORED:
                return True
            large.append(buffer)
            return False

        super().__init__(self._stream, 5, buffer_callback=is_inline)
        self._subject = subject
        self._store = store
        self._reducers: dict[type, reducers.Reducer | None] = {}
        self._indexes: dict[int, tuple[int, object]] | None = None
        reduction = sys.modules.get("multiprocessing.reduction")
        self._shared_types = reduction.ForkingPickler._extra_reducers if reduction else {}
        self._collector = sharing.Collector()
        packed.descriptors = self._collector.names

    def pack(self, value: object) -> PackedValue:
        packed = self.packed
        packed.type_name = unsendable.type_name(value)
        try:
            if self._store:
                with self._collector.collecting():
                    self.dump(value)
            else:
                self.dump(value)
            self._dump_layouts()
        except (
            pickle.PickleError,
            RecursionError,
            TypeError,
            AttributeError,
            RuntimeError,
        ) as error:
            self._stream.seek(0)
            self._stream.truncate()
            self._large.clear()
            self.clear_memo()
            pickle.dump(_Reduced(self._stand_in(value, error)), self._stream)
        data = self._stream.getvalue()
        self._stream.close()
        packed.stream_size = len(data)
        packed.size = len(data) + sum(buffer.raw().nbytes for buffer in self._large)
        packed.buffers = [buffers.store(buffer) for buffer in self._large]
        if self._store and len(data) >= buffers.SMALLEST_STORED:
            packed.content = buffers.put(data)
            packed.digest = packed.content.digest
        else:
            packed.content, packed.digest = data, _core.digest(data)
        packed.digest += "".join(buffer.digest for buffer in packed.buffers)
        return packed

    def _dump_layouts(self) -> None:
        """A second pickle, which the first release does not write."""
        if self.sets:
            indexes = self._indexes = self.memo.copy()
            sets = {indexes[id(each)][0]: each for each in self.sets if id(each) in indexes}
            pickle.dump({at: _core.set_layout(each) for at, each in sets.items()}, self._stream)
            self.sets.clear()

    if sys.version_info < (3, 12):

        def dump(self, obj: Any) -> None:
            """Here pickle's depth counts against the recursion limit. Give it what 3.12 does."""
            limit = sys.getrecursionlimit()
            sys.setrecursionlimit(max(limit, 10_000))
            try:
                super().dump(obj)
            finally:
                sys.setrecursionlimit(limit)

    def index_of(self, obj: object) -> int | None:
        """Where an object stands in the memo of whoever loads the packed value."""
        if self._indexes is None:
            self._indexes = self.memo.copy()
        return self._indexes.get(id(obj), (None,))[0]

    def _stand_in(self, obj: object, error: BaseException) -> reducers.Reduced:
        holds, why = unsendable.type_name(obj), str(error) or type(error).__name__
        self.packed.problems.append((holds, why))
        return unsendable.Unsendable, (unsendable.message(self._subject(), holds, why),)

    def reducer_override(self, obj: Any) -> Any:
        try:
            return self._reduce(obj)
        except (RecursionError, MemoryError):
            raise
        except Exception as error:
            return self._stand_in(obj, error)

    def _refer(self, record: Record) -> reducers.Reduced:
        self.packed.records.append(record)
        return definition, (record.uid,)

    def _reduce(self, obj: Any) -> Any:
        cls = type(obj)
        if cls is Record:
            return self._refer(obj)
        if issubclass(cls, type):
            if reduced := reducers.reduce_native_type(obj):
                return reduced
            if cls in copyreg.dispatch_table and obj.__module__ != "__main__":
                return copyreg.dispatch_table[cls](obj)
        if reduced := reducers.reduce_original(obj):
            self.packed.modules.add(obj.__module__)
            return reduced
        if kind := kinds.kind_of(obj):
            return self._refer(kinds.record_of(obj, kind))
        if cls is types.FunctionType or issubclass(cls, type):
            self.packed.modules.add(obj.__module__)
            return NotImplemented
        if issubclass(cls, types.ModuleType):
            return self._reduce_module(obj)
        if reduced := reducers.reduce_singleton(obj) or (self._locate and self._locate(obj)):
            self.packed.modules.add(reduced[1][0])
            return reduced
        if cls is object:
            return self._refer(kinds.record_of(obj, kinds.SENTINEL))
        return self._reduce_instance(obj)

    def _reduce_module(self, module: types.ModuleType) -> reducers.Reduced:
        name = module.__name__
        self.packed.modules.add(name)
        if name == "__main__":
            return main_module, ()
        file = imports.file_of(module) if imports.is_local(module) else None
        if name not in sys.modules and file is None:
            raise TypeError("it was not imported from anywhere")
        return _load_module, (name, file)

    def _reduce_instance(self, obj: Any) -> Any:
        cls = type(obj)
        if cls not in self._reducers:
            own = kinds.kind_of(cls) is not None
            self.packed.runs_notebook_code |= own and not issubclass(cls, enum.Enum)
            is_member = own and issubclass(cls, enum.Enum)
            self._reducers[cls] = classes.reduce_member if is_member else reducers.reducer_for(cls)
        if (reducer := self._reducers[cls]) and (reduced := reducer(obj)):
            if remark := reducers.remark_on(reduced):
                self.packed.remarks.append(remark)
            return reduced
        if cls.__module__.startswith("multiprocessing.") or self._is_shared(obj):
            self.packed.shared.append(obj)
            if cls in self._shared_types:
                return self._shared_types[cls](obj)
        reducer = copyreg.dispatch_table.get(cls)  # type: ignore[assignment]
        result: Any = reducer(obj) if reducer else obj.__reduce_ex__(5)
        if not isinstance(result, str):
            self.packed.remarks += filter(None, [reducers.remark_on(result)])
            self.packed.runs_notebook_code |= getattr(result[0], "__module__", "") == "__main__"
            return result
        if getattr(obj, "__module__", None) != "__main__":
            return result
        # A singleton that pickles as its own name, which a worker cannot look up yet.
        return reducers.with_attributes(classes.native(cls, "__new__"), (cls,), vars(obj))

    def _is_shared(self, obj: object) -> bool:
        # sharedctypes registers its way for a whole type, such as c_int, but marks the instances.
        return type(obj) in self._shared_types and "_wrapper" in getattr(obj, "__dict__", ())


class _Reduced:
    def __init__(self, reduced: reducers.Reduced) -> None:
        self._reduced = reduced

    def __reduce__(self) -> reducers.Reduced:
        return self._reduced


def pack_skeleton(record: Record) -> PackedValue:
    """The pickle that makes a definition's empty skeleton. It never changes."""
    if record.skeleton is None:
        make, args = record.kind.recipe(record.target())
        record.skeleton = Packer(lambda: record.name, store=False).pack(
            functools.partial(make, *args)
        )
    return record.skeleton
