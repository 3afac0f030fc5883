"""Finding the texts that a value holds, that code spells out, and that a small file contains."""

import ast
import itertools
import os
import re
import types
from collections.abc import Iterator
from typing import Any

from xspawn._base import secrets
from xspawn._notebook.scripts.effects import last_word

MOST_TEXTS = 200  # A value with more texts is a data set, and not a few settings.
_MOST_PARTS = 10 * MOST_TEXTS  # The search of one value ends after this many parts.
LONGEST = 8192  # A longer text or file is data, and not a secret.
ARRAYS = frozenset(["ndarray", "Tensor", "DataFrame", "Series"])
CREDENTIALS_FILE = re.compile(
    r"(?i)credential|secret|passw|pgpass|netrc|(access|api)_?key"
    r"|(?<![a-z])(creds?|key|token|auth|login|env)(?![a-z])"
)


def as_text(value: str | bytes | bytearray) -> str:
    return value if isinstance(value, str) else value.decode(errors="surrogateescape")


def texts_in(name: str, value: object) -> Iterator[tuple[str, str]]:
    """Yield the first texts in a value, each with the name, key or attribute that holds it."""
    pending: list[tuple[str, Any]] = [(name, value)]
    met: set[int] = set()
    for key, obj in pending:  # The loop appends to `pending`, for a breadth-first search.
        cls = type(obj)
        if cls in (str, bytes, bytearray):
            yield key, as_text(obj[: LONGEST + 1])
        elif id(obj) in met or len(pending) > _MOST_PARTS or cls.__name__ in ARRAYS:
            continue
        elif issubclass(cls, dict):
            for inner_key, item in itertools.islice(dict.items(obj), _MOST_PARTS):
                pending.append((inner_key if type(inner_key) is str else key, item))
        elif issubclass(cls, tuple) and hasattr(cls, "_fields"):
            pending += zip(obj._fields, obj, strict=False)
        elif issubclass(cls, list):
            pending += [(key, each) for each in list.__getitem__(obj, slice(_MOST_PARTS))]
        elif cls in (tuple, set, frozenset):
            pending += [(key, each) for each in itertools.islice(obj, _MOST_PARTS)]
        elif not issubclass(cls, types.ModuleType | types.FunctionType | type):
            pending += _attributes_of(obj)
        elif issubclass(cls, type) and obj.__module__ == "__main__":
            pending += [item for item in vars(obj).items() if not item[0].startswith("__")]
        met.add(id(obj))


def _attributes_of(obj: object) -> list[tuple[str, object]]:
    """Return an object's attributes and slots, without running any code of its class."""
    try:
        state: Any = object.__getstate__(obj)
    except Exception:  # A native object may refuse to be inspected.
        return []
    parts = state if type(state) is tuple else [state]
    return [(str(key), value) for each in parts if each for key, value in each.items()]


def _constants_by_name(tree: ast.AST) -> Iterator[tuple[str, ast.expr | None]]:
    """Yield each expression that code gives to a name, key or parameter, after that name."""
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


def spelled_secrets(tree: ast.AST) -> Iterator[tuple[str, str]]:
    """Yield the constants that code gives to a name such as `password`, each after that name."""
    for name, node in _constants_by_name(tree):
        value = node.value if isinstance(node, ast.Constant) else None
        if isinstance(value, str | bytes) and secrets.is_secret(name, as_text(value)):
            yield name, as_text(value)


def secrets_in_comments(source: str) -> Iterator[str]:
    """Yield the names, such as `password`, to which a comment gives a secret."""
    for comment in re.findall("#.*", source):
        pairs = re.findall(r"""(\w+)["']?\s*[=:]\s*(["']?)([^\s"'(\[]+)(?=[\s"']|$)""", comment)
        for name, quote, text in pairs:
            if (quote or secrets.is_opaque(text)) and secrets.is_secret(name, text):
                yield name


def _values_in(line: str) -> list[str]:
    """Return the fields of a line of JSON, TOML, YAML, INI or CSV, without its keys."""
    if quoted := re.findall(r"""(["'])(.*?)\1(\s*[:=])?""", line):
        return [text for _, text, separator in quoted if not separator]
    if re.match(r"\s*[#;\[]", line) or line.rstrip().endswith(":"):
        return []
    if assigned := re.fullmatch(r"[\w .-]+(?:=|: )(.+)", line):
        return [assigned[1].strip()]
    return [line.strip(), *re.split(r"[\s,:]+", line)]


def secrets_in_file(path: str) -> list[str]:
    """Return a small file's only word, or every value if the file is named like credentials."""
    try:
        if not os.path.isfile(path) or os.path.getsize(path) > LONGEST:
            return []
        with open(path, "rb") as file:
            content = as_text(file.read())
    except OSError:
        return []
    found = content.split() if len(content.split()) == 1 else []
    if CREDENTIALS_FILE.search(os.path.basename(path)):
        found += [value for line in content.splitlines() for value in _values_in(line)]
    return [text for text in found if len(text) >= 6 and re.search(r"[^\d.,-]", text)]
