"""xspawn.extract: a function and all that it reaches, as a package that any interpreter imports."""

import os
from dataclasses import dataclass
from pathlib import Path

from xspawn import _core
from xspawn._base import roles
from xspawn._notebook import history
from xspawn._transfer import kept
from xspawn._transfer.definitions import kinds
from xspawn._transfer.model import registry


@dataclass(frozen=True)
class ExtractedModule:
    name: str
    """What to import."""
    root: Path
    """The folder to put on sys.path."""
    path: Path
    """The file that holds the definitions' source."""


def _root_for(fn: object) -> registry.Record | tuple[str, str]:
    notebook = history.require()
    if kind := kinds.kind_of(fn):
        return kinds.record_of(fn, kind)
    names = [name for name, value in notebook.namespace.target().items() if value is fn]
    if not callable(fn) or not names:
        raise TypeError(f"extract takes a function or class of the notebook, not {fn!r:.80}")
    return notebook.namespace.uid, next((name for name in names if name[0] != "_"), names[0])


def extract(fn: object, to: str | os.PathLike[str] | None) -> ExtractedModule:
    with registry.lock:
        start = _root_for(fn)
    root = Path(os.path.abspath(to) if to is not None else roles.current.workspace["folder"])
    if isinstance(start, registry.Record):
        folder = kept.write([start], root, start.uid, getattr(fn, "__name__", ""))
    else:
        folder = kept.write([start], root, name=start[1])
    return ExtractedModule(folder.name, root, folder / _core.SOURCE_FILE)
