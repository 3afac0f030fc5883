"""The Pool adapter: tasks that follow the notebook, and calls that outlive a dead worker.

The pool's threads and result objects stay. Its queues are replaced by a channel.

Read against CPython 3.11, 3.12 and 3.14.
"""

import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

from xspawn._adapters import map_watch, unread
from xspawn._adapters.seams import needs
from xspawn._base import roles
from xspawn._base.patching import wraps
from xspawn._workers import choice, popen
from xspawn._workers.pool_channel import Bound, Channel, WorkerEnd

if TYPE_CHECKING:
    from xspawn._adapters.library_types import MapResult, Pool
    from xspawn._workers.process_type import Process


def _channel_of(pool: "Pool") -> Channel | None:
    return pool._inqueue if type(pool._inqueue) is Channel else None


def _until_cancelled(
    calls: Iterable[tuple[object, ...]], channel: Channel, cell: int
) -> Iterator[tuple[object, ...]]:
    """Yield a call's tasks until it has ended or been stopped, or its pool is broken."""
    for task in calls:
        call, _, _, _, _ = task
        has_ended = call not in channel.calls  # A map ends early when a worker is lost or quits.
        is_last = channel.broken or has_ended or roles.current.is_cancelled(cell)
        yield task  # If this task is the last, its failure ends the call.
        if is_last:
            return


def _replace_by_forks(reference: "weakref.ref[Pool]", needed: choice.LastResort) -> None:
    """Replace a pool's unused clean workers by forks, as the last resort.

    The forks are made now and by this thread, so that they have the notebook as it is now.
    """
    if (pool := reference()) is None or (channel := _channel_of(pool)) is None:
        return
    with channel.upkeep:
        _dismiss(pool._pool)
        while pool._pool:
            channel.note_exit(pool._pool.pop()._popen)
        channel.pool_state.turn_to_forks(str(needed))
        pool._repopulate_pool()


def _bind(
    pool: "Pool", channel: Channel, function: Callable[..., object], call: object, **how: bool
) -> Bound:
    """Make a call's hand-over, and return its function bound to that."""
    pool._check_running()
    channel.check()
    return Bound(function, channel.hand_over(call, **how))


def _watch(channel: Channel, total: int | None, is_lazy: bool) -> map_watch.MapWatch | None:
    return map_watch.begin("a pool's map", total, is_lazy, channel.pool_state, channel.locate)


# This has each map's watch, by the map's result object. A watch lives only for as long as its map
# has tasks.
_watches = weakref.WeakKeyDictionary[object, weakref.ref[map_watch.MapWatch]]()


def _linked(result: object, bound: Bound | None) -> object:
    """Remember which watch belongs to a map's result object, and return that object."""
    if bound and isinstance(bound.watch, map_watch.MapWatch):
        _watches[result] = weakref.ref(bound.watch)
    return result


def _share_assembly(result: "MapResult", watch: map_watch.MapWatch) -> None:
    """Let a watch rely on the list that a MapResult fills, until a failure replaces it."""
    assembly, reference = result._value, weakref.ref(result)
    if type(assembly) is list:
        watch.results.rely_on(assembly, lambda: getattr(reference(), "_value", None) is assembly)


def _adapt_timeouts(library: ModuleType) -> None:
    """Tell a map's watch when a wait for its results times out."""

    def wait(
        original: Callable[..., object], result: object, timeout: float | None = None
    ) -> object:
        try:
            return original(result, timeout)
        except library.TimeoutError:
            if result in _watches and (watch := _watches[result]()):
                watch.note_timeout()
            raise

    wraps(library.MapResult, "get")(wait)
    wraps(library.IMapIterator, "next")(wait)


def _listed(iterable: Iterable[object]) -> Any:
    """Return the items as a collection with a length, as the library would make it."""
    try:
        return iterable if hasattr(iterable, "__len__") else list(iterable)
    except Exception:
        map_watch.note_unwatched_failure("a pool's map")
        raise


