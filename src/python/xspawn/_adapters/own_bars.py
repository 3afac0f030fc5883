"""Detecting whether the running cell has a progress bar of its own in this process.

The relay sees the bars of workers, and those that are drawn with carriage returns. A wrong answer
here costs only a line. Read against tqdm 4.67, rich 14 and ipywidgets 8.
"""

import sys
import threading


def _has_tqdm(since: float) -> bool:
    bars = getattr(getattr(sys.modules.get("tqdm.std"), "tqdm", None), "_instances", ())
    # A bar that an exception has left open stays among the instances.
    fields = (vars(bar) for bar in list(bars))
    return any(not each.get("disable") and each.get("last_print_t", 0) >= since for each in fields)


def _has_rich() -> bool:
    return any(type(thread).__module__ == "rich.live" for thread in threading.enumerate())


def progress_widgets() -> dict[str, object]:
    """Return the value of each progress widget, by its id."""
    widgets = getattr(sys.modules.get("ipywidgets.widgets.widget"), "_instances", {})
    return {
        key: vars(widget).get("_trait_values", {}).get("value")
        for key, widget in list(widgets.items())
        if type(widget).__name__.endswith("Progress")
    }


def has_one(since: float, earlier_widgets: dict[str, object]) -> bool:
    """Tell whether the cell has a progress bar of its own.

    `since` is the wall time at which the cell began. A widget counts once it differs from
    `earlier_widgets`.
    """
    return _has_tqdm(since) or _has_rich() or progress_widgets() != earlier_widgets
