"""How the notebook draws matplotlib's figures. Read against matplotlib-inline 0.2."""

import sys
from typing import Any

from xspawn._base import roles

Choice = tuple[list[str], dict[str, Any]]  # The formats, and savefig's options.
USUAL: Choice = ["png"], {"bbox_inches": "tight"}
chosen = USUAL


def are_open() -> bool:
    """Tell whether pyplot has an open figure in this process."""
    pyplot = sys.modules.get("matplotlib.pyplot")
    return pyplot is not None and hasattr(pyplot, "get_fignums") and bool(pyplot.get_fignums())


def read(_: object) -> Choice:
    """Return the formats and options with which this process shows figures."""
    if not (roles.current.has_notebook and (shell := roles.running_shell())):
        return chosen
    figure = getattr(sys.modules.get("matplotlib.figure"), "Figure", None)
    formatters = shell.display_formatter.formatters.values() if figure else ()
    printers = [each.type_printers.get(figure) for each in formatters]
    if given := [dict(each.keywords) for each in printers if hasattr(each, "keywords")]:
        formats = sorted(each.pop("fmt", "retina") for each in given)
        return formats, {name: value for name, value in given[0].items() if name != "base64"}
    # Nothing has been drawn here yet.
    section = shell.config.get("InlineBackend", {})
    named = section.get("figure_formats") or [section.get("figure_format") or "png"]
    return sorted(named), dict(section.get("print_figure_kwargs", USUAL[1]))


def write(_: object, choice: Choice) -> None:
    """Keep the notebook's choice for the figures that this worker shows."""
    global chosen
    chosen = choice
