"""What a thread waits for, if only another process can end that wait. Read against CPython 3.12."""

import linecache
import re
import traceback
from types import FrameType

from xspawn import _core
from xspawn._base import imports
from xspawn._transfer.model import cell_lines

LOCK, ITEM, ROOM, END = "a lock", "an item in a queue", "room in a queue", "a process to end"
EMPTYING, SIGNAL, TASK = "its queue to be emptied", "a signal from another process", "a task"
ABANDONED_TASK = "a task whose pool has ended"
_IN_LIBRARY = {
    "synchronize.SemLock.__enter__": LOCK,
    "synchronize.Condition.wait": SIGNAL,
    "synchronize.Event.wait": SIGNAL,
    "queues.Queue.get": ITEM,
    "queues.SimpleQueue.get": ITEM,
    "queues.Queue.put": ROOM,
    "queues.JoinableQueue.put": ROOM,
    "queues.SimpleQueue.put": ROOM,
    "queues.JoinableQueue.join": "task_done() for each item of a queue",
    "queues.Queue._finalize_join": EMPTYING,
    "process.BaseProcess.join": END,
    "pool.ApplyResult.wait": TASK,
    "pool.IMapIterator.next": TASK,
    "pool.Pool.join": TASK,
}
_OF_RESULTS = "pool.ApplyResult.wait", "pool.IMapIterator.next"
_OF_PROXIES = {"get": ITEM, "put": ROOM, "acquire": LOCK, "wait": SIGNAL}


def _has_pool_ended(frame: FrameType) -> bool:
    """Tell whether the frame is a method of a result whose pool has been terminated."""
    pool = vars(_core.variables_of(frame, ["self"])["self"]).get("_pool")
    return pool is not None and vars(pool).get("_state") == "TERMINATE"


def _in_library(frame: FrameType) -> str:
    """Return what a standard library frame waits for without a timeout, or an empty string."""
    module = str(frame.f_globals.get("__name__")).removeprefix("multiprocessing.")
    name = f"{module}.{frame.f_code.co_qualname}"
    if name == "managers.BaseProxy._callmethod":
        call = _core.variables_of(frame, ["methodname", "args", "kwds"])
        method, given = call["methodname"], [*call["args"], *call["kwds"].values()]
        if method == "put":
            # The first argument is the item, which must not be mistaken for a timeout.
            given = given[1:]
        is_timed = any(type(each) in (int, float) for each in given)
        return "" if is_timed else _OF_PROXIES.get(method, "")
    found = TASK if name == "concurrent.futures._base.Future.result" else _IN_LIBRARY.get(name, "")
    if name in _OF_RESULTS and _has_pool_ended(frame):
        found = ABANDONED_TASK
    return found if found and _core.variables_of(frame, ["timeout"]).get("timeout") is None else ""


def describe(top: FrameType) -> str:
    """Describe a thread's wait, as in "a lock at In[3] line 5 (`with second:`)".

    Return an empty string if the thread does not wait, or waits for something else.
    """
    what = ""
    for frame, line in traceback.walk_stack(top):
        file = frame.f_code.co_filename
        if not imports.is_users(frame.f_globals) or file == "<string>":
            what = _in_library(frame) or what
            continue
        text = linecache.getline(file, line).strip()
        if frame is top and re.fullmatch(r"[\w.\[\]]+\.acquire\(\)\s*(#.*)?", text):
            what = LOCK
        cell, line = cell_lines.location_of(file, line) or (file, line)
        return f"{what} at {cell} line {line} (`{text[:60]}`)" if what else ""
    return what if what == EMPTYING else ""
