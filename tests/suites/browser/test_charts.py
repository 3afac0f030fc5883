"""Labels, bars, figures and curves of ranks, maps and background runs."""

import json
import re
import urllib.parse

import pytest
from selenium.webdriver.common.by import By

from browser.lab import NOTEBOOK

pytestmark = pytest.mark.progress


SETUP = """
import matplotlib.pyplot as plt, torch, torch.distributed as dist, xspawn
from torch.nn.parallel import DistributedDataParallel
from tqdm.auto import trange

points = torch.randn(4096, 16)
targets = points.sum(1, keepdim=True).sin()
model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
"""
TRAIN = """
def train(steps):
    dist.init_process_group("gloo")
    rank, ddp, losses = dist.get_rank(), DistributedDataParallel(model), []
    optimizer = torch.optim.Adam(ddp.parameters(), lr=0.01)
    for step in trange(steps):
        optimizer.zero_grad()
        loss = (ddp(points[rank::2]) - targets[rank::2]).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"final loss {losses[-1]:.4f}")
    if rank == 0:
        plt.figure(figsize=(6, 1.6)).gca().set(xlabel="step", ylabel="loss")
        plt.plot(losses)
        plt.show()
    return round(losses[-1], 4)

xspawn.launch(train, [300], nprocs=2)
"""


def test_ddp_shows_labels_bars_a_figure_and_a_timeline(lab):
    assert lab.output(lab.run(SETUP)) == ""
    lab.run(TRAIN)
    cell = lab.run(TRAIN)  # As after an edit. The ranks start warm this time.
    timeline = lab.run("%xspawn timeline")
    lab.photograph("ddp", cell)
    text = lab.output(cell)
    for rank in 0, 1:
        assert re.search(rf"^\[rank {rank}\] final loss 0\.\d+$", text, re.MULTILINE), text
        assert len(re.findall(rf"\[rank {rank}\] +100%.*300/300", text)) == 1, text
    assert lab.find(".jp-RenderedImage img", cell).get_property("naturalWidth") > 300
    picture = urllib.parse.unquote(lab.find("img", timeline).get_attribute("src"))
    assert all(word in picture for word in ("rank 0", "rank 1", "working"))
    assert lab.find("img", timeline).get_property("naturalWidth") > 300


def test_a_map_shows_its_progress_and_a_sweep_has_a_line_for_each_item(lab):
    lab.run("""
        import math, multiprocessing, os, time, xspawn

        def work(n):
            while n == 7 and not os.path.exists("go"):
                time.sleep(0.05)

        def fit(lr):
            for step in range(100):
                xspawn.report(step=step, loss=math.exp(-lr * step))
    """)
    for call in "multiprocessing.Pool(2).map(work, range(20), 1)", "xspawn.map(work, range(20))":
        cell = lab.start(f"print(len({call}))")
        lab.await_output(cell, r"^19 of 20 done \| .* left \| item 7 has run for .*: 7$")
        lab.photograph("map-progress", cell)
        (lab.folder / "go").touch()
        assert lab.output(lab.finish(cell)).strip() == "20"
        (lab.folder / "go").unlink()

    cell = lab.run("results = xspawn.map(fit, [0.01, 0.03, 0.1], nprocs=2)")
    lab.photograph("sweep", cell)
    picture = urllib.parse.unquote(lab.find("img[alt=loss]", cell).get_attribute("src"))
    assert picture.count("<polyline") == 3
    assert re.findall(r"item (\d) \(([\d.]+)\)", picture) == [
        ("0", "0.01"),
        ("1", "0.03"),
        ("2", "0.1"),
    ]


def test_a_background_run_draws_curves_and_stops_gracefully(lab):
    first = lab.run("""
        import math, os, time, xspawn

        def train():
            rank = int(os.environ["RANK"])
            for step in range(10**6):
                xspawn.report(step=step, loss=math.exp(-step / 90) + rank / 9, rate=step % 50)
                if xspawn.stopping():
                    print("saved at", step)
                    return step
                time.sleep(0.02)

        run = xspawn.launch(train, nprocs=2, wait=False, name="demo", grace=60)
    """)
    drawn = lambda: lab.find("img[alt=loss]", first).get_attribute("src")
    earlier = lab.until(drawn)
    lab.until(lambda: drawn() != earlier)
    lab.await_output(first, r"demo at \d\d:\d\d")
    assert lab.output(lab.run("print(run.state)")) == "running"
    lab.photograph("background", first)
    assert lab.output(lab.run("run.stop(); print(len(set(run.result())))")) == "1"
    lab.await_output(first, r"\[demo/rank [01]\] saved at \d+", 2)

    cell = lab.start("xspawn.launch(train, nprocs=2, grace=60)")
    lab.find("img[alt=loss]", cell)
    lab.press("notebook:interrupt-kernel")
    assert len(set(re.findall(r"saved at (\d+)", lab.output(lab.finish(cell))))) == 1

    lab.run("%xspawn timeline")
    saved = lab.script("return panel.model.toJSON()")
    for each in saved["cells"]:
        each["metadata"].pop("trusted", None)
    (lab.folder / "untrusted.ipynb").write_text(json.dumps(saved))
    lab.command("docmanager:open", path="untrusted.ipynb")
    lab.until(
        lambda: lab.script(
            "return panel.context?.path == 'untrusted.ipynb' && panel.context.isReady"
        )
    )
    assert not lab.script("return panel.model.cells.get(0).trusted")
    images = lambda: lab.driver.find_elements(By.CSS_SELECTOR, f"{NOTEBOOK} .jp-OutputArea img")
    lab.until(
        lambda: [image.get_property("naturalWidth") > 300 for image in images()] == [True] * 5
    )


def test_a_sweep_keeps_its_runs_apart_and_can_be_compared(lab):
    sweep = lab.run("""
        import math, time, xspawn
        from IPython.display import clear_output

        def train(lr, steps=40):
            for step in range(steps):
                xspawn.report(step=step, loss=math.exp(-lr * step))
                clear_output(wait=True)
                print("step", step)
                time.sleep(0.05)

        runs = [xspawn.launch(train, [lr], nprocs=1, wait=False, name=f"lr-{lr}") for lr in (0.02, 0.2)]
    """)
    table = lab.run("[run.result() for run in runs]; xspawn.jobs('lr-*')")
    plot = lab.run("xspawn.jobs('lr-*').plot('loss')")
    lab.await_output(sweep, r"\[lr-0\.0?2/rank 0\] step 39", 2)
    lab.photograph("sweep", sweep)
    assert len(re.findall(r"step \d+", lab.output(sweep))) == 2
    source = lambda image: urllib.parse.unquote(image.get_attribute("src"))
    charts = sweep.find_elements(By.CSS_SELECTOR, "img[alt=loss]")
    assert [re.search(r"lr-[\d.]+", source(each))[0] for each in charts] == ["lr-0.02", "lr-0.2"]
    assert re.search(r"lr=0.02\s+step 39, loss 0.4584", lab.output(table)), lab.output(table)
    overlay = lab.find("img[alt=loss]", plot)
    assert overlay.get_property("naturalWidth") > 300 and source(overlay).count("<polyline") == 2
