# Definitions that xspawn extracted from a notebook.

# Cell In[2]
class Box:
    size = 7

# Cell In[2]
def summary():
    sizes = {name: each.size for name, each in instances.BY_NAME.items()}
    return [sizes, row.base is whole, computed.is_leaf]
