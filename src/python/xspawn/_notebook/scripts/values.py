"""Writing a value without its statements: as a literal, or into a file."""

import io
import math
import operator
import pickle
import sys
import types
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from xspawn._notebook.scripts import closures
from xspawn._notebook.scripts.secret_texts import Secrets

if TYPE_CHECKING:
    import numpy
    import torch

OS = "\0"  # In a literal, this stands for the script's name of the module `os`.
_MOST_ITEMS, _LONGEST_LITERAL, _WIDTH = 200, 4000, 88
_BRACKETS: dict[type, tuple[str, str]] = {
    list: ("[", "]"),
    tuple: ("(", ")"),
    dict: ("{", "}"),
    set: ("{", "}"),
    frozenset: ("frozenset({", "})"),
}


def quoted(text: str | bytes) -> str:
    """Return the literal for a text, in double quotes where they need no escapes."""
    shown = repr(text)
    if '"' in shown:
        return shown
    prefix, _, rest = shown.partition("'")  # The prefix of bytes is "b".
    return f'{prefix}"{rest[:-1]}"'


class Literal(NamedTuple):
    text: str
    variables: dict[str, str]  # The literal reads these secrets from the environment.


class _LiteralWriter:
    """A writer of one literal. Its methods raise ValueError for a value that has none."""

    def __init__(self, secrets: Secrets | None) -> None:
        self.variables: dict[str, str] = {}
        self._secrets = secrets
        self._met: set[int] = set()

    def _terms(self, text: str) -> list[str]:
        """Return expressions whose sum is the text, with each secret read from a variable."""
        found = self._secrets.in_text(text) if self._secrets else []
        if not found:
            return [quoted(text)] if text else []
        known, secret = found[0]
        if not secret.variable:
            raise ValueError
        self.variables[secret.variable] = known
        before, _, after = text.partition(known)
        reading = f"{OS}.environ[{quoted(secret.variable)}]"
        return [*self._terms(before), reading, *self._terms(after)]

    def _text(self, value: str | bytes) -> str:
        if len(value) > _LONGEST_LITERAL:
            raise ValueError
        if isinstance(value, str):
            return " + ".join(self._terms(value)) or '""'
        if not (self._secrets and self._secrets.in_text(value.decode(errors="surrogateescape"))):
            return quoted(value)
        terms = self._terms(value.decode())
        return f"{terms[0]}.encode()" if len(terms) == 1 else f"({' + '.join(terms)}).encode()"

    def write(self, value: Any, indent: int, column: int) -> str:
        """Return a value's text, which starts at `column` in a line with this indentation."""
        cls = type(value)
        if cls in (str, bytes):
            return self._text(value)
        if cls is float and not math.isfinite(value):
            return f'float("{value}")'
        if cls in (type(None), bool, int, float, range):
            return repr(value)
        is_shared = id(value) in self._met and cls not in (tuple, frozenset)
        self._met.add(id(value))
        if cls not in _BRACKETS or is_shared or max(len(value), len(self._met)) > _MOST_ITEMS:
            raise ValueError
        inner = indent + 4
        items = []
        for each in value:
            items.append(item := self.write(each, inner, inner))
            if cls is dict:
                items[-1] += ": " + self.write(value[each], inner, inner + len(item) + 2)
        if cls in (set, frozenset):
            if not items:
                return f"{cls.__name__}()"
            items.sort()
        opening, closing = _BRACKETS[cls]
        comma = "," if cls is tuple and len(items) == 1 else ""
        line = opening + ", ".join(items) + comma + closing
        if column + len(line) <= _WIDTH and "\n" not in line:
            return line
        rows = "".join(f"\n{' ' * inner}{each}," for each in items)
        return f"{opening}{rows}\n{' ' * indent}{closing}"


def literal(value: object, secrets: Secrets | None, column: int = 0) -> Literal | None:
    """Return the value as Python's text that starts in this column, if it is plain and small."""
    writer = _LiteralWriter(secrets)
    try:
        text = writer.write(value, 0, column)
    except (ValueError, RecursionError):
        return None
    return Literal(text, writer.variables) if len(text) <= 2 * _LONGEST_LITERAL else None


def is_plain(value: object) -> bool:
    """Tell whether a value can be written as a literal."""
    return literal(value, None) is not None


@dataclass
class Saved:
    """The content of a file for a value, and what loading it needs."""

    form: str  # "numpy", "torch", "pandas" or "pickle"
    data: bytes
    definitions: set[str]  # Loading the file looks up these definitions of the notebook.
    modules: set[str]

    @property
    def suffix(self) -> str:
        return {"numpy": ".npy", "torch": ".pt"}.get(self.form, ".pkl")


class _Nowhere:
    def write(self, data: object) -> None:
        pass


def _base_of(array: "numpy.ndarray") -> "numpy.ndarray":
    """Return the numpy array that this one is a view of, or else itself."""
    base = array
    while type(base.base) is type(array):
        base = base.base
    return base


