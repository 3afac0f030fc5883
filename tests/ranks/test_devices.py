"""What GPUs need, as far as a CPU build of torch shows it. `./dev cuda` has the rest."""

import re
from importlib.metadata import version

import pytest

from harness import Kernel

pytestmark = pytest.mark.slow

TORCH = tuple(map(int, version("torch").split(".")[:2]))
PRELUDE = """
import multiprocessing as mp, os, time, torch, torch.distributed as dist, xspawn
def rank():
    return int(os.environ["RANK"])
"""


@pytest.fixture(scope="module")
def with_torch(tmp_path_factory):
    variables = {"XSPAWN_HANG_AFTER": "2"}
    if TORCH <= (2, 10):  # Else it does not record gloo's collectives, which stand in for NCCL's.
        variables["TORCH_FR_BUFFER_SIZE"] = "100"
    with Kernel(tmp_path_factory.mktemp("torch"), env=variables) as kernel:
        kernel.run(PRELUDE)
        kernel.await_template()
        yield kernel


def test_programs_draw_no_warning_about_forks(start_kernel, fake_cuda):
    kernel = start_kernel(
        "import ctypes, subprocess; ctypes.CDLL('libcuda.so.1').cuInit(0)", env=fake_cuda
    )
    out = kernel.run("!echo hello\nsubprocess.run(['true'], preexec_fn=lambda: None);")
    assert out.text.split() == ["hello"]


def test_a_job_whose_result_will_not_load_is_kept(xspawn, kernel):
    out = kernel.attempt("""
        class Fussy:
            def __reduce__(self):
                return open, ("needed",)
        xspawn.launch(Fussy, nprocs=1, engine="mpi")
    """)
    [job] = re.findall(r"The job is kept.*attach\('(\w+)'\)", out.text)
    (kernel.folder / "needed").write_text("here")
    assert kernel.value(f"xspawn.attach({job!r})[0].read()") == "here"


def test_results_keep_tied_weights_and_are_ordinary_tensors(with_torch):
    with_torch.run("""
        def make():
            layer = torch.nn.Linear(2, 2)
            layer.twin = layer.weight
            return layer.state_dict(), torch.empty(0), torch.ones(2, dtype=torch.bfloat16)
        [(state, empty, half)] = xspawn.launch(make, nprocs=1)
        assert state["twin"].data_ptr() == state["weight"].data_ptr() and empty.shape == (0,)
        assert half.resize_(99)[:2].tolist() == [1, 1]
    """)


def test_a_stored_cuda_tensor_opens_without_a_gpu_and_never_computes_on_the_cpu(with_torch):
    """The arguments are those that kept modules have held since their first release."""
    with_torch.run("""
        from xspawn import _stored
        storage = _stored._new_waiting_storage(bytes(range(6)), "cuda:0")
        row = _stored._new_waiting_tensor(storage, torch.Tensor, torch.uint8, (3, (3,), (1,)), False)
        _stored._set_tensor_state(row, (None, {"note": "kept"}))
        assert (row.shape, row.cpu().tolist(), row.note) == ((3,), [3, 4, 5], "kept")
        assert xspawn.launch(lambda: row.cpu().tolist(), nprocs=1) == [[3, 4, 5]]
        ordinary = torch.zeros(3, dtype=torch.uint8)
    """)
    for use in ("row + 1", "torch.tensor(row)", "ordinary.add_(row)", "ordinary.data = row"):
        assert with_torch.attempt(use).error == "RuntimeError", use
    assert "was on cuda:0, and this process sees no GPU" in with_torch.attempt("row.sum()").text
    with_torch.run("del row")


