"""xspawn.export: the script computes what the notebook does, without xspawn."""

import re

import pytest

from export.scripts import agrees, passes_ruff, python

pytestmark = [pytest.mark.slow, pytest.mark.clean_workers]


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


@pytest.mark.extension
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
