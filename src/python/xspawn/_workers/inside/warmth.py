"""Hiding the effects of imports that would tell a template's worker from a new interpreter."""

import os
import sys
from collections.abc import ItemsView
from typing import Any

from xspawn import _core
from xspawn._base import loading, variables
from xspawn._transfer.values import generators
from xspawn._workers import spawner, unseeded

_environment: Any = os.environ
_encode = _environment.encodekey
_ITERATING_ITEMS = ItemsView.__iter__.__code__

variables_read: set[str] = set()
# The import of these modules read a variable that this worker's code had set, so no template may
# learn them.
unlearnable: set[str] = set()


class _Reads:
    """A recorder of the environment variables that each outermost import reads."""

    def __init__(self) -> None:
        self.variables = _core.environment()  # This is the environment as the last import left it.
        self._set: set[str] = set()
        self._read: set[str] = set()
        self._modules: set[str] = set()

    def _note(self, name: str) -> bytes:
        """Record a variable's name, in place of the `encodekey` that each look-up calls."""
        encoded: bytes = _encode(name)
        # tqdm goes through all variables to find its own, and so is no reader of MASTER_PORT.
        is_in_passing = _core.is_read_late(name) and sys._getframe(2).f_code is _ITERATING_ITEMS
        if not name.startswith("XSPAWN_") and not is_in_passing:
            self._read.add(name)
        return encoded

    def begin(self, _: loading.Import) -> None:
        if not loading.under_way():
            changed = _core.environment().items() ^ self.variables.items()
            self._set.update(name for name, _ in changed if not _core.is_read_late(name))
            self._modules = set(sys.modules) if self._set else set()
            self._read, _environment.encodekey = set(), self._note

    def end(self, _: loading.Import) -> None:
        if not loading.under_way():
            self.variables, _environment.encodekey = _core.environment(), _encode
            variables_read.update(self._read)
            if any(n in self._read or n.startswith(spawner.READ_AT_IMPORT) for n in self._set):
                unlearnable.update(sys.modules.keys() - self._modules)


_reads = _Reads()


def watch_variables() -> None:
    loading.on_begin.append(_reads.begin)
    loading.on_end.insert(0, _reads.end)
    loading.install()


def take_variables(wanted: dict[str, str], at_start: dict[str, str]) -> None:
    """Change the environment by the difference between `at_start` and `wanted`."""
    variables.assign(dict.fromkeys(at_start.keys() - wanted.keys()))
    variables.assign(dict(wanted.items() - at_start.items()))
    _reads.variables = _core.environment()


def refresh_generators() -> None:
    """Seed a template's fork again, so that its random streams differ as a new interpreter's do."""
    unseeded.refresh()
    if torch := sys.modules.get("torch"):
        generators.TORCH.refresh(torch)
