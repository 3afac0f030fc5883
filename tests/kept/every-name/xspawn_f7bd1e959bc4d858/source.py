# Definitions that xspawn extracted from a notebook.

# Cell In[1]
class Colour(enum.Enum):
    RED = 1

# Cell In[1]
class Failed(Exception):
    def __init__(self, a, b):
        super().__init__(a + b)

# Cell In[1]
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

# Cell In[1]
@functools.cache
def counter(start):
    return lambda: start + 1

# Cell In[1]
def summary():
    return [by_rank, type(by_rank).__name__, T.__name__, Tree.__name__, Colour(1).name, Box.make().twice, bytes(over),
            bytes(tensor_over.tolist()), weights.grad.tolist(), script(torch.ones(1)).item(),
            bool(np.shares_memory(grid, parts[0])), parts[1](), parts[2].args, parts[3].acquire(),
            parts[4]["a"] is parts[6]["a"] is box, list(parts[5]), parts[7](), parts[8].cell_contents, parts[9](),
            parts[10].level, parts[11] is os.environ, parts[12].__name__, repr(parts[13]), parts[14].args, made(),
            b"resolve" in sent, np.random.randint(1000),
            "outside them" in repr(shared), "outside them" in repr(pipe), "generator" in repr(unsendable)]

# Cell In[1]
def in_job():
    start = 8
    return (lambda: start + 1), Failed("a", "b"), Box()
