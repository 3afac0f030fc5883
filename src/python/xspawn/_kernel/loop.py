"""The kernel's asyncio loop. It runs while the kernel is idle, and under a cell that awaits.

Under an ordinary cell it only poses as running; see running_loop.py.
"""

import asyncio
import contextlib
import contextvars
import selectors
import types
from collections.abc import Callable, Coroutine, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from xspawn._kernel.running_loop import Pose

if TYPE_CHECKING:
    from prompt_toolkit.eventloop.inputhook import InputHookContext

# Between two queued cells, the loop goes round at least this often, as ipykernel's does.
_ROUNDS_BETWEEN_CELLS = 4
_GuiHook = Callable[["InputHookContext"], None]


class _Watched(NamedTuple):
    fd: int
    on_readable: Callable[[], None]


class _Selector(selectors.DefaultSelector):
    """A selector that lets a GUI toolkit handle its events while the loop waits."""

    _with_gui: selectors.BaseSelector | None = None

    def share_with(self, hook: _GuiHook | None) -> None:
        if self._with_gui:
            self._with_gui.close()
        self._with_gui = None
        if hook:
            from prompt_toolkit.eventloop.inputhook import InputHookSelector

            plain: Any = types.SimpleNamespace(select=super().select, close=lambda: None)
            self._with_gui = InputHookSelector(plain, hook)

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        gui = self._with_gui
        return gui.select(timeout) if gui and timeout != 0 else super().select(timeout)


def _run_until(signal: asyncio.Future[None]) -> None:
    """Run the future's loop until that is done, or until the user's code stops the loop.

    The kernel never calls `stop` itself. Under nest_asyncio a task may be running the loop again
    from inside, and that inner run is the one that would end.
    """
    loop = signal.get_loop()
    try:
        loop.run_until_complete(signal)
    except RuntimeError:
        # A loop that is neither closed nor running has only been stopped.
        if loop.is_closed() or loop.is_running():
            raise


def _run_in_background_until(signal: asyncio.Future[None]) -> None:
    # These exceptions have ended the task that raised them, and must not end the kernel.
    with contextlib.suppress(KeyboardInterrupt, SystemExit):
        _run_until(signal)


class Loop:
    """The owner of the kernel's event loop. IPython calls it as its loop runner."""

    def __init__(self) -> None:
        self._gui_hook: _GuiHook | None = None
        self.cell: asyncio.Task[object] | None = None  # The running cell, if it awaits.
        self.pose = Pose()
        self._watched: _Watched | None = None
        self._renew()

    def _renew(self) -> None:
        self._selector = _Selector()
        self._selector.share_with(self._gui_hook)
        self._loop = asyncio.SelectorEventLoop(self._selector)

    @property
    def current(self) -> asyncio.AbstractEventLoop:
        return self._loop

    def prepare(self) -> asyncio.AbstractEventLoop:
        """Return a usable loop, and make it the main thread's.

        A cell may have unset or closed the earlier loop, or given it to a thread.
        """
        is_elsewhere = self._loop.is_running() and asyncio._get_running_loop() is not self._loop
        if self._loop.is_closed() or is_elsewhere:
            self._renew()
        asyncio.set_event_loop(self._loop)
        return self._loop

    def share_with(self, gui_hook: _GuiHook | None) -> None:
        self._gui_hook = gui_hook
        self._selector.share_with(gui_hook)

    def soon(self, callback: Callable[[], object]) -> None:
        """Schedule a call on the loop. This is safe in a signal handler."""
        with contextlib.suppress(RuntimeError):  # The loop is closed.
            self._loop.call_soon_threadsafe(callback)

    def watch_during_cells(self, fd: int, on_readable: Callable[[], None]) -> None:
        """While a cell awaits, call a function at its start and whenever `fd` is readable."""
        self._watched = _Watched(fd, on_readable)

    def run_until_readable(self, fds: Sequence[int]) -> None:
        loop = self.prepare()
        readable: asyncio.Future[None] = loop.create_future()

        def stop_watching() -> None:
            for fd in fds:
                loop.remove_reader(fd)

        def on_readable() -> None:
            stop_watching()
            readable.set_result(None)

        for fd in fds:
            loop.add_reader(fd, on_readable)
        try:
            _run_in_background_until(readable)
        finally:
            stop_watching()

    def run_ready_tasks(self) -> None:
        """Give tasks a turn, although another request may be waiting already."""
        loop = self.prepare()
        turn_over: asyncio.Future[None] = loop.create_future()

        def count_down(rounds: int) -> None:
            if rounds > 1:
                loop.call_soon(count_down, rounds - 1)
            else:
                turn_over.set_result(None)

        loop.call_soon(count_down, _ROUNDS_BETWEEN_CELLS)
        _run_in_background_until(turn_over)

    @contextlib.contextmanager
    def _watching(self, loop: asyncio.AbstractEventLoop) -> Iterator[None]:
        """Watch the descriptor from `watch_during_cells` within this block."""
        if self._watched is None:  # The cell belongs to a startup file.
            yield
            return
        fd, on_readable = self._watched
        # The descriptor tells only of what comes after a read that found nothing.
        first_read = loop.call_soon(on_readable)
        loop.add_reader(fd, on_readable)
        try:
            yield
        finally:
            first_read.cancel()
            loop.remove_reader(fd)

    def __call__(self, cell: Coroutine[object, object, object]) -> object:
        """Run a cell that awaits. Its task never outlives the call."""
        with self.pose.put_aside():
            return self._run_cell(cell)

    def _run_cell(self, cell: Coroutine[object, object, object]) -> object:
        loop = self.prepare()
        if loop.is_running():
            cell.close()
            raise RuntimeError("a cell that awaits cannot run another such cell")
        context = contextvars.copy_context()
        task = loop.create_task(cell, context=context)
        self.cell = task
        ended: asyncio.Future[None] = loop.create_future()
        task.add_done_callback(lambda _: ended.set_result(None))
        try:
            with self._watching(loop):
                while not task.done():
                    try:
                        _run_until(ended)
                    except KeyboardInterrupt:
                        task.cancel()
                    except SystemExit:
                        # Another task has exited. Whoever awaits that task gets the exception.
                        pass
        finally:
            self.cell = None
        # Context variables must last into the next cell. numpy's print options and decimal's
        # precision are two of them.
        for variable, value in context.items():
            variable.set(value)
        return task.result()

    def __str__(self) -> str:
        return "asyncio"
