"""The first steps of a forked worker, after which it runs the same code as a clean one."""

import atexit
import gc
import os
import signal
import sys
from multiprocessing import process, util
from typing import NoReturn

from xspawn import _core
from xspawn._base import roles
from xspawn._transfer import fetch
from xspawn._transfer.definitions import inherited
from xspawn._transfer.modules import initializers, table, watch
from xspawn._transfer.send import sender
from xspawn._transfer.values import generators
from xspawn._workers import displays, redirects, starts, streams, traces, unseeded
from xspawn._workers.inside import changes, lifecycle
from xspawn._workers.order import ForkOrder, Heritage


def _disown() -> None:
    """Leave the owner's garbage, exit handlers and hand-overs to the owner."""
    gc.freeze()
    atexit._clear()
    inherited.note_birth()
    sender.forget_senders()
    starts.leave_moment()


def _connect(heritage: Heritage, label: str, fds: list[int]) -> None:
    """Take up a worker's role, and connect the output, displays and fetches to their channels."""
    out, err, status, ring, probes = fds
    worker = roles.Worker(label, status, probes)
    roles.inherit(worker, heritage.parent)
    os.environ[_core.SESSION_VARIABLE] = worker.workspace["id"]
    os.dup2(out, 1)
    os.dup2(err, 2)
    redirects.follow(None)
    with streams.taking_over(redirects.is_target):
        lifecycle.connect(worker, ring)
    for fd in (out, err, status, ring):
        os.close(fd)
    displays.install_in_fork()
    fetch.state.join(heritage.service, heritage.baseline)


def _separate_generators(runs_tasks: bool) -> None:
    """Give this worker a stream of its own from each generator that nobody has seeded."""
    unseeded.refresh()
    for generator in (generators.NUMPY, generators.TORCH):
        if module := sys.modules.get(generator.module):
            if (seeding := generator.read(module)) is None:
                generator.refresh(module)
            elif runs_tasks:
                generator.note_given(module, seeding)


def run(heritage: Heritage, order: ForkOrder, fds: list[int]) -> NoReturn:
    """Run the inherited process object as a worker, and then exit.

    `fds` are the far ends of the worker's channels, and then its parent's sentinel.
    """
    worker, code = heritage.process, 1
    _disown()
    heritage.files.unshare()
    _connect(heritage, order.label, fds[:-1])
    signal.signal(signal.SIGINT, heritage.on_interrupt)

    def set_up_and_run() -> None:
        nonlocal code
        initializers.inherit()
        if watch.current and heritage.runs_tasks:
            watch.current.take_as_sent()
            table.take_as_sent()
        # A daemon can start no workers, so its changes to modules need not be tracked.
        if worker.daemon:
            watch.stop(free=False)
        heritage.adapt()
        _separate_generators(heritage.runs_tasks)
        redirects.follow(order.spool)
        if heritage.runs_tasks:
            changes.exempt.update(order.watched)
        else:
            traces.time_raises()
            _core.accept_interrupts()
        # A frozen fork has only the pool's first process object, so the name comes from the order.
        # A spawn process's `_after_fork` resets nothing, so the base class's is used.
        worker._name, worker._identity = order.name, order.identity
        worker._after_fork = process.BaseProcess._after_fork  # type: ignore[attr-defined]
        if _core.receive(fds[-1]) is None:
            os._exit(1)  # The owner has died before it enrolled this process.
        lifecycle.guard_run(worker, None if heritage.runs_tasks else order.watched)
        # This flushes queues and waits for children. From Python 3.13, `_bootstrap` leaves it to
        # the exit handlers.
        atexit.register(util._exit_function)  # type: ignore[attr-defined]
        code = worker._bootstrap(fds[-1])

    try:
        lifecycle.guard(set_up_and_run)
    finally:
        lifecycle.leave(code)
