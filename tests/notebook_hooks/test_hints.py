"""Beginners' mistakes that give no error are pointed out, and correct code is left alone."""

import re

import pytest

from conftest import with_both_kinds

pytestmark = pytest.mark.slow

IMPORTS = "import collections, functools, queue, threading\n"
# Each has a definition, a use, and a pattern for the hint.
MISTAKES = {
    "counter": (
        "total = 0\ndef add(n):\n    global total\n    total += n",
        "with mp.Pool(2) as pool: pool.map(add, range(5))\nprint(total)",
        r"changed `total` at In\[\d+\] line 4.*Return the result",
    ),
    "list": (
        "results = []\ndef work(n):\n    results.append(n * n)",
        "run_process(work, 3)\nlen(results)",
        r"changed `results` at In\[\d+\] line 3",
    ),
    "dict in one statement": (
        "found = {}\ndef work(n):\n    found[n] = 1\ndef main():\n    list(ProcessPoolExecutor(1).map(work, [1]))\n    return found",
        "main()",
        r"changed `found` at In\[\d+\] line 3",
    ),
    "attribute": (
        "class Box: size = 0\nbox = Box()\ndef grow(): box.size = 5",
        "in_worker(grow)\nbox.size",
        "changed `box`",
    ),
    "threading lock": (
        "guard, count = threading.Lock(), mp.Value('i', 0)\ndef add():\n    with guard:\n        count.value += 1",
        "run_process(add)",
        r"`guard` at In\[\d+\] line 3 is a threading.Lock.*multiprocessing.Lock",
    ),
    "queue": (
        "box = queue.Queue()\ndef send():\n    box.put(1)",
        "run_process(send)",
        r"`box` at In\[\d+\] line 3 is a queue.Queue.*multiprocessing.Queue",
    ),
    "queue as an argument": (
        "def send(out):\n    out.put(1)",
        "run_process(send, queue.Queue())",
        "an argument .* is a queue.Queue",
    ),
}
CORRECT = {
    "cache": "cache = {}\ndef f(n):\n    if n not in cache:\n        cache[n] = n * n\n    return cache[n]\nin_worker(f, 2)\ncache",
    "lazy global": "model = None\ndef f():\n    global model\n    if model is None:\n        model = 5\n    return model\nin_worker(f)\nmodel",
    "initializer": "db = None\ndef connect():\n    global db\n    db = 5\nwith mp.Pool(1, connect) as pool: pool.apply(lambda: db)\ndb",
    "never read": "calls = 0\ndef f():\n    global calls\n    calls += 1\n    return calls\nin_worker(f)",
    "not changed": "log = []\ndef f(n):\n    if n < 0: log.append(n)\nin_worker(f, 1)\nlog",
    "shared": "count = mp.Value('i')\ndef f():\n    count.value += 1\nrun_process(f)\ncount.value",
    "manager": "found = mp.Manager().dict()\ndef f():\n    found[1] = 2\nrun_process(f)\nfound[1]",
    "lock for its threads": "guard = threading.Lock()\ndef inner():\n    with guard: print(end='')\ndef f():\n    (t := threading.Thread(target=inner)).start(); t.join()\nrun_process(f)",
    "a lock that is only looked at": "held = threading.Lock()\ndef f():\n    print(held.locked())\nrun_process(f)",
    "its own queue": "todo = queue.Queue()\ndef f():\n    todo.put(1)\n    return todo.get()\nin_worker(f)",
}
# Each has a variable of its own, since a hint is given once for a name. Line 2 changes it.
LOST_ARGUMENTS = {
    "squares": "def work(out, n):\n    out.append(n)\nsquares = []\nrun_process(work, squares, 3)\nsquares",
    "second": """def work(out):
    out.add(1)
first, second = set(), set()
children = [mp.Process(target=work, args=[each]) for each in (first, second)]
for child in children: child.start()
for child in children: child.join()
print(second)""",
    "by_keyword": """def work(*, out):
    out["a"] = out.get("a", 0) + 1
    return out
if True:
    by_keyword = {}
    (child := mp.Process(target=work, kwargs={"out": by_keyword})).start()
    child.join()
    print(by_keyword)""",
    "local": """def work(n, out):
    out[n] = n * n
def main():
    local = [0] * 3
    for n in range(3): run_process(work, n, local)
    return local
main()""",
    "of_a_task": """def work(out):
    out += [1]
of_a_task = []
with mp.Pool(1) as pool: pool.apply_async(work, args=(of_a_task,)).get()
len(of_a_task)""",
    "submitted": """def note(items, n):
    if n == 2: items.append(n)
def work(n, out): note(out, n)
submitted = collections.deque()
with ProcessPoolExecutor(1) as pool:
    for n in range(3): pool.submit(work, n, out=submitted)
submitted""",
    "table": """def work(out):
    out["double"] = 2 * out.price
import pandas as pd
table = pd.DataFrame({"price": [1]})
run_process(work, table)
table""",
    "account": """class Account:
    def pay(self, other): other.total = 5
account = Account()
run_process(Account().pay, account)
vars(account)""",
}
ADD = "def add(out): out.append(1)\n"
RIGHT_ARGUMENTS = {
    "never read": ADD + "a = []\nrun_process(add, a)",
    "only handed on": ADD
    + "b = []\nrun_process(add, b)\nchild = mp.Process(target=add, args=(b,))",
    "bound again": ADD + "c = []\nrun_process(add, c)\nc = []\nc",
    "filled by the notebook": ADD + "if d := [0]: run_process(add, d); d.append(1)\nd",
    "a local that is never read": ADD + "def main():\n    e = []\n    run_process(add, e)\nmain()",
    "a proxy": ADD
    + "with mp.Manager() as manager:\n    f = manager.list()\n    run_process(add, f)\n    assert list(f) == [1]",
    "shared values": "def put(out): out[0].value = 1\ng = [mp.Value('i')]\nrun_process(put, g)\nassert g[0].value",
    "a shared array": "def put(out): out[0] = 1\nh = mp.RawArray('i', 1)\nrun_process(put, h)\nassert h[0]",
    "not changed": "def keep(out, n):\n    if n < 0: out.append(n)\ni = []\nrun_process(keep, i, 1)\ni",
    "a copy is changed": "def grow(out):\n    out = list(out)\n    out.append(1)\nj = []\nrun_process(grow, j)\nj",
    "returned": "def median(xs):\n    xs.sort()\n    middle = xs[1]\n    return middle\nk = [3, 1, 2]\nassert in_worker(median, k) == 2\nk",
    "sent through a queue": "def drain(todo, box):\n    while todo: box.put(todo.pop())\nl, box = [1], mp.Queue()\nrun_process(drain, l, box)\nassert l == [box.get()]",
    "stored in a shared value": "def least(xs, out):\n    xs.sort()\n    out.value = xs[0]\nm = [2, 1]\nrun_process(least, m, mp.Value('i'))\nm",
}
ENDED_POOLS = {
    "result.get()": "result = pool.apply_async(time.sleep, [60])",
    "list(results)": "results = pool.imap(time.sleep, [60])",
}
DEADLOCKS = {
    "two locks": (
        """a, b, both = mp.Lock(), mp.Lock(), mp.Barrier(2)
def take(first, second):
    with first:
        both.wait()
        with second: pass
children = [mp.Process(target=take, args=pair) for pair in [(a, b), (b, a)]]
for child in children: child.start()
children[0].join()""",
        r"notebook waits for a process to end at In\[\d+\] line 8.* wait for a lock at In\[\d+\] line 5.*same order",
    ),
    "join before get": (
        "box = mp.Queue()\nchild = mp.Process(target=lambda: box.put(bytes(10**6)))\nchild.start()\nchild.join()",
        r"line 4.*waits for its queue to be emptied.*Get the items first",
    ),
    "get that nobody answers": (
        "box = mp.Queue()\nrun_process(box.put, 1)\nbox.get()\nbox.get()",
        r"notebook waits for an item in a queue at In\[\d+\] line 4.*no worker is at work",
    ),
    "no final None": (
        "box = mp.Queue()\ndef read():\n    while box.get() is not None: pass\nbox.put(1); run_process(read)",
        r"waits for an item in a queue at In\[\d+\] line 3.*final None",
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_pointed_out_once(kernel, name):
    definition, use, pattern = MISTAKES[name]
    kernel.run(IMPORTS)
    kernel.run(definition)
    text = kernel.run(use).text
    assert re.search(pattern, text, re.DOTALL) and text.count("hint:") == 1, text
    assert "hint:" not in kernel.run(use).text


def test_correct_code_draws_no_hint(either):
    either.run(IMPORTS)
    assert [name for name, code in CORRECT.items() if "xspawn" in either.run(code).text] == []


@with_both_kinds
def test_a_change_to_an_argument_is_pointed_out_if_it_is_lost(either):
    either.run(IMPORTS)
    for name, code in LOST_ARGUMENTS.items():
        hints = re.findall("hint: .*", either.run(code).text)
        pattern = rf"changed `{name}` at In\[\d+\] line 2, .* got as an argument"
        assert len(hints) == 1 and re.search(pattern, hints[0]), (name, hints)
    noisy = [name for name, code in RIGHT_ARGUMENTS.items() if "xspawn" in either.run(code).text]
    assert noisy == []


@with_both_kinds
def test_a_wait_for_a_pool_that_has_ended_is_pointed_out(either):
    for wait, start in ENDED_POOLS.items():
        code = f"with mp.Pool(1) as pool:\n    {start}\n{wait}"
        out = either.interrupt_when(code, lambda out: "Nothing has been stopped" in out.text)
        place = rf"at In\[\d+\] line 3 \(`{re.escape(wait)}`\)"
        assert re.search(f"hint: .* pool has ended {place}.* inside the block", out.text), out.text
        assert out.error == "KeyboardInterrupt"


def test_a_wait_for_a_closed_pool_draws_no_hint(kernel):
    out = kernel.run("""
        with mp.Pool(1) as pool:
            result = pool.apply_async(time.sleep, [3.5])
            pool.close()
            result.get()
        result.get()
    """)
    assert out.text == ""


def test_hints_can_be_turned_off(kernel):
    kernel.run(IMPORTS + "%xspawn config hints off")
    assert not any("hint:" in kernel.run(f"{a}\n{b}").text for a, b, _ in MISTAKES.values())
    assert "hint:" not in kernel.run(LOST_ARGUMENTS["squares"]).text


@pytest.mark.parametrize("name", DEADLOCKS)
def test_a_deadlock_is_described(kernel, name):
    code, pattern = DEADLOCKS[name]
    out = kernel.interrupt_when(code, lambda out: "Nothing has been stopped" in out.text)
    assert re.search(f"a deadlock: .*{pattern}", out.text), out.text


def test_a_long_wait_is_no_deadlock(kernel):
    out = kernel.run("""
        import threading
        box, done = mp.Queue(), mp.Queue()
        def relay(): done.put(box.get())
        def slow(): time.sleep(5); box.put(1)
        for target in relay, slow: mp.Process(target=target).start()
        done.get()
        threading.Timer(4, box.put, [2]).start()
        box.get();
    """)
    assert out.text == ""


def test_many_short_waits_at_one_line_are_no_deadlock(kernel):
    out = kernel.run("""
        import subprocess
        box = mp.SimpleQueue()
        run_process(abs, 1)
        feed = "import multiprocessing.connection as c, time\\nend = c.Connection(1)\\n"
        feed += "for n in range(40, -1, -1): time.sleep(0.1); end.send(n)"
        feeder = subprocess.Popen([sys.executable, "-c", feed], stdout=box._writer.fileno())
        while box.get(): pass
        feeder.wait();
    """)
    assert out.text == ""
