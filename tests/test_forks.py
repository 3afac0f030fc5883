"""Workers that are forks: when a start is one, and that it keeps the promise."""

import re
import subprocess

import psutil
import pytest

from conftest import with_both_kinds
from harness import wait_until

KIND = """
os.register_at_fork(after_in_child=lambda: os.environ.update(FORKED="1"))
def kind():
    return "fork" if "FORKED" in os.environ else "clean"
def kind_and(function):
    return in_worker(lambda: (kind(), function()))
"""
OPENMP = """
#include <omp.h>
int total(void) {
    int sum = 0;
    #pragma omp parallel num_threads(3) reduction(+ : sum)
    sum += 14;
    return sum;
}
"""
SERVER = """
import socket, threading
server = socket.create_server(("127.0.0.1", 0))
accepted = []
def serve():
    while True: accepted.append(server.accept()[0])
threading.Thread(target=serve, daemon=True).start()
"""
SQLITE = """
import sqlite3
db = sqlite3.connect({!r})
db.execute("create table t as select 42 as n"); db.commit()
def answer(): return db.execute("select n from t").fetchone()[0]
"""
# For each: a cell that defines `answer`, and why a worker is then clean, or None for a fork.
HAZARDS = {
    "nothing": ("def answer(): return 42", None),
    "a named map in the background": (
        "job = xspawn.map(time.sleep, [600], name='long', wait=False)\ndef answer(): return 42",
        None,
    ),
    "CUDA loaded": (
        "import ctypes; ctypes.CDLL('libcuda.so.1')\n"
        "def answer(): return 42 + ctypes.CDLL('libcuda.so.1').cuInit(0)",
        None,
    ),
    "CUDA initialised": (
        "import ctypes\ndef answer(): return 42 + ctypes.CDLL('libcuda.so.1').cuInit(0)\nanswer()",
        "CUDA is initialised",
    ),
    "GNU OpenMP": (
        "import ctypes\ndef answer(): return ctypes.CDLL(GNU_OPENMP).total()\nanswer()",
        "native threads",
    ),
    "LLVM OpenMP": (
        "import torch; torch.set_num_threads(2)\n"
        "def answer(): return int(torch.ones(42, 100_000).relu().sum() // 100_000)\nanswer()",
        "native threads",
    ),
    "OpenBLAS's own pool": (
        "import ctypes; blas = ctypes.CDLL(OPENBLAS); blas.openblas_set_num_threads(3)\n"
        "def answer():\n"
        "    ones, one = (ctypes.c_double * 420_000)(*[1] * 420_000), ctypes.c_double(1)\n"
        "    blas.cblas_daxpy(420_000, one, ones, 1, (sums := type(ones)()), 1)\n"
        "    return int(sum(sums)) // 10_000\n"
        "answer()",
        None,
    ),
    "a busy thread": (
        "import threading\ndef answer(): return 42\ndef spin():\n    while True: pass\n"
        "threading.Thread(target=spin, name='spinner', daemon=True).start()",
        "the thread 'spinner' is computing",
    ),
    "a waiting thread": (
        "import threading, tqdm\ndef answer(): return 42\nbar = tqdm.tqdm(total=1)\n"
        "threading.Thread(target=time.sleep, args=(99,), daemon=True).start()",
        None,
    ),
    "MPI": ("from mpi4py import MPI\ndef answer(): return 42", "MPI is initialised"),
    "a process group": (
        "import torch.distributed as dist\ndef answer(): return 42 + dist.is_initialized()\n"
        "dist.init_process_group('gloo', 'file://' + os.path.abspath('store'), rank=0, world_size=1)",
        "process group",
    ),
    "an idle server": (SERVER + "def answer(): return 42", None),
    "a connection": (
        SERVER + "client = socket.create_connection(server.getsockname())\ndef answer(): return 42",
        r"a connection to 127\.0\.0\.1:\d+ is open",
    ),
    "a connection that its server has closed": (
        SERVER + "client = socket.create_connection(server.getsockname())\n"
        "while not accepted: time.sleep(0.01)\n"
        "accepted[0].close(); client.recv(1)\ndef answer(): return 42",
        None,
    ),
    "a manager's proxy": (
        "shared = mp.Manager().dict(n=42); shared['n']\ndef answer(): return shared['n']",
        None,
    ),
    "sqlite in a file": (SQLITE.format("data.db"), r"the database \S+data.db is open"),
    "sqlite in a new file": (
        "import sqlite3; db = sqlite3.connect('new.db')\n"
        "def answer(): return db.execute('select 42').fetchone()[0]",
        r"the database \S+new.db is open",
    ),
    "a temporary file": (
        "import tempfile; file = tempfile.NamedTemporaryFile()\ndef answer(): return 42",
        None,
    ),
    "sqlite in memory": (SQLITE.format(":memory:"), None),
    "sqlite that has been closed": (
        SQLITE.format("data.db") + "db.close()\ndef answer(): return 42",
        None,
    ),
    "polars": (
        "import polars as pl\n"
        "def answer(): return pl.DataFrame({'n': [21, 21], 'k': 0}).group_by('k').sum()['n'][0]\n"
        "answer()",
        "native threads",
    ),
    "JAX imported": ("import jax.numpy as jnp\ndef answer(): return int(jnp.ones(42).sum())", None),
    "JAX": (
        "import jax.numpy as jnp\ndef answer(): return int(jnp.ones(42).sum())\nanswer()",
        "native threads",
    ),
}
ELSEWHERE = {
    "polars": pytest.mark.libraries,
    "JAX imported": pytest.mark.science,
    "JAX": pytest.mark.science,
}


