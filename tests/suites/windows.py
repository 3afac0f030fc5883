"""What only Windows has, and the counterparts of the cases that make POSIX calls."""

import json
import locale
import os
import re
import subprocess
import sys
from pathlib import Path
from venv import create

import psutil

from harness import wait_until


def test_a_crash_has_its_code_and_line_and_a_handled_one_is_no_failure(notebook):
    out = notebook.run("""
        import ctypes, faulthandler
        def crash(): faulthandler._read_null()
        def survive():
            try: ctypes.string_at(8)
            except OSError: pass
        assert run_process(survive) == 0 and run_process(crash) == 0xC0000005
    """)
    assert re.search(
        r"(?s)crashed with an access violation \(0xC0000005\).*line 2, in crash", out.text
    )
    assert out.text.count("(pid") == 1


def test_a_killed_worker_fails_its_call_and_exit_codes_are_the_librarys(notebook):
    out = notebook.attempt("in_worker(lambda: os.kill(os.getpid(), 9))")
    assert out.error == "WorkerLost" and "exited with code 9" in out.text
    out = notebook.run("""
        (child := mp.Process(target=time.sleep, args=[60])).start(); child.terminate(); child.join()
        assert child.exitcode == -signal.SIGTERM and run_process(sys.exit, -1) == 2**32 - 1
    """)
    assert "exited with code 255" in out.text and out.text.count("(pid") == 1


def test_every_kind_of_write_arrives(notebook):
    out = notebook.run("""
        import ctypes, subprocess
        def talk():
            print("python"); print("stderr", file=sys.stderr); os.write(1, b"raw \\xff\\n")
            ctypes.CDLL("ucrtbase").puts(b"native")
            subprocess.run("echo shell", shell=True); subprocess.run([sys.executable, "-c", "print('grandchild')"])
            print("no newline", end="")
        run_process(talk);
    """)
    assert sorted(out.streams.split("\n")) == [
        "grandchild",
        "native",
        "no newline",
        "python",
        "raw \ufffd",
        "shell",
        "stderr",
    ]


def test_the_stop_button_ends_a_workers_own_subprocess(notebook):
    out = notebook.interrupt_when(
        """
        import subprocess
        run_process(subprocess.run, [sys.executable, "-uc", "import os, time; print(os.getpid(), 'is here'); time.sleep(600)"])
        """,
        lambda out: "is here\n" in out.streams,
    )
    wait_until(lambda: not psutil.pid_exists(int(out.streams.split()[0])))


def test_a_value_that_a_worker_maps_is_removed_later(notebook):
    notebook.run(
        "import numpy; big = numpy.ones(2_000_000); pool = mp.Pool(1); pool.apply(lambda: big.sum())"
    )
    folder = Path(notebook.value("xspawn._base.roles.current.workspace['folder']"))
    large = lambda: [file for file in folder.glob("value-*") if file.stat().st_size == 16_000_000]
    assert len(large()) == 1
    notebook.run("big = 1; pool.apply(lambda: big); pool.terminate()")
    notebook.run("in_worker(int)")
    assert large() == []


def test_another_drive(start_kernel, tmp_path):
    home = Path(sys.prefix).drive
    assert tmp_path.drive != home, "the notebook is to be on another drive than Python"
    kernel = start_kernel()
    kernel.run(f"os.chdir({home + os.sep!r})")
    assert kernel.value("in_worker(os.getcwd)") == home + os.sep
    kernel.run(
        f"def one(): return 1\nassert xspawn.export(one, {str(tmp_path / 'one.py')!r}).exists()"
    )


def test_workers_of_a_virtual_environment(start_kernel, tmp_path, monkeypatch):
    venv = tmp_path / "my venv"
    monkeypatch.delattr("_winapi.CopyFile2")  # Wine lacks it.
    create(venv, system_site_packages=True)
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "data"))
    subprocess.run(
        [venv / "Scripts/python.exe", "-m", "xspawn", "register", "--name", "own"], check=True
    )
    kernel = start_kernel(name="own")
    kernel.await_template()
    for _ in range(2):
        kernel.run("""
            pool = mp.Pool(3)
            found = pool.apply(lambda: (sys.prefix, os.getpid(), os.getppid(), "__PYVENV_LAUNCHER__" in os.environ))
            assert found[1] in [each.pid for each in mp.active_children()]; pool.terminate()
        """)
        assert kernel.value("found[0], found[2] == os.getpid(), found[3]") == (
            str(venv),
            True,
            False,
        )


def test_the_command_takes_names_and_prints_text_outside_the_code_page(xspawn):
    assert locale.getencoding() == "cp1252" and not os.environ.get("PYTHONUTF8")
    cell = {
        "cell_type": "code",
        "metadata": {},
        "source": "import sys\r\nprint(sys.argv[1:], '李')",
    }
    name = xspawn.write("тетрадь 1.ipynb", json.dumps({"cells": [cell]}, indent=1))
    assert xspawn("run", name, "--", 'a "β" \\').stdout == "['a \"β\" \\\\'] 李\n"
    assert "нет.ipynb" in xspawn("run", "нет.ipynb", code=1).stderr


def test_no_request_is_lost_in_a_quick_series(kernel):
    """ipykernel 7.2 by itself soon stops answering."""
    for _ in range(2000):
        kernel.run("", silent=True, within=30)
