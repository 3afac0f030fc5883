"""Each wheel, in a venv away from the checkout that has only what pip has found it to need."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from harness import ROOT, TESTS
from product.test_manual import DOCS, check_page

STATE = Path(os.environ["WHEEL_STATE"])


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, (done.stdout + done.stderr)[-8000:]
    return done.stdout


@pytest.fixture(scope="module", params=os.environ.get("WHEELS", "3.11 3.12 3.13 3.14").split())
def version(request):
    return request.param


@pytest.fixture(scope="module")
def wheel(version):
    [found] = ROOT.glob(f"dist/xspawn-*-cp{version.replace('.', '')}-*.whl")
    return found


@pytest.fixture(scope="module")
def venv(version, wheel, tmp_path_factory):
    """Of the system's Python or pyenv's; of conda's only where there is neither."""
    pythons = [
        *Path("/usr/bin").glob(f"python{version}"),
        *Path.home().glob(f".pyenv/versions/{version}.*/bin/python"),
        STATE / f"needs{version}/bin/python",
    ]
    print("a venv of", pythons[0])
    folder = tmp_path_factory.mktemp("a venv")
    run(pythons[0], "-m", "venv", "--without-pip", folder)
    pip = STATE / "tools/bin/python", "-m", "pip", "--python", folder / "bin/python"
    run(*pip, "install", "--no-index", "--find-links", STATE / f"house{version}", wheel)
    return folder


def test_it_is_small_portable_and_has_its_licences(version, wheel):
    assert wheel.stat().st_size <= 10e6
    shown = run(STATE / "tools/bin/auditwheel", "show", wheel)
    assert int(re.search(r'"manylinux_2_(\d+)_x86_64"', shown)[1]) <= 28
    names = "\n".join(zipfile.ZipFile(wheel).namelist())
    bundled = {"zeromq", "libsodium", "fmt", "xxhash", "cli11", "nlohmann_json", "pybind11"}
    bundled |= set() if version == "3.13" else {"xeus", "xeus-zmq", "xeus-python", "openssl"}
    assert bundled <= set(re.findall(r"licenses/bundled/([^/]+)/.", names))


def test_the_kernel_runs_the_venvs_python_for_a_jupyter_elsewhere(
    version, venv, start_kernel, monkeypatch, tmp_path
):
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "data"))
    run(venv / "bin/xspawn", "register", "--name", "mine")
    kernel = start_kernel(name="mine", env={"PATH": "/usr/bin:/bin"})
    assert kernel.value("sys.prefix, in_worker(lambda: sys.prefix)") == (str(venv), str(venv))
    assert kernel.value("'xspawn._xeus' in sys.modules") == (version != "3.13")
    kernel.run("job = xspawn.launch(lambda: os.environ['RANK'], nprocs=2, detach=True)")
    assert kernel.value("job.result()") == ["0", "1"]


@pytest.fixture
def borrowed_torch(version):
    """The variables that lend a kernel a conda environment's torch, and the C++ library it needs."""
    lender, site = STATE / f"torch{version}/lib", f"python{version}/site-packages"
    return {"PYTHONPATH": str(lender / site), "LD_PRELOAD": str(lender / "libstdc++.so.6")}


def test_the_readmes_first_cell(venv, borrowed_torch, start_kernel, monkeypatch):
    monkeypatch.setenv("KERNELS_FROM", str(venv))
    cell = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    text = start_kernel(prelude="", env=borrowed_torch).run(cell).text
    assert "rank 0 has 2.0" in text and "rank 1 has 4.0" in text


def test_the_tutorial_ends_with_a_trained_model(venv, borrowed_torch, xspawn, monkeypatch):
    """The page's last cell asserts the model's accuracy."""
    monkeypatch.setenv("KERNELS_FROM", str(venv))
    # Without the venv's own spec, Jupyter would start the tests' ipykernel for the first cell.
    run(venv / "bin/python", "-m", "ipykernel", "install", "--sys-prefix")
    check_page(DOCS / "tutorial.md", xspawn.folder / "notebooks", borrowed_torch)


def needs_only_the_standard_library(case):
    pattern = r"(?m)^\s*(?:from (\S+) import|import ([^#;\n]+))"
    lists = ("".join(found) for found in re.findall(pattern, case.read_text()))
    packages = {re.search(r"\w+", name)[0] for names in lists for name in names.split(",")}
    is_rare = "# needs:" in case.read_text()
    return packages <= {*sys.stdlib_module_names, "xspawn", "IPython"} and not is_rare


def test_the_standard_library_cases(version, venv):
    cases = filter(needs_only_the_standard_library, (TESTS / "cases").rglob("*.case"))
    tests = [
        f"tests/product/test_cases.py::test_case[{c.parent.name}/{c.stem}-warm]" for c in cases
    ]
    out = run(
        sys.executable,
        "-m",
        "pytest",
        *tests,
        cwd=ROOT,
        env=os.environ | {"KERNELS_FROM": str(venv)},
    )
    print(out.splitlines()[-1])
    assert f" {len(tests)} passed" in out
