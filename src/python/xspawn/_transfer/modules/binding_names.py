"""The names of the bindings that carry state inside modules.

A name is words with spaces between them. Kept modules store these names, so their forms are fixed:

    MODULE PID.NUMBER TITLE   a place
    MODULE reload             a reload to repeat
    MODULE import OTHER...    an import to repeat, once one of the other modules has been imported
    builtins epochs PID       the modules that a process has imported, a line for each epoch
    builtins reaches PID      for each local module, the changed modules that it can get at
    MODULE past PID.EPOCH     how the module's changed containers stood from that epoch on
"""

import enum
import functools
from typing import NamedTuple


class Sort(enum.Enum):
    """What a binding carries. Each value is a name's second word, except that of PLACE."""

    PLACE = "place"
    RELOAD = "reload"
    IMPORT = "import"
    EPOCHS = "epochs"
    REACHES = "reaches"
    PAST = "past"


class Parsed(NamedTuple):
    module: str
    sort: Sort
    detail: str  # This is all that follows the second word.


@functools.lru_cache(maxsize=10_000)
def parse(name: str) -> Parsed:
    module, _, rest = name.partition(" ")
    word, _, detail = rest.partition(" ")
    return Parsed(module, Sort.PLACE if word[0].isdigit() else Sort(word), detail)


def is_about_import_order(name: str) -> bool:
    """Tell whether a binding is one of those that epochs.py makes."""
    return parse(name).sort in (Sort.EPOCHS, Sort.REACHES, Sort.PAST)


def of_place(module: str, number: str, title: str) -> str:
    return f"{module} {number} {title}"


def number_of(name: str) -> str:
    """Return a place's PID.NUMBER, which stays the same if its path moves to another module."""
    _, number, *_ = name.split(" ")
    return number


def of(module: str, sort: Sort, *details: object) -> str:
    """Name a binding that is not a place."""
    return " ".join([module, sort.value, *map(str, details)])
