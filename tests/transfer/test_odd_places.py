"""Changes follow from the places that no plain path leads to, and from functions' own state."""

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.chooses_workers]

SOURCE = """
import array, collections, enum, functools, io, logging, queue, random, threading, weakref

class Item:
    def __init__(self, number): self.number = number

class Slotted:
    __slots__ = ("number",)
    def __init__(self, number): self.number = number

def counted(function):
    calls = 0
    @functools.wraps(function)
    def wrapper(*args):
        nonlocal calls
        calls += 1
        return calls
    return wrapper

def remembering(function):
    seen = []
    @functools.wraps(function)
    def wrapper(*args):
        seen.extend(args)
        return list(seen)
    return wrapper

def switchable(function):
    @functools.wraps(function)
    def wrapper(*new):
        nonlocal function
        if new: [function] = new
        return function()
    return wrapper

class Service:
    def plain(self, size=1, *, unit="m"): return size, unit
    @staticmethod
    def static(): pass
    @counted
    def count(self): pass
    @classmethod
    @counted
    def count_in_class(cls): pass

def plain(size=1): return size
@remembering
def remember(): pass
@switchable
def back_end(): return "first"
@counted
@counted
def stacked(): pass

BY_OBJECT, BY_TYPES, MEMBERS, FROZEN = {}, {(int, str): []}, {Item(1)}, frozenset([Item(1)])
def with_class():
    class Tally: total = 0
    def add(*amounts):
        Tally.total += sum(amounts)
        return Tally.total
    return add
add = with_class()

def chain(length):
    first = last = Item(0)
    for _ in range(length):
        last.next = Item(0)
        last.next.previous, last = last, last.next
    return first

def end_of(item):
    while hasattr(item, "next"): item = item.next
    return item

class Kind(enum.Enum): FIRST = 1

RECENT, LOG = collections.OrderedDict(a=1, b=2, c=3), io.StringIO()
NAMES, NUMBERS, SQUARES = iter("abcdef"), iter(range(9)), (n * n for n in range(9))
def rest_of(iterator): return list(__import__("copy").copy(iterator))

ROOT, _loaded, _by_key = "a", None, {}
def load():
    global _loaded
    _loaded = _loaded or ROOT
    return _loaded, _by_key.setdefault("key", ROOT)
@functools.cache
def cached_root(): return ROOT
def configure(root):
    global ROOT, _loaded
    ROOT, _loaded = root, None
    _by_key.clear()

ALL = {chain(30)}
ACTIVE, DICE, DEFAULTS = set(ALL), {Item(random.Random())}, weakref.WeakSet([Item])
PAIRED, SLOTTED = {(Item(1), "a"): None, "b": None}, {Slotted([1]): None, (0, Slotted(1)): None}
KEYED, ARRAYS = {Item(1): None}, {Item(array.array('i', [1]))}
NOTES, NAMED, ALIVE = weakref.WeakKeyDictionary({Item: []}), weakref.WeakValueDictionary(), weakref.WeakSet()

class Special(Item): pass
class SpecialSlotted(Slotted): __slots__ = ()
class Derived(Item): pass
class Mixin: pass
CHANGELINGS = {"plain": Item(1), "slotted": Slotted(1), "member": {Item(1)}}

class Renamed:
    def method(self): return "old"
def bare(): return "old"
def renamed(): pass
SWAPPED, TWIN = Item(1), Item(7)
STOP, INBOX = threading.Event(), queue.SimpleQueue()
def waiting():
    items = [INBOX.get() for _ in range(INBOX.qsize())]
    for item in items: INBOX.put(item)
    return items
class Chatty(logging.Logger): pass
log = logging.getLogger("lib")
log.addHandler(logging.StreamHandler())
"""
# The tracker treats the functions of a package with so many entries in another way.
PADDING = "".join(f"_{n} = {n}\n" for n in range(21_000))

