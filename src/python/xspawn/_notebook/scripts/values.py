"""A value by itself: as a literal, or in a file."""

import io
import math
import os
import pickle
import re
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from xspawn._transfer import kinds

_MOST_ITEMS, _LONGEST_LITERAL, _WIDTH = 200, 4000, 88
_SECRET_NAME = re.compile(
    r"(?i)(^|_)(token|secret|passw(or)?d|pwd|credentials?|(api|access|private)_?key)($|_)"
)
_SECRET_TEXT = re.compile(
    r"\b(hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pous]_\w{20,}|AKIA[0-9A-Z]{16}|xox[bp]-[\w-]{10,})"
)
_BRACKETS: dict[type, tuple[str, str]] = {
    list: ("[", "]"),
    tuple: ("(", ")"),
    dict: ("{", "}"),
    set: ("{", "}"),
    frozenset: ("frozenset({", "})"),
}


class Secrets:
    """Texts that must not be written, each with the variable that is to hold it."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.variables: dict[str, str] = {}
        named = [*os.environ.items(), *values.items()]
        named += [
            pair for v in values.values() if type(v) is dict and len(v) < 100 for pair in v.items()
        ]
        for name, value in named:
            if type(name) is str and type(value) is str and self._is_one(name, value):
                self.variables.setdefault(value, re.sub(r"\W", "_", name).upper())

    @staticmethod
    def _is_one(name: str, text: str) -> bool:
        if _SECRET_TEXT.fullmatch(text):
            return True
        is_password = "passw" in name.lower() and len(text) >= 4
        is_path = name.upper().endswith(("PWD", "FILE", "PATH", "DIR", "URL")) and "/" in text
        is_opaque = re.fullmatch(r"[\w./+=:~-]{8,}", text) and not re.fullmatch(
            r"[a-z_]{,12}", text
        )
        return bool(_SECRET_NAME.search(name) and (is_password or is_opaque) and not is_path)

    def find(self, data: str | bytes) -> str:
        """The variable of one that is in there; else empty."""
        for text, variable in self.variables.items():
            if text in data if isinstance(data, str) else text.encode(errors="replace") in data:
                return variable
        return "a token" if isinstance(data, str) and _SECRET_TEXT.search(data) else ""


def quoted(text: str | bytes) -> str:
    shown = repr(text)
    at = shown.index(shown[-1])
    return f'{shown[:at]}"{shown[at + 1 : -1]}"' if shown[-1] == "'" and '"' not in shown else shown


def literal(
    value: object, secrets: Secrets, read: Callable[[str], str], indent: int = 0
) -> str | None:
    """`read` gives the expression for a variable of the environment."""
    met: set[int] = set()

    def write(value: Any, indent: int, start: int) -> str:
        cls = type(value)
        if cls is str and value in secrets.variables:
            return read(secrets.variables[value])
        if cls in (str, bytes):
            if len(value) > _LONGEST_LITERAL or secrets.find(value):
                raise ValueError
            return quoted(value)
        if cls is float and not math.isfinite(value):
            return f'float("{value}")'
        if cls in (type(None), bool, int, float, range):
            return repr(value)
        if (
            cls not in _BRACKETS
            or len(value) > _MOST_ITEMS
            or (id(value) in met and cls not in (tuple, frozenset))
        ):
            raise ValueError
        met.add(id(value))
        if len(met) > _MOST_ITEMS:
            raise ValueError
        inner = indent + 4
        if cls is dict:
            keys = [write(key, inner, inner) for key in value]
            items = [
                f"{k}: {write(v, inner, inner + len(k) + 2)}"
                for k, v in zip(keys, value.values(), strict=True)
            ]
        else:
            items = [write(each, inner, inner) for each in value]
        if cls in (set, frozenset) and not items:
            return f"{cls.__name__}()"
        items = sorted(items) if cls in (set, frozenset) else items
        opening, closing = _BRACKETS[cls]
        line = opening + ", ".join(items) + "," * (cls is tuple and len(items) == 1) + closing
        if start + len(line) <= _WIDTH and "\n" not in line:
            return line
        return (
            opening
            + "".join(f"\n{' ' * inner}{each}," for each in items)
            + f"\n{' ' * indent}{closing}"
        )

    try:
        text = write(value, 0, indent)
    except (ValueError, RecursionError):
        return None
    return text if len(text) <= 2 * _LONGEST_LITERAL else None


@dataclass
class Saved:
    form: str  # "numpy", "torch", "pandas" or "pickle"
    data: bytes
    definitions: set[str]  # The notebook's, which loading it looks up.
    modules: set[str]
    has_views: bool

    @property
    def suffix(self) -> str:
        return {"numpy": ".npy", "torch": ".pt"}.get(self.form, ".pkl")


class _Nowhere:
    def write(self, data: object) -> None:
        pass


class _Survey(pickle.Pickler):
    def __init__(self) -> None:
        super().__init__(_Nowhere(), 5, buffer_callback=lambda buffer: False)
        self.definitions: set[str] = set()
        self.modules: set[str] = set()
        self.bases: list[object] = []

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        is_code = issubclass(cls, (type, types.FunctionType)) or kinds.kind_of(obj)
        module = str(getattr(obj, "__module__", "") if is_code else cls.__module__)
        self.modules.add(module)
        if module.partition(".")[0] in ("xspawn", "multiprocessing", "IPython") or cls is object:
            raise pickle.PicklingError(f"it holds a {cls.__name__}, which has no meaning in a file")
        if is_code and module == "__main__":
            self.definitions.add(obj.__qualname__.partition(".")[0])
        if module == "torch.storage" and not is_code:
            return tuple, ()
        if cls.__name__ == "ndarray":
            base = obj
            while type(base.base) is cls:
                base = base.base
            self.bases.append(base)
        return NotImplemented


def save(value: Any) -> Saved:
    """Raises whatever pickle does."""
    (survey := _Survey()).dump(value)
    stream, package = io.BytesIO(), type(value).__module__.partition(".")[0]
    if type(value).__name__ == "ndarray" and not value.dtype.hasobject:
        form = "numpy"
        sys.modules["numpy"].save(stream, value)
    elif any(module.partition(".")[0] == "torch" for module in survey.modules):
        form = "torch"
        sys.modules["torch"].save(value, stream)
    else:
        form = "pandas" if package == "pandas" and not survey.definitions else "pickle"
        pickle.dump(value, stream, 5)
    has_views = len({*map(id, survey.bases)}) < len(survey.bases)
    return Saved(form, stream.getvalue(), survey.definitions, survey.modules, has_views)
