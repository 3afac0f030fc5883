"""A notebook that starts no worker cannot tell that xspawn is watching its cells."""

import collections

import pytest

FRONTS = {
    "kernel": {"prelude": ""},
    "extension": {"prelude": "%load_ext xspawn", "name": "python3"},
}
FRONT_NAMES = ["kernel", pytest.param("extension", marks=pytest.mark.extension)]

# Each class records every special method, and every attribute, that is asked of it or its instances.
TRIPWIRES = '''
import collections, contextvars, functools, threading, types
LOG = []
SPECIAL = """bool len iter next reversed contains getitem setitem delitem eq ne lt le gt ge hash repr
str bytes format int float index call enter exit getstate reduce reduce_ex getnewargs copy deepcopy
sizeof dir fspath array array_interface torch_function buffer instancecheck subclasscheck""".split()
METHODS = "items keys values get copy append numpy detach data_ptr tolist".split()

def recording(label, base):
    def recorder(name):
        def method(self, *args, **kwargs):
            LOG.append(f"{label}.{name}")
            inherited = next((vars(b)[name] for b in base.__mro__ if name in vars(b)), None)
            return inherited(self, *args, **kwargs) if inherited else self
        return method
    names = [*(f"__{name}__" for name in SPECIAL), *METHODS]
    body = {name: recorder(name) for name in names if base is object or hasattr(base, name)}
    if base is not type and "__hash__" in body:
        body["__hash__"] = lambda self: LOG.append(f"{label}.__hash__") or id(self)
    def __getattribute__(self, name):
        LOG.append(f"{label}.{name}")
        return base.__getattribute__(self, name)
    return {**body, "__getattribute__": __getattribute__}

Meta = type("Meta", (type,), recording("Meta", type))
BASES = (object, list, dict, set, tuple, str, int, bytearray, collections.deque, collections.OrderedDict,
         threading.local, functools.partial, Exception, property)
CLASSES = [Meta(f"Wired{base.__name__}", (base,), recording(base.__name__, base)) for base in BASES]
WiredModule = Meta("WiredModule", (types.ModuleType,), recording("module", types.ModuleType))

def make():
    return [cls(print) if base is functools.partial else cls() for base, cls in zip(BASES, CLASSES)]

AT_IMPORT = make()
BY_KEY = {each: each for each in make()}
BY_CLASS = dict.fromkeys(CLASSES)
MEMBERS = set(make())
VARIABLE = contextvars.ContextVar("variable", default=make())
later = None

@functools.lru_cache
def cached(each):
    return each

def keep(value):
    global later
    later = value
'''

TRIPWIRE_CELLS = [
    "import sys, types, wires",
    "made = wires.make()\nplain, items, table, *others = made",
    "class Own(metaclass=wires.Meta):\n    held = wires.make()\nown = Own()",
    "result = plain(1)\nwith plain as entered:\n    pass",
    "@plain\ndef decorated(default=plain):\n    return items",
    "wires.keep(wires.make())\nwires.extra = wires.make()\nwires.BY_KEY[plain] = table",
    "wires.AT_IMPORT.append(plain)\nwires.MEMBERS.add(plain)\ntoken = wires.VARIABLE.set(plain)",
    "kept = wires.cached(plain)\ndel wires.BY_CLASS[wires.CLASSES[0]]\ngone = wires.AT_IMPORT.pop(0)",
    "sys.modules['wired'] = wires.WiredModule('wired')\nsys.modules['not_a_module'] = plain",
    "import colorsys, importlib\nagain = importlib.reload(colorsys)",
    "for each in made:\n    last = each",
    "%time timed = plain",
    "%%capture\ncaptured = wires.make()",
    "try:\n    raise wires.CLASSES[-2]()\nexcept Exception as error:\n    caught = error",
    "del made, plain, own",
    "done = True",
]


def installed_folder(kernel):
    folder = kernel.folder / "site-packages"
    folder.mkdir()
    kernel.run(f"import sys; sys.path.append({str(folder)!r})", store_history=False)
    return folder


def tripped(kernel, where):
    folder = kernel.folder if where == "local" else installed_folder(kernel)
    (folder / "wires.py").write_text(TRIPWIRES)
    for cell in TRIPWIRE_CELLS:
        kernel.run(cell)
    return collections.Counter(kernel.value("wires.LOG"))


@pytest.mark.parametrize("where", ["local", "installed"])
def test_no_special_method_is_called_that_ipykernel_does_not_call(start_kernel, where):
    stock = tripped(start_kernel(prelude="", name="python3"), where)
    assert stock["object.__call__"] == 2  # The wires do record.
    for front, options in FRONTS.items():
        assert tripped(start_kernel(**options), where) - stock == {}, front


