"""Remembering what a place in a module held, without keeping a value alive or calling its code."""

import enum
import types
import weakref
from typing import Any, NamedTuple

from xspawn._transfer.model import classes

# This stands for a value that was not remembered, or that has been freed since.
LOST = object()

_LONGEST_TEXT, _MOST_BITS, _MOST_MEMBERS, _DEEPEST = 10_000, 1024, 1000, 4
_CONTAINERS = tuple, list, set, frozenset, dict
# Instances of these classes are small and immutable, so nobody can tell that one is being kept.
_SMALL_CLASSES = frozenset(
    [
        *("builtins.NoneType", "builtins.bool", "builtins.float"),
        *("datetime.date", "datetime.timedelta", "decimal.Decimal", "re.Pattern"),
        *("pathlib.PosixPath", "pathlib.WindowsPath", "torch.dtype", "torch.device"),
        *("pathlib._local.PosixPath", "pathlib._local.WindowsPath"),
    ]
)


def _is_small(value: Any) -> bool:
    cls = type(value)
    if cls is str or cls is bytes:
        return len(value) <= _LONGEST_TEXT
    if cls is int:
        return int.bit_length(value) <= _MOST_BITS
    return classes.full_name(cls) in _SMALL_CLASSES


class Copier:
    """A maker of copies, which together have at most `room` members."""

    def __init__(self, room: int) -> None:
        self._room = room

    def copy(self, value: Any, depth: int = 0) -> object:
        cls = type(value)
        if not any(cls is each for each in _CONTAINERS):
            return value if _is_small(value) else LOST
        if len(value) > min(self._room, _MOST_MEMBERS) or depth > _DEEPEST:
            return LOST
        self._room -= len(value)
        members = [*value, *value.values()] if cls is dict else list(value)
        copies = []
        for member in members:
            copies.append(copy := self.copy(member, depth + 1))
            if copy is LOST:
                return LOST
        if cls is dict:
            half = len(copies) // 2
            return dict(zip(copies[:half], copies[half:], strict=True))
        return cls(copies)


def copy_of(value: object) -> object:
    """Copy a small value that is made of numbers, strings and the like, or else return LOST."""
    return Copier(10 * _MOST_MEMBERS).copy(value)


def is_portable(steps: object) -> bool:
    """Tell whether a key or a path is plain data, by which any process can name a place."""
    return copy_of(steps) is not LOST


class Former(NamedTuple):
    """A value that a place once held."""

    address: int
    copy: object  # This is LOST unless the value is plain data.
    reference: "weakref.ref[object] | None"

    @classmethod
    def of(cls, value: object, copier: Copier) -> "Former":
        # A weak reference to any other object might show: numpy then refuses to resize an array.
        is_named = issubclass(type(value), (types.FunctionType, type, enum.Enum))
        is_weak = is_named and type.__getattribute__(type(value), "__weakrefoffset__") != 0
        reference = weakref.ref(value) if is_weak else None
        return cls(id(value), copier.copy(value), reference)

    def recall(self) -> object:
        """Return the value, a copy of it, or LOST."""
        if self.reference is None:
            return self.copy
        found = self.reference()
        return LOST if found is None else found

    def is_like(self, other: "Former") -> bool:
        """Tell whether two records are of one object with one content."""
        is_same_object = self.address == other.address and self.reference is other.reference
        return is_same_object and repr(self.copy) == repr(other.copy)

    def is_content_of(self, value: object) -> bool:
        """Tell whether a value equals this one, or is this one if the content was not copied."""
        if self.copy is LOST:
            return id(value) == self.address and (not self.reference or self.reference() is value)
        # The text tells 1 from True, and finds NaN equal to itself.
        return repr(copy_of(value)) == repr(self.copy)
