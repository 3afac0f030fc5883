"""A worker in place of a fork has what the notebook's import of a local module has made."""

import textwrap

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.chooses_workers]


@pytest.fixture
def kernel(kernel_without_method):
    return kernel_without_method


def save(kernel, name, source):
    """Write a module, with a time that tells it from its last version."""
    kernel.run(f"""
        import importlib, pathlib
        path = pathlib.Path({name!r})
        stamp = path.stat().st_mtime + 10 if path.exists() else time.time()
        path.parent.mkdir(exist_ok=True), path.write_text({textwrap.dedent(source)!r})
        os.utime(path, (stamp, stamp)), importlib.invalidate_caches();
    """)


def assert_same_in_worker(kernel, function):
    out = kernel.run(f"found, expected = in_worker({function}), ({function})()")
    assert kernel.value("repr(found)") == kernel.value("repr(expected)")
    assert out.text == ""


BY_CHANCE = """
import argparse, collections, dataclasses, datetime, functools, os, pathlib, random, re, tempfile, time, uuid
import numpy as np
draw = random.random
RUN, STARTED, TODAY, PID = uuid.uuid4(), time.time(), datetime.datetime.now(), os.getpid()
FOLDER, HUGE, BLOB = pathlib.Path(tempfile.mkdtemp(dir=".")), random.getrandbits(200), os.urandom(100_000)
ORDER, SOME = random.sample(range(500), 500), {draw() for _ in range(random.randint(1, 30))}
NOISE, FROZEN, SCALAR = np.random.rand(4), np.random.rand(50_000), np.float32(draw())
FROZEN.flags.writeable = False
PATTERN, BY_CHANCE = re.compile(str(draw())), {str(draw()): [] for _ in range(3)}
NESTED = {"same": [1], "inner": {"seed": draw(), "pair": (1, draw())}}
ARGS, POINT = argparse.Namespace(seed=random.getrandbits(30)), collections.namedtuple("P", "x")(draw())
SCALE, SHIFTS = functools.partial(pow, draw()), [lambda x=draw(): x]
@dataclasses.dataclass
class Config:
    seed: float = draw()
    class Inner:
        salt = draw()
    @staticmethod
    def pick(value=draw()): return value
CONFIG = Config(draw())
def make():
    hidden = draw()
    return lambda: hidden
closure = make()
@functools.cache
def cached(first=draw(), *, second=draw()): return first, second, closure.mark
closure.mark = draw()
__build__, LIKE_AN_ADDRESS = draw(), (1 << 46) + 8 * random.getrandbits(30)
class Table:
    __tablename__ = str(draw())
def look():
    plain = RUN, STARTED, TODAY, PID, FOLDER, HUGE, BLOB[-9:], ORDER, sorted(SOME), PATTERN, BY_CHANCE, NESTED
    arrays = NOISE.tolist(), FROZEN.sum(), FROZEN.flags.writeable, SCALAR
    classes = CONFIG, Config(), Config.seed, Config.Inner.salt, Config.pick(), type(CONFIG) is Config
    plain += __build__, LIKE_AN_ADDRESS, Table.__tablename__
    return plain, arrays, classes, ARGS, POINT, SCALE(2), SHIFTS[0](), closure(), cached.__wrapped__()
"""


def test_what_an_import_has_made_by_chance_is_the_notebooks(kernel):
    save(kernel, "helper.py", BY_CHANCE)
    kernel.run("import helper")
    assert_same_in_worker(kernel, "helper.look")
    assert_same_in_worker(kernel, "lambda: __import__('helper').look()")


SHARED = """
import argparse, functools, random, uuid
@functools.cache
def run_id(*kind): return uuid.uuid4()
@functools.lru_cache(maxsize=2)
def noise(size): return [random.random() for _ in range(size)]
FIRST, options, table, _only = run_id("own"), argparse.Namespace(rate=1), {}, None
def only():
    global _only
    _only = _only or [random.random()]
    return _only
"""
USING = """
import random
from {0}shared import FIRST, noise, only, options, run_id, table
ID, NOISE, ONLY = run_id(), noise(2), only()
ROW = table["row"] = [random.random()]
options.seed, table["anonymous"] = random.random(), {{"x": random.random()}}
def look():
    import {0}shared as shared
    same = ID is run_id(), FIRST is run_id("own"), NOISE is noise(2), ONLY is only()
    aliases = ROW is shared.table["row"], options is shared.options, table is shared.table
    return same, aliases, ID, FIRST, NOISE, ONLY, options, table
"""