def _adapt_calls(pool_type: type) -> None:
    """Patch the methods that hand work to a pool, so that each makes a hand-over."""

    @wraps(pool_type, "apply_async")
    def _(
        original: Callable[..., object],
        pool: "Pool",
        func: Callable[..., object],
        args: Iterable[object] = (),
        kwds: Mapping[str, object] | None = None,
        *rest: object,
        **named: object,
    ) -> object:
        kwds = {} if kwds is None else kwds
        bound = None
        if channel := _channel_of(pool):
            bound = _bind(pool, channel, func, (func, args, kwds), exact=False, is_one_call=True)
            if pool._cache:
                channel.pool_state.expect_crowd(pool._processes)
        return original(pool, bound or func, args, kwds, *rest, **named)

    @wraps(pool_type, "_map_async")
    def _(
        original: "Callable[..., MapResult]",
        pool: "Pool",
        func: Callable[..., object],
        iterable: Any,
        mapper: Callable[..., object],
        chunksize: int | None = None,
        *rest: object,
        **named: object,
    ) -> object:
        bound = None
        if channel := _channel_of(pool):
            iterable = _listed(iterable)
            bound = _bind(
                pool, channel, func, (func, _in_sight(iterable)), exact=True, is_one_call=False
            )
            if len(iterable) > (chunksize or 1):
                channel.pool_state.expect_crowd(pool._processes)
            # The library would count the live workers, of which there may be none just now.
            if chunksize is None:
                chunksize = math.ceil(len(iterable) / (4 * pool._processes))
            bound.chunk_size = chunksize
            # A subclass's own mapper may return anything.
            if mapper.__module__ == pool_type.__module__:
                bound.watch = _watch(channel, len(iterable), is_lazy=False)
        result = original(pool, bound or func, iterable, mapper, chunksize, *rest, **named)
        if bound and isinstance(bound.watch, map_watch.MapWatch):
            _share_assembly(result, bound.watch)
        return _linked(result, bound)

    def lazy_map(
        original: Callable[..., object],
        pool: "Pool",
        func: Callable[..., object],
        iterable: Iterable[object],
        chunksize: int = 1,
        **named: object,
    ) -> object:
        bound = None
        if channel := _channel_of(pool):
            bound = _bind(
                pool, channel, func, (func, _in_sight(iterable)), exact=True, is_one_call=False
            )
            bound.chunk_size, bound.has_chunks = chunksize, chunksize != 1
            watch = _watch(channel, map_watch.length_of(iterable), is_lazy=True)
            bound.watch = watch
            channel.pool_state.expect_crowd(pool._processes)
            # A collection whose length is known cannot raise, and so need not be slowed.
            if watch and watch.results.total is None:
                iterable = watch.noting_errors(iterable)
        return _linked(original(pool, bound or func, iterable, chunksize, **named), bound)

    wraps(pool_type, "imap")(lazy_map)
    wraps(pool_type, "imap_unordered")(lazy_map)

    @wraps(pool_type, "_guarded_task_generation")
    def _(
        original: Callable[..., Iterator[tuple[object, ...]]], pool: "Pool", *args: object
    ) -> object:
        calls, channel = original(pool, *args), _channel_of(pool)
        return _until_cancelled(calls, channel, roles.current.cell) if channel else calls


def _in_sight(iterable: object) -> object:
    """Return the items if looking at them now has no effect, and otherwise None."""
    return iterable if type(iterable) in (list, tuple, set, frozenset) else None


def _guarded(callback: Callable[[object], object] | None) -> Callable[[object], None] | None:
    """Wrap a callback, whose exception would end the thread that delivers all the results."""

    def call(value: object) -> None:
        try:
            callback(value)  # type: ignore[misc]
        except BaseException as error:
            error.add_note("xspawn: this was raised by a pool's callback. The pool goes on.")
            details = type(error), error, error.__traceback__, threading.current_thread()
            threading.excepthook(threading.ExceptHookArgs(details))

    return call if callback else None


def _adapt_results(result_type: type) -> None:
    """Guard a result's callbacks, and report a failure that nobody reads."""

    @wraps(result_type, "__init__")
    def _(
        original: Callable[..., object],
        result: object,
        pool: "Pool",
        callback: Callable[[object], object] | None,
        error_callback: Callable[[object], object] | None,
    ) -> None:
        if channel := _channel_of(pool):
            callback, error_callback = _guarded(callback), _guarded(error_callback)
            if not error_callback:
                unread.track(result, channel.pool_state)
        original(result, pool, callback, error_callback)

    def failure_of(result: Any) -> BaseException | None:
        return None if getattr(result, "_success", True) else result._value

    unread.adapt(result_type, ("get", "successful"), failure_of)


def _dismiss(workers: Iterable["Process"]) -> None:
    for worker in list(workers):
        worker.kill()
        worker.join()


