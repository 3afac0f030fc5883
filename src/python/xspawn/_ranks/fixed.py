"""What a job's folder keeps of the surroundings of its launch, so that later edits do not reach it.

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
from typing import Any

from xspawn import _core
from xspawn._base import imports, loading, notices, roles, secrets, sources
from xspawn._base.sources import Version

_FORMAT, _RECORD, _MODULES = 1, "surroundings.json", "modules"
_MOST_BYTES = 64 * 1024 * 1024
# A larger package is a library under development: only its imported modules are kept.
_LARGEST_WHOLE_PACKAGE = 2 * 1024 * 1024
_IMPORT = re.compile(
    rb"(?:^|[;:])[ \t]*(?:from[ \t]+(\w[\w.]*)[ \t]+)?import[ \t]+(\([^)]*\)|[^\n;#]+)",
    re.MULTILINE,
)


def imported_by(source: bytes) -> Iterator[str]:
    """Yield the names that its absolute imports may mean."""
    for package, listed in _IMPORT.findall(source):
        for name in re.findall(rb"(?:^|[,(])\s*([\w.]+)", listed):
            yield (package + b"." + name if package else name).decode()
        yield package.decode()


def _files_in(folder: str, package: str) -> Iterator[tuple[str, str]]:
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
    """Finds the local modules that some code may import, without importing any."""

    def __init__(self) -> None:
        sources.catch_up()
        self._known = sources.to_hand_on()
        self._folders: dict[
            str, list[str]
        ] = {}  # By each name that was tried: where its parts are.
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
        for known in [] if parent else self._known:
            if known.partition(".")[0] == name:
                self._add(known)
        with contextlib.suppress(ImportError, ValueError, AttributeError, OSError):
            if spec := self._spec_of(name, parent):
                self._take(name, spec)

    def _take(self, name: str, spec: ModuleSpec) -> None:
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
        for name, version in self._known.items() if may_import_any else ():
            top = name.partition(".")[0]
            sizes[top] = sizes.get(top, 0) + len(version.source)
        # The code may import any of the notebook's own modules by a name that it computes.
        self.pending += [*names, *(top for top in sizes if sizes[top] <= _LARGEST_WHOLE_PACKAGE)]
        for name in self.pending:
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
    found: dict[str, str] = {}
    for folder in filter(lambda each: isinstance(each, str), sys.path):
        with contextlib.suppress(OSError):
            for entry in os.listdir(folder or "."):
                if match := re.fullmatch(r"([^-]+)-([^-]+)(-.*)?\.(dist|egg)-info", entry):
                    found.setdefault(match[1].lower(), match[2])
    return dict(sorted(found.items()))


def variables_set_here() -> dict[str, str]:
    return dict(os.environ.items() - roles.VARIABLES_AT_START.items())


def _write_module(root: Path, name: str, version: Version) -> dict[str, Any]:
    is_package = os.path.basename(version.path) == "__init__.py"
    copy = name.replace(".", "/") + ("/__init__.py" if is_package else ".py")
    files, data = {copy: version.source, f"{copy}c": version.compiled}, {}
    for path, content in version.data.items():
        beside = os.path.dirname(version.path)
        is_beside = Path(path).is_relative_to(beside)
        data[path] = (
            (Path(copy).parent / os.path.relpath(path, beside)).as_posix()
            if is_beside
            else f".data/{_core.digest(content)}"
        )
        # Two modules may have read one file at different times.
        if (root / data[path]).exists() and (root / data[path]).read_bytes() != content:
            data[path] = f".data/{_core.digest(content)}"
        files[data[path]] = content
    for file, held in files.items():
        if held or file != f"{copy}c":
            (root / file).parent.mkdir(parents=True, exist_ok=True)
            (root / file).write_bytes(held)
    return {"path": version.path, "copy": copy, "data": data}


def write(folder: Path, names: Iterable[str]) -> None:
    """`names` are the modules that the job's own code may import."""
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


def _read(folder: str) -> dict[str, Any]:
    """An older job has no record."""
    try:
        record: dict[str, Any] = json.loads(Path(folder, _RECORD).read_bytes())
    except FileNotFoundError:
        return {"modules": {}, "used": [], "packages": {}}
    if record["version"] != _FORMAT:
        raise ImportError(f"{folder} was written by a later xspawn; upgrade xspawn")
    return record


def _version_of(folder: str, entry: dict[str, Any]) -> Version:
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
    """Make this rank import the job's modules, and tell if a package's version has changed."""
    if not (record := _read(folder))["packages"] and not record["modules"]:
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
    module.__file__, module.__package__ = (
        version.path,
        name if is_package else name.rpartition(".")[0],
    )
    exec(compile(bytes(version.source), version.path, "exec", dont_inherit=True), vars(module))
    return module
