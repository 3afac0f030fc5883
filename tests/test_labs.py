"""The course in examples/ runs as it is handed out, and its solutions pass its self-checks."""

import os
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
        "fork: the lock is held" if hasattr(os, "fork") else "this system cannot fork",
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
    check_lab(xspawn, lab)


def check_lab(xspawn, lab, has_figures=True):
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
    shows = sum("plt.show()" in cell.source for cell in cells if cell.cell_type == "code")
    assert figures == shows * has_figures


# By lab and exercise: plausible slips, each as a replacement in the solution.
SLIPS = {
    1: [
        [
            (
                "limit * k // count, limit * (k + 1) // count",
                "limit // count * k, limit // count * (k + 1)",
            ),
            ("(k + 1) // count)", "(k + 1) // count + 1)"),
            ("range(count)", "range(1, count)"),
        ],
        [(", reverse=True", ""), ("sorted(costs, reverse=True)", "costs"), ("key=sum", "key=len")],
    ],
    2: [
        [
            ("sum(pool.map(count_line, lines), Counter())", "pool.map(count_line, lines)"),
            (
                "sum(pool.map(count_line, lines), Counter())",
                "dict(i for c in pool.map(count_line, lines) for i in c.items())",
            ),
            ("return Counter(line.split())", "totals.update(line.split())\n    return totals"),
        ],
        [
            ("[2024, task]", "2024"),
            ("[2024, task]", ""),
            ("np.random.default_rng([2024, task])", "rng"),
        ],
        [("    global shop\n", ""), ("shop = open", "return open"), ("open_shop()", "open_shop")],
    ],
    3: [
        [("    outbox.put(None)", ""), (" is not None", ""), ("number**2", "number * 2")],
        [
            (
                "with lock:\n        if balance.value >= amount:\n",
                "lock.acquire()\n    if balance.value < amount:\n        return\n    with __import__('contextlib').ExitStack() as stack:\n            stack.callback(lock.release)\n",
            ),
            ("with lock", "with mp.Lock()"),
            ("balance.value >= amount", "True"),
            (">=", ">"),
        ],
        [
            (", locks[max(source, target)]", ""),
            ("min(source, target)], locks[max(source, target)", "target], locks[source"),
            (
                "with locks[min(source, target)], locks[max(source, target)]:",
                "if not [lock.acquire() for lock in locks][0]:",
            ),
        ],
    ],
    4: [
        [
            ("[mine.sum(), len(mine)]", "[mine.mean(), 1]"),
            ("sum_and_count[1]", "size"),
            ("all_reduce(sum_and_count)", "reduce(sum_and_count, 0)"),
        ],
        [("[:rank]", "[: rank + 1]"), ("[:rank]", ""), ("sum(lengths[:rank])", "rank * len(mine)")],
        [
            ("size - 1", "1"),
            ("size - 1", "size"),
            ("incoming, incoming", "incoming, total + incoming"),
        ],
    ],
    5: [
        [
            ("/= dist.get_world_size()", "/= 1"),
            ("dist.all_reduce(", "dist.get_rank() == 0 and dist.all_reduce("),
            ("all_reduce(parameter.grad)", "broadcast(parameter.grad, 0)"),
        ],
        [
            ("dist.all_reduce(counts)", "pass"),
            ("dist.all_reduce(", "dist.get_rank() == 0 and dist.all_reduce("),
            (
                "slice(dist.get_rank(), None, dist.get_world_size())",
                "list(DistributedSampler(test_labels))",
            ),
        ],
    ],
    6: [
        [
            ("float(text)", "int(text)"),
            ('print(f"skipped {text!r}")', "numbers.append(0)"),
            ('print(f"skipped {text!r}")', "break"),
        ],
        [
            ("xspawn.WorkerLost", "ValueError"),
            ("return None", "return ''"),
            ("task in tasks", "task in tasks if result_or_none(task)"),
        ],
        [
            ("rank == 0", "True"),
            ("rank == 0", "rank == 2"),
            ("        receive()\n        send()", "        receive()"),
        ],
    ],
    7: [
        [("step + 1", "step"), ("range(first, count)", "range(count)"), ("step + 1", "step + 2")],
        [
            ("world.scatter(parts)", "world.bcast(words)"),
            (", key=len", ""),
            ("max(mine, key=len)", "mine"),
        ],
    ],
    8: [
        [
            ("output + bias", "output"),
            ("output + bias", "output / 2 + bias"),
            ("weight_part.T", "weight_part.T + bias"),
        ],
        [
            ("dist.all_reduce(squares)", "pass"),
            ("part.pow(2).sum()", "part.norm()"),
            ("squares.sqrt()", "squares"),
        ],
    ],
}


@pytest.mark.parametrize("lab", LABS, ids=lambda path: path.stem)
def test_every_check_refuses_plausible_wrong_answers(xspawn, start_kernel, lab):
    kernel, cells = start_kernel(prelude=""), nbformat.read(lab, as_version=4).cells
    shutil.copy(EXAMPLES / "selfcheck.py", kernel.folder)
    slips = iter(SLIPS[int(lab.name[0])])
    for at, cell in enumerate(cells):
        if not tagged([cell], "check"):
            if cell.cell_type == "code" and not tagged([cell], "raises-exception"):
                kernel.run(cell.source, within=240)
            continue
        solution = re.search(r"```python\n(.*)\n```", cells[at + 1].source, re.DOTALL)[1]
        own = next(slips)
        assert len(own) >= 3
        for right, wrong in own:
            assert right in solution
            kernel.run(solution.replace(right, wrong))
            [verdict] = re.findall(r"(?m)^(?:Not yet:|Correct\.).*", kernel.run(cell.source).text)
            assert verdict.startswith("Not yet:") and "gloo" not in verdict, (wrong, verdict)
