"""The ipywidgets adapter for workers: `with Output():` puts the block's output into the widget.

In a kernel, the front end does this by the request that the output belongs to. All of a cell's
workers share one request, so here the worker sets the widget's content itself.

Read against ipywidgets 8.1.
"""

import json
import sys
import traceback
from collections.abc import Callable
from types import ModuleType, TracebackType
from typing import TYPE_CHECKING, Any

from xspawn import _core
from xspawn._adapters.seams import needs
from xspawn._base.json_text import as_json
from xspawn._base.patching import wraps
from xspawn._transfer.model import cell_lines
from xspawn._workers import comms, displays

if TYPE_CHECKING:
    from xspawn._adapters.library_types import OutputWidget

_SECONDS_BETWEEN_UPDATES = 0.1  # Each update sends the whole content.
_CLEARS_AT_NEXT = "_xspawn_clears_at_next"


class _Capture:
    """The capture of the text and displays of one `with Output():` block."""

    def __init__(self, widget: "OutputWidget") -> None:
        self.widget = widget
        # This is the widget's next content, or None if there is nothing to send.
        self._outputs: list[dict[str, Any]] | None = None
        self._sent_at = _core.steady_time()
        self._writers = [(s, vars(s).get("write")) for s in (sys.stdout, sys.stderr)]
        vars(sys.stdout)["write"] = lambda text: self._write("stdout", text)
        vars(sys.stderr)["write"] = lambda text: self._write("stderr", text)
        displays.captors.append(self._show)

    def end(self) -> None:
        displays.captors.remove(self._show)
        for stream, writer in self._writers:
            if writer is None:
                vars(stream).pop("write", None)
            else:
                vars(stream)["write"] = writer
        self.send()

    def send(self) -> None:
        if self._outputs is not None:
            outputs, self._outputs = self._outputs, None
            self.widget.outputs, self._sent_at = tuple(outputs), _core.steady_time()

    def add(self, output: dict[str, Any]) -> None:
        """Add an output, and send the content at a line's end if an update is due."""
        if vars(self.widget).pop(_CLEARS_AT_NEXT, False):
            self._outputs = []
        elif self._outputs is None:
            self._outputs = list(self.widget.outputs)
        last = self._outputs[-1] if self._outputs else {}
        if output["output_type"] == "stream" and last.get("name") == output["name"]:
            self._outputs[-1] = {**last, "text": last["text"] + output["text"]}
        else:
            self._outputs.append(output)
        is_whole = output.get("text", "\n").endswith("\n")
        if is_whole and _core.steady_time() - self._sent_at > _SECONDS_BETWEEN_UPDATES:
            self.send()

    def _write(self, name: str, text: str) -> int:
        # A warning on stderr names files that stand for cells.
        shown = cell_lines.name_cells(text) if name == "stderr" else text
        self.add({"output_type": "stream", "name": name, "text": shown})
        return len(text)

    def _show(self, kind: str, content: displays.Content) -> None:
        if kind == "display_data":
            shown = {"data": content["data"], "metadata": content["metadata"]}
            self.add({"output_type": kind, **json.loads(as_json(shown))})
        elif content["wait"]:
            vars(self.widget)[_CLEARS_AT_NEXT] = True
        else:
            self._outputs = []
            self.send()


_captures: list[_Capture] = []  # These are the captures of the running blocks, from the outermost.


@needs(Output="__enter__ __exit__ outputs")
def adapt_output(library: ModuleType) -> None:
    @wraps(library.Output, "__enter__")
    def enter(original: Callable[..., object], widget: "OutputWidget") -> object:
        if not comms.is_own(widget.comm):
            return original(widget)
        if _captures:
            _captures[-1].send()
        _captures.append(_Capture(widget))
        return None

    @wraps(library.Output, "__exit__")
    def leave(
        original: Callable[..., object],
        widget: object,
        sort: object,
        error: BaseException | None,
        frames: TracebackType | None,
    ) -> object:
        if not (_captures and _captures[-1].widget is widget):
            return original(widget, sort, error, frames)
        capture = _captures.pop()
        # As in a kernel, the widget shows an exception, which then goes no further.
        is_shown = isinstance(error, Exception)
        if is_shown:
            lines = cell_lines.name_cells("".join(traceback.format_exception(error))).splitlines()
            fields = {"ename": type(error).__name__, "evalue": str(error), "traceback": lines}
            capture.add({"output_type": "error", **fields})
        capture.end()
        return is_shown
