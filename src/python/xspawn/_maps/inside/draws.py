"""Noticing that an item has drawn from a random generator that its worker keeps between items.

The numbers that such an item gets depend on the items that its worker has run before it.
"""

import pickle
import random
from collections.abc import Iterable
from typing import Any

from xspawn._maps.reach import is_generator
from xspawn._transfer.modules import opaque
from xspawn._transfer.values import generators


def _state_of(generator: Any) -> object:
    if isinstance(generator, random.Random):
        return random.Random.getstate(generator)
    if type(generator).__module__.startswith("torch"):
        return generator.get_state().tolist()
    return pickle.dumps(generator)


class Draws:
    def __init__(self) -> None:
        self._watched: dict[int, tuple[object, object]] = {}  # By address, each with its state.

    def begin(self) -> None:
        """Take the global generators as the notebook and the initializers have left them."""
        self.watch_seeded([vars(random)["_inst"]])
        generators.NUMPY.has_drawn()
        generators.TORCH.has_drawn()

    def watch_seeded(self, values: Iterable[object]) -> None:
        """Of a module's generators, only the seeded ones start alike in each worker."""
        self.watch(value for value in values if is_generator(value) and opaque.content_of(value))

    def watch(self, found: Iterable[object]) -> None:
        for generator in found:
            self._watched.setdefault(id(generator), (generator, _state_of(generator)))

    def have_happened(self) -> bool:
        if generators.NUMPY.has_drawn() or generators.TORCH.has_drawn():
            return True
        for generator, state in list(self._watched.values()):
            if _state_of(generator) != state:
                return True
        return False
