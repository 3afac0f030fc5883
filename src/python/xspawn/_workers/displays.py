"""Displays as Jupyter messages, and `display()` for a worker, which has no IPython shell.

Read against IPython 9.
"""

import builtins
import functools
import importlib
import os
import sys
import types
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from xspawn import _core
from xspawn._base import imports, roles
from xspawn._transfer.modules import figures
from xspawn._workers import redirects, streams

if TYPE_CHECKING:
    from IPython.core.formatters import DisplayFormatter

# This is the content of a Jupyter message, whose fields depend on the message's type.
Content = dict[str, Any]
_WIDGET = "application/vnd.jupyter.widget-view+json"
# Inside `with Output():`, the last of these functions receives a worker's displays in place of the
# cell.
captors: list[Callable[[str, Content], None]] = []
# These are the figure formats that the formatter was last given.
_figures: figures.Choice | None = None


def _for_relay(content: Content) -> Content:
    """Return a message's content in the form that the relay takes."""
    from xspawn._base.json_text import for_relay

    data = content.get("data")
    # Outside a notebook's worker, a widget would outlive the process behind it.
    if isinstance(data, dict) and _WIDGET in data and not roles.current.shows_in_notebook:
        content = {**content, "data": {kind: data[kind] for kind in data if kind != _WIDGET}}
    return for_relay(content)


class Publisher:
    """A display publisher with the interface of IPython's, which sends through the relay.

    The kernel's own publisher sends its messages another way.
    """

    def send(self, kind: str, content: Content) -> None:
        if captors and kind in ("display_data", "clear_output"):
            captors[-1](kind, content)
            return
        streams.flush()
        roles.current.emit(_core.Event.show(kind, _for_relay(content)))

    def publish(
        self,
        data: dict[str, object],
        metadata: dict[str, object] | None = None,
        source: object = None,
        *,
        transient: dict[str, object] | None = None,
        update: bool = False,
        **ignored: object,
    ) -> None:
        content = {"data": data, "metadata": metadata or {}, "transient": transient or {}}
        if not redirects.divert(redirects.DISPLAYS, {**content, "update": update}):
            self.send("update_display_data" if update else "display_data", content)

    def clear_output(self, wait: bool = False) -> None:
        self.send("clear_output", {"wait": bool(wait)})


relayed = Publisher()


# These two are functions and not bound methods, so that pickle finds them by name.
def publish_display_data(*args: Any, **kwargs: Any) -> None:
    relayed.publish(*args, **kwargs)


def clear_output(wait: bool = False) -> None:
    relayed.clear_output(wait)


@functools.cache
def _plain_formatter() -> "DisplayFormatter":
    return importlib.import_module("IPython.core.formatters").DisplayFormatter()


def formatter() -> "DisplayFormatter":
    """Return IPython's display formatter, set to the notebook's figure formats."""
    global _figures
    found = _plain_formatter()
    if _figures is not figures.chosen and "matplotlib.figure" in sys.modules:
        _figures = figures.chosen
        formats, options = _figures
        select = importlib.import_module("IPython.core.pylabtools").select_figure_formats
        select(types.SimpleNamespace(display_formatter=found), formats, **options)
    return found


def take_open_figures(but: object) -> list[object]:
    """Close pyplot's inline figures, as a notebook does at the end of a cell, and return them.

    `but` is a result that is displayed anyway. The figures that it is or directly holds are not
    returned.
    """
    if not figures.are_open():
        return []
    pyplot = sys.modules["matplotlib.pyplot"]
    if "inline" not in pyplot.get_backend():
        return []
    displayed: Iterable[object]
    if type(but) is dict:
        displayed = but.values()
    elif type(but) is list or type(but) is tuple:
        displayed = but
    else:
        displayed = [but]
    found = list(map(pyplot.figure, pyplot.get_fignums()))
    pyplot.close("all")
    return [figure for figure in found if not any(figure is each for each in displayed)]


def display(
    *objs: Any,
    include: Iterable[str] | None = None,
    exclude: Iterable[str] | None = None,
    metadata: dict[str, object] | None = None,
    transient: dict[str, object] | None = None,
    display_id: str | bool | None = None,
    raw: bool = False,
    clear: bool = False,
    update: bool = False,
    **ignored: object,
) -> object:
    """Display objects in the cell that this worker works for, like `IPython.display.display`.

    Return a DisplayHandle if `display_id` is given, and otherwise None.
    """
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
        data, own = (obj, {}) if raw else formatter().format(obj, include, exclude)
        if data or raw:
            publish_display_data(
                data, {**own, **(metadata or {})}, transient=transient, update=update
            )
    if not display_id:
        return None
    return importlib.import_module("IPython.display").DisplayHandle(display_id)


def _replace_functions(module: types.ModuleType) -> None:
    vars(module).update(
        display=display, clear_output=clear_output, publish_display_data=publish_display_data
    )


def install() -> None:
    """Make `display` a built-in, and replace IPython's display functions once they are imported."""
    builtins.display = display  # type: ignore[attr-defined]
    imports.when_imported("IPython.core.display_functions", _replace_functions)
    # IPython 7 defines the functions in this module.
    imports.when_imported("IPython.core.display", _replace_functions)


def install_in_fork() -> None:
    """Send an inherited shell's displays to the relay: a fork must not use the kernel's sockets."""
    if shell := roles.running_shell():
        shell.display_pub.publish = publish_display_data
        shell.display_pub.clear_output = clear_output


def labelled(value: object, label: str) -> list[Content]:
    """Return the contents of the messages that display a value under a worker's label."""
    data, metadata = formatter().format(value)
    shown = [(data, metadata)] if data else []
    if label and set(data) == {"text/plain"}:
        gap = "\n" if "\n" in data["text/plain"] else " "
        data["text/plain"] = f"[{label}]{gap}{data['text/plain']}"
    elif label and data:
        shown.insert(0, ({"text/plain": f"[{label}]"}, {}))
    return [_for_relay({"data": data, "metadata": own, "transient": {}}) for data, own in shown]
