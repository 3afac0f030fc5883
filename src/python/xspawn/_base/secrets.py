"""Recognising passwords, tokens and keys by their name or their form, and masking them.

Export also goes by where a value came from: see _notebook/scripts/secret_texts.py.
"""

import os
import re
from collections.abc import Iterable

MASK = "***"
_PASSWORD_NAME = re.compile(r"pass(w(or)?d|phrase)|(^|_)(pass|pw|pwd)($|_)")
_TOKEN_NAME = re.compile(
    r"secret|credential|(api|access|private)_?key|token($|_)|(^|_)(auth|authorization|key)$"
)
# Such a name says where a secret is, or something else about it.
_ABOUT = re.compile(
    r"(^|old)pwd$|_(file|path|dir|url|name|col|column|field|env|var|prompt|type|pattern|length)$"
)
_FORMATS = re.compile(
    r"""\b(?:hf_[A-Za-z0-9]{20,} | [sr]k[-_](?=[\w-]*\d)[\w-]{20,} | sk-[\w-]{20,}
        | gh[pousr]_\w{20,} | github_pat_\w{20,} | glpat-[\w-]{20,} | A[KS]IA[0-9A-Z]{16}
        | xox[abprs]-[\w-]{10,} | AIza[\w-]{35} | eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*)
    | -----BEGIN[ A-Z]*PRIVATE\ KEY-----(?:\s|\\n)+([A-Za-z0-9+/=]{8,})
    | ://[^\s/:@"']*:([^\s/@{}%$<*"'][^\s/@{}"']{2,})@
    | (?i:\b(?:password|pwd|api_?key|access_token))=([A-Za-z0-9][\w.+/!-]{5,})(?=[;&\ "']|$)
    | \bBearer\ ((?=[\w.~+/-]*\d)[\w.~+/-]{12,})""",
    re.VERBOSE,
)


def is_opaque(text: str) -> bool:
    """Tell whether the text looks made up by a machine, as no word, number, date or path does."""
    if len(text) < 8 or re.search(r"\s", text) or re.fullmatch(r"[-+\d.,:TZe]+", text):
        return False
    has_both_cases = re.search("[a-z][A-Z].*[a-z][A-Z]", text) and len(text) >= 16
    has_digits = re.search(r"\d", text) and re.search("[A-Za-z]", text)
    return bool(has_digits or has_both_cases) and not is_path(text)


def is_path(text: str) -> bool:
    return len(text) < 1000 and "\0" not in text and os.path.exists(text)


def is_secret(name: str, text: str) -> bool:
    """Tell whether this text is a secret, given the name of the variable or key that holds it."""
    name = re.sub(r"\W", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)).lower()
    if _ABOUT.search(name) or len(text) < 4:
        return False
    if _PASSWORD_NAME.search(name):
        return not re.search(r"(?i)^pass\w*$|password\b.*[: ]|[{<]", text)
    if name == "key" or (name.endswith(("_key", "_token")) and not re.search(r"\w{12}", text)):
        is_explicit = re.search("secret|api|access|private|auth|hub|hf", name)
        if not is_explicit:
            return is_opaque(text) and bool(re.search(r"[A-Za-z0-9]{16}", text))
    is_long = len(text) >= 16 and bool(re.fullmatch(r"[\w+/=.-]+", text)) and not is_path(text)
    return bool(_TOKEN_NAME.search(name)) and (is_opaque(text) or (is_long and name != "token"))


def in_known_formats(text: str) -> list[str]:
    """Return the secrets in a text that their form gives away, such as the password of a URL."""
    return [match[match.lastindex or 0] for match in _FORMATS.finditer(text)]


def of_environment() -> dict[str, str]:
    """Return the secrets among the environment's variables, each with its variable."""
    return {
        value: name
        for name, value in os.environ.items()
        if is_secret(name, value) or in_known_formats(value)
    }


def mask(text: str, known: Iterable[str]) -> str:
    for secret in sorted({*known, *in_known_formats(text)}, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return text
