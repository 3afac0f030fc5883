"""A named map resumes only if what its workers really used is unchanged, and then it does."""

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.progress]

SET_UP = """
import __main__, importlib, pathlib, pickle, random, uuid
def write(path, text):
    pathlib.Path(path).parent.mkdir(exist_ok=True)
    pathlib.Path(path).write_text(text)
def check(function, item, before, change, after, **options):
    "The result is reused until the change, and is then the new one."
    name = uuid.uuid4().hex
    def run(): return xspawn.map(lambda x: (function(x), os.urandom(8)), [item], name=name, **options)[0]
    first, again = run(), run()
    assert first[0] == before and again == first, (before, first, again)
    exec(change, vars(sys.modules["__main__"]))
    assert (found := run()[0]) == after, (change, found)
"""
CLEAN = "env={'CLEAN': '1'}"  # Workers that get variables are no forks.


@pytest.fixture
def maps(xspawn, kernel):
    kernel.run(SET_UP)
    return kernel


def test_a_local_module_counts_however_a_worker_comes_to_import_it(maps):
    maps.run(f"""
        def edit(path):
            write(path, "N = 1")
            return f"write({{path!r}}, 'N = 22')"
        def from_namespace(_):
            from src import ns
            return ns.N
        def from_folder(_):
            sys.path.insert(0, "lib")
            import inner
            return inner.N
        check(from_namespace, 0, 1, edit("src/ns.py"), 22)
        check(from_folder, 0, 1, edit("lib/inner.py"), 22, {CLEAN})
        load = importlib.import_module
        check(lambda name: load(name).N, "plug", 1, edit("plug.py"), 22)
        import plug
        check(lambda name: load(name).N, "plug", 22, "plug.N = 3", 3)
    """)


def test_a_name_counts_however_a_worker_comes_to_look_it_up(maps):
    maps.run(f"""
        K = 1
        def a(): return K
        check(lambda name: getattr(__main__, name)(), "a", 1, "K = 2", 2)
        check(lambda _: __main__.K, 0, 2, "K = 3", 3, {CLEAN})
        check(lambda name: getattr(__main__, name, None), "later", None, "later = 1", 1)

        write("cfg.py", "globals().update(eval(open('cfg' + '.txt').read()))")
        write("cfg.txt", "dict(RATE=1)")
        import cfg
        reload = "write('cfg.txt', 'dict(RATE=2)'); importlib.reload(cfg)"
        check(lambda name: vars(cfg)[name], "RATE", 1, reload, 2)

        class M:
            def predict(self): return 1
        pathlib.Path("m.pkl").write_bytes(pickle.dumps(M()))
        def predict(path): return pickle.loads(pathlib.Path(path).read_bytes()).predict()
        check(predict, "m.pkl", 1, "M.predict = lambda self: 2", 2)
        check(predict, "m.pkl", 2, "class M:\\n  def predict(self): return 3", 3, {CLEAN})

        def ranks(): return xspawn.map(predict, ["m.pkl"], nprocs=1, name="ranks")
        assert ranks() == [[3]]
        M.predict = lambda self: 4
        assert ranks() == [[4]]
    """)


def test_the_environment_and_files_under_home_count(xspawn, start_kernel):
    kernel = start_kernel(env={"GONE": "b"})
    kernel.run(SET_UP)
    kernel.run("""
        from os import getenv as ge
        check(os.path.expandvars, "$DA" "TA/x", "$DA" "TA/x", "os.environ['DA' 'TA'] = 'b'", "b/x")
        check(lambda name: ge(name), "GO" "NE", "b", "del os.environ['GO' 'NE']", None)
        sys.argv = ["x", "--lr=1"]
        check(lambda _: sys.argv[-1], 0, "--lr=1", "sys.argv = ['x', '--lr=2']", "--lr=2")
        if hasattr(time, "tzset"):
            import datetime
            def zone(name): os.environ["T" "Z"] = name; time.tzset()
            zone("JST-9")
            check(lambda n: datetime.datetime.fromtimestamp(n).hour, 0, 9, "zone('EST5')", 19)
        os.environ["HOME"] = os.environ["USERPROFILE"] = os.getcwd()
        def read(path): return pathlib.Path(path).expanduser().read_text()
        write("a.txt", "1")
        check(read, "~/a.txt", "1", "write('a.txt', '22')", "22")
        check(lambda get: get(), lambda path="a.txt": read(path), "22", "write('a.txt', '3')", "3")
    """)


def test_a_variable_counts_between_kernels_that_have_inherited_it(xspawn, start_kernel):
    for value in "ab":
        kernel = start_kernel(env={"INHERITED": value})
        kernel.run(
            f"assert xspawn.map(os.path.expandvars, ['$INHERITED'], name='n') == ['{value}']"
        )


