"""A failed worker's frames, kept in the workspace for `%debug` and `%xspawn debug`.

Each failure has a small file that describes it. Those of the latest cell also have a file with
copies of their variables. _notebook/post_mortem.py reads both.
"""

import contextlib
import glob
import itertools
import os
import pickle
import traceback
from dataclasses import dataclass
from types import FrameType, FunctionType
from typing import Any, NamedTuple

from xspawn import _core
from xspawn._base import imports, roles
from xspawn._transfer.model import cell_lines, classes
from xspawn._workers import failed_values

# A library's record of an error in a worker gets this attribute, which holds the failure's name.
FAILURE_NAME = "_xspawn_kept_as"
# Only so many of a traceback's innermost frames are kept.
DEEPEST = 20
_DESCRIPTION, _FRAMES = ".failure", ".frames"
_MOST_FAILURES, _MOST_WITH_VALUES = 256, 64
_FAILURES_IN_CELL = 4  # A worker keeps its first three failures in a cell, and its latest.
_LONGEST_CHAIN = 4  # The frames of at most this many exceptions of one failure are kept.
_TASK_RUNNERS = "multiprocessing.", "concurrent.futures."
# A worker stops copying variables once it has spent so long on that in one cell.
_SECONDS_FOR_VALUES = 0.2

Values = dict[str, bytes]  # This maps each variable's name to its pickle.


class _TracebackEntry(NamedTuple):
    frame: FrameType
    line: int


class Frame(NamedTuple):
    """One frame of a failure, with copies of its variables."""

    cell: str  # This is the cell's label, or empty if the code comes from a file.
    file: str
    function: str
    first_line: int
    line: int
    module: str
    # These are the frame's local variables.
    own: Values
    shared: Values  # These are the notebook's globals that the code names, as this worker has them.


class Link(NamedTuple):
    """One exception in a chain of causes and contexts."""

    type: str
    message: str
    frames: list[Frame]


class WorkerFailure(NamedTuple):
    """The description of one failure, which is kept for longer than its variables."""

    name: str  # The failure's files are named after this.
    worker: str
    pid: int
    cell: int
    time: int  # This is the time of the raise, in nanoseconds of `_core.steady_time`.
    ends_worker: bool
    trace: "_core.Trace"  # Each frame of the trace has the key "locals".
    # If this failure repeats that of a nested worker, this is the name of the original failure.
    cause: str

    @property
    def summary(self) -> str:
        return f"{self.trace['type']}: {self.trace['message']}".partition("\n")[0].rstrip(": ")


def _path(name: str, suffix: str) -> str:
    return os.path.join(roles.current.workspace["folder"], name + suffix)


def _files(suffix: str) -> list[str]:
    return glob.glob(os.path.join(glob.escape(roles.current.workspace["folder"]), f"*{suffix}"))


def _read(path: str) -> Any:
    """Unpickle a file. Return None if it has gone, or if its worker was killed while it wrote."""
    try:
        with open(path, "rb") as file:
            return pickle.load(file)
    except (OSError, EOFError, pickle.UnpicklingError):
        return None


def failures() -> list[WorkerFailure]:
    """Return the failures that are kept, from the earliest to the latest."""
    found = map(_read, _files(_DESCRIPTION)) if roles.current.opened_workspace else ()
    return sorted(filter(None, found), key=lambda failure: failure.time)


def chain_of(failure: WorkerFailure) -> list[Link]:
    """Return a failure's exceptions, last first, or an empty list if its variables are not kept."""
    return _read(_path(failure.name, _FRAMES)) or []


