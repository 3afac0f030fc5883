"""Workers forked from a template, and large values in shared memory."""

import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import psutil
import pytest

from harness import AWAIT_TEMPLATE, having_word, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.clean_workers]

HOW = """
def how_started():
    from xspawn._base import roles
    workers = (row["identity"] for row in roles.current.relay.list())
    return next(who["why_cold"] for who in workers if who["pid"] == os.getpid())
"""


@pytest.fixture
def library(tmp_path):
    """An installed library's folder, by way of the user's site-packages."""
    folder = Path(sysconfig.get_path("purelib", "posix_user", {"userbase": tmp_path / "user"}))
    folder.mkdir(parents=True)
    return folder


@pytest.fixture
def warm(start_kernel, library):
    kernel = start_kernel(env={"PYTHONUSERBASE": str(library.parents[2]), "PYTHONNOUSERSITE": ""})
    kernel.run(HOW)
    return kernel


def why_cold(kernel):
    return kernel.value("in_worker(how_started)")


def test_a_template_gets_ready_by_itself_and_its_workers_are_real_children(warm):
    warm.run("import numpy")
    wait_until(lambda: re.search("template +ready", warm.run("%xspawn ps").text))
    assert why_cold(warm) == ""
    warm.run("assert (in_worker(os.getppid), run_process(sys.exit, 3)) == (os.getpid(), 3)")
    assert warm.value("__import__('subprocess').call('exit 3', shell=True)") == 3


@pytest.mark.cross_section
def test_a_workers_workers_are_warm_and_see_its_environment(warm):
    warm.await_template()
    warm.run("""
        def outer():
            os.environ["RANK"] = "7"
            return in_worker(lambda: (how_started(), os.getppid(), os.environ["RANK"])), os.getpid()
        with ProcessPoolExecutor(1) as pool:
            inner, pid = pool.submit(outer).result()
        assert inner == ("", pid, "7"), inner
    """)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("os.environ['OMP_NUM_THREADS'] = '1'", "OMP_NUM_THREADS"),
        ("os.umask(0o027)", "umask"),
        ("open(stamp.__file__, 'a').write('NEW = 1')", "installed package changed"),
        (
            "os.mkdir(os.path.dirname(stamp.__file__) + '/new-1.0.dist-info')",
            "installed package changed",
        ),
        ("open('stamp.py', 'w').close()", "name of an installed module"),
        ("os.environ['XSPAWN_WARM'] = '0'", "turned off"),
    ],
)
def test_a_stale_template_is_not_used_and_ps_says_why(warm, library, change, reason):
    (library / "stamp.py").write_text("")
    warm.run("import stamp")
    warm.await_template()
    assert why_cold(warm) == ""
    out = warm.run(f"{change}\npool = mp.Pool(1)\n%xspawn ps")
    assert re.search(f"worker 1 .*cold: .*{reason}", out.text), out.text


def test_code_that_sets_a_variable_before_an_import_starts_cold(warm, library):
    (library / "reader.py").write_text("import os\nTHREADS = os.environ.get('OMP_NUM_THREADS')")
    warm.run("import reader")
    warm.await_template()
    warm.run("""
        def late():
            os.environ["OMP_NUM_THREADS"] = "3"
            import reader
            return reader.THREADS
        assert in_worker(late) == "3"
        with ProcessPoolExecutor(1) as executor:
            assert executor.submit(late).result() == "3"
    """)
    out = warm.run("with mp.Pool(1) as used:\n    used.apply(abs, (1,)); used.apply(late)")
    assert "its code sets OMP_NUM_THREADS" in out.text


@pytest.mark.cross_section
@pytest.mark.parametrize(
    ("source", "offence"),
    [
        (
            "import threading, time\nthreading.Thread(target=time.sleep, args=(99,), daemon=True).start()",
            "starts a thread",
        ),
        ("device = open('/dev/zero')", "keeps /dev/zero open"),
        ("import os, sys\nif 'template' in sys.argv: os._exit(1)", "ends the interpreter"),
        ("import sys, colorsys\nassert 'template' not in sys.argv", "fails to import"),
    ],
)
def test_an_unsafe_import_is_left_out(warm, library, source, offence):
    (library / "risky.py").write_text(source)
    (library / "safe.py").write_text("import os\nIMPORTED_BY = os.getpid()")
    warm.run("import risky, safe")
    warm.await_template()
    assert f"leave out risky: it {offence}" in warm.run("%xspawn ps").text
    assert warm.value("in_worker(lambda: (how_started(), safe.IMPORTED_BY != os.getpid()))") == (
        "",
        True,
    )


