"""The front end's messages for workers' widgets, on their way from the kernel to the worker.

A worker that makes a widget makes a file in the workspace, to which the kernel appends. The ids of
its comms begin with that file's name, so the kernel keeps no table.
"""

import contextlib
import os
import pickle
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypedDict

from xspawn._base import roles

PREFIX = "xspawn"  # kernel/server.cpp has the same prefix.
_COMM_ID = re.compile(rf"({PREFIX}[0-9a-f]{{16}})[0-9a-f]{{16}}")
_FOLDER = "inboxes"


class _Content(TypedDict):
    comm_id: str
    data: object


class Message(TypedDict):
    """The parts of a comm's Jupyter message that a worker gets."""

    msg_type: str
    content: _Content
    metadata: object
    buffers: list[bytes]


def _path(name: str = "") -> str:
    return os.path.join(roles.current.workspace["folder"], _FOLDER, name)


class Inbox:
    """The file from which one worker reads its widgets' messages."""

    def __init__(self) -> None:
        self._name = PREFIX + os.urandom(8).hex()
        os.makedirs(_path(), exist_ok=True)
        self._file = open(_path(self._name), "x+b")  # noqa: SIM115

    def new_comm_id(self) -> str:
        return self._name + os.urandom(8).hex()

    def owns(self, comm_id: str) -> bool:
        return comm_id.startswith(self._name)

    def has_messages(self) -> bool:
        return os.fstat(self._file.fileno()).st_size > self._file.tell()

    def waiting(self) -> Iterator[Message]:
        """Yield the messages that have arrived whole since the last call."""
        while self.has_messages():
            start = self._file.tell()
            try:
                message = pickle.load(self._file)
            except (EOFError, pickle.UnpicklingError):  # The rest is still being written.
                self._file.seek(start)
                return
            yield message


def are_in_use() -> bool:
    """Tell whether any worker of this kernel has made a widget."""
    return roles.current.opened_workspace is not None and os.path.isdir(_path())


def forward(message: Mapping[str, Any]) -> bool:
    """Pass a comm's message on if it is for a worker, and tell whether it was."""
    found = _COMM_ID.fullmatch(str(message["content"].get("comm_id")))
    if found is None or not are_in_use():
        return False
    parts = {name: message.get(name) for name in ("msg_type", "content", "metadata")}
    parts["buffers"] = [bytes(each) for each in message.get("buffers") or ()]
    # After a restart, the page may still show the widget of an earlier kernel's worker.
    with contextlib.suppress(FileNotFoundError), open(_path(found[1]), "r+b") as file:
        file.seek(0, os.SEEK_END)
        pickle.dump(parts, file)
    return True
