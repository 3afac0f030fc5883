"""A map with a name: what is reused, what counts as a change, and the stored format."""

import json
import shutil
import sys

import pytest

from harness import TESTS, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.progress]

NOTEBOOK = """
import dataclasses, decimal, enum, functools, warnings, numpy as np, pandas as pd, helpers
from random import random
SCALE = 2
WORDS = {"red", "green", "blue"}
table = pd.DataFrame({"x": [1.0, 2.0], "name": ["a", "b"]})
weights = np.arange(3.0)
LIMIT = 1
class Colour(enum.Enum): RED = 1
@dataclasses.dataclass
class Row:
    n: int
    colour: Colour = Colour.RED
    extra: list = dataclasses.field(default_factory=list)
class Settings: bias = 0
def make(offset): return lambda n: n + offset
shift = make(1)
@functools.cache
def helper(n, power=1):
    if n:
        n += 1
    n += 1
    return n ** power
def work(n):
    "Gives the results."
    with open(CALLS, "a") as file: file.write(f"{n}\\n")
    total = SCALE * helper(n) + shift(n) + Settings.bias + weights.sum() + len(WORDS) + 0 * random()
    total += len(table.query("x > @LIMIT")) + helpers.scaled(n) + float(decimal.Decimal(1) / 3)
    return Row(total + len(os.environ.get("MODE", "results")))
"""
HELPERS = "FACTOR = 5\ndef scaled(n):\n    return FACTOR * n\n"
CALL = "results = xspawn.map(work, range(4), name='prep')"


def set_up(kernel, calls, above=""):
    (kernel.folder / "helpers.py").write_text(above + HELPERS)
    kernel.run(f"CALLS = {str(calls)!r}")
    kernel.run(above + NOTEBOOK)


def count(calls):
    found = calls.read_text().split() if calls.exists() else []
    calls.unlink(missing_ok=True)
    return len(found)


INDENTED = NOTEBOOK[NOTEBOOK.index("@functools.cache") : NOTEBOOK.index("def work")]
RELOAD = "import importlib, pathlib; pathlib.Path('helpers.py').write_text({!r}); importlib.reload(helpers)"
# A change, how to undo it, and what the cell is to name.
CHANGES = [
    ("SCALE = 2.0", "SCALE = 2", "`SCALE` has changed"),
    ("weights[1] = 7", "weights[1] = 1", "`weights` has changed"),
    ("table.loc[0, 'x'] = 9", "table.loc[0, 'x'] = 1", "`table` has changed"),
    ("WORDS.add('pink')", "WORDS.remove('pink')", "`WORDS` has changed"),
    ("LIMIT = 0", "LIMIT = 1", "`LIMIT` has changed"),
    ("Settings.bias = 1", "Settings.bias = 0", "`Settings.bias` has changed"),
    ("shift = make(2)", "shift = make(1)", "`offset` in `make.<locals>.<lambda>` has changed"),
    (INDENTED.replace("\n    n += 1", "\n        n += 1"), INDENTED, "the code of `helper"),
    (INDENTED.replace("power=1", "power=2"), INDENTED, "__defaults__` has changed"),
    ("helpers.FACTOR = 6", "helpers.FACTOR = 5", "`helpers.FACTOR` has changed"),
    (RELOAD.format(HELPERS.replace("*", "+ 10 +")), RELOAD.format(HELPERS), "`helpers.scaled`"),
    ("decimal.getcontext().prec = 3", "decimal.getcontext().prec = 28", "'decimal context'"),
    ("old = np.seterr(all='raise')", "np.seterr(**old)", "'numpy error state'"),
    (
        "warnings.simplefilter('error', FutureWarning)",
        "del warnings.filters[0]",
        "'warning filters'",
    ),
    ("os.environ['MODE'] = 'a'", "del os.environ['MODE']", "variable MODE"),
]


def test_only_a_change_in_what_the_function_reaches_computes_again(xspawn, start_kernel):
    calls, first = xspawn.folder / "calls", start_kernel(env={"PYTHONHASHSEED": "1"})
    set_up(first, calls)
    first.run(CALL)
    original = first.value("[float(row.n) for row in results]")
    assert count(calls) == 4
    for change, undoing, named in CHANGES:
        first.run(change)
        text = first.run(CALL).text
        assert (named in text, "reused" in text, count(calls)) == (True, False, 4), text
        first.run(f"assert results == [work(n) for n in range(4)]\n{undoing}")
        count(calls)
        text = first.run(CALL).text
        assert ("reused 4 of 4" in text, count(calls)) == (True, 0), (change, text)

    # Comments, cell numbers, the hash seed and all that the function does not reach are no change.
    second = start_kernel(env={"PYTHONHASHSEED": "2"})
    second.run("import logging, json; logging.basicConfig(level='INFO'); unrelated = 1")
    set_up(second, calls, above="# A comment.\n\n")
    second.run(
        "table.describe().to_html(); table.groupby('name').x.mean(); np.linalg.norm(weights)"
    )
    text = second.run(CALL).text
    assert ("reused 4 of 4" in text, count(calls)) == (True, 0), text
    second.run("assert all(type(row) is Row and row.colour is Colour.RED for row in results)")
    assert second.value("[float(row.n) for row in results]") == original


