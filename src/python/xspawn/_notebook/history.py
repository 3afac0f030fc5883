"""The notebook's history: its cells' text, and the few facts that live objects do not carry."""

import ast
import dis
import linecache
import os
import sys
import types
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from xspawn import _core
from xspawn._base import roles
from xspawn._notebook.breakpoints import Breakpoints
from xspawn._notebook.hints import Hints
from xspawn._notebook.lost_arguments import LostArguments
from xspawn._notebook.rebinding import Rebindings
from xspawn._notebook.scripts.past import PastCells
from xspawn._transfer.changes import retained
from xspawn._transfer.definitions import kinds
from xspawn._transfer.model import origin, registry
from xspawn._transfer.model.registry import ABSENT, Record
from xspawn._transfer.modules import watch
from xspawn._transfer.modules.getters import CellText
from xspawn._transfer.send import sender
from xspawn._transfer.send.capture import Capture

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_SHELLS_OWN = ("open", "get_ipython", "exit", "quit")


def _inner_statements(node: ast.AST) -> Iterator[ast.stmt]:
    for field in ("body", "handlers", "cases", "orelse", "finalbody"):
        for child in getattr(node, field, ()):
            yield from [child] if isinstance(child, ast.stmt) else child.body


def _first_line(node: ast.stmt) -> int:
    decorators: list[ast.expr] = getattr(node, "decorator_list", [])
    return decorators[0].lineno if decorators else node.lineno


def _spans(statements: list[ast.stmt], lines: list[str]) -> list[tuple[int, int]]:
    """Return the smallest ranges of whole lines that each hold whole definitions."""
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


class ClassLocations:
    """The location of each class statement, keyed by id since a metaclass may define `==`."""

    def __init__(self) -> None:
        self._locations: dict[int, tuple[weakref.ref[type], origin.SourceLocation]] = {}

    def add(self, cls: type, location: origin.SourceLocation) -> None:
        address, locations = id(cls), self._locations
        if address not in locations:
            locations[address] = weakref.ref(cls, lambda _: locations.pop(address, None)), location

    def discard(self, cls: object) -> None:
        self._locations.pop(id(cls), None)

    def find(self, cls: type) -> origin.SourceLocation | None:
        _, location = self._locations.get(id(cls), (None, None))
        return location


