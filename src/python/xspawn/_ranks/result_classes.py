"""The classes in a stored result, which may have been defined again by the time that it is loaded.

A result names each of the user's classes with its shape: all that decides how a pickled instance
is read. The class that now has that name is used only if it has that shape.
"""

import contextlib
import dis
import enum
import functools
import glob
import importlib
import os
import sys
import types
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from xspawn import _core
from xspawn._base import imports
from xspawn._ranks import fixed
from xspawn._transfer import kept
from xspawn._transfer.definitions import inherited, kinds
from xspawn._transfer.model import registry
from xspawn._transfer.model.classes import CLASS
from xspawn._transfer.receive.restore import Restoration

DEFINITIONS = "definitions"  # This subfolder of a job has the classes of its results.
_PICKLING = (
    *("__new__", "__getnewargs__", "__getnewargs_ex__", "__reduce__", "__reduce_ex__"),
    *("__getstate__", "__setstate__"),
)


def _code_of(cls: type) -> Iterator[tuple[str, types.CodeType]]:
    """Yield the methods and properties that the user has written in this class itself."""
    for name, value in vars(cls).items():
        if type(value) in (property, staticmethod, classmethod):
            value = value.fget if type(value) is property else value.__func__
        if type(value) is types.FunctionType and imports.is_users(value.__globals__):
            yield name, value.__code__


def _behaviour(code: types.CodeType) -> object:
    """Return the parts of a code object that decide what it does, without its position."""
    atoms = [each for each in code.co_consts if type(each) in (str, int, float, tuple)]
    return code.co_code, code.co_names, code.co_varnames, atoms


def _own_shape(cls: type) -> Iterator[object]:
    """Yield what this class itself, without its bases, adds to the shape."""
    own, code = vars(cls), dict(_code_of(cls))
    yield [
        list(own.get(name, ())) if type(own.get(name)) in (tuple, dict) else []
        for name in ("_fields", "__dataclass_fields__", "__pydantic_fields__")
    ]
    yield [field.name for field in own.get("__attrs_attrs__", ())]
    yield [field[0] for field in own.get("_fields_", ())]
    yield sorted(name for name in own if type(own[name]) is types.MemberDescriptorType)
    if issubclass(cls, enum.Enum):
        yield [(name, repr(member._value_)) for name, member in own["_member_map_"].items()]
    if "__init__" in code and "__dataclass_fields__" not in own:
        instructions = dis.get_instructions(code["__init__"])
        yield sorted({each.argval for each in instructions if each.opname == "STORE_ATTR"})
    # The decisive methods rebuild an instance from values in some order, or give a position its
    # meaning.
    decisive = [name for name in _PICKLING if name in code]
    if decisive and "__init__" in code:
        decisive.append("__init__")
    if issubclass(cls, tuple | list | BaseException):
        decisive += sorted(name for name in code if type(own[name]) is property)
    yield [(name, _behaviour(code[name])) for name in decisive]


def shape_of(cls: type) -> str:
    """Return a digest of all that decides how a pickled instance of the class is read."""
    parts: list[object] = []
    for base in cls.__mro__:
        parts.append(base.__qualname__)
        # A copy of a job's own module is in no process's sys.modules.
        if not imports.is_installed(base.__module__) or "_fields" in vars(base):
            parts += _own_shape(base)
    return _core.digest(repr(parts).encode())


def _defined_in(scope: object, module: str, name: str) -> Any:
    """Return what `scope` has under a qualified name, if `module` defined it under that name."""
    for part in name.split("."):
        scope = getattr(scope, "__dict__", {}).get(part)
    is_own = getattr(scope, "__qualname__", None) == name
    return scope if is_own and getattr(scope, "__module__", None) == module else None


class Namer:
    """A rank's `results.Naming`, which gives the keys under which a result holds definitions.

    A key is a uid and a name. For a class it also has the shape, and for a class of a local module
    the uid is empty and the module's name comes last.
    """

    def __init__(self, sent: dict[int, tuple[str, str]] | None = None) -> None:
        """Take a job's definitions, by address, as `sent`. A local launch names only classes."""
        self._sent = sent
        # The namer has given keys to these classes of the notebook.
        self.records: list[registry.Record] = []

    def __call__(self, obj: Any) -> tuple[str, ...] | None:
        known = self._sent.get(id(obj)) if self._sent else None
        if not issubclass(type(obj), type):
            return known
        if self._sent is None and (record := registry.find(obj)) and record.rooted:
            self.records.append(record)
            known = record.uid, record.name
        if known:
            return *known, shape_of(obj)
        home = sys.modules.get(module := str(obj.__module__))
        is_local = imports.is_local(home) and module.partition(".")[0] not in ("xspawn", "__main__")
        if is_local and _defined_in(home, module, obj.__qualname__) is obj:
            return "", obj.__qualname__, shape_of(obj), module
        return None


