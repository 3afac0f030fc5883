"""Comms, which carry widgets: the `comm` package, connected to this kernel.

Read against comm 0.2 and ipykernel 7.4.
"""

import functools
import importlib
import importlib.util
import sys
from typing import Any

from xspawn._base import imports
from xspawn._kernel.host import Message
from xspawn._kernel.output import Output


class Comms:
    def __init__(self, output: Output, kernel: object) -> None:
        self._output = output
        self._kernel = kernel
        imports.when_imported("comm", self._connect)
        imports.when_imported("ipykernel.comm.comm", self._connect_ipykernels)
        imports.when_imported("ipykernel.ipkernel", self._take_back)

    @functools.cached_property
    def manager(self) -> Any:
        return importlib.import_module("comm.base_comm").CommManager()

    def _publisher(self) -> Any:
        def publish_msg(
            comm: Any,
            msg_type: str,
            data: Message | None = None,
            metadata: Message | None = None,
            buffers: list[Any] | None = None,
            **keys: object,
        ) -> None:
            content = {"data": {} if data is None else data, "comm_id": comm.comm_id, **keys}
            self._output.publish(msg_type, content, metadata, buffers)

        return publish_msg

    @functools.cached_property
    def _comm_class(self) -> type:
        base = importlib.import_module("comm.base_comm").BaseComm
        return type("Comm", (base,), {"kernel": self._kernel, "publish_msg": self._publisher()})

    def _connect(self, comm: Any) -> None:
        comm.create_comm = self._comm_class
        comm.get_comm_manager = lambda: self.manager

    def _connect_ipykernels(self, module: Any) -> None:
        """Older libraries make ipykernel's comms, which would send nothing."""
        module.BaseComm.publish_msg = self._publisher()

    def _take_back(self, ipkernel: object) -> None:
        """Importing that module points `comm` at ipykernel."""
        self._connect(sys.modules["comm"])

    def receive(self, message: Message) -> None:
        if importlib.util.find_spec("comm"):
            getattr(self.manager, message["msg_type"])(None, None, message)
        elif message["msg_type"] == "comm_open":
            closing = {"comm_id": message["content"]["comm_id"], "data": {}}
            self._output.publish("comm_close", closing)

    def describe(self, target: str | None) -> Message:
        comms = dict(self.manager.comms) if "comm" in sys.modules else {}
        return {
            comm_id: {"target_name": comm.target_name}
            for comm_id, comm in comms.items()
            if target in (None, comm.target_name)
        }
