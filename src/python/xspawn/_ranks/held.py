"""The state of this process's own runs that their folders lack. `xspawn.last()` reads it."""

import os
import shutil
import weakref
from collections.abc import Sequence

from xspawn import _core
from xspawn._base import roles
from xspawn._os.this import system
from xspawn._ranks.map_results import MapResults


def _remove(path: str, owner: int) -> None:
    """Remove a run's folder, unless this process is only a fork of its owner."""
    if os.getpid() == owner:
        shutil.rmtree(path, ignore_errors=True)


class HeldRun:
    """The in-memory side of a run that this process has started.

    The object lives while it is the latest run, has a Job, or has something left to save. The
    folder of an unlisted run is removed with it.
    """

    def __init__(
        self,
        folder: _core.JobFolder,
        hosted: _core.HostedJob | None = None,
        classes: Sequence[type] = (),
        item_writer: _core.ItemWriter | None = None,
    ) -> None:
        self.folder = folder
        # These two hold what a full disk had no room for: of a launch, and of a map.
        self.hosted = hosted
        self.item_writer = item_writer
        # Holding the classes keeps results their instances if a cell defines the names again.
        self._classes = classes
        _by_key[folder.path] = _by_key[folder.plan["id"]] = self
        if os.path.dirname(folder.path) == unlisted_folder():
            removal = weakref.finalize(self, _remove, folder.path, os.getpid())
            removal.atexit = False  # type: ignore[misc]


_by_key: weakref.WeakValueDictionary[str, HeldRun] = weakref.WeakValueDictionary()
latest: HeldRun | MapResults | None = None  # This is the latest run of this process.
system.after_fork(_by_key.clear)


def unlisted_folder() -> str:
    """Return the parent of the folders that last no longer than this process."""
    return os.path.join(roles.current.workspace["folder"], "runs")


def find(id_or_path: str) -> HeldRun | None:
    return _by_key.get(id_or_path)


def unlist(folder: _core.JobFolder) -> None:
    """Move an ended job off the list of jobs, and hold it for as long as it is the latest run."""
    global latest
    path = os.path.join(unlisted_folder(), folder.plan["id"])
    try:
        os.makedirs(unlisted_folder(), exist_ok=True)
        shutil.move(folder.path, path)
    except OSError:
        shutil.rmtree(path, ignore_errors=True)
        folder.remove()
        return
    moved = HeldRun(_core.JobFolder(path))
    if isinstance(latest, HeldRun) and latest.folder.path == folder.path:
        latest = moved
