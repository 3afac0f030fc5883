"""What the Popen classes of clean.py and fork.py share: being known to the relay.

Read against CPython 3.12.
"""

import collections
import contextlib
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from multiprocessing import active_children, util
from typing import TYPE_CHECKING, NamedTuple

from xspawn import _core
from xspawn._base import options, roles, weak
from xspawn._os.children import Child
from xspawn._os.this import system
from xspawn._transfer.changes import statements
from xspawn._transfer.model import origin
from xspawn._transfer.send import snapshot
from xspawn._transfer.send.baseline import Baseline
from xspawn._workers import managers, redirects
from xspawn._workers.pool_state import PoolState

if TYPE_CHECKING:
    from xspawn._workers.process_type import Process


class Started(NamedTuple):
    """The way in which a worker was started, as `%xspawn ps` shows it."""

    is_fork: bool
    why_kind: str
    why_cold: str


@dataclass
class Surroundings:
    """The environment, working folder and `sys.path` with which a worker starts.

    A launch keeps them for its restarts, since cells go on meanwhile.
    """

    variables: dict[str, str] = field(default_factory=_core.environment)
    folder: str = field(default_factory=os.getcwd)
    search_path: list[str] = field(default_factory=lambda: list(sys.path))


@dataclass
class StartOptions:
    """The options of a process that is to start with more than its pickle holds."""

    role: str
    snapshot: snapshot.Snapshot | None
    variables: dict[str, str]
    # The keys are fields of order.FixedDescriptors.
    rank_fds: dict[str, int] = field(default_factory=dict)
    surroundings: Surroundings = field(default_factory=Surroundings)
    set_by_launcher: bool = True  # This says whether a launcher of ranks has given these options.


# multiprocessing passes a Popen nothing but the process, so the pool and the StartOptions of a
# start come through this thread-local object.
starting = threading.local()
on_start: list[Callable[[], None]] = []


@contextlib.contextmanager
def _during(name: str, value: object) -> Iterator[None]:
    setattr(starting, name, value)
    try:
        yield
    finally:
        setattr(starting, name, None)


def starting_for(pool_state: PoolState) -> contextlib.AbstractContextManager[None]:
    """Return a context manager in which the processes that this thread starts belong to a pool."""
    return _during("pool_state", pool_state)


def starting_as(how: StartOptions) -> contextlib.AbstractContextManager[None]:
    """Return a context manager in which the processes that this thread starts get these options."""
    return _during("how", how)


def _runs_users_code() -> bool:
    return next(statements.users_frames(), None) is not None


def identify(process: "Process", pool_state: PoolState | None) -> tuple[str, str]:
    """Return a new worker's role and the label of its lines, and note its start."""
    target = getattr(process, "_target", None)
    if target is not None and not pool_state:
        args, kwargs = getattr(process, "_args", ()), getattr(process, "_kwargs", {})
        origin.current.note_launch(target, args, kwargs, 0, {})
    module, function = getattr(target, "__module__", None), getattr(target, "__name__", None)
    role, label = "process", re.sub(r"^(Spawn|ForkServer|Fork)(?=\w+-[\d:]+$)", "", process.name)
    if pool_state:
        pool_state.started += 1
        if pool_state.started == 1:
            origin.current.note_live_workers()
        role, label = pool_state.role, f"worker {pool_state.started}"
    elif (module, function) == ("torch.multiprocessing.spawn", "_wrap"):
        rank = process._args[1]  # The arguments of `_wrap` begin with the function and the rank.
        label = f"rank {rank}"
    elif function == "_run_server":
        role = "manager"
    elif threading.current_thread() is not threading.main_thread() and not _runs_users_code():
        role = "service"
    return role, f"{roles.current.label}/{label}" if roles.current.label else label


def _has_peers(label: str) -> bool:
    """Tell whether the worker that is being started is one of several ranks."""
    how: StartOptions | None = getattr(starting, "how", None)
    if how or not re.search(r"rank \d+$", label):
        return bool(how and how.role.endswith("rank") and how.variables.get("WORLD_SIZE") != "1")
    stack = traceback.walk_stack(sys._getframe())
    spawning = (frame for frame, _ in stack if frame.f_code.co_name == "start_processes")
    return any(frame.f_locals.get("nprocs", 1) > 1 for frame in spawning)


def _has_company(process: "Process") -> bool:
    """Tell whether another plain process is running for this cell, or is waiting for its start."""
    cell = roles.current.cell
    if any(each.process_of_cell == cell for each in list(_running)):
        return True
    made = sys.modules["multiprocessing.process"]._dangling
    return any(
        each is not process
        and each._parent_pid == os.getpid()
        and not (each._popen or each._closed)
        for each in weak.members(made)
    )


