"""What a cell has set inside a module follows, or the cell says that it stays behind."""

import sys

import pytest

from conftest import with_both_kinds

pytestmark = pytest.mark.clean_workers

LIBRARY = """
import gc, socket, threading
import numpy as np
OPTIONS = {"mode": "slow"}
WEIGHTS = np.zeros(3)
HOOKS, _cache, server, session = [], {}, None, None
def set_mode(mode): OPTIONS["mode"] = mode
def register(hook): HOOKS.append(hook); return hook
level, _state = 0, {"unit": "m"}
def set_level(wanted, unit):
    global level
    level, _state["unit"] = wanted, unit
users = 0
def enable_counting():
    global users
    if not users: gc.callbacks.append(slice)
    users += 1
def count(): enable_counting(); return gc.callbacks.count(slice)
def square(x): return _cache.setdefault(x, x * x)
def start_server():
    global server
    server = threading.Thread(target=threading.Event().wait, daemon=True)
    server.start()
def connect():
    global session
    session = socket.socketpair()
"""


@pytest.fixture(params=["local", "installed"])
def kernel_with_library(request, start_kernel, tmp_path):
    """`shop` is the user's own module, or one in their site-packages."""
    kernel = start_kernel(env={"PYTHONUSERBASE": str(tmp_path / "user")})
    folder = kernel.folder
    if request.param == "installed":
        folder = tmp_path / kernel.value("__import__('site').getusersitepackages()")
        folder.mkdir(parents=True)
        kernel.run(f"sys.path.append({str(folder)!r})", store_history=False)
    (folder / "shop.py").write_text(LIBRARY)
    kernel.run("import shop\nmode = lambda: shop.OPTIONS['mode']")
    return kernel


@pytest.mark.parametrize(
    "kernel_with_library",
    ["local", pytest.param("installed", marks=pytest.mark.cross_section)],
    indirect=True,
)
def test_set_ups_follow_by_every_route(kernel_with_library):
    out = kernel_with_library.run("""
        live = ProcessPoolExecutor(1)
        assert live.submit(mode).result() == "slow"
        def choose(wanted): shop.set_mode(wanted)
        choose("fast")
        @shop.register
        def hook(): return SCALE
        SCALE = 3
        def look(): return mode(), [each() for each in shop.HOOKS]
        expected = ("fast", [3])
        assert live.submit(look).result() == in_worker(look) == expected
        assert live.submit(lambda: in_worker(look)).result() == expected
        assert xspawn.launch(look, nprocs=1) == [expected]
        assert xspawn.attach(xspawn.launch(look, nprocs=1, detach=True).id) == [expected]
        for wanted in ("slow", "quick", "slow"):
            shop.set_mode(wanted)
            assert live.submit(mode).result() == wanted
    """)
    assert "xspawn:" not in out.text.replace("xspawn: job", "")


def test_a_setter_counts_however_it_is_called(kernel_with_library):
    kernel = kernel_with_library
    kernel.run("import threading\nlook = lambda: (shop.level, shop._state['unit'])")
    for level, code in enumerate(
        (
            "for library in [shop]: library.set_level({})",
            "getattr(shop, 'set_' + 'level')({})",
            "t = threading.Thread(target=shop.set_level, args=({})); t.start(); t.join()",
            "eval('shop.set_level({})')",
            "%timeit -n1 -r1 shop.set_level({})",
            "%%prun -q\nshop.set_level({})",
        ),
        1,
    ):
        kernel.run(code.format(f'{level}, "u{level}"'))
        assert kernel.value("in_worker(look)") == (level, f"u{level}"), code


@pytest.mark.parametrize("kernel_with_library", ["installed"], indirect=True)
def test_half_of_what_a_first_use_has_set_up_is_not_sent(kernel_with_library):
    kernel_with_library.run("first = shop.count()")
    assert kernel_with_library.value("in_worker(shop.count)") == 1


