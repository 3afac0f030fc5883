"""The examples and the README's cell run as they are shown."""

import re
import subprocess
import sys

import pytest

from harness import ROOT

pytestmark = pytest.mark.slow


def test_the_demo_trains_two_ranks():
    command = [sys.executable, ROOT / "examples/show.py", ROOT / "examples/ddp.ipynb"]
    out = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert len(re.findall(r"\[rank [01]\] epoch 3: loss 0\.\d+", out)) == 2
    assert float(re.search(r"accuracy on all points: ([\d.]+)", out)[1]) > 0.9


def test_the_readmes_cell_fails_in_ipykernel_and_works_here(start_kernel):
    cell = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert "exit code 1" in start_kernel(prelude="", name="python3").attempt(cell).text
    out = start_kernel(prelude="").run(cell)
    assert "rank 0 has 2.0" in out.text
    assert "rank 1 has 4.0" in out.text
