"""pdb, in a worker: `breakpoint()` opens a prompt in the cell, by way of _workers/prompts.py.

Read against CPython 3.12.
"""

import fcntl
import os
import sys
import threading
from typing import Any

from xspawn import _core
from xspawn._adapters.seams import needs
from xspawn._base import roles
from xspawn._base.patching import assign

# A worker that steps keeps its turn this long. Not for good: the step may wait for a peer.
_STEP = 0.3


class _Keyboard:
    """Stands in for stdin. Workers take turns by a lock that a death releases too."""

    def __init__(self) -> None:
        self._turn = os.open(
            os.path.join(roles.current.workspace["folder"], "turn"), os.O_CREAT, 0o600
        )
        self._timer: threading.Timer | None = None

    def __del__(self) -> None:
        os.close(self._turn)

    def take_turn(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer.join()
        fcntl.flock(self._turn, fcntl.LOCK_EX)

    def end_turn(self, delay: float) -> None:
        self._timer = threading.Timer(delay, lambda: fcntl.flock(self._turn, fcntl.LOCK_UN))
        self._timer.daemon = True
        self._timer.start()

    def readline(self) -> str:
        if roles.current.is_cancelled(roles.current.cell):
            return "continue\n"
        typed = roles.current.relay.prompt((roles.current.label, roles.current.cell))
        if typed is None:
            print("xspawn: nobody can type here, so this breakpoint is passed.", file=sys.stderr)
        return "continue\n" if typed is None else f"{typed}\n"


@needs("set_trace", Pdb="interaction format_stack_entry canonic ().stoplineno")
def adapt(pdb: Any) -> None:
    # A fork of a kernel has IPython's there.
    plain: Any = next(cls for cls in pdb.Pdb.__mro__ if cls.__module__ == "pdb")

    class Debugger(plain):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__(stdin=_Keyboard(), stdout=sys.stdout, nosigint=True, readrc=False)
            self.use_rawinput, self.prompt = False, ""

        def format_stack_entry(self, place: Any, *args: Any, **kwargs: Any) -> str:
            text: str = super().format_stack_entry(place, *args, **kwargs)
            file, line = self.canonic(place[0].f_code.co_filename), place[1]
            named = _core.name_cells(f"{file}:{line}", roles.current.workspace["folder"])
            return text.replace(f"{file}({line})", f"{named}, in ", 1)

        def interaction(self, *args: Any) -> None:
            self.stdin.take_turn()
            try:
                super().interaction(*args)
            finally:
                self.stdin.end_turn(_STEP if self.stoplineno != -1 else 0)
            if roles.current.is_cancelled(roles.current.cell):
                raise KeyboardInterrupt  # pdb takes one at its prompt for a change of mind.

    def set_trace(*, header: str | None = None, **ignored: object) -> None:
        if header is not None:
            print(header)
        Debugger().set_trace(sys._getframe(1))

    assign(pdb, "set_trace", set_trace)
