# Definitions that xspawn extracted from a notebook.

# Cell In[1]
def bad():
    raise ValueError("stored")
