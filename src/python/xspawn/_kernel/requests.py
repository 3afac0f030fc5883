"""The handlers of the requests that need live objects.

For each request, kernel/interpreter.cpp calls `begin`, then `execute` or `answer`, then `end`.
"""

import contextvars
import importlib
import inspect
import json
import os
import signal
import sys
import threading
import traceback
from collections.abc import Sequence
from typing import NoReturn

from xspawn._base import roles
from xspawn._base.json_text import as_json
from xspawn._kernel import queries
from xspawn._kernel.comms import Comms
from xspawn._kernel.debugging import Debugging
from xspawn._kernel.host import Host, Message
from xspawn._kernel.interrupts import Interrupts, interruptible
from xspawn._kernel.loop import Loop
from xspawn._kernel.output import Output, Request
from xspawn._kernel.prompts import Prompts
from xspawn._kernel.shell import ZMQInteractiveShell, describe
from xspawn._notebook.session import Session
from xspawn._workers import inboxes, streams

# Jupyter sends SIGTERM after 2.5 s, and exit handlers need some of that.
_SECONDS_FOR_THREADS = 1.5


def _request_from(text: str, buffers: Sequence[bytes]) -> Request:
    message = json.loads(text)
    header = message["header"]
    message.update(msg_id=header.get("msg_id"), msg_type=header["msg_type"])
    return Request({**message, "buffers": [memoryview(each) for each in buffers]})