# Each case is an expression, and statements that change its value in turn.
CASES = {
    "objects as keys": (
        "[(key.number, value) for key, value in lib.BY_OBJECT.items()]",
        ["lib.BY_OBJECT[one] = 1", "lib.BY_OBJECT[lib.Item(2)] = 2", "del lib.BY_OBJECT[one]"],
    ),
    "an object that is only a key": (
        "[each.number for each in lib.KEYED]",
        ["next(iter(lib.KEYED)).number = 2"],
    ),
    "an object inside a key": (
        "[(key[0].number, value) for key, value in lib.PAIRED.items() if key != 'b']",
        [
            "next(iter(lib.PAIRED))[0].number = 2",
            "lib.PAIRED[next(iter(lib.PAIRED))] = 3",
            "del lib.PAIRED[next(iter(lib.PAIRED))]",
        ],
    ),
    "keys without weak references": (
        "[key[1].number if type(key) is tuple else key.number for key in lib.SLOTTED]",
        [
            "list(lib.SLOTTED)[0].number.append(2)",
            "list(lib.SLOTTED)[1][1].number = 2",
            "list(lib.SLOTTED)[0].number = 3",
            "lib.SLOTTED.clear()",
        ],
    ),
    "a tuple of classes as a key": ("lib.BY_TYPES", ["lib.BY_TYPES[int, str].append(1)"]),
    "a member of a set": (
        "[each.number for each in lib.MEMBERS]",
        ["next(iter(lib.MEMBERS)).number = 2", "next(iter(lib.MEMBERS)).number = 1"],
    ),
    "an array in a member of a set": (
        "[each.number.tolist() for each in lib.ARRAYS]",
        ["next(iter(lib.ARRAYS)).number[0] = 2", "next(iter(lib.ARRAYS)).number[0] = 3"],
    ),
    "a linked list that two sets share": (
        "[lib.end_of(each).number for each in (*lib.ALL, *lib.ACTIVE)], lib.ALL == lib.ACTIVE",
        ["lib.end_of(next(iter(lib.ALL))).number = 1"],
    ),
    "a weak member that replaces the import's": (
        "lib.Service in lib.DEFAULTS, lib.Item in lib.DEFAULTS",
        ["lib.DEFAULTS.clear(), lib.DEFAULTS.add(lib.Service)"],
    ),
    "the order of an OrderedDict": (
        "list(lib.RECENT)",
        ["lib.RECENT.move_to_end('a')", "lib.RECENT.move_to_end('a', last=False)"],
    ),
    "iterators": (
        "lib.rest_of(lib.NAMES), lib.rest_of(lib.NUMBERS)",
        ["next(lib.NAMES)", "next(lib.NUMBERS)", "list(lib.NAMES)"],
    ),
    "text in memory": ("lib.LOG.getvalue()", ["lib.LOG.write('a')", "lib.LOG.write('b')"]),
    "a member of an enum": (
        "vars(lib.Kind.FIRST).get('label')",
        ["vars(lib.Kind(1))['label'] = 1"],
    ),
    "a class in a closure": ("lib.add()", ["lib.add(2)"]),
    "weak keys": (
        "lib.NOTES.get(one), lib.NOTES.get(lib.Item), len(lib.NOTES)",
        ["lib.NOTES[one] = 1", "lib.NOTES[lib.Item].append(2)", "del lib.NOTES[lib.Item]"],
    ),
    "weak values": (
        "{name: each.number for name, each in lib.NAMED.items()}",
        ["lib.NAMED['a'] = other = lib.Item(2)", "other.number = 3", "del other"],
    ),
    "weak members": (
        "len(lib.ALIVE), one in lib.ALIVE",
        ["lib.ALIVE.add(one)", "lib.ALIVE.add(lib.Item)", "lib.ALIVE.discard(one)"],
    ),
    "attributes of functions": (
        "vars(lib.plain), vars(lib.Service.plain), vars(lib.Service.static)",
        [f"vars(lib.{name})['mark'] = 1" for name in ("plain", "Service.plain", "Service.static")],
    ),
    "defaults": (
        "lib.plain(), lib.Service().plain()",
        [
            "setattr(lib.plain, '__defaults__', (2,))",
            "lib.Service.plain.__kwdefaults__['unit'] = 'km'",
        ],
    ),
    "defaults that are taken away": (
        "lib.Service.plain.__defaults__",
        ["setattr(lib.Service.plain, '__defaults__', None)"],
    ),
    "variables of decorators": (
        "[each.__closure__[0].cell_contents for each in "
        "(lib.Service.count, lib.Service.count_in_class, lib.stacked, lib.stacked.__wrapped__)]",
        ["lib.Service().count()", "lib.Service.count_in_class()", "lib.stacked.__wrapped__()"],
    ),
    "an object's class": (
        "[type(each) for each in (*lib.CHANGELINGS.values(), *lib.CHANGELINGS['member'])]",
        [
            "lib.CHANGELINGS['plain'].__class__ = lib.Special",
            "lib.CHANGELINGS['slotted'].__class__ = lib.SpecialSlotted",
            "next(iter(lib.CHANGELINGS['member'])).__class__ = lib.Special",
            "lib.CHANGELINGS['plain'].__class__ = lib.Item",
        ],
    ),
    "a class's bases": (
        "lib.Derived.__mro__",
        ["lib.Derived.__bases__ = lib.Mixin, lib.Item", "lib.Derived.__bases__ = (lib.Item,)"],
    ),
    "a class's names": (
        "lib.Renamed.__name__, lib.Renamed.__qualname__",
        ["lib.Renamed.__name__ = 'A'", "lib.Renamed.__qualname__ = 'B'"],
    ),
    "a function's names": (
        "lib.renamed.__name__, lib.renamed.__qualname__, lib.renamed.__module__",
        [f"lib.renamed.__{name}__ = 'new'" for name in ("name", "qualname", "module")],
    ),
    "a function's code": (
        "lib.bare(), lib.Renamed().method()",
        [
            "old, lib.bare.__code__ = lib.bare.__code__, (lambda: 'new').__code__",
            "lib.Renamed.method.__code__ = (lambda self: 'new').__code__",
            "for n in range(4): lib.bare.__code__ = eval(f'lambda: {n}').__code__",
            "lib.bare.__code__ = old",
        ],
    ),
    "another dict of attributes": (
        "vars(lib.SWAPPED), vars(lib.TWIN)",
        [
            "former, lib.SWAPPED.__dict__ = vars(lib.SWAPPED), {'other': 2}",
            "lib.SWAPPED.__dict__ = vars(lib.TWIN)",
            "lib.TWIN.number = 8",
            "lib.SWAPPED.__dict__ = former",
        ],
    ),
    "an event": ("lib.STOP.is_set()", ["lib.STOP.set()", "lib.STOP.clear()"]),
    "a queue": (
        "lib.waiting()",
        ["lib.INBOX.put(1), lib.INBOX.put(None)", "lib.INBOX.get()", "lib.INBOX.get()"],
    ),
    "a logger": (
        "type(lib.log), vars(lib.log).get('run'), lib.log.handlers[0].terminator",
        [
            "lib.log.__class__ = lib.Chatty",
            "lib.log.run = 1",
            "del lib.log.run",
            "lib.log.handlers[0].terminator = ''",
            "lib.log.__class__ = lib.logging.Logger",
        ],
    ),
    "a list in a decorator": ("lib.remember()", ["lib.remember(1)", "lib.remember(2)"]),
    "a function in a decorator": ("lib.back_end()", ["lib.back_end(lambda: 'second')"]),
}


