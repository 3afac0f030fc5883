"""The plain values that the earlier versions of a reloaded module had.

After `import config, data` and a reload of `config`, a `from config import SIZE` in data.py still
has the old number. A new worker runs only the latest source, so its import of `data` is shown the
old plain values (epochs.py).
"""

import sys
from typing import NamedTuple

from xspawn._transfer.model import paths, policy
from xspawn._transfer.modules.former_values import LOST, Copier, Former

_MOST_COPIED = 3000  # The copies of one module's values have at most so many members in all.


class _Version(NamedTuple):
    """The plain globals of a module as one import left them, and the epochs that saw them."""

    values: dict[object, Former]
    first_epoch: int
    end_epoch: int = sys.maxsize

    def was_seen_in(self, epoch: int) -> bool:
        return self.first_epoch <= epoch < self.end_epoch


def _plain_globals(module: str) -> dict[object, Former]:
    copier, values = Copier(_MOST_COPIED), dict[object, Former]()
    for name, value in paths.globals_of(module).items():
        if name not in policy.BOOKKEEPING and (copy := copier.copy(value)) is not LOST:
            values[name] = Former(id(value), copy, None)
    return values


class FormerVersions:
    """The plain values of local modules, for as long as another module's import has seen them."""

    def __init__(self) -> None:
        self._latest: dict[str, _Version] = {}
        self._former: dict[str, list[_Version]] = {}
        self._imported_in: dict[str, int] = {}  # This has the epoch of each module's last import.

    def begin(self, module: str, epoch: int, left_over: dict[str, object]) -> None:
        """Record a module whose import has just ended. It has not made the globals `left_over`."""
        for version in self._former.get(module, ()):
            for name, value in left_over.items():
                version.values.setdefault(name, Former.of(value, Copier(0)))
        self._latest[module] = _Version(_plain_globals(module), epoch)
        self._imported_in[module] = epoch

    def begin_patched(self, module: str, epoch: int) -> None:
        """Record a patched module. A value that it still has counts as its import left it."""
        values, present = _plain_globals(module), paths.globals_of(module)
        earlier = self._latest[module].values if module in self._latest else {}
        for name, former in earlier.items():
            if name in present and id(present[str(name)]) == former.address:
                values[name] = former
        self._latest[module] = _Version(values, epoch)

    def end(self, module: str, epoch: int) -> None:
        """Note that a module's version ends, and forget the versions that nobody has seen."""
        if latest := self._latest.get(module):
            self._former.setdefault(module, []).append(latest._replace(end_epoch=epoch))
        for name, versions in self._former.items():
            others = {at for other, at in self._imported_in.items() if other != name}
            versions[:] = [each for each in versions if any(map(each.was_seen_in, others))]

    def modules(self) -> list[str]:
        return [module for module, versions in self._former.items() if versions]

    def boundaries(self, module: str) -> set[int]:
        """Return the epochs at which a former version of a module began or ended."""
        return {at for each in self._former[module] for at in (each.first_epoch, each.end_epoch)}

    def values_in(self, module: str, epoch: int) -> dict[object, Former]:
        """Return those of a module's values in an epoch that a later version has replaced."""
        then = next((each.values for each in self._former[module] if each.was_seen_in(epoch)), {})
        now = self._latest[module].values
        return {name: each for name, each in then.items() if each is not now.get(name)}
