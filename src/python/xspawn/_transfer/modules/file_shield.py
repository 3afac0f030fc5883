"""Keeping a repeated import from altering the files that are there already.

A module may begin with `open("results.csv", "w")` or `shutil.rmtree(folder)`. A fork would not run
that again, and a clean worker in its place must not destroy what the notebook has written since.
Nor does it run the module's exit handlers, which tidy up or save for the notebook. What native code
does to files is out of reach, except for `torch.save`.
"""

import atexit
import contextlib
import os
import shutil
import stat
import sys
import tempfile
import time
import weakref
from _thread import get_ident
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

from xspawn import _core
from xspawn._base import barrier, imports, roles
from xspawn._os.this import system
from xspawn._transfer.values import sharing

_ALTERING = os.O_TRUNC | os.O_APPEND | os.O_EXCL
_LONGEST_WAIT = 30  # This counts seconds.
_OPENERS_POSITION = 8  # `opener` is the eighth parameter of `open`.
_open_file, _open_descriptor, _unlink = open, os.open, os.unlink
_finalizers: dict[Any, object] = weakref.finalize._registry  # type: ignore[attr-defined]
_Path = Any  # This is whatever the functions of `os` accept as a path.

# These descriptors have been connected to a file that the owner may be writing too.
connected: set[int] = set()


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


class _Turn:
    """The right to make files, which one import at a time has among a kernel's workers.

    The workers of a pool would otherwise take each other's temporary files for the notebook's.
    """

    def __init__(self) -> None:
        self._lock: int | None = None

    def take(self) -> None:
        if self._lock is None:
            path = os.path.join(roles.current.workspace["folder"], "imports.lock")
            self._lock = _open_descriptor(path, os.O_RDWR | os.O_CREAT, 0o600)
            # The other import may be waiting for a lock of the user's that this one holds.
            deadline = _core.steady_time() + _LONGEST_WAIT
            while not system.try_to_lock(self._lock) and _core.steady_time() < deadline:
                time.sleep(0.005)

    def end(self) -> None:
        if self._lock is not None:
            system.unlock(self._lock)  # A process that the import has forked has it open too.
            os.close(self._lock)
            self._lock = None


def _full(path: _Path) -> str:
    return os.path.abspath(os.fsdecode(path))


def _status_of(path: _Path, dir_fd: int | None, follows: bool = False) -> os.stat_result | None:
    try:
        return os.stat(path, dir_fd=dir_fd, follow_symlinks=follows)
    except OSError:
        return None


def _holders_of_open() -> Iterator[tuple[dict[Any, Any], object]]:
    """List the dicts and keys under which `open` is known. bz2 and tarfile have their own name."""
    for module, name, _ in _core.globals_at([id(_open_file)], None):
        if imports.is_installed(module) and module != "_io" and not module.startswith("xspawn"):
            yield vars(sys.modules[module]), name
    if numpys := sys.modules.get("numpy.lib._datasource"):  # `savetxt` opens its file through this.
        yield numpys._file_openers._file_openers, None


def _remove_if_empty(folders: list[str]) -> None:
    for folder in reversed(folders):
        with contextlib.suppress(OSError):
            os.rmdir(folder)


