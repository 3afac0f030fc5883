"""Reasons not to try a step at all, as far as its text shows.

A reason that is wrong costs only a statement, since the value is then saved. One that is missed
is left to the check, which runs under a guard (guard.py) and compares the values.
"""

import ast
import re
from typing import NamedTuple

from xspawn._notebook.scripts.effects import (
    COMPREHENSIONS,
    Effects,
    arguments_of,
    last_word,
    root_of,
)
from xspawn._notebook.scripts.steps import Step, Steps


class StandIn(NamedTuple):
    """The text of a function that a script has in place of one of xspawn's."""

    parameters: str
    result: str


STAND_INS = {
    "report": StandIn("**numbers", "None"),
    "stopping": StandIn("", "False"),
    "initializer": StandIn("fn", "fn"),
}
# A step that calls one of these is never run.
_EFFECTS = {
    "may write a file": """save savez savez_compressed savetxt savefig save_pretrained tofile
        to_parquet to_feather to_hdf to_sql to_pickle write_text write_bytes write_table
        write_parquet write_csv imwrite unlink rmtree chdir""",
    "may make a connection": "connect create_connection urlopen urlretrieve init_process_group",
    "starts other work": """Process Pool ProcessPoolExecutor Manager launch notebook_launcher spawn
        system Popen check_output check_call await""",
    "asks for input": "input getpass breakpoint",
    "runs a magic or a ! command": "get_ipython",
}
# What these give could agree in the check by chance, and differ tomorrow.
_UNSTEADY = {
    "depends on the time": "now today utcnow localtime gmtime ctime asctime",
    "depends on this process": "hash id getpid",
}
# A step that calls one of these is run only for a value that cannot be saved.
_COSTLY = {
    "trains a model": "backward fit fit_transform fit_predict partial_fit",
    "waits": "sleep",
    "reads the clock": "time time_ns",
    "starts threads": "Thread Timer ThreadPool ThreadPoolExecutor Parallel",
}
_SLOW_STATEMENT, _SLOW_CELL, _SLOW_CELL_WITH_IMPORTS = 3, 20, 60  # The unit is a second.
_IGNORES_ORDER = frozenset(
    [
        "set",
        "frozenset",
        "sorted",
        "len",
        "min",
        "max",
        "any",
        "all",
        "bool",
        "isinstance",
        "print",
        "isin",
        "union",
        "intersection",
        "difference",
        "issubset",
        "issuperset",
        "isdisjoint",
    ]
)
_MAKES_SETS = frozenset(
    ["set", "frozenset", "union", "intersection", "difference", "symmetric_difference"]
)
_DRAWS = re.compile(
    r"\w*rand\w*|sample|shuffle|choices?|permutation|\w*uniform_?|\w*normal_?|gauss|rvs|"
    r"bernoulli|binomial|multinomial|poisson|exponential|beta|gamma|dropout|\w+_split|make_\w+"
)
_SEEDS = {
    "seed": ("random", "numpy"),
    "setstate": ("random",),
    "set_state": ("numpy",),
    "manual_seed": ("torch",),
    "set_rng_state": ("torch",),
    "set_seed": ("random", "numpy", "torch"),
    "seed_everything": ("random", "numpy", "torch"),
}


def _first_match(step: Step, table: dict[str, str]) -> str:
    """Return the reason under which the table lists a function that the step calls, or ""."""
    # For a definition, only its own words count. Defining something does not run the calls inside
    # a decorator's wrapper or a base class's methods.
    words = step.own.words if step.is_definition else step.words
    for why, names in table.items():
        if found := words.intersection(names.split()):
            return f"{step.cell_name} {why} ({min(found)})"
    return ""


def effect_of(step: Step) -> str:
    """Return what the step may do that must not be done twice, or "" if nothing shows."""
    if step.is_unfinished:
        return f"its statement in {step.cell_name} did not finish"
    return _first_match(step, _EFFECTS)


