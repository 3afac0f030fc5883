"""Conversion of the values in a display into JSON that front ends accept."""

import base64
import datetime
import functools
import json
import numbers
from collections.abc import Iterable
from typing import Any

_EXACT_FIELDS = "data", "metadata"


def _plain(value: object) -> object:
    """Convert a value that `json` cannot encode into one that it can."""
    if isinstance(value, (bytes, bytearray, memoryview)):
        return base64.b64encode(value).decode()
    if isinstance(value, datetime.datetime):
        aware = value if value.tzinfo else value.astimezone()
        return aware.isoformat().replace("+00:00", "Z")
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Iterable):
        return list(value)
    raise TypeError(f"the front end takes JSON, which has no form for {type(value).__name__}")


# A cell may have changed JSONEncoder's separators.
_dumps = functools.partial(json.dumps, default=_plain, separators=(",", ":"))


def as_json(value: object) -> str:
    """Encode a value as strict JSON that is valid UTF-8. NaN and infinity become strings."""
    try:
        text = _dumps(value, ensure_ascii=False, allow_nan=False)
    except ValueError:
        # JSON has no NaN or infinity, and front ends drop a message that holds one.
        loose = _dumps(value)
        strict = json.loads(loose, parse_constant=lambda name: repr(float(name)))
        text = _dumps(strict, ensure_ascii=False)
    return text if text.isascii() else text.encode(errors="replace").decode()


def _as_relays_number(digits: str) -> int | float:
    """Parse an integer as the relay will, which makes a float of one beyond 64 bits."""
    number = int(digits)
    return number if number.bit_length() < 64 else float(digits)


def _holds_only_text(bundle: object) -> bool:
    return isinstance(bundle, dict) and all(isinstance(each, str) for each in bundle.values())


def for_relay(content: dict[str, object]) -> dict[str, object]:
    """Make a message's content plain JSON, and keep it exact on its way through the relay.

    The relay's C++ sorts keys, and makes floats of integers beyond 64 bits. So each field that
    holds more than strings is sent once more as text, which the kernel and the extension put back.
    """
    plain: dict[str, object] = json.loads(as_json(content), parse_int=_as_relays_number)
    for name in _EXACT_FIELDS:
        if name in plain and ("comm_id" in plain or not _holds_only_text(plain[name])):
            plain[f"exact_{name}"] = as_json(content[name])
    return plain


def from_relay(text: str) -> dict[str, Any]:
    """Undo `for_relay`, as kernel/publisher.cpp does for the kernel."""
    content: dict[str, Any] = json.loads(text)
    for name in _EXACT_FIELDS:
        if exact := content.pop(f"exact_{name}", None):
            content[name] = json.loads(exact)
    return content
