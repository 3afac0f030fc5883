"""Beginners' mistakes that give no error are pointed out, and correct code is left alone."""

import re

import pytest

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
    "its own queue": "todo = queue.Queue()\ndef f():\n    todo.put(1)\n    return todo.get()\nin_worker(f)",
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


def test_hints_can_be_turned_off(kernel):
    kernel.run(IMPORTS + "%xspawn config hints off")
    assert not any("hint:" in kernel.run(f"{a}\n{b}").text for a, b, _ in MISTAKES.values())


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
