"""The versions of local modules that a process runs, whatever has been saved to disk since.

Each process notes the source of a local module as it imports it. A hand-over carries those
versions, and the worker's first import of such a module runs the owner's. The module keeps its own
`__file__`, so it finds the files beside it. The worker's own later reloads read the disk, as in any
process.

The functions that run during an import are bound by `from ... import`, since a test in a cell may
have patched their modules.
"""

import _imp
import contextlib
import importlib.util
import linecache
import marshal
import os
import pickle
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from io import FileIO
from os import fstat
from pickle import dumps
from typing import NamedTuple

from xspawn import _core
from xspawn._base import barrier, data_files, imports, roles
from xspawn._base.arrivals import Arrivals

Content = bytes | memoryview
_HEADER = 16  # A .pyc file's header has the magic number, flags, and the source's time and size.


class Version(NamedTuple):
    """One version of a local module, with all that is needed to run it without its files."""

    path: str
    digest: str
    source: Content
    # This is the .pyc file that was run, if there was one. It may be older than the source.
    compiled: Content
    data: dict[str, bytes]  # See data_files.py.


_running: dict[str, Version] = {}  # These are the modules that this process has imported.
_expected: dict[str, Version] = {}  # This process's owner has these modules.
_fixed: dict[str, Version] = {}  # This process's job was launched with these modules.
_shown: dict[str, Version] = {}  # These are the versions that run here, by path; see `line_of`.
_imported: set[str] = set()  # A module that is imported for a second time comes from the disk.
# This has the source and the .pyc header of each module that is being imported.
_reading: dict[str, tuple[bytes, bytes]] = {}
_unscanned = Arrivals()
_received = ""
_is_following_owner = False
generation = 0  # This number changes whenever the result of `to_hand_on` would.


def make_version(path: str, source: bytes, compiled: bytes = b"") -> Version:
    data = data_files.named_in(source, path)
    digest = _core.digest(dumps((path, source, compiled[_HEADER:], data)))
    return Version(path, digest, source, compiled, data)


def _read(path: str) -> tuple[bytes, bytes]:
    """Return a file's source, and the header that a .pyc file must have for Python to use it."""
    with FileIO(path) as file:
        status, source = fstat(file.fileno()), file.readall()
    stamp = (
        (number & 0xFFFFFFFF).to_bytes(4, "little")
        for number in (0, int(status.st_mtime), status.st_size)
    )
    return source, importlib.util.MAGIC_NUMBER + b"".join(stamp)


def _source_in(path: str) -> bytes:
    source, _ = _read(path)
    return source


def _compiled(path: str, header: bytes) -> bytes:
    """Return a module's .pyc file if it has this header, or else empty bytes."""
    with (
        barrier.ignoring(OSError, NotImplementedError),
        FileIO(importlib.util.cache_from_source(path)) as file,
    ):
        if (content := file.readall()).startswith(header):
            return content
    return b""


def _note(name: str, version: Version) -> None:
    global generation
    _running[name] = version
    _shown[version.path] = version
    _imported.add(name)
    generation += 1


def code_of(version: Version) -> types.CodeType:
    if version.compiled[:4] != importlib.util.MAGIC_NUMBER:
        return compile(bytes(version.source), version.path, "exec", dont_inherit=True)
    code: types.CodeType = marshal.loads(version.compiled[_HEADER:])
    _imp._fix_co_filename(code, version.path)  # type: ignore[attr-defined]
    return code


class VersionLoader(SourceFileLoader):
    """A loader that runs a recorded version of a module instead of its file."""

    def __init__(self, name: str, path: str, version: Version) -> None:
        super().__init__(name, path)
        self.version = version._replace(path=path)

    def get_source(self, fullname: str | None) -> str:
        return importlib.util.decode_source(bytes(self.version.source))

    def show_lines(self) -> None:
        """Make tracebacks and `inspect` show this version."""
        _shown[self.path] = self.version
        # Without a modification time, linecache never replaces these lines with the file's.
        lines = [f"{line}\n" for line in self.get_source(None).removesuffix("\n").split("\n")]
        linecache.cache[self.path] = len(self.version.source), None, lines, self.path

    def get_code(self, fullname: str | None) -> types.CodeType:
        self.show_lines()
        return code_of(self.version)


