"""Choosing between a fork of the owner and a clean worker. docs/promise.md states the rule."""

import dis
import types
from multiprocessing import context
from typing import TYPE_CHECKING, Any, NamedTuple

from xspawn import _core
from xspawn._base import notices, options, roles
from xspawn._transfer.send.snapshot import Snapshot
from xspawn._workers import fork_safety

if TYPE_CHECKING:
    from xspawn._workers.process_type import Process


class SpawnProcess(context.SpawnProcess):
    """A process for which nobody has chosen a start method."""

    # If a method were named here, it would count as chosen for this process's own children.
    _start_method = None  # type: ignore[assignment]


class Unchosen(context.SpawnContext):
    """The default context while nobody has chosen a start method. It calls itself "spawn"."""

    Process = SpawnProcess


class Choice(NamedTuple):
    """The decision whether a start is a fork, with the reason that is shown to the user."""

    forks: bool
    why: str
    # This is true if the only reason against a fork is something that the fork would share, such as
    # a connection or a database.
    only_avoids_sharing: bool = False


SAFE_FORK = Choice(True, "a fork is safe")


class LastResort(Exception):
    """The signal that a clean start has to become a fork. Its message is the reason."""


def _default_context() -> context.BaseContext:
    default: Any = context._default_context
    found: context.BaseContext = default._actual_context or default._default_context
    return found


def is_default() -> bool:
    """Tell whether the default context is still the one that nobody has chosen."""
    return type(_default_context()) is Unchosen


def chosen_method(process: "Process | None" = None) -> str | None:
    """Return the start method that was chosen for a process, or for the default context."""
    if process is None or type(process)._Popen is context.Process._Popen:
        return None if is_default() else str(_default_context().get_start_method())
    return None if isinstance(process, SpawnProcess) else process._start_method or "spawn"


class Default:
    """What is known about the origin of this process's default start method."""

    # Ranks that xspawn launches have spawn as their default, although nobody has chosen it.
    set_by_launcher = False


def is_users_choice(process: "Process") -> bool:
    """Tell whether the user has chosen a start method for this process."""
    uses_default = type(process)._Popen is context.Process._Popen
    return chosen_method(process) is not None and not (uses_default and Default.set_by_launcher)


def would_fork_if_safe(method: str | None) -> bool:
    """Tell whether a clean worker takes the place of a fork. `method` is the chosen one, if any."""
    return _core.FORKS_BY_DEFAULT and method is None and bool(options.get("fork"))


def replaces_fork(process: "Process") -> bool:
    """Tell whether a process, if it is clean, takes the place of a fork."""
    return would_fork_if_safe(chosen_method(process) if is_users_choice(process) else None)


def choose(method: str | None) -> Choice:
    """Decide between a fork and a clean worker. `method` is the chosen start method, if any."""
    if method:
        return Choice(method == "fork", f"{method} was chosen")
    if not _core.FORKS_BY_DEFAULT:
        return Choice(False, "only Linux forks by default")
    if not options.get("fork"):
        return Choice(False, "the option fork is off")
    if options.get("threads"):  # Libraries read their variables once, as they are loaded.
        return Choice(False, "the option threads is set")
    if hazard := fork_safety.find_hazard():
        return Choice(False, hazard.reason, only_avoids_sharing=not hazard.is_fatal)
    return SAFE_FORK


def _only_reads(function: object, name: str) -> bool:
    """Tell whether a function reads the global `name`, and uses that name in no other way."""
    steps = dis.get_instructions(function) if type(function) is types.FunctionType else ()
    return {step.opname for step in steps if step.argval == name} == {"LOAD_GLOBAL"}


def _has_last_resort() -> bool:
    return bool(_core.FORKS_BY_DEFAULT and options.get("last_resort"))


def _could_fork_hang() -> bool:
    hazard = fork_safety.find_hazard()
    return hazard is not None and hazard.is_fatal


def _announce(subject: str) -> str:
    """Tell the cell that a value makes this start a fork, and return the reason."""
    why = f"{subject} cannot be sent"
    notices.warn_once(
        f"fork {roles.current.cell} {why}", f"{why}, so this start is a fork, as on ipykernel."
    )
    return why


def check_last_resort(process: Any, taken: Snapshot, is_pools: bool) -> None:
    """Raise LastResort if this clean start has a value that only a fork can give it.

    `is_pools` says whether the process is a pool's worker, whose arguments hold the initializer.
    """
    if not (taken.unsent_arguments or taken.unsent_globals):
        return
    if chosen_method(process) or not _has_last_resort():
        return
    subjects = list(taken.unsent_arguments)
    if not subjects and not _could_fork_hang():
        # An initializer that binds the name itself has no need of the notebook's value.
        subjects = [
            subject
            for name, subject in taken.unsent_globals.items()
            if not is_pools or any(_only_reads(each, name) for each in process._args)
        ]
    if subjects:
        raise LastResort(_announce(subjects[0]))


def check_first_task(made: Choice, taken: Snapshot) -> None:
    """Raise LastResort if a pool's first task names a global that only a fork can give it."""
    if (
        made.only_avoids_sharing
        and taken.unsent_globals
        and _has_last_resort()
        and not _could_fork_hang()
    ):
        raise LastResort(_announce(next(iter(taken.unsent_globals.values()))))
