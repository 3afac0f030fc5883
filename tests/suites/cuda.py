"""A CUDA build of torch on cuda_stand_in.cpp, or with REAL_GPU set, on what the host has."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from harness import Kernel

pytestmark = pytest.mark.gpu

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
    source, library = Path(__file__).with_name("cuda_stand_in.cpp"), folder / "libcuda.so.1"
    flags = "-std=c++20", "-shared", "-fPIC", "-static-libstdc++", "-Wl,--exclude-libs,ALL"
    subprocess.run(["c++", *flags, "-Wl,-soname,libcuda.so.1", source, "-o", library], check=True)
    return {"LD_PRELOAD": str(library), "STAND_IN": str(folder), "XSPAWN_HANG_AFTER": "4"}


@pytest.fixture(scope="module")
def shared(tmp_path_factory, variables):
    with Kernel(tmp_path_factory.mktemp("gpu"), env=variables) as kernel:
        kernel.run(PRELUDE)
        if not kernel.value("GPUS"):
            pytest.skip("torch sees no GPU")
        kernel.await_template()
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


def test_what_starting_cuda_leaves_in_torch_is_not_sent(variables, start_kernel):
    kernel = start_kernel(PRELUDE + "own = GPUS and torch.ones(1).cuda()", env=variables)
    assert kernel.run("xspawn.launch(contexts, nprocs=1)").text == "[[]]\n"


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


SORTS = """
    import copy
    class Tagged(torch.Tensor):
        pass
    class Wrapper(torch.Tensor):
        def __new__(cls, inner):
            return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)
        def __init__(self, inner):
            self.content = inner
        __torch_function__ = torch._C._disabled_torch_function_impl
        @classmethod
        def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
            return function(*[each.content if type(each) is Wrapper else each for each in args], **kwargs or {})
    class Same(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.clone()
    @torch.jit.script
    def scripted(x):
        return x.clone()
    row, layer = weights[1], torch.nn.Linear(3, 2).cuda()
    layer.weight.grad, layer.twin, weights.note = weights, layer.weight, "kept"
    tagged, wrapper = weights.as_subclass(Tagged), Wrapper(weights)
    tagged.tag = "red"
    sparse = torch.eye(2).to_sparse().cuda()
    script = torch.jit.script(torch.nn.Linear(3, 2)).cuda()
    script.bias.data = script.bias.data.cpu()
    def assigned():
        parameter = torch.nn.Parameter(torch.zeros(2, 3))
        parameter.data = weights
        return parameter
    def broadcast():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.broadcast(weights, 0)
        return weights
    def differentiated():
        seen = []
        torch.func.vjp(lambda x: seen.append(x.device) or x, weights)
        return torch.empty(0, device=seen[0])
    USES = {
        "p.data = w": assigned,
        "torch.tensor": lambda: torch.tensor(weights),
        "to_dlpack": lambda: torch.from_dlpack(torch.utils.dlpack.to_dlpack(weights)),
        "a scripted function": lambda: scripted(weights),
        "deepcopy": lambda: copy.deepcopy(layer).weight,
        "Parameter": lambda: torch.nn.Parameter(layer.weight),
        "autograd.Function": lambda: Same.apply(layer.bias),
        "jit.trace": lambda: torch.jit.trace(lambda x: x.clone(), weights, check_trace=False)(weights),
        "torch.func": differentiated,
        "broadcast": broadcast,
        "sparse": lambda: sparse,
        "a subclass": lambda: tagged,
        "a wrapper": lambda: wrapper,
        "a ScriptModule": lambda: script.weight,
    }
"""
USES = re.findall(r'(?m)^        "(.*?)": ', SORTS)


@pytest.mark.parametrize("use", USES)
def test_the_first_use_of_a_global_finds_it_on_the_ranks_gpu(gpu, use):
    gpu.run(SORTS)
    gpu.run(f"use = USES[{use!r}]")
    gpu.run("found = xspawn.launch(lambda: (contexts(), str(use().device)), nprocs=2)")
    assert gpu.value("found") == [
        ([index], f"cuda:{index}") for index in (0, 1 % gpu.value("GPUS"))
    ]


def test_a_loaders_worker_gets_a_cuda_tensor_or_an_error(gpu):
    gpu.run(SORTS)
    gpu.run("""
        class Uses(torch.utils.data.Dataset):
            def __len__(self): return len(USES)
            def __getitem__(self, index):
                name, before = list(USES)[index], contexts()
                try:
                    return name, before, USES[name]().device.type
                except (RuntimeError, BufferError):
                    return name, before, "error"
        def first_use(index):
            [found] = torch.utils.data.DataLoader(Uses(), None, sampler=[index], num_workers=1, collate_fn=tuple)
            return found
    """)
    gpu.run("found = [first_use(index) for index in range(len(USES))]")
    found = gpu.value("found")
    assert [(use, before) for use, before, _ in found] == [(use, []) for use in USES]
    assert {use: where for use, _, where in found if where != "cuda"} == dict.fromkeys(
        ("p.data = w", "to_dlpack", "Parameter", "autograd.Function", "jit.trace"), "error"
    )


CHECK_SORTS = """
    def check(index):
        row.copy_(torch.tensor([7.0, 8, 9]))
        whole = [[0, 1, 2], [7, 8, 9]]
        assert weights.tolist() == tagged.tolist() == wrapper.content.tolist() == layer.weight.grad.tolist() == whole
        every = weights, row, tagged, wrapper, sparse, script.weight, layer.weight, layer.weight.grad
        assert [each.device.index for each in every] == [index] * len(every), [each.device for each in every]
        assert [type(each) for each in (weights, tagged, wrapper, layer.twin)] == [torch.Tensor, Tagged, Wrapper, torch.nn.Parameter]
        assert (weights.note, tagged.tag, layer.twin is layer.weight) == ("kept", "red", True)
        assert layer.weight.requires_grad and script.bias.is_cpu
        assert sparse.cpu().to_dense().tolist() == [[1, 0], [0, 1]]
"""


def test_globals_keep_their_views_types_and_attributes(gpu):
    gpu.run(SORTS + CHECK_SORTS)
    gpu.run("""
        in_worker(check, 0)
        list(torch.utils.data.DataLoader([0], None, num_workers=1, collate_fn=check))
        def save():
            torch.save({"w": weights, **layer.state_dict()}, "saved.pt")
        in_worker(save)
        assert all(type(x) is torch.Tensor and x.is_cuda for x in torch.load("saved.pt").values())
    """)
    assert "through host memory" in gpu.run("xspawn.explain(save)").text


@only_on_the_stand_in
def test_globals_follow_a_ranks_first_choice_of_a_gpu(gpu):
    gpu.run(SORTS + CHECK_SORTS)
    gpu.run("""
        from torch.cuda import set_device
        def choose():
            own_view = weights[1, 1:]
            set_device(0)
            check(0)
            assert own_view.tolist() == [8, 9] and (rank() == 0 or torch.cuda.memory_reserved(1) == 0)
            set_device(2)
            return weights.device.index
        assert xspawn.launch(choose, nprocs=2) == [0, 0]
    """)


@only_on_the_stand_in
def test_code_that_sets_the_visible_gpus_is_obeyed(gpu):
    gpu.run(SORTS + CHECK_SORTS)
    gpu.run("""
        def choose():
            os.environ["CUDA_VISIBLE_DEVICES"] = "2"
            check(0)
            return torch.cuda.get_device_properties(0).uuid.bytes[0]
        assert [in_worker(choose), *xspawn.launch(choose, nprocs=2)] == [2, 2, 2]
    """)


def test_without_a_gpu_a_global_fails_only_where_it_needs_one(gpu):
    out = gpu.attempt("""
        layer = torch.nn.Linear(3, 2).cuda()
        layer.twin, wanted = layer.weight, layer.weight.tolist()
        def use():
            assert weights.cpu().tolist() == [[0, 1, 2], [3, 4, 5]] and weights.shape == (2, 3)
            assert layer.cpu().twin is layer.weight and layer.weight.tolist() == wanted
            assert type(layer.weight) is torch.nn.Parameter and layer.weight.requires_grad
            return weights.tolist()
        xspawn.launch(use, nprocs=1, env={"CUDA_VISIBLE_DEVICES": ""})
    """)
    assert out.error == "RuntimeError" and "was on cuda:0, and rank 0 sees no GPU" in out.text


def test_a_loaders_workers_stay_off_the_device(gpu):
    gpu.run("""
        class Data(torch.utils.data.Dataset):
            def __init__(self): self.unused = weights
            def __len__(self): return len(weights)
            def __getitem__(self, index): return weights.sum() if index > 9 else torch.cuda.is_initialized()
        def load():
            return [bool(x) for x in torch.utils.data.DataLoader(Data(), num_workers=1)]
        assert [load(), *xspawn.launch(load, nprocs=1)] == [[False, False]] * 2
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
        ("found = torch.ones(1).cuda().device; assert weights.device == found", [0, 1, 2]),
    ],
)
def test_a_rank_takes_only_its_own_gpu_unless_it_names_another(gpu, code, devices):
    gpu.run(f"""
        layer = torch.nn.Linear(3, 2).cuda()
        def train():
            {code}
            return found.index, contexts(), layer.weight.tolist()
    """)
    found, weight = gpu.value("xspawn.launch(train, nprocs=3), layer.weight.tolist()")
    assert [(index, values) for index, _, values in found] == [(index, weight) for index in devices]
    # torch itself opens every GPU for a copy between two.
    assert all(found[own][1] == [own] for own, index in enumerate(devices) if own == index)


