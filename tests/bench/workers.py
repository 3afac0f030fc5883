"""Starting workers, giving them data and tasks, and hearing from them."""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time

import psutil

from bench.measure import CLEAN, PEER, Row, kernel, seconds, side_by_side

TORCH = """
import multiprocessing as mp, torch
def use_torch():
    (torch.ones(4) * 2).sum().item()
def start_two(method=None):
    children = [mp.get_context(method).Process(target=use_torch) for _ in range(2)]
    for child in children: child.start()
    for child in children: child.join()
    assert [child.exitcode for child in children] == [0, 0]

class Numbers(torch.utils.data.Dataset):
    def __len__(self): return 64
    def __getitem__(self, n): return torch.full((8,), n)
def epoch(method=None):
    loader = torch.utils.data.DataLoader(Numbers(), 8, num_workers=2, multiprocessing_context=method)
    assert len(list(loader)) == 8
def epochs_in_a_rank(method=None):
    torch.multiprocessing.start_processes(ten_epochs, (method,), start_method=method or "spawn")
def ten_epochs(rank, method):
    for _ in range(10): epoch(method)
"""


def start(runs):
    with kernel("xspawn", TORCH, env=CLEAN) as ours, kernel(PEER, TORCH) as peer:
        for work, call in {
            "Start and join 2 clean workers that use torch": "start_two",
            "A short DataLoader epoch with 2 clean workers": "epoch",
            "Ten such epochs inside a rank": "epochs_in_a_rank",
        }.items():
            mine, fork = side_by_side(runs, (ours, f"{call}()"), (peer, f"{call}('fork')"))
            yield Row(work, mine, "fork", fork, 1.4 if call == "start_two" else 2)


RUN_ALL = {
    "Run All: import torch, and map over `Pool(4)`": (
        1.15,
        "import multiprocessing as mp, torch",
        "def work(n): return torch.ones(n).sum().item()",
        "with mp.Pool(4) as pool: pool.map(work, range(8))",
    ),
    "Run All: a two-rank DDP step under `notebook_launcher`": (
        0.9,
        "import torch\nfrom accelerate import notebook_launcher",
        None,
        "notebook_launcher(step, num_processes=2, use_port=free_port())",
    ),
    "Run All: import torch, and start no worker": (1.02, "import torch", "torch.ones(3).sum()"),
    "Run All: import torch, pandas and scikit-learn, and start no worker": (
        1.03,
        "import torch, pandas, sklearn.linear_model",
        "torch.ones(3).sum()",
    ),
}


def run_all(runs):
    def measure(name, cells):
        started = time.perf_counter()
        with kernel(name, env={"XSPAWN_CACHE_DIR": cache}) as fresh:
            for cell in cells:
                fresh.run(cell or DDP, within=300)
            return time.perf_counter() - started

    for work, (target, *cells) in RUN_ALL.items():
        with tempfile.TemporaryDirectory() as cache:
            times = [(measure("xspawn", cells), measure(PEER, cells)) for _ in range(runs + 1)]
        mine, theirs = map(statistics.median, zip(*times[1:], strict=True))
        yield Row(work, mine, "ipykernel", theirs, target)


def many(runs):
    starts = """
        children = [mp.Process(target=use_torch) for _ in range({})]
        for child in children: child.start()
        for child in children: child.join()
    """
    with kernel("xspawn", TORCH, env=CLEAN) as ours:
        large, small = side_by_side(runs, (ours, starts.format(32)), (ours, starts.format(2)))
    yield Row("Each of 32 workers that use torch", large / 32, "each of 2", small / 2, 1)


