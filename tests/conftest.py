import itertools
import subprocess
import uuid

import pytest

from harness import Command, Kernel, marked_processes, wait_until

PRELUDE = """
import multiprocessing as mp, os, signal, sys, time, xspawn
from concurrent.futures import ProcessPoolExecutor

def in_worker(function, *args):
    with mp.Pool(1) as pool:
        return pool.apply(function, args)

def run_process(target, *args):
    child = mp.Process(target=target, args=args)
    child.start()
    child.join()
    return child.exitcode
"""

# A suite's tests run only when its script names them.
collect_ignore = ["suites"]


def pytest_addoption(parser):
    parser.addoption(
        "--workers", choices=["forked", "clean"], help="the default kind, in all tests that can"
    )
    parser.addoption(
        "--half",
        choices=["quick", "slow", "both"],
        default="both",
        help="select by the marker slow, unless a path or -k names the tests",
    )
    parser.addoption(
        "--every", type=int, default=1, metavar="N", help="run only every Nth test of each file"
    )
    parser.addoption("--soak", action="store_true", help="run the long tests too")
    parser.addoption("--libraries", action="store_true", help="run those that need more libraries")
    parser.addoption("--science", action="store_true", help="run the cases of ./dev science")


def is_marked(test, marker):
    return test.get_closest_marker(marker) is not None


def pytest_collection_modifyitems(config, items):
    for marker in ("soak", "libraries", "science"):
        if not config.getoption(marker):
            items[:] = [item for item in items if not is_marked(item, marker)]
    half = config.getoption("half")
    is_named = config.getoption("keyword") or config.getoption("file_or_dir")
    if half != "both" and not is_named:
        items[:] = [item for item in items if is_marked(item, "slow") == (half == "slow")]
    by_file = itertools.groupby(items, key=lambda item: item.path)
    items[:] = [item for _, tests in by_file for item in [*tests][:: config.getoption("every")]]


@pytest.fixture(scope="session", autouse=True)
def no_jobs_in_the_users_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XSPAWN_STATE_DIR", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def forks(request, monkeypatch):
    """Whether this test's kernels fork by default. A test may take it as a parameter."""
    wanted = request.config.getoption("workers")
    if hasattr(request, "param"):
        is_on = request.param == "forked"
    elif wanted and not is_marked(request.node, "chooses_workers"):
        is_on = wanted == "forked"
    else:
        is_on = not is_marked(request.node, "clean_workers")
    if not is_on:
        monkeypatch.setenv("XSPAWN_FORK", "0")
    return is_on


@pytest.fixture(autouse=True)
def progress(request, monkeypatch):
    """Whether a map shows its line after 3 s, which a slow machine would add to any output."""
    is_on = is_marked(request.node, "progress")
    if not is_on:
        monkeypatch.setenv("XSPAWN_PROGRESS", "0")
    return is_on


# For a test that both kinds of worker are to pass.
with_both_kinds = pytest.mark.parametrize("forks", ["forked", "clean"], indirect=True)
with_clean_workers = pytest.mark.parametrize("forks", ["clean"], indirect=True)


@pytest.fixture
def xspawn(tmp_path, monkeypatch):
    """The command, with jobs of this test's own. The test fails if one leaves a process behind."""
    mark = uuid.uuid4().hex
    monkeypatch.setenv("XSPAWN_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.setenv("JOB_MARK", mark)
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    command = Command(tmp_path)
    command.processes = lambda: marked_processes("JOB_MARK", mark)
    yield command
    for job in command.jobs():
        command("stop", job["id"])
    try:
        wait_until(lambda: not command.processes())
    finally:
        for process in command.processes():
            process.kill()


FAKE_DRIVER = """
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
static int owner;
int cuInit(unsigned flags) {
    const char* visible = getenv("CUDA_VISIBLE_DEVICES");
    if (visible && !*visible) return 100;
    owner = owner ? owner : getpid();
    return owner == getpid() ? 0 : 3;
}
int cuDeviceGetCount(int* count) {
    const char* visible = getenv("CUDA_VISIBLE_DEVICES");
    *count = visible ? (strlen(visible) + 1) / 2 : 3;
    return owner == getpid() ? 0 : 3;
}
"""


@pytest.fixture(scope="session")
def fake_cuda(tmp_path_factory):
    """Variables under which a stand-in driver has three devices, and fails after a fork."""
    folder = tmp_path_factory.mktemp("driver")
    command = [
        "cc",
        "-shared",
        "-fPIC",
        "-xc",
        "-",
        "-Wl,-soname,libcuda.so.1",
        "-o",
        "libcuda.so.1",
    ]
    subprocess.run(command, input=FAKE_DRIVER, text=True, cwd=folder, check=True)
    return {"LD_LIBRARY_PATH": str(folder)}


@pytest.fixture
def start_kernel(tmp_path):
    """Starts kernels in an empty folder. The test fails if a process outlives one."""
    started = []

    def start(prelude=PRELUDE, **options):
        folder = tmp_path / f"notebook{len(started)}"
        folder.mkdir()
        started.append(Kernel(folder, **options))
        started[-1].run(prelude, store_history=False)
        return started[-1]

    yield start
    assert [each.close() for each in started] == [[]] * len(started)


@pytest.fixture
def kernel(start_kernel):
    return start_kernel()


@pytest.fixture(params=["xspawn", "python3"])
def either(start_kernel, request):
    """The kernel, and then the extension."""
    return start_kernel("%load_ext xspawn" + PRELUDE, name=request.param)


@pytest.fixture(params=["a fork", "a clean one"])
def kernel_without_method(request, start_kernel):
    """A kernel with no start method, in which an open database may rule out forks."""
    started = start_kernel()
    if request.param == "a clean one":
        started.run(
            "import sqlite3\nhazard = sqlite3.connect('a.db')\nhazard.execute('create table t(x)');"
        )
    assert f"starts now is {request.param}," in started.run("print(xspawn.explain(id))").text
    return started


@pytest.fixture(scope="session")
def long_lived_kernel(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("shared")) as shared:
        yield shared


@pytest.fixture
def notebook(long_lived_kernel, tmp_path, forks, progress):
    """An emptied notebook on a kernel that other tests use too: for those that change no setting."""
    long_lived_kernel.run(f"%reset -f\n%cd -q {tmp_path}\n%xspawn config fork {forks:d}")
    long_lived_kernel.run(f"%xspawn config progress {progress:d}")
    long_lived_kernel.folder = tmp_path
    long_lived_kernel.run(PRELUDE)
    return long_lived_kernel
