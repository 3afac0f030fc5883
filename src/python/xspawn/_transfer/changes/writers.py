"""What the code that is running could change in place, by the look of its text."""

import types
from collections.abc import Iterator
from typing import Any

from xspawn import _core
from xspawn._transfer.changes import statements
from xspawn._transfer.changes.statements import Chain, Facts
from xspawn._transfer.values import buffers


class Writers:
    """It keeps what it has read of the code for as long as the same functions are running."""

    def __init__(self) -> None:
        self._running: list[Facts] = []
        self._exposed: list[tuple[Chain, Facts, dict[str, Any]]] = []

    def targets(self) -> Iterator[object]:
        """The objects, and those that hold their memory."""
        frames = {statements.facts_of(frame.f_code): frame for frame in statements.users_frames()}
        if self._running != [*frames]:
            self._running = [*frames]
            found = statements.with_helpers((facts, at.f_globals) for facts, at in frames.items())
            self._exposed = [
                (chain, facts, scope)
                for facts, scope in found
                for chain in {each._replace(line=0) for each in facts.exposed if each.root}
            ]
        for chain, facts, scope in self._exposed:
            own = _core.variables_of(frames[facts], [chain.root]) if facts in frames else {}
            for obj in statements.resolve(chain, facts, own, scope):
                if type(obj) not in (int, float, str, types.ModuleType):
                    yield from (obj, buffers.base_of(obj))
