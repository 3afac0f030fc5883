"""What the text of a statement or function suggests that it reads, binds and changes.

All of this is a guess. It picks the statements that are worth trying, and the check decides.
"""

import ast
from collections.abc import Iterable, Iterator

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
# A statement that only calls one of these is there for what it shows.
_SHOWING = frozenset(
    [
        "print",
        "pprint",
        "display",
        "repr",
        "len",
        "type",
        "list",
        "sorted",
        "sum",
        "min",
        "max",
        "mean",
        "std",
        "head",
        "tail",
        "describe",
        "info",
        "keys",
        "values",
        "items",
        "get",
        "count",
        "size",
        "item",
        "tolist",
        "value_counts",
        "unique",
        "nunique",
        "corr",
        "sample",
        "score",
        "predict",
        "plot",
        "show",
        "imshow",
        "scatter",
        "hist",
        "bar",
        "summary",
        "explain",
        "extract",
        "export",
        "launch",
        "debug",
        "warning",
        "error",
    ]
)
# These change their receiver and leave their arguments alone.
_COLLECTING = frozenset(["append", "extend", "add", "update", "insert", "setdefault"])


def root_of(node: ast.AST) -> str:
    """Return the name that an expression such as `a.b[0].c()` starts from, if there is one."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Starred | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def last_word(node: ast.AST) -> str:
    """Return `c` for `a.b.c`, and for `c`."""
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""


def arguments_of(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(each.value for each in call.keywords)]


def own_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yield these nodes and those inside them, without entering nested scopes."""
    pending = list(nodes)
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, (*FUNCTIONS, ast.ClassDef, *COMPREHENSIONS)):
            pending += ast.iter_child_nodes(node)


def bound_by(node: ast.AST) -> list[str]:
    """Return the names that this one node binds or deletes."""
    match node:
        case ast.Name(name, ast.Store() | ast.Del()):
            return [name]
        case ast.alias(name, other):
            return [other or name.partition(".")[0]]
        case ast.MatchMapping(rest=name) | ast.MatchAs(name=name) | ast.MatchStar(name=name):
            return [name] if name else []
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() | ast.ExceptHandler():
            return [node.name] if node.name else []
    return []


def _names_bound_in(nodes: Iterable[ast.AST]) -> set[str]:
    return {name for node in own_scope(nodes) for name in bound_by(node)}


def read_before_bound(nodes: Iterable[ast.AST], bound: set[str]) -> set[str]:
    """Return at least the names whose earlier values these statements may read.

    The names that they bind in any case are added to `bound`.
    """
    found: set[str] = set()
    for node in nodes:
        match node:
            case ast.For(target, source, body, rest):
                found |= read_before_bound([source], bound)
                found |= read_before_bound([target, *body], bound | _names_bound_in([target]))
                found |= read_before_bound(rest, {*bound})
            case ast.If(test, body, rest) | ast.While(test, body, rest):
                in_body, in_rest = {*bound}, {*bound}
                found |= read_before_bound([test, *body], in_body)
                found |= read_before_bound(rest, in_rest)
                bound |= in_body & in_rest
            case ast.With(items, body):
                found |= read_before_bound([*items, *body], bound)
            case ast.Try(body, handlers, rest, last):
                found |= read_before_bound(handlers, {*bound})
                found |= read_before_bound([*body, *rest, *last], bound)
            case _:
                names = [each for each in ast.walk(node) if isinstance(each, ast.Name)]
                if not isinstance(node, ast.AugAssign):
                    names = [each for each in names if not isinstance(each.ctx, ast.Store)]
                found |= {each.id for each in names} - bound
                bound |= _names_bound_in([node])
    return found


