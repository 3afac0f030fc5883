"""What the text of a statement or a function shows of its effect on the notebook's globals."""

import ast
import re
from collections.abc import Iterable, Iterator

from xspawn._transfer.state.statements import MUTATORS, chain_of

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
# Calls by these names change neither their receiver nor their arguments, unless told to.
_READERS = frozenset(
    """len print repr str int float bool sum min max abs sorted range enumerate zip isinstance type
    list tuple dict set frozenset any all round format display reversed get keys values items count
    index copy deepcopy clone head tail describe info mean std var median size dim numel item tolist
    astype reshape view groupby agg value_counts unique nunique sort_values isna isnull notna dropna
    fillna query merge join split strip lower upper startswith endswith replace to_numpy numpy cpu
    detach argmax argmin plot imshow scatter hist bar array asarray tensor from_numpy concatenate
    concat stack cat allclose equal array_equal array_split dot matmul dumps exists""".split()
)
# Their result shares nothing with what they are given.
_COPIERS = frozenset(
    "deepcopy clone array tensor len sum mean std int float str tolist item".split()
)
_LAUNCHERS = frozenset(["launch", "notebook_launcher", "explain", "extract", "export"])
_OF_POOLS = re.compile(r"(i?map|starmap|apply|submit)(_async|_unordered)?")
_STARTERS = frozenset(["Process", "spawn", "Pool", "ProcessPoolExecutor"])


def own_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    pending = list(nodes)
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, (*FUNCTIONS, ast.ClassDef, *_COMPREHENSIONS)):
            pending += ast.iter_child_nodes(node)


def bound_by(node: ast.AST) -> list[str]:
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


def read_before_bound(nodes: Iterable[ast.AST], bound: set[str]) -> set[str]:
    """At least the names whose earlier values they may read. `bound` grows as they run."""
    found: set[str] = set()
    for node in nodes:
        match node:
            case ast.For(target, source, body, rest):
                found |= read_before_bound([source], bound)
                found |= read_before_bound([target, *body], bound | _plain_targets(target))
                found |= read_before_bound(rest, {*bound})
            case ast.If(test, body, rest) | ast.While(test, body, rest):
                found |= read_before_bound([test, *body], {*bound})
                found |= read_before_bound(rest, {*bound})
            case _:
                targets = node.targets if type(node) is ast.Assign else []
                names = (each for each in ast.walk(node) if type(each) is ast.Name)
                found |= {n.id for n in names if not targets or type(n.ctx) is ast.Load} - bound
                bound.update(*map(_plain_targets, targets))
    return found


def _plain_targets(node: ast.expr) -> set[str]:
    parts = getattr(node, "elts", ())
    return {node.id} if type(node) is ast.Name else set[str]().union(*map(_plain_targets, parts))


def _body(function: ast.AST) -> list[ast.AST]:
    body = vars(function)["body"]
    return list(body) if type(body) is list else [body]


