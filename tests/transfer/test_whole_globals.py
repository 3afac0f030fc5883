"""A clean worker gets the attributes that a class's own pickling leaves out, as a fork has them."""

import pytest

from conftest import with_clean_workers

pytestmark = with_clean_workers

# By name: what makes `value`, and an expression that a worker must agree on.
VALUES = {
    "a Counter's subclass": (
        """
        import collections
        class Tally(collections.Counter):
            def __init__(self, *counts): super().__init__(*counts); self.unit, self.log = "?", []
        value = Tally("aab"); value.unit = "kg"; value.log.append(value)
        """,
        "value['a'], value.unit, value.log[0] is value",
    ),
    "a defaultdict's subclass with slots": (
        """
        import collections
        class Index(collections.defaultdict): __slots__ = ("source",)
        value = Index(list); value.source = ["a.txt"]
        """,
        "value.source, value['new']",
    ),
    "views, and the arrays that they show": (
        """
        import numpy as np
        small, large = np.ones((3, 4)), np.ones((300, 400), order="F")
        fixed = np.ones(2, ">f4"); fixed.flags.writeable = False
        value = [small[1:, ::2], large[2:], fixed]
        """,
        "small.base, small.flags.owndata, value[0].base is small, value[1].base is large, "
        "large.strides, fixed.dtype.str, fixed.flags.writeable",
    ),
    "tensors that are leaves, and tensors that are not": (
        """
        import torch, warnings
        leaf = torch.ones(2, requires_grad=True)
        with warnings.catch_warnings(action="ignore"):
            nested = torch.nested.nested_tensor([leaf, leaf], requires_grad=True)
            value = [leaf, 2 * leaf, leaf[:1], nested, torch.nested.as_nested_tensor([leaf])]
        """,
        "[(each.is_leaf, each.requires_grad) for each in value], value[1].tolist()",
    ),
    "a parameter with hooks on its gradient": (
        """
        import torch
        value = torch.nn.Linear(2, 1)
        value.weight.register_hook(lambda gradient: 3 * gradient)
        value.bias.register_post_accumulate_grad_hook(lambda bias: setattr(bias, "grad", -bias.grad))
        def gradients():
            value.zero_grad()
            value(torch.ones(2)).sum().backward()
            return [each.grad.tolist() for each in value.parameters()]
        """,
        "gradients()",
    ),
    "an instance of a generic pydantic model": (
        """
        import pydantic, typing
        Content = typing.TypeVar("Content")
        class Box(pydantic.BaseModel, typing.Generic[Content]): content: Content
        value = Box[int](content=1)
        """,
        "isinstance(value, Box[int])",
    ),
    "the elements of a free group": (
        """
        from sympy.combinatorics import free_group
        group, x, y = free_group("x y")
        value = x**2 * y
        """,
        "str(value * x), value in group, type(value) is group.dtype",
    ),
    "a frame with a name": (
        """
        import numpy as np, pandas as pd
        value = [pd.DataFrame({"a": [1, 2]})]
        value[0].name = "prices"; value[0]["a"]; vars(value[0])["offsets"] = np.arange(2)
        """,
        "value[0].name, value[0].offsets.tolist(), value[0].a.tolist()",
    ),
    "a Session's subclass": (
        """
        import requests
        class Client(requests.Session):
            def __init__(self, base): super().__init__(); self.base = base
        value = Client("http://127.0.0.1"); value.headers["X"] = "y"
        """,
        "value.base, value.headers['X']",
    ),
    "a Session with a default for a method": (
        """
        import functools, requests
        value = requests.Session()
        value.request = functools.partial(value.request, timeout=3)
        """,
        "value.request.keywords, value.request.func.__self__ is value",
    ),
    "a hook that drops a cache": (
        """
        class Model:
            def __init__(self, size): self.size, self.seen, self.calls = size, {}, 0
            def __reduce__(self): return Model, (self.size,)
        value = Model(3); value.seen["a"] = 1; value.calls = 5
        """,
        "value.size, value.seen, value.calls",
    ),
    "classes that pickle would rebuild through the wrong methods": (
        """
        import collections
        class Kelvin(float):
            def __new__(cls, celsius): return super().__new__(cls, celsius + 273)
        class Row(tuple):
            def __new__(cls, *cells): return super().__new__(cls, cells)
        class Span(collections.namedtuple("Span", "start end")):
            def __new__(cls, length): return super().__new__(cls, 0, length)
        class Named:
            def __new__(cls, name): made = super().__new__(cls); made.name = name; return made
        class Shape:
            def __new__(cls, sides=0): return super().__new__(cls if sides else Circle)
        class Circle(Shape): pass
        class Doubling(dict):
            def __setitem__(self, key, number): super().__setitem__(key, number * self.factor)
        class Counting(list):
            def append(self, each): self.count += 1; super().append(each)
        class Frozen:
            __slots__ = ("size",)
            def __setattr__(self, name, size): raise TypeError("it is frozen")
        table, items, frozen = Doubling(), Counting(), Frozen()
        table.factor, items.count = 2, 0
        table["a"] = 3; items.append(items); object.__setattr__(frozen, "size", 4)
        value = Kelvin(20), Row(1, 2), Span(5), Named("n"), table, items, frozen, Shape(3)
        """,
        "repr(value[:3]), value[3].name, type(value[-1]), "
        "dict(table), items.count, items[0] is items, frozen.size",
    ),
    "a graph whose nodes compute their hashes": (
        """
        class Node:
            def __init__(self, *name): self.name, self.near, self.costs = name, set(), {}
            def __hash__(self): return hash(self.name)
            def __eq__(self, other): return self.name == other.name
        value, other = Node("a", 1), Node("b", 2)
        value.near.add(other); other.near.add(value); other.costs[value] = 3
        """,
        "[(each.name, value in each.near, each.costs[Node('a', 1)]) for each in value.near]",
    ),
    "collections with constructors of their own": (
        """
        import collections
        class Tally(collections.Counter):
            def __init__(self, unit): super().__init__(); self.unit = unit
        class Recent(collections.OrderedDict):
            def __init__(self, most): super().__init__(); self.most = most
            def __setitem__(self, key, n): super().__setitem__(key, min(n, self.most) * 2)
        class Ring(collections.deque):
            def __init__(self, size): super().__init__(maxlen=size)
        class Tree(collections.defaultdict):
            def __init__(self): super().__init__(Tree)
        class Tags(set):
            def __init__(self, owner): super().__init__([1]); self.owner = owner
        value = tally, recent, ring, tree, tags = Tally("kg"), Recent(5), Ring(2), Tree(), Tags("me")
        tally["z"] += 1; recent["b"] = 9; recent["a"] = 1; ring.extend("abc"); tree[1][2] = 3
        """,
        "repr(value), tally.unit, recent.most, tags.owner",
    ),
    "dicts that are also an object's attributes": (
        """
        import types
        class Settings(dict):
            def __init__(self, **given): super().__init__(given); self.__dict__ = self
        class Borg:
            shared = {"n": 1}
            def __init__(self): self.__dict__ = self.shared
        args = types.SimpleNamespace(lr=1)
        value = config, empty, as_dict, borgs = Settings(lr=1), Settings(), vars(args), [Borg(), Borg()]
        def change():
            config.lr += 1; empty["k"] = args.lr = borgs[0].n = 5
            return config["lr"], empty.k, as_dict["lr"], borgs[1].n, Borg.shared
        """,
        "change()",
    ),
    "the globals of the notebook and of a module": (
        """
        import colorsys
        value = {"own": globals(), "theirs": vars(colorsys)}
        hidden = 3
        """,
        "value['own']['hid' + 'den'[:]], value['own'] is (lambda: 0).__globals__, "
        "value['theirs'] is colorsys.hls_to_rgb.__globals__",
    ),
    "native objects that pickle refuses": (
        """
        import decimal, json, re, numpy as np
        memory = bytearray(range(16))
        pairs = np.broadcast([1, 2], [[3], [4]]); next(pairs)
        value = list(re.finditer("a(?P<n>.)", "a1 a2"))[1], re.fullmatch("a|ab", "ab")
        view, decoder = memoryview(memory)[4:12].cast("H"), json.JSONDecoder(parse_float=decimal.Decimal)
        def through_view():
            memory[4] = 99
            return view.tolist()
        """,
        "value[0]['n'], value[0].span(), value[1][0], through_view(), decoder.decode('0.1'), list(pairs)",
    ),
    "memory views with strides and several dimensions": (
        """
        import ctypes, numpy as np
        memory, grid = bytearray(range(48)), np.arange(12.0).reshape(3, 4)
        flat, rows = memoryview(memory), memoryview(memory)[8:].cast("H", (5, 4))
        value = [flat[::2], flat[::-1], flat[40:3:-5], flat[3:3], flat[4:].cast("I")[1::3]]
        value += [rows, rows[1::2], rows[::-2], rows[2:2], flat.toreadonly()[1::7]]
        value += [grid.T.data, grid.T.data[::-2], grid[:, 1].data[1:], grid[::2, ::3].data]
        value += [np.array(2.5).data]
        mp.RawArray("d", 4)  # ctypes then names this type after multiprocessing.
        doubles = memoryview((ctypes.c_double * 4)(1, 2, 3, 4))[::2]
        def through_views():
            memory[16] = grid[2, 1] = 99
            return [(each.tolist(), each.format, each.shape, each.readonly) for each in value]
        """,
        "through_views(), doubles.tobytes(), value[0].obj is memory",
    ),
    "a parser with a constant that argparse compares by identity": (
        """
        import argparse
        value = argparse.ArgumentParser(prog="tool")
        value.add_argument("--rate", default=argparse.SUPPRESS)
        value.add_argument("--hidden", help=argparse.SUPPRESS)
        options = {"default": argparse.SUPPRESS}
        """,
        "vars(value.parse_args([])), value.format_usage(), options['default'] is argparse.SUPPRESS",
    ),
    "polynomials over a ring": (
        """
        import sympy
        ring, x, y = sympy.ring("x, y", sympy.QQ)
        value = (x + y) ** 2
        """,
        "str(value * x), value.ring is ring, value.diff(x) == 2 * (x + y)",
    ),
    "a class that has inherited the wrong arguments for its __new__": (
        """
        class Symbol:
            __slots__ = ("name",)
            def __getnewargs__(self): return (self.name,)
        class Coordinate(Symbol):
            def __new__(cls, system, index):
                made = super().__new__(cls); made.name, made.index = system[index], index
                return made
        value = Coordinate("xy", 1)
        """,
        "value.name, value.index",
    ),
    "subclasses of dates and times": (
        """
        import datetime
        class Day(datetime.date):
            def __new__(cls, text): return super().__new__(cls, *map(int, text.split("-")))
        class Stamp(datetime.datetime):
            def __new__(cls, year, source):
                made = super().__new__(cls, year, 1, 1, tzinfo=datetime.UTC); made.source = source
                return made
        class Weeks(datetime.timedelta):
            def __new__(cls, count): return super().__new__(cls, weeks=count)
        value = Day("2020-02-03"), Stamp(2021, "clock"), Weeks(2)
        """,
        "repr(value), value[1].source",
    ),
    "weak proxies": (
        """
        import weakref
        class App:
            def __init__(self): self.parts = [weakref.proxy(self), weakref.proxy(App)]; self.log = []
        value = App()
        """,
        "value.parts[0].log is value.log, value.parts[1].__init__ is App.__init__",
    ),
    "widgets": (
        """
        import ipywidgets as w
        value = w.VBox([w.IntSlider(2), w.Dropdown(options=[("a", 1), ("b", 2)], value=2)])
        value.children[0].value = 5
        """,
        "value.children[0].value, value.children[1].label, value.model_id",
    ),
    "magics": (
        """
        def value(count):
            timing = %timeit -q -o -r 1 -n 2 sum(range(count))
            words = !echo {count}
            return timing.loops, list(words)
        """,
        "value(3)",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", VALUES)
def test_every_attribute_arrives(notebook, name):
    make, expression = VALUES[name]
    notebook.run(make)
    out = notebook.run(f"look = lambda: ({expression})\nassert in_worker(look) == look()")
    assert out.text == ""


def test_a_device_holds_in_workers_for_as_long_as_its_block(kernel):
    kernel.run("""
        import torch
        weights, pool = torch.ones(2), mp.Pool(1)
        def look(): return torch.zeros(1).device.type, weights.tolist()
        with torch.device("meta"): inside = pool.apply(look), in_worker(look)
    """)
    assert kernel.value("inside") == (("meta", [1, 1]),) * 2
    assert kernel.value("pool.apply(look)") == ("cpu", [1, 1])


def test_autocast_holds_in_workers_for_as_long_as_its_block(kernel):
    kernel.run("""
        import torch
        pool = mp.Pool(1)
        look = lambda: str((torch.ones(2, 2) @ torch.ones(2, 2)).dtype)
        with torch.autocast("cpu"): inside = pool.apply(look)
    """)
    assert kernel.value("inside, pool.apply(look)") == ("torch.bfloat16", "torch.float32")


def test_the_cell_says_that_a_gradient_stops_at_a_tensor_from_the_notebook(kernel):
    out = kernel.run("""
        import torch
        features = 2 * torch.ones(2, requires_grad=True)
        def train():
            weights = torch.ones(2, requires_grad=True)
            (weights * features).sum().backward()
            return weights.grad.tolist()
        assert in_worker(train) == [2, 2]
    """)
    assert "`backward` has reached a tensor that was computed outside this worker" in out.text


def test_a_modules_constants_keep_their_identity_inside_a_value(kernel):
    kernel.run("""
        source = "AUTO, UNSET, RAW, EMPTY = 'auto', '<unset>', b'raw', (None, (int, 'x'))"
        open("marks.py", "w").write(source)
        import importlib; importlib.invalidate_caches()
        import marks
        value = {"same": [marks.AUTO, marks.UNSET, marks.RAW, marks.EMPTY]}
        value["equal"] = [marks.UNSET.upper().lower(), tuple(list(marks.EMPTY))]
        def look():
            own = marks.AUTO, marks.UNSET, marks.RAW, marks.EMPTY
            return {key: [any(x is y for y in own) for x in value[key]] for key in value}
    """)
    assert kernel.value("in_worker(look)") == {"same": [True] * 4, "equal": [False] * 2}
    kernel.run("marks.UNSET = '<another>'")
    assert kernel.value("in_worker(lambda: (value['same'][1], marks.UNSET))") == (
        "<unset>",
        "<another>",
    )


def test_a_later_import_of_a_constant_does_not_reset_a_workers_global(kernel):
    kernel.run("""
        counts = {"calls": 0}
        def count(): counts["calls"] += 1; return counts["calls"]
        pool = mp.Pool(1)
        pool.apply(count)
        open("keys.py", "w").write("KEY = 'calls'")
        import importlib; importlib.invalidate_caches()
    """)
    kernel.run("import keys")
    assert kernel.value("pool.apply(count)") == 2


def test_a_hook_that_drops_what_cannot_be_sent_is_obeyed(notebook):
    out = notebook.run("""
        class Reader:
            def __init__(self): self.rows, self.is_open = None, False
            def __getstate__(self): return {"rows": None, "is_open": False}
            def read(self):
                if not self.is_open:
                    self.rows, self.is_open = (n for n in range(9)), True
                return next(self.rows)
        class Own:
            def __init__(self): self.pid = os.getpid()
            def __getstate__(self): return {"version": 1}
            def __setstate__(self, state): self.pid = os.getpid()
        reader, own = Reader(), Own()
        reader.read()
        assert run_process(lambda: sys.exit(reader.read() + (own.pid != os.getpid()))) == 0
    """)
    assert out.text == ""


def test_an_argument_keeps_the_meaning_of_the_users_hook(notebook):
    notebook.run("""
        class Loader:
            def __getstate__(self): return {"cache": None}
        loader = Loader(); loader.cache = [1]
        assert run_process(lambda given: sys.exit(given.cache is not None), loader) == 0
    """)


def test_a_subclasss_attribute_that_cannot_go_is_a_stand_in(notebook):
    notebook.run("""
        import collections
        class Tally(collections.Counter): pass
        tally = Tally("a"); tally.unit, tally.rows = "kg", (n for n in [1])
        assert in_worker(lambda: tally.unit) == "kg"
    """)
    assert "`tally`" in notebook.attempt("in_worker(lambda: next(tally.rows))").text


def test_a_hook_that_breaks_its_own_loop_is_not_blamed_on_a_thread(notebook):
    out = notebook.attempt("""
        class Ring:
            def __getstate__(self):
                state = {"a": 1, "b": 2}
                for name in state: del state[name]
        ring = Ring()
        in_worker(lambda: ring.size)
    """)
    assert out.error == "NotSent" and "changed size" in out.text and "thread" not in out.text


def test_a_traced_module_keeps_its_graph_and_what_is_noted_on_it(kernel):
    out = kernel.run("""
        import torch, torch.fx
        def double(x): return 2 * x
        torch.fx.wrap("double")
        class Net(torch.nn.Linear):
            def forward(self, x): return double(x @ self.weight)
        traced = torch.fx.symbolic_trace(Net(2, 2)); graph = traced.graph
        traced.meta["run"] = 1
        for node in graph.nodes: node.meta["cost"] = len(node.name)
        def look():
            notes = [node.meta["cost"] for node in traced.graph.nodes], traced.meta
            again = torch.fx.symbolic_trace(Net(2, 2)).code
            return traced(torch.ones(2)).tolist(), notes, graph is traced.graph, again
        assert in_worker(look) == look()
    """)
    assert out.text == ""


def test_a_live_worker_follows_a_widget_and_can_set_it_but_never_closes_it(either):
    out = either.run("""
        import gc, ipywidgets as w
        gain, bar = w.IntSlider(2), w.IntProgress()
        def read(): gc.collect(); bar.value = 77; return gain.value
        with mp.Pool(1) as pool:
            first = pool.apply(read)
            gain.value = 5
            assert (first, pool.apply(read)) == (2, 5)
            pool.close(); pool.join()
    """)
    updates = [(each["comm_id"], each["data"].get("state")) for each in out.contents("comm_msg")]
    assert (either.value("bar.model_id"), {"value": 77}) in updates
    assert not out.contents("comm_close")


def test_native_code_that_refuses_a_stand_in_gives_our_error(notebook):
    notebook.run("""
        import ctypes, numpy as np, zlib
        rows, other = (n for n in [1]), (n for n in [2])
        def use(how): return [np.frombuffer, zlib.crc32, ctypes.CDLL(None).abs][how](rows)
        def is_bound(): return other is not None
        def begins(): return is_bound() and "".startswith(rows)
    """)
    for call in ("in_worker(use, 0)", "in_worker(use, 1)", "in_worker(use, 2)"):
        out = notebook.attempt(call)
        assert out.error == "NotSent" and "`rows`" in out.text, out.text
    out = notebook.attempt("in_worker(begins)")
    assert out.error == "NotSent" and "`rows`" in out.text and "`other`" not in out.text
    out = notebook.run("(p := mp.get_context('spawn').Process(target=begins)).start(); p.join()")
    assert "NotSent" in out.text
    assert notebook.attempt("in_worker(lambda: zlib.crc32(rows is None))").error == "TypeError"