def test_a_new_variable_that_only_a_program_reads_counts_unless_an_import_has_set_it(maps):
    maps.run("""
        import subprocess
        def ask(_): return subprocess.check_output("echo $LOADED", shell=True, text=True).strip()
        write("settings", "LOA" "DED")
        def load(): os.environ[pathlib.Path("settings").read_text()] = "on"
        check(ask, 0, "", "load()", "on")
        xspawn.map(abs, [1], name="unmoved")
        before = set(os.environ)
        import sklearn
        assert set(os.environ) > before
    """)
    assert "reused 1 of 1" in maps.run("xspawn.map(abs, [1], name='unmoved')").text


def test_resuming_repeats_no_random_numbers(maps):
    maps.run("""
        import numpy as np
        np.random.seed(0)
        rng, standard = np.random.default_rng(0), random.Random(0)
        def trials(function, count, name): return xspawn.map(function, [None] * count, workers=1, name=name)
    """)
    for draw in ("np.random.rand()", "rng.random()", "standard.random()"):
        call = f"found = trials(lambda _: {draw}, COUNT, {draw!r})"
        maps.run(call.replace("COUNT", "3"))
        assert "would repeat their numbers" in maps.run(call.replace("COUNT", "6")).text
        assert "reused 6 of 6" in maps.run(call.replace("COUNT", "6")).text
        maps.run(f"assert found == [{draw} for _ in range(6)]")
    maps.run("""
        write("noise.py", "import random; source = random.Random(0)")
        def late(_): return importlib.import_module("noise").source.random()
        trials(late, 3, "late")
        assert len(set(trials(late, 6, "late"))) == 6
    """)
    maps.run("def seeded(n): np.random.seed(n); return np.random.rand()")
    maps.run("xspawn.map(seeded, range(3), workers=1, name='own')")
    assert "reused 3 of 6" in maps.run("xspawn.map(seeded, range(6), name='own')").text


def test_a_global_that_a_string_may_name_counts_only_if_it_is_looked_up(maps):
    maps.run("def path(n): return f'results/{n}.csv'")
    for count in (1, 2, 3):
        text = maps.run(f"results = xspawn.map(path, range({count}), name='paths')").text
    assert "reused 2 of 3" in text
    maps.run("""
        import pandas as pd
        table, LEAST, leftover = pd.DataFrame({"x": [1, 2, 3]}), 1, (n for n in ())
        def count(text): return len(table.query(f"x > {text}"))
        def run(): return xspawn.map(count, ["@LEAST"], name="query")
        began = time.time()
        assert run() == [2]
    """)
    assert "reused 1 of 1" in maps.run("began = time.time(); assert run() == [2]").text
    assert "`LEAST` has changed" in maps.run("LEAST = 2; assert run() == [1]").text


def test_the_workers_of_a_detached_map_report_too(maps):
    maps.run("""
        write("frames.py", "import sys\\ndef peek(name): return getattr(sys._getframe(1), 'f_' 'globals')[name]")
        from frames import peek
        def through_frame(_): return peek("FACTOR"), os.urandom(8)
        def run(): return xspawn.map(through_frame, [0], name="far", detach=True).result()[0]
        FACTOR = 1
        assert (first := run()) == run() and first[0] == 1
        FACTOR = 2
        assert run()[0] == 2
    """)


LIBRARIES = """
import dataclasses, matplotlib.pyplot as plt
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.neighbors import KNeighborsClassifier
from tqdm.auto import tqdm
@dataclasses.dataclass
class Config:
    stop: frozenset = frozenset("abcdefgh")
words = TfidfVectorizer(stop_words="english").fit(["cats eat fish"])
near = KNeighborsClassifier(1).fit([[0], [1], [2], [3]], [0, 0, 1, 1])
def work(n): return bool(plt and tqdm and words and Config()), int(near.predict([[n]])[0])
def run(): return xspawn.map(work, [3], name="libraries")
"""


def test_a_new_kernel_and_harmless_use_of_libraries_are_no_change(xspawn, start_kernel):
    first, second = (start_kernel(env={"PYTHONHASHSEED": seed}) for seed in "12")
    first.run(LIBRARIES + "assert run() == [(True, 1)]")
    second.run(LIBRARIES + "plt.plot([1, 2]); plt.show(); list(tqdm(range(2))); work(0)")
    text = second.run("assert run() == [(True, 1)]").text
    assert "reused 1 of 1" in text, text
    second.run("near.fit([[0], [1], [2], [3]], [1, 1, 0, 0]); assert run() == [(True, 0)]")
