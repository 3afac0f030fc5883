"""xspawn.extract: a function and all that it reaches, as a package that any interpreter imports."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from xspawn import _core
from xspawn._context import here
from xspawn._transfer import kinds, registry, snapshot
from xspawn._transfer.capture import capture as search
from xspawn._transfer.manifest import Key
from xspawn._transfer.shipper import Shipper

# Stored with each module: see xspawn/_kept.py.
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


@dataclass(frozen=True)
class ExtractedModule:
    name: str
    """What to import."""
    root: Path
    """The folder to put on sys.path."""
    path: Path
    """The file that holds the definitions' source."""


def _root_for(fn: object) -> registry.Record | tuple[str, str]:
    notebook = here.require_notebook()
    if kind := kinds.kind_of(fn):
        return kinds.record_of(fn, kind)
    names = [name for name, value in notebook.namespace.target().items() if value is fn]
    if not callable(fn) or not names:
        raise TypeError(f"extract takes a function or class of the notebook, not {fn!r:.80}")
    return notebook.namespace.token, next((name for name in names if name[0] != "_"), names[0])


def write(
    roots: Sequence[registry.Record | Key], root: Path, entry: str = "", name: str = ""
) -> ExtractedModule:
    """`entry` and `name` are the token and the name of what the module is for, if it has them."""
    notebook = here.notebook
    files: dict[str, bytes | _core.Mapping] = {}

    def include(value: _core.StoredValue) -> str:
        name = f"{value.digest}.value"
        files[name] = _core.Mapping(value.path)
        return name

    def write_source(places: list[tuple[str, int]]) -> tuple[str, list[int | None]]:
        return _core.SOURCE_FILE, notebook.write_source(places)[1] if notebook else [None] * len(
            places
        )

    with registry.lock:
        capture = search(Shipper(), roots)
        if notebook:
            notebook.local_modules.warn(capture.modules)
        files["manifest.pickle"] = snapshot.describe(capture, write_source, include)
    if name:
        files["__main__.py"] = _MAIN.format(name=name).encode()
    files["__init__.py"] = _LOADER.format(
        python=sys.version_info[:2], entry=entry, name=name
    ).encode()
    places = list(snapshot.places_in(capture).values())
    folder = (notebook.cells if notebook else _core.CellRecord()).write_module(places, root, files)[
        0
    ]
    return ExtractedModule(folder.name, root, folder / _core.SOURCE_FILE)


def extract(fn: object, to: str | os.PathLike[str] | None) -> ExtractedModule:
    with registry.lock:
        start = _root_for(fn)
    root = Path(os.path.abspath(to) if to is not None else here.workspace["folder"])
    if isinstance(start, registry.Record):
        return write([start], root, start.token, getattr(fn, "__name__", ""))
    return write([start], root, name=start[1])
