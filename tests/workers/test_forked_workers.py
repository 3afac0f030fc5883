"""What a forked worker sees, and what it leaves alone. test_forks.py has when a start is a fork."""

import os
import re
from pathlib import Path

import psutil
import pytest

from conftest import with_both_kinds
from harness import wait_until
from workers.test_forks import KIND, ps

pytestmark = pytest.mark.chooses_workers

# Each is a cell before the pool, a cell after it, and what a task then gives.
CHANGES = {
    "an item": ("data = {'k': [1]}", "data['k'].append(2)", "data", {"k": [1, 2]}),
    "a global that is deleted to save memory": ("data = [1]", "del data", "data", [1]),
    "a deleted global that hid a built-in": ("sum = 1", "del sum", "sum([1, 2])", 3),
    "a deleted global whose later value had been sent": (
        "data = 1",
        "data = 2; pool.apply(lambda: data); del data",
        "'data' in globals()",
        False,
    ),
    "a deleted global that the fork never had": (
        "",
        "data = 1; pool.apply(lambda: data); del data",
        "'data' in globals()",
        False,
    ),
    "a class attribute": (
        "class A:\n    n = 1\n    gone = 0\na = A()",
        "A.n = 2; del A.gone",
        "a.n, hasattr(a, 'gone'), type(a) is A",
        (2, False, True),
    ),
    "a global of a held object's method": (
        "n = 1\nclass A:\n    def get(self): return n\nheld = [A()]; del A",
        "n = 2",
        "held[0].get()",
        2,
    ),
    "a closure's variable": (
        "def make():\n    n = 1\n    def put(x):\n        nonlocal n; n = x\n"
        "    return [lambda: n, put]\npair = make()",
        "pair[1](5)",
        "pair[0]()",
        5,
    ),
    "an alias of an inherited object": (
        "inner = []; outer = {'k': inner}",
        "later = [outer['k']]",
        "later[0] is outer['k'] is inner",
        True,
    ),
    "a value beside one that cannot be sent": (
        "state = {'n': 1, 'numbers': (n for n in 'ab')}",
        "state['n'] = 2",
        "state['n'], next(state['numbers'])",
        (2, "a"),
    ),
    "a new name for what cannot be sent": (
        "numbers = (n for n in 'ab')",
        "more = numbers",
        "next(more)",
        "a",
    ),
    "a subclass and an instance of an inherited class": (
        "def make():\n    class Local: pass\n    return Local()\nfirst = make()",
        "class Sub(type(first)): pass\nsecond = Sub()",
        "isinstance(second, type(first))",
        True,
    ),
    "one number of a large array": (
        "import numpy as np; big = np.ones(3_000_000)",
        "big[1_234_567] = 5",
        "float(big.sum())",
        3_000_004,
    ),
    "a large array, which another fork then shares": (
        "import numpy as np; big = np.ones(3_000_000)",
        "big[1_234_567] = 5; other = mp.Pool(1)",
        "float(big.sum())",
        3_000_004,
    ),
    "a column of a frame": (
        "import pandas as pd; frame = pd.DataFrame({'n': range(50_000)})",
        "frame.loc[7, 'n'] = -1",
        "int(frame.n.min())",
        -1,
    ),
    "a model's weights": (
        "import torch; model = torch.nn.Linear(2, 1)",
        "model.bias.data.fill_(3)",
        "model.bias.item()",
        3,
    ),
    "a setting inside a module": (
        "import json, decimal",
        "json.JSONEncoder.item_separator = ';'; decimal.getcontext().prec = 3",
        "json.JSONEncoder.item_separator, decimal.getcontext().prec",
        (";", 3),
    ),
    "shared memory": (
        "import mmap, numpy as np; cells = np.frombuffer(mmap.mmap(-1, 16)); cells[0] = 1",
        "cells[0] = 2; pool.apply(lambda: cells.__setitem__(1, cells[0] + 1))",
        "float(cells[1])",
        3,
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_live_pool_follows_the_notebook(kernel, change):
    before, after, expression, expected = CHANGES[change]
    kernel.run(before)
    kernel.run("pool = mp.Pool(1)")
    kernel.run(after)
    assert kernel.run(f"print(pool.apply(lambda: ({expression})) == {expected!r})").text == "True\n"
    assert "fork: a fork is safe" in ps(kernel)
    if change == "shared memory":
        assert kernel.value("float(cells[1])") == 3


def test_forks_share_the_notebooks_resource_tracker(kernel):
    out = kernel.run("""
        from multiprocessing import resource_tracker, shared_memory
        memory = shared_memory.SharedMemory(create=True, size=1)
        def attach(_=None):
            shared_memory.SharedMemory(memory.name).close()
            return os.fstat(resource_tracker.getfd()).st_ino
        with mp.Pool(1, maxtasksperchild=1) as pool: pipes = pool.map(attach, range(3), 1)
        pipes.append(attach())
        memory.unlink()
    """)
    assert (kernel.value("len(set(pipes))"), out.without_hints) == (1, "")


def test_what_is_unchanged_is_never_pickled_or_overwritten(kernel):
    kernel.run("""
        import numpy as np, pandas as pd
        class Loud:
            def __reduce__(self): raise SystemExit("pickled")
        loud, seen, big = Loud(), [], np.ones(3_000_000)
        frame = pd.DataFrame({"n": [1, 2]})
        def work(n):
            seen.append(type(loud))
            big[0] += 1
            frame.attrs["count"] = frame.attrs.get("count", 0) + 1
            return len(seen), float(big[0]), frame.attrs["count"]
        pool = mp.Pool(1)
    """)
    for count in (1, 2, 3):
        kernel.run("frame['n'].sum(), big.sum(), frame.index.is_unique")
        assert kernel.value("pool.map(work, [0])") == [(count, count + 1, count)]
    kernel.run("pool.terminate()")


def test_results_come_back_as_the_notebooks_classes(kernel):
    kernel.run("""
        def make():
            class Local: pass
            return {"deep": [[Local()]]}
        held, MISSING, results = make(), object(), mp.SimpleQueue()
        class Old: pass
        old = Old()
        class Old: pass
        def send(): results.put(eval("held['deep'][0][0], MISSING, old, Old(), lambda: 7"))
        run_process(send)
        local, missing, first, second, function = results.get()
        assert type(local) is type(held["deep"][0][0]) and missing is MISSING
        assert (type(first), type(second), function()) == (type(old), Old, 7)
    """)


def test_replacements_see_what_the_first_workers_saw(start_kernel, fake_cuda):
    kernel = start_kernel(env=fake_cuda)
    kernel.run("""
        import ctypes
        numbers = (n for n in range(10))
        def draw(_): return next(numbers) + ctypes.CDLL("libcuda.so.1").cuInit(0), os.getppid()
        pool = mp.Pool(1, maxtasksperchild=1)
    """)
    kernel.run("next(numbers); ctypes.CDLL('libcuda.so.1').cuInit(0)")
    assert kernel.value("pool.map(draw, range(3), 1)") == [(0, kernel.pid)] * 3
    assert kernel.attempt("pool.apply(os._exit, (3,))").error == "WorkerLost"
    assert kernel.value("pool.apply(draw, (0,))") == (0, kernel.pid)


def test_a_fork_makes_locks_although_another_thread_was_using_the_resource_tracker(kernel):
    code = """
        import threading
        from multiprocessing.resource_tracker import _resource_tracker as tracker
        is_held, has_forked = threading.Event(), threading.Event()
        def hold():
            with tracker._lock: is_held.set(); has_forked.wait()
        os.register_at_fork(
            before=lambda: (threading.Thread(target=hold).start(), is_held.wait()),
            after_in_parent=has_forked.set,
        )
        assert run_process(mp.Lock) == 0
    """
    kernel.run(code, within=30)


def frozen_forks(kernel):
    return [int(pid) for pid in re.findall(r"(\d+) +frozen fork", ps(kernel))]


@pytest.mark.parametrize(
    "end", ["pool.terminate()", "pool.close(); pool.join()", "del pool", "executor.shutdown()"]
)
def test_a_frozen_fork_ends_with_its_pool(kernel, end):
    is_pool = end.count("pool")
    kernel.run(
        "pool = mp.Pool(1)" if is_pool else "(executor := ProcessPoolExecutor(1)).submit(id, 1);"
    )
    [pid] = frozen_forks(kernel)
    kernel.run(end)
    wait_until(lambda: not psutil.pid_exists(pid))


def test_a_pool_outlives_its_frozen_fork(kernel):
    kernel.run("n, data = 1, []\npool = mp.Pool(1, maxtasksperchild=1)")
    psutil.Process(*frozen_forks(kernel)).kill()
    out = kernel.run("n = 2\nprint(pool.map(lambda _: n + len(data), range(3), 1))")
    assert "[2, 2, 2]" in out.text and out.text.count("frozen fork") == 1


def test_each_fork_has_its_own_offset_and_writes_no_buffer_twice(either):
    either.run("""
        open("lines.txt", "w").write("".join(f"{n}\\n" for n in range(5000)))
        lines, log = open("lines.txt"), open("log.txt", "w")
        lines.readline(); log.write("header\\n")
        def read():
            print(len(lines.readlines()), file=log)
        assert [run_process(read), run_process(read), len(lines.readlines())] == [0, 0, 4999]
        log.close()
    """)
    assert (either.folder / "log.txt").read_text() == "header\n4999\n4999\n"


@pytest.mark.parametrize("opening", ["open('data', 'w+')", "tempfile.TemporaryFile('w+')"])
def test_forks_share_the_offset_of_a_file_that_they_write_and_not_of_one_that_they_read(
    notebook, opening
):
    notebook.run(f"""
        import tempfile
        fork = mp.get_context("fork")
        file, barrier = {opening}, fork.Barrier(2)
        def write(n): print(n, file=file, flush=True)
        def read_at(position):
            file.seek(position); barrier.wait()
            return file.read(6)
        def read_on(_):
            barrier.wait()
            return len(file.readlines())
        print("first", file=file)
        with fork.Pool(2) as pool: pool.map(write, range(10_000, 14_000))
        print("last", file=file); file.seek(0)
        lines = file.read().split()
        assert (lines[0], lines[-1]) == ("first", "last")
        assert sorted(map(int, lines[1:-1])) == list(range(10_000, 14_000))
        file.seek(0)
        with fork.Pool(2) as pool:
            assert pool.map(read_at, [12_000, 18_000], 1) == [lines[2000] + "\\n", lines[3000] + "\\n"]
        with fork.Pool(2) as pool:
            assert pool.map(read_on, range(2), 1) == [4002, 4002]
        assert file.readline() == "first\\n"
    """)


@pytest.mark.parametrize("mode", ["w", "wb", "w+"])
def test_forks_leave_alone_a_file_that_a_thread_is_writing(start_kernel, mode):
    kernel = start_kernel()
    kernel.run(f"""
        import itertools, threading, time
        log, done = open("log.txt", {mode!r}), threading.Event()
        def write():
            for number in itertools.count():
                line = f"{{number}}\\n"
                log.write(line.encode() if "b" in log.mode else line)
                if number % 3 == 0:
                    log.flush()
                if done.is_set():
                    return
        writer = threading.Thread(target=write)
        writer.start()
        codes = []
        for _ in range(20):
            worker = mp.get_context("fork").Process(target=int, daemon=True)
            worker.start()
            worker.join(5)
            codes.append(worker.exitcode)
            if codes[-1] is None: break
        done.set(), writer.join(), log.close()
    """)
    assert kernel.value("codes") == [0] * 20
    lines = (kernel.folder / "log.txt").read_text().split()
    assert lines == [str(number) for number in range(len(lines))]


def test_a_fork_finalizes_nothing_of_the_notebooks(kernel):
    kernel.run("""
        import atexit, tempfile
        atexit.register(print, "the notebook's handler")
        folder = tempfile.TemporaryDirectory()
        pool = mp.Pool(1)
    """)
    out = kernel.run("""
        kept, folder = folder, None
        pool.apply(lambda: (folder, atexit.register(print, "a worker's handler") and None))
        pool.close(); pool.join()
        assert os.path.isdir(kept.name)
    """)
    assert out.text == "a worker's handler\n"


def test_forks_have_their_own_streams_unless_those_were_seeded(kernel):
    (kernel.folder / "dice.py").write_text(
        "import random, numpy\n"
        "plain, fixed, modern = random.Random(), random.Random(1), numpy.random.default_rng()\n"
    )
    kernel.run("""
        import dice, random, numpy as np, torch
        own = random.Random()
        def draw():
            return [random.random(), np.random.rand(), torch.rand(1).item(), dice.plain.random(),
                    dice.modern.random(), dice.fixed.random(), own.random()]
        def agree(): return [a == b for a, b in zip(in_worker(draw), in_worker(draw))]
        draw()
    """)
    assert kernel.value("agree()") == [False] * 5 + [True] * 2
    kernel.run("np.random.seed(1); torch.manual_seed(1); dice.plain.seed(1)")
    assert kernel.value("agree()") == [False, True, True, True, False, True, True]


@with_both_kinds
def test_redirections_catch_the_output_of_a_calls_workers(either):
    either.run("""
        import contextlib, io
        def talk(word="noise"):
            print(word); print(word.upper(), file=sys.stderr)
        with contextlib.redirect_stdout(io.StringIO()):
            pool = mp.Pool(1)
    """)
    for call in (
        "pool.apply(talk)",
        "run_process(talk)",
        "ProcessPoolExecutor(1).submit(talk).result()",
    ):
        out = either.run(f"""
            with contextlib.redirect_stdout(io.StringIO()) as caught:
                {call}
                text = caught.getvalue()
        """)
        assert (out.text, either.value("text")) == ("NOISE\n", "noise\n")
    assert either.run("pool.apply(talk, ['heard'])").text == "heard\nHEARD\n"
    out = either.run("%%capture caught\npool.apply(talk); code = run_process(display, [1, 2])")
    assert out.text == ""
    assert either.value("caught.stdout, caught.stderr, [o.data for o in caught.outputs]") == (
        "noise\n",
        "NOISE\n",
        [{"text/plain": "[1, 2]"}],
    )
    either.run("with open('out', 'w') as file, contextlib.redirect_stdout(file): pool.apply(talk)")
    assert (either.folder / "out").read_text() == "noise\n"


def test_a_global_that_is_sent_again_still_shares_an_object_with_an_inherited_one(kernel):
    kernel.run("shared = [1]\npool = mp.Pool(1)\nholder = [shared]")
    for count in range(3):
        kernel.run(f"holder.append({count})")
        assert kernel.value("pool.apply(lambda: (holder[0] is shared, holder[-1]))") == (
            True,
            count,
        )


def test_redirections_that_end_during_a_delivery_lose_nothing(kernel):
    out = kernel.run("""
        import contextlib, glob, io
        from xspawn._base import roles
        from xspawn._workers import redirects
        redirects._SECONDS_BETWEEN_DELIVERIES = 0
        sys.setswitchinterval(1e-6)
        with mp.Pool(1) as pool:
            for number in range(300):
                with contextlib.redirect_stdout(io.StringIO()) as caught:
                    pool.apply(print, [number])
                assert caught.getvalue() == f"{number}\\n"
        spools = os.path.join(roles.current.workspace["folder"], "spool-*")
    """)
    assert out.text == ""
    wait_until(lambda: kernel.value("glob.glob(spools)") == [])


def test_a_log_handlers_lines_are_labelled_in_forks(either):
    out = either.run("""
        import logging
        logging.basicConfig(format="%(message)s")
        barrier = mp.Barrier(2)
        def log(_): barrier.wait(); logging.warning("logged"); barrier.wait()
        with mp.Pool(2) as pool: pool.map(log, range(2))
    """)
    assert sorted(out.text.splitlines()) == ["[worker 1] logged", "[worker 2] logged"]


def test_an_executor_breaks_although_large_tasks_fill_its_pipe(notebook):
    notebook.run("""
        def die(load): time.sleep(0.2); os._exit(1)
        with ProcessPoolExecutor(2) as pool:
            futures = [pool.submit(die, bytes(100_000)) for _ in range(10)]
        assert {type(each.exception()).__name__ for each in futures} == {"BrokenProcessPool"}
    """)


def test_comparing_plain_data_with_a_pools_copy_leaves_its_pages_shared(kernel):
    kernel.run("""
        rows = [{"id": n, "path": f"{n}.jpg"} for n in range(500_000)]  # About 130 MiB.
        def first(): return rows[0]["id"]
        pool = mp.Pool(1)
        assert pool.apply(first) == 0
    """)
    (frozen,) = frozen_forks(kernel)
    assert psutil.Process(frozen).memory_full_info().uss < 40 * 2**20


def test_a_pause_after_a_fork_changes_neither_the_kind_of_worker_nor_what_it_sees(kernel):
    kernel.run(KIND + "rows = [[n] for n in range(500_000)]\nin_worker(abs, 1)")
    huge_pages = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    can_merge = huge_pages.exists() and "[never]" not in huge_pages.read_text()
    if can_merge and tuple(map(int, os.uname().release.split(".")[:2])) >= (6, 1):
        usage = Path(f"/proc/{kernel.pid}/smaps_rollup")
        wait_until(lambda: int(re.search(r"AnonHugePages: +(\d+)", usage.read_text())[1]) > 20_000)
    kernel.run(
        "def last(): return rows[-1][0]\npool = mp.Pool(1)\nassert pool.apply(last) == 499_999"
    )
    assert kernel.value("kind_and(last)") == ("fork", 499_999)
    kernel.run("rows[-1][0] = 7\nassert pool.apply(last) == 7")


def test_an_executor_keeps_the_order_of_small_and_large_tasks(notebook):
    notebook.run("""
        seen = []
        def note(n, load): seen.append(n); return list(seen)
        with ProcessPoolExecutor(1) as pool:
            futures = [pool.submit(note, n, bytes(100_000 * (n % 20 == 10))) for n in range(60)]
        assert futures[-1].result() == list(range(60))
    """)


def test_a_live_fork_gets_a_change_of_a_masked_arrays_mask(kernel):
    kernel.run("""
        import numpy as np
        values = np.ma.array([1.0, 2.0, 3.0], mask=[0, 0, 0])
        total = lambda: float(values.sum())
        pool = mp.get_context("fork").Pool(1)
    """)
    kernel.run("values[1] = np.ma.masked")
    assert kernel.value("pool.apply(total)") == 4
