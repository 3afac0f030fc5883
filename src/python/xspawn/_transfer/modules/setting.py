"""A setting that is read and written through its library. table.py lists them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple


class Setting(NamedTuple):
    module: str
    read: Callable[[Any], Any]  # Given the module.
    write: Callable[[Any, Any], object]
    default: Any = None  # Not sent while it has never differed from this.
    # It is read through a public name. A version that lacks that name, or that refuses it since a
    # newer interface is in use, has no such setting.
    is_public: bool = False
    # For one whose `write` undoes the previous one: this tells a new fork what it has inherited.
    inherit: Callable[[Any], object] | None = None


def attribute(module: str, path: str, default: object) -> Setting:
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
    return Setting(
        module,
        lambda m: getattr(m, getter)(),
        lambda m, v: getattr(m, setter)(v),
        default,
        is_public=True,
    )
