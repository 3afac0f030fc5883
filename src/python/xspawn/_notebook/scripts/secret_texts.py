"""The texts of a notebook that may be secrets, by where they came from or by how they look."""

import ast
import functools
import os
import re
import sys
import urllib.parse
from collections.abc import Callable
from pathlib import PurePath
from typing import NamedTuple

from xspawn._base import imports, secrets
from xspawn._notebook.history import History
from xspawn._notebook.scripts import statements
from xspawn._notebook.scripts.effects import Effects
from xspawn._notebook.scripts.steps import Step, Steps
from xspawn._notebook.scripts.texts import (
    ARRAYS,
    CREDENTIALS_FILE,
    LONGEST,
    MOST_TEXTS,
    as_text,
    secrets_in_comments,
    secrets_in_file,
    spelled_secrets,
    texts_in,
)

# A value with more random-looking words than this is taken to hold row identifiers.
_MOST_SECRETS = 30
_READING = frozenset(
    [
        "open",
        "read_text",
        "read_bytes",
        "read",
        "readline",
        "read_file",
        "dotenv_values",
        "load_dotenv",
        "netrc",
        "check_output",
        "getoutput",
        "expandvars",
    ]
)
_ASKING = frozenset(["getpass", "input", "get_password", "get_secret", "get_secret_value"])
_PUBLIC_VARIABLES = re.compile(
    r"LANG\w*|LC_\w+|\w*TERM\w*|MPLBACKEND|USER|LOGNAME|HOSTNAME|\w*PATH|(_?CONDA|JPY|XDG)_\w+"
)
# What these functions make of a secret is a secret too.
_ENCODINGS: dict[str, Callable[[str], str]] = {
    "quote": urllib.parse.quote,
    "quote_plus": urllib.parse.quote_plus,
    "urlencode": urllib.parse.quote_plus,
    "upper": str.upper,
    "lower": str.lower,
}


class Secret(NamedTuple):
    origin: str  # Messages name the secret by this text, such as "the variable HF_TOKEN".
    # A script can read the secret from this environment variable, if it is not empty.
    variable: str


def reads_outside(step: Step) -> bool:
    """Tell whether the step seems to take something from a file, the environment or the user."""
    names = {name for each in step.code for name in each.attributes | each.loads}
    return bool(step.words & (_READING | _ASKING) or names & {"environ", "getenv", "userdata"})


def _files_named_by(code: list[Effects], scope: dict[str, object]) -> set[str]:
    """Return the texts that may be paths of files which this code reads."""
    words = {word for each in code for word in each.words}
    texts = {text for each in code for text in each.strings}
    is_reading = words & _READING or any(word.startswith("read_") for word in words)
    if not is_reading or texts & {"w", "wb", "a", "ab"}:
        return set()
    given = (scope.get(name) for each in code for name in each.loads)
    texts.update(str(each) for each in given if issubclass(type(each), str | PurePath))
    if "getoutput" in words:
        texts = {word for text in texts for word in text.split()}
    return {text for text in texts if len(text) < 1000 and "\0" not in text}


