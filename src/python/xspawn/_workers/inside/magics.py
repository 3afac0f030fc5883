"""The `get_ipython` that a cell's magics and ! commands call in a clean worker."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


def get_ipython() -> "InteractiveShell":
    """Return this worker's own shell. IPython is imported only now, since that is slow."""
    return importlib.import_module("xspawn._workers.inside.shell").get()
