"""The kernel in JupyterLab, in a real browser. Screenshots go to the folder SCREENSHOTS."""

import json
import os
import re
import shutil
import socket
import subprocess
import textwrap
import urllib.parse
import uuid
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.common.exceptions import StaleElementReferenceException, TimeoutException
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.ui import WebDriverWait

from harness import marked_processes, wait_until
from product.test_labs import EXAMPLES

pytestmark = pytest.mark.progress

PATIENCE = 240
NOTEBOOK = ".jp-NotebookPanel:not(.lm-mod-hidden)"
CHROMIUM_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1",
    "--window-size=1100,1300",
]
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    # Otherwise cells out of sight are not in the page.
    "notebook-extension/tracker": {"windowingMode": "none"},
    # By default the page drops completions that take over a second, as on a loaded machine.
    "completer-extension/manager": {"providerTimeout": 30_000},
}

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


class Lab:
    """Does what a user does, with the mouse and keys. Only a cell's text is put in by script."""

    def __init__(self, driver, folder):
        self.driver, self.folder = driver, folder
        self.screenshots = Path(os.environ.get("SCREENSHOTS", folder.parent))
        self.screenshots.mkdir(parents=True, exist_ok=True)

    def until(self, condition):
        ignored = [StaleElementReferenceException]
        try:
            return WebDriverWait(self.driver, PATIENCE, 0.2, ignored).until(lambda _: condition())
        except TimeoutException:
            self.driver.save_screenshot(self.screenshots / "stuck.png")
            raise

    def find(self, selector, within=None):
        def visible():
            found = (within or self.driver).find_elements(By.CSS_SELECTOR, selector)
            return next((each for each in found if each.is_displayed()), None)

        return self.until(visible)

    def script(self, text, *arguments):
        start = "const app = window.jupyterapp, panel = app?.shell.currentWidget;"
        return self.driver.execute_script(start + text, *arguments)

    def command(self, name, **arguments):
        self.script("app.commands.execute(arguments[0], arguments[1])", name, arguments)

    def await_idle(self):
        self.until(
            lambda: self.script("""
                const kernel = panel.sessionContext?.session?.kernel;
                return kernel?.status == "idle" && kernel.connectionStatus == "connected";
            """)
        )

    def new_notebook(self):
        self.command("launcher:create")
        self.find('.jp-LauncherCard[data-category="Notebook"][title="Python (xspawn)"]').click()
        self.find(f"{NOTEBOOK} .jp-Cell")
        self.await_idle()

    def press(self, command):
        button = f'{NOTEBOOK} .jp-Toolbar [data-command="{command}"]'
        self.until(lambda: self.find(button).click() is None)

    def start(self, code):
        cell = self.driver.find_elements(By.CSS_SELECTOR, f"{NOTEBOOK} .jp-Cell")[-1]
        self.script("arguments[0].scrollIntoView({block: 'center'})", cell)
        self.find(".cm-content", cell).click()
        source = textwrap.dedent(code).strip()
        self.script("panel.content.activeCell.model.sharedModel.setSource(arguments[0])", source)
        self.find(".cm-content", cell).send_keys(Keys.SHIFT, Keys.ENTER)
        return cell

    def finish(self, cell):
        self.until(lambda: re.search(r"\d", self.find(".jp-InputPrompt", cell).text))
        self.await_idle()
        return cell

    def run(self, code):
        return self.finish(self.start(code))

    def output(self, cell):
        return cell.find_element(By.CSS_SELECTOR, ".jp-OutputArea").text

    def await_output(self, cell, pattern, times=1):
        self.until(lambda: len(re.findall(pattern, self.output(cell))) >= times)

    def set_theme(self, theme):
        self.command("apputils:change-theme", theme=f"JupyterLab {theme}")
        self.find(f'body[data-jp-theme-name="JupyterLab {theme}"]')
        self.until(lambda: not self.driver.find_elements(By.ID, "jupyterlab-splash"))

    def photograph(self, name, cell):
        for theme in "Dark", "Light":
            self.set_theme(theme)
            self.script("arguments[0].scrollIntoView()", cell)
            assert self.driver.save_screenshot(self.screenshots / f"{name}-{theme.lower()}.png")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """JupyterLab's address, with its token, and its folder. It has settings of its own."""
    root, mark = tmp_path_factory.mktemp("lab"), uuid.uuid4().hex
    folders = {
        name: root / name.lower()
        for name in (
            *("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"),
            *("JUPYTERLAB_SETTINGS_DIR", "JUPYTERLAB_WORKSPACES_DIR", "XSPAWN_STATE_DIR"),
        )
    }
    for folder in *folders.values(), root / "notebooks":
        folder.mkdir()
    for plugin, values in SETTINGS.items():
        path = folders["JUPYTERLAB_SETTINGS_DIR"] / f"@jupyterlab/{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]  # If it is taken meanwhile, Jupyter tries the next.
    configuration = {
        # The two lines that docs/guides/teaching.md advises.
        "KernelManager": {"transport": "ipc"},
        "KernelSpecManager": {"allowed_kernelspecs": ["xspawn"]},
        "ServerApp": {"ip": "127.0.0.1", "port": port, "allow_root": True},
        "LabApp": {
            "open_browser": False,
            "expose_app_in_browser": True,
            "news_url": None,
            "check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
            "extension_manager": "readonly",
        },
    }
    (root / "lab.json").write_text(json.dumps(configuration))
    variables = os.environ | {name: str(path) for name, path in folders.items()}
    with (root / "server.log").open("w") as log:
        process = subprocess.Popen(
            ["jupyter-lab", f"--config={root / 'lab.json'}"],
            cwd=root / "notebooks",
            env=variables | {"TEST_MARK": mark},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )

    def address():
        text = (root / "server.log").read_text()
        assert process.poll() is None, text
        return re.search(r"is running at:.*?(http://127\.0\.0\.1\S+)\s", text, re.DOTALL)

    try:
        yield wait_until(address, PATIENCE)[1], root / "notebooks"
    finally:
        process.terminate()
        process.wait(PATIENCE)
        try:
            wait_until(lambda: not marked_processes("TEST_MARK", mark))
        finally:
            for left in marked_processes("TEST_MARK", mark):
                left.kill()


