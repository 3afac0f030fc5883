"""%load_ext xspawn in ipykernel. test_cases.py runs every case there too."""

import re
import subprocess
import sys

import pytest

from harness import wait_until

pytestmark = pytest.mark.extension

STATE = """
def state():
    import concurrent.futures.process as futures, multiprocessing.pool as pool, signal
    import multiprocessing.context as context, multiprocessing.util as util
    shell = get_ipython()
    holders = [mp, util, pool, pool.Pool, futures, futures.ProcessPoolExecutor, context.SpawnProcess,
               context.ForkProcess, context._default_context, mp.reduction.ForkingPickler, shell.InteractiveTB]
    return [
        [{name: id(value) for name, value in vars(holder).items() if callable(value) or name.endswith("context")}
         for holder in holders],
        type(shell.compile), list(sys.meta_path), "showtraceback" in vars(shell),
        {event: list(callbacks) for event, callbacks in shell.events.callbacks.items()},
        [sorted(table) for table in shell.magics_manager.magics.values()],
        signal.getsignal(signal.SIGINT), set_start_method,
    ]
"""


@pytest.fixture
def ipykernel(start_kernel):
    return start_kernel(name="python3")


def test_definitions_and_settings_from_before_the_load_follow(ipykernel):
    ipykernel.run("class Marker:\n    size = 1")
    ipykernel.run("""
        import inspect, json, threading, torch
        json.EXTRA = 5
        torch.manual_seed(3)
        class Marker:
            size = 2
        def describe():
            return inspect.getsource(Marker), json.EXTRA, torch.rand(1).item(), threading.active_count()
        def fail():
            raise ValueError("early")
        in_worker(abs, 1)
    """)
    ipykernel.run("%load_ext xspawn")
    assert ipykernel.value("mp.get_start_method()") == "spawn"
    source, extra, drawn, _ = ipykernel.value("in_worker(describe)")
    assert (source, extra) == ("class Marker:\n    size = 2\n", 5)
    assert drawn == ipykernel.value("torch.rand(1).item()")
    assert re.search(r"Cell In\[2\], line 9, in fail", ipykernel.attempt("in_worker(fail)").text)


def test_it_works_in_the_cell_that_loads_it(ipykernel):
    out = ipykernel.run("def shout(): print('heard')\n%load_ext xspawn\nrun_process(shout)")
    assert out.streams == "heard\n"


def test_it_works_after_a_reset(ipykernel):
    ipykernel.run("%load_ext xspawn\n%reset -f\nimport multiprocessing as mp")
    assert ipykernel.value("mp.Pool(1).apply(lambda: 42)") == 42


def test_launch_loads_it(ipykernel):
    assert ipykernel.value("xspawn.launch(lambda: os.environ['RANK'], nprocs=2)") == ["0", "1"]


def test_the_cells_output_and_its_workers_keep_their_order(ipykernel):
    ipykernel.run("%load_ext xspawn")
    out = ipykernel.run("""
        with mp.Pool(1) as pool:
            for number in range(0, 40, 2):
                print(number)
                pool.apply(print, [number + 1])
    """)
    assert out.streams.split() == [str(number) for number in range(40)]


@pytest.mark.cross_section
def test_unloading_restores_what_it_changed(ipykernel):
    ipykernel.run(
        "from multiprocessing import set_start_method" + STATE + "state(); before = state()"
    )
    ipykernel.run("%load_ext xspawn")
    ipykernel.run("pool = mp.Pool(1)\nassert state() != before")
    assert "Close their pools" in ipykernel.attempt("%unload_ext xspawn").text
    ipykernel.run("pool.terminate(); pool.join()")
    ipykernel.run("%unload_ext xspawn")
    ipykernel.run("for now, then in zip(state(), before): assert now == then, (now, then)")
    spawn = "with mp.get_context('spawn').Pool(1) as pool: print(pool.apply(lambda: 42))"
    assert ipykernel.attempt(spawn).error == "PicklingError"
    ipykernel.run("%load_ext xspawn")
    ipykernel.run("%reload_ext xspawn")
    assert ipykernel.run(spawn).streams == "42\n"


def test_loading_is_harmless_in_the_xspawn_kernel(kernel):
    kernel.run("%load_ext xspawn\n%reload_ext xspawn\n%unload_ext xspawn")
    assert kernel.value("in_worker(lambda: 42)") == 42


def test_a_killed_ipykernel_leaves_nothing(ipykernel):
    ipykernel.run("%load_ext xspawn\nmp.Process(target=time.sleep, args=[600]).start()")
    assert len(ipykernel.processes()) > 1
    ipykernel.manager.provisioner.process.kill()
    wait_until(lambda: not ipykernel.processes())


@pytest.mark.cross_section
def test_importing_has_no_side_effects():
    code = """if True:
        import os, sys, threading
        look = lambda: (list(sys.meta_path), dict(os.environ), os.listdir("/proc/self/fd"), os.listdir("/proc/self/task"))
        before = look()
        import xspawn
        assert look() == before and not {"multiprocessing", "xspawn._core"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", code], check=True)


def test_ipython_in_a_terminal(tmp_path):
    cells = (
        "%load_ext xspawn\nimport multiprocessing as mp\nmp.Pool(1).apply(lambda: print(6 * 7))\n"
    )
    command = [sys.executable, "-m", "IPython", "--simple-prompt", f"--ipython-dir={tmp_path}"]
    assert "42" in subprocess.run(command, input=cells, capture_output=True, text=True).stdout
