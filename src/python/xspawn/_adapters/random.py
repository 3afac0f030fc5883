"""Adapters that record which random generators somebody has seeded.

Read against CPython 3.11, 3.12 and 3.14, numpy 2 and torch 2.13.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING

from xspawn._adapters.seams import needs
from xspawn._base import imports, loading
from xspawn._base.patching import assign, wraps
from xspawn._transfer.values import generators
from xspawn._workers import unseeded

if TYPE_CHECKING:
    from random import Random


@needs(Random="seed setstate")
def adapt(library: ModuleType) -> None:
    @wraps(library.Random, "seed")
    def _(
        original: Callable[..., object], generator: "Random", a: object = None, version: int = 2
    ) -> None:
        original(generator, a, version)
        unseeded.note_seeding(generator, is_from_system=a is None)

    @wraps(library.Random, "setstate")
    def _(original: Callable[..., object], generator: "Random", state: object) -> None:
        original(generator, state)
        unseeded.note_seeding(generator, is_from_system=False)

    if unseeded.note_new_modules not in loading.on_end:
        loading.on_end.append(unseeded.note_new_modules)


@needs("set_state")
def adapt_numpy(library: ModuleType) -> None:
    @wraps(library, "set_state")
    def set_state(original: Callable[..., object], *args: object, **kwargs: object) -> None:
        """Count a new state as a seeding, since it leaves no trace in the generator."""
        original(*args, **kwargs)
        generators.NUMPY.seedings += 1


@needs("random.set_rng_state")
def adapt_torch(torch: ModuleType) -> None:
    @wraps(torch.random, "set_rng_state")
    def set_rng_state(original: Callable[..., object], *args: object, **kwargs: object) -> None:
        """Count a new state as a seeding if the user's own code sets it.

        torch calls this itself to undo its own draws, which is no seeding. A state from another
        seeding shows by its seed, whoever sets it.
        """
        original(*args, **kwargs)
        caller = sys._getframe(2)  # The frame of `wraps` lies between this one and the caller's.
        if imports.is_users(caller.f_globals):
            generators.TORCH.seedings += 1

    assign(torch, "set_rng_state", torch.random.set_rng_state)