@pytest.fixture(scope="module")
def page(server, tmp_path_factory):
    # With both programs named, selenium downloads nothing.
    browser, driver_program = shutil.which("chromium"), shutil.which("chromedriver")
    assert browser and driver_program, "chromium and chromedriver must be on PATH"
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    for flag in *CHROMIUM_FLAGS, f"--user-data-dir={tmp_path_factory.mktemp('chromium')}":
        options.add_argument(flag)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver_program)) as driver:
        address, folder = server
        driver.get(address)
        lab = Lab(driver, folder)
        lab.find(".jp-LauncherCard")
        lab.until(lambda: not driver.find_elements(By.ID, "jupyterlab-splash"))
        lab.photograph("launcher", lab.find(".jp-Launcher"))
        lab.command("application:toggle-left-area")
        yield lab


@pytest.fixture
def lab(page):
    page.new_notebook()
    # The toolbar is drawn anew as the kernel arrives.
    page.until(lambda: page.find(f"{NOTEBOOK} .jp-Toolbar-kernelName").text == "Python (xspawn)")
    return page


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


def test_a_failure_report_starts_with_the_first_cause(lab):
    cell = lab.run("""
        import torch, torch.distributed as dist, xspawn

        def step(widths):
            dist.init_process_group("gloo")
            batch = torch.ones(8, widths[dist.get_rank()])
            dist.all_reduce(batch @ torch.ones(4, 2))

        xspawn.launch(step, [[4, 5]], nprocs=2)
    """)
    variables = lab.run("%xspawn debug")
    explained = lab.run("xspawn.explain(step)")
    lab.photograph("failure", cell)
    report = lab.find('[data-mime-type="application/vnd.jupyter.stderr"]', cell).text
    assert re.search(r"rank 1 .*failed.*line 6.*cannot be multiplied", report, re.DOTALL), report
    assert re.search(r"widths += +\[4, 5\]", lab.output(variables))
    assert "reached through" in lab.output(explained)


def test_bars_and_the_panel_are_live_and_the_stop_button_ends_the_ranks(lab):
    cell = lab.start("""
        import time, xspawn
        from tqdm.auto import trange

        def crawl():
            for step in trange(100):
                time.sleep(0.2 if step < 20 else 600)

        xspawn.launch(crawl, nprocs=2)
    """)
    lab.await_output(cell, r"\[rank [01]\] +20%", 2)
    lab.await_output(cell, r"rank [01]\s+running", 2)
    lab.photograph("running", cell)
    lab.press("notebook:interrupt-kernel")
    text = lab.output(lab.finish(cell))
    workers = lab.run("%xspawn ps")
    lab.photograph("stopped", cell)
    assert "KeyboardInterrupt" in text
    assert "line 6" in text
    assert "No worker is running" in lab.output(workers)


