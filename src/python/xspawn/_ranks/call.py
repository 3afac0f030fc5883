"""A function and its arguments, which travel as globals do.

They are packed once, and each process gets a private copy.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from xspawn._transfer.definitions import kinds, references
from xspawn._transfer.model import registry
from xspawn._transfer.model.manifest import Key
from xspawn._transfer.send import snapshot
from xspawn._transfer.send.sender import Sender


class Limits(NamedTuple):
    """The checked options that shape a group of ranks."""

    nprocs: int  # Each host runs this many ranks.
    variables: dict[str, str]  # The user has asked for these further environment variables.
    timeout: float | None
    max_restarts: int
    grace: float


class SendableCall:
    """A function with its arguments, registered as a namespace that a snapshot can capture.

    Use it as a context manager. On exit it drops its references to the user's objects.
    """

    def __init__(self, fn: object, args: Iterable[object], kwargs: Mapping[str, object]) -> None:
        scope = {"fn": fn, "args": tuple(args), "kwargs": dict(kwargs)}
        self._scope = scope
        self._record = registry.add(scope, kinds.NAMESPACE, "the call", target=lambda: scope)
        self.function = fn
        self.uid = self._record.uid
        self.roots: list[Key] = [(self.uid, name) for name in scope]

    def __enter__(self) -> "SendableCall":
        return self

    def __exit__(self, *exception: object) -> None:
        self._scope.clear()
        self.function = None

    def take_snapshot(self, replaces_fork: bool = False) -> snapshot.Snapshot:
        sender = Sender(replaces_fork=replaces_fork)
        sender.is_for_start = True
        return snapshot.take(sender, self.roots)


class CallParts(NamedTuple):
    """The function and the arguments of a `SendableCall`, as a worker has restored them."""

    function: Callable[..., object]
    args: tuple[object, ...]
    kwargs: dict[str, object]


def parts_of(scope: dict[str, Any]) -> CallParts:
    """Return the parts of a call, given its restored namespace."""
    return CallParts(scope["fn"], scope["args"], scope["kwargs"])


def received(uid: str) -> CallParts:
    """Return the parts of the call with this uid, which the worker's snapshot has brought."""
    return parts_of(references.definition(uid))
