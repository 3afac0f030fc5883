"""Monkey-patching of other libraries, with a log by which the patches can be undone."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

_UNSET = object()


class Patch(NamedTuple):
    """One patched attribute. `before` is `_UNSET` if the holder itself did not have it."""

    holder: object
    name: str
    before: object
    after: object


patches: list[Patch] = []


def assign(holder: object, name: str, value: object) -> None:
    """Set an attribute, and log the patch for `undo`."""
    before = type(holder) if name == "__class__" else vars(holder).get(name, _UNSET)
    setattr(holder, name, value)
    patches.append(Patch(holder, name, before, value))


def undo(since: int = 0) -> None:
    """Undo the patches from index `since` of `patches` on, the latest first."""
    while len(patches) > since:
        holder, name, before, _ = patches.pop()
        if before is not _UNSET:
            setattr(holder, name, before)
        elif name in vars(holder):
            delattr(holder, name)


@contextlib.contextmanager
def whole_or_not_at_all() -> Iterator[None]:
    """Undo the patches that the block has made, if it raises an exception."""
    start = len(patches)
    try:
        yield
    except BaseException:
        undo(start)
        raise


def wraps(holder: object, name: str) -> Callable[[Callable[..., object]], None]:
    """Replace `holder.name` by the decorated function, whose first argument is the original."""

    def replace(replacement: Callable[..., object]) -> None:
        original = getattr(holder, name)
        is_static = isinstance(vars(holder).get(name), staticmethod)

        @functools.wraps(original)
        def patched(*args: object, **kwargs: object) -> object:
            try:
                return replacement(original, *args, **kwargs)
            finally:
                # An argument that holds the exception would form a reference cycle with this frame.
                del args, kwargs

        assign(holder, name, staticmethod(patched) if is_static else patched)

    return replace
