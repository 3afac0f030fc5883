"""An exported script's options and command line repeat the notebook's latest call."""

import re
import socket
import subprocess

import pytest

from export.scripts import export, python

pytestmark = pytest.mark.slow

CONFIG = "import dataclasses, random\n@dataclasses.dataclass\nclass Config:\n    rate: float"


def run_as_told(kernel):
    """Runs the command that the cell and the script's header give."""
    command = re.search(r"This repeats the notebook's latest run: (.*)", kernel.told)[1]
    assert f"\n    {command}\n" in (kernel.folder / "out.py").read_text()
    done = subprocess.run(
        command, shell=True, cwd=kernel.folder, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("cells", "printed"),
    [
        (
            ["def f(n, label='a', loud=False): return n, label, loud", 'f(3, "it\'s", loud=True)'],
            '(3, "it\'s", True)',
        ),
        (
            ["def f(n=1, *more, **named): return n, more, named", "f(-2, 3, k=[4])"],
            "(-2, (3,), {'k': [4]})",
        ),
        (["def f(n): return n", "n = 3\nf(n)\nn = 4"], "3"),
        (
            ["def f(n): return n", "[xspawn.launch(f, [n * 2], nprocs=1) for n in (1, 2)]\nn = 7"],
            "4",
        ),
        ([CONFIG, "def f(c: Config): return c", "f(Config(0.5))"], "Config(rate=0.5)"),
        (
            [
                CONFIG,
                "def f(c: Config): return c",
                "for r in (1, 2): xspawn.launch(f, [Config(r)], nprocs=1)",
            ],
            "Config(rate=2)",
        ),
        (
            [
                CONFIG,
                "def f(c): return c",
                "c = Config(1)\nxspawn.launch(f, [c], nprocs=1)\nc.rate = 9",
            ],
            "Config(rate=1)",
        ),
        (
            [
                "import numpy as np\nX = np.ones(10**5)\ndef f(a): return a.sum()",
                "xspawn.launch(f, [X], nprocs=1)",
            ],
            "100000.0",
        ),
        (
            [
                "import os\ndef f(): return os.environ['MODE']",
                "xspawn.launch(f, nprocs=1, env={'MODE': 'a b'})",
            ],
            "a b",
        ),
    ],
)
def test_the_command_repeats_the_latest_call(book, cells, printed):
    text = export(book, *cells)
    assert run_as_told(book) == printed + "\n", text


@pytest.mark.parametrize(
    "call",
    ["pass", "f(Config(random.random()))", "c = Config(1)\n[f(c) for c in [Config(2)]]"],
)
def test_a_parameter_that_no_text_can_give_is_refused(book, call):
    book.run(f"{CONFIG}\ndef f(c: Config): return c\n{call}")
    out = book.attempt("xspawn.export(f, 'out.py')")
    assert out.error == "NotExported" and "its parameter `c`" in out.text, out.text


def test_no_value_is_claimed_that_no_call_had(book):
    export(book, "n = 9\ndef f(n): return n", "f(1)", "[f(n) for n in (2, 3)]")
    assert "as in the latest call" not in book.told and "python out.py --n N" in book.told
    python(book.folder, "out.py", code=2)


def test_calls_that_unpack_compute_skip_or_change_their_arguments(book):
    export(book, "def f(a, b=1): return a, b\nfirst, rest = [3], {'b': 4}", "f(*first, **rest)")
    assert run_as_told(book) == "(3, 4)\n"
    export(book, "f(1, b=rest['b'] * 2)")
    assert run_as_told(book) == "(1, 8)\n" and python(book.folder, "out.py", "--b", 5) == "(1, 5)\n"
    export(book, "if not first: f(6, 7)")
    assert "latest" not in book.told
    export(book, "def f(a): a.append(1)", "f(first)")
    assert "This repeats" not in book.told


def test_the_notebooks_own_parsers_and_the_order_of_sets(book):
    parser = "parser = argparse.ArgumentParser()\nparser.add_argument('--rate', default='1')"
    export(
        book,
        f"import argparse, sys\nsys.argv = ['']\n{parser}\nargs = parser.parse_args()",
        "def f(n=1): return args.rate, n",
        "f(4)",
    )
    assert run_as_told(book) == "('1', 4)\n"
    export(
        book,
        "sys.argv = ['', '--rate', '5']",
        "def f(r=1): return parser.parse_args().rate, r, list(set('abcdefghijkl'))",
        "result = f(2)",
    )
    assert run_as_told(book) == book.run("print(result)").streams


def test_a_call_as_the_only_rank_leaves_the_ranks_to_torchrun(book, monkeypatch):
    export(book, "def f(rank, world_size): return rank, world_size", "f(0, 1)")
    assert run_as_told(book) == "(0, 1)\n"
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert python(book.folder, "out.py") == "(2, 3)\n"


def test_a_launch_keeps_no_argument_alive(book):
    book.run(
        "import numpy as np, weakref\ndef f(a): pass\nX = np.ones(10**5)\nseen = weakref.ref(X)"
    )
    book.run("xspawn.launch(f, [X], nprocs=1);")
    book.run("del X")
    assert book.value("seen() is None")
    assert "no longer has" in book.attempt("xspawn.export(f, 'out.py')").text


def test_the_tutorials_function_runs_under_torchrun(book):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    export(
        book,
        "import os, torch\nimport torch.distributed as dist\nimport torch.multiprocessing as mp",
        f"def setup(rank, world_size):\n    os.environ['MASTER_ADDR'] = '127.0.0.1'\n    os.environ['MASTER_PORT'] = '{port}'\n    dist.init_process_group('gloo', rank=rank, world_size=world_size)",
        "def f(gpu, size, n=1):\n    setup(gpu, size)\n    dist.all_reduce(total := torch.tensor(gpu + n))\n    os.write(1, f'total {total}\\n'.encode())\n    dist.destroy_process_group()",
        "mp.spawn(f, args=(2, 5), nprocs=2)",
    )
    assert "--nproc-per-node=2" in book.told
    assert run_as_told(book).count("total 11\n") == 2
