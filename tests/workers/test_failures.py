"""No failure is silent, and none hangs."""

import contextlib
import os
import re
from pathlib import Path

import pytest

from conftest import with_both_kinds
from harness import wait_until

# Each kind of failure, as a statement, with what the cell must then show.
KINDS = {
    "raise": ("raise KeyError('the cause')", "the cause"),
    "sys.exit": ("sys.exit(7)", "exited with code 7|SystemExit.*7"),
    "os._exit": ("os._exit(0)", "exited with code 0"),
    "kill": ("os.kill(os.getpid(), 9)", "SIGKILL"),
    "crash": ("ctypes.string_at(8)", r"SIGSEGV.*In\[\d+\], line 3, in fail"),
}
# Each phase, as (initializer, task, argument).
PHASES = {
    "starting": "fail, abs, 1",
    "loading an argument": "None, id, OnLoad()",
    "loading a global": "None, lambda _: on_load.x, 1",
    "running": "None, lambda _: fail(), 1",
    "returning": "None, lambda _: OnDump(), 1",
}
CALLS = {
    "pool": "with mp.Pool(2, initializer) as pool:\n    pool.map(task, [argument] * 3)",
    "executor": "with ProcessPoolExecutor(2, None, initializer) as pool:\n    pool.submit(task, argument).result()",
}
TRAPS = """
class OnLoad:
    def __reduce__(self): return fail, ()
class OnDump:
    def __reduce__(self): fail()
on_load = OnLoad()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("phase", "forks"),
    # A fork has the globals already.
    [(p, "clean") for p in PHASES] + [(p, "forked") for p in PHASES if p != "loading a global"],
    indirect=["forks"],
)
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_failure_in_each_phase(notebook, kind, phase, call):
    statement, sign = KINDS[kind]
    notebook.run(
        f"import ctypes\ndef fail():\n    {statement}\n{TRAPS}\ninitializer, task, argument = {PHASES[phase]}"
    )
    out = notebook.attempt(CALLS[call], within=30)
    assert out.error
    assert re.search(sign, out.text, re.DOTALL), out.text
    assert not re.search("xspawn/_|in run_cell", out.text)
    assert notebook.value("mp.active_children()") == []


@with_both_kinds
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("setup", "error"),
    [
        ("None, id, OnDump()", "KeyError"),  # While sending.
        ("None, id, (n for n in 'a')", "TypeError"),
        ("None, lambda _: OnLoad(), 1", "KeyError"),  # While receiving the result.
        ("None, lambda _: exec('raise ValueError(OnLoad())'), 1", "KeyError"),
        (
            "None, lambda _: exec('raise ValueError(n for n in [])'), 1",
            "MaybeEncodingError|TypeError",
        ),
    ],
)
def test_what_will_not_pickle_or_unpickle_fails_that_call(notebook, setup, error, call):
    notebook.run(
        f"def fail():\n    raise KeyError('the cause')\n{TRAPS}\ninitializer, task, argument = {setup}"
    )
    out = notebook.attempt(CALLS[call], within=30)
    assert re.fullmatch(error, out.error), out.text


@pytest.mark.cross_section
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_pool_goes_on_after_a_death_and_other_tasks_are_not_lost(notebook, method):
    out = notebook.run(f"""
        def work(n):
            if n == 3:
                os.kill(os.getpid(), 9)
            return n
        with mp.get_context({method!r}).Pool(2) as pool:
            results = [pool.apply_async(work, (n,)) for n in range(8)]
            for result in results: result.wait()
            assert [n for n, r in enumerate(results) if not r.successful()] == [3]
            try:
                results[3].get()
            except xspawn.WorkerLost as error:
                assert str(error).count("SIGKILL") == 1
            assert pool.map(work, [1, 2]) == [1, 2]
    """)
    assert out.text == ""


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_death_is_seen_though_the_workers_own_child_lives(notebook, method):
    out = notebook.attempt(
        f"""
        def work():
            os.fork() or (time.sleep(600), os._exit(0))
            os.kill(os.getpid(), 9)
        with mp.get_context({method!r}).Pool(1) as pool:
            pool.apply(work)
        """,
        within=30,
    )
    assert out.error == "WorkerLost"


@pytest.mark.parametrize(
    "call",
    [
        "joblib.Parallel(2, backend='multiprocessing')(map(joblib.delayed(work), range(8)))",
        "with Own(2) as pool: pool.map(work, range(8))",
        "with Own(2) as pool: list(pool.imap(work, range(8)))",
        "with Own(2) as pool: list(pool.imap_unordered(work, range(8)))",
    ],
)
def test_a_pool_subclass_with_its_own_queues_does_not_wait_for_the_dead(notebook, call):
    notebook.run("""
        import joblib, multiprocessing.pool
        def work(n):
            n == 3 and os.kill(os.getpid(), 9)
        class Own(mp.pool.Pool):
            def _setup_queues(self):
                self._inqueue, self._outqueue = mp.SimpleQueue(), mp.SimpleQueue()
                self._quick_put, self._quick_get = self._inqueue.put, self._outqueue.get
        with Own(2, maxtasksperchild=1) as pool:
            assert pool.map(abs, range(-5, 0), 1) == [5, 4, 3, 2, 1]
        with Own(2) as pool:  # One of these has the queue's lock.
            pool.map(time.sleep, [0.2, 0.2], 1)
            for child in list(pool._pool): child.kill()
            pool._outqueue._wlock.acquire(timeout=1)  # Which one of them may have had as well.
    """)
    out = notebook.attempt(call, within=30)
    assert out.error == "WorkerLost"
    assert "SIGKILL" in out.text


@pytest.mark.parametrize("call", ["abs, [1], callback=bad", "abs, ['a'], error_callback=bad"])
def test_a_callback_that_raises_is_shown_and_the_pool_goes_on(notebook, call):
    out = notebook.run(
        f"""
        bad = lambda _: 1 / 0
        with mp.Pool(1) as pool:
            pool.apply_async({call}).wait()
            assert pool.apply(abs, [-2]) == 2
        """,
        within=30,
    )
    assert re.search("ZeroDivisionError.*a pool's callback", out.text, re.DOTALL)


@pytest.mark.parametrize(("task", "sign"), [("1 / 0", "ZeroDivision"), ("os._exit(4)", "code 4")])
@pytest.mark.parametrize(
    "code",
    [
        "pool = mp.Pool(2)\nfor n in range(5): pool.apply_async(work, [n])\npool.close(); pool.join()",
        "pool = mp.Pool(2)\npool.map_async(work, range(5)).wait()\npool.close(); pool.join()",
        "with ProcessPoolExecutor(2) as pool:\n    pool.submit(work, 1)",
        "with ProcessPoolExecutor(2) as pool:\n    pool.map(work, [1])",
    ],
)
def test_a_failure_whose_result_is_dropped_unread_is_shown_once(notebook, code, task, sign):
    out = notebook.run(f"def work(n):\n    {task}\n{code}")
    assert out.text.count("nothing asked for its result") == 1
    assert sign in out.text


def test_failures_that_were_looked_at_or_are_still_held_print_nothing(notebook):
    out = notebook.run("""
        import concurrent.futures, contextlib, gc
        work = lambda n: 1 / 0
        with mp.Pool(2) as pool:
            pool.apply_async(work, [1], error_callback=id).wait()
            held = pool.apply_async(work, [1]); held.wait()
        with ProcessPoolExecutor(2) as pool, contextlib.suppress(ZeroDivisionError):
            list(pool.map(work, range(9)))
        with ProcessPoolExecutor(2) as pool:
            pool.submit(work, 1).add_done_callback(lambda future: future.exception())
        gc.collect()
        assert not held.successful()
        del held
    """)
    assert out.text == ""


def test_an_item_that_will_not_pickle_is_reported_also_as_its_sender_ends(notebook):
    out = notebook.run("""
        class Slow:
            def __reduce__(self):
                time.sleep(0.3)
                raise TypeError("no" + " pickle")
        box = mp.Queue()
        run_process(lambda: [box.put(item) for item in (Slow(), "next")])
        assert box.get(timeout=20) == "next"
    """)
    assert re.search("no pickle\n.*not put in the queue", out.text)


def test_a_worker_that_is_stopped_in_mid_crash_is_reported_as_crashed(notebook):
    out = notebook.run("""
        import faulthandler
        def crash(box):
            faulthandler.disable()  # It passes the signal on to the handler that it finds.
            signal.signal(signal.SIGSEGV, lambda *_: (box.put(1), time.sleep(600)))
            faulthandler.enable(sys.modules["xspawn._base.roles"].current.probe_socket)
            signal.raise_signal(signal.SIGSEGV)
        box = mp.SimpleQueue()
        child = mp.Process(target=crash, args=[box])
        child.start(); box.get(); child.terminate(); child.join()
    """)
    assert "was killed by SIGSEGV" in out.text


def test_a_crash_in_a_loaders_worker_names_its_line(notebook):
    out = notebook.attempt("""
        import ctypes, torch
        def collate(rows):
            ctypes.string_at(8)
        list(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=collate))
    """)
    assert out.error == "RuntimeError"
    notebook.pump_until(lambda: "SIGSEGV" in out.text)
    assert re.search(r"SIGSEGV.*In\[\d+\], line 3, in collate", out.text, re.DOTALL), out.text


def test_the_death_of_idle_workers_is_printed_and_the_pool_goes_on(notebook):
    notebook.run("pool = mp.Pool(2); pool.map(time.sleep, [0.5, 0.5], 1)")
    out = notebook.outputs[list(notebook.outputs)[-1]]
    notebook.run("for child in list(pool._pool): os.kill(child.pid, 9)\ntime.sleep(0.3)")
    notebook.run("assert pool.map(abs, [-1, -2]) == [1, 2]\npool.close(); pool.join()", within=20)
    notebook.pump_until(lambda: "SIGKILL" in out.text)


def test_a_death_is_printed_at_once_under_any_other_wait(notebook):
    code = "box = mp.Queue()\nmp.Process(target=lambda: os._exit(3)).start()\nbox.get()"
    out = notebook.interrupt_when(code, lambda out: "exited with code 3" in out.text)
    assert out.error == "KeyboardInterrupt"


def test_handled_exceptions_and_asked_for_ends_print_nothing(notebook):
    out = notebook.run("""
        try:
            in_worker(lambda: 1 / 0)
        except ZeroDivisionError as error:
            assert "1 / 0" in str(error.__cause__) and "Cell In[" in str(error.__cause__)
        else:
            assert False
        for stop in ("terminate", "kill"):
            child = mp.Process(target=time.sleep, args=(60,))
            child.start(); getattr(child, stop)(); child.join()
        assert run_process(sys.exit) == 0
    """)
    assert out.text == ""


def test_identical_failures_are_folded_and_groups_are_shown_in_colour(notebook):
    out = notebook.run("""
        def fail():
            raise ExceptionGroup("several", [KeyError("one"), ValueError("two")])
        children = [mp.Process(target=fail) for _ in range(3)]
        for child in children: child.start()
        for child in children: child.join()
    """)
    assert out.text.count("Traceback") == 1
    assert "KeyError: 'one'" in out.text
    assert "ValueError: two" in out.text
    assert (
        len(re.findall(r"Process-\d+", out.text.split("two\n")[-1].replace("as Process", ""))) == 2
    )
    assert "\x1b[1mExceptionGroup" in out.raw


def test_the_first_cause_is_the_first_raised_not_the_first_to_exit(notebook):
    out = notebook.run("""
        near, far = mp.Pipe()
        def slow():
            try:
                raise ValueError("first" + " cause")
            finally:
                far.send(None); time.sleep(2)
        def quick():
            near.recv()
            raise ConnectionResetError(104, "Connection reset by peer")
        children = [mp.Process(target=target) for target in (slow, quick)]
        for child in children: child.start()
        for child in children: child.join()
    """)
    assert out.text.count("first cause") == 1
    assert re.search("first cause.*then lost contact", out.text, re.DOTALL), out.text


def test_a_killed_rank_outranks_its_peers_connection_error(notebook):
    out = notebook.attempt("""
        import torch, torch.distributed as dist
        def train(rank):
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
            dist.barrier()
            if rank == 1:
                os.kill(os.getpid(), 9)
            dist.all_reduce(torch.ones(1))
        torch.multiprocessing.spawn(train, nprocs=2)
    """)
    assert out.error == "ProcessExitedException"
    assert "rank 1 (pid" in out.text
    assert "memory" not in out.text
    assert notebook.value("sys.last_value.error_index, sys.last_value.signal_name") == (
        1,
        "SIGKILL",
    )


@with_both_kinds
def test_a_loaders_error_names_the_cell(notebook):
    out = notebook.attempt("""
        import torch
        list(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=lambda rows: 1 / rows[0]))
    """)
    assert re.search(r"Cell In\[\d+\], line 2, in <lambda>", out.text), out.text


@pytest.mark.parametrize(
    ("code", "cure"),
    [
        ("in_worker(lambda: in_worker(abs, 1))", "ProcessPoolExecutor for the outer level"),
        (
            "import socket\nheld = socket.create_server(('127.0.0.1', 0)); address = held.getsockname()\n"
            "run_process(lambda: socket.create_server(address))",
            "Choose another port",
        ),
        (
            "open('unguarded.py', 'w').write('import multiprocessing as mp\\ndef f(): pass\\n"
            'p = mp.get_context("spawn").Process(target=f); p.start(); p.join()\')\n'
            "import importlib; importlib.invalidate_caches()\nimport unguarded",
            'under `if __name__ == "__main__":`',
        ),
        (
            "open('script.py', 'w').write('import multiprocessing as mp\\n"
            'mp.get_context("spawn").Process().start()\')\n!{sys.executable} script.py',
            "run the script with %run",
        ),
        (
            "run_process(lambda: os._exit(9)); time.sleep(0.3)\n"
            "run_process(print, 'TBE Subprocess raise error[], main process disappeared!')",
            r"after-effect.* First, Process-\d+ \(pid \d+\) exited with code 9",
        ),
    ],
)
def test_known_errors_come_with_their_cure(notebook, code, cure):
    out = notebook.attempt(code)
    assert re.search(cure, out.text), out.text


def test_a_fork_after_cuda_is_warned_of_and_workers_inherit_no_device(start_kernel, fake_cuda):
    kernel = start_kernel(env=fake_cuda)
    fork = "child = mp.get_context('fork').Process(); child.start(); child.join()"
    kernel.run("import ctypes\ndriver = lambda: ctypes.CDLL('libcuda.so.1')\ndriver();")
    assert kernel.run(fork).text == ""
    assert "has initialised CUDA" in kernel.run("driver().cuInit(0)\n" + fork).text
    assert "has initialised CUDA" in kernel.run("os.waitpid(os.fork() or os._exit(0), 0)").text
    assert (
        kernel.value("in_worker(lambda: driver().cuDeviceGetCount(ctypes.byref(ctypes.c_int())))")
        == 3
    )


def test_runaway_spawning_ends_in_a_clear_error(start_kernel):
    kernel = start_kernel(env={"XSPAWN_MAX_WORKERS": "6"})
    # The depth is capped too, so that a fault in the limit cannot take the machine down.
    out = kernel.run(
        "def again(depth):\n    depth < 12 and run_process(again, depth + 1)\nagain(0)"
    )
    assert out.text.count("already has 6 live workers") == 1
    assert kernel.value("in_worker(abs, -1)") == 1


@pytest.fixture
def memory_cap():
    """A control group of the test's own, limited to 300 MB, inside the one that it runs in."""
    own = dict(
        line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines()
    )
    legacy = "memory" in own
    parent = f"/sys/fs/cgroup/memory{own['memory']}" if legacy else f"/sys/fs/cgroup{own.get('')}"
    group = Path(parent, f"xspawn-test-{os.getpid()}")
    try:
        group.mkdir()
        (group / ("memory.limit_in_bytes" if legacy else "memory.max")).write_text("300M")
    except OSError:
        with contextlib.suppress(OSError):
            group.rmdir()
        pytest.skip("needs the right to make a memory control group")
    yield group / "cgroup.procs"
    wait_until(lambda: not (group / "cgroup.procs").read_text())
    group.rmdir()


def test_a_kill_for_lack_of_memory_is_named_with_the_last_size(memory_cap, start_kernel):
    kernel = start_kernel(command_prefix=["sh", "-c", f'echo $$ >{memory_cap} && exec "$@"', "sh"])
    out = kernel.attempt("""
        def grow():
            held = [(b"x" * 20_000_000, time.sleep(0.1)) for _ in range(30)]
        in_worker(grow)
    """)
    assert out.error == "WorkerLost"
    assert re.search(r"ran out of memory.*last known size was [12]\d\d MiB", out.text), out.text


def test_an_executor_shuts_down_though_a_worker_dies_with_its_queues_lock(notebook):
    notebook.run(
        """
        import threading
        executor, both = ProcessPoolExecutor(2), mp.Barrier(2)
        list(executor.map(lambda _: both.wait(), range(2)))
        first, second = executor._processes
        executor._call_queue.put_nowait = lambda item: None  # It keeps them waiting at the lock.
        threading.Timer(0.5, os.kill, [first, signal.SIGKILL]).start()
        executor.shutdown()
    """,
        within=20,
    )
