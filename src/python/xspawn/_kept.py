"""The loader of extracted modules. Modules that users have kept call it, so it must go on taking
what it has ever taken. Their pickles name functions in _transfer and _adapters, which stay too.
"""

import ast
import os
import sys
from typing import Any

from xspawn import _adapters
from xspawn._transfer import kinds, restore, settings
from xspawn._transfer.manifest import Definition
from xspawn._transfer.registry import Record


def _require_python(module: str, python: tuple[int, int]) -> None:
    if python != sys.version_info[:2]:
        written, running = ".".join(map(str, python)), ".".join(map(str, sys.version_info[:2]))
        raise ImportError(
            f"{module} holds code compiled by Python {written}, and this is "
            f"{running}. Import it with Python {written}, or extract it again."
        )


def _open(namespace: dict[str, Any], folder: str) -> restore.Restoration:
    with open(os.path.join(folder, "__init__.py"), "rb") as file:
        keywords = (node for node in ast.walk(ast.parse(file.read())) if type(node) is ast.keyword)
        python = next(ast.literal_eval(each.value) for each in keywords if each.arg == "python")
    _require_python(os.path.basename(folder), python)
    with open(os.path.join(folder, "manifest.pickle"), "rb") as file:
        restoration = restore.Restoration(restore.read_manifest(file.read()), folder)
    restoration.adopt(
        Record(restoration.manifest.main, kinds.NAMESPACE, lambda: namespace, "globals")
    )
    return restoration


def restore_into(namespace: dict[str, Any], folder: str) -> restore.Restoration:
    """Load the module in `folder`, with `namespace` as its globals."""
    restoration = _open(namespace, folder)
    for record in settings.records():
        restoration.adopt(record)
    return restoration.run(cell=0)


def restore_copies(folder: str) -> restore.Restoration:
    """Load its definitions, and leave this process's settings alone."""
    restoration = _open({"__name__": "__main__"}, folder)
    manifest, ignored = restoration.manifest, {record.token for record in settings.records()}
    for key in [key for key in manifest.bindings if key[0] in ignored]:
        if key in manifest.late:
            manifest.late.remove(key)
    for token in ignored:
        manifest.definitions.pop(token, None)
    return restoration.run(cell=0)


def definitions_in(restoration: restore.Restoration) -> dict[int, tuple[str, str]]:
    """By address, the token and name of each class, function and sentinel that could be made."""
    found = {}
    for token, fields in restoration.manifest.definitions.items():
        entry = Definition(*fields)
        if kinds.BY_NAME.get(entry.kind) not in (None, kinds.NAMESPACE, kinds.CELL):
            try:
                found[id(restoration.make(token))] = token, entry.name
            except Exception:
                continue  # Raised again where it is used.
    return found


def load(namespace: dict[str, Any], *, python: tuple[int, int], entry: str, name: str) -> None:
    """Fill a module's globals. `entry` is the token of the extracted definition, if it has one."""
    _require_python(namespace["__name__"], python)
    restoration = restore_into(namespace, os.path.dirname(namespace["__file__"]))
    if entry:
        namespace.setdefault(name if name.isidentifier() else "function", restoration.make(entry))


def run(package: str, *, name: str) -> None:
    """For `python -m`: call what was extracted, with the command line's arguments."""
    values = vars(sys.modules[package])
    # Plain pickle looks for the definitions where they say they are.
    vars(sys.modules["__main__"]).update(item for item in values.items() if item[0][:2] != "__")
    _adapters.install(_adapters.GROUPS)
    values[name if name.isidentifier() else "function"](*sys.argv[1:])
