"""The plotly adapter for a notebook's worker, which has no IPython and would open a browser.

Read against plotly 6.
"""

import os
from types import ModuleType

from xspawn._adapters.seams import needs
from xspawn._base import roles


@needs("renderers")
def adapt(library: ModuleType) -> None:
    if roles.is_for_notebook() and not os.environ.get("PLOTLY_RENDERER"):
        library.renderers.default = "plotly_mimetype"
