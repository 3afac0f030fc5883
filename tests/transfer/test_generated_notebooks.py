"""Random notebooks must give the same in a worker as in a fork of the kernel."""

import random

import pytest

pytestmark = pytest.mark.chooses_workers

# Lives in a module, so that it is the same code in every process and reaches no names of its own.
ORACLE = '''
import os, pickle, types

def shape(value, seen):
    """A value's content and its pattern of identity."""
    if isinstance(value, (int, str, type(None))):
        return len(value) if isinstance(value, str) and len(value) > 9999 else value
    if isinstance(value, tuple):
        return [shape(item, seen) for item in value]
    if id(value) in seen:
        return "again", seen[id(value)][0]
    seen[id(value)] = len(seen), value
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__qualname__, value.__code__.co_consts[1:], shape((*cells, value.__defaults__), seen)
    if isinstance(value, type):
        own = sorted((k, v) for k, v in vars(value).items() if not k.startswith("__"))
        return value.__name__, shape((tuple(own), value.__bases__[: value is not object]), seen)
    if isinstance(value, list):
        return len(value), shape((*value[:20], *value[20:][-20:]), seen)
    if isinstance(value, dict):
        return shape(tuple(value.items()), seen)
    return shape((type(value), tuple(sorted(getattr(value, "__dict__", {}).items()))), seen)

def observe(*probes):
    seen, results = {}, []
    for probe in probes:
        try:
            results.append(shape(probe(), seen))
        except (NameError, TypeError, AttributeError, RecursionError) as error:
            results.append(type(error).__name__)
    return repr(results)

def in_fork(*probes):
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.write(writer, observe(*probes).encode()[:60000])
        finally:
            os._exit(0)
    os.close(writer)
    os.waitpid(pid, 0)
    with open(reader, "rb") as stream:
        return stream.read().decode()

def in_workers_fork(*probes):
    """Leaves a live worker's state alone, so that it can be asked again."""
    return in_fork(*probes)
'''

SHOP = """
import contextvars, threading
OPTIONS, HOOKS, LEVEL, held = {"k": 0}, [], 0, threading.local()
unit = contextvars.ContextVar("unit", default=0)
class Settings:
    shared = 0
settings = Settings()
def configure(**options): OPTIONS.update(options)
def register(hook): HOOKS.append(hook); return hook
def set_level(level):
    global LEVEL
    LEVEL = level
def state():
    attributes = [sorted(vars(each).items()) for each in (settings, held)]
    return repr((OPTIONS, len(HOOKS), LEVEL, Settings.shared, attributes, unit.get()))
"""

VALUES, FUNCTIONS, CLASSES = "abcde", "fghk", "PQR"

STATEMENTS = [
    "{v} = {n}",
    "{v} = [{n}, {x}]",
    "{v} = {{'k': {x}, 'n': [{n}]}}",
    "{v} = ({x}, [{n}])",
    "{v} = {w}",
    "{v} = {w} = []",
    "{v} = object()",
    "{v} = {w}[-1]",
    "{v} = {C}({x})",
    "{v} = {f}()",
    "{v}.append({x})",
    "{v}['k'] = {x}",
    "{v}.item = {x}",
    "{v}.clear()",
    "del {x}",
    "def {f}(): return [{x}, {n}]",
    "def {f}(held={x}): return held, {y}",
    "def {f}(): return {g}(), {x}",
    "def {f}():\n    global {v}\n    {v} = [{x}]\n    return {v}",
    "def {f}():\n    {v}.append({n})\n    return {w}",
    "def {f}(): return globals().get('{v}' + '')",
    "def {f}(): return eval('{v}')",
    "{f} = lambda: {C}({x}).get()",
    "{f} = {g}",
    "{f} = (lambda inner: lambda: [inner(), {n}])({g})",
    "def make(kept):\n    def put():\n        nonlocal kept\n        kept = [kept, {x}]\n"
    "    return put, lambda: kept\n{f}, {g} = make({y})",
    "class {C}:\n    shared = {x}\n    def __init__(self, item): self.item = item\n"
    "    def get(self): return self.item, self.shared, {y}",
    "class {C}({D}):\n    def get(self): return super().get(), {n}",
    "{C}.shared = {x}",
    "{C}.get = lambda self: ({x}, {n})",
    "del {C}.shared",
    "{f}()",
    # Large enough to be kept packed, to be a part, and to be loaded by a template.
    "{v} = ['x' * 300_000, [{n}], {x}]",
    "{v} = [{x}, *(f'{{n:99}}' for n in range(1000)), [{n}]]",
    "{v} = {{'k': [[{n}], *map(str, range(40_000)), {x}]}}",
    "{v}['k'][0].append({n})",
    "{v} = {w}['k'][0]",
    # Inside modules.
    "shop.configure(k={n}, {v}={n})",
    "shop.OPTIONS.pop('{v}')",
    "shop.OPTIONS['{v}'] = [{n}]",
    "shop.OPTIONS['{v}'].append({n})",
    "shop.set_level({n} % 2)",
    "shop.Settings.shared = {n}",
    "shop.settings.{v} = {n}",
    "del shop.settings.{v}",
    "shop.held.{v} = {n}",
    "shop.unit.set({n})",
    "@shop.register\ndef {f}(): return {n}",
    "shop.HOOKS.pop(0)",
    "def {f}(): shop.set_level({n})",
    "decimal.getcontext().prec = {n} + 1",
    "calendar.setfirstweekday({n} % 7)",
    "mimetypes.add_type('text/{n}', '.{v}')",
    # In another thread, and undone.
    "(_t := threading.Thread(target=shop.set_level, args=[{n}])).start(); _t.join()",
    "(_t := threading.Thread(target={v}.append, args=[{n}])).start(); _t.join()",
    "{v}.append({n})\n_compare(_live, oracle.in_workers_fork, lambda: {v})\n{v}.pop()",
    "with decimal.localcontext(prec={n} + 1):\n"
    "    _compare(_live, oracle.in_workers_fork, lambda: decimal.getcontext().prec)",
    "_was = shop.LEVEL\nshop.set_level({n})\n"
    "_compare(_live, oracle.in_workers_fork, shop.state)\nshop.set_level(_was)",
]