def _is_set(node: ast.AST, names: set[str]) -> bool:
    """Tell whether an expression seems to give a set. `names` are those known to hold sets."""
    while isinstance(node, ast.BinOp):
        if _is_set(node.right, names) or last_word(getattr(node.right, "func", node)) == "keys":
            return True
        node = node.left
    if isinstance(node, ast.Call):
        return last_word(node.func) in _MAKES_SETS
    return isinstance(node, ast.Set | ast.SetComp) or last_word(node) in names


def _orders_a_set(code: Effects, sets: set[str]) -> bool:
    """Tell whether the order of a set can get into a result.

    With few items the order is often the same under another hash seed, so the check cannot be
    relied on to notice.
    """
    nodes = [node for each in code.nodes for node in ast.walk(each)]
    names, harmless = set(sets), set[ast.AST]()
    for node in nodes:
        if isinstance(node, ast.Assign) and _is_set(node.value, names):
            names.update(map(last_word, node.targets))
        elif isinstance(node, ast.Call) and last_word(node.func) in _IGNORES_ORDER:
            harmless.update([node, *node.args])
    names.discard("")
    for node in (each for each in nodes if each not in harmless):
        ordered: list[ast.expr] = []
        if isinstance(node, ast.For):
            ordered = [node.iter]
        elif isinstance(node, COMPREHENSIONS) and not isinstance(node, ast.SetComp):
            ordered = [each.iter for each in node.generators]
        elif isinstance(node, ast.Starred | ast.FormattedValue | ast.Return):
            # A caller may do anything with the returned value.
            ordered = [node.value] if node.value else []
        elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Tuple | ast.List):
            ordered = [node.value]
        elif isinstance(node, ast.Call):
            ordered = arguments_of(node)
            if isinstance(node.func, ast.Attribute) and node.func.attr == "pop":
                ordered.append(node.func.value)
        if any(_is_set(each, names) for each in ordered):
            return True
    return False


def reads_command_line(code: Effects) -> bool:
    """Tell whether the code looks at `sys.argv`, itself or through argparse."""
    for call in code.calls:
        given = [ast.unparse(each) for each in arguments_of(call)]
        if last_word(call.func) in ("parse_args", "parse_known_args") and given in ([], ["None"]):
            return True
    return "argv" in code.attributes and "sys" not in code.stores


def _does_work(step: Step) -> bool:
    """Tell whether the step computes anything, and so can have taken time."""
    if step.is_definition or step.is_import:
        return False
    has_operator = any(isinstance(node, ast.BinOp) for node in ast.walk(step.node))
    return bool(step.own.calls or step.own.has_loop or (has_operator and step.own.loads))


