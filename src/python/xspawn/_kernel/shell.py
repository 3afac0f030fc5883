"""The kernel's IPython shell. Read against IPython 9."""

import asyncio
import contextlib
import os
import sys
from typing import TYPE_CHECKING, Any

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

# These draw in the notebook, and need no loop but the kernel's.
_NO_TOOLKIT = (None, "inline", "widget", "ipympl", "notebook", "nbagg", "webagg", "asyncio")


def describe(error: BaseException, lines: list[str]) -> Message:
    try:
        text = str(error)
    except Exception:
        text = "<its __str__ failed>"
    return {"ename": type(error).__name__, "evalue": text, "traceback": lines}


def _involves_group(error: BaseException | None) -> bool:
    while error is not None and not isinstance(error, BaseExceptionGroup):
        error = error.__context__
    return error is not None


class ZMQInteractiveShell(InteractiveShell):  # type: ignore[misc]
    """Libraries know a notebook by this name, and so do configuration files."""

    kernel: "Kernel" = AnyTrait()  # type: ignore[assignment]
    display_pub_class = Type(Displays)
    displayhook_class = Type(Results)
    exiter = Instance(ZMQExitAutocall)
    keepkernel_on_exit = False

    @default("exiter")
    def _make_exiter(self) -> Any:
        return ZMQExitAutocall(self)

    def init_environment(self) -> None:
        # Notebooks show colours, and have no keys with which to leave a pager.
        os.environ.update(TERM="xterm-color", PAGER="cat", GIT_PAGER="cat")
        os.environ.update(CLICOLOR="1", CLICOLOR_FORCE="1", FORCE_COLOR="1")

    def init_virtualenv(self) -> None:
        """The kernel's environment is the one it is installed in, whichever is active."""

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
    async def run_code(self, *args: Any, **kwargs: Any) -> Any:
        self.kernel.interrupts.raise_waiting()
        return await super().run_code(*args, **kwargs)

    def _tee(self, channel: str) -> Any:
        """With a stream that IPython cannot patch, no cell could run, not even to put it right."""
        stream = getattr(sys, channel, None)
        can_patch = hasattr(stream, "write") and hasattr(stream, "__dict__")
        return super()._tee(channel) if can_patch else contextlib.nullcontext()

    def as_seen(self, error: BaseException) -> BaseException:
        """A cell that awaits is stopped by cancelling it, but what happened was an interrupt."""
        if isinstance(error, asyncio.CancelledError) and self.kernel.interrupts.pressed:
            return KeyboardInterrupt().with_traceback(error.__traceback__)
        return error

    @shielded
    def showtraceback(self, exc_tuple: Any = None, *args: Any, **kwargs: Any) -> None:
        error = exc_tuple[1] if exc_tuple else sys.exception()
        if isinstance(error, SystemExit) and not roles.is_host():
            self.kernel.leave_fork(error)
        if error is not None and (seen := self.as_seen(error)) is not error:
            exc_tuple = type(seen), seen, seen.__traceback__
        elif error is not None and _involves_group(error):
            # IPython would print it as plain text, which front ends do not take for an error.
            self._get_exc_info(exc_tuple)  # For %debug and %tb.
            trace = traces.trace_of(error)
            if trace["frames"] and trace["frames"][0]["function"] == "run_code":
                del trace["frames"][0]
            self._showtraceback(type(error), error, [_core.render_trace(trace)])
            self.debugger()
            return
        super().showtraceback(exc_tuple, *args, **kwargs)

    @interruptible
    def debugger(self, *args: Any, **kwargs: Any) -> None:
        super().debugger(*args, **kwargs)

    def _showtraceback(self, etype: type, evalue: BaseException, stb: list[str]) -> None:
        self.kernel.show_error({**describe(evalue, stb), "ename": etype.__name__})