def first_start(runs):
    def measure(name, pause):
        define = TORCH if name == "xspawn" else "from work import *"
        with kernel(name, module=TORCH) as fresh:
            if not pause:
                return seconds(fresh, f"{define}\nstart_two('spawn')")
            fresh.run(define)
            time.sleep(pause)
            return seconds(fresh, "start_two('spawn')")

    for work, pause, target in [
        ("The first such start, 5 s after `import torch`", 5, 0.15),
        ("The first such start, in the cell that imports torch", 0, 1),
    ]:
        times = [(measure("xspawn", pause), measure(PEER, pause)) for _ in range(min(runs, 3))]
        mine, spawn = map(statistics.median, zip(*times, strict=True))
        yield Row(work, mine, "spawn", spawn, target)


DDP = """
import os, socket, torch, torch.distributed as dist
def step(rank=None):
    if rank is not None:
        os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    model(torch.ones(2, 4)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    dist.destroy_process_group()
def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])
"""


def ddp(runs):
    spawn = """
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port())
        torch.multiprocessing.spawn(step, nprocs=2)
    """
    launch = "notebook_launcher(step, num_processes=2, use_port=free_port())"
    with (
        kernel("xspawn", DDP) as ours,
        kernel(PEER, DDP + "from accelerate import notebook_launcher") as peer,
    ):
        mine, theirs = side_by_side(runs, (ours, spawn), (peer, launch))
    yield Row("Start a two-rank DDP step again", mine, "notebook_launcher", theirs, 0.15)


BIG = """
import multiprocessing as mp, numpy as np
big = np.random.default_rng(0).random(2**27)
def part(n): return float(big[n * 2**25 : (n + 1) * 2**25].sum())
"""


def memory_in_use(started):
    """Proportional set sizes, with files in shared memory counted whole, mapped or not."""
    total = psutil.virtual_memory().shared
    for process in started.processes():
        with contextlib.suppress(psutil.Error):
            total += sum(m.pss for m in process.memory_maps() if not m.path.startswith("/dev/shm"))
    return total / 2**30


def big_global(runs):
    pool = "with mp.Pool(4) as pool: assert len(pool.map(part, range(4), 1)) == 4"
    executor = (
        "with loky.ProcessPoolExecutor(4) as pool: assert len(list(pool.map(part, range(4)))) == 4"
    )
    with kernel(PEER, BIG + "import loky") as peer:
        loky = statistics.median(seconds(peer, executor) for _ in range(min(runs, 3)))
    with kernel("xspawn", BIG, env=CLEAN) as ours, kernel(PEER, BIG) as peer:
        time.sleep(2)
        before = memory_in_use(ours)
        yield Row(
            "New pool of 4 that reads a 1 GiB global, first time",
            seconds(ours, pool),
            "loky",
            loky,
            0.15,
        )
        again, fork = side_by_side(runs, (ours, pool), (peer, pool))
        yield Row("The same, again", again, "loky", loky, 0.03)
        yield Row("The same, again", again, "fork", fork, 2)
        ours.run("pool = mp.Pool(4); pool.map(abs, range(40), 1)")
        idle = memory_in_use(ours) - before
        ours.run("pool.map(lambda _: big.sum(), range(8), 1)")
        used = memory_in_use(ours) - before
    yield Row(
        f"Memory added while all 4 read it all (idle: {idle:.3g})",
        used,
        "one copy and 5 %",
        1.05,
        1,
        "GiB",
    )


def tiny_tasks(runs):
    module = "def tiny(n): return n + 1\n"
    cell = "assert pool.map(tiny, range(20_000), 1)[-1] == 20_000"
    make = "import multiprocessing as mp\npool = mp.get_context('spawn').Pool(2)"
    with (
        kernel("xspawn", module + make) as ours,
        kernel(PEER, "from work import *\n" + make, module) as peer,
    ):
        mine, theirs = side_by_side(runs, (ours, cell), (peer, cell), settle=1)
    yield Row("20,000 tiny tasks on a live pool", mine, "Pool on a module", theirs, 1.15)


