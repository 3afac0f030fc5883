"""The extension (%load_ext xspawn), which runs the session in ipykernel or terminal IPython.

It does for their shell what the xspawn kernel does for its own: it numbers the cells for the relay,
publishes the relay's messages, and passes the stop button on. Read against ipykernel 7.
"""

import _thread
import base64
import contextlib
import linecache
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError

from xspawn import _core
from xspawn._base import patching, roles
from xspawn._base.batch_runs import is_batch_cell
from xspawn._base.json_text import from_relay
from xspawn._notebook import history, worker_widgets
from xspawn._notebook.session import Session

if TYPE_CHECKING:
    from IPython.core.interactiveshell import ExecutionResult, InteractiveShell


class _Publisher:
    """A thread that sends the relay's messages through ipykernel, in order with its own text."""

    def __init__(self, kernel: Any) -> None:
        self._kernel, self._sink = kernel, _core.QueueSink()
        self.relay = _core.Relay(self._sink)
        self._parents: dict[int, dict[str, object]] = {}
        self._batch_parent: dict[str, object] = {}
        self._lock = threading.RLock()
        _thread.start_new_thread(self._run, ())

    def begin_cell(self, cell: int) -> None:
        """Remember the running request as the parent of this cell's messages."""
        request = self._kernel.get_parent() or {}
        header = request.get("header", {})
        if is_batch_cell(request):
            # A batch runner drops what comes for an earlier cell, so its cells share one parent.
            self._batch_parent.update(header)
            header = self._batch_parent
        self._parents[cell] = header

    def _run(self) -> None:
        while True:
            _core.await_readable(self._sink.bell, -1)
            with contextlib.suppress(Exception):  # The kernel is shutting down.
                self.publish()

    def publish(self) -> None:
        with self._lock:
            if not (messages := self._sink.take()):
                return
            for stream in (sys.stdout, sys.stderr):
                if hasattr(stream, "pub_thread"):
                    type(stream).flush(stream)
            for cell, kind, content in messages:
                parent = self._parents.get(cell) or self._parents[max(self._parents)]
                fields, more = from_relay(content), {}
                if kind.startswith("comm_"):  # See _workers/comms.py.
                    more["buffers"] = list(map(base64.b64decode, fields.pop("buffers")))
                    more["metadata"] = fields.pop("metadata")
                self._kernel.session.send(
                    self._kernel.iopub_socket,
                    kind,
                    fields,
                    **more,
                    parent=dict(parent),
                    ident=kind.encode(),
                )

    def _catch_up(self) -> None:
        """Publish all that workers have written so far, if this is the notebook's main thread."""
        # ipykernel's own thread must not wait for a lock whose holder waits for that thread.
        if (
            roles.current.opened_workspace
            and roles.is_host()
            and threading.current_thread() is threading.main_thread()
        ):
            self.relay.drain()
            self.publish()

    @contextlib.contextmanager
    def in_order(self, stream: object, name: str) -> Iterator[None]:
        """Patch a stream's method during the block, so that workers' earlier output comes first."""
        earlier, method = vars(stream).get(name), getattr(stream, name)

        def in_turn(*args: object) -> object:
            self._catch_up()
            return method(*args)

        setattr(stream, name, in_turn)
        try:
            yield
        finally:
            if vars(stream).get(name) is in_turn:
                if earlier:
                    setattr(stream, name, earlier)
                else:
                    delattr(stream, name)


class _Front:
    """The hooks that connect a shell to the session and the relay."""

    def __init__(
        self, shell: "InteractiveShell", relay: _core.Relay, publisher: _Publisher | None
    ) -> None:
        self._shell, self._relay, self._publisher = shell, relay, publisher
        self._during_cell = contextlib.ExitStack()
        shell.events.register("pre_execute", self._before_cell)
        if publisher:  # An adapter may have something to say at once.
            publisher.begin_cell(relay.begin_cell())
        self._session = Session(shell, roles.Notebook(relay))
        shell.events.register("post_execute", self._end_cell)
        shell.events.register("post_run_cell", self._after_outcome)
        shell.observe(self._shut_down, "exit_now")
        if publisher:
            worker_widgets.install(shell.kernel)
        patching.wraps(shell, "showtraceback")(self._show_traceback)
        self._begin_cell()
        self._session.join_running_cell()

    def close(self) -> None:
        self._finish()
        self._shell.events.unregister("pre_execute", self._before_cell)
        self._shell.events.unregister("post_execute", self._end_cell)
        self._shell.events.unregister("post_run_cell", self._after_outcome)
        self._shell.unobserve(self._shut_down, "exit_now")
        self._session.close()

    def _shut_down(self, change: Mapping[str, object]) -> None:
        if change["new"]:
            roles.current.relay.shut_down()

    def _show_traceback(
        self, original: Callable[..., object], *args: object, **kwargs: object
    ) -> None:
        self._flush()
        original(*args, **kwargs)

    def _is_nested(self) -> bool:
        """Tell whether the present cell runs inside another, as a magic's may.

        The stack is searched, since an interrupt loses events and so would upset a count.
        """
        frame: FrameType | None = sys._getframe()
        while frame and not (frame.f_code.co_name == "run_code" and "code_obj" in frame.f_locals):
            frame = frame.f_back
        return frame is not None

    def _before_cell(self) -> None:
        if roles.is_host() and not self._is_nested():
            self._begin_cell()

    def _begin_cell(self) -> None:
        self._during_cell.close()
        self._session.after_request()
        cell = self._relay.begin_cell()
        if self._publisher:
            self._publisher.begin_cell(cell)
            for stream in (sys.stdout, sys.stderr):
                if hasattr(stream, "pub_thread"):
                    for name in ("write", "flush"):
                        self._during_cell.enter_context(self._publisher.in_order(stream, name))
        if threading.current_thread() is threading.main_thread():
            self._during_cell.enter_context(self._passing_interrupts())

    @contextlib.contextmanager
    def _passing_interrupts(self) -> Iterator[None]:
        """Tell the session of each SIGINT during the block, before the shell's own handler."""

        def on_interrupt(signum: int, frame: FrameType | None) -> None:
            self._session.interrupt()
            earlier(signum, frame)

        earlier: Any = signal.getsignal(signal.SIGINT)
        if callable(earlier):
            signal.signal(signal.SIGINT, on_interrupt)
        try:
            yield
        finally:
            if signal.getsignal(signal.SIGINT) is on_interrupt:
                signal.signal(signal.SIGINT, earlier)

    def _flush(self) -> None:
        if roles.is_host():
            self._relay.end_cell()
            if self._publisher:
                self._publisher.publish()

    def _finish(self) -> None:
        self._flush()
        self._during_cell.close()

    def _end_cell(self) -> None:
        if not self._is_nested():
            self._finish()

    def _after_outcome(self, result: "ExecutionResult | None") -> None:
        """Flush what the session says of a failed cell, before the kernel goes idle."""
        if result is not None and not result.success and not self._is_nested():
            self._flush()


