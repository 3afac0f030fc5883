"""A run's parameters: its arguments, and the small plain globals that its function reaches.

They are stored in the job's manifest as pairs of a name and a JSON value. Containers of settings
are flattened, so an object in that JSON is always a tag: {"tuple": [...]} or {"float": "nan"}.
"""

import argparse
import contextlib
import enum
import functools
import inspect
import math
import pathlib
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from xspawn import _core
from xspawn._base import imports, secrets
from xspawn._transfer.model.classes import own_attributes
from xspawn._workers import local_variables

_MOST_PARAMETERS = 500
_MOST_FIELDS = 200  # A container with more entries is data, and not settings.
_MOST_ITEMS = 16  # A longer list or tuple is not a plain value.
_LONGEST_TEXT = 200
_DEEPEST = 5  # Containers of settings are flattened to this depth.
Stored = list[tuple[str, object]]  # Each pair is a name and its encoded value.


class _NotPlain(Exception):
    """The value is data or an object, and no setting."""


def _package_of(value: object) -> str:
    return str(type(value).__module__).partition(".")[0]


def _is_users_class(cls: type) -> bool:
    return imports.is_users_module(str(cls.__module__))


def _encode(value: Any, depth: int = 0) -> object:
    """Return the JSON form of a plain value, or raise _NotPlain."""
    cls = type(value)
    if issubclass(cls, enum.Enum):
        return f"{cls.__name__}.{value._name_}"
    if _package_of(value) == "numpy" and cls.__name__ != "ndarray" and hasattr(cls, "item"):
        value = value.item()
        cls = type(value)
    if value is None or cls is bool or (cls is int and abs(value) < 2**63):
        return value
    if cls is int and value.bit_length() <= 512:
        return {"int": str(value)}
    if cls is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    is_torchs = _package_of(value) == "torch" and cls.__name__ in ("dtype", "device")
    if (cls is str or is_torchs or issubclass(cls, pathlib.PurePath)) and (
        len(text := str(value)) <= _LONGEST_TEXT
    ):
        return text.encode(errors="replace").decode()
    if cls in (list, tuple) and len(value) <= _MOST_ITEMS and depth < 2:
        items = [_encode(item, depth + 1) for item in value]
        return items if cls is list else {"tuple": items}
    raise _NotPlain


def _decode(value: object) -> object:
    if type(value) is list:
        return [_decode(item) for item in value]
    if type(value) is not dict:
        return value
    if "int" in value:
        return int(value["int"])
    if "tuple" in value:
        return tuple(map(_decode, value["tuple"]))
    return float(value["float"])


def _class_settings(cls: type) -> dict[str, object]:
    """Return the attributes of a class such as `class CFG: lr = 0.1`, without its methods."""
    found: dict[str, object] = {}
    for base in reversed(cls.__mro__[:-1]):  # The slice leaves out `object`.
        found.update(vars(base))
    return {name: value for name, value in found.items() if not hasattr(type(value), "__get__")}


def _fields_of(value: Any) -> Mapping[Any, object] | None:
    """Return the entries of a container of settings, or None if the value is something else."""
    cls = type(value)
    if issubclass(cls, dict):
        return dict(dict.items(value)) if dict.__len__(value) <= _MOST_FIELDS else None
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return dict(zip(cls._fields, value, strict=False))
    if cls is functools.partial:
        return {"func": value.func, **dict(enumerate(value.args)), **value.keywords}
    if hasattr(cls, "__dataclass_fields__"):
        return {name: getattr(value, name, None) for name in cls.__dataclass_fields__}
    if hasattr(cls, "__pydantic_fields__") or cls in (types.SimpleNamespace, argparse.Namespace):
        return own_attributes(value)
    if cls is type and _is_users_class(value) and value.__init__ is object.__init__:
        return None if issubclass(value, tuple) else _class_settings(value)
    if all(map(_is_users_class, cls.__mro__[:-1])) and cls is not object and not callable(value):
        return {**_class_settings(cls), **own_attributes(value)}
    return None


def _summary(value: Any) -> str:
    """Return a short description of an argument that is not plain, such as "<list of 500>"."""
    is_function = type(value) in (types.FunctionType, types.BuiltinFunctionType)
    if is_function or issubclass(type(value), type):
        return str(value.__qualname__)
    if hasattr(type(value), "shape"):
        return local_variables.describe(value)
    size = f" of {len(value)}" if type(value) in (str, bytes, list, tuple, dict, set) else ""
    return f"<{type(value).__name__}{size}>"


def _flatten(name: str, value: object, is_argument: bool, depth: int = 0) -> Stored:
    """Return the parameters that a value stands for, with dotted names for a container's.

    A part that is not plain is summarised if it is in an argument, and left out if in a global.
    """
    with contextlib.suppress(_NotPlain):
        return [(name, _encode(value))]
    if depth < _DEEPEST and (fields := _fields_of(value)):
        found: Stored = []
        for key, item in list(fields.items()):
            if type(key) in (str, int) and not str(key).startswith("_"):
                found += _flatten(f"{name}.{key}", item, is_argument, depth + 1)
            if len(found) > _MOST_FIELDS:
                break
        else:
            if found:
                return found
    return [(name, _summary(value))] if is_argument else []


