"""xspawn.export: the script computes what the notebook does, without xspawn, or is refused."""

import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

from harness import TESTS
from product.test_labs import EXAMPLES

pytestmark = pytest.mark.clean_workers

# On the path of a script, this stands for an environment that lacks xspawn.
MISSING = "raise ModuleNotFoundError(\"No module named 'xspawn'\")"


def python(folder, *words, code=0, seed="7"):
    (hiding := Path(folder).parent / "hiding").mkdir(exist_ok=True)
    (hiding / "xspawn.py").write_text(MISSING)
    done = subprocess.run(
        [sys.executable, *map(str, words)],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(hiding), "PYTHONHASHSEED": seed},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout


def export(kernel, *cells, name="f"):
    for cell in cells:
        out = kernel.attempt(cell)
        assert out.error is None or "1 / 0" in cell, out.text
    kernel.told = kernel.run(f"xspawn.export({name}, 'out.py');").text
    return (kernel.folder / "out.py").read_text()


def agrees(kernel, *cells):
    """Exports `f`, which the script must give as the notebook does."""
    text = export(kernel, *cells)
    found = python(kernel.folder, "out.py")
    assert found == kernel.run("print(f())").streams, text
    return text


def passes_ruff(kernel):
    if shutil.which("ruff"):  # The environments of other Pythons have no linters.
        done = subprocess.run(
            ["ruff", "check", "--isolated", "out.py"],
            cwd=kernel.folder,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + (kernel.folder / "out.py").read_text()


@pytest.fixture
def book(start_kernel):
    return start_kernel("import xspawn")


def test_it_holds_the_current_text_of_what_is_reached_and_no_more(either):
    text = agrees(
        either,
        "import functools, json, math as m, re\n%config Completer.use_jedi = False\nunused = 1",
        "RATE = 1\ndef helper(n):\n    return 'old'",
        "RATE = 0.5  # per step\n\n# Remembers.\n@functools.cache\ndef helper(n):\n    return m.sqrt(n) * RATE  # why not\nprint(helper.__name__)",
        "def f(n: int = 16, label='x', loud=False):\n    'Says it.'\n    return label, helper(n), loud",
    )
    assert (
        "RATE = 0.5  # per step\n\n\n# Remembers.\n@functools.cache\n" in text
        and "# why not" in text
    )
    assert not re.search(r"unused|old|json|xspawn|get_ipython|import re|print\(helper", text)
    assert (
        python(either.folder, "out.py", "--n", 4, "--label", "y", "--loud") == "('y', 1.0, True)\n"
    )
    assert re.search(
        r"Says it.*--n N +int \(default: 16\)", python(either.folder, "out.py", "--help"), re.DOTALL
    )
    assert python(either.folder, "-c", "import out") == ""
    passes_ruff(either)


# Each is the cells of a notebook, and what must be in its script.
NOTEBOOKS = {
    "a loop's result": (["t = 0\nfor i in range(5): t += i\ndef f(): return t"], "t = 10"),
    "a loop that fills": (
        [
            "import collections\nfor k in 'dead': w = k",
            "index = collections.defaultdict(list)\nfor k, w in enumerate('aba'):\n    n = k * 2\n    index[w].append(n)",
            "def f(): return index",
        ],
        "import collections\n\nindex = collections.defaultdict(list)\nfor k, w in",
    ),
    "a seeded array": (
        [
            "import numpy as np\nrng = np.random.default_rng(3)\na = rng.random(500)\nb = rng.random(500)\nb[0] = 7",
            "def f(): return b.sum()",
        ],
        "b[0] = 7",
    ),
    "a global seed": (
        [
            "import random\nrandom.seed(1)\nxs = [random.random() for _ in range(999)]",
            "def f(): return sum(xs)",
        ],
        "random.seed(1)",
    ),
    "no seed": (
        ["import numpy as np\na = np.random.rand(500)\ndef f(): return a.sum()"],
        'np.load(SAVED / "a.npy")',
    ),
    "the time": (
        ["import datetime\nwhen = datetime.datetime.now()\ndef f(): return when"],
        "when.pkl",
    ),
    "an alias": (
        ["a = [1]\nb = {'k': a}\na.append(2)", "def f():\n    a.append(3)\n    return b"],
        "a.append(2)",
    ),
    "a name used twice": (
        ["import numpy as np\nn = 300\na = np.arange(n)\nn = 5", "def f(): return a.sum(), n"],
        "n = 300",
    ),
    "changed by a function": (
        [
            "import numpy as np\na = np.zeros(400)\ndef bump(v): v += 1",
            "bump(a)",
            "bump(a)",
            "def f(): return a.sum()",
        ],
        "def f",
    ),
    "changed by a thread": (
        [
            "import threading\nxs = list(range(999))",
            "(t := threading.Thread(target=xs.reverse)).start(); t.join()",
            "def f(): return xs[0]",
        ],
        "xs.pkl",
    ),
    "classes": (
        [
            "import dataclasses, enum, random\nclass Kind(enum.Enum):\n    A = 1\n@dataclasses.dataclass\nclass Row:\n    kind: Kind\n    n: float",
            "row = Row(Kind.A, random.random())\nRow.unit = 'm'",
            "def f(): return row, row.unit, type(row) is Row",
        ],
        "Row.unit = 'm'",
    ),
    "a registry": (
        [
            "REG = {}\ndef reg(g):\n    REG[g.__name__] = g\n    return g",
            "@reg\ndef one(): return 1",
            "def f(): return {k: g() for k, g in REG.items()}",
        ],
        "@reg",
    ),
    "a closure": (
        ["def make(n): return lambda x: x + n\nadd = make(4)\ndef f(): return add(1)"],
        "add = make(4)",
    ),
    "settings": (
        [
            "import decimal, os\nimport numpy as np\nnp.set_printoptions(precision=2)\ndecimal.getcontext().prec = 4\n%env MODE=fast",
            "def f(): return np.array([1 / 3]), decimal.Decimal(1) / 3, os.environ['MODE']",
        ],
        "precision=2",
    ),
    "a file that was read": (
        [
            "open('n.csv', 'w').write('a\\n1\\n2\\n')",
            "import pandas as pd\ndf = pd.read_csv('n.csv')\ndf['b'] = df.a * 2\ndf.head()",
            "def f(): return df.b.sum()",
        ],
        "pd.read_csv('n.csv')",
    ),
    "a file that has changed": (
        [
            "open('n.csv', 'w').write('a\\n1\\n')",
            "import pandas as pd\ndf = pd.read_csv('n.csv')",
            "open('n.csv', 'w').write('a\\n5\\n')",
            "def f(): return df.a.sum()",
        ],
        "read_pickle",
    ),
    "a local module": (
        [
            "open('tools.py', 'w').write('K = 1\\ndef g(): return K')",
            "import tools\ntools.K = 4\ndef f(): return tools.g()",
        ],
        "tools.K = 4",
    ),
    "a timed cell": (
        ["import numpy as np", "%%time\na = np.arange(900) ** 2", "def f(): return a.sum()"],
        "a = np.arange(900) ** 2",
    ),
    "a star import": (["from math import *\ndef f(): return floor(pi)"], "from math import floor"),
    "numbers that go on": (
        ["import random\nrandom.seed(5)\nrandom.random()", "def f(): return random.random()"],
        "setstate",
    ),
    "a set's order": (
        ["words = list({f'w{n}' for n in range(300)})\ndef f(): return words[:3]"],
        "words.pkl",
    ),
    "a pool": (
        [
            "import multiprocessing as mp\nimport pandas as pd\nsales = pd.DataFrame({'shop': list('abab'), 'n': range(4)})",
            "def total(shop):\n    return int(sales[sales.shop == shop].n.sum())",
            "def f():\n    with mp.Pool(2) as pool:\n        return pool.map(total, 'ab')",
            "f()",
        ],
        "sales = pd.DataFrame",
    ),
    "changed in place by a file's code": (
        [
            "import numpy as np\nX = np.ones((2000, 1000))\nopen('double.py', 'w').write('X *= 2')",
            "%run -i double.py",
            "open('double.py', 'w').write('X *= 3')",
            "def f(): return X.sum()",
        ],
        "X.npy",
    ),
    "changed in place by a helper": (
        [
            "open('tools.py', 'w').write('def double(a):\\n    a *= 2\\n    return len(a)')",
            "import numpy as np, tools\nX = np.ones((2000, 1000))",
            "rows = tools.double(X)",
            "def f(): return X.sum()",
        ],
        "X.npy",
    ),
    "what follows from a saved value": (
        [
            "import numpy as np\nseed = None\nX = np.random.default_rng(seed).random(500)\nY = X * 2",
            "def f(): return X.sum(), Y.sum()",
        ],
        "Y = X * 2",
    ),
    "a coin that could fall the same way": (
        [
            "import numpy as np, random\nX = np.full(500, random.random() < 0.999)",
            "def f(): return X.sum()",
        ],
        "X.npy",
    ),
    "a small set's order": (
        [
            "import numpy as np\nsizes = np.array([len(w) for w in {'a', 'bb'}])\nkinds = np.array(sorted({'a', 'b'}))",
            "def f(): return sizes, kinds",
        ],
        'sizes.npy")\n\nkinds = np.array(sorted(',
    ),
    "this second": (
        ["import numpy as np\nwhen = np.datetime64('now')\ndef f(): return when"],
        "when.pkl",
    ),
    "a class that hashes": (
        [
            "class P:\n    def __init__(self, n): self.n = n\n    def __hash__(self): return hash(self.n)\n    def __eq__(self, other): return self.n == other.n",
            "seen = {P(1): 'a', P(2): 'b'}\ndef f(): return seen[P(2)]",
            "f()",
        ],
        "seen = {P(1)",
    ),
    "names from multiprocessing": (
        [
            "from multiprocessing import Process, Queue, cpu_count\ndef put(queue): queue.put(cpu_count() > 0)",
            "def f():\n    queue = Queue()\n    Process(target=put, args=[queue]).start()\n    return queue.get()",
            "f()",
        ],
        "from multiprocessing import Process, Queue, cpu_count",
    ),
    "what a class and a closure have gathered": (
        [
            "import random\nclass Counter:\n    made = 0\n    def __init__(self): Counter.made += 1\ndef shifter(by): return lambda n: n + by",
            "some = [Counter() for _ in range(3)]\nshift = shifter(random.random())",
            "def f(): return Counter.made, shift(1)",
        ],
        "shift.__closure__[0].cell_contents = 0.",
    ),
    "views of one saved array": (
        [
            "import numpy as np\nwhole = np.random.rand(600)\nparts = [whole[:300], whole[np.random.randint(9) :]]",
            "def f():\n    parts[1][20] = 5\n    return whole[20:30].sum(), parts[0].sum()",
        ],
        "parts_and_whole.pkl",
    ),
    "a lambda in a saved value": (
        [
            "import random\nK = 3\nsteps = {'scale': lambda n: n * K, 'by': [random.random()]}",
            "def f(): return steps['scale'](steps['by'][0])",
        ],
        "function_1 = lambda n: n * K",
    ),
    "an instance of an earlier class": (
        [
            "import random\nclass C:\n    def get(self): return 1, self.n\nc = C()\nc.n = random.random()",
            "class C:\n    def get(self): return 2",
            "def f(): return c.get(), C().get(), isinstance(c, C)",
        ],
        "earlier_C_1 = C",
    ),
    "a decorator whose wrapper writes": (
        [
            "import pathlib\ndef noted(g):\n    def wrapper():\n        pathlib.Path('note').write_text('')\n        return g()\n    return wrapper",
            "@noted\ndef g(): return 1\ndef f(): return g()",
        ],
        "@noted",
    ),
    "rows of a file are no secrets": (
        [
            "import json, random\nopen('rows', 'w').write(''.join(f'id{n}x{n * 7919}Q\\n' for n in range(300)))\njson.dump({'arch': 'res' + 'net50'}, open('c.json', 'w'))",
            "config = json.load(open('c.json'))\nrows = [config['arch']]\nfor line in open('rows'):\n    rows.append(line)\nrandom.shuffle(rows)\nlow_pass = 'butter'",
            "def f(): return rows[:3], low_pass",
        ],
        "rows.pkl",
    ),
    "a variable that a helper has set": (
        [
            'open(\'tools.py\', \'w\').write(\'import os\\nN = "MO" "DE"\\ndef set_up(): os.environ[N] = "7"\\ndef g(): return os.environ.get("MO" "DE")\')',
            "import tools\ndone = tools.set_up()\ndef f(): return tools.g()",
        ],
        'os.environ["MODE"] = "7"',
    ),
    "inner functions in saved values": (
        [
            "import random\ndef counter():\n    n = random.random()\n    def add(by=1):\n        nonlocal n\n        n += by\n    def get(times): return n + get(times - 1) if times else 0\n    return [add, get]\nparts = counter()",
            "class Layer:\n    def __init__(self):\n        self.w = random.random()\n        self.act = lambda x: x * self.w * K\nK = 2\nlayer = Layer()",
            "def f(): return parts[0](), parts[1](2), layer.act(3)",
        ],
        "def code_inside(",
    ),
    "a shell's output, and names in a configuration": (
        [
            "import json, random\njson.dump(['Qwen2' + '.5-7B', 'exp_lr3e' + '-4_bs32', 'run_2024' + '0101'], open('c.json', 'w'))",
            "files = !ls\nmodel = [json.load(open('c.json'))] + [random.random()] * 300",
            "def f(): return model[:2], files.s",
        ],
        "files.pkl",
    ),
    "a failed cell": (
        ["K = [1]\ndef f(): return K", "K.append(2)\n1 / 0\nK.append(3)\ndef f(): return 0"],
        "K = [1, 2]",
    ),
    "a submodule": (
        [
            "import xml, concurrent",
            "import xml.dom.minidom",
            "def f(): return xml.dom.minidom.parseString('<a/>').toxml()",
        ],
        "import xml.dom.minidom",
    ),
    "a library's own state": (
        [
            "import calendar, mimetypes\nimport pandas as pd\ncalendar.setfirstweekday(3)\nmimetypes.add_type('text/x', '.zz')",
            "@pd.api.extensions.register_series_accessor('twice')\nclass Twice:\n    def __init__(self, s): self.sum = s.sum() * FACTOR\nFACTOR = 2",
            "def f(): return calendar.firstweekday(), mimetypes.guess_type('a.zz'), pd.Series([2]).twice.sum",
        ],
        "register_series_accessor",
    ),
    "report": (
        ["def f():\n    xspawn.report(loss=1)\n    return xspawn.stopping()"],
        "except ImportError",
    ),
}


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_the_script_gives_the_notebooks_result(book, name):
    cells, part = NOTEBOOKS[name]
    text = agrees(book, *cells)
    assert part in text, text + book.told
    if name == "a pool":
        passes_ruff(book)


@pytest.mark.slow
def test_a_trained_model_is_saved_and_the_cell_says_what_went_how(book):
    agrees(
        book,
        "import torch\ntorch.manual_seed(0)\nclass Net(torch.nn.Linear): pass\nx = torch.randn(64, 4)\nnet = Net(4, 1)",
        "opt = torch.optim.SGD(net.parameters(), 0.1)\nfor _ in range(3): net(x).sum().backward(); opt.step()\nlast = _",
        "def f(): return net(x).sum().item(), last",
    )
    wanted = r"last +In\[2\] +a literal.*net +In\[1\] +a file.*x +In\[1\] +its statements.*needs Python 3.*torch 2"
    assert re.search(wanted, book.told, re.DOTALL), book.told
    book.run("xspawn.export(f, 'unchecked.py', check=False)")
    assert python(book.folder, "unchecked.py") == book.run("print(f())").streams
    assert "randn" not in (book.folder / "unchecked.py").read_text()


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        (
            "import time\nclock = iter(time.time, 0)\ngen = (n for n in [time.time()])\ndef f(): return next(gen)",
            "`gen` (from cell In[1])",
        ),
        (
            "import functools, random\n@functools.cache\ndef data(): return random.random()\ndata()\ndef f(): return data()",
            "`data` (from cell In[1]) cannot be exported: its cache",
        ),
        ("def f():\n    !ls", "a magic or a ! command"),
        ("def f(): return xspawn.launch(print)", "xspawn.launch"),
        ("def f(token='hf_abcdefghijklmnopqrstuvwx'): return token", "secret"),
    ],
)
def test_a_refusal_names_its_cause_and_touches_no_file(book, cell, words):
    book.run(cell)
    out = book.attempt("xspawn.export(f, 'out.py')")
    assert out.error == "NotExported" and words in out.text, out.text
    assert list(book.folder.iterdir()) == []