def _is_package(path: str) -> bool:
    return os.path.basename(path) == "__init__.py"


def _due(name: str) -> Version | None:
    """Return the version that this import must run, or None if it must read the disk."""
    if name in _imported and not _is_following_owner:
        return None
    return _expected.get(name) or _fixed.get(name)


class Finder:
    """The last meta path finder, for modules whose files are gone or are not on this host."""

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None = None, target: types.ModuleType | None = None
    ) -> ModuleSpec | None:
        if version := _due(name):
            loader = VersionLoader(name, version.path, version)
            return importlib.util.spec_from_file_location(name, version.path, loader=loader)
        is_namespace = cls is sys.meta_path[-1] and any(
            each.startswith(f"{name}.") for each in (*_expected, *_fixed)
        )
        return ModuleSpec(name, None, is_package=True) if is_namespace else None


def _is_plain(name: str, loader: object) -> bool:
    """Tell whether a module of the user's is loaded by Python's ordinary source loader.

    Any other loader may transform the source, and is left to do so in the worker too.
    """
    return type(loader) is SourceFileLoader and name.partition(".")[0] not in (
        "xspawn",
        "__main__",
        "__mp_main__",
    )


def before_import(spec: ModuleSpec) -> None:
    """Prepare the import of a local module: substitute the version that is due, or read it."""
    name, path = spec.name, spec.origin or ""
    if _is_plain(name, loader := imports.loader_of(spec)):
        version = _due(name)
        is_its_file = version and (
            version.path == path
            or (_is_package(path) == _is_package(version.path) and not os.path.exists(version.path))
        )
        if version and is_its_file:
            imports.replace_loader(spec, loader := VersionLoader(name, path, version))
        else:
            with barrier.ignoring(OSError):
                if roles.is_worker():
                    # A .pyc file cannot tell two versions of one size that are saved in one second.
                    loader = VersionLoader(name, path, make_version(path, _source_in(path)))
                    imports.replace_loader(spec, loader)
                else:
                    _reading[name] = _read(path)
    if type(loader) is VersionLoader:
        data_files.begin_serving(name, loader.version.data)


def _unpin_lines(path: str) -> None:
    """Drop a linecache entry that has no modification time, which linecache would never renew."""
    entry = linecache.cache.get(path)
    if entry is not None and len(entry) > 1:  # A lazy entry has only a function.
        _, modified, *_ = entry
        if modified is None:
            del linecache.cache[path]


def after_import(spec: ModuleSpec, has_succeeded: bool) -> None:
    """Record the version that an import has run.

    After a reload that fails, the earlier version is still the one that runs.
    """
    name, path = spec.name, spec.origin or ""
    data_files.end_serving(name)
    read = _reading.pop(name, None)
    if has_succeeded and type(loader := imports.loader_of(spec)) is VersionLoader:
        _note(name, loader.version)
    elif has_succeeded and read:
        source, header = read
        _unpin_lines(path)
        _note(name, make_version(path, source, _compiled(path, header)))


def note_file(name: str) -> None:
    """Record a module's present file as the version that runs.

    This is for a module that was imported or patched without going through the import hook.
    """
    module = sys.modules.get(name)
    if imports.is_local(module) and (path := imports.file_of(module)):
        scope = object.__getattribute__(module, "__dict__")
        if scope.get("__name__") == name and _is_plain(name, scope.get("__loader__")):
            with barrier.ignoring(OSError):
                _note(name, make_version(path, _source_in(path)))


def note_installed(name: str) -> None:
    """Mark a library's newly imported module, so that `catch_up` need not examine it."""
    if name in sys.modules:
        _unscanned.skip(name)


