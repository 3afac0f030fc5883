"""What a run remembers, what can be asked of it, and that its finished work is kept."""

import os
import re
import shutil
import sys

import pytest

from harness import TESTS, display_id, wait_until
from ranks.test_background import LOOP, curves_in, pictures_in, shown

pytestmark = pytest.mark.slow

KEPT = TESTS / "kept"


@pytest.fixture
def runs(xspawn, start_kernel):
    kernel = start_kernel()
    kernel.run(LOOP)
    return kernel


def words_of(picture):
    return [each.text.strip() for each in picture if each.tag.endswith("text")]


def lines_of(picture):
    """Return the x of each line's points."""
    points = [each.get("points") for each in picture if each.tag.endswith("polyline")]
    return [[float(pair.split(",")[0]) for pair in each.split()] for each in points]


def page_of(out):
    """Return the last content of each display, in the order in which a cell has them."""
    contents = out.contents("display_data", "update_display_data")
    return list({display_id(each) or id(each): each for each in contents}.values())


def test_a_sweep_can_be_compared_by_a_later_kernel(runs, start_kernel, xspawn):
    runs.run("""
        import dataclasses, numpy
        @dataclasses.dataclass
        class Model: width: int = 8; betas: tuple = (0.9, float("inf"))
        class CFG: epochs = 2
        DECAY, UNUSED, DATA, api_key = 0.5, 1, list(range(1000)), "a1b2c3d4e5f6a7b8c9"
        def rate(step): return DECAY**step * len(DATA) / 1000 * CFG.epochs / 2 * bool(api_key)
        def train(lr, model=Model(), *, data=None, **more):
            time.sleep(0.2 * (rank() == (lr > 0.5)))  # Another rank writes last in each run.
            for step in range(3):
                xspawn.report(step=step, loss=lr * rate(step) + 2 * rank())
        for lr in 0.4, 0.8:
            more = {"data": numpy.zeros((3, 4)), "db": {"url": "pg://me:hunter22@host/x", "name": lr}}
            xspawn.launch(train, [lr], more, nprocs=2, name=f"lr-{lr}", detach=lr > 0.5)
        xspawn.last().result(); xspawn.launch(int, nprocs=1, name="other")
    """)
    later = start_kernel()
    later.run("inf = float('inf'); sweep = xspawn.jobs('lr-*'); job = sweep[0]")
    later.run("""
        assert job.params == {
            "lr": 0.4, "model.width": 8, "model.betas": (0.9, inf), "data": "ndarray (3, 4) float64",
            "db.url": "pg://me:***@host/x", "db.name": 0.4, "CFG.epochs": 2, "DECAY": 0.5, "api_key": "***",
        }, job.params
        assert all("def rate(step)" in each.source and "def loop" not in each.source for each in sweep)
    """)
    rows = later.value(
        "[(row['name'], row['lr'], row['step'], row['loss']) for row in sweep.rows()]"
    )
    assert rows == [("lr-0.4", 0.4, 2, pytest.approx(1.1)), ("lr-0.8", 0.8, 2, pytest.approx(1.2))]
    assert re.search(
        r"lr-0.8 .* train +lr=0.8, db.name=0.8 +step 2, loss 1.2\n", later.run("sweep").text
    )
    [picture] = pictures_in(later.run("sweep.plot('loss')").displays[-1])
    assert words_of(picture)[-2:] == ["lr-0.4: 1.1", "lr-0.8: 1.2"]
    assert "They have loss, step" in later.attempt("sweep.plot('los')").text
    assert "hunter22" not in xspawn("jobs", "--json").stdout
    assert xspawn.jobs()[0]["params"]["lr"] == 0.4


@pytest.mark.parametrize("how", ["wait=False", "detach=True"])
def test_a_peek_sees_each_ranks_frame_and_disturbs_nothing(runs, how):
    runs.run(f"""
        def train():
            until_go(1)
            losses = [rank(), 10]
            while not xspawn.stopping():
                time.sleep(0.01)
            return losses
        run = xspawn.launch(train, nprocs=2, grace=60, name="x", {how})
    """)
    out = runs.attempt("run.peek('1', timeout=0.3)")
    assert out.error == "TimeoutError" and "ranks 0, 1 of job x did not call" in out.text
    runs.run("open('go', 'w').close()")
    assert runs.value("run.peek('[x + losses[1] for x in losses]', 60)") == [[10, 20], [11, 20]]
    out = runs.attempt("run.peek('1 / (1 - rank())')")
    assert out.error == "ZeroDivisionError" and "rank 1" in out.text
    assert runs.attempt("run.peek('x =')").error == "SyntaxError"
    assert "at most 8" in runs.attempt("run.peek('bytes(10**7)')").text
    assert runs.value("run.stop() or run.result()") == [[0, 10], [1, 10]]
    assert "not running (stopped)" in runs.attempt("run.peek('1')").text


