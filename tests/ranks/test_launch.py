"""xspawn.launch on this host."""

import re
import subprocess
import sys
import textwrap

import pytest

from harness import Kernel

PRELUDE = """
import os, signal, sys, time, torch, torch.distributed as dist, xspawn
def rank():
    return int(os.environ["RANK"])
def total():
    dist.init_process_group("gloo")
    value = torch.tensor([rank() + 1])
    dist.all_reduce(value)
    return value.item()
"""


@pytest.fixture(scope="module")
def torch_kernel(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("launch")) as kernel:
        kernel.run(PRELUDE)
        yield kernel


@pytest.fixture
def ranks(torch_kernel):
    yield torch_kernel
    torch_kernel.run("%xspawn config hang_after 30")
    assert "No worker is running" in torch_kernel.run("%xspawn ps").text


def test_ranks_get_torchruns_variables_and_the_kernel_keeps_its_own(ranks):
    ranks.run("before = dict(os.environ)")
    found = ranks.value(
        "xspawn.launch(lambda: dict(os.environ), nprocs=3, env={'MINE': 7}, max_restarts=2)"
    )
    for number, variables in enumerate(found):
        wanted = {
            **dict.fromkeys(["RANK", "LOCAL_RANK", "ROLE_RANK"], str(number)),
            **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"], "3"),
            **{"GROUP_RANK": "0", "GROUP_WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"},
            **{"TORCHELASTIC_RESTART_COUNT": "0", "TORCHELASTIC_MAX_RESTARTS": "2"},
            **{"OMP_NUM_THREADS": "1", "MINE": "7", "MASTER_PORT": found[0]["MASTER_PORT"]},
        }
        assert {name: variables.get(name) for name in wanted} == wanted
    assert ranks.value("dict(os.environ) == before")
    assert ranks.value("xspawn.launch(torch.get_num_threads, nprocs=2)") == [1, 1]


def test_the_store_listens_on_loopback_only(ranks):
    ranks.run("""
        def listening():
            import psutil
            total()
            return {c.laddr.ip for c in psutil.Process().net_connections()
                    if c.status == "LISTEN" and c.laddr.port == int(os.environ["MASTER_PORT"])}
    """)
    assert ranks.value("xspawn.launch(listening, nprocs=2)") == [{"127.0.0.1"}, set()]


def test_arguments_are_private_and_large_results_come_back(ranks):
    ranks.run("""
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        def change(given, *, same):
            dist.init_process_group("gloo")
            assert given is model and same is given.weight
            given.weight.data += rank() + 1
            dist.barrier()
            return given.weight.item(), torch.full((20_000_000,), float(rank()))
        found = xspawn.launch(change, (model,), {"same": model.weight}, nprocs=2)
        assert [(weight, big.mean().item()) for weight, big in found] == [(1, 0), (2, 1)]
        assert model.weight.item() == 0 and not model.weight.is_shared()
        del found
    """)


def test_groups_can_be_made_again_or_on_a_port_of_the_users(ranks):
    ranks.run("""
        def twice():
            first = total()
            dist.destroy_process_group()
            time.sleep(0.3 * rank())
            return first, total()
        def as_in_tutorials(port):
            os.environ.update(MASTER_ADDR="localhost", MASTER_PORT=str(port))
            return total()
        def late():
            time.sleep(0.5 * rank())
            return dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"])).add("count", 1)
        import socket
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
    """)
    assert ranks.value("xspawn.launch(twice, nprocs=2)") == [(3, 3), (3, 3)]
    assert ranks.value("xspawn.launch(as_in_tutorials, [port], nprocs=2)") == [3, 3]
    assert sorted(ranks.value("xspawn.launch(late, nprocs=2)")) == [1, 2]


@pytest.mark.parametrize(
    ("fault", "error", "cause"),
    [
        ("raise KeyError('mine')", "KeyError", "rank 1 .* failed.*line 6"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "WorkerLost", "rank 1 .* was killed by SIGKILL"),
        ("import ctypes; ctypes.string_at(0)", "WorkerLost", "rank 1 .* SIGSEGV.*line 6"),
        ("sys.exit(3)", "WorkerLost", "rank 1 .* exited with code 3"),
        ("os._exit(0)", "WorkerLost", "rank 1 .* exited with code 0"),
        ("return (x for x in ())", "TypeError", "rank 1 was to send back cannot be pickled"),
        ("return", "RuntimeError", "line 7.*rank 1 has returned without making this call"),
    ],
)
def test_the_first_cause_is_raised_and_the_next_launch_works(ranks, fault, error, cause):
    out = ranks.attempt(f"""
        def train():
            total()
            try:
                if rank() == 1:
                    time.sleep(0.1)
                    {fault}
                dist.barrier()
            finally:
                dist.destroy_process_group()
                time.sleep(0.8 * rank())
        xspawn.launch(train, nprocs=2)
    """)
    assert out.error == error, out.text
    assert re.search(cause, out.text, re.DOTALL), out.text
    assert "/xspawn/" not in out.text
    assert ranks.value("xspawn.launch(total, nprocs=2)") == [3, 3]


