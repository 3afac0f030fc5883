"""Recognising passwords, tokens and keys by their name or their form, and masking them.

Export also goes by where a value came from: see _notebook/scripts/secret_texts.py.
"""

import os
import re
from collections.abc import Iterable

MASK = "***"
_KEPT_OF_LONG = 12
# A value with one of these names is a secret, even if it is a plain word.
_PASSWORD_NAME = re.compile(
    r"pass(w(or)?d|phrase)|^((db|pg|sql|mysql|redis|smtp|ftp|mail|admin|user|my)_?)?(pass|pw|pwd)$"
)
# A value with one of these names is a secret if it has no spaces and is not short.
_KEY_NAME = re.compile(
    r"(api|access|private|secret)_?key|_secret$|(api|access|auth|bearer|refresh|hf|hub)_?token"
)
# A value with one of these names is a secret only if it is not an ordinary word.
_TOKEN_NAME = re.compile(r"secret|credential|token$|(^|_)(auth|authorization|pass|pw|pwd)$")
# A value with one of these names only describes a secret, for example by giving its location.
_ABOUT = re.compile(
    r"(^|old)pwd$|_(file|path|dir|url|name|col|column|field|env|var|prompt|type|pattern|length)$"
)
# This matches a word that may end in a short number, or a date or time.
_PART_OF_A_NAME = re.compile(
    r"([A-Z]?[a-z]*|[A-Z]+|([A-Z][a-z]{2,})+[A-Z]*)(\d{1,4}[A-Za-z]?)?|\d{5,14}"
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
    """Tell whether the text looks machine-generated, unlike a word, number, date or path."""
    if len(text) < 8 or re.search(r"\s", text) or re.fullmatch(r"[-+\d.,:TZe]+", text):
        return False
    has_both_cases = re.search("[a-z][A-Z].*[a-z][A-Z]", text) and len(text) >= 16
    has_digits = re.search(r"\d", text) and re.search("[A-Za-z]", text)
    return bool(has_digits or has_both_cases) and not is_path(text)


def looks_random(text: str) -> bool:
    """Tell whether the text is opaque, and is not a name such as `resnet50` or `Qwen2.5-7B`."""
    is_name = re.fullmatch(r"[a-z_./-]*[\d.]{1,6}[a-z_./-]*|[A-Z][a-z_-]*\d{1,4}", text)
    parts = re.split(r"[-_./:]", text)
    is_compound_name = len(parts) > 1 and all(map(_PART_OF_A_NAME.fullmatch, parts))
    return is_opaque(text) and not (is_name or is_compound_name)


def is_path(text: str) -> bool:
    return len(text) < 1000 and "\0" not in text and os.path.exists(text)


def is_secret(name: str, text: str) -> bool:
    """Tell whether this text is a secret, given the name of the variable or key that holds it."""
    name = re.sub(r"\W", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)).lower()
    if _ABOUT.search(name) or len(text) < 4:
        return False
    if _PASSWORD_NAME.search(name):
        return not re.search(r"(?i)^pass\w*$|password\b.*[: ]|[{<]", text)
    if _KEY_NAME.search(name):
        return len(text) >= 8 and not re.search(r"[\s{<]", text) and not is_path(text)
    # Most values with such a name are just keys of a dict.
    if name == "key" or name.endswith("_key"):
        return looks_random(text) and bool(re.search(r"[A-Za-z0-9]{16}", text))
    return bool(_TOKEN_NAME.search(name)) and is_opaque(text) and not text.startswith(("<", "["))


def in_known_formats(text: str) -> list[str]:
    """Return the secrets in a text that their form gives away, such as the password of a URL."""
    return [match[match.lastindex or 0] for match in _FORMATS.finditer(text)]


def of_environment() -> dict[str, str]:
    """Return a dict from each secret in the environment to the name of its variable."""
    return {
        value: name
        for name, value in os.environ.items()
        if is_secret(name, value) or in_known_formats(value)
    }


def mask(text: str, known: Iterable[str]) -> str:
    """Replace the known secrets in a text, and those that their form gives away."""
    for secret in sorted({*known, *in_known_formats(text)}, key=len, reverse=True):
        shown = repr(secret)[1:-1]
        text = text.replace(secret, MASK).replace(shown, MASK)
        if len(shown) > 2 * _KEPT_OF_LONG:  # A long text may be shown without its middle.
            head, tail = re.escape(shown[:_KEPT_OF_LONG]), re.escape(shown[-_KEPT_OF_LONG:])
            text = re.sub(f"{head}.*?{tail}", MASK, text)
    return text
