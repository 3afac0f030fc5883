# Definitions that xspawn extracted from a notebook.

# Cell In[1]
class Split(enum.Enum):
    TRAIN = 1
    TEST = 2

# Cell In[1]
def train(lr):
    for step in range(3):
        xspawn.report(step=step, loss=lr * DECAY**step)
    print("trained", os.environ["RANK"])
    return Score(loss=0.1, acc=0.9), Split.TEST
