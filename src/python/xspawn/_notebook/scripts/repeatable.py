"""Whether a step would give the same values again, as far as its text and effects show."""

import ast
import os
import re
from pathlib import PurePath
from typing import Any

from xspawn._notebook.scripts.effects import Effects
from xspawn._notebook.scripts.log import GENERATORS
from xspawn._notebook.scripts.steps import Step, Steps, Unknown
from xspawn._transfer.state.statements import chain_of

# Beyond the calls below, what these return depends on their arguments alone.
_FAITHFUL = frozenset(
    """abc argparse array base64 bisect cmath collections contextlib copy csv dataclasses datetime
    decimal enum fractions functools hashlib heapq io itertools json logging math operator os
    pathlib pickle random re statistics string struct textwrap threading tomllib types typing
    warnings attr attrs lightning networkx numba numpy pandas PIL polars pydantic pytorch_lightning
    scipy sklearn sympy torch torchvision tqdm transformers yaml""".split()
)
_CALLS = {
    "depends on the time or on this process": """time time_ns perf_counter monotonic process_time
        now today utcnow getpid id hash input getpass urandom uuid1 uuid4 token_hex token_bytes
        SystemRandom mkdtemp mkstemp TemporaryDirectory NamedTemporaryFile getcwd cwd empty
        empty_like getenv argv environ listdir scandir walk glob rglob iterdir stat getsize
        cpu_count __subclasses__""",
    "trains a model": "backward step fit fit_transform fit_predict partial_fit",
    "starts other work": """Process Thread Timer ThreadPool ThreadPoolExecutor Parallel submit
        system Popen check_output await""",
    "writes a file": """write writelines write_text write_bytes save savez savefig dump to_csv
        to_parquet to_pickle unlink rmtree rename chdir""",
    "runs a magic, or code from a string": "get_ipython exec eval globals locals",
}
_GENERATOR_TYPES = {"default_rng", "RandomState", "Random", "SeedSequence", "PCG64", "MT19937"}
_READING = re.compile(r"open|read_\w+|load|loadtxt|genfromtxt|fromfile|imread|memmap|scan_\w+")
_DRAWING = re.compile(r"sample|shuffle|rand\w*|choices?")