class History(origin.Origin):
    """The origin of definitions in a notebook, which the session tells of each statement."""

    def __init__(self, shell: "InteractiveShell", breakpoints_file: str) -> None:
        super().__init__()
        self._shell = shell
        self.namespace: Record = kinds.namespace_record(shell.user_ns)
        self.label = ""  # This is the label of the running cell.
        self.labels: dict[int, str] = {}  # The keys are the relay's numbers for runs of cells.
        # These map a cell's label to its text as it was typed, and to the file name by which the
        # front end knows it.
        self.texts: dict[str, str] = {}
        self.files: dict[str, str] = {}
        self.past = PastCells(shell.user_ns)
        self._breakpoints = Breakpoints(shell, breakpoints_file)
        self._hints = Hints(shell.user_ns)
        self._lost_arguments = LostArguments(shell.user_ns)
        self.rebindings = Rebindings(self.namespace)
        self.watch = watch.start(in_notebook=True)
        # The relay has not yet been told of these cells; see `prepare_fork`.
        self._untold: dict[str, tuple[str, str]] = {}
        # This maps each global to its value's id, and to the label of the cell that bound it.
        self._bound: dict[str, tuple[int, str]] = {}
        self._classes = ClassLocations()
        self._sources: dict[tuple[origin.SourceLocation, ...], tuple[str, list[int | None]]] = {}
        # These describe the statement that is running, or has just run.
        self._code: types.CodeType | None = None
        self._names: tuple[str, ...] = ()
        self._loop_targets: set[str] = set()
        self._new_classes: list[tuple[str, str, int]] = []

    def add_cell(self, number: int, file: str, text: str) -> None:
        label = f"In[{number}]"
        self.label = label
        self.labels[roles.current.cell] = label
        self.files[label], self.texts[label] = file, text
        self.watch.begin_cell(label)
        self._breakpoints.tell_workers(self.files)

    def label_of(self, cell: int) -> str:
        return self.labels.get(getattr(roles.current, "cell_of_branch", {}).get(cell, cell), "")

    def note_launch(
        self,
        function: object,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        nprocs: int,
        variables: Mapping[str, str],
    ) -> None:
        self.past.note_launch(function, args, kwargs, nprocs, variables)

    def note_live_workers(self) -> None:
        self.rebindings.note_hand_over()

    def review(self, found: Capture, is_for_kept_module: bool) -> list[str]:
        self._breakpoints.warn_if_passed(found, self.files, in_job=is_for_kept_module)
        return [] if is_for_kept_module else self._hints.review(found)

    def review_call(
        self, function: object, args: Sequence[object], kwargs: Mapping[str, object], is_task: bool
    ) -> list[origin.WatchedArgument]:
        return self._lost_arguments.review(function, args, kwargs, is_task)

    def add_source(
        self,
        file: str,
        source: str,
        tree: ast.Module,
        lines_above: int = 0,
        is_earlier: bool = False,
    ) -> None:
        lines = source.replace("\r\n", "\n").replace("\r", "\n").split("\n")
        self.cells.add(file, self.label, source, _spans(tree.body, lines), lines_above)
        self._untold[file], self.lines_above[file] = (self.label, source), lines_above
        self._sources.clear()
        self.watch.ledger.getters.add(CellText(self.label, file, source, lines_above, is_earlier))

    def prepare_fork(self) -> None:
        """Give the relay the cells' text, since a crashed fork reports only files and lines."""
        untold, self._untold = self._untold, {}
        for file, (label, source) in untold.items():
            roles.current.relay.add_cell(file, label, source)

    def add_whole(self, file: str, source: str, lines_above: int) -> None:
        """Add source text that is sent to workers in one piece, such as a %%ranks cell."""
        lines = source.splitlines(keepends=True)
        linecache.cache[file] = len(source), None, lines, file
        self.cells.add(file, self.label, source, [(1, len(lines))], lines_above)
        self.lines_above[file] = lines_above
        self._sources.clear()

    def add_earlier(self, file: str, label: str, source: str) -> set[str]:
        """Add a cell that ran before xspawn was loaded, and return the names that it mentions."""
        self.label, names = label, set[str]()
        self.past.add_earlier(label, file, source)
        tree = ast.parse(source)
        self.add_source(file, source, tree, is_earlier=True)
        for node in tree.body:
            statement = ast.Module([node], [])
            code = compile(statement, file, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True)
            self._note_statement([node], code)
            names.update(code.co_names)
            # Only the present values are known, so a name belongs to the last cell that bound it.
            self._names = tuple(
                i.argval for i in dis.get_instructions(code) if i.opname == "STORE_NAME"
            )
            for name in self._names:
                self._bound.pop(name, None)
            for name, _, _ in self._new_classes:
                self._classes.discard(self._shell.user_ns.get(name))
        self.end_statement()
        return names

    def begin_statement(
        self, tree: "ast.Module | ast.Interactive | ast.Expression", code: types.CodeType
    ) -> None:
        statements: list[ast.stmt]
        if isinstance(tree, ast.Expression):
            statements = [ast.copy_location(ast.Expr(tree.body), tree.body)]
        else:
            statements = tree.body
        self._note_statement(statements, code)
        self.rebindings.begin_statement(code)
        self._code, file = code, code.co_filename
        line = _first_line(statements[0]) if statements else 1
        self.watch.begin_statement(line + self.lines_above.get(file, 0), file, line)

    def _note_statement(self, statements: list[ast.stmt], code: types.CodeType) -> None:
        """End the previous statement, and note this one's imports, loop variables and classes."""
        self.end_statement()
        self._names = code.co_names
        pending = [(node, True) for node in reversed(statements)]
        while pending:
            node, at_top = pending.pop()
            if isinstance(node, ast.Import) and at_top:
                self.imports.update((alias.name, None) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and at_top and node.module and not node.level:
                self.imports[node.module] = None
                self.imports.update((f"{node.module}.{alias.name}", None) for alias in node.names)
            elif isinstance(node, ast.For | ast.AsyncFor) and at_top:
                self._loop_targets.update(getattr(each, "id", "") for each in ast.walk(node.target))
            elif isinstance(node, ast.ClassDef) and at_top:
                self._new_classes.append((node.name, code.co_filename, node.lineno))
            at_top = at_top and not isinstance(node, _DEFINITIONS)
            pending += [(child, at_top) for child in reversed(list(_inner_statements(node)))]

    def end_statement(self) -> None:
        """Note what the last statement has bound, release unused values, and give due hints."""
        values = self._shell.user_ns
        if self._code:
            self.rebindings.end_statement(self._code)
        # A magic, such as %reset or %run, can bind any name.
        names = {*self._bound, *values} if "get_ipython" in self._names else self._names
        for name in names:
            value = values.get(name, ABSENT)
            if value is ABSENT:
                self._bound.pop(name, None)
            else:
                address, _ = self._bound.get(name, (0, ""))
                if address != id(value):
                    self._bound[name] = id(value), self.label
                    if name in self._loop_targets:
                        self.loop_variables.add(name)
                    else:
                        self.loop_variables.discard(name)
            if name in self.namespace.sent.addresses:
                # This must happen now, before the old value's address can be reused.
                self.namespace.sent.epoch(name, value)
        for name, file, line in self._new_classes:
            cls = values.get(name)
            if issubclass(type(cls), type):
                self._classes.add(cls, (file, line))
        if not self.namespace.sent.addresses.keys().isdisjoint(names):
            sender.audit_all()  # A live pool must not keep a value that the name has lost.
        with registry.lock:
            registry.check_pins(keep=self.namespace)
            retained.release_unused(values)
        if self._code:
            self._hints.after_statement(self._code)
            self._lost_arguments.after_statement(self._code)
        self._code, self._names, self._new_classes, self._loop_targets = None, (), [], set()

    def cell_of(self, record: Record, name: str) -> str:
        if record is self.namespace:
            address, label = self._bound.get(name, (0, ""))
            value = self._shell.user_ns.get(name, ABSENT)
            if value is ABSENT:
                return ""
            return label if address == id(value) else self.label
        obj = record.target()
        if record.kind is kinds.FUNCTION:
            return self.cells.label(obj.__code__.co_filename, obj.__code__.co_firstlineno)
        location = self.location_of_class(obj) if isinstance(obj, type) else None
        return self.cells.label(*location) if location else ""

    def is_shells_own(self, scope: Record, name: str) -> bool:
        hidden = self._shell.user_ns_hidden
        return name in _SHELLS_OWN and scope.target().get(name) is hidden.get(name, ABSENT)

    def location_of_class(self, cls: type) -> origin.SourceLocation | None:
        for value in vars(cls).values():
            code = value.__code__ if type(value) is types.FunctionType else None
            is_own = code and code.co_qualname.startswith(f"{cls.__qualname__}.")
            if code and is_own and linecache.getline(code.co_filename, code.co_firstlineno):
                return code.co_filename, code.co_firstlineno
        if location := self._classes.find(cls):
            return location
        running = [(file, line) for name, file, line in self._new_classes if name == cls.__name__]
        return running[-1] if running else None

    def write_source(self, locations: list[origin.SourceLocation]) -> tuple[str, list[int | None]]:
        key = tuple(locations)
        written = self._sources.get(key)  # Another thread may clear the dict at any moment.
        if written is None or not os.path.exists(written[0]):
            folder, shifts = self.cells.write_module(
                locations, roles.current.workspace["folder"], {}
            )
            written = self._sources[key] = os.path.join(folder, _core.SOURCE_FILE), shifts
        return written

    def libraries(self) -> list[str]:
        return [name for name in self.imports if name in sys.modules]


def require() -> History:
    """Return the notebook's history, or raise RuntimeError outside IPython."""
    roles.join_shell()
    if not isinstance(origin.current, History):
        raise RuntimeError("this works only in a notebook or in IPython")
    return origin.current
