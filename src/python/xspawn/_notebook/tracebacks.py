"""Tracebacks in a cell, without xspawn's frames, with the worker's, and with advice."""

import sys
from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING

from xspawn import _core
from xspawn._base import roles
from xspawn._base.patching import assign, wraps
from xspawn._transfer.model import cell_lines
from xspawn._workers import traces

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

IN_CELL = "_xspawn_in_cell"  # This attribute marks a syntax error in the text of the running cell.
_OWN = roles.program("")
# These modules only raise a worker's error again, so their frames are of no use to the reader.
_MESSENGERS = ("multiprocessing", "concurrent.futures", "torch.multiprocessing")
# The reports of these errors end in a frame, where a reader looks for the error. Its line is
# therefore added at the end.
_WITHOUT_EXCEPTION = ("WorkerLost", "TimeoutError", "BrokenProcessPool", "ProcessExitedException")


def without_own_frames(tb: TracebackType | None, from_worker: bool) -> TracebackType | None:
    """Copy a traceback without xspawn's frames, or those that only pass on a worker's error."""
    shown: list[TracebackType] = []
    is_below_own = False
    while tb is not None:
        module = f"{tb.tb_frame.f_globals.get('__name__')}."
        is_messenger = from_worker and module.startswith(tuple(f"{name}." for name in _MESSENGERS))
        if from_worker and tb.tb_frame.f_code.co_name == "run_cell" and module.startswith("xspawn"):
            del shown[1:]  # This drops the call into which IPython turned a %%ranks cell.
        is_own = tb.tb_frame.f_code.co_filename.startswith(_OWN)
        is_below_own |= is_own and module.startswith("xspawn._ranks")
        is_our_wait = is_below_own and module in ("multiprocessing.connection.", "selectors.")
        if not (is_messenger or is_own or is_our_wait):
            shown.append(tb)
        tb = tb.tb_next
    for entry in reversed(shown):
        tb = TracebackType(tb, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return tb


def report_in(error: BaseException | None) -> str:
    """Return the worker's report that is attached to an exception, or "" if there is none."""
    return str(getattr(error, "__dict__", {}).get(traces.REPORT, ""))


def install(shell: "InteractiveShell") -> None:
    formatter = shell.InteractiveTB
    format_plainly = formatter.structured_traceback

    def structured_traceback(
        etype: type[BaseException],
        error: object,
        tb: object = None,
        *args: object,
        **kwargs: object,
    ) -> object:
        if not isinstance(error, BaseException) or not isinstance(tb, TracebackType):
            return format_plainly(etype, error, tb, *args, **kwargs)
        own, remote = report_in(error), report_in(error.__cause__)
        cause, suppressed = error.__cause__, error.__suppress_context__
        if remote:
            BaseException.__setattr__(error, "__cause__", None)
        try:
            parts = format_plainly(
                etype, error, without_own_frames(tb, bool(own or remote)), *args, **kwargs
            )
        finally:
            BaseException.__setattr__(error, "__cause__", cause)
            BaseException.__setattr__(error, "__suppress_context__", suppressed)
        if own or remote:
            # The report ends with the error itself, so IPython's last lines would repeat it.
            name = etype.__name__
            ends = [
                at
                for at, part in enumerate(parts)
                if _core.without_colour(part).startswith(f"{name}:")
            ]
            same = not own and f"\n{name}" in _core.without_colour(remote)
            title = _core.bold(name) + ":"
            if ends and (own or same):
                parts[ends[-1] :] = [] if same or name in _WITHOUT_EXCEPTION else [title]
            parts.append((own or remote).rstrip())
            if own and name in _WITHOUT_EXCEPTION:
                headline, _, _ = str(error).partition("\n")
                parts.append(f"\n{title} {headline}")
        if roles.current.opened_workspace:
            parts = [cell_lines.name_cells(part) for part in parts]
        advice = [] if own else _core.advice_for(traces.message_of(error))
        advice += traces.shortage_behind(error)
        return parts + [_core.bold("xspawn: ") + sentence for sentence in advice]

    @wraps(shell, "showsyntaxerror")
    def _(
        original: Callable[[object, bool], object],
        filename: object = None,
        running_compiled_code: bool = False,
    ) -> None:
        is_typed = IN_CELL in getattr(sys.exception(), "__dict__", ())
        original(filename, running_compiled_code and not is_typed)

    assign(formatter, "structured_traceback", structured_traceback)
