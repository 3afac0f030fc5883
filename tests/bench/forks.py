"""Work with no start method chosen, beside the same cells on ipykernel."""

import contextlib
import statistics
import tempfile
import time

import psutil

from bench.data import DATASET, KINDS, RECORDS, SEARCH
from bench.measure import CLEAN, PEER, Row, kernel, seconds, side_by_side
from bench.workers import BIG, TORCH


def in_new_kernels(runs, measure):
    """The medians of `measure(name)` for xspawn and ipykernel, which take turns."""
    times = [(measure("xspawn"), measure(PEER)) for _ in range(runs)]
    return map(statistics.median, zip(*times, strict=True))


def fork_start(runs):
    with kernel("xspawn", TORCH) as ours, kernel(PEER, TORCH) as peer:
        for work, cell, target in [
            ("Start and join 2 workers that use torch", "start_two()", 1.2),
            ("A short DataLoader epoch with 2 workers", "epoch()", 1.5),
        ]:
            mine, theirs = side_by_side(3 * runs, (ours, cell), (peer, cell))
            yield Row(work, mine, "ipykernel", theirs, target)


def first_use(runs):
    million = f"N = 10**6\ndata = Data({KINDS['dicts'][1]})"
    for work, setup, cell, target in [
        ("The first epoch over a million dicts", DATASET + million, "epoch()", 1.5),
        (
            "The first pool of 4 that reads a 1 GiB global",
            BIG,
            "with mp.Pool(4) as pool: assert len(pool.map(part, range(4), 1)) == 4",
            1.5,
        ),
        (
            "The first pool of 2 that reads a million dicts",
            f"N = 10**6\nrecords = {KINDS['dicts'][1]}{RECORDS}",
            "with mp.Pool(2) as pool: pool.map(score, range(N));",
            2,
        ),
        (
            "The first `n_jobs=2` in scikit-learn",
            SEARCH,
            "cross_val_score(LogisticRegression(max_iter=500), X, y, n_jobs=2);",
            0.3,
        ),
    ]:

        def measure(name, setup=setup, cell=cell):
            with kernel(name, setup) as fresh:
                time.sleep(1)
                return seconds(fresh, cell)

        mine, theirs = in_new_kernels(runs, measure)
        yield Row(work, mine, "ipykernel", theirs, target)


def tiny_submits(runs):
    setup = """
        from concurrent.futures import ProcessPoolExecutor
        def tiny(n): return n + 1
        pool = ProcessPoolExecutor(2)
    """
    cell = "assert [f.result() for f in [pool.submit(tiny, n) for n in range(5000)]][-1] == 5000"
    with (
        kernel("xspawn", setup) as forked,
        kernel("xspawn", setup, env=CLEAN) as clean,
        kernel(PEER, setup) as peer,
    ):
        *ours, theirs = side_by_side(runs, (forked, cell), (clean, cell), (peer, cell), settle=1)
    for kind, mine in zip(("", ", with clean workers"), ours, strict=True):
        yield Row(f"5,000 tiny tasks through `submit`{kind}", mine, "ipykernel", theirs, 1.1)


FIRST_CELL = """
import multiprocessing as mp, numpy as np, pandas as pd
def work(n): return float(pd.Series(np.arange(n + 1)).mean())
with mp.Pool(8) as pool: assert len(pool.map(work, range(32))) == 32
"""


def first_cell(runs):
    def measure(name):
        started = time.perf_counter()
        with kernel(name, FIRST_CELL, env={"XSPAWN_CACHE_DIR": cache}):
            return time.perf_counter() - started

    with tempfile.TemporaryDirectory() as cache:
        mine, theirs = in_new_kernels(runs, measure)
    yield Row(
        "Run All: a first cell that imports and starts 8 workers", mine, "ipykernel", theirs, 1
    )


def idle_memory(runs):
    def measure(name):
        with kernel(name, "import torch, sklearn.linear_model") as fresh:
            fresh.run("torch.ones(3).sum();")
            time.sleep(10)  # A template would have its imports by now.
            total = 0
            for process in fresh.processes():
                with contextlib.suppress(psutil.Error):
                    total += process.memory_full_info().pss
            return total / 2**20

    mine, theirs = in_new_kernels(min(runs, 3), measure)
    work = "Memory of a notebook that imports torch and scikit-learn, and starts no worker"
    yield Row(work, mine, "ipykernel", theirs, 1.15, "MiB")


BENCHES = {
    each.__name__: each for each in (fork_start, first_use, tiny_submits, first_cell, idle_memory)
}
