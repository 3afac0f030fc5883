"""What the C++ side of the kernel offers, and the JSON in which the two sides talk."""

import base64
import datetime
import json
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

Message = dict[str, Any]


class Host(Protocol):
    """A `parent` is a request's header, as JSON. A fork of the kernel may call none of these."""

    hub: object
    log: int  # A descriptor for the Jupyter server's log.

    def file_of_cell(self, code: str) -> str:
        """The name by which the debugger knows a cell."""

    def route(self, parent: str) -> None:
        """From now on, the output pipes and new workers belong to this request."""

    def write(self, parent: str, stream: str, text: bytes) -> None:
        """Print for a request that the pipes do not belong to."""

    def publish(
        self, parent: str, kind: str, content: str, metadata: str, buffers: Sequence[bytes]
    ) -> None: ...

    def ask(self, prompt: bytes, password: bool) -> str:
        """Show a prompt, and return its id."""

    def answer(self, prompt_id: str) -> str | None:
        """The user's answer, if it has come."""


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


def as_json(value: object) -> str:
    try:
        text = json.dumps(value, default=_plain, ensure_ascii=False, allow_nan=False)
    except ValueError:
        # JSON has no NaN or infinity, and front ends drop a message that holds one.
        loose = json.dumps(value, default=_plain)
        strict = json.loads(loose, parse_constant=lambda name: repr(float(name)))
        text = json.dumps(strict, ensure_ascii=False)
    return text if text.isascii() else text.encode(errors="replace").decode()
