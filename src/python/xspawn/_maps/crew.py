"""The owner's side of a map's workers: starting them together, replacing them, and ending them."""

import contextlib
import dataclasses
import multiprocessing.process
import os
import time
from collections.abc import Callable
from multiprocessing import connection
from typing import Any, NamedTuple

from xspawn import _core
from xspawn._adapters.multiprocessing import start_worker
from xspawn._base import roles
from xspawn._maps import sendable
from xspawn._maps.inside import worker as inside
from xspawn._maps.plan import MapPlan
from xspawn._ranks.call import SendableCall
from xspawn._transfer.send.baseline import Baseline
from xspawn._transfer.send.snapshot import Snapshot
from xspawn._workers import choice, popen, sockets, spawner
from xspawn._workers.pool_state import PoolState

_SECONDS_TO_LEAVE = 10  # An idle worker gets this long to run its exit handlers and end.
_DEVICES = "CUDA_VISIBLE_DEVICES"


class _Process(choice.SpawnProcess):
    """A process that xspawn starts even in a script, whose multiprocessing is not adapted."""

    _Popen = staticmethod(start_worker)  # type: ignore[assignment]
    _popen: popen.Enrolled


class Start(NamedTuple):
    """The way in which the workers start. `snapshot` is None for forks, which need none."""

    kind: choice.Choice
    snapshot: Snapshot | None


def kind_for(plan: MapPlan) -> choice.Choice:
    """Choose between forked and clean workers.

    Call this before the job has a folder, since the folder's lock would be taken for an open
    database, which forbids a fork.
    """
    if isinstance(roles.current, roles.Script):
        return choice.Choice(False, "a script's workers are clean")
    if plan.uses_gpus:
        return choice.Choice(False, "each worker has its own GPU")
    if plan.variables:
        return choice.Choice(False, "the map sets variables")
    return choice.choose(choice.chosen_method())


def choose_start(call: SendableCall, plan: MapPlan, kind: choice.Choice) -> Start:
    """Confirm the chosen kind of worker, or fall back on forks as the last resort.

    Raise NotSent if neither kind can run the call.
    """
    if kind.forks and not plan.nprocs:
        return Start(kind, None)
    is_script = isinstance(roles.current, roles.Script)
    may_fork = not (plan.nprocs or plan.uses_gpus or plan.variables or is_script)
    taken = call.take_snapshot(may_fork and choice.would_fork_if_safe(choice.chosen_method()))
    if may_fork:
        try:
            choice.check_last_resort(_Process(), taken, is_pools=False)
        except choice.LastResort as needed:
            return Start(choice.Choice(True, str(needed)), None)
    sendable.require(call, taken.bindings)
    return Start(kind, None if kind.forks else taken)


def visible_devices(count: Callable[[], int], variables: dict[str, str]) -> list[str]:
    """Return the names by which a worker can be given each GPU that is visible here."""
    listed = {**os.environ, **variables}.get(_DEVICES)
    number = count()
    return listed.split(",")[:number] if listed else [str(device) for device in range(number)]


@dataclasses.dataclass(eq=False)
class Worker:
    """The owner's handle on one worker."""

    index: int  # A replacement takes over the index, and so the devices, of the worker that ended.
    process: _Process
    label: str
    was_overdue: bool = False  # This is true if the map itself is ending it, for a timeout.

    @property
    def id(self) -> int:
        return int(self.process._popen.id)

    @property
    def status(self) -> _core.StatusPage:
        page: _core.StatusPage = self.process._popen.status
        return page

    @property
    def holds_chunk(self) -> bool:
        slot, _ = self.status.held  # The slot is negative while the worker is idle.
        return slot >= 0


