"""The queue of a map: it deals chunks of items to workers, and sees to failures and timeouts.

The same scheduler runs in a notebook, in a script and in each rank of a map's job. A chunk is
sized to take about 20 ms. Each result is on the chunk's tray as soon as its item ends, so a crash
or a timeout costs only that item, and the items behind a slow one can be taken back.
"""

import collections
import dataclasses
import math
import re
import time
from typing import NamedTuple, Protocol

from xspawn import _core
from xspawn._base import roles
from xspawn._errors import WorkerLost
from xspawn._maps.crew import Crew, Worker
from xspawn._maps.inside import worker as inside
from xspawn._maps.items import Feed
from xspawn._maps.plan import MapPlan
from xspawn._ranks import item_results, results
from xspawn._workers import interrupts, outcomes, probes

_CHUNK_SECONDS = 0.02
_LARGEST_CHUNK = 1280  # This many numbers fit in one packet, without a file for the overflow.
_TAKE_BACK_AFTER, _TICK, _REPORT_EVERY = 0.1, 0.05, 0.25
_TICK_AT_START = 0.005
_MOST_FAILED_STARTS = 5


class Oldest(NamedTuple):
    """The running item that began first."""

    index_in_map: int
    description: str
    seconds: float


class Progress(NamedTuple):
    done: int
    failed: int
    total: int | None
    oldest: Oldest | None


class Owner(Protocol):
    """The object that runs a scheduler: it keeps results, shows progress and may ask for a stop."""

    def keep(self, ended: _core.RecordBatch) -> None: ...

    def show(self, progress: Progress) -> None: ...

    def asked_grace(self) -> float | None:
        """Return the seconds that running items get, if somebody has asked the map to stop."""


class _Chunk(NamedTuple):
    """Items that one worker is to run in order, and the number of their earlier attempts."""

    items: _core.RecordBatch
    attempt: int = 0

    def part(self, first: int, last: int | None = None) -> "_Chunk":
        positions = range(first, len(self.items) if last is None else last)
        return _Chunk(self.items.select(positions), self.attempt)


class _Overdue(NamedTuple):
    """A worker whose item has run out of time, and the moment at which to kill it."""

    worker: Worker
    stack: str  # This is the item's stack when the time ran out.
    kill_at: float


@dataclasses.dataclass
class _Running:
    """A chunk that has been sent to the workers."""

    chunk: _Chunk
    serial: int
    dealt_at: float
    limit: int  # The items from this position on have been taken back.
    ended: int = 0  # This many results have been taken from the tray.
    # Those results take up this many bytes of the tray.
    offset: int = 0
    begun: int = 0  # This many items had begun at the last check.
    begun_at: float = 0  # The latest of those items was first seen at this time.
    description: str | None = None  # This describes that latest item.
    overdue: _Overdue | None = None


