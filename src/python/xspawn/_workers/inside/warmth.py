"""What imports do that would let a program tell a worker from a template from a new interpreter."""

import os
import sys
from typing import Any

from xspawn import _core
from xspawn._base import loading
from xspawn._transfer.values import generators
from xspawn._workers import spawner, unseeded

_environment: Any = os.environ
_encode = _environment.encodekey

variables_read: set[str] = set()
# Those whose import read a variable that this worker's code had set. No template may learn them.
unlearnable: set[str] = set()


class _Reads:
    """Of the environment, during an outermost import."""

    def __init__(self) -> None:
        self.variables = _core.environment()  # As the last import left them.
        self._set: set[str] = set()
        self._read: set[str] = set()
        self._modules: set[str] = set()

    def _note(self, name: str) -> bytes:
        encoded: bytes = _encode(name)
        self._read.update([] if name.startswith("XSPAWN_") else [name])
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
    for name in at_start.keys() - wanted.keys():
        os.environ.pop(name, None)
    os.environ.update(wanted.items() - at_start.items())
    _reads.variables = _core.environment()


def refresh_generators() -> None:
    """Give a fork of a template the streams of its own that a new interpreter would have."""
    unseeded.refresh()
    if torch := sys.modules.get("torch"):
        generators.TORCH.refresh(torch)
