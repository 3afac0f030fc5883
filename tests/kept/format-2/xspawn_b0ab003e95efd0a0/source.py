# Definitions that xspawn extracted from a notebook.

# Cell In[1]
class Wrapper:
    def __getattr__(self, name):
        return getattr(self.rows, name)

# Cell In[1]
def summary():
    return [
        mimetypes.guess_type("a.ours")[0],
        calendar.firstweekday(),
        str(decimal.Decimal(1) / 3),
        unit.get(),
        made.SCALE,
        nothing.read(),
        wrapper.index(7),
        sorted(numbers),
    ]
