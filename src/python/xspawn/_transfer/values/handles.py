"""Handles that a worker opens again, each with an offset of its own."""

import contextlib
import gc
import importlib
import io
import operator
import os
import stat
import sys
import tempfile
from typing import IO, TYPE_CHECKING, Any, AnyStr

from xspawn import _core
from xspawn._stored import stored
from xspawn._transfer.values import library_objects, reducers
from xspawn._transfer.values.reducers import Reduced

if TYPE_CHECKING:
    import ctypes
    import sqlite3
    import zipfile

    from numpy.lib.npyio import NpzFile

_NEWLINES = ("", "\n", "\r", "\r\n")
WOULD_LOSE = "it is open for writing, and workers would overwrite each other"


def _path_of(fd: int) -> str:
    """Return the present path of an open file, even if it was moved or the folder has changed."""
    path, facts = _core.file_behind(fd), os.fstat(fd)
    if not stat.S_ISREG(facts.st_mode) and path != os.devnull:
        raise TypeError("it is not a regular file")
    if not os.path.exists(path) or not os.path.samestat(facts, os.stat(path)):
        raise TypeError("its file has no name")
    return path


@stored
def _reopen(
    opener: str, args: tuple[object, ...], options: dict[str, object], offset: int | None
) -> object:
    """Call the function with the dotted name `opener`, and seek to the offset if there is one."""
    module, _, name = opener.rpartition(".")
    opened = getattr(importlib.import_module(module), name)(*args, **options)
    if offset is not None:
        opened.seek(offset)
    return opened


def _again(opener: str, *args: object, offset: int | None = None, **options: object) -> Reduced:
    """Return the reduction of a handle that `_reopen` opens with these arguments."""
    return _reopen, (opener, args, options, offset)


@stored
def _closed_file() -> io.StringIO:
    with io.StringIO() as closed:
        return closed


def _reduce_binary(file: io.FileIO | io.BufferedIOBase) -> Reduced | None:
    if file.closed:
        return _closed_file, ()
    if not isinstance(raw := getattr(file, "raw", file), io.FileIO):
        return None
    if raw.writable() and "a" not in raw.mode:
        raise TypeError(WOULD_LOSE)
    path = _path_of(raw.fileno())
    file.flush()
    offset = file.tell() if raw.readable() else None
    buffering = 0 if file is raw else -1
    return _again("io.open", path, raw.mode, buffering, offset=offset)


def _newline_of(text: io.TextIOWrapper) -> str | None:
    """Work out the `newline` argument that a text file was opened with. No attribute shows it."""
    held = gc.get_referents(text)
    for decoder in (each for each in held if type(each) is io.IncrementalNewlineDecoder):
        state = decoder.getstate()
        decoder.reset()
        decoded = decoder.decode("\r\n".encode(text.encoding))
        decoder.setstate(state)
        return "" if "\r" in decoded else None
    return next((each for each in held if type(each) is str and each in _NEWLINES), None)


def _as_text(text: io.TextIOWrapper, buffer: object) -> Reduced:
    """Reduce a text file to a new wrapper with the same settings around `buffer`."""
    # `tell` raises inside a loop over the file's lines, and the file then becomes a stand-in.
    offset = text.tell() if text.readable() else None
    text.flush()
    settings = text.encoding, text.errors, _newline_of(text), text.line_buffering
    reopen, args = _again("io.TextIOWrapper", buffer, *settings, offset=offset)
    return reducers.with_attributes(reopen, args, {"mode": getattr(text, "mode", "r")})


def _reduce_text(text: io.TextIOWrapper) -> Reduced | None:
    if reduced := library_objects.reduce_stream(text):
        return reduced
    if text.closed:
        return _closed_file, ()
    inner = reducers.reducer_for(type(text.buffer))
    # The buffer is tried now, so that a failure makes the whole text file the stand-in.
    if not inner or not inner(text.buffer):
        return None
    return _as_text(text, text.buffer)


@stored
def _named_temporary(file: IO[AnyStr], name: str) -> object:
    return tempfile._TemporaryFileWrapper(file, name, delete=False)


