"""multiprocessing's Popen classes, for workers that the relay knows.

Read against CPython 3.12.
"""

import contextlib
import os
import pickle
import re
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from io import BytesIO
from multiprocessing import popen_fork, resource_tracker, spawn, util
from typing import Any

from xspawn import _config, _core
from xspawn._context import here
from xspawn._transfer import buffers, kinds, sharing, snapshot, wire
from xspawn._transfer.shipper import Shipper
from xspawn._workers import boot, owner


@dataclass(eq=False)
class Crew:
    """What the workers of one pool or executor have in common."""

    role: str
    forks: bool = False
    shipper: Shipper = field(default_factory=Shipper)
    # Replacements see what the first workers saw, and are not captured from a background thread.
    first_snapshot: snapshot.Snapshot | None = None
    started: int = 0
    why_cold: str = ""
    has_warm_workers: bool = False
    # Ends the workers so that they are replaced; set for as long as they have run no code.
    dismiss: Callable[[], None] | None = None


@dataclass
class Plan:
    """For a process that is to start with more than its pickle holds."""

    role: str
    snapshot: snapshot.Snapshot | None
    variables: dict[str, str]


starting = threading.local()


@contextlib.contextmanager
def _during(name: str, value: object) -> Iterator[None]:
    setattr(starting, name, value)
    try:
        yield
    finally:
        setattr(starting, name, None)


def starting_for(crew: Crew) -> contextlib.AbstractContextManager[None]:
    return _during("crew", crew)


def starting_as(plan: Plan) -> contextlib.AbstractContextManager[None]:
    return _during("plan", plan)


def identify(process: Any, crew: Crew | None) -> tuple[str, str]:
    """A worker's role, and the label of its lines."""
    target = getattr(process, "_target", None)
    origin = getattr(target, "__module__", None), getattr(target, "__name__", None)
    role, label = "process", re.sub(r"^(Spawn|ForkServer|Fork)(?=\w+-[\d:]+$)", "", process.name)
    if crew:
        crew.started += 1
        role, label = crew.role, f"worker {crew.started}"
    elif origin == ("torch.multiprocessing.spawn", "_wrap"):
        label = f"rank {process._args[1]}"
    elif origin[1] == "_run_server":
        role = "manager"
    return role, f"{here.label}/{label}" if here.label else label


def _close(*fds: int) -> None:
    for fd in fds:
        os.close(fd)


