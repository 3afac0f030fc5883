"""tqdm, in a worker: each bar is a line that the relay updates in place, with no cursor moves.

Read against tqdm 4.67.
"""

import sys
from typing import Any

from xspawn._adapters.patching import wraps
from xspawn._context import here


def _is_relayed(bar: Any) -> bool:
    file = getattr(bar.fp, "_wrapped", bar.fp)
    return here.board is not None and file in (sys.__stdout__, sys.__stderr__)


def adapt(std: Any) -> None:
    @wraps(std.tqdm, "display")
    def _(original: Any, bar: Any, msg: str | None = None, pos: int | None = None) -> Any:
        if not _is_relayed(bar):
            return original(bar, msg, pos)
        text = str(bar) if msg is None else msg
        # tqdm disables a bar as it closes it, and then ends the line if the bar is to stay.
        here.emit("bar", bar=f"{id(bar):x}", text="" if bar.disable else text)
        if bar.disable:
            if here.workspace.get("is_notebooks"):  # Which shows stderr in the colour of an error.
                bar.fp = sys.__stdout__
            bar.fp.write(text)
        return False

    @wraps(std.tqdm, "clear")
    def _(original: Any, bar: Any, *args: Any, **kwargs: Any) -> None:
        if not bar.disable and not _is_relayed(bar):
            original(bar, *args, **kwargs)


def adapt_notebook(notebook: Any) -> None:
    """A worker cannot have widgets, so it gets the plain bar."""
    notebook.tqdm = notebook.tqdm_notebook = notebook.std_tqdm
