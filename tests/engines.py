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
