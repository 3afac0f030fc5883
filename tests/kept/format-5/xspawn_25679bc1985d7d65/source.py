# Definitions that xspawn extracted from a notebook.

# Cell In[2]
class Box:
    size = 7

# Cell In[2]
hooked.register_hook(lambda gradient: 3 * gradient)

# Cell In[2]
def summary():
    sizes = {name: each.size for name, each in instances.BY_NAME.items()}
    hooked.sum().backward()
    return [sizes, row.base is whole, computed.is_leaf, hooked.grad.item()]