def test_a_modules_counters_follow_whatever_their_steps(kernel):
    kernel.run("""
        open("ids.py", "w").write("from itertools import count\\nALL = count(), count(0.5, 0.25), count(9, -2), count(3, 0)")
        import importlib; importlib.invalidate_caches()
        import ids
        def draw(): return [next(each) for each in ids.ALL]
        draw(); draw()
    """)
    assert kernel.run("print(in_worker(draw))").text == "[2, 1.0, 5, 3]\n"


def test_what_a_worker_sets_follows_into_its_own_workers(kernel_with_library):
    kernel_with_library.run("""
        def outer():
            shop.set_mode("inner")
            return in_worker(mode)
        with ProcessPoolExecutor(1) as pool:
            assert pool.submit(outer).result() == "inner"
    """)


def knows_lines(kernel):
    """Before Python 3.12 a dict does not report its changes, and libraries are polled seldom."""
    return sys.version_info >= (3, 12) or (kernel.folder / "shop.py").exists()


@pytest.mark.parametrize(("call", "name"), [("start_server", "server"), ("connect", "session")])
def test_what_is_bound_to_the_process_stays_and_is_said_once(kernel_with_library, call, name):
    kernel = kernel_with_library
    kernel.run(f"x = 1\nshop.{call}()")
    assert kernel.run("in_worker(lambda: None)").text == ""
    out = kernel.run(f"assert in_worker(lambda: shop.{name}) is None")
    site = f"cell In[2], line 2 (`shop.{call}()`)" if knows_lines(kernel) else "In[3] or earlier"
    for text in (out.text, kernel.run("xspawn.explain(mode)").text):
        assert site in text
        assert "stays behind" in text and "initializer" in text
    assert kernel.run("in_worker(mode);").text == ""


def test_a_cache_is_sent_without_a_word(kernel_with_library):
    out = kernel_with_library.run("""
        total = sum(shop.square(x) for x in range(100))
        assert in_worker(lambda: len(shop._cache)) == 100
    """)
    assert out.text == ""


def settings_in(explanation):
    """The rows of settings. Python 3.11 also sends what a library's small late import has cached."""
    from_imports = ("_strptime.", "_cython_", "numpy._core.getlimits.")
    rows = [row for row in explanation.splitlines() if "setting" in row]
    return [row for row in rows if sys.version_info >= (3, 12) or not row.startswith(from_imports)]


@pytest.mark.parametrize("code", ["%pwd", "%time in_worker(int)"])
def test_what_a_compiler_has_built_is_not_sent(kernel, code):
    kernel.run("import numba\ntwice = numba.njit(lambda x: 2 * x)")
    kernel.run("x = twice(1)")
    kernel.run("x = twice(1.5)")
    kernel.run(code)
    assert settings_in(kernel.run("xspawn.explain(twice)").text) == []


def test_explain_lists_what_was_set_and_no_more(kernel_with_library):
    kernel = kernel_with_library
    kernel.run("import decimal, logging, numpy as np")
    assert "setting" not in kernel.run("xspawn.explain(mode)").text
    kernel.run("x = 1\nshop.set_mode('fast')\ndecimal.getcontext().prec = 9")
    rows = [row for row in kernel.run("xspawn.explain(mode)").text.split("\n") if "setting" in row]
    assert len(rows) == 3 and rows[2].startswith("decimal context")
    site = "In[4], line 2" if knows_lines(kernel) else "In[5] or earlier"
    assert any("shop.OPTIONS['mode']" in row and site in row for row in rows)
    assert any("decimal" in row and "In[4], line 3" in row for row in rows)


def test_a_local_modules_array_follows(kernel):
    (kernel.folder / "shop.py").write_text(LIBRARY)
    kernel.run("""
        import shop
        shop.WEIGHTS[1] = 5
        assert in_worker(lambda: shop.WEIGHTS.tolist()) == [0, 5, 0]
    """)


