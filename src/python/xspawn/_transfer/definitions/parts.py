"""Large containers inside a value, which travel as bindings of their own.

A dataset's samples are then packed once, although its epoch or its open file is another each time.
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
_WIDEST, _DEEPEST, _MOST_STEPS, _MOST_PARTS = 64, 4, 400, 16
_CONTAINERS = (list, dict, set)
_NOT_DATA = type, types.ModuleType, types.FunctionType
_LEAVES = frozenset([int, float, str, bool, bytes, type(None)])
_TABLES = ("DataFrame", "Series", "OrderedDict", "defaultdict", "Counter", "deque")


@dataclass(eq=False)
class Part:
    obj: Any
    title: str
    cell: str
    is_argument: bool = False

    @property
    def name(self) -> str:
        return str(id(self.obj))


_named = weakref.WeakValueDictionary[str, Part]()
_is_plain = weakref.WeakKeyDictionary[type, bool]()


class _Parts(Kind):
    volatile = True
    keeps_values = False  # A receiver has one for as long as it has a value that holds it.

    def recipe(self, obj: object) -> Recipe:
        return dict, ()

    def names(self, obj: object) -> None:
        return None

    def read(self, obj: object, name: str) -> Any:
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
    """It has its name for as long as the caller holds what this returns."""
    return _named.setdefault(part.name, part)


def has_plain_attributes(obj: object) -> bool:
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


def _inside(obj: Any, enters_all: bool) -> Iterator[tuple[str, object, Any]]:
    """For each, the form of its step, its key, and itself."""
    if type(obj) in (list, tuple, dict):
        if len(obj) <= _WIDEST:
            items = list(obj.items() if type(obj) is dict else enumerate(obj))
            yield from (("[{!r}]", *item) for item in items)
    elif has_plain_attributes(obj) or (
        enters_all and type(obj).__dictoffset__ and not issubclass(type(obj), _NOT_DATA)
    ):
        attributes = list(classes.own_attributes(obj).items())
        yield from ((".{}", *item) for item in attributes)


def _below(value: object, enters_all: bool, deepest: int) -> Iterator[tuple[Any, Any]]:
    """Breadth first: each object near it, with the steps that lead there."""
    pending: list[tuple[Any, tuple[Any, ...]]] = [(value, ())]
    for obj, steps in itertools.islice(pending, _MOST_STEPS):
        for form, key, inner in _inside(obj, enters_all) if len(steps) < deepest else ():
            if type(inner) not in _LEAVES:
                pending.append((inner, (*steps, (form, key))))
                yield pending[-1]


def large_in(value: object) -> Iterator[tuple[Any, str]]:
    """Each with the way to it, as it is written after the value's name."""
    found = (each for each in _below(value, False, _DEEPEST) if _is_large(each[0]))
    for obj, steps in itertools.islice(found, _MOST_PARTS):
        yield obj, "".join(form.format(key) for form, key in steps)


def is_near(obj: object, value: object) -> bool:
    return value is obj or any(each is obj for each, _ in _below(value, True, _DEEPEST + 3))