@pytest.mark.parametrize("layout", ["modules", "one by one", "one import"])
def test_what_an_import_has_put_into_another_module_or_a_cache_is_the_notebooks(kernel, layout):
    package = "" if layout == "modules" else "project."
    save(kernel, "project/__init__.py", "")
    save(kernel, package.replace(".", "/") + "shared.py", SHARED)
    save(kernel, package.replace(".", "/") + "using.py", USING.format(package))
    if layout == "one by one":
        kernel.run("import project.shared")
    kernel.run(f"import {package}using as using, {package}shared as shared")
    assert_same_in_worker(kernel, "using.look")
    assert_same_in_worker(kernel, "lambda: (shared.run_id(), shared.options, shared.only())")
    kernel.run("shared.options.rate = 2\nshared.run_id('later'), using.ROW.append(1)")
    assert_same_in_worker(kernel, "using.look")


def test_a_choice_among_an_imports_instances_leaves_them_as_they_are(kernel):
    source = """
        import dataclasses, random
        @dataclasses.dataclass
        class Setting:
            size: int
        ALL = [Setting(size) for size in range(50)]
        CHOSEN = random.choice(ALL)
    """
    save(kernel, "choosing.py", source)
    kernel.run("import choosing")
    for _ in range(2):
        assert_same_in_worker(kernel, "lambda: (choosing.ALL, choosing.CHOSEN)")


def test_each_way_to_start_workers_gets_it_unless_spawn_was_chosen(kernel):
    save(kernel, "helper.py", "import uuid\nRUN = uuid.uuid4().hex\ndef run(_=0): return RUN")
    kernel.run("""
        import helper
        results = mp.SimpleQueue()
        run_process(lambda: results.put(helper.RUN))
        run_process(lambda: results.put(in_worker(helper.run)))
        run_process(lambda: results.put(in_worker(lambda: __import__("helper").RUN)))
        found = [results.get() for _ in range(3)] + xspawn.map(helper.run, [0], workers=1)
        with ProcessPoolExecutor(1) as executor: found.append(executor.submit(helper.run).result())
        with mp.get_context("spawn").Pool(1) as pool: own = [pool.apply(helper.run)]
        own += xspawn.launch(helper.run, nprocs=1)
    """)
    assert kernel.value("found == [helper.RUN] * 5, len({helper.RUN, *own})") == (True, 3)


SHUFFLED = """
import random
MISSING, NAMES = object(), ["a", "b"]
ROWS = [{"name": str(at), "names": NAMES, "extra": MISSING} for at in range(50)]
BY_NAME = {row["name"]: row for row in ROWS}
random.shuffle(ROWS)
TAGS = [str(random.random())]
def first(rows=ROWS): return rows[0]
"""


def test_the_notebooks_values_keep_their_aliases_and_later_changes(kernel):
    save(kernel, "pkg/__init__.py", "from . import user")
    save(kernel, "pkg/data.py", SHUFFLED)
    save(kernel, "pkg/user.py", "from .data import ROWS, first\nHEAD = first()['name']")
    kernel.run("""
        from pkg import data, user
        row = data.ROWS[3]
        row["mine"] = 1
        data.TAGS.append("before")
        def look():
            head = data.first()
            same = [user.ROWS is data.ROWS, head is data.ROWS[0], data.BY_NAME[row["name"]] is row]
            same += [row is data.ROWS[3], row["names"] is data.NAMES, row["extra"] is data.MISSING]
            return same, user.HEAD, head["name"], row.get("mine"), data.TAGS
        pool = mp.Pool(1)
    """)
    assert kernel.value("look()[0]") == [True] * 6
    for tag in ("later", "last"):
        assert kernel.value("pool.apply(look)") == kernel.value("look()")
        kernel.run(f"data.TAGS.append({tag!r})")
    assert_same_in_worker(kernel, "look")


def test_a_lock_or_counter_that_an_import_has_made_is_shared(kernel):
    save(
        kernel,
        "tally.py",
        """
        import multiprocessing as mp
        TOTAL, SEEN, DONE = mp.Value("i", 0), mp.RawArray("i", 8), mp.SimpleQueue()
        def add(at):
            with TOTAL.get_lock(): TOTAL.value += at
            SEEN[at] = 1
            DONE.put(at)
        """,
    )
    kernel.run("import tally\nwith mp.Pool(2) as pool: pool.map(tally.add, range(8))")
    assert kernel.value("tally.TOTAL.value, sum(tally.SEEN)") == (28, 8)
    assert kernel.value("sorted(tally.DONE.get() for _ in range(8))") == list(range(8))


