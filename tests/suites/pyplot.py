"""Stands in for matplotlib.pyplot where there is none. It draws nothing."""


class Nothing:
    def __call__(self, *args, **kwargs):
        return self

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return self


def subplots(rows, columns, **options):
    return Nothing(), [Nothing() for _ in range(columns)]


def get_fignums():
    return []


Figure = figure = plot = barh = gca = xlabel = legend = show = Nothing()
