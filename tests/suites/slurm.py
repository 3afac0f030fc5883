"""launch and run through a real one-node Slurm, inside a network namespace of its own."""

import os
import re
import socket
import subprocess
import uuid

import pytest

from harness import wait_until
from kernel.test_hosts import run_cells
from ranks import engines

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(10.77.0.1)
SlurmUser=root
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
KillWait=20
AuthInfo=socket={folder}/munge.socket,cred_expire=5
SelectType=select/cons_tres
SlurmdParameters=config_overrides
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
NodeName={host} NodeAddr=10.77.0.1 CPUs=4 State=UNKNOWN
PartitionName=main Nodes=ALL Default=YES State=UP
PartitionName=closed Nodes=ALL State=DOWN
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The prefix of commands that are to run on it."""
    folder, name = tmp_path_factory.mktemp("slurm"), f"xspawn-{uuid.uuid4().hex[:8]}"
    inside, daemons = ["ip", "netns", "exec", name], []
    (folder / "slurm.conf").write_text(
        CONFIGURATION.format(host=socket.gethostname().split(".")[0], folder=folder)
    )
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "key").write_bytes(os.urandom(64))
    (folder / "key").chmod(0o600)
    subprocess.run(["ip", "netns", "add", name], check=True)
    try:
        for line in (
            "link add v0 type veth peer name v1",
            "address add 10.77.0.1/24 dev v0",
            "link set v0 up",
            "link set v1 up",
            "link set lo up",
        ):
            subprocess.run(["ip", "-n", name, *line.split()], check=True)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
            files = {
                "socket": "munge.socket",
                "key-file": "key",
                "pid-file": "munge.pid",
                "seed-file": "seed",
            }
            munged = [
                "munged",
                "--foreground",
                "--force",
                *(f"--{flag}={folder / file}" for flag, file in files.items()),
            ]
            for command in (munged, ["slurmctld", "-D"], ["slurmd", "-D"]):
                daemons.append(subprocess.Popen([*inside, *command], stderr=subprocess.DEVNULL))
                wait_until((folder / "munge.socket").exists)
            wait_until(
                lambda: b"idle" in subprocess.run([*inside, "sinfo"], capture_output=True).stdout,
                60,
            )
            yield inside
    finally:
        for daemon in reversed(daemons):
            daemon.terminate()
            daemon.wait(60)
        subprocess.run(["ip", "netns", "delete", name], check=True)


def queue(cluster):
    return subprocess.run(
        [*cluster, "squeue", "--noheader"], capture_output=True, text=True, check=True
    ).stdout


@pytest.fixture
def kernel(xspawn, start_kernel, cluster):
    yield start_kernel(engines.PRELUDE, command_prefix=cluster)
    wait_until(lambda: not queue(cluster), 60)


@pytest.mark.parametrize("batch", [False, True])
def test_results_relay_first_cause_and_interrupt(kernel, batch):
    options = f"engine='slurm', batch={batch}"
    engines.check_results_and_relay(kernel, options)
    engines.check_first_cause(kernel, options)
    engines.check_interrupt(kernel, options)


@pytest.mark.parametrize("batch", [False, True])
def test_a_map_runs_in_slurms_tasks_and_resumes(kernel, batch):
    kernel.run(engines.MAPPED + "def place(): return os.environ['SLURM_PROCID']")
    engines.check_map(kernel, f"workers=2, engine='slurm', batch={batch}")


@pytest.mark.parametrize("batch", [False, True])
def test_mpi_needs_its_plugin_named(kernel, batch):
    call = f"xspawn.launch(with_mpi, nprocs=2, engine='slurm', batch={batch}"
    assert "--mpi=pmi2" in kernel.attempt(call + ")").text
    assert kernel.value(call + ", engine_args=['--mpi=pmi2'])") == [(0, 3), (1, 3)]


@pytest.mark.parametrize("batch", [False, True])
def test_a_queued_job_says_so_and_leaves_the_queue_when_interrupted(kernel, batch):
    code = f"xspawn.launch(rank, nprocs=2, engine='slurm', batch={batch}, engine_args=['--partition=closed'])"
    out = kernel.interrupt_when(
        code, lambda out: "waiting for the slurm engine; 0 of 2" in out.text, 40
    )
    assert out.error == "KeyboardInterrupt"


def test_slurms_refusal_is_shown(kernel):
    out = kernel.attempt(
        "xspawn.launch(rank, nprocs=2, engine='slurm', engine_args=['--partition=none'])"
    )
    assert re.search("the slurm engine exited with code 1.*nvalid partition", out.text, re.DOTALL)


def test_a_detached_script_that_is_cancelled_in_slurm(xspawn, cluster):
    xspawn.write("wait.py", "import sys, time\nprint('up', sys.argv[1])\ntime.sleep(600)")
    job = xspawn.detach(
        "--engine", "slurm", "--batch", "-n", 2, "wait.py", "$HOME 'x", prefix=cluster
    )
    xspawn.await_log(job, "up $HOME 'x", 2)
    subprocess.run([*cluster, "scancel", f"--name=xspawn-{job}"], check=True)
    wait_until(lambda: xspawn.state(job) == "failed", 60)
    assert "SIGTERM" in xspawn("logs", job).stdout


SAVING = """
import os, signal, subprocess, sys, time
def save(number, frame):
    time.sleep(6)
    print("saved after", signal.Signals(number).name, flush=True)
    if number == signal.SIGTERM:
        sys.exit(1)
    if os.environ["RANK"] == "0":  # As Lightning does.
        subprocess.run(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]], check=True)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
if os.environ.get("SLURM_RESTART_COUNT"):
    sys.exit(print("resumed"))
for number in signal.SIGUSR1, signal.SIGTERM:
    signal.signal(number, save)
print("up", flush=True)
time.sleep(600)
"""


@pytest.mark.parametrize("how", ["SIGUSR1", "SIGTERM"])
def test_a_preempted_job_saves_and_is_requeued_under_its_id(xspawn, cluster, how):
    script = xspawn.write("save.py", SAVING)
    job = xspawn.detach("--engine", "slurm", "--batch", "-n", 2, script, prefix=cluster)
    xspawn.await_log(job, "] up", 2)
    command = ["scancel", "--signal=USR1"] if how == "SIGUSR1" else ["scontrol", "requeue"]
    subprocess.run([*cluster, *command, queue(cluster).split()[0]], check=True)
    xspawn("wait", job, timeout=300)
    log = xspawn("logs", job).stdout
    assert f"[rank 0] saved after {how}" in log and log.count("] resumed") == 2, log
    assert "back in its queue" in log


def test_a_kernel_that_is_itself_a_step_launches_within_its_allocation(xspawn, cluster):
    cell = "import os, xspawn\nprint(xspawn.launch(lambda: os.environ['SLURM_CPUS_PER_TASK'], nprocs=2, engine='slurm', timeout=40))"
    step = [*cluster, "salloc", "--ntasks=4", "srun", "--ntasks=1", "--cpus-per-task=4"]
    assert "['2', '2']" in run_cells(xspawn, cell, prefix=step)
