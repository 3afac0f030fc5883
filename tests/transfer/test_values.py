"""Values that plain pickle refuses, as globals and as arguments."""

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.clean_workers]

# Gives what a function of one value returns: in a pool that finds it as a global, and as the
# argument of a process that may not fork.
BOTH_WAYS = """
def both_ways(use):
    results = mp.get_context("spawn").SimpleQueue()
    child = mp.get_context("spawn").Process(target=lambda v: results.put(use(v)), args=(value,))
    child.start()
    child.join()
    assert child.exitcode == 0
    return [results.get(), in_worker(lambda: use(value))]
"""
needs_libraries = pytest.mark.libraries

# What makes `value`, an expression of `v`, and what that gives.
VALUES = {
    "text": (
        "open('a', 'w').write('1\\n2\\n3\\n'); value = open('a'); value.readline()",
        "v.read()",
        "2\n3\n",
    ),
    "csv": (
        "open('a', 'wb').write(b'1\\r\\n'); value = open('a', newline='')",
        "v.read()",
        "1\r\n",
    ),
    "bytes, after a change of folder": (
        "open('a', 'w').write('123'); value = open('a', 'rb'); value.read(1); os.chdir('/')",
        "v.read()",
        b"23",
    ),
    "closed": ("with open('a', 'w') as value: pass", "v.closed", True),
    "gzip": (
        "import gzip; open('a', 'wb').write(gzip.compress(b'abc')); value = gzip.open('a', 'rt')",
        "v.read()",
        "abc",
    ),
    "zip": (
        "import zipfile\nwith zipfile.ZipFile('a', 'w') as z: z.writestr('x', 'y')\n"
        "value = zipfile.ZipFile('a')",
        "v.read('x')",
        b"y",
    ),
    "npz": (
        "import numpy as np; np.savez('a', x=[7]); value = np.load('a.npz')",
        "int(v['x'][0])",
        7,
    ),
    "sqlite": (
        "import sqlite3; value = sqlite3.connect('a'); value.row_factory = sqlite3.Row\n"
        "value.executescript('create table t(x); insert into t values (7)')",
        "v.execute('select x from t').fetchone()['x']",
        7,
    ),
    "temporary": (
        "import tempfile; value = tempfile.NamedTemporaryFile('w+'); value.write('abc')",
        "open(v.name).read()",
        "abc",
    ),
    "keys and a lock": ("value = {1: 2}.keys(), __import__('threading').Lock()", "[*v[0]]", [1]),
    "delegating": (
        "class Wrapper:\n def __getattr__(self, name): return getattr(self.inner, name)\n"
        "value = Wrapper(); value.inner = 'abc'",
        "v.upper()",
        "ABC",
    ),
    "chain": (
        "value = None\nfor n in range(300_000): value = {'next': value, 'n': n}",
        "v['next']['next']['n']",
        299_997,
    ),
    "native library": (
        "import ctypes; value = ctypes.CDLL('libm.so.6')\n"
        "value.cos.argtypes, value.cos.restype = [ctypes.c_double], ctypes.c_double",
        "v.cos(0)",
        1,
    ),
    "made module": (
        "value = type(os)('made'); exec('K = 2\\ndef f(): return K', vars(value)); value.K = 3",
        "(v.f(), v.K)",
        (3, 3),
    ),
    "made module that is imported": (
        "value = type(os)('made'); exec('class A: n = 4', vars(value)); sys.modules['made'] = value",
        "(__import__('made') is v, v.A.n)",
        (True, 4),
    ),
    "module from a file": (
        "import importlib.util as u; os.mkdir('d'); open('d/x.py', 'w').write('def f(): return 5')\n"
        "spec = u.spec_from_file_location('far', 'd/x.py'); value = u.module_from_spec(spec)\n"
        "spec.loader.exec_module(value)",
        "v.f()",
        5,
    ),
    "a library's own": (
        "from scipy.special import expit; from mpmath import mp as context\nvalue = expit, context",
        "(float(v[0](0)), v[1] is __import__('mpmath').mp)",
        (0.5, True),
    ),
    "weight_norm": (
        "import torch; from torch.nn.utils import parametrizations, weight_norm\n"
        "value = [norm(torch.nn.Linear(1, 1)) for norm in (weight_norm, parametrizations.weight_norm)]",
        "[len(each(torch.ones(1))) for each in v]",
        [1, 1],
    ),
    "custom_op": (
        "import torch\n@torch.library.custom_op('ours::twice', mutates_args=())\n"
        "def value(x: torch.Tensor) -> torch.Tensor: return 2 * x\n"
        "value.register_autograd(lambda _, grad: 7 * grad)",
        "(v(x := torch.ones(1, requires_grad=True)).backward(), x.grad.item(),"
        " torch.ops.ours.twice(x).item())",
        (None, 7, 2),
    ),
    "jitclass": (
        "import numba\n@numba.experimental.jitclass([('n', numba.int64)])\nclass Counter:\n"
        " def __init__(self, n): self.n = n + 1\n def twice(self): return 2 * self.n\n"
        "value = Counter, Counter(1)",
        "(v[0](2).twice(), v[1].twice())",
        (6, 4),
    ),
    "mapped classes that have been used": (
        "import sqlalchemy as sa; from sqlalchemy.orm import *\n"
        "class Base(DeclarativeBase): pass\n"
        "class Town(Base):\n __tablename__ = 't'; id = mapped_column(sa.Integer, primary_key=True)\n"
        " people = relationship('Person', backref='town')\n"
        "class Person(Base):\n __tablename__ = 'p'; id = mapped_column(sa.Integer, primary_key=True)\n"
        " home = mapped_column(sa.ForeignKey('t.id'))\n"
        "value = sa.create_engine('sqlite:///a'); Base.metadata.create_all(value)\n"
        "with Session(value) as s:\n s.add(Town(id=7, people=[Person()])); s.commit()\n"
        " s.scalars(sa.select(Town).join(Person)).one().people",
        "((s := Session(v)).scalars(sa.select(Town).join(Person)).one().people[0].home,"
        " s.get(Person, 1).town.id, Town(id=3, people=[Person()]).people[0].town.id)",
        (7, 7, 3),
    ),
    "lmdb": (
        "import lmdb; value = lmdb.open('a')\nwith value.begin(write=True) as t: t.put(b'k', b'v')",
        "v.begin().get(b'k')",
        b"v",
    ),
    "parquet": (
        "import pyarrow as pa, pyarrow.parquet as pq; pq.write_table(pa.table({'x': [7]}), 'a')\n"
        "value = pq.ParquetFile('a')",
        "v.read().to_pydict()",
        {"x": [7]},
    ),
    "h5py": ("import h5py; f = h5py.File('a', 'w'); f['x'] = [7]; value = f['x']", "int(v[0])", 7),
}
RARE = {"mapped classes that have been used", "lmdb", "parquet", "h5py", "jitclass", "custom_op"}


