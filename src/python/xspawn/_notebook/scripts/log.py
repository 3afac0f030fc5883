"""The statements that have run, each with what could be seen of its effect at little cost."""

import ast
import contextlib
import ctypes
import os
import pickle
import sys
import time
import types
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xspawn._transfer import fingerprints

_EFFORT = 10_000
_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, types.BuiltinFunctionType)
_SORTS = {
    **dict.fromkeys(("ndarray", "Tensor", "DataFrame", "Series"), "array"),
    **dict.fromkeys(("Pool", "ProcessPoolExecutor"), "pool"),
    **dict.fromkeys(("Logger", "RootLogger", "Pattern", "PosixPath", "device", "dtype"), "atom"),
    **dict.fromkeys(("lock", "RLock", "Lock"), "atom"),
    **dict.fromkeys(("set", "frozenset"), "set"),
}
GENERATORS = ("random", "numpy", "torch")  # The global ones.


class Sight(NamedTuple):
    address: int
    sort: str  # "module", "code", "atom", "array", "pool", "set" or "other"
    content: int | None  # A fingerprint, if the value is small and can be looked into.


@dataclass(slots=True)
class Ran:
    """One statement; or all under a %%time, which compiles them before it runs any."""

    cell: str
    file: str
    source: str
    nodes: list[ast.stmt]
    names: set[str] = field(default_factory=set)
    began: float = 0
    after: dict[str, Sight] = field(default_factory=dict)
    draws: set[str] = field(default_factory=set)  # The generators whose state it has changed.
    sets_up: set[str] = field(default_factory=set)  # Packages.
    has_failed: bool = False


def sort_of(value: object) -> str:
    cls = type(value)
    if issubclass(cls, types.ModuleType):
        return "module"
    if issubclass(cls, (type, types.FunctionType)):
        return "code"
    if cls in _ATOMS:
        return "atom"
    return "other" if cls.__module__ == "__main__" else _SORTS.get(cls.__name__, "other")


def _generator_states() -> dict[str, object]:
    states: dict[str, object] = {}
    if random := sys.modules.get("random"):
        states["random"] = random.getstate()
    with contextlib.suppress(AttributeError, KeyError):  # It is missing, or half imported.
        state = sys.modules["numpy.random"].get_state(legacy=False)
        # numpy imports its generator on first use, and an untouched one has this first word.
        own = state["state"]
        if (own.get("pos"), own.get("key", [0])[0]) != (623, 1 << 31):
            states["numpy"] = pickle.dumps(state)
    with contextlib.suppress(AttributeError, KeyError):
        torch = sys.modules["torch"]
        devices = torch.cuda.default_generators if torch.cuda._initialized else ()
        held = [each.get_state() for each in (torch.default_generator, *devices)]
        states["torch"] = [ctypes.string_at(each.data_ptr(), each.nbytes) for each in held]
    return states


class Log:
    def __init__(self, values: dict[str, Any]) -> None:
        self.entries: list[Ran] = []
        self.first_variables = dict(os.environ)
        self._values = values
        self._before: dict[str, object] = {}
        self._too_large: dict[str, int] = {}  # By name, the address.

    def see(self, name: str) -> Sight:
        value = self._values[name]
        address, sort = id(value), sort_of(value)
        if sort in ("module", "pool") or (sort == "atom" and type(value) not in _ATOMS):
            return Sight(address, sort, 0)
        if sort == "atom":
            return Sight(address, sort, hash(value) if sys.getsizeof(value) < 1 << 20 else 0)
        is_known = self._too_large.get(name) == address
        content = None if is_known else fingerprints.of_content(value, _EFFORT)
        if content is None:
            self._too_large[name] = address
        return Sight(address, sort, content)

    def begin(
        self, cell: str, file: str, source: str, nodes: list[ast.stmt], code: types.CodeType
    ) -> None:
        if not (file.startswith("<timed") and self.entries and self.entries[-1].file == file):
            self.entries.append(Ran(cell, file, source, [], began=time.time()))
        self.entries[-1].nodes += nodes
        self.entries[-1].names.update(code.co_names)
        self._before = _generator_states()

    def end(self, sets_up: set[str]) -> None:
        ran = self.entries[-1]
        ran.after = {name: self.see(name) for name in ran.names if name in self._values}
        ran.sets_up |= sets_up
        if not all(isinstance(node, ast.Import | ast.ImportFrom) for node in ran.nodes):
            states = _generator_states().items()
            ran.draws.update(name for name, state in states if self._before.get(name) != state)

    def add_unseen(self, cell: str, source: str, node: ast.stmt) -> None:
        """One that ran before xspawn was loaded."""
        self.entries.append(Ran(cell, "", source, [node]))

    def note_failure(self) -> None:
        if self.entries:
            self.entries[-1].has_failed = True
