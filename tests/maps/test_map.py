"""xspawn.map: bad items, stops, threads and sweeps. test_map_resuming.py has those with a name."""

import re
import subprocess
import sys

import pytest

from conftest import with_both_kinds
from harness import wait_until

pytestmark = pytest.mark.progress

NOTE = """
def note(n):
    with open("calls", "a") as file:
        file.write(f"{n}\\n")
def calls():
    with open("calls") as file:
        found = sorted(map(int, file.read().split()))
    os.remove("calls")
    return found
"""


@pytest.mark.parametrize(
    "forks", [pytest.param("forked", marks=pytest.mark.cross_section), "clean"], indirect=True
)
def test_a_bad_item_costs_only_itself(notebook):
    notebook.run(NOTE)
    out = notebook.attempt("""
        import ctypes
        class Torn(Exception): pass
        def work(n):
            note(n)
            if n in (300, 301, 1500): raise Torn(f"file {n} is torn")
            if n == 700: ctypes.string_at(0)
            if n == 1100: sys.exit(3)
            if n == 1300: return (lambda: (yield))()
            return n * n
        xspawn.map(work, range(2000), workers=2, retries=1)
    """)
    assert out.error == "Torn", out.text
    assert "6 of 2000 items failed, and 1994 finished" in out.text
    assert re.search(r"Torn for 3 items: file 300 is torn\n +item 300: 300\n +item 301", out.text)
    assert out.text.count("raise Torn") == 1
    bad = [300, 301, 700, 1100, 1300, 1500]
    assert notebook.value("calls()") == sorted([*range(2000), *bad])
    notebook.run("job = xspawn.last(); errors = job.errors")
    assert notebook.value("{n: type(e).__name__ for n, e in errors.items()}") == {
        **dict.fromkeys([300, 301, 1500], "Torn"),
        **{700: "WorkerLost", 1100: "WorkerLost", 1300: "TypeError"},
    }
    assert notebook.value("type(errors[301]) is Torn, job.state") == (True, "failed")
    assert "SIGSEGV" in notebook.value("str(errors[700])")
    assert notebook.value("job.results") == {n: n * n for n in range(2000) if n not in bad}

    # The other items do next to nothing, so that none of them is late on a busy machine.
    out = notebook.attempt("""
        def stall(n):
            if n == 900: note(n); time.sleep(600)
            return n
        xspawn.map(stall, range(2000), workers=2, timeout=1.5, retries=1)
    """)
    assert (out.error, "1 of 2000 items failed" in out.text) == ("TimeoutError", True), out.text
    assert "time.sleep(600)" in notebook.value("str(xspawn.last().errors[900])")
    assert notebook.value("calls(), len(xspawn.last().results)") == ([900, 900], 1999)
    assert notebook.value("mp.active_children()") == []


@with_both_kinds
def test_items_and_results_of_every_size_are_private_copies(notebook):
    notebook.run("""
        import dataclasses, functools, numpy as np, pathlib
        @dataclasses.dataclass
        class Box: values: object
        def bump(item):
            box, n = item
            box.values += n
            return Box(box.values)
        shared = Box(np.zeros(100_000))
        items = [(shared, n) for n in range(5)]
        def check(boxes):
            assert [(type(box), box.values.mean()) for box in boxes] == [(Box, n) for n in range(5)]
        check(xspawn.map(bump, items))
        job = xspawn.map(bump, items, wait=False)
        shared.values += 100
        check(job.result())

        odd = [None, True, 2**70, -0.5, "\\udc80", b"x" * 300_000, {"a": (1, [2])}, {3}, pathlib.Path("p")]
        assert xspawn.map(lambda item: item, odd) == odd
        assert xspawn.map(lambda f: f(3), [abs, lambda n: n + 1, functools.partial(pow, 2)]) == [3, 4, 8]
        assert xspawn.map(str, []) == [] and xspawn.map(str, iter([])) == []
        assert xspawn.map(lambda n: xspawn.map(abs, [-n, n]), [1, 2]) == [[1, 1], [2, 2]]
        xspawn.Job(job.id)._folder.remove()

        import gc, weakref
        gc.disable()
        boxes = [Box(n) for n in range(3)]
        references = list(map(weakref.ref, boxes + xspawn.map(lambda box: box, boxes)))
        del boxes
        gc.enable()
        assert not any(each() for each in references)
    """)


def test_a_generator_is_read_as_workers_are_free(notebook):
    notebook.run(NOTE)
    notebook.run("""
        leads = []
        def settings():
            same = {}
            for n in range(30):
                leads.append(n - (len(open("calls").readlines()) if n > 2 else 0))
                same["n"] = n
                yield same
        def work(item):
            note(item["n"])
            time.sleep(0.03)
            return item["n"]
        assert xspawn.map(work, settings(), workers=2) == list(range(30))
        assert max(leads) <= 3, leads
    """)
    out = notebook.attempt("xspawn.map(abs, (10 // n for n in (5, 2, 0, 1)))")
    assert out.error == "ZeroDivisionError"
    assert notebook.value("xspawn.last().results") == {0: 2, 1: 5}


