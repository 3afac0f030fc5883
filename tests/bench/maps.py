"""xspawn.map beside Pool.imap and joblib, and what watching costs the libraries' own maps."""

import contextlib
import statistics
import tempfile

from bench.measure import Row, kernel, seconds, side_by_side

TINY = """
import itertools, multiprocessing as mp, resource, xspawn
from concurrent.futures import ProcessPoolExecutor
def square(n): return n * n
def by_imap(count=100_000, size=2000):
    with mp.Pool(2) as pool: assert list(pool.imap(square, range(count), size))[-1] == (count - 1) ** 2
def by_map(count=100_000, name=None):
    assert xspawn.map(square, range(count), workers=2, name=name)[-1] == (count - 1) ** 2
def by_joblib(count=100_000):
    import joblib
    joblib.Parallel(2)(joblib.delayed(square)(n) for n in range(count))
names = (f"map-{n}" for n in itertools.count())
"""


@contextlib.contextmanager
def with_own_jobs():
    with (
        tempfile.TemporaryDirectory() as state,
        kernel("xspawn", TINY, env={"XSPAWN_STATE_DIR": state}) as started,
    ):
        yield started


def tiny(runs):
    with with_own_jobs() as ours:
        cells = "by_imap()", "by_map()", "by_map(name=next(names))", "by_map(name='map-0')"
        imap, plain, named, resumed = side_by_side(runs, *((ours, c) for c in cells), settle=1)
        joblib = seconds(ours, "by_joblib()")
    yield Row("`xspawn.map` of 100,000 tiny items", plain, "`Pool.imap`", imap, 1.2)
    yield Row("The same with a name", named, "`Pool.imap`", imap, 2)
    yield Row("The same with a name", named, "joblib", joblib, 1)
    yield Row("Resuming it when it has finished", resumed, "the limit", 2, 1)


def million(runs):
    def measure(count):
        with with_own_jobs() as ours:
            peak = "resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024"
            ours.run("by_map(10, next(names))")
            before = ours.value(peak)
            times = [seconds(ours, f"by_map({count}, next(names))") for _ in range(3)]
            return statistics.median(times), ours.value(peak) - before

    (small, small_memory), (large, large_memory) = measure(100_000), measure(1_000_000)
    yield Row("A million named items", large, "10 times 100,000", 10 * small, 1.25)
    yield Row("Their memory", large_memory, "10 times 100,000", 10 * small_memory, 1.25, "MiB")


WATCHED = """
from xspawn._adapters import map_watch
begin, pool, executor = map_watch.begin, mp.Pool(2), ProcessPoolExecutor(2)
def watching(is_on): map_watch.begin = begin if is_on else lambda *_: None
"""


def progress(runs):
    with kernel("xspawn", TINY + WATCHED) as ours:
        for work, call in {
            "`Pool.map` of a million tiny items": "pool.map(square, range(1_000_000))",
            "`Pool.imap` of 10,000, one at a time": "list(pool.imap(square, range(10_000)))",
            "An executor's `map` of 3,000": "list(executor.map(square, range(3000)))",
        }.items():
            # Each comes first as often as second, since the difference sought is so small.
            turns = True, False, False, True
            cells = [(ours, f"watching({is_on}); {call}; None") for is_on in turns]
            first, second, third, fourth = side_by_side(5 * runs, *cells, settle=0)
            watched, unwatched = (first + fourth) / 2, (second + third) / 2
            yield Row(f"{work}, watched", watched, "unwatched", unwatched, 1.02)


BENCHES = {"map": tiny, "map-million": million, "map-progress": progress}