@only_on_the_stand_in
def test_mp_spawns_ranks_have_their_own_gpu_and_a_pools_workers_the_notebooks(gpu):
    out = gpu.run(
        "torch.multiprocessing.spawn(lambda n: print(n, weights.device, contexts()), nprocs=2)"
    )
    assert "0 cuda:0 [0]" in out.text and "1 cuda:1 [1]" in out.text
    assert gpu.value("in_worker(lambda: (weights.tolist()[1], contexts()))") == ([3, 4, 5], [0])


@only_on_the_stand_in
def test_results_take_one_gpu_in_the_kernel(variables, start_kernel):
    kernel = start_kernel(PRELUDE, env=variables)
    kernel.run("""
        own = torch.ones(1).to("cuda:1")
        found = xspawn.launch(lambda: torch.tensor([rank()]).to(rank()), nprocs=3)
        assert [(each.device.index, each.item()) for each in found] == [(1, 0), (1, 1), (1, 2)]
        assert contexts() == [1]
        %ranks start 2
        xspawn.ranks["part"] = [own, own]
        assert xspawn.ranks["part.device.index, contexts()"] == [(0, [0]), (1, [1])]
        assert [each.device.index for each in xspawn.ranks["part"]] == [1, 1] and contexts() == [1]
    """)
    out = kernel.run("""
        full = torch.empty(900 << 20, dtype=torch.uint8, device="cuda:1")
        def make():
            return torch.empty(200 << 20 if rank() == 0 else 0, dtype=torch.uint8, device="cuda:0")
        assert xspawn.launch(make, nprocs=2)[0].is_cpu
    """)
    assert "cuda:1 has no room" in out.text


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
        notebook_launcher(lambda: print("clean", torch.cuda.is_initialized()), num_processes=2)
        notebook_launcher(lambda: print(weights.tolist()[0]), num_processes=2)
    """)
    assert out.text.count("clean False") == out.text.count("[0.0, 1.0, 2.0]") == 2
    assert "not supported" not in out.text


@only_on_the_stand_in
def test_lightnings_fsdp_strategy_starts_its_ranks(gpu):
    out = gpu.run("""
        import lightning
        def report(fabric):
            print("on", fabric.device, weights.device, fabric.world_size, contexts())
        strategy = lightning.fabric.strategies.FSDPStrategy(process_group_backend="gloo")
        lightning.Fabric(accelerator="cuda", devices=2, strategy=strategy).launch(report)
    """)
    assert "on cuda:0 cuda:0 2 [0]" in out.text and "on cuda:1 cuda:1 2 [1]" in out.text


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
        "a sharded model comes back whole",
        "a stop keeps the ranks in step",
    ], done.stdout
    assert done.stdout.count("pass  ") == 8 and done.returncode == 1
