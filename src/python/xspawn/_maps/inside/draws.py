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
    """A watch over random generators, which compares each with its state when first seen."""

    def __init__(self) -> None:
        # This maps a generator's id to the generator and its first state.
        self._watched: dict[int, tuple[object, object]] = {}

    def begin(self) -> None:
        """Start from the global generators' state as the notebook and the initializers left it."""
        self.watch_seeded([vars(random)["_inst"]])
        generators.NUMPY.has_drawn()
        generators.TORCH.has_drawn()

    def watch_seeded(self, values: Iterable[object]) -> None:
        """Watch the seeded generators among the values. Only those start alike in each worker."""
        self.watch(value for value in values if is_generator(value) and opaque.content_of(value))

    def watch(self, found: Iterable[object]) -> None:
        for generator in found:
            self._watched.setdefault(id(generator), (generator, _state_of(generator)))

    def have_happened(self) -> bool:
        """Tell whether anything has drawn from a watched generator."""
        if generators.NUMPY.has_drawn() or generators.TORCH.has_drawn():
            return True
        for generator, state in list(self._watched.values()):
            if _state_of(generator) != state:
                return True
        return False
