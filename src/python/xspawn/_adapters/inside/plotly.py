"""plotly, in a notebook's worker: it finds no IPython, and would open a browser. Read against 6."""

import os
from typing import Any

from xspawn._adapters.seams import needs
from xspawn._base import roles


@needs("renderers")
def adapt(library: Any) -> None:
    if roles.is_for_notebook() and not os.environ.get("PLOTLY_RENDERER"):
        library.renderers.default = "plotly_mimetype"
