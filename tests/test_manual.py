"""The manual's samples run, and its links lead somewhere."""

import json
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = sorted((ROOT / "docs").glob("*.md"))


def samples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if samples(page, "python")], ids=lambda page: page.stem
)
def test_python_samples_run_as_cells(xspawn, start_kernel, page):
    kernel = start_kernel(prelude="", name="python3" if page.stem == "extension" else "xspawn")
    for cell in samples(page, "python"):
        kernel.run(cell)


def test_the_commands_sample_runs(xspawn):
    cell = {"cell_type": "code", "source": "def train():\n    print('from the entry')"}
    xspawn.write("train.ipynb", json.dumps({"cells": [cell]}))
    xspawn.write("train.py", "import sys\nprint(sys.argv[1:])")
    (sample,) = samples(ROOT / "docs/command.md", "sh")
    out = subprocess.check_output(["bash", "-ec", sample], cwd=xspawn.folder, text=True)
    assert (out.count("from the entry"), out.count("['--epochs', '3']")) == (2, 2)


def test_the_reference_has_every_option_and_flag(xspawn):
    from xspawn._base import options

    reference, command = (
        (ROOT / "docs" / name).read_text() for name in ("reference.md", "command.md")
    )
    assert [name for name in options.OPTIONS if f"| `{name}` |" not in reference] == []
    flags = set(re.findall(r"--[a-z-]+", xspawn("run", "--help").stdout.partition("Forms:")[0]))
    assert {flag for flag in flags if flag not in command} == {
        "--help",
        "--module",
        "--nproc-per-node",
        "--partition",
    }


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        titles = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles
        ], anchor
