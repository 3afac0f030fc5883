"""A guess, from its text, at the objects that the running code could change in place."""

import types
from collections.abc import Iterator

from xspawn import _core
from xspawn._transfer.changes import statements
from xspawn._transfer.changes.statements import AccessPath, CodeFacts
from xspawn._transfer.values import buffers


class Writers:
    """The guess, which caches its analysis for as long as the same functions are running."""

    def __init__(self) -> None:
        self._running: list[CodeFacts] = []
        self._exposed: list[tuple[AccessPath, CodeFacts, dict[str, object]]] = []

    def targets(self) -> Iterator[object]:
        """Yield the objects that could be changed, and the objects that own their memory."""
        frames = {statements.facts_of(frame.f_code): frame for frame in statements.users_frames()}
        if self._running != [*frames]:
            self._running = [*frames]
            found = statements.with_helpers((facts, at.f_globals) for facts, at in frames.items())
            self._exposed = [
                (access, facts, scope)
                for facts, scope in found
                for access in {each._replace(line=0) for each in facts.exposed if each.root}
            ]
        for access, facts, scope in self._exposed:
            own = _core.variables_of(frames[facts], [access.root]) if facts in frames else {}
            for obj in statements.resolve(access, facts, own, scope):
                if type(obj) not in (int, float, str, types.ModuleType):
                    yield from (obj, buffers.base_of(obj))
