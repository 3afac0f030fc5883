"""Workers' turns at the debugger, kept by a file lock that a worker's death releases too."""

import os
import threading

from xspawn._base import roles
from xspawn._os.this import system

# A worker that steps keeps its turn for so many seconds. It must not keep it for good, since the
# step may wait for a peer.
STEP = 0.3


class Turn:
    """One worker's claim on the user's attention."""

    def __init__(self) -> None:
        path = os.path.join(roles.current.workspace["folder"], "turn")
        self._lock = os.open(path, os.O_CREAT | os.O_RDWR, 0o600)
        self._is_held = False
        self._timer: threading.Timer | None = None

    def __del__(self) -> None:
        os.close(self._lock)

    def take(self) -> None:
        """Wait until it is this worker's turn. A turn that has not yet run out is kept."""
        if self._timer:
            self._timer.cancel()
            self._timer.join()
        if not self._is_held:
            system.lock(self._lock)
            self._is_held = True

    def _give_up(self) -> None:
        system.unlock(self._lock)
        self._is_held = False

    def end(self, delay: float) -> None:
        """Give the turn up after `delay` seconds, unless it is taken again before that."""
        self._timer = threading.Timer(delay, self._give_up)
        self._timer.daemon = True
        self._timer.start()
