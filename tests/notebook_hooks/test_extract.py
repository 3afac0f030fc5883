"""xspawn.extract, xspawn.explain and the session's private folder."""

import os
import re
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from harness import TESTS

NOTEBOOK = """
import dataclasses, sqlite3
WEIGHTS = bytearray(b"\\1") * 2_000_000
database = sqlite3.connect(":memory:")
unused = "never reached"

@dataclasses.dataclass
class Score:
    value: int
    def scaled(self):
        return self.value * WEIGHTS[-1]  # by the last weight

def score(n, store=False):
    if store:
        database.execute("<b>")
    return Score(n).scaled() // n
"""


def run_python(code, folder):
    return subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)


def test_a_module_is_named_after_its_content_and_is_private(kernel):
    kernel.run(NOTEBOOK)
    name, root, path = kernel.value("(m := xspawn.extract(score)).name, str(m.root), str(m.path)")
    assert stat.S_IMODE(os.stat(root).st_mode) == 0o700
    assert Path(path).read_text() == (
        "# Definitions that xspawn extracted from a notebook.\n\n# Cell In[1]\n"
        + NOTEBOOK[NOTEBOOK.index("@data") :].replace("\n\ndef", "\n\n# Cell In[1]\ndef")
    )
    assert kernel.value("xspawn.extract(score).name") == name
    kernel.run("WEIGHTS[-1] = 5")
    assert kernel.value("xspawn.extract(score).name") != name
    kernel.close()
    assert not os.path.exists(root)


def test_a_kept_module_can_be_moved_and_outlives_the_kernel(kernel, tmp_path):
    kernel.run(NOTEBOOK)
    name = kernel.value("xspawn.extract(score, to='kept').name")
    kernel.close()
    moved = (kernel.folder / "kept").rename(tmp_path / "moved here")
    result = run_python(f"import {name} as m; print(m.score(3), m.Score(1)); m.score(0)", moved)
    assert result.stdout == "1 Score(value=1)\n"
    assert "return Score(n).scaled() // n" in result.stderr

    loader = moved / name / "__init__.py"
    loader.write_text(re.sub(r"python=\(.*?\)", "python=(3, 2)", loader.read_text()))
    assert "compiled by Python 3.2" in run_python(f"import {name}", moved).stderr


def test_importing_a_module_in_the_notebook_leaves_the_notebook_alone(notebook):
    notebook.run("""
        import importlib
        K = 1
        def times(n): return n * K
        module = xspawn.extract(times)
        K = 2
        sys.path.append(str(module.root))
        copy = importlib.import_module(module.name)
        sys.path.pop()
        assert (copy.times(5), times(5), in_worker(times, 5), in_worker(copy.times, 5)) == (5, 10, 10, 5)
    """)


@pytest.mark.parametrize("argument", ["5", "len", "'score'"])
def test_extract_refuses_what_is_not_the_notebooks(notebook, argument):
    out = notebook.attempt(f"xspawn.extract({argument})")
    assert "TypeError: extract takes a function or class of the notebook" in out.text


def test_outside_the_kernel_import_changes_nothing_and_errors_are_clear(tmp_path):
    code = "import xspawn, multiprocessing as mp; print(mp.get_start_method()); xspawn.extract(len)"
    result = run_python(code, tmp_path)
    assert result.stdout == run_python(code.replace("xspawn, ", ""), tmp_path).stdout
    assert "only in a notebook or in IPython" in result.stderr


@pytest.mark.parametrize("call", ["xspawn.explain(score)", "%xspawn explain score"])
def test_explain(kernel, call):
    kernel.run(NOTEBOOK)
    [shown] = kernel.run(call).displays
    text = shown["text/plain"]
    assert re.search(
        r"WEIGHTS +bytearray +In\[1\] +1\.9 MiB +score → Score → Score.scaled → WEIGHTS", text
    ), text
    assert re.search(r"database .*cannot be sent: sqlite3.Connection.*initializer", text)
    assert "unused" not in text
    assert "<td" in shown["text/html"]
    assert "'sqlite3" not in shown["text/html"]  # Escaped.


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("%xspawn", "%xspawn ps"),
        ("%xspawn explain", "needs the name"),
        ("%xspawn config colour 1", "no option 'colour'"),
        ("%xspawn config max_workers many", "positive whole number"),
    ],
)
def test_a_wrong_magic_says_what_is_right(notebook, line, complaint):
    assert complaint in notebook.attempt(line).text


@pytest.mark.parametrize("folder", sorted(TESTS.glob("kept/format-*")), ids=lambda path: path.name)
def test_modules_that_earlier_releases_kept_still_open(folder):
    """Each was extracted from the notebook.py beside it, and is never made again."""
    [package] = folder.glob("xspawn_*")
    code = f"import sys; sys.dont_write_bytecode = True; import {package.name} as m; print(m.summary())"
    written_by = re.search(r"python=\(3, (\d+)\)", (package / "__init__.py").read_text())[1]
    if int(written_by) != sys.version_info.minor:
        assert f"Import it with Python 3.{written_by}" in run_python(code, folder).stderr
        return
    script = (folder / "notebook.py").read_text() + "print(summary())"
    assert run_python(code, folder).stdout == run_python(script, folder).stdout != ""
