"""What the imports of installed libraries and their plugins do holds once in a worker."""

import os
import sysconfig
from pathlib import Path

import pytest

pytestmark = pytest.mark.clean_workers


cold_and_warm = pytest.mark.parametrize("is_warm", [False, True], ids=["cold", "warm"])


def start_with_files(start_kernel, tmp_path, sources, **variables):
    """Start a kernel for which modules with these paths and sources are installed."""
    base = str(tmp_path / "base")
    folder = Path(sysconfig.get_path("purelib", f"{os.name}_user", {"userbase": base}))
    for name, source in sources.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.py").write_text(source)
    return start_kernel(env={"PYTHONUSERBASE": base, "PYTHONNOUSERSITE": "", **variables})


def start_with_library(start_kernel, tmp_path, **modules):
    """Start a kernel for which a package `growing` with these modules is installed."""
    sources = {f"growing/{name}": source for name, source in modules.items()}
    return start_with_files(start_kernel, tmp_path, sources)


@cold_and_warm
def test_an_installed_module_has_the_patches_that_it_copied(start_kernel, tmp_path, is_warm):
    sources = {
        "source": "def load(safe=True): return safe",
        "early": "from source import load",
        "late": "from source import load",
        "outdated": "import source\nKIND = source.removed.__name__",
    }
    kernel = start_with_files(start_kernel, tmp_path, sources, XSPAWN_WARM=str(int(is_warm)))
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


def test_a_rank_hands_on_a_number_that_one_of_its_files_has_too(start_kernel, tmp_path):
    kernel = start_with_library(start_kernel, tmp_path, __init__="SIZE = 0")
    kernel.run("import growing\ngrowing.SIZE = 200")
    out = kernel.run("""
        def from_below():
            size = growing.SIZE
            os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT), size)
            with ProcessPoolExecutor(1) as pool:
                return pool.submit(lambda: growing.SIZE).result()
        found = xspawn.launch(from_below, nprocs=1)
    """)
    assert (kernel.value("found"), out.without_hints) == ([200], "")


DERIVING = "import conf\nSEEN = conf.SIZE, conf.OPTIONS.get('shape'), conf.Ids.take()"
DERIVED = {
    "conf/__init__": """
SIZE, OPTIONS = 1, {}
class Ids:
    last = 0
    @classmethod
    def take(cls):
        cls.last += 1
        return cls.last
""",
    "conf/tables": DERIVING,
    "early": DERIVING,
    "late": f"import early\n{DERIVING}",
}
HOW_STARTED = """
def is_warm_worker():
    return sys.orig_argv[-1] == "template"
"""


@cold_and_warm
def test_an_installed_modules_import_sees_the_settings_that_the_notebooks_saw(
    start_kernel, tmp_path, is_warm
):
    kernel = start_with_files(start_kernel, tmp_path, DERIVED, XSPAWN_WARM=str(int(is_warm)))
    kernel.run(HOW_STARTED + "import conf, early")
    kernel.run("conf.SIZE, conf.OPTIONS['shape'] = 5, (2, 3)\nconf.Ids.take()\nimport late")
    kernel.run("conf.SIZE = 7\nimport conf.tables\nconf.SIZE = 9\ndel conf.OPTIONS['shape']")
    kernel.run("""
        def look():
            return late.SEEN, conf.tables.SEEN, conf.SIZE, conf.OPTIONS, conf.Ids.last
        def look_from_below():
            with ProcessPoolExecutor(1) as pool:
                return pool.submit(look).result()
    """)
    if is_warm:
        kernel.await_template()
    expected = (5, (2, 3), 3), (7, (2, 3), 4), 9, {}, 4
    out = kernel.run("found = look(), in_worker(look), *xspawn.launch(look_from_below, nprocs=1)")
    assert (kernel.value("found"), out.without_hints) == ((expected,) * 3, "")
    assert kernel.value("in_worker(lambda: (early.SEEN, is_warm_worker()))") == (
        (1, None, 1),
        is_warm,
    )


def test_an_import_that_a_library_calls_for_sees_the_earlier_changes_in_it(start_kernel, tmp_path):
    plugin = "import conf\nKIND = conf.KIND.__name__\nconf.OPTIONS[__name__] = 1"
    kernel = start_with_files(start_kernel, tmp_path, {**DERIVED, "plugin": plugin})
    (kernel.folder / "own_plugin.py").write_text(plugin)
    kernel.run("import conf\nconf.KIND = float\nimport own_plugin, plugin")
    out = kernel.run("found = in_worker(lambda: (conf.OPTIONS, own_plugin.KIND, plugin.KIND))")
    expected = {"own_plugin": 1, "plugin": 1}, "float", "float"
    assert (kernel.value("found"), out.without_hints) == (expected, "")


def test_a_template_that_has_imported_a_module_too_early_is_not_used(start_kernel, tmp_path):
    kernel = start_with_files(start_kernel, tmp_path, DERIVED)
    kernel.run("import conf\nxspawn._workers.spawner.current().warm_unimported(['early'])")
    kernel.await_template()
    kernel.run("conf.SIZE = 5\nimport early\nfound = in_worker(lambda: early.SEEN)")
    assert kernel.value("found") == (5, None, 1)


