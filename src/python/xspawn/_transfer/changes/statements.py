"""Analysis of the text of a statement or function: its calls, and what it stores to."""

import ast
import functools
import linecache
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from xspawn._base import imports
from xspawn._transfer.model import paths
from xspawn._transfer.model.registry import ABSENT

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
# These methods change a built-in container in place.
MUTATORS = frozenset(
    [
        "append",
        "appendleft",
        "extend",
        "insert",
        "add",
        "update",
        "setdefault",
        "pop",
        "popitem",
        "popleft",
        "remove",
        "discard",
        "clear",
        "sort",
        "reverse",
    ]
)


class AccessPath(NamedTuple):
    """An expression such as `a.b()[0]`, as a root name and the steps from it.

    A step is "property", "item", "call" for a call without arguments, or "unknown".
    """

    root: str
    steps: paths.Steps
    line: int

    @property
    def name(self) -> str:
        if not self.steps:
            return self.root
        _, key = self.steps[-1]
        return str(key or "")


def access_path_of(node: ast.AST) -> AccessPath:
    steps: list[paths.Step] = []
    line = getattr(node, "lineno", 0)
    while True:
        match node:
            case ast.Attribute(value=node, attr=name):
                steps.append(("property", name))
            case ast.Subscript(value=node, slice=index):
                steps.append(
                    ("item", index.value) if type(index) is ast.Constant else ("unknown", None)
                )
            case ast.Call(func=node, args=args, keywords=keywords):
                steps.append(("unknown" if args or keywords else "call", None))
            case _:
                return AccessPath(getattr(node, "id", ""), tuple(reversed(steps)), line)


def root_of(node: ast.AST) -> str:
    """Return the name at which an expression such as `a.b[0]` starts, or "" if there is none."""
    return access_path_of(node).root


def names_in(*nodes: ast.AST) -> set[str]:
    """Return the names of the variables that occur in these nodes."""
    return {each.id for node in nodes for each in ast.walk(node) if type(each) is ast.Name}


def running_parts(node: ast.AST) -> list[ast.AST]:
    """Return the nodes inside a node that run when it does. A lambda counts as being called."""
    if isinstance(node, ast.Lambda):
        return [node.body]
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return list(node.decorator_list)
    return list(ast.iter_child_nodes(node))


class CodeFacts:
    """The calls, stores and imports of the code that runs when some AST nodes do.

    The bodies of functions that the nodes define with `def` are left out.
    """

    def __init__(self, nodes: Iterable[ast.AST], file: str) -> None:
        self.file = file
        self.calls: list[AccessPath] = []
        self.stores: list[AccessPath] = []
        # This maps each name that the code imports to a dotted path.
        self.imported: dict[str, str] = {}
        # The visit does not recurse, since a sum of a thousand terms is a tree that deep.
        pending = list(nodes)[::-1]
        while pending:
            self._visit(node := pending.pop())
            pending += reversed(running_parts(node))

    def _visit(self, node: ast.AST) -> None:
        match node:
            case ast.Call():
                self._visit_call(node)
            case ast.Import(names=aliases):
                for alias in aliases:
                    top = alias.name.partition(".")[0]
                    self.imported[alias.asname or top] = alias.name if alias.asname else top
            case ast.ImportFrom(module=module, names=aliases, level=0):
                self.imported.update((a.asname or a.name, f"{module}.{a.name}") for a in aliases)
            case (
                ast.Attribute(ctx=ast.Store() | ast.Del())
                | ast.Subscript(ctx=ast.Store() | ast.Del())
            ):
                self.stores.append(access_path_of(node))
        for decorator in getattr(node, "decorator_list", ()):
            if type(decorator) is not ast.Call:
                self.calls.append(access_path_of(decorator))

    def _visit_call(self, node: ast.Call) -> None:
        self.calls.append(access_path_of(node.func))
        match node:
            case ast.Call(ast.Name("setattr" | "delattr"), [holder, name, *_]):
                known = type(name) is ast.Constant and type(name.value) is str
                step = ("property", ast.literal_eval(name)) if known else ("unknown", None)
                root, steps, line = access_path_of(holder)
                self.stores.append(AccessPath(root, (*steps, step), line))