def test_the_items_behind_a_slow_one_go_to_another_worker(notebook):
    notebook.run("""
        def work(n):
            while n == 500 and not os.path.exists("501"): time.sleep(0.01)
            if n == 501: open("501", "w").close()
        xspawn.map(work, range(1000), workers=2, timeout=60)
    """)


def test_the_stop_button_keeps_results_and_gives_a_grace(either):
    either.run("""
        def work(n):
            while n >= 3 and not xspawn.stopping(): time.sleep(0.02)
            return n
    """)
    is_held_up = lambda out: re.search(r"3 of 9 done .* left \| item 3 has run for .*: 3", out.text)
    out = either.interrupt_when("xspawn.map(work, range(9), workers=2)", is_held_up)
    assert out.error == "KeyboardInterrupt"
    assert "3 of 9 items had finished" in out.text
    assert out.displays[-1] == {"text/plain": ""}
    assert either.value("xspawn.last().results, xspawn.last().state") == (
        {0: 0, 1: 1, 2: 2},
        "stopped",
    )

    call = "xspawn.map(work, range(9), workers=2, grace=60, name='graceful')"
    out = either.interrupt_when(call, is_held_up)
    assert (out.error, either.value("len(xspawn.last().results)")) == ("KeyboardInterrupt", 5)
    # The two that returned early are not taken for finished.
    assert "reused 3 of 9" in either.run(f"job = {call[:-1]}, wait=False)").text
    either.run("job.stop(0); assert job.state == 'stopped'")
    either.run("for job in xspawn.jobs('graceful'): job._folder.remove()")


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        ("map(note(0), [1])", "TypeError", "without calling it"),
        ("map(lambda a, b: 0, [1])", "TypeError", "with one item"),
        ("map(note, 5)", "TypeError", "iterable"),
        ("map(note, range(10**12))", "ValueError", "at most 100,000,000 items"),
        ("map(note, [1], workers=0)", "ValueError", "at least 1"),
        ("map(note, [1], workers='all')", "ValueError", 'a number or "gpu"'),
        ("map(note, [1], workers=10**6)", "ValueError", "max_workers"),
        ("map(note, [1], timeout=0)", "ValueError", "positive"),
        ("map(note, [1], retries=-1)", "ValueError", "at least 0"),
        ("map(note, [1], name='../up')", "ValueError", "with no /"),
        ("map(note, [1], engine='ray')", "ValueError", "no engine 'ray'"),
        ("map(note, [1, threading.Lock()], name='x')", "TypeError", "index 1, a _thread.lock"),
        ("map(draw, [1], detach=True)", "NotSent", "`numbers` (from cell"),
    ],
)
def test_bad_input_is_refused_before_any_work(notebook, call, error, text):
    notebook.run("""
        import threading
        numbers = (n for n in range(3))
        def note(n): n and open("worked", "w").close()
        def draw(n): return next(numbers)
        before = xspawn.jobs()
    """)
    out = notebook.attempt(f"xspawn.{call}")
    assert (out.error, text in out.text) == (error, True), out.text
    assert not (notebook.folder / "worked").exists()
    notebook.run("assert xspawn.jobs() == before")


def test_a_failing_initializer_ends_the_map_and_devices_are_shared_out(start_kernel, fake_cuda):
    kernel = start_kernel(env={**fake_cuda, "CUDA_VISIBLE_DEVICES": "4,6,7"})
    kernel.run("""
        def meet(n, count):
            open(f"here-{count}-{n}", "w").close()
            while not all(os.path.exists(f"here-{count}-{k}") for k in range(count)): time.sleep(0.01)
            return os.environ["CUDA_VISIBLE_DEVICES"]
        assert sorted(xspawn.map(lambda n: meet(n, 3), range(3), workers="gpu")) == ["4", "6", "7"]
        assert xspawn.map(lambda n: meet(n, 1), [0], workers="gpu", nprocs=2) == [["4,6", "4,6"]]

        @xspawn.initializer
        def set_up(): raise OSError("no licence")
    """)
    out = kernel.attempt("xspawn.map(abs, range(100))")
    assert (out.error, "no licence" in out.text) == ("WorkerLost", True)


@with_both_kinds
def test_a_worker_that_has_lost_its_gpu_takes_no_further_item(notebook):
    """tests/cases/gpu has this with a real device-side assert."""
    out = notebook.run("""
        def refuse():
            raise RuntimeError("CUDA error")
        def use_gpu(n):
            from xspawn._workers import gpus
            if n % 100 == 50:
                gpus.wait = refuse
            gpus.wait()
            return n
        try:
            xspawn.map(use_gpu, range(1000), workers=2)
        except RuntimeError:
            failed, count = sorted(xspawn.last().errors), len(xspawn.last().results)
    """)
    assert notebook.value("failed, count") == ([*range(50, 1000, 100)], 990)
    assert "CUDA error" not in out.text


