"""torchrun, MPI and MindSpore's cluster variables. Slurm has a suite of its own."""

import json
import re
import socket
import sys
from pathlib import Path

import pytest
import zmq

from ranks import engines

pytestmark = pytest.mark.slow

OPEN_MPI = Path(sys.prefix).parent / "openmpi"


@pytest.fixture
def kernel(xspawn, start_kernel):
    return start_kernel(engines.PRELUDE)


@pytest.mark.parametrize("engine", ["torchrun", "mpi"])
def test_results_relay_first_cause_and_interrupt(xspawn, kernel, engine):
    options = f"engine={engine!r}"
    engines.check_results_and_relay(kernel, options)
    engines.check_first_cause(kernel, options, "with_mpi" if engine == "mpi" else "after_a_while")
    engines.check_interrupt(kernel, options)
    assert xspawn.jobs() == []


@pytest.mark.parametrize("engine", ["torchrun", "mpi"])
def test_restarts(kernel, engine):
    kernel.run(
        "def flaky():\n    time.sleep(1 - rank())\n    found = total(0)[1]\n    assert rank() == 0 or os.environ['TORCHELASTIC_RESTART_COUNT'] == '1'\n    return found"
    )
    out = kernel.run(
        f"assert xspawn.launch(flaky, nprocs=2, engine={engine!r}, max_restarts=1) == [1, 1]"
    )
    assert "restarting the ranks (1 of 1)" in out.text


@pytest.mark.skipif(
    not OPEN_MPI.exists() or sys.version_info[:2] != (3, 12), reason="./dev test installs Open MPI"
)
def test_open_mpi_and_a_launcher_that_does_not_match(kernel, tmp_path):
    (tmp_path / "library").mkdir()
    (tmp_path / "library/mpi4py").symlink_to(next(OPEN_MPI.glob("lib/*/site-packages/mpi4py")))
    kernel.run(f"import sys; sys.path.insert(0, '{tmp_path}/library')")
    options = f"engine='mpi', env={{'PATH': '{OPEN_MPI}/bin:' + os.environ['PATH'], 'OMPI_MCA_btl': 'self,sm'}}"
    assert kernel.value(f"xspawn.launch(with_mpi, nprocs=3, {options})") == [(0, 6), (1, 6), (2, 6)]
    engines.check_first_cause(kernel, options, "with_mpi")
    engines.check_interrupt(kernel, options)
    out = kernel.attempt("xspawn.launch(with_mpi, nprocs=2, engine='mpi')")
    assert "MPI's world has the size 1, but 2 ranks were launched" in out.text


def test_an_engines_own_failure_is_shown(kernel):
    out = kernel.attempt(
        "xspawn.launch(rank, nprocs=2, engine='mpi', engine_args=['--no-such-option'])"
    )
    assert re.search("the mpi engine exited with code.*no-such-option", out.text, re.DOTALL)
    out = kernel.attempt(
        "xspawn.launch(rank, nprocs=2, engine='torchrun', engine_args=['--nproc-per-node=1'])"
    )
    assert "a world of 1 where 2 ranks were asked for" in out.text
    out = kernel.attempt("xspawn.launch(rank, nprocs=2, engine='slurm', env={'PATH': '/nowhere'})")
    assert "the slurm engine needs `srun`, which is not on PATH" in out.text


def test_mpi_without_its_launcher_is_warned_of(kernel):
    out = kernel.run("xspawn.launch(with_mpi, nprocs=2)")
    assert out.text.count('To use MPI, launch with engine="mpi"') == 1


# Stands in for MindSpore's init(): the scheduler waits for the workers, and exits inside it.
CLUSTER = """
import json, socket
def init():
    address = os.environ["MS_SCHED_HOST"], int(os.environ["MS_SCHED_PORT"])
    if os.environ["MS_ROLE"] == "MS_SCHED":
        os.write(2, b"[WARNING] the cluster is not finalized\\n")
        with socket.create_server(address) as server:
            peers = [server.accept()[0] for _ in range(int(os.environ["MS_WORKER_NUM"]))]
        print("rank id", os.environ["RANK_ID"])
        os._exit(len(b"".join(peer.recv(1) for peer in peers)))
    global link
    while (link := socket.socket()).connect_ex(address):
        time.sleep(0.02)
def join(then=lambda: None):
    init()
    after_a_while(then) if then.__name__ == "divide" else then()
    return [os.environ[name] for name in ("MS_ROLE", "MS_NODE_ID", "RANK_ID", "DEVICE_ID", "RANK_SIZE")]
"""


def test_mindspores_scheduler_and_workers(kernel):
    kernel.run(CLUSTER)
    out = kernel.run("found = xspawn.launch(join, nprocs=2, engine='mindspore')")
    assert kernel.value("found") == [["MS_WORKER", number, number, number, "2"] for number in "01"]
    assert out.streams == "[scheduler] rank id 0\n"
    log = "open(f'{xspawn.last().folder}/scheduler.log').read()"
    assert kernel.value(log) == "[WARNING] the cluster is not finalized\n"
    out = kernel.attempt("xspawn.launch(join, [divide], nprocs=2, engine='mindspore')")
    assert out.error == "ZeroDivisionError" and "log ends with:\n[WARNING]" in out.text
    out = kernel.attempt(
        "xspawn.launch(lambda: os.environ['MS_NODE_ID'] and time.sleep(600), nprocs=1, engine='mindspore')"
    )
    assert re.search("scheduler .* failed", out.text)


def test_a_stranger_cannot_read_or_write_a_jobs_traffic(xspawn):
    job = xspawn.detach("--", "sh", "-c", "echo up; until [ -e go ]; do sleep 0.05; done")
    xspawn.await_log(job, "up")
    contact = json.loads((xspawn.folder / "state/jobs" / job / "contact.json").read_text())
    assert contact["address"] == "127.0.0.1"
    with socket.create_connection((contact["address"], contact["port"])) as plain:
        plain.sendall(b"\xff" + bytes(8) + b"\x7f\x03\x01")
        with plain.makefile("rb") as stream:
            assert b"CURVE" in stream.read(32)
    with zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
        stranger.curve_publickey, stranger.curve_secretkey = zmq.curve_keypair()
        stranger.curve_serverkey, stranger.linger = contact["key"].encode(), 0
        stranger.connect(f"tcp://127.0.0.1:{contact['port']}")
        status = b"\xa2\x62op\x66status\x65agent\x61x"  # CBOR, from an agent that nobody knows.
        stranger.send_multipart([b"0" * 32, b"not even CBOR"])
        stranger.send_multipart([b"0" * 32, status])
        stranger.send_multipart([contact["token"].encode(), status])
        assert stranger.poll(20_000)
        stranger.recv()
        assert not stranger.poll(200)
    (xspawn.folder / "go").touch()
    xspawn("wait", job)
