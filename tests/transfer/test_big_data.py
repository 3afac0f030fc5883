"""Large values made of Python objects: packed once, loaded once, and never stale."""

import os
import re
from pathlib import Path

import pytest

from harness import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.clean_workers]

DATA = """
import collections, dataclasses, datetime, gc, numpy as np, pandas as pd, weakref
@dataclasses.dataclass
class Row:
    n: int
@dataclasses.dataclass(slots=True)
class Slim:
    n: int
Pair = collections.namedtuple("Pair", "a b")
def rows():
    return [
        {"row": Row(n), "slim": Slim(n), "pair": Pair(n, [n]), "tags": {n}, "x": n / 2, "s": str(n),
         "array": np.zeros(2), "big": 2**70, "day": datetime.date(2020, 1, 1), "bytes": bytearray(1)}
        for n in range(2000)
    ]
def in_process(function, *args):
    results = mp.SimpleQueue()
    child = mp.Process(target=lambda *given: results.put(function(*given)), args=args)
    child.start()
    result = results.get()
    child.join()
    return result
def holders():
    found = xspawn._workers.spawner.current().starter.describe()["templates"]
    return [each["pid"] for each in found if each["has_values"] and each["ready"]]
"""
CHANGES = [
    "data[7]['row'].n += 1",
    "data[7]['row'].other = 1",
    "data[7]['slim'].n += 1",
    "data[7]['pair'].b.append(1)",
    "data[7]['tags'].add(-1)",
    "data[7]['x'] += 1; data[7]['x'] += 1",
    "data[7]['s'] = 'other'",
    "data[7]['array'][1] = 5",
    "data[7]['array'].resize((1, 2))",
    "data[7]['big'] += 2**61 - 1",
    "data[7]['day'] += datetime.timedelta(1)",
    "data[7]['bytes'][0] = 1",
    "data[7]['x'] = data[7].pop('x')",
    "data[7], data[8] = data[8], data[7]",
    "data[7]['row'].__class__ = type('Other', (Row,), {})",
]


@pytest.fixture
def kernel(start_kernel):
    started = start_kernel()
    started.run(DATA)
    started.await_template()
    return started


def test_every_change_in_place_reaches_new_and_live_workers(kernel):
    kernel.run("""
        data = rows()
        look = lambda _=0: repr((data[7], vars(data[7]["row"]), type(data[7]["row"]).__name__))
        live = mp.Pool(1)
        def check(): assert [in_process(look), *live.map(look, [0])] == [look()] * 2
        check()
    """)
    for change in CHANGES:
        assert kernel.run(f"{change}\ncheck()").text == ""


def test_changes_to_tensors_and_frames_are_seen(kernel):
    kernel.run("""
        import torch
        tensors = [torch.zeros(2) for _ in range(1500)]
        frame = pd.DataFrame({"text": [f"row {n}" for n in range(30_000)], "n": 0})
        frame["objects"] = [[n] for n in range(30_000)]
        look = lambda _: repr((tensors[7], frame.iloc[7].to_dict()))
        with mp.Pool(1) as live:
            for change in (
                "tensors[7].numpy()[0] = 1", "tensors[7].data.add_(1)", "tensors[7].unsqueeze_(0)",
                "tensors[7].requires_grad_()", "frame.loc[7, 'text'] = 'x'", "frame.loc[7, 'n'] = 1",
                "frame.objects[7].append(1)", "frame.columns = ['a', 'b', 'c']",
            ):
                live.map(look, [0])
                exec(change)
                assert live.map(look, [0]) == [look(0)], change
    """)


def test_a_datasets_samples_are_packed_and_loaded_once_and_then_let_go(kernel):
    kernel.run("""
        class Data:
            def __init__(self): self.rows, self.epoch, self.file = rows(), 0, open(os.__file__)
        data = Data()
        def read(given):
            given.rows[0]["row"].n += 1
            return given.epoch, given.rows[0]["row"].n, id(given.rows[5]), isinstance(given.rows[0]["row"], Row)
        first, [holder] = in_process(read, data), holders()
        from xspawn._transfer.changes import retained
        [packed] = [entry.packed for entry in retained.entries.values()]
    """)
    kernel.run("""
        data.epoch = 1
        assert in_process(read, data) == in_process(lambda: read(data)) == (1, 1, first[2], True)
        assert [entry.packed for entry in retained.entries.values()] == [packed]
        assert holders()
        alive = weakref.ref(data.rows[0]["row"])
    """)
    kernel.run("del data, packed")
    assert kernel.value("alive() is None, holders()") == (True, [])


def test_aliases_into_a_value_that_was_packed_earlier_hold(kernel):
    kernel.run("data = rows()\nassert in_process(lambda: len(data)) == 2000")
    kernel.run("""
        sample, half = data[7], data[:1000]
        assert in_process(lambda: sample["s"]) == "7" and in_process(lambda: len(half)) == 1000
        for _ in range(2):
            assert in_process(lambda: sample is data[7] is half[7])
        data[7] = dict(sample)
        assert not in_process(lambda: sample is data[7])
    """)


def test_a_template_runs_none_of_the_users_hooks(kernel):
    kernel.run("""
        class Key:
            def __init__(self, n): self.n = n
            def __hash__(self): return self.n
            def __eq__(self, other): return self.n == other.n
        table = {Key(n): "x" * 100 + str(n) for n in range(5000)}
        generators = [np.random.default_rng() for _ in range(3000)]
        assert in_process(lambda: table[Key(7)][-1]) == "7"
        assert in_process(lambda: generators[7].random()) == generators[7].random()
        assert holders() == []
    """)


