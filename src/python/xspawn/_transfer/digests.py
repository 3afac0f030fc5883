"""Digests of values that are equal in two processes if, and only if, the values are.

The notebook and the process that checks an export both compute them. A pickle would not do: it
differs with the order of sets and with which strings happen to be shared, and it leaves the code of
functions and classes out.
"""

import _thread
import contextvars
import copyreg
import dis
import enum
import functools
import gc
import importlib
import io
import marshal
import re
import sys
import types
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from xspawn import _core
from xspawn._base import imports
from xspawn._transfer.changes import fingerprints
from xspawn._transfer.definitions import kinds
from xspawn._transfer.model import classes
from xspawn._transfer.values import reducers

if TYPE_CHECKING:
    import numpy
    import torch

_ATOMS = frozenset([type(None), bool, int, float, complex, str, bytes, type(...)])
_METHODS = (types.FunctionType, classmethod, staticmethod, property, functools.cached_property)
# Python emits these instructions differently in a cell and in a file.
_INCIDENTAL = frozenset(["NOP", "PUSH_NULL", "PRECALL", "EXTENDED_ARG", "RESUME", "NOT_TAKEN"])
_BOOKKEEPING = frozenset(["__doc__", "__module__", "__firstlineno__", "__static_attributes__"])
# Any two instances of one of these types count as equal.
_STATELESS = frozenset(["lock", "RLock", "SSLContext", "_abc_data", "SimpleQueue"])


class Target(NamedTuple):
    """A place that a script can read and assign to: a global, or an attribute."""

    # The path starts in this module of the user's, or in the notebook's globals if it is empty.
    module: str
    path: tuple[str, ...]

    def __str__(self) -> str:
        return ".".join([self.module, *self.path] if self.module else self.path)

    @property
    def is_global(self) -> bool:
        return not self.module and len(self.path) == 1

    def read(self, scope: dict[str, Any]) -> Any:
        """Return the target's value. `scope` is the notebook's globals."""
        first, *rest = self.path
        value = (vars(importlib.import_module(self.module)) if self.module else scope)[first]
        for name in rest:
            if name.startswith("__closure__["):
                value = value.__closure__[int(re.findall(r"\d+", name)[0])].cell_contents
            else:
                value = vars(value)[name] if issubclass(type(value), type) else getattr(value, name)
        return value


@dataclass
class Digest:
    """The digest of a value's content, with what the walk has found in the value."""

    content: str = ""
    # This gives a number to each mutable part of the value.
    identities: dict[object, int] = field(default_factory=dict)
    opaque: str = ""  # If a part of the value cannot be inspected, this is its type.
    # The value refers to the definitions that these globals hold.
    definitions: set[str] = field(default_factory=set)
    # The value holds these functions of the user's.
    functions: list[types.FunctionType] = field(default_factory=list)
    # These functions and classes were defined in cells, but no global holds them.
    unnamed: list[type | types.FunctionType] = field(default_factory=list)
    modules: set[str] = field(default_factory=set)
    has_own_pickling: bool = False  # A class of the user's decides how a part is pickled.


class _Leave(NamedTuple):
    """The marker on the walk's stack for the end of an object's parts.

    It holds the object, so that the address is not reused while the object counts as open.
    """

    obj: object


def is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def imported_name(obj: Any) -> str:
    """Return the name of a module that is in `sys.modules`, and "" for anything else."""
    name = str(obj.__name__) if issubclass(type(obj), types.ModuleType) else ""
    return name if name and sys.modules.get(name) is obj else ""


def _free_variable(index: int) -> str:
    return f"__closure__[{index}].cell_contents"


def wrapped_by(obj: Any) -> object:
    """Return the function behind a library's wrapper, such as a cache or a compiler's."""
    if issubclass(type(obj), type) or not callable(obj) or not type(obj).__dictoffset__:
        return None
    if type(obj) is types.FunctionType:
        if _is_users_code(obj):
            return None
    elif imports.is_users_module(type(obj).__module__):
        return None
    attributes = object.__getattribute__(obj, "__dict__")
    return attributes.get("__wrapped__", attributes.get("py_func"))


def _is_users_code(function: types.FunctionType) -> bool:
    return imports.is_users_module(str(function.__globals__.get("__name__")))


