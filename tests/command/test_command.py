"""xspawn run and xspawn doctor."""

import json
import os
import pty
import re
import signal
import subprocess
import sys

import nbformat
import pytest


def notebook_of(*sources, **metadata):
    cells = [
        {"cell_type": "code", "source": source, "metadata": {}, "outputs": []} for source in sources
    ]
    return json.dumps({"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 4})


def test_a_notebook_runs_in_its_folder_and_its_copy_is_saved(xspawn):
    (xspawn.folder / "übung 1").mkdir()
    cells = [
        "import multiprocessing as mp, os, sys\nprint(os.path.basename(os.getcwd()), sys.argv[1:])",
        "",
        "%%time\nwith mp.Pool(2) as pool:\n    pool.map(lambda n: print('square', n * n), [3])",
        "handle = display('early', display_id=True)",
        "handle.update('late')\n6 * 7",
    ]
    name = xspawn.write(
        "übung 1/a b.ipynb", notebook_of(*cells, kernelspec={"name": "other", "display_name": "x"})
    )
    out = xspawn("run", name, "--output", "done.ipynb", "--", "--flag").stdout
    assert re.search(r"übung 1 \['--flag'\].*square 9.*42", out, re.DOTALL)
    saved = nbformat.read(xspawn.folder / "done.ipynb", 4)
    nbformat.validate(saved)
    assert [cell.execution_count for cell in saved.cells] == [1, None, 2, 3, 4]
    assert "square 9" in saved.cells[2].outputs[0].text
    assert [cell.outputs[0].data["text/plain"] for cell in saved.cells[3:]] == ["'late'", "42"]


@pytest.mark.cross_section
@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("1 / 0", "cell 2 of a.ipynb failed"),
        ("import ctypes; ctypes.string_at(0)", "killed by SIGSEGV"),
    ],
)
def test_a_failing_cell_ends_the_run_and_what_ran_is_saved(xspawn, source, message):
    xspawn.write("a.ipynb", notebook_of("print('first')", source, "print('never')"))
    done = xspawn("run", "a.ipynb", "-o", "a.ipynb", code=1)
    assert done.stdout == "first\n"
    assert message in done.stderr
    assert "\x1b" not in done.stderr
    assert nbformat.read(xspawn.folder / "a.ipynb", 4).cells[0].outputs[0].text == "first\n"


def test_a_failing_cell_is_named_by_the_number_in_its_traceback(xspawn):
    book = json.loads(notebook_of("pass", "", "1 / 0"))
    book["cells"].insert(0, {"cell_type": "markdown", "metadata": {}, "source": "# Title"})
    said = xspawn("run", xspawn.write("a.ipynb", json.dumps(book)), code=1).stderr
    assert "Cell In[2]" in said and "cell 2 of a.ipynb failed" in said


def test_a_saved_notebook_keeps_large_integers(xspawn):
    data = {"list": [2**70 + 1, -(10**400), 2**63, 1e300, True], "text": f'\\" {2**70}\\'}
    book = notebook_of(f"display({{'application/json': {data}}}, raw=True)", seed=2**100 + 1)
    xspawn("run", xspawn.write("a.ipynb", book), "-o", "a.ipynb")
    saved = json.loads((xspawn.folder / "a.ipynb").read_text())
    assert repr(saved["cells"][0]["outputs"][0]["data"]["application/json"]) == repr(data)
    assert saved["metadata"]["seed"] == 2**100 + 1


ENTRY = notebook_of(
    "import os\nprint('cells ran')",
    "def train(word):\n    print(word, os.environ['RANK'], os.environ.get('EXTRA'))\n    return int(os.environ['RANK']) + 5",
)


def test_an_entry_is_launched_after_the_cells_have_run_once(xspawn):
    xspawn.write("a.ipynb", ENTRY)
    out = xspawn(
        "run", "a.ipynb", "--entry", "train", "--nprocs", 2, "--env", "EXTRA=x=y", 'it\'s "é"'
    ).stdout
    assert out.count("cells ran") == 1
    assert all(text in out for text in ('it\'s "é" 0 x=y', 'it\'s "é" 1 x=y', "[5, 6]"))
    assert "NameError" in xspawn("run", "--entry", "trian", "a.ipynb", code=1).stderr


