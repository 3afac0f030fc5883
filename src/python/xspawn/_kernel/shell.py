"""The kernel's IPython shell. Read against IPython 9."""

import asyncio
import contextlib
import os
import sys
from types import TracebackType
from typing import TYPE_CHECKING

from IPython.core import page
from IPython.core.autocall import ZMQExitAutocall
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from traitlets import Any as AnyTrait
from traitlets import Instance, Type, default

from xspawn import _core
from xspawn._base import roles
from xspawn._kernel import magics
from xspawn._kernel.display import Displays, Results
from xspawn._kernel.host import Message
from xspawn._kernel.interrupts import interruptible, shielded
from xspawn._workers import traces

if TYPE_CHECKING:
    from xspawn._kernel.requests import Kernel

# These backends draw in the notebook, and need no event loop but the kernel's.
_NO_TOOLKIT = (None, "inline", "widget", "ipympl", "notebook", "nbagg", "webagg", "asyncio")
_ExcInfo = tuple[type[BaseException], BaseException, TracebackType | None]


def describe(error: BaseException, lines: list[str]) -> Message:
    """Return the content of an `error` message, given the lines of the traceback."""
    try:
        text = str(error)
    except Exception:
        text = "<its __str__ failed>"
    return {"ename": type(error).__name__, "evalue": text, "traceback": lines}


def _involves_group(error: BaseException | None) -> bool:
    """Tell whether the error, or one in whose handling it was raised, is an exception group."""
    while error is not None and not isinstance(error, BaseExceptionGroup):
        error = error.__context__
    return error is not None


class ZMQInteractiveShell(InteractiveShell):  # type: ignore[misc]
    """The kernel's shell.

    It has the name of ipykernel's, by which libraries and configuration files know a notebook.
    """

    kernel: "Kernel" = AnyTrait()  # type: ignore[assignment]
    display_pub_class = Type(Displays)
    displayhook_class = Type(Results)
    exiter = Instance(ZMQExitAutocall)
    keepkernel_on_exit = False

    @default("exiter")
    def _make_exiter(self) -> ZMQExitAutocall:
        return ZMQExitAutocall(self)

    def init_environment(self) -> None:
        # Notebooks show colours, and have no keys with which to leave a pager.
        os.environ.update(TERM="xterm-color", PAGER="cat", GIT_PAGER="cat")
        os.environ.update(CLICOLOR="1", CLICOLOR_FORCE="1", FORCE_COLOR="1")

    def init_virtualenv(self) -> None:
        """Do nothing: the kernel uses the environment that it is installed in."""

    def init_hooks(self) -> None:
        super().init_hooks()
        self.set_hook("show_in_pager", page.as_hook(self._page), 99)

    def init_magics(self) -> None:
        super().init_magics()
        magics.register(self)
        # IPython loads magics on first use, and loses them for good if that is interrupted.
        if load := getattr(self.magics_manager, "load_lazy", None):
            self.magics_manager.load_lazy = self.kernel.interrupts.postponed_in(load)

    def _page(self, text: str | Message, start: int = 0, *ignored: object, **_: object) -> None:
        data = text if isinstance(text, dict) else {"text/plain": text}
        self.payload_manager.write_payload({"source": "page", "data": data, "start": max(start, 0)})

    def set_next_input(self, text: str, replace: bool = False) -> None:
        self.payload_manager.write_payload(
            {"source": "set_next_input", "text": text, "replace": replace}
        )

    def ask_exit(self) -> None:
        self.exit_now = not self.keepkernel_on_exit
        self.payload_manager.write_payload({"source": "ask_exit", "keepkernel": not self.exit_now})

    def enable_gui(self, gui: str | None = None) -> None:
        hook = None
        if gui not in _NO_TOOLKIT:
            from IPython.terminal import pt_inputhooks

            try:
                gui, hook = pt_inputhooks.get_inputhook_name_and_func(gui)
            except pt_inputhooks.UnknownBackend as error:
                raise UsageError(str(error)) from None
        self.kernel.loop.share_with(hook)
        self.active_eventloop = gui

    def get_parent(self) -> Message:
        return self.kernel.output.request.message

    parent_header = property(get_parent)

    def set_parent(self, parent: Message) -> None:
        """Send the calling thread's output where that of the request `parent` goes."""
        self.kernel.output.set_parent(parent)

    @interruptible
    async def run_code(self, *args: object, **kwargs: object) -> object:
        self.kernel.interrupts.raise_waiting()
        return await super().run_code(*args, **kwargs)

    def _tee(self, channel: str) -> object:
        """Let IPython record a stream only if it can patch that stream.

        Otherwise no cell could run, not even one that puts the stream right.
        """
        stream = getattr(sys, channel, None)
        can_patch = hasattr(stream, "write") and hasattr(stream, "__dict__")
        return super()._tee(channel) if can_patch else contextlib.nullcontext()

    def as_seen(self, error: BaseException) -> BaseException:
        """Return the error to show: KeyboardInterrupt, if the button has cancelled the cell."""
        if isinstance(error, asyncio.CancelledError) and self.kernel.interrupts.pressed:
            return KeyboardInterrupt().with_traceback(error.__traceback__)
        return error

    @shielded
    def showtraceback(
        self, exc_tuple: _ExcInfo | None = None, *args: object, **kwargs: object
    ) -> None:
        error = exc_tuple[1] if exc_tuple else sys.exception()
        if isinstance(error, SystemExit) and not roles.is_host():
            self.kernel.leave_fork(error)
        if error is not None and (seen := self.as_seen(error)) is not error:
            exc_tuple = type(seen), seen, seen.__traceback__
        elif error is not None and _involves_group(error):
            # IPython would print a group as plain text, which front ends do not take for an error.
            self._get_exc_info(exc_tuple)  # This stores the error for %debug and %tb.
            trace = traces.trace_of(error)
            if trace["frames"] and trace["frames"][0]["function"] == "run_code":
                del trace["frames"][0]
            self._showtraceback(type(error), error, [_core.render_trace(trace)])
            self.debugger()
            return
        super().showtraceback(exc_tuple, *args, **kwargs)

    @interruptible
    def debugger(self, *args: object, **kwargs: object) -> None:
        super().debugger(*args, **kwargs)

    def _showtraceback(self, etype: type, evalue: BaseException, stb: list[str]) -> None:
        self.kernel.show_error({**describe(evalue, stb), "ename": etype.__name__})
