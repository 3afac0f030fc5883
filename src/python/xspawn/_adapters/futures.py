"""The concurrent.futures adapter: tasks that follow the notebook, and the cause of a broken pool.

Read against CPython 3.11, 3.12 and 3.14.
"""

import contextlib
import dataclasses
import functools
import operator
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from multiprocessing import connection
from queue import SimpleQueue
from types import ModuleType
from typing import TYPE_CHECKING, Any

from xspawn import _core
from xspawn._adapters import futures_pace, map_watch, unread
from xspawn._adapters.seams import needs
from xspawn._base import notices
from xspawn._base.patching import wraps
from xspawn._workers import choice, chunks, interrupts, outcomes, popen, sockets, tasks, traces
from xspawn._workers.inside.task_loop import Task, TaskLoop
from xspawn._workers.pool_state import PoolState

if TYPE_CHECKING:
    from xspawn._adapters.library_types import CallQueue, Executor, ExecutorThread, WorkItem
    from xspawn._workers.process_type import Process

# In place of a call's number, this says that a worker is leaving. The index is then its pid.
_LEAVING = -2
_SECONDS_TO_LEAVE = 2.0  # After a worker has been lost, the others get this long to leave.


class _Task:
    """A stand-in for the submitted call, which a worker receives as its cell and payload."""

    watch: map_watch.MapWatch | None
    items: Sequence[object]

    def __init__(self, handover: tasks.Handover, call: object, part: map_watch.Part | None) -> None:
        self.handover = handover
        # Keeping the tuple itself would make the garbage collector run more often.
        self.watch, self.first, self.items = part or (None, 0, ())
        self._call = None if handover.pickled_call else call

    def __reduce__(self) -> tuple[object, ...]:
        return tuple, ([self.handover.cell, self.handover.payload(self._call)],)


@dataclasses.dataclass
class _Mapped:
    """The function of a map. With `buffersize`, its tasks are submitted long after the call."""

    function: Callable[..., object]
    handover: tasks.Handover | None
    watch: map_watch.MapWatch | None
    # Whether the watch can look an item up by its index, so that tasks need not keep their items.
    is_indexed: bool
    count: int = 0  # This counts the items that have been submitted so far.


class _NextSubmit(threading.local):
    """The settings for this thread's next `submit`, which resets them. joblib.py sets them."""

    is_exact: bool = False  # This asks for an exact hand-over.
    part: map_watch.Part | None = None  # This is the task's share of a map.


class _Results:
    """A replacement for the result queue, which a worker killed in mid-write would block."""

    def __init__(self, library: ModuleType, pending: "dict[int, WorkItem]") -> None:
        self._library, self._pending = library, pending
        self._near, self._far = sockets.pair()
        self._name = os.urandom(8).hex()
        self._reader = self
        self.pool_state = PoolState("executor")
        self.next_submit = _NextSubmit()
        self.starting = threading.RLock()

    def __reduce__(self) -> tuple[object, ...]:
        return _WorkerEnd, (self._far.for_worker(), self._name)

    def end_in_fork(self) -> "_WorkerEnd":
        return _WorkerEnd(self._far.fd, self._name)

    def fileno(self) -> int:
        return self._near.fileno()

    def has_result(self) -> bool:
        return _core.await_readable(self._near.fd, 0)

    def locate(self, call: int, index: int = 0) -> map_watch.Part | None:
        """Return a pending task's share of a map, or None if it belongs to no watched map."""
        task = getattr(self._pending.get(call), "fn", None)
        if type(task) is _Task and task.watch is not None:
            return task.watch, task.first, task.items
        return None

    def recv(self) -> object:
        """Return the library's item for the next outcome, or the pid of a worker that leaves."""
        packet = _core.receive_task(self._near.fd, None)
        if packet is None:
            raise EOFError
        call, pid, _, data = packet
        if call == _LEAVING:
            return pid
        finished, data = chunks.split_finished(data)
        succeeded, value = outcomes.load_outcome(data, self._library._RemoteTraceback)
        if part := self.locate(call):
            watch, first, items = part
            if succeeded:
                watch.note_borrowed(first, value, data)
            else:
                watch.note_failure(first, len(items), value, data, finished)
        outcome = {"result" if succeeded else "exception": value}
        return self._library._ResultItem(call, exit_pid=pid or None, **outcome)

    def close(self) -> None:
        self.pool_state.release()
        if self._near.fd >= 0:
            _core.drop_tasks(self._near.fd)
        self._near.close()
        self._far.close()


