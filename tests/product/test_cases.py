"""The acceptance notebooks, each with no start method and with spawn, and in ipykernel.

A case is a text notebook in tests/cases, whose cells are separated by "# %%" lines. A cell passes
when it raises nothing and every "#: " directive in it holds.

    #: shows TEXT           the cell's output holds TEXT by the time the cell ends
    #: shows-times N TEXT   ... exactly N times
    #: matches REGEX        ... a match of REGEX (. matches newlines)
    #: hides TEXT           ... does not hold TEXT
    #: later TEXT           TEXT has reached this cell's output by the end of the notebook
    #: displays MIME        the cell displays a value of this type
    #: raises NAME          the cell ends in this exception (* for any)
    #: interrupt-after S    the stop button is pressed S seconds into the cell
    #: within S             the cell ends within S seconds (default 90)
    #: cold REGEX           with warm start on, its workers may start cold for such a reason
    #: clean REGEX          with no method chosen, from here on workers may be clean for such a reason

A line before the first cell can say where a case runs:

    # needs: ./dev libraries    only in that suite's environment
    # needs: no start method    never with spawn chosen for it
    # needs: spawn              never without
    # needs: the package NAME   only where that is installed
    # needs: Python 3.N         only on that version or a later one

The cases in the folder gpu run only in the GPU bundle, which sets REAL_GPU.
"""

import importlib.util
import os
import re
import sys
import time

import pytest

from harness import TESTS

pytestmark = [pytest.mark.chooses_workers, pytest.mark.progress]

FOLDER = TESTS / "cases"
CASES = [
    path
    for path in sorted(FOLDER.rglob("*.case"))
    if path.parent.name != "gpu" or os.environ.get("REAL_GPU")
]

# Keeps how each of the kernel's own workers started.
NOTE_STARTS = """
def _note_starts():
    from xspawn._workers.popen import Enrolled
    enrol, Enrolled.starts = Enrolled._enrol, []
    def noting(self, channels, role, label, how, is_awaited):
        Enrolled.starts.append(tuple(how))
        enrol(self, channels, role, label, how, is_awaited)
    Enrolled._enrol = noting
_note_starts()
del _note_starts
"""
TAKE_STARTS = "[(s := __import__('xspawn')._workers.popen.Enrolled.starts).copy(), s.clear()][0]"
CHOOSE_SPAWN = "__import__('multiprocessing').set_start_method('spawn')"
ASKED_FOR_CLEAN = "(spawn|forkserver) was chosen|ranks are always clean"


def shows_times(out, want):
    count, _, text = want.partition(" ")
    return out.text.count(text) == int(count)


CHECKS = {
    "shows": lambda out, want: want in out.text,
    "shows-times": shows_times,
    "matches": lambda out, want: re.search(want, out.text, re.DOTALL),
    "hides": lambda out, want: want not in out.text,
    "displays": lambda out, want: any(want in data for data in out.displays),
    "raises": lambda out, want: out.error and (want == "*" or want in out.error),
}


def cells_of(path):
    for block in re.split(r"(?m)^# %%.*\n", path.read_text(encoding="utf-8"))[1:]:
        lines = block.splitlines()
        directives = [line[3:].partition(" ")[::2] for line in lines if line.startswith("#: ")]
        yield "\n".join(line for line in lines if not line.startswith("#: ")), directives


def run_cell(kernel, code, options):
    within = float(options.get("within", 90))
    if "interrupt-after" not in options:
        return kernel.attempt(code, within)
    delay = float(options["interrupt-after"])
    due = time.monotonic() + delay
    return kernel.interrupt_when(code, lambda _: time.monotonic() > due, within - delay)


def check_starts(kernel, start, why_cold_allowed, why_clean_allowed):
    starts = kernel.value(f"(lambda: {TAKE_STARTS})()")
    for is_fork, why_kind, why_cold in starts:
        if start in ("default", "extension"):
            assert is_fork or re.search(why_clean_allowed, why_kind), why_kind
        elif is_fork:
            assert why_kind == "fork was chosen"
        elif start == "cold":
            assert why_cold
        elif start == "warm" and why_cold:
            assert why_cold_allowed and re.search(why_cold_allowed, why_cold), why_cold


def starts_for(path):
    """With "default" and "extension" no method is chosen. With the others, spawn is."""
    folder, text = path.parent.name, path.read_text(encoding="utf-8")
    if folder in ("default", "no_workers", "export", "gpu") or "# needs: no start method" in text:
        return ["default", "extension"]
    with_spawn = ["warm", "cold", "spawn-extension"]
    if folder == "clean" or "# needs: spawn" in text:
        return with_spawn
    return ["default", "extension", *with_spawn]