PATCH_EVERYTHING = """
import builtins, json, linecache, os, os.path, pickle, random, sys, threading, time
calls = []
def spy(holder, name):
    original = getattr(holder, name)
    def spying(*args, **kwargs):
        if sys._getframe(1).f_globals.get("__name__", "").startswith("xspawn"):
            calls.append(f"{sys._getframe(1).f_code.co_qualname}: {holder.__name__}.{name}")
        return original(*args, **kwargs)
    setattr(holder, name, spying)
for holder, names in {
    time: "time time_ns monotonic monotonic_ns perf_counter process_time sleep",
    os: "getcwd getenv getpid listdir stat urandom remove makedirs",
    os.path: "exists isfile isdir getsize",
    builtins: "open print",
    pickle: "dumps loads",
    random: "random getstate",
}.items():
    for name in names.split():
        spy(holder, name)
"""


@pytest.mark.parametrize("front", FRONT_NAMES)
def test_functions_that_a_test_has_patched_are_not_called(start_kernel, front):
    kernel = start_kernel(**FRONTS[front])
    (kernel.folder / "helper.py").write_text("X = []")
    kernel.run(PATCH_EVERYTHING)
    for cell in ("x = 1", "import helper, colorsys", "helper.X.append(x)", "sys.stdout.write('a')"):
        kernel.run(cell)
    assert sorted(set(kernel.value("calls"))) == []


HOLDERS = """
import contextvars, collections, functools, threading
class Big: pass
NAME, LIST, SET, TABLE, QUEUE = Big(), [Big()], {Big()}, {"a": {"b": Big()}}, collections.deque([Big()])
KEYS, PAIR, LOCAL = {Big(): 1}, (1, Big()), threading.local()
LOCAL.value = Big()
class Slotted:
    __slots__ = ("value",)
    shared = Big()
SLOTTED = Slotted()
SLOTTED.value = Big()
def closure(value):
    def read(): return value
    def drop():
        nonlocal value
        value = None
    return read, drop
read, drop = closure(Big())
def function(default=Big()): pass
cached = functools.lru_cache(Big)
cached()
def gone(): pass
class Gone: pass
"""
DROPS = {
    "held.NAME": "held.NAME = None",
    "held.LIST[0]": "held.LIST.clear()",
    "next(iter(held.SET))": "held.SET.clear()",
    "held.TABLE['a']['b']": "del held.TABLE['a']",
    "held.QUEUE[0]": "held.QUEUE.clear()",
    "next(iter(held.KEYS))": "held.KEYS.clear()",
    "held.PAIR[1]": "del held.PAIR",
    "held.LOCAL.value": "del held.LOCAL.value",
    "held.Slotted.shared": "del held.Slotted.shared",
    "held.SLOTTED.value": "del held.SLOTTED.value",
    "held.read()": "held.drop()",
    "held.function.__defaults__[0]": "held.function.__defaults__ = None",
    "held.cached()": "held.cached.cache_clear()",
    "held.gone": "del held.gone",
    "held.late": "del held.late",
}


@pytest.mark.parametrize("where", ["local", "installed"])
@pytest.mark.parametrize("front", FRONT_NAMES)
def test_what_a_module_drops_is_freed_at_once(start_kernel, front, where):
    kernel = start_kernel(**FRONTS[front])
    folder = kernel.folder if where == "local" else installed_folder(kernel)
    (folder / "held.py").write_text(HOLDERS)
    kernel.run("import gc, held, weakref\nheld.late = held.Big()")
    for value, drop in DROPS.items():
        kernel.run(f"alive = weakref.ref({value})")
        # It is one statement, so nothing of xspawn's runs between the two lines.
        kernel.run(f"if True:\n    {drop}\n    assert alive() is None, {value!r}")
    kernel.run("alive = weakref.ref(held.Gone)\ndel held.Gone")
    kernel.run("gc.collect()\nassert alive() is None")


@pytest.mark.parametrize("front", FRONT_NAMES)
def test_tensors_and_arrays_of_every_sort_are_left_alone(start_kernel, front):
    kernel = start_kernel(**FRONTS[front])
    (kernel.folder / "data.py").write_text(
        "import numpy as np, torch\n"
        "np.lib.format.open_memmap('big.npy', 'w+', 'f8', (150_000_000,)).flush()\n"
        "MAPPED, ARRAY = np.load('big.npy', mmap_mode='r'), np.zeros(4)\n"
        "PLAIN, TENSOR = np.asarray(MAPPED), torch.zeros(4)\n"
    )
    kernel.run("""
        import re, warnings, numpy as np, torch
        from torch._subclasses.fake_tensor import FakeTensorMode
        warnings.simplefilter("ignore")
        peak = lambda: int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) >> 10
        before = peak()
    """)
    kernel.run("import data\nassert peak() - before < 100")
    # Both refuse an object that has another reference, even a weak one.
    kernel.run(
        "data.ARRAY.resize(8, refcheck=False)\ntorch.utils.swap_tensors(data.TENSOR, torch.ones(4))"
    )
    kernel.run("""
        nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])
        masked = torch.masked.masked_tensor(torch.ones(2), torch.tensor([True, False]))
        with FakeTensorMode():
            fake = torch.ones(1000)
        freed = torch.ones(100_000)
        freed.untyped_storage().resize_(0);
        data.kept = [nested, masked, fake, freed, torch.ones(9, device="meta")]
    """)
    kernel.run("profile = torch.profiler.profile()\nprofile.start()\nsmall = data.TENSOR")
    kernel.run("same = small\ndata.other = small")
    kernel.run("profile.stop()")
    assert kernel.value("[e.name for e in profile.events() if e.name.startswith('aten')]") == []