def marks_for(name):
    if name == "parquet":
        return [needs_libraries, pytest.mark.mainstream]
    return [needs_libraries] if name in RARE else []


@pytest.mark.parametrize("name", [pytest.param(name, marks=marks_for(name)) for name in VALUES])
def test_a_value_goes_as_a_global_and_as_an_argument(kernel, name):
    make, use, expected = VALUES[name]
    kernel.run(BOTH_WAYS + make)
    assert "xspawn:" not in kernel.run(f"seen = both_ways(lambda v: {use})").text
    assert kernel.value("seen") == [expected] * 2


def test_workers_add_to_a_file_that_is_open_for_appending(notebook):
    notebook.run("""
        log = open("log", "a")
        log.write("0")
        for n in "12":
            in_worker(lambda: print(n, end="", file=log, flush=True))
        assert open("log").read() == "012"
    """)


@needs_libraries
def test_a_loggers_file_sink_is_opened_again(kernel):
    kernel.run("from loguru import logger\nlogger.add('log', format='{message}')")
    kernel.run("in_worker(lambda: logger.info('worker'))\nassert open('log').read() == 'worker\\n'")


@pytest.mark.parametrize(
    ("make", "why"),
    [
        ("open('a', 'w')", "open for writing"),
        ("c = sqlite3.connect('a'); c.execute('begin'); value = c", "open transaction"),
    ],
)
def test_what_would_lose_data_is_a_stand_in_that_says_why(notebook, make, why):
    notebook.run(f"import sqlite3\nvalue = {make}")
    out = notebook.attempt("in_worker(lambda: value.close())")
    assert out.error == "NotSent" and why in out.text and "`value`" in out.text


