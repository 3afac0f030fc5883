"""Workers that are forks of their owner: by default, by that start method, or as the last resort.

Read against CPython 3.11, 3.12 and 3.14.
"""

import contextlib
import functools
import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NoReturn

from xspawn import _core
from xspawn._base import roles
from xspawn._os.this import system
from xspawn._transfer import fetch
from xspawn._transfer.model import origin
from xspawn._transfer.send.baseline import Baseline
from xspawn._workers import (
    choice,
    fork_safety,
    frozen,
    inherited_files,
    interrupts,
    redirects,
    starts,
    streams,
)
from xspawn._workers.inside import forked
from xspawn._workers.order import ForkOrder, Heritage
from xspawn._workers.pool_state import PoolState
from xspawn._workers.popen import Enrolled, Started, starting

if TYPE_CHECKING:
    from xspawn._workers.process_type import Process


@contextlib.contextmanager
def _without_interrupts() -> Iterator[None]:
    """Block SIGINT around a fork.

    A KeyboardInterrupt in a fork hook would be swallowed, and would leave that hook's lock held.
    """
    with interrupts.postponed():
        # The child inherits this mask.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _fork_with_resource_tracker(fork: Callable[[], int]) -> int:
    """Call `fork`, and let the child go on using this process's resource tracker.

    Newer Pythons close the tracker's pipe in a child unless its parent has set `preserve_fd`. The
    child would then start a tracker that removes the notebook's shared memory when the child ends.
    """
    intent = getattr(sys.modules.get("multiprocessing.resource_tracker"), "_fork_intent", None)
    if intent is None:
        return fork()
    intent.preserve_fd = True
    try:
        return fork()
    finally:
        intent.preserve_fd = False


def _leave_owners_group() -> None:
    """Start a new process group, and ignore SIGINT for now.

    Jupyter interrupts the kernel's whole group, whichever cell a process works for.
    """
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # This discards a SIGINT that is pending.


def _live(heritage: Heritage, order: ForkOrder, fds: list[int]) -> NoReturn:
    """Run the new fork as a worker until it exits.

    src/diagnose/fork_frames.cpp cuts the owner's frames off at this function's name.
    """
    try:
        _leave_owners_group()
        vars(starting).clear()
        forked.run(heritage, order, fds)
    finally:
        os._exit(1)


def _fork_replacement(heritage: Heritage, socket: int, order: ForkOrder, fds: list[int]) -> int:
    """Fork a worker from a frozen fork, for the owner to adopt, and return the worker's pid."""
    if (pid := _fork_with_resource_tracker(_core.fork_orphan)) == 0:
        os.close(socket)
        _live(heritage, order, fds)
    return pid


def _freeze(heritage: Heritage, baseline: Baseline) -> frozen.FrozenFork:
    """Make a pool's frozen fork, and return the owner's handle of it."""
    near, far = _core.packet_sockets()
    try:
        if (pid := _fork_with_resource_tracker(os.fork)) == 0:
            try:
                _leave_owners_group()
                os.close(near)
                start = functools.partial(_fork_replacement, heritage, far)
                frozen.serve(far, baseline.state, start)
            finally:
                os._exit(0)
    except BaseException:
        os.close(near)
        raise
    finally:
        os.close(far)
    return frozen.FrozenFork(pid, near)


