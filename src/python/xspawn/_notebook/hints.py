"""Hints for two mistakes that raise no error: a lost change, and a tool meant for threads."""

import ast
import dis
import functools
import itertools
import queue
import re
import sys
import threading
from collections.abc import Iterator
from types import CodeType

from xspawn import _core
from xspawn._base import notices, options, roles
from xspawn._transfer.changes import fingerprints, statements
from xspawn._transfer.changes.statements import names_in, root_of
from xspawn._transfer.definitions import kinds
from xspawn._transfer.model import cell_lines, registry
from xspawn._transfer.send.capture import Capture
from xspawn._workers.inside import changes

_STORES = {"STORE_GLOBAL", "STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR"}
_FOR_THREADS: dict[type, str] = {
    type(threading.Lock()): "Lock",
    type(threading.RLock()): "RLock",
    **{getattr(threading, name): name for name in ("Event", "Semaphore", "Barrier", "Condition")},
    threading.BoundedSemaphore: "BoundedSemaphore",
    **dict.fromkeys((queue.Queue, queue.LifoQueue, queue.PriorityQueue), "Queue"),
}
# A function that uses one of these names has an effect outside its process.
_OUTSIDE = {"print", "open", "write", "to_csv", "save", "dump"}


@functools.lru_cache(maxsize=2048)
def _changed_by(code: CodeType, file: str) -> dict[str, int]:
    """Return the globals that the code may change, each with a line that does so.

    Globals that it uses as a cache are left out. `file` is only part of the cache's key.
    """
    stores = any(step.opname in _STORES for step in dis.get_instructions(code))
    if not (stores or statements.MUTATORS & {*code.co_names}):
        return {}
    changed: dict[str, int] = {}
    tested, added_to = set[str](), set[str]()
    for node in (inner for each in statements.body_of(code) for inner in ast.walk(each)):
        targets: list[ast.expr] = []
        match node:
            case ast.AugAssign(target=target):
                targets = [target]
                added_to.add(root_of(target))
            case ast.Assign(targets=given, value=value):
                targets = [part for each in given for part in getattr(each, "elts", [each])]
                added_to |= {*map(root_of, targets)} & names_in(value)
            case ast.Call(ast.Attribute(holder, method)) if method in statements.MUTATORS:
                targets = [holder]
                if method == "setdefault":
                    tested.add(root_of(holder))
                elif type(holder) is not ast.Name:
                    added_to.add(root_of(holder))
            case ast.Call(ast.Attribute(holder, "get")) | ast.UnaryOp(ast.Not(), holder):
                tested.add(root_of(holder))
            case ast.Compare(left, [ast.In() | ast.NotIn() | ast.Is() | ast.IsNot()], [right]):
                tested |= {root_of(left), root_of(right)}
            case ast.Call(ast.Name("hasattr"), [holder, _]):
                tested.add(root_of(holder))
            case ast.Try(body=[first, *_]) if type(first) in (ast.Return, ast.Assign, ast.Expr):
                tested |= names_in(getattr(first, "value", None) or first)
        for each in targets:
            changed.setdefault(root_of(each), each.lineno)
    wanted = _core.Mentions(code).globals - (tested - added_to)
    return {name: line for name, line in changed.items() if name in wanted}


def _functions(found: Capture) -> Iterator[CodeType]:
    for record in found.records.values():
        if record.kind is kinds.FUNCTION and record.target().__globals__ is found.main.target():
            yield record.target().__code__


def _loads(code: CodeType, after: int = -1) -> set[str]:
    """Return the globals that the code reads after this bytecode offset."""
    steps = (step for step in dis.get_instructions(code) if step.offset > after)
    return {step.argval for step in steps if step.opname in ("LOAD_NAME", "LOAD_GLOBAL")}


def _only_asks_if_locked(code: CodeType, name: str) -> bool:
    """Tell whether each use of a global is `name.locked`, so that it guards nothing there."""
    steps = itertools.pairwise(dis.get_instructions(code))
    uses = {after.argval for step, after in steps if step.argval == name}
    return uses == {"locked"} and not any(type(each) is CodeType for each in code.co_consts)


def _say(key: str, text: str) -> None:
    notices.warn_once(f"hint {key}", f"hint: {text}")


