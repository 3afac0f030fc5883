"""The cell that the package beside this file was extracted from, while `rates.RATE` was still 1."""

import functools
import importlib
import pathlib

import copier
import rates
import torch

source = pathlib.Path(rates.__file__)
source.write_text(source.read_text().replace("RATE = 1", "RATE = 1 + 1"))
importlib.reload(rates)


class Tagged(torch.nn.Parameter):
    pass


describe = functools.singledispatch(functools.partial(repr))
describe.register(int, lambda _: "number")
tokens = torch.tensor([1, 2], dtype=torch.uint16)
weight = Tagged(torch.ones(1))
weight.role = "bias"


def summary():
    return [rates.RATE, copier.RATE, describe(0), tokens.tolist(), type(weight).__name__, weight.role]
