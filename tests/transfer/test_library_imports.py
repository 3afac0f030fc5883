"""What the imports of installed libraries and their plugins do holds once in a worker."""

import os
import sysconfig
from pathlib import Path

import pytest

pytestmark = pytest.mark.clean_workers


@pytest.mark.parametrize("is_warm", [False, True], ids=["cold", "warm"])
def test_an_installed_module_has_the_patches_that_it_copied(start_kernel, tmp_path, is_warm):
    base = str(tmp_path / "base")
    folder = Path(sysconfig.get_path("purelib", f"{os.name}_user", {"userbase": base}))
    folder.mkdir(parents=True)
    (folder / "source.py").write_text("def load(safe=True): return safe")
    for name in ("early", "late"):
        (folder / f"{name}.py").write_text("from source import load")
    (folder / "outdated.py").write_text("import source\nKIND = source.removed.__name__")
    variables = {"PYTHONUSERBASE": base, "PYTHONNOUSERSITE": "", "XSPAWN_WARM": str(int(is_warm))}
    kernel = start_kernel(env=variables)
    kernel.run("""
        import functools, source, early
        source.load = functools.partial(source.load, safe=False)
        source.removed = float
        import late, outdated
    """)
    if is_warm:
        kernel.await_template()
    assert kernel.value("in_worker(lambda: outdated.KIND)") == "float"
    kernel.run("pool = mp.Pool(1)")
    assert kernel.value("pool.apply(lambda: source.load())") is False
    assert kernel.value("pool.apply(lambda: (early.load(), late.load()))") == (True, False)


GROWING = """
KNOWN, ADDED = frozenset(), set()
def allow(name):
    global KNOWN
    KNOWN = KNOWN | {name}
def make():
    count = 0
    def step(by):
        nonlocal count
        count += by
        return count
    return step
step = make()
def later(): import growing.more
"""
MORE = "import growing\ngrowing.allow('more')\ngrowing.ADDED = growing.ADDED | {'more'}"


def start_with_library(start_kernel, tmp_path, **modules):
    """Start a kernel for which a package `growing` with these modules is installed."""
    base = str(tmp_path / "base")
    folder = Path(sysconfig.get_path("purelib", f"{os.name}_user", {"userbase": base}), "growing")
    folder.mkdir(parents=True)
    for name, source in modules.items():
        (folder / f"{name}.py").write_text(source)
    return start_kernel(env={"PYTHONUSERBASE": base, "PYTHONNOUSERSITE": ""})


def test_a_change_follows_inside_what_an_import_has_added_to_a_librarys_list(
    start_kernel, tmp_path
):
    kernel = start_with_library(
        start_kernel,
        tmp_path,
        __init__="class Step:\n    size = 1\nSTEPS, KINDS = [Step()], set()",
        more="import growing\ngrowing.STEPS.append(growing.Step()), growing.KINDS.add(growing.Step())",
    )
    kernel.run("import growing\nimport growing.more\npool = mp.Pool(1)")
    kernel.run("look = lambda: [each.size for each in (*growing.STEPS, *growing.KINDS)]")
    for size in (2, 3):
        out = kernel.run(f"""
            growing.STEPS[1].size = next(iter(growing.KINDS)).size = {size}
            found = pool.apply(look), in_worker(look)
        """)
        assert (kernel.value("found"), out.without_hints) == (([1, size, size],) * 2, "")


@pytest.mark.parametrize("is_local", [False, True])
def test_what_a_plugins_import_adds_to_a_librarys_list_is_there_once(
    start_kernel, tmp_path, is_local
):
    kernel = start_with_library(start_kernel, tmp_path, __init__="STEPS = [{'on': 0}]")
    kernel.run("import growing, importlib\npool = mp.Pool(1)\nlook = lambda: growing.STEPS")
    folder = kernel.folder if is_local else Path(kernel.value("growing.__path__[0]")).parent
    (folder / "plugin.py").write_text("import growing\ngrowing.STEPS.append({'on': 1})")
    for statement, expected in (
        ("importlib.invalidate_caches()\nimport plugin", [0, 1]),
        ("growing.STEPS[1]['on'] = 2", [0, 2]),
        ("growing.STEPS.append({'on': 3})", [0, 2, 3]),
        ("growing.STEPS.clear()", []),
    ):
        kernel.run(statement)
        out = kernel.run(
            "found = pool.apply(look), in_worker(look), in_worker(lambda: plugin and look())"
        )
        steps = [{"on": each} for each in expected]
        assert (kernel.value("found"), out.without_hints) == ((steps,) * 3, ""), statement


def test_a_library_that_names_sys_modules_does_not_send_it(start_kernel, tmp_path):
    kernel = start_with_library(start_kernel, tmp_path, __init__="from sys import modules")
    out = kernel.run("""
        import growing, types
        sys.modules["growing.made"] = types.ModuleType("growing.made")
        assert in_worker(lambda: growing.modules is sys.modules)
        print(xspawn.explain(lambda: growing))
    """)
    assert "growing.modules" not in out.text and "xspawn:" not in out.text


@pytest.mark.parametrize("importing", ["growing.later()", "import growing.more"])
def test_a_change_lasts_when_a_librarys_import_builds_on_it(start_kernel, tmp_path, importing):
    more = f"{MORE}\ngrowing.step(growing.step(0) % 2)"
    kernel = start_with_library(start_kernel, tmp_path, __init__=GROWING, more=more)
    kernel.run("import growing\ngrowing.allow('cell'), growing.ADDED.add('cell'), growing.step(5)")
    kernel.run(importing)
    found = kernel.value("in_worker(lambda: (growing.KNOWN, growing.ADDED, growing.step(0)))")
    assert found == ({"cell", "more"}, {"cell", "more"}, 6)
