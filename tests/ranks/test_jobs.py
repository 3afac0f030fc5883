"""Detached jobs."""

import json
import os
import pty
import re
import shutil
import signal
import stat
import subprocess
from pathlib import Path

import psutil
import pytest

from harness import TESTS, having_word, wait_until

GATED = """
import os, pathlib, time, torch, torch.distributed as dist
def train():
    dist.init_process_group("gloo")
    print("waiting")
    while not pathlib.Path("go").exists():
        time.sleep(0.05)
    value = torch.tensor([dist.get_rank() + 20])
    dist.all_reduce(value)
    print("total", value.item())
    return value.item()
"""


def test_a_job_outlives_its_terminal(xspawn):
    xspawn.write("train.py", GATED + "train()")
    terminal, far = pty.openpty()
    shell = subprocess.Popen(
        ["setsid", "--ctty", "bash", "--norc", "-i"],
        stdin=far,
        stdout=far,
        stderr=far,
        cwd=xspawn.folder,
        env={**os.environ, "HISTFILE": os.devnull},
    )
    os.close(far)
    os.write(terminal, b"xspawn logs -f $(xspawn run --detach --nprocs 2 train.py)\n")
    job = wait_until(xspawn.jobs)[0]["id"]
    xspawn.await_log(job, "waiting", 2)
    os.close(terminal)
    assert shell.wait(30) != 0
    (xspawn.folder / "go").touch()
    xspawn("wait", job)
    assert sorted(re.findall(r".*total.*", xspawn("logs", job).stdout)) == [
        "[rank 0] total 41",
        "[rank 1] total 41",
    ]
    assert xspawn("logs", "--rank", 1, job).stdout.endswith("waiting\ntotal 41\n")


@pytest.mark.slow
def test_a_job_outlives_a_killed_kernel_and_another_collects_it(xspawn, start_kernel):
    first = start_kernel()
    first.run(GATED)
    first.run("""
        from dataclasses import dataclass
        @dataclass
        class Score:
            total: int
            def doubled(self): return FACTOR * self.total
        FACTOR = 2
        def scored():
            import matplotlib.pyplot as plt
            plt.plot([1, 2]); plt.show()
            return Score(train())
        job = xspawn.launch(scored, nprocs=2, detach=True)
    """)
    job = first.value("job.id")
    xspawn.await_log(job, "waiting", 2)
    os.killpg(first.pid, signal.SIGKILL)

    second = start_kernel()
    out = second.interrupt_when(
        f"xspawn.attach({job!r})", lambda out: out.streams.count("waiting") == 2
    )
    assert out.error == "KeyboardInterrupt"
    assert xspawn.state(job) == "running"
    (first.folder / "go").touch()
    out = second.run(f"scores = xspawn.attach({job!r})")
    assert "[rank 1] total 41" in out.streams
    assert sum("image/png" in data for data in out.displays) == 2
    assert second.value("[score.doubled() for score in scores]") == [82, 82]
    second.run("@__import__('dataclasses').dataclass\nclass Score: total: int")
    second.run(f"assert type(xspawn.attach({job!r})[0]) is Score")
    assert stat.S_IMODE(Path(xspawn.jobs()[0]["folder"]).stat().st_mode) == 0o700


@pytest.mark.cross_section
def test_a_failure_is_replayed_with_its_cell_and_class(xspawn, kernel):
    kernel.run("""
        class Diverged(Exception): pass
        def fail():
            if os.environ["RANK"] == "1":
                raise Diverged("at step 9")
            time.sleep(600)
        job = xspawn.launch(fail, nprocs=2, detach=True)
    """)
    report = r"rank 1 .* failed.*Cell In\[1\], line 4, in fail.*Diverged: at step 9"
    assert re.search(report, xspawn("wait", kernel.value("job.id"), code=1).stderr, re.DOTALL)
    assert re.search(report, kernel.attempt("xspawn.attach(job.id)").text, re.DOTALL)
    kernel.run("try: xspawn.attach(job)\nexcept Diverged: pass\nelse: assert False")
    assert "there is no job 'zzz'" in kernel.attempt("xspawn.attach('zzz')").text


def test_a_jobs_ranks_keep_the_promise_for_their_workers(xspawn, kernel):
    kernel.run("""
        import logging, numpy as np
        logging.basicConfig(level=logging.INFO, format="log: %(message)s")
        table = np.arange(1_000_000)
        def outer(shift):
            logging.info("in a job")
            with mp.Pool(1) as pool:
                return pool.map(lambda n: int(table[n]) + shift, [1, 2]), table
        job = xspawn.launch(outer, [10], nprocs=1, detach=True)
        table = None
    """)
    assert kernel.run("[(sums, sent)] = xspawn.attach(job)").streams == "log: in a job\n"
    assert kernel.value("sums, int(sent[-1])") == ([11, 12], 999_999)


def test_a_killed_supervisor_shows_as_lost_and_leaves_no_ranks(xspawn, kernel):
    xspawn.write(
        "wait.py",
        "import subprocess, time\nsubprocess.Popen(['setsid', 'sleep', '600'])\nprint('up')\ntime.sleep(600)",
    )
    job = xspawn.detach("--nprocs", 2, "wait.py")
    xspawn.await_log(job, "up", 2)
    having_word("supervise", xspawn.processes())[0].kill()
    wait_until(lambda: xspawn.state(job) == "lost")
    wait_until(lambda: set(xspawn.processes()) == set(kernel.processes()))
    assert "is lost" in xspawn("wait", job, code=125).stderr
    out = kernel.attempt(f"xspawn.attach({job!r})")
    assert (out.error, out.streams.count("up")) == ("WorkerLost", 2)


