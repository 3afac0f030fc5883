import pytest

from harness import Kernel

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


def pytest_addoption(parser):
    parser.addoption("--soak", action="store_true", help="run the long tests too")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--soak"):
        items[:] = [item for item in items if "soak" not in item.keywords]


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


@pytest.fixture(scope="session")
def long_lived_kernel(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("shared")) as shared:
        yield shared


@pytest.fixture
def notebook(long_lived_kernel, tmp_path):
    """An emptied notebook on a kernel that other tests use too: for those that change no setting."""
    long_lived_kernel.run(f"%reset -f\n%cd -q {tmp_path}")
    long_lived_kernel.folder = tmp_path
    long_lived_kernel.run(PRELUDE)
    return long_lived_kernel
