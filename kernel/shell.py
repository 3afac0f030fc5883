"""The kernel's IPython shell; interpreter.cpp drives it. It is installed as xspawn._shell.

Read against xeus-python-shell 0.6 and IPython 9.
"""

import builtins
import faulthandler
import getpass
import json
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Any

from IPython.core.error import StdinNotImplementedError
from xeus_python_shell.compiler import XCachingCompiler
from xeus_python_shell.display import XDisplayHook, XDisplayPublisher
from xeus_python_shell.shell import XPythonShell, XPythonShellApp

from xspawn import _core
from xspawn._context import here
from xspawn._notebook.session import Session
from xspawn._workers import streams, traces


def _as_json(value: object) -> str:
    return json.dumps(value, default=str, ensure_ascii=False).encode(errors="replace").decode()


class _DisplayPublisher(XDisplayPublisher):  # type: ignore[misc]
    def publish(self, *args: Any, **kwargs: Any) -> None:
        streams.flush()
        super().publish(*args, **kwargs)


class Shell(XPythonShell):  # type: ignore[misc]
    _in_request = False
    _in_cell_code = False
    _interrupt_waits = False
    _allow_stdin = False
    _silent = False
    _shown: dict[str, Any] | None = None

    def connect(
        self,
        hub: object,
        log: int,
        publish_error: Callable[[str], None],
        read_input: Callable[[str, bool], str | None],
    ) -> None:
        self._publish_error, self._read_input = publish_error, read_input
        self._session = Session(self, _core.Hub(hub))
        streams.connect()
        faulthandler.enable(log)
        signal.signal(signal.SIGINT, self._on_interrupt)
        builtins.input = lambda prompt="": self._ask(prompt, password=False)
        getpass.getpass = lambda prompt="Password: ", stream=None: self._ask(prompt, password=True)

    def _ask(self, prompt: object, password: bool) -> str:
        if not self._allow_stdin or here.hub is None:
            raise StdinNotImplementedError("this front end does not support input requests")
        streams.flush()
        answer = None
        while answer is None:  # A signal whose handler did not raise ends the wait too.
            answer = self._read_input(str(prompt), password)
        if answer == "\x04":
            raise EOFError
        return answer

    def _on_interrupt(self, signum: int, frame: object) -> None:
        # Between a cell's statements it waits for the next one. A second press does not wait.
        if self._in_cell_code or (self._in_request and self._interrupt_waits):
            self._interrupt_waits = False
            self._session.interrupt()
            raise KeyboardInterrupt
        self._interrupt_waits = self._in_request

    async def run_code(self, *args: Any, **kwargs: Any) -> Any:
        outer, self._in_cell_code = self._in_cell_code, True
        try:
            if self._interrupt_waits:
                self._on_interrupt(signal.SIGINT, None)
            return await super().run_code(*args, **kwargs)
        finally:
            self._in_cell_code = outer

    def _showtraceback(self, etype: type, evalue: BaseException, stb: list[str]) -> None:
        self._shown = {
            "ename": etype.__name__,
            "evalue": traces.message_of(evalue),
            "traceback": stb,
        }
        self.last_error = [
            etype.__name__,
            self._shown["evalue"],
            stb,
        ]  # For the debugger's requests.
        streams.flush()
        if self._in_request and not self._silent and here.hub:
            self._publish_error(_as_json(self._shown))

    def showtraceback(self, exc_tuple: Any = None, *args: Any, **kwargs: Any) -> None:
        error = exc_tuple[1] if exc_tuple else sys.exception()
        if isinstance(error, BaseExceptionGroup):
            # IPython would print it as plain text, which front ends do not take for an error.
            trace = traces.trace_of(error)
            del trace["frames"][:1]
            self._showtraceback(type(error), error, [_core.render_trace(trace)])
        else:
            super().showtraceback(exc_tuple, *args, **kwargs)

    def ask_exit(self) -> None:
        self.payload_manager.write_payload({"source": "ask_exit", "keepkernel": False})

    def set_next_input(self, text: str, replace: bool = False) -> None:
        self.payload_manager.write_payload(
            {"source": "set_next_input", "text": text, "replace": replace}
        )

    def execute(
        self, code: str, silent: bool, store_history: bool, allow_stdin: bool, expressions: str
    ) -> str:
        """Run a cell, and return the content of its reply as JSON."""
        self._silent, self._allow_stdin, self._shown = silent, allow_stdin, None
        self._interrupt_waits, self._in_request = False, True
        try:
            result = self.run_cell(code, store_history=store_history, silent=silent)
        finally:
            self._in_request = self._in_cell_code = False
            self._session.after_request()
            streams.flush()
        reply: dict[str, Any] = {"status": "ok", "user_expressions": {}}
        if result.success:
            reply["user_expressions"] = self.user_expressions(json.loads(expressions) or {})
        else:
            error = (
                result.error_in_exec
                if result.error_before_exec is None
                else result.error_before_exec
            )
            reply["status"] = "error"
            reply["traceback"] = (
                self._shown["traceback"] if self._shown else traceback.format_exception_only(error)
            )
            reply.update(ename=type(error).__name__, evalue=traces.message_of(error))
        reply["payload"] = self.payload_manager.read_payload()
        self.payload_manager.clear_payload()
        return _as_json(reply)


class KernelApp(XPythonShellApp):  # type: ignore[misc]
    def init_shell(self, use_jedi: bool = False) -> None:
        streams.install()
        self.shell = Shell.instance(
            use_jedi,
            parent=self,
            display_pub_class=_DisplayPublisher,
            displayhook_class=XDisplayHook,
            compiler_class=XCachingCompiler,
            user_ns=self.user_ns,
        )
