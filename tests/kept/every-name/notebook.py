import __main__, enum, functools, logging, mmap, multiprocessing as mp, os, pickle, threading, types, typing, warnings, weakref
from multiprocessing.reduction import ForkingPickler
import numpy as np, torch, xspawn

warnings.simplefilter("ignore")
np.random.seed(5)
get_ipython().run_line_magic("ranks", "start 1")
get_ipython().run_cell_magic("ranks", "", "own = 7")
by_rank = xspawn.ranks["own"]
get_ipython().run_line_magic("ranks", "stop")

T = typing.TypeVar("T")
type Tree = list[Tree] | int

class Colour(enum.Enum):
    RED = 1

class Failed(Exception):
    def __init__(self, a, b):
        super().__init__(a + b)

class Box:
    item = 2
    @property
    def twice(self):
        return 2 * self.item
    @classmethod
    def make(cls):
        return cls()
    def get(self):
        return self.item

@functools.cache
def counter(start):
    return lambda: start + 1

with open("/etc/passwd", "rb") as file:
    mapped = mmap.mmap(file.fileno(), 4, access=mmap.ACCESS_READ)
over, tensor_over = np.frombuffer(mapped, "u1"), torch.frombuffer(mapped, dtype=torch.uint8)
box, grid, weights = Box(), np.arange(6), torch.ones(2, requires_grad=True)
weights.sum().backward()
script = torch.jit.trace(torch.neg, torch.ones(1))
shared, pipe = torch.ones(2).share_memory_(), mp.Pipe()[0]
table, unsendable = {"a": box}, (n for n in "unsendable")
parts = [grid[2:], box.get, Failed("x", "y"), threading.Condition(), types.MappingProxyType(table), table.keys(),
         weakref.WeakValueDictionary(table), counter(1), types.CellType(3), weakref.ref(set()), logging.NullHandler(),
         os.environ, __main__, xspawn.ranks, xspawn.WorkerLost("gone")]
sent = bytes(ForkingPickler.dumps(counter))
scope = {"k": 4}
exec("def made(): return k", scope)
made = scope["made"]
del scope

def summary():
    return [by_rank, type(by_rank).__name__, T.__name__, Tree.__name__, Colour(1).name, Box.make().twice, bytes(over),
            bytes(tensor_over.tolist()), weights.grad.tolist(), script(torch.ones(1)).item(),
            bool(np.shares_memory(grid, parts[0])), parts[1](), parts[2].args, parts[3].acquire(),
            parts[4]["a"] is parts[6]["a"] is box, list(parts[5]), parts[7](), parts[8].cell_contents, parts[9](),
            parts[10].level, parts[11] is os.environ, parts[12].__name__, repr(parts[13]), parts[14].args, made(),
            b"resolve" in sent, np.random.randint(1000),
            "outside them" in repr(shared), "outside them" in repr(pipe), "generator" in repr(unsendable)]

def in_job():
    start = 8
    return (lambda: start + 1), Failed("a", "b"), Box()
