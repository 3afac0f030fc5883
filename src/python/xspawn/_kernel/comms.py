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
from types import ModuleType
from typing import TYPE_CHECKING, Any

from xspawn._base import imports, roles
from xspawn._kernel.host import Message
from xspawn._kernel.output import Output
from xspawn._workers import inboxes

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer
    from comm.base_comm import BaseComm, CommManager

# These are the intervals between checks for messages to workers' widgets: the first applies once
# there are such widgets, and the second until then.
_SECONDS_IN_USE, _SECONDS_UNUSED = 0.03, 0.25


class Comms:
    """The kernel's comms, and the forwarding of messages to widgets that live in workers."""

    def __init__(self, output: Output, kernel: object, is_awaiting: Callable[[], bool]) -> None:
        """Hook the `comm` package, which need not be imported yet.

        `is_awaiting` tells whether the running cell awaits something. The event loop then takes all
        comm messages.
        """
        self._is_awaiting = is_awaiting
        self._pass_waiting: Callable[[], None] = lambda: None
        # The shell's socket belongs to the main thread, which lends it out while it runs a cell.
        self._socket_is_lent = False
        self._socket_lock = threading.Lock()
        self._output = output
        self._kernel = kernel
        imports.when_imported("comm", self._connect)
        imports.when_imported("ipykernel.comm.comm", self._connect_ipykernels)
        imports.when_imported("ipykernel.ipkernel", self._take_back)

    @functools.cached_property
    def manager(self) -> "CommManager":
        manager: CommManager = importlib.import_module("comm.base_comm").CommManager()
        return manager

    def _publisher(self) -> Callable[..., None]:
        """Return a `publish_msg` method for comm classes, which sends through this kernel."""

        def publish_msg(
            comm: "BaseComm",
            msg_type: str,
            data: Message | None = None,
            metadata: Message | None = None,
            buffers: "list[ReadableBuffer] | None" = None,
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

    def _connect_ipykernels(self, module: ModuleType) -> None:
        """Patch ipykernel's comms, which older libraries create and which would send nothing."""
        module.BaseComm.publish_msg = self._publisher()

    def _take_back(self, ipkernel: object) -> None:
        """Connect `comm` again, since importing `ipykernel.ipkernel` points it at ipykernel."""
        self._connect(sys.modules["comm"])

    def pass_to_workers_by(self, pass_waiting: Callable[[], None]) -> None:
        """Arrange for `pass_waiting` to be called from a thread, once a worker has started.

        That function forwards those of the shell's waiting messages that are for workers.
        """
        self._pass_waiting = pass_waiting
        imports.when_imported("xspawn._workers.popen", self._await_first_worker, key=self)

    def _await_first_worker(self, popen: ModuleType) -> None:
        thread = threading.Thread(target=self._pass_meanwhile, name="xspawn-widgets", daemon=True)
        once = threading.Lock()

        def start() -> None:
            if roles.is_host() and once.acquire(blocking=False):
                thread.start()

        popen.on_start.append(start)

    def _pass_meanwhile(self) -> None:
        """Forward messages to workers' widgets while a cell runs. This is a thread's main loop.

        Otherwise a cell that waits for its ranks would hold up the messages for their widgets.
        """
        pause = threading.Event()  # A cell may have patched time.sleep.
        while not pause.wait(_SECONDS_IN_USE if inboxes.are_in_use() else _SECONDS_UNUSED):
            with self._socket_lock:
                if self._socket_is_lent and inboxes.are_in_use() and not self._is_awaiting():
                    self._pass_waiting()

    @contextlib.contextmanager
    def passing_to_workers(self) -> Iterator[None]:
        """Lend the shell's socket to the forwarding thread while the block runs a cell."""
        self._socket_is_lent = True
        try:
            yield
        finally:
            if roles.is_host():
                with self._socket_lock:
                    self._socket_is_lent = False

    def receive(self, message: Message) -> None:
        """Deliver a comm message from the front end, to a worker or to this kernel's own comm."""
        if inboxes.forward(message):
            return
        if importlib.util.find_spec("comm"):
            getattr(self.manager, message["msg_type"])(None, None, message)
        elif message["msg_type"] == "comm_open":
            closing = {"comm_id": message["content"]["comm_id"], "data": {}}
            self._output.publish("comm_close", closing)

    def describe(self, target: str | None) -> Message:
        """Return the open comms for a comm_info_reply, all of them or those of one target."""
        comms = dict(self.manager.comms) if "comm" in sys.modules else {}
        return {
            comm_id: {"target_name": comm.target_name}
            for comm_id, comm in comms.items()
            if target in (None, comm.target_name)
        }
