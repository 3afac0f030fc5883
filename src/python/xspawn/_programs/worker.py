"""The entry point of a new interpreter, which is either a worker or a template for workers."""

import atexit
import gc
import importlib
import os
import pickle
import sys
import weakref
from collections.abc import Iterator
from multiprocessing import process, resource_tracker, spawn
from typing import Any, NoReturn

from xspawn import _adapters, _core
from xspawn._base import import_pace, imports, options, roles, sources
from xspawn._base.arrivals import Arrivals
from xspawn._os.this import system
from xspawn._transfer import fetch
from xspawn._transfer.definitions import kinds
from xspawn._transfer.model import classes, registry
from xspawn._transfer.modules import staging, watch
from xspawn._transfer.receive import restore
from xspawn._transfer.values import device_tensors, sharing
from xspawn._workers import (
    choice,
    displays,
    fork_safety,
    redirects,
    spawner,
    streams,
    traces,
    unseeded,
)
from xspawn._workers.inside import changes, lifecycle, magics, warmth
from xspawn._workers.order import FixedDescriptors, Order

_SOCKET = 3
_finalize: Any = weakref.finalize


def _exempt_finalizers() -> None:
    """Keep forks from running the present finalizers, which tear down what they all share."""
    for finalizer in list(_finalize._registry):
        finalizer.atexit = False
    # A fork then goes through the finalizers at its exit only if it has made one of its own.
    atexit.unregister(_finalize._exitfunc)
    _finalize._registered_with_atexit = False


class _TemplateHost:
    """The Python side of a template. See template_host in src/workers/template_server.hpp."""

    def __init__(self) -> None:
        # These packages had been imported at the last description of this process.
        self.packages: set[str] = set()
        self._undescribed, self._unchecked = Arrivals(), Arrivals()

    def has_module(self, name: str) -> bool:
        return name in sys.modules

    def import_module(self, name: str) -> str:
        """Import a module, and return why that has made the template unusable, or else ""."""
        self._unchecked.take()
        try:
            importlib.import_module(name)
        except Exception:
            # The worker that needs the module will meet the error and report it, but must not
            # inherit the modules that were imported before the error.
            return "fails to import" if self._unchecked.take() else ""
        own = [new for new, module in self._unchecked.take().items() if imports.is_local(module)]
        return f"imports {own[0]}, which is not an installed module" if own else ""

    def load_values(self, snapshot: str) -> str:
        return restore.load(snapshot).preload()

    def take_variables_read(self) -> list[str]:
        names = list(warmth.variables_read)
        warmth.variables_read.clear()
        return names

    def discard(self) -> None:
        # The finalizers remove temporary folders. Those inherited from the template that this one
        # was cloned from are exempt; see `describe`.
        _finalize._exitfunc()

    def describe(self) -> dict[str, object]:
        """Prepare the template for forking, and return its packages and its new modules' files."""
        if _core.can_adopt():
            _exempt_finalizers()
        # Folders may change before a worker starts, and freeing the cached listings would then cost
        # every worker time.
        sys.path_importer_cache.clear()
        new = self._undescribed.take()
        self.packages |= {name.partition(".")[0] for name in new} - {"__main__"}
        lifecycle.note_modules_as_told()
        sources.catch_up()
        # The collector would otherwise write to, and so copy, every page in every worker.
        gc.collect(0)
        unseeded.find_all()
        classes.index_virtual_bases()
        gc.freeze()
        if watch.current:  # Otherwise each worker would compare the dicts that have changed so far.
            watch.current.look()
        _core.fill_gaps_in_heap()
        files = {file for module in new.values() if (file := imports.file_of(module))}
        return {"packages": self.packages, "search_path": sys.path, "files": files}


def _receive(socket: int) -> tuple[bytes, list[int]]:
    packet = _core.receive(socket)
    if packet is None:
        os._exit(1)  # The owner has given up on this worker.
    return packet


def _more_descriptors(socket: int, count: int) -> Iterator[int]:
    """Yield `count` further descriptors, which the owner may send in several packets."""
    while count > 0:
        fds = system.received_handles(_receive(socket))
        count -= len(fds)
        yield from fds


