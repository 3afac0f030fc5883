"""The places inside modules that cells have changed. Each is read anew for every hand-over.

A place travels as (steps, how, content, serial); applying.py puts it.
"""

import operator
import sys
import types
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

from xspawn._transfer.registry import ABSENT
from xspawn._transfer.state import paths

_PLAIN = frozenset(
    [
        "enum.Enum",
        "pathlib.PurePath",
        "datetime.timedelta",
        "datetime.date",
        "decimal.Decimal",
        "re.Pattern",
        "numpy.generic",
        "numpy.dtype",
        "torch.dtype",
    ]
)


class Site(NamedTuple):
    """A line of a cell."""

    cell: str
    line: int
    text: str

    def __str__(self) -> str:
        return f"cell {self.cell}, line {self.line}" if self.cell else "this worker's code"


@dataclass(eq=False)
class Cause:
    """The changes that have one cause follow together, or stay together."""

    site: Site | None  # None if it is not known to have run.
    is_set_up: bool = True
    is_vetted: bool = False
    why_it_stays: str = ""


class Place:
    how = ""
    is_safe_to_read = True

    def __init__(self, module: str, steps: paths.Steps, obj: Any = None) -> None:
        self.module, self.steps, self.obj = module, steps, obj
        self.holder: Any = None  # What the tracker watches, if it found this place.
        self.causes: dict[Any, Cause] = {}  # By key where it has several, else by None.
        self.serial = 0  # Counts changes, as binding an equal value is one.
        self.unsent: dict[Any, Any] = {}  # What each key held before a change that no worker has.

    def note(self, key: Any, old: Any, new: Any, cause: Cause) -> None:
        if key not in self.causes and old is not ABSENT:
            self.unsent[key] = old
        self.causes[key] = cause
        self.serial += 1

    def forget_if_undone(self, key: Any, new: Any) -> None:
        """As by the end of a `with` block."""
        if key in self.unsent and self.unsent[key] is new:
            del self.causes[key], self.unsent[key]

    def following(self) -> list[Any]:
        return [key for key, cause in self.causes.items() if not cause.why_it_stays]

    def content(self, keys: list[Any]) -> tuple[Any, ...] | None:
        """None if it cannot be read just now."""
        raise NotImplementedError

    def title(self, key: Any = None) -> str:
        return paths.title(self.module, self.steps)


class Slot(Place):
    """One value, which the last step leads to. The content is (), (value,) or ORIGINAL."""

    how = "slot"
    ORIGINAL = (None, None)
    original: Any = ABSENT

    def note(self, key: Any, old: Any, new: Any, cause: Cause) -> None:
        self.original = old if self.original is ABSENT and not self.serial else self.original
        super().note(None, old, new, cause)

    def value(self) -> Any:
        how, key = self.steps[-1]
        if self.holder is not None:
            return paths.read(self.holder, "item" if how == "attribute" else how, key)
        return read_safely(self.module, self.steps)

    def content(self, keys: list[Any]) -> tuple[Any, ...] | None:
        if (value := self.value()) is ABSENT:
            return () if self.holder is not None and self.steps[-1][0] != "context" else None
        return self.ORIGINAL if value is self.original and callable(value) else (value,)


def read_safely(module: str, steps: paths.Steps) -> Any:
    obj: Any = sys.modules.get(module, ABSENT)
    try:
        for step in steps:
            obj = obj if obj is ABSENT else paths.read(obj, *step)
    except Exception:  # A property may raise anything.
        return ABSENT
    return obj


class Items(Place):
    """Some keys of a dict. The content is how many are gone, those, and then keys and values."""

    how = "items"

    def note(self, key: Any, old: Any, new: Any, cause: Cause) -> None:
        if old is ABSENT:
            self.causes.pop(key, None)  # So that new keys keep their order.
        super().note(key, old, new, cause)

    def content(self, keys: list[Any]) -> tuple[Any, ...]:
        # Those at the end are removed and put again, so that they have the notebook's order.
        last = dict.fromkeys(takewhile({*keys}.__contains__, dict.__reversed__(self.holder)))
        ordered = [*(key for key in keys if key not in last), *reversed(last)]
        pairs = [(key, dict.get(self.holder, key, ABSENT)) for key in ordered]
        gone = [key for key, value in pairs if value is ABSENT or key in last]
        return len(gone), *gone, *(each for pair in pairs if pair[1] is not ABSENT for each in pair)

    def title(self, key: Any = None) -> str:
        return paths.title(self.module, (*self.steps, ("item", key)))