def _body(function: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> list[ast.AST]:
    return [function.body] if isinstance(function, ast.Lambda) else [*function.body]


class Effects:
    """The effects on globals of the code that runs when some nodes do.

    The bodies of the functions that the nodes define do not run then, and have their own entries in
    `functions`. `local` has the names that are not globals here.
    """

    def __init__(self, nodes: list[ast.AST], local: frozenset[str] = frozenset()) -> None:
        self.nodes = nodes
        self.method = ""  # The method's name, if the nodes are the body of a method.
        self.loads: set[str] = set()
        self.binds: set[str] = set()
        self.stores: set[str] = set()  # The code assigns to an item or attribute of these names.
        # The code passes these names to a call that may change their values.
        self.touches: set[str] = set()

        self.calls: list[ast.Call] = []
        # The last word of each callee, such as `fit` for `model.fit()`.
        self.words: set[str] = set()
        self.attributes: set[str] = set()
        self.strings: set[str] = set()
        self.has_loop = False
        self.functions: list[Effects] = []
        self._loops: list[ast.For] = []
        # The walk does not recurse, since a sum of a thousand terms is that deep.
        self._pending = [(node, local) for node in reversed(nodes)]
        while self._pending:
            self._visit(*self._pending.pop())
        self.calls.sort(key=lambda call: (call.lineno, call.col_offset))
        for loop in reversed(self._loops):
            self._follow_loop_variable(loop, local)

    def _add(self, nodes: Iterable[ast.AST | None], local: frozenset[str]) -> None:
        self._pending += [(node, local) for node in nodes if node]

    def _change(self, node: ast.AST, local: frozenset[str], into: set[str]) -> None:
        """Add the global that an expression starts from to `into`."""
        root = root_of(node)
        if root and root not in local:
            into.add(root)

    def _follow_loop_variable(self, loop: ast.For, local: frozenset[str]) -> None:
        """Count a change to `row` in `for row in table` as a change to the table."""
        if _names_bound_in([loop.target]) & (self.stores | self.touches):
            names = {each.id for each in ast.walk(loop.iter) if isinstance(each, ast.Name)}
            self.touches |= names - local

    def _visit(self, node: ast.AST, local: frozenset[str]) -> None:
        if isinstance(node, ast.AnnAssign) and node.value is None:
            self._add([node.annotation], local)
            return
        self.binds.update(name for name in bound_by(node) if name not in local)
        match node:
            case ast.Name(name, ast.Load()) if name not in local:
                self.loads.add(name)
            case ast.Constant(str(text)):
                self.strings.add(text)
            case ast.Attribute() | ast.Subscript():
                self.attributes.add(last_word(node))
                if not isinstance(node.ctx, ast.Load):
                    self._change(node, local, self.stores)
            case ast.AugAssign(ast.Name(name) as target):
                self.loads.update({name} - local)
                self._change(target, local, self.stores)
            case ast.For():
                self._loops.append(node)
            case ast.Await() | ast.AsyncFor() | ast.AsyncWith():
                self.words.add("await")
            case ast.Expr(ast.Call() as call):
                self._note_ignored_call(call, local)
            case ast.Call():
                self._note_call(node, local)
        self.has_loop |= isinstance(node, (ast.For, ast.While, *COMPREHENSIONS))
        if isinstance(node, FUNCTIONS):
            self._visit_function(node, local)
        elif isinstance(node, ast.ClassDef):
            self._visit_class(node, local)
        else:
            if isinstance(node, COMPREHENSIONS):
                local |= _names_bound_in(each.target for each in node.generators)
            self._add(ast.iter_child_nodes(node), local)

    def _note_call(self, call: ast.Call, local: frozenset[str]) -> None:
        self.calls.append(call)
        self.words.add(word := last_word(call.func))
        if word in _COLLECTING or word.startswith(("pop", "fit")):
            self._change(call.func, local, self.touches)

    def _note_ignored_call(self, call: ast.Call, local: frozenset[str]) -> None:
        """Note a call whose result is ignored, and which so is there to change something."""
        word = last_word(call.func)
        if word in _SHOWING or root_of(call.func) in ("plt", "sns", "ax", "axes", "fig"):
            return
        if isinstance(call.func, ast.Attribute):
            self._change(call.func, local, self.touches)
        if word in _COLLECTING:
            return
        for each in arguments_of(call):
            if not (isinstance(each, ast.Call) and isinstance(each.func, ast.Name)):
                self._change(each, local, self.touches)

    def _visit_function(
        self,
        node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda,
        local: frozenset[str],
        is_method: bool = False,
    ) -> None:
        local |= {each.name for each in getattr(node, "type_params", ())}
        self._add([node.args, getattr(node, "returns", None)], local)
        self._visit_decorators(getattr(node, "decorator_list", []), local)
        own = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
        own |= _names_bound_in(_body(node))
        statements = (each for each in own_scope(_body(node)) if isinstance(each, ast.Global))
        declared = {name for each in statements for name in each.names}
        inner = Effects(_body(node), (local | own) - declared)
        inner.method = getattr(node, "name", "") if is_method else ""
        self.functions += [inner, *inner.functions]

    def _visit_decorators(self, decorators: list[ast.expr], local: frozenset[str]) -> None:
        """Visit decorators as calls. One such as `@registry.add` may change its object."""
        for each in decorators:
            callee = each.func if isinstance(each, ast.Call) else each
            if isinstance(callee, ast.Attribute):
                self._change(callee, local, self.touches)
            if not isinstance(each, ast.Call):
                each = ast.copy_location(ast.Call(each, [], []), each)
            self._add([each], local)

    def _visit_class(self, node: ast.ClassDef, local: frozenset[str]) -> None:
        self._add([*node.bases, *node.keywords], local)
        self._visit_decorators(node.decorator_list, local)
        if node.bases or node.keywords:
            self.words.add("__init_subclass__")
        for each in node.body:
            if isinstance(each, FUNCTIONS):
                self._visit_function(each, local, is_method=True)
                continue
            # What the statement binds belongs to the class, and what it reads may be a global.
            inner = Effects([each], local)
            self.loads |= inner.loads
            self.words |= inner.words
            self.attributes |= inner.attributes
            self.strings |= inner.strings
            self.calls += inner.calls
            self.functions += inner.functions
