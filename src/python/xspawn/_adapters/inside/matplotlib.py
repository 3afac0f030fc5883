"""Figure.show in a worker. In a cell it can do nothing, since the cell's end shows all figures."""

import sys
from typing import Any

from xspawn._adapters.seams import needs
from xspawn._base.patching import wraps
from xspawn._workers import displays


@needs("Figure.show")
def adapt(library: Any) -> None:
    @wraps(library.Figure, "show")
    def _(original: Any, figure: Any, *args: Any, **kwargs: Any) -> None:
        if "inline" in sys.modules["matplotlib"].get_backend():
            displays.display(figure)
        else:
            original(figure, *args, **kwargs)