class Judge:
    def __init__(self, steps: Steps, values: dict[str, Any]) -> None:
        self._steps, self._values = steps, values
        self.files: dict[Step, list[str]] = {}  # That each reads.

    def packages(self, step: Step) -> set[str]:
        named = {self._steps.imported_as(name, step.index) for name in step.loads}
        return {name.partition(".")[0] for name in named if name}

    def _callee(self, call: ast.Call, moment: int) -> str:
        chain = chain_of(call.func)
        root = self._steps.imported_as(chain.root, moment)
        return root and ".".join([root, *(str(key) for _, key in chain.steps)])

    def seeded_by(self, call: ast.Call, moment: int) -> set[str]:
        if not (call.args or call.keywords) or [ast.unparse(each) for each in call.args] == [
            "None"
        ]:
            return set()
        name = self._callee(call, moment)
        if name.endswith((".set_seed", ".seed_everything")):
            return set(GENERATORS)
        seeds = {
            "random.seed": "random",
            "numpy.random.seed": "numpy",
            "torch.manual_seed": "torch",
        }
        return {seeds[name]} if (name := name.replace("torch.random", "torch")) in seeds else set()

    def seeds(self, step: Step) -> set[str]:
        """The generators that it seeds before it draws from them."""

        def at_first(unit: Effects) -> set[str]:
            found: set[str] = set()
            for call in unit.calls:
                if (
                    not (seeded := self.seeded_by(call, step.index))
                    and "seed" not in chain_of(call.func).name
                ):
                    break
                found |= seeded
            return found

        helpers = step.runs if len(step.own.calls) == 1 else []
        return at_first(step.own).union(*map(at_first, helpers))

    def _path(self, node: ast.expr, step: Step) -> str:
        names = [each.id for each in ast.walk(node) if type(each) is ast.Name]
        is_inert = not any(isinstance(each, ast.Call | ast.Attribute) for each in ast.walk(node))
        if is_inert and all(
            isinstance(self._values.get(name), str | int | PurePath)
            and name in step.loads
            and self._steps.last_change(name) < step.index
            for name in names
        ):
            path = eval(
                compile(ast.Expression(node), "", "eval"), {n: self._values[n] for n in names}
            )
            return os.fspath(path) if isinstance(path, str | PurePath) else ""
        return ""

    def _check_reading(self, call: ast.Call, step: Step) -> None:
        callee, name = self._callee(call, step.index), chain_of(call.func).name
        if name == "load" and callee.partition(".")[0] in ("json", "pickle", "yaml", "tomllib"):
            return  # It is given a file that is open.
        given = call.args[0] if call.args else None
        if not callee and type(call.func) is ast.Attribute:  # A method of a path.
            given = call.func.value
        if type(given) is ast.Call and chain_of(given.func).name in ("StringIO", "BytesIO"):
            return
        if type(given) is ast.Call and chain_of(given.func).name == "Path" and len(given.args) == 1:
            given = given.args[0]
        path = self._path(given, step) if given else ""
        if not os.path.isfile(path) or os.path.getmtime(path) > step.ran.began:
            raise Unknown(f"{step.place} reads a file that may have changed since")
        self.files.setdefault(step, []).append(path)

    def _check_call(self, call: ast.Call, step: Step) -> None:
        chain = chain_of(call.func)
        given = [ast.unparse(each) for each in (*call.args, *(k.value for k in call.keywords))]
        if (chain.name in _GENERATOR_TYPES and given in ([], ["None"])) or (
            chain.name == "seed" and given in ([], ["None"])
        ):
            raise Unknown(f"{step.place} makes random numbers with no seed")
        if _READING.fullmatch(chain.name) and not self._is_users(chain.root, chain.steps, step):
            self._check_reading(call, step)
        is_seeded = any(each.arg in ("seed", "random_state", "generator") for each in call.keywords)
        if _DRAWING.fullmatch(chain.name) and "polars" in self.packages(step) and not is_seeded:
            raise Unknown(f"{step.place} makes random numbers with no seed")

    def _is_users(self, root: str, steps: tuple[Any, ...], step: Step) -> bool:
        binder = self._steps.binder(root, step.index)
        return not steps and binder is not None and binder.is_definition

    def check(self, step: Step, is_strict: bool) -> None:
        """Raises Unknown. Unless `is_strict`, a library that is not known is taken on trust."""
        if step.ran.has_failed:
            raise Unknown(f"its statement in {step.place} failed")
        units = step.active()
        words = {word for each in units for word in each.words}
        calls = [call for each in units for call in each.calls]
        # model.eval() is no eval.
        words -= {"eval"} - {getattr(call.func, "id", "") for call in calls}
        words -= {"environ", "getenv"} if not is_strict else set()
        for why, names in _CALLS.items():
            if found := words & {*names.split()}:
                raise Unknown(f"{step.place} {why}" + f" ({min(found)})" * (found != {"Process"}))
        for call in calls:
            self._check_call(call, step)
        sorts = {name: sight.sort for name, sight in step.ran.after.items()}
        has_set = "set" in words or "set" in map(sorts.get, step.own.loads)
        is_ordered = "sorted" in words or all(
            sorts.get(n) == "set" for n in step.binds | step.writes
        )
        is_listed = words & {"list", "tuple", "enumerate", "join", "zip", "array", "pop"} or any(
            each.iterates for each in units
        )
        if has_set and is_listed and not is_ordered and not step.is_definition:
            raise Unknown(f"{step.place} may depend on the order of a set")
        if is_strict and calls and not (step.is_definition or step.is_import):
            if not step.ran.file:
                raise Unknown(f"{step.place} ran before xspawn was loaded")
            if others := self.packages(step) - _FAITHFUL:
                raise Unknown(
                    f"{step.place} calls {min(others)}, which may not give the same again"
                )
