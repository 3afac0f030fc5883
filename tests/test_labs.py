"""The course in examples/ runs as it is handed out, and its solutions pass its self-checks."""

import re
import shutil
from pathlib import Path

import nbformat
import pytest

from harness import ANSI

EXAMPLES = Path(__file__).parent.parent / "examples"
LABS = sorted(EXAMPLES.glob("[0-9]-*.ipynb"))

# By lab: the errors of the cells that are meant to fail, and what its text tells students they see.
ERRORS = {2: ["NotSent"], 6: ["ValueError", "WorkerLost", "WorkerLost", "TimeoutError"]}
SHOWN = {
    1: [
        r"sees \['notebook'\]",
        "The workers of In",
        "fork: the lock is held",
        "spawn: the lock is free",
    ],
    2: [
        "price → with_tax → TAX",
        r"\[6.0, 15.0\]",
        "in the notebook: 0",
        "cannot be sent",
        "initializer",
    ],
    3: ["made the tart", "after two additions: 1"],
    4: [r"\[rank 2\] tensor\(\[ 7, 42\]\)", "received 99"],
    5: [
        r"\[rank 1\] epoch 8",
        r"accuracy on unseen digits: 0\.(8[5-9]|9)",
        r"saved before step \d+",
        r"digits +stopped",
        r"from an unbroken run: 0\.0\n",
    ],
    6: [r"numbers += +\[4.0\]", "SIGSEGV", "SIGKILL"],
    7: [r"\[rank 1\] round 40: 3\.1", "running\nstopped", r"\[3\.14159\d+, 3\.14159\d+\]"],
}


def tagged(cells, tag):
    return [cell for cell in cells if tag in cell.metadata.get("tags", ())]


def text_of(*cells):
    outputs = [output for cell in cells for output in cell.get("outputs", ())]
    pieces = [
        output.get("text")
        or "\n".join(output.get("traceback") or [output.get("data", {}).get("text/plain", "")])
        + "\n"
        for output in outputs
    ]
    return ANSI.sub("", "".join(pieces))


def add_solutions(cells):
    """After the last exercise, run each solution and its check, so that no stub is helped by one."""
    solutions, added = tagged(cells, "solution"), []
    for solution, check in zip(solutions, tagged(cells, "check"), strict=True):
        code = re.search(r"```python\n(.*)\n```", solution.source, re.DOTALL)[1]
        added.append(nbformat.v4.new_code_cell(code))
        added.append(nbformat.v4.new_code_cell(check.source, metadata={"tags": ["solved"]}))
    after = cells.index(solutions[-1]) + 1
    cells[after:after] = added


def test_the_labs_are_listed_and_saved_without_outputs():
    assert [int(lab.name[0]) for lab in LABS] == list(SHOWN)
    for lab in LABS:
        notebook = nbformat.read(lab, as_version=4)
        nbformat.validate(notebook)
        assert f"({lab.name})" in (EXAMPLES / "README.md").read_text()
        assert notebook.metadata.kernelspec.name == "xspawn"
        assert not any(
            cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells
        )


@pytest.mark.parametrize("lab", LABS, ids=lambda path: path.stem)
def test_a_lab_runs_unsolved_and_its_solutions_pass(xspawn, lab):
    notebook, number = nbformat.read(lab, as_version=4), int(lab.name[0])
    add_solutions(notebook.cells)
    nbformat.write(notebook, xspawn.folder / lab.name)
    shutil.copy(EXAMPLES / "selfcheck.py", xspawn.folder)
    xspawn("run", lab.name, "--output", "done.ipynb", timeout=600)
    cells = nbformat.read(xspawn.folder / "done.ipynb", as_version=4).cells

    def verdicts(tag):
        return [
            re.findall(r"^(?:Not yet:|Correct\.)", text_of(cell), re.M)
            for cell in tagged(cells, tag)
        ]

    exercises = len(tagged(cells, "exercise"))
    assert exercises >= 2
    assert verdicts("check") == [["Not yet:"]] * exercises, text_of(*tagged(cells, "check"))
    assert verdicts("solved") == [["Correct."]] * exercises, text_of(*tagged(cells, "solved"))

    failing = tagged(cells, "raises-exception")
    errors = [[each.ename for each in cell.outputs if "ename" in each] for cell in failing]
    assert errors == [[name] for name in ERRORS.get(number, [])]
    text = text_of(*cells)
    assert [pattern for pattern in SHOWN[number] if not re.search(pattern, text)] == [], text
    figures = sum(
        "image/png" in each.get("data", ()) for cell in cells for each in cell.get("outputs", ())
    )
    assert figures == sum("plt.show()" in cell.source for cell in cells if cell.cell_type == "code")