class Kernel:
    """The Python side of the kernel. Libraries see it as `get_ipython().kernel`."""

    shell: ZMQInteractiveShell
    debugging: Debugging

    def __init__(self, host: Host) -> None:
        self.output = Output(host)
        self._breakpoints_file = host.breakpoints_file
        self.loop = Loop()
        self.interrupts = Interrupts(self.loop, lambda: self.output.request is self._request)
        self._prompts = Prompts(host)
        self.comms = Comms(self.output, self, lambda: self.loop.cell is not None)
        self._request: Request | None = None
        self._latest_cell = self.output.piped
        self._silent = False
        self._shown: Message | None = None  # The error that the running cell has shown last.
        self._failed_result: Message | None = None  # An error in formatting the cell's result.

    def attach(self, shell: ZMQInteractiveShell, role: roles.Notebook) -> None:
        """Finish the set-up, once the shell exists."""
        self.shell = shell
        self.debugging = Debugging(shell)  # The debugger's event hook must be the first.
        self._session = Session(shell, role, self._breakpoints_file)
        shell.loop_runner_map = {**shell.loop_runner_map, "asyncio": (self.loop, True)}
        if str(shell.loop_runner) == "asyncio":
            shell.loop_runner = self.loop
        self._session.warming.use_wait_for_first_cell(self.loop.prepare())
        self.loop.pose.install()
        self.debugging.note_kernels_modules()
        self._takes_cell_meta = "cell_meta" in inspect.signature(shell.run_cell).parameters
        self.interrupts.stop_workers = self._session.interrupt
        self.interrupts.reset(in_request=False)

    @property
    def comm_manager(self) -> object:
        return self.comms.manager

    @property
    def execution_count(self) -> int:
        return int(self.shell.execution_count)

    @property
    def io_loop(self) -> object:
        """The kernel's event loop in Tornado's wrapper, through which threads schedule calls."""
        tornado = importlib.import_module("tornado.platform.asyncio")
        loop = self.loop.current
        wrapper = tornado.IOLoop._ioloop_for_asyncio.get(loop)
        return wrapper or tornado.AsyncIOLoop(asyncio_loop=loop, make_current=False)

    def get_parent(self, channel: str | None = None) -> Message:
        return self.output.request.message

    _parent_header = property(get_parent)

    def do_shutdown(self, restart: bool = False) -> Message:
        """End the kernel after this request. A Jupyter server then starts a new one."""
        self.shell.exit_now = True
        return {"status": "ok", "restart": restart}

    def idle(self, fds: Sequence[int]) -> None:
        """Run the event loop until one of these descriptors is readable."""
        self.loop.run_until_readable(fds)

    def begin(self, text: str, buffers: Sequence[bytes]) -> None:
        self._request = _request_from(text, buffers)
        self.interrupts.reset(in_request=True)
        self.output.adopt(self._request)
        self.loop.pose.begin(self.loop.prepare())

    def end(self) -> None:
        self.interrupts.reset(in_request=False)
        self.loop.pose.end()
        self._request, self._silent, self._prompts.allowed = None, False, False
        self._session.after_request()
        # Threads and workers that go on belong to the latest cell, and not to a widget's message or
        # a silent request.
        if self.output.piped is not self._latest_cell:
            self.output.route(self._latest_cell)
        self.output.adopt(self._latest_cell)

    def show_error(self, error: Message) -> None:
        """Publish a traceback, and remember it for the reply if it is the running cell's."""
        request = self.output.request
        if not request.message:
            self.shell.log.error("%s", "\n".join(error["traceback"]))  # A startup file has failed.
            return
        if request is self._request and threading.current_thread() is threading.main_thread():
            self._shown = error
            if self.shell.displayhook.is_formatting:
                self._failed_result = error
        if not (self._silent and request is self._request):
            self.output.publish("error", error)

    def execute(
        self, code: str, silent: bool, store_history: bool, allow_stdin: bool, expressions: str
    ) -> str:
        """Run a cell, and return the content of its reply."""
        assert self._request is not None
        self._shown = self._failed_result = None
        if not silent:
            self._latest_cell = self._request
        self._silent, self._prompts.allowed = silent, allow_stdin
        self.output.route(self._request)
        metadata = self._request.message["metadata"]
        options = {"cell_id": metadata.get("cellId")}
        if self._takes_cell_meta:
            options["cell_meta"] = metadata
        with self.comms.passing_to_workers():
            result = self.shell.run_cell(code, store_history, silent, **options)
        error = result.error_before_exec
        if error is None:
            error = result.error_in_exec
        if not roles.is_host():
            self.leave_fork(SystemExit(int(error is not None)))
        failure = self._failed_result if error is None else self._describe_failure(error)
        reply: Message
        wanted: Message
        if failure:
            reply, wanted = {"status": "error", **failure}, {}
        else:
            reply, wanted = {"status": "ok"}, json.loads(expressions) or {}
        reply["user_expressions"] = self._evaluate(wanted)
        reply["payload"] = self.shell.payload_manager.read_payload()
        self.shell.payload_manager.clear_payload()
        streams.flush()
        self.interrupts.take_signal_back()  # The front end sees the cell's end before `end` runs.
        return as_json(reply)

    @interruptible
    def _evaluate(self, expressions: Message) -> object:
        return self.shell.user_expressions(expressions)

    def _describe_failure(self, error: BaseException) -> Message:
        error = self.shell.as_seen(error)
        if self._shown:
            return describe(error, self._shown["traceback"])
        failure = describe(error, traceback.format_exception_only(error))
        # The interrupt has cut off the showing of its own traceback.
        if isinstance(error, KeyboardInterrupt):
            self.show_error(failure)
        return failure

    def leave_fork(self, leaving: SystemExit) -> NoReturn:
        """End the child of a cell's `os.fork()`, which has exited or run to the cell's end."""
        code = leaving.code or 0
        if not isinstance(code, int):
            print(code, file=sys.stderr)
        streams.flush()
        os._exit(code if isinstance(code, int) else 1)

    def answer(self) -> str:
        """Handle any other message, and return the content of its reply."""
        assert self._request is not None
        kind, content = self._request.message["msg_type"], self._request.message["content"]
        if kind == "comm_info_request":
            reply = {"comms": self.comms.describe(content.get("target_name"))}
        elif kind.endswith("_request"):
            reply = getattr(queries, kind.removesuffix("_request"))(self.shell, content)
        else:
            reply = {}
            self.output.route(self._request)
            self._receive(self._request.message)
        return as_json({"status": "ok", **reply})

    def receive_during_cell(self, text: str, buffers: Sequence[bytes]) -> None:
        """Handle a comm message while a cell runs. That cell keeps the output pipes."""
        request = _request_from(text, buffers)
        if inboxes.forward(request.message):
            return
        context = contextvars.copy_context()
        context.run(self.output.adopt, request)
        context.run(self._receive, request.message)

    def _receive(self, message: Message) -> None:
        try:
            self._call_back(message)
        except (KeyboardInterrupt, SystemExit):
            self.shell.showtraceback()
        streams.flush()

    @interruptible
    def _call_back(self, message: Message) -> None:
        self.comms.receive(message)

    def prepare_to_end(self) -> None:
        """Give the user's threads a moment to end, and then keep Python from waiting for them.

        Python would wait for them for ever, and only then run the exit handlers.
        """
        signal.signal(signal.SIGINT, signal.SIG_IGN)

        def end_threads() -> None:
            for stop_pools in reversed(threading._threading_atexits):  # type: ignore[attr-defined]
                stop_pools()
            for thread in threading.enumerate():
                if not thread.daemon and thread is not threading.main_thread():
                    thread.join()

        waiter = threading.Thread(target=end_threads, daemon=True)
        waiter.start()
        waiter.join(_SECONDS_FOR_THREADS)
        if waiter.is_alive():
            vars(threading)["_shutdown"] = lambda: None
