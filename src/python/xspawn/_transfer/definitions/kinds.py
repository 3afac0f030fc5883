"""Which objects are definitions, and how most kinds are taken apart and rebuilt.

Classes are in model/classes.py, and the wrappers of functools in wrappers.py.
"""

import builtins
import contextvars
import functools
import importlib
import marshal
import sys
import types
import typing
import weakref
from collections.abc import Iterable
from typing import Any

from xspawn._base import imports, roles
from xspawn._stored import stored
from xspawn._transfer.definitions import set_literals, wrappers
from xspawn._transfer.definitions.attributes import WithAttributes, store
from xspawn._transfer.model import annotations, registry
from xspawn._transfer.model.classes import CLASS, class_with_dict, is_python_class, real_dict
from xspawn._transfer.model.registry import ABSENT, Kind, Recipe, Record
from xspawn._transfer.values import library_objects, reducers


@stored
def _new_namespace(name: str) -> dict[str, object]:
    return {"__name__": name, "__builtins__": builtins}


modules_put: dict[str, None] = {}  # A cell has itself put these names into sys.modules.
# This maps the address of each rebuilt module's globals to the module.
_modules: dict[int, types.ModuleType] = {}


@stored
def _new_module_scope(name: str) -> dict[str, object]:
    """Make an empty module, and return its globals."""
    module = types.ModuleType(name)
    _modules[id(vars(module))] = module
    return vars(module)


@stored
def _module_with(scope: dict[str, object]) -> types.ModuleType:
    """Return the module that `_new_module_scope` made for these globals."""
    return _modules[id(scope)]


def reduce_made_module(module: types.ModuleType) -> reducers.Reduced:
    """Reduce a module that cannot be imported. Its globals travel as a namespace."""
    return _module_with, (namespace_record(vars(module)),)


class _Namespace(Kind):
    """The notebook's globals, or those of a script, of exec or of a module made by hand."""

    def recipe(self, obj: dict[str, object]) -> Recipe:
        if "__spec__" in obj and obj.get("__name__") not in ("__main__", None):
            return _new_module_scope, (obj.get("__name__"),)
        return _new_namespace, (obj.get("__name__"),)

    def names(self, obj: dict[str, object]) -> None:
        return None

    def read(self, obj: dict[str, object], name: str) -> object:
        return obj.get(name, ABSENT)

    def write(self, obj: dict[str, object], name: str, value: object) -> None:
        store(obj, name, value)

    def title(self, record: Record, name: str) -> str:
        return name


class _Start(_Namespace):
    """The kind of a namespace whose one binding is a process that is being started."""

    volatile = True

    def is_argument(self, name: str) -> bool:
        return True

    def title(self, record: Record, name: str) -> str:
        return "an argument"


class _FreeVariable(Kind):
    """The kind of a closure's cell.

    Its one binding is "content". If the content is a class's attribute dict, the binding is "class"
    instead, and holds that class.
    """

    def recipe(self, obj: types.CellType) -> Recipe:
        return _new_variable, ()

    def names(self, obj: types.CellType) -> Iterable[str]:
        return ("class",) if self.read(obj, "class") is not None else ("content",)

    def read(self, obj: types.CellType, name: str) -> object:
        try:
            content = obj.cell_contents
        except ValueError:
            content = ABSENT
        return class_with_dict(content) if name == "class" else content

    def write(self, obj: types.CellType, name: str, value: object) -> None:
        if name == "class" and isinstance(value, type):
            value = real_dict(value)
        obj.cell_contents = value
        if value is ABSENT:
            del obj.cell_contents

    def title(self, record: Record, name: str) -> str:
        return record.name


@stored
def _new_variable() -> types.CellType:
    return types.CellType()


class Closures:
    """A weak reference to a closure's cell, by way of the functions that use the cell.

    Python offers no weak reference to a cell itself.
    """

    def __init__(self, variable: types.CellType) -> None:
        self._until_used: types.CellType | None = variable
        self._users: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def add(self, function: types.FunctionType, index: int) -> None:
        """Note that a function has the cell at this index of its closure."""
        self._users[function] = index
        self._until_used = None

    def __call__(self) -> types.CellType | None:
        for function, index in self._users.items():
            return typing.cast(types.CellType, function.__closure__[index])
        return self._until_used


