"""Small libraries with random structure and meaningless names: workers see what a fork would.

Each library has places that hold state, functions that change them, and one function that describes
all of it. That description must be the same in the notebook, in a live worker and in a new one.
"""

import random
import string

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.chooses_workers]

HEAD = """
import collections, contextlib, contextvars, functools, itertools, threading, types, weakref
import numpy as np

class {plain}:
    def __init__(self, **fields): vars(self).update(fields)

class {slotted}:
    __slots__ = ("{a}", "{b}")
    def __init__(self, first, second): self.{a}, self.{b} = first, second

def {show}(value, seen):
    if isinstance(value, (int, float, str, type(None), itertools.count)):
        return repr(value)
    if isinstance(value, tuple):
        return tuple({show}(each, seen) for each in value)
    if id(value) in seen:
        return seen[id(value)][0]
    seen[id(value)] = len(seen), value
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, (set, frozenset, weakref.WeakSet)):
        # Only one member is not a number, so that their order does not matter.
        others = [{show}(each, seen) for each in value if type(each) is not int]
        return sorted(each for each in value if type(each) is int), others
    if isinstance(value, type):
        return value.__name__
    if isinstance(value, (list, collections.deque)):
        return [{show}(each, seen) for each in value]
    if isinstance(value, (dict, weakref.WeakKeyDictionary, weakref.WeakValueDictionary)):
        return [({show}(key, seen), {show}(each, seen)) for key, each in list(value.items())]
    if isinstance(value, {slotted}):
        return {show}(value.{a}, seen), {show}(value.{b}, seen)
    if isinstance(value, types.FunctionType):
        return value()
    return sorted((key, {show}(each, seen)) for key, each in sorted(vars(value).items()))
"""

# Each sort of place: its definition, how it is read, and how `{v}` is put in it.
PLACES = [
    ("{n} = {x}", "{n}", "global {n}; {n} = {v}"),
    ("class {n}: {k} = {x}", "{n}.{k}", "{n}.{k} = {v}"),
    ("def {n}(): pass\n{n}.{k} = {x}", "{n}.{k}", "{n}.{k} = {v}"),
    ("def {n}({k}=[{x}]): return {k}", "{n}()[0]", "{n}()[0] = {v}"),
    ("{n} = threading.local(); {n}.{k} = {x}", "{n}.{k}", "{n}.{k} = {v}"),
    ("{n} = contextvars.ContextVar('{k}', default=0)", "{n}.get()", "{n}.set({v})"),
    (
        "def {k}():\n    held = {x}\n    def access(*new):\n        nonlocal held\n"
        "        if new: held = new[0]\n        return held\n    return access\n{n} = {k}()",
        "{n}()",
        "{n}({v})",
    ),
    ("{n} = itertools.count()", "{n}", "next({n})"),
    ("{n} = np.zeros(3)", "{n}", "{n}[1] += 1"),
    (
        "{k} = [0]\n@functools.cache\ndef {n}(key): return {k}[0]",
        "({n}(0), {k}[0])",
        "{n}.cache_clear(); {k}[0] += 1; {n}(0); {k}[0] += 1",
    ),
]

# It changes the container that a random walk from `value` ends at.
EDIT = """
def {edit}(value, seed, new):
    draw = __import__("random").Random(seed)
    for _ in range(draw.randrange(4)):
        inner = ()
        if isinstance(value, (list, collections.deque)): inner = value
        elif isinstance(value, dict):
            keys = [key[0] if type(key) is tuple else key for key in value]
            inner = [*value.values(), *(k for k in keys if isinstance(k, ({plain}, {slotted})))]
        elif isinstance(value, weakref.WeakKeyDictionary): inner = value.values()
        elif isinstance(value, set): inner = value
        elif isinstance(value, {plain}): inner = [v for _, v in sorted(vars(value).items())]
        elif isinstance(value, {slotted}): inner = value.{a}, value.{b}
        inner = [each for each in inner if not isinstance(each, (int, float, str, type(None)))]
        value = draw.choice(inner) if inner else value
    step = draw.randrange(4)
    if isinstance(value, (list, collections.deque)):
        if step == 0 or not value: value.insert(draw.randint(0, len(value)), new)
        elif step == 1: value.reverse()
        elif step == 2: del value[draw.randrange(len(value))]
        else: value[draw.randrange(len(value))] = new
    elif isinstance(value, dict):
        key = draw.choice([*value, 2**40 + seed % 3, "{a}", (1, seed % 2)])
        if step == 0: value.pop(key, None)
        elif step == 1: value[key] = value.pop(key, new)
        else: value[key] = new
        if isinstance(new, {plain}) and HAS_ODD_CONTAINERS: value[new] = step
    elif isinstance(value, weakref.WeakKeyDictionary):
        if step == 0: value.clear()
        else: value[draw.choice(ANCHORS)] = new
    elif isinstance(value, weakref.WeakValueDictionary):
        if step == 0: value.pop(1, None)
        else: value[step] = draw.choice(ANCHORS)
    elif isinstance(value, weakref.WeakSet):
        value.clear()
        if step: value.add(draw.choice(ANCHORS))
    elif isinstance(value, set):
        value ^= {{step}}
    elif isinstance(value, np.ndarray):
        value[step % len(value)] += 1
    elif isinstance(value, ({plain}, {slotted})):
        setattr(value, draw.choice(["{a}", "{b}"]), new)
"""


