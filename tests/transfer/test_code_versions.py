"""Workers and jobs run the code that the notebook runs, whatever has been saved since."""

import json
import re
import shutil
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SAVE = """
import importlib, inspect, pathlib
def save(name, text):
    pathlib.Path(name).parent.mkdir(exist_ok=True)
    pathlib.Path(name).write_text(text)
    importlib.invalidate_caches()
"""
PACKAGE = """
save("pkg/__init__.py", '''
import json, pathlib
from . import inner
RATE = json.loads((pathlib.Path(__file__).parent / "conf.json").read_text())
''')
save("pkg/conf.json", "1")
save("pkg/inner.py", "def fail():\\n    return 1 / 0  # as imported\\n")
save("gone.py", "N = 2")
"""
SCORES = """save("scores.py", "import collections as c\\nScore = c.namedtuple('Score', '{}')")"""


def test_a_clean_worker_imports_what_the_notebook_imported(either):
    either.run(SAVE + PACKAGE + "import pkg, gone; mp.set_start_method('spawn')")
    either.run("""
        save("pkg/inner.py", "\\n\\n\\ndef broken(:"); save("pkg/conf.json", "11"); os.remove("gone.py")
        try: importlib.reload(pkg.inner)
        except SyntaxError: pass
        def look():
            now = pathlib.Path(pkg.__file__).with_name("conf.json").read_text()
            return pkg.RATE, now, __import__("gone").N, inspect.getsource(pkg.inner.fail)[-12:]
        expected = 1, "11", 2, "as imported\\n"
        assert in_worker(look) == expected
        assert xspawn.launch(lambda: in_worker(look), nprocs=1) == [expected]
    """)
    either.attempt("xspawn.launch(pkg.inner.fail, nprocs=1)")
    assert either.value("xspawn.last().source").endswith("# as imported\n")
    out = either.attempt("in_worker(pkg.inner.fail)")
    assert re.search(r"inner.py:2, in fail\n-+> 2 +return 1 / 0  # as imported", out.text)
    either.run("""
        def rewrite():
            save("gone.py", "N = 333")
            return gone.N, importlib.reload(gone).N
        assert in_worker(rewrite) == (2, 333)
    """)


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_live_worker_gets_the_version_that_the_notebook_reloaded(kernel, method):
    kernel.run(SAVE + f"mp.set_start_method({method!r}); save('m.py', 'def f(): return 1')")
    kernel.run("%load_ext autoreload\n%autoreload 2")
    kernel.run("import m; pool = mp.Pool(1); assert pool.apply(m.f) == 1")
    kernel.run("save('m.py', 'def f(): return 22'); os.utime('m.py', (2e9, 2e9))")
    kernel.run("""
        save('m.py', 'def f(): return 333'); os.utime('m.py', (2.1e9, 2.1e9))
        assert (m.f(), pool.apply(m.f), in_worker(m.f)) == (22, 22, 22)
        save('m.py', 'def f(): return 4444'); importlib.reload(m); save('m.py', 'broken(')
        os.utime('m.py', (2.2e9, 2.2e9))
        assert (pool.apply(m.f), in_worker(m.f)) == (4444, 4444)
    """)
    kernel.run("assert (m.f(), pool.apply(m.f), in_worker(m.f)) == (4444, 4444, 4444)")


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_objects_that_live_in_a_pool_or_a_manager_follow_the_notebook(kernel, method):
    kernel.run(f"""
        from multiprocessing.managers import SyncManager
        mp.set_start_method({method!r})
        calls = []
        def act(): return "old"
        class Net:
            def forward(self): calls.append(1); return act(), len(calls)
            def fail(self): raise KeyError("remote")
        def load():
            global model
            model = Net()
        class Shared(SyncManager): pass
        Shared.register("Net", Net)
        manager, pool = Shared(), mp.Pool(1, load); manager.start(); net = manager.Net()
        both = lambda: [pool.apply(lambda: model.forward()), net.forward()]
        assert both() == [("old", 1)] * 2
    """)
    kernel.run("def act(): return 'new' * len(calls)\nassert both() == [('newnew', 2)] * 2")
    kernel.run("def act(): return 'newer'\nassert in_worker(lambda: net.forward()) == ('newer', 3)")
    out = kernel.attempt("net.fail()")
    assert out.error == "KeyError" and re.search(r"line 7, in fail.*remote", out.text, re.DOTALL)
    kernel.run("queue = manager.Queue(); queue.qsize(); bystander = mp.Pool(1)")
    cell = "__import__('threading').Timer(0.3, print, ['up']).start(); queue.get()"
    assert kernel.interrupt_when(cell, lambda out: "up" in out.text).error == "KeyboardInterrupt"
    kernel.run("queue.put(1); assert queue.get(timeout=20) == 1")


