"""`%debug` and `%xspawn debug` after a worker's exception, from what failed_frames.py saved."""

import linecache
import re
import sys
from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING

from xspawn import _core
from xspawn._base import patching
from xspawn._notebook import history, tracebacks
from xspawn._workers import failed_frames, failed_values
from xspawn._workers.failed_frames import Frame, Link, WorkerFailure

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

# Failures that are more nanoseconds apart than this are unrelated, since a cell may catch one
# launch's failure and go on to another.
_LONGEST_CASCADE = 5 * 10**9


def _related_to(latest: WorkerFailure, failures: list[WorkerFailure]) -> list[WorkerFailure]:
    """Return the failures that may have led to one, that one included."""
    return [
        each
        for each in failures
        if each.cell == latest.cell and 0 <= latest.time - each.time < _LONGEST_CASCADE
    ]


def _first_cause(related: list[WorkerFailure]) -> WorkerFailure:
    return min(related, key=lambda each: (_core.is_knock_on(each.summary), each.time))


def describe(worker: str) -> str:
    """Render the frames and variables of a worker's latest failure, or else the first cause's."""
    failures = failed_frames.failures()
    candidates = [each for each in failures if each.worker == worker] if worker else failures
    if not candidates:
        return ""
    related = _related_to(failures[-1], failures)
    chosen = candidates[-1] if worker else _first_cause(related)
    text = _core.render_post_mortem(chosen.worker, chosen.trace)
    if others := sorted({each.worker for each in related} - {chosen.worker}):
        names = _core.names_of(others)
        text += f"\nFailed too: {names}. For one of them, use `%xspawn debug {others[0]}`.\n"
    return text


def _load(values: failed_frames.Values) -> dict[str, object]:
    return {name: failed_values.load(data) for name, data in values.items()}


def _rebuild(frame: Frame, worker: str, below: TracebackType | None) -> TracebackType:
    """Return a traceback entry above `below`, with a real frame that has the saved variables.

    Python cannot construct a frame, so this runs code that raises at the right line.
    """
    file, scope = frame.file, dict(getattr(sys.modules.get(frame.module), "__dict__", {}))
    if frame.cell:
        file, text = f"<{frame.cell} in {worker}>", history.require().texts.get(frame.cell, "")
        linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    code = compile("\n" * max(frame.line - frame.first_line, 0) + "1 / 0", file, "exec")
    code = code.replace(co_name=frame.function, co_firstlineno=frame.first_line)
    try:
        exec(code, {**scope, **_load(frame.shared)}, _load(frame.own))
    except ZeroDivisionError as error:
        # The traceback's first entry is this function's, and the second is that of the code.
        made = error.__traceback__ and error.__traceback__.tb_next
        assert made is not None
        return TracebackType(below, made.tb_frame, made.tb_lasti, frame.line)
    raise AssertionError("the code has not raised")


def _report_of(error: BaseException | None) -> str:
    report = error and (tracebacks.report_in(error) or tracebacks.report_in(error.__cause__))
    return _core.without_colour(report or "")


def _named(name: str, failures: list[WorkerFailure]) -> WorkerFailure | None:
    return next((each for each in failures if each.name == name), None)


def _behind(error: BaseException, failures: list[WorkerFailure]) -> WorkerFailure | None:
    """Return the worker's failure that the notebook has raised as this error."""
    report = _report_of(error)
    if not (pid := re.search(r"\(pid (\d+)\)", report)):
        return _named(failed_frames.cause_of(error), failures)
    alike = [each for each in failures if each.pid == int(pid[1]) and each.summary in report]
    # A call raises the first failure of its worker, and earlier cells may have had equal ones.
    return next((each for each in alike if each.cell == alike[-1].cell), None)


def _traceback_of(
    failure: WorkerFailure, failures: list[WorkerFailure]
) -> tuple[TracebackType | None, str]:
    """Rebuild a failure's traceback, and return it with the name of the innermost worker."""
    top, worker = None, failure.worker
    if cause := _named(failure.cause, failures):
        top, worker = _traceback_of(cause, failures)
    if links := failed_frames.chain_of(failure):
        top = _stack(links[0], failure.worker, top)
    return top, worker


def _stack(link: Link, worker: str, below: TracebackType | None) -> TracebackType | None:
    for frame in reversed(link.frames):
        below = _rebuild(frame, worker, below)
    return below


def _with_causes(top: TracebackType, failure: WorkerFailure) -> BaseException | TracebackType:
    """Return a chain of stand-ins for the debugger's `exceptions`, or `top` if there is none."""
    chain = failed_frames.chain_of(failure)
    if len(chain) < 2:
        return top
    errors: list[BaseException] = [
        type(link.type, (Exception,), {})(link.message) for link in chain
    ]
    errors[0].__traceback__ = top
    for later, earlier, link in zip(errors, errors[1:], chain[1:], strict=False):
        later.__cause__ = earlier.with_traceback(_stack(link, failure.worker, None))
    return errors[0]


class _PostMortem:
    def __init__(self, shell: "InteractiveShell") -> None:
        self._formatter = shell.InteractiveTB
        self._error_shown_at = 0.0  # The unit is a nanosecond, as for a failure's time.

    def note_error(self) -> None:
        self._error_shown_at = _core.steady_time() * 1e9

    def open(self, is_asked_for: bool) -> bool:
        """Debug the latest failure if that was a worker's, and tell whether it was."""
        error, failures = getattr(sys, "last_value", None), failed_frames.failures()
        # A plain process's failure is printed, and raises nothing in the notebook.
        later = [each for each in failures if each.ends_worker and each.time > self._error_shown_at]
        if later and is_asked_for:
            failure: WorkerFailure | None = _first_cause(_related_to(later[-1], later))
        else:
            failure = _behind(error, failures) if error else None
        top, worker = _traceback_of(failure, failures) if failure else (None, "")
        worker_has_frames = top is not None
        if worker_has_frames:
            print(f"These are copies of the variables that {worker} had.")
        elif error and _report_of(error):
            print("The worker has left no variables, so this is the notebook's own frame.")
            top = tracebacks.without_own_frames(error.__traceback__, from_worker=True)
            top = top and (top.tb_next or top)
        else:
            return False
        debugger = self._formatter.debugger_cls()
        debugger.reset()
        if failure and top and worker_has_frames and hasattr(debugger, "do_exceptions"):
            debugger.interaction(None, _with_causes(top, failure))
        else:
            debugger.interaction(None, top)
        return True


def install(shell: "InteractiveShell") -> None:
    post_mortem = _PostMortem(shell)

    @patching.wraps(shell, "_showtraceback")
    def show(original: Callable[..., object], *args: object, **kwargs: object) -> None:
        post_mortem.note_error()
        original(*args, **kwargs)

    @patching.wraps(shell, "debugger")
    def debug(original: Callable[[bool], object], force: bool = False) -> None:
        # With `%pdb on`, IPython itself calls this right after it has shown an error.
        if not ((force or shell.call_pdb) and post_mortem.open(is_asked_for=force)):
            original(force)
