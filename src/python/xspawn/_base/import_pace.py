"""Running the garbage collector less while an installed library is being imported.

An import makes hundreds of thousands of objects, and next to no garbage. At the collector's usual
pace, a fifth of `import torch` goes on searching them again and again. Here each is searched once.
What this saves pays for recording the library's state, and shortens the start of every template and
cold worker.
"""

import sys
from _thread import get_ident

# These functions are bound now, since a test in a cell may patch the `gc` module.
from gc import (
    collect,
    freeze,
    get_count,
    get_freeze_count,
    get_threshold,
    isenabled,
    set_threshold,
    unfreeze,
)

from xspawn._base import loading

# The first of the collector's thresholds is the number of new containers that starts a collection
# of the youngest generation. The second is the number of those that starts one of the next.
_Thresholds = tuple[int, int]
_USUAL = (2000 if sys.version_info >= (3, 13) else 700, 10)
_DURING_IMPORTS = (4000, 1000)
# Python 3.12 freezes a few hundred objects by itself. A call of `gc.freeze` takes far more.
_FEW_FROZEN = 5000


def _replace_thresholds(expected: _Thresholds, wanted: _Thresholds) -> bool:
    """Set the thresholds if they have the expected values, and tell whether they had.

    Thresholds that other code has chosen are thus left alone.
    """
    first, second, third = get_threshold()
    if (first, second) == expected:
        set_threshold(*wanted, third)
    return (first, second) == expected


def promote_survivors() -> None:
    """Move all objects to the oldest generation, without the searches that would take them there.

    Nothing is done if other code has frozen objects, since this would thaw them.
    """
    if get_freeze_count() < _FEW_FROZEN:
        freeze()
        unfreeze()


# This identifies the import that has raised the thresholds, by its thread and by its depth among
# that thread's imports.
_slowed_by: tuple[int, int] | None = None


def _begin_import(which: loading.Import) -> None:
    global _slowed_by
    is_due = not which.is_local and _slowed_by is None and isenabled()
    if is_due and _replace_thresholds(_USUAL, _DURING_IMPORTS):
        _slowed_by = get_ident(), len(loading.under_way())
        _, collections, _ = get_count()
        if collections:  # The middle generation may hold garbage, which must not be promoted.
            collect(1)


def _end_import(which: loading.Import) -> None:
    global _slowed_by
    if _slowed_by != (get_ident(), len(loading.under_way())):
        return
    _slowed_by = None
    _, collections, _ = get_count()
    if collections:  # The import was a large one.
        collect(0)
        promote_survivors()
    if not _replace_thresholds(_DURING_IMPORTS, _USUAL):
        # The library has chosen a first threshold, and would expect the usual second one with it.
        first, _, _ = get_threshold()
        _replace_thresholds((first, _DURING_IMPORTS[1]), (first, _USUAL[1]))


def install() -> None:
    if _begin_import not in loading.on_begin:
        loading.on_begin.append(_begin_import)
        loading.on_end.append(_end_import)
