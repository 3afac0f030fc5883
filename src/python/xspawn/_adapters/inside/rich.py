"""The rich adapter for workers: a live display is some lines that the relay updates in place.

A notebook's output cannot move the cursor up, so each refresh would leave its lines behind.

Read against rich 15.
"""

import itertools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING

from xspawn import _core
from xspawn._adapters.seams import needs
from xspawn._base import roles
from xspawn._base.patching import wraps

if TYPE_CHECKING:
    from xspawn._adapters.library_types import Console, Live

_numbers = itertools.count()


@dataclass
class _Shown:
    """What the relay has of one live display."""

    number: int = field(default_factory=lambda: next(_numbers))
    lines: list[str] = field(default_factory=list)

    def replace(self, lines: list[str]) -> None:
        for row, (old, new) in enumerate(itertools.zip_longest(self.lines, lines, fillvalue="")):
            # Bars are shown in the order of their keys, and an empty text removes one.
            if new != old:
                roles.current.emit(_core.Event.bar(f"rich {self.number:09} {row:04}", new))
        self.lines = lines


def _is_relayed(console: "Console") -> bool:
    return roles.is_worker() and console.file in (sys.__stdout__, sys.__stderr__)


def _shown_of(display: "Live") -> _Shown:
    if "_xspawn_shown" not in vars(display):
        vars(display)["_xspawn_shown"] = _Shown()
    shown: _Shown = vars(display)["_xspawn_shown"]
    return shown


def _lines_of(display: "Live") -> list[str]:
    rows = display.console.render_lines(display.renderable, pad=False)
    return ["".join(segment.text for segment in row).rstrip() for row in rows]


@needs(
    "Console.show_cursor Console.render_lines",
    Live="refresh stop process_renderables renderable ()._lock ().transient ()._started",
)
def adapt(live: ModuleType) -> None:
    @wraps(live.Live, "refresh")
    def _(original: Callable[..., object], display: "Live") -> None:
        # An inner display is drawn by the outermost one.
        if not _is_relayed(display.console) or getattr(display, "_nested", False):
            original(display)
        elif display._started:
            with display._lock:
                _shown_of(display).replace(_lines_of(display))

    @wraps(live.Live, "process_renderables")
    def _(original: Callable[..., object], display: "Live", renderables: object) -> object:
        return renderables if _is_relayed(display.console) else original(display, renderables)

    @wraps(live.Live, "stop")
    def _(original: Callable[..., object], display: "Live") -> None:
        is_drawn = display._started and not getattr(display, "_nested", False)
        original(display)
        if is_drawn and _is_relayed(display.console):
            _shown_of(display).replace([])
            if not display.transient:
                display.console.file.writelines(f"{line}\n" for line in _lines_of(display))

    @wraps(live.Console, "show_cursor")
    def _(
        original: Callable[..., object], console: "Console", *args: object, **kwargs: object
    ) -> object:
        return False if _is_relayed(console) else original(console, *args, **kwargs)
