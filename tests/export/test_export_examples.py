"""Functions made of libraries' own docstring examples must export, and reproduce their result."""

import ast
import itertools
import re

import pytest

from export.scripts import python
from product.docstring_examples import FIRST_CELL, examples_of

pytestmark = pytest.mark.slow

LIBRARIES = "numpy", "scipy", "pandas", "sklearn", "torch", "networkx"
# The examples' own unseeded generators stay unseeded here.
PRELUDE = (
    FIRST_CELL
    + "import numpy, xspawn\nnumpy.random.default_rng = numpy.random._generator.default_rng"
)
# A figure is no result to compare, and `_` has no meaning in a function.
LEFT_OUT = re.compile(r"\bplt\b|\.plot|\b_\b")


def notebooks_of(library):
    """Yield each example as cells, with its last expression as the function `main`."""
    for example in examples_of(library):
        *cells, last = example.cells
        try:
            nodes = ast.parse(last).body
        except SyntaxError:
            continue
        has_values = any(re.match(r"[\w, ]+=[^=]", cell) for cell in cells)
        if has_values and [type(node) for node in nodes] == [ast.Expr]:
            function = f"def main():\n    return repr({ast.unparse(nodes[0])})"
            if not LEFT_OUT.search("".join(example.cells)):
                yield example.place, [example.set_up.split("\n")[1], *cells, function]


def verdict_on(kernel, cells):
    """Return "" if the script agrees, else why not, or None if the example itself is of no use."""
    kernel.run("%reset -f\nimport xspawn")
    if any(kernel.attempt(cell).error for cell in cells):
        return None
    out = kernel.attempt("xspawn.export(main, 'out.py', overwrite=True);", within=300)
    ran = kernel.attempt("print('RESULT', main())")
    if ran.error:
        return None
    if out.error:
        assert out.error == "NotExported", "\n".join([*cells, out.text])
        return out.text.splitlines()[-1]
    wanted, found = ran.streams.partition("RESULT ")[2], python(kernel.folder, "out.py")
    wanted, found = (re.sub(r"0x[0-9a-f]{6,}", "ADDRESS", each) for each in (wanted, found))
    # The function itself may draw without a seed, or list a set.
    if not found.endswith(wanted) and python(kernel.folder, "out.py", seed="8") != found:
        return None
    assert found.endswith(wanted), "\n".join([*cells, (kernel.folder / "out.py").read_text()])
    return ""


@pytest.mark.parametrize(
    ("first", "count"),
    [(0, 5), *(pytest.param(first, 10, marks=pytest.mark.soak) for first in range(20, 200, 20))],
)
def test_functions_from_libraries_examples(start_kernel, first, count):
    verdicts = {}
    for library in LIBRARIES:
        kernel = start_kernel(PRELUDE, env={"OMP_NUM_THREADS": "1"})
        notebooks = itertools.islice(notebooks_of(library), first, None)
        tried = ((place, verdict_on(kernel, cells)) for place, cells in notebooks)
        usable = (each for each in tried if each[1] is not None)
        verdicts.update(itertools.islice(usable, count))
        assert kernel.close() == []
    refused = {place: why for place, why in verdicts.items() if why}
    print(f"{len(verdicts) - len(refused)} of {len(verdicts)} agree", refused)
    assert len(verdicts) == count * len(LIBRARIES) and len(refused) <= len(verdicts) / 10, refused
