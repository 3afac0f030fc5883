import subprocess
import uuid
from pathlib import Path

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

# What these files test happens only in clean workers, so their kernels have the option fork off.
ABOUT_CLEAN_WORKERS = {
    "test_big_data",
    "test_export",
    "test_fidelity",
    "test_set_ups",
    "test_settings",
    "test_state",
    "test_stored_names",
    "test_values",
    "test_warm",
}
# These test the choice itself, or say which kind of worker they want.
CHOOSING_WORKERS = {
    "test_cases",
    "test_endurance",
    "test_forked_workers",
    "test_forks",
    "test_generated_libraries",
    "test_generated_notebooks",
}


def pytest_addoption(parser):
    parser.addoption("--workers", help="forked or clean: the default kind, in all files that can")
    parser.addoption("--half", help="quick or slow: leave out slow.txt, or the rest")
    parser.addoption("--soak", action="store_true", help="run the long tests too")
    parser.addoption("--libraries", action="store_true", help="run those that need more libraries")
    parser.addoption("--science", action="store_true", help="run the cases of ./dev science")
    parser.addoption("--cross-section", action="store_true", help="run only cross_section.txt")


def listed_in(name):
    lines = Path(__file__).with_name(name).read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def pytest_collection_modifyitems(config, items):
    for mark in ("soak", "libraries", "science"):
        if not config.getoption(mark):
            items[:] = [item for item in items if not item.get_closest_marker(mark)]
    is_named = config.getoption("keyword") or config.getoption("file_or_dir")
    if config.getoption("cross_section"):
        parts = listed_in("cross_section.txt")
        assert [part for part in parts if not any(part in item.nodeid for item in items)] == []
        items[:] = [item for item in items if any(part in item.nodeid for part in parts)]
    elif (half := config.getoption("half")) and not is_named:
        parts, wanted = listed_in("slow.txt"), half == "slow"
        items[:] = [item for item in items if any(p in item.nodeid for p in parts) == wanted]


@pytest.fixture(scope="session", autouse=True)
def no_jobs_in_the_users_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XSPAWN_STATE_DIR", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def forks(request, monkeypatch):
    """Whether this test's kernels fork by default. A test may take it as a parameter."""
    file, wanted = request.path.stem, request.config.getoption("workers")
    if hasattr(request, "param"):
        is_on = request.param == "forked"
    elif wanted and file not in CHOOSING_WORKERS:
        is_on = wanted == "forked"
    else:
        is_on = file not in ABOUT_CLEAN_WORKERS
    if not is_on:
        monkeypatch.setenv("XSPAWN_FORK", "0")
    return is_on


@pytest.fixture(autouse=True)
def progress(request, monkeypatch):
    """Whether a map shows its line after 3 s, which a slow machine would add to any output."""
    is_on = request.path.stem.startswith(("test_map", "test_cases", "browser"))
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
