"""The script of a random notebook must give the notebook's answer, or export must refuse."""

import random
import re

import pytest

from export.scripts import python
from transfer.test_generated_notebooks import ORACLE, PROBES, SHOP, STATEMENTS, fill, first_cell

ARRAYS = """
import numpy as np, random
X, Y = np.ones((1400, 1000)), np.arange(6.0)
open("numbers.txt", "w").write("1 2 3")
def scale(array, factor): array *= factor
def noise(seed=None): return np.random.default_rng(seed).normal(size=300)
"""

# Export's weak spots: changes that no statement shows, and statements that give something else.
WEAK_SPOTS = [
    "for row in {X}: row *= 2",
    "scale({X}, {n})",
    "shop.fill({X}, {n})",
    "np.add({X}, {n}, out={X})",
    "view = {X}[1:]\nview += {n}\ndel view",
    "{X} = {Y}[::2]",
    "{X} = {Y} * {n}",
    "open('change.py', 'w').write('{X}[0] = {n}')\n%run -i change.py",
    "exec('{X}[-1] += {n}')",
    "{X} = noise()",
    "{X} = noise({n})",
    "{X} = np.random.rand(300)",
    "np.random.seed({n})",
    "random.seed({n})",
    "{X} = np.array([random.choice([0.0, 1.0])])",
    "np.random.shuffle({X})",
    "{v} = [random.random(), {x}]",
    "{v} = list({{'up', 'down'}})",
    "{X} = np.array([float(len(word)) for word in set('a bb ccc'.split())])",
    "{v} = [word for word in {{f'w{{n}}' for n in range(300)}}]",
    "{X} = np.loadtxt('numbers.txt')",
    "{v} = open('numbers.txt').read().split()",
    "open('numbers.txt', 'w').write('{n} 5 6')",
    "{X} = np.array([np.datetime64('now').astype(float)])",
]
WEAK_PROBES = [
    "lambda: oracle.summary({X})",
    "lambda: oracle.summary({X})",
    "lambda: bool(np.shares_memory({X}, {Y})) and 'shared'",
]
SUMMARY = """
def summary(array):
    import hashlib
    return hashlib.md5(array.tobytes()).hexdigest()
"""


def pick(rng, usual, weak):
    if rng.random() < 0.6:
        return fill(rng.choice(usual), rng)
    template = rng.choice(weak).replace("{X}", rng.choice("XY")).replace("{Y}", rng.choice("XY"))
    return fill(template, rng)


def is_exported(start_kernel, seed):
    rng = random.Random(seed)
    usable = [each for each in STATEMENTS if "_compare" not in each]
    kernel = start_kernel("import xspawn")
    (kernel.folder / "oracle.py").write_text(ORACLE + SUMMARY)
    (kernel.folder / "shop.py").write_text(SHOP + "def fill(array, n): array[:] = n\n")
    cells = ["import calendar, decimal, mimetypes, oracle, shop, threading", first_cell(), ARRAYS]
    cells += [pick(rng, usable, WEAK_SPOTS) for _ in range(rng.randint(4, 24))]
    probes = ", ".join(pick(rng, PROBES, WEAK_PROBES) for _ in range(rng.randint(2, 6)))
    cells.append(f"def main(): return oracle.observe({probes})")
    for cell in cells:
        kernel.attempt(cell)
    out = kernel.attempt("xspawn.export(main, 'out.py')", within=240)
    story = "\n".join([f"seed {seed}", *cells[3:], out.text])
    if out.error:
        print(story[: story.index("-" * 20)], out.text.splitlines()[-1])
        assert out.error == "NotExported", story
        assert re.search(r"`[^`]+`( \(from cell In\[\d+\]\))? cannot be exported", out.text), story
    else:
        found, text = python(kernel.folder, "out.py"), (kernel.folder / "out.py").read_text()
        assert found == kernel.value("main()") + "\n", story + text
    assert kernel.close() == []
    return not out.error


@pytest.mark.slow
@pytest.mark.parametrize(
    "seeds",
    [
        range(12),
        *(pytest.param(range(n, n + 50), marks=pytest.mark.soak) for n in range(100, 700, 50)),
    ],
    ids=str,
)
def test_exported_notebooks_agree_or_are_refused(start_kernel, seeds):
    refused = [seed for seed in seeds if not is_exported(start_kernel, seed)]
    print("refused", refused)
    assert len(refused) < len(seeds) / 3
