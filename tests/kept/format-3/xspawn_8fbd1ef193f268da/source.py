# Definitions that xspawn extracted from a notebook.

# Cell In[1]
class Tally(collections.Counter):
    pass

# Cell In[1]
@xspawn.initializer
def set_up():
    os.umask(0o027)

# Cell In[1]
def summary():
    import html.entities

    return [
        mimetypes.guess_type("a.ours")[0],
        name2codepoint is html.entities.name2codepoint,
        name2codepoint["ours"],
        tally["a"],
        tally.unit,
        search("a@b").start(),
        os.umask(0),
    ]
