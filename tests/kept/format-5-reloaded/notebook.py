"""The cell that the package beside this file was extracted from."""

import functools
import importlib

import rates
import torch

rates.RATE = 1
copier = importlib.import_module("copier")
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
