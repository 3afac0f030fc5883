"""tqdm: widgets in the kernel, and text in its forks. Read against tqdm 4.70."""

import importlib
from typing import Any

from xspawn._base import imports, roles
from xspawn._os.this import system


def _choose_widgets(autonotebook: Any) -> None:
    """tqdm knows a notebook by ipykernel's being imported."""
    if roles.is_host():
        notebook = importlib.import_module("tqdm.notebook")
        if notebook.IProgress is not None:
            autonotebook.tqdm, autonotebook.trange = notebook.tqdm, notebook.trange


def _use_text_in_forks(notebook: Any) -> None:
    """A fork has no comms, so its widget would never move."""

    def make_plain(cls: type, *args: Any, **kwargs: Any) -> object:
        kwargs.pop("display", None)
        return notebook.std_tqdm(*args, **kwargs)

    def switch() -> None:
        notebook.tqdm_notebook.__new__ = staticmethod(make_plain)

    system.after_fork(switch)


def install() -> None:
    imports.when_imported("tqdm.autonotebook", _choose_widgets)
    imports.when_imported("tqdm.notebook", _use_text_in_forks)