def catch_up() -> None:
    """Allow for the modules that have come into sys.modules in other ways, or have left it."""
    global generation
    for name in [name for name in _running if name not in sys.modules]:
        del _running[name]
        _unscanned.forget(name)
        generation += 1
    if _unscanned.has_count_changed:
        for name in _unscanned.take():
            if name not in _running and name not in _reading:
                note_file(name)


def running_names() -> list[str]:
    """Name the local modules that this process has imported."""
    return list(_running)


def running_version(name: str) -> Version:
    return _running[name]


def expected_version(name: str) -> Version:
    return _expected[name]


def note_expected(name: str) -> None:
    """Record that a module has been patched to its owner's version."""
    version = _expected[name]._replace(path=_running[name].path)
    VersionLoader(name, version.path, version).show_lines()
    _note(name, version)


def to_hand_on() -> dict[str, Version]:
    """Return the versions that this process passes on to its own workers."""
    return {**_fixed, **_expected, **_running}


def pack(versions: Mapping[str, Version]) -> bytes:
    """Serialise versions as the size of an index, the index, and then the contents.

    With this layout a worker reads only the modules that it imports.
    """
    index, contents, at = {}, [], 0
    for name, version in versions.items():
        middle = at + len(version.source)
        end = middle + len(version.compiled)
        index[name] = version.path, version.digest, version.data, at, middle, end
        contents += [version.source, version.compiled]
        at = end
    listed = pickle.dumps(index)
    return b"".join([len(listed).to_bytes(8), listed, *contents])


def _unpack(packed: _core.Mapping) -> Iterator[tuple[str, Version]]:
    whole = memoryview(packed)
    start = 8 + int.from_bytes(whole[:8])
    contents = whole[start:]
    for name, (path, digest, data, at, middle, end) in pickle.loads(whole[8:start]).items():
        yield name, Version(path, digest, contents[at:middle], contents[middle:end], data)


def _install() -> None:
    global generation
    generation += 1
    if Finder not in sys.meta_path:
        sys.meta_path.append(Finder)


def receive(path: str, replaces: bool) -> None:
    """Expect the versions in a file that `pack` has written. An empty path means no versions.

    A hand-over `replaces` the earlier versions. An answer to a fetch may come at any time, and so
    only adds to them.
    """
    global _received
    if path == _received:
        return
    if replaces:
        _received = path
        _expected.clear()
    if path:
        for name, version in _unpack(_core.Mapping(path)):
            if replaces or name not in _fixed:
                _expected.setdefault(name, version)
    _install()


def fix(versions: Mapping[str, Version]) -> None:
    """Make a job's rank import these versions, wherever its owner has not sent others."""
    _fixed.update(versions)
    _install()


def code_of_script(path: str, source: bytes) -> types.CodeType:
    """Compile a job's script, so that tracebacks have these lines whatever its file has now."""
    version = Version(path, "", source, b"", {})
    return VersionLoader("__main__", path, version).get_code("__main__")


def is_outdated(name: str) -> bool:
    """Tell whether this process runs another version of a module than its owner does."""
    return (
        name in _running and name in _expected and _running[name].digest != _expected[name].digest
    )


@contextlib.contextmanager
def following_owner() -> Iterator[None]:
    """Make a reload in this block run the owner's version, as it repeats the owner's reload."""
    global _is_following_owner
    _is_following_owner = True
    try:
        yield
    finally:
        _is_following_owner = False


def text_of(path: str) -> str:
    """Return the source of a local module as it runs here, or else the file's present text."""
    source = _shown[path].source if path in _shown else _source_in(path)
    return importlib.util.decode_source(bytes(source))


def line_of(path: str, number: int) -> str:
    """Return a line of a local module as it runs here, or "" if the path is no such module's."""
    lines = bytes(_shown[path].source).splitlines() if path in _shown else []
    return lines[number - 1].decode(errors="replace") if 0 < number <= len(lines) else ""
