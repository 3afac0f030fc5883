"""The files that a fork inherits: each reader gets an offset, and no buffer is written twice."""

import _io
import contextlib
import functools
import os
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

from xspawn import _core

if TYPE_CHECKING:
    from io import IOBase

    from typing_extensions import Buffer

_BUFFERING = _io.TextIOWrapper, _io.BufferedWriter, _io.BufferedRandom
_FILES = *_BUFFERING, _io.FileIO
# These are the files that earlier searches found. In a fork, the garbage collector no longer lists
# inherited objects.
_known: "list[weakref.ref[IOBase]]" = []


def descriptor_of(file: Any) -> int | None:
    """Return the descriptor that a file writes straight to. A compressed one has none."""
    with contextlib.suppress(ValueError):  # A closed or detached file raises this.
        binary = file.buffer if issubclass(type(file), _io.TextIOWrapper) else file
        raw = binary.raw if issubclass(type(binary), _BUFFERING) else binary
        if type(raw) is _io.FileIO and raw.writable():
            return int(raw.fileno())
    return None


def _python_files() -> "list[IOBase]":
    """Return all of this process's Python file objects, including the inherited ones."""
    files = {id(file): file for ref in _known if (file := ref()) is not None}
    files.update((id(file), file) for file in _core.all_instances(_FILES))
    _known[:] = map(weakref.ref, files.values())
    return list(files.values())


def is_pythons(fd: int) -> bool:
    """Tell whether a file object writes to this descriptor, and not some native library."""
    return any(descriptor_of(file) == fd for file in _python_files())


def flush(descriptors: list[_core.OpenDescriptor]) -> "list[IOBase]":
    """Flush the Python files behind these descriptors, and return those files."""
    # The search for Python's files is slow, so SQLite's descriptors must not cause one. They belong
    # to no file object, and the journal of IPython's history is open whenever a cell has just
    # begun.
    databases = {each.name for each in descriptors if each.kind == "database"}
    writable = {
        each.fd
        for each in descriptors
        if each.is_writable and each.name.removesuffix("-journal") not in databases
    }
    if not writable:
        return []
    flushed = [file for file in _python_files() if descriptor_of(file) in writable]
    for file in flushed:
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            file.flush()
    return flushed


@contextlib.contextmanager
def _overriding(file: object, **methods: object) -> Iterator[None]:
    """Replace some methods of one file object for a while, also for the files that wrap it."""
    attributes = vars(file)
    before = {name: attributes[name] for name in methods if name in attributes}
    attributes.update(methods)
    try:
        yield
    finally:
        for name in methods:
            del attributes[name]
        attributes.update(before)


def _reset_buffer(file: "IOBase", offset: int) -> None:
    """In a fork, drop what another thread of the owner wrote to a file after the last flush.

    The owner will write that itself. The thread may also have held the file's lock, which nothing
    in the fork would release. A buffered file that is initialised again gets a new buffer and lock.
    """
    if isinstance(file, _io.TextIOWrapper):
        with _overriding(file.buffer, write=len, flush=lambda: None):
            _io.TextIOWrapper.flush(file)
    elif isinstance(file, _io.BufferedWriter | _io.BufferedRandom):
        base: Any = next(each for each in _BUFFERING if isinstance(file, each))
        buffer_size = base.__sizeof__(file) - type(file).__basicsize__
        # The file notes its position, which other processes may have moved since the fork.
        with _overriding(file.raw, tell=lambda: offset):
            base.__init__(file, file.raw, buffer_size)


class _SharedWhileWriting:
    """A fork's hooks on a file that is open for both reading and writing.

    Processes that only write need one offset, or each would overwrite the others' lines. Processes
    that read or seek need one each. So the fork shares the offset until its first read or seek.
    Python's buffered files call these methods on the raw file, whose own attributes come first.
    """

    _READS = "read", "readall", "readinto"

    def __init__(self, raw: _io.FileIO, descriptor: _core.OpenDescriptor) -> None:
        self._raw, self._descriptor = raw, descriptor
        self._has_moved = False
        self._hooks: dict[str, object] = {"seek": self._seek, "write": self._write}
        self._hooks.update((name, functools.partial(self._read, name)) for name in self._READS)

    def install(self) -> None:
        vars(self._raw).update(self._hooks)

    def _unshare(self) -> None:
        """Remove the hooks, and give this process an offset of its own in the file."""
        if vars(self._raw).get("seek") != self._seek or self._raw.closed:
            return  # The caller has kept one of the hooks after its removal.
        for name in self._hooks:
            del vars(self._raw)[name]
        shared_offset = self._raw.tell()
        self._descriptor.unshare_offset()
        if self._has_moved:
            self._raw.seek(shared_offset)

    def _read(self, method: str, *args: object) -> object:
        self._unshare()
        return getattr(_io.FileIO, method)(self._raw, *args)

    def _write(self, data: "Buffer") -> int:
        self._has_moved = True
        return _io.FileIO.write(self._raw, data)

    def _seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        # A flush seeks to the current position, and a writer may well seek to the end. Neither
        # needs an offset of its own.
        if offset != 0 or whence == os.SEEK_SET:
            self._unshare()
        self._has_moved |= whence == os.SEEK_END
        return _io.FileIO.seek(self._raw, offset, whence)


class Files(NamedTuple):
    """The open files that a fork has to separate from its owner's."""

    # The fork gets empty buffers for these.
    flushed: "list[tuple[weakref.ref[IOBase], _core.OpenDescriptor]]"
    # In these it gets an offset of its own.
    at_once: list[_core.OpenDescriptor]
    when_read: list[tuple[weakref.ref[_io.FileIO], _core.OpenDescriptor]]

    def unshare(self) -> None:
        # A file that was opened too late to be flushed is the owner's alone.
        _known[:] = [reference for reference, _ in self.flushed]
        for reference, descriptor in self.flushed:
            if (file := reference()) is not None and descriptor_of(file) == descriptor.fd:
                _reset_buffer(file, descriptor.offset)
        for descriptor in self.at_once:
            descriptor.unshare_offset()
        for raw_reference, descriptor in self.when_read:
            if (raw := raw_reference()) is not None:
                _SharedWhileWriting(raw, descriptor).install()


def prepare() -> Files:
    """Call this just before a fork, and `unshare` on its result in the child."""
    descriptors = _core.survey_descriptors()
    if flushed := flush(descriptors):
        descriptors = _core.survey_descriptors()  # Offsets have moved.
    readable = {each.fileno(): each for each in flushed if _is_raw_and_readable(each)}
    by_fd: dict[int | None, _core.OpenDescriptor] = {each.fd: each for each in descriptors}
    return Files(
        flushed=[
            (weakref.ref(file), descriptor)
            for file in flushed
            if (descriptor := by_fd.get(descriptor_of(file)))
        ],
        at_once=[each for each in descriptors if each.kind == "read file"],
        when_read=[
            (weakref.ref(readable[each.fd]), each)
            for each in descriptors
            if each.fd in readable and each.kind != "read file"
        ],
    )


def _is_raw_and_readable(file: object) -> "TypeGuard[_io.FileIO]":
    return type(file) is _io.FileIO and not file.closed and file.readable()
