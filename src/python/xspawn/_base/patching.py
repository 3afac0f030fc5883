"""The one way that xspawn changes another library, and the way back."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

_UNSET = object()


class Change(NamedTuple):
    holder: Any
    name: str
    before: object
    after: object


changes: list[Change] = []


def assign(holder: Any, name: str, value: object) -> None:
    before = type(holder) if name == "__class__" else vars(holder).get(name, _UNSET)
    setattr(holder, name, value)
    changes.append(Change(holder, name, before, value))


def undo(since: int = 0) -> None:
    while len(changes) > since:
        holder, name, before, _ = changes.pop()
        if before is not _UNSET:
            setattr(holder, name, before)
        elif name in vars(holder):
            delattr(holder, name)


@contextlib.contextmanager
def whole_or_not_at_all() -> Iterator[None]:
    start = len(changes)
    try:
        yield
    except BaseException:
        undo(start)
        raise


def wraps(holder: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace `holder.name` by the decorated function, whose first argument is the original."""

    def replace(replacement: Callable[..., Any]) -> None:
        original = getattr(holder, name)
        is_static = isinstance(vars(holder).get(name), staticmethod)

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            try:
                return replacement(original, *args, **kwargs)
            finally:
                del args, kwargs  # An argument that holds the exception would make a circle.

        assign(holder, name, staticmethod(patched) if is_static else patched)

    return replace
