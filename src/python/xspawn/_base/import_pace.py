"""Running the garbage collector less often while an installed library is being imported.

An import makes hundreds of thousands of objects, and next to no garbage. At the collector's usual
pace, a fifth of `import torch` goes on searching them again and again. What this saves pays for
recording the library's state, and shortens the start of every template and cold worker.
"""

import sys
from _thread import get_ident

# These functions are bound now, since a test in a cell may patch the `gc` module.
from gc import freeze, get_count, get_freeze_count, get_threshold, set_threshold, unfreeze

from xspawn._base import loading

# These are values of the collector's first threshold, which is the number of new containers that
# starts a collection.
_USUAL = 2000 if sys.version_info >= (3, 13) else 700
_DURING_IMPORTS = 20_000
_NEVER = 2**30
# Python 3.12 freezes a few hundred objects by itself. A call of `gc.freeze` takes far more.
_FEW_FROZEN = 5000


def _replace_threshold(expected: int, wanted: int) -> bool:
    """Set the first threshold if it has the expected value, and tell whether it had.

    A threshold that other code has chosen is thus left alone.
    """
    first, *others = get_threshold()
    if first == expected:
        set_threshold(wanted, *others)
    return first == expected


def suspend() -> None:
    """Stop garbage collection until `resume`. A template collects once, after its imports."""
    _replace_threshold(_USUAL, _NEVER)


def resume() -> None:
    _replace_threshold(_NEVER, _USUAL)


def promote_survivors() -> None:
    """Move all objects to the oldest generation, without the searches that would take them there.

    Nothing is done if other code has frozen objects, since this would thaw them.
    """
    if get_freeze_count() < _FEW_FROZEN:
        freeze()
        unfreeze()


# This identifies the import that has raised the threshold, by its thread and by its depth among
# that thread's imports.
_slowed_by: tuple[int, int] | None = None
_collections_before = 0  # This is the count of young collections as that import began.


def _begin_import(which: loading.Import) -> None:
    global _slowed_by, _collections_before
    if not which.is_local and _slowed_by is None and _replace_threshold(_USUAL, _DURING_IMPORTS):
        _slowed_by = get_ident(), len(loading.under_way())
        _, _collections_before, _ = get_count()


def _end_import(which: loading.Import) -> None:
    global _slowed_by
    if _slowed_by == (get_ident(), len(loading.under_way())):
        _slowed_by = None
        _, collections, _ = get_count()
        # A collection during the import has freed the cell's own young garbage.
        if _replace_threshold(_DURING_IMPORTS, _USUAL) and collections != _collections_before:
            promote_survivors()


def install() -> None:
    if _begin_import not in loading.on_begin:
        loading.on_begin.append(_begin_import)
        loading.on_end.append(_end_import)
