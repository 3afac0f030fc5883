"""The joblib adapter: the default back end is xspawn's workers, with what loky guarantees.

Read against joblib 1.6.
"""

import importlib.util
import io
import operator
import os
import pickle
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from xspawn import _core
from xspawn._adapters import map_watch
from xspawn._adapters.seams import needs
from xspawn._base import options
from xspawn._base.patching import assign
from xspawn._os.this import system
from xspawn._transfer import call_pickles
from xspawn._transfer.modules import figures, places
from xspawn._workers import chunks
from xspawn._workers.inside import warmth

if TYPE_CHECKING:
    from xspawn._adapters import futures
    from xspawn._adapters.library_types import JoblibBatch

_NAME = "xspawn"


def _limit_threads(variables: dict[str, str]) -> None:
    """Limit the native thread pools in a worker.

    The variables come too late for what a template or a forked owner has loaded, so threadpoolctl
    sets those limits.
    """
    warmth.take_variables({**os.environ, **variables}, dict(os.environ))
    if importlib.util.find_spec("threadpoolctl"):
        limits = {"blas": variables["OPENBLAS_NUM_THREADS"], "openmp": variables["OMP_NUM_THREADS"]}
        counts = {api: int(count) for api, count in limits.items() if count.isdigit()}
        importlib.import_module("threadpoolctl").threadpool_limits(counts)


class _Results:
    """A batch's results, which are pickled by value and arrive as the plain list."""

    def __init__(self, results: object) -> None:
        self._results = results

    def __reduce__(self) -> tuple[object, ...]:
        stream = io.BytesIO()
        call_pickles.ByValue(stream, 5).dump(self._results)
        return pickle.loads, (stream.getvalue(),)


def _call(
    function: Callable[..., object], args: Iterable[object], kwargs: dict[str, object]
) -> object:
    return function(*args, **kwargs)


def _run(batch: "JoblibBatch") -> _Results:
    """Run a batch as one call over all its items, under the batch's own configuration."""
    batch.items = [(chunks.map_over, (_call, iter(batch.items), True, False), {})]
    return _Results(batch()[0])


def _arguments_of(item: tuple[object, tuple[object, ...], object]) -> object:
    """Return what the progress line shows of an item: its one argument, or all of them."""
    _function, args, _kwargs = item
    return args[0] if len(args) == 1 else args


class _Count:
    """The number of one call's tasks, from what joblib has read and what its generator has left."""

    def __init__(self, parallel: object) -> None:
        self.submitted = 0
        self._parallel = weakref.ref(parallel)
        tasks = getattr(parallel, "_original_iterator", None)
        frame = tasks.gi_frame if type(tasks) is types.GeneratorType else None
        # A generator expression keeps its iterator under this name.
        source = _core.variables_of(frame, [".0"]).get(".0") if frame else None
        is_builtin = type(source).__module__ == "builtins" and hasattr(source, "__length_hint__")
        self._source: object = source if is_builtin else None

    def estimate(self) -> int | None:
        parallel = self._parallel()
        batches = getattr(parallel, "_ready_batches", None)
        if batches is None or (self._source is None and getattr(parallel, "_iterating", True)):
            return None
        ready = sum(map(len, list(batches.queue)))
        return self.submitted + ready + operator.length_hint(self._source)


class _Settings(NamedTuple):
    """What a call asks of its workers. Calls with equal settings share them."""

    n_jobs: int
    thread_variables: dict[str, str]
    initializer: Callable[..., object] | None
    initargs: tuple[object, ...]
    environment: dict[str, str]
    folder: str
    search_path: list[str]

    def matches(self, other: "_Settings") -> bool:
        # The operator `==` would raise for numpy arrays among `initargs`.
        return places.is_equal(tuple(self), tuple(other))


