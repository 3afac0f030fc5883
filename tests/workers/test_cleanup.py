"""Nothing outlives the kernel."""

import contextlib
import os
import signal
from pathlib import Path

import psutil
import pytest

from conftest import with_both_kinds
from harness import having_word, wait_until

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


def test_a_workers_stray_fork_does_not_hold_up_the_kernels_exit(kernel):
    kernel.run("lock = mp.Lock(); run_process(lambda: os.fork() or time.sleep(300))")
    file = kernel.value("'/dev/shm/sem.' + lock._semlock.name[1:]")
    assert os.path.exists(file)
    kernel.client.shutdown()  # The manager would soon kill it.
    assert kernel.manager.provisioner.process.wait(60) == 0
    wait_until(lambda: not kernel.processes() and not os.path.exists(file))


@pytest.mark.cross_section
def test_the_next_kernel_clears_up_after_one_that_lost_its_guardian_too(start_kernel):
    crashed, living = start_kernel(), start_kernel()
    gone, kept = (each.value("str(xspawn.extract(lambda: 1).root)") for each in (crashed, living))
    os.kill(crashed.pid, signal.SIGSTOP)  # It would start another.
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


@with_both_kinds
def test_the_workers_of_a_killed_workers_pools_end(kernel):
    kernel.run("""
        def own_pools():
            pool, executor = mp.Pool(1), ProcessPoolExecutor(1)
            pool.apply(abs, [1]), executor.submit(abs, 1).result()
            os.kill(os.getpid(), signal.SIGKILL)
        run_process(own_pools)
    """)
    wait_until(lambda: "No worker is running" in kernel.run("%xspawn ps").text)


def guardians(process):
    found = []
    for each in process.children():
        with contextlib.suppress(psutil.Error):
            found += [each] * ("guardian" in each.name() and each.status() != psutil.STATUS_ZOMBIE)
    return found


def kill_guardian(process):
    [first] = wait_until(lambda: guardians(process))
    first.kill()
    wait_until(lambda: [each for each in guardians(process) if each != first])


def test_a_killed_guardian_is_replaced(kernel):
    files = make_mess(kernel)
    for _ in range(2):
        kill_guardian(psutil.Process(kernel.pid))
    os.kill(kernel.pid, signal.SIGKILL)
    wait_until(lambda: not kernel.processes() and not any(map(os.path.exists, files)))


def test_the_killed_guardian_of_a_jobs_agent_is_replaced(xspawn):
    script = (
        "import os, time\nos.system('setsid sleep 300 &')\nprint('up', flush=True)\ntime.sleep(300)"
    )
    job = xspawn.detach("-n", 1, xspawn.write("wait.py", script))
    xspawn.await_log(job, "up")
    [agent] = having_word("agent", xspawn.processes())
    supervisor = agent.parent()
    for each in agent, supervisor:
        kill_guardian(each)
    for each in supervisor, agent:
        each.suspend()
    for each in supervisor, agent:
        each.kill()
    wait_until(lambda: not xspawn.processes())


@pytest.mark.parametrize("how", ["shutdown", "kill"])
def test_openmp_leaves_no_file(kernel, how):
    kernel.run("import numpy, torch; torch.ones(999, 999) @ torch.ones(999, 999); in_worker(int)")
    file = f"/dev/shm/__KMP_REGISTERED_LIB_{kernel.pid}_{os.getuid()}"
    assert os.path.exists(file)
    kernel.manager.shutdown_kernel() if how == "shutdown" else os.kill(kernel.pid, signal.SIGKILL)
    wait_until(lambda: not os.path.exists(file))


def test_another_hosts_folder_is_left_alone(start_kernel, tmp_path):
    """Its lock need not show here."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    own, other = (tmp_path / f"xspawn-{os.geteuid()}-{name * 6}" for name in "ab")
    for folder, mark in (own, boot), (other, "another-boot"):
        folder.mkdir()
        (folder / f".xspawn-session-{mark}").touch()
    start_kernel(env={"TMPDIR": str(tmp_path)}).run("in_worker(int)")
    assert (own.exists(), other.exists()) == (False, True)


def test_a_cleaner_may_remove_all_our_files(kernel):
    kernel.run("""
        import numpy, shutil
        from xspawn._base import roles
        data, words = numpy.ones(10**6), list(map(str, range(10**5)))
        def look(): return int(data.sum()), len(words)
        pool = mp.Pool(1); pool.apply(look)
        for folder in roles.current.workspace["value_folders"]: shutil.rmtree(folder)
    """)
    assert kernel.value("in_worker(look), pool.apply(look)") == ((10**6, 10**5),) * 2
