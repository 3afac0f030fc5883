"""A function and its arguments, sent as globals are: packed once, and private to each process."""

from collections.abc import Iterable, Mapping
from typing import Any

from xspawn._transfer import kinds, registry, restore, snapshot
from xspawn._transfer.manifest import Key
from xspawn._transfer.shipper import Shipper


class Call:
    """A context, in which it can be captured."""

    def __init__(self, fn: object, args: Iterable[Any], kwargs: Mapping[str, Any]) -> None:
        scope = self._scope = {"fn": fn, "args": tuple(args), "kwargs": dict(kwargs)}
        self._record = registry.add(scope, kinds.NAMESPACE, "the call", target=lambda: scope)
        self.token = self._record.token
        self.roots: list[Key] = [(self.token, name) for name in scope]

    def __enter__(self) -> "Call":
        return self

    def __exit__(self, *exception: object) -> None:
        self._scope.clear()

    def take_snapshot(self) -> snapshot.Snapshot:
        return snapshot.take(Shipper(), self.roots)


def parts_of(scope: dict[str, Any]) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    return scope["fn"], scope["args"], scope["kwargs"]


def received(token: str) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    return parts_of(restore.definition(token))