@pytest.fixture(scope="session")
def native_libraries(tmp_path_factory):
    """A cell that names GNU's OpenMP, which conda's environment replaces, and pip's OpenBLAS."""
    library = tmp_path_factory.mktemp("openmp") / "total.so"
    subprocess.run(
        ["/usr/bin/gcc", "-shared", "-fPIC", "-fopenmp", "-xc", "-", "-o", library],
        input=OPENMP,
        text=True,
        check=True,
        env={"PATH": "/usr/bin"},
    )
    return f"""
GNU_OPENMP = {str(library)!r}
OPENBLAS = os.path.join(sys.prefix, "../pthreads/lib/libopenblas.so.0")
"""


@pytest.mark.parametrize(
    "hazard", [pytest.param(name, marks=ELSEWHERE.get(name, ())) for name in HAZARDS]
)
def test_each_hazard_gives_its_kind_of_worker(start_kernel, fake_cuda, native_libraries, hazard):
    cell, why_clean = HAZARDS[hazard]
    kernel = start_kernel(env=fake_cuda)
    kernel.run(KIND + native_libraries)
    kernel.run(cell)
    out = kernel.run("print(kind_and(answer))")
    assert out.text == f"{('clean' if why_clean else 'fork', 42)}\n"
    kernel.run("pool = mp.Pool(1)")
    assert re.search(f"clean: .*{why_clean}" if why_clean else "fork: a fork is safe", ps(kernel))
    told = kernel.run("xspawn.explain(answer)").text
    assert re.search(f"a clean one, since .*{why_clean}" if why_clean else "is a fork", told)


def ps(kernel):
    return kernel.run("%xspawn ps").text


@pytest.mark.parametrize(
    "call",
    [
        "with mp.Pool(2) as pool: found = pool.map(first, range(4))",
        "with ProcessPoolExecutor(2) as pool: found = list(pool.map(first, range(4)))",
    ],
    ids=["pool", "executor"],
)
def test_an_unrelated_database_costs_a_task_no_global(kernel, call):
    kernel.run(KIND + SQLITE.format("data.db"))
    kernel.run("import hashlib\nsalt = hashlib.md5(b'a')\ndef first(_): return salt.name, kind()")
    out = kernel.run(call)
    assert re.fullmatch(
        r"xspawn: `salt` \(.*\) cannot be sent, so this start is a fork.*\n", out.text
    )
    assert kernel.value("found") == [("md5", "fork")] * 4
    kernel.run("%xspawn config last_resort 0")
    assert kernel.attempt(call).error == "NotSent"


