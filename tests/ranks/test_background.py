"""Runs in the background, their metrics, and a stop that lets ranks save."""

import json
import re
import shutil
import signal
import urllib.parse
from xml.etree import ElementTree

import pytest

from harness import having_word, wait_until

pytestmark = pytest.mark.slow

LOOP = """
def rank():
    return int(os.environ["RANK"])
def loop(pause=0.01):
    for step in range(10**6):
        xspawn.report(step=step, loss=1 / (step + 1))
        print("begun") if step == 3 else None
        if xspawn.stopping():
            return step
        time.sleep(pause * (1 + rank()))
def until_go(value=None):
    print("waiting")
    while not os.path.exists("go"):
        time.sleep(0.01)
    print("going")
    return value or 1 / rank()
"""


@pytest.fixture
def runs(xspawn, start_kernel):
    kernel = start_kernel()
    kernel.run(LOOP)
    return kernel


def shown(kernel, out, text, times=1):
    kernel.pump_until(lambda: out.text.count(text) >= times)


def curves_in(out):
    contents = out.contents("display_data", "update_display_data")
    return [each["data"] for each in contents if each["metadata"].get("xspawn") == "curves"]


def pictures_in(data):
    sources = re.findall(r'src="data:image/svg\+xml,([^"]+)"', data["text/html"])
    return [ElementTree.fromstring(urllib.parse.unquote(source)) for source in sources]


@pytest.mark.parametrize("front", ["xspawn", "python3"])
def test_a_run_stays_in_its_cell_and_others_leave_it_alone(xspawn, start_kernel, front):
    kernel = start_kernel(name=front)
    kernel.run("%load_ext xspawn" + LOOP + "xspawn.launch(int, nprocs=2)")
    kernel.await_template()
    first = kernel.run("run = xspawn.launch(until_go, [7], nprocs=2, wait=False, name='a')")
    shown(kernel, first, "waiting", 2)
    assert kernel.value("run.state, run.done(), run.name") == ("running", False, "a")
    assert len(re.findall(r"a/rank \d +rank +In\[\d\].* warm", kernel.run("%xspawn ps").text)) == 2
    assert kernel.attempt("run.result(timeout=0.1)").error == "TimeoutError"
    stopped = kernel.interrupt_when("print('here'); run.result()", lambda out: "here" in out.text)
    assert stopped.error == "KeyboardInterrupt"
    kernel.run("for child in mp.active_children(): child.terminate()")
    last = kernel.run("open('go', 'w').close(); print(await run)")
    assert last.streams == "[7, 7]\n"
    shown(kernel, first, "[a/rank 1] going")
    assert "[rank 1] going" in xspawn("logs", "a").stdout


def test_a_failure_is_shown_when_it_happens_and_raised_by_result(runs):
    first = runs.run("run = xspawn.launch(until_go, nprocs=2, wait=False)")
    runs.run("open('go', 'w').close()")
    shown(runs, first, "ZeroDivisionError")
    assert re.search(r"rank 0 \(pid \d+\) failed.*In\[1\], line 15", first.text, re.DOTALL)
    assert runs.attempt("run.result()").error == "ZeroDivisionError"
    assert runs.value("run.state") == "failed"


def test_a_sweep_is_a_loop_and_each_run_has_the_values_of_its_call(runs):
    runs.run("""
        class Score(float): pass
        def trial():
            until_go(1)
            return Score(rate), os.environ["TRIAL"]
        sweep = []
        for rate in 1, 2, 3:
            os.environ["TRIAL"] = str(rate)
            sweep.append(xspawn.launch(trial, nprocs=1, wait=False, name=f"rate-{rate}"))
        open("go", "w").close()
        assert [run.result() for run in sweep] == [[(1, "1")], [(2, "2")], [(3, "3")]]
        assert type(xspawn.Job("rate-2").result()[0][0]) is Score and xspawn.jobs() == sweep
    """)