def start(start_kernel, tmp_path, library, workers):
    variables = {
        "PYTHONUSERBASE": str(tmp_path / "user"),
        "XSPAWN_FORK": str(int(workers == "forked")),
    }
    kernel = start_kernel(env=variables)
    installed = tmp_path / kernel.value("__import__('site').getusersitepackages()")
    installed.mkdir(parents=True)
    folder = kernel.folder if library == "local" else installed
    (folder / "lib.py").write_text(SOURCE + (PADDING if library == "large" else ""))
    kernel.run(f"""
        import importlib
        sys.path.append({str(installed)!r})
        importlib.invalidate_caches()
        import lib
        one = lib.Item(1)
        live = mp.Pool(1)
    """)
    return kernel


@pytest.mark.parametrize("workers", ["clean", "forked"])
@pytest.mark.parametrize(
    "library", ["local", pytest.param("installed", marks=pytest.mark.soak), "large"]
)
def test_live_and_new_workers_see_each_change(start_kernel, tmp_path, library, workers):
    kernel = start(start_kernel, tmp_path, library, workers)
    for name, (expression, statements) in CASES.items():
        kernel.run(f"look = lambda: repr(({expression}))\nlater = mp.Pool(1)")
        for statement in statements:
            before = kernel.value("look()")
            kernel.run(f"{statement}\nnew = mp.Pool(1)")
            expected = kernel.value("look()")
            assert expected != before, statement
            out = kernel.run("seen = [each.apply(look) for each in (live, later, new)]")
            assert (kernel.value("seen"), out.without_hints) == ([expected] * 3, ""), (
                name,
                statement,
            )
            kernel.run("later.terminate()\nlater = new")
        kernel.run("later.terminate()")


