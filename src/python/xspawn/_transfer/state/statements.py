"""What the text of a statement or function shows: its calls, and what it stores to."""

import ast
import dis
import functools
import linecache
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from xspawn._base import imports
from xspawn._transfer.registry import ABSENT
from xspawn._transfer.state import paths

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
# What these are given runs in a worker.
_HAND_OVERS = frozenset(
    [
        "submit",
        "apply_async",
        "map_async",
        "imap",
        "imap_unordered",
        "starmap",
        "starmap_async",
        "Process",
        "Pool",
        "launch",
        "ProcessPoolExecutor",
        "spawn",
        "notebook_launcher",
        "explain",
        "extract",
        "export",
    ]
)
_MOST_HELPERS = 300
# Methods by which the built-in containers change.
MUTATORS = frozenset(
    "append appendleft extend insert add update setdefault pop popitem popleft remove discard "
    "clear sort reverse".split()
)


class Chain(NamedTuple):
    """`a.b()[0]`. A step is "property", "item", "call" if it has no arguments, or "unknown"."""

    root: str
    steps: paths.Steps
    line: int

    @property
    def name(self) -> str:
        return self.root if not self.steps else str(self.steps[-1][1] or "")


class Call(NamedTuple):
    callee: Chain
    is_bare: bool  # Its result is dropped.
    is_argument: bool


def chain_of(node: ast.AST) -> Chain:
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
                return Chain(getattr(node, "id", ""), tuple(reversed(steps)), line)


class Facts:
    """Of the code that runs when these nodes do, which leaves out the bodies of functions."""

    def __init__(self, nodes: Iterable[ast.AST], file: str) -> None:
        self.file = file
        self.calls: list[Call] = []
        self.stores: list[Chain] = []
        self.exposed: list[Chain] = []  # Whatever it could change in place.
        self.names: set[str] = set()
        self.imported: dict[str, str] = {}  # By name, what it imports.
        self.defines_class = False
        # Not by recursion: a sum of a thousand terms is that deep.
        self._pending = [(node, False, False) for node in nodes][::-1]
        while self._pending:
            self._visit(*self._pending.pop())

    @property
    def can_change_modules(self) -> bool:
        return bool(self.calls or self.exposed or self.defines_class)

    def _add(self, nodes: Iterable[Any], is_bare: bool = False, is_argument: bool = False) -> None:
        self._pending += [(node, is_bare, is_argument) for node in nodes if node][::-1]

    def _visit(self, node: ast.AST, is_bare: bool, is_argument: bool) -> None:
        match node:
            case ast.Name(id=name):
                self.names.add(name)
                return
            case ast.Call():
                self._visit_call(node, is_bare, is_argument)
                return
            case ast.Expr(value=value):
                self._add([value], is_bare=True)
                return
            case ast.Import(names=aliases):
                for alias in aliases:
                    top = alias.name.partition(".")[0]
                    self.imported[alias.asname or top] = alias.name if alias.asname else top
            case ast.ImportFrom(module=module, names=aliases, level=0):
                self.imported.update((a.asname or a.name, f"{module}.{a.name}") for a in aliases)
            case ast.ClassDef():
                self.defines_class = True
            case ast.AugAssign(target=target):
                self.exposed.append(chain_of(target))
            case (
                ast.Attribute(ctx=ast.Store() | ast.Del())
                | ast.Subscript(ctx=ast.Store() | ast.Del())
            ):
                self.stores.append(chain_of(node))
                self.exposed.append(chain_of(node.value))
        for decorator in getattr(node, "decorator_list", ()):
            if type(decorator) is not ast.Call:
                self.calls.append(Call(chain_of(decorator), False, False))
        if isinstance(node, _FUNCTIONS):
            self._add(getattr(node, "decorator_list", [node.body]))
        else:
            self._add(ast.iter_child_nodes(node), is_argument=is_argument)

    def _visit_call(self, node: ast.Call, is_bare: bool, is_argument: bool) -> None:
        callee = chain_of(node.func)
        self.calls.append(Call(callee, is_bare, is_argument))
        arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
        match node:
            case ast.Call(ast.Name("setattr" | "delattr"), [holder, name, *_]):
                known = type(name) is ast.Constant and type(name.value) is str
                step = ("property", ast.literal_eval(name)) if known else ("unknown", None)
                root, steps, line = chain_of(holder)
                self.stores.append(Chain(root, (*steps, step), line))
        is_pools = callee.name in ("map", "apply") and "pool" in callee.root.lower()
        if callee.name in _HAND_OVERS or is_pools:
            arguments = [each for each in arguments if type(each) not in (ast.Name, ast.Lambda)]
        elif callee.steps or callee.root not in ("len", "print", "range", "enumerate", "zip"):
            self.exposed += [chain_of(each) for each in (node.func, *arguments)]
        self._add([node.func], is_argument=True)
        self._add(arguments, is_argument=True)


