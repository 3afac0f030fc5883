"""The settings of the table in _transfer/modules/table.py follow the work."""

import pytest

pytestmark = pytest.mark.clean_workers


@pytest.mark.slow
@pytest.mark.cross_section
def test_settings_follow_into_live_and_nested_workers(kernel):
    kernel.run("pool = ProcessPoolExecutor(1)\npool.submit(abs, 1).result()")
    kernel.run("""
        import builtins, copyreg, logging, math, pickle, sqlite3, warnings
        import matplotlib as mpl, numpy as np, pandas as pd, torch
        warnings.filterwarnings("error", message="strict")
        warnings.simplefilter("ignore", pd.errors.PerformanceWarning)
        copyreg.pickle(sqlite3.Connection, lambda connection: (str, ("connection",)))
        np.seterr(divide="raise"); np.set_printoptions(precision=2)
        pd.set_option("display.max_rows", 7)
        mpl.rcParams["lines.linewidth"] = 9
        torch.backends.cudnn.benchmark = True
        torch.set_float32_matmul_precision("medium")
        logging.getLogger("torch").setLevel(logging.CRITICAL)
        logging.addLevelName(25, "NOTE")
        sys.setrecursionlimit(2345)
        real_floor = math.floor
        math.floor = lambda x: real_floor(x) if x != 0.125 else "patched"
        pd.DataFrame.area = lambda self: self.size
        builtins.COURSE = "hpc"

        def look():
            with warnings.catch_warnings(record=True) as caught:
                warnings.warn("slow", pd.errors.PerformanceWarning)
            try:
                warnings.warn("strict")
            except UserWarning:
                caught.append("raised")
            return (caught, pickle.loads(pickle.dumps(sqlite3.connect(":memory:"))), np.geterr()["divide"],
                    str(np.array([1 / 3])), pd.options.display.max_rows, mpl.rcParams["lines.linewidth"],
                    torch.backends.cudnn.benchmark, torch.get_float32_matmul_precision(),
                    logging.getLogger("torch").level, logging.getLevelName(25), sys.getrecursionlimit(),
                    math.floor(0.125), math.floor(1.5), pd.DataFrame([[1, 2]]).area(), COURSE)
        def check():
            seen = pool.submit(look).result(), pool.submit(lambda: in_worker(look)).result()
            assert seen == (look(), look()), seen
        check()
    """)
    out = kernel.run(
        "pd.reset_option('display.max_rows'); np.seterr(divide='warn'); mpl.rcdefaults(); check()"
    )
    assert out.text == ""


def test_a_setting_does_not_make_a_worker_import_its_library(start_kernel):
    kernel = start_kernel(env={"XSPAWN_WARM": "0"})
    kernel.run("""
        import pandas as pd
        pd.set_option("display.max_rows", 7)
        def look():
            before = "pandas" in list(getattr(sys, "mod" + "ules"))
            import pandas
            return before, pandas.options.display.max_rows
        assert in_worker(look) == (False, 7)
    """)


def test_the_records_in_a_handlers_buffer_are_written_once(kernel):
    kernel.run("""
        import logging, logging.handlers
        log = logging.getLogger("buffered")
        log.addHandler(logging.handlers.MemoryHandler(100, target=logging.FileHandler("all.log")))
        log.warning("notebook")
        for method in ("spawn", None):
            child = mp.get_context(method).Process(target=lambda: log.debug("unseen"))
            child.start(), child.join()
        log.handlers[0].flush()
    """)
    assert (kernel.folder / "all.log").read_text() == "notebook\n"


def test_a_log_file_is_added_to_and_not_emptied(kernel):
    kernel.run("""
        import logging
        logging.basicConfig(filename="run.log", filemode="w", level=logging.INFO, format="%(message)s")
        logging.info("notebook")
        in_worker(lambda: logging.info("worker"))
    """)
    assert (kernel.folder / "run.log").read_text() == "notebook\nworker\n"


def test_seeded_generators_follow_and_equal_draws_are_warned_of(kernel):
    kernel.run("""
        import numpy as np
        np.random.seed(1)
        meeting = mp.Barrier(2)
        def draw(seed):
            meeting.wait()
            if seed:
                np.random.seed(seed)
            return np.random.rand()
        def draws(seeds):
            with mp.Pool(2) as pool:
                return pool.map(draw, seeds, 1)
    """)
    assert kernel.run("assert len(set(draws([5, 6]))) == 2").text == ""
    out = kernel.run("assert draws([0, 0]) == [np.random.rand()] * 2")
    assert out.text.count("same random numbers") == 1