@pytest.mark.parametrize("workers", ["clean", "forked"])
def test_a_loop_does_not_pile_objects_up_in_a_weak_container(start_kernel, tmp_path, workers):
    kernel = start(start_kernel, tmp_path, "installed", workers)
    kernel.run("""
        counts = []
        for number in range(8):
            lib.ALIVE.add(item := lib.Item(number))
            counts.append((live.apply(lambda: len(lib.ALIVE)), len(lib.ALIVE)))
    """)
    assert kernel.value("counts") == [(1, 1)] * 8


def test_a_weak_entry_that_cannot_be_sent_is_reported_and_holds_nothing_back(
    start_kernel, tmp_path
):
    kernel = start(start_kernel, tmp_path, "installed", "clean")
    out = kernel.run("""
        lib.ALIVE.add(item := lib.Item(n for n in [1])), lib.remember(5)
        assert live.apply(lambda: lib.remember()) == [5]
    """)
    assert "with a generator in `lib.ALIVE`, which stays behind" in out.text


def test_a_change_in_a_member_of_a_frozenset_is_reported(start_kernel, tmp_path):
    kernel = start(start_kernel, tmp_path, "local", "clean")
    out = kernel.run("next(iter(lib.FROZEN)).number = 2\nlive.apply(lambda: lib.plain());")
    assert "a member of a frozenset in `lib.FROZEN`, which stays behind" in out.text


def test_a_generator_in_a_member_of_a_set_has_its_own_stream(start_kernel, tmp_path):
    kernel = start(start_kernel, tmp_path, "local", "clean")
    kernel.run("draw = lambda: next(iter(lib.DICE)).number.random()")
    assert kernel.value("in_worker(draw) != in_worker(draw)")


def test_a_function_that_a_local_module_imports_stays_its_librarys(start_kernel, tmp_path):
    kernel = start(start_kernel, tmp_path, "large", "clean")
    (kernel.folder / "helper.py").write_text("from lib import plain")
    kernel.run("importlib.invalidate_caches()\nvars(lib.plain)['early'] = 1\nimport helper")
    kernel.run("vars(lib.plain)['late'] = 2")
    assert kernel.value("live.apply(lambda: vars(lib.plain))") == {"early": 1, "late": 2}


def test_an_array_that_is_changed_and_then_made_read_only_follows(start_kernel, tmp_path):
    kernel = start(start_kernel, tmp_path, "local", "clean")
    source = "import numpy\nRATES = numpy.zeros(2)\nROWS = numpy.broadcast_to(RATES, (2, 2))"
    (kernel.folder / "tables.py").write_text(source)
    kernel.run("importlib.invalidate_caches()\nimport tables")
    kernel.run("tables.RATES[0] = 1\ntables.RATES.flags.writeable = False")
    look = "lambda: (tables.RATES.tolist(), tables.RATES.flags.writeable)"
    assert kernel.run(f"seen = live.apply({look})").without_hints == ""
    assert kernel.value("seen") == ([1, 0], False)


