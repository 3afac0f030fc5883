"""Failure reports, the stop button and the debuggers."""

import re

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys

from browser.lab import NOTEBOOK

pytestmark = pytest.mark.progress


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