HANDLES = """
import ctypes, os, pathlib, sqlite3, uuid
from os import environ
from sys import path
pathlib.Path("data.txt").write_text("content")
FD, BUFFER = os.open("data.txt", os.O_RDONLY), ctypes.create_string_buffer(b"native")
ADDRESS = ctypes.addressof(BUFFER)
class Client:
    def __init__(self): self.id, self.db = uuid.uuid4(), sqlite3.connect(":memory:")
STATE, CLIENTS = {"id": uuid.uuid4(), "client": Client()}, [Client()]
def look():
    answers = [each.db.execute("select 7").fetchone() for each in (STATE["client"], *CLIENTS)]
    are_own = environ is os.environ, path is __import__("sys").path
    return os.pread(FD, 9, 0), ctypes.string_at(ADDRESS), STATE["id"], STATE["client"].id, answers, are_own
"""


def test_a_worker_keeps_its_own_handles_and_its_libraries_objects(kernel):
    kernel.run("spare = [open(os.devnull) for _ in range(40)]")  # The descriptors then differ.
    save(kernel, "handles.py", HANDLES)
    kernel.run("import handles")
    assert_same_in_worker(kernel, "handles.look")


def test_an_import_has_seen_what_no_worker_can_turn_back(kernel):
    save(
        kernel,
        "config.py",
        "import numpy as np\nTABLE, MODEL, BIG = np.zeros(3), None, {}",
    )
    save(
        kernel,
        "data.py",
        """
        import os, config
        MODE, FILES = os.environ["MODE"], sorted(name for name in os.listdir() if name.endswith(".txt"))
        TOTALS = float(config.TABLE.sum()), config.MODEL.size, len(config.BIG)
        """,
    )
    kernel.run("""
        import config, types
        os.environ["MODE"], config.MODEL = "early", types.SimpleNamespace(size=1)
        config.BIG.update(dict.fromkeys(range(2000)))
        import data
        os.environ["MODE"], config.MODEL.size, config.TABLE[0] = "late", 2, 5
        config.BIG[-1] = pathlib.Path("new.txt").write_text("")
    """)
    assert_same_in_worker(kernel, "lambda: (data.MODE, data.FILES, data.TOTALS, config.MODEL)")


BASE = """
class Base:
    def name(self): return {0}
def load(): return {0}
DEFAULT, TABLE_{0} = Base(), [Base()]
"""
DERIVED = """
from base import Base, DEFAULT, load
LOADERS = {"csv": load}
class Child(Base):
    def name(self): return super().name(), "child"
def look(loader=load):
    return loader(), LOADERS["csv"](), Base().name(), Child().name(), DEFAULT.name(), isinstance(Child(), Base)
"""


@pytest.mark.parametrize("reload", ["importlib", "%autoreload 2"])
def test_a_module_that_was_not_reloaded_keeps_the_old_classes(kernel, reload):
    save(kernel, "base.py", BASE.format(1))
    save(kernel, "derived.py", DERIVED)
    if reload != "importlib":
        kernel.run(f"%load_ext autoreload\n{reload}")
    kernel.run("import base, derived\nchild = derived.Child()")
    save(kernel, "base.py", BASE.format(2))
    kernel.run("importlib.reload(base)" if reload == "importlib" else "pass")
    kernel.run("""
        def look():
            dropped = getattr(base, "TABLE_1", ())
            kinds = isinstance(child, base.Base), isinstance(child, derived.Base)
            return derived.look(), base.load(), [each.name() for each in dropped], child.name(), kinds
    """)
    assert_same_in_worker(kernel, "look")
    assert kernel.value("derived.look()[0]") == (1 if reload == "importlib" else 2)


def test_a_workers_own_changes_outlast_a_later_import(kernel):
    save(kernel, "config.py", "import random\nOPTIONS = {'seed': random.random(), 'mode': 'a'}")
    save(kernel, "late.py", "from config import OPTIONS")
    kernel.run("""
        import config, late
        def look():
            config.OPTIONS["mode"] = "worker's"
            return __import__("late").OPTIONS, __import__("late").OPTIONS is config.OPTIONS
    """)
    assert_same_in_worker(kernel, "look")


def test_a_value_that_fails_to_load_is_reported(kernel):
    save(
        kernel,
        "odd.py",
        """
        import random
        class Fragile:
            def __init__(self): self.seed = random.random()
            def __setstate__(self, state): raise OSError("no copies")
        ALL = [Fragile()]
        """,
    )
    out = kernel.run("import odd\nis_same = in_worker(lambda: odd.ALL[0].seed) == odd.ALL[0].seed")
    assert kernel.value("is_same") == ("`odd.ALL`" not in out.text or "no copies" not in out.text)


