"""The course in examples/ runs as it is handed out, and its self-checks tell right answers from wrong."""

import os
import re
import shutil

import nbformat
import pytest

from harness import ANSI, ROOT
from product.lab_answers import Answer, answers_to

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples"
LABS = sorted(EXAMPLES.glob("[0-9]-*.ipynb"))
LABS_WITH_LAUNCHES = LABS[3:]
HELPERS = EXAMPLES / "selfcheck.py", EXAMPLES / "standins.py"

# By lab: the errors of the cells that are meant to fail, and what its text tells students they see.
ERRORS = {2: ["NotSent"], 6: ["ValueError", "WorkerLost", "WorkerLost", "TimeoutError"]}
SHOWN = {
    1: [
        r"sees \['notebook'\]",
        "hint: a worker changed `visitors`",
        "The workers of In",
        "fork: the lock is held" if hasattr(os, "fork") else "this system cannot fork",
        "spawn: the lock is free",
    ],
    2: [
        "price → with_tax → TAX",
        r"\[6.0, 15.0\]",
        "in the notebook: 0",
        "hint: a worker changed `calls`",
        "cannot be sent",
        "initializer",
    ],
    3: [
        "made the tart",
        "after two additions: 1",
        "total 1: A reads 0, B reads 0, B writes 1, A writes 1",
    ],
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
    8: [
        r"\[rank 1\] FSDP: \(256, 512\) of \(512, 512\)",
        r"\[rank 1\] tensor parallel: \(512, 256\) of",
        "tensor parallel has reached the same weights",
        r"rank 1: DDP 3516 KiB, FSDP 1758 KiB, tensor parallel 17\d\d KiB",
        r"\[rank 2\] 170 rows",
        "resumed on 3 ranks",
    ],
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


def solutions_in(cells):
    return [
        re.search(r"```python\n(.*)\n```", cell.source, re.DOTALL)[1]
        for cell in tagged(cells, "solution")
    ]


def answers_of(lab):
    return answers_to(lab, solutions_in(nbformat.read(lab, as_version=4).cells))


def add_answers(cells, answers):
    """After the last exercise, run each answer and its check, so that no stub is helped by one."""
    stubs, checks, added = tagged(cells, "exercise"), tagged(cells, "check"), []
    for answer in answers:
        patience = 1 if "hangs" in answer.flags else 30
        setting = f"import selfcheck\nselfcheck.PATIENCE = {patience}"
        code = "\n".join([setting, stubs[answer.exercise - 1].source, answer.code])
        check = checks[answer.exercise - 1].source
        added.append(nbformat.v4.new_code_cell(code, metadata={"tags": ["added"]}))
        added.append(nbformat.v4.new_code_cell(check, metadata={"tags": ["added", "answered"]}))
    after = cells.index(tagged(cells, "solution")[-1]) + 1
    cells[after:after] = added


def add_solutions(cells, answers=()):
    """Add the lab's own solutions and then these answers, and return them all."""
    solutions = enumerate(solutions_in(cells), 1)
    answers = [*(Answer(at, "the solution", code, {"right"}) for at, code in solutions), *answers]
    add_answers(cells, answers)
    return answers


def verdict_of(cell):
    return "\n".join(re.findall(r"(?m)^(?:Not yet:|Correct\.).*", text_of(cell)))


def undiscussed_hints(cells):
    """Return the hints for which the text just above has not the word "hint" and their subject."""
    found, text = [], ""
    for cell in cells:
        if cell.cell_type == "markdown":
            text = cell.source
        for hint in re.findall(r"xspawn: (?:hint|a deadlock): .*", text_of(cell)):
            subject = re.search(r"`\w+`", hint)
            if not (subject and subject[0] in text and "hint" in text):
                found.append(hint)
    return found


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
def test_every_exercise_has_right_and_wrong_answers(lab):
    cells, answers = nbformat.read(lab, as_version=4).cells, answers_of(lab)
    for exercise, solution in enumerate(solutions_in(cells), 1):
        own = [answer for answer in answers if answer.exercise == exercise]
        assert len({answer.code for answer in own if "right" in answer.flags} - {solution}) >= 3
        assert len({answer.code for answer in own if "wrong" in answer.flags}) >= 5
    for answer in answers:
        assert answer.flags - {"hangs", "soak"} == {"wrong" if answer.hint else "right"}, answer
        assert "soak" not in answer.flags or lab in LABS_WITH_LAUNCHES


@pytest.mark.parametrize("lab", LABS, ids=lambda path: path.stem)
def test_a_lab_runs_unsolved_and_judges_answers(xspawn, lab):
    check_lab(xspawn, lab, [answer for answer in answers_of(lab) if "soak" not in answer.flags])


@pytest.mark.soak
@pytest.mark.parametrize("lab", LABS_WITH_LAUNCHES, ids=lambda path: path.stem)
def test_a_lab_judges_the_answers_that_need_launches(xspawn, lab):
    check_lab(xspawn, lab, [answer for answer in answers_of(lab) if "soak" in answer.flags])


def check_lab(xspawn, lab, answers=(), has_figures=True):
    notebook, number = nbformat.read(lab, as_version=4), int(lab.name[0])
    answers = add_solutions(notebook.cells, answers)
    nbformat.write(notebook, xspawn.folder / lab.name)
    for helper in HELPERS:
        shutil.copy(helper, xspawn.folder)
    xspawn("run", lab.name, "--output", "done.ipynb", timeout=600)
    cells = nbformat.read(xspawn.folder / "done.ipynb", as_version=4).cells

    unsolved = [verdict_of(cell) for cell in tagged(cells, "check")]
    assert len(unsolved) == len(tagged(cells, "exercise")) >= 2
    for verdict in unsolved:
        assert re.fullmatch("Not yet: (?!the check itself).*", verdict), unsolved
    misjudged = [
        f"exercise {answer.exercise}, {answer.name}: {verdict_of(cell) or text_of(cell)}"
        for answer, cell in zip(answers, tagged(cells, "answered"), strict=True)
        if not answer.accepts(verdict_of(cell))
    ]
    assert not misjudged, "\n".join(misjudged)

    cells = [cell for cell in cells if not tagged([cell], "added")]
    assert undiscussed_hints(cells) == []
    failing = tagged(cells, "raises-exception")
    errors = [[each.ename for each in cell.outputs if "ename" in each] for cell in failing]
    assert errors == [[name] for name in ERRORS.get(number, [])]
    text = text_of(*cells)
    assert [pattern for pattern in SHOWN[number] if not re.search(pattern, text)] == [], text
    figures = sum(
        "image/png" in each.get("data", ()) for cell in cells for each in cell.get("outputs", ())
    )
    shows = sum("plt.show()" in cell.source for cell in cells if cell.cell_type == "code")
    assert figures == shows * has_figures
