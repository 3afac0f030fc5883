"""Large containers inside a value, which travel as bindings of their own.

A dataset's samples are then packed only once, although its epoch or its open file keeps changing.
"""

import itertools
import types
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from xspawn._transfer.definitions import kinds
from xspawn._transfer.model import classes, registry
from xspawn._transfer.model.registry import ABSENT, Kind, Recipe, Record
from xspawn._transfer.values import reducers

_FEWEST_ITEMS = 1000
# These limit the search for parts in one value.
_WIDEST = 64  # A container with more items is not entered.
_DEEPEST = 4
_MOST_STEPS = 400
_MOST_PARTS = 16
_CONTAINERS = (list, dict, set)
_NOT_DATA = type, types.ModuleType, types.FunctionType
_LEAVES = frozenset([int, float, str, bool, bytes, type(None)])
_TABLES = ("DataFrame", "Series", "OrderedDict", "defaultdict", "Counter", "deque")

# A step is a format string that spells it, and the key to put into that string.
_Step = tuple[str, object]
_Steps = tuple[_Step, ...]


@dataclass(eq=False)
class Part:
    """An object that travels as a binding of its own, with its title and cell for messages."""

    obj: object
    title: str
    cell: str
    is_argument: bool = False
    copies_tensors: bool = False  # The same argument is packed otherwise where this differs.

    @property
    def name(self) -> str:
        return f"{id(self.obj)} copied" if self.copies_tensors else str(id(self.obj))


_named = weakref.WeakValueDictionary[str, Part]()
_is_plain = weakref.WeakKeyDictionary[type, bool]()


class _Parts(Kind):
    """The kind of the one record whose bindings are all the parts."""

    volatile = True
    keeps_values = False  # A receiver keeps a part only while one of its values holds it.

    def recipe(self, obj: object) -> Recipe:
        return dict, ()

    def names(self, obj: object) -> None:
        return None

    def read(self, obj: object, name: str) -> object:
        return part.obj if (part := _named.get(name)) else ABSENT

    def write(self, obj: object, name: str, value: object) -> None:
        pass

    def is_argument(self, name: str) -> bool:
        return name in _named and _named[name].is_argument

    def title(self, record: Record, name: str) -> str:
        return _named[name].title if name in _named else "a value"

    def cell_of(self, name: str) -> str:
        return _named[name].cell if name in _named else ""


KIND = kinds.BY_NAME["_Parts"] = _Parts()
kinds.NAMES[KIND] = "_Parts"
RECORD = registry.add(KIND, KIND, "parts", "parts")


def find(name: str) -> Part | None:
    return _named.get(name)


def enter(part: Part) -> Part:
    """Register a part, and return the existing entry if there is one.

    The entry lasts for as long as the caller holds the result.
    """
    return _named.setdefault(part.name, part)


def has_plain_attributes(obj: object) -> bool:
    """Tell whether pickle takes an object as nothing but its attributes."""
    cls = type(obj)
    if not cls.__dictoffset__ or type(cls).__hash__ is None:
        return False
    if cls not in _is_plain:
        is_ours = str(cls.__module__).startswith(("multiprocessing.", "xspawn."))
        _is_plain[cls] = not is_ours and reducers.is_pickled_plainly(cls)
    return _is_plain[cls] or cls is types.SimpleNamespace


def _is_large(obj: Any) -> bool:
    cls = type(obj)
    is_table = cls.__name__ in _TABLES and str(cls.__module__).startswith(("pandas", "collections"))
    return (cls in _CONTAINERS or is_table) and len(obj) >= _FEWEST_ITEMS


def _inside(obj: Any, enters_all: bool) -> Iterator[tuple[_Step, object]]:
    """List the objects that an object holds directly, each after the step that leads to it.

    With `enters_all`, instances with pickling hooks of their own are entered too.
    """
    if type(obj) in (list, tuple, dict):
        if len(obj) <= _WIDEST:
            for key, inner in list(obj.items() if type(obj) is dict else enumerate(obj)):
                if type(inner) not in _LEAVES:
                    yield ("[{!r}]", key), inner
    elif has_plain_attributes(obj) or (
        enters_all and type(obj).__dictoffset__ and not issubclass(type(obj), _NOT_DATA)
    ):
        for name, inner in list(classes.own_attributes(obj).items()):
            if type(inner) not in _LEAVES:
                yield (".{}", name), inner


def _below(value: object, enters_all: bool, deepest: int) -> Iterator[tuple[object, _Steps]]:
    """List the objects near a value, breadth first, each with the steps that lead to it."""
    pending: list[tuple[object, _Steps]] = [(value, ())]
    for obj, steps in itertools.islice(pending, _MOST_STEPS):
        if len(steps) < deepest:
            for step, inner in _inside(obj, enters_all):
                pending.append((inner, (*steps, step)))
                yield pending[-1]


def large_in(value: object) -> Iterator[tuple[object, str]]:
    """List the large containers in a value, each with its path, such as `.samples[0]`."""
    nearby = _below(value, enters_all=False, deepest=_DEEPEST)
    found = ((obj, steps) for obj, steps in nearby if _is_large(obj))
    for obj, steps in itertools.islice(found, _MOST_PARTS):
        yield obj, "".join(form.format(key) for form, key in steps)


def is_near(obj: object, value: object) -> bool:
    """Tell whether an object is the value itself, or lies within a few steps of it."""
    nearby = _below(value, enters_all=True, deepest=_DEEPEST + 3)
    return value is obj or any(each is obj for each, _ in nearby)
