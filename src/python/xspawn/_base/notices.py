"""Messages from xspawn itself, which appear in a cell's output."""

import warnings

from xspawn import _core
from xspawn._base import roles


def say(text: str) -> None:
    roles.current.emit(_core.Event.say(text))


def warn_once(key: str, text: str, quorum: int = 1) -> None:
    """Warn once for each key in a kernel's life, as soon as `quorum` processes have asked to."""
    if roles.current.relay.socket < 0:
        warnings.warn(f"xspawn: {text}", stacklevel=2)
    roles.current.emit(_core.Event.notice(key, f"xspawn: {text}\n", quorum))
