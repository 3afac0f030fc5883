# Definitions that xspawn extracted from a notebook.

# Cell In[1]
def train(betas=(0.9, 0.99)):
    xspawn.report(step=0, loss=0.1)
    return Score(loss=0.1, acc=0.9), boxes.Box(boxes.SIZE)
