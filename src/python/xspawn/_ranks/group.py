"""The owner's handle on the ranks on this host, which start and end together."""

import contextlib
import dataclasses
import multiprocessing.process
import os
import time
from collections.abc import Callable
from multiprocessing import connection, context
from typing import Any

from xspawn import _core
from xspawn._base import options, roles
from xspawn._ranks import results
from xspawn._workers import popen, sockets, spawner
from xspawn._workers.clean import CleanPopen


class _Process(context.SpawnProcess):
    """A process that starts through xspawn even where multiprocessing is not adapted.

    That is the case in a script.
    """

    _Popen = CleanPopen  # type: ignore[assignment]
    _popen: CleanPopen


@dataclasses.dataclass
class Member:
    """One rank of a group."""

    number: int
    process: _Process
    socket: sockets.Socket
    is_at_work: bool = False
    # The rank sent these bytes back. They are None if it died at work.
    outcome: bytes | None = None

    @property
    def id(self) -> int:
        return int(self.process._popen.id)

    @property
    def label(self) -> str:
        return f"rank {self.number}"

    @property
    def ending(self) -> str:
        """The end of the rank's latest work: "returned", "failed", or "" while it is at work."""
        if self.is_at_work:
            return ""
        return "returned" if results.is_value(self.outcome) else "failed"


def monitor(ranks: list[Member], has_panel: bool = True, name: str = "") -> _core.Monitor:
    """Return a monitor that shows the ranks' panel and looks for hangs."""
    role, ids, labels = roles.current, [rank.id for rank in ranks], [rank.label for rank in ranks]
    has_panel = has_panel and bool(options.get("panel"))
    return _core.Monitor(
        role.relay, role.cell, ids, labels, options.get("hang_after"), has_panel, name
    )


class Group:
    def __init__(self, job: str = "", run_id: str = "", is_apart: bool = False) -> None:
        # If this is true, multiprocessing does not count the ranks as children.
        self._is_apart = is_apart
        self._job = job  # The job's name, if the run is listed among the jobs.
        self._run_id = run_id or os.urandom(4).hex()
        self.ranks: list[Member] = []

    def start(
        self,
        count: int,
        how: popen.StartOptions,
        target: Callable[..., None],
        args: tuple[object, ...] = (),
        attempt: int = 0,
        max_restarts: int = 0,
    ) -> None:
        """Start `count` ranks that call `target(*args)`, each with torchrun's variables."""
        own, folder = spawner.current(), roles.current.workspace["folder"]
        prefix = f"{self._job}/" if self._job else ""
        inherited = own.conditions(how.variables, how.surroundings.variables)["variables"]
        with contextlib.ExitStack() as stack:
            listener, port = _core.listen_on_loopback()
            for_first, served = {"listener": listener}, {}
            if listener >= 0:
                stack.callback(os.close, listener)
            else:  # The socket cannot be handed on, so torch's rank 0 opens the port itself.
                for_first, served = {}, {"TORCHELASTIC_USE_AGENT_STORE": "False"}
            for number in range(count):
                torchruns = _core.rank_variables(
                    number, count, port, self._run_id, attempt, max_restarts, inherited
                )
                torchruns["TORCHELASTIC_ERROR_FILE"] = os.path.join(folder, f"error-{number}.json")
                variables = {**how.variables, **torchruns, **served}
                own.note_rank_variables(variables)
                near, far = sockets.pair()
                stack.callback(far.close)
                fds = {"rank": far.fd}
                if number == 0:
                    fds.update(for_first)
                process = _Process(target=target, args=args, name=f"{prefix}rank {number}")
                self.ranks.append(Member(number, process, near, is_at_work=how.role == "rank"))
                with popen.starting_as(dataclasses.replace(how, variables=variables, rank_fds=fds)):
                    process.start()
                # Other cells, and the interpreter's exit, end or join all of multiprocessing's
                # children.
                if self._is_apart:
                    vars(multiprocessing.process)["_children"].discard(process)

    def hear(self, seconds: float) -> list[bool]:
        """Wait at most `seconds` for a rank to answer or end, and return whether each has ended."""
        working = [rank for rank in self.ranks if rank.is_at_work]
        living = [rank for rank in self.ranks if rank.process._popen.returncode is None]
        handles: list[Any] = [rank.socket for rank in working]
        handles += [rank.process.sentinel for rank in living]
        ready: list[Any] = connection.wait(handles, seconds if living else 0)
        ended = [rank.process.exitcode is not None for rank in self.ranks]
        for rank in working:
            if rank.socket in ready or ended[rank.number]:
                # A dead rank's children may hold the socket open, so a read could block.
                has_sent = _core.await_readable(rank.socket.fd, 0)
                packet = _core.receive(rank.socket.fd) if has_sent else None
                rank.outcome = packet[0] if packet else None
                rank.is_at_work = False
        return ended

    def release(self) -> None:
        """Close the ranks' sockets, at which a rank that is not at work exits."""
        for rank in self.ranks:
            if rank.socket.fd >= 0:
                _core.shut_down(rank.socket.fd)
                rank.socket.close()
                rank.is_at_work = False

    def close(self, patience: float) -> None:
        """End all ranks: those at work now, and the others after `patience` seconds."""
        started = [rank for rank in self.ranks if rank.process.pid is not None]
        try:
            roles.current.relay.stop([rank.id for rank in started if rank.is_at_work], False)
            self.release()
            deadline = time.monotonic() + patience
            for rank in started:
                rank.process.join(max(deadline - time.monotonic(), 0))
        finally:
            roles.current.relay.stop([rank.id for rank in started], False)
            for rank in started:
                rank.process.join()
