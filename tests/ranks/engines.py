"""What every engine must do. test_engines.py and suites/slurm.py run these checks."""

import re

from harness import having_word

PRELUDE = """
import os, signal, time, xspawn
def rank():
    return int(os.environ["RANK"])
def total(base):
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    value = torch.tensor([base + rank()])
    dist.all_reduce(value)
    print("total", value.item())
    return os.environ["LOCAL_RANK"], value.item(), bytes(3_000_000)
def with_mpi(fault=lambda: None):
    from mpi4py import MPI
    MPI.COMM_WORLD.barrier()
    if rank() == 1:
        fault()
    return MPI.COMM_WORLD.rank, MPI.COMM_WORLD.allreduce(rank() + 1)
def after_a_while(fault):
    print("up")
    time.sleep(600) if rank() == 0 else fault()
def divide():
    return 1 / 0
"""


def check_results_and_relay(kernel, options):
    out = kernel.run(f"found = xspawn.launch(total, [10], nprocs=2, {options})")
    assert kernel.value("[(a, b, len(c)) for a, b, c in found]") == [
        ("0", 21, 3_000_000),
        ("1", 21, 3_000_000),
    ]
    assert "[rank 0] total 21" in out.streams
    assert "[rank 1] total 21" in out.streams


def check_first_cause(kernel, options, function="after_a_while"):
    out = kernel.attempt(f"xspawn.launch({function}, [divide], nprocs=2, {options})")
    assert out.error == "ZeroDivisionError", out.text
    assert re.search(r"rank 1 .* failed.*Cell In\[\d+\], line 21, in divide", out.text, re.DOTALL)
    kill = "lambda: os.kill(os.getpid(), signal.SIGKILL)"
    out = kernel.attempt(f"xspawn.launch({function}, [{kill}], nprocs=2, {options})")
    assert out.error == "WorkerLost", out.text
    assert re.search(r"WorkerLost:\s+rank 1 .* was killed by SIGKILL", out.text), out.text


def check_interrupt(kernel, options):
    code = f"xspawn.launch(after_a_while, [lambda: time.sleep(600)], nprocs=2, {options})"
    out = kernel.interrupt_when(code, lambda out: out.streams.count("up") == 2, 40)
    assert out.error == "KeyboardInterrupt"
    assert "was stopped" in out.text
    assert not having_word("agent", kernel.processes())


# The test defines `place`, which is to differ between the workers. They wait for each other.
MAPPED = """
def meet(n):
    open(f"at-{place()}", "w").close()
    while sum(name.startswith("at-") for name in os.listdir()) < 2:
        time.sleep(0.01)
    if n == 50 and not os.path.exists("mended"):
        os.kill(os.getpid(), signal.SIGKILL)
    return n, place(), bytes(3_000_000 if n == 60 else 0)
"""


def check_failed_map(kernel, out):
    assert (out.error, "1 of 200 items failed" in out.text) == ("WorkerLost", True), out.text
    assert kernel.value("len({place for _, place, _ in xspawn.last().results.values()})") == 2
    assert kernel.value("list(xspawn.last().errors)") == [50]


def check_resumed_map(kernel, options):
    (kernel.folder / "mended").touch()
    out = kernel.run(f"found = xspawn.map(meet, range(200), name='m', {options})")
    assert "reused 199 of 200" in out.text, out.text
    assert kernel.value("[n for n, _, _ in found], len(found[60][2])") == ([*range(200)], 3_000_000)


def check_map(kernel, options):
    check_failed_map(kernel, kernel.attempt(f"xspawn.map(meet, range(200), name='m', {options})"))
    check_resumed_map(kernel, options)
