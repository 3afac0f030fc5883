"""A worker's widgets: what they send reaches the front end, and nothing comes back.

Read against comm 0.2.
"""

import base64
import functools
import importlib
from typing import Any

from xspawn._base import roles
from xspawn._workers import displays


def publish(
    comm: Any,
    msg_type: str,
    data: object = None,
    metadata: object = None,
    buffers: list[Any] | None = None,
    **keys: object,
) -> None:
    if roles.current.shows_in_notebook:
        content = {"data": data or {}, "comm_id": comm.comm_id, "metadata": metadata or {}, **keys}
        content["buffers"] = [base64.b64encode(each).decode() for each in buffers or ()]
        displays.relayed.send(msg_type, content)


@functools.cache
def comm_class() -> type:
    base = importlib.import_module("comm.base_comm").BaseComm
    # At the worker's end its widgets are to stay on the page.
    return type("Comm", (base,), {"publish_msg": publish, "__del__": lambda self: None})