def _load(order: Order) -> Any:
    """Restore the snapshot, and return the multiprocessing Process that this worker is to run."""
    main = sys.modules["__main__"]
    registry.add(vars(main), kinds.NAMESPACE, "globals", order.main)
    if order.shows_in_notebook:
        vars(main)["get_ipython"] = magics.get_ipython
    # While this is set, a module that starts processes as it is imported is refused.
    process.current_process()._inheriting = True  # type: ignore[attr-defined]
    try:
        spawn.prepare(order.preparation)
        fetch.state.apply(order.snapshot, roles.current.cell)
        if isinstance(order.process, bytes):
            return pickle.loads(order.process)
        assert fetch.state.restoration
        key, own_attributes = order.process
        started = fetch.state.restoration.value_of(key)
        vars(started).update(own_attributes)
        return started
    finally:
        del process.current_process()._inheriting  # type: ignore[attr-defined]
        while sharing.inherited:
            system.close_handle(sharing.inherited.popitem()[1])


def _work(order: Order, fds: FixedDescriptors, socket: int) -> NoReturn:
    """Take up the role of a worker or rank, run the ordered process, and exit."""
    role = (roles.Worker if fds.rank is None else roles.Rank)(order.label, fds.status, fds.probes)
    role.relay, role.marker = _core.RelayClient(fds.relay), order.marker
    role.opened_workspace, role.shows_in_notebook = order.workspace, order.shows_in_notebook
    fetch.state.join(fds.owner, replaces_fork=order.replaces_fork)
    status = role.status
    options.chosen.update(order.options)
    choice.Default.set_by_launcher = order.has_launchers_default
    device_tensors.arrival.is_loader_worker = order.is_loader_worker
    resource_tracker._resource_tracker._fd = fds.tracker  # type: ignore[attr-defined]
    lifecycle.connect(role, fds.ring)
    os.close(fds.status)
    os.close(fds.ring)
    passed = _more_descriptors(socket, len(order.descriptors))
    sharing.inherited.update(zip(order.descriptors, passed, strict=True))
    code = 1

    def load_and_run() -> None:
        nonlocal code
        if not order.runs_tasks:
            _core.accept_interrupts()
        status.mark("loading")
        redirects.follow(order.spool)
        worker = _load(order)
        status.mark("working")
        if isinstance(role, roles.Rank) and fds.rank is not None:
            role.socket, role.listener = fds.rank, fds.listener
            _adapters.install(_adapters.IN_RANKS)
        if order.runs_tasks:
            # What a pool's initializer changes is meant for its own worker.
            changes.exempt.update(order.watched)
        else:
            traces.time_raises()
        lifecycle.guard_run(worker, None if order.runs_tasks else order.watched)
        code = worker._bootstrap(system.parent_sentinel(socket))

    try:
        lifecycle.guard(load_and_run)
    finally:
        lifecycle.leave(code)


def main() -> NoReturn:
    os.set_inheritable(_SOCKET, False)
    streams.install()
    _adapters.install(_adapters.EVERYWHERE, _adapters.STARTING, _adapters.IN_WORKERS)
    displays.install()
    socket, template, at_start = _SOCKET, None, dict(os.environ)
    host = _TemplateHost()
    warmth.watch_variables()
    fork_safety.watch()
    import_pace.install()
    staging.start()
    if sys.argv[-1] == "template":
        watch.start(in_notebook=False)
        template = _core.Template(socket, host)
        socket = template.run()
    while True:
        data, fds = _receive(socket)
        order = Order(*pickle.loads(data))
        if not (template and _core.can_adopt() and order.may_nest and order.wants_template):
            break
        nested = template.fork_own(spawner.current().starter, [socket, *fds])
        if nested is None:
            break
        socket = nested  # This process is now a worker of the one that forked it.
    warmth.take_variables(order.variables, at_start)
    if spawner.existing():
        spawner.current().note_birth(host.packages)
    if template:
        warmth.refresh_generators()
    if order.may_nest:
        watch.start(in_notebook=False)
    else:
        watch.stop(free=False)
    _work(order, FixedDescriptors(**dict(zip(order.fixed, fds, strict=True))), socket)
