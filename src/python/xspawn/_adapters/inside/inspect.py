"""The inspect adapter for workers: the source of a notebook's class, which has no module file.

Read against CPython 3.11, 3.12 and 3.14.
"""

import ast
import linecache
from collections.abc import Callable
from types import ModuleType

from xspawn._adapters.seams import needs
from xspawn._base.patching import wraps
from xspawn._transfer.model import origin, registry


def _location_of(obj: object) -> tuple[str, int] | None:
    """Return the file and line of a notebook's class, and None for any other object."""
    if not isinstance(obj, type):
        return None
    if (record := registry.find(obj)) and record.location:
        return record.location
    # A fork has the class where its cell made it.
    return origin.current.location_of_class(obj) if obj.__module__ == "__main__" else None


def _first_line(node: ast.ClassDef) -> int:
    return node.decorator_list[0].lineno if node.decorator_list else node.lineno


@needs("getfile findsource")
def adapt(inspect: ModuleType) -> None:
    @wraps(inspect, "getfile")
    def _(original: Callable[..., object], obj: object) -> object:
        if not (location := _location_of(obj)):
            return original(obj)
        file, _ = location
        return file

    @wraps(inspect, "findsource")
    def _(original: Callable[..., object], obj: type) -> object:
        if not (location := _location_of(obj)):
            return original(obj)
        file, line = location
        lines = linecache.getlines(file)
        starts = [
            _first_line(node)
            for node in ast.walk(ast.parse("".join(lines)))
            if isinstance(node, ast.ClassDef)
            and node.name == obj.__name__
            and _first_line(node) <= line <= (node.end_lineno or 0)
        ]
        if not starts:
            raise OSError("could not find class definition")
        return lines, max(starts) - 1
