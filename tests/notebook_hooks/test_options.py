"""The configuration file, and the limits that an instructor sets with it."""

import json
import re

import pytest


@pytest.fixture
def configured(start_kernel, tmp_path):
    def start(text, **variables):
        (tmp_path / "xspawn.json").write_text(text if isinstance(text, str) else json.dumps(text))
        return start_kernel(env={"JUPYTER_CONFIG_PATH": str(tmp_path), **variables})

    return start


def test_the_magic_beats_a_variable_which_beats_the_file(configured):
    kernel = configured(
        {"max_workers": 5, "threads": 3, "output_cap": "2K"},
        XSPAWN_THREADS="2",
        XSPAWN_MAX_WORKERS="6",
    )
    kernel.run("%xspawn config max_workers 7")
    table = kernel.run("%xspawn config").text
    for row in (
        "max_workers +7 +%xspawn config",
        "threads +2 +XSPAWN_THREADS",
        "output_cap +2048 .*xspawn.json",
        "warm +1 +default",
    ):
        assert re.search(row, table), table


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"max_worker": 4}', "there is no option 'max_worker' .*xspawn.json"),
        ('{"threads": "many"}', "threads in .*xspawn.json must be a whole number, not 'many'"),
        ('{"max_workers": 0}', "max_workers in .* must be a positive whole number"),
        ('{"threads": 1,\n}', "xspawn.json cannot be read as JSON.*line 2"),
    ],
)
def test_a_wrong_file_is_named(configured, text, message):
    assert re.search(message, configured(text).attempt("run_process(print)").text)


def test_a_wrong_variable_is_named(configured):
    kernel = configured({}, XSPAWN_THREDS="1")
    kernel.run("run_process(print)")
    shown = "".join(out.text for out in kernel.outputs.values())
    assert shown.count("XSPAWN_THREDS is set, but is no option") == 1


def test_limits_on_workers_threads_and_shared_memory(configured):
    kernel = configured({"max_workers": 1, "threads": 1, "shared_memory": "3M"})
    kernel.run("""
        import numpy as np, threadpoolctl
        small, large = np.ones(250_000), np.ones(1_000_000)
        def look():
            small @ small, large @ large
            files = [line.split()[5] for line in open("/proc/self/maps") if "/value-" in line]
            sizes = {os.path.getsize(file): file.startswith("/dev/shm") for file in files}
            return sizes, {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
        pool = mp.Pool()
    """)
    assert kernel.value("len(pool._pool)") == 1
    assert kernel.value("pool.apply(look)") == ({2_000_000: True, 8_000_000: False}, {1})
    assert "already has 1 live workers" in kernel.attempt("run_process(print)").text
