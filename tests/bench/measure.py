"""Timing cells from the client."""

import contextlib
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from harness import Kernel

PEER = "python3"  # ipykernel
CLEAN = {"XSPAWN_FORK": "0"}  # The variables of a kernel whose default workers are clean.


@dataclass
class Row:
    work: str
    ours: float
    peer: str
    theirs: float
    target: float
    unit: str = "s"

    @property
    def met(self):
        return self.ours <= self.target * self.theirs

    def __str__(self):
        ours, theirs = (f"{value:.3g} {self.unit}" for value in (self.ours, self.theirs))
        ratio, met = self.ours / self.theirs, "yes" if self.met else "NO"
        return f"| {self.work} | {ours} | {self.peer}: {theirs} | {ratio:.3g} | {self.target} | {met} |"


@contextlib.contextmanager
def kernel(name, setup="", module="", env=()):
    """`module` is the text of work.py, for peers that need their functions in a file."""
    with tempfile.TemporaryDirectory() as root:
        (folder := Path(root, "notebook")).mkdir()
        (folder / "work.py").write_text(module)
        with Kernel(folder, name, env) as started:
            started.run(setup, within=300)
            yield started


def seconds(started, cell):
    return started.run(cell, within=600).seconds


def side_by_side(runs, *contenders, settle=4):
    """The median time of each (kernel, cell). They take turns, so that drift hits all alike."""
    for _ in range(2):
        for contender in contenders:
            seconds(*contender)
        time.sleep(settle)  # Whatever a kernel does in the background gets done.
    times = [[seconds(*contender) for contender in contenders] for _ in range(runs)]
    return [statistics.median(column) for column in zip(*times, strict=True)]
