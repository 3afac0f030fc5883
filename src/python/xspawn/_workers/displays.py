"""display() in a worker, which has no IPython shell: the relay publishes what it shows.

Read against IPython 9.
"""

import base64
import builtins
import functools
import importlib
import os
from typing import Any

from xspawn import _imports
from xspawn._context import here, running_shell
from xspawn._workers import streams

# Nothing in the notebook stands behind a worker's widget.
_WIDGET = "application/vnd.jupyter.widget-view+json"


def _show(kind: str, content: dict[str, Any]) -> None:
    streams.flush()
    here.emit("show", type=kind, content=content)


def _plain(value: Any) -> Any:
    json = importlib.import_module("json")

    def convert(obj: Any) -> Any:
        if isinstance(obj, bytes):
            return base64.b64encode(obj).decode()
        return obj.tolist() if hasattr(obj, "tolist") else str(obj)

    return json.loads(json.dumps(value, default=convert))


def publish_display_data(
    data: dict[str, Any],
    metadata: dict[str, Any] | None = None,
    *,
    transient: dict[str, Any] | None = None,
    update: bool = False,
    **ignored: object,
) -> None:
    data = {mime: value for mime, value in data.items() if mime != _WIDGET}
    content = _plain({"data": data, "metadata": metadata or {}, "transient": transient or {}})
    _show("update_display_data" if update else "display_data", content)


def clear_output(wait: bool = False) -> None:
    _show("clear_output", {"wait": bool(wait)})


@functools.cache
def _formatter() -> Any:
    formatter = importlib.import_module("IPython.core.formatters").DisplayFormatter()

    def draw(figure: object) -> object:
        tools = importlib.import_module("IPython.core.pylabtools")
        return tools.print_figure(figure, "png", bbox_inches="tight")

    formatter.formatters["image/png"].for_type("matplotlib.figure.Figure", draw)
    return formatter


def display(
    *objs: Any,
    include: Any = None,
    exclude: Any = None,
    metadata: dict[str, Any] | None = None,
    transient: dict[str, Any] | None = None,
    display_id: str | bool | None = None,
    raw: bool = False,
    clear: bool = False,
    update: bool = False,
    **ignored: object,
) -> object:
    if display_id:
        display_id = os.urandom(16).hex() if display_id is True else display_id
        transient = {**(transient or {}), "display_id": display_id}
    elif update:
        raise TypeError("display_id required for update_display")
    if clear:
        clear_output(wait=True)
    if display_id and not objs:
        objs, raw = ({},), True
    for obj in objs:
        data, own = (obj, {}) if raw else _formatter().format(obj, include, exclude)
        if data or raw:
            publish_display_data(
                data, {**own, **(metadata or {})}, transient=transient, update=update
            )
    if not display_id:
        return None
    return importlib.import_module("IPython.core.display_functions").DisplayHandle(display_id)


def _replace_functions(module: Any) -> None:
    vars(module).update(
        display=display, clear_output=clear_output, publish_display_data=publish_display_data
    )


def install() -> None:
    builtins.display = display  # type: ignore[attr-defined]
    _imports.when_imported("IPython.core.display_functions", _replace_functions)


def install_in_fork() -> None:
    """A fork of the kernel has the shell, but must not use the kernel's sockets."""
    if shell := running_shell():
        shell.display_pub.publish = publish_display_data
        shell.display_pub.clear_output = clear_output


def labelled(value: object, label: str) -> list[dict[str, Any]]:
    """The contents of the messages that show a value, and who has it."""
    data, metadata = _formatter().format(value)
    data.pop(_WIDGET, None)
    shown = [(data, metadata)] if data else []
    if label and set(data) == {"text/plain"}:
        gap = "\n" if "\n" in data["text/plain"] else " "
        data["text/plain"] = f"[{label}]{gap}{data['text/plain']}"
    elif label and data:
        shown.insert(0, ({"text/plain": f"[{label}]"}, {}))
    return [_plain({"data": data, "metadata": own, "transient": {}}) for data, own in shown]