@pytest.mark.chooses_workers
@pytest.mark.parametrize("forks", ["forked"], indirect=True)
@cold_and_warm
def test_in_place_of_a_fork_an_import_sees_the_variables_that_the_notebooks_saw(
    start_kernel, tmp_path, is_warm, forks
):
    sources = dict.fromkeys(["first", "second"], "import os\nMODE = os.environ.get('MODE')")
    kernel = start_with_files(start_kernel, tmp_path, sources, XSPAWN_WARM=str(int(is_warm)))
    kernel.run(HOW_STARTED + "import sqlite3\nunsafe = sqlite3.connect('rows.db')")
    kernel.run("import first\nos.environ['MODE'] = 'a'\nimport second\nos.environ['MODE'] = 'b'")
    kernel.run("look = lambda: (first.MODE, second.MODE, os.environ['MODE'], is_warm_worker())")
    kernel.run("in_worker(look)")
    if is_warm:
        kernel.await_template()
    assert kernel.value("in_worker(look)") == (None, "a", "b", is_warm)
    # Under spawn the imports see the present variables, as in a script.
    kernel.run("with mp.get_context('spawn').Pool(1) as pool: found = pool.apply(look)")
    assert kernel.value("found[:3]") == ("b", "b", "b")


@pytest.mark.slow
@cold_and_warm
def test_a_hook_that_an_import_has_registered_can_be_removed(start_kernel, tmp_path, is_warm):
    source = "import torch\nnet = torch.nn.ReLU()\nhook = net.register_forward_hook(print)"
    sources, warm = {"installed": source}, str(int(is_warm))
    kernel = start_with_files(start_kernel, tmp_path, sources, XSPAWN_WARM=warm)
    (kernel.folder / "local.py").write_text(source)
    kernel.run("import torch\ntorch.nn.ReLU().register_forward_hook(print)")
    kernel.run("import local, installed\nlocal.hook.remove(), installed.hook.remove()")
    if is_warm:
        kernel.await_template()
    hooks = "lambda: [len(each.net._forward_hooks) for each in (local, installed)]"
    assert kernel.value(f"in_worker({hooks})") == [0, 0]


def test_a_librarys_reload_after_a_new_variable_follows(start_kernel, tmp_path):
    source = """
import os
HOME = os.environ.get("GROWING_HOME", "usual")
class Settings:
    home = HOME
"""
    kernel = start_with_library(start_kernel, tmp_path, __init__=source)
    kernel.run("import growing, importlib\npool = mp.Pool(1)\npool.apply(lambda: growing.HOME)")
    kernel.run("os.environ['GROWING_HOME'] = 'mine'\nimportlib.reload(growing)")
    kernel.await_template()
    assert kernel.value("pool.apply(lambda: growing.HOME)") == "mine"
    assert kernel.value("in_worker(lambda: (growing.HOME, growing.Settings.home))") == ("mine",) * 2


@cold_and_warm
def test_an_installed_import_sees_a_setting_that_is_a_class_or_an_enums_member(
    start_kernel, tmp_path, is_warm
):
    sources = {
        "growing/__init__": "import enum\nMode = enum.Enum('Mode', 'FAST EXACT')\n"
        "MODE, NUMBER = Mode.FAST, float",
        "growing/tables": "import growing\nMADE = growing.MODE.name, repr(growing.NUMBER(1))",
    }
    kernel = start_with_files(start_kernel, tmp_path, sources, XSPAWN_WARM=str(int(is_warm)))
    kernel.run("""
        import fractions, growing
        growing.MODE, growing.NUMBER = growing.Mode.EXACT, fractions.Fraction
        import growing.tables
    """)
    if is_warm:
        kernel.await_template()
    assert kernel.value("in_worker(lambda: growing.tables.MADE)") == ("EXACT", "Fraction(1, 1)")


def test_a_library_finds_the_subclass_that_a_cell_has_defined(start_kernel, tmp_path):
    source = """
class Model: pass
def names(): return [each.__name__ for each in Model.__subclasses__()]
"""
    kernel = start_with_library(start_kernel, tmp_path, __init__=source)
    kernel.run("import growing\nclass Mine(growing.Model): pass")
    assert kernel.value("in_worker(lambda: growing.names())") == ["Mine"]


def test_the_environment_is_no_part_of_a_library_that_holds_it(start_kernel, tmp_path):
    source = "import os\ndef configure(variables=os.environ): pass"
    kernel = start_with_library(start_kernel, tmp_path, __init__=source)
    kernel.run("import copy, growing\nos.environ['TOKEN'] = 'secret'")
    kernel.run("os.environ = copy.deepcopy(os.environ)")  # Hugging Face's datasets does this.
    out = kernel.run("print(xspawn.explain(lambda: growing.__name__))")
    assert "growing.configure" not in out.text
    assert kernel.value("in_worker(lambda: os.environ['TOKEN'])") == "secret"
