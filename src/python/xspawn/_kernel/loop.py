"""The kernel's asyncio loop. It runs while the kernel is idle, and under a cell that awaits.

It does not run under an ordinary cell, so that `asyncio.run` works there as in a script.
"""

import asyncio
import contextlib
import contextvars
import functools
import selectors
import sys
import threading
import types
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from xspawn._base import roles


class _Selector(selectors.DefaultSelector):
    """Lets a GUI toolkit handle its events while the loop waits."""

    _with_gui: Any = None

    def share_with(self, hook: Callable[[Any], None] | None) -> None:
        if self._with_gui:
            self._with_gui.close()
        self._with_gui = None
        if hook:
            from prompt_toolkit.eventloop.inputhook import InputHookSelector

            plain: Any = types.SimpleNamespace(select=super().select, close=lambda: None)
            self._with_gui = InputHookSelector(plain, hook)

    def select(self, timeout: float | None = None) -> Any:
        gui = self._with_gui
        return gui.select(timeout) if gui and timeout != 0 else super().select(timeout)


class Loop:
    def __init__(self) -> None:
        self._gui_hook: Callable[[Any], None] | None = None
        self.cell: asyncio.Task[Any] | None = None  # The running cell, if it awaits.
        self._renew()

    def _renew(self) -> None:
        self._selector = _Selector()
        self._selector.share_with(self._gui_hook)
        self._loop = asyncio.SelectorEventLoop(self._selector)

    def prepare(self) -> asyncio.AbstractEventLoop:
        """Make it the main thread's. A cell may have unset or closed it, or given it a thread."""
        is_elsewhere = self._loop.is_running() and asyncio._get_running_loop() is not self._loop
        if self._loop.is_closed() or is_elsewhere:
            self._renew()
        asyncio.set_event_loop(self._loop)
        return self._loop

    def share_with(self, gui_hook: Callable[[Any], None] | None) -> None:
        self._gui_hook = gui_hook
        self._selector.share_with(gui_hook)

    def soon(self, callback: Callable[[], object]) -> None:
        """Safe in a signal handler."""
        with contextlib.suppress(RuntimeError):  # It is closed.
            self._loop.call_soon_threadsafe(callback)

    def run_until_readable(self, fds: Sequence[int]) -> None:
        loop = self.prepare()
        for fd in fds:
            loop.add_reader(fd, loop.stop)
        try:
            loop.run_forever()
        except (KeyboardInterrupt, SystemExit):
            pass  # It has ended the task that it was raised in.
        finally:
            for fd in fds:
                loop.remove_reader(fd)

    def __call__(self, cell: Coroutine[Any, Any, Any]) -> Any:
        """Run a cell that awaits. Its task never outlives the call."""
        loop = self.prepare()
        if loop.is_running():
            cell.close()
            raise RuntimeError("a cell that awaits cannot run another such cell")
        context = contextvars.copy_context()
        self.cell = task = loop.create_task(cell, context=context)
        task.add_done_callback(lambda _: loop.stop())
        try:
            while not task.done():
                try:
                    loop.run_forever()
                except KeyboardInterrupt:
                    task.cancel()
                except SystemExit:
                    pass  # Another task's, which whoever awaits that one gets.
        finally:
            self.cell = None
        # numpy's print options and decimal's precision, for two, must last into the next cell.
        for variable, value in context.items():
            variable.set(value)
        return task.result()

    def __str__(self) -> str:
        return "asyncio"

    def stand_in_for_running_loop(self, namespace: dict[str, Any]) -> None:
        """Notebooks written for ipykernel, whose loop always runs, start tasks from any cell."""
        create_task, get_running_loop = asyncio.create_task, asyncio.get_running_loop

        def is_missed() -> bool:
            on_main = threading.current_thread() is threading.main_thread()
            return on_main and roles.is_host() and asyncio._get_running_loop() is None

        @functools.wraps(create_task)
        def create(coro: Any, **options: Any) -> Any:
            return (self.prepare().create_task if is_missed() else create_task)(coro, **options)

        def get() -> asyncio.AbstractEventLoop:
            # Libraries ask in order to choose how to wait, and must be told the truth.
            if sys._getframe(1).f_globals is namespace and is_missed():
                return self.prepare()
            return get_running_loop()

        get.__module__, get.__doc__ = "asyncio", get_running_loop.__doc__
        get.__name__ = get.__qualname__ = "get_running_loop"
        vars(asyncio).update(create_task=create, get_running_loop=get)
        vars(asyncio.tasks).update(create_task=create)
