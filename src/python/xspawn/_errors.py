"""The exceptions that xspawn raises."""


class WorkerLost(RuntimeError):
    """The error for a worker that died, where its library has no error for that.

    A `Pool` call, `launch` and `map` raise it, and so does a job that was stopped or lost. The
    message tells how the worker ended.

    Example:
        import os

        try:
            xspawn.launch(lambda: os._exit(1), nprocs=1)
        except xspawn.WorkerLost as error:
            print(error)
    """

    __module__ = "xspawn"


class NotSent(RuntimeError):
    """The error for a worker that used a value which could not be sent to it.

    The message gives the value's name, type and cell, and a cure. `explain` shows such values
    before any worker starts.

    Example:
        numbers = (n * n for n in range(3))  # A running generator cannot be pickled.

        try:
            xspawn.launch(lambda: next(numbers), nprocs=1)
        except xspawn.NotSent as error:
            print(error)
    """


class NotExported(RuntimeError):
    """The error of `export` for a script that would not compute what the notebook does.

    The message names the value that can be neither made again nor saved.

    Example:
        numbers = (n * n for n in range(3))  # A running generator cannot be saved.

        def draw():
            return next(numbers)

        try:
            xspawn.export(draw, "draw.py", check=False)
        except xspawn.NotExported as error:
            print(error)
    """