LOOP = """
import itertools, time
STEP, LIMIT = 3, 7
def reading():
    started, total = time.process_time(), 0
    for _ in itertools.repeat(None, 5_000_000):
        total = (total + STEP + len("ab")) & LIMIT
    return time.process_time() - started
def allocating():
    started, total = time.process_time(), 0
    for n in range(5_000_000):
        total += STEP if n & LIMIT else len("ab")
    return time.process_time() - started
"""


def hot_loop(runs):
    def in_script(loop):
        return float(subprocess.check_output([sys.executable, "-c", f"{LOOP}print({loop}())"]))

    times = {"reading": [], "allocating": []}
    # A kernel each time: memory layout moves this by a few percent, and forks all share one.
    for _ in range(3 * runs):
        with kernel("xspawn", LOOP + "import multiprocessing as mp", env=CLEAN) as ours:
            ours.await_template()
            for loop, pairs in times.items():
                cell = f"with mp.Pool(1) as pool: print(pool.apply({loop}))"
                pairs.append((float(ours.run(cell).streams), in_script(loop)))
    titles = "A pure-Python loop that reads globals", "The same, making new integers too"
    for work, pairs in zip(titles, times.values(), strict=True):
        mine, script = map(statistics.median, zip(*pairs, strict=True))
        yield Row(work, mine, "a script", script, 1.02)


def relay(runs):
    setup = """
        import multiprocessing as mp
        def talk():
            for n in range(100_000): print("line", n)
    """
    cell = "child = mp.get_context('spawn').Process(target=talk); child.start(); child.join()"
    module = 'def talk():\n    for n in range(100_000): print("line", n)'
    with (
        kernel("xspawn", setup) as ours,
        kernel(PEER, "import multiprocessing as mp\nfrom work import *", module) as peer,
    ):
        mine, theirs = side_by_side(runs, (ours, cell), (peer, cell), settle=1)
        assert ours.run(cell).streams.count("\n") == 100_000
    yield Row("Relay 100,000 lines from a worker", mine, "ipykernel's capture", theirs, 1)


def kernel_itself(runs):
    def start_time(name):
        started = time.perf_counter()
        with kernel(name):
            return time.perf_counter() - started

    times = [(start_time("xspawn"), start_time(PEER)) for _ in range(runs)]
    mine, theirs = map(statistics.median, zip(*times, strict=True))
    yield Row("Kernel start", mine, "ipykernel", theirs, 1)
    with kernel("xspawn") as ours, kernel(PEER) as peer:
        mine, theirs = side_by_side(30 * runs, (ours, "pass"), (peer, "pass"), settle=0)
    yield Row("An empty cell", mine, "ipykernel", theirs, 1)


def gpu_start(runs):
    module = "import torch\ndef touch(rank): torch.ones(1, device='cuda').item()\n"
    cell = "torch.multiprocessing.spawn(touch)"
    with kernel("xspawn", module) as ours, kernel(PEER, "from work import *", module) as peer:
        if ours.value("torch.cuda.device_count()"):
            mine, theirs = side_by_side(runs, (ours, cell), (peer, cell))
            yield Row("Start a worker that uses CUDA", mine, "spawn", theirs, 1)


def report(runs):
    setup = """
        import time, xspawn
        def reporting():
            started = time.perf_counter()
            for step in range(100_000): xspawn.report(step=step, loss=0.5)
            return (time.perf_counter() - started) * 10
    """
    with kernel("xspawn", setup) as ours:
        ours.run("times = []")
        for _ in range(runs):
            ours.run("times += xspawn.launch(reporting, nprocs=1)")
        mine = statistics.median(ours.value("times"))
    yield Row("A call of `xspawn.report`", mine, "the limit", 20, 1, "µs")


BENCHES = {
    each.__name__: each
    for each in (
        start,
        many,
        first_start,
        run_all,
        ddp,
        big_global,
        tiny_tasks,
        hot_loop,
        relay,
        kernel_itself,
        gpu_start,
        report,
    )
}
