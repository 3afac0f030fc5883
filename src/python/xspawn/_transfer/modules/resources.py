"""The threads and files that each cell has opened, to tell a change that is bound to one of them.

A library that notes "my thread is running", or keeps the number of a descriptor, would be misled in
a worker, which has neither.
"""

import os
import stat
import sys
import threading
from importlib.machinery import EXTENSION_SUFFIXES
from types import FrameType

from xspawn import _core
from xspawn._base import imports
from xspawn._transfer.modules.places import Place


def _is_file(descriptor: int) -> bool:
    """Tell whether a descriptor is a named file or a device.

    Pipes and sockets do not count, since a cell that starts workers opens many for them.
    """
    try:
        status = os.fstat(descriptor)
    except OSError:
        return False
    is_named = status.st_nlink > 0
    return is_named and (stat.S_ISREG(status.st_mode) or stat.S_ISCHR(status.st_mode))


def _is_native(module: str) -> bool:
    """Tell whether a module is compiled. Its flags may stand for native state that workers lack."""
    file = imports.file_of(sys.modules.get(module))
    return file is not None and file.endswith(tuple(EXTENSION_SUFFIXES))


class AddressFinder:
    """A pickler's `persistent_id`, which notes whether any integer is an address in memory.

    A library keeps those of its native objects, and would crash a worker that was sent one.
    """

    def __init__(self) -> None:
        self.has_found = False

    def __call__(self, obj: object) -> None:
        if type(obj) is int and _core.is_address(obj):
            self.has_found = True


class Resources:
    """The record of which run of a cell opened each thread and descriptor."""

    def __init__(self) -> None:
        # By a thread's native id or a descriptor's number, the run of the cell that opened it.
        self._threads = dict.fromkeys(_core.own_threads(), -1)
        self._descriptors = dict.fromkeys(_core.own_descriptors(), -1)
        self._run = 0

    def note(self, run: int) -> None:
        """Attribute the threads and descriptors that are new to this run of a cell."""
        self._run = run
        self._threads = {each: self._threads.get(each, run) for each in _core.own_threads()}
        self._descriptors = {n: self._descriptors.get(n, run) for n in _core.own_descriptors()}

    def modules_in_threads(self) -> set[tuple[str, int]]:
        """List each module whose code another thread is running, with the run that started it."""
        found = set()
        frames = sys._current_frames()
        for thread in threading.enumerate():
            is_other = thread is not threading.current_thread()
            frame: FrameType | None = frames.get(thread.ident or 0) if is_other else None
            run = self._threads.get(thread.native_id or 0, self._run)
            while frame is not None:
                found.add((str(frame.f_globals.get("__name__")), run))
                frame = frame.f_back
        frames.clear()
        return found

    def bond_of(self, place: Place) -> str:
        """Name the resource of this process that a place stands for, or return an empty string."""
        if place.site is None or place.how != "slot" or len(place.content) != 1:
            return ""
        [number] = place.content
        if number is True and len(place.steps) == 1 and _is_native(place.module):
            return "a flag of native code"
        is_new = type(number) is int and self._descriptors.get(number) == place.site.run
        return "an open descriptor" if is_new and _is_file(number) else ""
