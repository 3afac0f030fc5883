"""A local module sees, as a worker imports it, the changes that it saw in the notebook."""

import pytest

pytestmark = pytest.mark.clean_workers

FILES = {
    "config.py": "SIZE, RATE, OPTIONS = 32, 0.1, {'depth': 1}\ndef size(): return SIZE",
    "copies.py": "from config import SIZE, RATE\ndef read(size=SIZE): return size, RATE",
    "derives.py": "import config\nclass Model: depth = 2 * config.OPTIONS['depth']",
    "asks.py": "import config\nSIZE = config.size()",
    "library_user.py": "from textwrap import dedent",
}
# Each has a cell, an expression for workers, and its value in the notebook.
CASES = {
    "changed after the import": (
        "import config, copies\nconfig.SIZE = 64",
        "copies.read()",
        (32, 0.1),
    ),
    "changed before the import": (
        "import config\nconfig.SIZE = 64\nimport copies",
        "copies.read()",
        (64, 0.1),
    ),
    "one change before and one after": (
        "import config\nconfig.RATE = 0.5\nimport copies\nconfig.SIZE = 64",
        "config.SIZE, copies.read()",
        (64, (32, 0.5)),
    ),
    "an item": (
        "import config, derives\nconfig.OPTIONS['depth'] = 5",
        "config.OPTIONS, derives.Model.depth",
        ({"depth": 5}, 2),
    ),
    "read by a call": (
        "import asks, config\nconfig.SIZE = 64",
        "asks.SIZE, asks.config.SIZE",
        (32, 64),
    ),
    "a library's function": (
        "import textwrap, library_user\ntextwrap.dedent = str.upper",
        "textwrap.dedent(' a'), library_user.dedent(' a')",
        (" A", "a"),
    ),
}


@pytest.fixture
def project(kernel):
    for name, text in FILES.items():
        (kernel.folder / name).write_text(text)
    return kernel


@pytest.mark.parametrize(("cell", "expression", "expected"), CASES.values(), ids=CASES)
def test_a_module_has_the_values_that_it_has_in_the_notebook(project, cell, expression, expected):
    project.run(cell)
    out = project.run(f"""
        def look(): return {expression}
        found = [look(), in_worker(look), *xspawn.launch(in_worker, [look], nprocs=1)]
    """)
    assert (project.value("found"), out.text) == ([expected] * 3, "")


def test_a_module_that_only_later_work_needs_does_not_see_the_change(project):
    project.run("import config, copies\nconfig.SIZE = 64\npool = mp.Pool(1)")
    assert project.value("pool.apply(lambda: config.SIZE)") == 64
    assert project.value("pool.apply(lambda: copies.SIZE)") == 32