class Doubts:
    """The doubts about a step that depend on the rest of the notebook.

    A method that returns a reason returns "" if there is none.
    """

    def __init__(self, steps: Steps, scope: dict[str, object]) -> None:
        self._steps, self._scope = steps, scope
        self._sets = {name for name, value in scope.items() if type(value) in (set, frozenset)}
        for step in steps.all:
            if isinstance(step.node, ast.Assign) and _is_set(step.node.value, self._sets):
                self._sets |= step.own.binds

    def unsteadiness_of(self, step: Step) -> str:
        """Return why the step may give something else on another day."""
        texts = {text for each in step.code for text in each.strings}
        texts.update(value for name in step.needs if type(value := self._scope.get(name)) is str)
        if step.own.calls and texts & {"now", "today"}:
            return f"{step.cell_name} depends on the time"
        if any(map(self.orders_a_set, step.code)):
            return f"{step.cell_name} may depend on the order of a set"
        if any(map(reads_command_line, [step.own] if step.is_definition else step.code)):
            return f"{step.cell_name} reads the kernel's command line"
        return _first_match(step, _UNSTEADY)

    def calls_xspawn(self, step: Step) -> bool:
        """Tell whether the step itself calls a function for which a script has no stand-in."""
        for call in step.own.calls:
            source = self._steps.import_of(root_of(call.func), step.index)
            if source is None or source.module != "xspawn":
                continue
            if (source.member or last_word(call.func)) not in STAND_INS:
                return True
        return False

    def orders_a_set(self, code: Effects) -> bool:
        return _orders_a_set(code, self._sets)

    def gives_new_results(self, step: Step) -> bool:
        """Tell whether the step seems to read the clock, or to draw numbers with no seed."""
        calls = (call for each in step.code for call in each.calls)
        without_arguments = {last_word(call.func) for call in calls if not arguments_of(call)}
        if without_arguments & {"default_rng", "RandomState", "Random", "uuid4", "now", "today"}:
            return True
        return bool(self.draws(step) - self.seeds(step))

    def _steps_in_same_cell(self, step: Step) -> list[Step]:
        return [each for each in self._steps.all if each.cell == step.cell]

    def slowness_of(self, step: Step, limit: float = _SLOW_CELL) -> str:
        """Return a reason if only this step can have made its cell take over `limit` seconds."""
        seconds = self._steps.cells[step.cell].seconds
        if seconds < limit or not _does_work(step):
            return ""
        suspects = [
            each for each in self._steps_in_same_cell(step) if each.is_import or _does_work(each)
        ]
        return f"{step.cell_name} took {seconds:.0f} s" if suspects == [step] else ""

    def cost_of(self, step: Step) -> str:
        """Return why saving the step's result is better than running it, if both are possible."""
        seconds = self._steps.cells[step.cell].seconds
        if seconds > _SLOW_CELL and _does_work(step):
            has_imports = any(each.is_import for each in self._steps_in_same_cell(step))
            if seconds > _SLOW_CELL_WITH_IMPORTS or not has_imports:
                return f"{step.cell_name} took {seconds:.0f} s"
        return self.slowness_of(step, _SLOW_STATEMENT) or _first_match(step, _COSTLY)

    def seeded_by(self, call: ast.Call, moment: int) -> set[str]:
        """Return the global generators that this call seeds."""
        generators = set(_SEEDS.get(last_word(call.func), ()))
        if not generators or [ast.unparse(each) for each in arguments_of(call)] in ([], ["None"]):
            return set()
        if not (source := self._steps.import_of(root_of(call.func), moment)):
            return set()
        if len(generators) == 3:  # A helper such as `seed_everything` seeds them all.
            return generators
        return generators & {source.module.partition(".")[0]}

    def seeds(self, step: Step) -> set[str]:
        """Return the global generators that the step seems to seed."""
        calls = (call for each in step.active for call in each.calls)
        found = {name for call in calls for name in self.seeded_by(call, step.index + 1)}
        for each in step.in_modules:
            found.update(name for word in each.words for name in _SEEDS.get(word, ()))
        return found

    def draws(self, step: Step) -> set[str]:
        """Return the global generators that the step seems to draw from."""
        found: set[str] = set()
        packages = self._steps.packages_of(step)
        words = step.words - {"default_rng"}
        if any(map(_DRAWS.fullmatch, words)) and not self._has_own_generator(step):
            found = packages & {"random", "torch"}
            if packages - {"random", "torch"} or not packages:
                found.add("numpy")
            if step.in_modules:
                found = {"random", "numpy", "torch"}
        names = {name for each in step.code for name in each.loads | each.attributes}
        makes_layer = "nn" in names or words & {"Linear", "Conv2d", "Embedding", "Sequential"}
        if makes_layer and step.own.calls and not step.is_definition:
            found.add("torch")
        return found

    def _has_own_generator(self, step: Step) -> bool:
        """Tell whether each of the step's draws seems to name its generator or its seed."""
        calls = [call for each in step.code for call in each.calls]
        for call in calls:
            if not _DRAWS.fullmatch(last_word(call.func)):
                continue
            is_generators_method = isinstance(call.func, ast.Attribute) and (
                "rng" in root_of(call.func).lower() or "default_rng" in ast.unparse(call.func)
            )
            keywords = {each.arg for each in call.keywords}
            if not (is_generators_method or keywords & {"random_state", "generator", "seed"}):
                return False
        return True
