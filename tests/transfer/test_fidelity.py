"""What a worker sees of the notebook: points 1 to 9 of docs/promise.md."""

import re
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.clean_workers

_TEXT = (Path(__file__).parent / "same_in_worker.txt").read_text()
_PARTS = re.split(r"(?m)^=== (\w+)(?: from 3\.(\d+))?\n", _TEXT)
NOTEBOOKS = dict(zip(_PARTS[1::3], _PARTS[3::3], strict=True))


def from_python(minor):
    return pytest.mark.skipif(sys.version_info < (3, minor), reason=f"new in Python 3.{minor}")


def marks_for(name, minor):
    if name == "scikit_learn_estimators":
        return [from_python(minor), pytest.mark.slow]
    return [from_python(minor)]


@pytest.mark.slow
@pytest.mark.cross_section
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=marks_for(name, int(minor or 11)))
        for name, minor in zip(NOTEBOOKS, _PARTS[2::3], strict=True)
    ],
)
def test_a_worker_gives_what_the_notebook_gives(notebook, name):
    for cell in NOTEBOOKS[name].split("# %%\n"):
        notebook.run(cell)
    out = notebook.run("""
        def from_nested_worker():
            return in_worker(look)
        seen = in_worker(look)
        with ProcessPoolExecutor(1) as outer:
            seen_nested = outer.submit(from_nested_worker).result()
        expected = look()
        assert seen == expected, f"\\n{seen}\\n{expected}"
        assert seen_nested == expected, f"\\n{seen_nested}\\n{expected}"
    """)
    assert out.without_hints == ""


@from_python(14)
def test_a_hand_over_does_not_evaluate_annotations(notebook):
    notebook.run("""
        seen, Unit = [], int
        def scale(x: Unit, y: seen.append(1) = 0): return x
        class Row:
            size: Unit
        assert in_worker(lambda: (scale(1), Row.__name__)) == (1, "Row")
        assert seen == []
        Unit = float
        assert scale.__annotations__["x"] is Row.__annotations__["size"] is float
    """)


def test_annotations_reach_their_types_but_not_their_names(notebook):
    out = notebook.run("""
        import dataclasses, typing
        weights = rows = field = [0]
        Alias = date = int
        @dataclasses.dataclass
        class Batch:
            field: "Alias"
            def size(self, rows: int) -> int: return 1
        class Pair(typing.NamedTuple):
            field: int
        def train(weights: Batch, pair: Pair, date: "date"): pass
        print(xspawn.explain(train))
    """)
    names = {line.split()[0] for line in out.text.splitlines() if line.strip()}
    assert {"Alias", "date"} <= names, out.text
    assert not {"weights", "rows"} & names, out.text
    assert "cannot be sent" not in out.text


@from_python(14)
def test_a_buffered_map_keeps_the_values_of_its_call(notebook):
    notebook.run("""
        offset = 100
        with ProcessPoolExecutor(1) as executor:
            results = executor.map(lambda n: n + offset, iter(range(6)), buffersize=2)
            found = []
            for offset in results:
                found.append(offset)
        assert found == [100, 101, 102, 103, 104, 105], found
    """)


def test_a_replacement_in_an_executor_is_one_of_its_workers(notebook):
    notebook.run("""
        def label():
            return xspawn._base.roles.current.label
        with ProcessPoolExecutor(1, max_tasks_per_child=1) as executor:
            labels = [future.result() for future in [executor.submit(label) for _ in range(3)]]
        assert labels == ["worker 1", "worker 2", "worker 3"], labels
    """)


def test_values_and_arguments_are_those_of_the_call(notebook):
    notebook.run("""
        state, argument = {"n": 0}, [0]
        def read(items):
            return state["n"], items[0], rebound
        with ProcessPoolExecutor(1) as executor, mp.Pool(1) as pool:
            futures, results = [], []
            for rebound in range(30):
                state["n"] = argument[0] = rebound
                futures.append(executor.submit(read, argument))
                results.append(pool.apply_async(read, (argument,)))
            expected = [(n, n, n) for n in range(30)]
            assert [f.result() for f in futures] == [r.get() for r in results] == expected
    """)


@pytest.mark.slow
def test_a_large_value_is_loaded_once_until_it_changes(notebook):
    notebook.run("""
        class Table:
            def __init__(self):
                self.rows = list(range(300_000))
            def __setstate__(self, state):
                vars(self).update(state)
                with open("loads", "a") as log:
                    log.write("x")
        table = Table()
        def row(n):
            return table.rows[n]
        executor = ProcessPoolExecutor(1)
        assert sum(f.result() for f in [executor.submit(row, n) for n in range(10_000)]) == 49_995_000
    """)
    notebook.run("assert executor.submit(row, 1).result() == 1 and open('loads').read() == 'x'")
    notebook.run("table.rows[1] = -1")
    notebook.run("assert executor.submit(row, 1).result() == -1 and open('loads').read() == 'xx'")
    notebook.run("executor.shutdown()")


