"""The cost of recording cells and of extraction, as notebooks grow. Timed inside the kernel."""

import time

from bench.measure import Row, kernel

# Adds up the time spent in xspawn's hooks around each cell.
STOPWATCH = """
import statistics, time, xspawn
from xspawn._transfer.model import origin
spent, per_cell = [0.0], []
def timed(function):
    def call(*args):
        started = time.perf_counter()
        function(*args)
        spent[0] += time.perf_counter() - started
    return call
for name in ("add_source", "begin_statement"):
    setattr(origin.current, name, timed(getattr(origin.current, name)))
hooks = get_ipython().events.callbacks["post_execute"]
hooks[:] = [*map(timed, hooks), lambda: (per_cell.append(spent.pop()), spent.append(0.0))]

def extraction_time(function):
    started = time.perf_counter()
    xspawn.extract(function)
    return time.perf_counter() - started
"""


def cell(number):
    """Four definitions. Each calls the one before it, in chains of 50."""
    return "\n".join(
        f"def f{n}(x, scale={n}):\n    y = x * scale\n    return {f'f{n - 1}(y)' if n % 50 else 'y'} + 1"
        for n in range(4 * number, 4 * number + 4)
    )


def costs(cells, runs):
    with kernel("xspawn", STOPWATCH) as ours:
        for number in range(cells):
            ours.run(cell(number))
        recording = ours.value("statistics.median(per_cell[-100:])")
        # Each chain once, so that nothing is cached.
        ends = ", ".join(f"f{50 * chain + 49}" for chain in range(runs))
        return 1000 * recording, 1000 * ours.value(
            f"statistics.median(map(extraction_time, [{ends}]))"
        )


def extraction(runs):
    small, large = costs(500, runs), costs(5000, runs)
    for index, (work, limit) in enumerate([("Record a cell", 1), ("Extract 50 definitions", 20)]):
        yield Row(f"{work}, among 2,000 definitions", small[index], "the limit", limit, 1, "ms")
        yield Row(f"{work}, among 20,000", large[index], "among 2,000", small[index], 10, "ms")


BIG_IMPORTS = """
import numpy as np, pandas as pd, sklearn.linear_model, torch
if __import__("importlib").util.find_spec("transformers"):
    from transformers import AutoModel, Trainer
"""


def watching(runs):
    with kernel("xspawn", BIG_IMPORTS + STOPWATCH) as ours:
        time.sleep(30)  # The template gets done.
        for target, (work, code) in enumerate(
            {
                "Watch a cell that computes": "x = np.ones(3).sum()\ny = torch.ones(3).sum()",
                "Watch a cell that sets a library up": "pd.set_option('display.max_rows', 9)",
            }.items(),
            1,
        ):
            for _ in range(10 * runs):
                ours.run(code)
            spent = ours.value(f"statistics.median(per_cell[-{10 * runs}:])")
            yield Row(work, 1000 * spent, "an ordinary cell's limit", 5, target, "ms")


BENCHES = {"extraction": extraction, "watching": watching}
