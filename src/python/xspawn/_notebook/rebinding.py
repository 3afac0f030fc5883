"""Detection of a cell that binds a global again to the same object, as `step = 0` may.

That leaves no trace in the namespace, and yet live workers must get the name again. So the
instructions that store to a global report themselves, through sys.monitoring. Nothing is watched
while there is no live worker.
"""

import dis
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any

from xspawn._transfer.model.registry import Record

_monitoring: Any = getattr(sys, "monitoring", None)  # sys.monitoring is new in Python 3.12.
# Python reserves the other tool ids for debuggers, coverage, profilers and optimizers.
_FREE_TOOLS = 4, 3
# After this many reports, each store falls silent until the next statement or hand-over. So a hot
# loop runs at its full speed, and a loop of `submit` need not turn its stores on again each time.
_MOST_REPORTS = 100


def _inner_code(code: types.CodeType) -> Iterator[types.CodeType]:
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield constant
            yield from _inner_code(constant)


def _stores_in(code: types.CodeType) -> dict[int, str]:
    """Return the global that each instruction binds, by the instruction's offset."""
    wanted = ("STORE_GLOBAL", "STORE_NAME") if code.co_name == "<module>" else ("STORE_GLOBAL",)
    steps = dis.get_instructions(code)
    return {step.offset: step.argval for step in steps if step.opname in wanted}


class _Code:
    """The watch on one statement or function of the notebook. It does not keep the code alive."""

    def __init__(self, code: types.CodeType, known: dict[int, "_Code"]) -> None:
        address = id(code)
        self.find = weakref.ref(code, lambda _: known.pop(address, None))
        self.stores: dict[int, str] | None = None  # The stores are read when they are first needed.
        self.is_watched = False


class Rebindings:
    def __init__(self, namespace: Record) -> None:
        self._namespace = namespace
        # The keys are ids, since code objects compare by content.
        self._known: dict[int, _Code] = {}
        self._unwatched: list[_Code] = []
        self._tool: int | None = None
        self._is_on = False
        self._reports = 0

    def begin_statement(self, code: types.CodeType) -> None:
        for each in (code, *_inner_code(code)):
            self._known[id(each)] = entry = _Code(each, self._known)
            if self._is_on:
                self._unwatched.append(entry)
        self._watch_due()

    def end_statement(self, code: types.CodeType) -> None:
        """Note a finished statement's bindings, where sys.monitoring is not available.

        Only a statement with no branch is then known to have bound its names.
        """
        if self._is_on and self._tool is None:
            has_branch = any(step.opcode in dis.hasjrel for step in dis.get_instructions(code))
            if not has_branch:
                for name in _stores_in(code).values():
                    self._namespace.sent.note_binding(name)

    def note_hand_over(self) -> None:
        """Begin or renew the watch, since work has gone to workers that may be handed more."""
        if not self._is_on:
            self._is_on, self._unwatched = True, list(self._known.values())
            self._take_tool()
        self._watch_due()

    def stop(self) -> None:
        """Give up all watching, since no live worker is left."""
        self._is_on, self._unwatched = False, []
        if self._tool is not None:
            for entry in list(self._known.values()):
                if entry.is_watched and (code := entry.find()):
                    _monitoring.set_local_events(self._tool, code, 0)
                entry.is_watched = False
            _monitoring.register_callback(self._tool, _monitoring.events.INSTRUCTION, None)
            _monitoring.free_tool_id(self._tool)
            self._tool = None

    def _take_tool(self) -> None:
        free = (tool for tool in _FREE_TOOLS if _monitoring and not _monitoring.get_tool(tool))
        if (tool := next(free, None)) is not None:
            _monitoring.use_tool_id(tool, "xspawn")
            _monitoring.register_callback(tool, _monitoring.events.INSTRUCTION, self._note_step)
            self._tool = tool

    def _watch_due(self) -> None:
        """Turn on instruction events for the code that is new, or whose events were disabled."""
        due, self._unwatched, self._reports = self._unwatched, [], 0
        if self._tool is not None:
            for entry in due:
                if (code := entry.find()) is None:
                    continue
                if entry.stores is None:
                    entry.stores = _stores_in(code)
                if entry.stores:
                    # Turning the events off and on again brings back those that were disabled.
                    _monitoring.set_local_events(self._tool, code, 0)
                    _monitoring.set_local_events(self._tool, code, _monitoring.events.INSTRUCTION)
                    entry.is_watched = True

    def _note_step(self, code: types.CodeType, offset: int) -> object:
        """Handle sys.monitoring's INSTRUCTION event, and disable it for all but the stores."""
        entry = self._known.get(id(code))
        if entry is None or not entry.stores or offset not in entry.stores:
            return _monitoring.DISABLE
        self._namespace.sent.note_binding(entry.stores[offset])
        self._reports += 1
        if self._reports <= _MOST_REPORTS:
            return None
        self._unwatched.append(entry)
        return _monitoring.DISABLE
