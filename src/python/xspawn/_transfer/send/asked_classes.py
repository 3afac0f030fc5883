"""The classes in modules whose `__subclasses__()` some work may ask for.

A worker must then have the subclasses that cells have defined, although no code names them.
"""

import functools
import sys
from collections.abc import Iterable, Iterator
from io import FileIO

from xspawn._base import barrier, imports
from xspawn._transfer.model import classes, paths


def _defined_in(module: str) -> list[type]:
    return classes.defined_in(module, paths.globals_of(module).values())


def local(modules: Iterable[str]) -> list[type]:
    """List the classes that the local ones among these modules have defined."""
    local_modules = sorted(filter(imports.is_users_module, modules))
    return [cls for module in local_modules for cls in _defined_in(module)]


@functools.cache
def _spells_subclasses(path: str | None) -> bool:
    if path and path.endswith(".py"):
        with barrier.ignoring(OSError), FileIO(path) as file:
            return b"__subclasses__" in file.readall()
    return False


def installed(is_asked_by_user: bool) -> Iterator[tuple[str, type]]:
    """List the libraries' classes from which the notebook's derive, each with its package.

    Unless the user's code asks, only those count whose own module mentions `__subclasses__`.
    """
    for cls in _defined_in("__main__"):
        for base, home in zip(cls.__mro__, classes.homes_along_mro(cls), strict=True):
            package = paths.package_of(home)
            if package in sys.stdlib_module_names or not imports.is_installed(home):
                continue
            if is_asked_by_user or _spells_subclasses(imports.file_of(sys.modules[home])):
                yield package, base
