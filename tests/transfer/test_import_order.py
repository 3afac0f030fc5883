"""A module sees, as a worker imports it, the changes that it saw in the notebook."""

import os
import sysconfig
from pathlib import Path

import pytest

pytestmark = pytest.mark.clean_workers

FILES = {
    "config.py": "SIZE, RATE, OPTIONS = 32, 0.1, {'depth': 1}\ndef size(): return SIZE",
    "copies.py": "from config import SIZE, RATE\ndef read(size=SIZE): return size, RATE",
    "derives.py": "import config\nclass Model: depth = 2 * config.OPTIONS['depth']",
    "asks.py": "import config\nSIZE = config.size()",
    "library_user.py": "from textwrap import dedent",
    "depth.py": "from config import OPTIONS\nDEPTH = OPTIONS['depth']",
    "registry.py": "NAMES, SEEN = ['first'], set()",
    "counts.py": "import registry\nCOUNTS = len(registry.NAMES), len(registry.SEEN)",
    "plugin.py": "import registry\nBEFORE = list(registry.NAMES)\nregistry.NAMES.append('plugin')",
    "pkg/__init__.py": "",
    "pkg/config.py": "SIZE = 32",
    "pkg/data.py": "from .config import SIZE",
    "pkg/train.py": "from . import data\nfrom .config import SIZE",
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
    "changed both before and after": (
        "import config\nconfig.SIZE = 48\nimport asks\nconfig.SIZE = 56\nimport copies\n"
        "config.SIZE = 64",
        "config.SIZE, asks.SIZE, copies.SIZE",
        (64, 48, 56),
    ),
    "an item changed both before and after": (
        "import config\nconfig.OPTIONS['depth'] = 3\nimport derives\n"
        "config.OPTIONS.update(depth=5, width=2)",
        "config.OPTIONS, derives.Model.depth",
        ({"depth": 5, "width": 2}, 6),
    ),
    "a new dict that is changed in place after one import and before another": (
        "import config\nconfig.OPTIONS = {'depth': 3}\nimport derives\n"
        "config.OPTIONS['depth'] = 4\nimport depth\nconfig.OPTIONS['depth'] = 5",
        "config.OPTIONS, derives.Model.depth, depth.DEPTH, depth.OPTIONS is config.OPTIONS",
        ({"depth": 5}, 6, 4, True),
    ),
    "a new object that the import copies": (
        "import config, types\nconfig.OPTIONS = {'depth': [types.SimpleNamespace(n=3)]}\nimport depth",
        "config.OPTIONS['depth'][0].n, depth.DEPTH is config.OPTIONS['depth']",
        (3, True),
    ),
    "a patch around the import": (
        "import config\nfrom unittest import mock\n"
        "with mock.patch.object(config, 'SIZE', 8): import copies",
        "config.SIZE, copies.SIZE",
        (32, 8),
    ),
    "a function that was replaced twice": (
        "import config\ndef one(): return 1\nconfig.size = one\nimport asks\nconfig.size = lambda: 2",
        "config.size(), asks.SIZE",
        (2, 1),
    ),
    "members added before and after": (
        "import registry\nregistry.NAMES.append('a'); registry.SEEN.add(1)\nimport counts\n"
        "registry.NAMES.append('b'); registry.SEEN.add(2)",
        "registry.NAMES, registry.SEEN, counts.COUNTS",
        (["first", "a", "b"], {1, 2}, (2, 1)),
    ),
    "an import that adds a member between two changes": (
        "import registry, plugin\nregistry.NAMES.append('late')",
        "registry.NAMES, plugin.BEFORE",
        (["first", "plugin", "late"], ["first"]),
    ),
    "modules of one package": (
        "import pkg.config\npkg.config.SIZE = 48\nimport pkg.data\npkg.config.SIZE = 56\n"
        "import pkg.train as train\npkg.config.SIZE = 64",
        "train.data.SIZE, train.SIZE, sys.modules['pkg.config'].SIZE",
        (48, 56, 64),
    ),
    "a module that only workers import": (
        "import config\nconfig.SIZE = 64",
        "__import__('copies').SIZE",
        64,
    ),
}


@pytest.fixture
def project(kernel):
    for name, text in FILES.items():
        (kernel.folder / name).parent.mkdir(exist_ok=True)
        (kernel.folder / name).write_text(text)
    return kernel


@pytest.mark.parametrize(("cell", "expression", "expected"), CASES.values(), ids=CASES)
def test_a_module_has_the_values_that_it_has_in_the_notebook(project, cell, expression, expected):
    project.run(cell)
    out = project.run(f"""
        def look(): return {expression}
        found = [in_worker(look), *xspawn.launch(in_worker, [look], nprocs=1), look()]
    """)
    assert (project.value("found"), out.text) == ([expected] * 3, "")


def test_a_module_that_only_later_work_needs_does_not_see_the_change(project):
    project.run("import config, copies, asks\nconfig.SIZE = 64\npool = mp.Pool(1)")
    assert project.value("pool.apply(lambda: config.SIZE)") == 64
    assert project.value("pool.apply(lambda: (copies.SIZE, asks.SIZE, config.SIZE))") == (
        32,
        32,
        64,
    )


def test_a_live_fork_imports_a_later_module_as_the_notebook_did(project):
    project.run("""
        import config
        config.OPTIONS["width"] = 2
        pool = mp.get_context("fork").Pool(1)
        config.SIZE = 48
        import copies, depth
        config.SIZE, config.OPTIONS["depth"] = 64, 5
        def look(): return config.SIZE, config.OPTIONS, copies.SIZE, depth.DEPTH
    """)
    assert project.value("pool.apply(look)") == (64, {"depth": 5, "width": 2}, 48, 1)


def test_a_workers_own_reload_sees_the_present(project):
    project.run("import config, copies, importlib\nconfig.SIZE = 64")
    reloading = "in_worker(lambda: (config.SIZE, copies.SIZE, importlib.reload(copies).SIZE))"
    assert project.value(reloading) == (64, 32, 64)


def test_a_former_value_is_not_kept_alive_and_its_loss_is_reported(project):
    out = project.run("""
        import config, weakref
        class Size(float): pass
        config.RATE = Size(1)
        alive = weakref.ref(config.RATE)
        import asks
        config.RATE = Size(2)
        assert alive() is None
        in_worker(lambda: asks.SIZE)
    """)
    assert "imported `asks` while `config.RATE` had a value that has been replaced" in out.text


@pytest.mark.parametrize("is_warm", [False, True], ids=["cold", "warm"])
def test_an_installed_module_has_the_patches_that_it_copied(start_kernel, tmp_path, is_warm):
    base = str(tmp_path / "base")
    folder = Path(sysconfig.get_path("purelib", f"{os.name}_user", {"userbase": base}))
    folder.mkdir(parents=True)
    (folder / "source.py").write_text("def load(safe=True): return safe")
    for name in ("early", "late"):
        (folder / f"{name}.py").write_text("from source import load")
    variables = {"PYTHONUSERBASE": base, "PYTHONNOUSERSITE": "", "XSPAWN_WARM": str(int(is_warm))}
    kernel = start_kernel(env=variables)
    kernel.run("""
        import functools, source, early
        source.load = functools.partial(source.load, safe=False)
        import late
    """)
    if is_warm:
        kernel.await_template()
    kernel.run("pool = mp.Pool(1)")
    assert kernel.value("pool.apply(lambda: source.load())") is False
    assert kernel.value("pool.apply(lambda: (early.load(), late.load()))") == (True, False)