def test_threads_from_before_the_extension_count(start_kernel):
    kernel = start_kernel("import os", name="python3")
    kernel.run(HAZARDS["LLVM OpenMP"][0])
    kernel.run("%load_ext xspawn\nimport multiprocessing as mp\npool = mp.Pool(1)")
    assert kernel.value("pool.apply(answer)") == 42
    assert "native threads" in ps(kernel)


def test_choices_and_the_option(either):
    either.run(KIND)
    assert either.value("in_worker(kind), mp.get_start_method()") == ("fork", "spawn")
    assert either.value("mp.get_context('spawn').Pool(1).apply(kind)") == "clean"
    assert either.value("xspawn.launch(kind, nprocs=1)") == ["clean"]
    either.run("from joblib import Parallel, delayed")
    assert either.value("Parallel(2)([delayed(kind)()] * 2)") == ["fork"] * 2
    either.run("%xspawn config fork 0\npool = mp.Pool(1)")
    assert either.value("pool.apply(kind)") == "clean"
    assert "the option fork is off" in ps(either)
    assert either.value("mp.get_context('fork').Pool(1).apply(kind)") == "fork"
    either.run("%xspawn config fork 1\nmp.set_start_method('spawn')")
    assert either.value("in_worker(kind)") == "clean"


def test_a_forks_workers_follow_the_rule_too(kernel):
    kernel.run("""
        numbers = (n for n in range(5, 9))
        class Point:
            x = 0
        def inner():
            point = Point(); point.x = next(numbers)
            return point
        def outer():
            with mp.get_context("spawn").Pool(1) as pool:
                return in_worker(inner), pool.apply(Point)
        with ProcessPoolExecutor(1) as executor:
            forked, clean = executor.submit(outer).result()
        assert (type(forked), forked.x, type(clean)) == (Point, 5, Point)
    """)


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


def test_a_log_handlers_lines_are_labelled_in_forks(either):
    out = either.run("""
        import logging
        logging.basicConfig(format="%(message)s")
        barrier = mp.Barrier(2)
        def log(_): barrier.wait(); logging.warning("logged"); barrier.wait()
        with mp.Pool(2) as pool: pool.map(log, range(2))
    """)
    assert sorted(out.text.splitlines()) == ["[worker 1] logged", "[worker 2] logged"]


def templates(kernel):
    return ps(kernel).count(" template ")


def test_a_template_is_made_only_when_clean_workers_are_likely(start_kernel):
    kernel = start_kernel(env={"OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "2"})
    kernel.run("import torch\nin_worker(abs, 1)")
    assert templates(kernel) == 0
    kernel.run("torch.ones(42, 100_000).relu();")
    assert templates(kernel) > 0


def test_the_saved_notebook_shows_that_spawn_is_to_come(start_kernel, tmp_path):
    saved = tmp_path / "saved.ipynb"
    saved.write_text('{"cells": [{"cell_type": "code", "source": ["mp.spawn(train)"]}]}')
    kernel = start_kernel("", env={"JPY_SESSION_NAME": str(saved)})
    kernel.run("import numpy")
    assert templates(kernel) == 1


def test_no_thread_of_ours_calls_a_patched_sleep(kernel):
    kernel.run("""
        from unittest import mock
        in_worker(abs, 1)
        sleep = time.sleep
        with mock.patch("time.sleep") as patched, mp.Pool(1) as pool:
            sleep(1.5)
            assert pool.apply(lambda: time.sleep(100) and 1) == 1
        assert patched.call_count < 5
    """)
