"""This process's place in a session: the kernel, a worker, or a fork of either."""

import os
import sys
import warnings
from typing import TYPE_CHECKING, Any

from xspawn import _config, _core

if TYPE_CHECKING:
    from xspawn._notebook.cells import Notebook


class Store:
    def __init__(self, folders: list[str]) -> None:
        self._values = _core.ValueStore(folders)

    def put(self, data: Any) -> _core.StoredValue:
        return self._values.put(data, _config.get("shared_memory"))


class Context:
    def __init__(self) -> None:
        self.link = -1  # The socket to the relay.
        self.token = ""  # Marks frames in the output pipes.
        self.outlet: _core.Outlet | None = None
        self.hub: _core.Hub | None = None  # Only in the process that shows the output.
        self.notebook: Notebook | None = None  # In the kernel and its forks.
        self.board: _core.Board | None = None  # In workers only, as are the next three.
        self.line = -1  # The socket on which a crash is reported.
        self.owner: int | None = None  # The socket to the process that started this one.
        self.label = ""
        self.interrupted: set[int] = set()
        self.opened: dict[str, Any] | None = None
        self._store: Store | None = None
        self._last_cell = 0
        os.register_at_fork(before=self._before_fork, after_in_child=self._after_fork)

    def _before_fork(self) -> None:
        self._last_cell = self.cell
        if self.link >= 0 and _core.cuda_initialised():
            cure = _core.advice_for("fork after CUDA")[0]
            self.warn_once(f"fork {self.cell}", f"this process has initialised CUDA. {cure}")

    def _after_fork(self) -> None:
        self.hub = self.board = self._store = None
        if self.outlet:
            self.outlet.drop_shortcut()

    @property
    def cell(self) -> int:
        """The run of a cell that this process is working for."""
        source = self.hub or self.board
        return source.cell if source else self._last_cell

    def is_cancelled(self, cell: int) -> bool:
        return self.board.is_cancelled(cell) if self.board else cell in self.interrupted

    def require_notebook(self) -> "Notebook":
        if self.notebook is None and self.board is None and (shell := running_shell()):
            shell.extension_manager.load_extension("xspawn")
        if self.notebook is None:
            raise RuntimeError("this works only in a notebook or in IPython")
        return self.notebook

    def ask(self, op: str, fds: list[int] | None = None, **fields: object) -> Any:
        """Make a request of the relay; src/relay/requests.cpp lists them."""
        reply = _core.ask(self.link, {"op": op, **fields}, fds or [])
        if "error" in reply:
            raise RuntimeError(f"xspawn: {reply['error']}")
        return reply["value"]

    def tell(self, op: str, **fields: object) -> None:
        _core.tell(self.link, {"op": op, **fields})

    def emit(self, event: str, **fields: object) -> None:
        """Send the relay a record that keeps its place in this process's output."""
        if self.outlet is not None:
            self.outlet.send_event({"event": event, **fields})
        elif self.link >= 0:
            self.tell("event", event=event, cell=self.cell, **fields)

    def warn_once(self, key: str, text: str, quorum: int = 1) -> None:
        """Print `text` in the cell, once in a session, when `quorum` processes have asked."""
        if self.link < 0:  # A kept module, imported outside any session.
            warnings.warn(f"xspawn: {text}", stacklevel=2)
        self.emit("notice", key=key, text=f"xspawn: {text}\n", quorum=quorum)

    @property
    def workspace(self) -> dict[str, Any]:
        """The session's token and folders, which are made on first use."""
        if self.opened is None:
            opened = self.ask("open", guardian=program("xspawn-guardian"))
            self.opened = {**opened, "is_notebooks": self.notebook is not None}
            for sentence in _core.unknown_variables():
                self.warn_once(sentence, sentence)
        return self.opened

    @property
    def store(self) -> Store:
        if self._store is None:
            self._store = Store(self.workspace["value_folders"])
        return self._store


def program(name: str) -> str:
    """One of xspawn's helper programs."""
    return os.path.join(os.path.dirname(_core.__file__), name)


def running_shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


here = Context()