class _WorkerEnd(TaskLoop):
    """The task loop of an executor's worker, whose tasks come by the library's call queue."""

    queue: Any

    def take(self) -> Task | None:
        try:
            item = self.queue.get(block=True)
        except InterruptedError:  # Windows ends the wait even if the handler raises nothing.
            return self.take()
        if item is None:
            _core.send_task(self.socket, _LEAVING, os.getpid(), 0, b"")
            return None
        task: Task = item if type(item) is tuple else (item.work_id, 0, *item.fn)
        call, _, _, _ = task
        self.status.hold(call)
        return task

    def reply(self, task: Task, succeeded: bool, value: Any, is_last: bool) -> None:
        data = outcomes.dump_outcome(succeeded, value, lambda error, _: error)
        if not succeeded:
            data = chunks.with_finished(data)
        call, _, _, _ = task
        _core.send_task(self.socket, call, os.getpid() if is_last else 0, 0, data)


def _results_of(holder: object, name: str = "_result_queue") -> _Results | None:
    """Return the holder's result queue if it is xspawn's, and otherwise None."""
    queue = getattr(holder, name, None)
    return queue if type(queue) is _Results else None


def _explain_break(library: ModuleType, manager: "ExecutorThread") -> None:
    """Fail all pending futures with a BrokenProcessPool that says which worker died, and why."""
    workers = [process._popen for process in list(manager.processes.values())]
    dead = [worker.id for worker in workers if worker.poll() is not None]
    if not dead:
        return
    headline, report = outcomes.describe_loss(dead)
    error = library.BrokenProcessPool(
        "A process in the process pool was terminated abruptly while the future was running or "
        f"pending: {outcomes.with_report(headline, report)}"
    )
    setattr(error, traces.REPORT, report)
    if executor := manager.executor_reference():
        executor._broken = str(error)
        executor._xspawn_cause = str(error)
    if not manager.pending_work_items and report:
        notices.warn_once(f"broken {dead}", f"an idle executor lost a worker.\n{report}")
    for call in list(manager.pending_work_items):
        if part := manager.result_queue.locate(call):
            watch, _, _ = part
            watch.note_error(error)
    while manager.pending_work_items:
        with contextlib.suppress(InvalidStateError, KeyError):
            _, item = manager.pending_work_items.popitem()
            item.future.set_exception(error)


def _see_out(workers: list["Process"]) -> None:
    """Wait for the workers to exit, and kill them if they are stuck after one has been lost.

    A worker that is killed now may keep the lock behind which the others await their dismissal.
    """
    while living := [each for each in workers if each.exitcode is None]:
        has_lost_one = any(each.exitcode for each in workers)
        sentinels = [each.sentinel for each in living]
        if not connection.wait(sentinels, _SECONDS_TO_LEAVE) and has_lost_one:
            for each in living:
                each.kill()


def _hand_over(
    executor: "Executor", results: _Results, call: object, **how: bool
) -> tasks.Handover:
    """Make a hand-over, and start the executor's first workers along with its first one.

    Forks start before the hand-over, and clean workers after it.
    """
    pool_state = results.pool_state
    if pool_state.started or executor._shutdown_thread:
        return tasks.Handover(pool_state, call, **how)
    context = executor._mp_context
    method = None if type(context) is choice.Unchosen else context.get_start_method()
    with results.starting:
        pool_state.choice = pool_state.choice or choice.choose(method)
        if not pool_state.forks:
            pool_state.sender_for_clean_workers(choice.would_fork_if_safe(method))
        try:
            # The work may change how clean workers have to start, so its hand-over comes first.
            handover = None if pool_state.forks else tasks.Handover(pool_state, call, **how)
        except choice.LastResort as needed:
            pool_state.turn_to_forks(str(needed))
            handover = None
        # An interrupt between a worker's start and the manager's would leave it behind.
        with executor._shutdown_lock, interrupts.postponed(), pool_state.starting_together():
            try:
                if not pool_state.started:
                    executor._spawn_process()
                    executor._idle_worker_semaphore.release()
                # All forks start now, as on ipykernel. The first worker may have forked as the last
                # resort. In place of forks, the workers' initializers may wait for each other.
                may_wait = pool_state.sender.replaces_fork and executor._initializer is not None
                starts_all = pool_state.forks or may_wait
                while starts_all and len(executor._processes) < executor._max_workers:
                    executor._spawn_process()
            finally:
                if executor._processes:
                    executor._safe_to_dynamically_spawn_children = True
                    executor._start_executor_manager_thread()
    if handover is None or pool_state.forks:
        handover = tasks.Handover(pool_state, call, **how)
    return handover