MODELS = """
import torch
from torch import nn
class Idle:
    def act(self): return "idle"
class Busy:
    def act(self): return "busy"
state, lazy, normed = Idle(), nn.LazyLinear(1), nn.Linear(2, 1)
scripted, traced = torch.jit.script(nn.Linear(2, 1)), torch.jit.trace(nn.Linear(2, 1), torch.ones(2))
compiled = torch.compile(nn.Linear(2, 1), backend="eager")
def look():
    models = lazy, normed, scripted, traced, compiled
    return state.act(), [model(torch.ones(2)).item() for model in models]
"""


def test_an_objects_new_class_and_a_scripted_models_weights_follow(start_kernel):
    kernel = start_kernel(env={"XSPAWN_FORK": "0"})
    (kernel.folder / "models.py").write_text(MODELS)
    kernel.run("import models, torch\nmodels.look()\npool = mp.Pool(1)\npool.apply(models.look)")
    for change in (
        "models.state.__class__ = models.Busy\ntorch.nn.utils.parametrizations.weight_norm(models.normed)",
        "models.state.__class__ = models.Idle\nfor model in models.scripted, models.traced, models.compiled: model.bias.data += 1",
    ):
        out = kernel.run(f"{change}\nfound = pool.apply(models.look), in_worker(models.look)")
        assert (kernel.value("found"), out.text) == ((kernel.value("models.look()"),) * 2, "")


def test_a_generator_that_has_been_advanced_is_reported(start_kernel, tmp_path):
    kernel = start(start_kernel, tmp_path, "local", "clean")
    assert kernel.run("live.apply(lambda: lib.plain());").without_hints == ""
    out = kernel.run("next(lib.SQUARES)\nlive.apply(lambda: lib.plain());")
    assert "`lib.SQUARES` has been advanced, and cannot be sent" in out.text


@pytest.mark.parametrize("workers", ["clean", "forked"])
def test_resetting_a_modules_caches_resets_a_live_workers(start_kernel, tmp_path, workers):
    kernel = start(start_kernel, tmp_path, "local", workers)
    assert kernel.value("live.apply(lib.load), lib.load()") == (("a", "a"),) * 2
    kernel.run("lib.configure('b')")
    assert kernel.value("live.apply(lib.load)") == ("b", "b")


@pytest.mark.parametrize("workers", ["clean", "forked"])
def test_clearing_a_cache_that_only_workers_have_filled_clears_theirs(
    start_kernel, tmp_path, workers
):
    kernel = start(start_kernel, tmp_path, "installed", workers)
    kernel.run("""
        import functools
        @functools.cache
        def own_root(): return lib.ROOT
        class Reader:
            @staticmethod
            @functools.lru_cache(maxsize=4)
            def root(): return lib.ROOT
        look = lambda: own_root() + Reader.root() + lib.cached_root()
        later = mp.Pool(1)
    """)
    seen = "{live.apply(look), later.apply(look)}"
    assert kernel.value(seen) == {"aaa"}
    for statements, expected in [
        ("lib.ROOT = 'b'", "aaa"),
        ("own_root.cache_clear()", "baa"),
        ("Reader.root.cache_clear()", "bba"),
        ("lib.cached_root.cache_clear()", "bbb"),
        ("lib.ROOT = 'c'", "bbb"),
        ("own_root.cache_clear(), lib.cached_root.cache_clear()", "cbc"),
    ]:
        kernel.run(statements)
        assert kernel.value(seen) == {expected}, statements
    kernel.run("""
        roots = []
        for lib.ROOT in "defghi":
            own_root.cache_clear(), lib.cached_root.cache_clear()
            roots.append(live.apply(look))
    """)
    assert kernel.value("roots") == [f"{root}b{root}" for root in "defghi"]


@pytest.mark.parametrize("workers", ["clean", "forked"])
def test_a_live_pool_does_not_keep_a_deleted_global_alive(start_kernel, tmp_path, workers):
    kernel = start(start_kernel, tmp_path, "local", workers)
    kernel.run("""
        import weakref
        large = lib.Item(bytes(2_000_000))
        alive = weakref.ref(large)
        live.apply(lambda: len(large.number))
        del large
        assert alive() is None
    """)
