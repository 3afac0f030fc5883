"""A real fork, for a start that has a value which exists only in this process."""

import dis
import types
from multiprocessing import context
from typing import Any

from xspawn import _core
from xspawn._base import notices, options, roles
from xspawn._transfer.snapshot import Snapshot
from xspawn._workers import fork_safety


class SpawnProcess(context.SpawnProcess):
    """Where nobody has chosen a start method."""


class Unchosen(context.SpawnContext):
    Process = SpawnProcess


class Needed(Exception):
    """Raised by a start, for whoever can make it a fork."""


def is_default() -> bool:
    default: Any = context._default_context
    return type(default._actual_context or default._default_context) is Unchosen


def _only_reads(function: object, name: str) -> bool:
    steps = dis.get_instructions(function) if type(function) is types.FunctionType else ()
    return {step.opname for step in steps if step.argval == name} == {"LOAD_GLOBAL"}


def check(process: Any, taken: Snapshot, is_pools: bool) -> None:
    """Raises Needed if this start is to be a fork."""
    is_allowed = _core.FORKS_BY_DEFAULT and options.get("last_resort")
    if not (is_allowed and (taken.unsent_arguments or taken.unsent_globals)):
        return
    if type(process)._Popen is context.Process._Popen:
        if not is_default():
            return
    elif not isinstance(process, SpawnProcess):
        return
    subjects = list(taken.unsent_arguments)
    if not subjects and fork_safety.is_certain():
        # A forked pool no longer follows the notebook, so there the need has to be certain.
        subjects = [
            subject
            for name, subject in taken.unsent_globals.items()
            if not is_pools or any(_only_reads(each, name) for each in process._args)
        ]
    if subjects:
        why = f"{subjects[0]} cannot be sent"
        notices.warn_once(
            f"fork {roles.current.cell} {why}",
            f"{why}, so this start is a fork, as on ipykernel.",
        )
        raise Needed(why)
