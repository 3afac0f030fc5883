"""Packing one value: a pickle in which definitions appear only as uids."""

import contextlib
import contextvars
import copyreg
import enum
import functools
import io
import itertools
import pickle
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from xspawn import _core
from xspawn._base import imports
from xspawn._transfer.definitions import imported, kinds
from xspawn._transfer.definitions.packed import PackedValue, is_atom
from xspawn._transfer.definitions.references import definition, reduce_code
from xspawn._transfer.model import classes, unsendable
from xspawn._transfer.model.registry import Record
from xspawn._transfer.values import (
    arrays,
    buffers,
    by_name,
    compiled,
    constants,
    device_tensors,
    gpu_libraries,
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
    gpu_libraries,
    handles,
    jax_arrays,
    lossy,
    mapped,
    remade,
    torch_scripts,
    widgets,
)
# torch shares each tensor of an argument through a descriptor. If an argument has more tensors than
# this, none is shared.
_MOST_SHARED_TENSORS = 400
# In one value, this many instances keep the identity of their `__dict__`. Keeping it doubles the
# time that an instance takes to load, and a data set's records have no use for it.
_MOST_WITH_SAME_DICT = 10_000
# Modules' constants are looked for only in a pickler up to this size in bytes, which is a memo of
# about 10,000 objects. To read a larger memo would take as long as the pickling itself.
_LARGEST_SEARCHED_PICKLER = 300_000
# multiprocessing registers reducers for these too, but they keep less than ours do.
_NOT_SHARED = types.MethodType, functools.partial
# Whether the CUDA tensors in arguments are copied. Sharing one starts CUDA in the worker, whether
# or not the worker uses it.
copies_device_tensors = contextvars.ContextVar("copies_device_tensors", default=False)


class _Attribute(NamedTuple):
    """An attribute that a class has left out of its pickle."""

    address: int  # This is the address of the object that has the attribute.
    name: str  # An empty name stands for all of the object's attributes together.


class _Bracket:
    """A marker that is pickled before and after an attribute that a class has left out.

    Any failure between the two shows that this attribute cannot be sent. The second has no key.
    """

    def __init__(self, key: _Attribute | None) -> None:
        self.key = key


