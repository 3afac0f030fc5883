"""The object by which users hold a job.

`import xspawn` imports this module, so each method imports what it needs only when it is called.
"""

from collections.abc import Callable, Generator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from xspawn._core import JobFolder
    from xspawn._ranks.item_results import ItemResults
    from xspawn._ranks.map_results import MapResults


_Row = dict[str, object]


def join_columns(
    rows: list[_Row],
    params_of: Callable[[int], _Row],
    metrics_of: Callable[[int], Mapping[str, float]],
) -> list[_Row]:
    """Add parameters and metrics to each row, under names that do not clash.

    `params_of` and `metrics_of` take the index of a row.
    """
    params = [params_of(index) for index in range(len(rows))]
    taken = {name for each in (*rows[:1], *params) for name in each}
    for index, row in enumerate(rows):
        own = set(row)
        for name, value in params[index].items():
            row[f"{name} (param)" if name in own else name] = value
        for name, value in metrics_of(index).items():
            row[f"{name} (metric)" if name in taken else name] = value
    return rows


class Job:
    """A launch, a map or a run of the command, whether it is running or has ended.

    `await job` waits for its results without blocking the kernel's event loop.

    Args:
        job_id: The job's id, name or folder.

    Attributes:
        id: The job's unique id.
        name: The name that the job was given, or None.
        folder: The path of the folder that holds the job's code, output and results.

    Raises:
        ValueError: There is no such job.

    Example:
        xspawn.launch(lambda: "trained", nprocs=1, name="first", wait=False)
        job = xspawn.Job("first")
        assert await job == ["trained"]
        print(job.id, job.name, job.folder)
    """

    __module__ = "xspawn"

    def __init__(self, job_id: str) -> None:
        from xspawn import _core
        from xspawn._ranks import held

        own = held.find(str(job_id))
        self._open(own.folder if own else _core.JobFolder(str(job_id)))

    def _open(self, folder: "JobFolder") -> None:
        from xspawn import _core
        from xspawn._ranks import held

        self._folder, self._plan = folder, folder.plan
        self._held = held.find(folder.path)
        self._reader = _core.MetricsReader(folder)
        self._rows: list[dict[str, float]] = []
        self.id: str = self._plan["id"]
        self.name: str | None = self._plan["name"] or None
        self.folder = folder.path

    @classmethod
    def _of(cls, folder: "JobFolder") -> "Job":
        """Return the Job for a folder that has been found already."""
        job = cls.__new__(cls)
        job._open(folder)
        return job

    @property
    def state(self) -> str:
        """The job's state at this moment.

        It is "running", "succeeded", "failed", "timed out", "stopped", "lost" or "removed".

        Example:
            xspawn.map(abs, [-1], workers=1)
            assert xspawn.last().state == "succeeded"
        """
        return str(self._folder.outcome()["state"])

    @property
    def params(self) -> dict[str, Any]:
        """The job's parameters by name, as they were at the launch.

        They are the function's arguments with their defaults, and the small plain globals that it
        reached. Dicts and dataclasses are flattened, and secrets are masked.

        Example:
            def train(config, epochs=3):
                pass

            xspawn.launch(train, args=({"lr": 0.1},), nprocs=1)
            assert xspawn.last().params == {"config.lr": 0.1, "epochs": 3}
        """
        from xspawn._ranks import parameters

        return parameters.decode(self._plan["params"])

    @property
    def source(self) -> str:
        """The code of the function, and of the notebook's definitions that it reached.

        Example:
            def train():
                return "the first version"

            xspawn.launch(train, nprocs=1)
            assert "the first version" in xspawn.last().source
        """
        from xspawn._ranks import jobs

        return jobs.source_of(self._folder)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The points that `xspawn.report` has recorded so far, as a dict for each call.

        Each dict also has the `rank` and the `time`. In a run that may be restarted it has the
        `attempt`, which counts from 0.

        Example:
            xspawn.launch(lambda: xspawn.report(step=0, loss=0.5), nprocs=1)
            [point] = xspawn.last().metrics
            assert (point["rank"], point["loss"]) == (0, 0.5)
        """
        from xspawn import _core
        from xspawn._base import notices, roles
        from xspawn._ranks import jobs

        if roles.current.has_notebook:
            roles.current.drain()
        hosted = self._held and self._held.hosted
        if hosted and (journal := hosted.unsaved_journal()) is not None:
            return _core.MetricsReader(self._folder).parse(journal)
        if not hosted and (text := jobs.unsaved_notice(self._folder)):
            notices.warn_once(f"unsaved {self.id}", text.removeprefix("xspawn: ").strip())
        self._rows += self._reader.read()
        return [row.copy() for row in self._rows]

    @property
    def results(self) -> dict[int, Any]:
        """The results that there are, as a dict, even if the job has failed.

        For a launch that has ended in any way, the dict has the results of the ranks that returned,
        by rank. For a map it has those of the items that have finished so far, by index.

        Example:
            xspawn.map(len, ["a", "bb"], workers=1)
            assert xspawn.last().results == {0: 1, 1: 2}
        """
        from xspawn._programs import script
        from xspawn._ranks import jobs

        script.ensure_relay()
        return jobs.returned(self._folder)

    def _items(self, member: str) -> "ItemResults":
        """Return a map's items. For a launch, raise an AttributeError that names `member`."""
        from xspawn._programs import script
        from xspawn._ranks.item_results import ItemResults

        if not self._plan["is_map"]:
            raise AttributeError(f"job {self.id} is a launch, and only a map has `{member}`")
        script.ensure_relay()
        return ItemResults.of_job(self._folder)

    @property
    def errors(self) -> dict[int, Exception]:
        """The exceptions of a map's failed items, as a dict by index.

        Raises:
            AttributeError: The job is a launch.

        Example:
            try:
                xspawn.map(int, ["1", "two"], workers=1)
            except ValueError:
                assert list(xspawn.last().errors) == [1]
        """
        return self._items("errors").errors()

    def rows(self) -> list[dict[str, Any]]:
        """Return a row for each item of a map, ready for `pandas.DataFrame`.

        Returns:
            A dict for each item, with its index as `item`, its `state`, its parameters and its
                final metrics. The state is "succeeded", "failed" or "unfinished". Parameters are
                stored for maps of up to 1,000 items. Where names clash, a parameter's name ends in
                " (param)" and a metric's in " (metric)".

        Raises:
            AttributeError: The job is a launch.

        Example:
            def trial(lr):
                xspawn.report(loss=abs(lr - 0.1))

            xspawn.map(trial, [0.01, 0.1, 1.0], workers=1)
            best = min(xspawn.last().rows(), key=lambda row: row["loss"])
            assert best["lr"] == 0.1
        """
        from xspawn._ranks import item_results

        items = self._items("rows")
        params, metrics = items.params(), item_results.final_metrics(self.metrics)
        return join_columns(
            [{"item": index, "state": state} for index, state in enumerate(items.states())],
            lambda index: params.get(index, {}),
            lambda index: metrics.get(index, {}),
        )

    def peek(self, expression: str, timeout: float = 10) -> list[Any]:
        """Evaluate an expression in each rank of the running job.

        A rank answers at its next call of `xspawn.report` or `xspawn.stopping`, with the variables
        of the function that makes the call. It therefore never answers inside a collective. No
        error of a peek disturbs the job.

        Args:
            expression: A Python expression, as text.
            timeout: The seconds to wait for the ranks to make such a call.

        Returns:
            The values in the order of the ranks.

        Raises:
            Exception: Whatever the expression raises.
            TimeoutError: A rank has made no such call in time.
            RuntimeError: The job has ended, or is a map.

        Example:
            import time

            def train():
                step = 0
                while not xspawn.stopping():
                    step += 1
                    time.sleep(0.01)

            job = xspawn.launch(train, nprocs=1, wait=False, grace=10)
            print(job.peek("step"))
            job.stop()
        """
        from xspawn._programs import script
        from xspawn._ranks import peeks, request, result_classes

        if self._plan["is_map"]:
            raise RuntimeError(f"job {self.id} is a map, whose items cannot be looked into")
        script.ensure_relay()
        seconds = request.seconds("timeout", timeout)
        return peeks.ask(self._folder, expression, seconds, result_classes.Finder(self._folder))

    def done(self) -> bool:
        """Tell whether the job has ended, in whatever way.

        Returns:
            False while the state is "running", and otherwise True.

        Example:
            job = xspawn.map(abs, [-1, -2], workers=1, wait=False)
            job.result()
            assert job.done()
        """
        return self.state != "running"

    def result(self, timeout: float | None = None) -> list[Any]:
        """Wait for the job to end, and return its results.

        A timeout or an interrupt leaves the job running.

        Args:
            timeout: The seconds to wait. By default there is no limit.

        Returns:
            The results in the order of the ranks, or of a map's items.

        Raises:
            Exception: The job's failure, as `launch` or `map` would have raised it.
            WorkerLost: A rank died, or the job was stopped or lost.
            TimeoutError: The job is still running after `timeout` seconds.

        Example:
            job = xspawn.map(abs, [-1, -2], workers=1, wait=False)
            assert job.result(timeout=60) == [1, 2]
        """
        from xspawn._programs import script
        from xspawn._ranks import jobs

        script.ensure_relay()
        return jobs.result(self._folder, timeout)

    def stop(self, grace: float | None = None) -> None:
        """Stop the job, and return when it has ended.

        Args:
            grace: The seconds that ranks get to see `stopping()` and return. By default they get
                the grace of the launch.

        Raises:
            ValueError: `grace` is not a number of seconds.

        Example:
            import time

            job = xspawn.launch(time.sleep, args=(600,), nprocs=1, wait=False)
            job.stop()
            assert job.state == "stopped"
        """
        from xspawn._ranks import jobs, request

        jobs.stop(self._folder, None if grace is None else request.seconds("grace", grace))

    def __await__(self) -> Generator[object, None, list[Any]]:
        import asyncio

        while not self.done():
            yield from asyncio.sleep(0.05).__await__()
        return self.result()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and other.folder == self.folder

    def __hash__(self) -> int:
        return hash(self.folder)

    def __reduce__(self) -> tuple[object, ...]:
        return Job, (self.folder,)

    def __repr__(self) -> str:
        name = f" {self.name!r}" if self.name else ""
        return f"<job {self.id}{name}, {self.state}: xspawn.attach({self.id!r})>"


