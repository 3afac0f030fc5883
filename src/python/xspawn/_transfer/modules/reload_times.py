"""The notebook's reloads of its local modules, which reloading.py repeats in live workers."""

import sys
import types
import weakref
from time import time_ns

from xspawn._transfer.modules.reloading import Reload


class ReloadTimes:
    """The times at which local modules have been reloaded or patched."""

    def __init__(self) -> None:
        # The keys are the modules' names, in the order in which workers repeat the reloads.
        self.by_module: dict[str, Reload] = {}
        self._modules: dict[str, weakref.ref[types.ModuleType]] = {}
        self._before_in_place: Reload | None = None

    def note_import(self, name: str) -> None:
        """Count it as a reload if a module was deleted from sys.modules and is imported anew."""
        module = sys.modules.get(name)
        if type(module) is not types.ModuleType:
            return
        if name in self._modules and self._modules[name]() is not module:
            self.note_reload(name)
        self._modules[name] = weakref.ref(module)

    def note_reload(self, name: str) -> None:
        """Record that a module's source has run again, and move its entry to the end."""
        now, earlier = time_ns(), self.by_module.pop(name, Reload(0))
        self.by_module[name] = Reload(now, earlier.latest_in_place, now)

    def begin_in_place(self, name: str) -> None:
        """Prepare for a reload by `%autoreload`, which also updates the module's old objects."""
        self._before_in_place = self.by_module.get(name)

    def end_in_place(self, name: str) -> bool:
        """Record such a reload if its source has run to the end, and tell whether it has."""
        has_reloaded = self.by_module.get(name) != self._before_in_place
        if has_reloaded:
            now = time_ns()
            self.by_module[name] = Reload(now, now, now)
        return has_reloaded

    def note_patch(self, name: str) -> None:
        """Record that `%autoreload` has changed a module without running its source again."""
        now, earlier = time_ns(), self.by_module.get(name, Reload(0, 0, 0))
        self.by_module[name] = Reload(now, now, earlier.latest_run)
