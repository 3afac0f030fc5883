"""A function and its arguments, sent as globals are: packed once, and private to each process."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from xspawn._transfer.definitions import kinds, references
from xspawn._transfer.model import registry
from xspawn._transfer.model.manifest import Key
from xspawn._transfer.send import snapshot
from xspawn._transfer.send.sender import Sender


class Limits(NamedTuple):
    nprocs: int
    variables: dict[str, str]
    timeout: float | None
    max_restarts: int
    grace: float


class Call:
    """A context, in which it can be captured."""

    def __init__(self, fn: object, args: Iterable[Any], kwargs: Mapping[str, Any]) -> None:
        scope = self._scope = {"fn": fn, "args": tuple(args), "kwargs": dict(kwargs)}
        self._record = registry.add(scope, kinds.NAMESPACE, "the call", target=lambda: scope)
        self.function = fn
        self.uid = self._record.uid
        self.roots: list[Key] = [(self.uid, name) for name in scope]

    def __enter__(self) -> "Call":
        return self

    def __exit__(self, *exception: object) -> None:
        self._scope.clear()
        self.function = None

    def take_snapshot(self) -> snapshot.Snapshot:
        return snapshot.take(Sender(), self.roots)


def parts_of(scope: dict[str, Any]) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    return scope["fn"], scope["args"], scope["kwargs"]


def received(uid: str) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    return parts_of(references.definition(uid))
