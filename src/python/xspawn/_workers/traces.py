"""Exceptions and stacks as the plain data that src/diagnose/trace.hpp describes."""

import contextlib
import errno
import linecache
import os
import sys
import traceback
from collections.abc import Callable, Iterable
from types import FrameType

from xspawn import _core
from xspawn._base import roles, sources
from xspawn._os.this import system
from xspawn._transfer.model import origin
from xspawn._workers import chunks, failed_frames, gpus, local_variables

_DEEPEST = 20
# This attribute of an exception, or of its cause, has the coloured text to show in a cell.
REPORT = "_xspawn_report"
# This attribute of a launch's exception has the rank and the pid of the first cause, and the
# report. It is a plain tuple, since the exception may be stored as a pickle.
ORIGIN = "_xspawn_origin"


def _frames(entries: Iterable[tuple[FrameType, int]]) -> "list[_core.Frame]":
    frames = []
    for frame, line in entries:
        file = frame.f_code.co_filename
        fields: _core.Frame = {"file": file, "line": line or 0, "function": frame.f_code.co_name}
        if roles.current.has_notebook and line and not os.path.exists(file):
            fields["cell"] = origin.current.cells.label(file, line)
            fields["text"] = linecache.getline(file, line).rstrip()
        elif text := sources.line_of(file, line or 0):
            fields["text"] = text
        frames.append(fields)
    return frames


def stack_of(frame: FrameType | None) -> "list[_core.Frame]":
    return _frames(reversed(list(traceback.walk_stack(frame)))) if frame else []


def _earlier(error: BaseException) -> BaseException | None:
    """Return the cause or the context that a traceback would show above this error."""
    if error.__cause__ is not None or error.__suppress_context__:
        return error.__cause__
    return error.__context__


def message_of(error: BaseException) -> str:
    """Return an exception's text with its notes, even if its `__str__` fails."""
    try:
        text = str(error)
    except Exception:
        text = "<its __str__ failed>"
    return "\n".join([text, *map(str, getattr(error, "__notes__", ()))])


def trace_of(error: BaseException, outer: tuple[int, ...] = ()) -> "_core.Trace":
    """Describe an exception and its chain. `outer` has the ids of those above it, to end cycles."""
    outer = (*outer, id(error))

    def traces(errors: Iterable[BaseException | None]) -> "list[_core.Trace]":
        fresh = [each for each in errors if each is not None and id(each) not in outer]
        return [trace_of(each, outer) for each in fresh] if len(outer) < _DEEPEST else []

    return {
        "type": type(error).__name__,
        "message": message_of(error),
        "frames": _frames(traceback.walk_tb(error.__traceback__)),
        "earlier": traces([_earlier(error)]),
        "earlier_is_cause": error.__cause__ is not None,
        "members": traces(error.exceptions[:50] if isinstance(error, BaseExceptionGroup) else ()),
    }


def time_raises() -> None:
    """Note when exceptions are raised. One may take seconds to unwind, while its peers fail."""
    monitoring = getattr(sys, "monitoring", None)
    tool = next((n for n in (4, 3) if monitoring and monitoring.get_tool(n) is None), None)
    if monitoring and tool:
        monitoring.use_tool_id(tool, "xspawn")
        monitoring.register_callback(tool, monitoring.events.RAISE, _core.note_raise)
        monitoring.set_events(tool, monitoring.events.RAISE)


def time_of(error: BaseException | None) -> int:
    """Return when the first exception of a chain was raised, in nanoseconds of the steady clock."""
    now = int(_core.steady_time() * 1e9)
    times = [now]
    while error is not None and len(times) < _DEEPEST:
        times.append(_core.raise_time(error) or now)
        error = _earlier(error)
    return min(times)


def shortage_behind(error: BaseException) -> list[str]:
    """Return advice if the error comes from a lack of shared memory.

    A lock or queue that finds shared memory full says no more than "No space left".
    """
    is_bare = isinstance(error, OSError) and error.errno == errno.ENOSPC and not error.filename
    with contextlib.suppress(OSError):
        if is_bare and "xspawn" not in message_of(error) and system.is_shared_memory_full():
            return _core.advice_for("out of shared memory")
    return []


def keep_frames(error: BaseException, ends_worker: bool = False) -> str:
    """Keep a failure for `%debug`. Return its name, or an empty string if it is not kept."""
    if not (roles.current.shows_in_notebook and isinstance(error, Exception)):
        return ""
    entries = list(traceback.walk_tb(error.__traceback__))[-failed_frames.DEEPEST :]
    frames: list[_core.Frame] = [
        {**fields, "locals": local_variables.locals_of(frame)}
        for fields, (frame, _) in zip(_frames(entries), entries, strict=True)
    ]
    trace: _core.Trace = {
        "type": type(error).__name__,
        "message": message_of(error),
        "frames": frames,
    }
    try:
        return failed_frames.keep(error, trace, time_of(error), ends_worker)
    except Exception:  # Neither a full disk nor an odd variable may hide the failure itself.
        return ""


def keep_for_debugging(error: BaseException, ends_worker: bool = False) -> None:
    """Add notes about a shortage of memory to an error, and keep its frames for `%debug`."""
    gpus.explain(error)
    for sentence in shortage_behind(error):
        error.add_note(f"xspawn: {sentence}")
    keep_frames(error, ends_worker)


def report_failure(error: BaseException) -> None:
    """Tell the relay of the exception that ends this worker."""
    keep_for_debugging(error, ends_worker=True)
    roles.current.emit(_core.Event.error(trace_of(error), time_of(error)))


def report_exit(leaving: SystemExit) -> None:
    """Tell the relay where `sys.exit` was called with a code that means a failure."""
    if leaving.code is not None and leaving.code != 0:
        roles.current.emit(_core.Event.exiting(_frames(traceback.walk_tb(leaving.__traceback__))))


def render_task_failure(error: BaseException) -> str:
    """Keep a task's failure for `%debug`, and return its coloured report."""
    keep_for_debugging(error)
    title = _core.alarm(f"{roles.current.label} (pid {os.getpid()}) failed")
    return f"{title}\n{chunks.failed_item()}" + _core.render_trace(trace_of(error))


def as_cause(sort: Callable[[str], BaseException], report: str) -> BaseException:
    """Wrap a report in a library's own remote-traceback exception, which a cell shows in colour."""
    cause: BaseException = sort(f'\n"""\n{_core.without_colour(report)}"""')
    setattr(cause, REPORT, report)
    return cause