# From this seed on, libraries also have weak containers, sets of objects, and objects as keys.
FIRST_WITH_ODD_CONTAINERS = 10_000


class Library:
    def __init__(self, seed):
        self.has_odd_containers = seed >= FIRST_WITH_ODD_CONTAINERS
        self.draw = random.Random(seed)
        self.name = f"{self.word()}{seed}"
        self.words = {each: self.word() for each in ("plain", "slotted", "show", "edit", "a", "b")}
        self.describe, self.getters, self.setters, self.managers = self.word(), [], [], []
        parts = [HEAD.format(**self.words), EDIT.format(**self.words)]
        parts.append(f"HAS_ODD_CONTAINERS = {self.has_odd_containers}")
        parts.append("ANCHORS = [{plain}, {slotted}, {plain}()]".format(**self.words))
        for _ in range(self.draw.randint(2, 6)):
            parts.append(self.place())
        reads = ", ".join(f"{getter}()" for getter in self.getters)
        parts.append(f"def {self.describe}(): return {self.words['show']}([{reads}], {{}})")
        self.source = "\n".join(parts) + "\n"

    def word(self):
        start = self.draw.choice(["", "", "_"])
        return start + "".join(self.draw.choices(string.ascii_letters, k=7))

    def value(self, depth, prefix=""):
        """Write an expression. Outside the library, `prefix` leads to its names."""
        draw, words = self.draw, self.words
        if depth == 0 or draw.random() < 0.25:
            return draw.choice(["None", "0", "1", "2.5", "'s'", "(1, 2)", "{1}", "np.ones(2)"])
        first, second = self.value(depth - 1, prefix), self.value(depth - 1, prefix)
        if self.has_odd_containers and draw.random() < 0.5:
            instance = f"{prefix}{words['plain']}({words['a']}={first})"
            return draw.choice(
                [
                    f"{{(int, 'key'): {first}, frozenset([str]): {second}}}",
                    f"{{{instance}: {second}}}",
                    f"{{({instance}, 1): {second}}}",
                    f"{{{prefix}{words['slotted']}({first}, 0): {second}}}",
                    f"{{{instance}}}",
                    f"weakref.WeakKeyDictionary({{{prefix}ANCHORS[{draw.randrange(3)}]: {first}}})",
                    f"weakref.WeakValueDictionary({{1: {prefix}ANCHORS[{draw.randrange(3)}]}})",
                    "weakref.WeakSet()",
                ]
            )
        return draw.choice(
            [
                f"[{first}, {second}]",
                f"{{'{self.word()}': {first}, {2**33}: {second}}}",
                f"collections.OrderedDict(one={first}, two={second})",
                f"collections.deque([{first}, {second}])",
                f"{prefix}{words['plain']}({words['a']}={first}, {words['b']}={second})",
                f"{prefix}{words['slotted']}({first}, {second})",
            ]
        )

    def place(self):
        names = {"n": self.word(), "k": self.word(), "x": self.value(3), "v": "new"}
        if self.getters and self.draw.random() < 0.2:
            names["x"] = f"[{self.draw.choice(self.getters)}()]"
        define, read, put = (each.format(**names) for each in self.draw.choice(PLACES))
        getter, setter, manager = self.word(), self.word(), self.word()
        self.getters.append(getter)
        self.setters.append(setter)
        self.managers.append(manager)
        return (
            f"{define}\ndef {getter}(): return {read}\n"
            f"def {setter}(new):\n    {put}\n    return new\n"
            f"@contextlib.contextmanager\ndef {manager}(new):\n"
            f"    old = {getter}(); {setter}(new); yield; {setter}(old)"
        )

    def statement(self):
        draw = self.draw
        getter, setter = draw.choice(self.getters), draw.choice(self.setters)
        new = draw.choice(
            [self.value(2, "lib.")] * 3
            + [f"lib.{draw.choice(self.getters)}()", "mine", f"lambda: {draw.randrange(9)}"]
        )
        edit = f"lib.{self.words['edit']}"
        return draw.choice(
            [
                f"lib.{setter}({new})",
                f"result = [lib.{setter}({new})]",
                f"{edit}(lib.{getter}(), {draw.randrange(999)}, {new})",
                f"{edit}(lib.{getter}(), {draw.randrange(999)}, {new})",
                f"{edit}(mine, {draw.randrange(999)}, {self.value(1, 'lib.')})",
                f"with lib.{draw.choice(self.managers)}({new}): compare(live)",
                f"with mock.patch.object(lib, '{getter}', lambda: 7): compare(live)",
            ]
        )

    def cells(self):
        yield f"import {self.name} as lib\nmine = [0]\nlook = lambda: lib.{self.describe}()"
        for _ in range(self.draw.randint(1, 3)):
            lines = [self.statement() for _ in range(self.draw.randint(1, 5))]
            yield "\n".join([*lines, "compare(live)"])
        yield "with mp.Pool(1) as new: compare(new)"