def cause_of(error: BaseException) -> str:
    """Name the worker's failure that a library has raised again as this error, if there is one."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    raiser = _core.variables_of(frames[-1], ["self"]).get("self") if frames else None
    return str(classes.own_attributes(raiser).get(FAILURE_NAME, ""))


def _copy_frame(copier: failed_values.Copier, frame: FrameType, line: int) -> Frame:
    code, scope = frame.f_code, frame.f_globals
    cell, line_in_cell = cell_lines.location_of(code.co_filename, line) or ("", line)
    own = {} if frame.f_locals is scope else dict(frame.f_locals)
    named = {name: scope[name] for name in code.co_names if cell and name in scope}
    return Frame(
        cell=cell,
        file=code.co_filename,
        function=code.co_name,
        first_line=code.co_firstlineno + line_in_cell - line,
        line=line_in_cell,
        module=str(scope.get("__name__")),
        own={name: copier.copy(value) for name, value in own.items()},
        shared={
            name: copier.copy(value)
            for name, value in named.items()
            if not issubclass(type(value), type | FunctionType)  # A proxy may refuse `isinstance`.
        },
    )


def _is_users(entry: _TracebackEntry) -> bool:
    return imports.is_users(entry.frame.f_globals)


def _runs_tasks(entry: _TracebackEntry) -> bool:
    return str(entry.frame.f_globals.get("__name__")).startswith(_TASK_RUNNERS)


def _entries_of(error: BaseException) -> list[_TracebackEntry]:
    """List the error's frames from the user's outermost one, without xspawn's.

    An error may have only a library's frames, as when a DataLoader cannot collate a batch.
    """
    entries = [
        _TracebackEntry(frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not frame.f_code.co_filename.startswith(roles.program(""))
    ]
    from_users = list(itertools.dropwhile(lambda entry: not _is_users(entry), entries))
    return from_users or list(itertools.dropwhile(_runs_tasks, entries))


def _chain_from(error: BaseException | None) -> list[BaseException]:
    """List an error and then its causes and contexts, as far as a traceback would show them."""
    chain: list[BaseException] = []
    while error is not None and len(chain) < _LONGEST_CHAIN:
        chain.append(error)
        error = error.__cause__ if error.__suppress_context__ else error.__context__
    return chain


def _message_of(error: BaseException) -> str:
    try:
        return str(error).partition("\n")[0]
    except Exception:
        return ""


def _copy_chain(error: BaseException) -> list[Link]:
    copier, links = failed_values.Copier(), []
    for each in _chain_from(error):
        entries = _entries_of(each)[-DEEPEST:]
        # The room is limited, so the user's frames are copied first, and the innermost before the
        # others.
        by_claim = sorted(entries, key=_is_users)[::-1]
        copied = {entry: _copy_frame(copier, *entry) for entry in by_claim}
        frames = [copied[entry] for entry in entries]
        links.append(Link(type(each).__name__, _message_of(each), frames))
    return links


def _make_room(cell: int) -> bool:
    """Remove what is too old, and tell whether this cell may keep further variables."""
    with_values = _files(_FRAMES)
    outdated = [path for path in with_values if not os.path.basename(path).startswith(f"{cell}-")]
    with contextlib.suppress(OSError):  # Another worker may be doing the same.
        oldest = sorted(_files(_DESCRIPTION), key=os.path.getmtime)[:-_MOST_FAILURES]
        for path in (*outdated, *oldest):
            os.unlink(path)
    return len(with_values) - len(outdated) < _MOST_WITH_VALUES


@dataclass
class _Tally:
    """This worker's failures in one cell."""

    pid: int = 0
    cell: int = 0
    count: int = 0
    seconds_left: float = 0


_tally = _Tally()


def _write(path: str, content: object) -> None:
    with open(path, "wb") as file:
        pickle.dump(content, file)


def keep(error: BaseException, trace: "_core.Trace", time: int, ends_worker: bool) -> str:
    """Keep a failure of this worker's, and return its name."""
    global _tally
    role, pid = roles.current, os.getpid()
    if (_tally.pid, _tally.cell) != (pid, role.cell):
        _tally = _Tally(pid, role.cell, 0, _SECONDS_FOR_VALUES if _make_room(role.cell) else 0)
    name = f"{role.cell}-{pid}-{min(_tally.count, _FAILURES_IN_CELL - 1)}"
    _tally.count += 1
    failure = WorkerFailure(
        name, role.label, pid, role.cell, time, ends_worker, trace, cause_of(error)
    )
    if _tally.seconds_left > 0:
        started = _core.steady_time()
        _write(_path(name, _FRAMES), _copy_chain(error))
        _tally.seconds_left -= _core.steady_time() - started
    else:
        with contextlib.suppress(FileNotFoundError):
            # Such frames belong to an earlier failure with this name.
            os.unlink(_path(name, _FRAMES))
    _write(_path(name, _DESCRIPTION), failure)
    return name