def test_an_import_for_its_effect_follows(kernel):
    (kernel.folder / "shop.py").write_text(LIBRARY)
    (kernel.folder / "plugin.py").write_text("import shop\nshop.register(lambda: 'plugged')")
    kernel.run("""
        import shop, plugin
        assert in_worker(lambda: [hook() for hook in shop.HOOKS]) == ["plugged"]
    """)


@pytest.mark.slow
def test_computing_with_big_libraries_imports_none_in_a_worker_and_says_nothing(start_kernel):
    kernel = start_kernel(env={"XSPAWN_WARM": "0"})
    kernel.run("""
        import matplotlib.pyplot as plt, numpy as np, pandas as pd, torch
        from sklearn.linear_model import LinearRegression
        frame = pd.DataFrame({"a": [1, 2, 2], "b": [1.0, 2.0, 4.0]})
        print(frame.groupby("a").mean(), frame.describe())
        model = LinearRegression()
        model.fit(frame[["a"]], frame.b)
        plt.plot(frame.b)
        plt.savefig("plot.png")
        plt.show()
        net = torch.nn.Linear(1, 1)
        optimizer = torch.optim.Adam(net.parameters())
        for _ in range(2):
            optimizer.zero_grad()
            net(torch.ones(1)).sum().backward()
            optimizer.step()
        torch.save(net, "net.pt")
        big = {"torch", "pandas", "sklearn", "matplotlib"}
        loaded = lambda: np.pi and big & {*getattr(sys, "mod" + "ules")}
    """)
    assert kernel.run("assert (found := in_worker(loaded)) == set(), found").text == ""
    assert "stays behind" not in kernel.run("xspawn.explain(lambda: (pd, torch, plt))").text


def test_sets_keep_their_order(kernel):
    kernel.run("""
        words = {f"word{i}" for i in range(2000)}
        words -= {f"word{i}" for i in range(50, 2000)}
        held = {"frozen": frozenset(words), "own": words}
        orders = lambda: [list(words), list(held["frozen"]), list(set(map(str, range(99))))]
        assert in_worker(orders) == orders() == xspawn.launch(orders, nprocs=1)[0]
        assert in_worker(lambda: os.environ.get("PYTHONHASHSEED")) is None
    """)


@pytest.mark.extension
def test_the_extensions_workers_agree_on_hashes(start_kernel):
    kernel = start_kernel("%load_ext xspawn\nimport multiprocessing as mp", name="python3")
    kernel.run("""
        hashes = set()
        for _ in range(2):
            with mp.Pool(1) as pool:
                hashes.add(pool.apply(hash, ("word",)))
        assert len(hashes) == 1
    """)


def test_a_dict_that_a_thread_changes_arrives_whole(kernel):
    out = kernel.run("""
        import threading
        class Step: pass
        window, running = {n: Step() for n in range(20_000)}, True
        def slide():
            while running:
                window[next(reversed(window)) + 1] = Step()
                del window[next(iter(window))]
                time.sleep(0.001)
        thread = threading.Thread(target=slide); thread.start()
        try:
            assert in_worker(lambda: max(window) - min(window) + 1 - len(window)) == 0
        finally:
            running = False; thread.join()
    """)
    assert out.text == ""


def test_autoreload_reaches_a_live_pool_and_persistent_ranks(kernel):
    helper = kernel.folder / "helper.py"
    helper.write_text("def score(): return 1\n")
    kernel.run("%load_ext autoreload\n%autoreload 2\nfrom helper import score\n%ranks start 1")
    kernel.run("pool = mp.Pool(1)\nassert pool.apply(lambda: score()) == 1")
    kernel.run("%%ranks\nassert score() == 1")
    kernel.run("""
        open("helper.py", "w").write("def score(): return 1000")
        os.utime("helper.py", (time.time() + 5,) * 2)
    """)
    assert kernel.run("assert pool.apply(lambda: score()) == 1000").text == ""
    assert kernel.run("%%ranks\nassert score() == 1000").text == ""


