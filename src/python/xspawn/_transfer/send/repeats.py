"""A quick check that a hand-over would capture what the last did, as in a loop of `submit`.

The check reads each binding that the last capture reached, and so is as exact as a new capture. It
saves only the search.
"""

from collections.abc import Sequence, Set
from typing import NamedTuple

from xspawn._transfer.definitions import kinds
from xspawn._transfer.definitions.packed import PackedValue
from xspawn._transfer.model import registry
from xspawn._transfer.model.manifest import Key
from xspawn._transfer.model.registry import Record
from xspawn._transfer.modules import settings
from xspawn._transfer.send.baseline import is_leaf
from xspawn._transfer.send.capture import Capture
from xspawn._transfer.send.sender import Sender


class _Leaf(NamedTuple):
    """A binding that cannot change in place."""

    record: Record
    name: str
    value: object
    epoch: int


def can_repeat(found: Capture) -> bool:
    """Tell whether a capture has reached only names that it knew beforehand."""
    scopes = [record for record in found.records.values() if record.kind is kinds.NAMESPACE]
    has_one_scope = all(scope is found.main for scope in scopes)
    return has_one_scope and not found.has_whole_scopes and not found.asks_for_subclasses


class Repeat:
    """A record of what a capture has read. It is made and used under `registry.lock`."""

    def __init__(self, found: Capture, roots: Sequence[Record | Key], modules: Set[str]) -> None:
        self._roots, self._named_modules = list(roots), modules
        self._modules = frozenset(found.own_modules)
        self._scope = found.main.target()
        # A string or a built-in's name reaches a global as soon as there is one.
        self._unbound = (found.words | found.named) - self._scope.keys()
        self._readings = settings.Readings()
        self._leaves: list[_Leaf] = []
        self._others: list[tuple[Record, str, PackedValue]] = []
        for (uid, name), packed in found.bindings.items():
            record = registry.by_uid[uid]
            if record.kind.lazy and record.kind.vouches_for(name):
                continue
            value = record.kind.read(record.target(), name)
            if is_leaf(value) and not record.kind.volatile:
                self._leaves.append(_Leaf(record, name, value, record.sent.epoch(name, value)))
            else:
                self._others.append((record, name, packed))
        self._names = [
            (record, list(record.kind.names(record.target()) or ()))
            for record in found.records.values()
            if not record.kind.lazy and record.uid in found.names
        ]

    def holds(self, sender: Sender, roots: Sequence[Record | Key], modules: Set[str]) -> bool:
        """Tell whether a new capture of these roots would equal the recorded one."""
        if roots != self._roots or modules != self._named_modules:
            return False
        for record, name, value, epoch in self._leaves:
            if record.kind.read(record.target(), name) is not value:
                return False
            if record.sent.epoch(name, value) != epoch:
                return False
        for record, names in self._names:
            obj = record.target()
            if obj is None or names != list(record.kind.names(obj) or ()):
                return False
            if record.kind is kinds.FUNCTION and obj.__code__ is not record.code:
                return False
        if not self._scope.keys().isdisjoint(self._unbound):
            return False
        return self._readings.are_current(self._modules) and self._packs_alike(sender)

    def _packs_alike(self, sender: Sender) -> bool:
        if not self._others:
            return True
        sender.begin(exact=False)
        try:
            is_alike = all(
                _is_alike(sender.pack(record, name), packed)
                for record, name, packed in self._others
            )
        finally:
            is_settled = sender.end()
        return is_alike and is_settled


def _is_alike(new: PackedValue, old: PackedValue) -> bool:
    """Compare two packings. An inherited value has no version, so its records count too."""
    return new is old or (new.version == old.version and new.records == old.records)
