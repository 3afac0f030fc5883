"""The adapter for `%autoreload`, which gives a module's old functions and classes the new code.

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
            watch.current.tracking.note_patch(module.__name__)


@barrier.guarded("code that %autoreload has taken")
def _note_reloading(module: ModuleType) -> None:
    if imports.is_local(module) and watch.current:
        watch.current.tracking.begin_reload_in_place(module.__name__)


@barrier.guarded("code that %autoreload has taken")
def _note_reloaded(module: ModuleType) -> None:
    if imports.is_local(module) and watch.current:
        watch.current.tracking.end_reload_in_place(module.__name__)


@needs("superreload")
def adapt_reloading(library: ModuleType) -> None:
    @wraps(library, "superreload")
    def _(
        original: Callable[..., object], module: ModuleType, *args: object, **kwargs: object
    ) -> object:
        _note_reloading(module)
        try:
            return original(module, *args, **kwargs)
        finally:
            _note_reloaded(module)


@needs(
    # A worker repeats a patch with the last four; see _transfer/modules/reloading.py.
    DeduperReloader="maybe_reload_module "
    "_build_dependency_graph detect_autoreload _check_dependents _patch_namespace"
)
def adapt_patching(library: ModuleType) -> None:
    """Adapt the reloader that patches changed functions without importing their module again."""

    @wraps(library.DeduperReloader, "maybe_reload_module")
    def _(original: Callable[..., object], reloader: object, module: ModuleType) -> object:
        if has_patched := original(reloader, module):
            _note_patched(module)
        return has_patched
