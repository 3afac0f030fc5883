"""Repeating the notebook's reload of a local module, in a worker that has an older version."""

import gc
import importlib
import sys
import weakref
from typing import NamedTuple

from xspawn._base import loading, sources
from xspawn._transfer.modules import rewinding

# By a module and a name, IPython lists here each object that the name has had.
_former_objects: dict[tuple[str, str], list[weakref.ref[object]]] = {}


class Reload(NamedTuple):
    """When a module was last reloaded, in nanoseconds. It travels as a plain tuple."""

    latest: int
    # `%autoreload` gives the new code to the old functions, classes and instances too.
    latest_in_place: int = 0


def _reload_in_place(module: str) -> None:
    autoreload = importlib.import_module("IPython.extensions.autoreload")
    was_frozen = gc.get_freeze_count() > 0
    gc.unfreeze()  # IPython asks the garbage collector for the old instances.
    try:
        autoreload.superreload(sys.modules[module], old_objects=_former_objects)
    finally:
        if was_frozen:
            gc.freeze()


def catch_up(module: str, sent: int | tuple[int, int]) -> bool:
    """Reload a module if it is older than the owner's, and tell whether it was.

    Formats 2 to 4 store only the time of the latest reload.
    """
    reload = Reload(sent, sent) if isinstance(sent, int) else Reload(*sent)
    loaded_at = loading.loaded_at.get(module, 0)
    if loaded_at >= reload.latest and not sources.is_outdated(module):
        return False
    with sources.following_owner(), rewinding.clock.reloading(module):
        if reload.latest_in_place > loaded_at or reload.latest_in_place == reload.latest:
            _reload_in_place(module)
        else:
            importlib.reload(sys.modules[module])
    return True