def test_an_item_is_known_by_its_value_its_files_and_its_code(notebook):
    notebook.run("""
        import numpy, pathlib, sqlite3, uuid
        name = uuid.uuid4().hex
        def stamp(item): return os.urandom(8)
        def fresh(items, function=stamp):
            "Return the positions of the items whose results have not been seen before."
            results = xspawn.map(function, items, name=name)
            found = [at for at, result in enumerate(results) if result not in seen]
            seen.update(results)
            return found
        seen = set()
        assert fresh([1, 2, None, None]) == [0, 1, 2, 3] and len(seen) == 4
        assert fresh([None, 1.0, 2, True, None, None, 1]) == [1, 3, 5]
        assert fresh(n for n in (2, 3, 1)) == [1]

        assert fresh(numpy.arange(2)) == [0, 1] and fresh(numpy.arange(3)) == [2]
        assert fresh(numpy.arange(1.0)) == [0]

        file = pathlib.Path("data.csv")
        file.write_text("a")
        paths = ["data.csv", file, {"input": ("data.csv",)}, [{1}, "data.csv"], "other.csv", "."]
        assert len(fresh(paths)) == 6 and fresh(paths) == []
        file.write_text("ab")
        assert fresh(paths) == [0, 1, 2, 3]
        os.utime(file, (5, 5))
        assert fresh(paths) == [0, 1, 2, 3]

        RATE = 1
        class Model:
            def rate(self): return RATE
        assert fresh([Model(), lambda: 1, 1]) == [0, 1] and fresh([Model(), lambda: 1]) == []
        RATE = 2
    """)
    assert "`RATE` has changed" in notebook.run("assert fresh([Model(), lambda: 1]) == [0]").text
    out = notebook.run("""
        class Holder: pass
        holder = Holder()
        holder.connection = sqlite3.connect(":memory:")
        def query(n): return holder and os.urandom(8)
        assert fresh([1], query) == fresh([1], query) == [0]
        holder.connection.close()
        for job in xspawn.jobs(name): job._folder.remove()
    """)
    assert "`holder` may have changed (it holds a Connection, which cannot be compared)" in out.text


KILLED = """
def work(n):
    if n == 900 and os.path.exists(FOLDER + "/kernel"):
        os.kill(int(open(FOLDER + "/kernel").read()), signal.SIGKILL)
        time.sleep(60)
    with open(FOLDER + "/calls", "a") as file: file.write(f"{n}\\n")
    return -n
"""


@pytest.mark.parametrize("name", ["xspawn", "python3"])
def test_a_kernel_killed_at_item_900_is_followed_by_one_that_computes_the_rest(
    xspawn, start_kernel, name
):
    def prepared():
        kernel = start_kernel("%load_ext xspawn\nimport os, signal, time, xspawn", name=name)
        kernel.run(f"FOLDER = {str(xspawn.folder)!r}\n{KILLED}")
        return kernel

    call = "results = xspawn.map(work, range(1000), workers=1, name='killed')"
    first = prepared()
    (xspawn.folder / "kernel").write_text(str(first.pid))
    first.start(call)
    wait_until(lambda: not first.processes(), 60)
    (xspawn.folder / "kernel").unlink()
    assert count(xspawn.folder / "calls") == 900
    second = prepared()
    assert second.value("(job := xspawn.Job('killed')).state, len(job.results)") == ("lost", 900)
    assert "reused 900 of 1000" in second.run(call).text
    assert (xspawn.folder / "calls").read_text().split() == list(map(str, range(900, 1000)))
    # The new job keeps what it has reused when the old one is removed.
    xspawn("rm", second.value("job.id"))
    second.run("assert results == xspawn.Job('killed').result() == [-n for n in range(1000)]")


def test_two_kernels_share_a_name_without_mixing_results(xspawn, start_kernel):
    kernels = {factor: start_kernel() for factor in (2, 3)}
    cell = """
        def work(n):
            open(f"{FOLDER}/began-{FACTOR}", "w").close()
            while not os.path.exists(f"{FOLDER}/began-{5 - FACTOR}"): time.sleep(0.01)
            return [FACTOR * n] * 50
        assert xspawn.map(work, range(500), name="both") == [[FACTOR * n] * 50 for n in range(500)]
    """
    for factor, kernel in kernels.items():
        kernel.run(f"FACTOR, FOLDER = {factor}, {str(xspawn.folder)!r}")
    running = [(kernel, kernel.start(cell)) for kernel in kernels.values()]
    assert [kernel.finish(out).error for kernel, out in running] == [None, None]
    for factor, kernel in kernels.items():
        kernel.run(f"FACTOR = {5 - factor}")
        assert "reused 500 of 500" in kernel.run(cell).text


@pytest.mark.skipif(sys.version_info[:2] != (3, 12), reason="its code is for 3.12")
def test_a_map_of_the_first_format_opens_whole_and_resumes(xspawn, kernel):
    kept = TESTS / "kept/map-1"
    jobs = shutil.copytree(kept, xspawn.folder / "state/jobs")
    kernel.run("job = xspawn.Job('kept'); found = job.results")
    assert kernel.value("found.pop(2).loss, found") == (0.5, {0: 0.5, 1: "abab", 4: 6})
    assert kernel.value("repr(job.errors)") == "{3: ValueError('no configuration')}"
    row = {"item": 2, "state": "succeeded", "config.lr": 0.5, "step": 1, "loss": 0.5}
    assert kernel.value("job.rows()[2]") == row
    assert "ValueError for 1 item" in xspawn("logs", "kept").stdout
    kernel.run((kept / "notebook.py").read_text().partition("xspawn.map(")[0])
    call = "xspawn.map(fit, ['ab', 3, 4], name='kept')"
    assert "reused 2 of 3" in kernel.run(f"assert {call} == ['abab', 6, 8]").text

    # A recipe that is cut short, or of a later format, vouches for nothing.
    first, second = sorted(jobs.glob("*/recipe.json"))
    first.write_text(first.read_text()[:-1])
    second.write_text(json.dumps({**json.loads(second.read_text()), "version": 2}))
    assert "reused" not in kernel.run(call).text
