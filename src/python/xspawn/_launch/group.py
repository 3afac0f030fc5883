"""Ranks on this host, as their owner holds them: started, heard, watched and ended together."""

import contextlib
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import connection
from typing import Any

from xspawn import _config, _core
from xspawn._context import here
from xspawn._launch import rank as inside
from xspawn._launch import results
from xspawn._workers import owner, popen

_PANEL_AFTER = 0.5


@dataclass
class Rank:
    number: int
    process: Any
    socket: int
    is_at_work: bool = False
    outcome: bytes | None = None  # None, after its work, if it died.

    @property
    def id(self) -> int:
        return int(self.process._popen.id)

    @property
    def label(self) -> str:
        return f"rank {self.number}"

    @property
    def fate(self) -> str:
        return "" if self.is_at_work else "returned" if results.is_value(self.outcome) else "failed"


class Watch:
    """The panel, and the report on a hang, for one piece of work."""

    def __init__(self, ranks: list[Rank], has_panel: bool = True) -> None:
        hang_after = _config.get("hang_after")
        self.sight = _core.RankWatch(hang_after)
        self._ranks, self._pace = ranks, min(_PANEL_AFTER, hang_after / 4)
        has_panel = has_panel and bool(_config.get("panel"))
        self._panel_from = time.monotonic() + (_PANEL_AFTER if has_panel else math.inf)
        self._display = ""
        self.due = 0.0

    def look(self, is_over: bool = False, unfinished: str = "stopped") -> None:
        if not is_over and time.monotonic() < self.due:
            return
        ids = [rank.id for rank in self._ranks]
        rows = {
            row["id"]: row for row in here.ask("inspect", ids=ids, insists=self.sight.insists())
        }
        fates = (rank.fate or unfinished * is_over for rank in self._ranks)
        seen = [
            {**rows.get(rank.id, {}), "label": rank.label, "fate": fate}
            for rank, fate in zip(self._ranks, fates, strict=True)
        ]
        now = time.monotonic()
        self.due = now + self._pace
        if report := self.sight.observe(seen, now):
            here.emit("print", text=report)
        if self._display or (not is_over and now >= self._panel_from):
            kind = "update_display_data" if self._display else "display_data"
            self._display = self._display or os.urandom(16).hex()
            content = {**self.sight.panel(is_over), "transient": {"display_id": self._display}}
            here.emit("show", type=kind, content=content)


class Group:
    def __init__(self) -> None:
        self.ranks: list[Rank] = []

    def start(
        self,
        count: int,
        plan: popen.Plan,
        target: Callable[..., None],
        args: tuple[object, ...] = (),
        attempt: int = 0,
        max_restarts: int = 0,
    ) -> None:
        """Each rank calls `target(socket, listener, *args)`; only rank 0 has a listener."""
        run_id, own = os.urandom(4).hex(), owner.current()
        inherited = own.conditions(plan.variables)["variables"]
        with contextlib.ExitStack() as stack:
            listener, port = _core.listen_on_loopback()
            stack.callback(os.close, listener)
            for number in range(count):
                torchruns = _core.rank_variables(
                    number, count, port, run_id, attempt, max_restarts, inherited
                )
                error_file = os.path.join(here.workspace["folder"], f"error-{number}.json")
                variables = {**plan.variables, **torchruns, "TORCHELASTIC_ERROR_FILE": error_file}
                own.expect_ranks(variables)
                near, far = _core.packet_sockets()
                stack.callback(os.close, far)
                passed = inside.Passed(far), None if number else inside.Passed(listener)
                process = inside.Process(
                    target=target, args=(*passed, *args), name=f"rank {number}"
                )
                self.ranks.append(Rank(number, process, near, is_at_work=plan.role == "rank"))
                with popen.starting_as(popen.Plan(plan.role, plan.snapshot, variables)):
                    process.start()

    def hear(self, until: float) -> None:
        """Return as soon as a rank at work has answered or died, or at that time."""
        working = [rank for rank in self.ranks if rank.is_at_work]
        handles = [handle for rank in working for handle in (rank.socket, rank.process.sentinel)]
        ready = connection.wait(handles, max(until - time.monotonic(), 0))
        for rank in working:
            if rank.socket in ready or rank.process.sentinel in ready:
                # Its children may hold the socket open after its death.
                packet = _core.receive(rank.socket) if connection.wait([rank.socket], 0) else None
                rank.outcome, rank.is_at_work = packet[0] if packet else None, False

    def close(self, patience: float | None) -> None:
        """Those at work are stopped now. The others have so many seconds to leave by themselves."""
        started = [rank for rank in self.ranks if rank.process.pid is not None]
        try:
            here.ask("stop", ids=[rank.id for rank in started if rank.is_at_work])
            for rank in self.ranks:
                if rank.socket >= 0:
                    _core.shut_down(rank.socket)
                    os.close(rank.socket)
                    rank.socket = -1
            deadline = time.monotonic() + (patience or 0)
            for rank in started:
                rank.process.join(patience and max(deadline - time.monotonic(), 0))
        finally:
            here.ask("stop", ids=[rank.id for rank in started])
            for rank in started:
                rank.process.join()