class ForkPopen(Enrolled):
    """The Popen of a forked worker.

    A pool's first one also makes a frozen fork, for the pool's later hand-overs and replacements.
    """

    def __init__(self, process: "Process", why: str, adapt_child: Callable[[], None]) -> None:
        self._why, self._adapt_child = why, adapt_child
        super().__init__(process)

    def _launch(self, process: "Process") -> None:
        pool_state: PoolState | None = getattr(starting, "pool_state", None)
        role, label = self._identify(process, pool_state)
        self._catcher = pool_state.catcher_for_start() if pool_state else redirects.current()
        if pool_state and pool_state.watched is not None:
            watched = pool_state.watched
        else:
            watched = starts.review_for_fork(process)
        spool = self._catcher.spool if self._catcher else None
        order = ForkOrder(label, process._name, process._identity, watched, spool)
        if pool_state:
            if pool_state.watched is None and starts.has_initializer(process._args):
                pool_state.followed.note(starts.definitions_near(list(process._args)))
            pool_state.watched = watched
        is_later = pool_state and pool_state.frozen and not pool_state.is_starting_together
        heritage = None if is_later else self._prepare(process, pool_state)
        with _without_interrupts(), contextlib.ExitStack() as stack:
            if heritage and pool_state and not pool_state.frozen:
                pool_state.frozen = _freeze(heritage, self._baseline)
                self._baseline.consult(pool_state.frozen.ask)
            channels = _core.WorkerChannels(roles.current.cell)
            stack.callback(channels.close)
            near, far = _core.packet_sockets()
            stack.callback(os.close, far)
            try:
                fds = [*channels.far_ends(), far]
                if pool_state and is_later:
                    self.pid = self._replace(pool_state, order, fds)
                if not self.pid:
                    heritage = heritage or self._prepare(process, pool_state)
                    self.pid = self._fork(heritage, order, fds, near, channels)
            except BaseException:
                os.close(near)
                raise
            self._watch(near)
            how = Started(is_fork=True, why_kind=self._why, why_cold="")
            self._enrol(channels, role, label, how, is_awaited=pool_state is not None)
            _core.send(near, b"enrolled", [])

    def _prepare(self, process: "Process", pool_state: PoolState | None) -> Heritage:
        """Make all that a fork must find in its memory, and flush what it must not write again."""
        # Reading the property opens the workspace, which the fork has to share.
        _ = roles.current.workspace
        # A fork that had to start its own resource tracker would take it along when it ends.
        system.tracker()
        origin.current.prepare_fork()
        known = pool_state.sender.inheritance if pool_state else None
        self._baseline = known if isinstance(known, Baseline) else Baseline(pool_state is not None)
        self.baseline = self._baseline
        if pool_state and not known:
            pool_state.follow_forks(self._baseline)
        streams.flush()
        return Heritage(
            process=process,
            parent=roles.current,
            baseline=self._baseline.number,
            service=fetch.service().socket,
            files=inherited_files.prepare(),
            on_interrupt=interrupts.users_handler(),
            runs_tasks=pool_state is not None,
            adapt=self._adapt_child,
        )

    def _fork(
        self,
        heritage: Heritage,
        order: ForkOrder,
        fds: list[int],
        near: int,
        channels: _core.WorkerChannels,
    ) -> int:
        """Fork this process and return the child's pid. The child never returns from here."""
        forks_before = _core.count_forks()
        if (pid := _fork_with_resource_tracker(os.fork)) == 0:
            try:
                os.close(near)
                fds = list(map(os.dup, fds))
                channels.close()
                _live(heritage, order, fds)
            finally:
                os._exit(1)
        pool_state: PoolState | None = getattr(starting, "pool_state", None)
        if pool_state and pool_state.is_starting_together:
            self._baseline.note_own_fork(forks_before)
        return pid

    def _replace(self, pool_state: PoolState, order: ForkOrder, fds: list[int]) -> int:
        """Return the pid of a fork of the frozen one, or 0 if the owner is to fork itself."""
        assert pool_state.frozen
        if _core.can_adopt() and (pid := pool_state.frozen.start(pickle.dumps(order), fds)):
            return pid
        is_unchosen = pool_state.choice == choice.SAFE_FORK
        # A pool's own thread does the replacing, so the notebook's thread may well be computing.
        hazard = fork_safety.find_hazard(minds_python_threads=False) if is_unchosen else None
        if hazard and hazard.is_fatal:
            raise RuntimeError(f"its frozen fork has been killed, and {hazard.reason}")
        return 0
