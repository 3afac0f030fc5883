"""The one way that adapters replace a library's function."""

import functools
from collections.abc import Callable
from typing import Any


def wraps(holder: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace `holder.name` by the decorated function, which gets the original as first argument.

    Raises AttributeError if the library no longer has that name.
    """

    def replace(replacement: Callable[..., Any]) -> None:
        original = getattr(holder, name)
        is_static = isinstance(vars(holder).get(name), staticmethod)

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        setattr(holder, name, staticmethod(patched) if is_static else patched)

    return replace