def test_the_latest_launch_keeps_what_the_cell_could_not_return(runs):
    assert runs.attempt("xspawn.last()").error == "LookupError"
    runs.run("xspawn.launch(int, nprocs=1)")
    for engine in "local", "mpi":
        out = runs.attempt(f"xspawn.launch(loop, nprocs=1, timeout=1, grace=60, engine={engine!r})")
        assert out.error == "TimeoutError" and "xspawn.last().result()" in out.text
        runs.run("job = xspawn.last(); assert job.result() == [job.metrics[-1]['step']]")
    out = runs.attempt("xspawn.launch(lambda: time.sleep(rank()) or 1 / (1 - rank()), nprocs=2)")
    assert out.error == "ZeroDivisionError" and "results has what rank 0 returned" in out.text
    assert runs.value("xspawn.last().results, job.state") == ({0: 1}, "timed out")
    runs.run("""
        def elsewhere():
            os.mkdir("only"); open("only/made.py", "w").write("class Net: pass")
            sys.path.append(os.path.abspath("only"))
            return __import__("made").Net()
    """)
    assert "xspawn.last().result()" in runs.attempt("xspawn.launch(elsewhere, nprocs=1)").text
    runs.run("sys.path.append('only'); assert type(xspawn.last().result()[0]).__name__ == 'Net'")
    runs.run("runs = os.path.dirname(job.folder); del job; assert xspawn.jobs() == []")
    runs.run(
        "sys.last_value = sys.last_exc = sys.last_traceback = None; xspawn.launch(int, nprocs=1)"
    )
    runs.run("__import__('gc').collect(); assert len(os.listdir(runs)) <= 2")


SHAPES = """
import collections, dataclasses, enum
Score = collections.namedtuple("Score", "{}")
Split = enum.Enum("Split", "{}")
@dataclasses.dataclass
class Same:
    n: int
    def twice(self): return {} * self.n
"""


def test_a_result_has_the_notebooks_class_only_if_that_has_its_shape(runs, start_kernel):
    runs.run(SHAPES.format("loss acc", "TRAIN TEST", 2))
    runs.run("""
        train = lambda: (Score(loss=0.1, acc=0.9), Split.TEST, Same(1))
        xspawn.launch(train, nprocs=1, name="hosted", wait=False).result()
        xspawn.launch(train, nprocs=1, name="detached", detach=True).result()
    """)
    for kernel in runs, start_kernel():
        kernel.run(SHAPES.format("acc loss", "TEST TRAIN", 3) + "__import__('gc').collect()")
        for name in "hosted", "detached":
            kernel.run(f"[(score, split, same)] = xspawn.Job({name!r}).result()")
            assert kernel.value("score.loss, split.name") == (0.1, "TEST")
    assert kernel.value("type(same) is Same, same.twice()") == (True, 3)


@pytest.mark.skipif(sys.version_info[:2] != (3, 12), reason="its classes are for 3.12")
def test_the_folders_of_the_last_release_open_whole(xspawn, kernel):
    shutil.copytree(KEPT / "runs-1", xspawn.folder / "state/jobs")
    kernel.run(SHAPES.format("acc loss", "TEST TRAIN", 3))
    kernel.run("job = xspawn.Job('detached'); score, split = job.result()[1]")
    assert kernel.value("score.loss, split.name, job.params") == (0.1, "TEST", {})
    assert "def train(lr)" in kernel.value("job.source")
    assert kernel.value("[row['loss'] for row in xspawn.jobs().rows()]") == [0.1, 1, 0.2]
    assert kernel.value("xspawn.Job('stopped').result()") == ["weights"]
    assert "[rank 1] trained 1" in xspawn("logs", "detached").stdout
    assert len(lines_of(*pictures_in(kernel.run("xspawn.jobs().plot('loss')").displays[0]))) == 3
    kernel.run(SHAPES.format("loss acc", "TRAIN TEST", 3))
    assert kernel.value("xspawn.Job('hosted').result()[0][0].loss") == 0.1


@pytest.mark.skipif(sys.version_info[:2] != (3, 12), reason="its classes are for 3.12")
def test_a_folder_with_parameters_modules_and_classes_opens_whole(xspawn, kernel):
    shutil.copytree(KEPT / "runs-2", xspawn.folder / "state/jobs")
    kernel.run("job = xspawn.Job('kept'); [(score, box)] = job.result()")
    assert kernel.value("score.loss, box.size, job.metrics[0]['attempt']") == (0.1, 3, 0)
    assert kernel.value("job.params") == {"betas": (0.9, 0.99), "boxes.SIZE": 3}
    assert "def train(betas" in kernel.value("job.source")


