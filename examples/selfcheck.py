"""The labs' self-check. Hand it out in the same folder as the notebooks.

A check runs the student's code in another process, so that a hang or a crash costs only a hint.
"""

import contextlib
import copy
import io
import itertools
import multiprocessing as mp
import multiprocessing.connection
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sized
from types import FrameType
from typing import Any, NoReturn

import xspawn

PATIENCE: float = 30  # After this many seconds, a call of the student's code counts as hanging.

_HANG_STATUS = 124
_PEER_LEFT = "by peer"  # These are torch's words for a collective that another rank has left.
_HANGS = "your code did not finish. Does a loop never end, or does it wait for what never comes?"
_DIED = "your code ended its process, by a crash or an exit."
_DESERTED = "a rank waited in vain. All ranks must make the same collective calls."
_MISMATCHED = "the ranks' calls do not match. Pass tensors of the same size and type on each."


class NotYet(AssertionError):
    """A hint for the student."""


def _hint_for(error: BaseException) -> str:
    """Put an exception into words. Only one that has passed through `yours` is the student's."""
    first_line = str(error).partition("\n")[0]
    if isinstance(error, AssertionError):
        return first_line
    if isinstance(error, xspawn.WorkerLost):
        if f"code {_HANG_STATUS}" in first_line:
            return _HANGS
        # Gloo aborts the process that gets a larger tensor than it expects.
        return _MISMATCHED if "SIGABRT" in first_line else _DIED
    if _PEER_LEFT in first_line:
        return _DESERTED
    if isinstance(error, NameError):
        return f"{first_line}. Run the cells above this one first."
    return (
        f"the check itself failed, with {type(error).__name__}: {first_line}. "
        "Is your result of the kind that the exercise asks for?"
    )


@contextlib.contextmanager
def self_check() -> Iterator[None]:
    """Say whether the assertions in the block hold. The notebook goes on either way."""
    try:
        yield
    except Exception as error:
        print(f"Not yet: {_hint_for(error)}")
    else:
        print("Correct.")


def expect(found: object, kinds: Any, wanted: str) -> None:
    """Assert that a result is of one of these types. `wanted` says what should be returned."""
    assert found is not None, f"{wanted}, but it returned None. Is a `return` missing?"
    assert isinstance(found, kinds), f"{wanted}, but it returned {found!r:.60}."


def yours(function: Callable[..., Any], allowing: Any = ()) -> Callable[..., Any]:
    """Wrap the student's function for a call in a worker, so that its errors and hangs give hints.

    Exceptions of the type `allowing` pass unchanged, since the check itself provokes them.
    """
    patience = PATIENCE

    def call(*args: Any) -> Any:
        watchdog = threading.Timer(patience, give_up, [_HANGS])
        watchdog.daemon = True
        watchdog.start()
        try:
            result = function(*args)
            if isinstance(result, Iterator):  # A generator's code runs only when it is read.
                return list(itertools.islice(result, 10_000))
            return result
        except allowing:
            raise
        except (Exception, SystemExit) as error:
            first_line = str(error).partition("\n")[0]
            if _PEER_LEFT in first_line:  # A launch can tell that this is not the first cause.
                raise
            raise NotYet(f"your code raised {type(error).__name__}: {first_line}") from error
        finally:
            watchdog.cancel()

    return call


def watched(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function of the check's that waits for the student's code, in case that hangs."""
    return yours(function, allowing=Exception)


def twice(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function so that it gives a hint if its result grows from one call to the next."""

    def call(*args: Any) -> Any:
        with contextlib.redirect_stdout(io.StringIO()):
            first = function(*copy.deepcopy(args))
        size = len(first) if isinstance(first, Sized) else None
        second = function(*args)
        if size is not None and isinstance(second, Sized) and len(second) > size:
            raise NotYet("a second call returns more than the first. Make a new list in each call.")
        return second

    return call


def a_day_later(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function for a call in a worker, so that it sees another time on the clock."""

    def call(*args: Any) -> Any:
        now = time.time
        time.time = lambda: now() + 86_461
        try:
            return function(*args)
        finally:
            time.time = now

    return call


def _has_text(value: object) -> bool:
    if isinstance(value, tuple | frozenset):
        return any(_has_text(each) for each in value)
    return isinstance(value, str | bytes)


def with_other_hashes(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function for a call in a worker, so that `hash` of text acts as in another kernel.

    xspawn's workers share their kernel's hash seed. Only the notebook's code sees the change, since
    libraries have already filled dicts by the real hashes.
    """

    def other_hash(value: object) -> int:
        return hash((value, "salt")) if _has_text(value) else hash(value)

    def call(*args: Any) -> Any:
        names = function.__globals__
        names.setdefault("hash", other_hash)
        try:
            return function(*args)
        finally:
            if names["hash"] is other_hash:
                del names["hash"]

    return call


class _Attempt(mp.Process):
    """A worker that makes one call, and sends back a hint or the result."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], reply: Any) -> None:
        super().__init__(name="check")
        self.function, self.args, self.reply = function, args, reply
        self.cpu_seconds = PATIENCE / 10

    def run(self) -> None:
        if hasattr(signal, "setitimer"):  # An endless loop ends sooner, as it may fill the memory.
            signal.signal(signal.SIGVTALRM, lambda *_: give_up(_HANGS))
            signal.setitimer(signal.ITIMER_VIRTUAL, self.cpu_seconds)
        try:
            self.reply.send((None, self.function(*self.args)))
        except Exception as error:
            self.reply.send((_hint_for(error), None))
        for child in mp.active_children():
            if not child.daemon:  # This process would wait for it. Daemons are ended anyway.
                child.kill()


def give_up(hint: str) -> NoReturn:
    """End this worker with a hint. Unlike an exception, this passes the student's `except`."""
    process = mp.current_process()
    if isinstance(process, _Attempt):
        process.reply.send((hint, None))
        for child in mp.active_children():
            child.kill()
        os._exit(0)
    os._exit(_HANG_STATUS)


def attempt(function: Callable[..., Any], *args: Any) -> Any:
    """Return `function(*args)` from a new process, or raise NotYet."""
    receiver, sender = mp.Pipe(duplex=False)
    worker = _Attempt(function, args, sender)
    with receiver, sender:
        worker.start()
        try:
            # The limit is for native code that keeps the worker's own watchdog from running.
            if not mp.connection.wait([receiver, worker.sentinel], 60 + 2 * PATIENCE):
                raise NotYet(_HANGS)
            hint, result = receiver.recv() if receiver.poll() else (_DIED, None)
            worker.join(5)
        finally:
            worker.kill()
            worker.join()
    if hint is not None:
        raise NotYet(hint)
    return result


def workers_made() -> int:
    """Return a count that grows with each process that this one makes, and by 1 at each call."""
    return int(mp.Process().name.replace("-", ":").rpartition(":")[2])


@contextlib.contextmanager
def noting_calls(module: str) -> Iterator[list[tuple[str, dict[str, Any]]]]:
    """List the block's calls of a module's functions, by name and with their arguments."""
    calls: list[tuple[str, dict[str, Any]]] = []

    def note(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and frame.f_globals.get("__name__") == module:
            calls.append((frame.f_code.co_name, dict(frame.f_locals)))

    sys.setprofile(note)
    try:
        yield calls
    finally:
        sys.setprofile(None)