def _explain_worker_limit() -> str:
    """Say which workers have used up `max_workers`, and what the user can do about it."""
    rows = roles.current.relay.list()
    more = "If you do need more, use `%xspawn config max_workers N` or set XSPAWN_MAX_WORKERS."
    if any(row["identity"]["label"].count("/") > 1 for row in rows):
        return f"Does a worker start workers that do the same, without end? {more}"
    counts = collections.Counter(
        (row["busy"], origin.current.label_of(row["cell"])) for row in rows
    )
    groups = []
    for (is_busy, cell), count in counts.items():
        group = f"{count} busy" if is_busy else f"{count} idle"
        groups.append(f"{group} from {cell}" if cell else group)
    sentences = [f"They are: {', '.join(groups)}."]
    if any(not is_busy for is_busy, _ in counts):
        sentences.append(
            "A pool keeps its workers until `pool.terminate()`, or the end of its `with` block."
        )
    return " ".join([*sentences, more])


class Enrolled(Child):
    """The base of both Popen classes: a child process that the relay knows.

    It tells the relay what only the parent knows: the signals that it sends, and the exit code.
    """

    count = 0  # This process has started so many workers.
    id = 0
    was_signalled = False
    started_cold = False
    # The number is None for a pool's worker, a manager or a service.
    process_of_cell: int | None = None
    baseline: Baseline | None = None  # If the worker is a fork, this is what it has inherited.
    _catcher: redirects.Catcher | None = None

    def __init__(self, process: "Process") -> None:
        self._owner_pid = os.getpid()
        self._reaping = threading.RLock()  # A signal handler may poll too.
        self.pid = 0
        self.pool_id = getattr(getattr(starting, "pool_state", None), "id", None)
        if self.pool_id is None:
            managers.update_all()
        try:
            super().__init__(process)
        except BaseException:
            # The start was refused or interrupted, so nobody will ever join this process.
            if self.pid:
                self.kill()
                self.wait()
            raise

    def _identify(self, process: "Process", pool_state: PoolState | None) -> tuple[str, str]:
        """Return the worker's role and label.

        If the cell has other processes, tell the relay to label even the cell's first line.
        """
        role, label = identify(process, pool_state)
        if role == "process":
            self.process_of_cell = roles.current.cell
            if _has_company(process):
                roles.current.relay.post(roles.current.cell, _core.Event.crowd())
        return role, label

    def _enrol(
        self, channels: _core.WorkerChannels, role: str, label: str, how: Started, is_awaited: bool
    ) -> None:
        """Make the new worker known to the relay. Raise RuntimeError if there are too many."""
        relay = roles.current.relay
        _out, _err, status, _ring, _probes = channels.far_ends()
        self.status = _core.StatusPage(status)
        if roles.is_host():
            options.tell(relay)
        who: _core.WorkerIdentity = {
            "pid": self.pid,
            "role": role,
            "label": label,
            "is_fork": how.is_fork,
            "why_kind": how.why_kind,
            "why_cold": how.why_cold,
            "serves": 0 if self.pool_id is None else self._owner_pid,
            "has_peers": _has_peers(label),
        }
        try:
            self.id = channels.enrol(relay, who, is_awaited)
        except _core.WorkerLimit as error:
            raise RuntimeError(f"{error} {_explain_worker_limit()}") from None
        _running.add(self)
        Enrolled.count += 1
        for hook in on_start:
            hook()
        self._forget = util.Finalize(self, relay.forget, (self.id,))

    def poll(self, flag: int = 1) -> int | None:
        """Return the exit code, or None while the worker runs. With a `flag` of 0, wait for it."""
        if self.returncode is not None or self._owner_pid != os.getpid():
            return self.returncode
        if flag == 0:
            _core.await_child(self.pid)
        # Only one thread reaps at a time, since the loser of a race would see neither a child nor
        # an exit code.
        with self._reaping:
            if self.returncode is not None or (code := self._reap()) is None:
                return self.returncode
            roles.current.relay.reaped(self.id, code)
        self._after_exit()
        return self.returncode

    def _after_exit(self) -> None:
        _running.discard(self)
        redirects.deliver()
        self._catcher = None

    def _send_signal(self, sig: int) -> None:
        if self.returncode is None:
            self.was_signalled = True
            with contextlib.suppress(RuntimeError):
                roles.current.relay.expect_end(self.id)
        super()._send_signal(sig)  # type: ignore[misc]


def reap_ended() -> None:
    """Reap the workers that have ended. Until then, the values that they were sent are kept."""
    for worker in list(_running):
        worker.poll()
    redirects.deliver()


def workers_of(pool_id: object) -> list[Enrolled]:
    return [worker for worker in list(_running) if worker.pool_id is pool_id]


def end_workers_of(pool_id: object) -> None:
    """Terminate a pool's workers, without waiting for them.

    The library's own list of workers is not used, since an interrupt can leave it incomplete.
    """
    for worker in (child._popen for child in active_children()):  # type: ignore[attr-defined]
        if isinstance(worker, Enrolled) and worker.pool_id is pool_id:
            worker.terminate()
            threading.Thread(target=worker.wait, name="xspawn-reaper", daemon=True).start()


def has_cold_workers() -> bool:
    return any(worker.started_cold for worker in list(_running))


def has_running() -> bool:
    return bool(_running)


_running: set[Enrolled] = set()
system.after_fork(_running.clear)
