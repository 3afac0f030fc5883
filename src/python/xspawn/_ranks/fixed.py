"""The copy of a launch's surroundings in its job's folder, which later edits do not reach.

`modules/` has the local modules as the launcher ran them, laid out as they are imported, and
`surroundings.json` is

    {"version": 1,
     "modules": {NAME: {"path": ORIGINAL, "copy": COPY, "data": {ORIGINAL: COPY}}},
     "used": [NAME, ...], "packages": {NAME: VERSION}, "python": VERSION,
     "variables": {NAME: VALUE}}

Copies are relative to `modules/`. "used" has the top-level modules that the code may import, and
"variables" those that the notebook has set, with secrets masked.
"""

import contextlib
import json
import os
import platform
import re
import sys
import types
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import TypedDict

from xspawn import _core
from xspawn._base import imports, loading, notices, roles, secrets, sources
from xspawn._base.sources import Version

_FORMAT = 1
_RECORD = "surroundings.json"
_MODULES = "modules"
_MOST_BYTES = 64 * 1024 * 1024
# A larger package is a library under development, so only its imported modules are copied.
_LARGEST_WHOLE_PACKAGE = 2 * 1024 * 1024
_IMPORT = re.compile(
    rb"(?:^|[;:])[ \t]*(?:from[ \t]+(\w[\w.]*)[ \t]+)?import[ \t]+(\([^)]*\)|[^\n;#]+)",
    re.MULTILINE,
)


class _ModuleEntry(TypedDict):
    """A module's entry in `surroundings.json`."""

    path: str
    copy: str
    data: dict[str, str]


class _Record(TypedDict):
    """The parts of `surroundings.json` that are read again."""

    modules: dict[str, _ModuleEntry]
    used: list[str]
    packages: dict[str, str]


def imported_by(source: bytes) -> Iterator[str]:
    """Yield the names of the modules that the absolute imports in this source may mean."""
    for package, listed in _IMPORT.findall(source):
        for name in re.findall(rb"(?:^|[,(])\s*([\w.]+)", listed):
            yield (package + b"." + name if package else name).decode()
        yield package.decode()


def _files_in(folder: str, package: str) -> Iterator[tuple[str, str]]:
    """Yield the name and the path of each module below a package's folder."""
    for entry in os.scandir(folder):
        if entry.name.endswith(".py") and entry.name != "__init__.py":
            yield f"{package}.{entry.name[:-3]}", entry.path
        elif (
            os.path.isfile(start := os.path.join(entry.path, "__init__.py"))
            and not entry.is_symlink()
        ):
            yield f"{package}.{entry.name}", start
            yield from _files_in(entry.path, f"{package}.{entry.name}")


class _Search:
    """A search for the local modules that some code may import. It imports none of them."""

    def __init__(self) -> None:
        sources.catch_up()
        self._known = sources.to_hand_on()
        # Each name that has been visited has the local folders of its submodules here.
        self._folders: dict[str, list[str]] = {}
        self.found: dict[str, Version] = {}
        self.pending: list[str] = []

    def _add(self, name: str, path: str = "") -> None:
        if name not in self.found:
            with contextlib.suppress(OSError):
                version = self._known.get(name) or sources.make_version(
                    path, Path(path).read_bytes()
                )
                self.found[name] = version
                self.pending += imported_by(bytes(version.source))

    def _spec_of(self, name: str, parent: str) -> ModuleSpec | None:
        if (module := sys.modules.get(name)) is not None:
            spec: ModuleSpec | None = object.__getattribute__(module, "__dict__").get("__spec__")
            return spec
        # Under its full name, a namespace package would need its parent imported.
        last = name.rpartition(".")[2]
        return PathFinder.find_spec(last, self._folders[parent] if parent else None)

    def visit(self, name: str) -> None:
        parent = name.rpartition(".")[0]
        if name in self._folders or not name.replace(".", "_").isidentifier():
            return
        if parent:
            self.visit(parent)
        self._folders[name] = []
        if name in ("xspawn", "__main__") or (parent and not self._folders.get(parent)):
            return
        if not parent:
            for known in self._known:
                if known.partition(".")[0] == name:
                    self._add(known)
        with contextlib.suppress(ImportError, ValueError, AttributeError, OSError):
            if spec := self._spec_of(name, parent):
                self._take(name, spec)

    def _take(self, name: str, spec: ModuleSpec) -> None:
        """Add a module if it is local, and all of a local package that is not too large."""
        folders = [
            each
            for each in spec.submodule_search_locations or ()
            if imports.is_local_file(os.path.join(each, ""))
        ]
        self._folders[name] = folders
        if not (imports.is_local_file(spec.origin) and spec.origin and spec.origin.endswith(".py")):
            return
        self._add(name, spec.origin)
        # A package may import its modules by names that it computes.
        files = [each for folder in folders for each in _files_in(folder, name)]
        if sum(os.path.getsize(path) for _, path in files) <= _LARGEST_WHOLE_PACKAGE:
            for inner, path in files:
                self._add(inner, path)
        else:
            self._folders[name] = []

    def run(self, names: Iterable[str], may_import_any: bool = True) -> dict[str, Version]:
        sizes: dict[str, int] = {}
        if may_import_any:
            for name, version in self._known.items():
                top = name.partition(".")[0]
                sizes[top] = sizes.get(top, 0) + len(version.source)
        # The code may import any of the notebook's own modules by a name that it computes.
        self.pending += [*names, *(top for top in sizes if sizes[top] <= _LARGEST_WHOLE_PACKAGE)]
        for name in self.pending:  # Visiting a name appends those that it imports.
            self.visit(name)
        return self.found