def _is_one_sequence(iterables: tuple[object, ...]) -> bool:
    return len(iterables) == 1 and type(iterables[0]) in (list, tuple, range)


def _watch(results: _Results, iterables: tuple[Iterable[object], ...]) -> map_watch.MapWatch | None:
    total = map_watch.length_of(iterables[0]) if len(iterables) == 1 else None
    watch = map_watch.begin("an executor's map", total, True, results.pool_state, results.locate)
    if watch and _is_one_sequence(iterables):
        watch.pick_shown = functools.partial(operator.getitem, iterables[0])
    elif watch and len(iterables) == 1:
        watch.pick_shown = operator.itemgetter(0)
    return watch


def _adapt_upkeep(library: ModuleType) -> None:
    """Patch how an executor starts, replaces, loses and ends its workers."""
    executor_type = library.ProcessPoolExecutor

    @wraps(executor_type, "_spawn_process")
    def _(original: Callable[..., object], executor: "Executor") -> None:
        if not (results := _results_of(executor)):
            original(executor)
            return
        with popen.starting_for(results.pool_state):
            original(executor)
        # The manager thread has to wait for this worker too.
        executor._executor_manager_thread_wakeup.wakeup()

    # Where this function exists, it alone starts replacements.
    if hasattr(library, "_spawn_worker"):

        @wraps(library, "_spawn_worker")
        def spawn(
            original: Callable[..., object],
            context: object,
            calls: object,
            results: object,
            *rest: object,
        ) -> None:
            if type(results) is not _Results:
                original(context, calls, results, *rest)
                return
            with popen.starting_for(results.pool_state):
                original(context, calls, results, *rest)

    @wraps(executor_type, "_adjust_process_count")
    def _(original: Callable[..., object], executor: "Executor") -> None:
        # The library counts a worker that has done its last task as idle, and then hangs.
        replacing = threading.current_thread() is executor._executor_manager_thread
        workers = executor._processes  # This is None after a shutdown that did not wait.
        if (
            replacing
            and _results_of(executor)
            and workers is not None
            and len(workers) < executor._max_workers
        ):
            executor._spawn_process()
        else:
            original(executor)

    @wraps(library._ExecutorManagerThread, "terminate_broken")
    def _(
        original: Callable[..., object], manager: "ExecutorThread", cause: object, *rest: object
    ) -> None:
        if results := _results_of(manager, "result_queue"):
            # A feeder thread that is blocked on a full pipe ends only when no process can read it.
            results.pool_state.release()
            if cause is None:
                with contextlib.suppress(RuntimeError):
                    _explain_break(library, manager)
        original(manager, cause, *rest)

    @wraps(library._ExecutorManagerThread, "shutdown_workers")
    def _(original: Callable[..., object], manager: "ExecutorThread") -> None:
        original(manager)
        if _results_of(manager, "result_queue"):
            _see_out(list(manager.processes.values()))

    @wraps(library, "_process_worker")
    def _(
        original: Callable[..., object],
        calls: object,
        results: object,
        initializer: Callable[..., object] | None,
        initargs: tuple[object, ...],
        most: int | None = None,
    ) -> None:
        if type(results) is _Results:
            results = results.end_in_fork()
        if type(results) is _WorkerEnd:
            results.queue = calls
            results.serve(initializer, initargs, most)
        else:
            original(calls, results, initializer, initargs, most)