def test_the_notebooks_own_draws_do_not_undo_an_initializers_seed(kernel):
    kernel.run("""
        import numpy as np
        np.random.seed(1)
        with mp.Pool(1, np.random.seed, (2,)) as pool:
            np.random.rand()
            assert pool.apply(lambda: np.random.rand()) == np.random.RandomState(2).rand()
    """)


@pytest.mark.parametrize(
    ("get", "put", "draw"),
    [
        ("np.random.get_state", "np.random.set_state", "np.random.rand()"),
        ("torch.get_rng_state", "torch.set_rng_state", "torch.rand(1).item()"),
    ],
    ids=["numpy", "torch"],
)
def test_a_generators_state_follows_however_the_call_that_sets_it_is_spelled(
    kernel, get, put, draw
):
    kernel.run(f"""
        import numpy as np, torch
        def draw(): return {draw}
        def rewind(state, put={put}): put(state)
        with torch.random.fork_rng(): start = {get}()
        assert in_worker(draw) != in_worker(draw)
    """)
    kernel.run("rewind(start)\nassert in_worker(draw) == draw()")


def test_a_worker_hands_on_a_librarys_state_without_importing_the_library(start_kernel):
    kernel = start_kernel(env={"XSPAWN_WARM": "0"})
    kernel.run("""
        import mailbox
        mailbox.usual = mailbox.MaildirMessage()
        mailbox.usual.set_flags("RS")
        def at_depth(depth):
            if depth == 0:
                import mailbox as late
                return late.usual.get_flags()
            with ProcessPoolExecutor(1, mp.get_context("spawn")) as pool:
                return pool.submit(at_depth, depth - 1).result(), "mailbox" in sys.modules
        del mailbox
    """)
    assert kernel.value("at_depth(3)") == ((("RS", False), False), True)


def test_state_that_a_worker_hands_on_keeps_its_aliases(start_kernel):
    kernel = start_kernel(env={"XSPAWN_WARM": "0"})
    kernel.run("""
        import mailbox
        mailbox.first = mailbox.second = [1]
        del mailbox
        def inner():
            import mailbox
            return mailbox.first is mailbox.second
        def outer():
            with ProcessPoolExecutor(1, mp.get_context("spawn")) as pool:
                return pool.submit(inner).result()
        with ProcessPoolExecutor(1) as pool:
            assert pool.submit(outer).result()
    """)


@pytest.mark.slow
def test_a_back_end_for_files_follows_and_so_does_the_way_back(kernel):
    kernel.run("""
        import io, matplotlib, matplotlib.pyplot as plt
        def draw():
            plt.plot([1, 2]), plt.savefig(saved := io.BytesIO()), plt.show(), plt.close("all")
            return saved.getvalue()[1:4]
        pool = mp.Pool(1)
    """)
    for choice, start, shown in (
        ("matplotlib.use('svg')", b"?xm", 0),
        ("matplotlib.use('Agg')", b"PNG", 0),
        ("%matplotlib inline", b"PNG", 2),
    ):
        kernel.run(choice)
        out = kernel.run("found = pool.apply(draw), in_worker(draw)")
        figures = [each for each in out.displays if "image/png" in each]
        assert (kernel.value("found"), len(figures)) == ((start, start), shown), choice


def test_the_limit_of_tracebacks_follows(kernel):
    kernel.run("sys.tracebacklimit = 7")
    assert kernel.value("in_worker(lambda: sys.tracebacklimit)") == 7


def test_a_patched_asyncio_runs_nested_loops(kernel):
    out = kernel.run("""
        import asyncio, nest_asyncio2
        nest_asyncio2.apply()
        async def inner(): return 1
        async def outer(): return asyncio.run(inner()) + 1
        on_own_loop = lambda: asyncio.new_event_loop().run_until_complete(inner())
        found = in_worker(lambda: asyncio.run(outer())), in_worker(on_own_loop)
    """)
    assert (kernel.value("found"), out.without_hints) == ((2, 1), "")
