"""The role of this process towards the relay: notebook, script, worker, rank or fork."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from xspawn import _core
from xspawn._os.this import system

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from xspawn._core import Workspace

# These are the environment variables as they were when xspawn was loaded. In the kernel, that is
# before any cell has run.
VARIABLES_AT_START = dict(os.environ)


class Role:
    """The base of all roles, and the role of a process that has no relay.

    A process that only imports a kept module is an example.
    """

    relay = _core.RelayClient(-1)
    marker = ""  # This string marks the framed events in the output pipes.
    pipe: _core.PipeWriter | None = None  # This is set if descriptors 1 and 2 lead to the relay.
    opened_workspace: "Workspace | None" = None
    label = ""
    has_notebook = False  # This is true if `__main__` is the notebook, or a fork's copy of it.
    shows_in_notebook = is_function_job = False

    @property
    def cell(self) -> int:
        """The number of the cell run that this process is working for."""
        return 0

    def is_cancelled(self, cell: int) -> bool:
        return False

    def branch(self) -> int:
        """Return a cell number for work that the stop button must spare.

        The output of that work still goes to the current cell.
        """
        return self.cell

    def emit(self, event: _core.Event) -> None:
        """Send an event to the relay, in order with the rest of this process's output."""
        if self.pipe:
            self.pipe.send_event(event)
        elif self.relay.socket >= 0:
            self.relay.post(self.cell, event)

    def drain(self) -> None:
        """Show all that workers have written, if this process is the one that shows it."""

    @property
    def workspace(self) -> "Workspace":
        """The host's private folders, which are created on first use."""
        if self.opened_workspace is None:
            self.opened_workspace = self.relay.open(program("xspawn-guardian"))
            for sentence in _core.unknown_variables():
                self.emit(_core.Event.notice(sentence, f"xspawn: {sentence}\n", 1))
        return self.opened_workspace


class Host(Role):
    """The process that runs the relay and shows the output."""

    def __init__(self, loop: _core.Relay) -> None:
        self.loop, self.relay, self.marker = loop, loop.connect(), loop.marker
        self.interrupted: set[int] = set()
        self.cell_of_branch: dict[int, int] = {}  # This maps each branch to the cell that made it.

    @property
    def cell(self) -> int:
        return getattr(_thread_state, "cell", 0) or self.loop.cell

    def emit(self, event: _core.Event) -> None:
        if branch := getattr(_thread_state, "cell", 0):  # The pipe belongs to the running cell.
            self.relay.post(branch, event)
        else:
            super().emit(event)

    def branch(self) -> int:
        cell = self.loop.cell
        number = self.loop.branch()
        self.cell_of_branch[number] = cell
        return number

    def is_cancelled(self, cell: int) -> bool:
        return cell in self.interrupted

    def drain(self) -> None:
        self.loop.drain()


class Notebook(Host):
    has_notebook = shows_in_notebook = True


class Script(Host):
    def drain(self) -> None:
        self.loop.end_cell()  # A script has no cells, so nothing else would end one.


class Worker(Role):
    def __init__(self, label: str, status_file: int, probe_socket: int) -> None:
        self.label, self.status = label, _core.StatusPage(status_file)
        self.probe_socket = probe_socket  # Crashes are reported on this socket too.

    @property
    def cell(self) -> int:
        return self.status.cell

    def is_cancelled(self, cell: int) -> bool:
        return self.status.is_cancelled(cell)


class Rank(Worker):
    socket = -1  # This socket leads to the process that waits for the rank's result.
    engine = "local"
    # Only rank 0 has these: the socket for the ranks' rendezvous, and later torch's store, which
    # listens on that socket.
    listener: int | None = None
    store: object = None
    on_step: Callable[[], None] | None = None  # `report` and `stopping` call this.
    # In a persistent rank, this gives the answer to `stopping`.
    is_stopping: Callable[[], bool] | None = None

    def __init__(self, label: str, status_file: int, probe_socket: int) -> None:
        super().__init__(label, status_file, probe_socket)
        self.first_variables = dict(os.environ)


class Fork(Role):
    """The child of a plain os.fork(), whose output counts as its parent's."""

    def __init__(self, parent: Role, cell: int) -> None:
        self.label, self.pipe, self._cell = parent.label, parent.pipe, cell
        if self.pipe:
            self.pipe.drop_ring()
        inherit(self, parent)

    @property
    def cell(self) -> int:
        return self._cell


_thread_state = threading.local()


@contextlib.contextmanager
def working_for(branch: int | None) -> Iterator[None]:
    """In a host, assign to a branch the workers and output of this thread during the block."""
    before, _thread_state.cell = getattr(_thread_state, "cell", 0), branch
    try:
        yield
    finally:
        _thread_state.cell = before


# This is an -X option of the interpreter, so that a template can see it too.
FOR_NOTEBOOK = "xspawn_for_notebook"


def is_for_notebook() -> bool:
    return current.shows_in_notebook or FOR_NOTEBOOK in sys._xoptions


def inherit(child: Role, parent: Role) -> None:
    child.relay, child.marker = parent.relay, parent.marker
    child.opened_workspace = parent.opened_workspace
    child.has_notebook, child.shows_in_notebook = parent.has_notebook, parent.shows_in_notebook


current = Role()
_cell_at_fork = 0
_PROGRAM_STARTERS = ("subprocess", "pty", "ptyprocess._fork_pty", "sh")


def _before_fork() -> None:
    """Note the cell for the child, and warn if the process forks after initialising CUDA."""
    global _cell_at_fork
    _cell_at_fork = current.cell
    caller = sys._getframe().f_back
    runs_a_program = caller and caller.f_globals.get("__name__") in _PROGRAM_STARTERS
    if current.relay.socket >= 0 and not runs_a_program and _core.cuda_initialised():
        cure = _core.advice_for("fork after CUDA")[0]
        text = f"xspawn: this process has initialised CUDA. {cure}\n"
        current.emit(_core.Event.notice(f"fork {current.cell}", text, 1))


def _after_fork() -> None:
    global current
    if type(current) is not Role:
        current = Fork(current, _cell_at_fork)


system.before_fork(_before_fork)
system.after_fork(_after_fork)


def is_host() -> bool:
    return isinstance(current, Host)


def is_worker() -> bool:
    return isinstance(current, Worker)


def program(name: str) -> str:
    """Return the path of one of the package's helper programs."""
    return os.path.join(os.path.dirname(_core.__file__), name + _core.PROGRAM_SUFFIX)


def try_out() -> None:
    """Raise OSError or RuntimeError if no worker could be started on this host."""
    _core.try_out(program("xspawn-guardian"))


def running_shell() -> "InteractiveShell | None":
    """Return IPython's shell, or None.

    This must be fast, since each call in a loop of `submit` comes here.
    """
    shells = sys.modules.get("IPython.core.interactiveshell")
    return getattr(getattr(shells, "InteractiveShell", None), "_instance", None)


def join_shell() -> None:
    """Load the extension, if this process runs IPython and has not loaded it yet."""
    if not (current.has_notebook or is_worker()) and (shell := running_shell()):
        shell.extension_manager.load_extension("xspawn")
