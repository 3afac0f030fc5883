"""What a process that is being started takes along: itself, and all that it reaches."""

import contextlib
import pickle
import threading
from collections.abc import Iterable, Iterator
from io import BytesIO
from typing import TYPE_CHECKING, NamedTuple

from xspawn._base import roles
from xspawn._transfer import call_pickles
from xspawn._transfer.definitions import kinds, packing
from xspawn._transfer.model import origin, registry
from xspawn._transfer.model.manifest import Key
from xspawn._transfer.modules import watch
from xspawn._transfer.send import snapshot
from xspawn._transfer.send.baseline import Inheritance
from xspawn._transfer.send.capture import Capture, capture
from xspawn._transfer.send.sender import Sender
from xspawn._transfer.send.snapshot import Snapshot
from xspawn._transfer.values import sharing

if TYPE_CHECKING:
    from multiprocessing.process import BaseProcess

# The owner's own end of a pipe or queue must close when the user drops it.
_CLOSED_BY_DROPPING = ("multiprocessing.connection", "multiprocessing.queues")


class Load(NamedTuple):
    """A packed process, ready to be sent to a clean worker."""

    snapshot: Snapshot
    # This is the process's binding in the snapshot, or else its own pickle.
    process: Key | bytes
    descriptors: list[sharing.Name]


class Starts:
    """A packer that treats a process as it does a global, so that the two can share objects."""

    def __init__(self, sender: Sender) -> None:
        self.sender = sender
        scope: dict[str, object] = {}
        self._scope = scope
        self._record = registry.add(scope, kinds.START, "a start", target=lambda: scope)

    def pack(self, process: "BaseProcess") -> Load:
        key = self._record.uid, "process"
        self._scope["process"] = process
        self.sender.is_for_start = True
        try:
            taken = snapshot.take(self.sender, [key])
        finally:
            self.sender.is_for_start = False
            self._scope.clear()
            self.sender.drop(key)
            self.sender.latest = None
        packed = taken.bindings[key]
        packed.shared = [x for x in packed.shared if type(x).__module__ not in _CLOSED_BY_DROPPING]
        return Load(taken, key, taken.descriptors)

    def review(self, process: "BaseProcess") -> list[str]:
        """Give the hints that packing would, and return the globals that the worker is to watch."""
        self._scope["process"] = process
        try:
            with registry.lock:
                found = capture(self.sender, [(self._record.uid, "process")], with_settings=False)
                return origin.current.review(found, is_for_kept_module=False)
        finally:
            self._scope.clear()


def has_initializer(arguments: Iterable[object]) -> bool:
    """Tell whether a pool worker's arguments include an initializer."""
    return any(map(callable, arguments))


def definitions_near(values: list[object]) -> set[str]:
    """Return the uids of the definitions that these values lead to, without packing anything."""
    return set(survey(values).records)


def survey(values: list[object]) -> Capture:
    """Search what these values lead to, without packing anything."""
    scope = {str(at): value for at, value in enumerate(values)}
    record = registry.add(scope, kinds.NAMESPACE, "a start", target=lambda: scope)
    try:
        with registry.lock:
            roots = [(record.uid, name) for name in scope]
            return capture(Sender(inheritance=Inheritance()), roots, with_settings=False)
    finally:
        scope.clear()


def pack_beside(process: "BaseProcess", taken: Snapshot) -> Load | None:
    """Pickle one of xspawn's own processes, to go with a snapshot that has been taken already.

    Return None if the process reaches definitions that the snapshot lacks.
    """
    stream, collector = BytesIO(), sharing.Collector()
    pickler = call_pickles.Collecting(stream, pickle.HIGHEST_PROTOCOL)
    with collector.collecting():
        pickler.dump(process)
    if any(record.uid not in taken.uids for record in pickler.records):
        return None
    return Load(taken, stream.getvalue(), [*collector.names, *taken.descriptors])


_together = threading.local()


@contextlib.contextmanager
def at_one_moment() -> Iterator[None]:
    """Wrap the start of a DataLoader's workers.

    All of them get the values that the first one got, and stay off the GPU.
    """
    before = packing.copies_device_tensors.set(True)
    _together.starts = {}
    try:
        yield
    finally:
        _together.starts = None
        packing.copies_device_tensors.reset(before)


def current(replaces_fork: bool) -> Starts:
    """Return a packer for a process. Those of one sort share theirs inside `at_one_moment`."""
    shared: dict[bool, Starts] | None = getattr(_together, "starts", None)
    if shared is None:
        return Starts(Sender(replaces_fork=replaces_fork))
    if replaces_fork not in shared:
        shared[replaces_fork] = Starts(Sender(replaces_fork=replaces_fork))
        shared[replaces_fork].sender.is_one_moment = True
    return shared[replaces_fork]


def leave_moment() -> None:
    """Leave `at_one_moment` in a fork, which never gets to the end of its owner's `with` block."""
    _together.starts = None
    packing.copies_device_tensors.set(False)


class _Review(NamedTuple):
    """The latest review of a process that was forked."""

    # The key is the running statement, and the addresses of the process's class and of its target.
    key: tuple[int, ...] = ()
    watched: tuple[str, ...] = ()


_review = _Review()


def arguments_to_watch(process: "BaseProcess") -> list[origin.WatchedArgument]:
    """Return the arguments of a process's target whose changes are to be hinted at."""
    given = vars(process)
    args, kwargs = given.get("_args", ()), given.get("_kwargs", {})
    return origin.current.review_call(given.get("_target"), args, kwargs, is_task=False)


def review_for_fork(process: "BaseProcess") -> list[origin.Watched]:
    """Give a fork's hints, and return what it is to watch.

    A loop that starts one target again and again is captured only once.
    """
    global _review
    if not (roles.is_host() and watch.current):
        return []
    key = watch.current.run, id(type(process)), id(getattr(process, "_target", None))
    if key != _review.key:
        _review = _Review(key, tuple(Starts(Sender(inheritance=Inheritance())).review(process)))
    return [*_review.watched, *arguments_to_watch(process)]
