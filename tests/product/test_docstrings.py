"""Libraries' docstring examples give the same here, and in the extension, as on ipykernel.

Their last expressions give the same in a clean worker as in the notebook.
"""

import ast
import collections
import re
import time
from typing import NamedTuple

import pytest

from product.docstring_examples import FIRST_CELL, LIBRARIES, examples_of

pytestmark = pytest.mark.slow

EXAMPLES_IN_CI = 40  # Of each library.
SOAK_PARTS, EXAMPLES_IN_PART = 4, 150
SECONDS_FOR_EXAMPLE = 60
REPEATS, REPEATS_IF_OURS_VARY = 3, 40
# What is different in any two kernels.
ACCIDENTS = {
    r"0x[0-9a-fA-F]{6,}": "ADDRESS",
    r"\S*/ipykernel_\d+/\d+\.py": "/CELL",
    r"/notebook\d+": "/FOLDER",
    # Some examples pass `input` by mistake. Each kernel has its own kind of callable there.
    r"(argument 'input' .* not )(method|function)": r"\1CALLABLE",
}


class Outcome(NamedTuple):
    """What one cell gave. Tracebacks are left out, since they show the kernel's frames too."""

    error: str | None
    shown: str


def without_accidents(text):
    for pattern, name in ACCIDENTS.items():
        text = re.sub(pattern, name, text)
    return text


def outcome_of(out):
    parts = [content["evalue"] for content in out.contents("error")]
    for name in ("stdout", "stderr"):
        parts.append("".join(c["text"] for c in out.contents("stream") if c["name"] == name))
    parts += [f"{sorted(data)} {data.get('text/plain')}" for data in out.displays]
    return Outcome(out.error, without_accidents("\n".join(parts)))


class TooSlowError(Exception):
    """The example does not end on ipykernel either."""


class Kernels:
    """ipykernel and our two fronts, which run the same cells side by side."""

    def __init__(self, start_kernel):
        def start(name, prelude=""):
            variables = {"PYTHONHASHSEED": "1", "OMP_NUM_THREADS": "1"}
            # Some examples write to a fixed name in the temporary folder.
            own_folder = "\n__import__('tempfile').tempdir = __import__('os').getcwd()"
            return start_kernel(prelude + FIRST_CELL + own_folder, name=name, env=variables)

        self.by_name = {
            "ipykernel": start("python3"),
            "kernel": start("xspawn"),
            "extension": start("python3", "%load_ext xspawn"),
        }

    def run(self, example):
        """Return each kernel's outcomes. All cells are queued at once, as Run All does."""
        started = {}
        for name, kernel in self.by_name.items():
            kernel.outputs.clear()
            started[name] = [kernel.start(cell) for cell in (example.set_up, *example.cells)]

        reference, last = self.by_name["ipykernel"], started["ipykernel"][-1]
        deadline = time.monotonic() + SECONDS_FOR_EXAMPLE
        while not last.idle:
            reference.pump(0.05)
            if time.monotonic() > deadline:
                raise TooSlowError
        for name, outs in started.items():
            self.by_name[name].finish(outs[-1], within=3 * SECONDS_FOR_EXAMPLE)
        return {name: [outcome_of(out) for out in outs] for name, outs in started.items()}

    def kill(self):
        for kernel in self.by_name.values():
            kernel.manager.shutdown_kernel(now=True)


def differences(kernels, example, first):
    """Describe each cell whose outcome is not ipykernel's, unless chance decides that outcome."""
    expected = first["ipykernel"]
    if all(outcomes == expected for outcomes in first.values()):
        return
    runs = [first, *(kernels.run(example) for _ in range(REPEATS))]
    if any(run[name] != first[name] for run in runs for name in ("kernel", "extension")):
        # Chance may show seldom, as in the last digits of `lstsq`. ipykernel has to show it too.
        while len(runs) < REPEATS_IF_OURS_VARY and all(r["ipykernel"] == expected for r in runs):
            runs.append(kernels.run(example))
    for at, cell in enumerate((example.set_up, *example.cells)):
        error_varies = len({run["ipykernel"][at].error for run in runs}) > 1
        text_varies = len({run["ipykernel"][at].shown for run in runs}) > 1
        for name in ("kernel", "extension"):
            found = first[name][at]
            if (found.error != expected[at].error and not error_varies) or (
                found.shown != expected[at].shown and not text_varies
            ):
                yield f"{example.place}\n{cell}\nipykernel: {expected[at]}\n{name}: {found}"


