"""A kernel's restart, and Run All in a lab."""

import re
import shutil

import pytest

from browser.lab import NOTEBOOK
from product.test_labs import EXAMPLES

pytestmark = pytest.mark.progress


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
