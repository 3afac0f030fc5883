"""Libraries' docstring examples give the same here, and in the extension, as on ipykernel."""

import re
import time
from typing import NamedTuple

import pytest

from docstring_examples import FIRST_CELL, LIBRARIES, examples_of

EXAMPLES_IN_CI = 40  # Of each library.
SOAK_PARTS, EXAMPLES_IN_PART = 4, 150
SECONDS_FOR_EXAMPLE = 60
REPEATS = 3
# What is different in any two kernels.
ACCIDENTS = {
    r"0x[0-9a-f]{6,}": "ADDRESS",
    r"/ipykernel_\d+/\d+\.py": "/CELL",
    r"/notebook\d+": "/FOLDER",
}


class Outcome(NamedTuple):
    """What one cell gave. Tracebacks are left out, since they show the kernel's frames too."""

    error: str | None
    shown: str


def outcome_of(out):
    parts = [content["evalue"] for content in out.contents("error")]
    for name in ("stdout", "stderr"):
        parts.append("".join(c["text"] for c in out.contents("stream") if c["name"] == name))
    parts += [f"{sorted(data)} {data.get('text/plain')}" for data in out.displays]
    shown = "\n".join(parts)
    for pattern, name in ACCIDENTS.items():
        shown = re.sub(pattern, name, shown)
    return Outcome(out.error, shown)


class TooSlowError(Exception):
    """The example does not end on ipykernel either."""


class Kernels:
    """ipykernel and our two fronts, which run the same cells side by side."""

    def __init__(self, start_kernel):
        def start(name, prelude=""):
            variables = {"PYTHONHASHSEED": "1", "OMP_NUM_THREADS": "1"}
            # Some examples write to a fixed name in the temporary folder.
            own_folder = "\n__import__('tempfile').tempdir = __import__('os').getcwd()"
            return start_kernel(prelude + FIRST_CELL + own_folder, name=name, env=variables)

        self.by_name = {
            "ipykernel": start("python3"),
            "kernel": start("xspawn"),
            "extension": start("python3", "%load_ext xspawn"),
        }

    def run(self, example):
        """Return each kernel's outcomes. All cells are queued at once, as Run All does."""
        started = {}
        for name, kernel in self.by_name.items():
            kernel.outputs.clear()
            started[name] = [kernel.start(cell) for cell in (example.set_up, *example.cells)]

        reference, last = self.by_name["ipykernel"], started["ipykernel"][-1]
        deadline = time.monotonic() + SECONDS_FOR_EXAMPLE
        while not last.idle:
            reference.pump(0.05)
            if time.monotonic() > deadline:
                raise TooSlowError
        for name, outs in started.items():
            self.by_name[name].finish(outs[-1], within=3 * SECONDS_FOR_EXAMPLE)
        return {name: [outcome_of(out) for out in outs] for name, outs in started.items()}

    def kill(self):
        for kernel in self.by_name.values():
            kernel.manager.shutdown_kernel(now=True)


def differences(kernels, example, first):
    """Describe each cell whose outcome is not ipykernel's, unless chance decides that outcome."""
    expected = first["ipykernel"]
    if all(outcomes == expected for outcomes in first.values()):
        return
    runs = [first, *(kernels.run(example) for _ in range(REPEATS))]
    for at, cell in enumerate((example.set_up, *example.cells)):
        error_varies = len({run["ipykernel"][at].error for run in runs}) > 1
        text_varies = len({run["ipykernel"][at].shown for run in runs}) > 1
        for name in ("kernel", "extension"):
            found = first[name][at]
            if (found.error != expected[at].error and not error_varies) or (
                found.shown != expected[at].shown and not text_varies
            ):
                yield f"{example.place}\n{cell}\nipykernel: {expected[at]}\n{name}: {found}"


def samples():
    for library in LIBRARIES:
        yield pytest.param(library, slice(EXAMPLES_IN_CI), id=library)
        # The standard library has few examples.
        parts = 1 if library == "standard" else SOAK_PARTS
        for part in range(parts):
            end = EXAMPLES_IN_CI + parts * EXAMPLES_IN_PART
            chosen = slice(EXAMPLES_IN_CI + part, end, parts)
            yield pytest.param(library, chosen, id=f"{library}-{part}", marks=pytest.mark.soak)


@pytest.mark.parametrize(("library", "chosen"), list(samples()))
def test_examples_give_what_ipykernel_gives(start_kernel, library, chosen):
    examples = examples_of(library)[chosen]
    kernels, found, working = Kernels(start_kernel), [], 0
    for example in examples:
        try:
            outcomes = kernels.run(example)
            found += differences(kernels, example, outcomes)
            working += not any(each.error for each in outcomes["ipykernel"])
        except TooSlowError:
            kernels.kill()
            kernels = Kernels(start_kernel)
        except AssertionError as error:  # One of our kernels has died or hangs.
            error.add_note(f"The example is at {example.place}.")
            raise
    print(f"{len(examples)} examples, of which {working} raise nothing")
    assert not found, "\n\n".join(found)
    assert working > len(examples) / 2, "examples that fail everywhere prove little"
