"""Packing one value: a pickle in which definitions appear only as uids."""

import contextlib
import contextvars
import copyreg
import enum
import functools
import importlib
import io
import itertools
import pickle
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from xspawn import _core
from xspawn._base import imports
from xspawn._stored import stored
from xspawn._transfer.definitions import kinds
from xspawn._transfer.definitions.references import definition, main_module, reduce_code
from xspawn._transfer.model import classes, unsendable
from xspawn._transfer.model.manifest import Address, Key
from xspawn._transfer.model.registry import ABSENT, Record
from xspawn._transfer.values import (
    arrays,
    buffers,
    by_name,
    compiled,
    constants,
    device_tensors,
    handles,
    jax_arrays,
    left_out,
    library_objects,
    lossy,
    mapped,
    rebuilding,
    reducers,
    remade,
    sharing,
    tensors,
    torch_scripts,
    widgets,
)

# These register their reducers as they are imported.
_LIBRARY_VALUES = (
    arrays,
    compiled,
    handles,
    jax_arrays,
    lossy,
    mapped,
    remade,
    torch_scripts,
    widgets,
)
# Of an argument's tensors, torch shares each through a descriptor. Beyond this, none is shared.
_MOST_SHARED_TENSORS = 400
# In one value, so many instances keep the identity of their `__dict__`. That doubles the time that
# each takes to load, and a data set's records have no use for it.
_MOST_WITH_SAME_DICT = 10_000
# Modules' constants are looked for only in a pickler up to this size in bytes, which is a memo of
# about 10,000 objects. To read a larger memo would take as long as the pickling itself.
_LARGEST_SEARCHED_PICKLER = 300_000
# multiprocessing has its own way for these, which does less.
_NOT_SHARED = types.MethodType, functools.partial
# Of arguments. Sharing one starts CUDA in the worker, whether that uses it or not.
copies_device_tensors = contextvars.ContextVar("copies_device_tensors", default=False)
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
        self.form = form  # "absent", "atom", "definition", "pickle" or "inherited"
        self.content = content
        self.digest = digest
        self.buffers: list[_core.StoredValue] = []
        self.size = 0
        self.stream_size = 0
        self.records: list[Record] = []
        self.modules: set[str] = set()
        self.needs: dict[Key, PackedValue] = {}  # Those that hold objects which this one refers to.
        self.addresses: list[Address] = []  # Of the objects in it that forks have inherited.
        self.problems: list[tuple[str, str]] = []  # What could not go: its type, and why.
        self.unsent: list[str] = []  # For each, a name by which the user may know it.
        self.is_unsent = False  # As a whole.
        self.is_inert: bool | None = None  # See preloading.py.
        self.whole_scopes: list[Record] = []  # Namespaces of which any name may be wanted.
        self.remarks: list[str] = []
        self.descriptors: list[sharing.Name] = []
        self.shared: list[object] = []  # They must outlive the hand-over.
        self.runs_notebook_code = False
        self.type_name = ""
        self.version: object = None


def is_atom(value: object) -> bool:
    return type(value) in _ATOMS and sys.getsizeof(value) < 1000


def pack_simply(value: Any) -> PackedValue | None:
    """Most bindings need no pickler."""
    if value is ABSENT:
        return PackedValue("absent", None, "")
    if is_atom(value):
        packed = PackedValue("atom", value, repr(value))
        packed.size = sys.getsizeof(value)
        return packed
    if type(value) is types.FunctionType and (kind := kinds.kind_of(value)):
        record = kinds.record_of(value, kind)
        packed = PackedValue("definition", record.uid, record.uid)
        packed.type_name = "function"
        packed.records.append(record)
        return packed
    return None


@stored
def _load_module(name: str, file: str | None) -> types.ModuleType:
    if file and name not in sys.modules and "." not in name:
        imports.locations.setdefault(name, file)
        imports.install()
    return importlib.import_module(name)