def test_many_ways_to_an_unsafe_import_cost_few_templates(warm, library, tmp_path):
    """As in torch 2.7, where dozens of modules lead to one that writes and imports a module."""
    (scratch := tmp_path / "scratch").mkdir()
    (tries := tmp_path / "tries").touch()
    (big := library / "big").mkdir()
    (big / "__init__.py").touch()
    (big / "generator.py").write_text(
        "import sys, tempfile\n"
        f"folder = tempfile.TemporaryDirectory(dir={str(scratch)!r})\n"
        "with open(folder.name + '/generated.py', 'w') as file: file.write('ANSWER = 42')\n"
        "sys.path.append(folder.name)\n"
        "from generated import ANSWER\n"
        f"with open({str(tries)!r}, 'a') as file: file.write('x' * ('template' in sys.argv))\n"
    )
    ways = [f"big.way{n}" for n in range(20)]
    for n in range(20):
        (big / f"way{n}.py").write_text("from big.generator import ANSWER")
    for path in big / "early.py", library / "safe.py":
        path.write_text("import os\nIMPORTED_BY = os.getpid()")
    warm.run(f"""
        def use():
            import big.early, {", ".join(ways)}, safe
            return big.way19.ANSWER, os.getpid() in (big.early.IMPORTED_BY, safe.IMPORTED_BY)
        def in_executor():
            with ProcessPoolExecutor(1) as executor:
                return executor.submit(use).result()
    """)
    assert warm.value("in_executor()") == (42, True)
    warm.await_template()
    assert tries.read_text() == "xxx"
    assert "leave out untried parts of big" in warm.run("%xspawn ps").text
    assert list(scratch.iterdir()) == []
    assert warm.value("in_executor()") == (42, False)


def test_a_template_enters_a_circle_of_imports_where_the_worker_did(warm, library):
    (library / "outer.py").write_text("EARLY = 1\nfrom inner import IMPORTED_BY")
    (library / "inner.py").write_text(
        "import os\nfrom outer import EARLY\nIMPORTED_BY = os.getpid()"
    )
    warm.run("def imported_here():\n    import outer\n    return outer.IMPORTED_BY == os.getpid()")
    assert warm.value("in_worker(imported_here)")
    warm.await_template()
    assert not warm.value("in_worker(imported_here)")
    assert "leave out" not in warm.run("%xspawn ps").text


def test_templates_learn_what_workers_import_but_never_the_users_modules(warm, library):
    for path in (library / "heavy.py", warm.folder / "mine.py"):
        path.write_text("import os\nIMPORTED_BY = os.getpid()")
    warm.run("""
        def imported_here():
            import heavy, mine
            return [module.IMPORTED_BY == os.getpid() for module in (heavy, mine)]
        assert in_worker(imported_here) == [True, True]
    """)
    warm.await_template()
    assert warm.value("in_worker(imported_here)") == [False, True]


def test_a_killed_template_costs_only_time(warm):
    warm.await_template()
    for child in having_word("template", psutil.Process(warm.pid).children()):
        child.kill()
    assert why_cold(warm) != ""
    warm.await_template()
    assert why_cold(warm) == ""


# The template forks while a process is packed, and `act` runs at that moment.
START_WITH = """
class Packed:
    def __reduce__(self): return int, (act() or 0,)
def start_with():
    receiver, sender = mp.Pipe(duplex=False)
    child = mp.Process(target=lambda _: sender.send(how_started()), args=(Packed(),))
    child.start(), child.join()
    return receiver.recv()
"""


def templates_of(kernel):
    return having_word("template", kernel.processes())


def test_a_start_that_is_interrupted_while_it_is_packed_leaves_no_fork(warm):
    warm.run(START_WITH + "def act(): print('packing'), time.sleep(300)")
    warm.await_template()
    before = templates_of(warm)
    out = warm.interrupt_when("start_with()", lambda _: len(templates_of(warm)) > len(before) + 1)
    assert "KeyboardInterrupt" in out.text
    assert templates_of(warm) == before
    assert why_cold(warm) == ""


