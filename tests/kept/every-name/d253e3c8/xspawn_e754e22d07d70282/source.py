# Definitions that xspawn extracted from a notebook.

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
def in_job():
    start = 8
    return (lambda: start + 1), Failed("a", "b"), Box()
