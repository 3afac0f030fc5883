"""Comms, which carry widgets: the `comm` package, connected to this kernel.

Read against comm 0.2 and ipykernel 7.4.
"""

import contextlib
import functools
import importlib
import importlib.util
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from xspawn._base import imports, roles
from xspawn._kernel.host import Message
from xspawn._kernel.output import Output
from xspawn._workers import inboxes

# Between two looks for the messages of workers' widgets, once there are any, and until then.
_SECONDS_IN_USE, _SECONDS_UNUSED = 0.03, 0.25


class Comms:
    def __init__(self, output: Output, kernel: object, is_awaiting: Callable[[], bool]) -> None:
        """While a cell `is_awaiting`, the event loop takes all comm messages."""
        self._is_awaiting = is_awaiting
        self._pass_waiting: Callable[[], None] = lambda: None
        # The shell's socket is the main thread's, except while that runs a cell.
        self._socket_is_lent = False
        self._socket_lock = threading.Lock()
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

    def pass_to_workers_by(self, pass_waiting: Callable[[], None]) -> None:
        """`pass_waiting` forwards those of the shell's waiting messages that are for workers."""
        self._pass_waiting = pass_waiting
        imports.when_imported("xspawn._workers.popen", self._await_first_worker, key=self)

    def _await_first_worker(self, popen: Any) -> None:
        thread = threading.Thread(target=self._pass_meanwhile, name="xspawn-widgets", daemon=True)

        def start() -> None:
            if thread.ident is None and roles.is_host():
                thread.start()

        popen.on_start.append(start)

    def _pass_meanwhile(self) -> None:
        """A cell that waits for its ranks would else keep their widgets' messages from them."""
        pause = threading.Event()  # A cell may have patched time.sleep.
        while not pause.wait(_SECONDS_IN_USE if inboxes.are_in_use() else _SECONDS_UNUSED):
            with self._socket_lock:
                if self._socket_is_lent and inboxes.are_in_use() and not self._is_awaiting():
                    self._pass_waiting()

    @contextlib.contextmanager
    def passing_to_workers(self) -> Iterator[None]:
        """Wrap the run of a cell."""
        self._socket_is_lent = True
        try:
            yield
        finally:
            if roles.is_host():
                with self._socket_lock:
                    self._socket_is_lent = False

    def receive(self, message: Message) -> None:
        if inboxes.forward(message):
            return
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