class FileShield:
    """The patches of `open` and of `os` for one import. They affect only the importing thread."""

    def __init__(self, owners_files: dict[str, sharing.Name]) -> None:
        """`owners_files` has the descriptors that the owner's imports have left open, by path."""
        self._owners_files = owners_files
        self._thread = get_ident()
        self._patches: list[tuple[dict[Any, Any], object, _Patch]] = []
        self._made: set[tuple[int, int]] = set()  # The import has made these devices' inodes.
        self._made_folders: list[str] = []
        self._spared: set[str] = set()  # The import believes that it has removed these paths.
        self._diverted: list[_Diverted] = []
        self._finalizers = set(_finalizers)
        self._turn = _Turn()

    def is_up_here(self) -> bool:
        return bool(self._patches) and get_ident() == self._thread

    def put_up(self) -> None:
        if self._patches:
            return
        databases = filter(None, map(sys.modules.get, ("sqlite3", "sqlite3.dbapi2")))
        savers = filter(None, map(sys.modules.get, ("torch", "torch.serialization")))
        guards: list[tuple[dict[Any, Any], object, Callable[..., object]]] = [
            *((holder, name, self._open) for holder, name in _holders_of_open()),
            *((vars(os), name, self._remove) for name in ("remove", "unlink", "rmdir")),
            *((vars(os), name, self._rename) for name in ("rename", "replace")),
            *((vars(os), name, self._link) for name in ("link", "symlink")),
            *((vars(module), "connect", self._connect) for module in databases),
            *((vars(module), "save", self._save) for module in savers if "save" in vars(module)),
            (vars(os), "open", self._open_descriptor),
            (vars(os), "mkdir", self._make_folder),
            (vars(atexit), "register", self._register_exit_handler),
        ]
        for holder, name, guarded in guards:
            holder[name] = patch = _Patch(self, holder[name], guarded)
            self._patches.append((holder, name, patch))

    def take_down(self) -> None:
        while self._patches:
            holder, name, patch = self._patches.pop()
            if holder.get(name) is patch:
                holder[name] = patch.original

    def finish(self) -> None:
        """Take the patches down, and connect what the import has left open to the real files."""
        self.take_down()
        self._turn.end()
        if self._made_folders:
            atexit.register(_remove_if_empty, self._made_folders)
        for finalizer in _finalizers.keys() - self._finalizers:
            finalizer.atexit = False
        for diverted in self._diverted:
            if (file := diverted.file()) is not None:
                with barrier.ignoring(OSError), contextlib.suppress(ValueError):  # It is closed.
                    file.flush()
                    real = self._descriptor_for(diverted.path, file.readable())
                    os.dup2(real, file.fileno(), inheritable=False)
                    os.close(real)
                    connected.add(file.fileno())

    def _settled_status(
        self, path: _Path, dir_fd: int | None, follows: bool = False
    ) -> os.stat_result | None:
        """Look at a path that is about to be written, while no other import has files in use."""
        self._turn.take()
        status = _status_of(path, dir_fd, follows)
        if status is not None and not self._made:
            self._turn.end()
        return status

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
            status = self._settled_status(path, None, follows=True) if flags & _ALTERING else None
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
        status = self._settled_status(path, dir_fd)
        if status is None or not stat.S_ISDIR(status.st_mode) or not self._is_older(status):
            original(path, mode, dir_fd=dir_fd)
            self._note_made(_status_of(path, dir_fd))
            if dir_fd is None:
                self._made_folders.append(_full(path))

    def _remove(
        self, original: Callable[..., None], path: _Path, *, dir_fd: int | None = None
    ) -> None:
        """Remove only what this import has made. The owner's may have removed the rest already."""
        status = _status_of(path, dir_fd)
        if status is not None and not self._is_older(status):
            with contextlib.suppress(FileNotFoundError):  # Another worker has made the same.
                original(path, dir_fd=dir_fd)
        elif status is not None and dir_fd is None:
            self._spared.add(_full(path))

    def _link(
        self,
        original: Callable[..., None],
        src: _Path,
        dst: _Path,
        *args: object,
        **options: object,
    ) -> None:
        if _full(dst) not in self._spared:
            original(src, dst, *args, **options)

    def _connect(
        self, original: Callable[..., object], database: _Path, *args: object, **options: object
    ) -> object:
        if _full(database) in self._spared:
            raise RuntimeError(
                f"this import removes {os.fsdecode(database)} and fills it anew. A worker that "
                "repeated that would destroy the notebook's database. Do it in a function, and "
                "call that from a cell."
            )
        return original(database, *args, **options)

    def _save(
        self, original: Callable[..., None], obj: object, f: object, *args: object, **kw: object
    ) -> None:
        """Open the file for `torch.save`, which would otherwise do so in native code."""
        if not isinstance(f, str | os.PathLike):
            original(obj, f, *args, **kw)
            return
        with self._open(_open_file, f, "wb") as file:
            original(obj, file, *args, **kw)

    def _register_exit_handler(
        self, original: Callable[..., object], handler: object, /, *args: object, **kwargs: object
    ) -> object:
        is_users = imports.is_users(sys._getframe(2).f_globals)  # `_Patch` has a frame between.
        return handler if is_users else original(handler, *args, **kwargs)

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
        if source is None or not self._is_older(_status_of(dst, dst_dir_fd)):
            original(src, dst, src_dir_fd=src_dir_fd, dst_dir_fd=dst_dir_fd)
        elif stat.S_ISDIR(source.st_mode):
            shutil.rmtree(src, dir_fd=src_dir_fd, ignore_errors=True)
        else:
            _unlink(src, dir_fd=src_dir_fd)