def local_modules(
    names: Iterable[str], may_import_any: bool
) -> tuple[dict[str, Version], list[str]]:
    """Return the local modules that these imports lead to, and all the names that are imported."""
    search = _Search()
    return search.run(names, may_import_any), search.pending


def _refuse_if_large(modules: dict[str, Version]) -> None:
    sizes = {
        name: len(each.source) + sum(map(len, each.data.values())) for name, each in modules.items()
    }
    if (total := sum(sizes.values())) > _MOST_BYTES:
        largest = max(sizes, key=sizes.__getitem__)
        raise ValueError(
            f"a job keeps its local modules, and these take {_core.byte_size(total)}, above the "
            f"limit of {_core.byte_size(_MOST_BYTES)}. The largest is {modules[largest].path} "
            f"({_core.byte_size(sizes[largest])}). Install its package, or move its data to a file."
        )


def _installed_packages() -> dict[str, str]:
    """Return the version of each installed distribution, by its name in lower case."""
    found: dict[str, str] = {}
    for folder in filter(lambda each: isinstance(each, str), sys.path):
        with contextlib.suppress(OSError):
            for entry in os.listdir(folder or "."):
                if match := re.fullmatch(r"([^-]+)-([^-]+)(-.*)?\.(dist|egg)-info", entry):
                    found.setdefault(match[1].lower(), match[2])
    return dict(sorted(found.items()))


def variables_set_here() -> dict[str, str]:
    """Return the environment variables that this process has set since it started."""
    return dict(os.environ.items() - roles.VARIABLES_AT_START.items())


def _write_module(root: Path, name: str, version: Version) -> _ModuleEntry:
    """Copy a module, its bytecode and the data files that it read, and return its entry."""
    is_package = os.path.basename(version.path) == "__init__.py"
    copy = name.replace(".", "/") + ("/__init__.py" if is_package else ".py")
    files = {copy: version.source}
    if version.compiled:
        files[f"{copy}c"] = version.compiled
    data: dict[str, str] = {}
    module_folder = os.path.dirname(version.path)
    for path, content in version.data.items():
        if Path(path).is_relative_to(module_folder):
            data[path] = (Path(copy).parent / os.path.relpath(path, module_folder)).as_posix()
        else:
            data[path] = f".data/{_core.digest(content)}"
        # Two modules may have read one file at different times.
        if (root / data[path]).exists() and (root / data[path]).read_bytes() != content:
            data[path] = f".data/{_core.digest(content)}"
        files[data[path]] = content
    for file, held in files.items():
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        (root / file).write_bytes(held)
    return {"path": version.path, "copy": copy, "data": data}


def write(folder: Path, names: Iterable[str]) -> None:
    """Write the surroundings into a job's folder. Its own code may import the modules `names`."""
    search = _Search()
    modules = search.run(names)
    _refuse_if_large(modules)
    known = secrets.of_environment()
    record = {
        "version": _FORMAT,
        "modules": {
            name: _write_module(folder / _MODULES, name, each) for name, each in modules.items()
        },
        "used": sorted({name.partition(".")[0] for name in search.pending} - {""}),
        "packages": _installed_packages(),
        "python": platform.python_version(),
        "variables": {
            name: secrets.mask(value, known) for name, value in variables_set_here().items()
        },
    }
    (folder / _RECORD).write_text(json.dumps(record, indent=1), encoding="utf-8")


def _read(folder: str) -> _Record:
    """Return a job's record, or an empty one for an older job that has none."""
    try:
        record = json.loads(Path(folder, _RECORD).read_bytes())
    except FileNotFoundError:
        return {"modules": {}, "used": [], "packages": {}}
    if record["version"] != _FORMAT:
        raise ImportError(f"{folder} was written by a later xspawn; upgrade xspawn")
    return {"modules": record["modules"], "used": record["used"], "packages": record["packages"]}


def _version_of(folder: str, entry: _ModuleEntry) -> Version:
    copy = Path(folder, _MODULES, entry["copy"])
    source, compiled = copy.read_bytes(), copy.with_suffix(".pyc")
    data = {path: Path(folder, _MODULES, file).read_bytes() for path, file in entry["data"].items()}
    # Where the original's folder is missing, the module finds its files beside the copy.
    path = entry["path"] if os.path.isdir(os.path.dirname(entry["path"])) else str(copy)
    return Version(
        path,
        _core.digest(source),
        source,
        compiled.read_bytes() if compiled.exists() else b"",
        data,
    )


def enter(folder: str) -> None:
    """Make this rank import the job's modules, and warn if a package's version has changed."""
    record = _read(folder)
    if not record["packages"] and not record["modules"]:
        return
    sources.fix({name: _version_of(folder, entry) for name, entry in record["modules"].items()})
    loading.install()
    then, now = record["packages"], _installed_packages()
    for name in (each.lower() for each in record["used"]):
        if name in then and name in now and then[name] != now[name]:
            text = f"this job was launched with {name} {then[name]}, and runs with {now[name]}."
            notices.warn_once(f"package {name}", text)


def has_module(folder: str, name: str) -> bool:
    return name in _read(folder)["modules"]


def private_copy(folder: str, name: str) -> types.ModuleType:
    """Run the job's version of a local module, without putting it in the place of today's."""
    entry = _read(folder)["modules"][name]
    version = _version_of(folder, entry)
    module = types.ModuleType(name)
    is_package = entry["copy"].endswith("/__init__.py")
    module.__file__ = version.path
    module.__package__ = name if is_package else name.rpartition(".")[0]
    exec(compile(bytes(version.source), version.path, "exec", dont_inherit=True), vars(module))
    return module