def with_chance(source):
    """Make each import of a library draw other numbers. A worker keeps its own thread-local data."""
    has_local_data = "threading.local()" in source
    return source if has_local_data else source.replace("2.5", "__import__('random').random()")


WORKERS = {
    "forked": {},
    "warm": {"XSPAWN_FORK": "0"},
    "cold": {"XSPAWN_FORK": "0", "XSPAWN_WARM": "0"},
    "in place of forks": {"XSPAWN_THREADS": "1"},
}


def check(start_kernel, tmp_path, workers, seeds):
    kernel = start_kernel(env={**WORKERS[workers], "PYTHONUSERBASE": str(tmp_path / "user")})
    installed = tmp_path / kernel.value("__import__('site').getusersitepackages()")
    installed.mkdir(parents=True)
    libraries = [Library(seed) for seed in seeds]
    for seed, library in zip(seeds, libraries, strict=True):
        folder = installed if seed % 2 else kernel.folder
        if workers == "in place of forks" and folder is not installed:
            library.source = with_chance(library.source)
        (folder / f"{library.name}.py").write_text(library.source)
    kernel.run(f"""
        import collections, importlib, weakref, numpy as np
        from unittest import mock
        sys.path.append({str(installed)!r})
        importlib.invalidate_caches()
        live = mp.Pool(1)
        def compare(pool):
            seen, expected = pool.apply(look), look()
            assert seen == expected, f"\\n{{seen}}\\n{{expected}}"
    """)
    for seed, library in zip(seeds, libraries, strict=True):
        cells = list(library.cells())
        if workers == "forked":  # These workers inherit the library, with some changes.
            cells.insert(2, "live.terminate()\nlive = mp.Pool(1)")
        elif workers == "in place of forks":  # It could not get a value that is patched out.
            cells.insert(1, "compare(live)")
        for count, cell in enumerate(cells, 1):
            out = kernel.attempt(cell + ";", store_history=False)
            story = "\n# %%\n".join([library.source, *cells[:count]])
            assert out.without_hints == "", f"seed {seed}\n{story}\n{out.text}"
        kernel.outputs.clear()


@pytest.mark.parametrize(
    ("workers", "seeds"),
    [
        ("warm", range(40)),
        ("cold", range(100, 108)),
        ("forked", range(200, 240)),
        ("warm", range(10_000, 10_030)),
        ("forked", range(10_100, 10_130)),
        ("in place of forks", [*range(300, 340, 2), 824]),
        # In these, an import's container is displaced, freed, or shared by two places.
        ("warm", [1121, 1782, 1860, 1886]),
        ("forked", [1088, 1342, 1830, 2331, 3698, 4553, 4803, 5593]),
    ],
)
def test_generated_libraries(start_kernel, tmp_path, workers, seeds):
    check(start_kernel, tmp_path, workers, seeds)


@pytest.mark.soak
@pytest.mark.parametrize("first", [*range(1000, 3500, 50), *range(11_000, 13_500, 50)])
def test_many_generated_libraries(start_kernel, tmp_path, first):
    workers = ["warm", "forked", "warm", "forked", "cold"][first // 50 % 5]
    check(start_kernel, tmp_path, workers, range(first, first + 50))


@pytest.mark.soak
@pytest.mark.parametrize("first", range(400, 1000, 100))
def test_many_libraries_whose_imports_draw_numbers(start_kernel, tmp_path, first):
    check(start_kernel, tmp_path, "in place of forks", range(first, first + 100, 2))
