"""The cell that wrote these folders, with the job code of commit 022a1ce."""

import collections
import enum
import os
import time

import xspawn

Score = collections.namedtuple("Score", "loss acc")
DECAY = 0.5


class Split(enum.Enum):
    TRAIN = 1
    TEST = 2


def train(lr):
    for step in range(3):
        xspawn.report(step=step, loss=lr * DECAY**step)
    print("trained", os.environ["RANK"])
    return Score(loss=0.1, acc=0.9), Split.TEST


def patient():
    xspawn.report(step=0, loss=1)
    while not xspawn.stopping():
        time.sleep(0.01)
    return "weights"


xspawn.launch(train, [0.4], nprocs=2, name="detached", detach=True).result()
stopped = xspawn.launch(patient, nprocs=1, name="stopped", wait=False, grace=60)
while not stopped.metrics:
    time.sleep(0.05)
stopped.stop()
xspawn.launch(train, [0.8], nprocs=1, name="hosted")
