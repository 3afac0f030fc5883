"""%debug after a worker's exception: its frames, made again from what it has left of them."""

import contextlib
import linecache
import os
import pickle
import re
import sys
from types import TracebackType
from typing import Any

from xspawn import _core
from xspawn._base import patching, roles
from xspawn._notebook import history, tracebacks
from xspawn._workers import failed_frames
from xspawn._workers.failed_frames import Failure, Frame


class _NotKept:
    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return f"<not kept: {self._text}>"


def _load(values: failed_frames.Values) -> dict[str, object]:
    loaded: dict[str, object] = {}
    for name, data in values.items():
        try:
            loaded[name] = _NotKept(data) if isinstance(data, str) else pickle.loads(data)
        except Exception as error:
            loaded[name] = _NotKept(f"loading it raised {error!r}")
    return loaded


def _rebuild(frame: Frame, worker: str, below: TracebackType | None) -> TracebackType:
    file, scope = frame.file, dict(getattr(sys.modules.get(frame.module), "__dict__", {}))
    if frame.cell:
        file, text = f"<{frame.cell} in {worker}>", history.require().texts.get(frame.cell, "")
        linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    code = compile("\n" * max(frame.line - frame.first_line, 0) + "1 / 0", file, "exec")
    code = code.replace(co_name=frame.function, co_firstlineno=frame.first_line)
    try:
        exec(code, {**scope, **_load(frame.shared)}, _load(frame.own))
    except ZeroDivisionError as error:
        made: Any = error.__traceback__ and error.__traceback__.tb_next
    return TracebackType(below, made.tb_frame, made.tb_lasti, frame.line)


def _failure_in(report: str) -> Failure | None:
    pid = re.search(r"\(pid (\d+)\)", report)
    paths = failed_frames.files() if pid and roles.current.opened else []
    for path in sorted(path for path in paths if pid and f"-{pid[1]}-" in os.path.basename(path)):
        with contextlib.suppress(OSError, EOFError), open(path, "rb") as file:
            if (failure := pickle.load(file)).summary in report:
                return failure  # type: ignore[no-any-return]
    return None


def install(shell: Any) -> None:
    @patching.wraps(shell.InteractiveTB, "debugger")
    def _(original: Any, force: bool = False) -> None:
        error, formatter = getattr(sys, "last_value", None), shell.InteractiveTB
        report = error and (tracebacks.report_in(error) or tracebacks.report_in(error.__cause__))
        if not (error and report and (force or formatter.call_pdb)):
            original(force)
            return
        top = None
        if failure := _failure_in(_core.without_colour(report)):
            print(f"These are copies of the variables that {failure.worker} had.")
            for frame in reversed(failure.frames):
                top = _rebuild(frame, failure.worker, top)
        else:
            print("The worker has left no variables, so this is the notebook's own frame.")
            top = tracebacks.without_own_frames(error.__traceback__, from_worker=True)
            top = top and (top.tb_next or top)
        debugger = formatter.debugger_cls()
        debugger.reset()
        debugger.interaction(None, top)
