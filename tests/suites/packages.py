"""Each way to build from source, in a new environment away from the checkout, which is never activated."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from harness import ROOT

VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
MINOR = "{}.{}".format(*sys.version_info)
SYSTEM_PATH = "/usr/bin:/bin"

# The lists of docs/install.md.
TOOLS = ["cxx-compiler", "cmake", "ninja", "pybind11", "nlohmann_json", "cli11", "cppzmq"]
LIBRARIES = ["fmt", "xxhash", "zeromq", "ipykernel", "nbformat"]
KERNEL = ["xeus-python=0.18.3"]
PIP = ["pip", "scikit-build-core"]
TORCH = ["pytorch=*=cpu*"]

PLACES = """
def places():
    mapped = {line.split(None, 5)[-1].strip() for line in open("/proc/self/maps")}
    return sys.executable, xspawn.__file__, [file for file in mapped if ".so" in file]
"""


def run(*command, **options):
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )
    assert done.returncode == 0, done.stdout[-8000:]
    return done.stdout


class Environment:
    def __init__(self, prefix, *specs, channel=None):
        self.prefix = prefix
        self.python = prefix / "bin" / f"python{MINOR}"
        self.package = prefix / "lib" / f"python{MINOR}" / "site-packages" / "xspawn"
        self._channels = ["--override-channels", "--channel", "conda-forge"]
        if channel:
            self._channels += ["--channel", channel.as_uri()]
        self._conda("create", f"python={MINOR}", *specs)

    def _conda(self, verb, *specs):
        tool = os.environ["CONDA_TOOL"]
        run(tool, verb, "--yes", "--prefix", self.prefix, *self._channels, *specs)

    def add(self, *specs):
        self._conda("install", *specs)

    def build(self, *command):
        """Run a command as a user who has activated the environment would."""
        path = f"{self.prefix}/bin:{SYSTEM_PATH}"
        return run(*command, env={**os.environ, "PATH": path, "CONDA_PREFIX": str(self.prefix)})

    def pip(self, verb, *args):
        return self.build(
            "pip", verb, "--no-build-isolation", "--no-index", "--no-cache-dir", *args
        )

    def offer_kernels(self, monkeypatch):
        """As a Jupyter server that runs elsewhere would see them."""
        monkeypatch.setenv("JUPYTER_PATH", str(self.prefix / "share" / "jupyter"))
        monkeypatch.setenv("PATH", SYSTEM_PATH)
        monkeypatch.delenv("CONDA_PREFIX")


@pytest.fixture
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("install")
    yield made
    shutil.rmtree(made)


def check_files(environment):
    for name in ("py.typed", "_core.pyi"):
        assert (environment.package / name).is_file()
    for name in ("xspawn-guardian", "xspawn-job"):
        assert os.access(environment.package / name, os.X_OK)


def check_places(environment, kernel):
    """The kernel and its workers take everything from their own environment, or the system."""
    kernel.run(PLACES)
    for python, package, libraries in kernel.value("places(), in_worker(places)"):
        assert Path(python).resolve() == environment.python
        assert Path(package).parent == environment.package
        own = (f"{environment.prefix}/", "/usr/lib", "/lib")
        assert [file for file in libraries if not file.startswith(own)] == []
        assert any(file.startswith(f"{environment.prefix}/lib/libfmt") for file in libraries)


def check_demo(folder, notebook=ROOT / "examples/ddp.ipynb"):
    out = run(sys.executable, ROOT / "examples/show.py", notebook, cwd=folder)
    assert len(re.findall(r"\[rank [01]\] epoch 3: loss 0\.\d+", out)) == 2
    assert float(re.search(r"accuracy on all points: ([\d.]+)", out)[1]) > 0.9


def check_command(environment, folder):
    script = folder / "script.py"
    script.write_text("import os, sys\nprint('rank', os.environ['RANK'], 'in', sys.prefix)\n")
    command = environment.prefix / "bin" / "xspawn"
    assert VERSION in run(command, "--version")
    out = run(command, "run", "--nprocs", "2", script, cwd=folder)
    assert f"rank 0 in {environment.prefix}\n" in out
    assert f"rank 1 in {environment.prefix}\n" in out


@pytest.fixture
def check(folder, start_kernel, monkeypatch):
    def check(environment):
        with monkeypatch.context() as patch:
            environment.offer_kernels(patch)
            check_files(environment)
            check_places(environment, start_kernel())
            check_demo(folder)
            check_command(environment, folder)

    return check


def test_cmake(folder, check):
    environment = Environment(folder / "env", *TOOLS, *LIBRARIES, *KERNEL, *TORCH)
    build = folder / "build"
    environment.build("cmake", "-S", ROOT, "-B", build, "-G", "Ninja")
    environment.build("cmake", "--build", build)
    environment.build("cmake", "--install", build)
    shutil.rmtree(build)
    check(environment)


def test_git_url(folder, check):
    """This installs the last commit, and not the working tree."""
    environment = Environment(folder / "env", *TOOLS, *LIBRARIES, *KERNEL, *PIP, *TORCH)
    commit = run("git", "-C", ROOT, "rev-parse", "HEAD").strip()
    environment.pip("install", f"git+{ROOT.as_uri()}@{commit}")
    check(environment)


def test_an_sdist_says_what_it_lacks_and_then_installs_without_xeus(folder, check):
    environment = Environment(folder / "env", *TOOLS[:4], *LIBRARIES[-2:], *PIP, *TORCH)
    build = f"import scikit_build_core.build as b; b.build_sdist({str(folder)!r})"
    run(environment.python, "-Pc", build, cwd=ROOT)
    [sdist] = folder.glob("*.tar.gz")
    with pytest.raises(AssertionError, match=r"(?s)lacks these C\+\+ libraries.*cli11.*wheels"):
        environment.pip("install", sdist)
    environment.add(*TOOLS, *LIBRARIES)
    assert not list(environment.prefix.glob("conda-meta/xeus*"))
    environment.pip("install", sdist)
    check(environment)


@pytest.fixture(scope="module")
def channel(tmp_path_factory):
    output = tmp_path_factory.mktemp("channel")
    recipe = ("--recipe", ROOT / "share/recipe", "--variant", f"python={MINOR}")
    channels = ("--channel", "conda-forge")
    run(
        os.environ["RATTLER_BUILD"],
        "build",
        "--experimental",
        *recipe,
        *channels,
        "--output-dir",
        output,
    )
    yield output
    shutil.rmtree(output)


def test_conda_package(folder, channel, check):
    check(Environment(folder / "env", f"xspawn={VERSION}", *TORCH, channel=channel))
