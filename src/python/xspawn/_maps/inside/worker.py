"""A map's worker: it takes chunks of items, and puts each result on that chunk's tray."""

import functools
import os
import re
import signal
import sys
import traceback
from pathlib import Path
from typing import Any, NamedTuple

from xspawn import _core
from xspawn._base import roles
from xspawn._errors import WorkerLost
from xspawn._maps import items
from xspawn._maps.inside import launcher, witness
from xspawn._maps.plan import MapPlan
from xspawn._ranks import call, fixed, item_results, result_classes, results
from xspawn._transfer.model import unsendable
from xspawn._transfer.modules import initializers
from xspawn._transfer.send import sender
from xspawn._transfer.values import generators
from xspawn._workers import gpus, local_variables, metrics, sockets, streams, traces
from xspawn._workers.inside import warmth

_FAILURES_TO_DEBUG = 3  # Each worker keeps the variables of this many failures for the debugger.
_LONGEST_TITLE = 48


class MapOrder(NamedTuple):
    """The settings that all the workers of one map receive."""

    call_uid: str  # The call's arguments are the items, if the workers hold them.
    plan: MapPlan
    threads: int
    trays: list[str]  # These are the trays' paths, by slot.
    run_id: str
    folder: str  # This is the job's folder. It is empty if the results stay in the owner's memory.
    uses_file: str  # The workers of a named map record here what the items use.
    keeps_classes: bool  # This is true if the classes in the results must be saved in the folder.


class Reply(NamedTuple):
    """A worker's message that it has finished a chunk."""

    slot: int
    serial: int
    last_record: bytes  # This is empty unless the tray had no room for the last result.


class Ends:
    """The workers' ends of the two sockets. A clean worker gets descriptors of its own."""

    def __init__(self, chunks: Any, replies: Any) -> None:
        self._chunks, self._replies = chunks, replies

    def __reduce__(self) -> tuple[object, ...]:
        return Ends, (self._chunks.for_worker(), self._replies.for_worker())

    def descriptors(self) -> list[int]:
        return [
            end.fd if isinstance(end, sockets.Socket) else sockets.from_owner(end)
            for end in (self._chunks, self._replies)
        ]


def thread_variables(threads: int) -> dict[str, str]:
    """Return the variables that limit the libraries' threads, unless the user has set them."""
    if "OMP_NUM_THREADS" in os.environ:  # The other libraries' thread counts follow this variable.
        return {}
    wanted = _core.thread_variables(threads)
    return {name: count for name, count in wanted.items() if name not in os.environ}


def _limit_threads(threads: int) -> None:
    """Limit the libraries' thread pools in this process.

    Environment variables come too late for the libraries that a template or a forked owner has
    already loaded, so those are told directly.
    """
    variables = thread_variables(threads)
    warmth.take_variables({**os.environ, **variables}, dict(os.environ))
    names = "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OMP_NUM_THREADS"
    _core.limit_loaded_libraries(*(int(variables.get(name, 0)) for name in names))
    if variables and (torch := sys.modules.get("torch")):
        torch.set_num_threads(threads)


def open_tray(path: str) -> _core.Tray:
    with Path(path).open("r+b", buffering=0) as file:
        return _core.Tray(file.fileno())


def title_of(index: int, description: str) -> str:
    """Return the name of an item's line on a chart."""
    is_long = len(description) > _LONGEST_TITLE
    shown = f"{description[: _LONGEST_TITLE - 3]}..." if is_long else description
    return f"item {index} ({shown})"


