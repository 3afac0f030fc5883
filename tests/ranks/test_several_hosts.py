"""Launches over two hosts, for which network namespaces stand."""

import os
import re
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from harness import having_word, wait_until
from ranks import engines
from ranks.test_engines import OPEN_MPI

pytestmark = pytest.mark.slow


@pytest.fixture
def hosts():
    """The command prefixes of two network namespaces, 10.77.0.1 and 10.77.0.2, with one link."""
    names = [f"xspawn-{uuid.uuid4().hex[:8]}" for _ in range(2)]

    def ip(*words):
        subprocess.run(["ip", *words], check=True, capture_output=True)

    try:
        ip("netns", "add", names[0])
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs `ip`, and the right to make network namespaces")
    try:
        ip("netns", "add", names[1])
        ip(
            "-n",
            names[0],
            "link",
            "add",
            "v0",
            "type",
            "veth",
            "peer",
            "name",
            "v0",
            "netns",
            names[1],
        )
        for number, name in enumerate(names, 1):
            ip("-n", name, "address", "add", f"10.77.0.{number}/24", "dev", "v0")
            ip("-n", name, "link", "set", "v0", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


TRAIN = """
def train(then=lambda: None):
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
    for batch in torch.randn(5, 2, 4, 3):
        model(batch[rank()]).square().mean().backward()
        for weight in model.parameters():
            weight.data -= 0.1 * weight.grad
    print("trained")
    then()
    dist.barrier()
    return model.module.weight.tolist()
"""


def launch_on_two(xspawn, kernel, host, call):
    return start_on_two(xspawn, kernel, host, f"launch({call}, nprocs=1")


def start_on_two(xspawn, kernel, host, call):
    """The second host gets a copy of the job's folder."""
    out = kernel.start(f"found = xspawn.{call}, nnodes=2, engine='torchrun')")
    kernel.pump_until(lambda: "xspawn join" in out.streams or out.idle)
    *words, folder = re.search(r"xspawn join (.*)", out.streams)[1].replace(" N ", " 1 ").split()
    copy = shutil.copytree(
        folder,
        xspawn.folder / "elsewhere" / Path(folder).name,
        ignore=shutil.ignore_patterns("*.draft"),
    )
    return out, subprocess.Popen(
        [*host, "xspawn", "join", *words, copy], env={**os.environ, "SECOND_HOST": "1"}
    )


def test_two_hosts_reach_the_weights_of_one(xspawn, start_kernel, hosts):
    kernel = start_kernel(engines.PRELUDE + TRAIN, command_prefix=hosts[0])
    out, joined = launch_on_two(xspawn, kernel, hosts[1], "train")
    assert kernel.finish(out).error is None, out.text
    assert joined.wait(60) == 0
    assert out.streams.count("trained") == 2
    kernel.run("assert found == xspawn.launch(train, nprocs=2)")

    out, joined = launch_on_two(
        xspawn, kernel, hosts[1], "train, [lambda: 'SECOND_HOST' in os.environ and divide()]"
    )
    assert kernel.finish(out).error == "ZeroDivisionError"
    assert re.search(r"Cell In\[\d+\], line 21, in divide", out.text)
    assert joined.wait(60) == 1


@pytest.mark.parametrize("loss", ["killed", "unplugged"])
def test_the_loss_of_a_host_is_reported(xspawn, start_kernel, hosts, loss):
    kernel = start_kernel(
        engines.PRELUDE + TRAIN, command_prefix=hosts[0], env={"XSPAWN_LOST_AFTER": "6"}
    )
    out, joined = launch_on_two(
        xspawn, kernel, hosts[1], "train, [lambda: 'SECOND_HOST' in os.environ and time.sleep(600)]"
    )
    kernel.pump_until(lambda: out.streams.count("trained") == 2)
    if loss == "killed":
        joined.kill()
    else:
        subprocess.run([*hosts[1], "ip", "link", "set", "v0", "down"], check=True)
    assert kernel.finish(out).error == "WorkerLost", out.text
    assert re.search(r"rank \d .* was lost: .*10\.77\.0\.2", out.text), out.text
    wait_until(lambda: not having_word(".*job_rank.*", xspawn.processes()))
    joined.terminate()
    joined.wait(60)


def test_the_static_rendezvous(xspawn, start_kernel, hosts):
    kernel = start_kernel(engines.PRELUDE + TRAIN, command_prefix=hosts[0])
    out, joined = launch_on_two(xspawn, kernel, hosts[1], "train, rdzv_backend='static'")
    assert kernel.finish(out).error is None, out.text
    assert joined.wait(60) == 0
    kernel.run("assert len(found) == 2 and found[0] == found[1]")


def test_a_map_shares_its_items_between_two_hosts_and_resumes(xspawn, start_kernel, hosts):
    kernel = start_kernel(engines.PRELUDE + engines.MAPPED, command_prefix=hosts[0])
    kernel.run("def place(): return os.stat('/proc/self/ns/net').st_ino")
    out, joined = start_on_two(
        xspawn, kernel, hosts[1], "map(meet, range(200), workers=1, name='m'"
    )
    engines.check_failed_map(kernel, kernel.finish(out))
    assert joined.wait(60) == 0
    engines.check_resumed_map(kernel, "")


def test_what_workers_use_on_another_host_counts_for_their_results(xspawn, start_kernel, hosts):
    kernel = start_kernel(engines.PRELUDE + engines.MAPPED, command_prefix=hosts[0])
    kernel.run("def place(): return 'SECOND_HOST' in os.environ and os.getenv('THERE', 'yes')")
    (kernel.folder / "mended").touch()
    out, joined = start_on_two(xspawn, kernel, hosts[1], "map(meet, range(9), workers=1, name='m'")
    assert (kernel.finish(out).error, joined.wait(60)) == (None, 0), out.text
    assert kernel.value("{place for _, place, _ in found}") == {False, "yes"}
    assert "reused 9 of 9" in kernel.run("xspawn.map(meet, range(9), name='m');").text
    # Only the other host's workers have read this variable, which the new kernel inherits.
    later = start_kernel(engines.PRELUDE + engines.MAPPED, env={"THERE": "no"})
    later.run(f"%cd -q {kernel.folder}")
    later.run("def place(): return 'SECOND_HOST' in os.environ and os.getenv('THERE', 'yes')")
    text = later.run("xspawn.map(meet, range(9), name='m');").text
    assert ("variable THERE has changed" in text, "reused" in text) == (True, False), text


# Stands in for ssh: the other host gets another name, and none of the environment.
REMOTE_SHELL = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
shift
exec {} unshare --uts env -i PATH=/usr/bin:/bin HOME=/tmp JOB_MARK="$JOB_MARK" sh -c "hostname second; $*"
"""


@pytest.mark.parametrize("flavour", ["MPICH", "Open MPI"])
def test_mpi_starts_the_other_hosts_rank_with_the_environment(xspawn, start_kernel, hosts, flavour):
    shell = xspawn.folder / xspawn.write("remote", REMOTE_SHELL.format(" ".join(hosts[1])))
    shell.chmod(0o700)
    kernel = start_kernel(engines.PRELUDE, command_prefix=hosts[0])
    names, variables = (
        "10.77.0.1,10.77.0.2",
        {"FI_PROVIDER": "tcp", "UCX_TLS": "tcp,self", "MPIR_CVAR_NOLOCAL": "1"},
    )
    words = [
        "-launcher",
        "rsh",
        "-launcher-exec",
        str(shell),
        "-localhost",
        "10.77.0.1",
        "-hosts",
        names,
    ]
    if flavour == "Open MPI":
        if not OPEN_MPI.exists() or sys.version_info[:2] != (3, 12):
            pytest.skip("./dev test installs Open MPI")
        (kernel.folder / "mpi4py").symlink_to(next(OPEN_MPI.glob("lib/*/site-packages/mpi4py")))
        words = [
            "--prtemca",
            "plm_ssh_agent",
            str(shell),
            "--prefix",
            str(OPEN_MPI),
            "--host",
            names,
        ]
        words += ["--mca", "btl", "self,tcp", "--mca", "pml", "ob1"]
        variables = {"PATH": f"{OPEN_MPI}/bin:{os.environ['PATH']}"}
    kernel.run("os.environ['FROM_A_CELL'] = 'yes'")
    kernel.run(
        "def where(): return with_mpi(), os.uname().nodename == 'second', os.environ['FROM_A_CELL']"
    )
    options = f"nprocs=1, nnodes=2, engine='mpi', engine_args={words}, env={variables}, timeout=60"
    assert kernel.value(f"xspawn.launch(where, {options})") == [
        ((0, 3), False, "yes"),
        ((1, 3), True, "yes"),
    ]
    out = kernel.attempt(f"xspawn.launch(with_mpi, [divide], {options})")
    assert out.error == "ZeroDivisionError" and re.search("rank 1 .*failed", out.text), out.text
    if flavour == "MPICH":
        kernel.run(engines.MAPPED + "def place(): return os.uname().nodename")
        placing = f"workers=1, nnodes=2, engine='mpi', engine_args={words}"
        engines.check_map(kernel, placing)


def test_accelerates_launcher_on_two_hosts(start_kernel, hosts):
    kernels = [
        start_kernel("", command_prefix=host, env={"GLOO_SOCKET_IFNAME": "v0"}) for host in hosts
    ]
    cell = """
        import accelerate, torch
        def train():
            own = accelerate.Accelerator(cpu=True)
            print("sum", own.reduce(torch.tensor(own.process_index + 1)).item())
        accelerate.notebook_launcher(train, num_processes=2, num_nodes=2, node_rank={}, master_addr="10.77.0.1")
    """
    outs = [kernel.start(cell.format(number)) for number, kernel in enumerate(kernels)]
    for kernel, out in zip(kernels, outs, strict=True):
        assert kernel.finish(out, 180).streams.count("sum 10") == 2, out.text
