"""The files that a fork inherits: each reader gets an offset, and no buffer is written twice."""

import _io
import contextlib
import weakref
from collections.abc import Iterable
from typing import Any

from xspawn import _core

_BUFFERING = _io.TextIOWrapper, _io.BufferedWriter, _io.BufferedRandom
_FILES = *_BUFFERING, _io.FileIO
# In a fork, the collector no longer lists what was inherited.
_known: list[weakref.ref[Any]] = []


def _descriptor_of(file: Any) -> int | None:
    """Return the descriptor that a file writes straight to. A compressed one has none."""
    with contextlib.suppress(ValueError):  # It is closed or detached.
        binary = file.buffer if issubclass(type(file), _io.TextIOWrapper) else file
        raw = binary.raw if issubclass(type(binary), _BUFFERING) else binary
        if type(raw) is _io.FileIO and raw.writable():
            return int(raw.fileno())
    return None


def _python_files() -> list[Any]:
    files = {id(file): file for ref in _known if (file := ref()) is not None}
    files.update((id(file), file) for file in _core.all_instances(_FILES))
    _known[:] = map(weakref.ref, files.values())
    return list(files.values())


def is_pythons(fd: int) -> bool:
    """Tell whether a file object writes to this descriptor, and not some native library."""
    return any(_descriptor_of(file) == fd for file in _python_files())


def flush(descriptors: Iterable[_core.OpenDescriptor]) -> bool:
    """Flush the Python files behind these descriptors. Returns whether there was any."""
    writable = {each.fd for each in descriptors if each.is_writable and each.kind != "database"}
    if not writable:
        return False
    flushed = [file for file in _python_files() if _descriptor_of(file) in writable]
    for file in flushed:
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            file.flush()
    return bool(flushed)


def prepare() -> list[_core.OpenDescriptor]:
    """Call this just before a fork. It returns the files that the child has to open again."""
    descriptors = _core.survey_descriptors()
    if flush(descriptors):
        descriptors = _core.survey_descriptors()  # Offsets have moved.
    return [each for each in descriptors if each.kind == "read file"]
