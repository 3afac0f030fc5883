"""A worker's requests to its owner, for what no hand-over brought it.

That is a definition that came through a queue, a name that a pickle asks of `__main__`, or the
descriptor behind a shared global. The owner answers from a thread, with the values of that moment.
"""

import contextlib
import functools
import os
import pickle
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

from xspawn import _core
from xspawn._context import here
from xspawn._transfer import registry, restore, sharing, snapshot
from xspawn._transfer.manifest import Key
from xspawn._transfer.registry import Record
from xspawn._transfer.shipper import Shipper


@contextlib.contextmanager
def _request(kind: str, subject: object) -> Iterator[tuple[Any, list[int]]]:
    """What the answer names stays valid inside the block."""
    if here.owner is None:
        raise LookupError("this process has no owner to ask")
    near, far = _core.packet_sockets()
    try:
        try:
            _core.send(here.owner, pickle.dumps((kind, subject)), [far])
        finally:
            os.close(far)
        reply = _core.receive(near)
        succeeded, value = pickle.loads(reply[0]) if reply else (False, "its owner has gone")
        if not reply or not succeeded:
            raise LookupError(value)
        yield value, reply[1]
    finally:
        os.close(near)


def redeem(name: sharing.Name) -> int:
    with _request("descriptor", name) as (_, fds):
        return fds[0]


def is_applied(record: Record, name: str) -> bool:
    return name in record.applied


class State:
    """The snapshot that this worker's present work came with."""

    def __init__(self) -> None:
        self.path = ""
        self.restoration: restore.Restoration | None = None
        self.fetched: list[restore.Restoration] = []

    def apply(self, path: str, cell: int) -> None:
        if path != self.path:
            self.path, self.fetched = "", []
            self.restoration = restore.load(path).run(cell)
            self.path = path

    def fetch(
        self, roots: list[Key], cell: int, spare: Callable[[Record, str], bool] | None
    ) -> None:
        with _request("snapshot", roots) as (path, _):
            self.fetched = [*self.fetched[-16:], restore.load(path).run(cell, spare)]
        self.path = "" if spare is not is_applied else self.path

    def is_current(self, record: Record, name: str) -> bool:
        return bool(self.restoration and (record.token, name) in self.restoration.manifest.bindings)


state = State()


def _known(token: str) -> Any:
    record = registry.by_token.get(token)
    return record.target() if record else None


def _by_name(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), sys.modules["__main__"])


def resolve(token: str, name: str, cell: int = 0) -> Any:
    """The definition that was sent as a token, by the notebook in `cell` or else by a worker."""
    record = registry.by_token.get(token)
    if here.owner is not None and (record is None or cell > max(record.fresh_in, here.cell)):
        # From a later cell than this worker's task, it brings the notebook's changes along.
        state.fetch([(token, "")], max(cell, here.cell), None if cell > here.cell else is_applied)
    found = _known(token)
    return _by_name(name) if found is None else found  # A fork, or a stranger, goes by name.


def resolve_for_task(token: str, name: str, job: object) -> Any:
    """A definition that a lazy iterable gave after its job had been handed over."""
    record = registry.by_token.get(token)
    if record is None or record.fetched_for != job:
        state.fetch([(token, "")], here.cell, state.is_current)
        registry.by_token[token].fetched_for = job
    return _known(token)


def load_portable(token: str, data: bytes) -> Any:
    if (found := _known(token)) is not None:
        return found
    manifest = restore.read_manifest(data)
    if here.owner is not None:
        missing = [
            (holder, name)
            for holder, name in manifest.wanted
            if (record := registry.by_token.get(holder)) is None
            or (name and name not in record.applied and name not in record.target())
        ]
        if missing:
            state.fetch(missing, here.cell, is_applied)
    return restore.Restoration(manifest).run(here.cell, lambda record, name: True).make(token)


class MainModule(types.ModuleType):
    """A worker's `__main__`, which asks for the names that it lacks."""

    def __getattr__(self, name: str) -> Any:
        record = registry.find(vars(self))
        if record and not name.startswith("__") and name not in record.applied:
            with contextlib.suppress(LookupError):
                state.fetch([(record.token, name)], here.cell, is_applied)
                if name not in vars(self):
                    record.applied.pop(name, None)  # The notebook may yet define it.
        if name not in vars(self):
            raise AttributeError(f"the notebook has no {name!r}", name=name, obj=None)
        return vars(self)[name]


class Service:
    """The owner's side. `socket` is the end for its workers."""

    def __init__(self) -> None:
        self._near, self.socket = _core.packet_sockets()
        threading.Thread(target=self._listen, name="xspawn-service", daemon=True).start()

    def _listen(self) -> None:
        while request := _core.receive(self._near):
            # A thread each: a worker asks for descriptors while it loads a snapshot.
            threading.Thread(target=self._serve, args=request, daemon=True).start()

    def _serve(self, data: bytes, fds: list[int]) -> None:
        try:
            kind, subject = pickle.loads(data)
            if kind == "snapshot":
                taken = snapshot.take(
                    Shipper(), [self._root(*key) for key in subject], with_settings=False
                )
                _core.send(fds[0], pickle.dumps((True, taken.path)), [])
                _core.receive(fds[0])
            elif sharing.is_open(subject):
                _core.send(fds[0], pickle.dumps((True, None)), [subject[0]])
            else:
                raise OSError("the notebook has closed it")
        except Exception as error:
            _core.send(fds[0], pickle.dumps((False, f"{type(error).__name__}: {error}")), [])
        finally:
            os.close(fds[0])

    @staticmethod
    def _root(token: str, name: str) -> Record | Key:
        record = registry.by_token.get(token)
        # An owner that is itself a worker may have to ask in turn.
        if here.owner is not None and (record is None or (name and name not in record.target())):
            state.fetch([(token, name)], here.cell, is_applied)
        return (token, name) if name else registry.by_token[token]
