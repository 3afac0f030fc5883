import dataclasses, enum, functools, logging, string, threading, types, typing, weakref
import numpy as np, torch

T = typing.TypeVar("T")
type Tree = list[Tree] | int
MISSING = object()
string.course = "hpc"
np.seterr(divide="raise")
logging.basicConfig(level=logging.INFO)

class Colour(enum.Enum):
    RED = 1

class Failed(Exception):
    def __init__(self, a, b):
        super().__init__(a + b)

@dataclasses.dataclass
class Box(typing.Generic[T]):
    item: T
    @property
    def twice(self):
        return 2 * self.item
    def get(self):
        return self.item

@functools.singledispatch
def describe(x):
    return "any"
describe.register(int, lambda x: "int")

@functools.cache
def counter(start):
    return lambda: start + 1

box, grid, weights = Box(2), np.arange(6), torch.ones(2, requires_grad=True)
weights.sum().backward()
table = {"a": box}
parts = [grid[2:], box.get, Failed("x", "y"), threading.Condition(), types.MappingProxyType(table), table.keys(),
         weakref.WeakValueDictionary(table), counter(1), (n for n in "unsendable")]

def summary(default=MISSING):
    return (default is MISSING, Colour(1).name, box.twice, describe(1), counter(2)(), Tree.__name__, string.course,
            np.geterr()["divide"], logging.root.level, weights.grad.tolist(), np.shares_memory(grid, parts[0]),
            parts[1](), parts[2].args, parts[4]["a"] is parts[6]["a"] is box, list(parts[5]), parts[7]())
