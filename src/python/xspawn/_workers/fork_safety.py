"""Whether a fork of this process is certain to work: no device, no thread pool that has run."""

import threading

from xspawn import _core
from xspawn._base import loading
from xspawn._transfer import moments

# Those of the front end, and those that an import has made: OpenBLAS parks its own for a fork.
_harmless: set[int] = set()
_before_import: set[int] = set()


def _threads() -> set[int]:
    return set(_core.own_threads())


def _begin_import(_: loading.Import) -> None:
    global _before_import
    _before_import = _before_import if loading.under_way() else _threads()


def _end_import(_: loading.Import) -> None:
    _harmless.update(() if loading.under_way() else _threads() - _before_import)


def watch() -> None:
    """For a process in which none of the user's code has run."""
    if not _harmless:
        _harmless.update(_threads())
        loading.on_begin.append(_begin_import)
        loading.on_end.append(_end_import)


def is_certain() -> bool:
    native = _threads() - _harmless - {thread.native_id for thread in threading.enumerate()}
    return not (native or _core.cuda_initialised() or moments.users_threads())