@stored
def _new_function(
    code: bytes | types.CodeType,
    scope: dict[str, object] | str,
    variables: tuple[types.CellType, ...],
    *titles: str,
) -> types.FunctionType:
    """Make a function's skeleton.

    `code` may be marshalled. `scope` is its globals, or the name of the module that has them.
    `titles` are its name, qualified name, module and docstring.
    """
    if isinstance(scope, str):
        scope = vars(importlib.import_module(scope))
    loaded = marshal.loads(code) if isinstance(code, bytes) else code
    function = types.FunctionType(loaded, scope, closure=variables or None)
    function.__name__, function.__qualname__, function.__module__, function.__doc__ = titles
    return function


class _Function(WithAttributes):
    """The kind of a function. Its bindings are its defaults, annotations and attributes."""

    slots: tuple[str, ...] = (
        "__defaults__",
        "__kwdefaults__",
        "__annotations__",
        "__type_params__",
    )
    slots += ("__annotate__",) if annotations.ARE_LAZY else ()

    def recipe(self, obj: types.FunctionType) -> Recipe:
        scope = module_of(obj.__globals__) or namespace_record(obj.__globals__)
        titles = obj.__name__, obj.__qualname__, obj.__module__, obj.__doc__
        variables = tuple(record_of(obj, self).variables)
        return _new_function, (set_literals.pack_code(obj.__code__), scope, variables, *titles)

    def names(self, obj: types.FunctionType) -> list[str]:
        filled = [name for name in self.slots if self.read(obj, name)]
        return filled + [name for name in vars(obj) if name not in self.slots]

    def read(self, obj: types.FunctionType, name: str) -> object:
        if name not in self.slots:
            return super().read(obj, name)
        if name == "__annotations__":
            return annotations.evaluated(obj)
        # Setting `__annotate__` clears `__annotations__` and the reverse, so only one is sent.
        if name == "__annotate__" and annotations.evaluated(obj) is not None:
            return None
        return getattr(obj, name, None)

    def write(self, obj: types.FunctionType, name: str, value: object) -> None:
        if name not in self.slots:
            super().write(obj, name, value)
        elif value is not ABSENT:
            setattr(obj, name, value)
        elif name != "__type_params__" and self.read(obj, name):
            setattr(obj, name, None)


