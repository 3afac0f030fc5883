"""The objects by which users hold a job and the persistent ranks. Importing this costs nothing."""

from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from xspawn._core import JobFolder
    from xspawn._ranks.item_results import ItemResults
    from xspawn._ranks.kept_results import KeptResults

_Row = dict[str, Any]


def _joined(
    rows: list[_Row], params_of: Callable[[int], _Row], metrics_of: Callable[[int], _Row]
) -> list[_Row]:
    """Add parameters and metrics to each row, under names that do not clash."""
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
    """A launch, a map or a run of the command, found by its id, its name or its folder.

    Example:
        xspawn.launch(train, args=(0.1,), nprocs=2, name="first")
        job = xspawn.Job("first")
        job.params, job.metrics, job.result()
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
        self._rows: list[dict[str, Any]] = []
        self.id: str = self._plan["id"]
        self.name: str | None = self._plan["name"] or None
        self.folder = folder.path

    @classmethod
    def _of(cls, folder: "JobFolder") -> "Job":
        job = cls.__new__(cls)
        job._open(folder)
        return job

    @property
    def state(self) -> str:
        """One of "running", "succeeded", "failed", "timed out", "stopped", "lost" and "removed"."""
        return str(self._folder.outcome()["state"])

    @property
    def params(self) -> dict[str, Any]:
        """The arguments with their defaults, and the small plain globals that the function reached,
        as they were at the launch. Dicts and dataclasses are flattened, and secrets are masked."""
        from xspawn._ranks import parameters

        return parameters.decode(self._plan["params"])

    @property
    def source(self) -> str:
        """The code of the function and of the notebook's definitions that it reached."""
        from xspawn._ranks import jobs

        return jobs.source_of(self._folder)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """What `xspawn.report` has recorded so far: a dict for each call, with its rank and time.
        A run that may be restarted also has the attempt, from 0."""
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
        """Once it has ended in any way: by rank, the results of those ranks that returned.
        Of a map, at any time: by index, the results of the items that have finished."""
        from xspawn._programs import script
        from xspawn._ranks import jobs

        script.ensure_relay()
        return jobs.returned(self._folder)

    def _items(self, member: str) -> "ItemResults":
        from xspawn._programs import script
        from xspawn._ranks.item_results import ItemResults

        if not self._plan["is_map"]:
            raise AttributeError(f"job {self.id} is a launch, and only a map has `{member}`")
        script.ensure_relay()
        return ItemResults.of_job(self._folder)

    @property
    def errors(self) -> dict[int, Exception]:
        """Of a map: by index, the exceptions of the items that have failed."""
        return self._items("errors").errors()

    def rows(self) -> list[dict[str, Any]]:
        """Return a dict for each item of a map: its index, state, parameters and final metrics.

        The state is "succeeded", "failed" or "unfinished". Parameters are kept for maps of up
        to 1,000 items. Where names clash, a parameter's ends in " (param)" and a metric's in
        " (metric)". It raises AttributeError for a launch.

        Example:
            pandas.DataFrame(xspawn.last().rows()).sort_values("loss")
        """
        from xspawn._ranks import item_results

        items = self._items("rows")
        params, metrics = items.params(), item_results.final_metrics(self.metrics)
        return _joined(
            [{"item": index, "state": state} for index, state in enumerate(items.states())],
            lambda index: params.get(index, {}),
            lambda index: metrics.get(index, {}),
        )

    def peek(self, expression: str, timeout: float = 10) -> list[Any]:
        """Evaluate an expression in each rank of the running job, and return the values by rank.

        A rank answers at its next call of `xspawn.report` or `xspawn.stopping`, with the variables
        of the function that makes the call. It so never answers inside a collective.

        This raises the expression's own exception, TimeoutError if a rank makes no such call within
        `timeout` seconds, and RuntimeError if the job has ended. None of these disturbs the job.

        Example:
            job.peek("loss.item()")
        """
        from xspawn._programs import script
        from xspawn._ranks import peeks, request, result_classes

        if self._plan["is_map"]:
            raise RuntimeError(f"job {self.id} is a map, whose items cannot be looked into")
        script.ensure_relay()
        seconds = request.seconds("timeout", timeout)
        return peeks.ask(self._folder, expression, seconds, result_classes.Finder(self._folder))

    def done(self) -> bool:
        return self.state != "running"

    def result(self, timeout: float | None = None) -> list[Any]:
        """Wait for its end, and return the ranks' results or raise its failure.

        After `timeout` seconds this raises TimeoutError. That, or an interrupt, leaves it running.
        """
        from xspawn._programs import script
        from xspawn._ranks import jobs

        script.ensure_relay()
        return jobs.result(self._folder, timeout)

    def stop(self, grace: float | None = None) -> None:
        """End the job, and return when it has ended. `grace` replaces that of the launch."""
        from xspawn._ranks import jobs, request

        jobs.stop(self._folder, None if grace is None else request.seconds("grace", grace))

    def __await__(self) -> Generator[Any, None, list[Any]]:
        import asyncio

        while not self.done():
            yield from asyncio.sleep(0.05).__await__()
        return self.result()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and other.folder == self.folder

    def __hash__(self) -> int:
        return hash(self.folder)

    def __reduce__(self) -> tuple[Any, ...]:
        return Job, (self.folder,)

    def __repr__(self) -> str:
        name = f" {self.name!r}" if self.name else ""
        return f"<job {self.id}{name}, {self.state}: xspawn.attach({self.id!r})>"


