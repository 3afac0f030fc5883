"""The front end's breakpoints: workers are told of them, or the user that they cannot work."""

import contextlib
import json
import os
from collections.abc import Iterator
from os import access  # A test in the notebook may patch `os.access`.
from types import CodeType
from typing import TYPE_CHECKING, TypedDict

from xspawn._base import notices, roles
from xspawn._transfer.definitions import kinds
from xspawn._transfer.model import cell_lines
from xspawn._transfer.send.capture import Capture
from xspawn._workers.inside import lifecycle

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


class _Breakpoint(TypedDict):
    """The part of the Debug Adapter Protocol's `SourceBreakpoint` that is read here."""

    line: int


def _lines_of(code: CodeType) -> Iterator[int]:
    yield from (line for _, _, line in code.co_lines() if line and line != code.co_firstlineno)
    for inner in code.co_consts:
        yield from _lines_of(inner) if isinstance(inner, CodeType) else ()


class Breakpoints:
    """The breakpoints that the user has set in cells.

    `file` is where the kernel stores them. It is empty on a kernel whose debugger does not reach
    workers.
    """

    def __init__(self, shell: "InteractiveShell", file: str) -> None:
        self._shell, self._file, self._has_told = shell, file, False

    def _by_path(self) -> dict[str, list[_Breakpoint]]:
        if not self._file:
            own = getattr(getattr(self._shell, "kernel", None), "__dict__", {})
            # The `debugger` property would create a debugger, so only `__dict__` is read.
            debugger = own.get("_debugger") or own.get("debugger")
            return dict(getattr(debugger, "breakpoint_list", None) or {})
        with contextlib.suppress(FileNotFoundError), open(self._file, "rb") as file:
            return dict(json.load(file))
        return {}

    def tell_workers(self, files: dict[str, str]) -> None:
        """Write the file that makes workers trace, or remove it if no breakpoint is left.

        `files` maps each cell's label to its path.
        """
        has_any = bool(self._file) and access(self._file, os.F_OK)
        if has_any or self._has_told:
            path = os.path.join(roles.current.workspace["folder"], lifecycle.BREAKPOINTS)
            with open(f"{path}.draft", "w") as draft:
                json.dump({"breakpoints": self._file, "cells": files}, draft)
            os.replace(draft.name, path)
            if not has_any:
                os.unlink(path)
            self._has_told = has_any

    def warn_if_passed(self, found: Capture, files: dict[str, str], in_job: bool) -> None:
        """Warn of each breakpoint in the captured functions at which workers will not stop."""
        if (self._file and not in_job) or not (marks := self._by_path()):
            return
        why = "in a job" if in_job else "on this kernel; `breakpoint()` does stop them"
        for record in found.records.values():
            code = record.target().__code__ if record.kind is kinds.FUNCTION else None
            if code:
                for line in _lines_of(code):
                    cell, line = cell_lines.location_of(code.co_filename, line) or ("", 0)
                    if any(each["line"] == line for each in marks.get(files.get(cell, ""), ())):
                        text = f"the breakpoint at {cell} line {line} cannot stop workers {why}."
                        notices.warn_once(f"{text} {roles.current.cell}", text)
