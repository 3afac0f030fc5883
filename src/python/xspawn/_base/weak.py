"""Listing a weak container that other threads may change meanwhile.

Iterating over one runs Python code, and so raises RuntimeError if another thread adds an entry.
These functions copy the container's references in one step, under the GIL.
"""

import weakref
from collections.abc import Iterable
from typing import TypeVar

_Key = TypeVar("_Key")
_Object = TypeVar("_Object")


def _targets(references: Iterable["weakref.ref[_Object]"]) -> list[_Object]:
    return [target for reference in references if (target := reference()) is not None]


def members(container: "weakref.WeakSet[_Object]") -> list[_Object]:
    """List the living members of a WeakSet."""
    return _targets(container.data.copy())  # type: ignore[attr-defined]


def values(container: "weakref.WeakValueDictionary[_Key, _Object]") -> list[_Object]:
    """List the living values of a WeakValueDictionary."""
    return _targets(container.valuerefs())
