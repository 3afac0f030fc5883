"""sys.stdout and sys.stderr, for the kernel and for workers: real text files on 1 and 2."""

import contextlib
import io
import sys
from typing import Any

from xspawn import _core
from xspawn._context import here


class _Pipe(io.FileIO):
    def seekable(self) -> bool:
        return False  # In a template it is /dev/null, but only for now.


class _ErrorPipe(_Pipe):
    def write(self, data: Any) -> int:
        return here.outlet.write_error(data) if here.outlet else super().write(data)


def install() -> None:
    """They hold nothing back, so that half a line shows, and survives a kill."""
    for name, raw in (("stdout", _Pipe(1, "w", False)), ("stderr", _ErrorPipe(2, "w", False))):
        raw.name = f"<{name}>"
        stream = io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)
        stream.mode = "w"  # type: ignore[misc]
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(AttributeError, OSError, ValueError, RuntimeError):
            stream.flush()  # type: ignore[union-attr]
    _core.flush_c_streams()