def test_a_restarted_run_has_the_code_and_surroundings_of_its_launch(xspawn, kernel):
    kernel.run(SAVE + PACKAGE)
    kernel.run("""
        import pkg
        save("late.py", "import later"); save("later.py", "N = 1")
        def train():
            if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
                while not os.path.exists("go"):
                    time.sleep(0.01)
                sys.exit(1)
            import late
            return pkg.RATE, late.later.N, os.environ.get("TRIAL"), os.environ.get("NEW"), os.getcwd()
        os.environ.update(TRIAL="a", API_TOKEN="a1b2c3d4e5f6a7b8")
        expected = [(1, 1, "a", None, os.getcwd())]
        runs = [xspawn.launch(train, nprocs=1, max_restarts=1, **how) for how in ({"wait": False}, {"detach": True})]
        save("later.py", "N = 22"); save("pkg/conf.json", "22"); importlib.reload(pkg)
        os.environ.update(TRIAL="b", NEW="b"); os.chdir("pkg"); save("../go", "")
        assert [run.result() for run in runs] == [expected] * 2
    """)
    record = json.loads(Path(kernel.value("runs[0].folder"), "surroundings.json").read_text())
    assert record["packages"]["pytest"] == pytest.__version__
    assert record["variables"].items() >= {"TRIAL": "a", "API_TOKEN": "***"}.items()
    kernel.run("save('huge.py', '#' * 65 * 2**20)\ndef big(): import huge")
    out = kernel.attempt("xspawn.launch(big, nprocs=1, detach=True)")
    assert out.error == "ValueError" and re.search(r"limit of 64.* MiB.*huge.py", out.text)
    assert len(list((xspawn.folder / "state/jobs").iterdir())) == 2


def test_a_job_needs_no_original_of_its_modules(xspawn, start_kernel):
    first = start_kernel()
    first.run(SAVE + PACKAGE + SCORES.format("loss acc"))
    first.run(f"""
        def train():
            while not os.path.exists({str(xspawn.folder / "go")!r}):
                time.sleep(0.01)
            if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
                sys.exit(1)
            import pkg, scores
            beside = pathlib.Path(pkg.__file__).with_name("conf.json")
            return scores.Score(loss=pkg.RATE, acc=beside.read_text())
        xspawn.launch(train, nprocs=1, detach=True, name="x", max_restarts=1)
    """)
    first.manager.shutdown_kernel()
    for name in "pkg", "__pycache__":
        shutil.rmtree(first.folder / name, ignore_errors=True)
    (first.folder / "scores.py").unlink()
    (xspawn.folder / "go").touch()
    later = start_kernel()
    later.run(SAVE + SCORES.format("acc loss"))
    assert later.value("xspawn.Job('x').result()[0]._asdict()") == {"loss": 1, "acc": "1"}


@pytest.mark.parametrize("words", [["train.py"], ["-m", "train"]])
def test_a_restarted_script_is_the_one_that_was_run(xspawn, words):
    xspawn.write("config.py", "LR = 1")
    script = """
        import os, time
        while not os.path.exists("go"):
            time.sleep(0.01)
        import config
        print("rate", config.LR)
        assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"  # as launched
    """
    xspawn.write("train.py", script)
    job = xspawn.detach("--max-restarts", 1, *words)
    xspawn.write("config.py", "LR = 22")
    xspawn.write("train.py", "broken(")
    xspawn.write("go", "")
    xspawn("wait", job)
    log = xspawn("logs", job).stdout
    assert log.count("rate 1\n") == 2 and "# as launched" in log


VERSIONS = """
def save_version(number):
    save("m.py", f"def f(): return {number}\\nclass Base:\\n  def g(self): return {number}")
    os.utime("m.py", (2e9 + 10 * number,) * 2)
save_version(1)
"""
OLD_OBJECTS = """
import m
from m import f
class Mine(m.Base): pass
old, mine = m.Base(), Mine()
look = lambda: (f(), old.g(), mine.g(), m.f(), m.Base().g())
pool = mp.Pool(1)
pool.apply(look)
"""


