"""What the notebook has run: its cells' text, and the few facts that live objects do not carry."""

import ast
import contextlib
import dis
import functools
import linecache
import os
import sys
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from xspawn import _core
from xspawn._base import roles
from xspawn._notebook.local_modules import LocalModules
from xspawn._transfer import generators, kinds, origin, settings
from xspawn._transfer.registry import ABSENT, Record

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_SHELLS_OWN = ("open", "get_ipython", "exit", "quit")


def _inner_statements(node: Any) -> Iterator[ast.stmt]:
    for field in ("body", "handlers", "cases", "orelse", "finalbody"):
        for child in getattr(node, field, ()):
            yield from [child] if isinstance(child, ast.stmt) else child.body


def _first_line(node: ast.stmt) -> int:
    decorators: list[ast.expr] = getattr(node, "decorator_list", [])
    return decorators[0].lineno if decorators else node.lineno


def _spans(statements: list[ast.stmt], lines: list[str]) -> list[tuple[int, int]]:
    """The smallest runs of whole lines that each hold whole definitions."""
    spans: list[tuple[int, int]] = []
    for node in statements:
        first, last = _first_line(node), node.end_lineno or node.lineno
        inner = [] if isinstance(node, _DEFINITIONS) else list(_inner_statements(node))
        # A block stays whole if its header may hold a lambda, or shares a line with a statement.
        if (
            inner
            and not any(lines[child.lineno - 1][: child.col_offset].strip() for child in inner)
            and not any("lambda" in line for line in lines[first - 1 : last])
        ):
            spans += _spans(inner, lines)
            continue
        if spans and first <= spans[-1][1]:
            first = spans.pop()[0]
        spans.append((first, last))
    return spans


def _dotted(node: ast.expr) -> list[str] | None:
    if isinstance(node, ast.Attribute):
        return (base := _dotted(node.value)) and [*base, node.attr]
    return [node.id] if isinstance(node, ast.Name) else None


def _assigned_paths(node: ast.stmt) -> Iterator[list[str]]:
    targets = list(getattr(node, "targets", ())) if isinstance(node, ast.Assign) else []
    if isinstance(node, (ast.AugAssign, ast.AnnAssign)):
        targets = [node.target]
    elif isinstance(node, ast.Expr):
        match node.value:
            case ast.Call(ast.Name("setattr"), [holder, ast.Constant(str(name)), _]):
                targets = [ast.Attribute(holder, name)]
    for target in targets:
        for each in getattr(target, "elts", [target]):
            if isinstance(each, ast.Attribute) and (path := _dotted(each)) and path[0] != "self":
                yield path