@pytest.mark.parametrize("ending", ["shutdown", "kill"])
def test_a_run_ends_with_its_kernel_and_its_metrics_stay(runs, start_kernel, ending):
    out = runs.run("run = xspawn.launch(loop, nprocs=2, wait=False, name='long', grace=600)")
    shown(runs, out, "begun", 2)
    count = runs.value("len(run.metrics)")
    runs.manager.provisioner.process.kill() if ending == "kill" else runs.manager.shutdown_kernel()
    wait_until(lambda: not runs.processes())
    other = start_kernel()
    assert other.value("xspawn.Job('long').state") == ("lost" if ending == "kill" else "stopped")
    assert other.value("len(xspawn.Job('long').metrics)") >= count >= 8


@pytest.mark.parametrize("how", ["wait=False", "detach=True"])
def test_metrics_are_rows_and_curves(runs, how):
    out = runs.run(f"""
        import numpy, pandas
        def train():
            for step in range(5):
                xspawn.report(step=numpy.int64(step), loss=numpy.array([float("nan") if step == 3 else step / 2]))
            xspawn.report(**{{"<b>&'é": rank()}})
            os.kill(os.getpid(), signal.SIGKILL) if rank() and until_go(1) else time.sleep(600)
        run = xspawn.launch(train, nprocs=2, name="x", {how})
        while len(run.metrics) < 12: time.sleep(0.02)
        open("go", "w").close()
    """)
    if "detach" in how:
        assert "xspawn.attach('x')" in out.text
        out = runs.attempt("xspawn.attach('x')")
    shown(runs, out, "SIGKILL")
    runs.run("frame = pandas.DataFrame(run.metrics); own = frame[frame['rank'] == 1]")
    assert runs.value("list(frame)[:4]") == ["rank", "time", "step", "loss"]
    assert runs.value("own.loss.fillna(-1).tolist()") == [0, 0.5, 1, -1, 2, -1]
    assert runs.value(
        "abs(own.time.max() - time.time()) < 100 and type(run.metrics[0]['step']) is int"
    )
    runs.pump_until(lambda: len(re.findall("é", str(curves_in(out)[-1:]))) >= 3)
    loss, odd = pictures_in(data := curves_in(out)[-1])
    words = ["".join(each.itertext()) for each in (loss, odd)]
    assert re.search(r"rank 0: 2  NaN at step 3.*rank 1: 2  NaN", words[0]), words
    assert "<b>&'é" in words[1] and "<b>" not in data["text/html"]
    assert re.search(r"x +failed.* train +step 4, loss 2", runs.run("%xspawn jobs").text)


def test_what_report_takes_and_refuses(notebook):
    assert notebook.run("xspawn.report(loss=1); assert not xspawn.stopping()").text == ""
    notebook.run("import numpy")
    for bad, words in {
        "loss='1'": "loss is '1'",
        "loss=numpy.ones(2)": "shape (2,)",
        "loss=None": "loss is None",
        "loss=1j": "real numbers",
        "time=3": "own 'time'",
    }.items():
        assert words in notebook.attempt(f"in_worker(lambda: xspawn.report({bad}))").text
    out = notebook.run("in_worker(lambda: xspawn.report(a=2**70, b=-1e308, c=float('inf')))")
    assert re.search(r"1\.181e\+21.*-1e\+308.*inf", curves_in(out)[-1]["text/plain"], re.DOTALL)


def test_a_million_points_stay_small_and_keep_their_peak(notebook):
    out = notebook.run("""
        def flood(_):
            for step in range(10_000):
                xspawn.report(step=step, **{f"n{n}": 99.0 if step == 7777 else (step * 7919 % 101) / 100 for n in range(13)})
        with mp.Pool(8) as pool:
            pool.map(flood, range(8), 1)
    """)
    assert len(out.contents("display_data")) == 1
    assert len(json.dumps(last := curves_in(out)[-1])) < 200_000
    assert "Only 12 names" in last["text/plain"]
    assert all("99" in [text.text for text in picture] for picture in pictures_in(last))


