# Definitions that xspawn extracted from a notebook.

# Cell In[1]
class Colour(enum.Enum):
    RED = 1

# Cell In[1]
class Failed(Exception):
    def __init__(self, a, b):
        super().__init__(a + b)

# Cell In[1]
@dataclasses.dataclass
class Box(typing.Generic[T]):
    item: T
    @property
    def twice(self):
        return 2 * self.item
    def get(self):
        return self.item

# Cell In[1]
@functools.singledispatch
def describe(x):
    return "any"

# Cell In[1]
describe.register(int, lambda x: "int")

# Cell In[1]
@functools.cache
def counter(start):
    return lambda: start + 1

# Cell In[1]
def summary(default=MISSING):
    return (default is MISSING, Colour(1).name, box.twice, describe(1), counter(2)(), Tree.__name__, string.course,
            np.geterr()["divide"], logging.root.level, weights.grad.tolist(), np.shares_memory(grid, parts[0]),
            parts[1](), parts[2].args, parts[4]["a"] is parts[6]["a"] is box, list(parts[5]), parts[7]())