def test_threads_are_limited_to_fit(notebook):
    notebook.run("""
        import numpy, threadpoolctl
        def threads(n): return numpy and {each["num_threads"] for each in threadpoolctl.threadpool_info()}
        cores, before = len(os.sched_getaffinity(0)), threads(0)
        assert xspawn.map(threads, range(cores), workers=cores) == [{1}] * cores
        assert threads(0) == before and "OMP_NUM_THREADS" not in os.environ
    """)


SWEEP = """
def fit(config):
    rank = int(os.environ["RANK"])
    if config["lr"] == 3 and rank == 1 and not os.path.exists("mended"): raise ValueError("diverged")
    for step in range(3):
        xspawn.report(step=step, loss=config["lr"] / (step + 1) + rank)
    return rank, os.environ["WORLD_SIZE"]
configs = [{"lr": lr} for lr in (6, 3)]
"""


def test_a_sweep_of_launches_has_a_curve_and_a_row_for_each_item(notebook):
    notebook.run(SWEEP)
    call = "xspawn.map(fit, configs, nprocs=2, workers=2, name='sweep')"
    out = notebook.attempt(call)
    assert (out.error, "item 1: {'lr': 3}" in out.text) == ("ValueError", True), out.text
    (notebook.folder / "mended").touch()
    out = notebook.run(f"assert {call} == [[(0, '2'), (1, '2')]] * 2")
    assert "reused 1 of 2" in out.text
    chart = [data["text/plain"] for data in out.displays if "text/html" in data][-1]
    assert re.fullmatch(
        r"loss +sweep/item 0 \({'lr': 6}\) +\S+ +2\s+loss +sweep/item 1 \({'lr': 3}\) +\S+ +1\s*",
        chart,
    ), chart
    assert notebook.value("xspawn.last().rows()") == [
        {"item": 0, "state": "succeeded", "config.lr": 6, "step": 2, "loss": 2.5},
        {"item": 1, "state": "succeeded", "config.lr": 3, "step": 2, "loss": 1.5},
    ]
    assert "sweep/item 1" in notebook.run("xspawn.jobs('sweep')[-1:].plot('loss')").text
    assert "def fit" in notebook.value("xspawn.last().source")
    notebook.run("for job in xspawn.jobs('sweep'): job._folder.remove()")


def test_a_detached_map_outlives_its_kernel_and_obeys_the_command(xspawn, start_kernel):
    cell = """
        import dataclasses
        @dataclasses.dataclass
        class Row: n: int
        def work(n):
            while n == 40 and not os.path.exists("/" + GATE): time.sleep(0.02)
            if n == 7 and not os.path.exists("/" + GATE): os._exit(9)
            assert "RANK" not in os.environ
            print("at", n) if n == 3 else None
            return Row(n)
    """.replace("GATE", repr(str(gate := xspawn.folder / "gate")))
    first = start_kernel()
    first.run(cell)
    first.run("job = xspawn.map(work, range(50), workers=2, name='rows', detach=True)")
    wait_until(lambda: first.value("len(job.results)") == 48, 60)
    first.manager.shutdown_kernel()
    assert xspawn.state(xspawn.jobs()[0]["id"]) == "running"
    xspawn("stop", "rows")
    log = xspawn("logs", "rows").stdout
    assert "at 3" in log
    assert "48 of 50 items had finished, and 1 had failed" in log

    second = start_kernel()
    assert second.value("[row.n for row in xspawn.Job('rows').results.values()][:3]") == [0, 1, 2]
    second.run(cell)
    gate.touch()
    assert (
        "reused 48 of 50"
        in second.run("xspawn.map(work, range(50), name='rows', detach=True)").text
    )
    second.run("assert xspawn.attach('rows') == [Row(n) for n in range(50)]")
    xspawn("wait", "rows")
    second.run("job = xspawn.map(lambda n: 1 / n, [1, 0], detach=True)")
    assert "ZeroDivisionError for 1 item" in xspawn("wait", second.value("job.id"), code=1).stderr
    assert len(xspawn("rm", "rows").stdout.split()) == 2
    wait_until(lambda: not first.processes())


def test_a_script_maps_without_a_guard(xspawn):
    script = "import xspawn\nK = 3\nprint(xspawn.map(lambda n: K * n, range(4), name='script'))\n"
    command = [sys.executable, xspawn.write("script.py", script)]
    for reuses in (False, True):
        done = subprocess.run(
            command, cwd=xspawn.folder, capture_output=True, text=True, timeout=90
        )
        assert (done.stdout, "reused 4 of 4" in done.stderr) == ("[0, 3, 6, 9]\n", reuses), (
            done.stderr
        )
