"""Lab 3's stand-ins for a queue, a lock and shared memory. Hand it out with the notebooks.

They have the methods of multiprocessing's own classes, but force the unlucky order of events that a
real run meets only now and then. They work only inside `selfcheck.attempt`.
"""

import contextlib
import functools
import io
import multiprocessing.synchronize
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from selfcheck import NotYet, give_up, yours

_MOST_STEPS = 200


class StandInQueue:
    """A queue. If it is slow, each item takes a second of pretended time to arrive."""

    def __init__(self, items: Sequence[Any] = (), is_slow: bool = False) -> None:
        self.items = list(items)
        self._is_slow = self._is_next_late = is_slow

    def _has_item(self) -> bool:
        """Look without waiting. A late item has arrived by the next look."""
        is_late, self._is_next_late = self._is_next_late, False
        return bool(self.items) and not is_late

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        if block and not self.items:
            give_up("your code waits for an item after the last one. Return at the sentinel.")
        is_patient = block and (timeout is None or timeout >= 1)
        if not is_patient and not self._has_item():
            raise queue.Empty
        self._is_next_late = self._is_slow
        return self.items.pop(0)

    def put(self, obj: Any, block: bool = True, timeout: float | None = None) -> None:
        if len(self.items) > _MOST_STEPS:
            give_up("your code puts items without end. Does its loop get the next item?")
        self.items.append(obj)

    def get_nowait(self) -> Any:
        return self.get(block=False)

    def put_nowait(self, obj: Any) -> None:
        self.put(obj)

    def qsize(self) -> int:
        if not self._has_item():
            return 0
        return 1 if self._is_slow else len(self.items)

    def empty(self) -> bool:
        return self.qsize() == 0

    def full(self) -> bool:
        return False

    def close(self) -> None:
        """Do nothing, as this queue has no feeder thread."""

    join_thread = cancel_join_thread = close


def run_stage(stage: Callable[..., Any], items: Sequence[Any], producer: str) -> list[Any]:
    """Return what a stage of a pipeline makes of the items of a "prompt" or "slow" producer."""
    inbox, outbox = StandInQueue(items, is_slow=producer == "slow"), StandInQueue()
    with contextlib.suppress(queue.Empty):
        yours(stage, allowing=queue.Empty)(inbox, outbox)
    return outbox.items


class Step(NamedTuple):
    """One thing that a process did."""

    text: str
    is_write: bool
    held: frozenset[str]  # The names of the locks that it held.


class _Process(threading.Thread):
    """A thread that plays a process. It pauses before each step, until it is told to go on."""

    def __init__(self, name: str, call: Callable[[], Any], steps: list[Step]) -> None:
        super().__init__(name=name, daemon=True)
        self._call, self._steps = call, steps
        self._may_go, self._has_paused = threading.Semaphore(0), threading.Semaphore(0)
        self.held: set[str] = set()
        self.awaited: StandInLock | None = None
        self.has_timeout = self.is_done = False
        self.tries_in_vain = 0  # These are its tries for a lock since its turn began.
        self.error: Exception | None = None
        self.start()

    def run(self) -> None:
        self._may_go.acquire()
        try:
            self._call()
        except Exception as error:
            self.error = error
        self.is_done = True
        self._has_paused.release()

    def can_go(self) -> bool:
        return not self.is_done and (self.awaited is None or self.awaited.is_open_to(self))

    def take_a_step(self) -> None:
        self._may_go.release()
        self._has_paused.acquire()

    def pause(self, awaited: "StandInLock | None" = None) -> None:
        self.awaited = awaited
        self._has_paused.release()
        self._may_go.acquire()

    def note(self, text: str, is_write: bool = False) -> None:
        self._steps.append(Step(f"{self.name} {text}", is_write, frozenset(self.held)))


def _current() -> _Process:
    process = threading.current_thread()
    if not isinstance(process, _Process):
        give_up("this exercise needs no thread of its own.")
    return process