def test_a_new_pools_workers_share_one_copy(kernel):
    kernel.run("""
        data, meeting = rows(), mp.Barrier(2)
        def where(_):
            meeting.wait()
            return os.getpid(), id(data[1999])
        for make in (mp.Pool, ProcessPoolExecutor):
            with make(2) as pool:
                pids, addresses = map(set, zip(*pool.map(where, [0, 1], chunksize=1)))
            assert (len(pids), len(addresses), len(holders())) == (2, 1, 1)
    """)


def test_any_write_to_a_huge_array_is_seen(kernel):
    kernel.run("""
        import threading, torch
        array = np.zeros(2**23)
        alias = torch.from_numpy(array)
        open("ones", "wb").write(np.ones(9).tobytes())
        totals = lambda: (float(array.sum()),)
        def in_thread():
            (thread := threading.Thread(target=array.put, args=(77_777, 5))).start()
            thread.join()
        for change in (
            "pass", "array[0] = 1", "array[-1] = 1", "array[2**22 + 3] = 1", "alias[123_456] = 1",
            "open('ones', 'rb', 0).readinto(array[999_999:])", "in_thread()", "pass",
        ):
            exec(change)
            assert in_process(totals) == totals() == in_process(lambda: (float(alias.numpy().sum()),))
    """)


def test_a_write_to_pinned_pages_is_seen(kernel):
    """io_uring pins a registered buffer, and the kernel then writes to it without a fault."""
    kernel.run("""
        import ctypes, mmap, struct
        array, syscall = np.zeros(2**23), ctypes.CDLL(None).syscall
        total = lambda: (float(array.sum()),)
        parameters = ctypes.create_string_buffer(120)
        ring = syscall(425, 1, parameters)
        address = array.ctypes.data + 2**20
        pinned = ring >= 0 and syscall(427, ring, 0, struct.pack("QQ", address, 4096), 1) == 0
    """)
    if not kernel.value("pinned"):
        pytest.skip("this system refuses io_uring")
    kernel.run("""
        assert in_process(total) == (0,)
        open("ones", "wb").write(np.ones(9).tobytes())
        source = os.open("ones", os.O_RDONLY)
        tail, slots = (struct.unpack_from("I", parameters, at)[0] for at in (44, 64))
        queue, entries = mmap.mmap(ring, slots + 4), mmap.mmap(ring, 64, offset=0x10000000)
        read_fixed = 4
        struct.pack_into("BBHiQQI", entries, 0, read_fixed, 0, 0, source, 0, address, 72)
        struct.pack_into("I", queue, tail, 1)
        assert syscall(426, ring, 1, 1, 1, None, 0) == 1
        assert total() == (9,)
        assert in_process(total) == (9,)
    """)


# A loop of `submit` then checks a value in its first three calls, and later only if it is exposed.
NO_BUDGET = """
from xspawn._transfer.changes import trust
trust._SECONDS, trust._SHARE, trust._SECONDS_IF_EXPOSED = 0, 1e-9, {if_exposed}
data, pools = rows(), [ProcessPoolExecutor(1)]
def read(): return data[7].get("x")
"""


@pytest.mark.parametrize("name", ["change", "submit", "launch", "len", "pool_tools.map"])
def test_a_late_change_in_a_loop_of_submit_is_seen_whatever_makes_it(kernel, name):
    kernel.run(NO_BUDGET.format(if_exposed=1000))
    out = kernel.run(f"""
        import types
        pool_tools = types.SimpleNamespace()
        {name} = lambda given, n: given[7].update(x=n // 8)
        seen = []
        for n in range(10):
            {name}(data, n)
            seen.append(pools[0].submit(read).result())
        print(seen)
    """)
    assert out.text == f"{[0] * 8 + [1] * 2}\n"


@pytest.mark.parametrize("task", ["read", "lambda: data[7].get('x')"])
def test_a_loop_of_submit_that_leaves_a_value_alone_gets_no_warning(kernel, task):
    kernel.run(NO_BUDGET.format(if_exposed=0))
    out = kernel.run(f"{{pools[n % 1].submit({task}).result() for n in range(len(data) // 200)}}")
    assert out.text.strip() == "{3.5}"


@pytest.mark.parametrize(
    "loop",
    [
        "for row in itertools.islice(data, 10): pools[0].submit(read).result()",
        "for n in range(10): pools[0].submit(lambda x: read(), int(data[7].get('x'))).result()",
    ],
)
def test_a_loop_of_submit_that_only_reads_a_value_gets_no_warning(kernel, loop):
    kernel.run(NO_BUDGET.format(if_exposed=0) + "import itertools")
    assert kernel.run(loop).text == ""


def test_a_stored_array_that_has_moved_into_huge_pages_is_still_a_private_copy(kernel):
    kernel.run("""
        import numpy as np
        big = np.arange(5_000_000)
        def overwrite():
            before = int(big.sum())
            usage = open("/proc/self/smaps_rollup").read() if sys.platform == "linux" else ""
            big[::1000] = 0
            return before == 4_999_999 * 2_500_000, int(big[1000]), usage
        in_worker(overwrite)
    """)
    settings = Path("/sys/kernel/mm/transparent_hugepage")
    can_merge = (
        settings.exists()
        and "[never]" not in (settings / "enabled").read_text()
        and "[deny]" not in (settings / "shmem_enabled").read_text()
        and tuple(map(int, os.uname().release.split(".")[:2])) >= (6, 1)
    )

    def is_merged():
        kernel.pump(0.5)
        is_whole, written, usage = kernel.value("in_worker(overwrite)")
        assert (is_whole, written) == (True, 0)
        return not can_merge or int(re.search(r"ShmemPmdMapped: +(\d+)", usage)[1]) > 30_000

    wait_until(is_merged)
    kernel.run("assert big[1000] == 1000")
