"""A registry that local plugins fill as they are imported is the notebook's in a worker."""

import pytest

pytestmark = pytest.mark.slow

PLUGINS = """
import importlib, pathlib
pathlib.Path("app/plugins").mkdir(parents=True)
pathlib.Path("app/plugins/__init__.py").touch()
pathlib.Path("app/__init__.py").write_text('''
STEPS, BY_NAME = [], {}
class Model: pass
RUNS = []
def step(function):
    RUNS.append(function.__name__)
    STEPS.append(function)
    BY_NAME[function.__name__] = function
    return function
''')
for name in "abc":
    pathlib.Path(f"app/plugins/{name}.py").write_text(f"import app\\n@app.step\\ndef {name}(): pass")
pathlib.Path("extra.py").write_text("import app\\nclass Extra(app.Model): pass")
importlib.invalidate_caches()
import app
load = lambda name: importlib.import_module(f"app.plugins.{name}") and None
def look():
    assert app.RUNS == list(app.BY_NAME), app.RUNS
    return "".join(each.__name__ for each in app.STEPS), "".join(app.BY_NAME)
"""


@pytest.mark.parametrize(
    ("statements", "expected"),
    [
        ("load('c'); load('a'); load('b')", ("cab", "cab")),
        ("load('b')\n@app.step\ndef m(): pass\nload('a')", ("bma", "bma")),
        ("load('b'); load('a')\n@app.step\ndef m(): pass", ("bam", "bam")),
        ("load('c'); load('a'); load('b'); app.STEPS.pop(0)", ("ab", "cab")),
        ("load('a'); app.STEPS.clear()", ("", "a")),
        ("load('a'); load('b'); app.STEPS.reverse(); load('c')", ("bac", "abc")),
    ],
    ids=[
        "in their order",
        "around a cell's step",
        "before a cell's step",
        "shortened",
        "cleared",
        "reordered",
    ],
)
def test_plugins_steps_are_there_once(kernel_without_method, statements, expected):
    kernel = kernel_without_method
    kernel.run(PLUGINS)
    kernel.run(statements)
    out = kernel.run("found = [look(), in_worker(look), *xspawn.launch(look, nprocs=1)]")
    assert (kernel.value("found"), out.without_hints) == ([expected] * 3, "")


def test_a_subclass_that_a_plugin_defines_is_found(kernel_without_method):
    kernel = kernel_without_method
    kernel.run(PLUGINS + "pool = mp.Pool(1)\npool.apply(look)\nimport extra")
    kernel.run("""
        names = lambda: [each.__name__ for each in app.Model.__subclasses__()]
        found = [pool.apply(names), in_worker(names), *xspawn.launch(names, nprocs=1)]
    """)
    assert kernel.value("found") == [["Extra"]] * 3


def test_a_file_that_is_loaded_by_its_path_follows_as_an_import_does(kernel_without_method):
    kernel = kernel_without_method
    kernel.run("""
        import importlib.util, pathlib
        def load(source):
            pathlib.Path("01-prepare.py").write_text(source)
            spec = importlib.util.spec_from_file_location("prepare", "01-prepare.py")
            sys.modules["prepare"] = module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            return module
        pool = mp.Pool(1)
        look = lambda: prepare.size()
    """)
    for statements, expected in (
        ("prepare = load('SIZE = 3\\ndef size(): return SIZE')\nprepare.SIZE = 8", 8),
        ("pathlib.Path('01-prepare.py').write_text('SIZE = 5')", 8),
        ("prepare = load('SIZE = 4\\ndef size(): return -SIZE # edited')", -4),
    ):
        kernel.run(statements)
        out = kernel.run("found = pool.apply(look), in_worker(look)")
        assert (kernel.value("found"), out.without_hints) == ((expected,) * 2, ""), statements