class History(origin.Origin):
    def __init__(self, shell: Any) -> None:
        super().__init__()
        self._shell = shell
        self.namespace = kinds.namespace_record(shell.user_ns)
        self.label = ""  # Of the running cell.
        self.labels: dict[int, str] = {}  # By the relay's number for a run of a cell.
        self.local_modules = LocalModules()
        self._untold: dict[str, tuple[str, str]] = {}
        self._bound: dict[str, tuple[int, str]] = {}
        self._classes: weakref.WeakKeyDictionary[type, tuple[str, int]] = (
            weakref.WeakKeyDictionary()
        )
        self._assignments: dict[str, None] = {}
        self._sources: dict[tuple[tuple[str, int], ...], tuple[str, list[int | None]]] = {}
        # Of the statement that is running, or has just run.
        self._names: tuple[str, ...] = ()
        self._line = 0
        self._new_classes: list[tuple[str, str, int]] = []
        self._new_paths: list[list[str]] = []

    def add_source(self, file: str, source: str, tree: ast.Module, lines_above: int = 0) -> None:
        lines = source.replace("\r\n", "\n").replace("\r", "\n").split("\n")
        self.cells.add(file, self.label, source, _spans(tree.body, lines), lines_above)
        self._untold[file] = self.label, source
        self._sources.clear()

    def prepare_fork(self) -> None:
        """A fork that crashes can give no more than file names and line numbers."""
        untold, self._untold = self._untold, {}
        for file, (label, source) in untold.items():
            roles.current.relay.add_cell(file, label, source)

    def add_whole(self, file: str, source: str, lines_above: int) -> None:
        """Text that is sent to workers as one piece."""
        lines = source.splitlines(keepends=True)
        linecache.cache[file] = len(source), None, lines, file
        self.cells.add(file, self.label, source, [(1, len(lines))], lines_above)
        self._sources.clear()

    def add_earlier(self, file: str, label: str, source: str) -> set[str]:
        """A cell that ran before xspawn was loaded. Returns the names that it mentions."""
        self.label, names = label, set[str]()
        tree = ast.parse(source)
        self.add_source(file, source, tree)
        for node in tree.body:
            statement = ast.Module([node], [])
            code = compile(statement, file, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True)
            self.begin_statement(statement, code)
            names.update(code.co_names)
            # The values are today's, so a name belongs to the last cell that bound it.
            self._names = tuple(
                i.argval for i in dis.get_instructions(code) if i.opname == "STORE_NAME"
            )
            for name in self._names:
                self._bound.pop(name, None)
            for name, _, _ in self._new_classes:
                with contextlib.suppress(TypeError, KeyError):
                    del self._classes[self._shell.user_ns[name]]
        self.end_statement()
        return names

    def begin_statement(self, tree: Any, code: types.CodeType) -> None:
        self.end_statement()
        self._names = code.co_names
        generators.note_statement(code.co_names)
        statements = list(tree.body) if isinstance(tree.body, list) else []
        self._line = statements[0].lineno if statements else 1
        pending = [(node, True) for node in reversed(statements)]
        while pending:
            node, at_top = pending.pop()
            if isinstance(node, ast.Import) and at_top:
                self.imports.update((alias.name, None) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and at_top and node.module and not node.level:
                self.imports[node.module] = None
                self.imports.update((f"{node.module}.{alias.name}", None) for alias in node.names)
            elif isinstance(node, ast.ClassDef) and at_top:
                self._new_classes.append((node.name, code.co_filename, node.lineno))
            self._new_paths += _assigned_paths(node)
            at_top = at_top and not isinstance(node, _DEFINITIONS)
            pending += [(child, at_top) for child in reversed(list(_inner_statements(node)))]

    def end_statement(self) -> None:
        values = self._shell.user_ns
        # A magic, such as %reset or %run, can bind any name.
        names = {*self._bound, *values} if "get_ipython" in self._names else self._names
        for name in names:
            value = values.get(name, ABSENT)
            if value is ABSENT:
                self._bound.pop(name, None)
            elif self._bound.get(name, (0,))[0] != id(value):
                self._bound[name] = id(value), self.label
            if name in self.namespace.addresses:
                self.namespace.epoch(name, value)  # Now, before its address can be reused.
        for name, file, line in self._new_classes:
            cls = values.get(name)
            if isinstance(cls, type) and type(cls).__hash__ is not None:
                self._classes.setdefault(cls, (file, line))
        self.assignments()
        self.local_modules.check(self._names, values, f"cell {self.label}, line {self._line}")
        self._names, self._new_classes, self._new_paths = (), [], []

    def assignments(self) -> list[str]:
        for first, *parents, last in self._new_paths:
            start = self._shell.user_ns.get(first)
            if not issubclass(type(start), (types.ModuleType, type)):
                continue
            holder: Any = functools.reduce(
                lambda o, n: getattr(o, "__dict__", {}).get(n), parents, start
            )
            if issubclass(type(holder), types.ModuleType):
                module, path = holder.__name__, last
            elif issubclass(type(holder), type) and kinds.is_found_by_name(holder):
                module, path = holder.__module__, f"{holder.__qualname__}.{last}"
            else:
                continue
            if module != "__main__" and settings.follows(module, path):
                self._assignments[f"{module}:{path}"] = None
                self.local_modules.exempt(module, path)
        return list(self._assignments)

    def cell_of(self, record: Record, name: str) -> str:
        if record is self.namespace:
            address, label = self._bound.get(name, (0, ""))
            value = self._shell.user_ns.get(name, ABSENT)
            return "" if value is ABSENT else label if address == id(value) else self.label
        obj = record.target()
        if record.kind is kinds.FUNCTION:
            return self.cells.label(obj.__code__.co_filename, obj.__code__.co_firstlineno)
        place = self.place_of_class(obj) if isinstance(obj, type) else None
        return self.cells.label(*place) if place else ""

    def is_shells_own(self, scope: Record, name: str) -> bool:
        hidden = self._shell.user_ns_hidden
        return name in _SHELLS_OWN and scope.target().get(name) is hidden.get(name, ABSENT)

    def place_of_class(self, cls: type) -> tuple[str, int] | None:
        for value in vars(cls).values():
            code = value.__code__ if type(value) is types.FunctionType else None
            is_own = code and code.co_qualname.startswith(f"{cls.__qualname__}.")
            if code and is_own and linecache.getline(code.co_filename, code.co_firstlineno):
                return code.co_filename, code.co_firstlineno
        if type(cls).__hash__ is not None and cls in self._classes:
            return self._classes[cls]
        running = [(file, line) for name, file, line in self._new_classes if name == cls.__name__]
        return running[-1] if running else None

    def write_source(self, places: list[tuple[str, int]]) -> tuple[str, list[int | None]]:
        key = tuple(places)
        if key not in self._sources:
            folder, shifts = self.cells.write_module(places, roles.current.workspace["folder"], {})
            self._sources[key] = os.path.join(folder, _core.SOURCE_FILE), shifts
        return self._sources[key]

    def warn_about(self, modules: Iterable[str]) -> None:
        self.local_modules.warn(modules)

    def libraries(self) -> list[str]:
        return [name for name in self.imports if name in sys.modules]


def require() -> History:
    roles.join_shell()
    if not isinstance(origin.current, History):
        raise RuntimeError("this works only in a notebook or in IPython")
    return origin.current