# The lowest contrast of any text in an element, against what is painted behind it.
CONTRAST = """
const numbers = colour => [...colour.match(/[\\d.]+/g).map(Number), 1].slice(0, 4);
const behind = element => {
    if (!element) return [255, 255, 255];
    const own = numbers(getComputedStyle(element).backgroundColor), rest = behind(element.parentElement);
    return rest.map((part, at) => own[at] * own[3] + part * (1 - own[3]));
};
const light = colour => [0.2126, 0.7152, 0.0722].reduce((sum, weight, at) =>
    sum + weight * (colour[at] < 11 ? colour[at] / 3294.6 : ((colour[at] / 255 + 0.055) / 1.055) ** 2.4), 0.05);
const walk = document.createTreeWalker(arguments[0], NodeFilter.SHOW_TEXT);
let lowest = 21;
while (walk.nextNode()) {
    if (!walk.currentNode.data.trim()) continue;
    const holder = walk.currentNode.parentElement, back = behind(holder), ink = numbers(getComputedStyle(holder).color);
    const ratio = light(back.map((part, at) => ink[at] * ink[3] + part * (1 - ink[3]))) / light(back);
    lowest = Math.min(lowest, Math.max(ratio, 1 / ratio));
}
return lowest;
"""


def test_a_report_is_legible_in_both_themes_and_debug_opens_its_frame(lab):
    cell = lab.run("""
        import multiprocessing as mp
        def work(rows):
            return rows[3]  # "why"
        child = mp.Process(target=work, args=[[41]]); child.start(); child.join()
    """)
    report = lab.find('[data-mime-type="application/vnd.jupyter.stderr"]', cell)
    for theme in "Dark", "Light":
        lab.set_theme(theme)
        assert lab.script(CONTRAST, report) >= 4.5
    assert "index 1 failed: [41]" in lab.output(lab.run("mp.Pool(1).map(work, ['abcd', [41]])"))
    cell = lab.start("%debug")
    lab.find(".jp-Stdin-input", cell).send_keys("p rows[0] + 1000", Keys.ENTER)
    lab.await_output(cell, "1041")
    lab.find(".jp-Stdin-input", cell).send_keys("q", Keys.ENTER)
    lab.finish(cell)


def test_a_gutter_breakpoint_stops_each_rank(lab):
    cell = lab.run(
        "import os, xspawn\ndef g(x):\n    own = x + int(os.environ['RANK'])\n    return own"
    )
    lab.until(lambda: lab.find(f"{NOTEBOOK} .jp-DebuggerBugButton").click() is None)
    gutter = lab.find(".cm-breakpoint-gutter", cell)
    line = cell.find_elements(By.CSS_SELECTOR, ".cm-line")[3]
    down = line.rect["y"] + 8 - gutter.rect["y"] - gutter.rect["height"] / 2
    webdriver.ActionChains(lab.driver).move_to_element_with_offset(
        gutter, 0, down
    ).click().perform()
    lab.until(lambda: "4" in lab.find(".jp-DebuggerBreakpoints-body").text)
    call, seen = lab.start("xspawn.launch(g, [70], nprocs=2)"), []
    stack = lambda: lab.script(
        "return document.querySelector('.jp-DebuggerCallstack-body').innerText"
    )
    for _ in range(2):
        seen.append(
            lab.until(
                lambda: next(
                    (n for n in re.findall(r"g \[rank (\d)\]", stack()) if n not in seen), None
                )
            )
        )
        lab.until(lambda: f"7{seen[-1]}" in lab.find(".jp-DebuggerVariables-body").text)
        lab.driver.save_screenshot(lab.screenshots / "gutter.png")
        lab.command("debugger:continue")
    assert "[70, 71]" in lab.output(lab.finish(call))
    lab.find(f"{NOTEBOOK} .jp-DebuggerBugButton").click()
    lab.command("application:toggle-right-area")


