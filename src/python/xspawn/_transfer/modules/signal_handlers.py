"""The user's signal handlers, which a worker in place of a fork has as a fork would.

Any other clean worker has the default handlers, as it has on ipykernel.
"""

import _signal
import signal
from typing import Any

from xspawn import _core
from xspawn._transfer.modules import listed

# Every worker has handlers of its own for the three signals that are left out.
_INHERITED = sorted(
    map(int, signal.valid_signals() - {signal.SIGINT, _core.PROMPT_SIGNAL, _core.STACK_SIGNAL})
)


def of_user() -> dict[str, object]:
    """Return the handlers that are or hold the user's code, by their signals' numbers as text."""
    handlers = {str(number): _signal.getsignal(number) for number in _INHERITED}
    return {
        number: handler
        for number, handler in handlers.items()
        if callable(handler) and listed.involves_users_code(handler)
    }


def install(number: str, handler: Any) -> None:
    signal.signal(int(number), handler)
