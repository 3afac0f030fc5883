"""The matplotlib adapter for workers, in which `Figure.show` displays an inline figure.

In a cell that method can do nothing, since the cell's end shows all figures.
"""

import sys
from collections.abc import Callable
from types import ModuleType

from xspawn._adapters.seams import needs
from xspawn._base.patching import wraps
from xspawn._workers import displays


@needs("Figure.show")
def adapt(library: ModuleType) -> None:
    @wraps(library.Figure, "show")
    def _(original: Callable[..., object], figure: object, *args: object, **kwargs: object) -> None:
        if "inline" in sys.modules["matplotlib"].get_backend():
            displays.display(figure)
        else:
            original(figure, *args, **kwargs)
