"""Globals that the user made shared: locks, queues, pipes, values and proxies.

multiprocessing pickles them only while it starts a process. A live pool needs them later too, so a
handle travels as a name, which the worker redeems at its start or with its owner.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator

from xspawn._os.this import system
from xspawn._stored import stored

Name = tuple[int, int]  # The handle's number in the owner, and what it is of.

inherited: dict[Name, int] = {}
redeem: list[Callable[[Name], int]] = []


def name_of(fd: int) -> Name:
    return fd, system.identity_of(fd)


def is_open(name: Name) -> bool:
    try:
        return name_of(name[0]) == name
    except OSError:
        return False


@stored
class Descriptor:
    """Has the interface of multiprocessing's DupFd."""

    def __init__(self, fd: int) -> None:
        self.name = name_of(fd)

    def detach(self) -> int:
        if self.name in inherited:
            return system.copy_handle(inherited[self.name])
        if not redeem:
            raise OSError("what is shared with workers cannot be used outside them")
        return redeem[0](self.name)


def collector() -> "Collector | None":
    """The one that is at work in this thread."""
    popen = sys.modules["multiprocessing.context"].get_spawning_popen()
    return popen if type(popen) is Collector else None


class Collector:
    """Plays the process being started, and notes the descriptors that it would inherit."""

    DupFd = Descriptor

    def __init__(self) -> None:
        self.names: list[Name] = []

    def duplicate_for_child(self, fd: int) -> int:
        self.names.append(name_of(fd))
        return fd

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        context = sys.modules.get("multiprocessing.context")
        if context is None:
            yield
            return
        before = context.get_spawning_popen()
        context.set_spawning_popen(self)
        try:
            yield
        finally:
            context.set_spawning_popen(before)
