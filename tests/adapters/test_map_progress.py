"""Unchanged maps of pools, executors and joblib: their line of progress, and their finished items."""

import re

import pytest

pytestmark = pytest.mark.progress

SET_UP = """
import gc, joblib, weakref
def by_pool(work, items):
    with mp.Pool(2) as pool: return pool.map(work, items, 10)
def by_starmap(work, items):
    with mp.Pool(2) as pool: return pool.starmap(work, zip(items), 10)
def by_imap(work, items):
    with mp.Pool(1) as pool: return list(pool.imap(work, items))
def by_executor(work, items):
    with ProcessPoolExecutor(1) as pool: return list(pool.map(work, items, chunksize=10))
def by_joblib(work, items):
    return joblib.Parallel(2, batch_size=1)(joblib.delayed(work)(n) for n in items)
"""


@pytest.fixture
def maps(notebook):
    notebook.run(SET_UP)
    yield notebook
    notebook.run("""
        if workers := sys.modules["xspawn._adapters.joblib"]._Workers.current: workers.end(kills=True)
        for child in mp.active_children(): child.join(5)
    """)


def test_a_failure_keeps_the_finished_items_even_of_its_own_chunk(maps):
    maps.run("""
        def work(n):
            if n == 13:
                while not os.path.exists("9"): time.sleep(0.01)
                time.sleep(0.3)
                raise ValueError("torn")
            open(str(n), "w").close()
            return [n]
    """)
    for call in ("by_pool", "by_starmap", "by_imap", "by_executor", "by_joblib"):
        out = maps.attempt(f"{call}(work, range(14))")
        assert (out.error, "13 of 14 items had finished" in out.text) == ("ValueError", True), (
            out.text
        )
        assert maps.value("xspawn.last().results") == {n: [n] for n in range(13)}
        assert maps.value("repr(xspawn.last().errors)") == "{13: ValueError('torn')}"
        (maps.folder / "9").unlink()
    # Code that handles the failure itself is told nothing.
    handled = "try: by_pool(lambda n: 1 // n, [1, 0])\nexcept ZeroDivisionError: print(xspawn.last().results)"
    assert maps.run(handled).text == "{0: 1}\n"


def test_results_that_come_after_a_failure_are_kept_with_the_earlier_ones(maps):
    maps.run("""
        pool = mp.Pool(1)
        def work(n): return 100 // (n - 4)
        expected = {n: work(n) for n in range(12) if n not in (4, 5)}
    """)
    assert maps.attempt("pool.map(work, range(12), 2)").error == "ZeroDivisionError"
    assert maps.value("xspawn.last().results == expected")
    # The pool fails a task that it cannot pickle without asking a worker.
    items = "[*range(4), (n for n in ()), *range(5, 11), 4]"
    assert maps.attempt(f"pool.map(work, {items}, 2)").error == "TypeError"
    assert maps.value("xspawn.last().results == {n: expected[n] for n in expected if n < 11}")
    maps.run("pool.terminate()")


def test_a_map_keeps_nothing_alive_that_its_caller_has_dropped(maps):
    maps.run("""
        class Box:
            def __init__(self, size): self.data = bytes(size)
        for call in (by_pool, by_imap, by_executor, by_joblib):
            references = list(map(weakref.ref, call(Box, range(30))))
            gc.collect()
            assert not any(each() for each in references), call
        with mp.Pool(1) as pool:
            references, most = [], 0
            for box in pool.imap(lambda n: time.sleep(0.01) or Box(n), [4 << 20] * 40):
                references.append(weakref.ref(box))
                most = max(most, sum(each() is not None for each in references))
        assert most <= 14, most
    """)


HELD_UP = """
def work(n):
    while n == 25 and not os.path.exists("go"): time.sleep(0.02)
    return n
"""


@pytest.mark.parametrize(
    ("call", "finished"), [("by_pool", 35), ("by_executor", 25), ("by_joblib", 39)]
)
def test_a_long_map_shows_its_line_and_the_stop_button_keeps_its_results(maps, call, finished):
    maps.run(HELD_UP)
    line = rf"{finished} of 40 done \| \S+/s \| .* left \| item 25 has run for .*: 25\n"
    out = maps.interrupt_when(f"{call}(work, range(40))", lambda out: re.search(line, out.text))
    assert out.error == "KeyboardInterrupt"
    assert f"{finished} of 40 items had finished" in out.text
    assert out.displays[-1] == {"text/plain": ""}
    expected = [*range(25), *range(65 - finished, 40)]
    assert maps.value("list(xspawn.last().results.items())") == [(n, n) for n in expected]


def test_the_line_goes_at_the_end_and_gives_way_to_a_bar_or_the_option(maps):
    maps.run(HELD_UP)
    out = maps.start("by_pool(work, range(40))")
    maps.pump_until(lambda: "item 25 has run" in out.text)
    (maps.folder / "go").touch()
    assert maps.finish(out).contents("update_display_data")[-1]["data"] == {"text/plain": ""}
    with_bar = """
        import tqdm
        with mp.Pool(1) as pool: list(tqdm.tqdm(pool.imap(time.sleep, [0.1] * 40), file=open(os.devnull, "w")))
    """
    assert " done" not in maps.run(with_bar).text
    out = maps.run("%xspawn config progress 0\nby_pool(time.sleep, [4])\n%xspawn config progress 1")
    assert " done" not in out.text


def test_last_is_never_an_earlier_map_after_a_failure(maps):
    maps.run("""
        def after_failure(call):
            xspawn.map(abs, [-7])
            try: call()
            except (TimeoutError, mp.TimeoutError, KeyError, ValueError): pass
            else: assert False
            try: return xspawn.last().results
            except LookupError as error: return str(error)
        def wait(n):
            while n == 1 and not os.path.exists("go"): time.sleep(0.01)
            return n
        def torn():
            yield from (-1, -2)
            raise KeyError
        with ProcessPoolExecutor(1) as executor, mp.Pool(1) as pool:
            executor.submit(int).result(), pool.apply(int)
            try:
                assert after_failure(lambda: list(pool.imap(abs, torn()))) == {0: 1, 1: 2}
                assert after_failure(lambda: list(executor.map(wait, [0, 1], timeout=1))) == {0: 0}
                assert after_failure(lambda: pool.map_async(wait, [0, 1], 1).get(1)) == {0: 0}
            finally:
                open("go", "w").close()
        for parallel in (joblib.Parallel(1), joblib.Parallel(2, prefer="threads")):
            assert "were kept" in after_failure(lambda: parallel(map(joblib.delayed(int), "1x")))
    """)


@pytest.mark.extension
def test_the_extension_says_what_had_finished_before_the_cell_is_idle(start_kernel):
    kernel = start_kernel("%load_ext xspawn\nimport multiprocessing as mp", name="python3")
    out = kernel.attempt("with mp.Pool(1) as pool: pool.map(int, ['1', 'x', '3'], 1)")
    kernel.run("pass")
    contents = [str(message["content"]) for message in out.messages]
    (said,) = (at for at, text in enumerate(contents) if "2 of 3 items had finished" in text)
    assert any("'idle'" in text for text in contents[said:])
