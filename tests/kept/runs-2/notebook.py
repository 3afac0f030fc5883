"""The cell that wrote this folder."""

import collections
import pathlib

import xspawn

pathlib.Path("boxes.py").write_text("SIZE = 3\nclass Box:\n    def __init__(self, n): self.size = n\n")
import boxes

Score = collections.namedtuple("Score", "loss acc")


def train(betas=(0.9, 0.99)):
    xspawn.report(step=0, loss=0.1)
    return Score(loss=0.1, acc=0.9), boxes.Box(boxes.SIZE)


xspawn.launch(train, nprocs=1, name="kept", max_restarts=1)
