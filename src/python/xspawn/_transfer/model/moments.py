"""Taking values at one moment, although other threads may be changing them."""

import sys
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from xspawn import _core
from xspawn._base import imports, notices, roles

_Taken = TypeVar("_Taken")
_TRIES = 5


def _switches() -> tuple[int, object]:
    """Count how often this thread has had to wait, and how often the system has preempted it.

    Another thread can get the GIL only during one of those context switches. Where the system does
    not count them, each call gives a different result, as if the thread had been preempted.
    """
    return _core.thread_switches() or (0, object())


def users_threads(but: int | None = None) -> list[str]:
    """Name the threads that are running code of the notebook or of a local module.

    The thread with the identifier `but` is left out. By default that is the calling thread.
    """
    left_out = but or threading.get_ident()
    names = []
    frames = sys._current_frames()
    for thread in threading.enumerate():
        frame = frames.get(thread.ident or 0) if thread.ident != left_out else None
        while frame and not imports.is_users(frame.f_globals):
            frame = frame.f_back
        if frame:
            names.append(thread.name)
    frames.clear()  # The dict holds this very frame, which would be a reference cycle.
    return names


def at_one_moment(
    take: Callable[[], _Taken],
    is_broken: Callable[[_Taken], bool],
    differing: Callable[[_Taken, _Taken], list[str]],
) -> _Taken:
    """Call `take` until no other thread has disturbed it, and return its result.

    `is_broken` tells whether a container changed while it was read. `differing` names the values on
    which two results disagree. After five tries the cell gets a warning, and the last result
    serves.
    """
    before, threads, started = _switches(), threading.active_count(), time.perf_counter()
    taken = take()
    if not is_broken(taken):
        if _switches() == before:
            return taken
        if threads == threading.active_count() and not users_threads():
            return taken
    patience, usual = 4 * (time.perf_counter() - started), sys.getswitchinterval()
    try:
        for count in range(_TRIES):
            before, earlier, started = _switches(), taken, time.perf_counter()
            taken = take()
            was_quick = count > 0 and time.perf_counter() - started < sys.getswitchinterval()
            after = _switches()
            (waits_before, _), (waits_after, _) = before, after
            was_alone = after == before or (was_quick and waits_after == waits_before)
            names = differing(earlier, taken)
            # A value that breaks while no other thread runs has a fault in its own pickling hook.
            if was_alone or not (names or is_broken(taken)):
                return taken
            # Make the other threads wait longer for the GIL than a try takes. The sleep lets those
            # run that have asked for it already.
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
