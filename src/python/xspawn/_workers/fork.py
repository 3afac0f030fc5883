"""The explicit fork start method.

Read against CPython 3.12.
"""

import contextlib
import os
import signal
from typing import Any

from xspawn import _adapters, _core
from xspawn._context import here
from xspawn._workers import displays, interrupts, life, streams
from xspawn._workers.popen import Crew, Enrolled, Wires, identify, starting


class _InFork:
    """Stands in for the process object, to connect the child before its code runs."""

    def __init__(self, process: Any, wires: Wires, label: str, stack: contextlib.ExitStack) -> None:
        self._parts = process, wires, label, stack

    def _bootstrap(self, parent_sentinel: int) -> int:
        process, wires, label, stack = self._parts
        os.environ[_core.SESSION_VARIABLE] = here.workspace["token"]
        vars(starting).clear()
        os.dup2(wires.out, 1)
        os.dup2(wires.err, 2)
        board, cell = _core.Board(wires.board), here.cell
        life.connect(label, board, wires.shortcut, os.dup(wires.line))
        if here.notebook:
            os.setpgid(0, 0)  # Jupyter interrupts the kernel's group, whichever cell it works for.
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # This drops one that came before.
        stack.close()
        board.work(cell)
        displays.install_in_fork()
        _adapters.install(_adapters.DEBUGGING)
        if here.notebook:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        run = process.run
        process.run = lambda: life.guard(run)
        code: int = process._bootstrap(parent_sentinel=parent_sentinel)
        return code


class ForkPopen(Enrolled):
    """A real fork, whose output and failure are relayed like any worker's."""

    def _launch(self, process: Any) -> None:
        _ = here.workspace
        if here.notebook:
            here.notebook.tell_relay_of_cells()
        streams.flush()
        crew: Crew | None = getattr(starting, "crew", None)
        role, label = identify(process, crew)
        with contextlib.ExitStack() as stack:
            # Raised in a fork hook, one would be swallowed and leave that hook's lock held.
            stack.enter_context(interrupts.postponed())
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # For the child.
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            wires = Wires(stack)
            super()._launch(_InFork(process, wires, label, stack))  # type: ignore[misc]
            # The library's pipe stays open for as long as any fork of the worker lives.
            if (watch := _core.watch_process(self.pid)) >= 0:
                os.dup2(watch, self.sentinel, inheritable=False)
                os.close(watch)
            self._enrol(wires, role, label, "it is an explicit fork", claimed=crew is not None)
