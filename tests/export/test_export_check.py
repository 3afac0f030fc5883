"""Export's check of a script repeats no side effect and no slow statement."""

import re
import socket

import pytest

from export.scripts import agrees, export, passes_ruff, python

pytestmark = pytest.mark.clean_workers


@pytest.mark.parametrize(
    "effect",
    [
        "print('ran', file=open('log', 'a'), flush=True)",
        "getattr(os, 'sys' + 'tem')('echo ran >> log')",
        "tools.note()",
        "os.write(ctypes.CDLL(None).open(b'log', os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644), b'ran\\n')",
    ],
)
def test_the_check_repeats_no_side_effect(book, effect):
    (book.folder / "tools.py").write_text(
        "def note(): print('ran', file=open('log', 'a'), flush=True)"
    )
    text = agrees(
        book,
        f"import ctypes, os, tools\ndef make():\n    {effect}\n    return list(range(999))",
        "xs = make()\ndef f(): return sum(xs)",
    )
    assert (book.folder / "log").read_text() == "ran\n" and "xs.pkl" in text


def test_the_script_logs_where_the_notebook_does_and_the_check_nowhere(book):
    export(
        book,
        "import logging\nlog = logging.getLogger('train')\nlog.setLevel(logging.INFO)\nlog.addHandler(logging.FileHandler('log', 'w'))\nlog.warning('before')",
        "def f(): log.info('step')",
    )
    assert (book.folder / "log").read_text() == "before\n"
    python(book.folder, "out.py")
    assert (book.folder / "log").read_text() == "step\n"


def test_initializers_run_in_every_process_of_the_script_and_not_in_the_check(book):
    (book.folder / "tools.py").write_text("def note(): print('ran', file=open('log', 'a'))")
    export(
        book,
        "import multiprocessing as mp, os, tools\nxspawn.initializer(tools.note)\nready = []",
        "@xspawn.initializer\ndef prepare(): ready.append('old')",
        "@xspawn.initializer\ndef prepare(): ready.append(os.getpid())",
        "def is_ready(): return 'old' not in ready and ready.count(os.getpid()) == 1",
        "def f(): return is_ready(), [mp.get_context(m).Pool(1).apply(is_ready) for m in ('fork', 'spawn')]",
    )
    assert not (book.folder / "log").exists()
    assert python(book.folder, "out.py") == "(True, [True, True])\n"
    assert (book.folder / "log").read_text() == "ran\n" * 3
    passes_ruff(book)


def test_the_check_does_not_connect_again(book):
    with socket.create_server(("127.0.0.1", 0)) as server:
        agrees(
            book,
            f"import socket\ndef make():\n    socket.socket().connect_ex({server.getsockname()})\n    return [1] * 999",
            "xs = make()\ndef f(): return sum(xs)",
        )
        server.accept()[0].close()
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_module_whose_import_writes_is_not_imported_again(book):
    (book.folder / "tools.py").write_text("open('log', 'a').write('ran')\nK = 1\ndef g(): return K")
    export(
        book, "import tools\ntools.K = 5\nxs = list(range(999))\ndef f(): return tools.g(), xs[-1]"
    )
    assert (book.folder / "log").read_text() == "ran" and "It is not checked" in book.told
    assert python(book.folder, "out.py") == "(5, 998)\n"


def test_a_slow_statement_is_not_run_again(book):
    book.run("from time import sleep as think\ndef make():\n    think(3.2)\n    return [1] * 999")
    text = agrees(book, "xs = make()", "def f(): return sum(xs)")
    assert "xs.pkl" in text and re.search(r"cell In\[2\] took \d s", book.told), book.told


def test_without_the_check_nothing_runs_and_no_statement_is_trusted(book):
    book.run("import dataclasses, numpy as np\nN = 300  # rows\nX = np.arange(N)\nX += 1")
    book.run(
        "@dataclasses.dataclass\nclass Config:\n    rate: float = 0.5\n    runs = 0\nConfig.runs += 2"
    )
    book.run("def f(k=3): return X.sum(), N, Config(), Config.runs, k")
    book.run(
        "import sys\nstarted = []\nsys.addaudithook(lambda event, _: event == 'subprocess.Popen' and started.append(1))"
    )
    book.run("xspawn.export(f, 'out.py', check=False)")
    text = (book.folder / "out.py").read_text()
    assert book.value("started") == [] and "arange" not in text and "N = 300  # rows" in text
    assert python(book.folder, "out.py") == book.run("print(f())").streams, text