@stored
def _new_type_form(
    form: object, module: str, args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    # TypeVar and its like take their `__module__` from the globals of their caller.
    return eval("form(*args, **kwargs)", {"__name__": module, **locals()})


class _TypeForm(Kind):
    """The kind of a TypeVar, a NewType and their like, which pickle would look up by name."""

    def recipe(self, obj: Any) -> Recipe:
        args = [obj.__name__, *getattr(obj, "__constraints__", ())]
        args += [
            getattr(obj, name) for name in ("__supertype__", "__value__") if hasattr(obj, name)
        ]
        options = ("bound", "covariant", "contravariant", "infer_variance", "type_params")
        kwargs = {name: value for name in options if (value := getattr(obj, f"__{name}__", None))}
        if hasattr(obj, "has_default") and obj.has_default():
            kwargs["default"] = obj.__default__
        return _new_type_form, (type(obj), obj.__module__, tuple(args), kwargs)


# For each rebuilt alias, the globals in which it looks up its value.
_alias_values: dict[object, dict[str, object]] = {}


@stored
def _new_alias(name: str, module: str) -> object:
    """Make a `type` alias whose value is looked up when it is first used."""
    scope: dict[str, object] = {"__name__": module}
    exec(f"type {name} = __value__", scope)
    _alias_values[scope[name]] = scope
    return scope[name]


class _Alias(Kind):
    """The kind of a `type` statement without parameters, whose value may refer to itself."""

    def recipe(self, obj: Any) -> Recipe:
        return _new_alias, (obj.__name__, obj.__module__)

    def names(self, obj: Any) -> Iterable[str]:
        try:
            return () if obj.__value__ is ABSENT else ("__value__",)
        except NameError:
            return ()

    def read(self, obj: Any, name: str) -> object:
        return obj.__value__

    def write(self, obj: object, name: str, value: object) -> None:
        store(_alias_values[obj], name, value)


@stored
def _new_context_variable(name: str, *default: object) -> contextvars.ContextVar[object]:
    """Make a context variable. `default` is empty if the variable has none."""
    if default:
        return contextvars.ContextVar(name, default=default[0])
    return contextvars.ContextVar(name)


class _ContextVariable(Kind):
    """The kind of a context variable. Its one binding is its value in the current context."""

    def recipe(self, obj: contextvars.ContextVar[object]) -> Recipe:
        try:
            return _new_context_variable, (obj.name, contextvars.Context().run(obj.get))
        except LookupError:
            return _new_context_variable, (obj.name,)

    def names(self, obj: contextvars.ContextVar[object]) -> Iterable[str]:
        return () if obj.get(ABSENT) is ABSENT else ("value",)

    def read(self, obj: contextvars.ContextVar[object], name: str) -> object:
        return obj.get(ABSENT)

    def write(self, obj: contextvars.ContextVar[object], name: str, value: object) -> None:
        if value is not ABSENT:
            _first_tokens.setdefault(obj, obj.set(value))
        elif obj in _first_tokens:
            obj.reset(_first_tokens.pop(obj))


# Only the token of a variable's first `set` can make the variable unset again.
_first_tokens: dict[object, contextvars.Token[object]] = {}


class _Sentinel(Kind):
    """The kind of a bare `object()`, which has nothing but its identity."""

    def recipe(self, obj: object) -> Recipe:
        return object, ()


NAMESPACE = _Namespace()
FREE_VARIABLE = _FreeVariable()
FUNCTION = _Function()
SENTINEL = _Sentinel()
START = _Start()
CACHED = wrappers.Cached()
_DISPATCHER = wrappers.Dispatcher()
_TYPE_FORM = _TypeForm()
_ALIAS = _Alias()
_CONTEXT_VARIABLE = _ContextVariable()
# Manifests store these names.
BY_NAME: dict[str, Kind] = {
    "_Namespace": NAMESPACE,
    "_Cell": FREE_VARIABLE,
    "_Function": FUNCTION,
    "_Class": CLASS,
    "_Sentinel": SENTINEL,
    "_Cached": CACHED,
    "_Dispatcher": _DISPATCHER,
    "_TypeForm": _TYPE_FORM,
    "_Alias": _ALIAS,
    "_ContextVariable": _CONTEXT_VARIABLE,
    "_Start": START,
}
NAMES = {kind: name for name, kind in BY_NAME.items()}
_DISPATCHER_CODE = functools.singledispatch(id).__code__  # type: ignore[attr-defined]
# pickle looks the instances of these types up by name, as it does functions.
_FOUND_BY_NAME: dict[type, Kind] = {
    type(functools.lru_cache(id)): CACHED,
    **{
        getattr(typing, name): _TYPE_FORM
        for name in ("TypeVar", "ParamSpec", "TypeVarTuple", "NewType", "TypeAliasType")
        if hasattr(typing, name)
    },
}


def module_of(scope: dict[str, Any]) -> str | None:
    """Return the name of the importable module that has these globals, or None."""
    name = scope.get("__name__")
    if not isinstance(name, str) or name == "__main__" or "__file__" not in scope:
        return name if name in sys.builtin_module_names else None
    return name if getattr(sys.modules.get(name), "__dict__", None) is scope else None


def name_of(obj: object) -> str:
    name = obj.name if type(obj) is contextvars.ContextVar else getattr(obj, "__qualname__", None)
    return str(name or getattr(obj, "__name__", "object()"))


def is_found_by_name(obj: object) -> bool:
    """Tell whether plain pickle could find an object by its name in this process."""
    try:
        module, path = sys.modules[obj.__module__], name_of(obj).split(".")
        first = vars(module)[path[0]] if obj.__module__ == "__main__" else getattr(module, path[0])
        return functools.reduce(getattr, path[1:], first) is obj
    except (KeyError, AttributeError, TypeError):
        return False


def is_made(module: object) -> bool:
    """Tell whether a cell has made this module by hand, and put it in sys.modules."""
    is_put = any(sys.modules.get(name) is module for name in modules_put)
    return is_put and not (imports.file_of(module) or getattr(module, "__spec__", None))


def _is_importable(obj: object) -> bool:
    """Tell whether another process gets this very definition by importing its name."""
    module = getattr(obj, "__module__", None)
    if module == "__main__" or not is_found_by_name(obj) or is_made(sys.modules[str(module)]):
        return False
    if not library_objects.replaced:
        return True
    # A class that has taken its namesake's place is sent, and what it defines is sent with it.
    name = name_of(obj)
    outer, _, _ = name.partition(".")
    is_in_replaced = (module, outer) in library_objects.replaced and _is_defined_as(module, outer)
    return not is_in_replaced and (module, name) not in library_objects.replaced


def _is_defined_as(module: str | None, name: str) -> bool:
    """Tell whether a module's global is a definition that has that very module and name."""
    found = getattr(sys.modules[str(module)], name)
    return getattr(found, "__module__", None) == module and name_of(found) == name


def kind_of(obj: Any) -> Kind | None:
    """Return the kind of a definition that another process cannot import, or else None."""
    if type(obj) is types.FunctionType:
        # A cell's wrapper that was put in a module has a library's name, but the cell's globals.
        if _is_importable(obj) and obj.__globals__.get("__name__") != "__main__":
            return None
        return _DISPATCHER if obj.__code__ is _DISPATCHER_CODE else FUNCTION
    if issubclass(type(obj), type):
        return CLASS if not _is_importable(obj) and is_python_class(obj) else None
    if type(obj) is contextvars.ContextVar:
        return None if library_objects.reduce_singleton(obj) else _CONTEXT_VARIABLE
    kind = _FOUND_BY_NAME.get(type(obj))
    if kind is None or _is_importable(obj):
        return None
    return _ALIAS if type(obj).__name__ == "TypeAliasType" and not obj.__type_params__ else kind


def namespace_record(scope: dict[str, object]) -> Record:
    """Return the record of a dict of globals, and make one if there is none."""
    return registry.find(scope) or registry.add(scope, NAMESPACE, "globals")


def enter(obj: Any, kind: Kind, name: str, uid: str | None = None) -> Record:
    """Record a definition that is new to this process, with its free variables."""
    target = Closures(obj) if kind is FREE_VARIABLE else None
    record = registry.add(obj, kind, name, uid, target)
    if kind is FUNCTION:
        record.code = obj.__code__
        for index, variable in enumerate(obj.__closure__ or ()):
            shared = registry.find(variable) or enter(
                variable, FREE_VARIABLE, obj.__code__.co_freevars[index]
            )
            typing.cast(Closures, shared.target).add(obj, index)
            record.variables.append(shared)
    return record


def record_of(obj: Any, kind: Kind) -> Record:
    """Return the record of a definition, and make one if there is none."""
    record = registry.find(obj)
    # A function whose code was replaced, as by %autoreload, counts as a new one.
    if record is None or (kind is FUNCTION and record.code is not obj.__code__):
        record = enter(obj, kind, name_of(obj))
        if roles.is_host() and (kind is CLASS or is_found_by_name(obj)):
            record.rooted = True
    return record


# By a function's file and line in an extracted module, the file of its cell.
cell_files: dict[tuple[str, int], str] = {}


def relocate(code: types.CodeType, file: str, shift: int) -> types.CodeType:
    """Point code, and the code inside it, at its text in an extracted module."""
    constants = tuple(
        relocate(item, file, shift) if isinstance(item, types.CodeType) else item
        for item in code.co_consts
    )
    first = code.co_firstlineno + shift
    cell_files[file, first] = code.co_filename
    return code.replace(co_filename=file, co_firstlineno=first, co_consts=constants)