@pytest.mark.parametrize("method", ["spawn", "fork"])
@pytest.mark.parametrize("reload", ["%autoreload 2", "%autoreload 3", "importlib"])
def test_old_objects_get_each_edit_just_as_the_notebooks_do(kernel, method, reload):
    kernel.run(SAVE + VERSIONS + f"mp.set_start_method({method!r})")
    if reload != "importlib":
        kernel.run(f"%load_ext autoreload\n{reload}")
    kernel.run(OLD_OBJECTS)
    for number in (2, 3, 4):
        kernel.run(f"save_version({number})")
        kernel.run("importlib.reload(m)" if reload == "importlib" else "pass")
        of_old = 1 if reload == "importlib" else number
        expected = (of_old,) * 3 + (number,) * 2
        assert kernel.value("look(), pool.apply(look), in_worker(look)") == (expected,) * 3


def test_a_patch_by_autoreload_does_not_swallow_a_change_in_a_librarys_list(kernel):
    kernel.run(SAVE + "save('m.py', 'def f(): return 1')")
    kernel.run("%load_ext autoreload\n%autoreload 2")
    kernel.run("import m, mimetypes")
    kernel.run("""
        mimetypes.knownfiles.append("mine")
        save('m.py', 'def f(): return 22'); os.utime('m.py', (2e9, 2e9))
    """)
    assert kernel.value("in_worker(lambda: (m.f(), mimetypes.knownfiles[-1]))") == (22, "mine")


def test_a_singleton_from_before_a_reload_arrives(kernel):
    source = """
class Config:
    only = None
    def __new__(cls):
        cls.only = cls.only or super().__new__(cls)
        return cls.only
"""
    kernel.run(SAVE + f"save('m.py', {source!r})")
    kernel.run("import m\nconfig = m.Config()\nconfig.rate = 3\nimportlib.reload(m)")
    assert kernel.value("in_worker(lambda: (config.rate, type(config)() is config))") == (3, True)


SETTINGS = """
def save_settings(number):
    save("settings.py", f'''
import functools
RATE, NAMES = {number}, ["v{number}"]
def load(seen=[]): return {number}, len(seen)
@functools.cache
def slow(key): return {number}
''')
    os.utime("settings.py", (2e9 + 10 * number,) * 2)
save_settings(1)
USER = '''
import settings
from settings import RATE, NAMES, load, slow
DOUBLE = 2 * settings.RATE
def look(rate=RATE): return rate, DOUBLE, NAMES, load(), slow("a"), slow("b"), settings.RATE
'''
save("early.py", USER), save("late.py", USER)
"""


@pytest.mark.parametrize("method", ["spawn", "fork"])
@pytest.mark.parametrize("reload", ["%autoreload 2", "importlib"])
def test_a_module_keeps_what_it_copied_before_a_reload(kernel, method, reload):
    kernel.run(SAVE + SETTINGS + f"mp.set_start_method({method!r})")
    if reload != "importlib":
        kernel.run(f"%load_ext autoreload\n{reload}")
    kernel.run("import settings, early\nearly.slow('a'), early.NAMES.append('mine')")
    kernel.run("pool = mp.Pool(1)\npool.apply(early.look)")
    kernel.run("def look(): return early.look(), late.look(), settings.slow('a'), settings.NAMES")
    for number in (2, 3):
        kernel.run(f"save_settings({number})")
        kernel.run("importlib.reload(settings)" if reload == "importlib" else "pass")
        kernel.run("import late")
        in_rank = "xspawn.launch(in_worker, [look], nprocs=1)[0]"
        out = kernel.run(f"found = [in_worker(look), pool.apply(look), {in_rank}]")
        assert (kernel.value("found"), out.text) == ([kernel.value("look()")] * 3, "")
    assert kernel.value("early.RATE, late.RATE, settings.RATE, early.slow('b')") == (1, 2, 3, 1)
    kernel.run("importlib.reload(early)")
    assert kernel.value("in_worker(early.look)") == (3, 6, ["v3"], (3, 0), 3, 3, 3)


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_reload_puts_back_a_value_that_workers_were_sent(kernel, method):
    kernel.run(SAVE + SETTINGS + f"mp.set_start_method({method!r})")
    kernel.run(
        "import settings\nsettings.RATE = 7\npool = mp.Pool(1)\nrate = lambda: settings.RATE"
    )
    assert kernel.value("pool.apply(rate), in_worker(rate)") == (7, 7)
    kernel.run("importlib.reload(settings)\nimport late")
    kernel.run("look = lambda: (settings.RATE, late.RATE)")
    assert kernel.value("pool.apply(look), in_worker(look)") == ((1, 1), (1, 1))