def test_a_fork_that_is_killed_while_its_process_is_packed_costs_only_time(warm):
    warm.run(START_WITH + "def act():\n    while not os.path.exists('go'): time.sleep(0.01)")
    warm.await_template()
    before = templates_of(warm)
    out = warm.start("print(start_with())")
    wait_until(lambda: len(templates_of(warm)) == len(before) + 2)
    [fork] = [each for each in templates_of(warm) if each not in before and not each.children()]
    fork.kill()
    wait_until(lambda: fork.status() == psutil.STATUS_ZOMBIE)
    (warm.folder / "go").touch()
    assert warm.finish(out).text == "the template had gone\n"
    assert not fork.is_running()


def test_a_fork_outlasts_a_packing_that_is_longer_than_a_template_may_idle(start_kernel):
    kernel = start_kernel(env={"XSPAWN_WARM_IDLE": "2"})
    kernel.run(HOW + START_WITH + "def act(): time.sleep(3)")
    assert kernel.run(AWAIT_TEMPLATE + "print(repr(start_with()))").text == "''\n"


def test_threads_that_start_workers_at_once_share_a_template(warm):
    warm.run(START_WITH + "def act(): time.sleep(0.01)")
    warm.await_template()
    warm.run("""
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(4) as threads:
            found = list(threads.map(lambda _: start_with(), range(16)))
    """)
    assert warm.value("found") == [""] * 16


def test_a_notebook_without_workers_pays_nothing(start_kernel):
    kernel = start_kernel(prelude="import json, numpy")
    assert [process.pid for process in kernel.processes()] == [kernel.pid]
    assert kernel.value("__import__('xspawn')._base.roles.current.opened_workspace") is None


def test_an_idle_template_is_released(start_kernel):
    kernel = start_kernel(env={"XSPAWN_WARM_IDLE": "1"})
    wait_until(lambda: templates_of(kernel))
    wait_until(lambda: not templates_of(kernel))
    kernel.run("1 + 1")
    assert not templates_of(kernel)
    assert kernel.value("in_worker(abs, -1)") == 1


@pytest.fixture(scope="session")
def pthreads_openblas():
    """The OpenBLAS that pip's numpy has, which starts threads as it is loaded. ./dev installs it."""
    return str(Path(os.environ["CONDA_PREFIX"]).parent / "pthreads" / "lib" / "libopenblas.so.0")


def test_warm_start_works_with_a_threaded_openblas(start_kernel, pthreads_openblas):
    kernel = start_kernel(env={"LD_PRELOAD": pthreads_openblas, "OPENBLAS_NUM_THREADS": "2"})
    kernel.run(HOW + "import numpy as np, threadpoolctl")
    assert "pthreads" in kernel.value(
        "[each.get('threading_layer') for each in threadpoolctl.threadpool_info()]"
    )
    kernel.await_template()
    for _ in range(5):
        assert kernel.value(
            "in_worker(lambda: (how_started(), float((np.ones((500, 500)) @ np.ones((500, 500)))[0, 0])))"
        ) == ("", 500)


def stored_bytes(kernel):
    folders = kernel.value("__import__('xspawn')._base.roles.current.workspace['value_folders']")
    return sum(path.stat().st_size for folder in folders for path in Path(folder).glob("value-*"))


@pytest.mark.parametrize(
    ("make", "change"),
    [
        ("np.ones(5_000_000)", "big += 1"),
        ("pd.DataFrame(np.ones((2_500_000, 2)))", "big.iloc[:, 0] = 2.0"),
        ("torch.ones(10_000_000)", "big += 1"),
    ],
    ids=["numpy", "pandas", "torch"],
)
def test_a_large_value_is_stored_once_and_released(notebook, make, change):
    notebook.run(f"import numpy as np, pandas as pd, torch, psutil\nbig = {make}")
    before = stored_bytes(notebook)
    use = """
        def private_bytes(_):
            return float(np.asarray(big).sum()) and sum(m.anonymous for m in psutil.Process().memory_maps() if "value-" in m.path)
        with mp.Pool(2) as pool:
            assert pool.map(private_bytes, range(2), 1) == [0, 0]
    """
    for release in (change, "del big"):
        notebook.run(use)
        notebook.run(use)
        assert 40_000_000 <= stored_bytes(notebook) - before < 41_000_000
        notebook.run(release)
        assert stored_bytes(notebook) - before < 1_000_000