def test_metrics_survive_a_cut_at_any_byte(runs, tmp_path):
    runs.run("""
        def few():
            for step in range(3):
                xspawn.report(step=step); time.sleep(0.1)
        xspawn.launch(few, nprocs=1, name="few")
    """)
    shutil.copytree(runs.value("xspawn.Job('few').folder"), copy := tmp_path / "copy")
    runs.run(f"""
        journal = {str(copy / "journal")!r}
        seen = set()
        for size in range(os.path.getsize(journal), -1, -1):
            os.truncate(journal, size)
            seen.add(tuple(row["step"] for row in xspawn.Job({str(copy)!r}).metrics))
        assert {{(), (0, 1, 2)}} <= seen <= {{(), (0,), (0, 1), (0, 1, 2)}}, seen
    """)


@pytest.mark.parametrize("how", ["wait=False", "detach=True"])
def test_all_ranks_see_a_stop_at_the_same_step(runs, xspawn, how):
    runs.run(f"run = xspawn.launch(loop, [0.001], nprocs=3, name='x', grace=600, {how})")
    xspawn.await_log("x", "begun", 3)
    if "detach" in how:
        wait_until(lambda: len(re.findall(r"rank +job x", runs.run("%xspawn ps").text)) == 3)
        wait_until(lambda: re.search(r"Job x:\n.* at In\[1\]", runs.run("%xspawn stacks").text))
        xspawn("stop", "x")
    else:
        runs.run("run.stop()")
    steps = runs.value("run.result()")
    assert len(steps) == 3 and len(set(steps)) == 1 and steps[0] > 3
    assert runs.value("run.state") == "stopped"


def test_the_stop_button_gives_a_grace_and_a_second_press_none(runs):
    runs.run("def saving(): open(f'saved {rank()}', 'w').write(str(loop()))")
    code = "xspawn.launch({}, nprocs=2, grace=600)"
    out = runs.interrupt_when(code.format("saving"), lambda out: out.text.count("begun") == 2)
    assert out.error == "KeyboardInterrupt" and "have 600 s" in out.text
    assert len({path.read_text() for path in runs.folder.glob("saved *")}) == 1
    out = runs.start(code.format("until_go"))
    for text, times in ("waiting", 2), ("have 600 s", 1):
        shown(runs, out, text, times)
        runs.manager.interrupt_kernel()
    assert runs.finish(out, 20).error == "KeyboardInterrupt"
    assert "No worker is running" in runs.run("%xspawn ps").text


def test_a_timeout_gives_the_grace_and_that_has_an_end(runs):
    runs.run("def saving(): open('saved', 'w').write(str(loop()))")
    assert (
        runs.attempt("xspawn.launch(saving, nprocs=1, timeout=2, grace=600)").error
        == "TimeoutError"
    )
    assert (runs.folder / "saved").read_text()
    shown(
        runs, runs.run("run = xspawn.launch(until_go, nprocs=1, wait=False, grace=600)"), "waiting"
    )
    out = runs.attempt("run.stop(grace=0.3); run.result()", within=20)
    assert out.error == "WorkerLost" and "Does each ask xspawn.stopping()" in out.text


def test_a_failure_while_saving_is_not_taken_for_a_stop(runs):
    code = (
        "run = xspawn.launch(lambda: loop() / 0, nprocs=1, wait=False, grace=600, max_restarts=3)"
    )
    shown(runs, runs.run(code), "begun")
    assert runs.attempt("run.stop(); run.result()").error == "ZeroDivisionError"


@pytest.mark.parametrize("how", ["wait=False", "detach=True"])
def test_without_a_grace_ranks_are_interrupted_and_have_time(runs, xspawn, how):
    runs.run(f"""
        def train():
            try:
                until_go()
            except KeyboardInterrupt:
                time.sleep(0.5); print("saved"); raise
        run = xspawn.launch(train, nprocs=2, name="x", {how})
    """)
    xspawn.await_log("x", "waiting", 2)
    runs.run("run.stop()")
    assert xspawn("logs", "x").stdout.count("saved") == 2 and runs.value("run.state") == "stopped"