def home_of(obj: object) -> str:
    """Return the module that defines a function or class, or what a wrapper holds; else ""."""
    if issubclass(type(obj), type):
        return str(obj.__module__)
    if type(obj) is types.FunctionType and _is_users_code(obj):
        return str(obj.__globals__["__name__"])
    wrapped = wrapped_by(obj)
    return "" if wrapped is None else home_of(wrapped)


def _instructions(code: types.CodeType) -> list[object]:
    """Describe a code object without what depends on where it was compiled."""
    found: list[object] = [code.co_name, code.co_varnames, code.co_argcount, code.co_kwonlyargcount]
    for each in dis.get_instructions(code):
        if each.opname not in _INCIDENTAL:
            is_jump = each.opcode in dis.hasjrel
            is_unknown = type(each.argval).__module__ == "dis"
            argument = None if is_jump or is_unknown else each.argval
            found += [each.opname.replace("LOAD_METHOD", "LOAD_ATTR"), argument]
    return found


class Digester:
    """A maker of digests that can be compared with each other."""

    def __init__(self, named: dict[int, str], words: frozenset[str]) -> None:
        """Prepare to digest the values of one notebook.

        `named` gives, by address, the global that stands for a definition inside other values.
        `words` are all the words in the notebook's text.
        """
        self._named, self._words = named, words
        self._open_members: set[int] = set()
        # These objects are kept alive, so that no address is reused while digests are compared.
        self._alive: list[object] = []

    def _is_written(self, cls: type, name: str) -> bool:
        """Tell whether the user wrote a class's attribute, and no library put it there."""
        is_plain_class = type(cls).__module__ in ("builtins", "abc", cls.__module__)
        if is_plain_class and not name.startswith("_"):
            return True
        return name in self._words or (is_plain_class and cls.__module__ != "__main__")

    def slots_of(self, definition: Any) -> list[str]:
        """Return the attributes of a definition that hold data, and are compared by themselves."""
        if type(definition) is types.FunctionType and _is_users_code(definition):
            defaults = [n for n in ("__defaults__", "__kwdefaults__") if getattr(definition, n)]
            variables = [
                _free_variable(index)
                for index, cell in enumerate(definition.__closure__ or ())
                if (held := gc.get_referents(cell)) and not callable(held[0])
            ]
            return defaults + variables + [n for n in vars(definition) if not is_dunder(n)]
        if not issubclass(type(definition), type) or issubclass(definition, enum.Enum):
            return []
        return [
            name
            for name, value in vars(definition).items()
            if not (is_dunder(name) or name == "_abc_impl" or hasattr(type(value), "__get__"))
            and self._is_written(definition, name)
        ]

    def of(self, value: object, own_name: str = "", slots: frozenset[str] | None = None) -> Digest:
        """Return a value's digest.

        With `slots`, the value is a definition. The walk then enters it, but leaves those
        attributes out.
        """
        digest = Digest()
        is_definition = slots is not None and self._named.get(id(value), own_name) == own_name
        if is_definition and home_of(value):
            digest.identities[id(value)] = 0
            value = self._inside_definition(value, digest, slots or frozenset())
        digest.content = self._walk(value, digest)
        return digest

    def _walk(self, value: Any, digest: Digest) -> str:
        """Digest a value's content. The walk does not recurse, since a linked list may be long."""
        text, pending, open_now = bytearray(), [value], set[int]()
        while pending:
            obj = pending.pop()
            if type(obj) in _ATOMS:
                text += marshal.dumps(obj, 2)
            elif type(obj) is _Leave:
                open_now.discard(id(obj.obj))
            elif (name := self._name_of(obj, digest)) is not None:
                text += b"N" + marshal.dumps(name, 2)
            elif id(obj) in digest.identities:
                text += b"R%d;" % digest.identities[id(obj)]
            elif id(obj) in open_now:
                text += b"C"
            else:
                if _has_identity(obj):
                    digest.identities[id(obj)] = len(digest.identities)
                    self._alive.append(obj)
                else:
                    open_now.add(id(obj))
                    pending.append(_Leave(obj))
                    if type(obj) is not tuple:
                        self._alive.append(obj)
                parts = self._parts(obj, digest)
                text += b"(%d;" % len(parts)
                if _ATOMS.issuperset(map(type, parts)):
                    text += _core.digest(marshal.dumps(parts, 2)).encode()
                else:
                    pending += reversed(parts)
        return _core.digest(text)

    def _name_of(self, obj: Any, digest: Digest) -> str | None:
        """Return the name under which both processes know the object, if there is one."""
        cls = type(obj)
        if id(obj) in self._named:
            digest.definitions.add(self._named[id(obj)])
            return self._named[id(obj)]
        if module := imported_name(obj):
            digest.modules.add(module)
            return module
        is_code = cls is types.FunctionType or issubclass(cls, type)
        if is_code and obj.__module__ != "__main__" and not kinds.kind_of(obj):
            digest.modules.add(str(obj.__module__))
            return f"{obj.__module__}:{obj.__qualname__}"
        return None

    def _inside_definition(self, obj: Any, digest: Digest, slots: frozenset[str]) -> list[object]:
        """Return the parts of a function, class or wrapper, without the attributes in `slots`."""
        if (wrapped := wrapped_by(obj)) is not None:
            # functools.singledispatch keeps its implementations in this attribute.
            registry = vars(obj).get("registry")
            cases = dict(registry) if type(registry) is types.MappingProxyType else None
            digest.modules.add(type(obj).__module__)
            return [type(obj).__name__, self._inside_definition(wrapped, digest, slots), cases]
        if type(obj) is types.FunctionType:
            return self._inside_function(obj, digest, slots)
        if not issubclass(type(obj), type):
            return [obj]
        parts: list[object] = [obj.__qualname__, type(obj), obj.__bases__]
        if issubclass(obj, enum.Enum):
            parts.append([(name, each._value_) for name, each in obj.__members__.items()])
        data = self.slots_of(obj)
        for name, value in sorted(vars(obj).items()):
            if name in slots or name in _BOOKKEEPING or name.startswith("__annot"):
                continue
            is_method = issubclass(type(value), _METHODS) or wrapped_by(value) is not None
            is_users = imports.is_users_module(type(value).__module__)
            if (
                name in data
                or is_users
                or (is_method and self._is_users_method(value))
                or (is_dunder(name) and type(value) in _ATOMS and name in self._words)
            ):
                parts.append((name, value))
        return parts

    def _is_users_method(self, method: object) -> bool:
        for name in ("__func__", "fget", "func"):
            method = getattr(method, name, method)
        return imports.is_users_module(home_of(method))

    def _inside_function(
        self, function: types.FunctionType, digest: Digest, slots: frozenset[str]
    ) -> list[object]:
        code = function.__code__
        cells = enumerate(function.__closure__ or ())
        parts: list[object] = [code.co_qualname]
        parts += [cell for index, cell in cells if _free_variable(index) not in slots]
        digest.modules.add(str(function.__globals__.get("__name__")))
        if _is_users_code(function):
            digest.functions.append(function)
            parts.append(code)
        attributes = {
            "__defaults__": function.__defaults__,
            "__kwdefaults__": function.__kwdefaults__,
            **{name: value for name, value in vars(function).items() if not is_dunder(name)},
        }
        return parts + [(name, value) for name, value in attributes.items() if name not in slots]

    def _parts(self, obj: Any, digest: Digest) -> list[object]:
        """Return what the object consists of, beginning with what sort it is."""
        cls = type(obj)
        if cls in (list, tuple):
            return [cls.__name__, *obj]
        if cls in (dict, types.MappingProxyType):
            return [cls.__name__, *obj.keys(), *obj.values()]
        if cls in (set, frozenset):
            return [cls.__name__, *sorted(self._of_member(each, digest) for each in obj)]
        if cls is types.FunctionType or issubclass(cls, type) or wrapped_by(obj) is not None:
            if home_of(obj) == "__main__" and wrapped_by(obj) is None:
                digest.unnamed.append(obj)
            return self._inside_definition(obj, digest, frozenset())
        digest.modules.add(str(cls.__module__))
        try:
            parts = _of_machinery(obj) or self._of_data(obj, digest) or reduced_parts(obj)
        except Exception:  # A hook of pickle's may raise anything.
            return self._of_unpicklable(obj, digest)
        if imports.is_users_module(cls.__module__) and not reducers.is_pickled_plainly(cls):
            hooks = {"__getstate__", "__reduce__", "__reduce_ex__"}
            own = [base for base in cls.__mro__ if imports.is_users_module(base.__module__)]
            is_array = any(base.__name__ == "ndarray" for base in cls.__mro__)
            if is_array or any(hooks & vars(base).keys() for base in own):
                digest.has_own_pickling = True
                parts.append(object.__getstate__(obj) if not is_array else vars(obj))
        return parts

    def _of_member(self, member: object, digest: Digest) -> str:
        """Digest a member of a set by itself, so that the order of the members does not matter."""
        if type(member) in _ATOMS:
            return repr(member)
        # The numbers of the member's own parts would depend on the order of the members.
        outer = digest.identities
        if id(member) in outer or id(member) in self._open_members:
            return f"part {outer.get(id(member))}"
        digest.identities = {}
        self._open_members.add(id(member))
        try:
            return self._walk(member, digest)
        finally:
            digest.identities = outer
            self._open_members.discard(id(member))

    def _of_unpicklable(self, obj: object, digest: Digest) -> list[object]:
        """Return the parts of an object that pickle refuses, and note if it is opaque."""
        cls = type(obj)
        is_native = not all(map(classes.is_python_class, cls.__mro__[:-1]))
        if is_native and not any(base.__name__ in _STATELESS for base in cls.__mro__):
            digest.opaque = cls.__name__
        return [cls.__name__] if is_native else [cls, object.__getstate__(obj)]

    def _of_memory(self, address: int, digest: Digest) -> int:
        """Number the memory that arrays and tensors may be views of."""
        key = ("memory", address) if address else object()
        return digest.identities.setdefault(key, len(digest.identities))

    def _of_data(self, obj: Any, digest: Digest) -> list[object] | None:
        """Return the parts of a library's object whose pickle differs between equal values."""
        cls = type(obj)
        package = str(cls.__module__).partition(".")[0]
        if package == "numpy" and cls.__name__ in ("ndarray", "memmap"):
            base = obj
            while isinstance(base.base, sys.modules["numpy"].ndarray):
                base = base.base
            memory = self._of_memory(base.ctypes.data if base.size else 0, digest)
            return ["array", memory, *_of_array(obj)]
        if package == "torch" and cls.__name__ in ("Tensor", "Parameter") and _is_dense(obj):
            memory = self._of_memory(obj.untyped_storage().data_ptr(), digest)
            data = _core.digest(fingerprints.memory_of(obj)) if obj.numel() else ""
            form = str(obj.dtype), str(obj.device), tuple(obj.shape), obj.requires_grad
            return [cls.__name__, memory, form, data, obj.grad if obj.is_leaf else None]
        if package == "torch" and cls.__name__ in ("TypedStorage", "UntypedStorage"):
            torch, storage = sys.modules["torch"], getattr(obj, "_untyped_storage", obj)
            flat = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            return ["storage", _core.digest(fingerprints.memory_of(flat))]
        if package == "pandas" and cls.__name__ in ("DataFrame", "Series"):
            # How pandas groups columns into blocks, and which it shares, changes by itself.
            labels = obj.name if obj.ndim == 1 else obj.columns
            columns = [obj] if obj.ndim == 1 else [column for _, column in obj.items()]
            parts = [labels, obj.index, obj.attrs, *(column.array for column in columns)]
            return [cls.__name__, *(self._of_member(each, digest) for each in parts)]
        if package == "argparse" and cls.__name__ in ("ArgumentParser", "_SubParsersAction"):
            # A parser takes the program's name from the process, and only its messages show it.
            return [cls, *((name, each) for name, each in vars(obj).items() if "prog" not in name)]
        if package == "pyarrow" and hasattr(cls, "to_pylist"):  # Arrow's buffers have padding.
            return ["arrow", str(getattr(obj, "type", None) or obj.schema), obj.to_pylist()]
        return None