def test_a_notebook_detaches_whole_or_from_its_entry(xspawn):
    xspawn.write("a.ipynb", ENTRY)
    whole = xspawn.detach("a.ipynb", "--output", "done.ipynb")
    entry = xspawn.detach("--entry", "train", "--nprocs", 2, "a.ipynb", "word")
    assert xspawn("logs", "-f", whole).stdout == "cells ran\n"
    assert (xspawn.folder / "done.ipynb").exists()
    assert "[rank 1] word 1" in xspawn("logs", "-f", entry).stdout


@pytest.mark.slow
def test_a_script_runs_as_ranks_with_its_own_arguments(xspawn):
    xspawn.write("helper.py", "WORD = 'helped'")
    xspawn.write(
        "train.py",
        """
        import multiprocessing as mp, sys, helper, torch, torch.distributed as dist
        def child(): print("child of", __name__)
        if __name__ == "__main__":
            dist.init_process_group("gloo")
            value = torch.tensor([dist.get_rank() + 1])
            dist.all_reduce(value)
            print(value.item(), helper.WORD, sys.argv[1:])
            mp.get_context("spawn").Process(target=child).start()
            sys.exit(0)
    """,
    )
    out = xspawn("run", "--nprocs", 2, "train.py", "--nprocs", "9", "--", "-h").stdout
    for rank in (0, 1):
        assert f"[rank {rank}] 3 helped ['--nprocs', '9', '--', '-h']\n" in out
        assert f"[rank {rank}] child of __mp_main__\n" in out
    assert xspawn.jobs() == []


@pytest.mark.parametrize(
    ("fault", "code", "report"),
    [
        ("1 / 0", 1, r"rank 1 .* failed.*fail.py:3, in <module>.*ZeroDivisionError"),
        ("sys.exit(5)", 5, "rank 1 .* exited with code 5"),
        ("sys.exit('no data')", 1, "no data.*rank 1 .* exited with code 1"),
        ("ctypes.string_at(0)", 139, r"rank 1 .* killed by SIGSEGV.*fail.py:3"),
    ],
)
def test_a_scripts_failure_is_reported_and_is_the_exit_code(xspawn, fault, code, report):
    xspawn.write(
        "fail.py",
        f"import ctypes, os, sys, time\nif os.environ['RANK'] == '0': time.sleep(600)\n{fault}",
    )
    assert re.search(report, xspawn("run", "-n", 2, "fail.py", code=code).stderr, re.DOTALL)


def test_timeouts_restarts_hangs_and_modules(xspawn):
    xspawn.write(
        "again.py",
        "import os\nassert os.environ['TORCHELASTIC_RESTART_COUNT'] == '1'\nprint(__name__)",
    )
    done = xspawn("run", "--max-restarts", 1, "-m", "again")
    assert (done.stdout, done.stderr.count("restarting the ranks (1 of 1)")) == ("__main__\n", 1)
    xspawn.write("wait.py", "import time\ntime.sleep(600)")
    assert "had not finished after 1 s" in xspawn("run", "--timeout", 1, "wait.py", code=124).stderr
    job = xspawn.detach("-n", 2, "wait.py", env={**os.environ, "XSPAWN_HANG_AFTER": "1"})
    xspawn.await_log(job, f"ranks 0, 1 at {xspawn.folder}/wait.py:2. Nothing has been stopped.")


@pytest.mark.parametrize("file", ["wait.py", "wait.ipynb"])
def test_control_c_ends_the_run(xspawn, file):
    code = "import time\nprint('up', flush=True)\ntime.sleep(600)"
    xspawn.write(file, notebook_of(code, "print('never')") if file.endswith("nb") else code)
    with subprocess.Popen(
        ["xspawn", "run", file], cwd=xspawn.folder, stdout=subprocess.PIPE
    ) as running:
        assert running.stdout.readline() == b"up\n"
        running.send_signal(signal.SIGINT)
        assert running.stdout.read() == b""
    assert running.returncode == 130


