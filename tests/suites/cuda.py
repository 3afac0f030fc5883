"""A CUDA build of torch on tests/cuda/stand_in.cpp, or with REAL_GPU set, on what the host has."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from harness import Kernel

IS_REAL = bool(os.environ.get("REAL_GPU"))
PRELUDE = """
import multiprocessing as mp, os, subprocess, time, torch, torch.distributed as dist, xspawn
GPUS = torch.cuda.device_count()
def contexts():
    return [i for i in range(GPUS) if torch.cuda.is_initialized() and torch._C._cuda_hasPrimaryContext(i)]
def rank():
    return int(os.environ["RANK"])
def in_worker(function, *args):
    with mp.Pool(1) as pool:
        return pool.apply(function, args)
"""
only_on_the_stand_in = pytest.mark.skipif(IS_REAL, reason="it needs the stand-in's three devices")


@pytest.fixture(scope="module")
def variables(tmp_path_factory):
    if IS_REAL:
        return {}
    folder = tmp_path_factory.mktemp("stand-in")
    source, library = Path(__file__).parents[1] / "cuda/stand_in.cpp", folder / "libcuda.so.1"
    flags = "-std=c++20", "-shared", "-fPIC", "-static-libstdc++", "-Wl,--exclude-libs,ALL"
    subprocess.run(["c++", *flags, "-Wl,-soname,libcuda.so.1", source, "-o", library], check=True)
    return {"LD_PRELOAD": str(library), "STAND_IN": str(folder), "XSPAWN_HANG_AFTER": "4"}


@pytest.fixture(scope="module")
def shared(tmp_path_factory, variables):
    with Kernel(tmp_path_factory.mktemp("gpu"), env=variables) as kernel:
        kernel.run(PRELUDE)
        if not kernel.value("GPUS"):
            pytest.skip("torch sees no GPU")
        yield kernel


@pytest.fixture
def gpu(shared):
    shared.run("%reset -f" + PRELUDE + "weights = torch.arange(6.0).reshape(2, 3).cuda()")
    return shared


def test_programs_draw_no_warning_about_forks(gpu):
    out = gpu.run("!echo hello\nsubprocess.run(['true'], preexec_fn=lambda: None);")
    assert out.text.split() == ["hello"]


def test_a_result_arrives_where_its_device_is_missing(shared, variables, start_kernel):
    login = start_kernel(PRELUDE, env={**variables, "CUDA_VISIBLE_DEVICES": ""})
    out = login.run("""
        def make():
            whole = torch.arange(4.0).cuda()
            return whole, whole[2:]
        job = xspawn.launch(make, nprocs=1, env={"CUDA_VISIBLE_DEVICES": "0"}, detach=True)
        [(whole, part)] = job.result()
        part[0] = 9
        assert not whole.is_cuda and whole.tolist() == [0, 1, 9, 3]
    """)
    assert out.text.count("a result was on cuda:0") == 1
    # As the first release pickled it.
    login.run("""
        import pickle
        from xspawn._ranks import results
        [old] = xspawn.launch(lambda: pickle.dumps(torch.ones(2).cuda()), nprocs=1, env={"CUDA_VISIBLE_DEVICES": "0"})
        assert results.load_value(b"+" + old, 0).tolist() == [1, 1]
    """)


def test_pinned_and_shared_globals(gpu):
    gpu.run("""
        pinned = torch.arange(3.0).pin_memory()
        seen = pinned.numpy()
        assert in_worker(lambda: (pinned.tolist(), seen.tolist(), contexts())) == ([0, 1, 2], [0, 1, 2], [])
        common = torch.zeros(2).cuda().share_memory_()
        def fill(index):
            common[index : index + 1].copy_(torch.tensor([index + 1.0]))
            weights[0].copy_(torch.zeros(3))
            torch.cuda.synchronize()
        with mp.Pool(2) as pool:
            pool.map(fill, [0, 1], 1)
        assert (common.tolist(), weights[0].tolist()) == ([1, 2], [0, 1, 2])
    """)


def test_a_global_is_on_no_device_until_it_is_used(gpu):
    gpu.run("""
        row, layer = weights[1], torch.nn.Linear(3, 2).cuda()
        layer.weight.grad, layer.twin = weights, layer.weight
        weights.note = "kept"
        def use():
            before = weights.shape, len(row), weights.cpu().tolist(), layer.weight.requires_grad, contexts()
            row.copy_(torch.tensor([7.0, 8, 9]))
            assert weights.is_cuda and type(weights) is torch.Tensor and weights.note == "kept"
            assert layer.twin.is_cuda and type(layer.weight) is torch.nn.Parameter
            return before, layer.weight.grad.tolist(), contexts()
        assert in_worker(use) == (((2, 3), 3, [[0, 1, 2], [3, 4, 5]], True, []), [[0, 1, 2], [7, 8, 9]], [0])
        def save():
            torch.save({"w": weights, **layer.state_dict()}, "saved.pt")
        in_worker(save)
        assert all(type(x) is torch.Tensor and x.is_cuda for x in torch.load("saved.pt").values())
    """)
    assert "through host memory" in gpu.run("xspawn.explain(use)").text


def test_a_loaders_workers_stay_off_the_device(gpu):
    gpu.run("""
        class Data(torch.utils.data.Dataset):
            def __init__(self): self.unused = weights
            def __len__(self): return len(weights)
            def __getitem__(self, index): return weights.sum() if index > 9 else torch.cuda.is_initialized()
        def load():
            return [bool(x) for x in torch.utils.data.DataLoader(Data(), num_workers=1)], contexts()
        assert load()[0] == [False, False]
        assert xspawn.launch(load, nprocs=1) == [([False, False], [])]
    """)


@only_on_the_stand_in
@pytest.mark.parametrize(
    ("code", "devices"),
    [
        ("torch.cuda.set_device(rank()); found = weights.device", [0, 1, 2]),
        ("found = weights.device", [0, 1, 2]),
        ("found = layer.to(rank()).weight.device", [0, 1, 2]),
        ("found = layer.to(2 - rank()).bias.device", [2, 1, 0]),
        ("found = weights.cuda(1).device", [1, 1, 1]),
        ("own = torch.ones(1).cuda(); found = weights.device", [0, 0, 0]),
    ],
)
def test_a_rank_takes_memory_only_on_its_gpu(gpu, code, devices):
    gpu.run(f"""
        layer = torch.nn.Linear(3, 2).cuda()
        def train():
            {code}
            return found.index, contexts(), layer.weight.tolist()
    """)
    found, weight = gpu.value("xspawn.launch(train, nprocs=3), layer.weight.tolist()")
    assert found == [(index, [index], weight) for index in devices]


@only_on_the_stand_in
def test_mp_spawns_ranks_and_a_pools_workers_choose_their_gpu(gpu):
    out = gpu.run(
        "torch.multiprocessing.spawn(lambda n: print(n, weights.device, contexts()), nprocs=2)"
    )
    assert "0 cuda:0 [0]" in out.text and "1 cuda:1 [1]" in out.text
    assert gpu.value("in_worker(lambda: (weights.to('cuda:2').tolist()[1], contexts()))") == (
        [3, 4, 5],
        [2],
    )


@only_on_the_stand_in
@pytest.mark.parametrize(
    "start", ["xspawn.launch(late, nprocs=1)", "torch.multiprocessing.spawn(late)"]
)
def test_a_late_error_of_the_device_is_not_lost(gpu, start):
    gpu.run(
        "def late(_=0):\n    weights.device\n    open(os.environ['STAND_IN'] + '/fault', 'w').close()"
    )
    out = gpu.attempt(start)
    assert out.error and "an illegal memory access" in out.text


def test_seeds_follow(gpu):
    gpu.run("""
        def state():
            return torch.cuda.get_rng_state().tolist()
        torch.manual_seed(1); torch.cuda.manual_seed(5)
        torch.cuda.default_generators[0].set_offset(8)
        assert in_worker(state) == state()
        assert in_worker(lambda: (torch.manual_seed(9), torch.cuda.initial_seed())[1]) == 9
        assert in_worker(contexts) == []
    """)


def test_seeds_follow_before_cuda_is_initialised(variables, start_kernel):
    kernel = start_kernel(PRELUDE + "torch.cuda.manual_seed_all(11)", env=variables)
    if kernel.value("GPUS"):
        assert kernel.value("in_worker(lambda: torch.cuda.initial_seed()), contexts()") == (11, [])


def test_out_of_memory_names_who_else_holds_some(gpu):
    out = gpu.attempt("""
        def hold():
            global held
            held = torch.empty(100 << 20, dtype=torch.uint8, device="cuda")
        big = torch.empty(200 << 20, dtype=torch.uint8, device="cuda")
        with mp.Pool(1) as idle:
            idle.apply(hold)
            xspawn.launch(lambda: torch.empty(1 << 42, dtype=torch.uint8, device="cuda"), nprocs=1)
    """)
    assert out.error == "OutOfMemoryError"
    assert re.search(
        r"on GPU 0, the kernel itself holds 2\d\d(\.\d)? MiB, the idle worker 1 \(pid \d+\) holds 100",
        out.text,
    ), out.text


def test_an_older_accelerate_does_not_fork_the_kernel(gpu):
    out = gpu.run("""
        from accelerate import notebook_launcher
        notebook_launcher(lambda: print("clean", torch.cuda.is_initialized(), weights.tolist()[0]), num_processes=2)
    """)
    assert out.text.count("clean False [0.0, 1.0, 2.0]") == 2 and "not supported" not in out.text


@only_on_the_stand_in
def test_the_doctors_checks_that_need_no_arithmetic(variables):
    program = Path(os.environ["KERNELS_FROM"], "bin/xspawn")
    done = subprocess.run(
        [program, "doctor", "--gpu"], env=os.environ | variables, capture_output=True, text=True
    )
    failed = re.findall(r"(?m)^(?:fail|skip)  (.*?)  +[\d.]+ s", done.stdout)
    assert failed == [
        "a default Pool after CUDA was used",
        "mp.spawn and a collective",
        "launch, DDP and a collective",
    ], done.stdout
    assert done.stdout.count("pass  ") == 6 and done.returncode == 1