class Wires:
    """The pipes, line and board between the relay and one worker."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        def closed_later(*fds: int) -> tuple[int, ...]:
            stack.callback(_close, *fds)
            return fds

        self._out_end, self.out = closed_later(*os.pipe())
        self._err_end, self.err = closed_later(*os.pipe())
        self._line_end, self.line = closed_later(*_core.stream_sockets())
        (self.board,) = closed_later(_core.Board.make_file())
        (self.shortcut,) = closed_later(_core.Outlet.make_shortcut_file())
        _core.Board(self.board).start(here.cell)

    @property
    def relays_ends(self) -> list[int]:
        return [self._out_end, self._err_end, self._line_end, self.board, self.shortcut]


class Enrolled(popen_fork.Popen):
    """Tells the relay what only the parent knows: the signals that it sends, and the exit code."""

    id = 0
    was_signalled = False

    def __init__(self, process: Any) -> None:
        self._owner_pid = os.getpid()
        self._reaping = threading.RLock()  # A signal handler may poll too.
        self.pid = 0
        try:
            super().__init__(process)
        except BaseException:
            # Refused or interrupted: nobody will ever join this one.
            if self.pid:
                self.kill()
                self.wait()
            raise

    def _enrol(self, wires: Wires, role: str, label: str, why_cold: str, claimed: bool) -> None:
        self.board = _core.Board(wires.board)
        if here.hub:
            here.tell("configure", **_config.current())
        facts = {"pid": self.pid, "role": role, "label": label, "why_cold": why_cold}
        self.id = here.ask("enrol", wires.relays_ends, cell=here.cell, claimed=claimed, **facts)
        self._forget = util.Finalize(self, here.tell, ("forget",), {"ids": [self.id]})

    def poll(self, flag: int = os.WNOHANG) -> int | None:
        if self.returncode is not None or self._owner_pid != os.getpid():
            return self.returncode
        if flag == 0:
            with contextlib.suppress(ChildProcessError):
                os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        # One thread at a time: the loser of a race would see no child, and no exit code either.
        with self._reaping:
            if self.returncode is not None or super().poll(os.WNOHANG) is None:
                return self.returncode
            here.tell("reaped", ids=[self.id], exit_code=self.returncode)
        self._after_exit()
        return self.returncode

    def _after_exit(self) -> None:
        pass

    def _send_signal(self, sig: int) -> None:
        if self.returncode is None:
            self.was_signalled = True
            with contextlib.suppress(RuntimeError):
                here.ask("expect_end", ids=[self.id])
        super()._send_signal(sig)  # type: ignore[misc]


class Popen(Enrolled):
    """Starts a clean worker, for both spawn and forkserver."""

    method = "spawn"

    def _pack(
        self, process: Any, crew: Crew | None, plan: Plan
    ) -> tuple[bytes, list[sharing.Name]]:
        stream, collector = BytesIO(), sharing.Collector()
        self._buffers: list[_core.StoredValue] = []

        def is_inline(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes >= buffers.SMALLEST_STORED:
                self._buffers.append(buffers.store(buffer))
                return False
            return True

        pickler = wire.Collecting(stream, 5, buffer_callback=is_inline)
        with collector.collecting():
            pickler.dump(process)
        taken = crew.first_snapshot if crew else plan.snapshot
        if taken is None or any(record.token not in taken.tokens for record in pickler.records):
            taken = snapshot.take(
                crew.shipper if crew else Shipper(), pickler.records, pickler.modules
            )
        if crew:
            crew.first_snapshot = taken
        self._snapshot: snapshot.Snapshot | None = taken
        owner.current().want(taken.modules)
        self._why_cold = (crew and crew.why_cold) or owner.why_cold(taken.variables)
        if not _config.get("warm"):
            self._why_cold = "warm start is turned off"
        self._snapshot_path = taken.path
        names = dict.fromkeys([*collector.names, *taken.descriptors])
        return stream.getvalue(), [name for name in names if sharing.is_open(name)]

    def _launch(self, process: Any) -> None:
        crew: Crew | None = getattr(starting, "crew", None)
        role, label = identify(process, crew)
        plan: Plan = getattr(starting, "plan", None) or Plan(role, None, {})
        vars(sys.modules["__main__"]).setdefault("__spec__", None)  # ipykernel's %reset drops it.
        preparation = spawn.get_preparation_data(process._name)
        preparation = {key: value for key, value in preparation.items() if "init_main" not in key}
        preparation.update(sys_path=list(sys.path), authkey=bytes(preparation["authkey"]))
        own = owner.current()
        pickled, descriptors = self._pack(process, crew, plan)
        conditions = own.conditions(plan.variables)
        order = boot.Order(
            label=label,
            token=here.token,
            workspace=here.workspace,
            options=_config.chosen,
            variables=conditions["variables"],
            preparation=preparation,
            main=kinds.namespace_record(vars(sys.modules["__main__"])).token,
            snapshot=self._snapshot_path,
            process=pickled,
            buffers=[value.path for value in self._buffers],
            descriptors=descriptors,
            may_nest=not process.daemon and role != "manager",
            runs_tasks=crew is not None or plan.role == "persistent rank",
        )
        tracker: Any = resource_tracker.getfd()
        with contextlib.ExitStack() as stack:
            wires = Wires(stack)
            self.pid, socket, why_cold = own.starter.start(
                conditions, wires.out, wires.err, self._why_cold, here.cell
            )
            watch = _core.watch_process(self.pid)
            # The worker never writes to its socket, which so serves where there is no better way.
            self.sentinel = watch if watch >= 0 else socket
            self.finalizer = util.Finalize(self, _close, tuple({socket, self.sentinel}))
            claimed = crew is not None or plan.role == "rank"
            self._enrol(wires, plan.role, label, why_cold, claimed)
            fixed = boot.FixedDescriptors(
                here.link, own.service.socket, wires.board, wires.shortcut, wires.line, tracker
            )
            _core.send(socket, pickle.dumps(tuple(order)), list(fixed))
            for at in range(0, len(descriptors), _core.MOST_FDS):
                _core.send(socket, b"", [fd for fd, _ in descriptors[at : at + _core.MOST_FDS]])
        self._started_cold = bool(why_cold)
        own.note_start(why_cold, is_rank=bool(plan.variables))
        if crew and not why_cold:
            crew.has_warm_workers = True
        _running.add(self)

    def _after_exit(self) -> None:
        self._snapshot, self._buffers = None, []
        _running.discard(self)
        # Now there is a processor to spare, and the worker has told what it imported.
        if not any(other._started_cold for other in list(_running)) and not util.is_exiting():
            with contextlib.suppress(RuntimeError, OSError):
                owner.current().warm()


def reap_ended() -> None:
    """Until a worker is reaped, the values that it was sent are kept."""
    for worker in list(_running):
        worker.poll()


_running: set[Popen] = set()
os.register_at_fork(after_in_child=_running.clear)