class Members(Place):
    """A list, deque or set. What imports have put in it may differ in a worker, so only the rest
    goes: the content is how many were added in front, how many removed, those, and the others
    added. If the old ones have been shuffled, the first number is -1 and all of them follow."""

    how = "members"

    def __init__(self, module: str, steps: paths.Steps, obj: Any) -> None:
        super().__init__(module, steps, obj)
        self._added: dict[int, Any] = {}
        self._removed: list[Any] = []
        self._is_whole = False

    def note(self, key: Any, old: Any, new: Any, cause: Cause) -> None:
        super().note(None, old, new, cause)
        before, now = set(map(id, old)), set(map(id, new))
        if isinstance(self.holder, set):
            self._removed += [x for x in old if id(x) not in now and id(x) not in self._added]
        else:
            kept = [[x for x in each if id(x) in before] for each in (old, new)]
            self._is_whole |= not is_identical(*kept)
        self._added.update((id(x), x) for x in new if id(x) not in before)
        self._added = {address: x for address, x in self._added.items() if address in now}

    def content(self, keys: list[Any]) -> tuple[Any, ...]:
        members = list(self.holder)
        if self._is_whole:
            return -1, 0, *members
        is_added = [id(each) in self._added for each in members]
        added = [each for each, is_new in zip(members, is_added, strict=True) if is_new]
        front = is_added.index(False) if False in is_added else 0
        if (
            isinstance(self.holder, list | deque)
            and True in is_added[front : len(members) - len(added) + front]
        ):
            return -1, 0, *members
        return front, len(self._removed), *self._removed, *added


class Whole(Place):
    """An object that is compared by its pickle, such as an array or a random generator."""

    how = "whole"

    def content(self, keys: list[Any]) -> tuple[Any, ...]:
        return (self.obj,)


class Accessors(Place):
    """Native state, which a module's getter shows."""

    how = "accessors"

    def __init__(self, module: str, getter: str, setters: tuple[str, ...]) -> None:
        super().__init__(module, ())
        self.getter, self.setters = getter, setters
        # Before the setter has run, a getter in Python may settle on a default for good.
        self.is_safe_to_read = type(vars(sys.modules[module])[getter]) is not types.FunctionType

    def value(self) -> Any:
        value = read_safely(self.module, (("property", self.getter), ("call", None)))
        return value if is_plain(value) else ABSENT

    def content(self, keys: list[Any]) -> tuple[Any, ...] | None:
        return None if (value := self.value()) is ABSENT else (self.getter, self.setters, value)

    def title(self, key: Any = None) -> str:
        return f"{self.module}.{self.getter}()"


class Call(Place):
    """See repeats.py. Each round of arguments is given to what the one before has returned."""

    how = "call"

    def __init__(self, module: str, name: str, callee: Any, rounds: list[Any]) -> None:
        super().__init__(module, (("property", name.rpartition(".")[2]), ("call", None)), rounds)
        self._content = callee, *rounds

    def content(self, keys: list[Any]) -> tuple[Any, ...]:
        return self._content


def is_identical(these: Iterable[Any], those: Iterable[Any]) -> bool:
    these, those = list(these), list(those)
    return len(these) == len(those) and all(map(operator.is_, these, those))


def is_equal(a: Any, b: Any) -> bool:
    try:
        return a is b or bool(a == b)
    except (ValueError, TypeError, RuntimeError):
        return False


def is_plain(value: Any, depth: int = 3) -> bool:
    """Whether it is what settings are made of."""
    if value is ABSENT or value is None or issubclass(type(value), (int, float, str, bytes)):
        return True
    if type(value) in (tuple, list, set, frozenset, dict):
        items = [*value, *value.values()] if type(value) is dict else value
        return depth > 0 and len(value) <= 1000 and all(is_plain(x, depth - 1) for x in items)
    return any(f"{c.__module__}.{c.__name__}" in _PLAIN for c in type(value).__mro__)