def test_a_redefined_class_is_freed_in_the_notebook_and_in_a_live_worker(kernel):
    kernel.run("import gc, glob, numpy as np\npool = mp.Pool(1)")
    for _ in range(6):
        kernel.run("""
            class Table:
                values = np.random.rand(2**20)
            def tables():
                gc.collect()
                return Table and sum(c.__name__ == "Table" for c in object.__subclasses__())
            counts = tables(), pool.apply(tables)
        """)
    assert max(kernel.value("counts")) <= 2
    stored = kernel.value("xspawn._base.roles.current.workspace")["value_folders"][0] + "/*"
    assert 2**23 <= kernel.value(f"sum(map(os.path.getsize, glob.glob({stored!r})))") < 3 * 2**23


@with_both_kinds
def test_an_object_stays_one_between_a_global_and_a_module(kernel_with_library, forks):
    out = kernel_with_library.run("""
        from shop import OPTIONS
        live = mp.Pool(1)
        nested, mine, unnamed = {"options": OPTIONS}, [1], [2]
        shop.session = shop.twin = unnamed
        shop.HOOKS.append(mine)
        del unnamed
        def look():
            same = OPTIONS is nested["options"] is shop.OPTIONS, shop.HOOKS[0] is mine
            return *same, shop.session is shop.twin, OPTIONS["mode"], len(shop.HOOKS), len(mine)
        assert live.apply(lambda: len(shop.HOOKS)) == 1
        assert live.apply(look) == in_worker(look) == look()
        OPTIONS["mode"] = "fast"
        mine.append(2)
        assert live.apply(look) == in_worker(look) == look()
        live.terminate()
    """)
    assert out.text == ""


@with_both_kinds
def test_a_live_pool_follows_what_was_set_before_it_started(kernel_with_library, forks):
    out = kernel_with_library.run("""
        from unittest import mock
        shop.register([1])
        with mock.patch("shop.square", lambda x: -x), mock.patch("os.getlogin", lambda: "ada"):
            live = mp.Pool(1)
            assert live.apply(lambda: (shop.square(3), os.getlogin())) == (-3, "ada")
        shop.register([2])
        assert live.apply(lambda: (shop.HOOKS, shop.square(3))) == ([[1], [2]], 9)
        assert live.apply(lambda: os.getlogin.__module__) == os.getlogin.__module__
        with ProcessPoolExecutor(1) as executor:
            assert executor.submit(lambda: shop.level).result() == 0
            shop.set_level(4, "km")
            assert executor.submit(lambda: shop.level).result() == 4
        live.terminate()
    """)
    assert out.text == ""


@with_both_kinds
def test_binding_a_name_again_resets_it_in_live_workers(kernel, forks):
    kernel.run("""
        def count():
            global step
            step += 1
            return step
        def reset():
            global step
            step = 0
        step, live = 0, mp.Pool(1)
        assert [live.apply(count), live.apply(count)] == [1, 2]
    """)
    kernel.run("step = 0\nassert live.apply(count) == 1")
    kernel.run("if step:\n    step = 0\nassert live.apply(count) == 2")
    if sys.version_info >= (3, 12):
        kernel.run("reset()\nassert live.apply(count) == 1")
        kernel.run("""
            for trial in range(3):
                for _ in range(1000):
                    step = 0
                assert [live.apply(count), live.apply(count)] == [1, 2]
        """)
        kernel.run("live.terminate()")
        assert kernel.value("[sys.monitoring.get_tool(n) for n in (3, 4)]") == [None, None]


def test_a_setting_whose_private_name_has_gone_is_said_once(kernel):
    kernel.run("import pandas as pd\ndel pd._config.config._registered_options")
    assert "'pandas options' will not follow" in kernel.run("in_worker(int);").text
    assert "will not follow" not in kernel.run("in_worker(int);").text


def test_showing_a_traceback_sets_nothing_that_workers_need(kernel):
    kernel.attempt("__import__('json').loads('{')")
    assert settings_in(kernel.run("xspawn.explain(abs)").text) == []
