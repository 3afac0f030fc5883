"""What is particular to a hosted notebook: old libraries, and an install after cells have run."""

import re
import tomllib

import pytest

from harness import ROOT

pytestmark = pytest.mark.extension


@pytest.fixture
def hosted(start_kernel):
    return start_kernel(prelude="", name="python3")


def test_this_environment_has_the_declared_lower_bounds(hosted):
    for need in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]:
        name, least = need.split(">=")
        assert hosted.value(
            f"__import__('importlib.metadata').metadata.version({name!r})"
        ).startswith(least)


def test_an_install_in_the_running_kernel_after_cells_have_run(hosted, fake_cuda, tmp_path):
    hosted.run(f"""
        import ctypes, inspect, multiprocessing as mp, sys, torch
        ctypes.CDLL("{fake_cuda["LD_LIBRARY_PATH"]}/libcuda.so.1").cuInit(0)
        data = torch.arange(4.0)
        def total(rank):
            return data[rank::2].sum().item() / rank
        with mp.Pool(1) as pool: pool.map(abs, [1])
    """)
    [wheel] = ROOT.glob("dist/xspawn-*-cp313-*.whl")
    site = tmp_path / "site-packages"
    hosted.run(
        f"%pip install -q --no-index --no-deps --target {site} {wheel}\nsys.path.insert(0, '{site}')"
    )
    hosted.run("%load_ext xspawn\nimport xspawn; pool = mp.Pool(1)")
    assert hosted.value("xspawn.__file__").startswith(str(site))
    assert hosted.value("pool.apply(total, [1]), pool.apply(inspect.getsource, [total])[:9]") == (
        4,
        "def total",
    )
    out = hosted.attempt("xspawn.launch(total, [0], nprocs=1)")
    assert re.search(r"In\[1\], line 5, in total.*ZeroDivisionError", out.text, re.DOTALL), out.text


def test_the_kernelspec_is_ipykernel_with_the_extension(kernel):
    assert kernel.value("type(get_ipython().kernel).__module__") == "ipykernel.ipkernel"
    assert kernel.value("in_worker(lambda: mp.get_start_method())") == "spawn"
