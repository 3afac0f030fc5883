"""A class on one host: all seats do a lab at once, most as Unix users of their own.

SEATS (30) and LAB (1) choose the size of the class and its lab.
"""

import contextlib
import json
import os
import pwd
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter, defaultdict
from pathlib import Path

import nbformat
import psutil
import pytest
from jupyter_client.manager import KernelManager

from harness import Kernel, Output
from product.test_labs import HELPERS, LABS, add_solutions

SEATS = int(os.environ.get("SEATS", "30"))
LAB = LABS[int(os.environ.get("LAB", "1")) - 1]
FIRST_UID = 61000
PATIENCE = 120 + 60 * SEATS
# LLVM's OpenMP leaves the first when its process is killed; the second is torch's cache.
LEFT_BY_LIBRARIES = ("__KMP_REGISTERED_LIB_", "torchinductor_")

# Leaves one of each thing that a seat can own: stored values, a log, a job, semaphores and sockets.
AT_WORK = """
import multiprocessing as mp, numpy, xspawn
marks = numpy.ones(1_000_000)
pool, manager = mp.Pool(1), mp.Manager()
pool.apply(lambda: print("my marks add up to", marks.sum()))
xspawn.attach(xspawn.launch(lambda: print("my essay"), nprocs=1, detach=True))
"""

TRY_TO_OPEN = """
import errno, json, os, socket, sys
def outcome(path, socket_type):
    try:
        if socket_type:
            with socket.socket(socket.AF_UNIX, socket_type) as client:
                client.connect(path.replace("@", "\\0", 1) if path[0] == "@" else path)
        else:
            os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    except OSError as error:
        return errno.errorcode[error.errno]
    return "opened"
json.dump({path: outcome(path, kind) for path, kind in json.load(sys.stdin).items()}, sys.stdout)
"""


def as_user(uid):
    # The usual umask, and open homes below: whatever is private is so because xspawn made it so.
    return {"user": uid, "group": uid, "extra_groups": [], "umask": 0o022}


class Seat(Kernel):
    """A kernel of another user, on Unix sockets as docs/guides/teaching.md advises. It starts unawaited."""

    def __init__(self, folder, uid):
        self.folder, self.uid, self.mark = folder, uid, uuid.uuid4().hex
        self.outputs = defaultdict(Output)
        folder.mkdir()
        folder.chmod(0o755)
        runtime = folder / "runtime"
        runtime.mkdir(0o700)  # As Jupyter makes it.
        for helper in HELPERS:
            shutil.copy(helper, folder)
        self.manager = KernelManager(
            kernel_name="xspawn", transport="ipc", connection_file=str(runtime / "kernel.json")
        )
        self.manager.write_connection_file()
        for path in folder, runtime, runtime / "kernel.json":
            os.chown(path, uid, uid)
        variables = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "USER": f"student{uid}",
            "JUPYTER_CONFIG_PATH": str(folder.parent),
            "TEST_MARK": self.mark,
        }
        self.manager.start_kernel(cwd=str(folder), env=variables, **as_user(uid))
        self.pid = self.manager.provisioner.pid
        self.client = self.manager.client()
        self.client.start_channels()


@pytest.fixture(scope="module")
def seats():
    assert os.geteuid() == 0, "only root can start kernels as other users"
    # Every third seat is on one shared account.
    uids = [FIRST_UID + (number if number % 3 else 0) for number in range(SEATS)]
    assert not {account.pw_uid for account in pwd.getpwall()} & set(uids), "these uids are taken"
    try:
        subprocess.run([sys.executable, "-c", ""], cwd="/", check=True, **as_user(FIRST_UID))
    except PermissionError:
        pytest.fail(f"other users cannot read {sys.prefix}; set XSPAWN_DEV_DIR to an open folder")
    started = []
    with tempfile.TemporaryDirectory(prefix="class-") as room:
        os.chmod(room, 0o755)
        Path(room, "xspawn.json").write_text(json.dumps({"max_workers": 8, "threads": 1}))
        try:
            for number, uid in enumerate(uids):
                started.append(Seat(Path(room, f"seat{number}"), uid))
            for seat in started:
                seat.client.wait_for_ready(timeout=PATIENCE)
            yield started
        finally:
            left = [seat.close() for seat in started]
            files = scratch_of(set(uids))
            for path in files:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert left == [[]] * SEATS, "processes outlived their kernels"
    assert [path for path in files if not path.name.startswith(LEFT_BY_LIBRARIES)] == []


