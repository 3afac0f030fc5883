# Definitions that xspawn extracted from a notebook.

# Cell In[1]
@dataclass
class Score:
    rank: int
    def doubled(self):
        return FACTOR * self.rank

# Cell In[1]
def good():
    print("hello from", os.environ["RANK"])
    display({"text/html": "<b>shown</b>", "text/plain": "shown"}, raw=True)
    return Score(int(os.environ["RANK"]))