def stores_attributes(code: types.CodeType) -> bool:
    """Much quicker than `stores_in`."""
    inner = (each for each in code.co_consts if type(each) is types.CodeType)
    return dis.opmap["STORE_ATTR"] in code.co_code[::2] or any(map(stores_attributes, inner))


def stores_in(nodes: Iterable[ast.AST]) -> Iterator[Chain]:
    for node in (inner for each in nodes for inner in ast.walk(each)):
        if type(node) is ast.Attribute and type(node.ctx) is ast.Store:
            yield chain_of(node)


@functools.lru_cache(maxsize=64)
def _functions_in(source: str) -> dict[int, list[ast.AST]]:
    """The body of each, by its first line."""
    try:
        nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, _FUNCTIONS)]
    except (SyntaxError, ValueError, RecursionError):
        return {}
    bodies: dict[int, list[ast.AST]] = {}
    for node in nodes:
        first = [*getattr(node, "decorator_list", ()), node][0].lineno
        body: Any = node.body
        bodies.setdefault(first, []).extend(body if type(body) is list else [body])
    return bodies


def body_of(code: types.CodeType) -> list[ast.AST]:
    source = "".join(linecache.getlines(code.co_filename))
    return _functions_in(source).get(code.co_firstlineno, [])


@functools.lru_cache(maxsize=2048)
def _facts_of(code: types.CodeType, file: str) -> Facts:
    return Facts(body_of(code), file)


def facts_of(code: types.CodeType) -> Facts:
    return _facts_of(code, code.co_filename)  # Code from two files can be equal.


def users_frames() -> Iterator[types.FrameType]:
    frame = sys._getframe().f_back
    while frame:
        if imports.is_users(frame.f_globals):
            yield frame
        frame = frame.f_back


Scoped = tuple[Facts, dict[str, Any]]  # With its globals.


def _own(obj: object) -> dict[str, Any]:
    try:
        return paths.attributes_of(obj)
    except (AttributeError, TypeError):
        return {}


def _peek(obj: Any, name: str) -> Any:
    """getattr, as far as it goes without running code."""
    holders = obj.__mro__ if issubclass(type(obj), type) else (obj, *type(obj).__mro__)
    found = next((_own(each)[name] for each in holders if name in _own(each)), ABSENT)
    return found.__func__ if type(found) in (classmethod, staticmethod) else found


def resolve(chain: Chain, facts: Facts, *scopes: dict[str, Any]) -> list[Any]:
    """The object at the root and after each step, for as long as that is plain to see."""
    obj = next((scope[chain.root] for scope in scopes if chain.root in scope), ABSENT)
    if dotted := facts.imported.get(chain.root):
        module, _, name = dotted.rpartition(".")
        obj = sys.modules.get(dotted) or _peek(sys.modules.get(module), name)
    objects = []
    for how, key in (*chain.steps, ("", None)):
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
    """Those of the notebook or a local module that using this object may run."""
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


def with_helpers(start: Iterable[Scoped]) -> list[Scoped]:
    """These, and the user's functions that they may call."""
    found, seen = list(start), set()
    for facts, scope in found:
        if not facts.calls or len(found) > _MOST_HELPERS:
            continue
        mentioned = [scope[name] for name in facts.names if name in scope]
        for call in facts.calls:
            root = scope.get(call.callee.root)
            if call.callee.root in facts.imported or imports.is_local(root):
                mentioned += resolve(call.callee, facts, scope)[-1:]
        for function in (each for obj in mentioned for each in users_functions(obj)):
            if id(function.__code__) not in seen:
                seen.add(id(function.__code__))
                found.append((facts_of(function.__code__), function.__globals__))
    return found