@functools.lru_cache(maxsize=64)
def _functions_in(source: str) -> dict[int, list[ast.AST]]:
    """Return the body of each function in the source, by the function's first line."""
    try:
        nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, _FUNCTIONS)]
    except (SyntaxError, ValueError, RecursionError):
        return {}
    bodies: dict[int, list[ast.AST]] = {}
    for node in nodes:
        if isinstance(node, ast.Lambda):
            bodies.setdefault(node.lineno, []).append(node.body)
        else:
            first = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            bodies.setdefault(first, []).extend(node.body)
    return bodies


def _statements_of(code: types.CodeType, source: str) -> list[ast.AST]:
    """Return the statements that a code object covers. IPython compiles each by itself."""
    lines = [line for _, _, line in code.co_lines() if line]
    try:
        body = ast.parse(source).body if lines else []
    except (SyntaxError, ValueError, RecursionError):
        return []
    return [n for n in body if n.lineno <= max(lines) and min(lines) <= (n.end_lineno or 0)]


def body_of(code: types.CodeType) -> list[ast.AST]:
    """Return the AST nodes of a function's body or a cell's statement, if the source is known."""
    source = "".join(linecache.getlines(code.co_filename))
    if code.co_name == "<module>":
        return _statements_of(code, source)
    return _functions_in(source).get(code.co_firstlineno, [])


@functools.lru_cache(maxsize=2048)
def _facts_of(code: types.CodeType, file: str) -> CodeFacts:
    return CodeFacts(body_of(code), file)


def facts_of(code: types.CodeType) -> CodeFacts:
    return _facts_of(code, code.co_filename)  # Code from two files can be equal.


def users_frames() -> Iterator[types.FrameType]:
    """Yield the frames on this stack that run the user's code, from the innermost."""
    frame = sys._getframe().f_back
    while frame:
        if imports.is_users(frame.f_globals):
            yield frame
        frame = frame.f_back


def _own(obj: object) -> dict[str, Any]:
    try:
        return paths.attributes_of(obj)
    except (AttributeError, TypeError):
        return {}


def _peek(obj: Any, name: str) -> Any:
    """Look an attribute up without running any code, and return ABSENT if that finds none."""
    holders = obj.__mro__ if issubclass(type(obj), type) else (obj, *type(obj).__mro__)
    found = next((_own(each)[name] for each in holders if name in _own(each)), ABSENT)
    return found.__func__ if type(found) in (classmethod, staticmethod) else found


def resolve(access: AccessPath, facts: CodeFacts, *scopes: dict[str, object]) -> list[object]:
    """Return the object at the root and after each step, as far as no code need run."""
    obj = next((scope[access.root] for scope in scopes if access.root in scope), ABSENT)
    if dotted := facts.imported.get(access.root):
        module, _, name = dotted.rpartition(".")
        obj = sys.modules.get(dotted) or _peek(sys.modules.get(module), name)
    objects = []
    for how, key in (*access.steps, ("", None)):
        if obj is ABSENT:
            break
        objects.append(obj)
        if how == "item" and type(obj) is dict:
            obj = obj.get(key, ABSENT)
        elif how == "item" and type(obj) in (list, tuple) and type(key) is int:
            obj = paths.read(obj, "members", key)
        else:
            obj = _peek(obj, key) if how == "property" else ABSENT
    return objects


def users_functions(obj: Any) -> Iterator[types.FunctionType]:
    """Yield the functions of the notebook or a local module that using this object may run."""
    if type(obj) is types.FunctionType:
        if imports.is_users(obj.__globals__):
            yield obj
        if type(inner := vars(obj).get("__wrapped__")) is types.FunctionType:
            yield from users_functions(inner)
        return
    for cls in (obj if issubclass(type(obj), type) else type(obj)).__mro__:
        if not imports.is_installed(str(vars(cls).get("__module__", "builtins"))):
            for member in list(vars(cls).values()):
                is_wrapped = type(member) in (classmethod, staticmethod)
                if type(member := member.__func__ if is_wrapped else member) is types.FunctionType:
                    yield from users_functions(member)
