"""A persistent rank's side of `%%ranks` and `xspawn.ranks`. ../persistent.py is the notebook's."""

import builtins
import contextlib
import functools
import getpass
import importlib
import inspect
import os
import sys
import threading
import traceback
import types
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from xspawn import _core
from xspawn._base import notices, roles
from xspawn._ranks import results
from xspawn._ranks.inside import rank, stops
from xspawn._ranks.stops import open_pages
from xspawn._stored import stored
from xspawn._transfer.model.registry import ABSENT
from xspawn._workers import comms, displays, gpus, traces
from xspawn._workers.inside import magics, turns
from xspawn._workers.inside.task_loop import Task, TaskLoop

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


@stored
class ByRank(list[object]):
    """The list that `xspawn.ranks` returns.

    After `x = xspawn.ranks["x"]` in the notebook, each rank knows this type and keeps its own `x`.
    """


class Undefined:
    """The answer of a rank that lacks the name which `read` was asked for."""


class Offer(NamedTuple):
    """A completion, with the fields of IPython's."""

    start: int  # The completion replaces the text from `start` to `end`.
    end: int
    text: str
    type: str | None
    signature: str


class CellResult(NamedTuple):
    """What a rank sends back from a cell."""

    # The notebook shows these outputs, in the order of the ranks.
    contents: list[dict[str, object]]
    names: list[str]  # The globals that this rank's cells have bound.


_MILLISECONDS_BETWEEN_LOOKS = 20  # An idle rank looks for its widgets' messages this often.
_own: dict[str, object] = {}  # The globals that this rank's cells have bound.


def _globals(loop_variables: Collection[str] = ()) -> dict[str, object]:
    """Return the globals, after the notebook's changes have just been applied to them.

    A value that the notebook has bound replaces the rank's own, with a warning. The rank's own
    value is put back where the notebook has only deleted the name, gathered it, or looped over it.
    """
    values = vars(sys.modules["__main__"])
    for name, value in list(_own.items()):
        now = values.get(name, ABSENT)
        if now is ABSENT or type(now) is ByRank or name in loop_variables:
            values[name] = value
        elif now is not value:
            del _own[name]
            text = f"the notebook has changed `{name}`, which replaces the ranks' own value."
            notices.warn_once(f"replaced {name} {roles.current.cell}", text)
    return values


@contextlib.contextmanager
def _owning_changes(values: dict[str, object]) -> Iterator[None]:
    """Count the globals that are bound in this block as this rank's own."""
    before = dict(values)
    try:
        yield
    finally:
        _own.update(
            (name, value) for name, value in values.items() if before.get(name, ABSENT) is not value
        )
        for name in _own.keys() - values.keys():
            del _own[name]
        del before


@functools.cache
def _event_loop() -> "AbstractEventLoop":
    import asyncio

    return asyncio.new_event_loop()


def _run(step: types.FunctionType) -> object:
    if not step.__code__.co_flags & inspect.CO_COROUTINE:
        return step()
    task = _event_loop().create_task(step())
    try:
        return _event_loop().run_until_complete(task)
    finally:
        task.cancel()


def run_cell(
    steps: list[types.FunctionType], is_one_of_several: bool, loops: list[str], earlier: object
) -> CellResult:
    """Run the functions that make up a cell, and return what the notebook is to show.

    `earlier` has the earlier cells that defined functions. It is unused here, and is an argument so
    that what it reaches is sent.
    """
    stopper = stops.current()
    assert stopper
    with _owning_changes(_globals(loops)):
        with stopper.running_cell(sys._getframe(), steps):
            last = [_run(step) for step in steps][-1]
        gpus.wait()
    shown = [] if last is None else [last]
    shown += displays.take_open_figures(but=[last])
    label = roles.current.label if is_one_of_several else ""
    contents = [content for value in shown for content in displays.labelled(value, label)]
    return CellResult(contents, list(_own))


def read(wanted: str | Callable[[], object], loops: list[str]) -> object:
    """Return a global by its name, or the value of an expression that is given as a function."""
    values = _globals(loops)
    return wanted() if callable(wanted) else values.get(wanted, Undefined())