class _Survey(pickle.Pickler):
    """A pickler that finds out what a value holds, without copying its buffers."""

    def __init__(self, named: dict[int, str]) -> None:
        super().__init__(_Nowhere(), 5, buffer_callback=lambda buffer: False)
        self.definitions: set[str] = set()
        self.modules: set[str] = set()
        # The arrays are grouped by the address of the array that they view.
        self.arrays: dict[int, list[numpy.ndarray]] = {}
        self.with_gradients: list[torch.Tensor] = []
        self._named = named

    def reducer_override(self, obj: Any) -> object:
        cls = type(obj)
        # Reducing an object to an empty tuple keeps the survey from looking into it.
        if id(obj) in self._named:
            self.definitions.add(self._named[id(obj)])
            return tuple, ()
        if obj is closures.finder:
            self.definitions.add(closures.FINDER)
            return tuple, ()
        if (reduced := closures.reduce(obj)) is not NotImplemented:
            return reduced
        if cls is closures.CallOnLoad:
            return NotImplemented
        is_code = issubclass(cls, type | types.FunctionType)
        module = str(getattr(obj, "__module__", "") if is_code else cls.__module__)
        self.modules.add(module)
        is_shell_output = module == "IPython.utils.text"  # `files = !ls` gives such a value.
        is_machinery = module.partition(".")[0] in ("xspawn", "multiprocessing", "IPython")
        if is_machinery and not is_shell_output:
            raise pickle.PicklingError(f"it holds a {cls.__name__}, which has no meaning in a file")
        if is_code and module == "__main__":
            self.definitions.add(obj.__qualname__.partition(".")[0])
        elif module == "__main__" and id(cls) in self._named:
            self.definitions.add(self._named[id(cls)])
        if module == "torch.storage" and not is_code:
            return tuple, ()
        if module == "numpy" and cls.__name__ == "ndarray":
            self.arrays.setdefault(id(_base_of(obj)), []).append(obj)
        is_tensor = module.startswith("torch") and hasattr(cls, "grad")
        if is_tensor and obj.is_leaf and obj.grad is not None:
            self.with_gradients.append(obj)
        return NotImplemented


def _pickler_for(survey: _Survey, named: dict[int, str]) -> type[pickle.Pickler]:
    class Pickler(pickle.Pickler):
        """A pickler that refers to a lambda by its global, and keeps arrays' views as views."""

        def reducer_override(self, obj: Any) -> object:
            if id(obj) in named:
                return named[id(obj)]
            if type(obj).__name__ != "ndarray" or (base := _base_of(obj)) is obj:
                return closures.reduce(obj)
            is_shared = len(survey.arrays.get(id(base), ())) > 1
            if not is_shared or not base.flags.forc or base.dtype.hasobject:
                return NotImplemented
            offset = obj.ctypes.data - base.ctypes.data
            return type(obj), (obj.shape, obj.dtype, base, offset, obj.strides)

    return Pickler


def save(value: object, named: dict[int, str], scope: dict[str, object]) -> Saved:
    """Return the content of a file for the value, or raise whatever pickle does.

    `named` gives, by address, the globals of `scope` that are the notebook's definitions.
    """
    survey = _Survey(named)
    survey.dump(value)
    # pickle insists on finding each name in `__main__`, and some exist only in the script.
    main = vars(sys.modules["__main__"])
    lent = {name: scope[name] for name in survey.definitions - main.keys() if name in scope}
    if closures.FINDER in survey.definitions and closures.FINDER not in main:
        lent[closures.FINDER] = closures.finder
    main.update(lent)
    try:
        return _write(value, survey, named)
    finally:
        for name in lent:
            del main[name]


def _write(value: Any, survey: _Survey, named: dict[int, str]) -> Saved:
    """Write a value in the format that its own library's users would expect."""
    stream = io.BytesIO()
    pickler, package = _pickler_for(survey, named), type(value).__module__.partition(".")[0]
    if package == "numpy" and type(value).__name__ == "ndarray" and not value.dtype.hasobject:
        form = "numpy"
        sys.modules["numpy"].save(stream, value)
    elif any(module.partition(".")[0] == "torch" for module in survey.modules):
        form = "torch"
        if survey.with_gradients:  # torch would leave the gradients out.
            setters = [
                closures.CallOnLoad(setattr, each, "grad", each.grad)
                for each in survey.with_gradients
            ]
            value = closures.CallOnLoad(operator.getitem, [value, *setters], 0)
            survey.modules.add("operator")
        module = types.SimpleNamespace(__name__="pickle", Pickler=pickler, dump=pickle.dump)
        sys.modules["torch"].save(value, stream, pickle_module=module, pickle_protocol=2)
    else:
        form = "pandas" if package == "pandas" and not survey.definitions else "pickle"
        pickler(stream, 5).dump(value)
    return Saved(form, stream.getvalue(), survey.definitions, survey.modules)