def _adapt_upkeep(library: ModuleType) -> None:
    """Patch how a pool starts, replaces, runs and ends its workers."""
    pool_type = library.Pool

    def leave_nothing(
        original: Callable[..., object], pool: "Pool", *args: object, **kwargs: object
    ) -> None:
        """End the workers after an interrupt, which the library does not expect here."""
        try:
            original(pool, *args, **kwargs)
        except KeyboardInterrupt:
            if hasattr(pool, "_inqueue") and (channel := _channel_of(pool)):
                channel.abandon()
                if upkeep := getattr(pool, "_worker_handler", None):
                    upkeep._state = library.TERMINATE
                    pool._change_notifier.put(None)
            raise

    wraps(pool_type, "__init__")(leave_nothing)
    wraps(pool_type, "terminate")(leave_nothing)

    @wraps(pool_type, "_repopulate_pool")
    def _(original: Callable[..., object], pool: "Pool") -> object:
        if not (channel := _channel_of(pool)):
            return original(pool)
        channel.calls = pool._cache
        if pool._initializer is None:
            channel.pool_state.dismiss = functools.partial(_dismiss, pool._pool)
        else:
            channel.pool_state.expect_crowd(pool._processes)
        with channel.pool_state.starting_together():
            return original(pool)

    @wraps(pool_type, "_repopulate_pool_static")
    def _(
        original: Callable[..., object],
        ctx: object,
        make: object,
        count: int,
        workers: object,
        queue: object,
        *rest: object,
    ) -> None:
        if type(queue) is not Channel:
            original(ctx, make, count, workers, queue, *rest)
        elif queue.replaces_workers and not queue.broken:
            with popen.starting_for(queue.pool_state):
                original(ctx, make, count, workers, queue, *rest)

    @wraps(pool_type, "_maintain_pool")
    def _(
        original: Callable[..., object],
        ctx: object,
        make: object,
        count: int,
        workers: "list[Process]",
        queue: object,
        *rest: object,
    ) -> None:
        if type(queue) is not Channel:
            original(ctx, make, count, workers, queue, *rest)
            return
        with queue.upkeep:
            before = list(workers)
            if not pool_type._join_exited_workers(workers):
                return
            for worker in before:
                if worker not in workers:
                    queue.note_exit(worker._popen)
            try:
                pool_type._repopulate_pool_static(ctx, make, count, workers, queue, *rest)
            except Exception as error:
                queue.break_down(f"the pool cannot replace a worker: {error}", "")

    @wraps(pool_type, "_get_sentinels")
    def _(original: Callable[..., object], pool: "Pool") -> object:
        return [pool._change_notifier._reader] if _channel_of(pool) else original(pool)

    @wraps(pool_type, "_help_stuff_finish")
    def _(original: Callable[..., object], queue: object, *rest: object) -> None:
        if type(queue) is Channel:
            queue.terminator = threading.get_ident()
        else:
            original(queue, *rest)

    @wraps(library, "worker")
    def _(
        original: Callable[..., object],
        queue: object,
        results: object,
        initializer: Callable[..., object] | None = None,
        initargs: tuple[object, ...] = (),
        most: int | None = None,
        *rest: object,
    ) -> None:
        if type(queue) is Channel:
            queue = queue.end_in_fork()
        if type(queue) is WorkerEnd:
            queue.serve(initializer, initargs, most)
        else:
            original(queue, results, initializer, initargs, most, *rest)


@needs(
    "worker _helper_reraises_exception MaybeEncodingError RemoteTraceback TimeoutError",
    MapResult="()._number_left",
    IMapIterator="next",
    Pool="apply_async _map_async imap imap_unordered _guarded_task_generation terminate "
    "_check_running "
    "_repopulate_pool _repopulate_pool_static _maintain_pool _join_exited_workers _get_sentinels "
    "_help_stuff_finish _setup_queues ()._inqueue ()._outqueue ()._quick_put ()._quick_get ()._ctx "
    "()._cache ()._pool ()._processes ()._initializer ()._change_notifier ()._worker_handler",
    ApplyResult="get successful ()._success ()._value",
)
def adapt(library: ModuleType) -> None:
    _adapt_calls(library.Pool)
    _adapt_results(library.ApplyResult)
    _adapt_timeouts(library)
    _adapt_upkeep(library)

    @wraps(library.Pool, "_setup_queues")
    def _(original: Callable[..., object], pool: "Pool") -> None:
        channel = Channel(library, functools.partial(_replace_by_forks, weakref.ref(pool)))
        pool._inqueue = pool._outqueue = channel
        pool._quick_put, pool._quick_get = channel.send_task, channel.receive_result