def test_submit_has_a_change_or_warns_and_map_never_misses_one(notebook):
    notebook.run("data = list(range(1_000_000))\nfirst = lambda _=0: data[0]\npool = mp.Pool(1)")
    loop = "for _ in range(300): pool.apply(first)\n"
    assert notebook.run(loop).text == ""
    out = notebook.run(loop + "data[0] = 7\nprint('saw', pool.apply(first))")
    assert out.text.endswith("saw 7\n")
    out = notebook.run("""
        for n in range(2000):
            data[0] = n * (n == 1999)
            last = pool.apply(first) if n == 1999 else pool.apply_async(first)
            data[0] = 0
    """)
    assert notebook.value("last") == 1999 or "`data`" in out.text
    notebook.run(loop + "data[0] = 8\nassert pool.map(first, [0]) == [8]\npool.terminate()")


def test_a_live_worker_keeps_its_changes_until_the_notebook_makes_one(notebook):
    notebook.run("""
        pool = mp.Pool(1)
        shared = [0]
        holder, cache, other = {"shared": shared}, {}, {}
        class Counter:
            count = 0
        def through_holder():
            holder["shared"].append(1)
            cache["k"] = Counter.count = Counter.count + 1
        def report():
            return list(shared), dict(cache), Counter.count, hasattr(Counter, "extra"), other
        pool.apply(through_holder)
        assert pool.apply(report) == ([0, 1], {"k": 1}, 1, False, {})
    """)
    notebook.run("other['a'] = Counter.extra = 1")
    notebook.run("assert pool.apply(report) == ([0, 1], {'k': 1}, 1, True, {'a': 1})")
    notebook.run("cache = {}\ndel Counter.extra")
    notebook.run("assert pool.apply(report) == ([0, 1], {}, 1, False, {'a': 1})")
    notebook.run("del other")
    assert notebook.attempt("pool.apply(report)").error == "NameError"
    notebook.run("pool.terminate()")


def test_a_live_worker_hears_of_a_new_overload(notebook):
    notebook.run("""
        import functools
        @functools.singledispatch
        def kind(x): return "any"
        with mp.Pool(1) as pool:
            assert pool.apply(kind, (1,)) == "any"
            kind.register(int, lambda x: "int")
            assert pool.apply(kind, (1,)) == "int"
    """)


def test_replaced_workers_get_the_initializer_and_current_values(notebook):
    notebook.run("""
        tag, gain = None, 1
        def prepare():
            global tag
            tag = "ready"
        def work(n):
            return tag, n * gain
        with mp.Pool(2, prepare, maxtasksperchild=1) as pool, ProcessPoolExecutor(
                1, initializer=prepare, max_tasks_per_child=2) as executor:
            for gain in (2, 3):
                expected = [("ready", n * gain) for n in range(5)]
                assert pool.map(work, range(5), 1) == list(executor.map(work, range(5))) == expected
    """)


def test_definitions_that_a_lazy_iterable_brings(notebook):
    notebook.run("""
        class Item:
            def price(self): return RATE
        def items():
            yield Item()
            yield type("Made", (), {"price": lambda self: -RATE})()
        price = lambda item: item.price()
        with mp.Pool(1) as pool:
            for RATE in (1, 2):
                assert list(pool.imap(price, items())) == [RATE, -RATE]
    """)


@pytest.mark.cross_section
def test_queues_and_pipes_carry_definitions_in_every_direction(notebook):
    notebook.run("""
        def produce(pipe):
            class Local:
                def value(self): return BASE + 1
            pipe.send([Parcel(), Local(), lambda: BASE + 2])
        def consume(pipe, inbox, outbox):
            parcel, local, function = pipe.recv()
            outbox.put((parcel, parcel.value(), local.value(), function()))
            for job in iter(inbox.get, STOP):
                outbox.put(job())
        class Parcel:
            def value(self): return BASE
        BASE, STOP = 10, object()
        (near, far), inbox, outbox = mp.Pipe(), mp.Queue(), mp.Queue()
        consumer = mp.Process(target=consume, args=(far, inbox, outbox))
        consumer.start()
        run_process(produce, near)
        parcel, *values = outbox.get(timeout=20)
        assert type(parcel) is Parcel and values == [10, 11, 12]
    """)
    notebook.run("""
        BASE = 20
        def later(): return BASE
        inbox.put(later); inbox.put(lambda: "lambda"); inbox.put(STOP)
        assert [outbox.get(timeout=20) for _ in "ab"] == [20, "lambda"]
        consumer.join()
    """)