class _Loop:
    """The loop of one worker, with the callbacks that `_core.ItemRunner` needs."""

    def __init__(self, order: MapOrder, worker: roles.Worker) -> None:
        self._order, self._status, self._cell = order, worker.status, worker.cell
        function, held_items, _ = call.received(order.call_uid)
        self._held_items = held_items
        self._namer = result_classes.ItemNamer() if order.folder else None
        # The ranks of an item are new processes each time, and start their own witness.
        self._witness: witness.Witness | None = None
        if order.plan.nprocs:
            paths = order.folder, order.uses_file
            function = functools.partial(
                launcher.launch, function, order.plan, *paths, self._reported_item
            )
        else:
            self._witness = witness.start(order.folder, order.uses_file, self._run.__code__)
        if self._witness:
            function = self._witness.noting_draws(function)
        self._runner = _core.ItemRunner(function, self._load, self._dump, self._fail)
        self._open_tray = functools.cache(open_tray)
        self._attempt = self._failures = 0
        self._reported: metrics.ReportedItem | None = None
        self._is_running = False

    def _reported_item(self) -> metrics.ReportedItem:
        index, known = self._runner.index, self._reported
        if known is None or (known.index_in_map, known.attempt) != (index, self._attempt):
            title = title_of(index, local_variables.describe(self._runner.item))
            known = metrics.ReportedItem(self._order.run_id, index, title, self._attempt)
            self._reported = known
        return known

    def _load(self, payload: bytes) -> object:
        return items.load(payload, lambda: self._held_items[self._runner.index])

    def _keep_classes(self) -> None:
        if self._namer and self._order.keeps_classes:
            self._namer.keep_new_classes(self._order.folder)

    def _dump(self, result: object) -> bytes:
        payload = results.dump_value(result, self._namer)
        self._keep_classes()
        return payload

    def _fail(self, raised: BaseException) -> bytes:
        """Return the payload that records an item's failure, or raise again on the stop button."""
        if isinstance(raised, KeyboardInterrupt) and self._status.is_cancelled(self._cell):
            raise raised
        error = unsendable.as_not_sent(raised)
        item = local_variables.describe(self._runner.item)
        heading = f"The item at index {self._runner.index} failed: {item}\n"
        if remote := launcher.report_in(error):
            location, report = re.sub(r"\d+", "", traces.message_of(error)), heading + remote
        else:
            location, report = _location_of(error), self._report(error, heading)
        if isinstance(error, SystemExit):
            error = WorkerLost(f"the item called sys.exit({error.code!r})")
        payload = item_results.dump_failure(error, location, item, report, self._namer)
        self._keep_classes()
        # Without its CUDA context this worker would fail every later item, so it is replaced.
        self._runner.is_retiring = gpus.has_lost_context()
        return payload

    def _report(self, error: BaseException, heading: str) -> str:
        self._failures += 1
        if self._failures <= _FAILURES_TO_DEBUG:
            traces.keep_for_debugging(error)
        title = _core.alarm(f"{roles.current.label} (pid {os.getpid()}) failed")
        return f"{title}\n{heading}{_core.render_trace(traces.trace_of(error))}"

    def _on_interrupt(self, signum: int, frame: object) -> None:
        if self._is_running:
            raise KeyboardInterrupt

    def _run(self, slot: int, chunk: bytes) -> bytes:
        """Run one chunk, and return the last record if the tray had no room for it."""
        self._status.work(self._cell)
        try:
            self._is_running = True
            if self._status.is_cancelled(self._cell):
                raise KeyboardInterrupt
            return self._runner.run(self._open_tray(self._order.trays[slot]), chunk, self._status)
        finally:
            self._is_running = False
            if self._witness:
                self._witness.look_for_draws()
            streams.flush()
            sender.audit_all()
            gpus.tell_memory()

    def serve(self, chunks: int, replies: int) -> None:
        metrics.current_item = self._reported_item
        signal.signal(signal.SIGINT, self._on_interrupt)
        _core.accept_interrupts()
        self._is_running = True
        initializers.check()
        self._is_running = False
        if self._witness:
            self._witness.begin_draws()
        self._status.rest()
        while not (self._status.is_winding_down or self._runner.is_retiring):
            if not (task := _core.receive_task(chunks, self._status)):
                break
            slot, serial, self._attempt, chunk = task
            _core.send_task(replies, slot, serial, 0, self._run(slot, chunk))
            self._status.rest()
        for generator in (generators.NUMPY, generators.TORCH):
            generator.warn_if_drawn(self._order.run_id)
        if self._runner.is_retiring:
            sys.exit(0)  # A worker that returns waits for its GPUs, and would fail once more.


def _location_of(error: BaseException) -> str:
    """Return where an exception was raised, and the line of the mapped function that led there."""
    steps = traceback.walk_tb(error.__traceback__)
    frames = [(frame, line) for frame, line in steps if frame.f_globals is not vars(witness)]
    ends = frames[:1] + frames[-1:]
    return " ".join(f"{frame.f_code.co_qualname}:{line}" for frame, line in ends)


def serve(order: MapOrder, ends: Ends) -> None:
    """Be a worker of a map until its owner has no more items."""
    worker = roles.current
    assert isinstance(worker, roles.Worker)
    chunks, replies = ends.descriptors()
    _limit_threads(order.threads)
    if order.folder:  # A module that the function imports late must be as it was at the call.
        fixed.enter(order.folder)
    _Loop(order, worker).serve(chunks, replies)
