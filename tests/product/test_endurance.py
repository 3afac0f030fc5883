"""Long runs: launches in a row, and random faults. Short forms run with every test."""

import contextlib
import random
import signal
import time

import psutil
import pytest

from conftest import with_both_kinds
from harness import wait_until
from workers.test_cleanup import guardians

pytestmark = [pytest.mark.slow, pytest.mark.chooses_workers]

DDP = """
import tempfile, torch, torch.distributed as dist
def step(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    model(torch.ones(2, 4)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    dist.destroy_process_group()
def launch():
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(step, (f"{folder}/store",), nprocs=2)
"""


def holdings(kernel):
    kernel.await_template()
    kernel.run("__import__('gc').collect();")
    time.sleep(0.3)
    process = psutil.Process(kernel.pid)
    return (
        process.num_fds(),
        process.num_threads(),
        len(process.children(True)),
        process.memory_info().rss,
    )


@pytest.mark.parametrize("count", [15, pytest.param(200, marks=pytest.mark.soak)])
def test_ddp_launches_in_a_row_neither_hang_nor_leak(kernel, count):
    kernel.run(DDP + "for _ in range(3): launch()")
    *before, memory_before = holdings(kernel)
    for _ in range(count):
        assert kernel.run("launch()", within=30).text == ""
    *after, memory_after = holdings(kernel)
    print(
        f"descriptors, threads, processes: {before} -> {after}; memory {memory_after - memory_before:+} bytes"
    )
    assert after == before
    assert memory_after - memory_before < 10_000_000


CHAOS = """
import faulthandler, random
faulthandler.enable(os.open("stacks", os.O_CREAT | os.O_WRONLY | os.O_APPEND))
def act(seed):
    rng = random.Random(seed)
    what = rng.choice(["flood", "sleep", "spin", "big", "raise", "quick", "quick"])
    if what == "flood":
        for n in range(rng.randrange(30_000)): print(n, "x" * 50, file=rng.choice([sys.stdout] * 99 + [sys.stderr]))
    if what == "sleep": time.sleep(rng.random() / 5)
    if what == "spin": sum(range(rng.randrange(3_000_000)))
    if what == "raise" and rng.random() < 0.2: raise ValueError(seed)
    return seed, bytes(rng.randrange(3_000_000) if what == "big" else 0)
def check(results, seeds):
    assert [seed for seed, _ in results] == list(seeds), "a wrong result"
def with_pool(seeds, context=mp):
    with context.Pool(2) as pool: check(pool.map(act, seeds, 1), seeds)
def with_fork_pool(seeds):
    with_pool(seeds, mp.get_context("fork"))
def with_replacements(seeds):
    with mp.Pool(2, maxtasksperchild=2) as pool: check(pool.map(act, seeds, 1), seeds)
def with_live_pool(seeds):
    check(live.imap(act, seeds), seeds)
def with_executor(seeds, context=None):
    with ProcessPoolExecutor(2, context) as pool: check(pool.map(act, seeds), seeds)
def with_fork_executor(seeds):
    with_executor(seeds, mp.get_context("fork"))
def with_processes(seeds, target=act):
    children = [mp.Process(target=target, args=(seed,)) for seed in seeds[:2]]
    for child in children: child.start()
    for child in children: child.join()
def with_nesting(seeds):
    with_processes(seeds, lambda seed: with_pool(range(seed, seed + 3)))
live = mp.Pool(2)
"""
STYLES = "pool live_pool replacements executor processes nesting fork_pool fork_executor".split()
DEATHS = {"WorkerLost", "BrokenProcessPool"}


def raises(seed):
    """Whether `act` does."""
    rng = random.Random(seed)
    return rng.choice(range(7)) == 4 and rng.random() < 0.2


def workers_and_templates(kernel):
    found, process = [], psutil.Process(kernel.pid)
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if child.cmdline()[-1:] in (["worker"], ["template"], process.cmdline()[-1:]):
                found.append(child)
    return found


def stacks_of(kernel):
    """Of the kernel, which this ends, and the states of its processes."""
    states = [(each.pid, each.status(), each.cmdline()[-1:]) for each in kernel.processes()]
    if kernel.manager.is_alive():
        psutil.Process(kernel.pid).send_signal(signal.SIGABRT)
        wait_until(lambda: not kernel.manager.is_alive())
    return f"{states}\n{(kernel.folder / 'stacks').read_text()}"


def play_round(kernel, seed):
    rng = random.Random(seed)
    style, seeds = rng.choice(STYLES), range(seed * 10, seed * 10 + 8)
    out = kernel.start(f"with_{style}({seeds})")
    # A bare process's failure is shown, and raises nothing.
    fails = any(map(raises, seeds)) and style not in ("processes", "nesting")
    expected = {"ValueError" if fails else None}
    if style == "live_pool" and vars(kernel).pop("live_pool_may_be_hit", False):
        expected |= DEATHS
    for _ in range(rng.randrange(3)):
        due = time.monotonic() + rng.random() ** 2 * 0.3
        kernel.pump_until(lambda due=due: out.idle or time.monotonic() > due)
        if rng.random() < 0.4:
            kernel.manager.interrupt_kernel()
            expected.add("KeyboardInterrupt")
        elif rng.random() < 0.05:
            for guardian in guardians(psutil.Process(kernel.pid)):
                guardian.kill()
        elif victims := workers_and_templates(kernel):
            expected |= DEATHS
            kernel.live_pool_may_be_hit = True
            with contextlib.suppress(psutil.Error):
                rng.choice(victims).send_signal(rng.choice([9, 9, 15, 11]))
    try:
        kernel.finish(out, 40)
    except AssertionError as error:
        error.add_note(f"round {seed}\n{out.text[-300:]}\n{stacks_of(kernel)}")
        raise
    assert out.error in expected, f"round {seed}\n{out.text[-4000:]}"
    if style == "live_pool" and "cannot start its workers" in out.text:
        kernel.run("live.terminate(); live = mp.Pool(2)")  # A crash at a start ends a pool.
    kernel.outputs.clear()


@with_both_kinds
@pytest.mark.parametrize(
    "rounds",
    [
        range(40),
        *(pytest.param(range(n, n + 1000), marks=pytest.mark.soak) for n in range(100, 5100, 1000)),
    ],
    ids=str,
)
def test_chaos(start_kernel, rounds):
    kernel = start_kernel(log=None)  # If it dies, its last words are in the test's report.
    kernel.run(CHAOS)
    for seed in rounds:
        print("round", seed)
        play_round(kernel, seed)
    time.sleep(0.2)
    assert kernel.value("in_worker(abs, -1)") == 1
    kernel.run("live.terminate(); __import__('gc').collect()")
    with contextlib.suppress(AssertionError):
        wait_until(lambda: "No worker is running" in kernel.run("%xspawn ps").text)
    assert "No worker is running" in kernel.run("%xspawn ps").text