def test_a_job_that_is_not_detached_ends_with_its_kernel(xspawn, kernel):
    out = kernel.start(
        "xspawn.launch(lambda: (print('up'), time.sleep(600)), nprocs=2, engine='mpi')"
    )
    kernel.pump_until(lambda: out.streams.count("up") == 2)
    psutil.Process(kernel.pid).kill()
    wait_until(lambda: not xspawn.processes() and not xspawn.jobs())


def test_any_command_is_a_job_with_its_exit_code_and_its_words_unchanged(xspawn):
    words = ["two words", "$(touch hacked)", "--detach", "", "é*"]
    xspawn.write("show.sh", 'printf "<%s>" "$@" "${RANK-none}"; echo; echo oops >&2; exit 7')
    assert "chmod +x" in xspawn("run", "--detach", "--", "./show.sh", code=1).stderr
    (xspawn.folder / "show.sh").chmod(0o755)
    job = xspawn.detach("--", "./show.sh", *words)
    assert "exited with code 7" in xspawn("wait", job, code=7).stderr
    assert xspawn("logs", job).stdout.startswith(
        "".join(f"<{word}>" for word in [*words, "none"]) + "\noops\n"
    )
    assert [(each["state"], each["exit_code"]) for each in xspawn.jobs()] == [("failed", 7)]
    assert re.search(rf"{job} +failed \(7\) .* \./show\.sh", xspawn("jobs").stdout)


def test_a_wrappers_background_work_belongs_to_the_job(xspawn):
    job = xspawn.detach(
        "--", "sh", "-c", "(until [ -e go ]; do sleep 0.05; done; echo late) & echo early"
    )
    xspawn.await_log(job, "early")
    assert xspawn.state(job) == "running"
    (xspawn.folder / "go").touch()
    assert xspawn("logs", "-f", job).stdout == "early\nlate\n"


def test_stop_gives_the_work_below_a_wrapper_time_to_save(xspawn):
    work = "trap 'sleep 0.5; echo saved; exit' TERM; echo up; sleep 600 & wait"
    job = xspawn.detach("--", "sh", "-c", 'setsid sh -c "$0" & wait', work)
    xspawn.await_log(job, "up")
    xspawn("stop", job)
    assert xspawn("logs", job).stdout == f"up\nsaved\njob {job} was stopped\n"


def test_stop_and_remove(xspawn):
    ended = xspawn.detach("--", "true")
    job = xspawn.detach(
        "--", "sh", "-c", "trap 'echo saving; exit 0' TERM; echo up; sleep 600 & wait"
    )
    xspawn("wait", ended)
    xspawn.await_log(job, "up")
    assert "is running" in xspawn("rm", job, code=1).stderr
    assert xspawn("rm", "--finished").stdout.split() == [ended]
    xspawn("stop", job[:6])
    xspawn("wait", job, code=143)
    assert "saving" in xspawn("logs", job).stdout
    xspawn("rm", job)
    assert xspawn.jobs() == []
    assert "there is no job" in xspawn("logs", job, code=1).stderr


def test_a_folder_of_a_later_format_is_refused_and_spoils_no_listing(xspawn):
    later, good = xspawn.detach("--", "true"), xspawn.detach("--", "true")
    xspawn("wait", later)
    path = xspawn.folder / "state/jobs" / later / "manifest.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "version": 2}))
    assert "upgrade xspawn" in xspawn("logs", later, code=1).stderr
    assert [each["id"] for each in xspawn.jobs()] == [good]


@pytest.mark.cross_section
@pytest.mark.parametrize("folder", sorted(TESTS.glob("kept/jobs-*")), ids=lambda path: path.name)
def test_jobs_of_released_formats_open_whole(xspawn, kernel, folder):
    shutil.copytree(folder, xspawn.folder / "state/jobs")
    good, bad = (each["id"] for each in xspawn.jobs())
    assert "[rank 1] hello from 1" in xspawn("logs", good).stdout
    assert "ValueError: stored" in xspawn("wait", bad, code=1).stderr
    out = kernel.attempt(
        f"print([(score.rank, score.doubled()) for score in xspawn.attach({good!r})])"
    )
    if kernel.value("sys.version_info[:2]") == (3, 12):
        assert "[(0, 0), (1, 2)]" in out.streams
    else:
        assert "compiled by Python 3.12" in out.text
    assert any(data.get("text/html") == "<b>shown</b>" for data in out.displays)
    assert kernel.attempt(f"xspawn.attach({bad!r})").error == "ValueError"


def test_a_kept_run_with_a_name_and_metrics_opens_whole(xspawn, kernel):
    shutil.copytree(TESTS / "kept/metrics-1", xspawn.folder / "state/jobs")
    rows = kernel.value(
        "[(m['rank'], m['step'], str(m['loss'])) for m in xspawn.Job('kept').metrics]"
    )
    assert rows == [(0, 0, "1.5"), (0, 1, "0.5"), (0, 2, "nan")]
    assert kernel.value("xspawn.Job('kept').result()") == [7]
