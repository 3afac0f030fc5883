"""A stopped worker's variables, described by the code that also serves a stop in the kernel.

Read against ipykernel 7.4 and debugpy 1.8.
"""

import functools
import importlib
import os
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

# This is a `Variable` of the Debug Adapter Protocol.
VariableEntry = dict[str, object]


@functools.cache
def _ipykernels_debugger() -> ModuleType:
    """Import ipykernel's debugger, without the side effects of importing debugpy.

    That import takes `breakpoint()` over, and warns about things that only debugpy's tracing needs.
    """
    hook, variables = sys.breakpointhook, dict(os.environ)
    os.environ["PYDEVD_DISABLE_FILE_VALIDATION"] = "1"
    try:
        return importlib.import_module("ipykernel.debugger")
    finally:
        sys.breakpointhook = hook
        for name in os.environ.keys() - variables.keys():
            del os.environ[name]


class VariableTree:
    """The variables of one stop. A reference is `first_reference` plus a position in a list."""

    def __init__(self, first_reference: int) -> None:
        self._first_reference = first_reference
        self._nodes: list[Any] = []  # Each node is a scope, or one of pydevd's variables.

    @functools.cached_property
    def _tracker(self) -> Any:
        return _ipykernels_debugger().VariableExplorer().tracker

    def close(self) -> None:
        if "_tracker" in vars(self):
            self._tracker.untrack_all()

    def _add(self, node: object) -> int:
        self._nodes.append(node)
        return self._first_reference + len(self._nodes) - 1

    def add_scope(self, values: Mapping[str, object]) -> int:
        return self._add(dict(values))

    def _entry_for(self, variable: Any) -> VariableEntry:
        entry: VariableEntry = variable.get_var_data()
        entry["variablesReference"] = self._add(variable) if entry.get("variablesReference") else 0
        return entry

    def describe(self, expression: str, value: object) -> VariableEntry:
        return self._entry_for(self._variable(expression, value))

    def _variable(self, name: str, value: object) -> Any:
        # The tracker would return the variable that it has for this object, under another name.
        frames = sys.modules[type(self._tracker).__module__]
        register = self._tracker._register_variable
        return frames._ObjectVariable(
            self._tracker.py_db, name, value, register, evaluate_name=name
        )

    def children(self, reference: int) -> list[VariableEntry]:
        node = self._nodes[reference - self._first_reference]
        if type(node) is dict:
            names = sorted(name for name in node if type(name) is str and name[:2] != "__")
            variables = [self._variable(name, node[name]) for name in names]
        else:
            variables = node.get_children_variables()
        is_shown = _ipykernels_debugger().Debugger.accept_variable
        return [self._entry_for(each) for each in variables if is_shown(None, each.get_name())]