COLD_IN_CI = ("clean", "fidelity", "first")
NOT_IN_IPYKERNEL_IN_CI = ("clean", "fidelity", "ranks", "training", "values")
SLOW_FOLDERS = ("clean", "ranks", "robust", "runs", "sharded", "state", "training")
GPU_FOLDERS = ("ranks", "sharded", "training")
CROSS_SECTION = {
    "default/live_pool_keeps_inherited_value_and_follows-default",
    "first/child_traceback_reaches_cell-extension",
    "first/ddp_from_cells-warm",
}
MAINSTREAM = {
    "libraries/hf_map_num_proc-warm",
    "libraries/hf_trainer_notebook_launcher-warm",
    "libraries/polars_frame_in_pool-extension",
    "libraries/polars_frame_in_pool-warm",
    "values/h5py_dataset_with_open_file-warm",
    "values/sqlalchemy_engine_and_orm-warm",
}


def suite_marks(path, start):
    """Return the marker of the suite that has this run, unless it is one of the main tests."""
    if "science" in path.relative_to(FOLDER).parts:
        return [pytest.mark.science]
    # These have another library than the main ones, or wait long on purpose.
    if "# needs: ./dev libraries" in path.read_text(encoding="utf-8"):
        return [pytest.mark.libraries]
    # CI has no time for every start of every case. ./dev extension and ./dev soak run the others.
    folder = path.parent.name
    if start.endswith("extension"):
        is_second = start == "spawn-extension" and "extension" in starts_for(path)
        is_left_out = is_second or folder in NOT_IN_IPYKERNEL_IN_CI
    else:
        is_left_out = start == "cold" and folder not in COLD_IN_CI
    # Each of these imports much of torch in every rank, and ranks start alike in all of its runs.
    is_left_out |= folder == "sharded" and start != "default"
    return [pytest.mark.soak] if is_left_out else []


def marks_for(path, start, run_id):
    marks = suite_marks(path, start)
    # The quicker half has one run of each case: the one with clean workers, if it has such a run.
    quick_start = "warm" if "warm" in starts_for(path) else "default"
    if start != quick_start or path.parent.name in SLOW_FOLDERS:
        marks.append(pytest.mark.slow)
    if start in ("extension", "spawn-extension"):
        marks.append(pytest.mark.extension)
    if path.parent.name == "gpu" or (start == "cold" and path.parent.name in GPU_FOLDERS):
        marks.append(pytest.mark.gpu)
    for package in re.findall(r"# needs: the package (\w+)", path.read_text(encoding="utf-8")):
        is_missing = not importlib.util.find_spec(package)
        marks.append(pytest.mark.skipif(is_missing, reason=f"it needs {package}"))
    for minor in re.findall(r"# needs: Python 3\.(\d+)", path.read_text(encoding="utf-8")):
        is_too_old = sys.version_info < (3, int(minor))
        marks.append(pytest.mark.skipif(is_too_old, reason=f"it needs Python 3.{minor}"))
    if "%autoreload" in path.read_text(encoding="utf-8"):
        marks.append(pytest.mark.autoreload)
    if run_id in CROSS_SECTION:
        marks.append(pytest.mark.cross_section)
    if run_id in MAINSTREAM:
        marks.append(pytest.mark.mainstream)
    return marks


def runs():
    for path in CASES:
        for start in starts_for(path):
            if (path.stem, start) == ("string_sets_keep_their_order", "spawn-extension"):
                continue  # ipykernel's own hash seed cannot be known.
            name = path.relative_to(FOLDER).with_suffix("").as_posix()
            run_id = f"{name}-{start}"
            yield pytest.param(path, start, id=run_id, marks=marks_for(path, start, run_id))


RUNS = list(runs())
# No marker may be lost because a case was renamed. The GPU bundle has only some of the folders.
for absent in (CROSS_SECTION | MAINSTREAM) - {run.id for run in RUNS}:
    assert not (FOLDER / absent).parent.exists(), f"there is no run {absent}"


@pytest.mark.parametrize(("path", "start"), RUNS)
def test_case(start_kernel, tmp_path, monkeypatch, path, start):
    monkeypatch.setenv("XSPAWN_STATE_DIR", str(tmp_path / "state"))  # A case may list its jobs.
    if start.endswith("extension"):
        kernel = start_kernel(f"%load_ext xspawn{NOTE_STARTS}", name="python3")
    else:
        kernel = start_kernel(NOTE_STARTS, env={"XSPAWN_WARM": "0"} if start == "cold" else {})
    if start not in ("default", "extension"):
        kernel.run(CHOOSE_SPAWN, store_history=False)
    play(kernel, path, start == "warm", start)


def play(kernel, path, awaits_templates, start=""):
    """With a `start`, all workers must start so."""
    later, why_clean_allowed = [], ASKED_FOR_CLEAN
    for code, directives in cells_of(path):
        options = dict(directives)
        if awaits_templates:
            kernel.await_template()
        out = run_cell(kernel, code, options)
        assert "raises" in options or out.error is None, out.text
        for word, want in directives:
            if word == "later":
                later.append((out, want))
            elif word == "clean":
                why_clean_allowed += f"|{want}"
            elif word not in ("within", "interrupt-after", "cold"):
                assert CHECKS[word](out, want), f"{word} {want}\n{out.text}"
        if start:
            check_starts(kernel, start, options.get("cold"), why_clean_allowed)
    kernel.pump_until(lambda: all(want in out.text for out, want in later), 2)
