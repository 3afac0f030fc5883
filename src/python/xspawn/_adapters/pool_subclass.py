"""The adapter for a subclass of Pool with queues of its own, such as joblib's.

It keeps calls from waiting for a dead worker. Nothing says which task the worker had, so all
unfinished calls fail, as an executor's do.
"""

import weakref
from collections.abc import Callable
from multiprocessing import connection
from types import ModuleType
from typing import TYPE_CHECKING, Any

from xspawn._adapters.seams import needs
from xspawn._base.patching import wraps
from xspawn._workers import outcomes

if TYPE_CHECKING:
    from xspawn._workers.process_type import Process

_LOCK_PATIENCE = 1.0


class _Results:
    """A replacement for the pool's `_quick_get` that also gives the failures of lost workers.

    This way, only the pool's own thread touches its calls.
    """

    def __init__(self, library: ModuleType, pool: Any) -> None:
        self._library, self._calls = library, pool._cache
        self._queue, self._get = pool._outqueue._reader, pool._quick_get
        self._locks = pool._inqueue._rlock, pool._outqueue._wlock
        self._losses, self._loss_writer = connection.Pipe(duplex=False)
        self._failing: list[tuple[int, BaseException]] = []

    def note_loss(self, ids: list[int]) -> None:
        if self._calls:
            self._loss_writer.send((list(self._calls), outcomes.describe_loss(ids)))

    def free_locks(self) -> None:
        """Release the queues' locks, which the pool's end needs and a dead worker may hold."""
        for lock in self._locks:
            lock.acquire(timeout=_LOCK_PATIENCE)
            lock.release()

    def __call__(self) -> object:
        while True:
            while self._failing:
                call, error = self._failing.pop()
                if result := self._calls.get(call):
                    return call, self._make_next_last(result), (False, error)
            if self._queue in connection.wait([self._queue, self._losses]):
                return self._get()
            calls, loss = self._losses.recv()
            self._failing = [(call, outcomes.lost(*loss)) for call in calls]

    def _make_next_last(self, result: Any) -> int:
        """Make a call end with its next outcome, and return the index for that outcome."""
        if isinstance(result, self._library.IMapIterator):
            result._unsorted.clear()
            result._length = result._index + 1
            return int(result._index)
        result._number_left = 1
        return 0


@needs(
    "MapResult()._number_left",
    IMapIterator="()._unsorted ()._length ()._index",
    Pool="_repopulate_pool _maintain_pool _help_stuff_finish ()._inqueue ()._outqueue "
    "()._quick_get ()._cache",
)
def adapt(library: ModuleType) -> None:
    # The keys are the ids of task queues, since `_maintain_pool` is given the queue and not the
    # pool.
    adapted = weakref.WeakValueDictionary[int, _Results]()

    @wraps(library.Pool, "_repopulate_pool")
    def _(original: Callable[..., object], pool: Any) -> object:
        has_pipes = hasattr(pool._inqueue, "_rlock") and hasattr(pool._outqueue, "_wlock")
        if has_pipes and type(pool._quick_get) is not _Results:
            pool._quick_get = _Results(library, pool)
            adapted[id(pool._inqueue)] = pool._quick_get
        return original(pool)

    @wraps(library.Pool, "_maintain_pool")
    def _(
        original: Callable[..., object],
        ctx: object,
        make: object,
        count: int,
        workers: "list[Process]",
        queue: object,
        *rest: object,
    ) -> None:
        _outqueue, _initializer, _initargs, most_tasks, *_ = rest
        before, may_retire = list(workers), most_tasks is not None
        original(ctx, make, count, workers, queue, *rest)
        if results := adapted.get(id(queue)):
            gone = [worker for worker in before if worker not in workers]
            if lost := [worker for worker in gone if worker.exitcode or not may_retire]:
                results.note_loss([getattr(worker._popen, "id", 0) for worker in lost])

    @wraps(library.Pool, "_help_stuff_finish")
    def _(original: Callable[..., object], queue: object, *rest: object) -> None:
        if results := adapted.get(id(queue)):
            results.free_locks()
        original(queue, *rest)
