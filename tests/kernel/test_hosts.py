"""Where kernels really run: under VS Code, in gVisor, and beside a Jupyter of another environment."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from harness import wait_until

# What VS Code's extension does to a kernel, in our own words: a module from nowhere, names of its
# own, and a wrapper that names each cell for the interactive window's debugger.
VS_CODES_START = """
import os as _os, sys as _sys, types as _types
_sys.modules["vscode"] = _types.ModuleType("vscode")
_sys.modules["vscode"].chat = lambda: None
__vsc_ipynb_file__ = "/a/b.ipynb"
%config Completer.use_jedi = False
def _naming(shell, code, store_history=False, *args, _run=type(get_ipython()).run_cell, **options):
    _os.environ["IPYKERNEL_CELL_NAME"] = f"<ipython-input-{shell.execution_count}-{abs(hash(code)):x}>"
    return _run(shell, code, store_history, *args, **options)
get_ipython().run_cell = _types.MethodType(_naming, get_ipython())
"""


def press_stop_as_vs_code_does(kernel):
    for child in psutil.Process(kernel.pid).children(recursive=True)[::-1]:
        child.send_signal(signal.SIGINT)
    os.kill(kernel.pid, signal.SIGINT)


@pytest.mark.parametrize("front", ["xspawn", "python3"])
def test_vs_codes_stop_button_ends_only_the_running_cells_work(start_kernel, front):
    kernel = start_kernel(name=front)
    kernel.run("%load_ext xspawn")
    first = kernel.run("""
        def wait(with_handler=False):
            with_handler and signal.signal(signal.SIGINT, lambda *_: sys.exit(9))
            print("waiting")
            while not os.path.exists("go"):
                time.sleep(0.01)
        earlier = [mp.get_context("spawn").Process(target=wait), mp.Process(target=wait, args=[True]), mp.get_context("fork").Process(target=wait)]
        for child in earlier: child.start()
        manager = mp.Manager(); kept = manager.list([1])
        run = xspawn.launch(wait, nprocs=1, wait=False)
    """)
    kernel.pump_until(lambda: first.text.count("waiting\n") == 4)
    kernel.await_template()
    templates = re.findall(r"(\d+) +template", kernel.run("%xspawn ps").text)
    for _ in range(2):
        out = kernel.start("late = mp.Process(target=wait); late.start(); late.join()")
        kernel.pump_until(lambda: "waiting" in out.text)  # noqa: B023
        press_stop_as_vs_code_does(kernel)
        assert kernel.finish(out).error == "KeyboardInterrupt" and ") failed" not in out.text
        kernel.run("late.join()", within=10)
    assert all(psutil.pid_exists(int(pid)) for pid in templates)
    kernel.run("os.kill(earlier[1].pid, signal.SIGINT); earlier[1].join()", within=10)
    kernel.run("open('go', 'w').close(); [child.join() for child in earlier]")
    found = kernel.value("[child.exitcode for child in earlier], kept[0], run.result()")
    assert found == ([0, 9, 0], 1, [None])


@pytest.mark.parametrize("front", ["xspawn", "python3"])
def test_vs_codes_start_up_code_and_variable_view(start_kernel, front):
    kernel = start_kernel(name=front)
    kernel.run("%load_ext xspawn")
    assert kernel.run(VS_CODES_START, store_history=False).text == ""
    kernel.run("size = 6\ndef grow():\n    return size / 0")
    assert kernel.value("grow.__code__.co_filename").startswith("<ipython-input-2-")
    out = kernel.attempt("in_worker(grow)")
    assert "Cell In[2], line 3, in grow" in out.text and "xspawn:" not in out.text
    kernel.run("names = %who_ls\nassert {'size', 'grow'} <= {*names}", store_history=False)
    assert int(kernel.value("__import__('ipykernel').__version__").split(".")[0]) >= 6


def test_register_offers_the_kernel_to_another_jupyter(xspawn, start_kernel, monkeypatch):
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(data := xspawn.folder / "my data"))
    assert "Python (work)" in xspawn("register", "--name", "work").stdout
    spec = json.loads((data / "kernels/work/kernel.json").read_text())
    assert os.path.samefile(spec["argv"][0], sys.executable)
    kernel = start_kernel(name="work", env={"PATH": "/usr/bin:/bin"})
    assert kernel.value("in_worker(lambda: sys.prefix)") == sys.prefix
    assert "only a-z" in xspawn("register", "--name", "../up", code=2).stderr


def test_files_beside_the_notebook_do_not_shadow_the_kernels_imports(xspawn):
    for name in "xspawn", "typing", "IPython":
        xspawn.write(f"{name}.py", "raise SystemExit('shadowed')")
    assert (
        run_cells(xspawn, "import sys; print(sys.flags.safe_path, '' in sys.path)")
        == "False True\n"
    )


def run_cells(xspawn, *cells, **options):
    fields = {"cell_type": "code", "metadata": {"tags": ["raises-exception"]}}
    notebook = {"cells": [{**fields, "source": cell} for cell in cells]}
    done = xspawn("run", xspawn.write("cells.ipynb", json.dumps(notebook)), **options)
    return done.stdout + done.stderr


@pytest.fixture
def gvisor(tmp_path):
    if not shutil.which("runsc") or os.geteuid() != 0:
        pytest.skip("needs root and runsc")
    # The shell is process 1, to which alone gVisor grants the subreaper.
    return (
        "runsc",
        "--root",
        tmp_path / "runsc",
        "--network=none",
        "--ignore-cgroups",
        "do",
        "sh",
        "-c",
        '"$@"; exit $?',
        "sh",
    )


GVISORS_SECONDS = 300  # Each command takes most of a minute there, with nothing else running.
DEATHS = """
import ctypes, multiprocessing as mp, os, signal, time, xspawn
ENDS = {"kill": lambda: os.kill(os.getpid(), 9), "exit": lambda: os._exit(3), "crash": lambda: ctypes.string_at(0), "fine": int}
def start(how, wait):
    (child := mp.Process(target=ENDS[how], name=how)).start()
    wait(child)
