"""The plan by which a map is run, once its arguments have been checked."""

from typing import NamedTuple

from xspawn import _core


class MapPlan(NamedTuple):
    workers: int
    timeout: float | None  # The limit applies to each attempt at an item.
    retries: int
    grace: float
    nprocs: int | None  # This is the number of ranks for each item, if the items are launches.
    variables: dict[str, str]
    uses_gpus: bool  # This is true if each worker must see only its own devices.

    def threads_of_each(self, workers: int) -> int:
        """Return how many threads each process may use, when so many workers run."""
        return max(1, _core.usable_cores() // (max(workers, 1) * (self.nprocs or 1)))
