"""Deadlock detection, which says who waits for what when nothing can end the notebook's wait."""

import contextlib
import sys
import threading
from typing import TYPE_CHECKING

from xspawn import _core
from xspawn._base import notices, options, roles
from xspawn._transfer.model import moments
from xspawn._workers import probes, waits

if TYPE_CHECKING:
    from xspawn._core import WorkerRow

_CURES = {
    waits.EMPTYING: "Get the items first, and join the process afterwards.",
    waits.LOCK: "Take locks in the same order everywhere, and release each.",
    waits.ROOM: "Somebody has to get the items while they are being put.",
    waits.ITEM: "Put an item for each get, such as a final None for each reader.",
}
_thread: threading.Thread | None = None


def _waits_of_workers(rows: "list[WorkerRow]") -> list[str] | None:
    """Describe what these busy workers wait for, or return None unless all of them wait."""
    ids = [row["id"] for row in rows]
    # A probe's answer tells whether the worker has run since the previous probe.
    for _ in range(2):
        probes.probe(ids)
        threading.Event().wait(0.5)
    busy = [row for row in roles.current.relay.list() if row["busy"]]
    if [row["id"] for row in busy] != ids or any(r["has_run"] or not r["wait"] for r in busy):
        return None
    groups: dict[str, list[str]] = {}
    for row in busy:
        groups.setdefault(row["wait"], []).append(row["identity"]["label"])
    phrases = []
    for what, who in groups.items():
        verb = "waits" if len(who) == 1 else "wait"
        phrases.append(f"{', '.join(who)} {verb} for {what}")
    return phrases


def _wait_of(thread: int) -> str:
    """Describe what a thread waits for, or return "" if it is in no known wait.

    The frame must not be kept, or its callers' variables would outlive their return.
    """
    frame = sys._current_frames().get(thread)
    return waits.describe(frame) if frame else ""


def _point_out_ended_pool(wait: str) -> None:
    notices.warn_once(
        f"ended pool {roles.current.cell} {wait}",
        f"hint: the notebook waits for {wait}, so no result will come. The end of a `with` block "
        "terminates a pool, with its unfinished tasks. Get the results inside the block, or call "
        "`pool.close()` and `pool.join()` there. Nothing has been stopped.",
    )


def _look(main: int, earlier: object) -> object:
    """Warn if nothing has moved since the `earlier` state, and return the present state."""
    if not (options.get("hints") and (own := _wait_of(main))):
        return None
    rows = roles.current.relay.list()
    busy = [row for row in rows if row["busy"]]
    if own.startswith(waits.ABANDONED_TASK):
        busy = []  # Other workers may go on computing, but cannot end this wait.
    now = own, [(row["id"], row["cpu_seconds"]) for row in busy]
    if _core.main_thread_has_run() or now != earlier:
        return now
    if own.startswith(waits.ABANDONED_TASK):
        _point_out_ended_pool(own)
        return now
    has_helpers = moments.users_threads(main) or any(
        isinstance(thread, threading.Timer) for thread in threading.enumerate()
    )
    has_helpers = has_helpers or any(row["identity"]["role"] == "service" for row in rows)
    if has_helpers or not (busy or own.startswith((waits.ITEM, waits.ROOM))):
        return now
    others = _waits_of_workers(busy)
    if others is not None and not _core.main_thread_has_run():
        text = "; ".join([f"the notebook waits for {own}", *(others or ["no worker is at work"])])
        cure = next((cure for what, cure in _CURES.items() if what in text), "")
        key = f"deadlock {roles.current.cell} {text}"
        notices.warn_once(key, f"a deadlock: {text}. {cure} Nothing has been stopped.")
    return now


def _watch() -> None:
    main, earlier = threading.main_thread().ident or 0, None
    while True:
        threading.Event().wait(1)  # A cell may have patched time.sleep.
        with contextlib.suppress(OSError, RuntimeError):
            earlier = _look(main, earlier) if isinstance(roles.current, roles.Notebook) else None


def start() -> None:
    """Start the watching thread, once, if this process is a notebook."""
    global _thread
    if _thread is None and isinstance(roles.current, roles.Notebook):
        _thread = threading.Thread(target=_watch, name="xspawn-deadlocks", daemon=True)
        _thread.start()
