"""A guess, from its text, at the objects that the running code could change in place."""

import ast
import builtins
import itertools
import sys
import types
from collections.abc import Iterator
from typing import NamedTuple

from xspawn import _core
from xspawn._base import imports
from xspawn._transfer.changes import statements
from xspawn._transfer.changes.statements import AccessPath, CodeFacts, access_path_of
from xspawn._transfer.values import buffers

_MOST_HELPERS = 300
# These built-ins do not change their arguments.
_READERS = (
    *(len, print, range, enumerate, zip, isinstance, repr, sorted, sum, min, max, abs, round),
    *(bool, int, float, str, list, tuple, dict, set),
)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class _Span(NamedTuple):
    """The source of one instruction. Its start and end are each a line and a column."""

    file: str
    start: tuple[int, int]
    end: tuple[int, int]

    def is_that_of(self, file: str, node: ast.Call) -> bool:
        # The instruction for a method's call may start only at the method's name.
        is_within = self.start >= (node.lineno, node.col_offset)
        return (
            self.file == file and is_within and self.end == (node.end_lineno, node.end_col_offset)
        )


def _only_reads(callee: object) -> bool:
    """Tell whether a callable is a built-in that changes neither its receiver nor an argument."""
    if type(callee) is types.MethodDescriptorType:
        is_containers = callee.__objclass__ in (dict, list, tuple, str)
        return is_containers and callee.__name__ not in statements.MUTATORS
    return any(callee is reader for reader in _READERS)


def _running_hand_over() -> _Span | None:
    """Return the user's call that is making this hand-over.

    There is none if a library has made it, since the library may also change its arguments.
    """
    frame: types.FrameType | None = sys._getframe()
    while frame and not imports.is_users(frame.f_globals):
        package, _, _ = str(frame.f_globals.get("__name__")).partition(".")
        if package != "xspawn" and package not in sys.stdlib_module_names:
            return None
        frame = frame.f_back
    if frame is None:
        return None
    # Each instruction takes two bytes.
    positions = itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None)
    line, end_line, column, end_column = (number or 0 for number in next(positions))
    return _Span(frame.f_code.co_filename, (line, column), (end_line, end_column))


class _Exposure:
    """The expressions through which one function or statement could change an object."""

    def __init__(
        self, code: types.CodeType, scope: dict[str, object], hand_overs: set[_Span]
    ) -> None:
        self.code, self.scope = code, scope
        self.facts: CodeFacts = statements.facts_of(code)
        self.exposed: set[AccessPath] = set()
        self.mentioned: list[object] = []  # Using these objects may run more of the user's code.
        self._hand_overs = hand_overs
        self._finished: set[ast.AST] = set()  # These nodes will not run again.
        pending = list(statements.body_of(code))
        if code.co_name == "<module>":  # A function may be called again, and its loops with it.
            for iterable in filter(None, map(self._iterable_of_submitting_loop, pending)):
                self._finished.update(ast.walk(iterable))
        while pending:
            pending += self._visit(pending.pop())

    def _iterable_of_submitting_loop(self, statement: ast.AST) -> ast.expr | None:
        """Return the iterable of a statement that is a loop of hand-overs, or else None.

        Python has evaluated that expression before the first hand-over. An iterable that holds a
        generator expression or a lambda is not returned, since that code runs during the loop.
        """
        loop = statement.value if isinstance(statement, ast.Assign | ast.Expr) else statement
        if isinstance(loop, ast.For):
            iterable = loop.iter
        elif isinstance(loop, _COMPREHENSIONS):
            iterable = loop.generators[0].iter
        else:
            return None
        is_lazy = any(type(each) in (ast.GeneratorExp, ast.Lambda) for each in ast.walk(iterable))
        return iterable if not is_lazy and any(map(self._is_hand_over, ast.walk(loop))) else None

    def _is_hand_over(self, node: ast.AST) -> bool:
        file = self.code.co_filename
        return type(node) is ast.Call and any(s.is_that_of(file, node) for s in self._hand_overs)

    def _expose(self, node: ast.AST) -> None:
        if node not in self._finished and (access := access_path_of(node)).root:
            self.exposed.add(access._replace(line=0))

    def _visit(self, node: ast.AST) -> list[ast.AST]:
        """Note what a node exposes, and return its parts that run in this process."""
        match node:
            case ast.Name(id=name) if name in self.scope and self.facts.calls:
                self.mentioned.append(self.scope[name])
            case ast.Call():
                return self._visit_call(node)
            case ast.AugAssign(target=target):
                self._expose(target)
            case (
                ast.Attribute(ctx=ast.Store() | ast.Del())
                | ast.Subscript(ctx=ast.Store() | ast.Del())
            ):
                self._expose(node.value)
        return statements.running_parts(node)

    def _visit_call(self, node: ast.Call) -> list[ast.AST]:
        arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
        if self._is_hand_over(node):
            # A function that is handed over runs in a worker, and the arguments are copied.
            computed = [each for each in arguments if type(each) not in (ast.Name, ast.Lambda)]
            return [node.func, *computed]
        callee = access_path_of(node.func)
        objects = statements.resolve(callee, self.facts, self.scope, vars(builtins))
        if callee.root in self.facts.imported or imports.is_local(self.scope.get(callee.root)):
            self.mentioned += objects[-1:]
        is_resolved = len(objects) == len(callee.steps) + 1
        if not (is_resolved and _only_reads(objects[-1])):
            for each in (node.func, *arguments):
                self._expose(each)
        return [node.func, *arguments]


class Writers:
    """A guess at the objects that the running code could change in place.

    The analysis is cached for as long as the same functions are running.
    """

    def __init__(self) -> None:
        # These calls have been seen to lead to a hand-over.
        self._hand_overs: set[_Span] = set()
        self._running: list[types.CodeType] = []
        self._exposures: list[_Exposure] = []

    def _analyse(self, frames: dict[types.CodeType, types.FrameType]) -> None:
        """Read the running code, and the user's functions that it may call."""
        self._running = list(frames)
        found = [_Exposure(code, at.f_globals, self._hand_overs) for code, at in frames.items()]
        seen = set(map(id, frames))
        for exposure in found:  # The loop appends to `found`, and so visits the helpers too.
            if len(found) > _MOST_HELPERS:
                break
            for obj in exposure.mentioned:
                for helper in statements.users_functions(obj):
                    if id(code := helper.__code__) not in seen:
                        seen.add(id(code))
                        found.append(_Exposure(code, helper.__globals__, self._hand_overs))
        for exposure in found:
            exposure.mentioned.clear()  # The analysis must keep no value alive.
        self._exposures = found

    def targets(self) -> Iterator[object]:
        """Yield the objects that could be changed, and the objects that own their memory.

        This is called during a hand-over.
        """
        frames = {frame.f_code: frame for frame in statements.users_frames()}
        if (span := _running_hand_over()) and span not in self._hand_overs:
            self._hand_overs.add(span)
            self._running = []  # The analysis depends on which calls are hand-overs.
        if self._running != list(frames):
            self._analyse(frames)
        for exposure in self._exposures:
            frame = frames.get(exposure.code)
            for access in exposure.exposed:
                own = _core.variables_of(frame, [access.root]) if frame else {}
                for obj in statements.resolve(access, exposure.facts, own, exposure.scope):
                    if type(obj) not in (int, float, str, types.ModuleType):
                        yield from (obj, buffers.base_of(obj))
