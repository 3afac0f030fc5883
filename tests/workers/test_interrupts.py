"""The stop button, and looking at workers without stopping them."""

import re

import psutil
import pytest

from harness import wait_until

pytestmark = pytest.mark.slow

STUCK = """
def stuck(how="wait"):
    import ctypes
    if how == "deaf":
        signal.signal(signal.SIGINT, signal.SIG_IGN); signal.signal(signal.SIGTERM, signal.SIG_IGN)
    print("stuck", flush=True)
    ctypes.PyDLL(None).sleep(600) and ctypes.PyDLL(None).sleep(600) if how == "native" else time.sleep(600)
"""


def both_stuck(out):
    return out.text.count("stuck\n") == 2


@pytest.mark.cross_section
@pytest.mark.parametrize("how", ["wait", "deaf", "native"])
@pytest.mark.parametrize(
    "code",
    [
        "with ProcessPoolExecutor(2) as pool:\n    list(pool.map(stuck, [how] * 50))",
        "with ProcessPoolExecutor(2, mp.get_context('fork')) as pool:\n    list(pool.map(stuck, [how] * 50))",
        "children = [mp.Process(target=stuck, args=(how,)) for _ in 'ab']\n"
        "for child in children: child.start()\nchildren[0].join()",
    ],
    ids=["executor", "forks", "processes"],
)
def test_stop_shows_where_workers_were_and_ends_them(notebook, code, how):
    notebook.run(STUCK + f"how = {how!r}")
    out = notebook.interrupt_when(code, both_stuck)
    assert out.error == "KeyboardInterrupt"
    assert re.search(r"(workers 1, 2|Process-\d+, Process-\d+) at In\[\d+\] line 6", out.text), (
        out.text
    )
    assert notebook.run("for child in mp.active_children(): child.join()", within=10).text == ""
    assert ") failed" not in out.text
    assert "killed" not in out.text


@pytest.mark.parametrize(
    "call", ["pool.map(stuck, range(10**6), 1)", "list(pool.imap(stuck, iter(int, 1)))"]
)
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_stop_drops_a_live_pools_queued_work_and_keeps_the_pool(notebook, call, method):
    notebook.run(STUCK + f"pool = mp.get_context({method!r}).Pool(2)")
    notebook.run("pids = {child.pid for child in mp.active_children()}")
    assert notebook.interrupt_when(call, both_stuck).error == "KeyboardInterrupt"
    notebook.run("assert pool.apply(os.getpid) in pids\npool.close(); pool.join()", within=10)


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_stop_spares_what_earlier_cells_started(notebook, method):
    notebook.run(f"context = mp.get_context({method!r})")
    notebook.run("""
        def until_go():
            while not os.path.exists("go"):
                time.sleep(0.01)
            return "done"
        idle, busy, background = context.Pool(1), context.Pool(1), context.Process(target=until_go)
        pid, later = idle.apply(os.getpid), busy.apply_async(until_go)
        background.start()
    """)
    code = "manager = mp.Manager(); kept = manager.list([1]); print('waiting'); background.join()"
    out = notebook.interrupt_when(code, lambda out: "waiting" in out.text)
    assert "until_go" not in out.text
    notebook.run("""
        open("go", "w").close(); background.join()
        assert (background.exitcode, later.get(), idle.apply(os.getpid), kept[0]) == (0, "done", pid, 1)
        idle.terminate(); busy.terminate(); manager.shutdown()
    """)


def test_a_stop_anywhere_in_the_librarys_submit_leaves_an_executor_that_ends(notebook):
    notebook.run("""
        import inspect, itertools
        SUBMIT = inspect.unwrap(ProcessPoolExecutor.submit).__code__
        def submit_until_call(executor, number):
            calls = itertools.count()
            def strike(frame, event, _):
                if event == "call" and frame.f_back.f_code is SUBMIT and next(calls) == number:
                    raise KeyboardInterrupt
            sys.setprofile(strike)
            try:
                return executor.submit(abs, -1)
            except KeyboardInterrupt:
                return None
            finally:
                sys.setprofile(None)
    """)
    code = """
        with ProcessPoolExecutor(1) as executor:
            executor.submit(abs, -1)
            for number in itertools.count():
                if submit_until_call(executor, number):
                    break
                assert executor.submit(abs, -number).result() == number
        assert number > 2
    """
    notebook.run(code, within=30)


def test_work_handed_over_after_a_caught_interrupt_runs(notebook):
    code = """
        with mp.Pool(2) as pool:
            try:
                pool.map(stuck, "ab", 1)
            except KeyboardInterrupt:
                pool.apply(print, ("carried on",))
    """
    notebook.run(STUCK)
    out = notebook.interrupt_when(code, both_stuck)
    assert out.error is None
    assert "carried on" in out.text