class Packer(pickle.Pickler):
    """A pickler for one value. An object that cannot be pickled becomes a stand-in."""

    def __init__(
        self,
        subject: Callable[[], str],
        store: bool,
        locate: reducers.Reducer | None = None,
        is_argument: bool = False,
        copies_host_tensors: bool = False,
    ) -> None:
        """Prepare to pack a value.

        `subject` gives the value's title for a message. With `store`, large parts go to the value
        store and not into the pickle. `locate` reduces the objects of which a receiver has its own.
        With `is_argument`, objects keep the meaning that multiprocessing gives them in a process's
        arguments. `copies_host_tensors` makes an exception of the CPU tensors among them. To share
        one, torch would move it, and free the memory that its `numpy()` arrays show.
        """
        self._copies_host_tensors = copies_host_tensors
        self._locate, self._is_argument = locate, is_argument
        self.store_buffer = buffers.store
        self._root: object = None
        self._failed: list[object] = []
        # After `pack`, this lists the objects that have become stand-ins.
        self.unsent_objects: list[object] = []
        # This maps the address of each object that must become a stand-in to the reason.
        self._refused: dict[int, str] = {}
        self._left_out = left_out.Finder(is_argument)
        # The brackets that are open, each with the number of failures before it.
        self._brackets: list[tuple[_Attribute, int]] = []
        self._withheld: set[_Attribute] = set()
        # For an argument this is None until the first pass has counted the tensors.
        self._shares_tensors: bool | None = None if is_argument else False
        self._tensors = 0  # This counts the tensors to share, while `_shares_tensors` is None.
        self._instances = 0
        # The sender's `persistent_id` hook lists here the sets that are pickled.
        self.sets: list[set[object] | frozenset[object]] = []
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
        self._shared_types: dict[type, Callable[[object], reducers.Reduced]] = (
            reduction.ForkingPickler._extra_reducers if reduction else {}
        )
        self._collector = sharing.Collector()
        packed.descriptors = self._collector.names

    def pack(self, value: object) -> PackedValue:
        """Pack a value. This may be called only once."""
        packed = self.packed
        packed.type_name = unsendable.type_name(value)
        self._root = value
        plain_digest = ""
        try:
            with self._collector.collecting() if self._store else contextlib.nullcontext():
                plain_digest = self._dump_in_passes(value)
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

    def _dump_in_passes(self, value: object) -> str:
        """Pickle a value, and once more if the first pass shows that this is necessary.

        If only a module's constant calls for the second pass, return the digest of the first. A
        later import may make a constant of a string in the value. That must not change the value's
        digest, or a live worker would lose its own changes to the value.
        """
        self._dump_at_any_depth(value)
        is_unsettled = self._settle()
        has_constants = self._refer_to_constants()
        plain_digest = ""
        if has_constants and not is_unsettled:
            self._dump_layouts()
            plain_digest = _core.digest(self._stream.getvalue())
        if has_constants or is_unsettled:
            self._start_again()
            self._dump_at_any_depth(value)
        return plain_digest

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
        """Append a second pickle with the layout of each set. Format 1 has no such pickle."""
        if self.sets:
            indexes = self._indexes = self.memo.copy()
            sets = {indexes[id(each)][0]: each for each in self.sets if id(each) in indexes}
            pickle.dump({at: _core.set_layout(each) for at, each in sets.items()}, self._stream)
            self.sets.clear()

    def _start_again(self) -> None:
        """Discard what has been pickled, but keep what `_settle` has decided."""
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
        """Pickle a value, on a larger stack if it is nested too deeply for this one."""
        try:
            self.dump(value)
        except RecursionError:
            self._start_again()
            self._tensors = 0
            _core.call_deep(lambda: self.dump(value))

    def _holders_of(self, wanted: object) -> Iterator[tuple[object, str]]:
        """List the pickled instances that have an object as an attribute, each with its name."""
        for _, obj in self.memo.copy().values():
            if not issubclass(type(obj), type):
                attributes = list(classes.own_attributes(obj).items())
                yield from ((obj, name) for name, value in attributes if value is wanted)

    def _name_of(self, obj: object) -> str:
        """Return the public global or attribute by which the user may know an object, or ""."""
        names = (n for n, v in list(vars(sys.modules["__main__"]).items()) if v is obj)
        held = (f"{type(holder).__name__}.{name}" for holder, name in self._holders_of(obj))
        return next((name for name in itertools.chain(names, held) if name[0] != "_"), "")

    def _settle(self) -> bool:
        """Decide what only the whole value shows, and tell whether it must be packed again."""
        # A library would hand the stand-in for its native handle to native code, so the library's
        # object that holds the handle becomes a stand-in as a whole.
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
        """Return an object's index in the memo of the unpickler that will load this value."""
        if self._indexes is None:
            self._indexes = self.memo.copy()
        index, _ = self._indexes.get(id(obj), (None, None))
        return index

    def _stand_in(self, obj: object, error: BaseException) -> reducers.Reduced:
        """Note that an object cannot be sent, and reduce it to a stand-in that says why."""
        holds, why = unsendable.type_name(obj), str(error) or type(error).__name__
        self.packed.problems.append((holds, why))
        self._failed.append(obj)
        name = self._name_of(obj) if self._is_argument and len(self._failed) < 4 else ""
        subject = f"the argument `{name}`" if name else self._subject()
        return unsendable.Unsendable, (unsendable.message(subject, holds, why),)

    def reducer_override(self, obj: object) -> object:
        try:
            return self._reduce(obj)
        except (RecursionError, MemoryError):
            raise
        except Exception as error:
            return self._by_name(by_name.as_attribute(obj)) or self._stand_in(obj, error)

    def _by_name(self, reduced: reducers.Reduced | None) -> reducers.Reduced | None:
        """Pass on a reduction that is a look-up in a module, and note that module."""
        if reduced:
            _, (module, *_) = reduced
            self.packed.modules.add(module)
        return reduced

    def _refer(self, record: Record) -> reducers.Reduced:
        self.packed.records.append(record)
        return definition, (record.uid,)

    def _reduce(self, obj: Any) -> object:
        cls = type(obj)
        if cls is Record:
            return self._refer(obj)
        if cls is _Bracket:
            return self._pass_bracket(obj)
        if reduced := reduce_code(obj, self._refer, searches_modules=not self._locate):
            rebuild = reduced[0]
            if rebuild is compiled.new_jitclass:
                self.packed.runs_notebook_code = True
            return self._by_name(reduced) if rebuild is library_objects.library_object else reduced
        if issubclass(cls, type) and not kinds.is_found_by_name(obj):
            # A native class may name a module that lacks it, and yet be found in another.
            return self._by_name(by_name.as_attribute(obj)) or NotImplemented
        if cls is types.FunctionType or issubclass(cls, type):
            self.packed.modules.add(obj.__module__)
            return NotImplemented
        if issubclass(cls, types.ModuleType):
            return imported.reduce_module(obj, self.packed)
        locate = self._locate or by_name.in_library
        if reduced := self._by_name(library_objects.reduce_singleton(obj) or locate(obj)):
            return reduced
        if id(obj) in self._refused:
            raise TypeError(self._refused[id(obj)])
        if cls is object:
            return self._refer(kinds.record_of(obj, kinds.SENTINEL))
        return self._reduce_instance(obj)

    def _choose_reducer(self, cls: type) -> reducers.Reducer | None:
        """Return our own reducer for the instances of a class, if there is one."""
        is_notebooks = kinds.kind_of(cls) is not None
        is_enum = issubclass(cls, enum.Enum)
        if is_notebooks and not is_enum:
            self.packed.runs_notebook_code = True
        if is_notebooks and issubclass(cls, tuple) and rebuilding.is_plain_named_tuple(cls):
            return rebuilding.reduce_named_tuple
        if cls in copyreg.dispatch_table:
            return None
        return classes.reduce_member if is_notebooks and is_enum else reducers.reducer_for(cls)

    def _reduce_instance(self, obj: object) -> reducers.Reduced | str:
        """Reduce an instance by our reducer, else multiprocessing's, else its class's own."""
        cls = type(obj)
        if self._is_argument and (as_argument := self._reduce_argument(obj)):
            return as_argument
        if cls not in self._reducers:
            self._reducers[cls] = self._choose_reducer(cls)
        if (reducer := self._reducers[cls]) and (reduced := reducer(obj)):
            if remark := reducers.remark_on(reduced):
                self.packed.remarks.append(remark)
            if tensors.is_lent(obj):
                self.packed.shared.append(obj)
            return reduced
        # ctypes names an array's type after the first module to ask for it, such as sharedctypes.
        is_from_library = str(cls.__module__).startswith("multiprocessing.")
        if (is_from_library and not hasattr(cls, "_length_")) or self._is_shared(obj):
            self.packed.shared.append(obj)
            if cls in self._shared_types:
                return self._shared_types[cls](obj)
        registered = copyreg.dispatch_table.get(cls)
        result = registered(obj) if registered else obj.__reduce_ex__(5)
        if isinstance(result, str):
            return self._reduce_named(obj, result)
        if by_name.is_by_own_name(obj, result):
            return _reduce_singleton(obj)
        if remark := reducers.remark_on(result):
            self.packed.remarks.append(remark)
        rebuild = result[0]
        if getattr(rebuild, "__module__", "") == "__main__":
            self.packed.runs_notebook_code = True
        if rebuild is getattr:
            return reducers.attribute_of, *result[1:]
        return self._with_left_out(obj, result) or self._rebuilt(obj, result)

    def _reduce_named(self, obj: object, name: str) -> reducers.Reduced | str:
        """Reduce an object that pickles as the name of a global."""
        module = getattr(obj, "__module__", None)
        if module == "__main__":
            return _reduce_singleton(obj)
        if getattr(sys.modules.get(module or ""), name, None) is obj:
            self.packed.modules.add(str(module))
            return name
        found = library_objects.reduce_displaced(obj, name) or by_name.as_attribute(obj)
        return self._by_name(found) or name

    def _rebuilt(self, obj: object, reduced: reducers.Reduced) -> reducers.Reduced:
        """Adjust the reduction of an object whose class's pickling leaves nothing out."""
        reduced = rebuilding.without_hooks(obj, reduced)
        self._instances += 1
        if self._instances <= _MOST_WITH_SAME_DICT or issubclass(type(obj), dict):
            return rebuilding.with_same_dict(obj, reduced)
        return reduced

    def _with_left_out(self, obj: object, reduced: reducers.Reduced) -> reducers.Reduced | None:
        """Add the attributes that a reduction leaves out, or return None if there are none."""
        if (found := self._left_out.find(obj, reduced)) is None:
            return None
        # What the user's subclass has added arrives as a stand-in, like any value. In any other
        # case the class may cope without an attribute, and not with a stand-in.
        may_stand_in = imports.is_users_module(type(obj).__module__) and not found.is_all_or_none
        entries: list[tuple[object, ...]] = []
        for name, value in found.foreign.items():
            key = _Attribute(id(obj), "" if found.is_all_or_none else name)
            if key in self._withheld:
                continue
            if may_stand_in or is_atom(value):
                entries.append((name, value))
            else:
                entries += [(None, _Bracket(key)), (name, value, _Bracket(None))]
        return left_out.complete(rebuilding.without_hooks(obj, reduced), found, entries)

    def _pass_bracket(self, bracket: _Bracket) -> reducers.Reduced:
        """Open or close a bracket. An attribute with a failure is withheld from the next pass."""
        if bracket.key is not None:
            self._brackets.append((bracket.key, len(self._failed)))
        else:
            key, failures_before = self._brackets.pop()
            if len(self._failed) > failures_before:
                self._withheld.add(key)
        return tuple, ()

    def _reduce_argument(self, obj: object) -> reducers.Reduced | str | None:
        """Reduce a part of an argument as multiprocessing would, if that makes it shared."""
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
            if self._copies_host_tensors and not tensors.needs_torch_to_share(obj):
                return None
            if self._shares_tensors is False or (hasattr(obj, "is_leaf") and not obj.is_leaf):
                return None
            if self._shares_tensors is None:
                self._tensors += 1
                return tuple, ()
        self.packed.remarks.append("shared with the notebook")
        return self._shared_types[cls](obj)

    def _is_shared(self, obj: object) -> bool:
        # sharedctypes registers a reducer for a whole type, such as c_int, but only the instances
        # with this attribute are shared.
        return type(obj) in self._shared_types and "_wrapper" in getattr(obj, "__dict__", ())


def _reduce_singleton(obj: object) -> reducers.Reduced:
    """Reduce an object that pickles as its own global, which a worker cannot look up yet."""
    cls = type(obj)
    return reducers.with_attributes(classes.native(cls, "__new__"), (cls,), vars(obj))


def pack_skeleton(record: Record) -> PackedValue:
    """Return the pickle that makes a definition's empty skeleton.

    It changes only if a class's base loses its name in a module, as by a reload.
    """
    obj = record.target()
    bases = (type(obj), *obj.__bases__) if record.kind is classes.CLASS else ()
    named_bases = tuple(map(kinds.is_found_by_name, bases))
    if record.sent.skeleton is None or named_bases != record.sent.named_bases:
        record.sent.named_bases = named_bases
        make, args = record.kind.recipe(obj)
        record.sent.skeleton = Packer(lambda: record.name, store=False).pack(
            functools.partial(make, *args)
        )
    return record.sent.skeleton