def test_a_reload_of_the_same_source_makes_other_classes_too(kernel):
    save(kernel, "base.py", BASE.format(1))
    save(kernel, "derived.py", DERIVED)
    kernel.run("import base, derived\nclass Mine(base.Base): pass\nimportlib.reload(base);")
    kinds = "issubclass(derived.Child, base.Base), issubclass(Mine, derived.Base)"
    assert kernel.value(kinds) == (False, True)
    assert_same_in_worker(kernel, f"lambda: ({kinds})")


FITTED = """
import uuid, numpy as np, pandas as pd
from single import Singleton
from multiprocessing import shared_memory
NOW, SERIES = pd.Timestamp.now(), pd.Series(np.random.rand(3))
total = SERIES.sum
class Context(metaclass=Singleton):
    def __init__(self): self.id = uuid.uuid4()
context = Context()
memory = shared_memory.SharedMemory(create=True, size=32)
SHARED, MAPPED = np.ndarray(4, "i8", memory.buf), np.memmap("a.dat", "i8", "w+", shape=4)
def mark(at): SHARED[at] = MAPPED[at] = at + 1
def look(): return NOW, total(), context.id, Context() is context
"""
SINGLETON = """
class Singleton(type):
    made = {}
    def __call__(cls): return cls.made.get(cls) or cls.made.setdefault(cls, super().__call__())
"""


def test_singletons_methods_and_shared_arrays_are_the_notebooks(kernel):
    save(kernel, "single.py", SINGLETON)
    save(kernel, "fitted.py", FITTED)
    kernel.run(
        "import fitted\nfitted.mark(0)\nwith mp.Pool(2) as pool: pool.map(fitted.mark, [1, 2, 3])"
    )
    assert kernel.value("fitted.SHARED.tolist(), fitted.MAPPED.tolist()") == ([1, 2, 3, 4],) * 2
    assert_same_in_worker(kernel, "fitted.look")
    kernel.run("fitted.memory.unlink()")


SETTING_UP = """
import logging, os, random, time, warnings
import numpy as np
random.seed(42), np.random.seed(42), np.set_printoptions(precision=3), warnings.simplefilter("ignore")
os.environ["MODE"] = "default"
log = logging.getLogger("project")
log.setLevel("INFO"), log.addHandler(logging.FileHandler(f"{time.time_ns()}.log", "w"))
def look():
    log.error("a line")
    precision, action = np.get_printoptions()["precision"], warnings.filters[0][0]
    return len(log.handlers), log.level, os.environ["MODE"], precision, action, np.random.rand()
"""


def test_an_import_does_not_undo_what_has_been_set_since(kernel):
    save(kernel, "setup.py", SETTING_UP)
    kernel.run("""
        import numpy as np, random, setup, warnings
        setup.log.error("a line"), setup.log.setLevel("ERROR"), np.random.rand()
        np.set_printoptions(precision=5), warnings.simplefilter("always", UserWarning)
        os.environ["MODE"] = "mine"
    """)
    assert_same_in_worker(kernel, "setup.look")
    assert kernel.value("open(setup.log.handlers[0].baseFilename).read()") == "a line\n" * 3
    kernel.run("""
        def own_streams():
            random.seed(1), np.random.seed(1)
            __import__("setup")
            return random.random(), np.random.rand()
    """)
    assert_same_in_worker(kernel, "own_streams")
    kernel.run("draws = {in_worker(lambda: setup and random.random()) for _ in range(3)}")
    assert kernel.value("len(draws)") == 3


SURROUNDED = """
import argparse, json, os
parser = argparse.ArgumentParser()
parser.add_argument("--rate", required=True)
RATE, TOKEN, SIZE = parser.parse_args().rate, os.environ["ONLY_THEN"], json.load(open("size.json"))
if os.environ.get("MODE") == "fast":
    def mode(): return "fast"
else:
    def mode(): return "slow"
def look(): return RATE, TOKEN, SIZE, mode(), os.getcwd(), os.getenv("ONLY_THEN"), os.getenv("MODE")
"""


def test_an_import_has_the_surroundings_that_the_notebooks_had(kernel):
    save(kernel, "surrounded.py", SURROUNDED)
    kernel.run("""
        pathlib.Path("size.json").write_text("3")
        arguments, sys.argv, os.environ["ONLY_THEN"] = sys.argv, ["train", "--rate", "2"], "a"
        import surrounded
        sys.argv, os.environ["MODE"] = arguments, "fast"
        del os.environ["ONLY_THEN"]
        os.mkdir("out"), os.chdir("out")
    """)
    assert_same_in_worker(kernel, "surrounded.look")