@pytest.mark.skipif(TORCH <= (2, 7), reason="this torch records only NCCL's collectives")
def test_a_rank_that_waits_after_its_collective_has_returned_is_noticed(with_torch):
    code = """
        def train():
            dist.init_process_group("gloo")
            while rank() == 1:
                time.sleep(0.01)
            work = dist.all_reduce(torch.ones(1), async_op=True)
            work.get_future().wait()  # As NCCL's ranks do, it waits outside torch.distributed.
        xspawn.launch(train, nprocs=2)
    """
    out = with_torch.interrupt_when(code, lambda out: "Nothing has been stopped" in out.text)
    assert re.search(r"waiting for .* rank 0 in .* at In\[\d+\] line 6", out.text), out.text


@pytest.mark.parametrize("name", ["CUDA", "HIP", "ROCR"])
def test_nccl_is_not_refused_to_ranks_that_have_chosen_a_device(with_torch, name):
    out = with_torch.attempt(f"""
        def train():
            os.environ["{name}_VISIBLE_DEVICES"] = str(rank())
            dist.init_process_group("nccl")
        xspawn.launch(train, nprocs=2)
    """)
    assert "doesn't have NCCL" in out.text and "needs a GPU for each" not in out.text


def test_nccl_is_not_refused_where_an_engine_gives_out_the_devices(with_torch):
    out = with_torch.attempt(
        "xspawn.launch(lambda: dist.init_process_group('nccl'), nprocs=2, engine='mpi')"
    )
    assert "doesn't have NCCL" in out.text and "needs a GPU for each" not in out.text


def test_other_makers_gpus_are_counted(notebook):
    (notebook.folder / "torch.py").write_text("class cuda:\n    device_count = lambda: 3")
    found = notebook.value(
        f"xspawn.launch(int, nprocs='gpu', env={{'PYTHONPATH': {str(notebook.folder)!r}}})"
    )
    assert found == [0, 0, 0]


def test_an_import_that_met_the_driver_with_hidden_gpus_is_left_out(
    start_kernel, fake_cuda, tmp_path
):
    site = tmp_path / "site-packages"
    site.mkdir()
    (site / "prober.py").write_text("import ctypes\nctypes.CDLL('libcuda.so.1').cuInit(0)")
    kernel = start_kernel(env={**fake_cuda, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(site)})
    kernel.run("import prober")
    kernel.await_template()
    assert "leave out prober: it loads CUDA's driver while" in kernel.run("%xspawn ps").text


def test_settings_for_gpus_follow(start_kernel):
    kernel = start_kernel(PRELUDE)
    kernel.run("""
        import torch._dynamo, torch._inductor.config
        has_parts = torch.__version__ >= "2.8"
        def read():
            backends, cuda = torch.backends, torch.backends.cuda
            return (
                torch.get_float32_matmul_precision() if not has_parts else [
                    each.fp32_precision for each in
                    (backends, cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul)
                ],
                cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled(),
                cuda.cudnn_sdp_enabled(), cuda.matmul.allow_bf16_reduced_precision_reduction,
                torch._dynamo.config.cache_size_limit, torch._inductor.config.max_autotune,
                torch._inductor.config.triton.cudagraphs, torch.is_anomaly_enabled(),
            )
        pool = mp.Pool(1)
    """)
    for change in (
        "torch.set_float32_matmul_precision('high')",
        "torch.backends.cudnn.conv.fp32_precision = 'ieee'; torch.backends.cuda.matmul.fp32_precision = 'ieee'",
        "torch.backends.fp32_precision = 'tf32'",
        "torch.backends.cuda.enable_flash_sdp(False); torch.backends.cuda.enable_cudnn_sdp(False)",
        "torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False",
        "torch._dynamo.config.cache_size_limit = 77",
        "torch._inductor.config.max_autotune = torch._inductor.config.triton.cudagraphs = True",
        "torch.autograd.set_detect_anomaly(True)",
    ):
        if "fp32_precision" in change and not kernel.value("has_parts"):
            continue
        before = kernel.value("read()")
        kernel.run(change)
        assert before != kernel.value("read()") == kernel.value("pool.apply(read)"), change
    assert kernel.value("xspawn.launch(read, nprocs=1)") == [kernel.value("read()")]
