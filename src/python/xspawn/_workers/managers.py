"""Keeping the objects in a manager's process up to date with the notebook's definitions."""

import contextlib
import threading
from collections.abc import Callable

from xspawn._base import roles
from xspawn._os.this import system
from xspawn._transfer.send import snapshot
from xspawn._transfer.send.sender import Sender
from xspawn._workers.followed import Followed


class Follower:
    """The sender of updates to one manager.

    `tell(path, cell)` makes the manager apply a snapshot, and returns when it has done so.
    """

    def __init__(
        self, followed: Followed, sender: Sender, tell: Callable[[str, int], object]
    ) -> None:
        self._followed, self._sender, self._tell = followed, sender, tell
        self._lock = threading.RLock()
        self._is_due = False

    def update(self) -> None:
        """Send the names that have been bound again. After a failure, the next call tries again."""
        with self._lock:
            self._is_due |= self._followed.has_news()
            if self._is_due:
                with self._followed.roots() as roots:
                    taken = snapshot.take(self._sender, roots, with_settings=False)
                self._followed.note(taken.uids)
                self._tell(taken.path, roles.current.cell)
                self._is_due = False


# These are the managers that this process has started and that run its definitions, by address.
followers: dict[object, Follower] = {}
system.after_fork(followers.clear)


def update_all() -> None:
    """Update all managers before a hand-over, since its workers may call any of them."""
    for follower in list(followers.values()):
        with contextlib.suppress(OSError, EOFError):  # Whoever calls that manager finds it gone.
            follower.update()
