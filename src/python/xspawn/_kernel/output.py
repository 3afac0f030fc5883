"""Deciding which request a piece of output belongs to, and sending it there.

An asyncio task belongs to the request that made it, and so does a thread that the user's code
starts. A library's threads serve one cell after another, so they belong to the latest request, as
does whatever writes to descriptors 1 and 2.
"""

import contextvars
import functools
import sys
import threading
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from xspawn._base import imports, roles
from xspawn._base.batch_runs import is_batch_cell
from xspawn._base.json_text import as_json
from xspawn._kernel.host import Host, Message
from xspawn._workers import comms, displays, streams

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


class Request:
    """A front end's request, as the parent of output."""

    def __init__(self, message: Message) -> None:
        self.message = message
        self.parent = as_json(message.get("header", {}))
        # A front end that takes no input is a batch runner, which drops an ended cell's output.
        self.is_live = message.get("content", {}).get("allow_stdin", True)
        self.is_batch = is_batch_cell(message)


class Output:
    """The router of the kernel's output. Making one patches the streams and `Thread.start`."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._own: contextvars.ContextVar[Request | None] = contextvars.ContextVar(
            "xspawn.request", default=None
        )
        self._of_thread: WeakKeyDictionary[threading.Thread, Request] = WeakKeyDictionary()
        self.piped = Request({})  # Output on descriptors 1 and 2 belongs to this request.
        self._streams: dict[str, Any] = {"stdout": sys.stdout, "stderr": sys.stderr}
        for name, stream in self._streams.items():
            stream.write = self._writer(name, stream.write)
            # ipykernel's streams have these two, and recipes for threads' output use them.
            stream.set_parent = self.set_parent
            stream.parent_header = {}
        self._track_threads()

    @property
    def request(self) -> Request:
        """The request that the calling task or thread belongs to."""
        own = self._own.get()
        if own is None and self._of_thread:
            own = self._of_thread.get(threading.current_thread())
        return own or self.piped

    def adopt(self, request: Request) -> None:
        """Give the calling task's or thread's output to this request."""
        self._own.set(request)

    def set_parent(self, parent: Message) -> None:
        """Adopt a request that is given as its message or its header, as ipykernel takes it."""
        message = parent if "header" in parent else {"header": parent}
        is_piped = message["header"] == self.piped.message.get("header")
        self.adopt(self.piped if is_piped else Request(message))

    def route(self, request: Request) -> None:
        """Adopt a request, and give it descriptors 1 and 2 too."""
        streams.flush()
        self.adopt(request)
        self._host.route(request.parent, request.is_batch)
        self.piped = request
        for stream in self._streams.values():
            stream.parent_header = request.message.get("header", {})

    def _writer(self, name: str, to_pipe: Callable[[str], int]) -> Callable[[str], int]:
        """Return a stream's `write`, which bypasses the pipe for any request but the pipe's."""

        def write(text: str) -> int:
            request, role = self.request, roles.current
            if role.opened_workspace and isinstance(role, roles.Host):
                # The cell may have a worker's result before the relay has that worker's output.
                role.loop.read_workers()
            if request is self.piped or not roles.is_host() or not isinstance(text, str):
                return to_pipe(text)
            self._host.write(request.parent, name, text.encode(errors="backslashreplace"))
            return len(text)

        return write

    def _track_threads(self) -> None:
        """Make each thread that the user's code starts belong to the request that starts it."""
        plain_start = threading.Thread.start

        @functools.wraps(plain_start)
        def start(thread: threading.Thread) -> None:
            request = self.request
            starter = sys._getframe(1).f_globals.get("__name__", "")
            is_users = not imports.is_installed(starter)
            if request.message and request.is_live and is_users and thread.ident is None:
                self._of_thread[thread] = request
            plain_start(thread)

        threading.Thread.start = start  # type: ignore[method-assign, assignment]

    def publish(
        self,
        kind: str,
        content: Message,
        metadata: Message | None = None,
        buffers: "Sequence[ReadableBuffer] | None" = None,
    ) -> None:
        """Send an IOPub message for the caller's request."""
        if roles.is_host():
            streams.flush()
            copies = [memoryview(buffer).tobytes() for buffer in buffers or ()]
            parts = as_json(content), as_json(metadata or {}), copies
            self._host.publish(self.request.parent, kind, *parts)
        # A fork must not touch the sockets. The relay takes its displays, as it does a worker's.
        elif kind.endswith(("display_data", "clear_output")):
            displays.relayed.send(kind, content)
        elif kind.startswith("comm_"):
            keys = dict(content)
            comm = types.SimpleNamespace(comm_id=keys.pop("comm_id"))
            comms.publish(comm, kind, metadata=metadata, buffers=list(buffers or ()), **keys)
        elif kind == "error":
            print(*content["traceback"], sep="\n", file=sys.stderr)
