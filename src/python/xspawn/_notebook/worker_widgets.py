"""Forwarding of the front end's messages to workers' widgets, in ipykernel.

Read against ipykernel 6.17 and 7.4.
"""

import functools
from collections.abc import Callable
from typing import Any

from xspawn._base import patching
from xspawn._workers import inboxes

_KINDS = "comm_msg", "comm_close"
_CONTENT = 4  # This is the content's index among a message's frames, after the identities.


def _handle(
    original: Callable[..., object], stream: object, identities: object, message: dict[str, object]
) -> object:
    return None if inboxes.forward(message) else original(stream, identities, message)


def _intercept(kernel: Any, original: Callable[..., object], frames: list[object]) -> object:
    """Forward a message if it is for a worker's widget, and otherwise pass it to ipykernel.

    This runs in the thread that reads the shell's socket, even while a cell is running.
    """
    _, parts = kernel.session.feed_identities(frames, copy=False)
    if len(parts) > _CONTENT and inboxes.PREFIX.encode() in parts[_CONTENT].bytes:
        # Without its content, a message can be checked and still be passed on as a new one.
        message = kernel.session.deserialize(parts, content=False, copy=False)
        if message["msg_type"] in _KINDS:
            message["content"] = kernel.session.unpack(message["content"])
            if inboxes.forward(message):
                # A widget sends no further change until it has seen these.
                for status in ("busy", "idle"):
                    kernel._publish_status(status, "shell", message)
                return None
    return original(frames)


def install(kernel: Any) -> None:
    stream = getattr(kernel, "shell_stream", None)
    if getattr(kernel, "shell_channel_thread", None) and getattr(stream, "_recv_callback", None):
        intercept = functools.partial(_intercept, kernel, stream._recv_callback)  # type: ignore[union-attr]
        patching.assign(stream, "_recv_callback", intercept)
        return
    # Before version 7, the main thread reads the socket, and does so only between cells.
    handlers = dict(kernel.shell_handlers)
    for kind in handlers.keys() & _KINDS:
        handlers[kind] = functools.partial(_handle, handlers[kind])
    patching.assign(kernel, "shell_handlers", handlers)