def test_exporting_leaves_the_notebook_alone_repeats_its_bytes_and_overwrites_only_its_own(book):
    cells = (
        "import random\nA = 1\nB = 2",
        "runs = []\ndef made():\n    runs.append(1)\n    return range(3)\nC = made()\nD = [random.random()] * 999",
        "def f(): return A, B, C, D[0]",
    )
    first = export(book, *cells)
    saved = (book.folder / "out_data/D.pkl").read_bytes()
    assert (export(book), (book.folder / "out_data/D.pkl").read_bytes(), book.value("runs")) == (
        first,
        saved,
        [1],
    )
    assert export(book, cells[0].replace("A = 1", "A = 9")) == first.replace("A = 1", "A = 9")
    (book.folder / "out.py").write_text(edited := first + "# mine\n")
    assert "has been edited" in book.attempt("xspawn.export(f, 'out.py')").text
    (book.folder / "other.py").write_text("mine")
    assert "export did not write it" in book.attempt("xspawn.export(f, 'other.py')").text
    assert (book.folder / "out.py").read_text() == edited and not (
        book.folder / "other_data"
    ).exists()
    assert book.value("str(xspawn.export(f, 'out.py', overwrite=True))").endswith("out.py")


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


def test_a_module_that_was_edited_since_its_import_is_refused(book):
    (book.folder / "tools.py").write_text("def g(): return 1")
    book.run("import tools\ndef f(): return tools.g()")
    (book.folder / "tools.py").write_text("def g(): return 22")
    assert "`tools.g` cannot be exported" in book.attempt("xspawn.export(f, 'out.py')").text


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


