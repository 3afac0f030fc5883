"""The functions marked with @xspawn.initializer, which each worker runs once before its work."""

import functools
import inspect
import os
from collections.abc import Callable
from types import TracebackType
from typing import NamedTuple

from xspawn._transfer.modules import set_ups

# A token and a function. Kept modules store this, so it is a plain tuple.
Payload = tuple[str, Callable[[], object]]


class _Failure(NamedTuple):
    error: Exception
    traceback: TracebackType | None


# The initializers for this process's workers, by name, in the order of their first definitions.
registered: dict[str, Payload] = {}
_made_here: set[str] = set()  # The tokens of the initializers that this process has marked.
_due: dict[str, Callable[[], Payload]] = {}
_failures: dict[str, _Failure] = {}


def _check(function: Callable[[], object]) -> str:
    """Return the name by which a later definition replaces this one, or raise TypeError."""
    name = getattr(function, "__qualname__", "")
    if not callable(function) or not name or name.endswith("<lambda>"):
        raise TypeError("@xspawn.initializer needs a function with a name; write it with `def`")
    waits = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
    if any(is_that_sort(function) for is_that_sort in waits):
        raise TypeError(f"calling {name} would not run its body; an initializer is a plain `def`")
    try:
        inspect.signature(function).bind()
    except TypeError as error:
        raise TypeError(f"the initializer {name} is called without arguments: {error}") from None
    except ValueError:
        pass  # A native function may have no signature.
    module = getattr(function, "__module__", None)
    return name if module in ("__main__", None) else f"{module}.{name}"


def register(function: Callable[[], object]) -> None:
    """Make a function an initializer, in place of any earlier one with the same name."""
    name, token = _check(function), os.urandom(8).hex()
    _made_here.add(token)
    registered[name] = token, function


def receive(name: str, load: Callable[[], Payload]) -> None:
    """Keep an initializer for the next `run_due`."""
    _due[name] = load


def inherit() -> None:
    """Make a new fork run all of its owner's initializers."""
    _made_here.clear()
    _failures.clear()
    for name in registered:
        receive(name, functools.partial(registered.__getitem__, name))


def run_due() -> None:
    """Run each initializer that this process has not run, and keep any failure for `check`."""
    for name in list(_due):
        try:
            token, function = _due[name]()
            if token not in _made_here:  # A notebook may import a module that it has extracted.
                registered[name] = token, function
                _failures.pop(name, None)
                with set_ups.noting():
                    function()
        except Exception as error:
            error.add_note(f"The initializer `{name}` raised this. Define it again to replace it.")
            _failures[name] = _Failure(error, error.__traceback__)
        del _due[name]  # An interrupt skips this line, so the initializer stays due.


def check() -> None:
    """Run the initializers that are due, and raise the error of one that has failed.

    A process whose initializer has failed does no work until that initializer is replaced.
    """
    if _due:
        run_due()
    for failure in _failures.values():
        raise failure.error.with_traceback(failure.traceback)
