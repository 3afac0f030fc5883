"""Ordinary computing with well-known libraries leaves workers right, and draws no notice.

Each entry of computations/ defines `compute`. _transfer/modules/listed.py was derived from them.
"""

import builtins
import re
from pathlib import Path

import pytest

from xspawn._transfer.model import policy
from xspawn._transfer.modules import listed

pytestmark = pytest.mark.slow

FOLDER = Path(__file__).parent / "computations"
SCIENCE_PACKAGES = "jax", "jaxlib", "ml_dtypes", "mlflow", "pytensor", "rasterio"

ASK = """
import multiprocessing as mp
def ask():
    with mp.get_context("spawn").Pool(1) as pool:
        return pool.apply(compute)
"""


def computations(path):
    for block in re.split(r"(?m)^# %% ", path.read_text())[1:]:
        yield block.split("\n", 1)


def entries():
    for path in sorted(FOLDER.glob("*.txt")):
        marks = [] if path.stem == "main" else [getattr(pytest.mark, path.stem)]
        for name, code in computations(path):
            yield pytest.param(code, id=name, marks=marks)


@pytest.mark.parametrize("code", list(entries()))
def test_a_worker_computes_the_same_and_nothing_is_said(start_kernel, code):
    kernel = start_kernel(ASK, env={"XSPAWN_WARM": "0"})
    kernel.run(code, within=300)
    kernel.run("expected = compute()", within=300)
    out = kernel.run("assert (got := ask()) == expected, (got, expected)", within=300)
    assert "xspawn:" not in out.text, out.text


EXISTS = """
import importlib, importlib.util, sys
def find(dotted):
    names = dotted.partition(".<locals>")[0].split(".")
    obj = importlib.import_module(names[0])
    for count, name in enumerate(names[1:], 2):
        if not hasattr(obj, name) and hasattr(obj, "__path__"):
            importlib.import_module(".".join(names[:count]))
        # A package may delete a submodule's name, or bind it to a function.
        is_submodule = hasattr(obj, "__path__") and ".".join(names[:count]) in sys.modules
        obj = sys.modules[".".join(names[:count])] if is_submodule else getattr(obj, name)
def missing(entries):
    gone = []
    for dotted in entries:
        package = dotted.partition(".")[0]
        if package in sys.modules or importlib.util.find_spec(package):
            try:
                find(dotted)
            except (ImportError, AttributeError):
                gone.append(dotted)
    return gone
"""


@pytest.mark.parametrize(
    "files",
    [
        pytest.param(("libraries", "main"), id="libraries", marks=pytest.mark.libraries),
        pytest.param(("science",), id="science", marks=pytest.mark.science),
    ],
)
def test_each_listed_place_exists_once_the_libraries_have_computed(start_kernel, files):
    """An entry that names nothing is a misprint, or is no longer needed."""
    kernel = start_kernel(EXISTS)
    for name in files:
        for _, code in computations(FOLDER / f"{name}.txt"):
            kernel.run(f"{code}\ncompute();", within=300)
    kernel.attempt("1 / 0")
    names = [*listed.SENT_ANOTHER_WAY, *listed.PER_PROCESS, *listed.DERIVED, *listed.LAZY_WRAPPERS]
    names += [*listed.SHALLOW_REGISTRIES, *policy.COMPILERS, *policy.PARTS_OF_COMPILERS]
    names.remove("torch.cuda._get_device_properties")  # ./dev cuda tests what only CUDA defines.
    # The shell takes these away while a cell runs.
    assert hasattr(builtins, "exit") and hasattr(builtins, "quit")
    names = [name for name in names if name not in ("builtins.exit", "builtins.quit")]
    kernel.run("sys.__displayhook__('a result')")  # This sets `builtins._`, as doctest does.
    if "science" in files:  # That environment has other versions of the main libraries.
        names = [name for name in names if name.partition(".")[0] in SCIENCE_PACKAGES]
    kernel.run(f"assert not (gone := missing({names!r})), gone", within=300)
