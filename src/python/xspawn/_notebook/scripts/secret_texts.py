"""The texts of a notebook that may be secrets, by where they came from or by how they look."""

import ast
import os
import re
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from xspawn._base import secrets
from xspawn._notebook.scripts.effects import last_word
from xspawn._notebook.scripts.steps import Step, Steps

_MOST_TEXTS = 200  # A value with more is a data set, and not a few settings.
_LONGEST = 8192
_READING = frozenset(
    """open read_text read_bytes read readline read_file dotenv_values load_dotenv netrc
    check_output getoutput""".split()
)
_ASKING = frozenset("getpass input get_password get_secret get_secret_value".split())
_PUBLIC_VARIABLES = re.compile(
    r"LANG\w*|LC_\w+|\w*TERM\w*|MPLBACKEND|USER|LOGNAME|HOSTNAME|\w*PATH|(_?CONDA|JPY|XDG)_\w+"
)
_ARRAYS = frozenset(["ndarray", "Tensor", "DataFrame", "Series"])


class Secret(NamedTuple):
    origin: str  # For a message, as in "the variable HF_TOKEN".
    variable: str  # Where a script can read it from; empty if nowhere.


def _as_text(value: str | bytes | bytearray) -> str:
    return value if isinstance(value, str) else value.decode(errors="surrogateescape")


def texts_in(name: str, value: object) -> Iterator[tuple[str, str]]:
    """Yield the first texts in a value, each with the name, key or attribute that holds it."""
    pending: list[tuple[str, Any]] = [(name, value)]
    met: set[int] = set()
    for key, obj in pending:
        cls = type(obj)
        if cls in (str, bytes, bytearray):
            yield key, _as_text(obj[: _LONGEST + 1])
        elif id(obj) in met or len(pending) > 10 * _MOST_TEXTS or cls.__name__ in _ARRAYS:
            continue
        elif issubclass(cls, dict):
            items = zip(dict.items(obj), range(10 * _MOST_TEXTS), strict=False)
            pending += [(k if type(k) is str else key, v) for (k, v), _ in items]
        elif issubclass(cls, tuple) and hasattr(cls, "_fields"):
            pending += zip(obj._fields, obj, strict=False)
        elif cls in (list, tuple, set, frozenset):
            pending += [(key, each) for each, _ in zip(obj, range(10 * _MOST_TEXTS), strict=False)]
        elif not issubclass(cls, types.ModuleType | types.FunctionType | type):
            pending += _attributes_of(obj)
        elif issubclass(cls, type) and obj.__module__ == "__main__":
            pending += [item for item in vars(obj).items() if not item[0].startswith("__")]
        met.add(id(obj))


def _attributes_of(obj: object) -> list[tuple[str, Any]]:
    try:
        state: Any = object.__getstate__(obj)
    except Exception:  # It is a native object.
        return []
    parts = state if type(state) is tuple else [state]
    return [(str(key), value) for each in parts if each for key, value in each.items()]


def _constants_by_name(tree: ast.AST) -> Iterator[tuple[str, ast.expr | None]]:
    for node in ast.walk(tree):
        match node:
            case ast.keyword(str(name), value):
                yield name, value
            case ast.AnnAssign(target, _, given):
                yield last_word(target), given
            case ast.Assign([ast.Subscript(slice=ast.Constant(str(name)))], value):
                yield name, value
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                yield from zip(map(last_word, targets), values, strict=False)
            case ast.Assign([target], value):
                yield last_word(target), value
            case ast.Dict(keys, values):
                names = (str(getattr(key, "value", "")) for key in keys)
                yield from zip(names, values, strict=True)
            case ast.Call(callee, [ast.Constant(str(name)), default]):
                if last_word(callee) in ("get", "getenv", "setdefault"):
                    yield name, default
            case ast.arguments():
                named = reversed([*node.posonlyargs, *node.args])
                yield from zip((a.arg for a in named), reversed(node.defaults), strict=False)
                yield from zip((a.arg for a in node.kwonlyargs), node.kw_defaults, strict=True)