@pytest.mark.parametrize("warning", [signal.SIGUSR1, signal.SIGTERM])
def test_an_engines_warning_is_a_graceful_stop(xspawn, warning):
    script = xspawn.write("train.py", f"import os, time, xspawn{LOOP}print('saved', loop())")
    xspawn.detach("--nprocs", 2, "--grace", 600, "--name", "warned", script)
    xspawn.await_log("warned", "begun", 2)
    for agent in having_word("agent", xspawn.processes()):
        agent.send_signal(warning)
    assert "engine's warning" in xspawn("wait", "warned", code=143).stderr
    steps = re.findall(r"saved (\d+)", xspawn("logs", "warned").stdout)
    assert len(steps) == 2 and steps[0] == steps[1]


def test_bad_names_and_graces_are_refused(runs):
    for option in "name='a/b'", "name=''", "name=3", "grace=-1", "grace='soon'":
        out = runs.attempt(f"xspawn.launch(int, nprocs=1, wait=False, {option})")
        assert out.error == "ValueError" and option.partition("=")[0] in out.text
    assert runs.value("len(xspawn.jobs())") == 0


def test_a_running_panel_says_when_it_was_drawn(runs):
    out = runs.run("run = xspawn.launch(until_go, nprocs=1, wait=False, name='x')")
    shown(runs, out, "memory")
    assert re.search(r"x at \d\d:\d\d:\d\d +state", out.text)


def test_the_timeline_names_the_rank_that_the_others_wait_for(runs):
    out = runs.run("""
        import torch, torch.distributed as dist
        class Slow(torch.utils.data.Dataset):
            def __len__(self): return 10
            def __getitem__(self, index):
                time.sleep(0.4 * rank())
                return torch.ones(2)
        def train():
            dist.init_process_group("gloo")
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
            for batch in torch.utils.data.DataLoader(Slow()):
                (loss := model(batch).sum()).backward()
                xspawn.report(loss=loss)
        xspawn.launch(train, nprocs=2, name="uneven")
    """)
    assert len(pictures_in(curves_in(out)[-1])) == 1
    for words in "", "uneven":
        text = runs.run(f"%xspawn timeline {words}").text
        assert re.search(r"wait for \S*rank 1: .* It waited 4\.\d s for its data", text), text


LIGHTNING = """
import lightning, torch
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
    def training_step(self, batch, index): return self.layer(batch).square().mean()
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)
def train():
    trainer = lightning.Trainer(max_steps=5, logger=False, enable_checkpointing=False, accelerator="cpu")
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(9, 2)))
"""
TRANSFORMERS = """
import torch, transformers
class Model(torch.nn.Linear):
    def forward(self, x): return {"loss": super().forward(x).square().mean()}
def train():
    how = transformers.TrainingArguments("out", max_steps=5, logging_steps=1, use_cpu=True, report_to=[], save_strategy="no")
    transformers.Trainer(Model(2, 1), how, train_dataset=[{"x": torch.ones(2)}] * 9).train()
"""


@pytest.mark.parametrize(
    "cell",
    [LIGHTNING, pytest.param(TRANSFORMERS, marks=pytest.mark.libraries)],
    ids=["lightning", "transformers"],
)
def test_a_trainers_losses_need_no_set_up(runs, cell):
    out = runs.run(cell + "xspawn.launch(train, nprocs=1, name='x')", within=200)
    rows = runs.value("xspawn.Job('x').metrics")
    assert [row["step"] for row in rows] == [1, 2, 3, 4, 5] and rows[-1]["loss"] < rows[0]["loss"]
    assert len(pictures_in(curves_in(out)[-1])) == 1
