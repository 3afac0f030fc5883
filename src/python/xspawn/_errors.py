"""The exceptions that xspawn raises."""


class WorkerLost(RuntimeError):
    """A worker died, and the library that started it has no error for that."""

    __module__ = "xspawn"


class NotSent(RuntimeError):
    """A worker used a value that could not be sent to it."""


class NotExported(RuntimeError):
    """A script would not compute what the notebook does."""
