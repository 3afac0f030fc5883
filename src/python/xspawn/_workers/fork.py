"""Real forks: by that start method, or as the last resort.

Read against CPython 3.12.
"""

import contextlib
import os
import signal
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from xspawn import _core
from xspawn._base import roles
from xspawn._transfer import origin
from xspawn._workers import displays, interrupts, streams
from xspawn._workers.inside import lifecycle
from xspawn._workers.popen import Enrolled, PoolState, identify, starting


def _connect_child(label: str, fds: list[int]) -> None:
    out, err, status, ring, probes = fds
    os.environ[_core.SESSION_VARIABLE] = roles.current.workspace["id"]
    vars(starting).clear()
    os.dup2(out, 1)
    os.dup2(err, 2)
    worker = roles.Worker(label, status, os.dup(probes))
    roles.inherit(worker, roles.current)
    lifecycle.connect(worker, ring)
    displays.install_in_fork()
    if worker.has_notebook:
        os.setpgid(0, 0)  # Jupyter interrupts the kernel's group, whichever cell it works for.
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # This drops one that came before.


class ForkPopen(Enrolled):
    """A real fork, whose output and failure are relayed like any worker's."""

    def __init__(self, process: Any, adapt_child: Callable[[], None], why: str) -> None:
        self._adapt_child, self._why = adapt_child, why
        super().__init__(process)

    def _launch(self, process: Any) -> None:
        _ = roles.current.workspace
        origin.current.prepare_fork()
        streams.flush()
        pool_state: PoolState | None = getattr(starting, "pool_state", None)
        role, label = identify(process, pool_state)

        def _bootstrap(parent_sentinel: int) -> object:  # fork_frames.cpp cuts stacks at this name.
            _connect_child(label, channels.far_ends())
            stack.close()
            self._adapt_child()
            if roles.current.has_notebook:
                signal.signal(signal.SIGINT, signal.default_int_handler)
            run = process.run
            process.run = lambda: lifecycle.guard(run)
            return process._bootstrap(parent_sentinel=parent_sentinel)

        with contextlib.ExitStack() as stack:
            # Raised in a fork hook, one would be swallowed and leave that hook's lock held.
            stack.enter_context(interrupts.postponed())
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # For the child.
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            channels = _core.WorkerChannels(roles.current.cell)
            stack.callback(channels.close)
            super()._launch(SimpleNamespace(_bootstrap=_bootstrap))  # type: ignore[misc]
            # The library's pipe stays open for as long as any fork of the worker lives.
            if (exit_signal := _core.open_exit_signal(self.pid)) >= 0:
                os.dup2(exit_signal, self.sentinel, inheritable=False)
                os.close(exit_signal)
            self._enrol(channels, role, label, self._why, pool_state is not None)