PROBES = [
    "lambda: {x}",
    "lambda: {x}",
    "lambda: {f}()",
    "lambda: {v}.get()",
    "lambda: {C}({n}).get()",
    "shop.state",
    "lambda: (decimal.getcontext().prec, calendar.firstweekday(), mimetypes.guess_type('a.{v}'))",
]


def fill(template, rng):
    names = VALUES * 2 + FUNCTIONS + CLASSES
    pools = {"v": VALUES, "w": VALUES, "f": FUNCTIONS, "g": FUNCTIONS, "C": CLASSES, "D": CLASSES}
    choices = {key: rng.choice(pool) for key, pool in {**pools, "x": names, "y": names}.items()}
    return template.format(n=rng.randrange(100), **choices)


def first_cell():
    start = [f"{v} = [{n}]" for n, v in enumerate(VALUES)] + [
        f"def {f}(): return 0" for f in FUNCTIONS
    ]
    start += [
        f"class {c}:\n    def __init__(self, item): self.item = item\n    def get(self): return 1"
        for c in CLASSES
    ]
    return "\n".join(start)


def generate(seed, forks):
    """Cells. Now and then one compares a pool that lives through the notebook, or a new one."""
    rng = random.Random(seed)
    # A live fork keeps a global that the notebook deletes, so a new fork is no oracle for that.
    statements = [each for each in STATEMENTS if not (forks and each == "del {x}")]
    yield first_cell()
    for number in range(cells := rng.randint(2, 5)):
        lines = []
        for _ in range(rng.randint(2, 8)):
            statement = fill(rng.choice(statements), rng).replace("\n", "\n    ")
            lines.append(f"try:\n    {statement}\nexcept _EXPECTED:\n    pass")
        probes = ", ".join(fill(rng.choice(PROBES), rng) for _ in range(rng.randint(1, 5)))
        lines.append(f"_compare(_live, oracle.in_workers_fork, {probes})")
        if number == cells - 1:
            lines.append(f"with mp.Pool(1) as _new: _compare(_new, oracle.observe, {probes})")
        yield "\n".join(lines)


def check(kernel, seeds, forks):
    (kernel.folder / "oracle.py").write_text(ORACLE)
    (kernel.folder / "shop.py").write_text(SHOP)
    kernel.run("""
        import calendar, decimal, mimetypes, oracle, shop, threading, warnings
        _EXPECTED = NameError, TypeError, AttributeError, LookupError, RecursionError
        warnings.simplefilter("ignore", DeprecationWarning)
        _live = ProcessPoolExecutor(1)
        def _compare(pool, how, *probes):
            seen = pool.submit(how, *probes).result() if pool is _live else pool.apply(how, probes)
            expected = oracle.in_fork(*probes)
            assert expected and seen[:60000] == expected, f"\\n{seen}\\n{expected}"
    """)
    for seed in seeds:
        cells = list(generate(seed, forks))
        for cell in cells:
            out = kernel.attempt(cell, store_history=False)
            assert out.without_hints == "", f"seed {seed}\n{cell}\n{out.text}"
        kernel.outputs.clear()


WORKERS = {
    "forked": {},
    "warm": {"XSPAWN_FORK": "0"},
    "cold": {"XSPAWN_FORK": "0", "XSPAWN_WARM": "0"},
}


@pytest.mark.parametrize(
    ("workers", "seeds"),
    [
        pytest.param("warm", range(50), marks=[pytest.mark.slow, pytest.mark.cross_section]),
        ("cold", range(100, 110)),
        pytest.param("forked", range(200, 250), marks=pytest.mark.slow),
    ],
)
def test_generated_notebooks(start_kernel, workers, seeds):
    check(start_kernel(env=WORKERS[workers]), seeds, workers == "forked")


@pytest.mark.soak
@pytest.mark.parametrize("first", range(1000, 6000, 500))
@pytest.mark.parametrize("workers", WORKERS)
def test_many_generated_notebooks(start_kernel, first, workers):
    check(start_kernel(env=WORKERS[workers]), range(first, first + 500), workers == "forked")
