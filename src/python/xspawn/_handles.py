"""The objects by which users hold a job and the persistent ranks. Importing this costs nothing."""

from typing import Any


class Job:
    """A job, by its id or the path of its folder."""

    __module__ = "xspawn"

    def __init__(self, job_id: str) -> None:
        from xspawn import _core

        self._folder = _core.JobFolder(str(job_id))
        self.id: str = self._folder.plan["id"]
        self.folder = self._folder.path

    @property
    def state(self) -> str:
        """One of "running", "succeeded", "failed", "timed out", "stopped" and "lost"."""
        return str(self._folder.outcome()["state"])

    def stop(self) -> None:
        """End the job, and return when it has ended."""
        from xspawn._ranks import jobs

        jobs.stop(self._folder)

    def __reduce__(self) -> tuple[Any, ...]:
        return Job, (self.folder,)

    def __repr__(self) -> str:
        return f"<job {self.id}, {self.state}: xspawn.attach({self.id!r})>"


class Ranks:
    """`xspawn.ranks["name"]` is that variable's value on each persistent rank."""

    def __getitem__(self, name: str) -> list[Any]:
        from xspawn._ranks import persistent

        return persistent.running().gather(name)

    def __repr__(self) -> str:
        from xspawn._ranks import persistent

        return persistent.describe()