def test_stop_during_a_fork_is_neither_lost_nor_raised_in_a_hook(kernel):
    out = kernel.attempt("""
        done = []
        def hook():
            os.kill(os.getpid(), signal.SIGINT); time.sleep(0.1)
            done.append(True)
        os.register_at_fork(after_in_parent=hook)
        mp.get_context("fork").Process(target=time.sleep, args=[600]).start()
    """)
    assert out.error == "KeyboardInterrupt"
    assert kernel.value("done, mp.active_children()") == ([True], [])


@pytest.mark.parametrize("method", ["spawn", "fork"])
@pytest.mark.parametrize(
    ("make", "moment"),
    [
        ("context.Pool(2)", "mp.process.BaseProcess.start"),
        ("context.Pool(2)", "threading.Thread.start"),
        ("context.Pool(2)", "mp.pool.Pool._help_stuff_finish"),
        ("ProcessPoolExecutor(2, context)", "mp.process.BaseProcess.start"),
        ("ProcessPoolExecutor(2, context)", "threading.Thread.start"),
    ],
)
def test_stop_while_a_pool_starts_or_ends_leaves_no_worker(kernel, method, make, moment):
    holder, _, name = moment.rpartition(".")
    out = kernel.attempt(f"""
        import multiprocessing.pool, threading
        context, original = mp.get_context({method!r}), {moment}
        in_worker(abs, 1)
        def then_stop(*args):
            {moment} = before
            original(*args)
            signal.raise_signal(signal.SIGINT)
        before = vars({holder})[{name!r}]
        {moment} = then_stop
        with {make} as pool:
            list(pool.map(abs, [1]))
    """)
    assert out.error == "KeyboardInterrupt", out.text
    wait_until(lambda: "No worker is running" in kernel.run("%xspawn ps").text)


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_stopped_pools_workers_are_reaped_with_no_further_cell(kernel, method):
    """These end after their cell has, whose end would reap them."""
    out = kernel.attempt(f"""
        def linger(began):
            signal.signal(signal.SIGINT, signal.SIG_IGN); signal.signal(signal.SIGTERM, signal.SIG_IGN)
            began.set()
            while not os.path.exists("go"): time.sleep(0.01)
        def then_stop(process, start=mp.process.BaseProcess.start):
            start(process); began.wait()
            print(process.pid)
            signal.raise_signal(signal.SIGINT)
        mp.process.BaseProcess.start = then_stop
        context = mp.get_context({method!r})
        context.Pool(2, linger, [began := context.Event()])
    """)
    assert out.error == "KeyboardInterrupt", out.text
    (kernel.folder / "go").touch()
    wait_until(lambda: not psutil.pid_exists(int(out.text.split()[0])))


def test_stop_reaches_a_worker_that_is_stuck_in_an_exit_handler(notebook):
    notebook.run(STUCK + "import atexit")
    code = "run_process(lambda: atexit.register(stuck))"
    out = notebook.interrupt_when(code, lambda out: "stuck\n" in out.text)
    assert re.search(r"Process-\d+ at In\[\d+\] line 6", out.text), out.text
    notebook.run("for child in mp.active_children(): child.join()", within=10)


def test_stop_explains_a_join_before_the_queue_is_emptied(notebook):
    code = """
        def fill(box):
            box.put(bytes(10**6))
            mp.util.Finalize(None, print, ["ending"], exitpriority=-4)
        box = mp.Queue()
        run_process(fill, box)
    """
    out = notebook.interrupt_when(code, lambda out: "ending" in out.text)
    assert "Get the items first" in out.text


def test_ps_and_stacks_look_without_stopping(kernel):
    started = kernel.run(STUCK + "child = mp.Process(target=stuck); child.start()")
    kernel.pump_until(lambda: "stuck" in started.text)
    pid = kernel.value("child.pid")
    assert re.search(
        rf"{pid} +Process-1 +process +In\[1\] +working +[\d.]+ s +[\d.]+ MiB",
        kernel.run("%xspawn ps").text,
    )
    assert "Process-1 at In[1] line 6" in kernel.run("%xspawn stacks").text
    assert kernel.value("child.is_alive()")


def test_a_stop_that_lands_in_a_finalizer_is_not_lost(either):
    cell = (
        "class Slow:\n    def __del__(self): print('in'); time.sleep(600)\nSlow()\ntime.sleep(600)"
    )
    out = either.interrupt_when(cell, lambda out: "in" in out.streams)
    assert out.error == "KeyboardInterrupt" and "ignored" not in out.text


def test_a_stop_in_the_middle_of_submit_leaves_an_executor_that_can_end(notebook):
    out = notebook.attempt(
        """
        import types
        with ProcessPoolExecutor(1) as pool:
            pool.submit(int).result()
            put = pool._work_ids.put
            def stop_and_put(number):
                signal.raise_signal(signal.SIGINT)
                put(number)
            pool._work_ids = types.SimpleNamespace(put=stop_and_put)
            pool.submit(int)
        """,
        within=20,
    )
    assert out.error == "KeyboardInterrupt"