def memory_of(seats):
    """Each seat's proportional set size in MiB, which counts a shared page once in all."""
    sizes = Counter()
    marks = [seat.mark for seat in seats]
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.uids().real >= FIRST_UID:
                sizes[process.environ().get("TEST_MARK")] += process.memory_full_info().pss
    return [sizes[mark] / 2**20 for mark in marks]


def scratch_of(uids):
    found = []
    for path in [*Path("/tmp").iterdir(), *Path("/dev/shm").iterdir()]:
        with contextlib.suppress(FileNotFoundError):
            if path.lstat().st_uid in uids:
                found.append(path)
    return found


def belongings_of(uid, seats):
    """A user's files (0) and listening sockets (their type), by path."""
    own = [seat for seat in seats if seat.uid == uid]
    roots = [*scratch_of({uid}), *(seat.folder / ".local/state/xspawn/jobs" for seat in own)]
    paths = [path for root in roots for path in (root, *root.rglob("*"))]
    found = {str(path): 0 for path in paths if path.is_file()}
    for process in (process for seat in own for process in seat.processes()):
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in process.net_connections("all"):
                assert each.family == socket.AF_UNIX, f"any user can reach {each}"
                if each.laddr:
                    found[each.laddr] = int(each.type)
    return found


def try_to_open(uid, things):
    command = [sys.executable, "-I", "-S", "-c", TRY_TO_OPEN]
    options = {"input": json.dumps(things), "text": True, "cwd": "/", "timeout": PATIENCE}
    return json.loads(subprocess.check_output(command, **options, **as_user(uid)))


def test_all_seats_do_the_lab_at_once(seats):
    cells = nbformat.read(LAB, as_version=4).cells
    add_solutions(cells)
    cells = [cell for cell in cells if cell.cell_type == "code"]
    samples, started = [memory_of(seats)], time.monotonic()
    runs = [[seat.start(cell.source) for cell in cells] for seat in seats]
    while not all(run[-1].idle for run in runs):
        assert time.monotonic() - started < PATIENCE, "the class has not finished"
        time.sleep(0.1)
        samples.append(memory_of(seats))
        for seat in seats:
            while seat.pump(0):
                pass
            assert seat.manager.is_alive(), f"the kernel of {seat.folder.name} died"
    seconds, after = time.monotonic() - started, memory_of(seats)

    for run in runs:
        for cell, out in zip(cells, run, strict=True):
            tags = cell.metadata.get("tags", ())
            assert bool(out.error) == ("raises-exception" in tags), out.text
            assert ("Correct." in out.streams) == ("answered" in tags), out.text

    print(f"\n{LAB.name}, {SEATS} seats, {len({seat.uid for seat in seats})} users")
    print(f"{seconds:.0f} s on {os.cpu_count()} cores, {len(samples)} samples")
    peaks = list(map(max, zip(*samples, strict=True)))
    for name, sizes in ("idle, new", samples[0]), ("peak", peaks), ("idle, afterwards", after):
        print(f"{name}: {statistics.median(sizes):.0f} MiB a seat (most: {max(sizes):.0f})")
    print(f"the whole class at its peak: {max(map(sum, samples)):.0f} MiB")


def test_the_instructors_limit_holds_at_each_seat(seats):
    for seat in seats:
        shown = seat.run("%xspawn config", within=PATIENCE).text
        assert shown.count(str(seat.folder.parent / "xspawn.json")) == 2, shown
        refused = seat.attempt("import xspawn; xspawn.launch(print, nprocs=9)", within=PATIENCE)
        assert "max_workers" in refused.text


def test_no_user_can_open_anothers_files_or_sockets(seats):
    for seat, out in [(seat, seat.start(AT_WORK)) for seat in seats]:
        assert seat.finish(out, PATIENCE).error is None, out.text
    owned = {uid: belongings_of(uid, seats) for uid in {seat.uid for seat in seats}}
    assert len(owned) > 1, "this needs two seats or more"
    for uid, own in owned.items():
        for part in "/dev/shm/xspawn-", "/cell-", "/jobs/", "/kernel-ipc", "/listener-":
            assert any(part in path for path in own), f"no {part} among {list(own)}"
        others = {
            path: kind for other in owned.keys() - {uid} for path, kind in owned[other].items()
        }
        outcomes = try_to_open(uid, own | others)
        assert {path: outcomes[path] for path in own if outcomes[path] != "opened"} == {}
        assert {path: outcomes[path] for path in others if outcomes[path] != "EACCES"} == {}
    kinds = [kind for own in owned.values() for kind in own.values()]
    print(
        f"\n{kinds.count(0)} files and {len(kinds) - kinds.count(0)} sockets open for their owners alone"
    )