def test_shared_globals_reach_a_pool_that_is_already_running(notebook):
    notebook.run("""
        pool = mp.Pool(2)
        pool.map(abs, [1, 2])
        total, cells, results, (near, far), go = mp.Value("i"), mp.Array("d", 4), mp.Queue(), mp.Pipe(), mp.Event()
        manager = mp.Manager()
        seen = manager.dict()
        def work(n):
            go.wait()
            with total.get_lock():
                total.value += n
                far.send(n)
            cells[n] = seen[n] = n
            results.put(n)
        go.set()
        pool.map(work, range(4), 1)
        assert total.value == 6 and list(cells) == sorted(seen.values()) == [0, 1, 2, 3]
        assert sorted(results.get() for _ in range(4)) == sorted(near.recv() for _ in range(4))
        pool.terminate(); manager.shutdown()
    """)


def test_process_subclasses_and_scripts_without_a_guard(notebook):
    (notebook.folder / "job.py").write_text(
        "import multiprocessing as mp\nK = 3\n"
        "class Job(mp.Process):\n    def run(self): print('job', K)\n"
        "job = Job(); job.start(); job.join()\n"
        "with mp.Pool(1) as pool: print(pool.map(lambda n: n * K, [1, 2]))\n"
    )
    assert notebook.run("%run job.py").text == "job 3\n[3, 6]\n"


def test_hand_overs_from_several_threads(notebook):
    notebook.run("""
        from concurrent.futures import ThreadPoolExecutor
        TABLE = {n: n * n for n in range(100)}
        def user(k):
            with mp.Pool(1) as own:
                mine = own.apply(lambda: TABLE[k])
            return mine, [executor.submit(lambda n=n: TABLE[n] + k).result() for n in range(40)]
        with ProcessPoolExecutor(2) as executor, ThreadPoolExecutor(6) as threads:
            assert list(threads.map(user, range(6))) == [(k * k, [n * n + k for n in range(40)]) for k in range(6)]
    """)


def test_what_a_worker_saves_loads_in_the_notebook(notebook):
    notebook.run("""
        import pickle
        class Result:
            pass
        def save():
            global left_open
            left_open = open("result.pkl", "wb")
            pickle.dump([Result(), save], left_open)
        assert run_process(save) == 0
        result, function = pickle.load(open("result.pkl", "rb"))
        assert type(result) is Result and function is save
    """)


def test_pickling_outside_multiprocessing_is_unchanged(notebook):
    notebook.run("import pickle\ndef named(): pass\nin_worker(named)")
    assert notebook.value("pickle.dumps(named, 0)") == b"c__main__\nnamed\np0\n."
    assert notebook.attempt("pickle.dumps(lambda: 0)").error == "PicklingError"


def test_joblib_loky_and_n_jobs(kernel):
    kernel.run("""
        import joblib, loky, numpy as np
        from sklearn.linear_model import Ridge
        from sklearn.model_selection import cross_val_score
        K = 3
        def times(n): return n * K
        for backend in ("loky", "multiprocessing", "threading"):
            assert joblib.Parallel(2, backend=backend)(joblib.delayed(times)(n) for n in range(3)) == [0, 3, 6]
        executor = loky.get_reusable_executor(1)
        assert executor.submit(times, 2).result() == 6
        executor.shutdown()
        X = np.arange(40.0).reshape(20, 2)
        assert (cross_val_score(Ridge(), X, X[:, 0], n_jobs=2) == cross_val_score(Ridge(), X, X[:, 0])).all()
    """)


@pytest.mark.parametrize(
    "use",
    [
        "len(rows)",
        "list(rows)",
        "if rows: pass",
        "print(rows)",
        "rows == 1",
        "isinstance(rows, list)",
        "1 + rows",
    ],
)
def test_any_use_of_what_was_not_sent_explains_itself(notebook, use):
    notebook.run("rows = (n for n in range(3))")
    cell = notebook.value("len(In) - 1")
    out = notebook.attempt(f"def use():\n    {use}\nin_worker(use)")
    assert re.search(rf"`rows` \(from cell In\[{cell}\]\) holds a generator.*list", out.text), (
        out.text
    )


def test_only_the_part_that_cannot_go_fails_and_locks_arrive_unlocked(notebook):
    notebook.run("""
        import threading
        config = {"log": open("log", "w"), "rate": 2, "lock": threading.Lock()}
        config["lock"].acquire()
        assert in_worker(lambda: (config["rate"], config["lock"].locked())) == (2, False)
    """)
    out = notebook.attempt("in_worker(lambda: config['log'].write('x'))")
    assert "`config`" in out.text
    assert "TextIOWrapper" in out.text