class StandInLock:
    """A Lock or an RLock. Whoever holds it is taken to be slow, so a timeout below 1 s expires."""

    def __init__(self, name: str, is_recursive: bool = False) -> None:
        self.name, self._is_recursive = name, is_recursive
        self._holders: list[_Process] = []  # An RLock's holder is here once for each acquire.

    def is_open_to(self, process: _Process) -> bool:
        return not self._holders or (self._is_recursive and self._holders[0] is process)

    def acquire(self, block: bool = True, timeout: float | None = None) -> bool:
        process = _current()
        process.has_timeout = timeout is not None
        process.pause(self if block and (timeout is None or timeout >= 1) else None)
        if not self.is_open_to(process):
            process.tries_in_vain += 1
            process.note(f"fails to take {self.name}")
            return False
        self._holders.append(process)
        process.held.add(self.name)
        process.note(f"takes {self.name}")
        return True

    def release(self) -> None:
        _current().pause()
        if not self._holders:
            raise ValueError("semaphore or lock released too many times")
        holder = self._holders.pop()
        if not self._holders:
            holder.held.remove(self.name)
        _current().note(f"releases {self.name}")

    def locked(self) -> bool:
        process = _current()
        process.pause()
        process.tries_in_vain += bool(self._holders)
        return bool(self._holders)

    def __enter__(self) -> bool:
        return self.acquire()

    def __exit__(self, *exception: object) -> None:
        self.release()


def _with_own_locks(argument: Any, is_reversed: bool) -> Any:
    """Give a process its own objects for a list of locks, at rising or falling addresses."""
    if not (isinstance(argument, list) and all(isinstance(each, StandInLock) for each in argument)):
        return argument
    copies = sorted((StandInLock("") for _ in argument), key=id, reverse=is_reversed)
    for copy, lock in zip(copies, argument, strict=True):
        vars(copy).update(vars(lock))  # Both now have the same list of holders.
    return copies


class _Shared:
    """Shared numbers. As in multiprocessing, each single access waits for their own lock."""

    def __init__(self, numbers: Sequence[int]) -> None:
        self.numbers = list(numbers)
        self._lock = StandInLock("get_lock()", is_recursive=True)
        self.acquire, self.release = self._lock.acquire, self._lock.release

    def _read(self, index: Any) -> Any:
        _current().pause(self._lock)
        _current().note(f"reads {self.numbers[index]}")
        return self.numbers[index]

    def _write(self, index: Any, number: Any) -> None:
        _current().pause(self._lock)
        _current().note(f"writes {number}", is_write=True)
        self.numbers[index] = number

    def get_lock(self) -> StandInLock:
        return self._lock

    def get_obj(self) -> "_Shared":
        return self

    def __enter__(self) -> bool:
        return self.acquire()

    def __exit__(self, *exception: object) -> None:
        self.release()


class StandInValue(_Shared):
    @property
    def value(self) -> Any:
        return self._read(0)

    @value.setter
    def value(self, number: int) -> None:
        self._write(0, number)


class StandInArray(_Shared):
    __getitem__, __setitem__ = _Shared._read, _Shared._write

    def __len__(self) -> int:
        return len(self.numbers)


class Run(NamedTuple):
    """One order of the steps, and the shared numbers that it left."""

    steps: list[Step]
    numbers: list[int]

    @property
    def story(self) -> str:
        return ", ".join(step.text for step in self.steps[:20])


