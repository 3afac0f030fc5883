"""The objects by which users hold a job and the persistent ranks. Importing this costs nothing."""

from collections.abc import Generator
from typing import Any


class Job:
    """A job, by its id, its name or the path of its folder."""

    __module__ = "xspawn"

    def __init__(self, job_id: str) -> None:
        from xspawn import _core

        self._folder = _core.JobFolder(str(job_id))
        self._reader = _core.MetricsReader(self._folder)
        self._rows: list[dict[str, Any]] = []
        self.id: str = self._folder.plan["id"]
        self.name: str | None = self._folder.plan["name"] or None
        self.folder = self._folder.path

    @property
    def state(self) -> str:
        """One of "running", "succeeded", "failed", "timed out", "stopped" and "lost"."""
        return str(self._folder.outcome()["state"])

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """What `xspawn.report` has recorded so far: a dict for each call, with rank and time."""
        from xspawn._base import roles

        if roles.current.has_notebook:
            roles.current.drain()
        self._rows += self._reader.read()
        return [row.copy() for row in self._rows]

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


class Jobs(list[Job]):
    """The oldest first."""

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
