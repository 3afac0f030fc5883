"""The rule that chooses between a fork and a clean worker, asked directly.

Each test asks in a new interpreter, since pytest's own threads and libraries would decide the
answer. test_forks.py tests the rule through kernels.
"""

import json
import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.chooses_workers

PROGRAM = """
import ctypes, json, os, socket, sqlite3, sys, threading, time
from xspawn._base import options
from xspawn._workers import choice, fork_safety

def compute():
    while True:
        pass

def start_thread(target, *args):
    threading.Thread(target=target, args=args, name="helper", daemon=True).start()

def start_native_thread():
    libc = ctypes.CDLL(None)
    assert libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.pause, None) == 0

def connect():
    server = socket.create_server(("127.0.0.1", 0))
    client = socket.create_connection(server.getsockname())
    return server, client, server.accept()[0]

{set_up}
print(json.dumps({question}))
"""
SAFE = [True, "a fork is safe", False]
COMPUTING = "the thread 'helper' is computing"
NATIVE = "a library has native threads, such as OpenMP's, that a fork would lack"
TABLE = "db = sqlite3.connect('rows.db'); db.execute('create table t (x)'); db.commit()"


@pytest.fixture
def ask(tmp_path):
    """Run some statements in a new interpreter, and return the value of an expression there."""

    def ask(set_up, question="choice.choose(None)"):
        program = PROGRAM.format(set_up=textwrap.dedent(set_up), question=question)
        done = subprocess.run(
            [sys.executable, "-c", program],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return ask


HARMLESS = {
    "nothing": "",
    "a waiting thread": "start_thread(threading.Event().wait)",
    "a sleeping thread": "start_thread(time.sleep, 600)",
    "a listening socket": "server = socket.create_server(('127.0.0.1', 0))",
    "an accepted connection": "server, client, accepted = connect(); client.close()",
    "a connection that its peer has closed": (
        "server, client, accepted = connect(); accepted.close(); client.recv(1)"
    ),
    "a pair of sockets": "pair = socket.socketpair()",
    "open files": "log = open('log', 'w'); empty = open('empty', 'w+'); text = open(os.__file__)",
    "the null device": "null = open(os.devnull)",
    "a database in memory": "db = sqlite3.connect(':memory:'); db.execute('create table t (x)')",
    "a closed database": f"{TABLE}; db.close()",
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_fork_is_safe_with(ask, name):
    assert ask(HARMLESS[name]) == SAFE


# A fork could hang or crash with each of these, so it is not even the last resort.
FATAL = {
    "a computing thread": ("start_thread(compute)", COMPUTING),
    "a native thread": ("start_native_thread()", NATIVE),
    "a computing thread and a connection": ("held = connect(); start_thread(compute)", COMPUTING),
    "a native thread and a database": (f"{TABLE}; start_native_thread()", NATIVE),
}


@pytest.mark.parametrize("name", FATAL)
def test_a_fork_could_hang_with(ask, name):
    set_up, reason = FATAL[name]
    assert ask(set_up) == [False, reason, False]


@pytest.mark.parametrize(
    ("module", "function", "reason"),
    [
        ("mpi4py.MPI", "Is_initialized", "MPI is initialised"),
        ("torch.distributed", "is_initialized", "there is a process group"),
    ],
)
def test_a_runtime_counts_once_it_is_initialised(ask, module, function, reason):
    set_up = f"""
        runtime = sys.modules[{module!r}] = type(sys)({module!r})
        runtime.{function} = lambda: False
        before = choice.choose(None)
        runtime.{function} = lambda: True
    """
    assert ask(set_up, "[before, choice.choose(None)]") == [SAFE, [False, reason, False]]


def test_cuda_counts_once_it_is_initialised(ask, fake_cuda, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", fake_cuda["LD_LIBRARY_PATH"])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    set_up = """
        driver = ctypes.CDLL("libcuda.so.1")
        before = choice.choose(None)
        assert driver.cuInit(0) == 0
    """
    before, after = ask(set_up, "[before, choice.choose(None)]")
    assert (before, after) == (SAFE, [False, "CUDA is initialised", False])


def test_a_connection_is_named_and_leaves_the_fork_as_a_last_resort(ask):
    set_up = "server, client, accepted = connect()"
    port, chosen = ask(set_up, "[server.getsockname()[1], choice.choose(None)]")
    assert chosen == [False, f"a connection to 127.0.0.1:{port} is open", True]


@pytest.mark.parametrize(
    "set_up", [TABLE, "db = sqlite3.connect('rows.db')"], ids=["with a table", "still empty"]
)
def test_a_database_is_named_and_leaves_the_fork_as_a_last_resort(ask, tmp_path, set_up):
    assert ask(set_up) == [False, f"the database {tmp_path / 'rows.db'} is open", True]


def test_a_fork_is_safe_again_once_the_thread_has_stopped_computing(ask):
    set_up = """
        enough = threading.Event()
        def compute_and_wait():
            while not enough.is_set():
                pass
            time.sleep(600)
        start_thread(compute_and_wait)
        before = choice.choose(None)
        enough.set()
    """
    assert ask(set_up, "[before, choice.choose(None)]") == [[False, COMPUTING, False], SAFE]


def test_a_chosen_method_wins_over_hazards_and_options(ask):
    question = "[choice.choose(method) for method in ('fork', 'spawn', 'forkserver')]"
    assert ask("start_native_thread(); options.choose('fork', '0')", question) == [
        [True, "fork was chosen", False],
        [False, "spawn was chosen", False],
        [False, "forkserver was chosen", False],
    ]


@pytest.mark.parametrize(
    ("option", "text", "reason"),
    [("fork", "0", "the option fork is off"), ("threads", "2", "the option threads is set")],
)
def test_an_option_makes_workers_clean(ask, option, text, reason):
    assert ask(f"options.choose({option!r}, {text!r})") == [False, reason, False]


@pytest.mark.parametrize(
    ("set_up", "expected"),
    [
        ("start_thread(time.sleep, 600)", False),
        ("start_native_thread()", True),
        ("held = connect()", True),
    ],
)
def test_the_guess_about_the_next_start(ask, set_up, expected):
    assert ask(set_up, "fork_safety.seems_unsafe()") is expected
