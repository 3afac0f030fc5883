"""Workers that are forks: when a start is one. test_forked_workers.py has what they then see."""

import re
import subprocess

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.chooses_workers]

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


@pytest.mark.extension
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