def _has_identity(obj: object) -> bool:
    """Tell whether it matters if two places hold this very object or an equal one."""
    cls = type(obj)
    if cls in (tuple, frozenset):
        return False
    hashing: object = cls.__hash__
    is_value = hashing not in (None, object.__hash__, type.__hash__)
    is_tensor = hasattr(cls, "untyped_storage")
    return not is_value or is_tensor or imports.is_users_module(cls.__module__)


def _is_dense(tensor: "torch.Tensor") -> bool:
    """Tell whether the tensor's items can be read from its memory."""
    if str(tensor.layout) != "torch.strided" or tensor.is_nested:
        return False
    if tensor.is_meta or tensor.is_quantized:
        return False
    return bool(tensor.untyped_storage().nbytes() or not tensor.numel())


def _of_array(array: "numpy.ndarray") -> list[object]:
    """Return the parts of a numpy array, whatever its layout in memory."""
    form: list[object] = [repr(array.dtype), array.shape]
    if array.dtype.names:  # A record has padding between its fields.
        return form + [_of_array(array[name]) for name in array.dtype.names]
    if array.dtype.hasobject:
        return [*form, array.ravel().tolist()]
    numpy = sys.modules["numpy"]
    rows = numpy.atleast_1d(array)
    # An array that is not contiguous is copied a part at a time.
    count = max(1, len(rows) * (1 << 26) // max(1, rows.nbytes))
    for first in range(0, len(rows) if rows.nbytes else 0, count):
        part = numpy.ascontiguousarray(rows[first : first + count])
        form.append(_core.digest(part.reshape(-1).view("uint8")))
    return form


def _of_machinery(obj: Any) -> list[object] | None:
    """Return the parts of those of Python's own objects that pickle does not take."""
    cls = type(obj)
    if cls is types.CodeType:
        return _instructions(obj)
    if cls is types.CellType:
        return ["cell", *gc.get_referents(obj)]
    if cls is types.MethodType:
        return ["method", obj.__func__, obj.__self__]
    if cls in (classmethod, staticmethod):
        return [cls.__name__, obj.__func__]
    if cls is property:
        return ["property", obj.fget, obj.fset, obj.fdel]
    if cls is functools.cached_property:
        return ["cached property", obj.func]
    if issubclass(cls, enum.Enum):
        return ["member", cls, obj._name_, obj._value_]
    if cls is weakref.ref:
        return ["weak reference", obj()]
    if issubclass(cls, _thread._local):
        return ["thread-local", cls, dict(vars(obj))]
    if cls is contextvars.ContextVar:
        return ["context variable", obj.name, contextvars.copy_context().get(obj, ...)]
    if cls is _thread.LockType:
        return ["lock", obj.locked()]
    if cls.__name__ in ("dict_keys", "dict_values", "dict_items"):
        return [cls.__name__, *obj]
    if cls.__name__ == "PickleBuffer" or cls is memoryview:
        return ["buffer", _core.digest(memoryview(obj).tobytes())]
    if any(obj is each for each in (sys.stdout, sys.stderr)):
        return ["standard stream", obj is sys.stdout]
    if cls in (io.TextIOWrapper, io.BufferedReader) and (obj.closed or not obj.writable()):
        return ["file", str(obj.name), None if obj.closed else obj.tell()]
    if cls is types.GeneratorType:
        frame = obj.gi_frame
        held = [each for each in gc.get_referents(obj) if type(each) is not types.FrameType]
        return ["generator", frame is not None, obj.gi_suspended, *held]
    return None


def reduced_parts(obj: object) -> list[object]:
    """Return the parts of an object's reduction, with its iterators turned into lists."""
    registered = copyreg.dispatch_table.get(type(obj))
    reduced = registered(obj) if registered else obj.__reduce_ex__(4)
    if isinstance(reduced, str):
        return ["global", reduced]
    parts = list(reduced)
    # The fourth and the fifth are iterators over the items of a list and a dict.
    parts[3:5] = [list(each) if isinstance(each, Iterator) else each for each in parts[3:5]]
    return parts


def code_digest(code: types.CodeType) -> str:
    return Digester({}, frozenset()).of(code).content


def sharing(digests: dict[Target, Digest]) -> dict[Target, list[tuple[int, Target, int]]]:
    """Find the parts of each value that also belong to an earlier value.

    Each entry is the part's number in this value, the earlier target, and the part's number there.
    """
    owners: dict[object, tuple[Target, int]] = {}
    found = {}
    for target, digest in digests.items():
        shared = (key for key in digest.identities if key in owners)
        found[target] = [(digest.identities[key], *owners[key]) for key in shared]
        for key, number in digest.identities.items():
            owners.setdefault(key, (target, number))
    return found
