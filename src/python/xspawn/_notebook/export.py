"""xspawn.extract, which writes a function and all that it reaches as an importable package."""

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
    """The package that `extract` has written.

    Attributes:
        name: The name to import.
        root: The folder to put on `sys.path`.
        path: The file that holds the source of the definitions.

    Example:
        def double(number):
            return 2 * number

        module = xspawn.extract(double)
        assert module.path.is_relative_to(module.root / module.name)
        print(module.path.read_text())
    """

    name: str
    root: Path
    path: Path


def _root_for(fn: object) -> registry.Record | tuple[str, str]:
    """Return the definition's record, or else the key of a global that holds the callable."""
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
        _, global_name = start
        folder = kept.write([start], root, name=global_name)
    return ExtractedModule(folder.name, root, folder / _core.SOURCE_FILE)
