"""Stopping at the front end's breakpoints. kernel/debugger.cpp brings the debugger's requests.

A worker imports this only while there are breakpoints; _notebook/breakpoints.py tells it of them.
"""

import contextlib
import functools
import json
import os
import sys
import threading
import traceback
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

from xspawn import _core
from xspawn._base import imports, roles
from xspawn._base.json_text import as_json
from xspawn._transfer.model import cell_lines
from xspawn._workers import displays, streams
from xspawn._workers.inside import turns
from xspawn._workers.inside.variable_tree import VariableTree

if TYPE_CHECKING:
    from _typeshed import TraceFunction

# This is an object of the Debug Adapter Protocol, whose fields depend on the request.
DapFields = dict[str, Any]
# This is the first id of a worker's thread, frames and variables. kernel/debugger.cpp has the same
# number.
_THREAD = 1 << 30
_GOING_ON = ("continue", "next", "stepIn", "stepOut", "disconnect")


def _read(path: str) -> dict[str, Any]:
    """Return the content of a JSON file, or an empty dict if the file does not exist."""
    try:
        with open(path, "rb") as file:
            return dict(json.load(file))
    except FileNotFoundError:
        return {}


class _Breakpoints:
    """The front end's breakpoints, as the kernel last wrote them to a file."""

    def __init__(self) -> None:
        self.file = ""
        # This maps a cell's label to the path that the front end knows.
        self.cells: dict[str, str] = {}
        # This has each breakpoint's condition, by path and line.
        self.conditions: dict[str, dict[int, str]] = {}

    def read(self) -> None:
        self.conditions = {
            path: {each["line"]: each.get("condition") or "True" for each in marks}
            for path, marks in _read(self.file).items()
        }


_breakpoints = _Breakpoints()


class _Source(NamedTuple):
    """Where the front end shows some code."""

    path: str
    shift: int  # Adding this to a line number of the code gives the front end's.


@functools.lru_cache(maxsize=4096)
def _source_at(file: str, first: int) -> _Source | None:
    """Return where the front end shows some code, or None if the code is not the user's own."""
    if in_cell := cell_lines.location_of(file, first):
        cell, line = in_cell
        return _Source(_breakpoints.cells.get(cell, file), line - first)
    return _Source(file, 0) if imports.is_local_file(file) else None


def _source_of(code: CodeType) -> _Source | None:
    return _source_at(code.co_filename, code.co_firstlineno)


def _users_frames(frame: FrameType | None) -> list[FrameType]:
    return [f for f, _ in traceback.walk_stack(frame) if _source_of(f.f_code)] if frame else []


def _announce(event: str, **body: object) -> None:
    """Send an event of the Debug Adapter Protocol to the front end.

    It goes by the relay's socket and not by this worker's pipe, since one worker's "continued" must
    arrive before the next worker's "stopped".
    """
    fields = {"type": "event", "seq": 0, "event": event, "body": {"threadId": _THREAD, **body}}
    roles.current.relay.post(roles.current.cell, _core.Event.show("debug_event", fields))


