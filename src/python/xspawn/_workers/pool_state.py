"""The state that the workers of one pool, executor, map or group of persistent ranks share."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from xspawn import _core
from xspawn._base import roles
from xspawn._transfer.model import origin
from xspawn._transfer.send import snapshot
from xspawn._transfer.send.baseline import Baseline
from xspawn._transfer.send.sender import Sender
from xspawn._workers import choice, interrupts, redirects, starts
from xspawn._workers.followed import Followed
from xspawn._workers.frozen import FrozenFork


@dataclass(eq=False)
class PoolState:
    """What the workers of one pool or executor have in common."""

    role: str
    choice: "choice.Choice | None" = None  # The choice is made when the first worker starts.
    # Workers know their pool by this token, since they must not keep the pool alive.
    id: object = field(default_factory=object)
    sender: Sender = field(default_factory=Sender)
    followed: Followed = field(default_factory=Followed)
    # Replacements reuse this load, so they see what the first workers saw, and nothing is captured
    # from a background thread.
    first_load: starts.Load | None = None
    # This is the first task's snapshot. A template may have its libraries and values ready for the
    # workers that start now.
    first_work: weakref.ref[snapshot.Snapshot] | None = None
    started: int = 0
    why_cold: str = ""
    has_warm_workers: bool = False
    # A template was still importing these packages when the first worker started.
    awaited_packages: set[str] = field(default_factory=set)
    # This ends the workers so that they are replaced. It is set for as long as they have run no
    # code.
    dismiss: Callable[[], None] | None = None
    # This is the path of the latest snapshot that the clean workers have had.
    prepared_for: str = ""
    first_catcher: redirects.Catcher | None = None  # This catches what the initializer prints.
    crowded_cell: int = -1
    # The remaining fields concern only forks.
    frozen: FrozenFork | None = None
    # These are the globals that the initializer may change.
    watched: list[origin.Watched] | None = None
    # This is true while none of the user's code runs between starts.
    is_starting_together: bool = False

    @property
    def forks(self) -> bool:
        return self.choice is not None and self.choice.forks

    @property
    def is_unused(self) -> bool:
        """Tell whether the pool has no workers yet, or can replace them all unnoticed."""
        return self.dismiss is not None or not self.started

    def expect_crowd(self, size: int) -> None:
        """Tell the relay that this cell has several tasks for a pool of this size.

        The relay then labels their lines from the first one, which may come before a second worker
        is at work.
        """
        cell = roles.current.cell
        if size > 1 and cell != self.crowded_cell:
            self.crowded_cell = cell
            roles.current.relay.post(cell, _core.Event.crowd())

    def turn_to_forks(self, why: str) -> None:
        self.choice, self.started = choice.Choice(True, why), 0

    def sender_for_clean_workers(self, replaces_fork: bool) -> Sender:
        """Return the pool's sender, after making it one for this sort of clean worker."""
        if self.sender.replaces_fork != replaces_fork:
            self.sender = Sender(replaces_fork=replaces_fork)
        return self.sender

    def follow_forks(self, baseline: Baseline) -> None:
        """Hand over only what changes from now on."""
        self.sender, self.dismiss = Sender(inheritance=baseline), None

    @contextlib.contextmanager
    def starting_together(self) -> Iterator[None]:
        self.is_starting_together = True
        try:
            yield
        finally:
            self.is_starting_together = False

    def catcher_for_start(self) -> redirects.Catcher | None:
        """Return the redirection of output that applied when the pool's first worker started.

        A thread starts each replacement, whatever the notebook is redirecting just then.
        """
        if self.started == 1:
            self.first_catcher = self.catcher()
        return self.first_catcher

    def catcher(self) -> redirects.Catcher | None:
        """Return the redirection of output that applies to work which is handed over now."""
        if self.role == "persistent rank":  # Its output is relayed whatever the cell does.
            return None
        return redirects.current(self.sender.replaces_fork and not self.forks)

    def release(self) -> None:
        """End the frozen fork, once the pool will start no more workers and get no more work."""
        if self.frozen:
            # An interrupt could leave the process killed but never reaped.
            with interrupts.postponed():
                self.frozen.close()