class Scheduler:
    """A map's queue. It has one slot per worker, with a tray and at most one running chunk."""

    def __init__(
        self, feed: Feed, crew: Crew, trays: list[str], plan: MapPlan, owner: Owner
    ) -> None:
        self._feed, self._crew, self._plan, self._owner = feed, crew, plan, owner
        self._trays = [inside.open_tray(path) for path in trays]
        self._running: dict[int, _Running] = {}  # The keys are slots.
        self._waiting: collections.deque[_Chunk] = collections.deque()
        self._is_fed = False
        self._size = 1
        self._serial = self._done = self._failed = self._failed_starts = 0
        self._next_check = self._next_report = 0.0
        self.stop_at = math.inf  # Once this is finite, no further item begins.

    @property
    def is_stopping(self) -> bool:
        return self.stop_at != math.inf

    def run(self) -> None:
        """Run until all items have ended, or until the grace of a stop is over.

        This method can be called again after KeyboardInterrupt.
        """
        while True:
            is_reading = not self.is_stopping and self._deal()
            if not (self._running or is_reading) or time.monotonic() >= self.stop_at:
                return
            is_starting = self._crew.count_ready() < len(self._crew.workers)
            patience = _TICK_AT_START if is_starting else _TICK
            dead = self._crew.wait(0 if is_reading else patience)
            with interrupts.postponed():
                self._hear_replies()
                for worker in dead:
                    self._handle_death(worker)
                if time.monotonic() >= self._next_check:
                    self._check_progress()

    def ask_to_stop(self, grace: float) -> None:
        """Begin no further item, and make `stopping()` true in those that are running."""
        if not self.is_stopping:
            for slot in self._running:
                self._trays[slot].close()
            if grace:
                for worker in self._crew.workers:
                    roles.current.relay.wind_down(worker.id, 1)
        self.stop_at = min(self.stop_at, time.monotonic() + grace)

    def busy_workers(self) -> list[int]:
        return [worker.id for worker in self._crew.workers if worker.holds_chunk]

    def close(self) -> None:
        """End the workers, and keep what they had finished."""
        self.ask_to_stop(0)
        try:
            self._crew.close(is_busy=bool(self._running))
        finally:
            self._hear_replies()
            for slot in self._running:
                self._collect_results(slot)
            self._trays.clear()

    def _next_chunk(self) -> _Chunk | None:
        if not self._waiting and not self._is_fed:
            items = self._feed.read(self._size)
            self._is_fed = items is None
            if items:
                self._waiting.append(_Chunk(items))
        if not self._waiting:
            return None
        chunk = self._waiting.popleft()
        if len(chunk.items) <= self._size:
            return chunk
        self._waiting.appendleft(chunk.part(self._size))
        return chunk.part(0, self._size)

    def _deal(self) -> bool:
        """Give each free slot a chunk, and tell whether a slot is still waiting for the feed."""
        ready = max(self._crew.count_ready(), 1)
        for slot, tray in enumerate(self._trays):
            # A send that no worker is ready to receive could block, and so hide that the workers
            # fail to start.
            if slot in self._running or len(self._running) >= ready:
                continue
            if (chunk := self._next_chunk()) is None:
                return not self._is_fed
            self._serial += 1
            tray.clear()
            self._running[slot] = _Running(chunk, self._serial, time.monotonic(), len(chunk.items))
            self._crew.send(slot, self._serial, chunk.attempt, chunk.items)
        return False

    def _keep(self, running: _Running, ended: _core.RecordBatch) -> None:
        """Store the records of a chunk's next items, and queue the failed ones again."""
        chunk, first, failures = running.chunk, running.ended, ended.failures()
        running.ended += len(ended)
        if failures and chunk.attempt < self._plan.retries and not self.is_stopping:
            for at in failures:
                self._waiting.append(_Chunk(chunk.items.select([first + at]), chunk.attempt + 1))
            ended, failures = ended.select(sorted({*range(len(ended))} - {*failures})), []
        self._owner.keep(ended)
        self._done += len(ended)
        self._failed += len(failures)
        self._feed.release(map(ended.index, range(len(ended))))

    def _collect_results(self, slot: int) -> None:
        """Store the results that have appeared on a slot's tray since the last call."""
        running = self._running[slot]
        if running.overdue is None and (ended := self._trays[slot].records(running.offset)):
            running.offset += ended.size
            self._keep(running, ended)

    def _take_back(self, running: _Running, first: int) -> None:
        """Put a chunk's items from position `first` on back at the head of the queue."""
        if first < running.limit:
            self._waiting.appendleft(running.chunk.part(first, running.limit))
            running.limit = first

    def _hear_replies(self) -> None:
        """Free the slots of finished chunks, and size the next chunks by how fast those ran."""
        while reply := self._crew.next_reply():
            running = self._running.get(reply.slot)
            if running is None or running.serial != reply.serial or running.overdue:
                continue  # A worker that is overdue leaves, and its item has failed.
            self._collect_results(reply.slot)
            if reply.last_record:
                self._keep(running, _core.RecordBatch(reply.last_record))
            self._take_back(running, running.ended)
            del self._running[reply.slot]
            if running.ended:
                self._failed_starts = 0
            rate = running.ended / max(time.monotonic() - running.dealt_at, 1e-6)
            most = min(running.ended * self._feed.growth, _LARGEST_CHUNK)
            self._size = max(1, min(int(rate * _CHUNK_SECONDS), most))

    def _describe(self, running: _Running) -> str:
        items, at = running.chunk.items, running.ended
        return self._feed.describe(items.index(at), items.payload(at))

    def _fail(self, running: _Running, sort: type[Exception], headline: str, report: str) -> None:
        """Record the failure of the item that a chunk is running."""
        index, item = running.chunk.items.index(running.ended), self._describe(running)
        report = f"{report}The item at index {index} failed: {item}\n"
        error = results.with_report(sort, headline, report)
        payload = item_results.dump_failure(error, re.sub(r"\d+", "", headline), item, report)
        self._keep(running, _core.RecordBatch(_core.make_record(index, payload)))

    def _handle_death(self, worker: Worker) -> None:
        """Blame a worker's death on the item that it was running, and replace the worker."""
        has_blame = False
        for slot, running in list(self._running.items()):
            if running.overdue and running.overdue.worker is worker:
                headline = f"the item had not finished after {self._plan.timeout:g} s"
                self._fail(
                    running, TimeoutError, headline, f"{headline}\n{running.overdue.stack}\n"
                )
                has_blame = True
            elif worker.status.held == (slot, running.serial):
                self._collect_results(slot)
                is_its_own = not (worker.was_overdue or self._is_cancelled(worker))
                if is_its_own and self._trays[slot].begun() > running.ended:
                    self._fail(running, WorkerLost, *outcomes.describe_loss([worker.id]))
                    has_blame = True
            else:
                continue
            self._take_back(running, running.ended)
            del self._running[slot]
        self._crew.remove(worker)
        if self._is_cancelled(worker):
            self.ask_to_stop(0)
        elif not self.is_stopping:
            self._replace(worker, has_blame)
        elif not self._crew.workers:
            self.ask_to_stop(0)

    def _is_cancelled(self, worker: Worker) -> bool:
        return worker.status.is_cancelled(worker.status.cell)

    def _replace(self, worker: Worker, has_blame: bool) -> None:
        """Start a worker in place of one that has ended, or raise if workers cannot start."""
        # A worker that fails before any item, as for a missing import, would do so for ever.
        self._failed_starts = 0 if has_blame or worker.was_overdue else self._failed_starts + 1
        has_raised = not worker.status.was_ready and worker.process.exitcode == 1
        if has_raised or self._failed_starts >= _MOST_FAILED_STARTS * len(self._trays):
            headline, report = outcomes.describe_loss([worker.id])
            raise outcomes.lost(f"the map cannot start its workers: {headline}", report)
        if self._running or self._waiting or not self._is_fed:
            self._crew.add(worker.index)

    def _check_progress(self) -> None:
        """Attend to the chunks that are taking long, and to the owner."""
        now = time.monotonic()
        self._next_check = now + _TICK
        for slot, running in self._running.items():
            tray = self._trays[slot]
            if (begun := tray.begun()) != running.begun:
                running.begun, running.begun_at, running.description = begun, now, None
            if begun and now - running.dealt_at >= _TAKE_BACK_AFTER:
                self._take_back(running, tray.close())
            self._collect_results(slot)
            self._watch_time(slot, running, now)
        if (grace := self._owner.asked_grace()) is not None:
            self.ask_to_stop(grace)
        if now >= self._next_report:
            self._next_report = now + _REPORT_EVERY
            done = self._done + self._feed.reused
            self._owner.show(Progress(done, self._failed, self._feed.total, self._oldest(now)))

    def _watch_time(self, slot: int, running: _Running, now: float) -> None:
        """Ask a worker to stop if its item is past the timeout, and kill it after the grace."""
        if self._plan.timeout is None or self._plan.nprocs:  # A launch keeps its own time.
            return
        is_late = running.begun == running.ended + 1 and now - running.begun_at > self._plan.timeout
        if (
            is_late
            and not running.overdue
            and (worker := self._crew.holder_of(slot, running.serial))
        ):
            self._take_back(running, self._trays[slot].close())
            stack = probes.stacks([worker.id], brief=True)
            self._collect_results(slot)
            if running.begun == running.ended + 1:  # The item did not end while its stack was read.
                roles.current.relay.wind_down(worker.id, 1)
                worker.was_overdue = True
                running.overdue = _Overdue(worker, stack, now + self._plan.grace)
        if running.overdue and now >= running.overdue.kill_at:
            roles.current.relay.stop([running.overdue.worker.id], False)
            running.overdue = running.overdue._replace(kill_at=math.inf)

    def _oldest(self, now: float) -> Oldest | None:
        at_work = [each for each in self._running.values() if each.begun == each.ended + 1]
        running = min(at_work, key=lambda each: each.begun_at, default=None)
        if running is None or now - running.begun_at < 1:
            return None
        if running.description is None:
            running.description = self._describe(running)
        index = running.chunk.items.index(running.ended)
        return Oldest(index, running.description, now - running.begun_at)
