"""Keeping a repeated import from altering the files that are there already.

A module may begin with `open("results.csv", "w")` or `shutil.rmtree(folder)`. A fork would not run
that again, and a clean worker in its place must not destroy what the notebook has written since.
What native code does to files is out of reach.
"""

import builtins
import contextlib
import io
import os
import stat
import tempfile
import weakref
from _thread import get_ident
from collections.abc import Callable
from typing import IO, Any, NamedTuple

from xspawn._base import barrier
from xspawn._transfer.values import sharing

_ALTERING = os.O_TRUNC | os.O_APPEND | os.O_EXCL
_OPENERS_POSITION = 8  # `opener` is the eighth parameter of `open`.
_open_descriptor, _unlink = os.open, os.unlink
_Path = Any  # This is whatever the functions of `os` accept as a path.


class _Diverted(NamedTuple):
    """A file that the import has opened for writing, and whose descriptor is a scratch file's."""

    file: weakref.ref[IO[Any]]
    path: str


class _Patch:
    """A replacement for a built-in function. Like that, it does not become a method in a class."""

    def __init__(self, shield: "FileShield", original: Any, guarded: Callable[..., object]) -> None:
        self.original, self._shield, self._guarded = original, shield, guarded

    def __call__(self, *args: object, **kwargs: object) -> object:
        if not self._shield.is_up_here():
            return self.original(*args, **kwargs)
        return self._guarded(self.original, *args, **kwargs)


def _status_of(path: _Path, dir_fd: int | None, follows: bool = False) -> os.stat_result | None:
    try:
        return os.stat(path, dir_fd=dir_fd, follow_symlinks=follows)
    except OSError:
        return None


class FileShield:
    """The patches of `open` and of `os` for one import. They affect only the importing thread."""

    def __init__(self, owners_files: dict[str, sharing.Name]) -> None:
        """`owners_files` has the descriptors that the owner's imports have left open, by path."""
        self._owners_files = owners_files
        self._thread = get_ident()
        self._patches: list[tuple[object, str, _Patch]] = []
        self._made: set[tuple[int, int]] = set()  # The import has made these devices' inodes.
        self._diverted: list[_Diverted] = []

    def is_up_here(self) -> bool:
        return bool(self._patches) and get_ident() == self._thread

    def put_up(self) -> None:
        if self._patches:
            return
        guards: list[tuple[object, str, Callable[..., object]]] = [
            *((holder, "open", self._open) for holder in (builtins, io)),
            *((os, name, self._remove) for name in ("remove", "unlink", "rmdir")),
            *((os, name, self._rename) for name in ("rename", "replace")),
            (os, "open", self._open_descriptor),
            (os, "mkdir", self._make_folder),
        ]
        for holder, name, guarded in guards:
            vars(holder)[name] = patch = _Patch(self, vars(holder)[name], guarded)
            self._patches.append((holder, name, patch))

    def take_down(self) -> None:
        while self._patches:
            holder, name, patch = self._patches.pop()
            if vars(holder).get(name) is patch:
                vars(holder)[name] = patch.original

    def finish(self) -> None:
        """Take the patches down, and connect what the import has left open to the real files."""
        self.take_down()
        for diverted in self._diverted:
            if (file := diverted.file()) is not None:
                with barrier.ignoring(OSError), contextlib.suppress(ValueError):  # It is closed.
                    file.flush()
                    real = self._descriptor_for(diverted.path, file.readable())
                    os.dup2(real, file.fileno(), inheritable=False)
                    os.close(real)

    def _descriptor_for(self, path: str, is_readable: bool) -> int:
        """Share the owner's offset in a file that is only written, as a fork does, or append."""
        if not is_readable and path in self._owners_files and sharing.redeem:
            # The owner may have closed its descriptor, or have it only for reading.
            with contextlib.suppress(LookupError, OSError), contextlib.ExitStack() as on_failure:
                shared = sharing.redeem(self._owners_files[path])
                on_failure.callback(os.close, shared)
                os.write(shared, b"")
                on_failure.pop_all()
                return shared
        return _open_descriptor(path, (os.O_RDWR if is_readable else os.O_WRONLY) | os.O_APPEND)

    def _is_older(self, status: os.stat_result | None) -> bool:
        """Tell whether something exists that the import has not made."""
        return status is not None and (status.st_dev, status.st_ino) not in self._made

    def _note_made(self, status: os.stat_result | None) -> None:
        if status is not None:
            self._made.add((status.st_dev, status.st_ino))

    def _open_descriptor(
        self,
        original: Callable[..., int],
        path: _Path,
        flags: int,
        mode: int = 0o777,
        *,
        dir_fd: int | None = None,
    ) -> int:
        is_new = bool(flags & os.O_CREAT) and _status_of(path, dir_fd) is None
        descriptor = original(path, flags, mode, dir_fd=dir_fd)
        if is_new:
            self._note_made(os.fstat(descriptor))
        return descriptor

    def _open(self, original: Callable[..., IO[Any]], *args: Any, **kwargs: Any) -> IO[Any]:
        diverted: list[str] = []

        def opener(path: str | bytes, flags: int) -> int:
            status = _status_of(path, None, follows=True) if flags & _ALTERING else None
            if status is None or not stat.S_ISREG(status.st_mode) or not self._is_older(status):
                return self._open_descriptor(_open_descriptor, path, flags, 0o666)
            diverted.append(os.path.realpath(os.fsdecode(path)))
            with tempfile.TemporaryFile() as scratch:
                return os.dup(scratch.fileno())

        if len(args) < _OPENERS_POSITION and kwargs.get("opener") is None:
            kwargs["opener"] = opener
        file = original(*args, **kwargs)
        self._diverted += [_Diverted(weakref.ref(file), path) for path in diverted]
        return file

    def _make_folder(
        self,
        original: Callable[..., None],
        path: _Path,
        mode: int = 0o777,
        *,
        dir_fd: int | None = None,
    ) -> None:
        status = _status_of(path, dir_fd)
        if status is None or not stat.S_ISDIR(status.st_mode) or not self._is_older(status):
            original(path, mode, dir_fd=dir_fd)
            self._note_made(_status_of(path, dir_fd))

    def _remove(
        self, original: Callable[..., None], path: _Path, *, dir_fd: int | None = None
    ) -> None:
        if not self._is_older(_status_of(path, dir_fd)):
            original(path, dir_fd=dir_fd)

    def _rename(
        self,
        original: Callable[..., None],
        src: _Path,
        dst: _Path,
        *,
        src_dir_fd: int | None = None,
        dst_dir_fd: int | None = None,
    ) -> None:
        source = _status_of(src, src_dir_fd)
        if self._is_older(source):
            return
        is_file = source is not None and stat.S_ISREG(source.st_mode)
        if is_file and self._is_older(_status_of(dst, dst_dir_fd)):
            _unlink(src, dir_fd=src_dir_fd)
        else:
            original(src, dst, src_dir_fd=src_dir_fd, dst_dir_fd=dst_dir_fd)