class _Stop:
    """One stop at a breakpoint, with a method for each request of the Debug Adapter Protocol.

    Frames and values are numbered by their position in a list.
    """

    def __init__(self, frame: FrameType) -> None:
        self.frames = _users_frames(frame)
        self._locals = [each.f_locals for each in self.frames]
        self._tree = VariableTree(_THREAD)

    def close(self) -> None:
        self._tree.close()

    def _scopes(self, arguments: DapFields) -> tuple[dict[str, object], dict[str, object]]:
        """Return the globals and the locals of the frame that a request names."""
        at = max((arguments.get("frameId") or 0) - _THREAD, 0)
        return self.frames[at].f_globals, self._locals[at]

    def threads(self, arguments: DapFields) -> DapFields:
        return {"threads": [{"id": _THREAD, "name": roles.current.label}]}

    def stackTrace(self, arguments: DapFields) -> DapFields:
        frames = []
        for number, frame in enumerate(self.frames, _THREAD):
            path, shift = _source_of(frame.f_code) or ("", 0)
            name = f"{frame.f_code.co_name} [{roles.current.label}]"
            position = {"source": {"path": path}, "line": frame.f_lineno + shift, "column": 1}
            frames.append({"id": number, "name": name, **position})
        return {"stackFrames": frames, "totalFrames": len(frames)}

    def scopes(self, arguments: DapFields) -> DapFields:
        scope, own = self._scopes(arguments)
        references = {"Locals": self._tree.add_scope(own), "Globals": self._tree.add_scope(scope)}
        return {
            "scopes": [
                {"name": name, "variablesReference": reference, "expensive": False}
                for name, reference in references.items()
            ]
        }

    def variables(self, arguments: DapFields) -> DapFields:
        return {"variables": self._tree.children(arguments["variablesReference"])}

    def evaluate(self, arguments: DapFields) -> DapFields:
        try:
            code = compile(arguments["expression"], "<debugger>", "eval")
        except SyntaxError:
            code = compile(arguments["expression"], "<debugger>", "exec")
        value = eval(code, *self._scopes(arguments))
        described = self._tree.describe(arguments["expression"], value)
        return {"result": described.pop("value"), **described}

    def richInspectVariables(self, arguments: DapFields) -> DapFields:
        value = eval(arguments["variableName"], *self._scopes(arguments))
        return dict(zip(("data", "metadata"), displays.formatter().format(value), strict=True))

    def serve(self, socket: int) -> str:
        """Answer requests until one lets the worker go on, and return that one's command."""
        while packet := _core.receive(socket):
            data, _ = packet
            request = json.loads(data)
            command = str(request["command"])
            try:
                arguments = request.get("arguments") or {}
                if command in _GOING_ON:
                    body = dict(arguments)  # The caller carries these commands out.
                else:
                    body = getattr(self, command)(arguments)
                reply = {"success": True, "body": body}
            except Exception as error:
                reply = {"success": False, "message": f"{type(error).__name__}: {error}"}
            _core.send(socket, as_json(reply).encode(), [])
            if command in _GOING_ON:
                return command
        return "continue"


class _Tracer(threading.local):
    """The trace function, with each thread's state of stepping."""

    # During a step, this is the frame at whose next line the step ends.
    frame: FrameType | None = None
    is_stepping_in = False
    turn: turns.Turn | None = None

    def trace(self, frame: FrameType, event: str, _: object) -> "TraceFunction | None":
        if not (source := _source_of(frame.f_code)):
            return None
        if event == "call":
            return self.trace if self.frame or source.path in _breakpoints.conditions else None
        if event == "return" and frame is self.frame:
            self.frame = next(iter(_users_frames(frame.f_back)), None)
        elif event == "line":
            is_step = self.frame is not None and (frame is self.frame or self.is_stepping_in)
            if is_step or self._is_hit(frame, *source):
                self._stop(frame, *source, is_step)
        return self.trace

    def _is_hit(self, frame: FrameType, path: str, shift: int) -> bool:
        """Tell whether a breakpoint applies here. A condition that raises counts as true."""
        condition = _breakpoints.conditions.get(path, {}).get(frame.f_lineno + shift)
        with contextlib.suppress(Exception):
            return condition is not None and bool(eval(condition, frame.f_globals, frame.f_locals))
        return True

    def _stop(self, frame: FrameType, path: str, shift: int, is_step: bool) -> None:
        """Wait for this worker's turn, and then stay stopped until the user lets it go on."""
        self.turn = self.turn or turns.Turn()
        self.frame, command = None, "continue"
        self.turn.take()
        try:
            # The user may have removed the breakpoint while this worker waited.
            _breakpoints.read()
            if is_step or self._is_hit(frame, path, shift):
                command = self._attend(_Stop(frame), "step" if is_step else "breakpoint")
                _breakpoints.read()
        finally:
            self.turn.end(turns.STEP if self.frame else 0)
        self.is_stepping_in = command == "stepIn"

    def _attend(self, stop: _Stop, reason: str) -> str:
        """Serve the debugger during a stop, prepare any step, and return the last command."""
        streams.flush()
        near, far = _core.packet_sockets()
        try:
            roles.current.relay.offer_debugging(far)
            _announce("stopped", reason=reason, text=roles.current.label, allThreadsStopped=False)
            command = stop.serve(near)
        finally:
            stop.close()
            os.close(near)
            os.close(far)
            _announce("continued", allThreadsContinued=False)
        for frame in stop.frames:
            frame.f_trace = self.trace
        if command in ("next", "stepIn", "stepOut"):
            further = stop.frames[1:] if command == "stepOut" else stop.frames
            self.frame = further[0] if further else None
        return command


_tracer = _Tracer()


def refresh(path: str) -> None:
    """Read the breakpoints again, and trace this worker only if there are any."""
    told = _read(path)
    _breakpoints.file, _breakpoints.cells = told.get("breakpoints", ""), told.get("cells", {})
    _breakpoints.read()
    _source_at.cache_clear()
    function = _tracer.trace if _breakpoints.conditions else None
    sys.settrace(function)
    threading.settrace(function)
