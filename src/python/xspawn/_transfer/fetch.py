"""A worker's requests to its owner, for what no hand-over brought it.

That may be a definition that came through a queue, a name that a pickle asks of `__main__`, a value
that the worker's own import has got wrong, or the descriptor behind a shared global. The owner
answers from a thread, with its values at the time.
"""

import contextlib
import functools
import os
import pickle
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from xspawn import _core
from xspawn._base import loading, notices, roles, sources
from xspawn._os.this import system
from xspawn._stored import stored
from xspawn._transfer.definitions import inherited, kinds
from xspawn._transfer.model import paths, registry
from xspawn._transfer.model.classes import CLASS
from xspawn._transfer.model.manifest import Key, Landmark
from xspawn._transfer.model.registry import Record
from xspawn._transfer.modules import applying, mending, outlines, rewinding
from xspawn._transfer.modules.locations import Location
from xspawn._transfer.receive import restore
from xspawn._transfer.send import baseline, import_results, snapshot
from xspawn._transfer.send.sender import Sender
from xspawn._transfer.values import sharing


class _ForSnapshot(NamedTuple):
    """A request for a snapshot of these bindings. The answer is the snapshot's path."""

    roots: list[Key]
    baseline: int  # A fork sends the number of its baseline, and any other worker sends 0.
    replaces_fork: bool


class _ForImportResults(NamedTuple):
    """A request for these parts of local modules. The answer is an `import_results.Answer`."""

    parts: list[Location]


class _ForDescriptor(NamedTuple):
    """A request for a descriptor, which follows the answer on the same socket."""

    name: sharing.Name
    pid: int


_Request = _ForSnapshot | _ForImportResults | _ForDescriptor


@contextlib.contextmanager
def _request(request: _Request) -> Iterator[tuple[Any, int]]:
    """Ask the owner, and yield its answer with the socket on which more may follow.

    The owner keeps what the answer names only until the block ends.
    """
    if state.owner is None:
        raise LookupError("this process has no owner to ask")
    near, far = _core.packet_sockets()
    try:
        try:
            _core.send(state.owner, pickle.dumps(request), [far])
        finally:
            os.close(far)
        reply = _core.receive(near)
        succeeded, value = pickle.loads(reply[0]) if reply else (False, "its owner has gone")
        if not reply or not succeeded:
            raise LookupError(value)
        yield value, near
    finally:
        os.close(near)


def redeem(name: sharing.Name) -> int:
    """Ask the owner for the descriptor with this name, and return this process's copy."""
    with _request(_ForDescriptor(name, os.getpid())) as (_, socket):
        if not (packet := _core.receive(socket)):
            raise LookupError("its owner has gone")
        return system.received_handles(packet)[0]


def is_applied(record: Record, name: str) -> bool:
    """Tell whether this process has received any version of a binding."""
    return name in record.received.applied


class State:
    """The snapshot that this worker's present work came with."""

    def __init__(self) -> None:
        self.owner: int | None = None  # The socket to the owner's Service.
        self.path = ""
        self.restoration: restore.Restoration | None = None
        self.fetched: list[restore.Restoration] = []
        self._baseline = 0
        self._replaces_fork = False  # See Sender.

    def join(self, owner: int, forked_at: int = 0, replaces_fork: bool = False) -> None:
        """Ask the Service behind that socket from now on, also for names that `__main__` lacks."""
        self.owner, self._baseline, self.path = owner, forked_at, ""
        self._replaces_fork = replaces_fork
        if replaces_fork:
            loading.after_source.insert(0, self._take_import_results)
        sharing.redeem = redeem
        main = sys.modules["__main__"]
        if type(main) is types.ModuleType:
            main.__class__ = MainModule
        else:  # IPython gives `__main__` a class that no other module has.
            type(main).__getattr__ = MainModule.__getattr__  # type: ignore[method-assign, assignment]

    def apply(self, path: str, cell: int) -> None:
        """Bring this worker up to date with the snapshot at a path, unless it is already."""
        if path != self.path:
            self.path, self.fetched = "", []
            restoration = restore.load(path)
            sources.receive(restoration.manifest.sources, replaces=True)
            self.restoration = restoration.run(cell)
            self.path = path

    def fetch(self, roots: list[Key], cell: int, spare: restore.Spare | None) -> None:
        """Ask the owner for these bindings and apply them, except where `spare` says otherwise."""
        with _request(_ForSnapshot(roots, self._baseline, self._replaces_fork)) as (path, _):
            restoration = restore.load(path)
            sources.receive(restoration.manifest.sources, replaces=False)
            self.fetched = [*self.fetched[-16:], restoration.run(cell, spare)]
        if spare is not is_applied:
            # Bindings may have been replaced, so the snapshot must be applied again.
            self.path = ""

    def _fetch_import_results(self, parts: list[Location]) -> mending.Results:
        with _request(_ForImportResults(parts)) as (answer, _):
            restoration = restore.load(answer.path)
            with rewinding.clock.at_present():
                restoration.run(roles.current.cell, is_applied)
        fields: Any = restoration.value_of(answer.key)
        return mending.Results(*fields)

    def _take_import_results(self, which: loading.Import) -> None:
        """Replace what an import has made otherwise than the owner's did by the owner's values."""
        module = which.name
        if not (parts := outlines.differing_parts(module)):
            return
        try:
            mending.put(module, parts, self._fetch_import_results(parts))
        except (Exception, applying.StillLoading) as error:
            titles = ", ".join(f"`{paths.title(*part)}`" for part in parts[:3])
            notices.warn_once(
                f"import results {module}",
                f"a worker's import of `{module}` has made {titles} otherwise than the notebook's "
                f"did, and the worker could not get the notebook's: {error.__cause__ or error}",
            )

    def is_current(self, record: Record, name: str) -> bool:
        """Tell whether a binding came with the snapshot of the present work."""
        return bool(self.restoration and (record.uid, name) in self.restoration.manifest.bindings)


