"""Modules as values. A receiver imports each one, unless it was made by hand."""

import importlib
import sys
import types

from xspawn._base import imports
from xspawn._stored import stored
from xspawn._transfer.definitions import kinds
from xspawn._transfer.definitions.packed import PackedValue
from xspawn._transfer.definitions.references import main_module
from xspawn._transfer.values import (
    reducers,
)


@stored
def _load_module(name: str, file: str | None) -> types.ModuleType:
    """Import a module. `file` says where it is, if the search path may not lead there."""
    if file and name not in sys.modules and "." not in name:
        imports.locations.setdefault(name, file)
        imports.install()
    return importlib.import_module(name)


def reduce_module(module: types.ModuleType, packed: PackedValue) -> reducers.Reduced:
    """Reduce a module, and note in `packed` what a receiver needs for it."""
    name = module.__name__
    packed.modules.add(name)
    if name == "__main__":
        return main_module, ()
    file = imports.file_of(module) if imports.is_local(module) else None
    # No import leads to a module that is not under its name. A compiled one has to be loaded again.
    is_python = imports.file_of(module) is None or bool(file and file.endswith(".py"))
    if (is_python and sys.modules.get(name) is not module) or kinds.is_made(module):
        packed.modules.discard(name)
        packed.whole_scopes.append(kinds.namespace_record(vars(module)))
        return kinds.reduce_made_module(module)
    if not file and name not in sys.modules:
        file = imports.file_of(module)
    return _load_module, (name, file)
