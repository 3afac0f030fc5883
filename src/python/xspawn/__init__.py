"""Multiprocessing that just works in Jupyter. Importing this package changes nothing."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from xspawn._errors import WorkerLost

if TYPE_CHECKING:
    from xspawn._notebook.explain import Explanation
    from xspawn._notebook.export import ExtractedModule

__all__ = ["WorkerLost", "explain", "extract"]


def extract(fn: Callable[..., Any], to: str | os.PathLike[str] | None = None) -> "ExtractedModule":
    """Write `fn`, and the definitions and values that it reaches, as an importable module.

    The module lasts as long as the kernel does, unless `to` names a folder to keep it in.
    """
    from xspawn._notebook import export

    return export.extract(fn, to)


def explain(fn: object) -> "Explanation":
    """Tell what a worker that runs `fn` would be sent, and what cannot go."""
    from xspawn._notebook import explain

    return explain.Explanation(fn)


def load_ipython_extension(shell: object) -> None:
    """Make `%load_ext xspawn` harmless in the xspawn kernel, and clear elsewhere."""
    from xspawn._context import here

    here.require_notebook()