def test_a_failure_is_the_notebooks_own_class_and_prints_nothing_if_handled(ranks):
    out = ranks.run("""
        class Diverged(Exception):
            def __init__(self, step, loss):
                super().__init__(f"{step}: {loss}")
                self.step = step
        def diverge():
            if rank():
                raise Diverged(4, "nan")
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            time.sleep(600)
        try:
            xspawn.launch(diverge, nprocs=2)
        except Diverged as error:
            print(error.step)
    """)
    assert out.streams == "4\n"


@pytest.mark.cross_section
def test_restarts_have_a_fresh_store_and_a_limit(ranks):
    ranks.run("""
        def flaky(good_from):
            count = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
            value = total()
            assert rank() == 0 or count >= good_from, "too early"
            return count, value
    """)
    out = ranks.run("assert xspawn.launch(flaky, [2], nprocs=2, max_restarts=2) == [(2, 3)] * 2")
    assert out.text.count("AssertionError: too early") == 2
    assert "restarting the ranks (2 of 2)" in out.text
    assert (
        ranks.attempt("xspawn.launch(flaky, [2], nprocs=2, max_restarts=1)").error
        == "AssertionError"
    )


def test_a_timeout_says_where_the_ranks_were(ranks):
    out = ranks.attempt("xspawn.launch(lambda: time.sleep(600), nprocs=2, timeout=3)")
    assert out.error == "TimeoutError"
    assert "had not finished after 3 s" in out.text


def test_a_hang_is_explained_and_nothing_is_stopped(ranks):
    ranks.run("%xspawn config hang_after 1")
    cell = ranks.run("""
        def stuck():
            dist.init_process_group("gloo")
            pair = dist.new_group([0, 2, 3])
            if rank() == 0: open("connected", "w").close()
            if rank() == 1:  # gloo fails a rank that is still connecting to one which has left.
                while not os.path.exists("connected"): time.sleep(0.01)
                return
            if rank() == 3:
                while not os.path.exists("go on"): signal.sigtimedwait([signal.SIGUSR1], 4)
            dist.all_reduce(torch.ones(1), group=pair)
    """).contents("execute_input")[0]["execution_count"]
    out = ranks.start("xspawn.launch(stuck, nprocs=4)")
    wanted = f"ranks 0, 2 in all_reduce at In[{cell}] line 10; rank 3 at In[{cell}] line 9; rank 1 has returned"
    ranks.pump_until(lambda: wanted in out.streams or out.idle)
    (ranks.folder / "go on").touch()
    assert ranks.finish(out).error is None, out.text
    assert out.streams.count(wanted) == 1, out.text


def test_slow_ranks_are_no_hang_and_the_panel_follows_them(ranks):
    ranks.run("%xspawn config hang_after 2")
    out = ranks.run("""
        def slow():
            dist.init_process_group("gloo")
            for _ in range(20):
                time.sleep(0.2 * rank())
                dist.barrier()
        xspawn.launch(slow, nprocs=2);
    """)
    assert out.streams == ""
    assert len(out.contents("display_data")) == 1
    panels = [data["text/plain"] for data in out.displays if data]
    assert any(re.search(r"rank 1 +running +[\d.]+ s +\d+% +\d+ MiB", text) for text in panels)
    assert panels[-1] == "" or panels[-1].count("returned") == 2
    assert "<td" in out.displays[0]["text/html"]


