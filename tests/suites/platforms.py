"""What a build that cannot fork must do. ./dev portable and ./dev windows run this."""

import importlib.util
import re
import shutil
import sys

import psutil
import pytest

from harness import TESTS, having_word, wait_until
from product import test_cases, test_labs

IS_WINDOWS = sys.platform == "win32"
NEEDS_LINUX = {
    "mpi_engine": "an engine",
    "torchrun_without_a_shared_store": "an engine",
    "job_keeps_its_local_modules": "a detached job",
    "result_survives_a_changed_class": "a detached job",
    "named_script_run_is_kept": "the running of scripts",
    "dataset_with_list_of_tensors": "/proc",
    "string_sets_keep_their_order": "the xeus kernel",
}
# With the POSIX call or program that each uses itself. windows.py has their counterparts.
NEEDS_POSIX = {
    "killed_pool_worker_is_an_error": "kill with SIGKILL",
    "nothing_outlives_the_kernel": "sleep, setsid",
    "segfault_shows_python_stack": "SIGSEGV, which ctypes catches on Windows",
    "forkserver_too": "forkserver",
    "native_and_thread_output": "sh",
    "every_kind_of_write_arrives": "dprintf, echo",
    "initializer_runs_in_every_worker": "umask",
    "mapped_file_is_not_read": "resource, /proc",
    "store_files_removed": "unlink of a mapped file",
    "few_descriptors_error_is_true": "setrlimit",
    "stop_during_start_leaves_no_process": "kill with SIGINT",
    "stop_signals_every_descendant": "kill with SIGINT",
}
LIBRARIES = "torch lightning accelerate matplotlib pandas sklearn sympy mpmath numba scipy joblib networkx".split()
ABSENT = "|".join(name for name in LIBRARIES if not importlib.util.find_spec(name)) or "-"


def can_run(path):
    text = path.read_text(encoding="utf-8")
    return not (
        path.stem in NEEDS_LINUX
        or path.parent.name == "default"  # Only Linux forks by default.
        or "science" in path.parts
        or (IS_WINDOWS and path.stem in NEEDS_POSIX)
        or (path.stem == "run_hides_widget_messages" and not importlib.util.find_spec("ipywidgets"))
        or "# needs: ./dev libraries" in text
        or re.search(rf"(?m)^\s*(import|from) .*\b({ABSENT})\b", text)
    )


@pytest.mark.parametrize(
    "path",
    list(filter(can_run, test_cases.CASES)),
    ids=lambda path: f"{path.parent.name}/{path.stem}",
)
def test_case(start_kernel, path):
    """A cell's first workers come from templates, and any further ones start cold."""
    test_cases.play(start_kernel(prelude=""), path, awaits_templates=True)


@pytest.mark.parametrize("lab", test_labs.LABS[:3], ids=lambda path: path.stem)
def test_lab(xspawn, lab):
    if "matplotlib" in ABSENT:  # conda-forge has none for Windows. What is drawn goes nowhere.
        (xspawn.folder / "matplotlib").mkdir()
        shutil.copy(TESTS / "suites/pyplot.py", xspawn.folder / "matplotlib")
    test_labs.check_lab(xspawn, lab, has_figures="matplotlib" not in ABSENT)


TEMPLATES = "__import__('xspawn')._workers.spawner.current().starter.describe()"


def templates(kernel):
    return [each["pid"] for each in kernel.value(TEMPLATES)["templates"]]


def test_each_template_becomes_one_worker_with_its_imports_done(kernel):
    kernel.run("import numpy")
    kernel.await_template()
    ready = templates(kernel)
    kernel.run("""
        def look(queue):
            queue.put((os.getpid(), "numpy" in sys.modules, os.getcwd(), sys.modules["numpy"].random.random()))
        os.mkdir("later"); os.chdir("later")
        queue = mp.Queue()
        children = [mp.Process(target=look, args=[queue]) for _ in range(2)]
        [child.start() for child in children]; found = [queue.get() for _ in children]; [child.join() for child in children]
    """)
    first, second = kernel.value("found")
    assert {first[0], second[0]} == set(ready[:2]) and first[3] != second[3]
    assert first[1:3] == second[1:3] == (True, kernel.value("os.getcwd()"))
    kernel.await_template()
    assert len(later := templates(kernel)) == len(ready) and not {*later} & {*ready[:2]}


def test_a_stale_or_dead_template_gives_no_worker(kernel):
    kernel.await_template()
    ready = templates(kernel)
    kernel.run(
        "os.environ['COLOUR'] = 'red'; found = in_worker(lambda: (os.getpid(), os.environ['COLOUR']))"
    )
    assert kernel.value("found[1]") == "red" and kernel.value("found[0]") not in ready
    kernel.await_template()
    for pid in templates(kernel):
        psutil.Process(pid).kill()
    assert kernel.value("in_worker(abs, -3)") == 3


def test_templates_keep_within_their_memory(kernel):
    kernel.await_template()
    size = kernel.value(TEMPLATES)["templates"][0]["memory"]
    kernel.run(f"%xspawn config warm_memory {size * 3 // 2}")
    kernel.await_template()
    assert len(templates(kernel)) == 1
    kernel.run("%xspawn config warm_memory 1M")
    kernel.await_template()
    assert templates(kernel) == [] and kernel.value("in_worker(abs, -3)") == 3
    assert "warm_memory leaves no room" in kernel.run("%xspawn ps").text


def test_a_template_that_outgrows_its_share_leaves_by_itself(start_kernel):
    kernel = start_kernel(prelude="", env={"XSPAWN_WARM_MEMORY": "1M"})
    kernel.run("import multiprocessing")
    wait_until(lambda: not having_word("template", kernel.processes()))
    kernel.run("worker = multiprocessing.Process(target=int); worker.start(); worker.join()")
    assert re.search("had been released|leaves no room", kernel.run("%xspawn ps").text)


def test_an_import_that_fails_there_is_left_out(kernel):
    kernel.run("__import__('xspawn')._workers.spawner.current()._add('nbformat')")
    kernel.run("""
        open("fastjsonschema.py", "w").write("raise ValueError")
        os.environ["PYTHONPATH"] = os.getcwd()
    """)
    kernel.await_template()
    assert kernel.value(TEMPLATES)["left_out"] == {"nbformat": "fails to import"}
    ready = templates(kernel)
    assert kernel.value("in_worker(os.getpid)") in ready


def test_what_the_platform_lacks_is_refused_in_a_sentence(xspawn, kernel):
    for more in "detach=True", "engine='mpi'", "engine='torchrun', wait=False":
        out = kernel.attempt(f"xspawn.launch(int, nprocs=1, {more})")
        assert re.search(r"RuntimeError: detached jobs, .* need Linux; on .*\.\n$", out.text), (
            out.text
        )
    assert kernel.value("list(xspawn.jobs())") == []
    script = xspawn.write("script.py", "pass")
    for words in ["run", script], ["run", "--detach", "--", "anything"]:
        assert re.fullmatch(r"xspawn: .* need Linux; .*\n", xspawn(*words, code=1).stderr)


def test_a_value_that_cannot_go_is_an_error_and_no_fork(kernel):
    out = kernel.run("assert run_process(next, (n for n in [1])) == 1")
    assert re.search("NotSent: .*generator", out.text) and "a fork" not in out.text, out.text


def test_the_doctor(xspawn):
    out = xspawn("doctor", timeout=300).stdout
    assert len(re.findall(r"(?m)^pass ", out)) == 9 and re.search("note +jobs .*need Linux", out), (
        out
    )
    assert re.search(r"ok +kernelspec .*ipykernel with the extension", out) and "cold" not in out
