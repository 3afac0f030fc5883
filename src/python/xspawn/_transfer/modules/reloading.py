"""Repeating the notebook's reload of a local module, in a worker that has an older version."""

import ast
import gc
import importlib
import sys
import weakref
from typing import NamedTuple

from xspawn._base import loading, sources
from xspawn._transfer.modules import rewinding, set_ups

# By a module and a name, IPython lists here each object that the name has had.
_former_objects: dict[tuple[str, str], list[weakref.ref[object]]] = {}


class Reload(NamedTuple):
    """When a module was last reloaded, in nanoseconds. It travels as a plain tuple."""

    latest: int
    # `%autoreload` gives the new code to the old functions, classes and instances too.
    latest_in_place: int = 0
    # `%autoreload` often only patches a module. This is when the whole source last ran again, or 0
    # if it never has. The field is None in a kept module that was written without it.
    latest_run: int | None = None


def _reload_in_place(module: str) -> None:
    autoreload = importlib.import_module("IPython.extensions.autoreload")
    was_frozen = gc.get_freeze_count() > 0
    gc.unfreeze()  # IPython asks the garbage collector for the old instances.
    try:
        autoreload.superreload(sys.modules[module], old_objects=_former_objects)
    except Exception:
        # IPython may fail to update an old function, as it then has in the notebook too.
        if sources.is_outdated(module):
            raise
    finally:
        if was_frozen:
            gc.freeze()


def _patch(module: str) -> bool:
    """Patch a module to the owner's version as `%autoreload` does, and tell whether that worked."""
    patching = importlib.import_module("IPython.extensions.deduperreload.deduperreload")
    versions = sources.running_version(module), sources.expected_version(module)
    old, new = (ast.parse(bytes(each.source)) for each in versions)
    reloader = patching.DeduperReloader()
    reloader._build_dependency_graph(new)
    is_patchable = reloader.detect_autoreload(old, new) and reloader._check_dependents()
    if has_patched := bool(is_patchable and reloader._patch_namespace(sys.modules[module])):
        sources.note_expected(module)
    return has_patched


def catch_up(module: str, sent: int | tuple[int, ...]) -> bool:
    """Bring a module to the owner's version, and tell whether its source had to run again.

    Formats 2 to 4 store only the time of the latest reload.
    """
    reload = Reload(sent, sent) if isinstance(sent, int) else Reload(*sent)
    loaded_at = loading.loaded_at.get(module, 0)
    has_run = loaded_at >= (reload.latest if reload.latest_run is None else reload.latest_run)
    if has_run and not sources.is_outdated(module):
        return False
    if has_run and reload.latest_run not in (None, reload.latest) and _patch(module):
        return False
    with sources.following_owner(), rewinding.clock.reloading(module), set_ups.kept_in(module):
        if reload.latest_in_place > loaded_at or reload.latest_in_place == reload.latest:
            _reload_in_place(module)
        else:
            importlib.reload(sys.modules[module])
    return True
