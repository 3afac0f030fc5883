"""What a worker's initializers have put into local modules, which a reload there must not wipe.

The notebook does not run those initializers, so its own reload has nothing of the kind to lose.
"""

import contextlib
import sys
from collections.abc import Iterator

from xspawn._base import loading, sources
from xspawn._transfer.changes import fingerprints
from xspawn._transfer.model import paths

_EFFORT = 2000  # A larger value counts as changed only if its name is bound to another.

_Mark = tuple[int, int | None]  # These are a value's address and its fingerprint.
_names: dict[str, set[str]] = {}  # These are the globals that have been set up, by module.


def _marks_of(module: str) -> dict[str, _Mark]:
    values = paths.globals_of(module)
    return {
        name: (id(value), None if callable(value) else fingerprints.of_content(value, _EFFORT))
        for name, value in values.items()
        if not name.startswith("__")
    }


@contextlib.contextmanager
def noting() -> Iterator[None]:
    """Note the globals of local modules that a block binds or changes in place."""
    before = {module: _marks_of(module) for module in sources.running_names()}

    def note_import(which: loading.Import) -> None:
        if which.is_local:
            before[which.name] = _marks_of(which.name)

    loading.after_each.append(note_import)
    loading.install()
    try:
        yield
    finally:
        loading.after_each.remove(note_import)
    for module, marks in before.items():
        changed = {name for name, mark in _marks_of(module).items() if marks.get(name) != mark}
        _names.setdefault(module, set()).update(changed)


@contextlib.contextmanager
def kept_in(module: str) -> Iterator[None]:
    """Give a module back the globals that have been set up, after a block that reloads it."""
    names = _names.get(module, ())
    kept = {name: value for name, value in paths.globals_of(module).items() if name in names}
    try:
        yield
    finally:
        paths.attributes_of(sys.modules[module]).update(kept)