class _Bracket:
    """Two of these stand around an attribute that a class has left out of its pickle, to show
    whether that attribute is what cannot be sent. The second has no key."""

    def __init__(self, key: tuple[int, str] | None) -> None:
        self.key = key


class Packer(pickle.Pickler):
    """Packs one value. With `store`, large parts go to the value store and not into the pickle."""

    def __init__(
        self,
        subject: Callable[[], str],
        store: bool,
        locate: reducers.Reducer | None = None,
        is_argument: bool = False,
    ) -> None:
        self._locate, self._is_argument = locate, is_argument
        self.store_buffer = buffers.store
        self._root: object = None
        self._failed: list[object] = []
        self.unsent_objects: list[object] = []  # Once it has packed, those with a stand-in.
        self._refused: dict[int, str] = {}  # By address, why.
        self._left_out = left_out.Finder(is_argument)
        # An attribute is known by its object's address and its name, or no name for all of them.
        self._brackets: list[tuple[tuple[int, str], int]] = []  # Each with the failures before it.
        self._withheld: set[tuple[int, str]] = set()
        self._shares_tensors: bool | None = None if is_argument else False
        self._tensors = 0  # That are to be shared, counted while that is undecided.
        self._instances = 0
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
        self._root = value
        plain_digest = ""
        try:
            with self._collector.collecting() if self._store else contextlib.nullcontext():
                self._dump_at_any_depth(value)
                is_unsettled = self._settle()
                if self._refer_to_constants() and not is_unsettled:
                    # A later import may make a constant of a string in the value. That must not
                    # change the digest, or a live worker would lose its own changes to the value.
                    self._dump_layouts()
                    plain_digest = _core.digest(self._stream.getvalue())
                if is_unsettled or plain_digest:
                    self._start_again()
                    self._dump_at_any_depth(value)
            self._dump_layouts()
        except (pickle.PickleError, TypeError, AttributeError, RuntimeError, OSError) as error:
            self._start_again()
            pickle.dump(reducers.Ready(self._stand_in(value, error)), self._stream)
        packed.is_unsent = any(each is value for each in self._failed)
        packed.unsent = [self._name_of(each) for each in self._failed[:3]]
        self._root, self.unsent_objects, self._failed = None, self._failed, []
        data = self._stream.getvalue()
        self._stream.close()
        packed.stream_size = len(data)
        packed.size = len(data) + sum(buffer.raw().nbytes for buffer in self._large)
        packed.buffers = [self.store_buffer(buffer) for buffer in self._large]
        if self._store and len(data) >= buffers.SMALLEST_STORED:
            packed.content = buffers.put(data)
            packed.digest = packed.content.digest
        else:
            packed.content, packed.digest = data, _core.digest(data)
        packed.digest = plain_digest or packed.digest
        packed.digest += "".join(buffer.digest for buffer in packed.buffers)
        return packed

    def _refer_to_constants(self) -> bool:
        """Give a persistent id to each module's constant that the pickler has met, if any."""
        # What is packed without the store may be loaded by an unpickler without persistent ids.
        if not self._store or sys.getsizeof(self) > _LARGEST_SEARCHED_PICKLER:
            return False
        memo = self.memo.copy()
        # State inside modules, which is packed with `locate`, must not cause an import.
        found = constants.find(memo.keys(), self.packed.modules, may_import=not self._locate)
        if not found:
            return False
        references = {}
        for address, constant in found.items():
            _, value = memo[address]
            references[address] = constants.persistent_id(constant, value)
            if constants.needs_import(value):
                self.packed.modules.add(constant.module)
        otherwise = getattr(self, "persistent_id", lambda obj: None)
        self.persistent_id = lambda obj: references.get(id(obj)) or otherwise(obj)  # type: ignore[method-assign]
        return True

    def _dump_layouts(self) -> None:
        """A second pickle, which the first release does not write."""
        if self.sets:
            indexes = self._indexes = self.memo.copy()
            sets = {indexes[id(each)][0]: each for each in self.sets if id(each) in indexes}
            pickle.dump({at: _core.set_layout(each) for at, each in sets.items()}, self._stream)
            self.sets.clear()

    def _start_again(self) -> None:
        self._stream.seek(0)
        self._stream.truncate()
        self.clear_memo()
        self._instances = 0
        self._indexes = None
        packed = self.packed
        noted = self._large, self._failed, self._brackets, self.sets
        for each in (*noted, packed.problems, packed.descriptors):
            each.clear()

    def _dump_at_any_depth(self, value: object) -> None:
        try:
            self.dump(value)
        except RecursionError:
            self._start_again()
            self._tensors = 0
            _core.call_deep(lambda: self.dump(value))

    def _holders_of(self, wanted: object) -> Iterator[tuple[Any, str]]:
        for _, obj in self.memo.copy().values():
            if not issubclass(type(obj), type):
                attributes = list(classes.own_attributes(obj).items())
                yield from ((obj, name) for name, value in attributes if value is wanted)

    def _name_of(self, obj: object) -> str:
        names = (n for n, v in list(vars(sys.modules["__main__"]).items()) if v is obj)
        held = (f"{type(holder).__name__}.{name}" for holder, name in self._holders_of(obj))
        return next((name for name in itertools.chain(names, held) if name[0] != "_"), "")

    def _settle(self) -> bool:
        """Decide what only the whole value shows. Returns whether it must be packed again."""
        # A library would hand the stand-in for its native handle to native code.
        for obj, (_, why) in list(zip(self._failed, self.packed.problems, strict=True))[:20]:
            package = str(type(obj).__module__).partition(".")[0]
            is_native = not (
                package in sys.stdlib_module_names or classes.is_python_class(type(obj))
            )
            is_ctypes = any(base.__module__ == "_ctypes" for base in type(obj).__mro__)
            if is_native or is_ctypes or type(obj).__name__ == "PyCapsule":
                for holder, _ in self._holders_of(obj):
                    if not imports.is_users_module(type(holder).__module__):
                        self._refused[id(holder)] = why
        self._shares_tensors = self._is_argument and self._tensors <= _MOST_SHARED_TENSORS
        return bool(self._tensors or self._refused or self._withheld)

    def index_of(self, obj: object) -> int | None:
        """Where an object stands in the memo of whoever loads the packed value."""
        if self._indexes is None:
            self._indexes = self.memo.copy()
        return self._indexes.get(id(obj), (None,))[0]

    def _stand_in(self, obj: object, error: BaseException) -> reducers.Reduced:
        holds, why = unsendable.type_name(obj), str(error) or type(error).__name__
        self.packed.problems.append((holds, why))
        self._failed.append(obj)
        name = self._name_of(obj) if self._is_argument and len(self._failed) < 4 else ""
        subject = f"the argument `{name}`" if name else self._subject()
        return unsendable.Unsendable, (unsendable.message(subject, holds, why),)

    def reducer_override(self, obj: Any) -> Any:
        try:
            return self._reduce(obj)
        except (RecursionError, MemoryError):
            raise
        except Exception as error:
            return self._by_name(by_name.as_attribute(obj)) or self._stand_in(obj, error)

    def _by_name(self, reduced: reducers.Reduced | None) -> reducers.Reduced | None:
        if reduced:
            self.packed.modules.add(reduced[1][0])
        return reduced

    def _refer(self, record: Record) -> reducers.Reduced:
        self.packed.records.append(record)
        return definition, (record.uid,)

    def _reduce(self, obj: Any) -> Any:
        cls = type(obj)
        if cls is Record:
            return self._refer(obj)
        if cls is _Bracket:
            return self._pass_bracket(obj)
        if reduced := reduce_code(obj, self._refer, searches_modules=not self._locate):
            self.packed.runs_notebook_code |= reduced[0] is compiled.new_jitclass
            return (
                self._by_name(reduced) if reduced[0] is library_objects.library_object else reduced
            )
        if issubclass(cls, type) and not kinds.is_found_by_name(obj):
            # A native class may give a module that lacks it, and yet be in another.
            return self._by_name(by_name.as_attribute(obj)) or NotImplemented
        if cls is types.FunctionType or issubclass(cls, type):
            self.packed.modules.add(obj.__module__)
            return NotImplemented
        if issubclass(cls, types.ModuleType):
            return self._reduce_module(obj)
        locate = self._locate or by_name.in_library
        if reduced := self._by_name(library_objects.reduce_singleton(obj) or locate(obj)):
            return reduced
        if id(obj) in self._refused:
            raise TypeError(self._refused[id(obj)])
        if cls is object:
            return self._refer(kinds.record_of(obj, kinds.SENTINEL))
        return self._reduce_instance(obj)

    def _reduce_module(self, module: types.ModuleType) -> reducers.Reduced:
        name = module.__name__
        self.packed.modules.add(name)
        if name == "__main__":
            return main_module, ()
        file = imports.file_of(module) if imports.is_local(module) else None
        is_elsewhere = sys.modules.get(name) is not module and imports.file_of(module) is None
        if is_elsewhere or kinds.is_made(module):
            self.packed.modules.discard(name)
            self.packed.whole_scopes.append(kinds.namespace_record(vars(module)))
            return kinds.reduce_made_module(module)
        file = file or (None if name in sys.modules else imports.file_of(module))
        return _load_module, (name, file)

    def _reduce_instance(self, obj: Any) -> Any:
        cls = type(obj)
        if self._is_argument and (reduced := self._reduce_argument(obj)):
            return reduced
        if cls not in self._reducers:
            own = kinds.kind_of(cls) is not None
            self.packed.runs_notebook_code |= own and not issubclass(cls, enum.Enum)
            is_member = own and issubclass(cls, enum.Enum)
            self._reducers[cls] = classes.reduce_member if is_member else reducers.reducer_for(cls)
            if own and issubclass(cls, tuple) and _is_plain_named_tuple(cls):
                self._reducers[cls] = _reduce_named_tuple
            elif cls in copyreg.dispatch_table:
                self._reducers[cls] = None
        if (reducer := self._reducers[cls]) and (reduced := reducer(obj)):
            if remark := reducers.remark_on(reduced):
                self.packed.remarks.append(remark)
            if tensors.is_lent(obj):
                self.packed.shared.append(obj)
            return reduced
        if str(cls.__module__).startswith("multiprocessing.") or self._is_shared(obj):
            self.packed.shared.append(obj)
            if cls in self._shared_types:
                return self._shared_types[cls](obj)
        reducer = copyreg.dispatch_table.get(cls)  # type: ignore[assignment]
        result: Any = reducer(obj) if reducer else obj.__reduce_ex__(5)
        if not isinstance(result, str) and not _is_by_own_name(obj, result):
            self.packed.remarks += filter(None, [reducers.remark_on(result)])
            self.packed.runs_notebook_code |= getattr(result[0], "__module__", "") == "__main__"
            if result[0] is getattr:
                return reducers.attribute_of, *result[1:]
            return self._with_left_out(obj, result) or self._rebuilt(obj, result)
        if isinstance(result, str) and (module := getattr(obj, "__module__", None)) != "__main__":
            if getattr(sys.modules.get(module or ""), result, None) is obj:
                self.packed.modules.add(str(module))
                return result
            found = library_objects.reduce_displaced(obj, result) or by_name.as_attribute(obj)
            return self._by_name(found) or result
        # A singleton that pickles as its own name, which a worker cannot look up yet.
        return reducers.with_attributes(classes.native(cls, "__new__"), (cls,), vars(obj))

    def _rebuilt(self, obj: object, reduced: reducers.Reduced) -> reducers.Reduced:
        reduced = rebuilding.without_hooks(obj, reduced)
        self._instances += 1
        if self._instances <= _MOST_WITH_SAME_DICT or issubclass(type(obj), dict):
            return rebuilding.with_same_dict(obj, reduced)
        return reduced

    def _with_left_out(self, obj: object, reduced: reducers.Reduced) -> reducers.Reduced | None:
        if (found := self._left_out.find(obj, reduced)) is None:
            return None
        # What the user's subclass has added arrives as a stand-in, like any value. In any other
        # case the class may cope without an attribute, and not with a stand-in.
        may_stand_in = imports.is_users_module(type(obj).__module__) and not found.is_all_or_none
        entries: list[tuple[Any, ...]] = []
        for name, value in found.foreign.items():
            key = id(obj), "" if found.is_all_or_none else name
            if key in self._withheld:
                continue
            if may_stand_in or is_atom(value):
                entries.append((name, value))
            else:
                entries += [(None, _Bracket(key)), (name, value, _Bracket(None))]
        return left_out.complete(rebuilding.without_hooks(obj, reduced), found, entries)

    def _pass_bracket(self, bracket: _Bracket) -> reducers.Reduced:
        if bracket.key is not None:
            self._brackets.append((bracket.key, len(self._failed)))
        else:
            key, failures_before = self._brackets.pop()
            if len(self._failed) > failures_before:
                self._withheld.add(key)
        return tuple, ()

    def _reduce_argument(self, obj: Any) -> Any:
        """As multiprocessing would, where that gives it a meaning."""
        cls = type(obj)
        if obj is self._root and issubclass(
            cls, sys.modules["multiprocessing"].process.BaseProcess
        ):
            return obj.__reduce_ex__(5)
        if cls not in self._shared_types or cls in _NOT_SHARED or hasattr(cls, "_type_"):
            return None
        if str(cls.__module__).startswith("torch") and not obj.__class__.__name__.endswith("Event"):
            if copies_device_tensors.get() and device_tensors.is_on_device(obj):
                return None
            if self._shares_tensors is False or (hasattr(obj, "is_leaf") and not obj.is_leaf):
                return None
            if self._shares_tensors is None:
                self._tensors += 1
                return tuple, ()
        self.packed.remarks.append("shared with the notebook")
        return self._shared_types[cls](obj)

    def _is_shared(self, obj: object) -> bool:
        # sharedctypes registers its way for a whole type, such as c_int, but marks the instances.
        return type(obj) in self._shared_types and "_wrapper" in getattr(obj, "__dict__", ())


