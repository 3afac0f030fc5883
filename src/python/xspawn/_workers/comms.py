"""A worker's widgets. Their messages go out through the relay, and come in by inboxes.py.

A worker handles incoming messages only at safe points: in `report` and `stopping`, and as an idle
persistent rank. While it cannot be expected to reach such a point, its controls are shown as
disabled.

Read against comm 0.2 and ipywidgets 8.1.
"""

import base64
import functools
import importlib
import threading
import traceback
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from xspawn._base import roles
from xspawn._os.this import system
from xspawn._workers import displays, inboxes, streams

if TYPE_CHECKING:
    from types import SimpleNamespace

    from _typeshed import ReadableBuffer
    from comm.base_comm import BaseComm


class _Widgets:
    """The state of the widgets that this process has made itself, and has not inherited."""

    def __init__(self) -> None:
        self.inbox: inboxes.Inbox | None = None
        self.comms = weakref.WeakValueDictionary[str, "BaseComm"]()
        # These are the ids of the controls that the user's code has not disabled.
        self.enabled: set[str] = set()
        self.is_attentive = False
        self.is_handling = False


_own = _Widgets()


def _forget_widgets() -> None:
    global _own
    _own = _Widgets()


system.after_fork(_forget_widgets)


def is_own(comm: object) -> bool:
    """Tell whether this process has made the comm, and so receives its messages."""
    return _own.inbox is not None and _own.inbox.owns(str(getattr(comm, "comm_id", "")))


def _send(
    comm_id: str,
    msg_type: str,
    data: object,
    metadata: object = None,
    buffers: "Sequence[ReadableBuffer] | None" = None,
    **keys: object,
) -> None:
    content = {"data": data or {}, "comm_id": comm_id, "metadata": metadata or {}, **keys}
    content["buffers"] = [base64.b64encode(each).decode() for each in buffers or ()]
    displays.relayed.send(msg_type, content)


def _as_shown(comm_id: str, data: dict[str, object]) -> dict[str, object]:
    """Note whether a control is meant to be enabled, and show it so only if it would work."""
    state = data.get("state")
    if not isinstance(state, dict) or "disabled" not in state:
        return data
    if state["disabled"]:
        _own.enabled.discard(comm_id)
        return data
    _own.enabled.add(comm_id)
    return {**data, "state": {**state, "disabled": not _own.is_attentive}}


def publish(
    comm: "BaseComm | SimpleNamespace",
    msg_type: str,
    data: object = None,
    metadata: object = None,
    buffers: "Sequence[ReadableBuffer] | None" = None,
    **keys: object,
) -> None:
    """Send a comm's message to the front end. A worker's comms have this as `publish_msg`."""
    if not roles.current.shows_in_notebook:
        return
    if is_own(comm) and isinstance(data, dict):
        # The front end recognises an echo by its parent header, which the relay does not keep.
        if data.get("method") == "echo_update":
            return
        data = _as_shown(comm.comm_id, data)
    if msg_type == "comm_close":
        _own.enabled.discard(comm.comm_id)
    _send(comm.comm_id, msg_type, data, metadata, buffers, **keys)


def set_attentive(is_attentive: bool) -> None:
    """Say whether this worker will go on taking messages, and show its controls accordingly."""
    if is_attentive != _own.is_attentive:
        _own.is_attentive = is_attentive
        update = {"method": "update", "state": {"disabled": not is_attentive}, "buffer_paths": []}
        for comm_id in sorted(_own.enabled):
            _send(comm_id, "comm_msg", update)


def has_widgets() -> bool:
    return _own.inbox is not None


def has_messages() -> bool:
    return _own.inbox is not None and _own.inbox.has_messages()


def _handle(message: inboxes.Message) -> None:
    """Pass a message to its comm's callback.

    The comm's own handlers are bypassed, since they would fire the events of a shell that a fork
    has inherited.
    """
    comm = _own.comms.get(message["content"]["comm_id"])
    name = "_close_callback" if message["msg_type"] == "comm_close" else "_msg_callback"
    if callback := getattr(comm, name, None):
        try:
            callback({**message, "buffers": [memoryview(each) for each in message["buffers"]]})
        except Exception:
            traceback.print_exc()
        streams.flush()


def attend() -> None:
    """Handle the messages that have come for this worker's widgets."""
    if _own.inbox is None or _own.is_handling:  # A callback may itself call `report`.
        return
    if threading.current_thread() is not threading.main_thread():
        return
    set_attentive(True)
    _own.is_handling = True
    try:
        for message in _own.inbox.waiting():
            _handle(message)
    finally:
        _own.is_handling = False


@functools.cache
def comm_class() -> type:
    """Return the class of a worker's comms, which is made only when `comm` is imported."""
    base: Any = importlib.import_module("comm.base_comm").BaseComm

    class Comm(base):  # type: ignore[misc]
        publish_msg = publish

        def __init__(self, *args: object, comm_id: str | None = None, **kwargs: object) -> None:
            if comm_id is None and roles.current.shows_in_notebook:
                _own.inbox = _own.inbox or inboxes.Inbox()
                comm_id = _own.inbox.new_comm_id()
                _own.comms[comm_id] = self
            super().__init__(*args, comm_id=comm_id, **kwargs)

        def __del__(self) -> None:
            """Leave the comm open, so that a worker's widgets stay on the page when it ends."""

    return Comm