def _arguments(
    function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> dict[str, object]:
    """Return a call's arguments by parameter, with the defaults and the user's `self`."""
    while type(function) is functools.partial:
        args, kwargs = (*function.args, *args), {**function.keywords, **kwargs}
        function = function.func
    try:
        bound = inspect.signature(function).bind(*args, **kwargs)
    # The function has no signature, or the arguments do not fit, which the ranks will report.
    except (TypeError, ValueError):
        return {**{f"args.{at}": value for at, value in enumerate(args)}, **kwargs}
    bound.apply_defaults()
    found: dict[str, object] = {}
    owner = function.__self__ if type(function) is types.MethodType else function
    if _is_users_class(type(owner)):
        found["self"] = own_attributes(owner)
    for name, value in bound.arguments.items():
        kind = bound.signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_POSITIONAL:
            found.update((f"{name}.{at}", item) for at, item in enumerate(value))
        elif kind is inspect.Parameter.VAR_KEYWORD:
            found.update(value)
        else:
            found[name] = value
    return found


def _read_by(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    """Yield the free variables, globals and local modules' attributes that a function names."""
    code, scope = function.__code__, function.__globals__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable is not bound.
            yield name, cell.cell_contents
    if not imports.is_users(scope):
        return
    mentions, home = _core.Mentions(code), scope.get("__name__")
    for name in sorted(mentions.globals & scope.keys()):
        if imports.is_local(value := scope[name]) and type(value) is types.ModuleType:
            for attribute in sorted(mentions.attributes & vars(value).keys()):
                yield f"{value.__name__}.{attribute}", vars(value)[attribute]
        else:
            yield name if home == "__main__" else f"{home}.{name}", value


def _code_in(value: Any) -> list[object]:
    """Return what may lead from this value to more of the user's functions."""
    cls = type(value)
    if cls in (types.MethodType, classmethod, staticmethod):
        return [value.__func__, getattr(value, "__self__", None)]
    if cls is property:
        return [value.fget]
    if cls is functools.partial:
        return [value.func]
    if cls in (list, tuple, dict):
        if len(value) > _MOST_FIELDS:
            return []
        return list(value.values() if cls is dict else value)
    if issubclass(cls, type):
        return [*vars(value).values(), *value.__bases__] if _is_users_class(value) else []
    return [cls, own_attributes(value).get("__wrapped__")]


def _reached(roots: list[object]) -> Iterator[tuple[str, object]]:
    """Yield the variables that the user's functions read, from `roots` on. `roots` grows."""
    seen = {id(root) for root in roots}
    for value in roots:
        further: list[object]
        if type(value) is types.FunctionType:
            read = list(_read_by(value))
            if imports.is_users(value.__globals__) and value.__code__.co_filename != "<string>":
                for name, item in read:
                    if not name.rpartition(".")[2].startswith("__"):
                        yield name, item
            further = [item for _, item in read]
        else:
            further = _code_in(value)
        for item in further:
            if id(item) not in seen:
                seen.add(id(item))
                roots.append(item)


@functools.lru_cache(maxsize=1)
def _secrets_among(variables: frozenset[tuple[str, str]]) -> Mapping[str, str]:
    """Return the environment's secrets. `variables` is only the key of the cache.

    The search takes milliseconds, and the environment seldom changes between launches.
    """
    return secrets.of_environment()


def _masked(name: str, value: object, known: Mapping[str, str]) -> object:
    """Return an encoded value with its secrets masked."""
    if type(value) is str:
        is_secret = secrets.is_secret(name.rpartition(".")[2], value)
        return secrets.MASK if is_secret else secrets.mask(value, known)
    if type(value) is list:
        return [_masked(name, item, known) for item in value]
    if type(value) is dict and "tuple" in value:
        return {"tuple": _masked(name, value["tuple"], known)}
    return value


def of_call(
    function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> Stored:
    """Return the parameters as they are now, with secrets masked."""
    found: dict[str, object] = {}
    arguments: dict[str, object] = {}
    # No launch fails for the sake of its description.
    with contextlib.suppress(Exception):
        arguments = _arguments(function, args, kwargs)
    for name, value in arguments.items():
        with contextlib.suppress(Exception):
            found.update(_flatten(name, value, is_argument=True))
    with contextlib.suppress(Exception):
        for name, value in _reached([function, *arguments.values()]):
            if len(found) >= _MOST_PARAMETERS:
                break
            if name not in arguments or arguments[name] is not value:
                title = f"{name} (global)" if name in arguments else name
                found.update(_flatten(title, value, is_argument=False))
    known = _secrets_among(frozenset(_core.environment().items()))
    return [
        (name.encode(errors="replace").decode(), _masked(name.removesuffix(" (global)"), v, known))
        for name, v in found.items()
    ]


class ItemParameters:
    """A describer of a map's items, each as though it were the argument of a launch."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._name = "item"
        marker = object()  # Binding this marker shows which parameter takes the item.
        with contextlib.suppress(Exception):
            arguments = _arguments(function, [marker], {})
            self._name = next(name for name, value in arguments.items() if value is marker)
        self._known = _secrets_among(frozenset(_core.environment().items()))

    def of(self, item: object) -> Stored:
        if type(item) is int and abs(item) < 2**63:
            return [(self._name, item)]
        try:
            found = _flatten(self._name, item, is_argument=True)
        except Exception:  # A map must not fail because its parameters cannot be described.
            return []
        return [(name, _masked(name, value, self._known)) for name, value in found]


def decode(stored: Stored) -> dict[str, object]:
    return {name: _decode(value) for name, value in stored}