def _describe_line(code: CodeType, line: int) -> str:
    cell, line = cell_lines.location_of(code.co_filename, line) or ("a cell,", line)
    return f"{cell} line {line}"


class Hints:
    """The hints of one notebook, whose globals are `values`."""

    def __init__(self, values: dict[str, object]) -> None:
        self._values = values
        # This maps a global to the line where workers may change it, and to the fingerprint that
        # the notebook's value had when they got it.
        self._watched: dict[str, tuple[str, int]] = {}
        # These globals are read later by the code that has handed the work over.
        self._read_next: set[str] = set()
        self._handed_over_in: CodeType | None = None

    def review(self, found: Capture) -> list[str]:
        """Check a hand-over, and return the globals whose changes the workers must report."""
        if not options.get("hints") or not roles.is_host():
            return []
        self._point_out_thread_tools(found)
        watched = {}
        for code in _functions(found):
            for name, line in _changed_by(code, code.co_filename).items():
                packed = found.bindings.get((found.main.uid, name))
                if not packed or packed.shared or packed.descriptors or packed.remarks:
                    continue
                value = self._values.get(name)
                if type(value) is type(sys) or packed.problems or code.co_name == "<module>":
                    continue
                if (before := fingerprints.of_content(value, changes.EFFORT)) is not None:
                    watched[name] = _describe_line(code, line), before
        self._watched.update(watched)
        if watched:
            for frame in statements.users_frames():
                self._read_next |= _loads(frame.f_code, frame.f_lasti)
                self._handed_over_in = frame.f_code
        return list(watched)

    def after_statement(self, code: CodeType) -> None:
        """Give the hint for each global that this statement has read and only a worker changed."""
        if not self._watched:
            return
        read = self._read_next if code is self._handed_over_in else _loads(code)
        self._read_next, self._handed_over_in = set(), None
        for name in read & self._watched.keys():
            where, before = self._watched[name]
            if not roles.current.relay.was_changed(name):
                continue
            del self._watched[name]
            if fingerprints.of_content(self._values.get(name), changes.EFFORT) == before:
                _say(
                    f"lost {name}",
                    f"a worker changed `{name}` at {where}, but only its own copy: here it is as "
                    "it was. Return the result, or share it through a Queue, a Value or a Manager.",
                )

    def _point_out_thread_tools(self, found: Capture) -> None:
        """Warn of a threading lock, event or queue that the workers seem meant to share."""
        tools = [
            (n, self._values[n]) for n in found.named if type(self._values.get(n)) in _FOR_THREADS
        ]
        starts = [uid for uid, _ in found.bindings if registry.by_uid[uid].kind is kinds.START]
        process = registry.by_uid[starts[0]].target().get("process") if starts else None
        given = [*getattr(process, "_args", ()), *getattr(process, "_kwargs", {}).values()]
        tools += [("", each) for each in given if type(each) in _FOR_THREADS]
        words = found.named | found.attributes
        if not tools or any(re.search("(?i)thread|timer", word) for word in words):
            return
        is_shared = any(each.shared for each in found.bindings.values())
        for name, tool in tools:
            sort = _FOR_THREADS[type(tool)]
            users = [code for code in _functions(found) if not name or name in code.co_names]
            users = [code for code in users if not _only_asks_if_locked(code, name)]
            used = {word for code in users for word in code.co_names}
            if sort == "Queue":
                is_for_itself = bool({"put", "put_nowait"} & used and {"get", "get_nowait"} & used)
            elif sort == "Event":
                is_for_itself = not {"wait", "set", "is_set"} & used
            else:
                is_for_itself = bool(name) and not is_shared and not _OUTSIDE & used
            if users and not is_for_itself:
                code, home = users[0], "queue" if sort == "Queue" else "threading"
                steps = (s for s in dis.get_instructions(code) if name and s.argval == name)
                line = next((s.positions and s.positions.lineno for s in steps), None)
                subject = f"`{name}`" if name else "an argument"
                where = _describe_line(code, line or code.co_firstlineno)
                _say(
                    f"threads {name} {sort}",
                    f"{subject} at {where} is a {home}.{sort}, of which each process has its own "
                    f"copy. Use multiprocessing.{sort} instead.",
                )