class LibraryMap(Job):
    """The `Job` of a map of a pool, an executor or joblib that did not succeed.

    Only `xspawn.last()` returns one. It has no folder: its `results` and `errors` are in this
    process's memory.
    """

    def __init__(self, finished: "MapResults") -> None:
        self._map = finished
        self.id, self.name, self.folder = "", None, ""

    @property
    def state(self) -> str:
        return self._map.state

    @property
    def results(self) -> dict[int, Any]:
        """The results of the items that had finished, by index."""
        return self._map.results()

    @property
    def errors(self) -> dict[int, Exception]:
        """The exceptions of the items that are known to have failed, by index."""
        return self._map.errors()

    def result(self, timeout: float | None = None) -> list[Any]:
        """Raise the first failure, or WorkerLost after a stop."""
        from xspawn._errors import WorkerLost

        for error in self.errors.values():
            raise error
        raise WorkerLost(f"{self._map.title} has {self.state}: {self._map.summary()}")

    def stop(self, grace: float | None = None) -> None:
        """Do nothing, since the map has ended."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"a library's own map has only `state`, `results` and `errors`, and no `{name}`; "
            "xspawn.map gives a whole Job"
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LibraryMap) and other._map is self._map

    def __hash__(self) -> int:
        return id(self._map)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a library's own map cannot be pickled, but its `results` can")

    def __repr__(self) -> str:
        return f"<{self._map.title}, {self.state}: {self._map.summary()}>"
