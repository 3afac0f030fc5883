"""Data made of Python objects, and joblib."""

import statistics
import time

from bench.measure import CLEAN, PEER, Row, kernel, seconds, side_by_side

DATASET = """
import multiprocessing as mp, numpy as np, pandas as pd, torch
class Node:
    def __init__(self, count):
        self.n = count
        self.children = [Node(part) for part in ((count - 1) // 2, count // 2) if part]
class Data(torch.utils.data.Dataset):
    def __init__(self, items): self.items = items
    def __len__(self): return 64
    def __getitem__(self, n): return type(self.items).__name__
def epoch():
    assert len(list(torch.utils.data.DataLoader(data, 8, num_workers=2))) == 8
"""
KINDS = {
    "strings": (200_000, "[f'images/{n:08}.jpg' for n in range(N)]"),
    "dicts": (100_000, "[{'id': n, 'path': f'{n}.jpg', 'score': n / 7} for n in range(N)]"),
    "small arrays": (20_000, "[np.full(16, n) for n in range(N)]"),
    "small tensors": (20_000, "[torch.full((16,), n) for n in range(N)]"),
    "rows of a frame": (200_000, "pd.DataFrame({'text': [f'row {n}' for n in range(N)], 'n': 1})"),
    "nodes of a tree": (100_000, "Node(N)"),
}


def epochs(runs):
    with kernel("xspawn", DATASET, env=CLEAN) as ours, kernel(PEER, DATASET) as peer:
        side_by_side(1, *[(each, "data = Data([]); epoch()") for each in (ours, peer)])
        for factor, target in ((1, 2), (10, 3)):
            for kind, (count, make) in KINDS.items():
                for each in (ours, peer):
                    seconds(each, f"data, N = None, {count * factor}\ndata = Data({make})")
                mine, fork = side_by_side(runs, (ours, "epoch()"), (peer, "epoch()"), settle=0)
                yield Row(
                    f"A later epoch over {count * factor:,} {kind}", mine, "fork", fork, target
                )


RECORDS = """
import multiprocessing as mp
from concurrent.futures import ProcessPoolExecutor
def score(n): return records[n]["score"]
def private_megabytes(results):
    sum(map(score, range(N // 100)))
    lines = [line.split() for line in open("/proc/self/smaps_rollup")]
    results.put(sum(int(line[1]) for line in lines if line[0].startswith("Private")) / 1024)
def held():
    results = mp.SimpleQueue()
    mp.Process(target=private_megabytes, args=(results,)).start()
    return results.get()
"""


def records(count):
    return f"N = {count}\nrecords = {KINDS['dicts'][1]}{RECORDS}"


def loops(runs):
    maps = "for _ in range(20): pool.map(score, range(8))"
    with (
        kernel("xspawn", records(100_000) + "pool = mp.Pool(2)") as ours,
        kernel(PEER, records(100_000) + "import pickle") as peer,
    ):
        mine, once = side_by_side(runs, (ours, maps), (peer, "pickle.dumps(records);"), settle=1)
    yield Row("`map` on a live pool, with 100,000 dicts", mine / 20, "pickling them", once, 0.5)
    submits = "[f.result() for f in [pool.submit(score, 1) for _ in range(2000)]];"
    with (
        kernel("xspawn", records(10**6) + "pool = ProcessPoolExecutor(2)") as large,
        kernel("xspawn", records(10**4) + "pool = ProcessPoolExecutor(2)") as small,
    ):
        times = side_by_side(min(runs, 3), (large, submits), (small, submits), settle=1)
        yield Row("2,000 of `submit`, with a million dicts", times[0], "with 10,000", times[1], 2)
        size = large.value("__import__('psutil').Process().memory_info().rss") / 2**20
        held = statistics.median(large.value("held()") for _ in range(3))
    yield Row("Private memory of a worker that reads 1% of them", held, "kernel", size, 0.1, "MiB")


SEARCH = """
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
X, y = load_iris(return_X_y=True)
"""


def joblib(runs):
    cell, firsts = "cross_val_score(LogisticRegression(max_iter=500), X, y, n_jobs=2);", []
    for count in range(3):
        with kernel("xspawn", SEARCH, env=CLEAN) as ours, kernel(PEER, SEARCH) as peer:
            time.sleep(5)
            firsts.append([seconds(each, cell) for each in (ours, peer)])
            if count == 2:
                later = side_by_side(runs, (ours, cell), (peer, cell))
    mine, loky = map(statistics.median, zip(*firsts, strict=True))
    yield Row(
        "The first `n_jobs=2` in scikit-learn, 5 s after its imports", mine, "loky", loky, 0.3
    )
    yield Row("The same, again", later[0], "loky", later[1], 1)


BENCHES = {"epochs": epochs, "loops": loops, "joblib": joblib}