class ItemNamer(Namer):
    """The namer of a map's worker. It caches its keys, since many results have the same classes."""

    def __init__(self) -> None:
        super().__init__()
        self._keys = weakref.WeakKeyDictionary[type, tuple[str, ...] | None]()
        self._count_written = 0

    def __call__(self, obj: Any) -> tuple[str, ...] | None:
        if not issubclass(type(obj), type) or type(obj).__hash__ is None:
            return None
        if obj not in self._keys:
            self._keys[obj] = super().__call__(obj) or self._key_in_fork(obj)
        return self._keys[obj]

    def _key_in_fork(self, cls: type) -> tuple[str, ...] | None:
        """Return a key for a class that this fork has inherited without a record of it."""
        if cls.__module__ != "__main__" or not (
            inherited.is_fork() and kinds.is_found_by_name(cls)
        ):
            return None
        self.records.append(record := kinds.record_of(cls, CLASS))
        return record.uid, record.name, shape_of(cls)

    def keep_new_classes(self, folder: str) -> None:
        """Write the newly named classes into the job's folder, for a later kernel.

        On a full disk the results go without them.
        """
        if len(self.records) > self._count_written:
            new = self.records[self._count_written :]
            self._count_written = len(self.records)
            with contextlib.suppress(Exception):
                kept.write(new, Path(folder, DEFINITIONS), with_settings=False)


class Finder:
    """The `results.Finding` for a job's results.

    It prefers the very definition that was sent, then the notebook's definition of that name and
    shape, and then a copy from the job's folder.
    """

    def __init__(self, folder: _core.JobFolder) -> None:
        self._folder = folder
        self._private_modules: dict[str, types.ModuleType] = {}

    @functools.cached_property
    def _modules(self) -> list[Restoration]:
        """The job's extracted modules, restored as private copies."""
        folders = glob.glob(os.path.join(glob.escape(self._folder.path), DEFINITIONS, "xspawn_*"))
        folders += [
            os.path.join(self._folder.path, each) for each in self._folder.plan["command"][:1]
        ]
        return [kept.restore_copies(folder) for folder in folders]

    def _copy(self, uid: str, name: str) -> Any:
        for module in self._modules:
            if uid in module.manifest.definitions:
                return module.make(uid)
        raise LookupError(f"the notebook no longer has the {name} that this run had")

    def _stored_shape(self, uid: str, name: str) -> str:
        """Return the shape of the job's own copy of a class, or "" if that cannot be made.

        Older results need this, since their keys have no shapes.
        """
        try:
            return shape_of(self._copy(uid, name))
        except (ImportError, LookupError):
            return ""

    def _in_module(self, module: str, name: str, shape: str) -> object:
        """Return a local module's class: today's if it has the shape, or else the job's copy."""
        try:
            found = _defined_in(importlib.import_module(module), module, name)
        except ImportError:
            if not fixed.has_module(self._folder.path, module):
                raise
            found = None
        if isinstance(found, type) and shape_of(found) == shape:
            return found
        if not fixed.has_module(self._folder.path, module):
            raise LookupError(f"{module}.{name} has other fields than it had in this run")
        if module not in self._private_modules:
            self._private_modules[module] = fixed.private_copy(self._folder.path, module)
        return _defined_in(self._private_modules[module], module, name)

    def __call__(self, key: tuple[str, ...]) -> object:
        return self._find(*key)

    def _find(self, uid: str, name: str, shape: str = "", module: str = "") -> object:
        """Return the definition that a key names. `Namer` describes the parts of a key."""
        if module:
            return self._in_module(module, name, shape)
        if (record := registry.by_uid.get(uid)) and record.target() is not None:
            return record.target()
        found = _defined_in(sys.modules["__main__"], "__main__", name)
        if isinstance(found, type):
            shape = shape or self._stored_shape(uid, name)
            if shape not in ("", shape_of(found)):
                found = None
        return self._copy(uid, name) if found is None else found