def test_cells_from_before_the_extension_was_loaded(start_kernel):
    kernel = start_kernel("import numpy as np\nnp.set_printoptions(precision=2)", name="python3")
    kernel.run("X = np.arange(300) / 7\nY = np.random.rand(300)\ndef f(): return X[:3], Y[:3]")
    text = agrees(kernel, "%load_ext xspawn\nimport xspawn")
    assert "X = np.arange(300) / 7" in text and "Y.npy" in text


def test_the_cell_that_exports_may_also_define(book):
    book.run("from xspawn import report\nimport xspawn")
    cell = "xs = list(range(999))\ndef f():\n    report(n=1), xspawn.report(n=2)\n    return xs[-1]\nxspawn.export(f, 'out.py')\nxs = None"
    book.run(cell)
    text = (book.folder / "out.py").read_text()
    assert python(book.folder, "out.py") == "998\n" and text.count("    import xspawn") == 1
    assert "xs = list(range(999))" in text


def test_a_receipt_of_the_first_release_is_honoured(book):
    kept = TESTS / "kept/receipt-1"
    shutil.copytree(kept / "files", book.folder, dirs_exist_ok=True)
    receipt = (kept / "receipt.json").read_text().replace("/tmp/notebook", str(book.folder))
    name = book.value(f"xspawn._core.digest({os.fsencode(book.folder / 'out.py')})")
    (folder := Path(os.environ["XSPAWN_STATE_DIR"]) / "exports").mkdir(exist_ok=True)
    (folder / f"{name}.json").write_text(receipt)
    assert "return 2" in export(book, "def f(): return 2")
    assert not (book.folder / "out_data/noise.pkl").exists()


