"""The pdb adapter for workers: `breakpoint()` opens a prompt in the cell.

The prompt goes by way of _workers/prompts.py. The code stands in an extracted module, but the user
reads and types the line numbers of its cell.

Read against CPython 3.11, 3.12 and 3.14.
"""

import os
import re
import sys
from collections.abc import Sequence
from types import FrameType, ModuleType
from typing import Any

from xspawn._adapters.seams import needs
from xspawn._base import imports, roles
from xspawn._base.patching import assign
from xspawn._transfer.model import cell_lines
from xspawn._workers.inside import lifecycle, turns

_PLUMBING = ["xspawn.*", "multiprocessing.*", "concurrent.futures.*", "importlib.*"]
_GUARD = lifecycle.guard.__code__
_TAKES_LINES = re.compile(
    r"\s*(b|break|tbreak|unt|until|j|jump|l|list)\s+(\d+)(\s*,\s*\d+\s*$|(?![\w:]).*)"
)


class _Keyboard:
    """The debugger's stdin, which asks the user through the relay."""

    def readline(self) -> str:
        role = roles.current
        if role.is_cancelled(role.cell):
            return "continue\n"
        typed = role.relay.prompt((role.label, role.cell, f"(Pdb, {role.label}) ", False))
        if typed is None:
            print("xspawn: nobody can type here, so this breakpoint is passed.", file=sys.stderr)
        return "continue\n" if typed is None else f"{typed}\n"


def _quit_mark() -> str:
    """Return the path of the file that says that the user has quit debugging this cell.

    Once the user has quit at one worker's prompt, the cell's other workers quit at theirs.
    """
    return os.path.join(roles.current.workspace["folder"], f"quit-{roles.current.cell}")


def _named(text: str) -> str:
    return cell_lines.name_cells(text)


def _span_of(frame: FrameType) -> cell_lines.Span | None:
    return cell_lines.span_at(frame.f_code.co_filename, frame.f_lineno)


def _line_in_module(frame: FrameType, own: cell_lines.Span, line: int) -> int | None:
    """Return the extracted module's line for a line of the cell, or None if it was not sent."""
    spans = cell_lines.spans_in(frame.f_code.co_filename)
    same = (s for s in spans if s.cell == own.cell and 0 <= line - s.cell_line < s.length)
    return next((line - span.shift for span in same), None)


@needs(
    "set_trace",
    Pdb="interaction format_stack_entry canonic get_stack precmd message _print_lines "
    "().stoplineno ().curframe",
)
def adapt(pdb: ModuleType) -> None:
    # In a fork of a kernel, `pdb.Pdb` is IPython's subclass.
    plain: Any = next(cls for cls in pdb.Pdb.__mro__ if cls.__module__ == "pdb")

    class Debugger(plain):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__(
                stdin=_Keyboard(), stdout=sys.stdout, skip=_PLUMBING, nosigint=True, readrc=False
            )
            self.use_rawinput, self.prompt, self._turn = False, "", turns.Turn()

        def get_stack(self, *args: object) -> tuple[list[tuple[FrameType, int]], int]:
            """Return the stack from the user's outermost frame, without the machinery's frames."""
            stack, index = super().get_stack(*args)
            # A fork's stack begins with the frames of the cell that made it.
            births = (at for at, (f, _) in enumerate(stack) if f.f_code is _GUARD)
            born = min(max(births, default=0), index)
            stack, index = stack[born:], index - born
            own = (
                imports.is_users(f.f_globals) and f.f_code.co_filename != "<string>"
                for f, _ in stack
            )
            first = min(next((at for at, is_own in enumerate(own) if is_own), 0), index)
            shown = []
            for entry in stack[first:]:
                each, _ = entry
                module = each.f_globals.get("__name__")
                if entry is stack[index] or not self.is_skipped_module(module):
                    shown.append(entry)
            return shown, shown.index(stack[index])

        def format_stack_entry(
            self, entry: tuple[FrameType, int], *args: object, **kwargs: object
        ) -> str:
            text: str = super().format_stack_entry(entry, *args, **kwargs)
            frame, line = entry
            file = self.canonic(frame.f_code.co_filename)
            return text.replace(f"{file}({line})", f"{_named(f'{file}:{line}')}, in ", 1)

        def message(self, text: object, *args: object, **kwargs: object) -> None:
            super().message(_named(str(text)), *args, **kwargs)

        def _print_lines(
            self,
            lines: list[str],
            start: int,
            breaks: Sequence[int] = (),
            frame: FrameType | None = None,
        ) -> None:
            """List only the lines of the frame's cell, with the cell's line numbers."""
            if not (frame and (own := _span_of(frame))):
                super()._print_lines(lines, start, breaks, frame)
                return
            for number, line in enumerate(lines, start):
                span = cell_lines.span_at(frame.f_code.co_filename, number)
                if span and span.cell == own.cell:
                    marks = "B" if number in breaks else " "
                    if number == frame.f_lineno:
                        marks += "->"
                    self.message(f"{number + span.shift:3} {marks}\t{line.rstrip()}")

        def precmd(self, line: str) -> str:
            """Translate the line numbers in a command from the cell's to the module's."""
            line = super().precmd(line)
            if not ((typed := _TAKES_LINES.match(line)) and (own := _span_of(self.curframe))):
                return line
            command, number, rest = typed[1], int(typed[2]), typed[3]
            moved = _line_in_module(self.curframe, own, number)
            if command.startswith("l"):
                last = int(rest.strip(" ,") or 0)
                first = moved or number - own.shift
                if not last:
                    return f"list {first}"
                if last >= number:  # pdb takes a smaller second number as a count of lines.
                    last -= own.shift
                return f"list {first}, {last}"
            if moved is None:
                self.error(f"line {number} of {own.cell} is not among the code of this worker")
                return "!None"
            return f"{command} {moved}{rest}"

        def interaction(self, *args: object) -> None:
            self._turn.take()
            try:
                if os.path.exists(_quit_mark()):
                    self.set_quit()
                else:
                    super().interaction(*args)
                if self.quitting:
                    open(_quit_mark(), "w").close()
            finally:
                self._turn.end(turns.STEP if self.stoplineno != -1 else 0)
            if roles.current.is_cancelled(roles.current.cell):
                raise KeyboardInterrupt  # pdb would otherwise swallow an interrupt at its prompt.

    def set_trace(*, header: str | None = None, **ignored: object) -> None:
        if header is not None:
            print(header)
        Debugger().set_trace(sys._getframe(1))

    assign(pdb, "set_trace", set_trace)