@pytest.mark.parametrize("front", FRONT_NAMES)
def test_no_syntax_tree_is_kept(start_kernel, front):
    kernel = start_kernel(**FRONTS[front])
    kernel.run(
        "import ast, gc\ncount = lambda: sum(type(x) is ast.Constant for x in gc.get_objects())"
    )
    for _ in range(3):
        kernel.run(f"numbers = {list(range(5000))}")
        kernel.run(f"%timeit -n1 -r1 {list(range(5000))}")
    kernel.run("gc.collect();")
    assert kernel.value("count()") < 5000


@pytest.mark.parametrize(
    "broken",
    [
        "state.watch.Watch.begin_statement",
        "state.watch.Watch.end_cell",
        "state.tracking.Tracking._note_effects",
    ],
)
@pytest.mark.parametrize("front", FRONT_NAMES)
def test_a_fault_in_bookkeeping_is_said_once_and_at_hand_overs(start_kernel, front, broken):
    kernel = start_kernel(**FRONTS[front])
    cells = [
        f"import xspawn._transfer.modules as state, multiprocessing as mp\n{broken} = lambda: 0",
        "import colorsys\nprint(1 + 1)",
        "import wave\nprint(2 + 2)",
    ]
    outs = [kernel.run(cell) for cell in cells]
    # ipykernel flushes stdout on a timer, so a notice on stderr may come in the middle of a line.
    streams = [content for out in outs for content in out.contents("stream")]
    assert "".join(each["text"] for each in streams if each["name"] == "stdout") == "2\n4\n"
    text = "".join(out.text for out in outs)
    assert "Traceback" not in text
    assert text.count("a fault of xspawn's own") == 1 and "TypeError" in text
    out = kernel.run(
        "with mp.get_context('spawn').Pool(1) as pool: assert pool.apply(abs, [-1]) == 1"
    )
    assert out.text.count("workers may be missing what cells have set inside modules") == 1


@pytest.mark.parametrize("front", FRONT_NAMES)
def test_an_import_uses_no_patched_path_function_and_loses_no_signals_error(start_kernel, front):
    kernel = start_kernel(**FRONTS[front])
    (kernel.folder / "paths.py").write_text("import os\nTABLE = os.path.join('a', 'b.txt')")
    out = kernel.run("""
        import signal
        from unittest import mock
        with mock.patch("os.path.join", side_effect=["/x"]) as join:
            import paths
        join.assert_called_once()
    """)
    assert out.text == ""
    out = kernel.attempt("""
        from xspawn._base import barrier
        def on_alarm(*_): raise LookupError("too slow")
        signal.signal(signal.SIGUSR1, on_alarm)
        barrier.guarded("")(signal.raise_signal)(signal.SIGUSR1)
    """)
    assert out.error == "LookupError" and "xspawn's own" not in out.text


@pytest.mark.parametrize("front", FRONT_NAMES)
def test_a_timeout_that_strikes_while_a_module_is_read_reaches_the_cell(start_kernel, front):
    kernel = start_kernel(**FRONTS[front])
    (kernel.folder / "slow.py").write_text("")
    out = kernel.attempt("""
        import signal, sys
        def on_alarm(*_): raise TimeoutError
        def strike_once(event, args, due=[True]):
            if event == "open" and str(args[0]).endswith("slow.py") and due and due.pop():
                signal.raise_signal(signal.SIGALRM)
        signal.signal(signal.SIGALRM, on_alarm)
        sys.addaudithook(strike_once)
        import slow
    """)
    assert out.error == "TimeoutError"


@pytest.mark.parametrize("front", FRONT_NAMES)
def test_the_collectors_thresholds_are_the_users_after_any_import(start_kernel, front):
    kernel = start_kernel(**FRONTS[front])
    kernel.run("""
        import gc, os, pathlib, sys
        usual = gc.get_threshold()
        pathlib.Path("site-packages").mkdir()
        sys.path.append(os.path.abspath("site-packages"))
        def write(name, text): pathlib.Path(name).write_text("import gc, this_too\\n" + text)
        pathlib.Path("site-packages/this_too.py").touch()
        write("site-packages/broken.py", "1 / 0")
        write("site-packages/tuning.py", "gc.set_threshold(1234)")
        write("site-packages/later.py", "seen = gc.get_threshold()")
        write("own.py", "seen = gc.get_threshold()")
        import own
        try: import broken
        except ZeroDivisionError: pass
        assert own.seen == gc.get_threshold() == usual
        import tuning, later
        assert later.seen == gc.get_threshold() == (1234, *usual[1:])
    """)


def test_an_import_collects_no_garbage_while_the_collector_is_off(kernel):
    kernel.run("""
        import gc, weakref
        class Node: pass
        node = Node(); node.itself = node; alive = weakref.ref(node)
        gc.disable(), gc.collect(0)
        del node
        import mailbox
    """)
    assert kernel.value("alive() is not None")