def test_the_command_exports_from_a_notebook(xspawn):
    cells = [nbformat.v4.new_code_cell(text) for text in ("K = 3", "def f(n: int): return K * n")]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), xspawn.folder / "it's.ipynb")
    assert "Wrote a b.py" in xspawn("export", "it's.ipynb", "--entry", "f", "-o", "a b.py").stdout
    assert python(xspawn.folder, "a b.py", "--n", 5) == "15\n"
    assert "export of g failed" in xspawn("export", "it's.ipynb", "--entry", "g", code=1).stderr


@pytest.mark.slow
def test_the_ddp_lab_gives_the_reference_script_and_the_notebooks_losses(book):
    shutil.copy(EXAMPLES / "selfcheck.py", book.folder)
    cells = [
        c.source for c in nbformat.read(EXAMPLES / "5-ddp.ipynb", 4).cells if c.cell_type == "code"
    ]
    alone = next(at for at, cell in enumerate(cells) if "reference = " in cell)
    text = export(book, *cells[:alone], cells[alone + 1], name="train")
    book.run(cells[alone])
    passes_ruff(book)
    # The docstring has the versions.
    assert text.split('"""', 2)[2] == (EXAMPLES / "ddp_exported.py").read_text().split('"""', 2)[2]
    for words, losses in [
        (["out.py"], "reference_losses"),
        (
            ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "out.py"],
            "losses_1",
        ),
    ]:
        assert repr(book.value(losses)[-1])[:6] in python(book.folder, *words)


@pytest.mark.libraries
def test_a_trainer_notebook(book):
    text = export(
        book,
        "import torch\nfrom transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments, set_seed",
        "set_seed(1)\nconfig = BertConfig(vocab_size=30, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)\nmodel = BertForSequenceClassification(config)",
        "rows = [{'input_ids': torch.randint(30, (6,)), 'labels': n % 2} for n in range(32)]",
        "def f(steps=4):\n    options = TrainingArguments('runs', max_steps=steps, report_to=[], use_cpu=True, save_strategy='no')\n    return Trainer(model, options, train_dataset=rows).train().training_loss",
    )
    passes_ruff(book)
    book.run("loss = f()", within=240)
    assert python(book.folder, "out.py").split()[-1] == repr(book.value("loss")), text