def test_a_ranks_cell_has_magics_input_widgets_and_completion(lab):
    lab.run("%ranks start 2")
    cell = lab.start("""
        %%ranks
        import ipywidgets, os
        answer_of_user = input("Value? ") if os.environ["RANK"] == "1" else "3"
        %time pass
        display(bar := ipywidgets.IntProgress(max=10))
        bar.value = int(answer_of_user)
    """)
    lab.find(".jp-Stdin-input", cell).send_keys("8", Keys.ENTER)
    widths = lambda: {
        each.get_attribute("style") for each in cell.find_elements(By.CSS_SELECTOR, ".progress-bar")
    }
    lab.until(lambda: sorted(re.findall(r"width: (\d+)%", str(widths()))) == ["30", "80"])
    lab.photograph("ranks", lab.finish(cell))
    last = lab.driver.find_elements(By.CSS_SELECTOR, f"{NOTEBOOK} .jp-Cell .cm-content")[-1]
    last.send_keys("%%ranks", Keys.ENTER, "answer_of", Keys.TAB)
    assert "answer_of_user" in lab.find(".jp-Completer-item").text
    last.send_keys(Keys.ESCAPE)


def test_a_ranks_widgets_answer_the_mouse_and_a_slider_steers_its_loop(lab):
    lab.run("%ranks start 1")
    cell = lab.run("""
        %%ranks
        import ipywidgets as w, time, xspawn
        rate, button, log = w.IntSlider(10), w.Button(description="Read"), w.Output()
        @button.on_click
        def read(_):
            with log: print("the rank reads", rate.value)
        display(rate, button, log)
    """)
    handle = lab.find(".noUi-handle", cell)
    handle.send_keys(*[Keys.ARROW_RIGHT] * 5)
    lab.until(lambda: lab.find(".widget-readout", cell).text == "15")

    def has_read_it():
        lab.find(".jupyter-button", cell).click()
        return "the rank reads 15" in lab.output(cell)

    lab.until(has_read_it)
    loop = lab.start("""
        %%ranks
        print("training")
        while rate.value != 14 and not xspawn.stopping(): time.sleep(0.01)
        print("steered")
    """)
    lab.await_output(loop, "training")
    handle.send_keys(Keys.ARROW_LEFT)
    lab.await_output(loop, "steered")
    lab.finish(loop)
    lab.run("%ranks stop")
    lab.until(lambda: not lab.find(".jupyter-button", cell).is_enabled())


def test_a_job_is_attached_after_a_restart(lab):
    first = lab.run("""
        import os, time, xspawn

        def long_run():
            print("waiting for the file go")
            while not os.path.exists("go"):
                time.sleep(0.1)
            return 20 + int(os.environ["RANK"])

        xspawn.launch(long_run, nprocs=2, detach=True)
    """)
    attach = re.search(r"xspawn\.attach\('\w+'\)", lab.output(first))[0]
    lab.press("notebook:restart-kernel")
    lab.script(
        "window.restarted = false; panel.sessionContext.statusChanged.connect((_, status) => { window.restarted ||= status == 'restarting' })"
    )
    lab.find(".jp-Dialog .jp-mod-accept").click()
    lab.until(lambda: lab.script("return window.restarted"))
    lab.await_idle()
    assert lab.output(lab.run("print('long_run' in globals())")) == "False"
    cell = lab.start(f"import xspawn\n{attach}")
    lab.await_output(cell, r"\[rank [01]\] waiting for the file go", 2)
    (lab.folder / "go").touch()
    lab.finish(cell)
    lab.photograph("attached", first)
    assert "[20, 21]" in lab.output(cell)


def test_run_all_passes_a_labs_planned_failure_and_its_solutions_are_folded(page):
    name = "2-what-a-worker-sees.ipynb"
    for each in name, "selfcheck.py":
        shutil.copy(EXAMPLES / each, page.folder)
    page.command("docmanager:open", path=name)
    solution = page.find(f"{NOTEBOOK} details")
    page.await_idle()
    page.command("notebook:run-all-cells")
    notebook = page.find(NOTEBOOK)
    page.until(lambda: notebook.text.count("Not yet:") == 3)
    assert solution.text == "Solution"
    page.script("arguments[0].scrollIntoView({block: 'center'})", solution)
    page.find("summary", solution).click()
    assert "def count_words" in solution.text
    page.photograph(
        "lab", page.find(".jp-CodeCell:has(.jp-OutputArea [data-mime-type$='stderr'])", notebook)
    )