def unwatched(child):
    while open(f"/proc/{child.pid}/stat").read().split()[2] != "Z": time.sleep(0.02)
    time.sleep(2)
def each(wait):
    from concurrent.futures import ThreadPoolExecutor
    list(ThreadPoolExecutor(4).map(start, ENDS, [wait] * 4))
"""


@pytest.mark.slow
def test_gvisor_gives_the_slower_route_and_true_endings(xspawn, gvisor):
    text = run_cells(
        xspawn,
        DEATHS,
        "with mp.Pool(2) as pool: print('sum', sum(pool.map(lambda x: x * x, range(4))))",
        "each(unwatched)",
        "(outer := mp.Process(target=each, args=[mp.Process.join], name='outer')).start(); outer.join()",
        "(outer := mp.Process(target=start, args=['exit', unwatched], name='idle')).start(); outer.join()",
        "(outer := mp.Process(target=start, args=['kill', lambda c: (unwatched(c), c.join())], name='late')).start(); outer.join()",
        "xspawn.launch(ENDS['kill'], nprocs=1)",
        "print('job', xspawn.launch(lambda: os.environ['RANK'], nprocs=2, detach=True).result())",
        prefix=gvisor,
        timeout=GVISORS_SECONDS,
    )
    assert "sum 14" in text and "job ['0', '1']" in text, text
    for owner in "", "outer/":
        for name, end in (
            ("kill", "killed by SIGKILL"),
            ("exit", "with code 3"),
            ("crash", "by SIGSEGV"),
        ):
            assert re.search(rf"(?m)(^|, ){owner}{name} \(pid \d+\) .*{end}", text), text
    assert re.search(
        r"idle/exit .* code 3.*rank 0 \(pid \d+\) was killed by SIGKILL", text, re.DOTALL
    )
    assert re.search(r"late/kill \(pid \d+\) was killed by SIGKILL", text), text
    assert "fine (pid" not in text and "code 0" not in text
    assert (
        "no subreaper, so each template gives only one worker"
        in xspawn("doctor", prefix=gvisor, timeout=GVISORS_SECONDS).stdout
    )


@pytest.fixture
def small():
    """Commands with this prefix have 64 MB of shared memory."""
    small = (
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"',
        "sh",
    )
    if subprocess.run([*small, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to mount")
    return small


def test_full_shared_memory_is_named(xspawn, small):
    fill = "import multiprocessing as mp\n!cat /dev/zero >/dev/shm/all 2>/dev/null"
    pool = "with mp.Pool(1) as pool: print(pool.map(abs, [-4]))"
    for cell in "mp.Queue()", pool:
        text = run_cells(xspawn, fill, cell, prefix=small)
        assert "[4]" in text or re.search("xspawn: .*/dev/shm", text), text


def test_large_values_with_64_mb_of_shared_memory(xspawn, small):
    cell = """import multiprocessing as mp, numpy
parts = [numpy.full(5_000_000, n) for n in range(4)]
with mp.Pool(2) as pool: print(pool.map(lambda n: int(parts[n].sum()), range(4)))"""
    assert run_cells(xspawn, cell, prefix=small) == "[0, 5000000, 10000000, 15000000]\n"
    wait_until(lambda: not xspawn.processes())