@needs(
    "_process_worker _ResultItem _RemoteTraceback BrokenProcessPool _CallItem().work_id",
    "concurrent.futures:Future()._exception concurrent.futures:Future.result",
    "concurrent.futures:Future.exception",
    ProcessPoolExecutor="submit map _spawn_process _adjust_process_count ()._result_queue "
    "_start_executor_manager_thread ()._broken ()._shutdown_lock ()._shutdown_thread "
    "()._idle_worker_semaphore ()._safe_to_dynamically_spawn_children "
    "()._mp_context ()._processes ()._max_workers ()._executor_manager_thread "
    "()._initializer ()._executor_manager_thread_wakeup ()._work_ids ()._pending_work_items",
    _SafeQueue="put ()._thread ()._closed ()._writer ()._sem",
    _ThreadWakeup="wakeup clear",
    _ExecutorManagerThread="terminate_broken shutdown_workers wait_result_broken_or_wakeup "
    "().processes "
    "().pending_work_items ().executor_reference ().result_queue",
)
def adapt(library: ModuleType) -> None:
    executor_type = library.ProcessPoolExecutor
    _adapt_upkeep(library)
    futures_pace.adapt(library, lambda queue: type(queue) is _Results and queue.has_result())
    unread.adapt(Future, ("result", "exception"), lambda future: future._exception)

    @wraps(library._SafeQueue, "put")
    def _(
        original: Callable[..., object],
        queue: "CallQueue",
        item: Any,
        *args: object,
        **kwargs: object,
    ) -> None:
        # A call that has been pickled already cannot fail to be, and goes quicker as plain data.
        task = getattr(item, "fn", None)
        if type(task) is _Task and task.handover.pickled_call:
            item = item.work_id, 0, task.handover.cell, task.handover.payload(None)
            if futures_pace.put_directly(queue, item):
                return
        original(queue, item, *args, **kwargs)

    @wraps(executor_type, "submit")
    def _(
        original: Callable[..., object],
        executor: "Executor",
        fn: Callable[..., object],
        /,
        *args: Any,
        **kwargs: object,
    ) -> object:
        if cause := getattr(executor, "_xspawn_cause", None):
            raise library.BrokenProcessPool(cause)
        if not (results := _results_of(executor)):
            return original(executor, fn, *args, **kwargs)
        call, handover = (fn, args, kwargs), None
        settings = results.next_submit
        exact, part = settings.is_exact, settings.part
        settings.is_exact, settings.part = False, None
        if type(fn) is functools.partial and fn.args and type(mapped := fn.args[0]) is _Mapped:
            items = args[0]
            call = chunks.for_executor, (mapped.function, items, mapped.count), {}
            if mapped.watch:
                first = mapped.count
                kept = range(first, first + len(items)) if mapped.is_indexed else items
                part = mapped.watch, first, kept
            handover, exact = mapped.handover, mapped.count == 0
            mapped.count += len(items)
        handover = handover or _hand_over(executor, results, call, exact=exact, is_one_call=True)
        task = _Task(handover, call, part)
        if executor._pending_work_items:
            results.pool_state.expect_crowd(executor._max_workers)
        # An interrupt could leave a starting worker behind, or a task that is pending but was never
        # queued, for which the executor's shutdown would wait for ever.
        with interrupts.postponed():
            future = original(executor, task)
        unread.track(future, results.pool_state)
        return future

    @wraps(executor_type, "map")
    def _(
        original: Callable[..., Iterator[object]],
        executor: "Executor",
        /,
        fn: Callable[..., object],
        *iterables: Iterable[object],
        **kwargs: object,
    ) -> Iterator[object]:
        # A subclass's own `submit` would be given a _Mapped, which it cannot know.
        results = _results_of(executor) if type(executor).submit is executor_type.submit else None
        if not results:
            return original(executor, fn, *iterables, **kwargs)
        handover = None
        if kwargs.get("buffersize") is not None:
            call = fn, [items for items in iterables if type(items) in (list, tuple)]
            handover = _hand_over(executor, results, call, exact=True, is_one_call=False)
        mapped = _Mapped(fn, handover, _watch(results, iterables), _is_one_sequence(iterables))
        try:
            values = original(executor, mapped, *iterables, **kwargs)
        except Exception as error:
            if mapped.watch:
                mapped.watch.note_error(error)
            raise
        if mapped.watch and handover is None:  # All items have been submitted.
            mapped.watch.note_total(mapped.count)
        # The watch would miss only an error from a timeout, or from input that is read late.
        if mapped.watch and (handover or kwargs.get("timeout") is not None):
            return mapped.watch.noting_errors(values)
        return values

    @wraps(executor_type, "__init__")
    def _(
        original: Callable[..., object], executor: "Executor", /, *args: object, **kwargs: object
    ) -> None:
        original(executor, *args, **kwargs)
        if executor._mp_context.get_start_method() in ("spawn", "forkserver", "fork"):
            executor._result_queue.close()
            executor._result_queue = _Results(library, executor._pending_work_items)
            # An interrupt in the Python code of Queue.put would leave a task pending that is never
            # run, and for which the executor's shutdown would wait for ever.
            executor._work_ids = SimpleQueue()
