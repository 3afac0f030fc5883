"""The objects by which users hold the list of jobs and the persistent ranks.

Users' pickles name both classes by this module, so they must stay here.

`import xspawn` imports this module, so each method imports what it needs only when it is called.
"""

from typing import TYPE_CHECKING, Any, SupportsIndex, overload

from xspawn._job import Job, join_columns

if TYPE_CHECKING:
    from xspawn._notebook.tables import Printer, Table


class Jobs(list[Job]):
    """The list of jobs that `xspawn.jobs` returns, the oldest first.

    A cell shows it as a table, with the parameters that differ beside the final metrics. A slice of
    it can be shown and plotted too.

    Example:
        for name in ("small", "large"):
            xspawn.map(abs, [-1], workers=1, name=name)
        xspawn.jobs()[-2:]
    """

    def rows(self) -> list[dict[str, Any]]:
        """Return a row for each job, ready for `pandas.DataFrame`.

        Returns:
            A dict for each job, with its `id`, `name`, `state`, parameters and final metrics. A
                metric is the mean of the ranks' last values. Where names clash, a parameter's ends
                in " (param)" and a metric's in " (metric)".

        Example:
            def train(width):
                xspawn.report(loss=1 / width)

            xspawn.launch(train, args=(4,), nprocs=1, name="width-4")
            [row] = xspawn.jobs("width-*").rows()
            assert (row["width"], row["loss"]) == (4, 0.25)
        """
        return join_columns(
            [{"id": job.id, "name": job.name, "state": job.state} for job in self],
            lambda index: self[index].params,
            lambda index: self[index]._folder.latest_metrics(),
        )

    def plot(self, metric: str) -> object:
        """Plot a metric, with a line for each job that is the mean over its ranks.

        Args:
            metric: A name that was given to `xspawn.report`.

        Returns:
            A chart for the cell to show.

        Raises:
            ValueError: None of the jobs has reported the metric.
            TypeError: `metric` is not a string.

        Example:
            def train(decay):
                for step in range(10):
                    xspawn.report(step=step, loss=decay**step)

            xspawn.launch(train, args=(0.5,), nprocs=1, name="decay-0.5")
            xspawn.jobs("decay-*").plot("loss")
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

    @overload
    def __getitem__(self, index: SupportsIndex) -> Job: ...
    @overload
    def __getitem__(self, index: slice) -> "Jobs": ...
    def __getitem__(self, index: SupportsIndex | slice) -> "Job | Jobs":
        if isinstance(index, slice):
            return Jobs(super().__getitem__(index))
        return super().__getitem__(index)

    def _table(self) -> "Table":
        from xspawn import _core
        from xspawn._notebook.tables import Table

        titles, *rows = _core.table_of_jobs([job._folder for job in self])
        return Table(titles, rows, [] if rows else ["There are no jobs."])

    def __repr__(self) -> str:
        return repr(self._table())

    def _repr_pretty_(self, printer: "Printer", cycle: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        return self._table()._repr_html_()


class Ranks:
    """The variables of the persistent ranks, which `%ranks start` has started.

    `xspawn.ranks["expression"]` is a list of the expression's value on each rank.
    `xspawn.ranks["name"] = values` gives each rank one of the values under that name.

    Raises:
        RuntimeError: No persistent ranks are running, or some are still at an earlier cell.
        KeyError: A rank lacks the name that was asked for.
        ValueError: An assignment is not to a name, or has not one value for each rank.
        WorkerLost: A rank has died.

    Example:
        %ranks start 2
        xspawn.ranks["seed"] = [10, 20]
        assert xspawn.ranks["seed + 1"] == [11, 21]
        %ranks stop
    """

    def __getitem__(self, name: str) -> list[Any]:
        from xspawn._ranks import persistent

        return persistent.running().gather(name)

    def __setitem__(self, name: str, values: list[Any] | tuple[Any, ...]) -> None:
        from xspawn._ranks import persistent

        persistent.running().scatter(name, values)

    def __repr__(self) -> str:
        from xspawn._ranks import persistent

        return persistent.describe()