class _Workers:
    """The executor that serves all calls with the same settings, until it has idled too long."""

    executor: Any
    current: "_Workers | None" = None
    lock = threading.RLock()

    def __init__(self, wanted: _Settings) -> None:
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor

        from xspawn._workers import choice

        self.wanted, self.users = wanted, 0
        can_limit_threads = importlib.util.find_spec("threadpoolctl") is not None
        # loky does not fork an unsafe process just because fork is the chosen method.
        may_fork = can_limit_threads and choice.chosen_method() in (None, "fork")
        context = choice.Unchosen() if may_fork else multiprocessing.get_context("spawn")
        start_args = wanted.thread_variables, wanted.initializer, wanted.initargs
        self.executor = ProcessPoolExecutor(wanted.n_jobs, context, _start, start_args)
        pool_state = self.executor._result_queue.pool_state
        if not can_limit_threads:
            pool_state.why_cold = "joblib limits their threads, and threadpoolctl is not installed"
        if may_fork and figures.are_open():
            why = "pyplot has an open figure, which joblib's workers must not draw on"
            pool_state.choice = choice.Choice(False, why, only_avoids_sharing=True)
        self._timer: threading.Timer | None = None

    @classmethod
    def take(cls, wanted: _Settings) -> "_Workers":
        """Return the current workers if they fit, or else new ones. Pair it with `give_back`."""
        with cls.lock:
            old = cls.current
            if old is None or not old.wanted.matches(wanted) or old.executor._broken:
                cls.current = _Workers(wanted)
                if old and not old.users:
                    old.end()
            assert cls.current
            cls.current.users += 1
            if cls.current._timer:
                cls.current._timer.cancel()
            return cls.current

    def give_back(self, idle_seconds: float) -> None:
        with self.lock:
            self.users -= 1
            if not self.users and self is not _Workers.current:
                self.end()
            elif not self.users:
                self._timer = threading.Timer(idle_seconds, self._end_if_idle)
                self._timer.daemon = True
                self._timer.start()

    def _end_if_idle(self) -> None:
        with self.lock:
            if not self.users:
                self.end()

    def end(self, kills: bool = False) -> None:
        if _Workers.current is self:
            _Workers.current = None
        if self._timer:
            self._timer.cancel()
        if kills:
            for process in list((self.executor._processes or {}).values()):
                process.kill()
        self.executor.shutdown(wait=False, cancel_futures=True)


def _forget_workers() -> None:
    _Workers.current, _Workers.lock = None, threading.RLock()


system.after_fork(_forget_workers)


def _start(
    variables: dict[str, str],
    initializer: Callable[..., object] | None,
    initargs: tuple[object, ...],
) -> None:
    _limit_threads(variables)
    if initializer:
        initializer(*initargs)