def samples():
    for library in LIBRARIES:
        yield pytest.param(library, slice(EXAMPLES_IN_CI), id=library)
        # The standard library has few examples.
        parts = 1 if library == "standard" else SOAK_PARTS
        for part in range(parts):
            end = EXAMPLES_IN_CI + parts * EXAMPLES_IN_PART
            chosen = slice(EXAMPLES_IN_CI + part, end, parts)
            yield pytest.param(library, chosen, id=f"{library}-{part}", marks=pytest.mark.soak)


@pytest.mark.parametrize(("library", "chosen"), list(samples()))
def test_examples_give_what_ipykernel_gives(start_kernel, library, chosen):
    examples = examples_of(library)[chosen]
    kernels, found, working = Kernels(start_kernel), [], 0
    for example in examples:
        try:
            outcomes = kernels.run(example)
            found += differences(kernels, example, outcomes)
            working += not any(each.error for each in outcomes["ipykernel"])
        except TooSlowError:
            kernels.kill()
            kernels = Kernels(start_kernel)
        except AssertionError as error:  # One of our kernels has died or hangs.
            error.add_note(f"The example is at {example.place}.")
            raise
    print(f"{len(examples)} examples, of which {working} raise nothing")
    assert not found, "\n\n".join(found)
    assert working > len(examples) / 2, "examples that fail everywhere prove little"


IN_WORKER = """
import contextlib as _contextlib, io as _io, multiprocessing as _mp, xspawn as _xspawn
_xspawn.initializer(_guard_network)

def _evaluate():
    _seed_generators()
    with _contextlib.redirect_stdout(_io.StringIO()) as printed:
        value = _last()
    return printed.getvalue() + repr(value)

def _evaluate_in_worker():
    with _mp.get_context("spawn").Pool(1) as pool:
        return pool.apply(_evaluate)
"""
EXPRESSIONS_IN_CI, EXPRESSIONS_IN_SOAK = 4, 150  # Of each library.


def last_expression(example):
    try:
        [statement] = ast.parse(example.cells[-1]).body
    except (SyntaxError, ValueError):
        return None
    return ast.unparse(statement) if isinstance(statement, ast.Expr) else None


def prepare(kernel, example):
    """Run all but the last expression, which becomes `_last`. Tell whether that raised nothing."""
    kernel.outputs.clear()
    cells = example.set_up, *example.cells[:-1], f"_last = lambda: ({last_expression(example)})"
    outs = [kernel.start(cell) for cell in cells]
    kernel.finish(outs[-1], within=3 * SECONDS_FOR_EXAMPLE)
    return not any(out.error for out in outs)


def evaluate(kernel, function):
    out = kernel.attempt(f"_text = {function}()", within=3 * SECONDS_FOR_EXAMPLE)
    shown = out.text if out.error else kernel.value("_text")
    return Outcome(out.error, without_accidents(shown)), out.streams


def verdict_on(kernel, example):
    """Return "same", "not sent" or what is wrong. It is None if the example proves nothing."""
    if not prepare(kernel, example):
        return None
    found, said = evaluate(kernel, "_evaluate_in_worker")
    expected, _ = evaluate(kernel, "_evaluate")
    if expected.error:
        return None
    if found == expected and "Its graph cannot be sent" in said:
        return "not sent"  # The notebook's leaves get a gradient, and the worker's do not.
    if found == expected:
        return f"a needless notice: {said}" if "xspawn:" in said else "same"
    if found.error == "NotSent":
        return "not sent"
    for _ in range(REPEATS):
        if not prepare(kernel, example) or evaluate(kernel, "_evaluate")[0] != expected:
            return None  # Chance decides it.
    return f"notebook: {expected}\nworker: {found}"


@pytest.mark.parametrize(
    "count", [EXPRESSIONS_IN_CI, pytest.param(EXPRESSIONS_IN_SOAK, marks=pytest.mark.soak)]
)
def test_last_expressions_give_the_same_in_a_clean_worker(start_kernel, count):
    verdicts, wrong = collections.Counter(), []
    for library in LIBRARIES:
        variables = {"OMP_NUM_THREADS": "1"}
        kernel = start_kernel(FIRST_CELL + IN_WORKER, env=variables)
        for example in [each for each in examples_of(library) if last_expression(each)][:count]:
            verdicts[verdict := verdict_on(kernel, example)] += 1
            if verdict not in (None, "same", "not sent"):
                wrong.append(f"{example.place}\n{''.join(example.cells)}{verdict}")
            elif verdict == "not sent":
                print(f"not sent: {example.place}")
        kernel.close()
    print({name: verdicts[name] for name in ("same", "not sent", None)})
    assert not wrong, "\n\n".join(wrong)
    assert verdicts["same"] > verdicts[None], "examples that fail everywhere prove little"
    assert verdicts["not sent"] <= max(1, verdicts["same"] / 99)
