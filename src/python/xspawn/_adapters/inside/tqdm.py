"""The tqdm adapter for workers: each bar is a line that the relay updates, with no cursor moves.

Read against tqdm 4.67.
"""

import itertools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING

from xspawn import _core
from xspawn._adapters.seams import needs
from xspawn._base import roles
from xspawn._base.patching import assign, wraps

if TYPE_CHECKING:
    from xspawn._adapters.library_types import Bar

_numbers = itertools.count()


def _is_relayed(bar: "Bar") -> bool:
    file = getattr(bar.fp, "_wrapped", bar.fp)
    return roles.is_worker() and file in (sys.__stdout__, sys.__stderr__)


@needs(tqdm="display clear ().fp ().disable")
def adapt(std: ModuleType) -> None:
    @wraps(std.tqdm, "display")
    def _(
        original: Callable[..., object], bar: "Bar", msg: str | None = None, pos: int | None = None
    ) -> object:
        if not _is_relayed(bar):
            return original(bar, msg, pos)
        text = str(bar) if msg is None else msg
        # tqdm disables a bar as it closes it, and then ends the line if the bar is to stay.
        # The relay shows bars in the order of their keys.
        key = vars(bar).setdefault("_xspawn_key", f"{next(_numbers):09}")
        roles.current.emit(_core.Event.bar(key, "" if bar.disable else text))
        if bar.disable:
            if roles.current.shows_in_notebook or roles.current.is_function_job:
                # A notebook shows stderr in the colour of an error.
                bar.fp = sys.__stdout__ or bar.fp
            bar.fp.write(text)
        return False

    @wraps(std.tqdm, "clear")
    def _(original: Callable[..., object], bar: "Bar", *args: object, **kwargs: object) -> None:
        if not bar.disable and not _is_relayed(bar):
            original(bar, *args, **kwargs)


@needs("std_tqdm tqdm tqdm_notebook")
def adapt_notebook(notebook: ModuleType) -> None:
    """Replace the widget bar by the plain one.

    The plain bar gets the worker's label, and is still there in a saved notebook.
    """

    def make_plain(cls: type, *args: object, **kwargs: object) -> object:
        kwargs.pop("display", None)
        return notebook.std_tqdm(*args, **kwargs)

    # A fork has the widget's class under the names that the notebook imported.
    assign(notebook.tqdm_notebook, "__new__", staticmethod(make_plain))
    for name in ("tqdm", "tqdm_notebook"):
        assign(notebook, name, notebook.std_tqdm)
