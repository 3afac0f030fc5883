"""What each system does in a way of its own. ./dev portable and ./dev windows run these too."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import xspawn as package
from harness import wait_until


def test_packets_of_any_size_with_many_readers_and_writers(notebook):
    notebook.run("""
        sizes = [0, 1, *range(900, 1100, 7), *range(65_300, 65_600, 23), 3_000_000] * 2
        with mp.Pool(3, maxtasksperchild=40) as pool:
            data = [os.urandom(size) for size in sizes]
            assert pool.map(lambda part: part[::-1], data, chunksize=1) == [part[::-1] for part in data]
        assert xspawn.launch(lambda: data[-1], nprocs=1) == data[-1:]
    """)


def test_a_map_outlasts_a_crash_and_a_timeout_and_resumes(notebook):
    notebook.run("""
        def work(n):
            if n in (3, 5) and not os.path.exists("mended"):
                os._exit(1) if n == 3 else time.sleep(600)
            return n, "OMP_NUM_THREADS" in os.environ
        name = f"everywhere-{os.getpid()}"
        job = xspawn.map(work, range(300), workers=2, timeout=1, name=name, wait=False)
        while not job.done(): time.sleep(0.01)
        assert {n: type(e) for n, e in job.errors.items()} == {3: xspawn.WorkerLost, 5: TimeoutError}
        open("mended", "w").close()
    """)
    out = notebook.run(
        "assert xspawn.map(work, range(300), name=name) == [(n, True) for n in range(300)]"
    )
    assert "reused 298 of 300" in out.text
    notebook.run("for job in xspawn.jobs(name): job._folder.remove()")


def test_shared_objects_reach_a_live_pool_and_its_replacements(notebook):
    notebook.run("""
        import numpy
        from multiprocessing import shared_memory
        pool = mp.Pool(1, maxtasksperchild=2); pool.apply(int)
        lock, queue, (mine, theirs), raw = mp.Lock(), mp.Queue(), mp.Pipe(), mp.RawArray("d", 20_000)
        block = shared_memory.SharedMemory(create=True, size=200_000)
        over_raw, over_block = numpy.frombuffer(raw), numpy.ndarray(8, "u1", block.buf, 70_000)
        def use(number):
            with lock:
                queue.put(number); theirs.send(-number)
                over_raw[-1] += 1; over_block[1] += 2
        pool.map(use, [1, 2], chunksize=1)
        assert (sorted([queue.get(), queue.get()]), mine.recv(), mine.recv()) == ([1, 2], -1, -2)
        assert (raw[-1], block.buf[70_001]) == (2, 4)
        pool.terminate(); block.unlink()
    """)


def test_open_files_and_a_long_chain_go(notebook):
    notebook.run("""
        open("größe 1.txt", "wb").write(b"one\\r\\ntwo\\r\\n")
        file = open("größe 1.txt"); file.readline()
        chain = None
        for number in range(50_000): chain = [chain]
        def depth():
            link, count = chain, 0
            while link: link, count = link[0], count + 1
            return count, file.readline()
        assert in_worker(depth) == (50_000, "two\\n")
        file.close()
    """)


def test_a_crash_names_its_line_and_the_pool_goes_on(notebook):
    out = notebook.attempt("""
        import faulthandler
        def crash(): faulthandler._sigsegv()
        with mp.Pool(1) as pool:
            try: pool.apply(crash)
            finally: print("then", pool.apply(abs, [-4]))
    """)
    assert out.error == "WorkerLost" and "then 4" in out.text
    assert re.search(r"(?s)worker 1 \(pid \d+\) .*Cell In\[\d+\], line 2, in crash", out.text)


WAITS = {
    "join": "(child := mp.Process(target=wait)).start(); child.join()",
    "future": "with ProcessPoolExecutor(1) as executor: executor.submit(wait).result()",
    "queue": "(child := mp.Process(target=wait)).start(); mp.Queue().get()",
    "launch": "xspawn.launch(wait, nprocs=1)",
}


def test_the_stop_button_ends_each_sort_of_wait(notebook):
    notebook.run("def wait():\n    print('waiting'); time.sleep(600)")
    for code in WAITS.values():
        out = notebook.interrupt_when(code, lambda out: "waiting\n" in out.streams)
        assert out.error == "KeyboardInterrupt" and "line 2, in wait" in out.text, out.text
        wait_until(lambda: not notebook.value("len(mp.active_children())"))


def test_a_workers_breakpoint_opens_in_the_cell(notebook):
    out = notebook.start(
        "def look(answer=42):\n    breakpoint()\n    return 1\nin_worker(look)", allow_stdin=True
    )
    for typed in "p answer * 2", "continue":
        assert "Pdb" in notebook.prompt()
        notebook.client.input(typed)
    assert "84" in notebook.finish(out).text and out.error is None


def test_a_run_in_the_background_and_persistent_ranks(notebook):
    out = notebook.run("""
        def work():
            xspawn.report(loss=1.5); print("at work")
            while not xspawn.stopping(): time.sleep(0.01)
            return 7
        run = xspawn.launch(work, nprocs=1, wait=False, grace=30)
    """)
    notebook.pump_until(lambda: "at work" in out.text)
    notebook.run("run.stop(); assert (run.result(), run.metrics[0]['loss']) == ([7], 1.5)")
    notebook.run("%ranks start 2")
    notebook.run("%%ranks\nown = int(os.environ['RANK']) + 5")
    assert notebook.value("list(xspawn.ranks['own'])") == [5, 6]
    notebook.run("%ranks stop")


@pytest.mark.parametrize("is_killed", [True, False])
def test_nothing_outlives_the_kernel(start_kernel, tmp_path, is_killed):
    (temporary := tmp_path / "tmp").mkdir()
    kernel = start_kernel(env=dict.fromkeys(["TMPDIR", "TMP"], str(temporary)))
    kernel.run("""
        import subprocess
        block = bytearray(5_000_000)
        def stay(queue):
            child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
            queue.put([os.getpid(), child.pid, len(block)]); time.sleep(600)
        mp.Process(target=stay, args=[queue := mp.Queue()]).start()
        pids = queue.get()[:2]
    """)
    family = [psutil.Process(pid) for pid in kernel.value("pids")]
    assert list(temporary.glob("xspawn-*/*"))
    kernel.run("pool = mp.Pool(1); pool.apply(int)")
    if is_killed:
        psutil.Process(kernel.value("os.getpid()")).kill()
    else:
        kernel.client.shutdown()
    wait_until(lambda: not kernel.processes() and not list(temporary.glob("xspawn-*")))
    assert not {*family} & {*kernel.processes()}


@pytest.mark.parametrize("damage", ["_core", "xspawn-guardian"])
def test_without_the_native_part_the_notebook_goes_on_and_says_so(start_kernel, tmp_path, damage):
    copy = shutil.copytree(
        Path(package.__file__).parent, tmp_path / "broken/xspawn", copy_function=shutil.copy
    )
    for file in copy.glob(f"{damage}*"):
        file.write_bytes(b"blocked")
    kernel = start_kernel(prelude="", env={"PYTHONPATH": str(copy.parent)})
    out = kernel.run(
        "import multiprocessing as mp\nwith mp.Pool(1) as pool: print(pool.map(abs, [-2]))"
    )
    texts = "".join(each.text for each in kernel.outputs.values()) + kernel.run("1").text
    assert "[2]" in out.text and texts.count("goes on with Python's own multiprocessing") == 1


def test_odd_paths_line_ends_and_code_pages(start_kernel, tmp_path):
    (temporary := tmp_path / "Zoë 临时 (1)").mkdir()
    kernel = start_kernel(env=dict.fromkeys(["TMPDIR", "TMP"], str(temporary)))
    kernel.run("""
        os.mkdir("мой проект"); os.chdir("мой проект")
        open("helper.py", "wb").write("def divide(n):\\r\\n    return 1 / n  # größer\\r\\n".encode())
        os.environ["NAME"] = "Zoë 李"
        import faulthandler, helper
    """)
    kernel.run(
        "def work(n=1):\r\n    print(os.environ['NAME'], helper.divide(n))\r\n    return os.getcwd()\r\n"
    )
    out = kernel.run("assert in_worker(work) == os.getcwd()")
    assert out.streams == "Zoë 李 1.0\n"
    text = kernel.attempt("in_worker(work, 0)").text
    assert re.search(r"(?s)In\[2\], line 2, in work.*мой проект.helper.py:2.*# größer\n", text), (
        text
    )
    assert "\r" not in text and "task_loop" not in text
    assert (
        "line 1, in <lambda>" in kernel.attempt("in_worker(lambda: faulthandler._sigsegv())").text
    )
    assert "work" in kernel.run("xspawn.explain(work)").text
    kernel.run(
        "module = xspawn.extract(work, to='gehalten ä'); script = xspawn.export(work, 'ausgeführt.py', check=True)"
    )
    folder, root, name = kernel.value("os.getcwd(), str(module.root), module.name")
    variables = {**os.environ, "NAME": "Zoë 李", "PYTHONPATH": root, "PYTHONIOENCODING": "utf-8"}
    for words in ["ausgeführt.py"], ["-m", name]:
        done = subprocess.run(
            [sys.executable, *words], cwd=folder, env=variables, capture_output=True
        )
        assert done.stdout.startswith("Zoë 李 1.0".encode()), done.stderr
