"""xspawn's own words in a cell."""

import warnings

from xspawn import _core
from xspawn._base import roles


def say(text: str) -> None:
    roles.current.emit(_core.Event.say(text))


def warn_once(key: str, text: str, quorum: int = 1) -> None:
    """Once for each key in a kernel's life, when `quorum` processes have asked."""
    if roles.current.relay.socket < 0:
        warnings.warn(f"xspawn: {text}", stacklevel=2)
    roles.current.emit(_core.Event.notice(key, f"xspawn: {text}\n", quorum))
