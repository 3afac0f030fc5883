"""The adapter for `%autoreload`, which can patch a module's functions without importing it again.

Read against IPython 9.
"""

from collections.abc import Callable
from types import ModuleType

from xspawn._adapters.seams import needs
from xspawn._base import barrier, imports, sources
from xspawn._base.patching import wraps
from xspawn._transfer.modules import watch


@barrier.guarded("code that %autoreload has taken")
def _note_patched(module: ModuleType) -> None:
    if imports.is_local(module):
        sources.note_file(module.__name__)
        if watch.current:
            watch.current.tracking.note_reload(module.__name__)
            watch.current.tracking.absorb()


@needs("DeduperReloader.maybe_reload_module")
def adapt(library: ModuleType) -> None:
    @wraps(library.DeduperReloader, "maybe_reload_module")
    def _(original: Callable[..., object], reloader: object, module: ModuleType) -> object:
        if has_patched := original(reloader, module):
            _note_patched(module)
        return has_patched
