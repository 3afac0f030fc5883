"""The `get_ipython` that a cell's magics and ! commands call in a clean worker."""

import importlib
from typing import Any


def get_ipython() -> Any:
    """Return this worker's own shell. IPython is imported only now, since that is slow."""
    return importlib.import_module("xspawn._workers.inside.shell").get()
