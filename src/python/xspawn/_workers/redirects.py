"""`redirect_stdout` and `%%capture` around a call, for what that call's workers print and display.

Workers append to a spool file, and the owner copies from there into the redirection's target.
"""

import contextlib
import io
import os
import pickle
import sys
import threading
import weakref
from typing import Any, NamedTuple

from xspawn._base import roles
from xspawn._os.this import system

DISPLAYS = "displays"
_STREAMS = "stdout", "stderr"
_SECONDS_BETWEEN_DELIVERIES = 0.2


class Spool(NamedTuple):
    """The file to which workers append their redirected output."""

    path: str
    # These are the redirected ones among "stdout", "stderr" and DISPLAYS.
    channels: tuple[str, ...]


class _SpoolWriter(io.TextIOBase):
    """A worker's sys.stdout or sys.stderr, while its owner's is redirected."""

    encoding = "utf-8"

    def __init__(self, channel: str) -> None:
        self._channel = channel

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return _STREAMS.index(self._channel) + 1

    @property
    def buffer(self) -> Any:
        return getattr(sys, f"__{self._channel}__").buffer

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        # A log handler may keep this stream for longer than the redirection lasts.
        if not divert(self._channel, text):
            getattr(sys, f"__{self._channel}__").write(text)
        return len(text)


def is_target(stream: object) -> bool:
    """Tell whether a stream is a redirection, and not a mere wrapper such as colorama's."""
    if stream is None or isinstance(stream, io.StringIO | _SpoolWriter):
        return True
    if not isinstance(stream, io.TextIOWrapper):
        return False
    try:
        return stream.fileno() not in (1, 2)
    except io.UnsupportedOperation:
        return True
    except ValueError:  # The stream is closed.
        return False


class Catcher:
    """The owner's side of one redirection. Whatever hands work over keeps it alive."""

    def __init__(self, targets: dict[str, Any]) -> None:
        self.targets = targets
        path = os.path.join(roles.current.workspace["folder"], f"spool-{os.urandom(8).hex()}")
        self.spool = Spool(path, tuple(targets))
        self._file = open(path, "x+b")  # noqa: SIM115
        self._lock, self._pid = threading.RLock(), os.getpid()
        if not _catchers:
            threading.Thread(
                target=_deliver_meanwhile, name="xspawn-redirects", daemon=True
            ).start()
        _catchers[id(self)] = self

    def __del__(self) -> None:
        if self._pid == os.getpid():
            self.deliver()
            self._file.close()
            with contextlib.suppress(OSError):
                os.unlink(self.spool.path)

    def deliver(self) -> None:
        """Copy to the targets all that workers have written since the last call."""
        with self._lock:
            while True:
                start = self._file.tell()
                try:
                    channel, content = pickle.load(self._file)
                except (EOFError, pickle.UnpicklingError):  # The rest is still being written.
                    self._file.seek(start)
                    return
                with contextlib.suppress(OSError, ValueError):
                    self._write(channel, content)

    def _write(self, channel: str, content: Any) -> None:
        """Write to a target. A file that has been closed is opened again for appending."""
        target = self.targets[channel]
        if channel == DISPLAYS:
            target.publish(**content)
        elif target is not None and not target.closed:
            target.write(content)
            target.flush()
        elif isinstance(path := getattr(target, "name", None), str) and os.path.isfile(path):
            with open(path, "a", encoding=target.encoding) as file:
                file.write(content)


_catchers = weakref.WeakValueDictionary[int, Catcher]()
system.after_fork(_catchers.clear)


def current() -> Catcher | None:
    """Return the catcher for work that is handed over now, if any output is redirected."""
    targets = {name: stream for name in _STREAMS if is_target(stream := getattr(sys, name))}
    shell = roles.running_shell() if roles.is_host() else None
    if shell and type(shell.display_pub).__name__ == "CapturingDisplayPublisher":
        targets[DISPLAYS] = shell.display_pub
    if not targets:
        return None
    known = (each for each in list(_catchers.values()) if each.targets == targets)
    return next(known, None) or Catcher(targets)


def deliver() -> None:
    """Bring all targets up to date. The owner calls this before it learns that work has ended."""
    if _catchers:
        for catcher in list(_catchers.values()):
            catcher.deliver()


def _deliver_meanwhile() -> None:
    pause = threading.Event()  # A cell's test may patch `time.sleep`, but hardly this.
    pause.wait(_SECONDS_BETWEEN_DELIVERIES)
    while _catchers:
        deliver()
        pause.wait(_SECONDS_BETWEEN_DELIVERIES)


class _Following:
    """A worker's side of a redirection: the spool to which it is writing."""

    spool: Spool | None = None
    fd = -1

    def __init__(self) -> None:
        # These are the streams that spool writers have replaced.
        self.usual: dict[str, object] = {}


_following = _Following()


def follow(spool: Spool | None) -> None:
    """Redirect this worker's output as its owner's was when the present work was handed over."""
    if spool == _following.spool:
        return
    for name, stream in _following.usual.items():
        if isinstance(getattr(sys, name), _SpoolWriter):
            setattr(sys, name, stream)
    if _following.fd >= 0:
        os.close(_following.fd)
    _following.spool, _following.fd, _following.usual = None, -1, {}
    if spool is None:
        return
    with contextlib.suppress(FileNotFoundError):
        _following.fd = os.open(spool.path, os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0))
        _following.spool = spool
        for name in _STREAMS:
            if name in spool.channels:
                _following.usual[name] = getattr(sys, name)
                setattr(sys, name, _SpoolWriter(name))


def divert(channel: str, content: object) -> bool:
    """Write to the spool if the channel is redirected, and tell whether it is."""
    if _following.spool is None or channel not in _following.spool.channels:
        return False
    os.write(_following.fd, pickle.dumps((channel, content)))
    return True
