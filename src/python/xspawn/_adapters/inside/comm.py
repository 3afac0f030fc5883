"""The comm adapter for workers, through which ipywidgets draws. Read against comm 0.2."""

from types import ModuleType

from xspawn._adapters.seams import needs
from xspawn._base.patching import assign
from xspawn._workers import comms


@needs("create_comm")
def adapt(comm: ModuleType) -> None:
    assign(comm, "create_comm", comms.comm_class())
