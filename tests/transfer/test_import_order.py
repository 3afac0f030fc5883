"""A module sees, as a worker imports it, the changes that it saw in the notebook."""

import pytest

pytestmark = pytest.mark.clean_workers

FILES = {
    "config.py": "SIZE, RATE, OPTIONS = 32, 0.1, {'depth': 1}\ndef size(): return SIZE",
    "copies.py": "from config import SIZE, RATE\ndef read(size=SIZE): return size, RATE",
    "derives.py": "import config\nclass Model: depth = 2 * config.OPTIONS['depth']",
    "asks.py": "import config\nSIZE = config.size()",
    "library_user.py": "from textwrap import dedent",
    "depth.py": "from config import OPTIONS\nDEPTH = OPTIONS['depth']",
    "cached.py": "import functools\nSIZE = 32\n@functools.cache\ndef size(): return SIZE",
    "asks_cache.py": "import cached\nSIZE = cached.size()",
    "rate.py": "import config\nDOUBLE = 2 * config.RATE",
    "option.py": "import config\ndef choose(): pass\nconfig.OPTIONS['option'] = choose",
    "slow.py": "import time\ntime.sleep(0.3)",
    "registry.py": "NAMES, SEEN = ['first'], set()",
    "counts.py": "import registry\nCOUNTS = len(registry.NAMES), len(registry.SEEN)",
    "plugin.py": "import registry\nBEFORE = list(registry.NAMES)\nregistry.NAMES.append('plugin')",
    "words.py": "IDS = {}\ndef add(word): return IDS.setdefault(word, len(IDS))",
    "word_a.py": "import words\nID = words.add('a')",
    "word_b.py": "import words\nID = words.add('b')",
    "word_c.py": "import words\nID = words.add('c')\nfrom word_b import ID as B",
    "joins.py": "import argparse, registry\nregistry.NAMES.append(argparse.Namespace(size=1))",
    "pkg/__init__.py": "",
    "pkg/config.py": "SIZE = 32",
    "pkg/models.py": "KNOWN = {}",
    "pkg/resnet.py": "from .models import KNOWN\nKNOWN['resnet'] = 50",
    "pkg/reads.py": "from .models import KNOWN\nfrom . import config",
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
    "the order of keys that came after the import": (
        "import config, depth\nconfig.OPTIONS.update(b=2, c=3)\nconfig.Y = config.X = 0",
        "list(config.OPTIONS), depth.DEPTH, list(config.OPTIONS), list(vars(config))[-2:]",
        (["depth", "b", "c"], 1, ["depth", "b", "c"], ["Y", "X"]),
    ),
    "a loop over a dict whose body imports": (
        "import config, copies, asks\nconfig.OPTIONS.update(copies=1, asks=2)",
        "[__import__(name).SIZE for name in config.OPTIONS if name != 'depth']",
        [32, 32],
    ),
    "a value that the importing module defines": (
        "import derives, config\nconfig.SIZE = derives.Model",
        "derives.config.SIZE is derives.Model",
        True,
    ),
    "a new list that a plugin fills": (
        "import registry\nregistry.NAMES = []\nimport plugin",
        "plugin.BEFORE, plugin.registry.NAMES",
        ([], ["plugin"]),
    ),
    "a copied dict that the notebook has replaced by an equal one": (
        "import config\nconfig.OPTIONS = {'depth': 3}\nimport depth\n"
        "config.OPTIONS = {'depth': 3}\ndepth.OPTIONS['depth'] = 9",
        "config.OPTIONS, depth.OPTIONS",
        ({"depth": 3}, {"depth": 9}),
    ),
    "a copied object that the notebook has replaced": (
        "import config, types\nconfig.RATE = types.SimpleNamespace(n=1)\nimport copies\n"
        "config.RATE = types.SimpleNamespace(n=2)",
        "config.RATE.n, copies.RATE.n",
        (2, 1),
    ),
    "a cache that the import has filled": (
        "import cached, asks_cache\ncached.SIZE = 64\ncached.size.cache_clear()",
        "cached.SIZE, asks_cache.SIZE, cached.size()",
        (64, 32, 64),
    ),
    "threads beside the import of an unrelated module": (
        "import config, slow, concurrent.futures as futures\nconfig.SIZE = 64\n"
        "def work(n): n or __import__('slow'); time.sleep(0.1); return config.size()",
        "list(futures.ThreadPoolExecutor(3).map(work, range(3)))",
        [64] * 3,
    ),
    "a changed list that has been replaced since": (
        "import registry\nregistry.NAMES.append('a')\nimport counts\nregistry.NAMES = None",
        "registry.NAMES, counts.COUNTS",
        (None, (2, 0)),
    ),
    "an import that adds a key between two others": (
        "import config\nconfig.OPTIONS['early'] = 1\nimport option\nconfig.OPTIONS['late'] = 2",
        "list(config.OPTIONS), config.OPTIONS['option'] is option.choose",
        (["depth", "early", "option", "late"], True),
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
    "imports that change one module": (
        "import word_a, word_b",
        "word_b.ID, list(word_b.words.IDS)",
        (1, ["a", "b"]),
    ),
    "such imports inside one another": (
        "import word_a, word_c",
        "word_c.ID, word_c.B, list(word_c.words.IDS)",
        (1, 2, ["a", "c", "b"]),
    ),
    "a module that has changed another of its package": (
        "from pkg import resnet, models",
        "models.KNOWN",
        {"resnet": 50},
    ),
    "one that has only read it, and is not imported again": (
        "from pkg import reads, models\nNOTEBOOK = os.getpid()\ndel reads",
        "models.KNOWN, ('pkg.reads' in sys.modules) == (os.getpid() == NOTEBOOK)",
        ({}, True),
    ),
    "a change in a member that an import has added to a list": (
        "import registry, joins\nregistry.NAMES[1].size = 2",
        "len(registry.NAMES), registry.NAMES[1].size",
        (2, 2),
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


@pytest.mark.slow
@pytest.mark.parametrize(("cell", "expression", "expected"), CASES.values(), ids=CASES)
def test_a_module_has_the_values_that_it_has_in_the_notebook(project, cell, expression, expected):
    project.run(cell)
    out = project.run(f"""
        def look(): return {expression}
        found = [in_worker(look), *xspawn.launch(in_worker, [look], nprocs=1), look()]
    """)
    assert (project.value("found"), out.text) == ([expected] * 3, "")


def test_hundreds_of_imports_that_change_one_module_are_repeated_in_their_order(project):
    for number in range(200):
        source = f"import words\nID = words.add({number})"
        (project.folder / f"plugin{number}.py").write_text(source)
    project.run("import " + ", ".join(f"plugin{number}" for number in range(200)))
    out = project.run("found = in_worker(lambda: (plugin150.ID, list(plugin150.words.IDS)))")
    assert (project.value("found"), out.text) == ((150, list(range(200))), "")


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
        import asks, rate
        config.RATE = Size(2)
        assert alive() is None
        in_worker(lambda: asks.SIZE + rate.DOUBLE)
    """)
    assert "imported `rate` while `config.RATE` had a value that has been replaced" in out.text


def test_no_thread_sees_an_old_value_and_the_cell_says_that_the_import_sees_a_new_one(project):
    out = project.run("""
        import config, copies
        from concurrent.futures import ThreadPoolExecutor
        config.SIZE = 64
        def late(): return __import__("seipoc"[::-1]).SIZE
        seen = in_worker(lambda: (config.SIZE, ThreadPoolExecutor(1).submit(late).result()))
    """)
    assert project.value("seen") == (64, 64)
    assert "imports `copies` while its other threads are running" in out.text


def test_a_kept_module_has_no_former_value_that_its_code_cannot_reach(project):
    project.run("""
        import config
        config.RATE = "former" + "-key"
        import copies
        config.RATE = None
        def size(): return config.SIZE
        def rate(): return copies.RATE
        xspawn.extract(size, to="without"), xspawn.extract(rate, to="with")
    """)
    for folder, has_it in (("without", False), ("with", True)):
        [manifest] = (project.folder / folder).glob("*/manifest.pickle")
        assert (b"former-key" in manifest.read_bytes()) == has_it


def test_a_reload_ends_the_changes_in_a_live_worker_too(project):
    project.run("import registry, importlib\npool = mp.Pool(1)\nregistry.NAMES.append('late')")
    assert project.value("pool.apply(lambda: registry.NAMES)") == ["first", "late"]
    project.run("importlib.reload(registry)")
    assert project.value("pool.apply(lambda: registry.NAMES)") == ["first"]


@pytest.mark.extension
def test_a_change_from_before_the_extension_was_loaded_is_seen_by_later_imports(start_kernel):
    kernel = start_kernel(name="python3", prelude="")
    for name in ("config.py", "copies.py"):
        (kernel.folder / name).write_text(FILES[name])
    kernel.run("import config, multiprocessing as mp\nconfig.SIZE = 64")
    kernel.run("%load_ext xspawn")
    kernel.run("import copies\npool = mp.get_context('spawn').Pool(1)")
    assert kernel.value("pool.apply(lambda: config.SIZE)") == 64
    assert kernel.value("pool.apply(lambda: copies.SIZE)") == 64


def test_a_finalizer_may_import_when_an_import_has_dropped_its_object(project):
    (project.folder / "drops.py").write_text("import config\nconfig.RATE = None")
    out = project.run("""
        import config
        class Connection:
            def __del__(self): import copies; print("closed")
        config.RATE = Connection()
        import drops
    """)
    assert out.text == "closed\n"


def test_a_new_object_at_a_former_ones_address_is_not_taken_for_it(project):
    out = project.run("""
        import config
        class Size(float): pass
        config.RATE = Size(1)
        import rate
        config.RATE = None
        config.RATE = Size(2)
        in_worker(lambda: rate.DOUBLE)
    """)
    assert "imported `rate` while `config.RATE` had a value that has been replaced" in out.text


def test_a_native_object_at_the_address_of_the_imports_is_sent(kernel):
    (kernel.folder / "formats.py").write_text("import decimal\nCONTEXT = decimal.Context(prec=1)")
    kernel.run("import decimal, formats\naddress = id(formats.CONTEXT)")
    kernel.run("del formats.CONTEXT\nmade = [decimal.Context(prec=2) for _ in range(1000)]")
    kernel.run("formats.CONTEXT = min(made, key=lambda each: id(each) != address)")
    assert kernel.value("in_worker(lambda: formats.CONTEXT.prec)") == 2


BASES = """
import config
DOUBLE = 2 * config.SIZE
class Base:
    count, known, names, numbers = 0, [], [], {}
    def __init_subclass__(cls):
        Base.count += 1
        Base.known.append(cls), Base.names.append(cls.__name__.lower())
        Base.numbers[cls.__name__] = Base.count
"""


def test_a_module_that_is_imported_for_a_base_class_sees_the_changes_too(kernel):
    (kernel.folder / "config.py").write_text("SIZE, MODEL = 1, None")
    (kernel.folder / "bases.py").write_text(BASES)
    kernel.run("""
        import config
        config.SIZE = 5
        import bases
        class Mine(bases.Base): pass
        class Special(Mine): pass
        config.MODEL, results = Special, mp.SimpleQueue()
        def look():
            same = Mine.known == [Mine, Special], config.MODEL is Special
            return bases.DOUBLE, Mine.count, Mine.names, Mine.numbers, same
        out = run_process(lambda: results.put(look()))
    """)
    expected = (10, 2, ["mine", "special"], {"Mine": 1, "Special": 2}, (True, True))
    assert kernel.value("out or results.get(), in_worker(look)") == (expected, expected)


def test_a_local_class_has_the_subclasses_that_cells_have_defined(kernel):
    source = (
        "class Step: pass\ndef run_all(): return [each().run() for each in Step.__subclasses__()]"
    )
    (kernel.folder / "steps.py").write_text(source)
    kernel.run("import steps\npool, found = mp.Pool(1), []")
    for number in (1, 2):
        kernel.run(f"class Step{number}(steps.Step):\n    def run(self): return {number}")
        kernel.run("found += [pool.apply(steps.run_all), in_worker(steps.run_all)]")
    assert kernel.value("found") == [[1], [1], [1, 2], [1, 2]]


SETTING_UP = """
import logging, os, random
import numpy as np
RANK = os.environ.get("RANK", "notebook")
random.seed(RANK), np.set_printoptions(precision=3)
quiet, loud = logging.getLogger("quiet"), logging.getLogger("loud")
quiet.setLevel("INFO" if RANK == "notebook" else "ERROR"), loud.setLevel("INFO")
loud.addHandler(logging.StreamHandler()), quiet.addHandler(logging.FileHandler(f"{RANK}.log"))
def look():
    loud.debug("once"), quiet.error("to the file")
    return quiet.level, np.get_printoptions()["precision"], random.random() == random.Random(RANK).random()
"""


def test_a_ranks_import_neither_doubles_a_handler_nor_undoes_a_later_setting(kernel):
    (kernel.folder / "setup.py").write_text(SETTING_UP)
    kernel.run(
        "import numpy, setup\nsetup.loud.setLevel('DEBUG'), numpy.set_printoptions(precision=5)"
    )
    out = kernel.run("found = xspawn.launch(setup.look, nprocs=1)")
    assert (kernel.value("found"), out.text.count("once")) == ([(40, 5, True)], 1)
    assert (kernel.folder / "0.log").read_text() == "to the file\n"
