"""A worker that is clean only because a fork was unsafe gives the answers that a fork gives."""

import re

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.chooses_workers]


@pytest.fixture
def kernel(kernel_without_method):
    return kernel_without_method


TENSOR_ARGUMENTS = """
import numpy as np, torch
from torch.utils.data import DataLoader, TensorDataset
def bump(*tensors):
    for tensor in tensors:
        tensor += 1
source = np.zeros(100_000, np.float32)
borrowed, own, shared = torch.from_numpy(source), torch.zeros(100_000), torch.zeros(2).share_memory_()
shown = own.numpy()
def is_linked():
    source[1] += 1; shown[1] += 1
    return bool(borrowed[1] == source[1]), bool(own[1] == shown[1])
"""


@pytest.mark.parametrize(
    "start",
    [
        "run_process(bump, borrowed, own, shared)",
        "with mp.Pool(1, bump, (borrowed, own, shared)) as pool: pool.apply(int)",
        "list(DataLoader(TensorDataset(borrowed, own), 50_000, num_workers=1)); bump(shared)",
    ],
    ids=["process", "initializer", "loader"],
)
def test_tensor_arguments_stay_in_place_unless_spawn_was_chosen(kernel, start):
    kernel.run(TENSOR_ARGUMENTS)
    kernel.run(start)
    assert kernel.value("own.is_shared(), borrowed.is_shared()") == (False, False)
    assert kernel.value("is_linked()") == (True, True)
    assert kernel.value("float(own[0]), float(source[0]), float(shared[0])") == (0, 0, 1)


def test_a_chosen_spawn_shares_an_argument_that_was_copied_before(kernel):
    kernel.run("""
        import torch, types
        holder = types.SimpleNamespace(weights=torch.zeros(1_000_000))
        def bump(holder): holder.weights += 1
        seen = []
        for context in (mp, mp.get_context("spawn"), mp):
            child = context.Process(target=bump, args=(holder,))
            child.start(), child.join()
            seen.append(float(holder.weights[0]))
    """)
    assert kernel.value("seen") == [0, 1, 2]


CACHES = """
import functools, sqlite3, types, uuid
@functools.cache
def get_config(): return types.SimpleNamespace(rate=1)
@functools.lru_cache(maxsize=8, typed=True)
def run_id(name, *, salt=0): return uuid.uuid4().hex
class Model:
    @functools.cache
    def seed(self): return uuid.uuid4().hex
config, model = get_config(), Model()
config.rate = 3
def look(_=None): return get_config().rate, get_config() is config, run_id("a", salt=1), model.seed()
expected = look()
"""


@pytest.mark.parametrize(
    "call",
    [
        "in_worker(look)",
        "executor.submit(look).result()",
        "run_process(lambda: results.put(look())) or results.get()",
        "xspawn.map(look, [0], workers=1)[0]",
    ],
    ids=["pool", "executor", "process", "map"],
)
def test_a_cells_cache_has_its_entries_unless_spawn_was_chosen(kernel, call):
    kernel.run(CACHES + "executor, results = ProcessPoolExecutor(1), mp.SimpleQueue()")
    out = kernel.run(f"found = {call}")
    assert (kernel.value("found"), out.text) == (kernel.value("expected"), "")
    kernel.run("with mp.get_context('spawn').Pool(1) as pool: anew = pool.apply(look)")
    assert kernel.value("anew[:2]") == (1, False)


def test_a_live_worker_keeps_its_own_entries_until_the_cache_is_cleared(kernel):
    kernel.run(CACHES + "pool = mp.Pool(1)\nown = pool.apply(run_id, ['b'])\nrun_id('b')")
    assert kernel.value("pool.apply(run_id, ['b']) == own != run_id('b')")
    kernel.run("run_id.cache_clear()")
    assert kernel.value("pool.apply(run_id, ['b']) != own")


def test_a_cached_result_that_cannot_be_sent_is_the_notebooks_if_a_fork_will_do(kernel):
    kernel.run("""
        import functools, sqlite3
        @functools.cache
        def memory():
            made = sqlite3.connect(":memory:")
            made.execute("create table t(x)")
            return made
        memory().execute("insert into t values (1)")
        def count(): return memory().execute("select count(*) from t").fetchone()
    """)
    kernel.run("found = in_worker(count)")
    assert kernel.value("found") == (1,)


