"""The JSON that front ends take, from whatever a display holds."""

import base64
import datetime
import functools
import json
import numbers
from collections.abc import Iterable


def _plain(value: object) -> object:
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
    try:
        text = _dumps(value, ensure_ascii=False, allow_nan=False)
    except ValueError:
        # JSON has no NaN or infinity, and front ends drop a message that holds one.
        loose = _dumps(value)
        strict = json.loads(loose, parse_constant=lambda name: repr(float(name)))
        text = _dumps(strict, ensure_ascii=False)
    return text if text.isascii() else text.encode(errors="replace").decode()