class LibraryMap(Job):
    """What `xspawn.last()` gives for a map of a pool, an executor or joblib that did not succeed.

    It has no folder: its `results` and `errors` are in this process's memory.
    """

    def __init__(self, kept: "KeptResults") -> None:
        self._kept = kept
        self.id, self.name, self.folder = "", None, ""

    @property
    def state(self) -> str:
        return self._kept.state

    @property
    def results(self) -> dict[int, Any]:
        """By index, the results of the items that had finished."""
        return self._kept.results()

    @property
    def errors(self) -> dict[int, Exception]:
        """By index, the exceptions of the items that are known to have failed."""
        return self._kept.errors()

    def result(self, timeout: float | None = None) -> list[Any]:
        """Raise the first failure, or WorkerLost after a stop."""
        from xspawn._errors import WorkerLost

        for error in self.errors.values():
            raise error
        raise WorkerLost(f"{self._kept.title} has {self.state}: {self._kept.summary()}")

    def stop(self, grace: float | None = None) -> None:
        """Do nothing, since it has ended."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"a library's own map has only `state`, `results` and `errors`, and no `{name}`; "
            "xspawn.map gives a whole Job"
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LibraryMap) and other._kept is self._kept

    def __hash__(self) -> int:
        return id(self._kept)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a library's own map cannot be pickled, but its `results` can")

    def __repr__(self) -> str:
        return f"<{self._kept.title}, {self.state}: {self._kept.summary()}>"


class Jobs(list[Job]):
    """Jobs, the oldest first. A cell shows them as a table, with the parameters that differ."""

    def rows(self) -> list[dict[str, Any]]:
        """Return a dict for each job, with its id, name, state, parameters and final metrics.

        A metric is the mean of the ranks' last values. Where names clash, a parameter's ends in
        " (param)" and a metric's in " (metric)".

        Example:
            pandas.DataFrame(xspawn.jobs("lr-*").rows()).sort_values("loss")
        """
        return _joined(
            [{"id": job.id, "name": job.name, "state": job.state} for job in self],
            lambda index: self[index].params,
            lambda index: self[index]._folder.latest_metrics(),
        )

    def plot(self, metric: str) -> object:
        """Return a chart of this metric, with a line for each job: the mean over its ranks.

        It raises ValueError if none of the jobs has reported the metric.

        Example:
            xspawn.jobs("lr-*").plot("loss")
        """
        from xspawn import _core
        from xspawn._base import roles
        from xspawn._notebook.tables import Picture

        if not isinstance(metric, str):
            raise TypeError(f'plot takes the name of a metric, as in "loss", not {metric!r:.80}')
        if roles.current.has_notebook:
            roles.current.drain()
        data = _core.plot_of_jobs([job._folder for job in self], metric)
        return Picture("", data["text/plain"], data["text/html"])

    def __getitem__(self, index: Any) -> Any:
        """A slice can be shown and plotted too."""
        found = super().__getitem__(index)
        return Jobs(found) if isinstance(index, slice) else found

    def _table(self) -> Any:
        from xspawn import _core
        from xspawn._notebook.tables import Table

        titles, *rows = _core.table_of_jobs([job._folder for job in self])
        return Table(titles, rows, [] if rows else ["There are no jobs."])

    def __repr__(self) -> str:
        return repr(self._table())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        return str(self._table()._repr_html_())


class Ranks:
    """`ranks["expression"]` is its value on each persistent rank. Assigning a list deals it out."""

    def __getitem__(self, name: str) -> list[Any]:
        from xspawn._ranks import persistent

        return persistent.running().gather(name)

    def __setitem__(self, name: str, values: list[Any] | tuple[Any, ...]) -> None:
        from xspawn._ranks import persistent

        persistent.running().scatter(name, values)

    def __repr__(self) -> str:
        from xspawn._ranks import persistent

        return persistent.describe()
