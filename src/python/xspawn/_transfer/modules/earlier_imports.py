"""The local modules that were imported before a change, and so must not see it as they run.

After `import config, data; config.SIZE = 64`, a `from config import SIZE` in data.py has the old
value. A worker that set it first and imported `data` afterwards would have the new one.
"""

import functools
import inspect
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import TypedDict

from xspawn._base import imports, sources
from xspawn._transfer.modules.places import Place


class Payload(TypedDict):
    """The value of a binding "MODULE before OTHER". Kept modules store its pickle."""

    later: list[str]  # These are the titles of the changes that came after the module's import.
    is_named: bool  # Whether the code that runs at that import names one of the changed values.


def _names_used_by(code: types.CodeType) -> set[str]:
    """Return the names in the code of a module and its class bodies, and "*" for a star import."""
    names = {part for name in code.co_names for part in name.split(".")}
    for constant in code.co_consts:
        if type(constant) is tuple and constant == ("*",):
            names.add("*")
        elif type(constant) is types.CodeType:
            is_function = constant.co_flags & inspect.CO_OPTIMIZED
            # A comprehension runs at once, and a lambda may. Their names are like <listcomp>.
            if not is_function or constant.co_name.startswith("<"):
                names |= _names_used_by(constant)
    return names


@functools.lru_cache(maxsize=4096)
def _names_at_import(module: str, digest: str) -> frozenset[str]:
    """Return the names that a module uses as it is imported. `digest` is only the cache's key."""
    try:
        return frozenset(_names_used_by(sources.code_of(sources.running_version(module))))
    except (SyntaxError, ValueError):  # Only a module that an import hook transforms has these.
        return frozenset()


def bindings(
    titled: Sequence[tuple[str, Place]], serials: Mapping[str, int]
) -> Iterator[tuple[str, Payload]]:
    """List a binding for each local module that has imported another, which has changed since.

    `titled` are the places that are sent, with their titles. `serials` has the tracker's serial at
    each local module's import.
    """
    changes: dict[str, list[tuple[str, Place]]] = {}
    for title, place in titled:
        if place.first_serial and place.steps and not place.is_undone:
            changes.setdefault(place.module, []).append((title, place))
    if not changes:
        return
    for module in sources.running_names():
        if module not in serials:
            continue
        names = _names_at_import(module, sources.running_version(module).digest)
        for changed, places in changes.items():
            is_local = imports.is_users_module(changed)
            # A library's name may be imported from a package above the module that holds it.
            imported = changed.rpartition(".")[2] if is_local else changed.partition(".")[0]
            if changed == module or imported not in names:
                continue
            later = [(title, each) for title, each in places if each.first_serial > serials[module]]
            if not later:
                continue
            changed_names = {place.steps[0][1] for _, place in later}
            is_named = bool(names & changed_names) or (is_local and "*" in names)
            if is_named or is_local:
                titles = [title for title, _ in later]
                yield f"{module} before {changed}", Payload(later=titles, is_named=is_named)
