"""A rank of a map's job. It claims items from the supervisor, and runs them on workers of its own.

src/jobs/rank_process.hpp describes the messages that the rank sends to its agent.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from xspawn import _core
from xspawn._base import roles
from xspawn._maps import crew, intake, items, scheduler, uses
from xspawn._maps.inside import worker as inside
from xspawn._maps.plan import MapPlan
from xspawn._ranks.call import SendableCall
from xspawn._ranks.inside.rank import own_role
from xspawn._workers import metrics

_CLAIM_SECONDS, _LARGEST_CLAIM = 0.5, 16384
# This many seconds stand for no limit. To the scheduler, infinity would mean that no stop is due.
_ENDLESS_GRACE = 1e9
_USES = b"u"  # This is a `payload_kind` of src/jobs/item_log.hpp.
# An item is not a rank, and a library that found these variables would wait for its peers.
_OF_RANKS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_PREFIXES_OF_RANKS = ("GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_", "TORCHELASTIC_")


class Work(NamedTuple):
    """The arguments with which a map's job is launched, besides the function."""

    plan: MapPlan  # `plan.workers` is the number of workers of one rank.
    items: items.Items  # The items are looked up by index. Those that have results may be missing.
    keys: bytes
    earlier_reports: list[intake.EarlierReport]

    def as_arguments(self) -> tuple[object, ...]:
        """Convert to built-in types, since the job's stored pickle must name no class of ours."""
        reports = [(tuple(item), row) for item, row in self.earlier_reports]
        return tuple(self.plan), self.items, self.keys, reports

    @classmethod
    def from_arguments(cls, arguments: tuple[Any, ...]) -> "Work":
        plan, by_index, keys, reports = arguments
        earlier = [(metrics.ReportedItem(*item), row) for item, row in reports]
        return cls(MapPlan(*plan), by_index, keys, earlier)


class _ClaimingFeed(items.SequenceFeed):
    """A feed that claims its items from the supervisor.

    Each claim takes a round trip, and so is sized to last for about `_CLAIM_SECONDS`.
    """

    def __init__(self, work: Work, socket: int) -> None:
        super().__init__(work.items, None)
        self.packer.keys, self.pending, self.total = work.keys, [], None
        self._socket, self._claim_size, self._claimed_at = socket, 1, 0.0
        self._ended = 0

    def _claim(self) -> list[int]:
        """Return the indexes of the next items to run, or an empty list if there are no more."""
        seconds, self._claimed_at = time.monotonic() - self._claimed_at, time.monotonic()
        fitting = int(self._claim_size * _CLAIM_SECONDS / max(seconds, 1e-6))
        # The first claims follow each other at once, however long the items take, so the size is
        # also limited by the number of items that have ended.
        self._claim_size = max(1, min(fitting, 2 * self._ended, _LARGEST_CLAIM))
        _core.send(self._socket, json.dumps({"claim": self._claim_size}).encode(), [])
        answer = _core.receive(self._socket)
        indexes: list[int] = json.loads(answer[0]) if answer else []
        return indexes

    def note_ended(self, count: int) -> None:
        self._ended += count

    def read(self, most: int) -> _core.RecordBatch | None:
        if (batch := super().read(most)) is None:
            self.pending, self._position = self._claim(), 0
            batch = super().read(most)
        return batch


class _Agent:
    """The scheduler's owner in a job's rank, which passes results and progress to the agent."""

    def __init__(self, rank: roles.Rank, feed: _ClaimingFeed, uses_file: str) -> None:
        self._rank, self._feed = rank, feed
        self._uses_file, self._uses_sent = uses_file, 0  # `_uses_sent` counts bytes.

    def send(self, records: bytes) -> None:
        """Send these results, headed by the uses that the supervisor does not have yet.

        Without that heading, the supervisor marks the results as not reusable; see
        src/jobs/item_dealer.hpp.
        """
        lines = uses.lines_from(self._uses_file, self._uses_sent)
        if not (lines or records):
            return
        heading = b""
        if lines is not None:
            heading = _core.make_record(self._uses_sent, _USES + lines)
            self._uses_sent += len(lines)
        _core.send(self._rank.socket, b"R" + heading + records, [])

    def keep(self, ended: _core.RecordBatch) -> None:
        self._feed.note_ended(len(ended))
        self.send(bytes(ended))

    def show(self, progress: scheduler.Progress) -> None:
        # A draw from a random generator is found only at the end of its chunk, so uses may be left
        # to send after the results.
        self.send(b"")
        fields = None
        if progress.oldest:
            index, description, seconds = progress.oldest
            text = description.encode(errors="replace").decode()
            fields = {"index": index, "description": text, "seconds": seconds}
        _core.send(self._rank.socket, json.dumps({"oldest": fields}).encode(), [])

    def asked_grace(self) -> float | None:
        """Return an endless grace on a stop, since the supervisor ends the rank when time is up."""
        return _ENDLESS_GRACE if self._rank.status.is_winding_down else None


def _own_devices(plan: MapPlan) -> list[str]:
    """Return the GPUs for this rank's workers.

    The ranks on one host divide its devices among them, unless the engine has already done so.
    """
    if not plan.uses_gpus:
        return []
    program = roles.program("xspawn-job")
    visible = crew.visible_devices(lambda: _core.count_gpus(program, sys.executable, {}), {})
    count = plan.workers * (plan.nprocs or 1)
    first = int(os.environ.get("LOCAL_RANK", "0")) * count
    return [visible[at % len(visible)] for at in range(first, first + count)]


def run(
    function: Callable[[object], object], arguments: tuple[Any, ...], folder: str, run_id: str
) -> None:
    """Run items until the supervisor has no more."""
    work = Work.from_arguments(arguments)
    rank, plan = own_role(), work.plan
    devices = _own_devices(plan)
    if os.environ.get("RANK") == "0" and os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0":
        intake.replay(work.earlier_reports)
    for name in list(os.environ):
        if name in _OF_RANKS or name.startswith(_PREFIXES_OF_RANKS):
            del os.environ[name]
    trays = [os.path.join(rank.workspace["folder"], f"{n}.tray") for n in range(plan.workers)]
    for path in trays:
        _core.Tray.make_file(path)
    feed = _ClaimingFeed(work, rank.socket)
    uses_file = uses.own_file(rank.workspace["folder"])
    uses.begin(uses_file)
    agent = _Agent(rank, feed, uses_file)
    with SendableCall(function, (), {}) as call:
        threads = plan.threads_of_each(plan.workers)
        order = inside.MapOrder(
            call.uid, plan, threads, trays, run_id, folder, uses_file, keeps_classes=True
        )
        workers = crew.Crew(crew.choose_start(call, plan, crew.kind_for(plan)), order, devices)
        queue = scheduler.Scheduler(feed, workers, trays, plan, agent)
        try:
            workers.start(plan.workers)
            queue.run()
        finally:
            queue.close()
            agent.send(b"")