class Crew:
    """A map's workers. All read one socket, so the first that is free gets the next chunk."""

    def __init__(self, start: Start, order: inside.MapOrder, devices: list[str]) -> None:
        self._start, self._order, self._devices = start, order, devices
        self._near, self._far = sockets.pair()
        self._replies, self._far_replies = sockets.pair()
        self._pool_state = PoolState("map", choice=start.kind, watched=[])
        self._surroundings = popen.Surroundings()
        self._cell = roles.current.cell
        self._prefix = f"{roles.current.label}/" if roles.current.label else ""
        self.workers: list[Worker] = []

    def start(self, count: int) -> None:
        if self._start.kind.forks:
            # No work is handed over later, so the baseline need not cover state inside modules.
            self._pool_state.follow_forks(Baseline(with_state=False))
        with self._pool_state.starting_together():
            for index in range(count):
                self.add(index)

    def _variables(self, index: int) -> dict[str, str]:
        """Return the environment variables for the worker with this index."""
        variables = dict(self._order.plan.variables)
        if not _core.can_limit_loaded_libraries():
            variables = {**inside.thread_variables(self._order.threads), **variables}
        if self._devices:
            each = self._order.plan.nprocs or 1
            variables[_DEVICES] = ",".join(self._devices[index * each : (index + 1) * each])
        return variables

    def add(self, index: int) -> None:
        """Start a worker with this index."""
        ends = inside.Ends(self._far, self._far_replies)
        process = _Process(target=inside.serve, args=(self._order, ends))
        variables = self._variables(index)
        if variables:
            spawner.current().note_rank_variables(variables)
        how = popen.StartOptions(
            "map",
            self._start.snapshot,
            variables,
            surroundings=self._surroundings,
            set_by_launcher=False,
        )
        try:
            with popen.starting_for(self._pool_state), popen.starting_as(how):
                process.start()
        finally:
            if process.pid is not None:
                label = f"{self._prefix}worker {self._pool_state.started}"
                self.workers.append(Worker(index, process, label))
                # Other cells, and multiprocessing's exit handler, terminate or join all of
                # `active_children()`, so the worker is taken out of that set.
                vars(multiprocessing.process)["_children"].discard(process)

    def send(self, slot: int, serial: int, attempt: int, items: _core.RecordBatch) -> None:
        _core.send_task(self._near.fd, slot, serial, attempt, bytes(items))

    def wait(self, seconds: float) -> list[Worker]:
        """Wait up to `seconds` for a reply or a death, and return the workers that have ended."""
        sentinels = {worker.process.sentinel: worker for worker in self.workers}
        handles: list[Any] = [self._replies, *sentinels]
        ready: list[Any] = connection.wait(handles, seconds)
        suspects = [sentinels[each] for each in ready if each is not self._replies]
        if not ready:  # Where a sentinel is a socket, a worker's children may keep it open.
            suspects = self.workers
        return [each for each in suspects if not each.process.is_alive()]

    def next_reply(self) -> inside.Reply | None:
        """Return a reply that has arrived, or None. This never waits."""
        if not _core.await_readable(self._replies.fd, 0):
            return None
        packet = _core.receive_task(self._replies.fd, None)
        if packet is None:
            return None
        slot, serial, _, last_record = packet
        return inside.Reply(slot, serial, last_record)

    def count_ready(self) -> int:
        return sum(worker.status.was_ready for worker in self.workers)

    def holder_of(self, slot: int, serial: int) -> Worker | None:
        """Return the worker that has taken this chunk, if any has."""
        return next((each for each in self.workers if each.status.held == (slot, serial)), None)

    def _descendants(self, workers: list[Worker]) -> list[int]:
        """Return the ids of the processes that these workers have started, such as ranks."""
        rows = [row for row in roles.current.relay.list() if row["cell"] == self._cell]
        own = {worker.id for worker in self.workers}
        # A pool of the same cell may have a worker of the same label, whose children these may be.
        taken = {row["identity"]["label"] for row in rows if row["id"] not in own}
        labels = {worker.label for worker in workers} - taken
        prefixes = tuple(f"{label}/" for label in labels)
        return [row["id"] for row in rows if row["identity"]["label"].startswith(prefixes)]

    def remove(self, worker: Worker) -> None:
        """Forget a worker that has ended, and end what it has left running."""
        roles.current.relay.stop(self._descendants([worker]), False)
        self.workers.remove(worker)

    def close(self, is_busy: bool) -> None:
        """End all workers. With `is_busy`, those that hold a chunk get KeyboardInterrupt first."""
        relay = roles.current.relay
        self._pool_state.release()
        _core.drop_tasks(self._far.fd)
        _core.shut_down(self._near.fd)
        try:
            if is_busy:
                relay.stop([each.id for each in self.workers if each.holds_chunk], True)
            deadline = time.monotonic() + _SECONDS_TO_LEAVE
            for worker in self.workers:
                worker.process.join(max(deadline - time.monotonic(), 0))
        finally:
            if left := [each for each in self.workers if each.process.exitcode != 0]:
                with contextlib.suppress(RuntimeError):  # The kernel may be ending.
                    relay.stop([*(each.id for each in left), *self._descendants(left)], False)
            for worker in left:
                worker.process.join()
            self._pool_state.first_load = None
