"""Nothing outlives the kernel."""

import os
import signal

import psutil
import pytest

from harness import wait_until

MESS = """
import subprocess
from multiprocessing import shared_memory
def stubborn(name):
    signal.signal(signal.SIGTERM, signal.SIG_IGN); signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.system("setsid sleep 300 &")
    bare = subprocess.Popen(["/bin/sleep", "300"], env={"TEST_MARK": os.environ["TEST_MARK"]}, start_new_session=True)
    os.setsid() if name == "fork" else in_worker(len, data)
    print("ready")
    time.sleep(300)
data = bytearray(5_000_000)
lock, segment, manager, pool = mp.Lock(), shared_memory.SharedMemory(create=True, size=10), mp.Manager(), mp.Pool(1)
for name in ("spawn", "fork"):
    mp.get_context(name).Process(target=stubborn, args=(name,)).start()
from xspawn._base import roles
files = [*roles.current.workspace["value_folders"], manager.address, f"/dev/shm/{segment.name}", f"/dev/shm/sem.{lock._semlock.name[1:]}"]
"""


def make_mess(kernel):
    kernel.await_template()
    out = kernel.run(MESS)
    kernel.pump_until(lambda: out.text.count("ready") == 2)
    files = kernel.value("files")
    assert all(map(os.path.exists, files))
    return files


@pytest.mark.parametrize("how", ["shutdown", "restart", "kill", "kill the group"])
def test_nothing_is_left(kernel, how):
    files = make_mess(kernel)
    processes = kernel.processes()
    if how == "shutdown":
        kernel.manager.shutdown_kernel()
    elif how == "restart":
        kernel.manager.restart_kernel()
    else:
        (os.kill if how == "kill" else os.killpg)(kernel.pid, signal.SIGKILL)
    wait_until(lambda: not set(processes) & set(kernel.processes()))
    wait_until(lambda: not any(map(os.path.exists, files)))


def test_the_next_kernel_clears_up_after_one_that_lost_its_guardian_too(start_kernel):
    crashed, living = start_kernel(), start_kernel()
    gone, kept = (each.value("str(xspawn.extract(lambda: 1).root)") for each in (crashed, living))
    for child in psutil.Process(crashed.pid).children():
        child.kill()
    os.kill(crashed.pid, signal.SIGKILL)
    wait_until(lambda: not crashed.processes())
    start_kernel()
    assert not os.path.exists(gone)
    assert os.path.exists(kept)


def test_xspawn_listens_nowhere(kernel):
    def listening():
        sockets = [c for process in kernel.processes() for c in process.net_connections("all")]
        return {
            c.laddr
            for c in sockets
            if c.laddr and (c.status == "LISTEN" or isinstance(c.laddr, str))
        }

    jupyters = listening()
    kernel.await_template()
    kernel.run("pool = mp.Pool(2); pool.map(abs, [1, 2])")
    assert listening() == jupyters


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_worker_can_make_its_own_session(notebook, method):
    notebook.run(f"""
        def detach():
            os.setsid()
            return os.getsid(0) == os.getpid()
        def detach_with_child():
            with os.popen("cat", "w"):
                os.setsid()
            return os.getpgrp() == os.getpid()
        with mp.get_context({method!r}).Pool(1) as pool:
            assert pool.apply(detach_with_child)
        with mp.get_context({method!r}).Pool(1) as pool:
            assert pool.apply(detach)
    """)
