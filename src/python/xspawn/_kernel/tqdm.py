"""Making tqdm show widgets in the kernel, and text in its forks. Read against tqdm 4.70."""

import importlib
from types import ModuleType

from xspawn._base import imports, roles
from xspawn._os.this import system


def _choose_widgets(autonotebook: ModuleType) -> None:
    """Choose tqdm's widgets, which tqdm itself does only if ipykernel has been imported."""
    if roles.is_host():
        notebook = importlib.import_module("tqdm.notebook")
        if notebook.IProgress is not None:
            vars(autonotebook).update(tqdm=notebook.tqdm, trange=notebook.trange)


def _use_text_in_forks(notebook: ModuleType) -> None:
    """Give forks text bars. A fork has no comms, so its widget would never move."""

    def make_plain(cls: type, *args: object, **kwargs: object) -> object:
        kwargs.pop("display", None)
        return notebook.std_tqdm(*args, **kwargs)

    def switch() -> None:
        notebook.tqdm_notebook.__new__ = staticmethod(make_plain)

    system.after_fork(switch)


def install() -> None:
    imports.when_imported("tqdm.autonotebook", _choose_widgets)
    imports.when_imported("tqdm.notebook", _use_text_in_forks)
