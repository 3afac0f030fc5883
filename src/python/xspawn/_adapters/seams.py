"""Seams: the names in a library that an adapter replaces or relies on.

"Pool.imap" is looked up from the adapted module, and "other.module:name" from that one.
"Pool()._cache" is an attribute of instances, which the class's own code must mention.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType

Adapter = Callable[[ModuleType], None]
declared: dict[Adapter, list[str]] = {}


def needs(*seams: str, **members: str) -> Callable[[Adapter], Adapter]:
    """Return a decorator that declares an adapter's seams, given as words between spaces.

    `Pool="imap ()._cache"` is short for "Pool.imap" and "Pool()._cache".
    """

    def declare(adapter: Adapter) -> Adapter:
        names = [word for words in seams for word in words.split()]
        for cls, words in members.items():
            for word in words.split():
                names.append(f"{cls}{word}" if word.startswith("(") else f"{cls}.{word}")
        declared[adapter] = names
        return adapter

    return declare


def locate(library: object, seam: str) -> tuple[object, str]:
    """Return the object that holds a seam, and the seam's name in it."""
    module, _, path = seam.rpartition(":")
    *parents, name = path.replace("()", "").split(".")
    return functools.reduce(getattr, parents, sys.modules[module] if module else library), name


def methods_of(cls: type) -> list[Callable[..., object]]:
    """Return the unwrapped Python functions of a class and of its bases."""
    members = (inspect.unwrap(each) for base in cls.__mro__[:-1] for each in vars(base).values())
    return [each for each in members if inspect.isfunction(each)]


def lacking(library: object, adapter: Adapter) -> list[str]:
    """Return those of an adapter's seams that this version of the library does not have."""

    @functools.cache
    def names_used_by(cls: type) -> set[str]:
        return {name for method in methods_of(cls) for name in method.__code__.co_names}

    def is_there(seam: str) -> bool:
        try:
            holder, name = locate(library, seam)
        except (AttributeError, KeyError):
            return False
        return name in names_used_by(holder) if "()" in seam else hasattr(holder, name)

    return [seam for seam in declared[adapter] if not is_there(seam)]