class Secrets:
    """All texts that may be secrets in one notebook, and searches for them."""

    def __init__(
        self,
        scope: dict[str, object],
        steps: Steps,
        first: dict[str, str],
        arguments: dict[str, object],
    ) -> None:
        """Find the secrets.

        `first` is the environment as it was when the notebook began. `arguments` are those of the
        latest call, by parameter.
        """
        self._steps = steps
        self._notebook_text = "\n".join(cell.source for cell in steps.cells)
        self._known: dict[str, Secret] = {}
        # The certain secrets may not stand in the user's own code either.
        self._certain: dict[str, Secret] = {}
        # These globals were read from outside the notebook, or were made from one that was.
        self._from_outside: set[str] = set()
        self._texts = {
            name: list(texts_in(name, value))
            for name, value in scope.items()
            if not re.fullmatch(r"_+|_i+|_i?\d+|_[iod]h|In|Out|__\w+__|exit|quit", name)
        }
        for name, value in arguments.items():
            self._texts[f"argument {name}"] = list(texts_in(name, value))
        self._add_variables(first)
        self._follow_origins(scope)
        self._add_files(scope)
        self._add_local_modules()
        self._add_by_looks()
        self._add_encoded_forms()

    def _add(self, text: str, secret: Secret, is_certain: bool = False) -> None:
        """Add a secret, also without its surrounding spaces. A known one may gain a variable."""
        for form in {text, text.strip()} - {""}:
            known = self._known.setdefault(form, Secret(secret.origin, ""))
            if form == text and secret.variable and not known.variable:
                known = self._known[form] = secret
            if is_certain and secrets.is_opaque(form):
                self._certain.setdefault(form, known)

    def is_spelled(self, text: str) -> bool:
        """Tell whether the text stands in a cell."""
        return text.strip() in self._notebook_text

    def _is_computed_openly(self, variable: str) -> bool:
        """Tell whether cells have set a variable, and from nothing that they read or asked for."""
        steps = self._steps
        setters = [step for step in steps.all if variable in step.own.strings and step.own.stores]
        for setter in setters:
            binders = [steps.binder(name, setter.index) for name in setter.needs]
            if any(step and step.words & (_READING | _ASKING) for step in (setter, *binders)):
                return False
        return bool(setters)

    def _add_variables(self, first: dict[str, str]) -> None:
        """Add the values of environment variables that look secret, or that the notebook uses."""
        held = {text for texts in self._texts.values() for _, text in texts}
        named = {text for step in self._steps.all for code in step.code for text in code.strings}
        named.update(re.findall(r"""(?:['"]|\$\{?)(\w+)""", self._notebook_text))
        # The notebook may have removed or replaced a variable after reading it.
        for name, value in dict.fromkeys([*os.environ.items(), *first.items()]):
            is_current = os.environ.get(name, value) == value
            secret = Secret(f"the variable {name}", name if is_current else "")
            parts = secrets.in_known_formats(value)
            if parts or secrets.is_secret(name, value):
                self._add(value, secret, is_certain=True)
                for part in parts:
                    self._add(part, Secret(secret.origin, ""), is_certain=True)
            elif (
                not re.search(r"[A-Za-z]|\d{8}", value) or len(value) < 6 or secrets.is_path(value)
            ):
                continue
            elif self.is_spelled(value):
                is_random = all(re.search(each, value) for each in ("[a-z][A-Z]", r"\d[A-Za-z]"))
                if is_random and value.isalnum() and first.get(name) != value:
                    self._add(value, secret)
            elif secrets.looks_random(value) and not _PUBLIC_VARIABLES.fullmatch(name):
                self._add(value, secret)
            elif name in named or value in held:
                if not _PUBLIC_VARIABLES.fullmatch(name) and not self._is_computed_openly(name):
                    self._add(value, secret)

    def _follow_origins(self, scope: dict[str, object]) -> None:
        """Add what steps have read, and what later steps have made of that."""
        for step in self._steps.all:
            is_read = reads_outside(step) and not (step.is_definition and not step.own.calls)
            is_asked = bool(step.words & _ASKING) or "userdata" in step.own.loads
            if not (is_read or step.needs & self._from_outside):
                self._from_outside -= step.replaces
                continue
            for name in sorted(step.binds | step.changes):
                texts = self._texts.get(name, [])
                if self._steps.import_of(name, step.index + 1) or len(texts) > MOST_TEXTS:
                    continue
                if type(scope.get(name)).__name__ in ARRAYS:
                    self._from_outside.discard(name)
                    continue
                self._from_outside.add(name)
                last = self._steps.makers(name, self._steps.now)
                # What a loop over a file leaves in its variables is a row of data.
                is_left_over = step.own.has_loop and name not in step.replaces | step.changes
                if step in last and not is_left_over:
                    is_whole = type(scope.get(name)) in (str, bytes, bytearray)
                    self._add_read(name, step, is_whole, is_read, is_asked)

    def _add_read(
        self, name: str, step: Step, is_whole: bool, is_read: bool, is_asked: bool
    ) -> None:
        """Add the secrets in a global that has come from outside the notebook.

        `is_whole` means that the global is itself a text. `is_read` means that the step did the
        reading, and `is_asked` that it asked the user or a store of secrets.
        """
        origin = f"`{name}`, which {step.cell_name} got from outside the notebook"
        has_file = is_read and bool(step.words & (_READING | _ASKING))
        words: set[str] = set()
        for key, text in self._texts.get(name, ()):
            if len(text) > LONGEST or self.is_spelled(text) or secrets.is_path(text):
                continue
            # Bytes that are not UTF-8 have become surrogates. A line end among them means nothing.
            is_binary = not text.isprintable() and max(text) >= "\udc80"
            is_one_line = "\n" not in text.strip() or is_binary
            if is_whole and (is_asked or secrets.is_secret(key, text)):
                self._add(text, Secret(origin, name.upper() if text.isprintable() else ""))
            elif is_whole and has_file and is_one_line and len(text.strip()) >= 6:
                self._add(text, Secret(origin, ""))
            else:
                words.update(filter(secrets.looks_random, re.findall(r"""[^\s"',;=]+""", text)))
        if len(words) > _MOST_SECRETS:
            return
        for word in sorted(words):
            if not self._holds_only_known(word):
                self._add(word, Secret(origin, ""))

    def _add_files(self, scope: dict[str, object]) -> None:
        """Add the secrets of the files that steps have read, whichever value holds them now."""
        paths: set[str] = set()
        for step in self._steps.all:
            paths |= _files_named_by(step.code, scope)
            for function in step.own.functions:  # The function may have run in a worker.
                paths |= _files_named_by([function], scope)
        for path in sorted(paths):
            for text in secrets_in_file(os.path.expanduser(path)):
                if not (self.is_spelled(text) or secrets.is_path(text)):
                    self._add(text, Secret(f"the file {path}", ""))

    def _add_local_modules(self) -> None:
        """Add the constants of the user's modules, since many keep their keys in a config.py."""
        steps = self._steps
        found = (steps.import_of(n, s.index + 1) for s in steps.all if s.is_import for n in s.binds)
        for module in sorted({each.module for each in found if each} - {"xspawn"}):
            if not imports.is_local(sys.modules.get(module)):
                continue
            is_for_keys = CREDENTIALS_FILE.search(module) or re.search("config|settings", module)
            for name, value in list(vars(sys.modules[module]).items()):
                texts = [] if name.startswith("__") else list(texts_in(name, value))
                if len(texts) > _MOST_SECRETS:
                    continue
                for key, text in texts:
                    is_random = is_for_keys and secrets.looks_random(text)
                    if (is_random or secrets.is_secret(key, text)) and not self.is_spelled(text):
                        self._add(text, Secret(f"`{module}.{name}`", ""))

    def _add_encoded_forms(self) -> None:
        """Add the quoted or recased forms of the secrets, if a step may have made such forms."""
        steps = (s for s in self._steps.all if reads_outside(s) or s.needs & self._from_outside)
        for word in sorted({word for step in steps for word in step.words} & _ENCODINGS.keys()):
            for text, secret in list(self._known.items()):
                form = _ENCODINGS[word](text) if text.isprintable() else text
                if not self.is_spelled(form):
                    self._known.setdefault(form, Secret(secret.origin, ""))

    def _holds_only_known(self, word: str) -> bool:
        """Tell whether this is the notebook's own text around values of variables."""
        held = [text for text, secret in self._known.items() if secret.variable and text in word]
        rest = re.split("|".join(map(re.escape, held)), word) if held else [word]
        return all(self.is_spelled(each) or not secrets.is_opaque(each) for each in rest)

    def _add_by_looks(self) -> None:
        """Add the texts that have a token's format, or stand under a name such as `password`."""
        for name, texts in self._texts.items():
            for key, text in texts:
                parts = secrets.in_known_formats(text)
                if not (parts or secrets.is_secret(key, text)):
                    continue
                variable = re.sub(r"\W", "_", key if key.isascii() else name).upper().strip("_")
                # Two secrets may be under the same key in different values.
                while any(s.variable == variable and t != text for t, s in self._known.items()):
                    variable = f"{name.upper().replace(' ', '_')}_{variable}"
                is_text = text == text.encode(errors="replace").decode() and "\0" not in text
                secret = Secret(f"`{key}`", variable if is_text else "")
                if not (parts and self._holds_only_known_parts(parts)):
                    self._add(text, secret, is_certain=True)
                for part in parts:
                    self._add(part, Secret(secret.origin, ""), is_certain=True)

    def _holds_only_known_parts(self, parts: list[str]) -> bool:
        return all(part in self._known and self._known[part].variable for part in parts)

    def is_from_outside(self, name: str) -> bool:
        """Tell whether a global was read from outside the notebook, or made from one that was."""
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
        """Return a secret that the bytes of a saved file hold, if any."""
        for text, secret in self._known.items():
            encoded = text.encode(errors="surrogateescape")
            if len(encoded) < 6:  # A short secret counts only as a whole string in a pickle.
                forms = [b"\x8c" + bytes([len(encoded)]) + encoded]
            else:  # numpy holds text as UTF-32.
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
        texts = [as_text(each) for each in constants if isinstance(each, str | bytes)]
        if any(map(secrets.in_known_formats, [*texts, *re.findall("#.*", source)])):
            return Secret("a token or a password", "")
        names = [name for name, _ in spelled_secrets(tree)]
        names += secrets_in_comments(source)
        return Secret(f"`{names[0]}`", "") if names else None

    def texts(self) -> list[str]:
        return list(self._known)


def mask_for(notebook: History) -> Callable[[str], str]:
    """Return a function that hides the notebook's secrets in a text that is to be shown."""
    scope = dict(notebook.namespace.target())
    steps = Steps(notebook.past, statements.read(notebook.past), scope)
    known = Secrets(scope, steps, notebook.past.first_variables, {}).texts()
    for step in steps.all:
        known += [text for _, text in spelled_secrets(step.node)]
    return functools.partial(secrets.mask, known=known)