EDIT = """
def edit(name, old, new):
    stamp = os.path.getmtime(name) + 10
    save(name, pathlib.Path(name).read_text().replace(old, new))
    os.utime(name, (stamp, stamp))
"""
REGISTRY = """
save("registry.py", '''
RATE = 1
MODELS = {}
def add(f): MODELS[f.__name__] = f
def look(): return list(MODELS), RATE, "old"
''')
save("plugin.py", "from registry import add, RATE\\n@add\\ndef small(): pass")
import registry, plugin
look = lambda: (*registry.look(), plugin.RATE)
"""


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_module_that_autoreload_only_patches_keeps_its_state(kernel, method):
    kernel.run(
        SAVE + EDIT + f"mp.set_start_method({method!r})\n%load_ext autoreload\n%autoreload 2"
    )
    kernel.run(REGISTRY)
    kernel.run("pool = mp.Pool(1)\npool.apply(look)\nedit('registry.py', 'old', 'new')")
    everywhere = "[look(), pool.apply(look), in_worker(look)]"
    assert kernel.value(everywhere) == [(["small"], 1, "new", 1)] * 3
    kernel.run("edit('registry.py', 'RATE = 1', 'RATE = 2')")
    assert kernel.value(everywhere) == [(["small"], 2, "new", 1)] * 3
    kernel.run("edit('registry.py', 'RATE = 2', 'RATE = 3; assert RATE')")
    assert kernel.value(everywhere) == [([], 3, "new", 1)] * 3


SERVING = """
save("serving.py", '''
MODEL, EXTRAS, LAZY = None, {}, []
def set_up():
    global MODEL
    MODEL, EXTRAS["bias"] = 2, 1
def predict(x):
    LAZY.append(x)
    return MODEL * x + EXTRAS["bias"], len(LAZY), "old"
''')
import serving
"""


@pytest.mark.parametrize("method", ["spawn", "fork"])
@pytest.mark.parametrize(
    "start", ["mp.Pool(1, serving.set_up)", "xspawn.initializer(serving.set_up) and mp.Pool(1)"]
)
def test_a_reload_leaves_what_an_initializer_has_set_up(kernel, method, start):
    kernel.run(SAVE + EDIT + SERVING + f"mp.set_start_method({method!r})\npool = {start}")
    assert kernel.value("pool.apply(serving.predict, [3])") == (7, 1, "old")
    kernel.run("edit('serving.py', 'old', 'new')\nimportlib.reload(serving)")
    assert kernel.value("pool.apply(serving.predict, [3])") == (7, 1, "new")


RENAMED = """
save("tools.py", '''
import math
OLD_SIZE, OLD_NAMES = 5, ["a"]
class OldBox: pass
def old_helper(): return math.floor(OLD_SIZE / 2), OLD_NAMES, type(OldBox()).__name__
def run(): return old_helper()
''')
save("user.py", "from tools import run, OLD_SIZE, old_helper")
import tools, user
look = lambda: (user.run(), tools.run(), user.OLD_SIZE, tools.old_helper(), tools.OLD_NAMES)
"""


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_names_that_a_new_source_has_dropped_stay_as_in_the_notebook(xspawn, kernel, method):
    kernel.run(SAVE + EDIT + RENAMED + f"mp.set_start_method({method!r})\npool = mp.Pool(1)")
    kernel.run("""
        pool.apply(look), tools.OLD_NAMES.append("b")
        for old, new in [("OLD", "NEW"), ("Old", "New"), ("old", "new"), ("import math", "pass"), ("math.floor", "int")]:
            edit("tools.py", old, new)
        importlib.reload(tools)
    """)
    out = kernel.run("found = [pool.apply(look), in_worker(look)]")
    kernel.run("found += xspawn.launch(look, nprocs=1, detach=True).result()")
    assert (kernel.value("found"), out.text) == ([kernel.value("look()")] * 3, "")
    assert kernel.value("look()[0]") == (2, ["a", "b"], "OldBox")


def test_a_job_has_a_reloaded_list_apart_from_the_old_one(xspawn, kernel):
    kernel.run(SAVE + SETTINGS + "import settings, early\nsettings.NAMES.append('mine')")
    kernel.run("save_settings(2)\nimportlib.reload(settings)")
    kernel.run("job = xspawn.launch(lambda: (settings.NAMES, early.NAMES), nprocs=1, detach=True)")
    assert kernel.value("job.result()") == [(["v2"], ["v1", "mine"])]


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_class_that_is_defined_after_a_reload_has_the_new_base(kernel, method):
    kernel.run(SAVE + VERSIONS + f"mp.set_start_method({method!r})")
    kernel.run("import m\npool = mp.Pool(1)\npool.apply(m.f)\nsave_version(2)\nimportlib.reload(m)")
    kernel.run("class Mine(m.Base): pass")
    assert kernel.value("pool.apply(lambda: (Mine().g(), issubclass(Mine, m.Base)))") == (2, True)
