"""A failed worker's local variables, for `%xspawn debug`.

They are described without running the user's own code and without waiting for a device: either
could hang a process that has just failed.
"""

import enum
import itertools
import reprlib
from collections.abc import Callable
from types import FrameType
from typing import Any

from xspawn._base import roles, secrets

_MOST_NAMES, _MOST_ITEMS, _WIDEST = 60, 8, 200
_LONGEST_SEARCHED = 10_000  # Longer strings and dicts are not searched for secrets.
# The `repr` of these packages' plain values is safe to call.
_HARMLESS = ("builtins", "pathlib", "datetime", "decimal", "fractions")


def _unless_secret(name: object, value: Any) -> object:
    """Return the value, or a mask if its name or its text marks it as a secret."""
    if type(name) is not str or type(value) not in (str, bytes) or len(value) > _LONGEST_SEARCHED:
        return value
    text = value if type(value) is str else value.decode(errors="replace")
    return secrets.MASK if secrets.is_secret(name, text) else value


class _Brief(reprlib.Repr):
    """A short `repr` that masks secrets and calls none of the user's methods."""

    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxstring, self.maxother = 2, 80, 80

    def repr_str(self, value: str, level: int) -> str:
        # The masking comes first, since a secret without its middle would not be recognised.
        if len(value) < _LONGEST_SEARCHED:
            value = secrets.mask(value, secrets.of_environment())
        return super().repr_str(value, level)

    def repr_dict(self, value: dict[object, object], level: int) -> str:
        if dict.__len__(value) < _LONGEST_SEARCHED:
            value = {key: _unless_secret(key, item) for key, item in dict.items(value)}
        return super().repr_dict(value, level)

    def repr_instance(self, value: Any, level: int) -> str:
        cls = type(value)
        package = str(cls.__module__).partition(".")[0]
        if package in ("numpy", "torch", "pandas") and hasattr(cls, "shape"):
            return _array(value)
        if cls in (bytes, bytearray):
            return f"{value[:40]!r}..." if len(value) > 40 else repr(value)
        is_plain = not hasattr(cls, "__len__") and not issubclass(cls, BaseException)
        if cls is range or issubclass(cls, enum.Enum) or (package in _HARMLESS and is_plain):
            return super().repr_instance(value, level)
        for container in (dict, list, tuple):
            if issubclass(cls, container):
                method: Callable[[object, int], str] = getattr(self, f"repr_{container.__name__}")
                return f"{cls.__name__} {method(value, level)}"
        fields = object.__getattribute__(value, "__dict__") if cls.__dictoffset__ else {}
        public = [(k, _unless_secret(k, v)) for k, v in fields.items() if not k.startswith("_")]
        if package != "__main__" or level <= 0 or not public:
            return f"<{cls.__name__}>"
        shown = [f"{name}={self.repr1(item, level - 1)}" for name, item in public[:_MOST_ITEMS]]
        if len(public) > _MOST_ITEMS:
            shown.append("...")
        return f"{cls.__name__}({', '.join(shown)})"


def _array(value: Any) -> str:
    """Describe an array by its type, shape, dtype and device, with its values if it is tiny."""
    shape, device = tuple(value.shape), str(getattr(value, "device", "cpu"))
    kind = str(getattr(value, "dtype", ""))
    words = [type(value).__name__, str(shape), kind]
    if device != "cpu":
        words.append(device)
    text = " ".join(word for word in words if word)
    is_small = len(shape) < 2 and sum(shape) <= _MOST_ITEMS
    if device == "cpu" and is_small and kind not in ("", "object"):
        return f"{text} {value.tolist()}" if shape else f"{value.tolist()} ({kind})"
    return text


def describe(value: object) -> str:
    """Return a short description of any value on one line, without ever raising an Exception."""
    try:
        return " ".join(_Brief().repr(value).splitlines())[:_WIDEST]
    except Exception:
        return f"<{type(value).__name__}>"


def locals_of(frame: FrameType) -> list[tuple[str, str]]:
    """Return the names and descriptions of a frame's locals. xspawn's own frames have none."""
    is_own = frame.f_code.co_filename.startswith(roles.program(""))
    if is_own or frame.f_locals is frame.f_globals:
        return []
    names = itertools.islice(frame.f_locals.items(), _MOST_NAMES)
    return [(str(name), describe(_unless_secret(name, value))) for name, value in names]
