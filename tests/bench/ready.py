"""./dev windows bench: workers from ready interpreters, beside plain spawn."""

import statistics
import time

from bench.measure import PEER, Row, kernel, seconds

WORK = "import numpy\ndef work():\n    numpy.ones(3).sum()"
START = """
children = [mp.Process(target=work) for _ in range(2)]
for child in children: child.start()
for child in children: child.join()
assert [child.exitcode for child in children] == [0, 0]
"""


def first_start(name, setup):
    with kernel(name, f"import multiprocessing as mp\n{setup}", WORK) as started:
        time.sleep(10)
        return seconds(started, START)


if __name__ == "__main__":
    runs = [
        (first_start("xspawn", WORK), first_start(PEER, "from work import work")) for _ in range(3)
    ]
    ours, theirs = map(statistics.median, zip(*runs, strict=True))
    print(Row("Two numpy workers, 10 s after the import", ours, "spawn", theirs, 0.3))