def _play(calls: Sequence[Callable[[], Any]], head_start: int) -> list[Step]:
    """Let the first call take so many steps. After that, each goes on until it has to wait."""
    steps: list[Step] = []
    processes = [_Process(name, call, steps) for name, call in zip("AB", calls, strict=False)]
    for count in range(_MOST_STEPS):
        # After one failed try a process goes on, which shows whether it does so without the lock.
        if count == head_start or processes[0].tries_in_vain > 1 or not processes[0].can_go():
            processes[0].tries_in_vain = 0
            processes.reverse()
        if not (able := [process for process in processes if process.can_go()]):
            break
        able[0].take_a_step()
        if able[0].error:
            raise able[0].error
        if able[0].is_done and able[0].held:
            raise NotYet(f"your code returns while it still holds {min(able[0].held)}.")
    else:
        story = Run(steps, []).story
        if len({step.text[0] for step in steps if "fails to take" in step.text}) > 1:
            raise NotYet(
                "both can back off and try again for ever, which is called a livelock. "
                f"Take the locks in the same order: {story}, and so on."
            )
        raise NotYet(f"your code goes on without end: {story}, and so on.")
    waits = [
        f"{process.name} waits for {process.awaited.name}"
        for process in processes
        if process.awaited and not process.is_done
    ]
    if waits:
        is_timed = any(process.has_timeout and not process.is_done for process in processes)
        trouble = "it can deadlock until a timeout expires" if is_timed else "it can deadlock"
        raise NotYet(f"{trouble}: {Run(steps, []).story}. Then {' and '.join(waits)}.")
    return steps


def _names_reached(function: Callable[..., Any]) -> set[str]:
    """Return the names in the function's code, and in that of the notebook's helpers it names."""
    names: set[str] = set()
    waiting = [function.__code__]
    while waiting:
        code = waiting.pop()
        waiting += [each for each in code.co_consts if isinstance(each, CodeType)]
        for name in set(code.co_names) - names:
            names.add(name)
            helper = function.__globals__.get(name)
            if isinstance(helper, FunctionType) and helper.__globals__ is function.__globals__:
                waiting.append(helper.__code__)
    return names


def _global_locks(function: Callable[..., Any]) -> list[str]:
    """Name the notebook's own locks that the function uses, which need stand-ins too."""
    names = []
    for name in sorted(_names_reached(function)):
        value = function.__globals__.get(name)
        if isinstance(value, type(threading.Lock()) | type(threading.RLock())):
            raise NotYet(f"`{name}` is a lock for threads, and each process has its own copy.")
        if isinstance(value, multiprocessing.synchronize.Lock | multiprocessing.synchronize.RLock):
            names.append(name)
    return names


def _runs(
    function: Callable[..., Any],
    make_shared: Callable[[], tuple[_Shared, Any]],
    requests: Sequence[tuple[Any, ...]],
    addresses_differ: bool,
) -> Iterator[Run]:
    """Yield a run for each step at which one of the requests can cut into the other."""
    own_locks = {name: function.__globals__[name] for name in _global_locks(function)}
    call = yours(function)
    for order in requests, requests[::-1]:
        for head_start in range(_MOST_STEPS):
            for name, lock in own_locks.items():
                is_recursive = isinstance(lock, multiprocessing.synchronize.RLock)
                function.__globals__[name] = StandInLock(name, is_recursive)
            shared = make_shared()
            calls = []
            for request, is_reversed in zip(order, (False, addresses_differ), strict=False):
                given = [_with_own_locks(each, is_reversed) for each in shared]
                calls.append(functools.partial(call, *given, *request))
            steps = _play(calls, head_start)
            yield Run(steps, shared[0].numbers)
            if len(order) == 1 or head_start > sum(step.text[0] == "A" for step in steps):
                break
    function.__globals__.update(own_locks)


def every_order(
    function: Callable[..., Any],
    make_shared: Callable[[], tuple[_Shared, Any]],
    *requests: tuple[Any, ...],
) -> list[Run]:
    """Run `function(*make_shared(), *request)` for one or two requests at the same time.

    Raises:
        NotYet: In some order of the steps the function fails, deadlocks or keeps a lock.
    """
    # The function runs many times, so its pauses and its output are left out.
    sleep, time.sleep = time.sleep, lambda seconds: None
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            runs = list(_runs(function, make_shared, requests, addresses_differ=False))
            try:
                return runs + list(_runs(function, make_shared, requests, addresses_differ=True))
            except NotYet as hint:
                reason = "a lock can have another address, and so another `id`, in each process"
                raise NotYet(f"{reason}. Then {hint}") from None
    finally:
        time.sleep = sleep
