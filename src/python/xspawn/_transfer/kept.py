"""Kept modules: a snapshot with its source and values, as an importable package."""

import ast
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from xspawn import _core
from xspawn._base import barrier, imports, roles
from xspawn._transfer.definitions import kinds
from xspawn._transfer.model import origin, registry
from xspawn._transfer.model.manifest import Definition, Key
from xspawn._transfer.model.registry import Record
from xspawn._transfer.modules import binding_names, reach, settings, watch
from xspawn._transfer.modules.binding_names import Sort
from xspawn._transfer.receive import restore
from xspawn._transfer.send import snapshot
from xspawn._transfer.send.capture import Capture, capture
from xspawn._transfer.send.sender import Sender
from xspawn._transfer.values import buffers

# These two files are stored in each kept module. See xspawn/_kept.py.
_LOADER = '''\
"""Extracted from a notebook by xspawn. The definitions' text is in source.py."""

__import__("importlib").import_module("xspawn._kept").load(
    globals(), python={python!r}, entry={entry!r}, name={name!r}
)
'''
_MAIN = '''\
"""Run as `python -m NAME ARGS...` or `torchrun -m NAME ARGS...`, this calls {name}(*ARGS)."""

__import__("importlib").import_module("xspawn._kept").run(__package__, name={name!r})
'''


def _drop_unneeded_pasts(found: Capture) -> None:
    """Leave out the former values that none of the code's imports can see, such as an old key."""
    pasts: dict[Key, str] = {}
    for uid, name in found.bindings:
        if uid == "places" and (parsed := binding_names.parse(name)).sort is Sort.PAST:
            pasts[uid, name] = parsed.module
    reaches, is_used = reach.among(set(pasts.values())), found.uses()
    seen = {module for importer in found.possible_imports() for module in reaches.get(importer, ())}
    for key, module in pasts.items():
        if module not in seen and not (imports.is_installed(module) and is_used(module)):
            del found.bindings[key]


def write(
    roots: Sequence[Record | Key],
    root: Path,
    entry: str = "",
    name: str = "",
    with_settings: bool = True,
    on_capture: Callable[[Capture], None] = lambda found: None,
) -> Path:
    """Capture the roots, write them as a package inside `root`, and return the package's folder.

    `entry` and `name` are the uid and the name of the module's main function, if it has them.
    """
    files: dict[str, bytes | _core.Mapping] = {}

    def include(value: _core.StoredValue) -> str:
        files[f"{value.digest}.value"] = _core.Mapping(value.path)
        return f"{value.digest}.value"

    with registry.lock:
        buffers.mend()
        found = capture(Sender(), roots, with_settings=with_settings)
        on_capture(found)
        if not name:  # Only a job's module has no name.
            origin.current.review(found, is_for_kept_module=True)
        barrier.warn_of_losses(roles.current.cell)
        if with_settings and watch.current:
            watch.current.ledger.warn(found.uses())
        _drop_unneeded_pasts(found)
        files["manifest.pickle"] = snapshot.describe(found, include, _core.SOURCE_FILE)
    if name:
        files["__main__.py"] = _MAIN.format(name=name).encode()
    loader = _LOADER.format(python=sys.version_info[:2], entry=entry, name=name)
    files["__init__.py"] = loader.encode()
    locations = list(snapshot.locations_in(found).values())
    return origin.current.cells.write_module(locations, root, files)[0]


def require_python(module: str, python: tuple[int, int]) -> None:
    """Raise ImportError unless this is the Python version that compiled a kept module."""
    if python != sys.version_info[:2]:
        written, running = ".".join(map(str, python)), ".".join(map(str, sys.version_info[:2]))
        raise ImportError(
            f"{module} holds code compiled by Python {written}, and this is "
            f"{running}. Import it with Python {written}, or extract it again."
        )


def _open(namespace: dict[str, object], folder: str) -> restore.Restoration:
    """Read a kept module's manifest, and prepare to restore it with these globals."""
    with open(os.path.join(folder, "__init__.py"), "rb") as file:
        keywords = (node for node in ast.walk(ast.parse(file.read())) if type(node) is ast.keyword)
        python = next(ast.literal_eval(each.value) for each in keywords if each.arg == "python")
    require_python(os.path.basename(folder), python)
    with open(os.path.join(folder, "manifest.pickle"), "rb") as file:
        restoration = restore.Restoration(restore.read_manifest(file.read()), folder)
    restoration.adopt(
        Record(restoration.manifest.main, kinds.NAMESPACE, lambda: namespace, "globals")
    )
    return restoration


def restore_into(namespace: dict[str, object], folder: str) -> restore.Restoration:
    """Load the module in `folder`, with `namespace` as its globals."""
    restoration = _open(namespace, folder)
    for record in settings.records():
        restoration.adopt(record)
    return restoration.run(cell=0)


def restore_copies(folder: str) -> restore.Restoration:
    """Load a kept module's definitions, and leave this process's settings alone."""
    restoration = _open({"__name__": "__main__"}, folder)
    manifest, ignored = restoration.manifest, {record.uid for record in settings.records()}
    for uid, name in manifest.bindings:
        if uid in ignored and (uid, name) in manifest.late:
            manifest.late.remove((uid, name))
    for uid in ignored:
        manifest.definitions.pop(uid, None)
    return restoration.run(cell=0)


def definitions_in(restoration: restore.Restoration) -> dict[int, tuple[str, str]]:
    """Map the address of each restored class, function and sentinel to its uid and name."""
    found = {}
    for uid, fields in restoration.manifest.definitions.items():
        entry = Definition(*fields)
        if kinds.BY_NAME.get(entry.kind) not in (None, kinds.NAMESPACE, kinds.FREE_VARIABLE):
            try:
                found[id(restoration.make(uid))] = uid, entry.name
            except Exception:
                continue  # The error is raised again where the definition is used.
    return found