@pytest.mark.parametrize(
    ("front", "wait"), [("xspawn", True), ("xspawn", False), ("python3", True)]
)
def test_ranks_get_their_grace_when_the_kernel_restarts(xspawn, start_kernel, front, wait):
    kernel = start_kernel(name=front)
    kernel.run("%load_ext xspawn" + LOOP)
    out = kernel.start(f"""
        def train():
            step = loop()
            while not os.path.exists("go"):
                time.sleep(0.01)
            with mp.get_context("spawn").Pool(1) as pool:
                pool.apply(print, ["saved"])
            return step
        bystander = mp.Process(target=time.sleep, args=[600]); bystander.start()
        xspawn.launch(train, nprocs=2, name="x", grace=600, wait={wait})
    """)
    shown(kernel, out, "begun", 2)
    kernel.manager.shutdown_kernel()
    later = start_kernel()
    assert later.value("xspawn.Job('x').state") == "running"
    (kernel.folder / "go").touch()
    first, second = later.value("xspawn.Job('x').result()")
    assert first == second and later.value("xspawn.Job('x').state") == "stopped"
    log = xspawn("logs", "x").stdout
    assert log.count("saved") == 2 and "returned in time" in log


def test_an_engines_ranks_get_their_grace_too(runs, xspawn):
    runs.run("train = lambda: (loop(), until_go(7))[1]")
    out = runs.start("xspawn.launch(train, nprocs=1, name='x', grace=600, engine='mpi')")
    shown(runs, out, "begun")
    runs.manager.shutdown_kernel()
    xspawn.await_log("x", "waiting")
    (runs.folder / "go").touch()
    assert "returned in time" in xspawn("wait", "x", code=143).stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="it mounts a small disk")
