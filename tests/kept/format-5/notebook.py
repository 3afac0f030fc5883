"""The cell that the package beside this file was extracted from."""

import instances
import numpy as np
import torch


class Box:
    size = 7


instances.BY_NAME["first"] = box = Box()
whole = np.zeros((2, 3))
row = whole[1]
computed = 2 * torch.ones(1, requires_grad=True)
hooked = torch.ones(1, requires_grad=True)
hooked.register_hook(lambda gradient: 3 * gradient)


def summary():
    sizes = {name: each.size for name, each in instances.BY_NAME.items()}
    hooked.sum().backward()
    return [sizes, row.base is whole, computed.is_leaf, hooked.grad.item()]