state = State()


def _known(uid: str) -> object:
    """Return the definition with this uid, or None if this process lacks it."""
    # In a worker, another thread may have restored no more than the definition's skeleton so far.
    with contextlib.nullcontext() if state.owner is None else registry.lock:
        record = inherited.record_for(uid)
        return record.target() if record else None


def _by_name(name: str) -> object:
    return functools.reduce(getattr, name.split("."), sys.modules["__main__"])


@stored
def resolve(uid: str, name: str, cell: int = 0) -> object:
    """Return a definition that was sent as a bare uid, and fetch it if necessary.

    `cell` is the cell in which the notebook sent it, or 0 if a worker did.
    """
    record = registry.by_uid.get(uid)
    if state.owner is not None and (
        record is None or cell > max(record.received.fresh_in, roles.current.cell)
    ):
        # A definition from a later cell than this worker's task brings the notebook's changes
        # along.
        spare = None if cell > roles.current.cell else is_applied
        state.fetch([(uid, "")], max(cell, roles.current.cell), spare)
    found = _known(uid)
    # A plain fork, or a process that is no worker, can only look the name up.
    return _by_name(name) if found is None else found


def resolve_for_task(uid: str, name: str, call_number: object) -> object:
    """Return a definition that a lazy iterable gave after its call had been handed over."""
    record = registry.by_uid.get(uid)
    if record is None or record.received.fetched_for != call_number:
        state.fetch([(uid, "")], roles.current.cell, state.is_current)
        if record := inherited.record_for(uid):
            record.received.fetched_for = call_number
    return _known(uid)


@stored
def load_portable(uid: str, data: bytes) -> object:
    """Return a definition that came with its own manifest, and rebuild it if it is not here."""
    if (found := _known(uid)) is not None:
        return found
    manifest = restore.read_manifest(data)
    if state.owner is not None:
        missing = [
            (holder, name)
            for holder, name in manifest.wanted
            if (record := registry.by_uid.get(holder)) is None
            or (name and name not in record.received.applied and name not in record.target())
        ]
        if missing:
            state.fetch(missing, roles.current.cell, is_applied)
    # The definitions that this process has already are never altered by one that is sent back.
    restoration = restore.Restoration(manifest).run(roles.current.cell, lambda record, name: True)
    return restoration.make(uid)


def load_class_of_fork(landmark: Landmark, uid: str, data: bytes) -> object:
    """Return this process's own class, if the fork that sent one had only inherited it."""
    if uid not in registry.by_uid and (cls := inherited.find_class(landmark)) is not None:
        registry.by_uid[uid] = kinds.record_of(cls, CLASS)
    return load_portable(uid, data)


class MainModule(types.ModuleType):
    """A worker's `__main__`, which asks for the names that it lacks."""

    def __getattr__(self, name: str) -> object:
        if name in vars(self):  # IPython's module finds all its names this way.
            return vars(self)[name]
        record = registry.find(vars(self))
        if record and not name.startswith("__") and name not in record.received.applied:
            with contextlib.suppress(LookupError):
                state.fetch([(record.uid, name)], roles.current.cell, is_applied)
                if name not in vars(self):
                    record.received.applied.pop(name, None)  # The notebook may yet define the name.
        if name not in vars(self):
            raise AttributeError(f"the notebook has no {name!r}", name=name, obj=None)
        return vars(self)[name]


class Service:
    """The threads that answer workers' requests in their owner. `socket` is the workers' end."""

    def __init__(self) -> None:
        self._near, self.socket = _core.packet_sockets()
        threading.Thread(target=self._listen, name="xspawn-service", daemon=True).start()

    def _listen(self) -> None:
        while request := _core.receive(self._near):
            # Each request gets a thread, since a worker asks for descriptors while it loads a
            # snapshot.
            threading.Thread(target=self._serve, args=request, daemon=True).start()

    def _serve(self, data: bytes, fds: list[int]) -> None:
        socket = fds[0]
        try:
            request: _Request = pickle.loads(data)
            if isinstance(request, _ForSnapshot):
                inheritance = baseline.by_number.get(request.baseline)
                sender = Sender(inheritance=inheritance, replaces_fork=request.replaces_fork)
                roots = [self._root(*key) for key in request.roots]
                taken = snapshot.take(sender, roots, with_settings=False)
                _core.send(socket, pickle.dumps((True, taken.path)), [])
                _core.receive(socket)  # The snapshot must live until the worker closes the socket.
            elif isinstance(request, _ForImportResults):
                with import_results.answering(*request) as answer:
                    _core.send(socket, pickle.dumps((True, answer)), [])
                    _core.receive(socket)
            elif sharing.is_open(request.name):
                _core.send(socket, pickle.dumps((True, None)), [])
                fd, _ = request.name
                system.send_handles(socket, [fd], request.pid)
            else:
                raise OSError("the notebook has closed it")
        except Exception as error:
            _core.send(socket, pickle.dumps((False, f"{type(error).__name__}: {error}")), [])
        finally:
            os.close(socket)

    @staticmethod
    def _root(uid: str, name: str) -> Record | Key:
        """Return what to capture for a requested key. An empty name means the whole definition."""
        record = registry.by_uid.get(uid)
        # An owner that is itself a worker may have to ask in turn.
        if state.owner is not None and (record is None or (name and name not in record.target())):
            state.fetch([(uid, name)], roles.current.cell, is_applied)
        return (uid, name) if name else registry.by_uid[uid]


@functools.cache
def service() -> Service:
    """Return this process's service, which its first worker makes necessary."""
    return Service()


system.after_fork(service.cache_clear)
