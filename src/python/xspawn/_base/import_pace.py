"""Running the garbage collector less often while an installed library is being imported.

An import makes hundreds of thousands of objects, and next to no garbage. At the collector's usual
pace, a fifth of `import torch` goes on searching them again and again. What this saves pays for
recording the library's state, and shortens the start of every template and cold worker.
"""

import sys
from _thread import get_ident

# These are bound now, since a cell's test may patch them.
from gc import get_threshold, set_threshold

from xspawn._base import loading

# The collector's first threshold: the number of new containers that starts a collection.
_USUAL = 2000 if sys.version_info >= (3, 13) else 700
_DURING_IMPORTS = 20_000


def _slow_down() -> bool:
    """Raise the threshold unless somebody has chosen one, and tell whether it was raised."""
    first, *others = get_threshold()
    if first == _USUAL:
        set_threshold(_DURING_IMPORTS, *others)
    return first == _USUAL


def _restore() -> None:
    """Put the usual threshold back, unless a library has set one of its own meanwhile."""
    first, *others = get_threshold()
    if first == _DURING_IMPORTS:
        set_threshold(_USUAL, *others)


# The import that has raised the threshold, as its thread and its depth among that thread's imports.
_slowed_by: tuple[int, int] | None = None


def _begin_import(which: loading.Import) -> None:
    global _slowed_by
    if not which.is_local and _slowed_by is None and _slow_down():
        _slowed_by = get_ident(), len(loading.under_way())


def _end_import(which: loading.Import) -> None:
    global _slowed_by
    if _slowed_by == (get_ident(), len(loading.under_way())):
        _slowed_by = None
        _restore()


def install() -> None:
    if _begin_import not in loading.on_begin:
        loading.on_begin.append(_begin_import)
        loading.on_end.append(_end_import)
