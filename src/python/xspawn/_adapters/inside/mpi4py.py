"""The mpi4py adapter for ranks, which checks that MPI's world is the launch's."""

import os
from types import ModuleType

from xspawn._adapters.seams import needs
from xspawn._base import notices, roles

_CURES = {
    "mpi": "mpiexec and mpi4py belong to different MPI libraries; get both from one source.",
    "slurm": 'Name the way that Slurm starts this MPI: engine_args=["--mpi=pmi2"], or pmix.',
}


@needs("Is_initialized COMM_WORLD")
def check_world(mpi: ModuleType) -> None:
    """Raise or warn if the world has another size, rather than let each rank compute alone."""
    wanted = int(os.environ["WORLD_SIZE"])
    if not mpi.Is_initialized() or (size := mpi.COMM_WORLD.Get_size()) == wanted:
        return
    text = f"MPI's world has the size {size}, but {wanted} ranks were launched. "
    if isinstance(roles.current, roles.Rank) and roles.current.engine in _CURES:
        raise RuntimeError(text + _CURES[roles.current.engine])
    cure = 'To use MPI, launch with engine="mpi".'
    notices.warn_once(f"mpi world {roles.current.cell}", text + cure)
