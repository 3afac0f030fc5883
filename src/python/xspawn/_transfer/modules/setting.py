"""A setting that is read and written through its library. table.py lists them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple


class Setting(NamedTuple):
    """The way to read one setting in the notebook, and to write it in a worker."""

    module: str
    read: Callable[[Any], Any]  # This and `write` take the imported module first.
    write: Callable[[Any, Any], object]
    default: Any = None  # The setting is not sent until it has differed from this.
    # Whether the setting is read through a public name. A version of the library that lacks that
    # name, or refuses it because a newer interface is in use, then counts as having no such
    # setting.
    is_public: bool = False
    # If `write` undoes the previous `write`, this tells a new fork which value it has inherited.
    inherit: Callable[[Any], object] | None = None


def attribute(module: str, path: str, default: object) -> Setting:
    """Describe a setting that is an attribute at a dotted path inside a module."""
    *parents, name = path.split(".")

    def holder(root: object) -> object:
        return functools.reduce(getattr, parents, root)

    return Setting(
        module,
        lambda m: getattr(holder(m), name),
        lambda m, v: setattr(holder(m), name, v),
        default,
        is_public=True,
    )


def accessors(module: str, getter: str, setter: str, default: object) -> Setting:
    """Describe a setting that a module reads and writes through two functions."""
    return Setting(
        module,
        lambda m: getattr(m, getter)(),
        lambda m, v: getattr(m, setter)(v),
        default,
        is_public=True,
    )