def test_a_full_disk_loses_neither_points_nor_results(start_kernel, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mount = f'mount -t tmpfs -o size=1m disk {disk} && exec "$@"'
    prefix = ["unshare", "--mount", "sh", "-c", mount, "sh"]
    kernel = start_kernel(env={"XSPAWN_STATE_DIR": str(disk)}, command_prefix=prefix)
    out = kernel.run(f"""
        import contextlib{LOOP.replace(chr(10), chr(10) + 8 * " ")}
        def train():
            until_go(1)
            for step in range(5100):
                xspawn.report(step=step, loss=0.5)
            return bytes(50_000)
        hosted = xspawn.launch(train, nprocs=1, wait=False)
        detached = xspawn.launch(train, nprocs=1, detach=True)
        while "waiting" not in open(detached.folder + "/engine.log").read() + str(
            os.path.exists(journal := detached.folder + "/journal") and open(journal).read()
        ):
            time.sleep(0.05)
        with contextlib.suppress(OSError), open("{disk}/filler", "wb") as filler:
            filler.write(bytes(2**21))
        open("go", "w").close()
        assert hosted.result() == [bytes(50_000)] and len(hosted.metrics) == 5100
    """)
    shown(kernel, out, "the disk was full")
    out = kernel.attempt("detached.result()")
    assert out.error == "OSError" and "once there is room" in out.text
    assert kernel.run("xspawn.jobs()").text.count("succeeded, not all saved") == 2
    kernel.run(f"os.remove('{disk}/filler')")
    wait_until(lambda: "not all saved" not in kernel.run("xspawn.jobs()").text)
    kernel.run("assert detached.result() == [bytes(50_000)] and len(detached.metrics) == 5100")
    assert kernel.value("os.path.getsize(hosted.folder + '/results/0')") > 50_000


def test_each_launch_has_charts_of_its_own_and_they_are_true(runs):
    out = runs.run("""
        def epochs(base):
            for epoch in range(3):
                for step in range(4):
                    xspawn.report(epoch=epoch, step=step, **{"a\\x1b\\x00": base + step * 1e-6})
        for base in 1, 2:
            xspawn.launch(epochs, [base], nprocs=1)
    """)
    charts = [each["data"] for each in page_of(out) if each["metadata"].get("xspawn") == "curves"]
    (first,), (second,) = map(pictures_in, charts)
    assert words_of(first)[:6] == ["a\\x1b\\x00", "0", "steps in all", "11", "1.000003", "1"]
    assert words_of(second)[-1] == "rank 0: 2" and lines_of(second)[0] == sorted(
        lines_of(second)[0]
    )
    out = runs.run("""
        def flaky():
            attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
            for step in range(2 * attempt, 4):
                xspawn.report(step=step, loss=attempt)
            assert attempt
        xspawn.launch(flaky, nprocs=1, max_restarts=1, name="flaky")
    """)
    assert runs.value("[row['attempt'] for row in xspawn.last().metrics]") == [0, 0, 0, 0, 1, 1]
    runs.pump_until(lambda: "attempt 1" in curves_in(out)[-1]["text/plain"])
    [picture] = pictures_in(curves_in(out)[-1])
    assert words_of(picture)[0] == "flaky: loss" and lines_of(picture)[0] == sorted(
        lines_of(picture)[0]
    )


def test_concurrent_runs_keep_to_themselves_and_are_named(runs):
    runs.run("%xspawn config hang_after 1")
    out = runs.run("""
        import warnings
        from IPython.display import clear_output
        def train(delay):
            time.sleep(delay); warnings.warn("two\\nlines"); xspawn.report(loss=1)
            for frame in range(3):
                clear_output(wait=True); print("frame", frame); time.sleep(0.1)
            while not os.path.exists("go"):
                time.sleep(3)
        a = xspawn.launch(train, [1], nprocs=2, wait=False, name="a")
        b = xspawn.launch(train, [0], nprocs=1, wait=False, name="b", engine="mpi")
    """)
    for name in "ab":
        shown(runs, out, f"job {name}: no progress")
    page = [each["data"]["text/plain"] for each in page_of(out)]
    assert [text[:4] for text in page[:6]] == ["a at", "", "loss", "b at", "", "loss"]
    assert sorted(page[6:]) == [f"[{who}] frame 2" for who in ("a/rank 0", "a/rank 1", "b/rank 0")]
    assert out.contents("clear_output") == []
    assert (out.streams.count("UserWarning: two"), out.streams.count("] lines")) == (2, 2)


@pytest.mark.parametrize("how", ["name='x'", "grace=1"])
def test_the_stop_button_shows_where_ranks_are_stuck(runs, how):
    runs.run("def stuck():\n    print('up')\n    __import__('threading').Event().wait()")
    out = runs.start(f"xspawn.launch(stuck, nprocs=2, {how})")
    shown(runs, out, "waiting in wait", 2)
    runs.manager.interrupt_kernel()
    assert re.search(r"were here:.*line 3, in stuck.*in wait", runs.finish(out).text, re.DOTALL)


def test_a_stop_is_described_as_it_was(runs, xspawn):
    out = runs.interrupt_when(
        "xspawn.launch(loop, nprocs=1)", lambda out: "running" in out.text and "begun" in out.text
    )
    assert re.search(r"were here:.*in loop", out.text, re.DOTALL)
    runs.run("""
        def deaf():
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
            until_go()
        first, second = (xspawn.launch(deaf, nprocs=1, wait=False, name="x", grace=0.2) for _ in "12")
    """)
    for each in xspawn.jobs():
        xspawn.await_log(each["id"], "waiting")
    xspawn("stop", "x")
    assert runs.value("first.state, second.state") == ("stopped", "stopped")
    log = xspawn("logs", "x").stdout
    assert "SIGTERM ended" in log and "in time" not in log
    for name in "0123abcd", "4567abcd":  # What a kernel leaves if it is killed during a launch.
        (draft := xspawn.folder / "state/jobs" / name).mkdir()
        (draft / "lock").touch()
    assert xspawn("rm", "0123abcd").stdout == "0123abcd\n"
    xspawn("rm", "--finished")
    assert list(draft.parent.iterdir()) == []
    out = runs.attempt("first.result()")
    assert "has been removed" in out.text and runs.value("first.state") == "removed"


def test_a_sweep_of_objects_and_of_a_module_that_only_ranks_import(kernel):
    kernel.run("""
        import functools, math, pathlib
        SEED = 2**64 - 1
        class Trainer:
            def __init__(self, lr): self.lr = lr
            def fit(self, make):
                import conf
                return conf.V, SEED
        for value in (4, 5, 6):
            (file := pathlib.Path("conf.py")).write_text(f"V = {value}")
            os.utime(file, (1e9, 1e9))
            make = functools.partial(math.isclose, rel_tol=0.4)
            assert xspawn.launch(Trainer(0.1).fit, [make], nprocs=1) == [(value, SEED)]
    """)
    params = kernel.value("xspawn.last().params")
    assert params["self.lr"] == 0.1 and params["SEED"] == 2**64 - 1
    assert (params["make.func"], params["make.rel_tol"]) == ("isclose", 0.4)
