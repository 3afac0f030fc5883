"""Libraries' documented ways of working in parallel give the same here as on ipykernel.

In in_parallel.txt, an entry's last line is the expression to compare.
"""

import re
from pathlib import Path

import pytest

TEXT = Path(__file__).with_name("in_parallel.txt").read_text()
ENTRIES = dict(block.split("\n", 1) for block in re.split(r"(?m)^# %% ", TEXT)[1:])
MAINSTREAM = {
    "dask-delayed",
    "dask-distributed",
    "dask-frame",
    "datasets-map",
    "h5py-pool",
    "lightgbm-search",
    "loguru-queue",
    "optuna",
    "sklearn-search",
    "torch-iterable",
    "torchvision",
    "tqdm-map",
    "xarray",
    "xgboost",
}
assert MAINSTREAM.issubset(ENTRIES)


def marks_for(name):
    return [pytest.mark.mainstream] if name in MAINSTREAM else []


@pytest.mark.libraries
@pytest.mark.parametrize("name", [pytest.param(name, marks=marks_for(name)) for name in ENTRIES])
def test_it_gives_what_ipykernel_gives(start_kernel, name):
    *lines, last = ENTRIES[name].splitlines()
    answers = []
    for kernel_name in ("xspawn", "python3"):
        kernel = start_kernel(prelude="", name=kernel_name, env={"HF_HUB_OFFLINE": "1"})
        out = kernel.run("\n".join([*lines, f"answer = repr(({last}))"]))
        assert "stays behind" not in out.text
        answers.append(kernel.value("answer"))
        if kernel_name == "python3":
            for process in kernel.processes():  # ipykernel leaves helpers behind.
                if process.pid != kernel.pid:
                    process.kill()
    assert answers[0] == answers[1]
