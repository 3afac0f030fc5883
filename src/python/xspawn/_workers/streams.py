"""`sys.stdout` and `sys.stderr` of the kernel and of workers: real text files on 1 and 2.

They are unbuffered, so that half a line shows, and survives a kill.
"""

import contextlib
import io
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from xspawn import _core
from xspawn._base import roles
from xspawn._transfer.model import classes
from xspawn._transfer.modules import listed

if TYPE_CHECKING:
    from typing_extensions import Buffer


class _Pipe(io.FileIO):
    """The raw file under a stream, which writes through the role's pipe writer if there is one."""

    def seekable(self) -> bool:
        # In a template the descriptor is /dev/null, which can seek, but it becomes a pipe later.
        return False

    def write(self, data: "Buffer") -> int:
        pipe = roles.current.pipe
        return pipe.write(self.fileno(), data) if pipe else super().write(data)


_streams: list[io.TextIOWrapper] = []


def install() -> None:
    for fd, name in ((1, "stdout"), (2, "stderr")):
        raw = _Pipe(fd, "w", closefd=False)
        raw.name = f"<{name}>"
        stream = io.TextIOWrapper(raw, "utf-8", "backslashreplace", "\n", write_through=True)
        stream.mode = "w"  # type: ignore[misc]
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
        _streams.append(stream)


def connect(role: roles.Role, ring: int = -1) -> None:
    """Give a role its pipe writer. Descriptors 1 and 2 must already be the relay's pipes."""
    if not _streams:  # This process is a fork of a kernel other than xspawn's.
        install()
    role.pipe = _core.PipeWriter(role.marker, ring)
    vars(_streams[0])["write"] = role.pipe.text_writer()


def _divert_ipykernels(stream: object, own: io.TextIOWrapper) -> None:
    """Make ipykernel's stream write to xspawn's.

    Log handlers and progress bars may hold ipykernel's stream, which would bypass the relay.
    """
    vars(stream).update(write=own.write, flush=own.flush)


def users_write(stream: object) -> object | None:
    """Return the user's function that has replaced a stream's `write`, if there is one."""
    write: object | None = classes.own_attributes(stream).get("write")
    return write if write is not None and listed.involves_users_code(write) else None


@contextlib.contextmanager
def taking_over(is_redirection: Callable[[object], bool]) -> Iterator[None]:
    """Wrap `connect` in a fork, and then replace ipykernel's streams and any redirection.

    A wrapper that the user has put in the place of a stream, or of its `write`, stays.
    """
    inherited = sys.stdout, sys.stderr
    writes = [users_write(stream) for stream in inherited]
    yield
    names = "stdout", "stderr"
    for name, stream, write, own in zip(names, inherited, writes, _streams, strict=True):
        is_ipykernels = type(stream).__module__ == "ipykernel.iostream"
        if is_ipykernels:
            _divert_ipykernels(stream, own)
        if write is not None and (is_ipykernels or stream is own):
            vars(own)["write"] = write
        setattr(sys, name, own if is_ipykernels or is_redirection(stream) else stream)


def flush() -> None:
    """Flush the C library's streams, and any that the user has put in place of xspawn's."""
    for stream in (sys.stdout, sys.stderr):
        if stream not in _streams:
            with contextlib.suppress(AttributeError, OSError, ValueError, RuntimeError):
                stream.flush()
    _core.flush_c_streams()
