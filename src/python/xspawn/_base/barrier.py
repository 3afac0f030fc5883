"""The one barrier between xspawn's bookkeeping and the user's code.

All code that watches cells, statements and imports runs behind this barrier. An exception there is
a bug in xspawn. It is reported once, never reaches the cell, and makes later hand-overs say what
workers may be missing.
"""

import contextlib
import functools
import os
import signal
import traceback
from collections.abc import Callable, Iterator
from typing import ParamSpec

from xspawn._base import notices

_Arguments = ParamSpec("_Arguments")

_losses: dict[str, None] = {}


def _report(error: Exception, loss: str) -> None:
    """Warn of a bug in the bookkeeping, with the file and line that raised the exception."""
    innermost = error.__traceback__
    while innermost is not None and innermost.tb_next is not None:
        innermost = innermost.tb_next
    place = ""
    if innermost is not None:
        file = os.path.basename(innermost.tb_frame.f_code.co_filename)
        place = f" at {file}, line {innermost.tb_lineno}"
    # The exception's class may be the user's, so `str(error)` could run the user's code. Only a
    # first argument that is a plain string is shown.
    detail = "".join(f": {each}" for each in error.args[:1] if type(each) is str)
    notices.warn_once(
        f"bookkeeping {loss}",
        f"a fault of xspawn's own, which has not affected this cell: {type(error).__name__}{place}"
        f"{detail}. Please report it.",
    )


def _is_from_signal_handler(error: Exception) -> bool:
    """Tell whether a signal handler has raised this exception.

    A handler runs wherever the main thread happens to be, even inside the bookkeeping, and its
    exception is meant for the cell.
    """
    codes = set()
    for handler in map(signal.getsignal, signal.valid_signals()):
        handler = handler.func if type(handler) is functools.partial else handler
        codes.add(getattr(handler, "__code__", None))
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


@contextlib.contextmanager
def ignoring(*expected: type[Exception]) -> Iterator[None]:
    """Act as `contextlib.suppress` does, but let a signal handler's exception through.

    The usual handler of SIGALRM raises TimeoutError, which is an OSError.
    """
    try:
        yield
    except expected as error:
        if _is_from_signal_handler(error):
            raise


def guarded(loss: str) -> Callable[[Callable[_Arguments, object]], Callable[_Arguments, None]]:
    """Put a function behind the barrier.

    Args:
        loss: What workers may be missing if the function fails, or an empty string for nothing.
    """

    def guard(function: Callable[_Arguments, object]) -> Callable[_Arguments, None]:
        @functools.wraps(function)
        def run(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
            try:
                function(*args, **kwargs)
            except Exception as error:
                if _is_from_signal_handler(error):
                    raise
                if loss not in _losses:
                    _losses[loss] = None
                    with contextlib.suppress(Exception):
                        _report(error, loss)

        return run

    return guard


def warn_of_losses(cell: int) -> None:
    """At a hand-over, say once in each cell what an earlier fault may have cost."""
    if losses := [loss for loss in _losses if loss]:
        notices.warn_once(
            f"bookkeeping losses {cell}",
            f"after an earlier fault of xspawn's, workers may be missing {'; and '.join(losses)}. "
            "Restart the kernel to be sure.",
        )
