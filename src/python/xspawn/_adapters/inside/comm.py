"""comm, in a worker: ipywidgets draws through it. Read against comm 0.2."""

from typing import Any

from xspawn._adapters.seams import needs
from xspawn._base.patching import assign
from xspawn._workers import comms


@needs("create_comm")
def adapt(comm: Any) -> None:
    assign(comm, "create_comm", comms.comm_class())
