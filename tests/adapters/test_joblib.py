"""joblib's default back end is xspawn's workers, with loky's guarantees."""

import pytest

PRELUDE = """
import joblib, numpy as np, threadpoolctl
def each(function, items, **options):
    return joblib.Parallel(2, **options)(map(joblib.delayed(function), items))
def is_ours(_): return xspawn._base.roles.is_worker()
"""


@pytest.fixture
def kernel(start_kernel):
    started = start_kernel()
    started.run(PRELUDE)
    return started


def test_workers_are_reused_and_follow_the_notebook(kernel):
    kernel.run("pids = {pid for _ in range(3) for pid in each(lambda _: os.getpid(), range(20))}")
    assert kernel.value("len(pids) <= 2, each(is_ours, [0])") == (True, [True])
    for scale in (2, 3):
        kernel.run(f"scale = [{scale}]\nscaled = lambda n: n * scale[0]")
        assert kernel.value("[*each(scaled, [1, 2], return_as='generator')]") == [scale, 2 * scale]
    assert "from a worker" in kernel.run("each(print, ['from a worker']);").text


def test_a_chosen_back_end_is_left_alone(kernel):
    kernel.run("""
        assert each(lambda _: "xspawn._programs.worker" in sys.modules, [0], backend="loky") == [False]
        assert each(is_ours, [0], prefer="threads") == [False]
    """)


def test_inner_threads_are_limited_and_loops_nest(kernel):
    kernel.await_template()
    kernel.run("""
        threads = lambda _: {p["num_threads"] for p in np.pi and threadpoolctl.threadpool_info()}
        assert each(threads, [0]) == [{max(joblib.cpu_count() // 2, 1)}]
        assert each(lambda n: each(abs, [n, -n]), [1, 2]) == [[1, 1], [2, 2]]
    """)


def test_large_arrays_are_mapped_and_memory_maps_stay_shared(kernel):
    kernel.run("""
        def is_mapped(array):
            return any(int(line.split("-")[0], 16) == array.ctypes.data and "xspawn" in line
                       for line in open("/proc/self/maps"))
        assert each(is_mapped, [np.ones(10**6)] * 3) == [True] * 3
        out = np.memmap("out", int, "w+", shape=4)
        each(lambda job: job[0].__setitem__(job[1], 7), [(out, n) for n in range(4)])
        assert out.tolist() == [7] * 4
    """)


def test_calls_may_give_their_initializer_different_arrays(kernel):
    kernel.run("""
        import numpy as np
        def keep(array): global kept; kept = array
        for n in (1, 2):
            parallel = joblib.Parallel(2, initializer=keep, initargs=(np.full(3, n),))
            assert parallel([joblib.delayed(lambda: int(kept.sum()))()]) == [3 * n]
    """)


def test_failures_are_explained_and_the_next_call_works(kernel):
    out = kernel.attempt("each(lambda n: 1 / n, [1, 0, 2])")
    assert out.error == "ZeroDivisionError" and "1 / n" in out.text
    assert "nothing asked" not in out.text
    out = kernel.attempt("each(lambda _: os.abort(), [0, 1])")
    assert out.error == "BrokenProcessPool" and "SIGABRT" in out.text
    assert kernel.value("each(abs, [-1])") == [1]


def test_a_cached_function_is_the_same_in_a_worker(kernel):
    kernel.run("""
        @joblib.Memory("cache", verbose=0).cache
        def costly(n):
            print(n, file=open("calls", "a"))
        costly(1)
        each(costly, [1, 2])
        in_worker(lambda: costly(2))
        costly(2)
        assert open("calls").read().split() == ["1", "2"]
    """)