def _reduce_temporary(wrapper: "tempfile._TemporaryFileWrapper[AnyStr]") -> Reduced:
    """Reduce a named temporary file. Workers append to it, and only the notebook removes it."""
    file = wrapper.file
    if file.closed:
        return _named_temporary, (file, wrapper.name)
    file.flush()
    again = _again("io.open", _path_of(file.fileno()), "a+b", offset=file.tell())
    if isinstance(file, io.TextIOWrapper):
        again = _as_text(file, reducers.Ready(again))
    return _named_temporary, (reducers.Ready(again), wrapper.name)


def _reduce_compressed(file: io.BufferedIOBase) -> Reduced:
    if file.closed:
        return _closed_file, ()
    if file.writable():
        raise TypeError(WOULD_LOSE)
    opener = f"{type(file).__module__}.{type(file).__name__}"
    return _again(opener, _path_of(file.fileno()), offset=file.tell())


def _reduce_zip(archive: "zipfile.ZipFile") -> None:
    """Refuse an archive that is being written.

    Any other archive is pickled by its attributes, and the file among them is opened again.
    """
    if archive.mode != "r" and archive.fp:
        raise TypeError(WOULD_LOSE)


def _reduce_npz(archive: "NpzFile") -> Reduced | None:
    file = archive.zip and archive.zip.fp
    if not isinstance(file, io.BufferedReader):
        return None
    return _again("numpy.load", _path_of(file.fileno()), allow_pickle=archive.allow_pickle)


def _reduce_hdf5_file(file: Any) -> Reduced:
    """Reduce an HDF5 file to one that is open for reading, since HDF5 allows one writer."""
    if not file or file.driver != "sec2":
        raise TypeError("it is closed, or is not an ordinary file")
    path = _path_of(file.id.get_vfd_handle())
    if file.mode == "r":
        return _again("h5py.File", path, "r", swmr=file.swmr_mode)
    file.flush()
    return _again("h5py.File", path, "r", locking=False)


def _reduce_hdf5_object(obj: Any) -> Reduced:
    if not obj or obj.name is None:
        raise TypeError("its file is closed, or it has no name there")
    return operator.getitem, (reducers.Ready(_reduce_hdf5_file(obj.file)), obj.name)


_environments: dict[str, object] = {}


@stored
def _open_lmdb(path: str, options: dict[str, object]) -> object:
    """Open an lmdb environment, or return the open one. A process may open each only once."""
    if path not in _environments:
        _environments[path] = importlib.import_module("lmdb").open(path, **options)
    return _environments[path]


def _reduce_lmdb(environment: Any) -> Reduced:
    info = environment.info()
    options = {**environment.flags(), "map_size": info["map_size"], "max_dbs": 128}
    options["max_readers"] = environment.max_readers()
    return _open_lmdb, (os.path.abspath(environment.path()), options)


def _reduce_parquet(file: Any) -> Reduced | None:
    """Reduce a ParquetFile. It does not tell its path, so the open files are searched for it."""
    parquet, paths = sys.modules["pyarrow.parquet"], set()
    for fd in _core.own_descriptors():
        with contextlib.suppress(OSError, TypeError, ValueError):
            path = _path_of(fd)
            with open(path, "rb") as opened:
                is_parquet = opened.read(4) == b"PAR1"
            if is_parquet and parquet.read_metadata(path).equals(file.metadata):
                paths.add(path)
    return _again("pyarrow.parquet.ParquetFile", *paths) if len(paths) == 1 else None


def _detected_types(connection: "sqlite3.Connection") -> int:
    """Work out a connection's `detect_types` argument by two queries. No attribute shows it."""
    sqlite = sys.modules["sqlite3"]
    cursor, converters = sqlite.Cursor(connection), dict(sqlite.converters)
    sqlite.converters["TEXT"] = lambda _: None
    try:
        by_name = cursor.execute("select 'a' as \"a [text]\"").fetchone()[0] is None
        declared = cursor.execute("select name from sqlite_master").fetchone()
    finally:
        cursor.close()
        sqlite.converters.clear()
        sqlite.converters.update(converters)
    by_type = declared is not None and declared[0] is None
    flags = 0
    if by_name:
        flags |= sqlite.PARSE_COLNAMES
    if by_type:
        flags |= sqlite.PARSE_DECLTYPES
    return flags