def _earlier_cells(shell: "InteractiveShell") -> dict[str, int]:
    """Return the execution count of each cell that has already run, by its file name."""
    if hasattr(shell.compile, "_filename_map"):
        return dict(shell.compile._filename_map)
    # IPython 7 keeps only the cells' texts, so their numbers are looked up in the history.
    numbers = {text.strip(): n for n, text in enumerate(shell.history_manager.input_hist_parsed)}
    cache = vars(linecache)["_ipython_cache"]
    texts = {file: "".join(lines) for file, (_size, _time, lines, _name) in cache.items()}
    return {file: numbers.get(text.strip(), 0) for file, text in texts.items()}


def _adopt_earlier_cells(shell: "InteractiveShell") -> None:
    """Add to the history the cells that ran before the extension was loaded."""
    notebook, names = history.require(), set()
    notebook.watch.tracking.imported_earlier = frozenset(sys.modules)
    for file, number in _earlier_cells(shell).items():
        with contextlib.suppress(SyntaxError):
            names |= notebook.add_earlier(file, f"In[{number}]", "".join(linecache.getlines(file)))
        notebook.labels[roles.current.cell] = notebook.label
    # multiprocessing fixes its start method on first use. That is not the user's choice, so it is
    # undone.
    if "multiprocessing" in sys.modules and "set_start_method" not in names:
        sys.modules["multiprocessing"].set_start_method(None, force=True)


def _rebind(values: dict[str, object], pairs: list[tuple[object, object]]) -> None:
    """Replace each function among the globals that is first in a pair by the second.

    This applies or undoes patches for the names that the notebook has imported from a library.
    """
    replacements = {
        id(old): new for old, new in pairs if callable(old) and not isinstance(old, type)
    }
    values.update(
        {
            name: replacements[id(value)]
            for name, value in values.items()
            if id(value) in replacements
        }
    )


_is_prepared = False
# Only ipykernel has a publisher. Its relay outlives an unload, and serves a later load.
_publisher: _Publisher | None = None
_loaded: "tuple[_Front, InteractiveShell] | None" = None


def prepare(shell: "InteractiveShell") -> None:
    """Do the steps of loading that the system may refuse, and change no shell or library."""
    global _is_prepared, _publisher
    if not (_is_prepared or roles.current.has_notebook):
        roles.try_out()
        _core.remove_abandoned()
        kernel = getattr(shell, "kernel", None)
        if hasattr(kernel, "iopub_socket"):
            _publisher = _Publisher(kernel)
        _is_prepared = True


def load(shell: "InteractiveShell") -> None:
    global _loaded
    if roles.current.has_notebook:
        return
    if _publisher:
        relay = _publisher.relay
    else:
        relay = getattr(roles.current, "loop", None) or _core.Relay()
    _loaded = _Front(shell, relay, _publisher), shell
    _adopt_earlier_cells(shell)
    _rebind(shell.user_ns, [(each.before, each.after) for each in patching.patches])


def unload() -> None:
    global _loaded
    if _loaded is None:
        return
    if living := [row["identity"]["label"] for row in roles.current.relay.list()]:
        raise UsageError(
            f"xspawn cannot be unloaded while its workers live ({_core.names_of(living)}). "
            "Close their pools, or use `%ranks stop`, first."
        )
    front, shell = _loaded
    _loaded = None
    _rebind(
        shell.user_ns,
        [(each.after, each.before) for each in patching.patches if callable(each.before)],
    )
    front.close()
