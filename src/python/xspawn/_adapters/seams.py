"""Seams: the names in a library that an adapter replaces or relies on.

"Pool.imap" is looked up from the adapted module, and "other.module:name" from that one.
"Pool()._cache" is an attribute of instances, which the class's own code must mention.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

Adapter = Callable[[Any], None]
declared: dict[Adapter, list[str]] = {}


def needs(*seams: str, **members: str) -> Callable[[Adapter], Adapter]:
    """`Pool="imap ()._cache"` is short for "Pool.imap" and "Pool()._cache"."""

    def declare(adapter: Adapter) -> Adapter:
        declared[adapter] = [word for words in seams for word in words.split()] + [
            cls + "." * (word[0] != "(") + word
            for cls, words in members.items()
            for word in words.split()
        ]
        return adapter

    return declare


def locate(library: Any, seam: str) -> tuple[Any, str]:
    """What holds it, and its name there."""
    module, _, path = seam.rpartition(":")
    *parents, name = path.replace("()", "").split(".")
    return functools.reduce(getattr, parents, sys.modules[module] if module else library), name


def methods_of(cls: type) -> list[Any]:
    members = (inspect.unwrap(each) for base in cls.__mro__ for each in vars(base).values())
    return [each for each in members if inspect.isfunction(each)]


def is_there(library: Any, seam: str) -> bool:
    try:
        holder, name = locate(library, seam)
    except (AttributeError, KeyError):
        return False
    if "()" in seam:
        return any(name in method.__code__.co_names for method in methods_of(holder))
    return hasattr(holder, name)