@pytest.mark.parametrize("no_colour", ["", "1"])
def test_a_terminal_gets_colours_unless_it_declines(xspawn, no_colour):
    xspawn.write("fail.py", "1 / 0")
    shown = bytearray()
    terminal, far = pty.openpty()
    subprocess.run(
        ["xspawn", "run", "fail.py"],
        cwd=xspawn.folder,
        stderr=far,
        env={**os.environ, "NO_COLOR": no_colour},
    )
    while b"division by zero" not in shown:
        shown += os.read(terminal, 4096)
    os.close(terminal)
    os.close(far)
    assert (b"\x1b[1m" in shown) == (not no_colour)


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ("run", 2, "run needs a notebook"),
        ("run --nprocs 0 a.py", 2, "--nprocs must be a positive number"),
        ("run --engine ray a.py", 2, "ray not in"),
        ("run --nprocs 2 a.ipynb", 2, "--entry FN"),
        ("run a.ipynb --outptu b", 2, "--outptu"),
        ("run a.ipynb --output no/such.ipynb", 2, "a folder that exists"),
        ("run --entry f a.py", 2, "are for notebooks"),
        ("run missing.py", 1, "missing.py does not exist"),
        ("run missing.ipynb", 1, "missing.ipynb cannot be read"),
        ("run huge.ipynb", 1, "the limit is 256 MiB"),
        ("run --detach -- no-such-command", 1, "cannot find the command"),
        ("wait", 2, "ID is required"),
        ("frobnicate", 2, "frobnicate"),
    ],
)
def test_mistakes_are_named(xspawn, words, code, message):
    xspawn.write("a.py", "")
    xspawn.write("a.ipynb", notebook_of())
    with open(xspawn.folder / "huge.ipynb", "wb") as sparse:
        sparse.truncate(1 << 32)
    assert message in xspawn(*words.split(), code=code).stderr
    assert xspawn.jobs() == []


@pytest.mark.slow
def test_the_doctor_names_each_problem_with_its_cure(xspawn, fake_cuda):
    out = xspawn("doctor", env={**os.environ, **fake_cuda}).stdout
    for line in (
        "ok +environment",
        "ok +kernelspec",
        "shared memory",
        "limits",
        "3 CUDA devices",
        "ok +engine mpi",
        "note +engine mindspore",
        "pass +a crash is explained .*SIGSEGV",
        "pass +the stop button",
        r"pass +workers start from a template .* \d+ ms\n",
        "ok +self-test",
    ):
        assert re.search(line, out), out
    spec = xspawn.folder / "kernels/xspawn"
    spec.mkdir(parents=True)
    (spec / "kernel.json").write_text(
        json.dumps({"argv": ["/gone/xspawn-kernel"], "display_name": "x"})
    )
    broken = {
        "JUPYTER_PATH": str(xspawn.folder),
        "XSPAWN_WARM": "maybe",
        "XSPAWN_STATE_DIR": "/proc/none",
    }
    out = xspawn("doctor", env={**os.environ, **broken}, code=1).stdout
    for line in (
        "problem +kernelspec .*xspawn register",
        "problem +configuration +XSPAWN_WARM",
        "problem +job folders .*XSPAWN_STATE_DIR",
    ):
        assert re.search(line, out), out


def test_plain_torchrun_runs_an_extracted_folder(notebook):
    notebook.run("""
        SCALE = 7
        class Saved: pass
        def train(word):
            import pickle, torch, torch.distributed as dist
            dist.init_process_group("gloo")
            value = torch.tensor([SCALE])
            dist.all_reduce(value)
            dist.destroy_process_group()  # Else gloo's thread can hang the interpreter's exit.
            os.write(1, f"{word} {value.item()} {type(pickle.loads(pickle.dumps(Saved()))) is Saved}\\n".encode())
        module = xspawn.extract(train, to="kept")
    """)
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    done = subprocess.run(
        [*command, "-m", notebook.value("module.name"), "sum"],
        cwd=notebook.folder / "kept",
        capture_output=True,
        text=True,
    )
    assert done.stdout.count("sum 14 True\n") == 2, done.stderr
