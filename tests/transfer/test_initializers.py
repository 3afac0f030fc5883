"""@xspawn.initializer runs once in every present and future worker, before its next task."""

import subprocess
import sys

from conftest import with_both_kinds

SET_UP = """
    MASK = 0o027
    @xspawn.initializer
    def set_up():
        os.environ["RUNS"] = os.environ.get("RUNS", "") + "a"
        os.umask(MASK)
    def look(_=None):
        os.umask(mask := os.umask(0))
        return os.environ.get("RUNS"), mask
"""


@with_both_kinds
def test_it_runs_once_in_every_sort_of_worker(xspawn, kernel, forks):
    kernel.run("live = mp.Pool(1, maxtasksperchild=3)\nlive.apply(int);")
    kernel.run(SET_UP)
    out = kernel.run("""
        import joblib
        once = ("a", 0o027)
        assert look()[0] is None
        assert [live.apply(look) for _ in range(4)] == [once] * 4
        assert run_process(lambda: sys.exit(look() != once)) == 0
        assert joblib.Parallel(2)(joblib.delayed(look)(n) for n in range(3)) == [once] * 3
        with ProcessPoolExecutor(1, initializer=os.umask, initargs=(0o077,)) as executor:
            assert executor.submit(look).result() == ("a", 0o077)
            assert executor.submit(lambda: in_worker(look)).result() == ("aa", 0o027)
        assert xspawn.launch(look, nprocs=2) == [once] * 2
        assert xspawn.attach(xspawn.launch(look, nprocs=1, detach=True)) == [once]
        live.terminate()
    """)
    assert "xspawn:" not in out.text.replace("xspawn: job", "")
    rows = kernel.run("xspawn.explain(look)").text.splitlines()
    assert ["set_up", "initializer", "In[2]"] in [row.split()[:3] for row in rows]


@with_both_kinds
def test_its_failure_is_raised_until_it_is_defined_again(kernel, forks):
    kernel.run("live = ProcessPoolExecutor(1)\nlive.submit(int).result();")
    kernel.run("@xspawn.initializer\ndef set_up():\n    raise OSError('no licence')")
    for call in ("live.submit(int).result()",) * 2 + (
        "in_worker(int)",
        "xspawn.launch(int, nprocs=1)",
    ):
        out = kernel.attempt(call)
        assert "no licence" in out.text and "The initializer `set_up`" in out.text and out.error
    assert "no licence" in kernel.run("assert run_process(int) == 1").text
    kernel.run(SET_UP)
    assert kernel.value("live.submit(look).result()") == ("a", 0o027)


def test_persistent_ranks_and_a_kept_module_run_it(kernel):
    kernel.run("%ranks start 1")
    kernel.run(SET_UP)
    assert "('a', 23)" in kernel.run("%%ranks\nprint(look())").text
    kernel.run("module = xspawn.extract(look, to='kept')")
    code = f"import {kernel.value('module.name')} as m; print(m.look())"
    said = subprocess.check_output([sys.executable, "-c", code], cwd=kernel.folder / "kept")
    assert said == b"('a', 23)\n"


def test_what_could_not_run_is_refused_at_once(notebook):
    for text, why in {
        "xspawn.initializer(lambda: 1)": "a function with a name",
        "xspawn.initializer(3)": "a function with a name",
        "@xspawn.initializer\ndef needy(rank): pass": "without arguments",
        "@xspawn.initializer\nasync def waiting(): pass": "would not run its body",
    }.items():
        out = notebook.attempt(text)
        assert "TypeError" in out.error and why in out.text
