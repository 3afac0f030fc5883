# Definitions that xspawn extracted from a notebook.

# Cell In[1]
def fit(config):
    if config is None:
        raise ValueError("no configuration")
    if isinstance(config, dict):
        xspawn.report(step=1, loss=config["lr"])
        return Score(config["lr"])
    return config * 2