@stored
def _set_up_sqlite(connection: "sqlite3.Connection", settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        if name.startswith("pragma"):
            connection.execute(f"{name} = {int(value)}")
        else:
            setattr(connection, name, value)


def _reduce_sqlite(connection: "sqlite3.Connection") -> Reduced:
    if connection.in_transaction:
        raise TypeError("it has an open transaction, which workers would not see; commit it first")
    ask = sys.modules["sqlite3"].Cursor(connection).execute
    paths = [path for _, _, path in ask("pragma database_list").fetchall()]
    if len(paths) > 1 or not paths[0]:
        raise TypeError("it is in memory, or has temporary tables or attached databases")
    names = "isolation_level", "row_factory", "text_factory"
    settings = {name: getattr(connection, name) for name in names}
    for pragma in ("pragma foreign_keys", "pragma busy_timeout", "pragma query_only"):
        settings[pragma] = ask(pragma).fetchall()[0][0]
    options = {"detect_types": _detected_types(connection), "check_same_thread": False}
    if getattr(connection, "autocommit", None) is True:  # The attribute is new in Python 3.12.
        options["autocommit"] = True
    return *_again("sqlite3.connect", paths[0], **options), settings, None, None, _set_up_sqlite


def _reduce_cursor(cursor: "sqlite3.Cursor") -> Reduced:
    if cursor.description is not None:
        raise TypeError("it has run a query, whose rows cannot follow; use its connection")
    _reduce_sqlite(cursor.connection)  # If this raises, the whole cursor becomes the stand-in.
    return type(cursor.connection).cursor, (cursor.connection,)


@stored
def _foreign_function(library: object, name: str, settings: dict[str, object]) -> object:
    function = getattr(library, name)
    for setting, value in settings.items():
        setattr(function, setting, value)
    return function


def _reduce_foreign_function(function: Any) -> Reduced | None:
    library = (function._objects or {}).get("0")
    if not hasattr(library, "_FuncPtr"):
        return None
    settings = {name: getattr(function, name) for name in ("argtypes", "restype", "errcheck")}
    settings = {name: v for name, v in settings.items() if v is not None or name == "restype"}
    return _foreign_function, (library, function.__name__, settings)


def _reduce_library(library: "ctypes.CDLL") -> Reduced:
    name = library._name and os.fspath(library._name)
    name = os.path.abspath(name) if name and os.sep in name else name
    uses_errno = bool(library._FuncPtr._flags_ & sys.modules["ctypes"]._FUNCFLAG_USE_ERRNO)
    functions: dict[str, object] = {
        name: f for name, f in vars(library).items() if type(f) is library._FuncPtr
    }
    reopen, args = _again(f"ctypes.{type(library).__name__}", name, use_errno=uses_errno)
    return reducers.with_attributes(reopen, args, functions)


_REDUCERS: dict[str, reducers.Reducer] = {
    "_io.FileIO": _reduce_binary,
    "_io.BufferedReader": _reduce_binary,
    "_io.BufferedWriter": _reduce_binary,
    "_io.BufferedRandom": _reduce_binary,
    "_io.TextIOWrapper": _reduce_text,
    "tempfile._TemporaryFileWrapper": _reduce_temporary,
    "gzip.GzipFile": _reduce_compressed,
    "bz2.BZ2File": _reduce_compressed,
    "lzma.LZMAFile": _reduce_compressed,
    "zipfile.ZipFile": _reduce_zip,
    "numpy.lib.npyio.NpzFile": _reduce_npz,
    "h5py._hl.files.File": _reduce_hdf5_file,
    "h5py._hl.base.HLObject": _reduce_hdf5_object,
    "builtins.Environment": _reduce_lmdb,  # lmdb's native class names no module.
    "lmdb.cffi.Environment": _reduce_lmdb,
    "pyarrow.parquet.core.ParquetFile": _reduce_parquet,
    "sqlite3.Connection": _reduce_sqlite,
    "sqlite3.Cursor": _reduce_cursor,
    "ctypes.CDLL": _reduce_library,
    "_ctypes.CFuncPtr": _reduce_foreign_function,
}
OPENED_AGAIN = "opened again in each worker"
for _name, _reducer in _REDUCERS.items():
    reducers.register(_name, _reducer)
for _function in (_reopen, _open_lmdb, _named_temporary):
    reducers.remarks[_function] = lambda *_: OPENED_AGAIN
