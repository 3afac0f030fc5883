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

from xspawn._base import roles

_MOST_NAMES, _MOST_ITEMS, _WIDEST = 60, 8, 200
_HARMLESS = ("builtins", "pathlib", "datetime", "decimal", "fractions")


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxstring, self.maxother = 2, 80, 80

    def repr_instance(self, value: Any, level: int) -> str:
        cls = type(value)
        package = str(cls.__module__).partition(".")[0]
        if package in ("numpy", "torch", "pandas") and hasattr(cls, "shape"):
            return _array(value)
        if cls in (bytes, bytearray):
            return repr(value[:40]) + "..." * (len(value) > 40)
        is_plain = not hasattr(cls, "__len__") and not issubclass(cls, BaseException)
        if cls is range or issubclass(cls, enum.Enum) or (package in _HARMLESS and is_plain):
            return super().repr_instance(value, level)
        for container in (dict, list, tuple):
            if issubclass(cls, container):
                method: Callable[[Any, int], str] = getattr(self, f"repr_{container.__name__}")
                return f"{cls.__name__} {method(value, level)}"
        fields = object.__getattribute__(value, "__dict__") if cls.__dictoffset__ else {}
        public = [item for item in fields.items() if not item[0].startswith("_")]
        if package != "__main__" or level <= 0 or not public:
            return f"<{cls.__name__}>"
        shown = (f"{name}={self.repr1(item, level - 1)}" for name, item in public[:_MOST_ITEMS])
        return f"{cls.__name__}({', '.join(shown)}{', ...' * (len(public) > _MOST_ITEMS)})"


def _array(value: Any) -> str:
    shape, device = tuple(value.shape), str(getattr(value, "device", "cpu"))
    kind = str(getattr(value, "dtype", ""))
    text = " ".join(
        filter(None, [type(value).__name__, str(shape), kind, device * (device != "cpu")])
    )
    is_small = len(shape) < 2 and sum(shape) <= _MOST_ITEMS
    if device == "cpu" and is_small and kind not in ("", "object"):
        return f"{text} {value.tolist()}" if shape else f"{value.tolist()} ({kind})"
    return text


def describe(value: object) -> str:
    try:
        return " ".join(_Brief().repr(value).splitlines())[:_WIDEST]
    except Exception:
        return f"<{type(value).__name__}>"


def locals_of(frame: FrameType) -> list[tuple[str, str]]:
    is_own = frame.f_code.co_filename.startswith(roles.program(""))
    if is_own or frame.f_locals is frame.f_globals:
        return []
    names = itertools.islice(frame.f_locals.items(), _MOST_NAMES)
    return [(str(name), describe(value)) for name, value in names]