def test_a_cached_result_that_cannot_be_sent_is_computed_again(kernel):
    kernel.run("%xspawn config last_resort 0")
    is_fork = "is a fork," in kernel.run("print(xspawn.explain(id))").text
    out = kernel.run("""
        import functools, sqlite3, weakref
        class Client:
            def __init__(self): self.database = sqlite3.connect(":memory:")
        @functools.lru_cache(maxsize=1)
        def client(name): return Client()
        def ask(): return client("a").database.execute("select 7").fetchone()
        first, pool = weakref.ref(client("a")), mp.Pool(1)
        answers = {pool.apply(ask) for _ in range(20)}
    """)
    assert kernel.value("answers") == {(7,)}
    assert out.text.count("a result of `client` (a Client) cannot be sent") == (0 if is_fork else 1)
    kernel.run("client('b');")
    assert kernel.value("first() is None")


def test_only_the_cached_results_that_cannot_be_sent_are_computed_again(kernel):
    kernel.run("""
        import functools, sqlite3, uuid
        @functools.cache
        def resource(name): return sqlite3.connect(":memory:") if name == "db" else uuid.uuid4()
        look = lambda: (resource("db").execute("select 7").fetchone(), resource("id").hex)
    """)
    kernel.run("%xspawn config last_resort 0\nassert look() == in_worker(look)")


def test_a_cached_file_is_never_opened_for_writing_again(kernel):
    kernel.run("""
        import functools
        @functools.cache
        def log(): return open("log.txt", "w", buffering=1)
        def note(text): log().write(text + "\\n")
        note("before"), run_process(note, "process")
    """)
    kernel.run("with mp.Pool(1) as pool: pool.apply(note, ['pool'])")
    kernel.attempt("with mp.Pool(1, int) as pool: pool.apply(lambda f: f('late'), [note])")
    assert (kernel.folder / "log.txt").read_text().split()[:3] == ["before", "process", "pool"]


def test_a_cached_connection_has_the_functions_that_were_added_to_it(kernel):
    kernel.run("""
        import functools, sqlite3
        @functools.cache
        def connect():
            made = sqlite3.connect("b.db")
            made.create_function("twice", 1, lambda x: 2 * x)
            return made
        ask = lambda: connect().execute("select twice(5)").fetchone()
    """)
    for has_last_resort in (1, 0):
        kernel.run(f"%xspawn config last_resort {has_last_resort}\nfound = ask(), in_worker(ask)")
        assert kernel.value("found") == ((10,), (10,))


def test_a_cache_that_a_lazy_iterable_leads_to_has_its_entries(kernel):
    kernel.run(
        CACHES
        + "with mp.Pool(1) as pool: found = list(pool.imap(lambda f: f(), (f for f in [look])))"
    )
    assert kernel.value("found == [expected]")


def test_results_and_arguments_may_have_a_newer_dtype(kernel):
    kernel.run("""
        import torch
        from torch.utils.data import DataLoader, TensorDataset
        tokens = torch.arange(4).to(torch.uint16)
        [[batch]] = DataLoader(TensorDataset(tokens), 4, num_workers=1)
        [result] = xspawn.launch(lambda: tokens, nprocs=1)
    """)
    assert kernel.value("[each.tolist() for each in (batch, result)]") == [[0, 1, 2, 3]] * 2


def test_a_cells_signal_handler_times_a_task_out(kernel):
    kernel.run("""
        def on_alarm(*_): raise TimeoutError(LIMIT)
        LIMIT = 0.05
        signal.signal(signal.SIGALRM, on_alarm)
        def slow():
            signal.setitimer(signal.ITIMER_REAL, LIMIT)
            try: time.sleep(60)
            except TimeoutError as error: return error.args
        def has_default(): return signal.getsignal(signal.SIGALRM) == signal.SIG_DFL
        with ProcessPoolExecutor(1) as pool: found = [pool.submit(slow).result(), in_worker(slow)]
        with mp.get_context("spawn").Pool(1) as pool: found.append(pool.apply(has_default))
    """)
    assert kernel.value("found") == [(0.05,), (0.05,), True]


def test_a_cells_wrapper_of_stdout_gets_the_workers_lines(kernel):
    out = kernel.run("""
        class Tee:
            def __init__(self): self.log, self.usual = open("run.log", "a"), sys.stdout
            def write(self, text): self.log.write(text), self.log.flush(), self.usual.write(text)
            def flush(self): self.usual.flush()
        sys.stdout = Tee()
        in_worker(print, "a pool"), run_process(print, "a process")
        with ProcessPoolExecutor(1) as pool: pool.submit(print, "an executor").result()
        sys.stdout = sys.stdout.usual
    """)
    lines = "a pool\na process\nan executor\n"
    unlabelled = re.sub(r"(?m)^\[.*?\] ", "", out.without_hints)
    assert ((kernel.folder / "run.log").read_text(), unlabelled) == (lines, lines)