def _backend_from(backends: Any) -> type:
    """Return xspawn's back end, a subclass of classes in `joblib._parallel_backends`."""

    class XspawnBackend(backends.AutoBatchingMixin, backends.ParallelBackendBase):  # type: ignore[misc]
        supports_retrieve_callback = supports_inner_max_num_threads = True
        effective_n_jobs = backends.LokyBackend.effective_n_jobs
        _workers: _Workers | None = None
        _watch: map_watch.MapWatch | None = None
        _count: _Count | None = None

        def configure(self, n_jobs: int = 1, parallel: Any = None, **given: object) -> int:
            count: int = min(self.effective_n_jobs(n_jobs), options.get("max_workers"))
            if count == 1:
                sequential = backends.SequentialBackend(nesting_level=self.nesting_level)
                raise backends.FallbackToBackend(sequential)
            self._given = {**getattr(self, "backend_kwargs", {}), **given}
            wanted = _Settings(
                n_jobs=count,
                thread_variables=self._prepare_worker_env(count),
                initializer=self._given.get("initializer"),
                initargs=self._given.get("initargs", ()),
                environment=dict(os.environ),
                folder=os.getcwd(),
                search_path=list(sys.path),
            )
            self.parallel, self._workers = parallel, _Workers.take(wanted)
            self._arrays = call_pickles.StoredArrays()
            return count

        def start_call(self) -> None:
            self._arrays, self._is_first = call_pickles.StoredArrays(), True
            self._watch = self._count = None

        def stop_call(self) -> None:
            if self._watch:
                self._watch.hide()
                if self._count and (
                    total := self._watch.results.total or self._watch.estimate_total()
                ):
                    self._watch.note_total(total)
            self._watch = self._count = None

        def _part_for(
            self, results: "futures._Results", batch: "JoblibBatch"
        ) -> map_watch.Part | None:
            """Return a batch's share of the watched map. The first batch begins the watch."""
            parallel = self.parallel
            if self._count is None:
                self._count = _Count(parallel)
                total = getattr(parallel, "n_tasks", None)
                is_lazy = getattr(parallel, "return_generator", False)
                self._watch = map_watch.begin(
                    "a joblib call", total, is_lazy, results.pool_state, results.locate
                )
                if self._watch:
                    if parallel.verbose:  # A verbose call prints its own progress.
                        self._watch.is_shown = False
                    self._watch.estimate_total = self._count.estimate
                    self._watch.pick_shown = _arguments_of
            first = self._count.submitted
            self._count.submitted += len(batch.items)
            return (self._watch, first, batch.items) if self._watch else None

        def submit(
            self, func: "JoblibBatch", callback: Callable[[object], object] | None = None
        ) -> object:
            try:
                return self._submit(func, callback)
            except Exception:
                # The executor's thread dispatches batches, also while the caller's aborts.
                if not self.parallel._aborting:
                    raise
                return Future()

        def _submit(
            self, func: "JoblibBatch", callback: Callable[[object], object] | None
        ) -> object:
            assert self._workers
            executor, batch = self._workers.executor, call_pickles.Prepacked(func, self._arrays)
            results = executor._result_queue
            results.next_submit.is_exact = self._is_first
            self._is_first = False
            results.next_submit.part = self._part_for(results, func)
            future = executor.submit(_run, batch)
            future.get = future.result  # joblib before 1.5 calls `get`.
            # unread.py must not report this task: joblib raises its failure, or has aborted.
            vars(future).pop("_xspawn_batch", None)

            # The future holds this function, and so keeps the batch and its stored arrays alive.
            def on_done(done: object, _batch: object = batch) -> None:
                if callback:
                    callback(done)

            future.add_done_callback(on_done)
            return future

        apply_async = submit

        def retrieve_result_callback(self, future: "Future[object]") -> object:
            return future.result()

        def terminate(self) -> None:
            workers, self._workers = self._workers, None
            if workers:
                workers.give_back(self._given.get("idle_worker_timeout") or 300)
            self._arrays = call_pickles.StoredArrays()
            self.reset_batch_stats()

        def abort_everything(self, ensure_ready: bool = True) -> None:
            workers, self._workers = self._workers, None
            if workers:
                workers.end(kills=True)
            if ensure_ready:
                self.configure(self.parallel.n_jobs, self.parallel, **self._given)

    return XspawnBackend


class _FailureFlag:
    """A descriptor for `Parallel._exception`, which joblib sets as a call fails on any back end.

    A wrapper around the call would show in the tracebacks of cells that start no worker.
    """

    def __set__(self, parallel: object, has_failed: bool) -> None:
        vars(parallel)["_exception"] = has_failed
        error = sys.exception()
        if not has_failed or error is None or isinstance(error, GeneratorExit):
            return
        watch = getattr(getattr(parallel, "_backend", None), "_watch", None)
        if isinstance(watch, map_watch.MapWatch):
            watch.note_error(error)
        else:
            map_watch.note_unwatched_failure("a joblib call")


@needs(
    "Parallel BACKENDS DEFAULT_BACKEND",
    *(
        f"joblib._parallel_backends:{name}"
        for name in (
            "AutoBatchingMixin",
            "ParallelBackendBase._prepare_worker_env",
            "LokyBackend.effective_n_jobs",
            "SequentialBackend",
            "FallbackToBackend",
        )
    ),
)
def adapt(parallel: ModuleType) -> None:
    backend = _backend_from(sys.modules["joblib._parallel_backends"])
    backend.__qualname__ = backend.__name__
    globals()[backend.__name__] = backend  # This lets pickle find the class by name.
    parallel.BACKENDS[_NAME] = backend
    assign(parallel.Parallel, "_exception", _FailureFlag())
    for name in ("DEFAULT_BACKEND", "DEFAULT_PROCESS_BACKEND"):
        if getattr(parallel, name, None) == "loky":
            assign(parallel, name, _NAME)
