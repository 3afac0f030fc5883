"""Taking values at one moment, although other threads may be changing them."""

import sys
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from xspawn import _core
from xspawn._base import imports, notices, roles

_Taken = TypeVar("_Taken")
_TRIES = 5


def _switches() -> tuple[int, object]:
    """How often this thread has had to wait, and how often the system has taken its processor.
    Another thread gets Python's lock only with one of the two. Where the system does not tell, the
    second is taken to have happened."""
    return _core.thread_switches() or (0, object())


def users_threads(but: int | None = None) -> list[str]:
    """Those that are running code of the notebook or of a local module. This thread,
    or the one with that identifier, is left out."""
    found, but = [], but or threading.get_ident()
    frames: dict[int, Any] = sys._current_frames()
    for thread in threading.enumerate():
        frame = frames.get(thread.ident or 0) if thread.ident != but else None
        while frame and not imports.is_users(frame.f_globals):
            frame = frame.f_back
        found += [thread.name] if frame else []
    frames.clear()
    return found


def at_one_moment(
    take: Callable[[], _Taken],
    is_broken: Callable[[_Taken], bool],
    differing: Callable[[_Taken, _Taken], list[str]],
) -> _Taken:
    """`is_broken` tells that a container changed while it was read; `differing` names the values
    that two takes disagree on."""
    before, threads, started = _switches(), threading.active_count(), time.perf_counter()
    taken = take()
    if not is_broken(taken) and (
        _switches() == before or (threads == threading.active_count() and not users_threads())
    ):
        return taken
    patience, usual = 4 * (time.perf_counter() - started), sys.getswitchinterval()
    try:
        for count in range(_TRIES):
            before, earlier, started = _switches(), taken, time.perf_counter()
            taken = take()
            was_quick = count > 0 and time.perf_counter() - started < sys.getswitchinterval()
            was_alone = _switches() == before or (was_quick and _switches()[0] == before[0])
            names = differing(earlier, taken)
            # What breaks while no other thread runs has a fault in its own hook.
            if was_alone or not (names or is_broken(taken)):
                return taken
            # Now the others have to wait that long, once they have had the turn they asked for.
            sys.setswitchinterval(max(usual, patience) * 2**count)
            time.sleep(usual)
    finally:
        sys.setswitchinterval(usual)
    subject = ", ".join(names[:3]) or "a value"
    notices.warn_once(
        f"torn {roles.current.cell} {subject}",
        f"another thread kept changing {subject} while it was sent, so workers may get a state "
        "that it never had. Stop that thread first, or send a copy.",
    )
    return taken