STARTS = {
    "process": "(p := context.Process(target=take, args=(numbers,))).start(); p.join()",
    "pool": "with context.Pool(2, take, (numbers,)) as p: p.map(abs, range(9))",
    "executor": "with ProcessPoolExecutor(1, context.get_context(), take, (numbers,)) as p:\n"
    "    assert p.submit(abs, -1).result() == 1",
    "global": "(p := context.Process(target=lambda: take(numbers))).start(); p.join()",
}
TAKE = "numbers = (n for n in [41])\ndef take(given): print('took', next(given))\ncontext = mp\n"


@pytest.mark.parametrize("start", STARTS)
def test_the_last_resort_is_a_fork_that_is_said_once(kernel, start):
    kernel.run(TAKE)
    text = kernel.run(STARTS[start]).text
    assert "took 41" in text
    assert text.count("`numbers` (a generator) cannot be sent, so this start is a fork") == 1


@pytest.mark.parametrize(
    "choice",
    [
        "context = mp.get_context('spawn')",
        "mp.set_start_method('spawn')",
        "%xspawn config last_resort 0",
    ],
)
def test_there_is_no_last_resort_against_a_choice(kernel, choice):
    kernel.run(TAKE + choice)
    text = kernel.run(STARTS["process"]).text
    assert "is a fork" not in text and "took 41" not in text
    assert "argument `numbers` holds a generator" in text and "Turn it into a list" in text


def test_a_global_does_not_fork_a_kernel_whose_thread_pool_has_run(kernel):
    kernel.run(TAKE + "import torch; torch.set_num_threads(2); torch.ones(10**6).exp();")
    text = kernel.run(STARTS["global"]).text
    assert "is a fork" not in text and "`numbers`" in text


def test_an_argument_and_a_global_stay_one_object(notebook):
    notebook.run("""
        shared = [[n] for n in range(5000)]
        def check(given, item): assert given is shared and item is shared[7]
        assert [run_process(check, shared, shared[7]) for _ in range(2)] == [0, 0]
    """)


def test_a_pipe_that_the_parent_drops_is_closed(notebook):
    notebook.run("""
        reader, writer = mp.Pipe(False)
        mp.Process(target=lambda end: None, args=(writer,)).start()
        del writer
        assert reader.poll(20)
    """)


def test_libraries_take_the_kernel_for_a_notebooks(notebook):
    assert notebook.value(
        "type(get_ipython()).__module__.startswith('ipykernel.'), 'ipykernel' in sys.modules,"
        "(lambda: 0).__code__.co_filename.split('/')[-2].startswith('ipykernel_')"
    ) == (True, True, True)


def test_a_tensor_that_cannot_grow_fails_with_torchs_message(kernel):
    kernel.run("import torch\nlarge = torch.zeros(100_000)\ndef grow(x=large): x.resize_(200_000)")
    out = kernel.attempt("in_worker(grow)")
    assert out.error == "RuntimeError" and "not resizable" in out.text