def reads_outside(step: Step) -> bool:
    """Tell whether the step seems to take something from a file, the environment or the user."""
    names = {name for each in step.code for name in each.attributes | each.loads}
    return bool(step.words & (_READING | _ASKING) or names & {"environ", "getenv", "userdata"})


class Secrets:
    def __init__(self, scope: dict[str, Any], steps: Steps, first: dict[str, str]) -> None:
        """`first` is the environment as it was when the notebook began."""
        self._steps = steps
        self._notebook_text = "\n".join(cell.source for cell in steps.cells)
        self._known: dict[str, Secret] = {}
        # These may not stand in the user's own text either.
        self._certain: dict[str, Secret] = {}
        self._from_outside: set[str] = set()  # The globals that were read, or made from such.
        self._texts = {
            name: list(texts_in(name, value))
            for name, value in scope.items()
            if not re.fullmatch(r"_+|_i+|_i?\d+|_[iod]h|In|Out|__\w+__|exit|quit", name)
        }
        self._add_variables(first)
        self._follow_origins(scope)
        self._add_by_looks()

    def _add(self, text: str, secret: Secret, is_certain: bool = False) -> None:
        for form in {text, text.strip()} - {""}:
            known = self._known.setdefault(form, Secret(secret.origin, ""))
            if form == text and secret.variable and not known.variable:
                known = self._known[form] = secret
            if is_certain and secrets.is_opaque(form):
                self._certain.setdefault(form, known)

    def is_spelled(self, text: str) -> bool:
        return text.strip() in self._notebook_text

    def _is_computed_openly(self, variable: str) -> bool:
        setters = [s for s in self._steps.all if variable in s.own.strings and s.own.stores]
        return bool(setters) and not any(
            each.words & (_READING | _ASKING)
            for step in setters
            for each in (
                step,
                *filter(None, (self._steps.binder(n, step.index) for n in step.needs)),
            )
        )

    def _add_variables(self, first: dict[str, str]) -> None:
        for name, value in os.environ.items():
            secret = Secret(f"the variable {name}", name)
            parts = secrets.in_known_formats(value)
            if parts or secrets.is_secret(name, value):
                self._add(value, secret, is_certain=True)
                for part in parts:
                    self._add(part, Secret(secret.origin, ""), is_certain=True)
            elif len(value) < 6 or secrets.is_path(value) or not re.search("[A-Za-z]", value):
                continue
            elif self.is_spelled(value):
                is_random = all(re.search(each, value) for each in ("[a-z][A-Z]", r"\d[A-Za-z]"))
                if is_random and value.isalnum() and first.get(name) != value:
                    self._add(value, secret)
            elif secrets.is_opaque(value) and not _PUBLIC_VARIABLES.fullmatch(name):
                self._add(value, secret)
            elif re.search(rf"""['"]{re.escape(name)}['"]""", self._notebook_text):
                if not _PUBLIC_VARIABLES.fullmatch(name) and not self._is_computed_openly(name):
                    self._add(value, secret)

    def _follow_origins(self, scope: dict[str, Any]) -> None:
        """Add what steps have read, and what later steps have made of that."""
        for step in self._steps.all:
            is_read = reads_outside(step) and not (step.is_definition and not step.own.calls)
            is_asked = bool(step.words & _ASKING) or "userdata" in step.own.loads
            if not (is_read or step.needs & self._from_outside):
                self._from_outside -= step.replaces
                continue
            for name in sorted(step.binds | step.changes):
                texts = self._texts.get(name, [])
                if self._steps.import_of(name, step.index + 1) or len(texts) > _MOST_TEXTS:
                    continue
                if type(scope.get(name)).__name__ in _ARRAYS:
                    self._from_outside.discard(name)
                    continue
                self._from_outside.add(name)
                last = self._steps.makers(name, self._steps.now)
                if step in last:
                    is_whole = type(scope.get(name)) in (str, bytes, bytearray)
                    self._add_read(name, step, is_whole, is_read, is_asked)

    def _add_read(
        self, name: str, step: Step, is_whole: bool, is_read: bool, is_asked: bool
    ) -> None:
        origin = f"`{name}`, which {step.place} got from outside the notebook"
        has_file = is_read and bool(step.words & (_READING | _ASKING))
        for key, text in self._texts.get(name, ()):
            if len(text) > _LONGEST or self.is_spelled(text) or secrets.is_path(text):
                continue
            is_one_line = "\n" not in text.strip() or (
                not text.isprintable() and max(text) >= "\udc80"
            )
            if is_whole and (is_asked or secrets.is_secret(key, text)):
                self._add(text, Secret(origin, name.upper() if text.isprintable() else ""))
            elif is_whole and has_file and is_one_line and len(text.strip()) >= 6:
                self._add(text, Secret(origin, ""))
            elif len(words := re.findall(r"""[^\s"',;=]+""", text)) <= _MOST_TEXTS:
                for word in words:
                    if secrets.is_opaque(word) and not self._holds_only_known(word):
                        self._add(word, Secret(origin, ""))

    def _holds_only_known(self, word: str) -> bool:
        """Tell whether this is the notebook's own text around values of variables."""
        held = [text for text, secret in self._known.items() if secret.variable and text in word]
        rest = re.split("|".join(map(re.escape, held)), word) if held else [word]
        return all(self.is_spelled(each) or not secrets.is_opaque(each) for each in rest)

    def _add_by_looks(self) -> None:
        for name, texts in self._texts.items():
            for key, text in texts:
                parts = secrets.in_known_formats(text)
                if not (parts or secrets.is_secret(key, text)):
                    continue
                variable = re.sub(r"\W", "_", key if key.isascii() else name).upper().strip("_")
                # Two secrets may be under the same key in different values.
                while any(s.variable == variable and t != text for t, s in self._known.items()):
                    variable = f"{name.upper()}_{variable}"
                is_text = text == text.encode(errors="replace").decode() and "\0" not in text
                secret = Secret(f"`{key}`", variable if is_text else "")
                if not (parts and self._holds_only_known_parts(parts)):
                    self._add(text, secret, is_certain=True)
                for part in parts:
                    self._add(part, Secret(secret.origin, ""), is_certain=True)

    def _holds_only_known_parts(self, parts: list[str]) -> bool:
        return all(part in self._known and self._known[part].variable for part in parts)

    def is_from_outside(self, name: str) -> bool:
        return name in self._from_outside

    def in_text(self, text: str) -> list[tuple[str, Secret]]:
        """Return the secrets in a value's text, the longest first."""
        found = [
            (known, secret)
            for known, secret in self._known.items()
            if known == text or (len(known) >= 6 and known in text)
        ]
        for part in secrets.in_known_formats(text):
            if not any(part in known for known, _ in found):
                found.append((part, Secret("a token", "")))
        return sorted(found, key=lambda each: -len(each[0]))

    def in_data(self, data: bytes) -> Secret | None:
        for text, secret in self._known.items():
            encoded = text.encode(errors="surrogateescape")
            if len(encoded) < 6:  # Only a pickle's whole string counts.
                forms = [b"\x8c" + bytes([len(encoded)]) + encoded]
            else:  # The second is how numpy holds text.
                forms = [encoded, text.encode("utf-32-le", "surrogatepass")]
            if any(form in data for form in forms):
                return secret
        return None

    def in_source(self, source: str, tree: ast.AST) -> Secret | None:
        """Return a secret that this code, or a comment in it, spells out."""
        for text, secret in self._certain.items():
            if text in source:
                return secret
        constants = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
        texts = [_as_text(each) for each in constants if isinstance(each, str | bytes)]
        if any(map(secrets.in_known_formats, [*texts, *re.findall("#.*", source)])):
            return Secret("a token or a password", "")
        for name, node in _constants_by_name(tree):
            value = node.value if isinstance(node, ast.Constant) else None
            if isinstance(value, str | bytes) and secrets.is_secret(name, _as_text(value)):
                return Secret(f"`{name}`", "")
        return None

    def texts(self) -> list[str]:
        return list(self._known)