class Effects:
    """Of the code that runs when these nodes do. `functions` has that of the bodies among them."""

    def __init__(
        self, nodes: list[ast.AST], pools: set[str], local: frozenset[str] = frozenset()
    ) -> None:
        self.name = ""  # Of a method.
        self.loads: set[str] = set()
        self.binds: set[str] = set()
        self.writes: set[str] = set()  # In place, for certain.
        self.touches: set[str] = set()  # In place, perhaps.
        self.iterates: set[str] = set()
        self.shares: set[str] = set()  # What it binds may hold a part of these.
        self.handed_over: set[str] = set()  # They run elsewhere.
        self.changes_locals = False  # Which may stand for any value that it can reach.
        self.calls: list[ast.Call] = []
        self.words: set[str] = set()  # The names of what it calls, and some syntax.
        self.strings: set[str] = set()
        self.functions: list[Effects] = []
        self._pools = pools
        # Not by recursion: a sum of a thousand terms is that deep.
        self._pending = [(node, local, True) for node in reversed(nodes)]
        while self._pending:
            self._visit(*self._pending.pop())
        self.calls.sort(key=lambda call: (call.lineno, call.col_offset))

    def _add(self, nodes: Iterable[ast.AST | None], local: frozenset[str], is_kept: bool) -> None:
        self._pending += [(node, local, is_kept) for node in nodes if node]

    def _change(self, node: ast.AST, local: frozenset[str], into: set[str]) -> None:
        node = node.value if type(node) is ast.Starred else node
        if (root := chain_of(node).root) in local:
            self.changes_locals = True
        elif root:
            into.add(root)
        else:
            for inner in getattr(node, "elts", ()) or getattr(node, "values", ()):
                self._change(inner, local, into)

    def _visit(self, node: ast.AST, local: frozenset[str], is_kept: bool) -> None:
        self.binds.update(name for name in bound_by(node) if name not in local)
        match node:
            case ast.Name(name, ast.Load()) if name not in local:
                self.loads.add(name)
                self.shares.update([name] if is_kept else [])
            case ast.Constant(str(text)):
                self.strings.add(text)
            case (
                ast.Attribute(ctx=ast.Store() | ast.Del())
                | ast.Subscript(ctx=ast.Store() | ast.Del())
            ):
                self._change(node, local, self.writes)
            case ast.Attribute(attr="environ" | "argv" as word):
                self.words.add(word)
            case ast.AugAssign(ast.Name(name) as target):
                self.loads.update({name} - local)
                self._change(target, local, self.writes)
            case ast.For(iter=source) | ast.comprehension(iter=source):
                self.iterates.update({getattr(source, "id", "")} - local)
            case ast.Await() | ast.AsyncFor() | ast.AsyncWith():
                self.words.add("await")
            case ast.Set() | ast.SetComp():
                self.words.add("set")
            case ast.BinOp() | ast.Compare() | ast.JoinedStr():
                is_kept = is_kept and type(getattr(node, "op", None)) in (ast.Add, ast.BitOr)
            case ast.Call():
                self._visit_call(node, local, is_kept)
                return
        if isinstance(node, FUNCTIONS):
            self._visit_function(node, local)
        elif isinstance(node, ast.ClassDef):
            self._visit_class(node, local)
        else:
            if isinstance(node, _COMPREHENSIONS):
                targets = (n for each in node.generators for n in ast.walk(each.target))
                local |= {name for each in targets for name in bound_by(each)}
            self._add(ast.iter_child_nodes(node), local, is_kept)

    def _visit_call(self, node: ast.Call, local: frozenset[str], is_kept: bool) -> None:
        callee = chain_of(node.func)
        name, given = callee.name, [*node.args, *(each.value for each in node.keywords)]
        self.calls.append(node)
        self.words.add(name)
        is_pools = callee.root in self._pools and bool(_OF_POOLS.fullmatch(name))
        if is_pools or name in _LAUNCHERS | _STARTERS:
            self.words.add("Process")
            self.handed_over.update(each.id for each in given if type(each) is ast.Name)
        is_told = any(each.arg in ("out", "inplace") for each in node.keywords)
        is_in_place = name in MUTATORS or re.fullmatch(r"[a-z]\w*[a-z]_|register\w*", name)
        if name in ("setattr", "delattr") and node.args:
            self._change(node.args[0], local, self.writes)
        elif callee.steps and (is_in_place or any(each.arg == "inplace" for each in node.keywords)):
            self._change(node.func, local, self.writes)
        if is_told or not (is_pools or name in _READERS | _LAUNCHERS):
            for each in [node.func, *([] if name in MUTATORS else given)]:
                self._change(each, local, self.touches)
        self._add([node.func, *given], local, is_kept and name not in _COPIERS)

    def _visit_function(
        self,
        node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda,
        local: frozenset[str],
        is_method: bool = False,
    ) -> None:
        decorators = getattr(node, "decorator_list", [])
        self._add([node.args, getattr(node, "returns", None), *decorators], local, True)
        self._apply(decorators, local)
        inside = list(own_scope(_body(node)))
        own = {each.arg for each in ast.walk(node.args) if type(each) is ast.arg}
        own |= {name for each in inside for name in bound_by(each)}
        own |= {each.name for each in getattr(node, "type_params", ())}
        declared = {name for each in inside if type(each) is ast.Global for name in each.names}
        inner = Effects(_body(node), self._pools, (local | own) - declared)
        inner.name = getattr(node, "name", "") if is_method else ""
        self.functions += [inner, *inner.functions]

    def _apply(self, decorators: list[ast.expr], local: frozenset[str]) -> None:
        for each in decorators:
            if type(each) is not ast.Call:
                self._visit_call(ast.copy_location(ast.Call(each, [], []), each), local, True)

    def _visit_class(self, node: ast.ClassDef, local: frozenset[str]) -> None:
        self._add([*node.bases, *node.keywords, *node.decorator_list], local, True)
        self._apply(node.decorator_list, local)
        self.words.add("class")
        for base in [*node.bases, *(keyword.value for keyword in node.keywords)]:
            self._change(base, local, self.touches)
        for each in node.body:
            if isinstance(each, FUNCTIONS):
                self._visit_function(each, local, is_method=True)
            else:  # Its names are the class's, but one that is read before it is bound is a global.
                inner = Effects([each], self._pools, local)
                for field in ("loads", "touches", "writes", "shares", "words", "strings"):
                    vars(self)[field] |= vars(inner)[field]
                self.calls += inner.calls
                self.functions += inner.functions