def test_a_value_that_fails_to_load_fails_only_when_used(notebook):
    notebook.run("""
        class Fragile:
            def __init__(self): self.x = 1
            def __setstate__(self, state): raise KeyError("broken hinge")
        fragile = Fragile()
        def use(really): return fragile.x if really else "fine"
        assert in_worker(use, False) == "fine"
    """)
    assert re.search("`fragile`.*broken hinge", notebook.attempt("in_worker(use, True)").text)


def test_tensors_are_shared_only_where_the_user_or_the_library_shares_them(notebook):
    notebook.run("""
        import numpy as np, torch
        private, shared, passed = torch.zeros(100_000), torch.zeros(2).share_memory_(), torch.zeros(2)
        on_disk = np.memmap("map", "i4", "w+", shape=4)[1:]
        def bump(*arguments):
            for each in (private, shared, on_disk, *arguments):
                each += 1
        run_process(bump, passed)
        in_worker(lambda: (bump(), passed.add_(5)) and None)
        assert [each[0].item() for each in (private, shared, passed, on_disk)] == [0, 2, 1, 2]
    """)


def test_a_tensor_can_be_received_from_a_worker_that_has_finished(notebook):
    notebook.run("""
        import torch
        results = mp.Queue()
        child = mp.Process(target=lambda: results.put(torch.ones(2)))
        child.start()
        while results.empty():
            time.sleep(0.01)
        time.sleep(0.2)
        assert results.get().tolist() == [1, 1]
        child.join()
    """)


def test_each_epoch_of_a_loader_sees_the_notebook_as_it_is(notebook):
    notebook.run("""
        import torch
        class Data(torch.utils.data.Dataset):
            def __len__(self): return 2
            def __getitem__(self, n): return n + epoch
        loader = torch.utils.data.DataLoader(Data(), batch_size=2, num_workers=1)
        for epoch in (10, 20):
            assert [batch.tolist() for batch in loader] == [[epoch, epoch + 1]]
    """)


def test_functions_of_random_stay_the_workers_own(notebook):
    notebook.run("""
        from random import randint
        from numpy.random import rand
        draws = [in_worker(lambda: (randint(0, 2**60), rand())) for _ in range(3)]
        assert all(len(set(column)) == 3 for column in zip(*draws))
    """)


def test_an_explicit_fork_is_a_real_one(notebook):
    out = notebook.run("""
        class Reply: pass
        rows = (n for n in range(3))
        def first(_):
            print("forked")
            return next(rows), Reply()
        with mp.get_context("fork").Pool(1) as pool:
            [(row, reply)] = pool.map(first, [0])
        assert row == 0 and type(reply) is Reply
    """)
    assert out.text == "forked\n"


def test_a_small_view_goes_without_its_base_unless_both_are_reached(notebook):
    notebook.run("import numpy as np\nbig = np.zeros(1_000_000)\nhead = big[:2]")
    assert "MiB" not in notebook.run("xspawn.explain(lambda: head)").text
    notebook.run("assert in_worker(lambda: (head.fill(1), big[:3].tolist())[1]) == [1, 1, 0]")


def test_a_librarys_register_of_subclasses_hears_of_the_notebooks(notebook):
    (notebook.folder / "plugins.py").write_text(
        "known = {}\nclass Plugin:\n    def __init_subclass__(cls): known[cls.key] = cls\n"
    )
    notebook.run("""
        import plugins
        class Mine(plugins.Plugin):
            key = "mine"
        assert in_worker(lambda: plugins.known == {"mine": Mine})
    """)


def test_arrays_and_tensors_over_shared_memory_stay_shared(notebook):
    notebook.run("""
        import mmap, numpy as np, torch
        from multiprocessing import shared_memory
        segment = shared_memory.SharedMemory(create=True, size=4_000_000)
        raw, locked = mp.RawArray("d", 4), mp.Array("d", 4)
        views = [np.ndarray(500_000, buffer=segment.buf)[1000:1002], np.frombuffer(raw)[1:], np.ctypeslib.as_array(raw),
                 np.frombuffer(locked.get_obj()).reshape(2, 2).T[1], torch.zeros(2).share_memory_().numpy(),
                 torch.from_numpy(np.frombuffer(mp.RawArray("d", 2))), torch.zeros(3, 2).share_memory_()[:, 1].numpy()]
        moved = torch.zeros(1)
        mover = mp.get_context("spawn").Process(target=id, args=(moved,))
        mover.start(), mover.join()
        private = moved.numpy()
        def bump():
            for view in (*views, private):
                view[0] += 1
        in_worker(bump)
        run_process(lambda: in_worker(bump))
        assert [float(view[0]) for view in (*views, private)] == [2] * 7 + [0]
        nameless = np.frombuffer(mmap.mmap(-1, 8))
        del views; segment.unlink()
    """)
    assert "use RawArray" in notebook.attempt("in_worker(lambda: nameless.fill(1))").text
