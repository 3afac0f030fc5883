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
from typing import Any, BinaryIO, NamedTuple

from xspawn._base import imports, roles
from xspawn._os.this import system
from xspawn._workers import streams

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
    def buffer(self) -> BinaryIO:
        buffer: BinaryIO = getattr(sys, f"__{self._channel}__").buffer
        return buffer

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
    """A claim on one redirection's spool. Whatever hands work over keeps it alive."""

    def __init__(self, spool: Spool) -> None:
        self.spool = spool


class _Reader:
    """The owner's side of one redirection, which lasts a little longer than its catcher."""

    def __init__(self, catcher: Catcher, targets: dict[str, Any]) -> None:
        self.catcher, self.targets = weakref.ref(catcher), targets
        io.FileIO(catcher.spool.path, "x").close()
        # A buffered file has a lock, which a fork could inherit while another thread holds it.
        self._file = io.FileIO(catcher.spool.path)

    def close(self) -> None:
        self._file.close()
        with contextlib.suppress(OSError):
            os.unlink(self._file.name)

    def deliver(self) -> None:
        """Copy to the targets all that workers have written since the last call."""
        while not self._file.closed:
            start = self._file.tell()
            try:
                channel, content = pickle.load(self._file)
            except (EOFError, pickle.UnpicklingError):  # The rest is still being written.
                self._file.seek(start)
                return
            with contextlib.suppress(Exception):  # The target may be of the user's own class.
                self._write(channel, content)

    def _write(self, channel: str, content: Any) -> None:
        """Write to a target. A file that has been closed is opened again for appending."""
        target = self.targets[channel]
        if channel == DISPLAYS:
            target.publish(**content)
        elif target is not None and not getattr(target, "closed", False):
            target.write(content)
            target.flush()
        elif isinstance(path := getattr(target, "name", None), str) and os.path.isfile(path):
            with open(path, "a", encoding=target.encoding) as file:
                file.write(content)


class _Readers:
    """This process's readers, and the thread that serves them while there are any."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.open: list[_Reader] = []
        # A target's own `write` may wait for a worker, and so deliver again on the same thread.
        self._lock = threading.RLock()
        self._has_thread = False

    def catcher_for(self, targets: dict[str, object]) -> Catcher:
        with self._lock:
            for reader in self.open:
                if reader.targets == targets and (known := reader.catcher()):
                    return known
            path = os.path.join(roles.current.workspace["folder"], f"spool-{os.urandom(8).hex()}")
            catcher = Catcher(Spool(path, tuple(targets)))
            self.open.append(_Reader(catcher, targets))
            if not self._has_thread:
                threading.Thread(target=self._serve, name="xspawn-redirects", daemon=True).start()
                self._has_thread = True
            return catcher

    def deliver(self) -> None:
        """Bring all targets up to date, and close the readers whose catchers have gone.

        No finalizer closes a reader, since it could run in the middle of a delivery.
        """
        with self._lock:
            finished = [reader for reader in self.open if reader.catcher() is None]
            for reader in list(self.open):
                reader.deliver()
            self.open = [reader for reader in self.open if reader not in finished]
            for reader in finished:
                reader.close()

    def _serve(self) -> None:
        # A test in a cell may patch `time.sleep`, but will hardly patch Event.
        pause = threading.Event()
        while True:
            pause.wait(_SECONDS_BETWEEN_DELIVERIES)
            with self._lock:
                self.deliver()
                if not self.open:
                    self._has_thread = False
                    return


_readers = _Readers()
system.after_fork(_readers.reset)


def _is_users(stream: object) -> bool:
    """Tell whether the user's code has defined a stream's class, or replaced its `write`."""
    is_users_class = imports.is_users_module(type(stream).__module__)
    return is_users_class or streams.users_write(stream) is not None


def current(replaces_fork: bool = False) -> Catcher | None:
    """Return the catcher for work that is handed over now, if any output is redirected.

    A fork inherits the user's own wrapper of a stream, such as one that copies all output to a log.
    For a worker that replaces a fork, that wrapper is a target.
    """
    targets: dict[str, object] = {}
    for name in _STREAMS:
        stream = getattr(sys, name)
        if (replaces_fork and _is_users(stream)) or is_target(stream):
            targets[name] = stream
    shell = roles.running_shell() if roles.is_host() else None
    if shell and type(shell.display_pub).__name__ == "CapturingDisplayPublisher":
        targets[DISPLAYS] = shell.display_pub
    return _readers.catcher_for(targets) if targets else None


def deliver() -> None:
    """Bring all targets up to date. The owner calls this before it learns that work has ended."""
    if _readers.open:
        _readers.deliver()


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
    earlier_fd = _following.fd
    _following.spool, _following.fd, _following.usual = None, -1, {}
    if earlier_fd >= 0:
        os.close(earlier_fd)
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
