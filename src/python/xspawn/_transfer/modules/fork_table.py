"""The state of a process that a fork inherits, and that a worker in place of a fork is sent.

Such a worker gets it once, as it was at its start. Any other clean worker has the defaults, as it
has on ipykernel.

pyplot's open figures are left out on purpose. A grid of plots takes seconds to pack and restore,
which each start would pay whether or not its workers draw.
"""

import _signal
import signal
from types import ModuleType
from typing import Any

from xspawn import _core
from xspawn._transfer.modules import listed
from xspawn._transfer.modules.setting import Setting

# Every worker has handlers of its own for the three signals that are left out.
_INHERITED_SIGNALS = sorted(
    map(int, signal.valid_signals() - {signal.SIGINT, _core.PROMPT_SIGNAL, _core.STACK_SIGNAL})
)
# A policy keeps its process's event loops and child watcher in these attributes.
_OF_ONE_PROCESS = "_local", "_watcher"

_Policy = tuple[type, dict[str, object]]  # These are the policy's class and its attributes.


def _users_signal_handlers(_: object) -> dict[int, object] | None:
    """Return the handlers that are or hold the user's code, if there are any."""
    handlers = {number: _signal.getsignal(number) for number in _INHERITED_SIGNALS}
    of_user = {
        number: handler
        for number, handler in handlers.items()
        if callable(handler) and listed.involves_users_code(handler)
    }
    return of_user or None


def _install_signal_handlers(_: object, handlers: dict[int, Any]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, handler)


def _chosen_policy(asyncio: ModuleType) -> _Policy | None:
    """Describe the event loop policy, unless it is one of asyncio's own."""
    policy = asyncio.events._event_loop_policy
    if policy is None or type(policy).__module__.startswith("asyncio."):
        return None
    attributes = {name: each for name, each in vars(policy).items() if name not in _OF_ONE_PROCESS}
    return type(policy), attributes


def _set_policy(asyncio: ModuleType, description: _Policy) -> None:
    """Give the policy the notebook's class and attributes. The class's `__init__` does not run."""
    cls, attributes = description
    asyncio.events._init_event_loop_policy()
    policy: object = object.__new__(cls)
    vars(policy).update(vars(asyncio.events._event_loop_policy), **attributes)
    asyncio.events._event_loop_policy = policy


# Each `read` returns None if there is nothing to send.
TABLE: dict[str, Setting] = {
    "signal handlers": Setting("signal", _users_signal_handlers, _install_signal_handlers),
    "event loop policy": Setting("asyncio", _chosen_policy, _set_policy),
}
