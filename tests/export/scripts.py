"""Exports a function from a kernel, and runs its script where there is no xspawn."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

# On the path of a script, this stands for an environment that lacks xspawn.
MISSING = "raise ModuleNotFoundError(\"No module named 'xspawn'\")"


def python(folder, *words, code=0, seed="7"):
    (hiding := Path(folder).parent / "hiding").mkdir(exist_ok=True)
    (hiding / "xspawn.py").write_text(MISSING)
    done = subprocess.run(
        [sys.executable, *map(str, words)],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(hiding), "PYTHONHASHSEED": seed},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout


def export(kernel, *cells, name="f"):
    for cell in cells:
        out = kernel.attempt(cell)
        assert out.error is None or "1 / 0" in cell, out.text
    kernel.told = kernel.run(f"xspawn.export({name}, 'out.py');").text
    return (kernel.folder / "out.py").read_text()


def agrees(kernel, *cells):
    """Exports `f`, which the script must give as the notebook does."""
    text = export(kernel, *cells)
    found = python(kernel.folder, "out.py")
    assert found == kernel.run("print(f())").streams, text
    return text


def passes_ruff(kernel):
    if shutil.which("ruff"):  # The environments of other Pythons have no linters.
        done = subprocess.run(
            ["ruff", "check", "--isolated", "out.py"],
            cwd=kernel.folder,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + (kernel.folder / "out.py").read_text()
