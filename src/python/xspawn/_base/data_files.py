"""The small files that a local module reads while it is imported, such as its settings.

These files are part of the module's version (sources.py). The file names that the module's source
spells out decide which files are saved. A worker gets the saved content only if the module does
open that file for reading during its import, and the file has changed. All later reads go to the
disk.
"""

import builtins
import io
import os
import re
from io import FileIO
from os import getcwd, stat
from os.path import dirname, join, normpath
from stat import S_ISREG
from typing import Any

from xspawn._base import barrier

_LARGEST_SOURCE, _LARGEST_FILE, _MOST_FILES = 64 * 1024, 256 * 1024, 16
# This matches a quoted file name, and also the folder in `"conf" / "a.json"` or `join(here, "conf",
# "a.json")`.
_NAME = re.compile(
    rb"""["'](?:([\w.-]{1,40})["']\s*[/,]\s*["'])?([\w./-]{0,200}\.[A-Za-z]\w{0,7})["']"""
)


def _folders_for(module_path: str) -> list[str]:
    try:
        return [dirname(module_path), getcwd()]
    except FileNotFoundError:  # The working folder has been removed.
        return [dirname(module_path)]


def named_in(source: bytes, module_path: str) -> dict[str, bytes]:
    """Read the files that the source names, beside the module or in the working folder.

    The result maps each file's path to its content.
    """
    found: dict[str, bytes] = {}
    names = dict.fromkeys(_NAME.findall(source)) if len(source) <= _LARGEST_SOURCE else {}
    for folder, name in ((folder.decode(), name.decode()) for folder, name in names):
        for parent in _folders_for(module_path):
            for path in {join(parent, name), join(parent, folder, name)}:
                with barrier.ignoring(OSError):
                    status = stat(path)
                    is_small = S_ISREG(status.st_mode) and status.st_size <= _LARGEST_FILE
                    if is_small and len(found) < _MOST_FILES and not path.endswith(".py"):
                        found[normpath(path)] = _content_of(path)
    return found


def _content_of(path: str) -> bytes:
    with FileIO(path) as file:
        return file.readall()


def _has_changed(path: str, content: bytes) -> bool:
    try:
        return stat(path).st_size != len(content) or _content_of(path) != content
    except OSError:
        return True


class _SavedFile(io.BytesIO):
    name = ""


class _Serving:
    """A replacement for `open` that serves the saved contents during one import.

    If the module keeps a reference to it, it behaves as the ordinary `open` afterwards.
    """

    def __init__(self, files: dict[str, bytes]) -> None:
        self.files = files
        self.builtins_open = builtins.open
        self.io_open = io.open

    def __call__(
        self,
        file: Any,
        mode: str = "r",
        buffering: int = -1,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> object:
        is_path = self.files and isinstance(file, str | os.PathLike)
        path = os.path.abspath(os.fsdecode(file)) if is_path else ""
        if not {*mode} <= {*"rbt"}:
            self.files.pop(path, None)  # The module must be able to read back what it writes.
        if path not in self.files:
            return self.builtins_open(
                file, mode, buffering, encoding, errors, newline, *args, **kwargs
            )
        saved = _SavedFile(self.files[path])
        saved.name = os.fspath(file)
        return saved if "b" in mode else io.TextIOWrapper(saved, encoding, errors, newline)


_serving: dict[str, _Serving] = {}  # The keys are module names.


def begin_serving(module: str, files: dict[str, bytes]) -> None:
    """Patch `open` for a module's import, if any of its saved files has changed on disk."""
    if changed := {path: content for path, content in files.items() if _has_changed(path, content)}:
        serving = _Serving(changed)
        _serving[module] = serving
        vars(builtins)["open"] = serving
        vars(io)["open"] = serving


def end_serving(module: str) -> None:
    """Undo `begin_serving`, unless other code has replaced `open` in the meantime."""
    if serving := _serving.pop(module, None):
        serving.files.clear()
        for library, plain in ((builtins, serving.builtins_open), (io, serving.io_open)):
            if library.open is serving:
                vars(library)["open"] = plain