def test_the_stop_button_ends_the_ranks(ranks):
    code = "def wait():\n    total(); print('up')\n    time.sleep(600) if rank() else dist.barrier()\nxspawn.launch(wait, nprocs=2)"
    out = ranks.interrupt_when(code, lambda out: out.streams.count("up") == 2)
    assert out.error == "KeyboardInterrupt"
    assert "rank 0 at" in out.text
    assert "failed" not in out.streams + ranks.run("import gc; gc.collect()").streams


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("total, nprocs=0", "nprocs must be at least 1"),
        ("total, nprocs=2.0", "nprocs must be a whole number"),
        ("total, nprocs='all'", 'a number or "gpu"'),
        ("total, nprocs=10**6", "above the option max_workers"),
        ("3, nprocs=1", "launch takes a function"),
        ("total, 'text', nprocs=1", "write args=(x,)"),
        ("total, nprocs=1, timeout=-1", "timeout must be a positive number"),
        ("total, nprocs=1, env={'A': None}", "env['A'] must be text"),
        ("total, nprocs=1, engine='ray'", "there is no engine 'ray'; there are local, torchrun"),
        ("total, nprocs=1, nnodes=2", "the local engine has one host"),
        ("total, nprocs=1, engine='mpi', batch=True", "batch is for the slurm engine"),
    ],
)
def test_bad_arguments_are_named(ranks, call, message):
    assert message in ranks.attempt(f"xspawn.launch({call})").text


@pytest.mark.gpu
def test_more_ranks_than_devices_is_a_clear_error_for_nccl(ranks):
    out = ranks.attempt(
        "xspawn.launch(dist.init_process_group, ['nccl'], nprocs=2, env={'CUDA_VISIBLE_DEVICES': ''})"
    )
    assert "this host has 2 ranks and 0 visible GPUs" in out.text


def test_gpus_are_counted_and_used_after_the_kernel_has_touched_cuda(start_kernel, fake_cuda):
    kernel = start_kernel(env=fake_cuda)
    kernel.run("import ctypes\ndef initialise():\n    return ctypes.CDLL('libcuda.so.1').cuInit(0)")
    assert kernel.value("xspawn.launch(initialise, nprocs='gpu')") == [0, 0, 0]
    assert "libcuda" not in kernel.value("open('/proc/self/maps').read()")
    kernel.run("initialise()")
    assert kernel.value(
        "xspawn.launch(initialise, nprocs='gpu', env={'CUDA_VISIBLE_DEVICES': '0,2'})"
    ) == [0, 0]
    out = kernel.attempt(
        "xspawn.launch(initialise, nprocs='gpu', env={'CUDA_VISIBLE_DEVICES': ''})"
    )
    assert "no CUDA device is visible" in out.text


@pytest.mark.gpu
def test_nccl_on_real_devices(ranks):
    if not ranks.value("torch.cuda.is_available()"):
        pytest.skip("needs a GPU")
    ranks.run("""
        on_device = torch.ones(3, device="cuda")
        def with_nccl():
            torch.cuda.set_device(rank())
            dist.init_process_group("nccl")
            value = on_device.cuda(rank())
            dist.all_reduce(value)
            return value.cpu().tolist()
        count = torch.cuda.device_count()
        assert xspawn.launch(with_nccl, nprocs="gpu") == [[count] * 3] * count
    """)


@pytest.mark.slow
def test_eight_kernels_launch_at_the_same_moment(start_kernel):
    kernels = [start_kernel(env={"XSPAWN_WARM": "0"}) for _ in range(8)]
    code = """
        def meet(own):
            import torch, torch.distributed as dist
            dist.init_process_group("gloo")
            value = torch.tensor([own])
            dist.all_reduce(value)
            return value.item()
        print(xspawn.launch(meet, [{}], nprocs=2))
    """
    outs = [kernel.start(code.format(number)) for number, kernel in enumerate(kernels)]
    for number, (kernel, out) in enumerate(zip(kernels, outs, strict=True)):
        assert kernel.finish(out, 300).streams.endswith(f"{[2 * number] * 2}\n"), out.text


def test_a_plain_script_launches_without_a_guard(tmp_path):
    (tmp_path / "script.py").write_text(
        textwrap.dedent("""
        import multiprocessing, os, sys, xspawn
        from dataclasses import dataclass
        print("once")
        SCALE = 5
        @dataclass
        class Score:
            value: int
        def work(divisor):
            print("in a rank")
            return Score(SCALE * int(os.environ["RANK"]) // divisor)
        print(xspawn.launch(work, [1], nprocs=2) == [Score(0), Score(5)])
        assert "xspawn" not in multiprocessing.set_start_method.__module__
        print(xspawn.launch(work, [1], nprocs=1, engine="mpi"))
        xspawn.launch(work, [0], nprocs=1)
        """)
    )
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True
    )
    lines = re.sub(r"\[rank \d\] ", "", done.stdout).splitlines()
    assert lines == [
        "once",
        "in a rank",
        "in a rank",
        "True",
        "in a rank",
        "[Score(value=0)]",
        "in a rank",
    ], done.stderr
    assert done.returncode == 1
    assert re.search(r"script.py:11, in work.*ZeroDivisionError", done.stderr, re.DOTALL)