def test_a_replaced_write_of_stdout_gets_the_workers_lines(kernel):
    out = kernel.run("""
        def copying(text, usual=sys.stdout.write):
            with open("run.log", "a") as log: log.write(text)
            return usual(text)
        sys.stdout.write = copying
        in_worker(print, "a pool"), run_process(print, "a process")
        del sys.stdout.write
    """)
    lines = "a pool\na process\n"
    unlabelled = re.sub(r"(?m)^\[.*?\] ", "", out.without_hints)
    assert ((kernel.folder / "run.log").read_text(), unlabelled) == (lines, lines)


def test_the_event_loop_policy_is_the_notebooks(kernel):
    kernel.run("""
        import asyncio, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        class Marking(asyncio.DefaultEventLoopPolicy):
            def __init__(self, mark):
                super().__init__()
                self.mark = mark
            def new_event_loop(self):
                loop = super().new_event_loop()
                loop.mark = self.mark
                return loop
        async def mark(): return getattr(asyncio.get_running_loop(), "mark", None)
        def look(*_): return asyncio.run(mark())
        asyncio.set_event_loop_policy(Marking("mine"))
        found = [in_worker(look), *xspawn.map(look, [0])]
        with mp.get_context("spawn").Pool(1) as pool: found.append(pool.apply(look))
    """)
    assert kernel.value("found") == ["mine", "mine", None]


def test_joblibs_workers_draw_on_an_open_figure_only_if_their_work_reaches_it(kernel):
    out = kernel.run("""
        import joblib, matplotlib.pyplot as plt
        def count_lines():
            plt.plot([0, 1])
            count = len(plt.gca().lines)
            plt.close("all")
            return count
        _, axes = plt.subplots()
        axes.plot([1, 0])
        found = joblib.Parallel(2)(joblib.delayed(count_lines)() for _ in range(4))
        found += joblib.Parallel(2)([joblib.delayed(lambda: axes and count_lines())()])
        plt.close("all")
    """)
    assert (kernel.value("found"), out.without_hints) == ([1, 1, 1, 1, 2], "")


def test_a_time_zone_that_is_set_after_the_imports_holds(kernel):
    kernel.run("import datetime, pandas as pd\nhour = lambda: pd.Timestamp.fromtimestamp(0).hour")
    for zone, hour in (("UTC", 0), ("JST-9", 9)):
        kernel.run(f"os.environ['TZ'] = {zone!r}\ntime.tzset()\nfound = [in_worker(hour)]")
        kernel.await_template()
        assert kernel.value("*found, in_worker(hour)") == (hour, hour)


def test_a_set_literal_has_the_notebooks_order(kernel):
    members = ", ".join(repr(f"column {number}") for number in range(60))
    kernel.run(f"def look(): return [each for each in {{{members}}}], (lambda: [*{{{members}}}])()")
    assert kernel.value("in_worker(look) == look()")


def test_tasks_that_a_recipe_puts_in_a_pools_queue_run(kernel):
    kernel.run("""
        import multiprocessing.pool as library
        def istarmap(pool, function, items, size):
            result, batches = library.IMapIterator(pool), pool._get_tasks(function, items, size)
            tasks = pool._guarded_task_generation(result._job, library.starmapstar, batches)
            pool._taskqueue.put((tasks, result._set_length))
            return [each for chunk in result for each in chunk]
        with mp.Pool(2) as pool:
            def scaled(a, b): return SCALE * a / b
            SCALE = 2
            found = istarmap(pool, scaled, [(1, 2), (3, 4), (5, 1)], 2)
            try: istarmap(pool, scaled, [(1, 0)], 1)
            except ZeroDivisionError: found.append("failed")
    """)
    assert kernel.value("found") == [1, 1.5, 10, "failed"]


def test_modules_that_are_loaded_under_one_name_stay_apart(kernel):
    kernel.run("""
        import importlib.util, pathlib
        def load(rate, is_entered):
            pathlib.Path(f"run{rate}.py").write_text(f"RATE = {rate}\\ndef rate(): return RATE")
            spec = importlib.util.spec_from_file_location("config", f"run{rate}.py")
            module = importlib.util.module_from_spec(spec)
            if is_entered: sys.modules["config"] = module
            spec.loader.exec_module(module)
            return module
        configs = [load(1, False), load(2, False)]
        configs[0].RATE = 10
        look = lambda: [each.rate() for each in configs]
        found = [in_worker(look)]
        configs = [load(3, True), load(4, True)]
        found.append(in_worker(look))
    """)
    assert kernel.value("found") == [[10, 2], [3, 4]]


def test_an_executors_initializers_can_wait_for_each_other(kernel):
    kernel.run("""
        with ProcessPoolExecutor(3, initializer=mp.Barrier(3).wait, initargs=(60,)) as pool:
            found = pool.submit(abs, -1).result()
    """)
    assert kernel.value("found") == 1
