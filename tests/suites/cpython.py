"""cpython.py FOLDER [WORD...]: CPython's spawn tests in a plain interpreter and in the kernel.

Passes if the tests whose outcomes differ are just those that docs/differences.md names.
"""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cpython_runner import END, read
from harness import Kernel

HERE = Path(__file__).resolve().parent
DEBIANS_TESTS = Path("/usr/lib/python3.11/test")
MOST_SECONDS_FOR_A_TEST = 150


def follow(journal, is_running):
    """Wait until the run has ended, or is stuck."""
    started = time.time()
    while is_running():
        if time.time() - max(started, journal.stat().st_mtime) > MOST_SECONDS_FOR_A_TEST:
            return


def in_interpreter(folder, variables, words):
    command = [sys.executable, "-m", "cpython_runner", folder / "journal", *words]
    with open(folder / "log", "a") as log:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env={**os.environ, **variables},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )

    def is_running():
        time.sleep(0.5)
        return process.poll() is None

    try:
        follow(folder / "journal", is_running)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def in_kernel(folder, variables, words):
    with open(folder / "log", "a") as log, Kernel(folder, env=variables, log=log) as kernel:
        kernel.run("import multiprocessing, cpython_runner")
        out = kernel.start(f"cpython_runner.run({str(folder / 'journal')!r}, {words!r})")
        follow(
            folder / "journal",
            lambda: not out.idle and (kernel.pump(0.5) or kernel.manager.is_alive()),
        )
        log.write(out.text)


def outcomes(run, folder, variables, words):
    """After a hang or a crash, a new process goes on with the next test."""
    folder.mkdir()
    (journal := folder / "journal").touch()
    while END not in (before := read(journal)):
        run(folder, variables, words)
        if read(journal) == before:
            raise RuntimeError(f"no test could be run; see {folder / 'log'}")
    return {name: found for name, found in before.items() if name != END}


def main(folder, words):
    # A shell's background job ignores SIGINT, and the plain interpreter would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    shutil.rmtree(folder, ignore_errors=True)
    # Only the tests come from Debian. The library that they test is this interpreter's.
    (folder / "path").mkdir(parents=True)
    (folder / "path" / "test").symlink_to(DEBIANS_TESTS)
    variables = {"PYTHONPATH": f"{folder / 'path'}{os.pathsep}{HERE}"}
    with ThreadPoolExecutor() as threads:
        runs = [
            threads.submit(outcomes, run, folder / run.__name__, variables, words)
            for run in (in_interpreter, in_kernel)
        ]
    plain, ours = (run.result() for run in runs)
    manual = (HERE.parents[1] / "docs/differences.md").read_text()
    listed = set(re.findall(r"`(\w+\.test\w*)`", manual))
    faults = 0
    for name in sorted({*plain, *ours, *(() if words else listed)}):
        (theirs, why), (own, details) = (run.get(name, ("absent", "")) for run in (plain, ours))
        if theirs != own or name in listed:
            is_deliberate = theirs != own and name in listed and own != "lost"
            faults += not is_deliberate
            print(f"{name}: {theirs} without xspawn, {own} with it")
            if not is_deliberate:
                print(f"docs/differences.md does not agree.\n{details or why}")
    for title, run in (("without xspawn", plain), ("with xspawn", ours)):
        counts = Counter(outcome for outcome, _ in run.values())
        print(f"{title}:", ", ".join(f"{n} {outcome}" for outcome, n in counts.most_common()))
    return 1 if faults or not plain else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