def can_mount():
    return (
        shutil.which("unshare")
        and subprocess.call(["unshare", "-rm", "true"], stderr=subprocess.DEVNULL) == 0
    )


@pytest.mark.skipif(not can_mount(), reason="needs a private mount namespace")
def test_tiny_shared_memory_is_only_slower_and_a_full_disk_is_an_error(start_kernel, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mounts = 'mount -t tmpfs -o size=1m shm /dev/shm && mount -t tmpfs -o size=30m disk "$TMPDIR" && exec "$@"'
    kernel = start_kernel(
        command_prefix=["unshare", "-rm", "sh", "-c", mounts, "sh"], env={"TMPDIR": str(disk)}
    )
    kernel.run("import numpy as np\nfits, huge = np.ones(2_000_000), np.ones(5_000_000)")
    assert kernel.value("in_worker(lambda: float(fits.sum()))") == 2_000_000
    out = kernel.attempt("in_worker(lambda: huge.sum())")
    assert out.error == "OSError"
    assert "TMPDIR" in out.text
    assert kernel.value("in_worker(abs, -1)") == 1


@pytest.mark.libraries
def test_numexprs_threads_do_not_make_pandas_cold(kernel):
    kernel.run("import numexpr, numpy as np, pandas")
    kernel.await_template()
    assert "leave out" not in kernel.run("%xspawn ps").text
    kernel.run("""
        def total(): return numexpr.evaluate("a + 1", {"a": np.ones(10**6)}).sum()
        assert in_worker(total) == 2e6
    """)


def test_workers_wait_for_a_template_that_imports_beside_the_notebook(start_kernel):
    kernel = start_kernel(prelude="")
    kernel.run("""
        import multiprocessing as mp, torch
        def seed(_): return id(torch.Tensor)
        with mp.Pool(3) as pool:
            addresses = set(pool.map(seed, range(30), 1))
    """)
    assert kernel.value("len(addresses)") == 1
    assert "cold" not in kernel.run("with mp.Pool(1):\n    %xspawn ps").text


@pytest.mark.parametrize("damage", [None, b"\xff\x00", b"xml.gone\nos; exit()\nxml.do"])
def test_what_workers_imported_is_remembered_across_kernels(start_kernel, tmp_path, damage):
    ask = "in_worker(lambda: ('xml.dom.minidom' in sys.modules, __import__('xml.dom.minidom'))[0])"
    seen = []
    for _ in range(2):
        kernel = start_kernel(env={"XSPAWN_CACHE_DIR": str(tmp_path / "cache")})
        kernel.run("import xml")
        kernel.await_template()
        seen.append(kernel.value(ask))
        [file] = wait_until(lambda k=kernel: k.run("1") and list(tmp_path.glob("cache/*")))
        if damage:
            file.write_bytes(damage)
    assert seen == [False, not damage]


def test_ranks_and_other_workers_share_a_template_where_their_threads_are_alike(start_kernel):
    kernel = start_kernel(env={"XSPAWN_THREADS": "1"})
    kernel.run("xspawn.launch(int, nprocs=2), in_worker(int)")
    kernel.await_template()
    own = "xspawn._workers.spawner.current()"
    for start in ("xspawn.launch(int, nprocs=2)", "in_worker(int)"):
        assert kernel.value(f"{start}, {own}.last_why_cold")[1] == ""
    kernel.await_template()
    assert len(kernel.value(f"{own}.starter.describe()")["templates"]) == 1


def test_a_library_that_goes_through_all_variables_does_not_make_a_new_port_cold(warm, library):
    (library / "sifter.py").write_text(
        "import os\nOWN = [v for k, v in os.environ.items() if k == 'X']"
    )
    warm.run("os.environ['MASTER_PORT'] = '29500'")
    warm.run("import sifter")
    warm.await_template()
    warm.run("os.environ['MASTER_PORT'] = '29501'")
    assert why_cold(warm) == ""
    assert warm.value("in_worker(os.getenv, 'MASTER_PORT')") == "29501"
