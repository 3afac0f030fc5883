"""Treating a source file that is loaded by its path, with importlib's recipe, as an import.

The recipe calls `module_from_spec`, puts the module in sys.modules, and calls the loader's
`exec_module`. That goes past the functions which loading.py has wrapped.
"""

import importlib.util
import sys
import types
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader

from xspawn import _core
from xspawn._base import imports, loading, patching


def _await_run(spec: ModuleSpec, loader: SourceFileLoader) -> None:
    """Tell the listeners to imports of the loader's next run, if its module is in sys.modules."""
    is_import = False

    def before(module: types.ModuleType) -> None:
        nonlocal is_import
        vars(loader).pop("exec_module", None)
        package, _, _ = spec.name.rpartition(".")
        is_import = sys.modules.get(spec.name) is module and (not package or package in sys.modules)
        if is_import:
            loading.begin(spec)

    def after(module: types.ModuleType, has_succeeded: bool) -> None:
        if is_import:
            loading.end(spec, has_succeeded)

    vars(loader)["exec_module"] = _core.around(loader.exec_module, before, after)


def watch() -> None:
    """Patch `module_from_spec`, with which the recipe begins."""

    @patching.wraps(importlib.util, "module_from_spec")
    def _(original: Callable[[ModuleSpec], types.ModuleType], spec: ModuleSpec) -> object:
        module = original(spec)
        loader = spec.loader if type(spec) is ModuleSpec else None
        if type(loader) is SourceFileLoader and imports.is_local(module):
            _await_run(spec, loader)
        return module