def write(name: str, data: bytes, loops: list[str]) -> None:
    """Bind a global of this rank's own to a pickled value."""
    value = results.load_value(data, int(os.environ["RANK"]))
    _globals(loops)[name] = value
    _own[name] = value


def complete(code: str, cursor: int, uses_jedi: bool) -> list[Offer]:
    """Complete as IPython would in an ordinary cell, from this rank's variables."""
    shell = magics.get_ipython()
    shell.Completer.use_jedi = uses_jedi
    with importlib.import_module("IPython.core.completer").provisionalcompleter():
        found = shell.Completer.completions(code, cursor)
        return [Offer(each.start, each.end, each.text, each.type, each.signature) for each in found]


def describe(path: str, detail: int) -> dict[str, str] | None:
    """Return IPython's help for a dotted name, by MIME type, or None if there is none."""
    try:
        return dict(magics.get_ipython().object_inspect_mime(path, detail_level=detail))
    except Exception:
        return None


def _ask(question: object = "", *_: object, is_secret: bool = False, **ignored: object) -> str:
    """Stand in for `input`: ask the notebook's front end, one rank at a time."""
    role, turn = roles.current, turns.Turn()
    turn.take()
    try:
        typed = role.relay.prompt((role.label, role.cell, f"[{role.label}] {question}", is_secret))
    finally:
        del turn
    if role.is_cancelled(role.cell):
        raise KeyboardInterrupt
    if typed is None:
        raise EOFError("nobody can type here")
    return typed


class _Cells(TaskLoop):
    """The task loop of a persistent rank, which answers its widgets while it is idle."""

    attends_to_widgets = True

    def take(self) -> Task | None:
        while comms.has_widgets():
            if comms.has_messages():
                with _owning_changes(vars(sys.modules["__main__"])), self._holding_up_cells():
                    self._run_callbacks()
            if _core.await_readable(self.socket, _MILLISECONDS_BETWEEN_LOOKS):
                break
        return super().take()

    def _run_callbacks(self) -> None:
        """Neither the stop button nor `sys.exit` in a callback costs the rank its variables."""
        try:
            try:
                self._running = True
                comms.attend()
            finally:
                self._running = False
        except KeyboardInterrupt:
            print("xspawn: a widget's callback was interrupted.", file=sys.stderr, flush=True)
        except SystemExit:
            traceback.print_exc()
            sys.stderr.flush()

    @contextlib.contextmanager
    def _holding_up_cells(self) -> Iterator[None]:
        """Count this block as the work of a cell that waits for it, so that a stop reaches it."""
        has_ended, stopper = threading.Event(), stops.current()
        assert stopper

        def watch() -> None:
            while not has_ended.wait(_MILLISECONDS_BETWEEN_LOOKS / 1000):
                if _core.await_readable(self.socket, 0):
                    self.status.work(stopper.page.cell)
                    return

        watcher = threading.Thread(target=watch, name="xspawn-callbacks", daemon=True)
        watcher.start()
        try:
            yield
        finally:
            has_ended.set()
            watcher.join()

    def reply(self, task: Task, succeeded: bool, value: Any, is_last: bool) -> None:
        try:
            data = results.dump_value(value) if succeeded else b""
        except Exception as error:
            succeeded, value = False, error
        if not succeeded:
            traces.keep_for_debugging(value)
            data = results.dump_error(value)
        self.status.rest()
        _core.send(self.socket, data, [])


def main(pages: str) -> None:
    """Serve the notebook's cells. `pages` is the file through which the ranks agree on a stop."""
    stopper = stops.install(open_pages(pages)[int(os.environ["RANK"])])
    rank.own_role().is_stopping = stopper.is_stopping
    traces.time_raises()
    comms.set_attentive(True)
    vars(builtins).update(input=_ask, get_ipython=magics.get_ipython)
    vars(getpass)["getpass"] = lambda prompt="Password: ", stream=None: _ask(prompt, is_secret=True)
    _Cells(rank.own_role().socket, "persistent ranks").serve()
