# Definitions that xspawn extracted from a notebook.

# Cell In[1]
class Tagged(torch.nn.Parameter):
    pass

# Cell In[1]
describe.register(int, lambda _: "number")

# Cell In[1]
def summary():
    return [rates.RATE, copier.RATE, describe(0), tokens.tolist(), type(weight).__name__, weight.role]