def _is_by_own_name(obj: object, reduced: reducers.Reduced) -> bool:
    """Tell whether an object's reduction only looks up the global that is bound to it."""
    if not 0 < len(reduced[1]) <= 3 or not type(obj).__dictoffset__:
        return False
    texts = [each for each in reduced[1] if type(each) is str and len(each) < 200]
    words = {word for text in texts for word in text.replace(":", ".").split(".")}
    scope = vars(sys.modules["__main__"])
    return "__main__" in words and any(scope.get(word) is obj for word in words)


def _is_plain_named_tuple(cls: type) -> bool:
    hooks = "__reduce__", "__reduce_ex__"
    is_plain = all(getattr(cls, hook) is getattr(tuple, hook) for hook in hooks)
    return is_plain and hasattr(cls, "_fields") and not cls.__dictoffset__


def _reduce_named_tuple(obj: tuple[Any, ...]) -> reducers.Reduced:
    """Without its class's __new__, which a template does not have."""
    return tuple.__new__, (type(obj), tuple.__getitem__(obj, slice(None)))


def pack_skeleton(record: Record) -> PackedValue:
    """The pickle that makes a definition's empty skeleton. It never changes."""
    if record.sent.skeleton is None:
        make, args = record.kind.recipe(record.target())
        record.sent.skeleton = Packer(lambda: record.name, store=False).pack(
            functools.partial(make, *args)
        )
    return record.sent.skeleton
