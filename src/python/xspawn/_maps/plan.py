"""How a map is to be run, once its arguments have been checked."""

from typing import NamedTuple

from xspawn import _core


class MapPlan(NamedTuple):
    workers: int
    timeout: float | None  # For each attempt at an item.
    retries: int
    grace: float
    nprocs: int | None  # The ranks of each item, if the items are launches.
    variables: dict[str, str]
    uses_gpus: bool  # Whether each worker is to see only its own devices.

    def threads_of_each(self, workers: int) -> int:
        """Return how many threads each process may use, when so many workers run."""
        return max(1, _core.usable_cores() // (max(workers, 1) * (self.nprocs or 1)))
