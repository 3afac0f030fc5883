"""What imports do that would let a program tell a worker from a template from a new interpreter."""

import gc
import os
import random
import sys
import weakref
from typing import Any

from xspawn import _core
from xspawn._base import loading, patching
from xspawn._transfer import generators
from xspawn._workers import spawner

_environment: Any = os.environ
_encode = _environment.encodekey
_unseeded: weakref.WeakSet[random.Random] = weakref.WeakSet()
_bit_generators: list[Any] = []
_seed = random.Random.seed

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


def name_threads() -> None:
    """For a template, which tells by its name that a thread's library replaces it in a fork."""
    before: set[int] = set()

    def begin(which: loading.Import) -> None:
        before.update(_core.own_threads() if which.name == "numexpr" else ())

    def end(which: loading.Import) -> None:
        for thread in {*_core.own_threads()} - before if which.name == "numexpr" else ():
            _core.name_thread(thread, which.name)

    loading.on_begin.append(begin)
    loading.on_end.append(end)


def watch_generators() -> None:
    """For a template."""

    @patching.wraps(random.Random, "seed")
    def _(original: Any, generator: random.Random, a: object = None, version: int = 2) -> None:
        original(generator, a, version)
        (_unseeded.add if a is None else _unseeded.discard)(generator)


def find_generators() -> None:
    """numpy's that were seeded by the system, which gives 128 bits."""
    if module := sys.modules.get("numpy.random"):
        found: Any = (obj for obj in gc.get_objects() if issubclass(type(obj), module.BitGenerator))
        for bits in found:
            entropy = getattr(bits._seed_seq, "entropy", None)
            if type(entropy) is int and entropy >> 96:
                _bit_generators.append(bits)


def refresh_generators() -> None:
    """Give a fork of a template the streams of its own that a new interpreter would have."""
    random.Random.seed = _seed  # type: ignore[method-assign]
    for generator in list(_unseeded):
        _seed(generator)
    for bits in _bit_generators:
        bits.__init__()
    if torch := sys.modules.get("torch"):
        generators.TORCH.refresh(torch)
