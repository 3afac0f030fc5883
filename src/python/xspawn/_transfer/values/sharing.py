"""Globals that the user made shared: locks, queues, pipes, values and proxies.

multiprocessing pickles them only while it starts a process. A live pool needs them later too, so a
descriptor travels as a name. A worker has either inherited the descriptor under that name at its
start, or asks its owner for it.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator

from xspawn._os.this import system
from xspawn._stored import stored

# A descriptor's number in the owner, and the identity of the file behind it. The identity shows
# whether the number has been reused.
Name = tuple[int, int]

inherited: dict[Name, int] = {}  # This maps each name to this worker's own descriptor.
# In a worker, this is the function that asks the owner for a descriptor.
redeem: Callable[[Name], int] | None = None


def name_of(fd: int) -> Name:
    return fd, system.identity_of(fd)


def is_open(name: Name) -> bool:
    """Tell whether a name's descriptor still refers to the same file in this process."""
    fd, _ = name
    try:
        return name_of(fd) == name
    except OSError:
        return False


@stored
class Descriptor:
    """A descriptor on its way to a worker, with the interface of multiprocessing's DupFd."""

    def __init__(self, fd: int) -> None:
        self.name = name_of(fd)

    def detach(self) -> int:
        """Return a new descriptor for the file, which the caller must close."""
        if self.name in inherited:
            return system.copy_handle(inherited[self.name])
        if redeem is None:
            raise OSError("what is shared with workers cannot be used outside them")
        return redeem(self.name)


def collector() -> "Collector | None":
    """Return the Collector that is active in this thread, or None."""
    popen = sys.modules["multiprocessing.context"].get_spawning_popen()
    return popen if type(popen) is Collector else None


class Collector:
    """A stand-in for multiprocessing's Popen, which notes the descriptors that a child needs."""

    DupFd = Descriptor

    def __init__(self) -> None:
        self.names: list[Name] = []

    def duplicate_for_child(self, fd: int) -> int:
        self.names.append(name_of(fd))
        return fd

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Make multiprocessing believe, inside the block, that a process is being started."""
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
